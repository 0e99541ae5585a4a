"""Plans batches of small matrices on tensor cores."""

from __future__ import annotations

import functools

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile import streaming
from gemmsmith.backends.tile.direct import DirectPlan
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import factor_views, finishing, form_of, view_of
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, power_above
from gemmsmith.core.problem import MAX_ALIGNMENT, Problem
from gemmsmith.kernels.spec import SmallSpec
from gemmsmith.runtime.gpu import Gpu

NAME = "small"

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


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    return restore(problem, gpu, _knobs(problem))


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    if (reason := _problem_refusal(problem) or streaming.knob_refusal(knobs, _CHOICES)) is not None:
        return Refusal("tile", NAME, reason)
    seen, swap = _oriented(problem)
    config = _config(seen, knobs)
    if (reason := _config_refusal(config)) is not None:
        return Refusal("tile", NAME, reason)

    def build() -> DirectPlan:
        views = factor_views(seen)
        for name, (operand, shape) in seen.operands().items():
            if name in views and form_of(operand).unit_axis == -2:
                views[name] = view_of(operand.transposed(), (*shape[:-2], shape[-1], shape[-2]), gpu.device)
        launch = finishing(load(gpu, "batched:small", config), seen, views)
        return DirectPlan(NAME, problem, knobs, swap, launch)

    reason = (
        f"tensor cores, {32 * config.warps} threads for each {config.rows}x{config.columns} tile; no copies"
    )
    return Candidate("tile", NAME, dict(knobs), _microseconds(seen, config, gpu), reason, build)


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    usual = _knobs(problem)
    options = [usual, *({**usual, "teams": teams, "staged": s} for teams in (1, 2, 4, 8) for s in (1, 0))]
    options += [{**usual, "warps": warps, "teams": 4 // warps} for warps in _CHOICES["warps"]]
    options += [{**usual, "depth": depth} for depth in (32, 64) if depth < problem.k]
    return streaming.usable(options, functools.partial(restore, problem, gpu))


def _problem_refusal(problem: Problem) -> str | None:
    if problem.a.dtype is not problem.b.dtype or problem.a.dtype not in _TERAFLOPS:
        return f"it multiplies float16, bfloat16 or float64, not {problem.a.dtype} by {problem.b.dtype}"
    if max(problem.m, problem.n) > _LONGEST_SIDE:
        return f"it takes results of at most {_LONGEST_SIDE} a side"
    return streaming.common_refusal(problem)


def _oriented(problem: Problem) -> tuple[Problem, bool]:
    swap = problem.out.is_by_columns
    return problem.transposed() if swap else problem, swap


def _side(size: int, longest: int) -> int:
    """Cuts `size` into equal tiles."""
    return 16 * ceildiv(size, 16 * ceildiv(size, longest))


def _knobs(problem: Problem) -> Knobs:
    problem = _oriented(problem)[0]
    item, out = problem.a.dtype.itemsize, form_of(problem.out)
    longest = 64 if item <= 2 else 32
    rows, columns, depth = (_side(size, longest) for size in (problem.m, problem.n, max(problem.k, 1)))
    warps = min(power_above(ceildiv(rows * columns * problem.accumulator.itemsize, _WARP_BYTES)), 4)
    if min(form_of(problem.a).alignment, form_of(problem.b).alignment) < MAX_ALIGNMENT:
        # Each element then has a load and an address of its own, and a lone warp would run out of registers.
        warps = max(warps, min(power_above(ceildiv((rows + columns) * depth, _WARP_ELEMENTS)), 4))
    # Four lanes hold a whole 32-byte sector of a wider type, so shared memory would gain nothing.
    staged = out.dtype.itemsize < 4 or out.alignment < MAX_ALIGNMENT
    sizes = {"rows": rows, "columns": columns, "depth": depth}
    return {**sizes, "warps": warps, "teams": 4 // warps, "staged": int(staged)}


def _config(problem: Problem, knobs: Knobs) -> SmallSpec:
    product, unit = streaming.product_of(problem), MAX_ALIGNMENT // problem.a.dtype.itemsize
    m, n, k = (1 if size % unit else unit for size in (problem.m, problem.n, problem.k))
    # Knowing more of M would only add kernels, unless vectors run along it.
    multiples = (m if product.a.unit_axis == -2 else 1, n, k)
    fields = {"tiles" if name == "teams" else name: value for name, value in knobs.items()}
    return SmallSpec(product, **{**fields, "staged": bool(knobs["staged"])}, multiples=multiples)


def _team_bytes(config: SmallSpec) -> int:
    factors = (config.rows + config.columns) * config.depth * config.product.a.dtype.itemsize
    return factors + config.staged * config.rows * config.columns * config.product.epilogue.out.dtype.itemsize


def _config_refusal(config: SmallSpec) -> str | None:
    if config.rows * config.columns * config.product.accumulator.itemsize > config.warps * _MOST_WARP_BYTES:
        return "a warp's sums do not fit its registers"
    if config.tiles * config.warps > 8 or config.tiles * _team_bytes(config) > 2 * streaming.SHARED_LIMIT:
        return f"{config.tiles} such teams do not fit in a block"
    return None


def _microseconds(problem: Problem, config: SmallSpec, gpu: Gpu) -> float:
    product, rows, columns = config.product, config.rows, config.columns
    tiles = problem.batch_count * ceildiv(problem.m, rows) * ceildiv(problem.n, columns)
    steps = ceildiv(problem.k, config.depth)
    depth = steps * config.depth
    moved = ((product.a, rows * depth), (product.b, columns * depth), (product.epilogue.out, rows * columns))
    # Each access comes with its address and its bounds.
    accesses = sum(count * form.dtype.itemsize / form.alignment for form, count in moved)
    issue = streaming.issue_microseconds(tiles * (12 * accesses + 32 * 120 * config.warps), gpu)
    flops = 2 * tiles * rows * columns * depth
    arithmetic = roofline.arithmetic_microseconds(flops, _TERAFLOPS[product.a.dtype], gpu)
    resident = min(_RESIDENT_WARPS // config.warps, gpu.target.shared_limit // _team_bytes(config))
    waiting = max(tiles / (resident * gpu.multiprocessors), 1) * steps * streaming.LATENCY_MICROSECONDS
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
    return streaming.overlapped(gpu, ceildiv(tiles, config.tiles), memory, issue, arithmetic, waiting)
