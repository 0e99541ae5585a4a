"""Into and out of the buffers of `core.quantization`, at the speed of memory."""

from __future__ import annotations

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
    UNIT_WORDS,
    Quantization,
    ceiling,
    greatest_exponent,
    scale_range,
    thresholds,
)
from gemmsmith.kernels.copy import ELEMENTS_PER_THREAD, THREADS, each_element
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import batch_sizes, declare, decoded, sizes, unravel

# A thread of `dequantize` writes this many neighbours in two rows of each of so many units.
_RUN, _STRIPS = 8, 4
_HALF = UNIT_ROWS // 2
_INFINITY_BITS = 0x7F800000
# Adding this rounds a small float32 to an integer, which is then in its low bits.
_ROUNDER = 1.5 * 2**23


class _Sections:
    """Declares those of a batch of quantised matrices."""

    def __init__(self, matrix: Quantization, batch: Sequence[T.Scalar]) -> None:
        def aligned(name: str, dtype: DType, *shape: T.Scalar) -> T.Buffer:
            return declare(name, TensorSpec(dtype, -1, 16), (*batch, *shape))

        code_type, (lines, groups, scaled_lines) = matrix.kind.code_type, T.dynamic("lines, groups, scaled")
        if code_type:
            self.codes = aligned("codes", code_type, lines, T.dynamic("pitch", multiple_of=16))
        else:
            self.codes = aligned("codes", dtypes.uint32, lines, T.dynamic("units"), UNIT_WORDS)
        self.scales = aligned("scales", matrix.scale_type, groups, scaled_lines)
        if matrix.has_zeros:
            self.zeros = aligned("zeros", code_type or dtypes.uint8, groups, scaled_lines)
        if matrix.format == "nvfp4":
            self.global_scale = aligned("global_scale", dtypes.float32, 1)


def _matrices(name: str, spec: TensorSpec, multiple: int, batch_axes: int) -> T.Buffer:
    shape = (*batch_sizes("batch", batch_axes), T.dynamic("rows"), T.dynamic("columns", multiple_of=multiple))
    return declare(name, spec, shape)


