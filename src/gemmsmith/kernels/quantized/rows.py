"""Passes that quantise along the rows of a matrix, and the rounding that they share with `columns.py`."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import stored_as
from gemmsmith.core.quantization import (
    LEAST_GLOBAL_SCALE,
    LEAST_NVFP4_SCALE,
    NF4_VALUES,
    UNIT_COLUMNS,
    UNIT_ROWS,
    Quantization,
    ceiling,
    greatest_exponent,
    scale_range,
    thresholds,
)
from gemmsmith.kernels.copy import THREADS
from gemmsmith.kernels.quantized.sections import Sections, matrices
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import INFINITY_BITS, declare, decoded, unravel

# The neighbours that a thread loads at once.
_RUN = 8
_HALF = UNIT_ROWS // 2
# Adding this rounds a small float32 to an integer, which is then in its low bits.
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000
# The tile of a block of `quantize_nibbles`, and the columns that a thread takes in each of two rows.
_NIBBLE_TILE, _SPAN = (32, 128), 16
# Which of those columns each byte of its four words holds.
_PLACES = [[first + each for each in (0, 8, 1, 9)] for first in (0, 2, 4, 6)]


def size_bits(x: T.Scalar) -> T.Value:
    """These order as sizes do, with NaN above infinity."""
    return T.reinterpret(T.float32(x), T.int32) & 0x7FFFFFFF


def _largest_sizes(batch: Sequence[T.Scalar]) -> T.Buffer:
    """One from each block that searches a matrix. There are at most `THREADS`."""
    searchers = T.dynamic("searchers", multiple_of=4)
    return declare("largest", TensorSpec(dtypes.float32, -1, 16), (*batch, searchers))


def largest(spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """The largest finite size in each matrix is the greatest of its entries of `largest`."""
    turns, lines, width, threads = 4, 16, 256, 2 * THREADS
    height = turns * lines

    @T.prim_func
    def largest() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        found = _largest_sizes(batch)
        searchers = found.shape[-1]
        tiles = T.ceildiv(rows, height), T.ceildiv(columns, width)
        with T.Kernel(math.prod((*batch, searchers)), threads=threads) as block:
            *index, searcher = unravel(block, (*batch, searchers))
            sizes = T.alloc_fragment((turns, lines, width), T.int32)
            most = T.alloc_fragment((lines, width), T.int32)
            of_rows, of_all = T.alloc_fragment(lines, T.int32), T.alloc_fragment(1, T.int32)
            T.clear(most)
            T.pdl_sync()
            T.pdl_trigger()
            for tile in T.serial(searcher, math.prod(tiles), T.max(searchers, 1)):
                y, x = unravel(tile, tiles)
                for turn, i, j in T.Parallel(turns, lines, width):
                    bits = size_bits(source[*index, y * height + turn * lines + i, x * width + j])
                    sizes[turn, i, j] = bits if bits < INFINITY_BITS else 0
                T.reduce_max(sizes, most, dim=0, clear=False)
            T.reduce_max(most, of_rows)
            T.reduce_max(of_rows, of_all)
            for i in T.Parallel(1):
                found[*index, searcher + i] = T.reinterpret(of_all[i], T.float32)

    return largest


def quantize_bytes(
    matrix: Quantization,
    spec: TensorSpec,
    multiple: int,
    batch_axes: int,
    tile: tuple[int, int],
    threads: int,
    is_long: bool,
) -> T.PrimFunc:
    """`quantization.rounding` to 8 bits, bit for bit. A tile is whole groups, and stays in registers.

    If a row `is_long`, its one group takes several tiles, which are read twice.
    """
    height, width = tile
    group = matrix.group or width
    count = width // group
    # Every thread that holds a part of a group works out its scale, so few threads share one: threads lie
    # along a fragment's last axes, and the first one here is left to each thread's own registers.
    piece = min(group, 4 * _RUN if group <= 128 and matrix.group_rows == 1 else 32 * _RUN)
    warps = math.gcd(group // piece, max(threads // 32 // height, 1))
    shape = group // (warps * piece), height, count, warps, piece

    @T.macro
    def each_tile(columns: T.Scalar, x: T.Scalar) -> Iterator[T.Scalar]:
        if is_long:
            for part in T.serial(T.ceildiv(columns, width)):
                yield part * width
        else:
            yield x * width

    @T.macro
    def each_place() -> Iterator[tuple[tuple[T.Value, ...], T.Value, T.Value, T.Value]]:
        """An element's index in a fragment, and its row, its group and its column in the tile."""
        for turn, i, g, warp, j in T.Parallel(*shape):
            yield (turn, i, g, warp, j), i, g, g * group + (turn * warps + warp) * piece + j

    @T.macro
    def raise_to_greatest(bits: T.Buffer, greatest: T.Buffer) -> None:
        of_threads, of_warps = T.alloc_fragment(shape[1:], T.int32), T.alloc_fragment(shape[1:-1], T.int32)
        T.reduce_max(bits, of_threads, dim=0)
        T.reduce_max(of_threads, of_warps)
        T.reduce_max(of_warps, greatest, clear=False)

    @T.prim_func
    def quantize() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        stored = Sections(matrix, batch)
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width) if matrix.group else 1)
        with T.Kernel(math.prod(tiles), threads=threads) as block:
            *index, y, x = unravel(block, tiles)
            elements, bits = T.alloc_fragment(shape, spec.dtype), T.alloc_fragment(shape, T.int32)
            size = T.alloc_fragment((height, count), T.int32)
            steps, inverses = (T.alloc_fragment((height, count), T.float32) for _ in range(2))
            T.clear(size)
            T.pdl_sync()
            T.pdl_trigger()
            for left in each_tile(columns, x):
                for at, i, _, j in each_place():
                    elements[at] = source[*index, y * height + i, left + j]
                for at, *_ in each_place():
                    bits[at] = size_bits(elements[at])
                raise_to_greatest(bits, size)
            if matrix.group_rows > 1:
                of_block = T.alloc_fragment(count, T.int32)
                T.reduce_max(size, of_block, dim=0)
                for i, g in T.Parallel(height, count):
                    size[i, g] = of_block[g]
            for i, g in T.Parallel(height, count):
                is_finite = size[i, g] < INFINITY_BITS
                scale = _scale(matrix, [_finite(size[i, g], is_finite)], 1)
                steps[i, g] = T.float32(decoded(scale, matrix.scale_type))
                inverses[i, g] = _inverse(matrix, scale, steps[i, g])
                place = (*index, x * count + g, (y * height + i) // matrix.group_rows)
                if i % matrix.group_rows == 0:
                    stored.scales[place] = scale if is_finite else _not_a_number(matrix.scale_type)
            for left in each_tile(columns, x):
                if is_long:
                    for at, i, _, j in each_place():
                        elements[at] = source[*index, y * height + i, left + j]
                for at, i, g, j in each_place():
                    value = T.float32(elements[at]) if size[i, g] < INFINITY_BITS else 0
                    level = _quotient(matrix, value, steps[i, g], inverses[i, g])
                    stored.codes[*index, y * height + i, left + j] = _byte(matrix, level)

    return quantize


def quantize_nibbles(matrix: Quantization, spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """`quantization.rounding` to 4 bits, bit for bit.

    A thread takes 16 columns of the rows n and n + 8, which make four whole words. Threads exchange those
    and their scales, so that stores are whole sectors.
    """
    (height, width), sharers = _NIBBLE_TILE, matrix.group // _SPAN
    spans, count, is_nvfp4 = width // _SPAN, width // matrix.group, matrix.format == "nvfp4"
    strips, units, threads = height // UNIT_ROWS, width // UNIT_COLUMNS, height // 2 * spans
    # The code of a zero. Where that is not zero bits, the padding has to be cleared.
    blank = 8 if matrix.has_zeros else NF4_VALUES.index(0) if matrix.format == "nf4" else 0

    @T.macro
    def store(own: T.Buffer, section: T.Buffer, corner: Sequence[T.Scalar]) -> None:
        """Each thread's values for the groups of its two rows."""
        *index, first_group, top = corner
        shared = T.alloc_shared(2 * threads, own.dtype)
        for half in T.vectorized(2):
            shared[2 * T.get_thread_binding() + half] = own[half]
        for g, i in T.Parallel(count, height):
            thread = (i // UNIT_ROWS * _HALF + i % _HALF) * spans + g * sharers
            section[*index, first_group + g, top + i] = shared[2 * thread + i // _HALF % 2]

    @T.prim_func
    def quantize() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        stored = Sections(matrix, batch)
        if is_nvfp4:
            found = _largest_sizes(batch)
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width))
        with T.Kernel(math.prod(tiles), threads=threads) as block:
            # Backwards after `largest`, whose last tiles are still in L2.
            *index, y, x = unravel(T.max(math.prod(tiles) - 1 - block, 0) if is_nvfp4 else block, tiles)
            strip, line, span = unravel(T.get_thread_binding(), (strips, _HALF, spans))
            lines, left = [strip * UNIT_ROWS + line + down for down in (0, _HALF)], x * width + span * _SPAN
            elements, own = T.alloc_local((2, _SPAN), spec.dtype), T.alloc_local((2, 4), T.uint32)
            own_scales, own_zeros = T.alloc_local(2, stored_as(matrix.scale_type)), T.alloc_local(2, T.uint8)
            words = T.alloc_local(4, T.uint32)
            T.pdl_sync()
            T.pdl_trigger()
            for half, i in enumerate(lines):
                for first in (0, _RUN):
                    for j in T.vectorized(_RUN):
                        elements[half, first + j] = source[*index, y * height + i, left + first + j]
            factor: T.Scalar = 1
            if is_nvfp4:
                factor = _global_scale(found, index)
                if T.get_thread_binding() == 0 and x == 0 and y == 0:
                    stored.global_scale[*index, 0] = factor
            for half, i in enumerate(lines):
                values = [T.float32(elements[half, j]) for j in list(range(_SPAN))]
                size = greatest_size(values, sharers)
                is_finite, reach = size < INFINITY_BITS, [size]
                if matrix.has_zeros:
                    sides = functools.reduce(T.max, values), -functools.reduce(T.min, values)
                    reach = [greatest_size([T.max(each, 0)], sharers) for each in sides]
                reach = [_finite(each, is_finite) for each in reach]
                scale = _scale(matrix, reach, factor)
                step = T.float32(decoded(scale, matrix.scale_type)) * factor
                inverse = _inverse(matrix, scale, step)
                levels = [_quotient(matrix, each, step, inverse) for each in values]
                if matrix.has_zeros:
                    zero, most = T.min(_nearest(reach[1] / step), 15), T.floor(ceiling(matrix) / step)
                    own_zeros[half] = zero
                    low, high = T.max(-most, T.float32(-zero)), T.min(most, T.float32(15 - zero))
                    codes = [T.uint32(_nearest(T.clamp(each, low, high)) + zero) for each in levels]
                else:
                    codes = [_nibble(matrix, each) for each in levels]
                own_scales[half] = scale if is_finite else _not_a_number(matrix.scale_type)
                for word, places in enumerate(_PLACES):
                    packed: Any = sum(codes[j] * (1 << 8 * byte) for byte, j in enumerate(places))
                    packed ^= 0x08080808 if matrix.format == "int4" else 0
                    own[half, word] = packed if is_finite else blank * 0x01010101
                if blank and (y * height + i >= rows or left + _SPAN > columns):
                    inside = columns - left if y * height + i < rows else 0
                    for word, places in enumerate(_PLACES):
                        own[half, word] &= sum(
                            T.uint32(j < inside) * (15 << 8 * n) for n, j in enumerate(places)
                        )
            for word in T.unroll(4):
                words[word] = own[0, word] | own[1, word] << 4
            _transpose(words, span)
            unit = y * strips + strip, x * units + span // 4
            for word in T.vectorized(4):
                stored.codes[*index, *unit, 16 * line + span % 4 * 4 + word] = words[word]
            store(own_scales, stored.scales, (*index, x * count, y * height))
            if matrix.has_zeros:
                store(own_zeros, stored.zeros, (*index, x * count, y * height))

    return quantize


@T.macro
def greatest_size(values: Sequence[T.Value], lanes: int) -> T.Value:
    """The bits of the largest size among the values of so many neighbouring lanes."""
    most: T.Value = functools.reduce(T.max, map(size_bits, values))
    for power in list(range(lanes.bit_length() - 1)):
        most = T.max(most, T.shfl_xor(most, 1 << power))
    return most


@T.macro
def _transpose(words: T.Buffer, lane: Any) -> None:
    """Among each four lanes, word i of lane j becomes word j of lane i."""
    for low, high in ((0, 1), (2, 3), (0, 2), (1, 3)):
        is_upper = lane & high - low != 0
        taken = T.shfl_xor(T.if_then_else(is_upper, words[low], words[high]), high - low)
        words[low] = T.if_then_else(is_upper, taken, words[low])
        words[high] = T.if_then_else(is_upper, words[high], taken)


@T.macro
def _global_scale(found: T.Buffer, index: Sequence[T.Scalar]) -> T.Value:
    """nvfp4's, from what `largest` found. It is the same in every thread."""
    count = THREADS // 32
    entries = T.alloc_local(count, T.float32)
    for i in T.vectorized(count):
        entries[i] = found[*index, T.get_thread_binding() % 32 * count + i]
    most = greatest_size([entries[i] for i in list(range(count))], 32)
    factor: T.Value = T.max(T.reinterpret(most, T.float32) / (6 * 448), LEAST_GLOBAL_SCALE)
    return factor


def _scale(matrix: Quantization, reach: Sequence[T.Value], factor: T.Scalar) -> T.Value:
    """As it is stored. `reach` is a group's largest size, or with zero points that on each side of zero."""
    if matrix.scale_type is dtypes.float8_e8m0fnu:
        bits = T.reinterpret(reach[0], T.int32)
        exponent = (bits >> 23) - 2 if matrix.format == "mxfp4" else (bits + 0x1FFFFF >> 23) - 8
        return T.uint8(T.clamp(exponent, 0, greatest_exponent(matrix)))
    wanted = reach[0] / 15 + reach[1] / 15 if matrix.has_zeros else reach[0] / matrix.kind.largest
    if matrix.format == "nvfp4":
        return T.cast(T.clamp(wanted / factor, LEAST_NVFP4_SCALE, 448), matrix.scale_type)
    if matrix.scale_type is dtypes.float16:
        wanted = T.if_then_else(wanted < 2.0**-14, wanted + 2.0**-25, wanted)
    return T.cast(T.clamp(wanted, *scale_range(matrix)), matrix.scale_type)


class Scaling:
    """Rounds to 8-bit codes the elements of a group, from the `size_bits` of its largest."""

    def __init__(self, matrix: Quantization, size: T.Value) -> None:
        self._matrix, self._is_finite = matrix, (size < INFINITY_BITS).named("is_finite")
        scale = _scale(matrix, [_finite(size, self._is_finite)], 1).named("scale")
        self._step = T.float32(decoded(scale, matrix.scale_type)).named("step")
        self._inverse = _inverse(matrix, scale, self._step).named("inverse")
        self.stored = T.if_then_else(self._is_finite, scale, _not_a_number(matrix.scale_type))

    def code(self, element: T.Scalar) -> T.Value:
        value = T.float32(element)
        # A NaN scale decides the values anyway. Only codes that may be stored for good are cleared.
        if self._matrix.scale_type is not dtypes.float8_e8m0fnu:
            value = T.if_then_else(self._is_finite, value, 0)
        return _byte(self._matrix, _quotient(self._matrix, value, self._step, self._inverse))


def _finite(bits: T.Scalar, is_finite: T.Value) -> T.Value:
    return T.reinterpret(T.if_then_else(is_finite, bits, 0), T.float32)


def _inverse(matrix: Quantization, scale: T.Value, step: T.Value) -> T.Value:
    if matrix.scale_type is dtypes.float8_e8m0fnu:
        return T.reinterpret(254 - T.int32(scale) << 23, T.float32)
    inverse: T.Value = 1 / step
    return inverse


def _not_a_number(dtype: DType) -> T.Value:
    return T.uint8(255) if stored_as(dtype) is dtypes.uint8 else T.cast(math.nan, dtype)


def _quotient(matrix: Quantization, x: T.Scalar, step: T.Value, inverse: T.Value) -> Any:
    """`x / step` in three instructions: Markstein's correction of a product with the reciprocal."""
    if matrix.scale_type is dtypes.float8_e8m0fnu:
        return T.fma(x, inverse, 0)
    estimate = x * inverse
    quotient: T.Value = T.fma(T.fma(-estimate, step, x), inverse, estimate)
    return quotient


def _nearest(x: T.Value) -> T.Value:
    whole: T.Value = T.reinterpret(x + _ROUNDER, T.int32) - _ROUNDER_BITS
    return whole


def _byte(matrix: Quantization, level: T.Value) -> T.Value:
    assert matrix.kind.code_type is not None
    return T.cast(
        T.clamp(_nearest(level), -127, 127) if matrix.format == "int8" else level, matrix.kind.code_type
    )


def _nibble(matrix: Quantization, level: T.Value) -> Any:
    """As a uint32, and for int4 the level plus 8. Under its scale no level of int4 needs clipping."""
    if matrix.format == "nf4":
        steps = thresholds(NF4_VALUES)
        return sum(T.uint32(level >= middle if rounds_up else level > middle) for middle, rounds_up in steps)
    if matrix.format == "int4":
        return T.reinterpret(level + (_ROUNDER + 8), T.uint32) - _ROUNDER_BITS
    # As a function of the size, e2m1's code is the least of three lines, and of 7.
    lines = [T.fma(T.abs(level), slope, _ROUNDER + start) for slope, start in ((2, 0), (1, 2), (0.5, 4))]
    least = functools.reduce(T.min, [T.reinterpret(each, T.uint32) for each in lines], _ROUNDER_BITS + 7)
    return T.if_then_else(level < 0, least + 8, least) - _ROUNDER_BITS
