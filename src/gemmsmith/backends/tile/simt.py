"""The SIMT kernel, on ordinary multiply-adds: the algorithms that serve whatever is left."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import copy, ragged
from gemmsmith.backends.tile.arguments import (
    REDUCE_NOTE,
    block_scale_arguments,
    block_scale_specs,
    epilogue_arguments,
    epilogue_spec,
    factor_arguments,
    loose_spec,
)
from gemmsmith.backends.tile.gemm import reject_sizes
from gemmsmith.backends.tile.tensor_cores import TensorCores, reject_types
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import TYPES_WITH_MODES
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem
from gemmsmith.core.view import dense_strides
from gemmsmith.kernels.spec import RaggedSpec, SimtSpec
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, KernelArguments, Tensor
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu


class _Variant(NamedTuple):
    """One kernel, with its speed for float32 on an H100."""

    # Of one step along K.
    depth: int
    teraflops: float
    # A step waits for global memory.
    step_microseconds: float
    # The tiles that keep an SM busy.
    resident: int
    # The share of its time that a tile takes however few of its rows exist.
    least_share: float


# By the width of a tile. A width of 1 is the kernel with a thread for each element.
_VARIANTS = {
    1: _Variant(1, 3.0, 0.1, 1024, 1),
    64: _Variant(16, 31.0, 1.0, 4, 0.5),
    128: _Variant(8, 39.0, 0.8, 1, 0.7),
}
# The time that a term takes beside one of float32, by the accumulator's bytes.
_WEIGHTS = {8: 2.8, 16: 6.3}
# A tile's threads store single elements that lie four apart, which bounds a product with a short K.
_RESULTS_PER_MICROSECOND = 250e3
# A split of K is a multiple of this, and so of every depth.
_GRAIN = 16
_MOST_SPLITS = 1 << 16
# Under batch invariance K is split for a single row as it is for many, which then pay for the partial sums.
# Splits this long keep that to a few percent, and this many sums to a row keep their memory in bounds.
_INVARIANT_LENGTH, _INVARIANT_SUMS = 1024, 1 << 14
_MOST_SCRATCH_BYTES = 64 << 20
# With fewer terms for each SM, and a K this long, cuBLAS sums only 32 or 64 of them at a time.
_FINELY_SPLIT_TERMS, _FINELY_SPLIT_K = 64**3, 64
# A shorter K counts as this long.
_SHORT_K = 256


def widths(problem: Problem) -> list[int]:
    """The widest tile has 64 sums in each thread, which fit its registers only if they are 32 bits each."""
    if problem.k == 0:
        return [1]
    narrow = max(problem.accumulator.itemsize, problem.a.dtype.itemsize, problem.b.dtype.itemsize) <= 4
    return [1, 64, 128] if narrow and not problem.block_scales else [1, 64]


@dataclass(frozen=True)
class _SplitK:
    """K in at most `most` splits of one length."""

    problem: Problem
    most: int

    @property
    def length(self) -> int:
        return round_up(
            ceildiv(self.problem.k, self.most), SCALE_BLOCK if self.problem.block_scales else _GRAIN
        )

    @property
    def splits(self) -> int:
        return ceildiv(self.problem.k, self.length) if self.problem.k else 1

    @property
    def dtype(self) -> DType:
        return self.problem.scalar_type if self.problem.block_scales else self.problem.accumulator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.splits, *self.problem.batch, self.problem.m, self.problem.n

    @property
    def scratch_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.splits > 1 else 0

    def as_batch(self) -> Problem:
        """The product that makes the partial sums. Its first batch axis counts the splits."""
        *batch_strides, row_stride, _ = dense_strides(self.shape)
        repeated = self.problem.map_operands(
            lambda operand: replace(operand, batch_strides=(0, *operand.batch_strides)), batch=self.shape[:-2]
        )
        partials = Operand(self.dtype, tuple(batch_strides), row_stride, 1, name="partials")
        return replace(repeated.summed_into(partials), scalar_type=self.dtype)


def microseconds(problem: Problem, gpu: Gpu, width: int, splits: int = 1) -> float:
    """The time of the product's own kernel."""
    return _microseconds(problem, gpu, width, splits, roofline.memory_microseconds(problem.bytes_moved, gpu))


