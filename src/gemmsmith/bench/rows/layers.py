"""Single layers, forward and backward, against PyTorch's in bfloat16, eager and compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.api.layers import gated_mlp, linear_cross_entropy, moe
from gemmsmith.bench import workloads
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.runtime.timing import HostClock, race

Layer = Callable[..., Any]

# On the norm of the error. Each factor in float8 adds 2.7% in quadrature, and about six lead to a gradient.
_TOLERANCE, _FLOAT8_TOLERANCE = 0.02, 0.08


def plain_mlp(x: Any, gate: Any, up: Any, down: Any) -> Any:
    from torch.nn import functional

    return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


def plain_loss(x: Any, w: Any, labels: Any) -> Any:
    from torch.nn import functional

    return functional.cross_entropy((x @ w.T).float(), labels)


def plain_moe(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    """A sort and `torch._grouped_mm`. Like ours, it never waits for the device."""
    import torch

    (tokens, k), (experts, order) = ids.shape, ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    return (rows[order.argsort()].view(tokens, k, -1) * weights[..., None]).sum(1)


def _activations_and_weights(tokens: int, *shapes: tuple[int, ...]) -> list[Any]:
    """Random ones in bfloat16, on the default device."""
    import torch

    arrays = [torch.randn(tokens, shapes[0][-1]), *(torch.randn(x) * x[-1] ** -0.5 for x in shapes)]
    return [x.bfloat16() for x in arrays]


def mlp_arguments(tokens: int, width: int, hidden: int) -> list[Any]:
    return _activations_and_weights(tokens, (hidden, width), (hidden, width), (width, hidden))


def loss_arguments(tokens: int, width: int, vocabulary: int) -> list[Any]:
    import torch

    return [*_activations_and_weights(tokens, (vocabulary, width)), torch.randint(vocabulary, (tokens,))]


def moe_arguments(tokens: int, width: int, hidden: int, experts: int, k: int) -> list[Any]:
    """A random router chooses."""
    import torch

    scores, ids = torch.randn(tokens, experts).topk(k)
    shapes = (experts, 2 * hidden, width), (experts, width, hidden)
    return [*_activations_and_weights(tokens, *shapes), ids, scores.softmax(-1).bfloat16()]


def compare_layers(
    layers: Mapping[str, Layer], arguments: Sequence[Any], tolerance: float, seconds: float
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
    found = Measurement.of(times, "layer")
    if seed.is_cuda:
        sizes = ", ".join(f"{name} {extra_memory(name) >> 20:,} MiB" for name in layers)
        found.notes.append(f"Peak memory beside the inputs, the result and the gradients: {sizes}.")
    return found


def _row(
    ours: Layer,
    plain: Layer,
    make_arguments: Callable[[], list[Any]],
    tolerance: float,
    bench: Workbench,
    workload: Workload,
) -> Measurement:
    torch = torch_with_cuda()
    torch.manual_seed(0)
    with torch.device(str(bench.device)):
        arguments = make_arguments()
    try:
        layers = {"ours": ours, "PyTorch": plain, "torch.compile": torch.compile(plain)}
        return compare_layers(layers, arguments, tolerance, workload.seconds)
    finally:
        # Or a second size of the same function would be compiled for dynamic shapes, which is slower.
        torch.compiler.reset()
        torch.cuda.empty_cache()


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    workloads.GATED_MLP: functools.partial(
        _row, gated_mlp, plain_mlp, lambda: mlp_arguments(8192, 2048, 8192), _TOLERANCE
    ),
    workloads.FLOAT8_MLP: functools.partial(
        _row,
        functools.partial(gated_mlp, precision="float8"),
        plain_mlp,
        lambda: mlp_arguments(8192, 4096, 14336),
        _FLOAT8_TOLERANCE,
    ),
    workloads.CROSS_ENTROPY: functools.partial(
        _row, linear_cross_entropy, plain_loss, lambda: loss_arguments(8192, 2048, 128256), _TOLERANCE
    ),
    workloads.MOE: functools.partial(
        _row, moe, plain_moe, lambda: moe_arguments(16384, 2048, 768, 128, 8), _TOLERANCE
    ),
}
