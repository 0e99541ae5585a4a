"""A schedule that leaves out steps through zeros, and tiles that mirror others."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.structure import Pattern
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.schedule import GridSchedule, Sizes, Work
from gemmsmith.kernels.tensors import unravel

# A range of K starts on a multiple of this, so that it never cuts a block that shares one scale.
_K_BLOCK = 128


class PatternSchedule(GridSchedule):
    """Tiles come longest first, and every other round is dealt backwards, so clusters end together."""

    def __init__(self, sizes: Sizes, tiling: Tiling, pattern: Pattern) -> None:
        super().__init__(sizes, tiling)
        self._pattern = pattern
        self._height, self._width = tiling.cluster_tile

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        count = self._count()
        total = math.prod(sizes.batch) * count
        rounds = total // clusters
        rounds_here = rounds + T.int32(_seat(rounds, cluster, clusters) < total - rounds * clusters)
        for turn in T.serial(rounds_here):
            number = turn * clusters + _seat(turn, cluster, clusters)
            matrix = T.max(number // count, 0)
            y, x = (self._in_lower_half if self._pattern.gram else self._longest_first)(
                number - matrix * count
            )
            # The maxima change no value, but spare each access its test for a negative index.
            top, left = T.max(y, 0) * self._height, T.max(x, 0) * self._width
            row = top + rank % tiling.cluster_m * tiling.block_m
            column = left + rank // tiling.cluster_m * tiling.block_n
            batch = unravel(matrix, sizes.batch)
            yield Work(batch, row, column, *self._steps(top, left), batch)

    def _count(self) -> Any:
        """The clusters' tiles in one matrix."""
        if self._pattern.gram:
            return self._tiling.lower_tiles(T.ceildiv(self._sizes.m, self._tiling.square))
        return T.ceildiv(self._sizes.m, self._height) * T.ceildiv(self._sizes.n, self._width)

    def _longest_first(self, place: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        pattern = self._pattern
        down, across = T.ceildiv(self._sizes.m, self._height), T.ceildiv(self._sizes.n, self._width)
        if pattern.a:
            y, x = self._position(place, down, across)
        else:
            x, y = self._position(place, across, down)
        return down - 1 - y if pattern.a == "lower" else y, across - 1 - x if pattern.b == "upper" else x

    @T.macro
    def _in_lower_half(self, place: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """Folds the triangle of squares into a rectangle, by pairing each long row with a short one.

        Four rows fold as  30 31 32 33 00  and  20 21 22 10 11.
        """
        side = self._tiling.square
        tall, wide = side // self._height, side // self._width
        squares = T.ceildiv(self._sizes.m, side)
        even = 1 - squares % 2
        y, x = self._position(place // (tall * wide), (squares + 1) // 2, squares + even)
        is_long = x < squares - y
        row = T.if_then_else(is_long, squares - 1 - y, y - 1 + even)
        column = T.if_then_else(is_long, x, x - squares + y)
        return row * tall + place % tall, column * wide + place // tall % wide

    @T.macro
    def _steps(self, top: T.Scalar, left: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """The first step and their number. Where two triangles do not meet, one step multiplies zeros."""
        pattern, k, block_k = self._pattern, self._sizes.k, self._tiling.block_k
        start, stop = 0, k
        if pattern.a == "lower":
            stop = T.min(stop, top + self._height)
        if pattern.a == "upper":
            start = T.max(start, top)
        if pattern.b == "lower":
            start = T.max(start, left)
        if pattern.b == "upper":
            stop = T.min(stop, left + self._width)
        unit = math.lcm(_K_BLOCK, block_k)
        first = start // unit * (unit // block_k)
        return first, T.max(T.ceildiv(stop, block_k) - first, 1)


def _seat(turn: T.Scalar, cluster: T.Scalar, clusters: T.Scalar) -> Any:
    return T.if_then_else(turn % 2 == 0, cluster, clusters - 1 - cluster)
