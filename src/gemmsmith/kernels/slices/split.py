"""The slicing pass: reads an operand once, and writes its slices and whatever the guard needs.

This is the error-free splitting of Ozaki, Ogita, Oishi and Rump (2012). The lifted second float16 slice is
that of Ootomo and Yokota (2022).
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.grouped import GroupedTiles
from gemmsmith.kernels.slices import ranges
from gemmsmith.kernels.slices.fallback import declare_flag
from gemmsmith.kernels.slices.spec import (
    BLOCK,
    LIFT,
    RANGE_DEPTH,
    RUN,
    SECOND_LIFT,
    TOO_LARGE,
    TOP_EXPONENT,
    SourceSpec,
)
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import Index, batch_sizes, broadcast, declare, unravel

_TRANSPOSED_LANES = 8
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# Between these, the product of two scales is a normal number, and no term of a block comes near overflow.
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -63, 40
# Enough to fill a GPU, and few enough to return at once.
_FALLBACK_BLOCKS = 1024


class Source:
    """An operand of any layout, real or complex, read as the real matrix that is sliced.

    Declares `name`, and for a complex operand `<name>_sign`, which -1 conjugates.
    """

    def __init__(self, name: str, spec: SourceSpec, batch: Sequence[T.Scalar]) -> None:
        self.spec, self.batch = spec, list(batch)
        if spec.folds is not None:
            self._declare_folded(name, spec.folds)
            return
        rows = T.dynamic(f"{name}_rows", multiple_of=spec.multiple if spec.is_transposed else 1)
        columns = T.dynamic(f"{name}_columns", multiple_of=1 if spec.is_transposed else spec.multiple)
        parts = (2,) if spec.complex_as else ()
        self._tensor = declare(name, spec.tensor, (*batch, rows, columns, *parts))
        self._sign: Any = spec.complex_as and T.parameter(f"{name}_sign", T.float32)

    def _declare_folded(self, name: str, folds: tuple[int, int]) -> None:
        """The side that is contiguous comes last."""
        spec = self.spec
        outer, inner = folds[:: -1 if spec.is_transposed else 1]
        last = T.dynamic(f"{name}_length", multiple_of=spec.multiple)
        self._sides = batch_sizes(f"{name}_outer", outer), [*batch_sizes(f"{name}_inner", inner - 1), last]
        tensor = TensorSpec(spec.tensor.dtype, -1, spec.tensor.alignment)
        self._tensor = declare(name, tensor, (*self.batch, *self._sides[0], *self._sides[1]))

    def _unfolded(self, row: T.Value, column: T.Value) -> Index:
        """It divides whole runs, so that the compiler still sees their elements side by side."""
        outer, inner = (row, column)[:: -1 if self.spec.is_transposed else 1]
        run, (*sizes, last) = self.spec.multiple, self._sides[1]
        *index, place = unravel(inner // run, (*sizes, last // run))
        return *unravel(outer, self._sides[0]), *index, place * run + inner % run

    def ordered(self, outer: T.Scalar, k: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """Puts a pair, along M or N and along K, in the order of memory, or takes it back."""
        return (outer, k) if self.spec.k_major else (k, outer)

    def read(self, matrix: Sequence[T.Scalar], row: T.Value, column: T.Value) -> T.Value:
        """Zero outside the matrix. A batch axis of length one is broadcast."""
        matrix = broadcast(matrix, self.batch)
        if self.spec.folds is not None:
            return T.float32(self._tensor[(*matrix, *self._unfolded(row, column))])
        if self.spec.complex_as is None:
            return T.float32(self._tensor[(*matrix, row, column)])
        outer, k = self.ordered(row, column)
        part, sign = k % 2, self._sign
        if self.spec.complex_as == "square":
            outer, part, sign = outer // 2, (outer + k) % 2, T.if_then_else(k % 2 == 0, sign, -sign)
        value = self._tensor[(*matrix, *self.ordered(outer, k // 2), part)]
        return T.float32(value * T.if_then_else(part == 0, T.float32(1), sign))


def kernel(
    scheme: Scheme,
    source_spec: SourceSpec,
    batch_axes: int,
    is_fallback: bool,
    capacity: int = 0,
    has_ranges: bool = False,
) -> T.PrimFunc:
    """`slices` is (slice, *batch, rows, columns), and `scales` has an entry for each block of a matrix.

    So has `ranges`, whose last axis runs along K.
    Slicing into float16 clears `fallback_flag`, and its fallback runs only if that has been raised since.
    With `capacity`, a launch slices that many operands into bfloat16, and declares what `GroupedTiles` does.
    """
    height, width, threads = (BLOCK, BLOCK, 512) if scheme.is_scaled else (32, BLOCK, 256)
    order = 1 if source_spec.k_major else -1
    if has_ranges:
        (height, width), threads = (BLOCK, RANGE_DEPTH)[::order], 512
    steps = height * width // RUN // threads

    @T.prim_func
    def split() -> None:
        batch = batch_sizes("batch", batch_axes)
        source = Source("source", source_spec, batch)
        rows, columns = T.dynamic("rows"), T.dynamic("columns", multiple_of=RUN)
        slices = declare("slices", TensorSpec(scheme.dtype, -1, 16), (scheme.pieces, *batch, rows, columns))
        scales = declare_scales("scales", batch) if scheme.is_scaled else None
        block_ranges = declare_scales("ranges", batch) if has_ranges else None
        flag: Any = declare_flag() if scheme.is_scaled or is_fallback else None
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width))
        grouped = GroupedTiles(capacity) if capacity else None
        count = math.prod(tiles) if grouped is None else grouped.count
        blocks = T.min(count, _FALLBACK_BLOCKS) if is_fallback else count
        with T.Kernel(blocks, threads=threads, min_blocks=2) as block:
            share = _Share(source_spec, threads, width // RUN)
            values = T.alloc_local((steps, RUN), T.float32)
            for tile in _raised(flag, block, count) if is_fallback else _own(grouped, block):
                *matrix, y, x = (T.max(index, 0) for index in unravel(tile, tiles))
                top, column = y * height, x * width + share.column
                if not is_fallback:
                    # So late that the tile's place is worked out while the previous kernel ends.
                    T.pdl_sync()
                    T.pdl_trigger()
                if scheme.is_scaled and block == 0 and T.get_thread_binding() == 0:
                    flag[0] = 0
                for step, j in share.in_order_of_memory(steps):
                    values[step, j] = source.read(matrix, top + share.row(step), column + j)
                places = [(*matrix, top + share.row(step), column) for step in list(range(steps))]
                if block_ranges is not None:
                    _store_by_range(scheme, values, slices, places, block_ranges, (*matrix, *(y, x)[::order]))
                else:
                    if scales is None:
                        _lift(values)
                    else:
                        _scale(values, scales, (*matrix, y, x))
                    _store(scheme, values, slices, places)

    return split


class _Share:
    """A thread's part of a tile: at each step, `RUN` neighbouring columns of one row.

    If the operand is transposed, its rows come in runs too, so that it transposes squares in its registers.
    """

    def __init__(self, spec: SourceSpec, threads: int, lanes: int) -> None:
        self._run, self._thread_rows = RUN if spec.is_transposed else 1, threads // lanes
        # The lanes of a warp along a row and down a column. Either way they cover whole sectors.
        wide = _TRANSPOSED_LANES if spec.is_transposed else lanes
        tall = 32 // wide
        y, x, lane_y, lane_x = unravel(
            T.get_thread_binding(), (self._thread_rows // tall, lanes // wide, tall, wide)
        )
        self._thread_row: T.Value = y * tall + lane_y
        self.column = (x * wide + lane_x) * RUN

    def row(self, step: T.Scalar) -> T.Value:
        return (step // self._run * self._thread_rows + self._thread_row) * self._run + step % self._run

    def in_order_of_memory(self, steps: int) -> Iterator[tuple[T.Value, T.Value]]:
        """Each step and column, in loops that become vector loads."""
        for first in T.unroll(steps // self._run):
            for line in T.unroll(self._run):
                for place in T.vectorized(RUN):
                    yield (first * RUN + place, line) if self._run > 1 else (first, place)


def _own(grouped: GroupedTiles | None, block: T.Scalar) -> Iterator[T.Scalar]:
    """A block's one tile."""
    yield block if grouped is None else grouped.enter(block)


