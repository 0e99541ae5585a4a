"""GPT-2 and BERT, with `gemmsmith.torch.accelerate` and without."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import BERT_FLOAT32, GPT2_BFLOAT16, GPT2_FLOAT32, Workload
from gemmsmith.runtime.timing import HostClock, race

# How far a first loss, or the norm of a first output's error, may lie from plain PyTorch's.
_TOLERANCES = {"bfloat16": 2e-2, "float32": 1e-4}


def training_step(model: Any, tokens: Any) -> Callable[[], Any]:
    """Forward, backward and AdamW. Each call gives the loss."""
    import torch

    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> Any:
        optimiser.zero_grad()
        loss = model(tokens)
        loss.backward()
        optimiser.step()
        return loss.detach()

    return step


def inference_step(model: Any, tokens: Any) -> Callable[[], Any]:
    import torch

    return functools.partial(torch.inference_mode()(model), tokens)


def compare(
    model: Any, tokens: Any, make_step: Callable[..., Any], tolerance: float, seconds: float
) -> Measurement:
    from gemmsmith.torch import accelerate

    steps = {"ours": make_step(accelerate(copy.deepcopy(model)), tokens), "PyTorch": make_step(model, tokens)}
    return compare_steps(steps, tolerance, seconds)


def compare_steps(
    steps: Mapping[str, Callable[[], Any]], tolerance: float, seconds: float, parts: int = 1
) -> Measurement:
    """Wall time, so that what the host adds counts too, for each of a step's `parts`. "ours" is the first."""
    # A second step's loss depends on the first one's gradients.
    ours, theirs = ([step().double() for _ in range(2)][-1] for step in steps.values())
    error = float((ours - theirs).norm() / theirs.norm())
    if not error <= tolerance:
        return Measurement(error=f"the result differs from PyTorch's by {error:.1e} of its size")

    def finished(step: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: step().flatten()[0].item()

    times = race({name: HostClock().prepare([finished(step)]) for name, step in steps.items()}, seconds)
    return Measurement.of(times, "accelerate", parts)


def _row(
    is_gpt2: bool, dtype: str, shape: tuple[int, int], bench: Workbench, workload: Workload
) -> Measurement:
    torch = torch_with_cuda()
    from gemmsmith.bench.rows import networks

    sizes = networks.GPT2 if is_gpt2 else networks.BERT
    torch.manual_seed(0)
    with torch.device(str(bench.device)):
        model, source = networks.build(sizes, is_causal=is_gpt2)
        tokens = torch.randint(sizes.vocabulary, shape)
    make_step = training_step if is_gpt2 else inference_step
    try:
        found = compare(
            model.to(getattr(torch, dtype)), tokens, make_step, _TOLERANCES[dtype], workload.seconds
        )
    finally:
        torch.cuda.empty_cache()
    found.notes.append(f"The models have {source}, with random weights.")
    return found


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    GPT2_BFLOAT16: functools.partial(_row, True, "bfloat16", (16, 1024)),
    GPT2_FLOAT32: functools.partial(_row, True, "float32", (16, 1024)),
    BERT_FLOAT32: functools.partial(_row, False, "float32", (64, 256)),
}
