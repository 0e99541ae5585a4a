"""Plans a matrix times a few vectors, on either side."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile import streaming
from gemmsmith.backends.tile.direct import DirectPlan
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import factor_views, finishing, form_of, view_of
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, power_above
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.view import dense_strides
from gemmsmith.kernels.spec import EXACT_WIDTH, GemvSpec
from gemmsmith.runtime.gpu import Gpu

NAME = "vector"

_WIDEST = 8
_POWERS = tuple(1 << power for power in range(10))
_CHOICES = {
    "groups": _POWERS,
    "lanes": _POWERS,
    "rows": _POWERS[:5],
    "chunks": _POWERS[:6],
    "parts": range(1, 4097),
}
# The registers that a thread's sums may take, and those of a step's elements untuned and at most.
_SUM_REGISTERS, _STEP_REGISTERS, _MOST_STEP_REGISTERS = 32, 80, 112
_RESIDENT_THREADS = 768
# More than four vectors leave registers for only half as many threads, and their code is long.
_WIDE_COST = 2.0
_WIDE_MICROSECONDS = 1.0
_PARTS_PER_MICROSECOND = 60
_GATHER_MICROSECONDS = 1.6
# When the matrix's lines are shorter than a cache line, each load of a warp touches many.
_CACHE_LINE, _SHORT_LINE_COST = 128, 1.5
_MOST_SCRATCH_BYTES = 64 << 20


@dataclass(frozen=True)
class _Recipe:
    """`problem` is as the kernel sees it, with the matrix on the left."""

    problem: Problem
    config: GemvSpec
    # The steps of K that each part takes.
    steps: int

    @property
    def parts(self) -> int:
        return ceildiv(self.problem.k, self.steps * self.config.step)

    @property
    def blocks(self) -> int:
        """Those of one part."""
        problem, config = self.problem, self.config
        return ceildiv(problem.batch_count * ceildiv(problem.m, config.rows), config.groups)

    @property
    def scratch_bytes(self) -> int:
        sums = self.parts * self.blocks * self.config.results
        return sums * self.problem.accumulator.itemsize if self.config.split_k else 0


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    if (reason := _problem_refusal(problem)) is not None:
        return Refusal("tile", NAME, reason)
    return restore(problem, gpu, _with_parts(problem, gpu, _shares(problem)))


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    if (reason := _problem_refusal(problem) or streaming.knob_refusal(knobs, _CHOICES)) is not None:
        return Refusal("tile", NAME, reason)
    recipe = _recipe(problem, knobs)
    if (reason := _recipe_refusal(recipe)) is not None:
        return Refusal("tile", NAME, reason)
    reason = f"streams {'b' if _swaps(problem) else 'a'} once through registers"
    reason += f", K cut into {recipe.parts} parts; no copies" if recipe.parts > 1 else "; no copies"
    build = functools.partial(_build, problem, knobs, recipe, gpu)
    return Candidate("tile", NAME, dict(knobs), _microseconds(recipe, gpu), reason, build)


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    if _problem_refusal(problem) is not None:
        return []
    usual = _with_parts(problem, gpu, _shares(problem))
    # Each multiplies the groups, the lanes, the rows and the chunks.
    changes: list[tuple[float, ...]] = [
        (2, 1, 1, 1),
        (1, 2, 1, 1),
        (4, 0.25, 1, 1),
        (0.5, 2, 1, 1),
        (1, 1, 1, 2),
        (1, 1, 1, 0.5),
    ]
    changes += [(1, 1, 0.5, 2), (1, 1, 2, 0.5), (1, 2, 0.5, 1), (1, 1, 0.25, 2)]
    cuts = ({**usual, "parts": parts} for parts in (2 * usual["parts"], ceildiv(usual["parts"], 2)))
    options = [usual, *({**cut, "parts": _recipe(problem, cut).parts} for cut in cuts)]
    for change in changes:
        shares = {name: max(int(usual[name] * by), 1) for name, by in zip(_CHOICES, change, strict=False)}
        options.append(_with_parts(problem, gpu, shares))
    return streaming.usable(options, functools.partial(restore, problem, gpu))


def _problem_refusal(problem: Problem) -> str | None:
    if min(problem.m, problem.n) > _WIDEST:
        return f"it needs M or N to be at most {_WIDEST}"
    return streaming.common_refusal(problem)


def _swaps(problem: Problem) -> bool:
    return problem.n > problem.m


def _oriented(problem: Problem) -> Problem:
    return problem.transposed() if _swaps(problem) else problem


def _width(problem: Problem) -> int:
    return problem.n if problem.n <= EXACT_WIDTH else _WIDEST


def _vector_length(problem: Problem) -> int:
    """The elements of the matrix that one load takes. A line must consist of whole loads."""
    form = form_of(problem.a)
    length = min(form.alignment // form.dtype.itemsize, 8 if _width(problem) > 2 else 16)
    return 1 if (problem.m if form.unit_axis == -2 else problem.k) % length else length


def _registers(problem: Problem, rows: int, run: int) -> int:
    """Those of one chunk. The elements of one load share registers."""
    load_bytes = min(_vector_length(problem), max(rows, run)) * problem.a.dtype.itemsize
    a = rows * run * problem.a.dtype.itemsize // min(load_bytes, 4)
    b, item = form_of(problem.b), problem.b.dtype.itemsize
    is_packed = run > 1 and b.unit_axis == -2 and b.alignment == MAX_ALIGNMENT
    return a + ceildiv(run * _width(problem) * (item if is_packed else max(item, 4)), 4)


def _shares(problem: Problem) -> dict[str, int]:
    """Every knob but `parts`."""
    problem = _oriented(problem)
    item, length = problem.a.dtype.itemsize, _vector_length(problem)
    most_rows = power_above(4 * _SUM_REGISTERS // (problem.accumulator.itemsize * _width(problem)) + 1) // 2
    along_m = form_of(problem.a).unit_axis == -2
    # Rows share their loads of the vectors, but fewer rows make shorter blocks, which end more evenly.
    rows = min(
        length if along_m else 2 if _width(problem) == 1 < length else 4, most_rows, power_above(problem.m)
    )
    run = 1 if along_m else length
    runs = power_above(problem.k // run)
    # Each thread has eight loads of the widest kind in flight, or sixteen, as far as registers and K allow.
    fitting = power_above(_STEP_REGISTERS // _registers(problem, rows, run) + 1) // 2
    chunks = max(
        min((256 if along_m else 128) // (rows * run * item), fitting, 16, runs if along_m else runs // 8), 1
    )
    if along_m:
        threads, groups = 256, min(power_above(problem.m // rows), 256 // (rows * item), 128)
        lanes = min(threads // groups, runs // chunks)
    else:
        threads, lanes = 128, min(runs // chunks, 128)
    return {"groups": threads // lanes, "lanes": lanes, "rows": rows, "chunks": chunks}


def _with_parts(problem: Problem, gpu: Gpu, shares: dict[str, int]) -> Knobs:
    """Cuts K if the blocks are too few to keep memory busy."""
    whole = _recipe(problem, {**shares, "parts": 1})
    resident = gpu.multiprocessors * ceildiv(_RESIDENT_THREADS, shares["groups"] * shares["lanes"])
    # One full wave of blocks, or more, so that those that end early are replaced.
    counts = (min(waves * resident // whole.blocks, _CHOICES["parts"][-1]) for waves in (1, 2, 4))
    cuts = [_recipe(problem, {**shares, "parts": parts}) for parts in counts if parts > 1]
    return {**shares, "parts": min([whole, *cuts], key=lambda recipe: _microseconds(recipe, gpu)).parts}


def _recipe(problem: Problem, knobs: Knobs) -> _Recipe:
    problem = _oriented(problem)
    product = streaming.product_of(problem)
    run = 1 if product.a.unit_axis == -2 else _vector_length(problem)
    shares = {name: knobs[name] for name in ("groups", "lanes", "rows", "chunks")}
    config = GemvSpec(product, _width(problem), run=run, split_k=False, **shares)
    steps = ceildiv(problem.k, config.step * knobs["parts"])
    return _Recipe(problem, dataclasses.replace(config, split_k=steps * config.step < problem.k), steps)


def _recipe_refusal(recipe: _Recipe) -> str | None:
    problem, config = recipe.problem, recipe.config
    threads, sum_bytes = (
        config.groups * config.lanes,
        config.rows * config.width * problem.accumulator.itemsize,
    )
    if not 64 <= threads <= 256:
        return f"its blocks have from 64 to 256 threads, not {threads}"
    if recipe.scratch_bytes > _MOST_SCRATCH_BYTES:
        return "its partial sums would take too much memory"
    if config.along_m and problem.m % config.rows:
        return f"the matrix's contiguous side is not a multiple of {config.rows}"
    step_registers = config.chunks * _registers(problem, config.rows, config.run)
    if sum_bytes > 4 * _SUM_REGISTERS or (config.chunks > 1 and step_registers > _MOST_STEP_REGISTERS):
        return "a thread's share does not fit its registers"
    return None


def _microseconds(recipe: _Recipe, gpu: Gpu) -> float:
    problem, config = recipe.problem, recipe.config
    blocks, item = recipe.blocks * recipe.parts, problem.a.dtype.itemsize
    threads = blocks * config.groups * config.lanes
    elements, vectors = config.rows * config.run, config.run * config.width
    loads = elements / _vector_length(problem) + ceildiv(vectors * item, MAX_ALIGNMENT)
    conversions = (elements + vectors) * (problem.a.dtype is not problem.accumulator)
    chunk = elements * config.width * problem.accumulator.itemsize / 4 + conversions + 5 * loads
    each = recipe.steps * config.chunks * chunk + 60 + 8 * config.rows * config.width
    issue = streaming.issue_microseconds(threads * each, gpu)
    # Nothing takes over from a slow block of the only wave. Measured, its steps take about twice as long.
    waves = max(
        threads / (gpu.multiprocessors * _RESIDENT_THREADS), 1.2 if blocks <= gpu.multiprocessors else 2.3
    )
    waiting = waves * recipe.steps * streaming.LATENCY_MICROSECONDS
    memory = roofline.memory_microseconds(problem.bytes_moved + recipe.scratch_bytes, gpu)
    if (problem.m if config.along_m else problem.k) * item < _CACHE_LINE:
        memory *= _SHORT_LINE_COST
    gather = config.split_k * (_GATHER_MICROSECONDS + recipe.parts / _PARTS_PER_MICROSECOND)
    crowding = _WIDE_COST if config.width > 4 else 1
    waiting *= crowding if 2 * blocks > gpu.multiprocessors else 1
    return (
        streaming.overlapped(
            gpu, blocks, memory, crowding * issue, waiting + _WIDE_MICROSECONDS * (config.width > 4)
        )
        + gather
    )


def _build(given: Problem, knobs: Knobs, recipe: _Recipe, gpu: Gpu) -> DirectPlan:
    problem, config = recipe.problem, recipe.config
    function, views = load(gpu, "gemv", config), factor_views(problem)
    plan = functools.partial(DirectPlan, NAME, given, knobs, _swaps(given))
    if not config.split_k:
        return plan(finishing(function, problem, views, steps=recipe.steps))
    shape, sums = (recipe.parts, recipe.blocks, config.results), problem.accumulator
    sums = dtypes.named(f"uint{sums.bits}") if sums.is_integer else sums
    strides = dense_strides(shape)
    partial = {"partial": view_of(Operand(sums, strides[:1], strides[1], 1), shape, gpu.device)}
    multiply = function.prepare({**views, **partial, "steps": recipe.steps}, [*views, *partial])
    gather = finishing(load(gpu, "gemv", config, True), problem, partial)
    return plan(multiply, gather, recipe.scratch_bytes)
