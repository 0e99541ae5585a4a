"""How the tensor-core GEMM reads an operand in each encoding: where it lies, or from a copy in scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from gemmsmith.backends import roofline
from gemmsmith.backends.quantized.operands import section_of
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import Side, factor_name, lines_of, tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Folded, FusedSlices, Gathered, Operand, Problem, Slices
from gemmsmith.core.structure import Structure
from gemmsmith.kernels.gemm.spec import (
    TRANSPOSED_SQUARE,
    Load,
    LoadGathered,
    LoadRepeatingRows,
    LoadSlices,
    LoadTriangle,
    LoadUnsplit,
    MainLoop,
    Tiling,
)
from gemmsmith.kernels.slices.spec import BLOCK, RANGE_DEPTH, RUN, STRIP, ComplexAs, SourceSpec
from gemmsmith.kernels.spec import DIAGONAL_BLOCK, TensorSpec
from gemmsmith.planner.builder import Builder, Staged, Tensor, distinct_shape, staged
from gemmsmith.runtime.gpu import Gpu

# In microseconds, between kernels that may start early.
GAP = 1.5
_TMA_STRIDE_LIMIT = 1 << 40
# Beyond this many rows, few products take tiles of one consumer.
_MOST_TOKENS = 512


def suits_tma(operand: Operand) -> bool:
    return all(0 <= step * operand.dtype.itemsize < _TMA_STRIDE_LIMIT for step in operand.strides)


@dataclass(frozen=True)
class Factor:
    """A dense A or B, transposed if need be so that its last axis is the one that the kernel loads along."""

    side: Side
    # What its scratch is named after.
    name: str
    given: Operand
    # A broadcast batch axis has length one.
    shape: tuple[int, ...]
    k_major: bool
    # What the kernel loads it as.
    dtype: DType

    @cached_property
    def copy(self) -> Staged | None:
        """Its aligned copy, unless the kernel can read it where it lies."""
        given, spec = self.given, tensor_spec(self.given)
        has_rows = spec.unit_axis == -1 and given.row_stride >= self.shape[-1]
        if self.dtype is given.dtype and has_rows and spec.alignment == MAX_ALIGNMENT and suits_tma(given):
            return None
        return staged(f"{self.name}_aligned", self.dtype, self.shape)

    @property
    def loaded(self) -> Operand:
        return self.given if self.copy is None else self.copy.operand

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        """The kernel's part that loads it."""
        # Beside several consumers, the producer has too few registers to repeat rows.
        can_repeat = main_loop == "wgmma" and tiling.num_consumers == 1 and tiling.cluster_n <= 2
        # The test slows the producer down, so it is left out for what are surely weights of whole tiles.
        is_whole = self.shape[-2] > _MOST_TOKENS and self.shape[-2] % tiling.block_m == 0
        repeats = can_repeat and self.side == "a" and self.k_major and not is_whole
        return (LoadRepeatingRows if repeats else Load)(self.dtype, self.k_major)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        """Why it cannot be loaded in such tiles."""
        return None

    def microseconds(self, gpu: Gpu) -> float:
        """The time of the steps which `emit` adds."""
        return 0 if self.copy is None else GAP + roofline.memory_microseconds(2 * self.copy.size, gpu)

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        """Adds any steps that prepare it, and gives the kernel's arguments for it."""
        if self.copy is not None:
            copy.repack(plan, self.shape, self.given, plan.matrices(self.copy), self.microseconds(plan.gpu))
        return {self.side: Tensor.of(self.loaded, self.shape)}


@dataclass(frozen=True)
class TwinFactor(Factor):
    """The B of a gram product, which is loaded from A's copy, and so has A's `name`."""

    def microseconds(self, gpu: Gpu) -> float:
        return 0

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        return {self.side: Tensor.of(self.loaded, self.shape)}


