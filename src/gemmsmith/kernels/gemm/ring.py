"""The ring of shared tiles that a producer fills by TMA and tensor cores empty."""

from __future__ import annotations

import dataclasses

import gemmsmith.language as T
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.loader import Feed, Loader
from gemmsmith.kernels.gemm.schedule import Indices, Work


class Cursor:
    """A role's place in a ring: the stage that it uses next, and the parity of that use."""

    def __init__(self, stages: int) -> None:
        self._stages = stages
        self.stage = T.alloc_var("int32")
        self.parity = T.alloc_var("int32")

    @T.macro
    def advance(self) -> None:
        wraps = self.stage == self._stages - 1
        self.stage = T.if_then_else(wraps, 0, self.stage + 1)
        self.parity = T.if_then_else(wraps, self.parity ^ 1, self.parity)

    @T.macro
    def skip(self, steps: T.Scalar) -> None:
        place = self.stage + steps
        self.stage = place % self._stages
        self.parity = self.parity ^ (place // self._stages % 2)


class Ring:
    """A stage is `full` when its tiles have landed, and `empty` after `releases` arrivals."""

    # The producers that arrive at one `full` barrier.
    _PRODUCERS = 1

    def __init__(self, loader: Loader, tiling: Tiling, releases: int) -> None:
        self._loader, self._tiling = loader, tiling
        self.tiles = []
        for feed in loader.feeds:
            stages = T.alloc_shared((tiling.stages, *feed.shape(tiling)), feed.tensor.dtype)
            self.tiles.append(stages)
        self.full = T.alloc_barrier([self._PRODUCERS] * tiling.stages)
        self.empty = T.alloc_barrier([releases] * tiling.stages)

    @T.macro
    def fill(self, cursor: Cursor, work: Work) -> None:
        """Loads every step of one tile of the result. One warp runs it."""
        loader, tiling = self._loader, self._tiling
        for step in T.serial(work.steps):
            stage = cursor.stage
            T.mbarrier_wait_parity(self.empty[stage], cursor.parity ^ 1)
            if T.shuffle_elect(32):
                self._announce(self.full[stage], sum(feed.tile_bytes(tiling) for feed in loader.feeds))
            for feed, tiles in zip(loader.feeds, self.tiles, strict=True):
                origin = loader.origin(feed, work, (work.first_step + step) * tiling.block_k)
                for load in feed.loads(origin, tiles[stage]):
                    self._load(*load, self.full[stage])
            cursor.advance()

    @T.macro
    def drain(self, cursor: Cursor) -> None:
        """Waits for each stage's last release, which must not arrive after the block has gone."""
        for _ in T.serial(self._tiling.stages):
            T.mbarrier_wait_parity(self.empty[cursor.stage], cursor.parity ^ 1)
            cursor.advance()

    @T.macro
    def release(self, stage: T.Scalar) -> None:
        """One warp tells each block that sends tiles here that it is done with the stage.

        Any other block would not hold this one back, so arrivals from two rounds could mix there.
        """
        tiling, rank = self._tiling, T.block_rank_in_cluster()
        other = T.get_thread_binding() % 32
        is_partner = other < tiling.cluster_size
        if tiling.partners < tiling.cluster_size:
            is_partner = is_partner and (
                other % tiling.cluster_m == rank % tiling.cluster_m
                or other // tiling.cluster_m == rank // tiling.cluster_m
            )
        if is_partner:
            T.mbarrier_arrive(self.empty[stage], other if tiling.cluster_size > 1 else None)

    def _announce(self, full: T.Value, size: int) -> None:
        T.mbarrier_arrive_expect_tx(full, size)

    def _load(self, feed: Feed, origin: Indices, tile: T.Buffer, full: T.Value) -> None:
        """Blocks that need the same tile each fetch a share of its rows, and send it to all."""
        tiling, rank = self._tiling, T.block_rank_in_cluster()
        y, x = rank % tiling.cluster_m, rank // tiling.cluster_m
        if feed.side == "a":
            sharers, own = tiling.cluster_n, x
            mask = sum(1 << tiling.cluster_m * other for other in range(sharers)) << y
        else:
            sharers, own = tiling.cluster_m, y
            mask = (1 << sharers) - 1 << tiling.cluster_m * x
        rows = tile.shape[0] // sharers
        *batch, row, column = origin
        T.tma_copy(
            feed.tensor[(*batch, row + own * rows, column)],
            tile[own * rows : (own + 1) * rows],
            barrier=full,
            cluster_mask=mask if sharers > 1 else None,
            announce=False,
        )


class PairRing(Ring):
    """For two blocks that share each product.

    Each holds half of B's columns, and only the first's `full` is used.
    """

    _PRODUCERS = 2

    def __init__(self, loader: Loader, tiling: Tiling, releases: int) -> None:
        super().__init__(loader, dataclasses.replace(tiling, block_n=tiling.block_n // 2), releases)

    @T.macro
    def _announce(self, full: T.Value, size: int) -> None:
        if T.block_rank_in_cluster() == 0:
            T.mbarrier_arrive_expect_tx(full, 2 * size)
        else:
            T.mbarrier_arrive(full, 0)

    def _load(self, feed: Feed, origin: Indices, tile: T.Buffer, full: T.Value) -> None:
        *batch, row, column = origin
        own_half: T.Scalar = T.block_rank_in_cluster() * self._tiling.block_n if feed.side == "b" else 0
        down, across = feed.ordered(own_half, 0)
        source = feed.tensor[(*batch, row + down, column + across)]
        T.tma_copy(source, tile, barrier=full, announce=False, use_2cta=True)
