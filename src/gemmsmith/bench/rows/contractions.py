"""`gs.einsum` against PyTorch's and CuPy's, and a product of host arrays against copying them by hand."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench import contractions
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.contractions import EinsumCase
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.workbench import Workbench, count_sets
from gemmsmith.bench.workloads import Workload
from gemmsmith.runtime.timing import Call, HostClock, Stopwatch, Turn, race

# How far the norm of a result's error may be from zero, in roundings of its type.
_ROUNDINGS = 64
_MOST_SETS, _CALLS_IN_A_GRAPH = 16, 16


def operand_sets(torch: Any, case: EinsumCase, bench: Workbench) -> list[list[Any]]:
    dtype, shapes = getattr(torch, case.dtype), case.shapes
    count = min(count_sets(dtype.itemsize * sum(map(math.prod, shapes)), bench.rotated_bytes), _MOST_SETS)
    torch.manual_seed(0)
    return [[torch.randn(x, dtype=dtype, device=str(bench.device)) for x in shapes[:2]] for _ in range(count)]


def fault(torch: Any, case: EinsumCase, operands: Sequence[Any], result: Any) -> str | None:
    wide = [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in operands]
    # What terms of random sign add up to.
    scale = math.sqrt(math.prod(case.lengths))
    error = float(torch.einsum(case.subscripts, *wide).sub_(result).norm()) / scale
    roundings = _ROUNDINGS if result.itemsize > 2 else 4
    return (
        None
        if error <= roundings * torch.finfo(result.dtype).eps
        else f"its error is {error:.1e} of its size"
    )


def replayed(torch: Any, calls: Sequence[Call]) -> Stopwatch:
    """From PyTorch's graph, whose pool keeps the results."""
    graph, count = torch.cuda.CUDAGraph(), len(calls) if len(calls) < 4 else _CALLS_IN_A_GRAPH
    calls[0]()
    with torch.cuda.graph(graph):
        for place in range(count):
            calls[place % len(calls)]()
    laps = awaited(torch, [graph.replay])
    return lambda seconds: Turn((turn := laps(seconds)).calls * count, turn.seconds)


def awaited(torch: Any, calls: Sequence[Call]) -> Stopwatch:
    """The host's clock, from an idle GPU to an idle GPU, so that whichever is slower counts."""

    def timed(count: int) -> Turn:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for place in range(count):
            calls[place % len(calls)]()
        torch.cuda.synchronize()
        return Turn(count, time.perf_counter() - start)

    timed(2)
    lap = timed(2).seconds / 2
    return lambda seconds: timed(math.ceil(seconds / lap) or 1)


def _einsum(case: EinsumCase, is_eager: bool, bench: Workbench, workload: Workload) -> Measurement:
    torch = torch_with_cuda()
    torch.cuda.set_device(bench.device.ordinal)
    sets, ours = operand_sets(torch, case, bench), functools.partial(gs.einsum, impl=workload.impl)
    if error := fault(torch, case, sets[0], ours(case.subscripts, *sets[0])):
        return Measurement(error=error)
    field, notes = {"ours": (ours, sets), "torch.einsum": (torch.einsum, sets)}, []
    # CuPy cannot capture cuBLAS, and its einsum has no bfloat16.
    if is_eager and case.dtype != "bfloat16":
        try:
            import cupy

            field["cupy.einsum"] = cupy.einsum, [list(map(cupy.from_dlpack, each)) for each in sets]
        except ImportError:
            notes.append("cupy.einsum is left out: CuPy is not installed.")
    clock = awaited if is_eager else replayed
    stopwatches = {
        name: clock(torch, [functools.partial(function, case.subscripts, *each) for each in operands])
        for name, (function, operands) in field.items()
    }
    plan = gs.plan(gs.einsum, case.subscripts, *sets[0], impl=workload.impl)
    found = Measurement.of(race(stopwatches, workload.seconds), ", ".join(step.name for step in plan.steps))
    found.notes.extend(notes)
    return found


def _offloaded(bench: Workbench, workload: Workload, size: int = 16384) -> Measurement:
    torch, device = torch_with_cuda(), str(bench.device)
    a, b = (torch.randn(size, size, device=device).cpu().numpy() for _ in range(2))
    calls: dict[str, Callable[[], Any]] = {
        "ours": lambda: gs.matmul(a, b, device=device, impl=workload.impl),
        "PyTorch with copies": lambda: (
            torch.mm(*(torch.from_numpy(x).to(device) for x in (a, b))).cpu().numpy()
        ),
    }
    rows, columns = slice(1, None, size // 31), slice(2, None, size // 61)
    exact = a[rows].astype(np.float64) @ b[:, columns].astype(np.float64)
    for name, call in calls.items():
        error = float(np.abs(call()[rows, columns] - exact).max()) / size
        if not error <= _ROUNDINGS * 2.0**-23:
            return Measurement(error=f"the error of {name} is {error:.1e} of its terms")
    times = race({name: HostClock().prepare([call]) for name, call in calls.items()}, workload.seconds)
    return Measurement.of(times, "panels")


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    contractions.OFFLOADED: _offloaded,
    **{
        f"{case}{', eager' * is_eager}": functools.partial(_einsum, case, is_eager)
        for case in (*contractions.CHEMISTRY, *contractions.USUAL, *contractions.drawn())
        for is_eager in (False, True)
    },
}
