"""What a scheme makes of a problem, whatever the tiling: the pieces, their real product, and the scratch."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT
from gemmsmith.backends.tile.gemm.recipe import with_batch_axis
from gemmsmith.backends.tile.operands import form_of, packed, view_of
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import FULL_SCHEME, Scheme
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.core.view import Device, View
from gemmsmith.kernels.slices.spec import BLOCK, RUN, STRIP, ComplexAs, SourceSpec
from gemmsmith.kernels.spec import TensorSpec

# Whole cache lines, where the padding is a small share of a row.
_LONG_ROW, _LINE_BYTES = 512, 128
# A shorter row is padded too much, and loads slowly.
_SHORT_ROW = 32


@dataclass(frozen=True)
class Side:
    """A or B, turned so that its last axis is the contiguous one of its pieces."""

    given: Operand
    # A broadcast batch axis has length one.
    shape: tuple[int, ...]
    k_major: bool
    complex_as: ComplexAs
    scheme: Scheme

    @staticmethod
    def of(name: str, problem: Problem, scheme: Scheme) -> Side:
        operand, extent = (problem.a, problem.m) if name == "a" else (problem.b.transposed(), problem.n)
        batch = [size if step else 1 for size, step in zip(problem.batch, operand.batch_strides, strict=True)]
        k_major = not operand.is_by_columns
        if isinstance(problem, RaggedProblem) and (problem.axis == "k" or name == "a"):
            # A group may start anywhere, so the ragged axis must not be the one that is loaded along.
            k_major = problem.axis == "m"
        elif min(extent, problem.k) < _SHORT_ROW:
            k_major = problem.k >= extent
        complex_as: ComplexAs = ("pair" if name == "a" else "square") if operand.dtype.is_complex else None
        if k_major:
            return Side(operand, (*batch, extent, problem.k), True, complex_as, scheme)
        return Side(operand.transposed(), (*batch, problem.k, extent), False, complex_as, scheme)

    @cached_property
    def form(self) -> SourceSpec:
        if self.complex_as:
            return SourceSpec(TensorSpec(dtypes.float32, -1, 8), self.k_major, self.complex_as)
        form = form_of(self.given)
        if form.unit_axis is None:
            return SourceSpec(form, self.k_major)
        is_whole = form.alignment == MAX_ALIGNMENT and self.shape[form.unit_axis] % RUN == 0
        return SourceSpec(form, self.k_major, None, RUN if is_whole else 1)

    @cached_property
    def real_shape(self) -> tuple[int, ...]:
        *batch, rows, columns = self.shape
        along_k, across = (2 if self.complex_as else 1), (2 if self.complex_as == "square" else 1)
        return (
            (*batch, rows * across, columns * along_k)
            if self.k_major
            else (*batch, rows * along_k, columns * across)
        )

    @cached_property
    def pieces(self) -> tuple[Operand, int]:
        """With the piece as its first batch axis, and their bytes."""
        *batch, rows, columns = self.real_shape
        row_bytes = _LINE_BYTES if columns >= _LONG_ROW else MAX_ALIGNMENT
        operand, size = packed(self.scheme.dtype, (self.scheme.pieces, *batch), rows, columns, row_bytes)
        return operand, round_up(size, SCRATCH_ALIGNMENT)

    def source_view(self, device: Device) -> View:
        return view_of(self.given, self.shape, device)

    def pieces_view(self, device: Device, unit: int = 1) -> View:
        """With rows whose length is rounded up to a multiple of `unit`."""
        *matrix, columns = self.real_shape
        return view_of(self.pieces[0], (self.scheme.pieces, *matrix, round_up(columns, unit)), device)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return (*self.real_shape[:-2], *(ceildiv(size, BLOCK) for size in self.real_shape[-2:]))

    @property
    def verdicts_shape(self) -> tuple[int, ...]:
        return (*self.real_shape[:-2], ceildiv(self.real_shape[-2 if self.k_major else -1], STRIP))

    @property
    def scratch_bytes(self) -> int:
        """The pieces, and then any scales."""
        return self.pieces[1] + self.scheme.is_scaled * round_up(
            4 * math.prod(self.scales_shape), SCRATCH_ALIGNMENT
        )

    @property
    def piece(self) -> Operand:
        """One piece, as M or N by K."""
        pieces = self.pieces[0]
        steps = (step * (size > 1) for step, size in zip(pieces.batch_strides[1:], self.shape, strict=False))
        operand = dataclasses.replace(pieces, batch_strides=tuple(steps))
        return operand if self.k_major else operand.transposed()


class Offsets(NamedTuple):
    """Where things lie in the scratch, after the pieces and scales of `a` and then of `b`."""

    sums: int
    alarm: int
    verdicts: tuple[int, int]
    end: int


@dataclass(frozen=True)
class Splitting:
    given: Problem
    scheme: Scheme
    swap: bool

    @cached_property
    def problem(self) -> Problem:
        """Perhaps transposed, and with at least one batch axis."""
        return with_batch_axis(self.given.transposed() if self.swap else self.given)

    @cached_property
    def a(self) -> Side:
        return Side.of("a", self.problem, self.scheme)

    @cached_property
    def b(self) -> Side:
        return Side.of("b", self.problem, self.scheme)

    @property
    def shares_pieces(self) -> bool:
        """Whether `b` is `a` transposed, so that one splitting serves both."""
        a, b = self.a, self.b
        return self.problem.pattern.gram and not a.complex_as and (a.shape, a.k_major) == (b.shape, b.k_major)

    @property
    def sides(self) -> tuple[Side, ...]:
        """Those that are split."""
        return (self.a,) if self.shares_pieces else (self.a, self.b)

    @cached_property
    def sums(self) -> tuple[Operand, int] | None:
        """Complex sums in scratch, and their bytes, unless they can go straight to `out`."""
        problem, out = self.problem, self.problem.out
        is_bare = problem.alpha == "one" and problem.c is None and not problem.is_fused
        if not problem.product.is_complex or (
            is_bare and out.dtype is dtypes.complex64 and out.column_stride == 1
        ):
            return None
        operand, size = packed(dtypes.complex64, problem.batch, problem.m, problem.n)
        return operand, round_up(size, SCRATCH_ALIGNMENT)

    @cached_property
    def real(self) -> Problem:
        """The product of one piece of each input."""
        problem = self.problem
        if problem.product.is_complex:
            out = problem.out if self.sums is None else self.sums[0]
            *batch_strides, row_stride = (2 * step for step in out.strides[:-1])
            out = Operand(dtypes.float32, tuple(batch_strides), row_stride, 1, out.alignment)
            types = dtypes.float32, dtypes.float32, dtypes.float32
            sizes = problem.m, 2 * problem.n, 2 * problem.k
            problem = Problem(problem.device, problem.batch, *sizes, problem.a, problem.b, None, out, *types)
        return dataclasses.replace(
            problem, a=self.a.piece, b=self.b.piece.transposed(), product=self.scheme.dtype
        )

    @cached_property
    def fallback(self) -> Splitting | None:
        """What takes the bands that float16 pieces cannot hold."""
        return dataclasses.replace(self, scheme=FULL_SCHEME) if self.scheme.is_scaled else None

    @cached_property
    def offsets(self) -> Offsets:
        """A fallback runs last, so its pieces take the place of the first ones."""
        pieces = max(sum(side.scratch_bytes for side in each.sides) for each in (self, self.fallback or self))
        alarm = pieces + (self.sums[1] if self.sums else 0)
        if self.fallback is None:
            return Offsets(pieces, alarm, (alarm, alarm), alarm)
        sizes = [round_up(4 * math.prod(side.verdicts_shape), SCRATCH_ALIGNMENT) for side in self.sides]
        first = alarm + SCRATCH_ALIGNMENT
        return Offsets(pieces, alarm, (first, first + sum(sizes[:-1])), first + sum(sizes))
