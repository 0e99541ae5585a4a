"""Ragged products: the tables of their groups and tiles, and the pass that makes them from the ends."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.spec import RaggedSpec, TensorSpec
from gemmsmith.kernels.tensors import bisect, declare

THREADS = 256


class Bounds:
    """Where the groups lie on the ragged axis. Declares `bounds`: group g is `bounds[g]:bounds[g + 1]`."""

    def __init__(self) -> None:
        self.bounds: T.Buffer = T.parameter("bounds", T.Tensor((T.dynamic("bound_count"),), T.int32))

    def bound(self, group: T.Scalar) -> Any:
        # The maxima here change no value, but spare each access its test for a negative index.
        return T.max(self.bounds[group], 0)

    def span(self, group: T.Scalar) -> tuple[T.Value, T.Value]:
        """A group's start and its size."""
        start = self.bound(group).named("start")
        return start, T.max(self.bound(group + 1) - start, 0).named("size")

    def stop(self, group: T.Scalar) -> T.Value:
        stop: T.Value = self.bound(group + 1).named("stop")
        return stop

    def group_of(self, index: T.Scalar) -> T.Value:
        """The group that holds this place on the axis. Past the last end, it is the number of groups."""
        found = bisect(self.bounds.shape[0], lambda group: self.bounds[group] <= index)
        group: T.Value = T.max(found, 0).named("group")
        return group


class Layout(Bounds):
    """The bounds, and the list of tiles along the ragged axis. Also declares `tiles`.

    `tiles[0, 0]` counts them. Each later row has one's group and its first index.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tiles = T.parameter("tiles", T.Tensor((T.dynamic("tile_room"), 2), T.int32))

    def tile_count(self) -> Any:
        return T.max(self.tiles[0, 0], 0)

    def tile(self, number: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        return T.max(self.tiles[number + 1, 0], 0), T.max(self.tiles[number + 1, 1], 0)


def spaced_start(start: T.Scalar, group: T.Scalar) -> Any:
    """Where a group lies along the K of a copy in which each has whole blocks to itself, and one at least."""
    return (start // SCALE_BLOCK + group) * SCALE_BLOCK


def takes(ragged: RaggedSpec, size: T.Value) -> Any:
    """Whether a kernel for a ragged K takes a group of this size."""
    is_long = size >= ragged.shortest if ragged.shortest else True
    return is_long if ragged.below is None else (size < ragged.below) & is_long


def kernel(ends_dtype: DType, *units: DType) -> T.PrimFunc:
    """The pass before a ragged product: clamps the groups' ends, lists their tiles, and clears the rest.

    `rest0` and so on are results as (ragged axis, runs, pieces of a run), in the integer types `units`. Tiles
    are `height` long. The ends count the axis, which is `length` long, from `origin`.
    """

    @T.prim_func
    def ragged_layout() -> None:
        groups, length = T.dynamic("groups"), T.parameter("length", T.int32)
        ends = T.parameter("ends", T.StridedTensor((groups,), (None,), ends_dtype))
        rests = [
            declare(
                f"rest{n}", TensorSpec(unit, None, unit.itemsize), T.dynamic(f"rows{n}, runs{n}, pieces{n}")
            )
            for n, unit in enumerate(units)
        ]
        layout = Layout()
        height, blocks = T.parameter("height", T.int32), T.parameter("blocks", T.int32)
        origin = T.parameter("origin", T.int32)
        T.assume(height >= 1)
        with T.Kernel(blocks, threads=THREADS) as block:
            thread = T.get_thread_binding()
            stops, counts = T.alloc_shared(THREADS, T.int32), T.alloc_shared(THREADS, T.int32)
            # Where the groups so far end, and how many tiles they have.
            end, count = T.alloc_var("int32"), T.alloc_var("int32")
            T.pdl_sync()
            T.pdl_trigger()
            # Every block needs the last end, so each takes all groups. Only the first writes the tables.
            for first in T.serial(0, groups, THREADS):
                group = first + thread
                given = _clamped(ends[group], origin, origin + length) - origin
                stop = _scan(stops, T.max(given, end), T.max)
                start = T.if_then_else(thread == 0, end, stops[T.max(thread - 1, 0)]).named("start")
                own = _tiles_in(stop - start, height)
                earlier = count + _scan(counts, own, operator.add) - own
                if block == 0 and group < groups:
                    layout.bounds[group + 1] = stop
                    for i in T.serial(own):
                        layout.tiles[earlier + i + 1, 0] = group
                        layout.tiles[earlier + i + 1, 1] = start + i * height
                end = stops[THREADS - 1]
                count += counts[THREADS - 1]
            if block == 0 and thread == 0:
                layout.bounds[0] = 0
                layout.tiles[0, 0] = count
            for row in T.serial(end + block, length, T.max(blocks, 1)):
                for rest in rests:
                    for run in T.serial(thread, rest.shape[1], THREADS):
                        for piece in T.serial(rest.shape[2]):
                            rest[row, run, piece] = 0

    return ragged_layout


@T.macro
def _scan(shared: T.Buffer, own: T.Scalar, join: Callable[[T.Value, T.Value], T.Value]) -> T.Value:
    """Joins each thread's value with all before it. `shared` keeps the results."""
    thread, joined = T.get_thread_binding(), T.alloc_var("int32", init=own)
    for distance in [1 << power for power in range(THREADS.bit_length())]:
        T.sync_threads()
        shared[thread] = joined
        T.sync_threads()
        if distance < THREADS and thread >= distance:
            joined = join(joined, shared[thread - distance])
    return T.int32(joined).named("joined")


def _clamped(end: T.Value, low: T.Scalar, high: T.Scalar) -> T.Scalar:
    wide = T.uint64 if end.dtype == T.uint64 else T.int64
    return T.int32(T.clamp(T.cast(end, wide), T.cast(low, wide), T.cast(high, wide)))


def _tiles_in(size: T.Scalar, height: T.Scalar) -> T.Value:
    return T.int32((T.uint32(size) + T.uint32(height) - 1) // T.uint32(height))