def _microseconds(problem: Problem, gpu: Gpu, width: int, splits: int, memory: float) -> float:
    variant, split_k = _VARIANTS[width], _SplitK(problem, splits)
    steps = ceildiv(min(split_k.length, problem.k), variant.depth)
    tiles = split_k.splits * _tile_count(problem, width)
    if width > 1:
        tiles = round_up(tiles, gpu.multiprocessors)
    # Finding an element's place and storing it costs about as much as this many steps of its sum.
    length = steps * variant.depth + 8
    weight = _WEIGHTS.get(problem.accumulator.itemsize, 1) * max(
        min(problem.m / width, 1), variant.least_share
    )
    if width == 1 and split_k.splits > 1:
        # Threads that work on different splits share no cache lines, and the fewer results the more so.
        weight *= 4 + 20 / (problem.m * problem.n)
    arithmetic = roofline.arithmetic_microseconds(
        2 * tiles * width**2 * length * weight, variant.teraflops, gpu
    )
    results = split_k.splits * _tile_count(problem, 1)
    storing = results / (_RESULTS_PER_MICROSECOND * roofline.relative_size(gpu)) if width > 1 else 0
    return roofline.LAUNCH_MICROSECONDS + max(arithmetic, memory, storing, steps * variant.step_microseconds)


def _reduce_microseconds(split_k: _SplitK, gpu: Gpu) -> float:
    size = 2 * split_k.scratch_bytes
    return copy.microseconds(size, gpu) if size else 0


