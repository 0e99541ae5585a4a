"""Copies: `repack` into aligned rows for the tensor cores, and `relayout` between any strides and types."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.spec import EpilogueSpec, TensorSpec
from gemmsmith.kernels.tensors import MOST_BLOCKS, Tensor, batch_sizes, declare, sizes, unravel

THREADS = 256
TILE = 4096
# Enough loads in flight to reach the memory's speed with narrow types.
ELEMENTS_PER_THREAD = 4


def repack(spec: TensorSpec, batch_axes: int, width: int, dtype: DType | None = None) -> T.PrimFunc:
    """Copies an operand into rows that start on multiples of 16 bytes, which TMA and cp.async need.

    On the way it may widen the elements, or transpose. A block moves `TILE` elements, `width` from each of
    its rows, or a square that wide if it transposes. The padding is left unwritten.
    """

    @T.prim_func
    def repack() -> None:
        batch = batch_sizes("batch", batch_axes)
        rows, columns = T.dynamic("rows, columns")
        source = declare("source", spec, (*batch, rows, columns))
        packed = declare("packed", TensorSpec(dtype or spec.dtype, -1, 16), (*batch, rows, columns))
        height = width if spec.unit_axis == -2 else TILE // width
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, width))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *matrix, y, x = unravel(block, tiles)
            T.pdl_sync()
            T.pdl_trigger()
            if spec.unit_axis == -2:
                # Through shared memory, so that both the reads and the writes are whole vectors.
                transposed = T.alloc_shared((width, height), spec.dtype)
                for j, i in T.Parallel(width, height):
                    transposed[j, i] = source[*matrix, y * height + i, x * width + j]
            for i, j in T.Parallel(height, width):
                index = (*matrix, y * height + i, x * width + j)
                packed[index] = transposed[j, i] if spec.unit_axis == -2 else source[index]

    return repack


def elementwise(spec: EpilogueSpec, batch_axes: int, n_multiple: int, width: int) -> T.PrimFunc:
    """The epilogue of a product with K = 0, in tiles that wide, so that rows move as whole vectors."""

    @T.prim_func
    def elementwise() -> None:
        shape = (*batch_sizes("batch", batch_axes), T.dynamic("M"), T.dynamic("N", multiple_of=n_multiple))
        epilogue, height = Epilogue(spec, shape), TILE // width
        tiles = (*shape[:-2], T.ceildiv(shape[-2], height), T.ceildiv(shape[-1], width))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            T.pdl_sync()
            T.pdl_trigger()
            for i, j in T.Parallel(height, width):
                epilogue.store(0, (*matrix, y * height + i, x * width + j))

    return elementwise


@T.macro
def each_element(shape: Sequence[T.Value], per_thread: int) -> Iterator[tuple[T.Value, ...]]:
    """Launches the kernel, and gives each thread its indices. Neighbours take neighbouring elements."""
    count = math.prod(shape)
    chunks = T.ceildiv(count, THREADS * per_thread)
    blocks = T.min(chunks, MOST_BLOCKS)
    with T.Kernel(blocks, threads=THREADS) as block:
        T.pdl_sync()
        T.pdl_trigger()
        for chunk in T.serial(T.int64(block), chunks, T.max(blocks, 1)):
            for step in T.unroll(per_thread):
                number = (chunk * per_thread + step) * THREADS + T.get_thread_binding()
                if number < count:
                    yield unravel(number, shape)


def relayout(rank: int, source: TensorSpec | None, spec: EpilogueSpec) -> T.PrimFunc:
    """An epilogue on its own: a copy, or a product's last step. Without a source, that term is zero."""

    @T.prim_func
    def relayout() -> None:
        shape = sizes("size", rank)
        values = None if source is None else Tensor("source", source, shape)
        epilogue = Epilogue(spec, shape)
        for index in each_element(shape, ELEMENTS_PER_THREAD):
            epilogue.store(0 if values is None else values.read(index), index)

    return relayout