@dataclass(frozen=True)
class TriangleFactor(Factor):
    """A stored triangle, read in place but for its diagonal blocks, which are written out whole."""

    @property
    def _structure(self) -> Structure:
        assert self.given.structure is not None
        return self.given.structure

    @cached_property
    def _blocks(self) -> Staged:
        return staged(f"{self.name}_diagonal", self.dtype, (*self.shape[:-1], DIAGONAL_BLOCK))

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadTriangle(self.dtype, self.k_major, self._structure)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        extent = tiling.block_m if self.side == "a" else tiling.block_n
        divides = self.copy is None and DIAGONAL_BLOCK % tiling.block_k == DIAGONAL_BLOCK % extent == 0
        has_squares = main_loop == "wgmma" and tiling.consumer_rows == tiling.block_k == TRANSPOSED_SQUARE
        if divides and (
            self._structure.kind == "triangular" or (has_squares and self.side == "a" and self.k_major)
        ):
            return None
        return (
            f"a stored half needs aligned rows and tiles that divide {DIAGONAL_BLOCK}, "
            f"and if symmetric to be wgmma's A in squares of {TRANSPOSED_SQUARE}"
        )

    def microseconds(self, gpu: Gpu) -> float:
        return copy.microseconds(2 * self._blocks.size, gpu)

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        copies = [f"copies only the diagonal blocks of {self.given.name}"]
        blocks, time = plan.matrices(self._blocks), self.microseconds(plan.gpu)
        copy.expand(plan, self.shape, self.given, blocks, time, diagonal_blocks=True, copies=copies)
        return {self.side: Tensor.of(self.given, self.shape), f"{self.side}_diagonal": self._blocks.tensor}


@dataclass(frozen=True)
class GatheredFactor(Factor):
    """Rows that are picked from where they lie. `shape` is that of the picked ones."""

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadGathered(self.dtype, self.k_major)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        if self.copy is not None or self.shape[-1] * self.dtype.itemsize % MAX_ALIGNMENT:
            return f"gathered rows must start and end on multiples of {MAX_ALIGNMENT} bytes"
        if (tiling.cluster_n if self.side == "a" else tiling.cluster_m) > 1 or tiling.num_consumers > 2:
            return "blocks cannot share gathered rows, and the threads that load them need registers"
        return None

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        given, (length, width) = self.given, self.shape[-2:]
        assert isinstance(given.encoding, Gathered)
        return {
            self.side: Tensor(given.name, (given.encoding.lines, width), given.strides[-2:], self.dtype),
            f"{self.side}_rows": Tensor(given.encoding.indices, (length,), (1,), dtypes.int32),
        }


@dataclass(frozen=True)
class QuantizedFactor(Factor):
    """Codes that run along K, and are read where they lie. A subclass says how they are loaded."""

    @classmethod
    def of(cls, problem: Problem, side: Side, dtype: DType) -> Self:
        given = problem.a if side == "a" else problem.b
        shape = distinct_shape(given, problem.shape_of(given))
        return cls(side, factor_name(problem, side), given, shape, True, dtype)

    @property
    def copy(self) -> None:
        return None

    def section(self, plan: Builder, name: str) -> Tensor:
        return section_of(plan, self.shape[:-2], self.given, name)


