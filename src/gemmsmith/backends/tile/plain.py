"""The catch-all: plans `kernels.plain`, which serves whatever is left."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal
from gemmsmith.backends.tile import operands
from gemmsmith.backends.tile.direct import DirectPlan
from gemmsmith.backends.tile.gemm.limits import problem_refusal
from gemmsmith.backends.tile.loading import load
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import SHORTEST_FULL_SPLIT, TYPES_WITH_MODES
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem
from gemmsmith.core.view import View, dense_strides
from gemmsmith.kernels.spec import RaggedSpec, SimtSpec
from gemmsmith.runtime.gpu import Gpu, Launch

NAME = "plain"


class _Form(NamedTuple):
    """One kernel, with its speed for float32 on an H100."""

    # Of one step along K.
    depth: int
    teraflops: float
    # A step waits for global memory.
    step_microseconds: float
    # The tiles that keep a multiprocessor busy.
    resident: int
    # The share of its time that a tile takes however few of its rows exist.
    least_share: float


# By the width of a tile. A width of 1 is the kernel with a thread for each element.
_FORMS = {1: _Form(1, 3.0, 0.1, 1024, 1), 64: _Form(16, 31.0, 1.0, 4, 0.5), 128: _Form(8, 39.0, 0.8, 1, 0.7)}
# The time that a term takes beside one of float32, by the accumulator's bytes.
_WEIGHTS = {8: 2.8, 16: 6.3}
# A tile's threads store single elements that lie four apart, which bounds a product with a short K.
_RESULTS_PER_MICROSECOND = 250e3
# A part of K is a multiple of this, and so of every depth.
_GRAIN = 16
_MOST_PARTS = 1 << 16
# Under batch invariance K is cut for a single row as it is for many, which then pay for the partial sums.
# Parts this long keep that to a few percent, and this many sums to a row keep their memory in bounds.
_INVARIANT_LENGTH, _INVARIANT_SUMS = 1024, 1 << 14
_MOST_SCRATCH_BYTES = 64 << 20
# With fewer terms for each multiprocessor, and a K this long, cuBLAS sums only 32 or 64 of them at a time.
_FINELY_CUT_TERMS, _FINELY_CUT_K = 64**3, 64


def widths(problem: Problem) -> list[int]:
    """The widest tile has 64 sums in each thread, which fit its registers only if they are 32 bits each."""
    if problem.k == 0:
        return [1]
    narrow = max(problem.accumulator.itemsize, problem.a.dtype.itemsize, problem.b.dtype.itemsize) <= 4
    return [1, 64, 128] if narrow and not problem.block_scales else [1, 64]


@dataclass(frozen=True)
class _Cut:
    """K in at most `most` parts of one length."""

    problem: Problem
    most: int

    @property
    def length(self) -> int:
        return round_up(
            ceildiv(self.problem.k, self.most), SCALE_BLOCK if self.problem.block_scales else _GRAIN
        )

    @property
    def parts(self) -> int:
        return ceildiv(self.problem.k, self.length) if self.problem.k else 1

    @property
    def dtype(self) -> DType:
        return self.problem.scalar_type if self.problem.block_scales else self.problem.accumulator

    @property
    def shape(self) -> tuple[int, ...]:
        return self.parts, *self.problem.batch, self.problem.m, self.problem.n

    @property
    def scratch_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize if self.parts > 1 else 0

    def as_batch(self) -> Problem:
        """The product that makes the partial sums. Its first batch axis counts the parts."""
        *batch_strides, row_stride, _ = dense_strides(self.shape)
        repeated = self.problem.with_operands(
            lambda operand: dataclasses.replace(operand, batch_strides=(0, *operand.batch_strides))
        )
        return dataclasses.replace(
            repeated,
            batch=self.shape[:-2],
            out=Operand(self.dtype, tuple(batch_strides), row_stride, 1),
            scalar_type=self.dtype,
            c=None,
            alpha="one",
            beta="zero",
            extras=(),
            function=None,
        )


def microseconds(problem: Problem, gpu: Gpu, width: int, parts: int = 1) -> float:
    form, cut = _FORMS[width], _Cut(problem, parts)
    steps = ceildiv(min(cut.length, problem.k), form.depth)
    tiles = cut.parts * _tile_count(problem, width)
    if width > 1:
        tiles = round_up(tiles, gpu.multiprocessors)
    # Finding an element's place and storing it costs about as much as this many steps of its sum.
    length = steps * form.depth + 8
    weight = _WEIGHTS.get(problem.accumulator.itemsize, 1) * max(min(problem.m / width, 1), form.least_share)
    if width == 1 and cut.parts > 1:
        # Threads that work on different parts share no cache lines, and the fewer results the more so.
        weight *= 4 + 20 / (problem.m * problem.n)
    arithmetic = roofline.arithmetic_microseconds(2 * tiles * width**2 * length * weight, form.teraflops, gpu)
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
    results = cut.parts * _tile_count(problem, 1)
    storing = results / (_RESULTS_PER_MICROSECOND * roofline.relative_size(gpu)) if width > 1 else 0
    time = roofline.LAUNCH_MICROSECONDS + max(arithmetic, memory, storing, steps * form.step_microseconds)
    if cut.parts > 1:
        time += roofline.LAUNCH_MICROSECONDS + roofline.memory_microseconds(2 * cut.scratch_bytes, gpu)
    return time


def _tile_count(problem: Problem, width: int) -> int:
    return problem.batch_count * ceildiv(problem.m, width) * ceildiv(problem.n, width)


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    return restore(problem, gpu, min(variants(problem, gpu), key=lambda x: microseconds(problem, gpu, **x)))


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    return [_knobs(width, parts) for width in widths(problem) for parts in _part_counts(problem, gpu, width)]


def _knobs(width: int, parts: int) -> Knobs:
    return {"width": width} if parts == 1 else {"width": width, "parts": parts}


def _part_counts(problem: Problem, gpu: Gpu, width: int) -> list[int]:
    """One, and enough to give each multiprocessor a tile or to fill it."""
    if problem.batch_invariant:
        return [invariant_parts(problem)]
    # Somewhat larger products may be split, and longer parts must not outrun that with more error.
    if needs_short_sums(problem, gpu, 4 if problem.k >= SHORTEST_FULL_SPLIT else 1):
        return [_Cut(problem, _MOST_PARTS).parts]
    room = _MOST_SCRATCH_BYTES // (_tile_count(problem, 1) * _Cut(problem, 1).dtype.itemsize)
    fills = (
        each * gpu.multiprocessors // _tile_count(problem, width) for each in (1, _FORMS[width].resident)
    )
    return sorted({1, *(_Cut(problem, max(min(fill, room, _MOST_PARTS), 1)).parts for fill in fills)})


def needs_short_sums(problem: Problem, gpu: Gpu, margin: int = 1) -> bool:
    """Whether a vendor's kernel would cut K so finely that only the shortest parts make less error.

    On dense data `precision="full"` aims for no more error than that kernel's, and splitting has more.
    """
    is_full = problem.product in TYPES_WITH_MODES and problem.precision == "full"
    terms = problem.m * problem.n * max(problem.k, SHORTEST_FULL_SPLIT)
    is_small = terms < margin * _FINELY_CUT_TERMS * gpu.multiprocessors
    return is_full and is_small and not problem.batch and problem.k >= _FINELY_CUT_K


def invariant_parts(problem: Problem) -> int:
    """From K and N alone."""
    return _Cut(problem, max(min(problem.k // _INVARIANT_LENGTH, _INVARIANT_SUMS // problem.n), 1)).parts


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    usual = invariant_parts(problem) if problem.batch_invariant else 1
    width, parts = knobs.get("width"), knobs.get("parts", usual)
    if problem.batch_invariant and _rounds_on_tensor_cores(problem):
        reason = "it rounds otherwise than tensor cores, and batch_invariant allows only one way"
    elif not set(knobs) <= {"width", "parts"} or type(width) is not int or width not in widths(problem):
        reason = f"its knobs are parts, and width, one of {widths(problem)} here, not {dict(knobs)}"
    elif type(parts) is not int or not 1 <= parts <= _MOST_PARTS:
        reason = f"{parts!r} is no value for its knob 'parts'"
    elif problem.batch_invariant and parts != usual:
        reason = f"batch_invariant=True fixes the parts of K at {usual}"
    else:
        return _candidate(problem, gpu, width, _Cut(problem, parts).parts)
    return Refusal("tile", NAME, reason)


def _rounds_on_tensor_cores(problem: Problem) -> bool:
    """Whether they would take a single row, and make another sum of it than this kernel."""
    row = dataclasses.replace(problem, batch=(), m=1)
    return not problem.accumulator.is_integer and problem_refusal(row) is None


def _candidate(problem: Problem, gpu: Gpu, width: int, parts: int) -> Candidate:
    how = "a thread for each element" if width == 1 else f"{width}x{width} tiles in shared memory"
    cut = f", K cut into {parts} parts" if parts > 1 else ""
    reason = f"{how}, {problem.accumulator} multiply-adds in the order of K{cut}; no copies"
    build = functools.partial(_build, problem, gpu, width, parts)
    return Candidate(
        "tile", NAME, _knobs(width, parts), microseconds(problem, gpu, width, parts), reason, build
    )


def _build(given: Problem, gpu: Gpu, width: int, parts: int) -> Plan:
    # Neighbouring threads take neighbouring columns. Exchanging complex factors would reorder their terms.
    swap = given.out.is_by_columns and not (given.batch_invariant and given.product.is_complex)
    cut = _Cut(given.transposed() if swap else given, parts)
    plan = functools.partial(DirectPlan, NAME, given, _knobs(width, parts), swap)
    if parts == 1:
        return plan(prepare(cut.problem, gpu, width))
    launch = prepare(cut.as_batch(), gpu, width, split_length=cut.length)
    # The partial sums pass through an epilogue too, whose `alpha` is one.
    return plan(
        lambda stream, *addresses: launch(stream, *addresses, 1), _gather(cut, gpu), cut.scratch_bytes
    )


def prepare(
    problem: Problem,
    gpu: Gpu,
    width: int,
    ragged: RaggedSpec | None = None,
    first: Mapping[str, View] | None = None,
    **fixed: int,
) -> Launch:
    """The launch takes the addresses of `first` first."""
    a, b, scales = problem.a, problem.b, operands.block_scale_forms(problem)
    forms = operands.loose_form(a), operands.loose_form(b)
    epilogue = operands.epilogue_config(problem, loose=True)
    along_k = (not a.is_by_columns, b.is_by_columns) if width > 1 else None
    config = SimtSpec(
        *forms,
        problem.accumulator,
        epilogue,
        len(problem.batch),
        scales,
        "split_length" in fixed,
        along_k,
        ragged,
    )
    views = {**(first or {}), **operands.factor_views(problem), **operands.block_scale_arguments(problem)}
    function = load(gpu, "simt", config, width, _FORMS[width].depth)
    return operands.finishing(function, problem, views, loose=True, **fixed)


def _gather(cut: _Cut, gpu: Gpu) -> Launch:
    problem, (parts, *shape) = cut.problem, cut.shape
    # The lanes decide the order of the sum, so they follow from the parts alone.
    lanes = 1 if parts <= 32 else 32 if parts <= 2048 else 256
    function = load(
        gpu, "reduce:simt_reduce", operands.epilogue_config(problem, loose=True), cut.dtype, len(shape), lanes
    )
    count = math.prod(shape)
    partial = operands.view_of(Operand(cut.dtype, (), count, 1), (parts, count), gpu.device)
    return operands.finishing(function, problem, {"partial": partial}, loose=True)