def dequantize(matrix: Quantization, spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """Fills `target` with the stored elements from (`first_row`, `first_column`) on, which start a unit.

    Eight neighbouring threads write 64 columns of a row, so that every store is whole sectors.
    """
    kind = matrix.kind
    height, width = _STRIPS * UNIT_ROWS, THREADS // _HALF * _RUN

    @T.prim_func
    def dequantize() -> None:
        target = _matrices("target", spec, multiple, batch_axes)
        *batch, rows, columns = target.shape
        stored = _Sections(matrix, batch)
        first_row, first_column = T.parameter("first_row", T.int32), T.parameter("first_column", T.int32)
        for first, step in ((first_row, UNIT_ROWS), (first_column, UNIT_COLUMNS)):
            T.assume(first >= 0)
            T.assume(first % step == 0)
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *index, y, x = unravel(block, tiles)
            thread = T.get_thread_binding()
            run, line = thread % 8, thread // 8 % _HALF
            top, left = y * height + line, x * width + thread // 64 * UNIT_COLUMNS + run * _RUN
            column = first_column // UNIT_COLUMNS * UNIT_COLUMNS + left
            if kind.code_type:
                codes = T.alloc_local((2 * _STRIPS, _RUN), kind.code_type)
            else:
                codes, table = T.alloc_local((_STRIPS, 4), T.uint32), T.alloc_shared(16, T.float32)
                for code in T.Parallel(16):
                    table[code] = _chosen(code, kind.values)
            scales, zeros = T.alloc_local(2 * _STRIPS, T.float32), T.alloc_local(2 * _STRIPS, T.float32)
            values = T.alloc_local(_RUN, spec.dtype)
            T.pdl_sync()
            T.pdl_trigger()
            # Every load is under way before the first store.
            for half in T.unroll(2 * _STRIPS):
                row = first_row + top + half * _HALF
                place = (*index, column // matrix.group if matrix.group else 0, row // matrix.group_rows)
                scales[half] = decoded(stored.scales[place], matrix.scale_type)
                zeros[half] = stored.zeros[place] if matrix.has_zeros else kind.zero
                if kind.code_type:
                    for j in T.vectorized(_RUN):
                        codes[half, j] = stored.codes[*index, row, column + j]
            if not kind.code_type:
                for strip in T.unroll(_STRIPS):
                    unit = first_row // UNIT_ROWS + y * _STRIPS + strip, column // UNIT_COLUMNS
                    for pair in T.unroll(4):
                        codes[strip, pair] = stored.codes[*index, *unit, 16 * line + 4 * pair + run // 2]
            factor = stored.global_scale[*index, 0] if matrix.format == "nvfp4" else 1
            for half in T.unroll(2 * _STRIPS):
                scale = scales[half] * factor
                for j in T.unroll(_RUN):
                    if kind.code_type:
                        value = T.float32(codes[half, j])
                    else:
                        word = codes[half // 2, j // 2] >> T.uint32(run % 2 * 8)
                        value = table[word >> T.uint32(half % 2 * 4 + j % 2 * 16) & 15]
                    values[j] = (value - zeros[half] if matrix.has_zeros or kind.zero else value) * scale
                for j in T.vectorized(_RUN):
                    target[*index, top + half * _HALF, left + j] = values[j]

    return dequantize


def _chosen(code: T.Value, values: Sequence[float]) -> T.Value:
    value: Any = T.float32(values[0])
    for number, other in enumerate(values[1:], 1):
        value = T.if_then_else(code == number, T.float32(other), value)
    return value  # type: ignore[no-any-return]


def reorder(spec: TensorSpec, batch_axes: int) -> T.PrimFunc:
    """Column j of each matrix of `target` becomes column `order[..., j]` of `source`."""

    @T.prim_func
    def reorder() -> None:
        shape = sizes("size", batch_axes + 2)
        source, target = declare("source", spec, shape), declare("target", spec, shape)
        order = declare("order", TensorSpec(dtypes.int32, -1, 4), (*shape[:-2], shape[-1]))
        for *index, row, column in each_element(shape, ELEMENTS_PER_THREAD):
            target[*index, row, column] = source[*index, row, order[*index, column]]

    return reorder


def _size_bits(x: T.Scalar) -> T.Value:
    """These order as sizes do, with NaN above infinity."""
    return T.reinterpret(T.float32(x), T.int32) & 0x7FFFFFFF


def largest(spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """The largest finite size in each matrix is the greatest of its entries of `largest`."""
    height, width = 64, 128

    @T.prim_func
    def largest() -> None:
        source = _matrices("source", spec, multiple, batch_axes)
        (*batch, rows, columns), searchers = source.shape, T.dynamic("searchers")
        found = declare("largest", TensorSpec(dtypes.float32, -1, 4), (*batch, searchers))
        tiles = T.ceildiv(rows, height), T.ceildiv(columns, width)
        with T.Kernel(math.prod((*batch, searchers)), threads=THREADS) as block:
            *index, searcher = unravel(block, (*batch, searchers))
            most = T.alloc_fragment((height, width), T.int32)
            of_rows, of_all = T.alloc_fragment(height, T.int32), T.alloc_fragment(1, T.int32)
            T.clear(most)
            T.pdl_sync()
            T.pdl_trigger()
            for tile in T.serial(searcher, math.prod(tiles), T.max(searchers, 1)):
                y, x = unravel(tile, tiles)
                for i, j in T.Parallel(height, width):
                    bits = _size_bits(source[*index, y * height + i, x * width + j])
                    most[i, j] = T.max(most[i, j], bits if bits < _INFINITY_BITS else 0)
            T.reduce_max(most, of_rows)
            T.reduce_max(of_rows, of_all)
            for i in T.Parallel(1):
                found[*index, searcher + i] = T.reinterpret(of_all[i], T.float32)

    return largest


def quantize(
    matrix: Quantization,
    spec: TensorSpec,
    multiple: int,
    batch_axes: int,
    tile: tuple[int, int],
    threads: int,
    is_long: bool,
) -> T.PrimFunc:
    """`quantization.rounding`, bit for bit. A tile is whole groups, and stays in registers.

    If a row `is_long`, its one group takes several tiles, which are read twice.
    """
    (height, width), kind = tile, matrix.kind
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
        source = _matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        stored = _Sections(matrix, batch)
        if matrix.format == "nvfp4":
            found = declare("largest", TensorSpec(dtypes.float32, -1, 4), (*batch, T.dynamic("searchers")))
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width) if matrix.group else 1)
        with T.Kernel(math.prod(tiles), threads=threads) as block:
            *index, y, x = unravel(block, tiles)
            elements, bits = T.alloc_fragment(shape, spec.dtype), T.alloc_fragment(shape, T.int32)
            size, high, low = (T.alloc_fragment((height, count), T.int32) for _ in range(3))
            steps, inverses, zeros, most = (T.alloc_fragment((height, count), T.float32) for _ in range(4))
            T.clear(size)
            T.pdl_sync()
            T.pdl_trigger()
            for left in each_tile(columns, x):
                for at, i, _, j in each_place():
                    elements[at] = source[*index, y * height + i, left + j]
                for at, *_ in each_place():
                    bits[at] = _size_bits(elements[at])
                raise_to_greatest(bits, size)
            if matrix.has_zeros:
                for extreme, sign in ((high, 1), (low, -1)):
                    for at, *_ in each_place():
                        bits[at] = _size_bits(T.max(sign * T.float32(elements[at]), 0))
                    T.clear(extreme)
                    raise_to_greatest(bits, extreme)
            if matrix.group_rows > 1:
                of_block = T.alloc_fragment(count, T.int32)
                T.reduce_max(size, of_block, dim=0)
                for i, g in T.Parallel(height, count):
                    size[i, g] = of_block[g]
            factor: T.Scalar = 1
            if matrix.format == "nvfp4":
                factor = _global_scale(found, index)
                if T.get_thread_binding() == 0 and x == 0 and y == 0:
                    stored.global_scale[*index, 0] = factor
            for i, g in T.Parallel(height, count):
                is_finite = size[i, g] < _INFINITY_BITS
                extremes = (high[i, g], low[i, g]) if matrix.has_zeros else (size[i, g],)
                reach = [T.reinterpret(T.if_then_else(is_finite, each, 0), T.float32) for each in extremes]
                scale = _scale(matrix, reach, factor)
                steps[i, g] = T.float32(decoded(scale, matrix.scale_type)) * factor
                if matrix.scale_type is dtypes.float8_e8m0fnu:
                    inverses[i, g] = T.reinterpret(254 - T.int32(scale) << 23, T.float32)
                else:
                    inverses[i, g] = 1 / steps[i, g]
                place = (*index, x * count + g, (y * height + i) // matrix.group_rows)
                if i % matrix.group_rows == 0:
                    stored.scales[place] = scale if is_finite else _not_a_number(matrix.scale_type)
                if matrix.has_zeros:
                    zeros[i, g] = T.min(_nearest(reach[-1] / steps[i, g]), 15)
                    most[i, g] = T.floor(ceiling(matrix) / steps[i, g])
                    stored.zeros[place] = zeros[i, g]
            nibbles = None if kind.code_type else T.alloc_shared((height, width), T.uint8)
            for left in each_tile(columns, x):
                if is_long:
                    for at, i, _, j in each_place():
                        elements[at] = source[*index, y * height + i, left + j]
                for at, i, g, j in each_place():
                    value = T.float32(elements[at]) if size[i, g] < _INFINITY_BITS else 0
                    level = _quotient(matrix, value, steps[i, g], inverses[i, g])
                    if matrix.has_zeros:
                        code = _code(matrix, T.clamp(level, -most[i, g], most[i, g]), zeros[i, g])
                    else:
                        code = _code(matrix, level, kind.zero)
                    if nibbles is None:
                        stored.codes[*index, y * height + i, left + j] = code
                    else:
                        nibbles[i, j] = code if y * height + i < rows and left + j < columns else 0
            if nibbles is not None:
                strips, units = height // UNIT_ROWS, width // UNIT_COLUMNS
                for strip, unit, word in T.Parallel(strips, units, UNIT_WORDS):
                    top = strip * UNIT_ROWS + word // 16
                    first = unit * UNIT_COLUMNS + word % 4 * 16 + word // 4 % 4 * 2
                    stored.codes[*index, y * strips + strip, x * units + unit, word] = sum(
                        T.uint32(nibbles[top + n % 2 * _HALF, first + n // 2 % 2 * 8 + n // 4]) << 4 * n
                        for n in list(range(8))
                    )

    return quantize


@T.macro
def _global_scale(found: T.Buffer, index: Sequence[T.Scalar]) -> T.Value:
    """nvfp4's, from what `largest` found. It is the same in every thread."""
    entries, most = T.alloc_fragment(THREADS, T.float32), T.alloc_fragment(1, T.float32)
    shared = T.alloc_shared(1, T.float32)
    for i in T.Parallel(THREADS):
        entries[i] = found[*index, i]
    T.reduce_max(entries, most)
    T.copy(most, shared)
    factor: T.Value = T.max(shared[0] / (6 * 448), LEAST_GLOBAL_SCALE)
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
    whole: T.Value = T.reinterpret(x + _ROUNDER, T.int32) - 0x4B400000
    return whole


def _code(matrix: Quantization, level: T.Value, zero: T.Scalar) -> Any:
    if matrix.format == "int4":
        return T.clamp(_nearest(level) + T.int32(zero), 0, 15) ^ 8
    if matrix.format == "int8":
        return T.int8(T.clamp(_nearest(level), -127, 127))
    if matrix.kind.code_type:
        return T.cast(level, matrix.kind.code_type)
    if matrix.format == "nf4":
        steps = thresholds(NF4_VALUES)
        return sum(T.int32(level >= middle if rounds_up else level > middle) for middle, rounds_up in steps)
    # Adding 2**22 times a size's power of two, or at least 2**22, rounds it to e2m1's one bit of mantissa.
    power = T.max(T.reinterpret(level, T.int32) & _INFINITY_BITS, 127 << 23)
    rounder = power + (22 << 23)
    mantissa = T.reinterpret(T.abs(level) + T.reinterpret(rounder, T.float32), T.int32) - rounder
    return T.min(mantissa + (power >> 22) - 254, 7) + 8 * T.int32(level < 0)