@T.macro
def _raised(flag: Any, block: T.Scalar, count: T.Scalar) -> Iterator[T.Scalar]:
    T.pdl_sync()
    T.pdl_trigger()
    if flag[0] != 0:
        for tile in T.serial(block, count, _FALLBACK_BLOCKS):  # noqa: UP028
            yield tile


def _store(
    scheme: Scheme,
    values: T.Buffer,
    slices: T.Buffer,
    places: Sequence[Index],
    block_range: T.Value | None = None,
    has_special: bool = False,
) -> None:
    """Each slice is the rounding of what the earlier ones left, and that subtraction is exact."""
    pair_of, narrow = T.float16x2 if scheme.is_scaled else T.bfloat16x2, T.alloc_local(RUN, scheme.dtype)
    for step, (*row, column) in enumerate(places):
        given = [T.float32(values[step, j]) for j in range(RUN)]
        rest = (
            given
            if block_range is None
            else [ranges.lifted(x, block_range, has_special).named("rest") for x in given]
        )
        for number in range(scheme.pieces):
            if has_special and number == scheme.pieces - 1:
                rest = list(map(ranges.last_slice, given, rest))
            # One instruction rounds a pair, and several times as fast as one number.
            pairs = [pair_of(*rest[j : j + 2]).named("pair") for j in range(0, RUN, 2)]
            rounded = [T.extract(pairs[j // 2], j % 2) for j in range(RUN)]
            for j in range(RUN):
                narrow[j] = rounded[j]
            for place in T.vectorized(RUN):
                slices[(number, *row, column + place)] = narrow[place]
            left = (x - T.float32(piece) for x, piece in zip(rest, rounded, strict=True))
            rest = [(x * SECOND_LIFT if scheme.is_scaled else x).named("rest") for x in left]


@T.macro
def _store_by_range(
    scheme: Scheme,
    values: T.Buffer,
    slices: T.Buffer,
    places: Sequence[Index],
    block_ranges: T.Buffer,
    block: Index,
) -> None:
    block_range, has_special = ranges.measure(
        lambda: _all(values), T.alloc_shared(2, T.uint32), T.get_thread_extent()
    )
    if T.get_thread_binding() == 0:
        block_ranges[tuple(block)] = block_range
    if has_special:
        _store(scheme, values, slices, places, block_range, has_special=True)
    else:
        _store(scheme, values, slices, places, block_range)


def declare_scales(name: str, batch: list[T.Scalar]) -> T.Buffer:
    return declare(name, TensorSpec(dtypes.float32, -1, 4), (*batch, *batch_sizes(f"{name}_blocks", 2)))


def _each(values: T.Buffer) -> Iterator[tuple[T.Scalar, T.Scalar]]:
    for step in T.unroll(values.shape[0]):
        for j in T.unroll(RUN):
            yield step, j


def _all(values: T.Buffer) -> Iterator[T.Value]:
    return (values[index] for index in _each(values))


def _lift(values: T.Buffer) -> None:
    """What is too large becomes infinite, which spoils every sum that it enters and so calls the guard."""
    for index in _each(values):
        value = values[index]
        values[index] = T.if_then_else(T.abs(value) < TOO_LARGE, value * LIFT, T.infinity(T.float32))


@T.macro
def _scale(values: T.Buffer, scales: T.Buffer, place: tuple[T.Scalar, ...]) -> None:
    """Stores the power of two that undoes the scaling, or infinity if the slices cannot hold the block."""
    largest, smallest = ranges.extremes(_all(values), T.alloc_shared(2, T.uint32), T.get_thread_extent())
    exponent = T.if_then_else(largest == 0, 0, T.max((largest >> 23) - 127 - TOP_EXPONENT, _LOWEST_EXPONENT))
    scale = _power_of_two(-exponent)
    for index in _each(values):
        values[index] *= scale
    if T.get_thread_binding() == 0:
        fits = (
            exponent <= _HIGHEST_EXPONENT
            and T.reinterpret(smallest, T.float32) * scale >= _SMALLEST_NORMAL_FLOAT16
        )
        scales[place] = T.if_then_else(fits, _power_of_two(exponent), T.infinity(T.float32))


def _power_of_two(exponent: T.Value) -> T.Scalar:
    return T.reinterpret((exponent + 127) << 23, T.float32)
