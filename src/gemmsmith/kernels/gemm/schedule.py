"""The second seam: which tiles of the result there are, in what order, and how much of K each one sums."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import gemmsmith.language as T
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.tensors import unravel

Indices = tuple[T.Scalar, ...]


class Sizes(NamedTuple):
    batch: Sequence[T.Scalar]
    m: T.Scalar
    n: T.Scalar
    k: T.Scalar


class Work(NamedTuple):
    """One block's tile. It may lie partly or wholly outside the result, but has at least one step."""

    batch: Indices
    row: T.Scalar
    column: T.Scalar
    first_step: T.Scalar
    steps: T.Scalar
    # The indices of its matrix in the result.
    destination: Indices


class Schedule(Protocol):
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        """A run-time loop over the work of block `rank` in one of the clusters.

        All blocks of a cluster get the same number of tiles, with the same steps. Block `rank` lies
        `rank % cluster_m` tiles down from the cluster's corner, and `rank // cluster_m` across.

        The previous kernel may still be running, so a schedule that reads memory first calls `T.pdl_sync`.
        """


class GridSchedule:
    """Deals the tiles out in bands of `band` rows of clusters, so that those in progress share their inputs.

    Declares `band`, and with `parts`, `part_steps`. No part may be empty.
    """

    def __init__(self, sizes: Sizes, tiling: Tiling, parts: T.Value | None = None) -> None:
        self._sizes, self._tiling, self._parts = sizes, tiling, parts
        self._band = T.parameter("band", T.int32)
        T.assume(self._band >= 1)
        self._part_steps: Any = None if parts is None else T.parameter("part_steps", T.int32)

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        matrices = [*([] if self._parts is None else [self._parts]), *sizes.batch]
        down = T.ceildiv(sizes.m, tiling.block_m * tiling.cluster_m)
        across = T.ceildiv(sizes.n, tiling.block_n * tiling.cluster_n)
        steps = T.ceildiv(sizes.k, tiling.block_k)
        for number in T.serial(cluster, math.prod(matrices) * down * across, clusters):
            matrix = T.max(number // (down * across), 0)
            y, x = self._position(number - matrix * down * across, down, across)
            # The maxima change no value, but spare each access its test for a negative index.
            row = (T.max(y, 0) * tiling.cluster_m + rank % tiling.cluster_m) * tiling.block_m
            column = (T.max(x, 0) * tiling.cluster_n + rank // tiling.cluster_m) * tiling.block_n
            # Named, or else every load would repeat the divisions.
            destination = tuple(index.named("index") for index in unravel(matrix, matrices))
            if self._parts is None:
                yield Work(destination, row, column, 0, steps, destination)
            else:
                first = destination[0] * self._part_steps
                yield Work(
                    destination[1:], row, column, first, T.min(self._part_steps, steps - first), destination
                )

    @T.macro
    def _position(self, place: T.Scalar, down: T.Scalar, across: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        band = place // (self._band * across)
        inside = place - band * self._band * across
        height = T.min(down - band * self._band, self._band)
        x = inside // height
        # Every other band runs backwards, and so starts on the tiles of B that are still in L2.
        return band * self._band + inside - x * height, T.if_then_else(band % 2 == 0, x, across - 1 - x)
