"""Batches of small matrices on tensor cores, with a few warps for each tile."""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import memory_bound
from gemmsmith.backends.tile.arguments import by_rows, epilogue_arguments, factor_arguments, tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, power_above
from gemmsmith.core.problem import MAX_ALIGNMENT, Problem
from gemmsmith.kernels.spec import SmallSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

_LONGEST_SIDE = 128
_SIDES = (16, 32, 48, 64)
_CHOICES = {
    "rows": _SIDES,
    "columns": _SIDES,
    "depth": _SIDES,
    "warps": (1, 2, 4),
    "teams": (1, 2, 4, 8),
    "staged": (0, 1),
}
# An estimate of what Hopper reaches with mma.sync on such short sums.
_TERAFLOPS = {dtypes.float16: 250.0, dtypes.bfloat16: 250.0, dtypes.float64: 25.0}
# The bytes of sums that a warp holds untuned, and at most.
_WARP_BYTES, _MOST_WARP_BYTES = 4 << 10, 8 << 10
_WARP_ELEMENTS = 2048
_RESIDENT_WARPS = 32


class SmallBatch(Algorithm[Problem]):
    family, name = "tile", "small"
    knobs = {name: Knob(int, values) for name, values in _CHOICES.items()}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if problem.a.dtype is not problem.b.dtype or problem.a.dtype not in _TERAFLOPS:
            return f"it multiplies float16, bfloat16 or float64, not {problem.a.dtype} by {problem.b.dtype}"
        if max(problem.m, problem.n) > _LONGEST_SIDE:
            return f"it takes results of at most {_LONGEST_SIDE} a side"
        return memory_bound.reject_complex(problem) or memory_bound.reject(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        usual = _knobs(by_rows(problem))
        yield usual
        if exhaustive:
            yield from ({**usual, "teams": tiles, "staged": x} for tiles in _CHOICES["teams"] for x in (1, 0))
            yield from ({**usual, "warps": warps, "teams": 4 // warps} for warps in _CHOICES["warps"])
            yield from ({**usual, "depth": depth} for depth in (32, 64) if depth < problem.k)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        problem = by_rows(problem)
        spec = _spec(problem, knobs)
        if (reason := _reject_spec(spec)) is not None:
            raise Rejected(reason)
        factors = factor_arguments(problem)
        for operand in (problem.a, problem.b):
            if tensor_spec(operand).unit_axis == -2:
                factors[operand.role] = factors[operand.role].transposed()
        plan.launch(
            "small",
            Kernel("batched:small", (spec,)),
            {**factors, **epilogue_arguments(problem)},
            _microseconds(problem, spec, plan.gpu),
            f"tensor cores, {32 * spec.warps} threads for each {spec.rows}x{spec.columns} tile",
        )


def _side(size: int, longest: int) -> int:
    """Cuts `size` into equal tiles."""
    return 16 * ceildiv(size, 16 * ceildiv(size, longest))


def _knobs(problem: Problem) -> Knobs:
    item, out = problem.a.dtype.itemsize, tensor_spec(problem.out)
    longest = 64 if item <= 2 else 32
    rows, columns, depth = (_side(size, longest) for size in (problem.m, problem.n, max(problem.k, 1)))
    warps = min(power_above(ceildiv(rows * columns * problem.accumulator.itemsize, _WARP_BYTES)), 4)
    if min(tensor_spec(problem.a).alignment, tensor_spec(problem.b).alignment) < MAX_ALIGNMENT:
        # Each element then has a load and an address of its own, and a lone warp would run out of registers.
        warps = max(warps, min(power_above(ceildiv((rows + columns) * depth, _WARP_ELEMENTS)), 4))
    # Four lanes hold a whole 32-byte sector of a wider type, so shared memory would gain nothing.
    staged = out.dtype.itemsize < 4 or out.alignment < MAX_ALIGNMENT
    sizes = {"rows": rows, "columns": columns, "depth": depth}
    return {**sizes, "warps": warps, "teams": 4 // warps, "staged": int(staged)}


def _spec(problem: Problem, knobs: Knobs) -> SmallSpec:
    product, unit = memory_bound.product_spec(problem), MAX_ALIGNMENT // problem.a.dtype.itemsize
    m, n, k = (1 if size % unit else unit for size in (problem.m, problem.n, problem.k))
    # Knowing more of M would only add kernels, unless vectors run along it.
    multiples = (m if product.a.unit_axis == -2 else 1, n, k)
    sizes = {name: knobs[name] for name in ("rows", "columns", "depth", "warps")}
    return SmallSpec(
        product, **sizes, tiles=knobs["teams"], staged=bool(knobs["staged"]), multiples=multiples
    )


def _tile_bytes(spec: SmallSpec) -> int:
    factors = (spec.rows + spec.columns) * spec.depth * spec.product.a.dtype.itemsize
    return factors + spec.staged * spec.rows * spec.columns * spec.product.epilogue.out.dtype.itemsize


def _reject_spec(spec: SmallSpec) -> str | None:
    if spec.rows * spec.columns * spec.product.accumulator.itemsize > spec.warps * _MOST_WARP_BYTES:
        return "a warp's sums do not fit its registers"
    if spec.tiles * spec.warps > 8 or spec.tiles * _tile_bytes(spec) > 2 * memory_bound.SHARED_LIMIT:
        return f"{spec.tiles} such tiles do not fit in a block"
    return None


def _microseconds(problem: Problem, spec: SmallSpec, gpu: Gpu) -> float:
    product, rows, columns = spec.product, spec.rows, spec.columns
    tiles = problem.batch_count * ceildiv(problem.m, rows) * ceildiv(problem.n, columns)
    steps = ceildiv(problem.k, spec.depth)
    depth = steps * spec.depth
    moved = ((product.a, rows * depth), (product.b, columns * depth), (product.epilogue.out, rows * columns))
    # Each access comes with its address and its bounds.
    accesses = sum(count * tensor.dtype.itemsize / tensor.alignment for tensor, count in moved)
    issue = memory_bound.issue_microseconds(tiles * (12 * accesses + 32 * 120 * spec.warps), gpu)
    flops = 2 * tiles * rows * columns * depth
    arithmetic = roofline.arithmetic_microseconds(flops, _TERAFLOPS[product.a.dtype], gpu)
    resident = min(_RESIDENT_WARPS // spec.warps, gpu.target.shared_limit // _tile_bytes(spec))
    waiting = max(tiles / (resident * gpu.multiprocessors), 1) * steps * memory_bound.LATENCY_MICROSECONDS
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
    return memory_bound.overlapped(gpu, ceildiv(tiles, spec.tiles), memory, issue, arithmetic, waiting)