def ragged_microseconds(problem: Problem, gpu: Gpu, width: int) -> float:
    average = ragged.average_length(problem)
    if problem.ragged == "k":
        return microseconds(replace(problem, k=average), gpu, width)
    # Uneven groups leave about half of their last tiles empty.
    return microseconds(replace(problem, m=average + min(average, width // 2)), gpu, width)


def _tile_count(problem: Problem, width: int) -> int:
    return problem.batch_count * ceildiv(problem.m, width) * ceildiv(problem.n, width)


def _split_counts(problem: Problem, gpu: Gpu, width: int) -> list[int]:
    """One, and enough to give each SM a tile or to fill it."""
    if problem.batch_invariant:
        return [invariant_splits(problem)]
    # Somewhat larger products may be emulated, and longer splits must not outrun that with more error.
    if needs_short_sums(problem, gpu, 4 if problem.k >= _SHORT_K else 1):
        return [_SplitK(problem, _MOST_SPLITS).splits]
    room = _MOST_SCRATCH_BYTES // (_tile_count(problem, 1) * _SplitK(problem, 1).dtype.itemsize)
    fills = (
        each * gpu.multiprocessors // _tile_count(problem, width) for each in (1, _VARIANTS[width].resident)
    )
    return sorted({1, *(_SplitK(problem, max(min(fill, room, _MOST_SPLITS), 1)).splits for fill in fills)})


def needs_short_sums(problem: Problem, gpu: Gpu, margin: int = 1) -> bool:
    """Whether a vendor's kernel would split K so finely that only the shortest splits make less error.

    On dense data `precision="full"` aims for no more error than that kernel's, and emulation has more.
    """
    is_full = problem.product in TYPES_WITH_MODES and problem.precision == "full"
    terms = problem.m * problem.n * max(problem.k, _SHORT_K)
    is_small = terms < margin * _FINELY_SPLIT_TERMS * gpu.multiprocessors
    return is_full and is_small and not problem.batch and problem.k >= _FINELY_SPLIT_K


def invariant_splits(problem: Problem) -> int:
    """From K and N alone."""
    return _SplitK(problem, max(min(problem.k // _INVARIANT_LENGTH, _INVARIANT_SUMS // problem.n), 1)).splits


class Simt(Algorithm[Problem]):
    family, name = "tile", "plain"
    knobs = {"width": Knob(int, tuple(_VARIANTS)), "parts": Knob(int, range(1, _MOST_SPLITS + 1), None)}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        row = replace(problem, batch=(), m=1)
        if problem.batch_invariant and not (
            problem.accumulator.is_integer or reject_types(row) or reject_sizes(row)
        ):
            return "it rounds otherwise than tensor cores, and batch_invariant allows only one way"
        return None

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        memory = roofline.memory_microseconds(problem.bytes_moved, gpu)

        def time(knobs: Knobs) -> float:
            reduce = _reduce_microseconds(_SplitK(problem, knobs["parts"]), gpu)
            return _microseconds(problem, gpu, knobs["width"], knobs["parts"], memory) + reduce

        options = [
            {"width": x, "parts": splits}
            for x in widths(problem)
            for splits in _split_counts(problem, gpu, x)
        ]
        return options if exhaustive else [min(options, key=time)]

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        usual = invariant_splits(problem) if problem.batch_invariant else 1
        width, splits = knobs["width"], knobs.get("parts", usual)
        if width not in widths(problem):
            raise Rejected(f"its knob 'width' is one of {widths(problem)} here, not {width}")
        if problem.batch_invariant and splits != usual:
            raise Rejected(f"batch_invariant=True fixes the splits of K at {usual}")
        splits = _SplitK(problem, splits).splits
        time, note = (
            microseconds(problem, plan.gpu, width, splits),
            f"{describe(problem, width)} in the order of K",
        )
        # Adjacent threads take adjacent columns. Exchanging complex factors would reorder their terms.
        swap = problem.out.is_by_columns and not (problem.batch_invariant and problem.product.is_complex)
        split_k = _SplitK(problem.transposed() if swap else problem, splits)
        if copy.suits_tiles(split_k.problem):
            plan.knobs = {"width": width}
            copy.in_tiles(plan, split_k.problem)
        elif splits == 1:
            plan.knobs = {"width": width}
            emit_product(plan, split_k.problem, width, {}, time, note)
        else:
            plan.knobs["parts"] = splits
            plan.scratch("partials", split_k.scratch_bytes)
            length = {"split_length": split_k.length}
            emit_product(plan, split_k.as_batch(), width, length, time, f"{note}, {splits}-way split-K")
            _emit_reduce(plan, split_k)


class RaggedSimt(Algorithm[Problem]):
    family, name = "tile", "ragged plain"
    knobs = {"width": Knob(int, (64, 128))}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if problem.batch_invariant and TensorCores("").reject(problem, gpu) is None:
            return "batch_invariant=True keeps these types on tensor cores at every size"
        return ragged.reject(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        options = [width for width in widths(problem) if width > 1] or [64]
        if not exhaustive:
            options = [min(options, key=lambda width: ragged_microseconds(problem, gpu, width))]
        return [{"width": width} for width in options]

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        if (width := knobs["width"]) not in (64, *widths(problem)):
            raise Rejected(f"its knob 'width' is 64 here, not {width}")
        tables, time = ragged.emit_tables(plan, problem, width), ragged_microseconds(problem, plan.gpu, width)
        emit_product(plan, problem, width, tables, time, describe(problem, width))


def describe(problem: Problem, width: int) -> str:
    how = "a thread for each element" if width == 1 else f"{width}x{width} tiles in shared memory"
    return f"{how}, {problem.accumulator} multiply-adds"


def emit_product(
    plan: Builder, problem: Problem, width: int, given: KernelArguments, *about: Any, below: int | None = None
) -> None:
    """With `below`, a ragged K takes only the groups that are shorter than that."""
    a, b = problem.a, problem.b
    spec = SimtSpec(
        *(loose_spec(a), loose_spec(b), problem.accumulator, epilogue_spec(problem, loose=True)),
        len(problem.batch),
        block_scale_specs(problem),
        split_k="split_length" in given,
        along_k=(not a.is_by_columns, b.is_by_columns) if width > 1 else None,
        ragged=problem.ragged and RaggedSpec(problem.ragged, below=below),
    )
    inputs = {**given, **factor_arguments(problem), **block_scale_arguments(problem)}
    kernel = Kernel("simt", (spec, width, _VARIANTS[width].depth))
    plan.launch("simt", kernel, inputs | epilogue_arguments(problem, loose=True), *about)


def _emit_reduce(plan: Builder, split_k: _SplitK) -> None:
    problem, (splits, *shape) = split_k.problem, split_k.shape
    # The lanes decide the order of the sum, so they follow from the splits alone.
    lanes = 1 if splits <= 32 else 32 if splits <= 2048 else 256
    kernel = Kernel(
        "reduce:simt_reduce", (epilogue_spec(problem, loose=True), split_k.dtype, len(shape), lanes)
    )
    count = math.prod(shape)
    arguments: dict[str, Any] = {"partial": Tensor("partials", (splits, count), (count, 1), split_k.dtype)}
    arguments |= epilogue_arguments(problem, loose=True)
    plan.launch("splitk_reduce", kernel, arguments, _reduce_microseconds(split_k, plan.gpu), REDUCE_NOTE)
