"""Whole models, with `gemmsmith.torch.accelerate` and without, and single layers against PyTorch's."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.api.layers import gated_mlp, linear_cross_entropy
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import (
    BERT_FLOAT32,
    CROSS_ENTROPY,
    GATED_MLP,
    GPT2_BFLOAT16,
    GPT2_FLOAT32,
    Workload,
)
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
    times = {name: time / parts for name, time in times.items()}
    return Measurement(times.pop("ours"), times, "accelerate")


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


def plain_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    from torch.nn import functional

    return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def plain_loss(x: Any, w: Any, labels: Any) -> Any:
    from torch.nn import functional

    return functional.cross_entropy((x @ w.T).float(), labels)


def compare_layers(
    layers: Mapping[str, Callable[..., Any]], arguments: Sequence[Any], tolerance: float, seconds: float
) -> Measurement:
    """The wall time of a forward and a backward pass. "ours" is checked against the first of the others."""
    import torch

    leaves = [x.requires_grad_() for x in arguments if x.is_floating_point()]
    seed = torch.randn_like(layers["ours"](*arguments))

    def step(name: str) -> list[Any]:
        result = layers[name](*arguments)
        return [result.detach(), *torch.autograd.grad(result, leaves, seed)]

    for ours, theirs in zip(step("ours"), step(next(name for name in layers if name != "ours")), strict=True):
        if not (error := float((ours.float() - theirs).norm() / theirs.float().norm())) <= tolerance:
            return Measurement(error=f"a result differs from PyTorch's by {error:.1e} of its size")

    def finished(name: str) -> Callable[[], Any]:
        step(name)
        return lambda: step(name)[-1].flatten()[0].item()

    def extra_memory(name: str) -> int:
        torch.cuda.reset_peak_memory_stats()
        _results = step(name)
        return int(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated())

    times = race({name: HostClock().prepare([finished(name)]) for name in layers}, seconds)
    found = Measurement(times.pop("ours"), times, "layer")
    if seed.is_cuda:
        sizes = ", ".join(f"{name} {extra_memory(name) >> 20:,} MiB" for name in layers)
        found.notes.append(f"Peak memory beside the inputs, the result and the gradients: {sizes}.")
    return found


def _layer_row(is_loss: bool, bench: Workbench, workload: Workload) -> Measurement:
    torch = torch_with_cuda()
    tokens, width, outputs = 8192, 2048, 128256 if is_loss else 8192
    shapes = [(outputs, width)] if is_loss else [(outputs, width), (outputs, width), (width, outputs)]
    torch.manual_seed(0)
    with torch.device(str(bench.device)):
        arguments = [torch.randn(tokens, width).bfloat16()]
        arguments += [(torch.randn(shape) * shape[1] ** -0.5).bfloat16() for shape in shapes]
        arguments += [torch.randint(outputs, (tokens,))] * is_loss
    ours: Callable[..., Any] = linear_cross_entropy if is_loss else gated_mlp
    plain = plain_loss if is_loss else plain_mlp
    try:
        layers = {"ours": ours, "PyTorch": plain, "torch.compile": torch.compile(plain)}
        return compare_layers(layers, arguments, _TOLERANCES["bfloat16"], workload.seconds)
    finally:
        torch.cuda.empty_cache()


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    GATED_MLP: functools.partial(_layer_row, False),
    CROSS_ENTROPY: functools.partial(_layer_row, True),
    GPT2_BFLOAT16: functools.partial(_row, True, "bfloat16", (16, 1024)),
    GPT2_FLOAT32: functools.partial(_row, True, "float32", (16, 1024)),
    BERT_FLOAT32: functools.partial(_row, False, "float32", (64, 256)),
}
