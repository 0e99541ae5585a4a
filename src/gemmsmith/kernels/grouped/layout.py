"""The pass before a ragged product: clamps the groups' ends, lists their tiles, and clears the rest."""

from __future__ import annotations

from typing import Any

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.tensors import declare

THREADS = 256


class Layout:
    """Declares `bounds` and `tiles`. Group g is `bounds[g]:bounds[g + 1]`.

    `tiles[0, 0]` counts the tiles along the ragged axis. Each later row has one's group and its first index.
    """

    def __init__(self) -> None:
        self.bounds: T.Buffer = T.parameter("bounds", T.Tensor((T.dynamic("bound_count"),), T.int32))
        self.tiles = T.parameter("tiles", T.Tensor((T.dynamic("tile_room"), 2), T.int32))

    def bound(self, group: T.Scalar) -> Any:
        # The maxima here change no value, but spare each access its test for a negative index.
        return T.max(self.bounds[group], 0)

    def stretch(self, group: T.Scalar) -> tuple[T.Value, T.Value]:
        """A group's start and its size."""
        start = self.bound(group).named("start")
        return start, T.max(self.bound(group + 1) - start, 0).named("size")

    def tile_count(self) -> Any:
        return T.max(self.tiles[0, 0], 0)

    def tile(self, number: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        return T.max(self.tiles[number + 1, 0], 0), T.max(self.tiles[number + 1, 1], 0)


def kernel(ends_dtype: DType, unit: DType) -> T.PrimFunc:
    """`rest` is the result as (ragged axis, other axis, pieces of an element), in an integer type `unit`.

    Its second axis is empty if the result has no ragged axis. Tiles are `height` long. The ends count
    the axis from `origin`.
    """

    @T.prim_func
    def ragged_layout() -> None:
        groups, length, width, pieces = T.dynamic("groups, length, width, pieces")
        ends = T.parameter("ends", T.StridedTensor((groups,), (None,), ends_dtype))
        rest = declare("rest", TensorForm(unit, None, unit.itemsize), (length, width, pieces))
        layout = Layout()
        height, blocks = T.parameter("height", T.int32), T.parameter("blocks", T.int32)
        origin = T.parameter("origin", T.int32)
        T.assume(height >= 1)
        with T.Kernel(blocks, threads=THREADS) as block:
            own = block * THREADS + T.get_thread_binding()
            some = T.alloc_shared(THREADS, T.int32)
            end, count = T.alloc_var("int32"), T.alloc_var("int32")
            start, stop, earlier = T.alloc_var("int32"), T.alloc_var("int32"), T.alloc_var("int32")
            T.pdl_sync()
            T.pdl_trigger()
            # Every thread walks all groups, which costs less than the barriers of a parallel scan.
            for first in T.serial(0, groups, THREADS):
                for i in T.Parallel(THREADS):
                    some[i] = _clamped(ends[first + i], origin, origin + length) - origin
                for i in T.serial(T.min(groups - first, THREADS)):
                    reached = T.max(end, some[i])
                    if first + i == own:
                        start = end
                        stop = reached
                        earlier = count
                    count += _tiles_in(reached - end, height)
                    end = reached
            if own == 0:
                layout.bounds[0] = 0
                layout.tiles[0, 0] = count
            if own < groups:
                layout.bounds[own + 1] = stop
                for i in T.serial(_tiles_in(stop - start, height)):
                    layout.tiles[earlier + i + 1, 0] = own
                    layout.tiles[earlier + i + 1, 1] = start + i * height
            for row in T.serial(end + block, length, T.max(blocks, 1)):
                for column in T.serial(T.get_thread_binding(), width, THREADS):
                    for piece in T.serial(pieces):
                        rest[row, column, piece] = 0

    return ragged_layout


def _clamped(end: T.Value, low: T.Scalar, high: T.Scalar) -> T.Scalar:
    wide = T.uint64 if end.dtype == T.uint64 else T.int64
    return T.int32(T.clamp(T.cast(end, wide), T.cast(low, wide), T.cast(high, wide)))


def _tiles_in(size: T.Scalar, height: T.Scalar) -> T.Scalar:
    return T.int32((T.uint32(size) + T.uint32(height) - 1) // T.uint32(height))
