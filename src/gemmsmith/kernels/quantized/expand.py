"""Passes that expand codes into a dense matrix, and one that reorders the activations' columns instead."""

from __future__ import annotations

import math
from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.quantization import (
    UNIT_COLUMNS,
    UNIT_ROWS,
    Quantization,
)
from gemmsmith.kernels.copy import ELEMENTS_PER_THREAD, THREADS, each_element
from gemmsmith.kernels.quantized.sections import Sections, matrices
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare, decoded, looked_up, sizes, unravel

# A thread of `dequantize` writes this many neighbours in two rows of each of so many units.
_RUN, _STRIPS = 8, 4
_HALF = UNIT_ROWS // 2


def dequantize(matrix: Quantization, spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """Fills `target` with the stored elements from (`first_row`, `first_column`) on, which start a unit.

    Eight neighbouring threads write 64 columns of a row, so that every store is whole sectors.
    """
    kind = matrix.kind
    height, width = _STRIPS * UNIT_ROWS, THREADS // _HALF * _RUN

    @T.prim_func
    def dequantize() -> None:
        target = matrices("target", spec, multiple, batch_axes)
        *batch, rows, columns = target.shape
        stored = Sections(matrix, batch)
        first_row, first_column = _origin()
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
                codes, table = T.alloc_local((_STRIPS, 4), T.uint32), _table(kind.values)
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


def gather(matrix: Quantization, spec: TensorSpec, batch_axes: int) -> T.PrimFunc:
    """`dequantize` where neighbours share no word or no scale. A thread writes 16 rows of a column."""
    kind = matrix.kind

    @T.macro
    def of_rows(section: T.Buffer, place: Sequence[T.Scalar], top: T.Scalar) -> T.Buffer:
        found = T.alloc_local(UNIT_ROWS, section.dtype)
        for i in T.vectorized(UNIT_ROWS):
            found[i] = section[*place, (top + i) // matrix.group_rows]
        return found

    @T.prim_func
    def gather() -> None:
        target = matrices("target", spec, 1, batch_axes)
        *batch, rows, columns = target.shape
        stored = Sections(matrix, batch, is_padded=True)
        if matrix.has_order:
            places = declare("places", TensorSpec(dtypes.int32, -1, 4), (*batch, T.dynamic("all_columns")))
        first_row, first_column = _origin()
        tiles = (*batch, T.ceildiv(rows, UNIT_ROWS), T.ceildiv(columns, THREADS))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *index, y, x = unravel(block, tiles)
            strip, j = first_row // UNIT_ROWS + y, x * THREADS + T.get_thread_binding()
            codes = T.alloc_local(UNIT_ROWS, kind.code_type or T.uint32)
            table = None if kind.code_type else _table(kind.values)
            T.pdl_sync()
            T.pdl_trigger()
            k = T.max(places[*index, first_column + j], 0) if matrix.has_order else first_column + j
            place = (*index, k // matrix.group if matrix.group else 0)
            scales = of_rows(stored.scales, place, strip * UNIT_ROWS)
            zeros = of_rows(stored.zeros, place, strip * UNIT_ROWS) if matrix.has_zeros else None
            if table is None:
                for i in T.unroll(UNIT_ROWS):
                    codes[i] = stored.codes[*index, strip * UNIT_ROWS + i, k]
            else:
                for i in T.unroll(_HALF):
                    word = stored.codes[
                        *index, strip, k // UNIT_COLUMNS, 16 * i + k % 8 // 2 * 4 + k % 64 // 16
                    ]
                    pair = word >> T.uint32(k % 16 // 8 * 8 + k % 2 * 16)
                    codes[i], codes[i + _HALF] = pair & 15, pair >> 4 & 15
            factor = stored.global_scale[*index, 0] if matrix.format == "nvfp4" else 1
            for i in T.unroll(UNIT_ROWS):
                value = T.float32(codes[i]) if table is None else table[codes[i]]
                level = value - (kind.zero if zeros is None else T.float32(zeros[i]))
                scale = T.float32(decoded(scales[i], matrix.scale_type)) * factor
                target[*index, y * UNIT_ROWS + i, j] = level * scale

    return gather


def _origin() -> tuple[T.Value, T.Value]:
    """Declares `first_row` and `first_column`."""
    row, column = T.parameter("first_row", T.int32), T.parameter("first_column", T.int32)
    for first, step in ((row, UNIT_ROWS), (column, UNIT_COLUMNS)):
        T.assume(first >= 0)
        T.assume(first % step == 0)
    return row, column


@T.macro
def _table(values: Sequence[float]) -> T.Buffer:
    table = T.alloc_shared(16, T.float32)
    for code in T.Parallel(16):
        table[code] = looked_up([*map(T.float32, values)], code)
    return table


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
