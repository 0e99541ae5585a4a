"""A matrix times a few vectors, on either side: the matrix streams once through registers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import memory_bound
from gemmsmith.backends.tile.arguments import REDUCE_NOTE, epilogue_arguments, factor_arguments, tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, power_above
from gemmsmith.core.problem import MAX_ALIGNMENT, Problem
from gemmsmith.kernels.spec import EXACT_WIDTH, GemvSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import CACHE_LINE, Builder, KernelArguments
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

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
_SPLITS_PER_MICROSECOND = 60
_REDUCE_MICROSECONDS = 1.6
# When the matrix's lines are shorter than a cache line, each load of a warp touches many.
_SHORT_LINE_COST = 1.5
_MOST_SCRATCH_BYTES = 64 << 20
# What a tuner tries. Each multiplies the groups, the lanes, the rows and the chunks.
_CHANGES: tuple[tuple[float, ...], ...] = (
    *((2, 1, 1, 1), (1, 2, 1, 1), (4, 0.25, 1, 1), (0.5, 2, 1, 1), (1, 1, 1, 2), (1, 1, 1, 0.5)),
    *((1, 1, 0.5, 2), (1, 1, 2, 0.5), (1, 2, 0.5, 1), (1, 1, 0.25, 2)),
)
# Timed beside the learnt tilings on 16-bit layers, it streams faster than the roofline but starts later: with
# one vector, and with more.
_STREAMING_SHARE, _FIRST_ROWS_MICROSECONDS = 0.92, (0.8, 2.4)


@dataclass(frozen=True)
class _Config:
    """`problem` is as the kernel sees it, with the matrix on the left."""

    problem: Problem
    spec: GemvSpec
    # The steps of K that each split takes.
    steps: int

    @property
    def splits(self) -> int:
        return ceildiv(self.problem.k, self.steps * self.spec.step)

    @property
    def blocks(self) -> int:
        """Those of one split."""
        problem, spec = self.problem, self.spec
        return ceildiv(problem.batch_count * ceildiv(problem.m, spec.rows), spec.groups)

    @property
    def scratch_bytes(self) -> int:
        sums = self.splits * self.blocks * self.spec.results
        return sums * self.problem.accumulator.itemsize if self.spec.split_k else 0


class Gemv(Algorithm[Problem]):
    family, name = "tile", "vector"
    knobs = {name: Knob(int, values) for name, values in _CHOICES.items()}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if min(problem.m, problem.n) > _WIDEST:
            return f"it needs M or N to be at most {_WIDEST}"
        return memory_bound.reject_complex(problem) or memory_bound.reject(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        usual = _with_splits(problem, gpu, _shares(problem))
        yield usual
        if not exhaustive:
            return
        for splits in (2 * usual["parts"], ceildiv(usual["parts"], 2)):
            yield {**usual, "parts": _configured(problem, {**usual, "parts": splits}).splits}
        for change in _CHANGES:
            shares = {name: max(int(usual[name] * by), 1) for name, by in zip(_CHOICES, change, strict=False)}
            yield _with_splits(problem, gpu, shares)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        config = _configured(problem, knobs)
        if (reason := _reject_config(config)) is not None:
            raise Rejected(reason)
        problem, spec, time = config.problem, config.spec, _microseconds(config, plan.gpu)
        kernel, note = Kernel("gemv", (spec,)), f"streams {problem.a.name} once through registers"
        inputs: KernelArguments = {**factor_arguments(problem), "steps": config.steps}
        result = epilogue_arguments(problem)
        if not spec.split_k:
            plan.launch("gemv", kernel, {**inputs, **result}, time, note)
            return
        sums = problem.accumulator
        sums = dtypes.named(f"uint{sums.bits}") if sums.is_integer else sums
        partial = {"partial": plan.array("partials", (config.splits, config.blocks, spec.results), sums)}
        plan.launch("gemv", kernel, {**inputs, **partial}, time, f"{note}, {config.splits}-way split-K")
        kernel, time = Kernel("gemv", (spec, True)), _reduce_microseconds(config)
        plan.launch("splitk_reduce", kernel, {**partial, **result}, time, REDUCE_NOTE)


def _oriented(problem: Problem) -> Problem:
    return problem.transposed() if problem.n > problem.m else problem


def _width(problem: Problem) -> int:
    return problem.n if problem.n <= EXACT_WIDTH else _WIDEST


def _vector_length(problem: Problem) -> int:
    """The elements of the matrix that one load takes. A line must consist of whole loads."""
    tensor = tensor_spec(problem.a)
    length = min(tensor.alignment // tensor.dtype.itemsize, 8 if _width(problem) > 2 else 16)
    return 1 if (problem.m if tensor.unit_axis == -2 else problem.k) % length else length


def _registers(problem: Problem, rows: int, run: int) -> int:
    """Those of one chunk. The elements of one load share registers."""
    load_bytes = min(_vector_length(problem), max(rows, run)) * problem.a.dtype.itemsize
    a = rows * run * problem.a.dtype.itemsize // min(load_bytes, 4)
    b, item = tensor_spec(problem.b), problem.b.dtype.itemsize
    is_packed = run > 1 and b.unit_axis == -2 and b.alignment == MAX_ALIGNMENT
    return a + ceildiv(run * _width(problem) * (item if is_packed else max(item, 4)), 4)


def _shares(problem: Problem) -> dict[str, int]:
    """Every knob but `parts`."""
    problem = _oriented(problem)
    item, length = problem.a.dtype.itemsize, _vector_length(problem)
    most_rows = power_above(4 * _SUM_REGISTERS // (problem.accumulator.itemsize * _width(problem)) + 1) // 2
    along_m = tensor_spec(problem.a).unit_axis == -2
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


def _with_splits(problem: Problem, gpu: Gpu, shares: dict[str, int]) -> Knobs:
    """Splits K if the blocks are too few to keep memory busy."""
    whole = _configured(problem, {**shares, "parts": 1})
    resident = gpu.multiprocessors * ceildiv(_RESIDENT_THREADS, shares["groups"] * shares["lanes"])
    # One full wave of blocks, or more, so that those that end early are replaced.
    counts = (min(waves * resident // whole.blocks, _CHOICES["parts"][-1]) for waves in (1, 2, 4))
    split = [_configured(problem, {**shares, "parts": splits}) for splits in counts if splits > 1]
    return {
        **shares,
        "parts": min([whole, *split], key=lambda x: _microseconds(x, gpu) + _reduce_microseconds(x)).splits,
    }


def _configured(problem: Problem, knobs: Knobs) -> _Config:
    problem = _oriented(problem)
    product = memory_bound.product_spec(problem)
    run = 1 if product.a.unit_axis == -2 else _vector_length(problem)
    shares = {name: knobs[name] for name in ("groups", "lanes", "rows", "chunks")}
    spec = GemvSpec(product, _width(problem), run=run, split_k=False, **shares)
    steps = ceildiv(problem.k, spec.step * knobs["parts"])
    return _Config(problem, replace(spec, split_k=steps * spec.step < problem.k), steps)


def _reject_config(config: _Config) -> str | None:
    problem, spec = config.problem, config.spec
    threads, sum_bytes = (
        spec.groups * spec.lanes,
        spec.rows * spec.width * problem.accumulator.itemsize,
    )
    if not 64 <= threads <= 256:
        return f"its blocks have from 64 to 256 threads, not {threads}"
    if config.scratch_bytes > _MOST_SCRATCH_BYTES:
        return "its partial sums would take too much memory"
    if spec.along_m and problem.m % spec.rows:
        return f"the matrix's contiguous side is not a multiple of {spec.rows}"
    step_registers = spec.chunks * _registers(problem, spec.rows, spec.run)
    if sum_bytes > 4 * _SUM_REGISTERS or (spec.chunks > 1 and step_registers > _MOST_STEP_REGISTERS):
        return "a thread's share does not fit its registers"
    return None


def _microseconds(config: _Config, gpu: Gpu) -> float:
    problem, spec = config.problem, config.spec
    blocks, item = config.blocks * config.splits, problem.a.dtype.itemsize
    threads = blocks * spec.groups * spec.lanes
    elements, vectors = spec.rows * spec.run, spec.run * spec.width
    loads = elements / _vector_length(problem) + ceildiv(vectors * item, MAX_ALIGNMENT)
    conversions = (elements + vectors) * (problem.a.dtype is not problem.accumulator)
    chunk = elements * spec.width * problem.accumulator.itemsize / 4 + conversions + 5 * loads
    each = config.steps * spec.chunks * chunk + 60 + 8 * spec.rows * spec.width
    issue = memory_bound.issue_microseconds(threads * each, gpu)
    # Nothing takes over from a slow block of the only wave. Measured, its steps take about twice as long.
    waves = max(
        threads / (gpu.multiprocessors * _RESIDENT_THREADS), 1.2 if blocks <= gpu.multiprocessors else 2.3
    )
    waiting = waves * config.steps * memory_bound.LATENCY_MICROSECONDS
    memory = roofline.memory_microseconds(problem.bytes_moved + config.scratch_bytes, gpu)
    if (problem.m if spec.along_m else problem.k) * item < CACHE_LINE:
        memory *= _SHORT_LINE_COST
    if item == 2 and roofline.is_like_those_timed(problem, gpu):
        memory = _STREAMING_SHARE * memory + _FIRST_ROWS_MICROSECONDS[spec.width > 1]
    crowding = _WIDE_COST if spec.width > 4 else 1
    waiting *= crowding if 2 * blocks > gpu.multiprocessors else 1
    waiting += _WIDE_MICROSECONDS * (spec.width > 4)
    return memory_bound.overlapped(gpu, blocks, memory, crowding * issue, waiting)


def _reduce_microseconds(config: _Config) -> float:
    return config.spec.split_k * (_REDUCE_MICROSECONDS + config.splits / _SPLITS_PER_MICROSECOND)
