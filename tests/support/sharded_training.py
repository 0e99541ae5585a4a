"""Trains under DDP and FSDP2 on two forked processes. They meet at the file that it is given."""

import copy
import datetime
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.utils.flop_counter import FlopCounterMode

from gemmsmith.torch import accelerate, report
from support.language_models import TOKENS, assert_close, gradients, tiny

MODELS = {"Llama": tiny("Llama", tie_word_embeddings=True), "Qwen3Moe": tiny("Qwen3Moe")}


def sharded(model, mesh):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train(model, tokens):
    """The second step's loss comes from the logits alone. They are also read after each step."""
    optimiser, seen = torch.optim.SGD(model.train().parameters(), lr=0.1), []
    for step in range(3):
        output = model(tokens, labels=tokens, use_cache=False)
        (output.logits.square().mean() if step == 1 else output.loss).backward()
        optimiser.step()
        optimiser.zero_grad()
        seen += [output.loss.detach(), output.logits.detach()]
    return seen, [x.full_tensor() for x in model.parameters()]


def check_replicated(plain, tokens):
    """As the Trainer sets it up, DDP clones every output and sends each an empty gradient."""
    fast = accelerate(copy.deepcopy(plain), batch_invariant=True)
    for model in (plain, fast):
        replicated = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        output = replicated(tokens, labels=tokens, use_cache=False)
        with FlopCounterMode(display=False) as counter:
            output.loss.backward()
    assert_close(gradients(fast), gradients(plain))
    assert not output.logits.is_read and torch.ops.aten.mm not in counter.get_flop_counts()["Global"]


def run(rank, meeting):
    dist.init_process_group(
        "gloo", f"file://{meeting}", datetime.timedelta(seconds=60), world_size=2, rank=rank
    )
    mesh, tokens = init_device_mesh("cpu", (2,)), TOKENS[rank : rank + 1]
    for name, plain in MODELS.items():
        first = sharded(accelerate(copy.deepcopy(plain), batch_invariant=True), mesh)
        second = accelerate(sharded(copy.deepcopy(plain), mesh), batch_invariant=True)
        second.gradient_checkpointing_enable()
        check_replicated(copy.deepcopy(plain), tokens)
        expected = train(sharded(plain, mesh), tokens)
        for model in (first, second):
            assert_close(train(model, tokens), expected)
            text = str(report(model, tokens, labels=tokens))
            assert "fused loss" in text and ("fused MLP" in text or "fused experts" in text), text
        print(name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), nprocs=2, start_method="fork")
