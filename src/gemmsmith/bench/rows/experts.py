"""A mixture-of-experts layer, forward and backward, against a sort and `torch._grouped_mm`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gemmsmith.api.layers import moe
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows.models import compare_layers
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import MOE, Workload

_TOLERANCE = 2e-2


def plain_moe(x: Any, gate_up: Any, down: Any, ids: Any, weights: Any) -> Any:
    """It never waits for the device either."""
    import torch

    (tokens, k), (experts, order) = ids.shape, ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, dim=-1)
    rows = torch._grouped_mm(torch.nn.functional.silu(gate) * up, down.mT, ends)
    return (rows[order.argsort()].view(tokens, k, -1) * weights[..., None]).sum(1)


def arguments(tokens: int, width: int, hidden: int, experts: int, k: int) -> list[Any]:
    """Random ones in bfloat16, on the default device. A random router chooses."""
    import torch

    shapes = (experts, 2 * hidden, width), (experts, width, hidden)
    gate_up, down = (torch.randn(shape, dtype=torch.bfloat16) * shape[-1] ** -0.5 for shape in shapes)
    scores, ids = torch.randn(tokens, experts).topk(k)
    return [torch.randn(tokens, width).bfloat16(), gate_up, down, ids, scores.softmax(-1).bfloat16()]


def _row(bench: Workbench, workload: Workload) -> Measurement:
    torch = torch_with_cuda()
    torch.manual_seed(0)
    with torch.device(str(bench.device)):
        given = arguments(16384, 2048, 768, 128, 8)
    try:
        layers = {"ours": moe, "PyTorch": plain_moe, "torch.compile": torch.compile(plain_moe)}
        return compare_layers(layers, given, _TOLERANCE, workload.seconds)
    finally:
        torch.cuda.empty_cache()


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {MOE: _row}