@dataclass(frozen=True)
class SlicedFactor(Factor):
    """Slices that an earlier step has written. `shape` is that of one slice."""

    @property
    def encoding(self) -> Slices:
        assert isinstance(self.given.encoding, Slices)
        return self.given.encoding

    @property
    def size(self) -> int:
        """The bytes of all slices."""
        return self.encoding.scheme.pieces * self.encoding.stride * self.dtype.itemsize

    @cached_property
    def source_spec(self) -> SourceSpec:
        source = self.encoding.source
        if source.dtype.is_complex:
            return SourceSpec(TensorSpec(dtypes.float32, -1, 8), self.k_major, complex_as(self.side, source))
        spec = tensor_spec(source)
        if isinstance(folded := source.encoding, Folded):
            *_, length = (tensor := self._folded_source(folded)).shape
            steps = [step * source.dtype.itemsize for step in tensor.strides[:-1]]
            is_aligned = length % RUN == 0 and math.gcd(source.alignment, *steps) == MAX_ALIGNMENT
            spec = replace(spec, alignment=MAX_ALIGNMENT if is_aligned else source.dtype.itemsize)
            folds = len(folded.rows), len(folded.columns)
            return SourceSpec(spec, self.k_major, None, RUN if is_aligned else 1, folds)
        is_whole = (
            spec.unit_axis and spec.alignment == MAX_ALIGNMENT and self.shape[spec.unit_axis] % RUN == 0
        )
        return SourceSpec(spec, self.k_major, None, RUN if is_whole else 1)

    def source_arguments(self, name: str) -> dict[str, Tensor | float]:
        """What was split, under that parameter's name."""
        source, (*batch, rows, columns) = self.encoding.source, self.shape
        if isinstance(source.encoding, Folded):
            return {name: self._folded_source(source.encoding)}
        per_row, per_column = real_factors(self.side, source)[:: 1 if self.k_major else -1]
        sign = {f"{name}_sign": -1.0 if source.conjugated else 1.0} if source.dtype.is_complex else {}
        return {name: Tensor.of(source, (*batch, rows // per_row, columns // per_column)), **sign}

    def _folded_source(self, folded: Folded) -> Tensor:
        """With its contiguous side last."""
        source = self.encoding.source
        outer, inner = (folded.rows, folded.columns)[:: 1 if source.column_stride == 1 else -1]
        shape, strides = zip(*outer, *inner, strict=True)
        return Tensor(
            source.name, (*self.shape[:-2], *shape), (*source.batch_strides, *strides), source.dtype
        )

    def slices(self, unit: int = 1) -> Tensor:
        """All of them, with rows whose length is rounded up to a multiple of `unit`."""
        shape = (self.encoding.scheme.pieces, *self.shape[:-1], round_up(self.shape[-1], unit))
        return Tensor(self.given.name, shape, (self.encoding.stride, *self.given.strides), self.dtype)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """Scaled slices have a scale for each square block."""
        return (*self.shape[:-2], *(ceildiv(size, BLOCK) for size in self.shape[-2:]))

    @property
    def ranges_shape(self) -> tuple[int, ...]:
        lines, k = self.shape[-2:][:: 1 if self.k_major else -1]
        return (*self.shape[:-2], ceildiv(lines, BLOCK), ceildiv(k, RANGE_DEPTH))

    @property
    def mask_shape(self) -> tuple[int, ...]:
        """The fallback mask has an entry for each strip of M or N."""
        return (*self.shape[:-2], ceildiv(self.shape[-2 if self.k_major else -1], STRIP))

    @property
    def scratch_sizes(self) -> list[int]:
        """The bytes of the slices, and of any scales or ranges."""
        scales = math.prod(self.scales_shape) * self.encoding.scheme.is_scaled
        return [self.size, 4 * scales, 4 * math.prod(self.ranges_shape) * self.encoding.has_ranges]

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadSlices(
            self.dtype, self.k_major, self.encoding.scheme, self.source_spec, self.encoding.has_ranges
        )

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        return self.arguments()

    def arguments(self) -> dict[str, Tensor | float]:
        return {self.side: self.slices(), **self.source_arguments(f"{self.side}_source")}


@dataclass(frozen=True)
class FusedFactor(SlicedFactor):
    """A float32 operand that is read where it lies, and split by the product's own kernel."""

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadUnsplit(dtypes.float32, self.k_major, self.encoding.scheme, self.source_spec, True)

    def arguments(self) -> dict[str, Tensor | float]:
        source = Tensor.of(self.encoding.source, self.shape)
        return {self.side: source, f"{self.side}_source": source}


def complex_as(side: Side, source: Operand) -> ComplexAs:
    return ("pair" if side == "a" else "square") if source.dtype.is_complex else None


def real_factors(side: Side, source: Operand) -> tuple[int, int]:
    """How much longer an operand is as a real matrix, along M or N and along K."""
    return {None: (1, 1), "pair": (1, 2), "square": (2, 2)}[complex_as(side, source)]


_BY_ENCODING: dict[type, type[Factor]] = {
    type(None): Factor,
    Structure: TriangleFactor,
    Gathered: GatheredFactor,
    Slices: SlicedFactor,
    FusedSlices: FusedFactor,
}


def required_major(problem: Problem, side: Side) -> bool | None:
    """Whether K must be the contiguous axis, if it matters.

    A group may start anywhere, so the ragged axis must not be the one that is loaded along. Bytes have no
    other way, and `float8.py` spaces their groups out.
    """
    is_spaced = problem.a.dtype.itemsize == problem.b.dtype.itemsize == 1
    return {"k": is_spaced, "m" if side == "a" else "n": True}.get(problem.ragged or "")


def stage(problem: Problem, side: Side, dtype: DType, kind: type[Factor] | None = None) -> Factor:
    """One of the problem's factors, to be loaded as `dtype`. By default its encoding decides its `kind`."""
    operand, extent = lines_of(problem, side)
    k_major = required_major(problem, side)
    if k_major is None:
        # Only tcgen05 could transpose bytes, and one way for all generations costs it little.
        k_major = dtype.itemsize == 1 or not operand.is_by_columns
    shape = distinct_shape(operand, (*problem.batch, *(extent, problem.k)[:: 1 if k_major else -1]))
    kind = kind or _BY_ENCODING[type(operand.encoding)]
    factor = kind(
        side, factor_name(problem, side), operand if k_major else operand.transposed(), shape, k_major, dtype
    )
    if side == "b" and problem.pattern.gram and kind is Factor and factor.copy is not None:
        a = stage(problem, "a", dtype)
        is_alike = (type(a), a.given.dtype, a.shape, a.k_major) == (Factor, operand.dtype, shape, k_major)
        if is_alike and a.copy is not None:
            return TwinFactor(side, a.name, factor.given, shape, k_major, dtype)
    return factor
