"""Quantises the columns of a row-major matrix to 8 bits, and so transposes it, at the speed of memory.

A thread holds 16 rows of a few columns in registers. Eight lanes cover the 128 rows of a block, so they
find a column's largest size by shuffles, and each store of theirs is one whole cache line of codes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.quantization import BLOCK, Quantization
from gemmsmith.kernels.quantized import Scaling, Sections, greatest_size, matrices, size_bits
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare, unravel

# The codes that a thread stores at once, and the lanes that share a block of them.
_RUN, _LANES = 16, 8
_THREADS, _SEARCH_THREADS = 128, 256


def _shares(batch: Sequence[T.Scalar]) -> T.Buffer:
    """Declares `largest`, which has the `size_bits` of each column's largest in each share of the rows."""
    shape = (*batch, T.dynamic("shares"), T.dynamic("padded", multiple_of=BLOCK))
    return declare("largest", TensorSpec(dtypes.int32, -1, MAX_ALIGNMENT), shape)


def largest(spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """Fills `largest`. It goes from the last rows to the first, which the next pass then finds in L2."""
    width, turns = MAX_ALIGNMENT // spec.dtype.itemsize, 8
    lines = _SEARCH_THREADS // _LANES

    @T.prim_func
    def largest() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        found = _shares(batch)
        blocks = (*batch, found.shape[-2], T.ceildiv(columns, _LANES * width))
        with T.Kernel(math.prod(blocks), threads=_SEARCH_THREADS) as block:
            *index, share, x = unravel(block, blocks)
            line, lane = divmod(T.get_thread_binding(), _LANES)
            elements, most = T.alloc_local((turns, width), spec.dtype), T.alloc_local(width, T.int32)
            of_lines = T.alloc_shared((lines, _LANES * width), T.int32)
            of_block = T.alloc_fragment(_LANES * width, T.int32)
            chunks = T.ceildiv(rows, turns * lines)
            T.clear(most)
            T.pdl_sync()
            T.pdl_trigger()
            for chunk in T.serial(share, chunks, T.max(found.shape[-2], 1)):
                top = T.max(chunks - 1 - chunk, 0) * (turns * lines) + line
                for turn in T.unroll(turns):
                    for j in T.vectorized(width):
                        elements[turn, j] = source[
                            *index, top + turn * lines, (x * _LANES + lane) * width + j
                        ]
                for turn in T.unroll(turns):
                    for j in T.unroll(width):
                        most[j] = T.max(most[j], size_bits(elements[turn, j]))
            for j in T.vectorized(width):
                of_lines[line, lane * width + j] = most[j]
            T.reduce_max(of_lines, of_block, dim=0)
            for j in T.Parallel(_LANES * width):
                found[*index, share, x * _LANES * width + j] = of_block[j]

    return largest


def quantize_columns(matrix: Quantization, spec: TensorSpec, multiple: int, batch_axes: int) -> T.PrimFunc:
    """`quantization.rounding` of the transpose of `source`, bit for bit, in groups of 128 or whole columns.

    The latter take their scales from `largest`.
    """
    width = MAX_ALIGNMENT // spec.dtype.itemsize
    span = _THREADS // _LANES * width

    @T.prim_func
    def quantize() -> None:
        source = matrices("source", spec, multiple, batch_axes)
        *batch, rows, columns = source.shape
        found, stored = None if matrix.group else _shares(batch), Sections(matrix, batch)
        tiles = (*batch, T.ceildiv(rows, BLOCK), T.ceildiv(columns, span))
        with T.Kernel(math.prod(tiles), threads=_THREADS, min_blocks=4) as block:
            *index, y, x = unravel(block, tiles)
            strip, lane = divmod(T.get_thread_binding(), _LANES)
            top, left = y * BLOCK + lane * _RUN, x * span + strip * width
            elements = T.alloc_local((_RUN, width), spec.dtype)
            T.pdl_sync()
            T.pdl_trigger()
            for i in T.unroll(_RUN):
                for j in T.vectorized(width):
                    elements[i, j] = source[*index, top + i, left + j]
            sizes = None if found is None else _whole_sizes(found, index, lane, left, width)
            for j in list(range(width)):
                values = [elements[i, j] for i in list(range(_RUN))]
                among = values if sizes is None else [T.reinterpret(sizes[j], T.float32)]
                scaling = Scaling(matrix, greatest_size(among, _LANES))
                _store_codes(scaling, values, stored.codes, (*index, left + j), top)
                if lane == j and (matrix.group or y == 0):
                    stored.scales[*index, y if matrix.group else 0, left + j] = scaling.stored

    return quantize


@T.macro
def _whole_sizes(
    found: T.Buffer, index: Sequence[T.Scalar], lane: T.Scalar, left: T.Scalar, width: int
) -> T.Buffer:
    """The largest of this lane's shares."""
    most, more = T.alloc_local(width, T.int32), T.alloc_local(width, T.int32)
    T.clear(most)
    for share in T.serial(lane, found.shape[-2], _LANES):
        for j in T.vectorized(width):
            more[j] = found[*index, share, left + j]
        for j in T.unroll(width):
            most[j] = T.max(most[j], more[j])
    return most


@T.macro
def _store_codes(
    scaling: Scaling, values: Sequence[T.Value], codes: T.Buffer, line: Sequence[T.Scalar], first: T.Scalar
) -> None:
    own = T.alloc_local(len(values), values[0].dtype)
    for i, value in enumerate(values):
        own[i] = value
    # Here the conversions go in pairs.
    for i in T.vectorized(len(values)):
        codes[*line, first + i] = scaling.code(own[i])
