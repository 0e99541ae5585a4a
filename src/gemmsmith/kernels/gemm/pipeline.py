"""The TMA pipeline: stages of shared tiles that a producer warp fills and the tensor cores empty.

Its barriers follow the PTX manual's sections on mbarrier and cp.async.bulk.tensor.
"""

from __future__ import annotations

import dataclasses
import math

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loader, Loaders, TmaLoad
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.kernels.gemm.transform import SharedTile


class PipelineState:
    """A role's place in a pipeline: the stage that it uses next, and the parity of that use."""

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
    def skip(self, count: T.Scalar) -> None:
        place = self.stage + count
        self.stage = place % self._stages
        self.parity = self.parity ^ (place // self._stages % 2)


class Pipeline:
    """The stages, and their barriers.

    A stage is `full` when its tiles have landed, and `empty` after `releases` arrivals.
    """

    # The producers that arrive at one `full` barrier.
    _PRODUCERS = 1

    def __init__(self, loaders: Loaders, tiling: Tiling, releases: int) -> None:
        self._tiling = tiling
        # The stages of each slice of each operand.
        self._buffers: dict[tuple[Loader, int], T.Buffer] = {}
        self._loaders, self._stage_bytes = loaders, 0
        for loader in loaders:
            for number in range(loader.slices):
                stages = T.alloc_shared((tiling.num_stages, *loader.tile_shape(tiling)), loader.dtype)
                self._buffers[loader, number] = stages
                self._stage_bytes += math.prod(loader.tile_shape(tiling)) * loader.dtype.itemsize
        self.full = T.alloc_barrier([self._PRODUCERS] * tiling.num_stages)
        self.empty = T.alloc_barrier([releases] * tiling.num_stages)

    def tiles(self, product: tuple[int, int], stage: T.Scalar) -> tuple[SharedTile, SharedTile]:
        """Those of a pair of slices, A's first."""
        a, b = (self._buffers[key] for key in zip(self._loaders, product, strict=True))
        return SharedTile(a, stage), SharedTile(b, stage)

    @T.macro
    def fill(self, state: PipelineState, work: Work) -> None:
        """Loads every K tile of one tile of the result. One warp runs it."""
        tiling = self._tiling
        for k_tile in T.serial(work.k_tiles):
            stage = state.stage
            T.mbarrier_wait_parity(self.empty[stage], state.parity ^ 1)
            if T.shuffle_elect(32):
                self._announce(self.full[stage], self._stage_bytes)
            for (loader, number), stages in self._buffers.items():
                origin = loader.origin(work, (work.first_k_tile + k_tile) * tiling.block_k, number)
                for load in loader.tma_loads(origin, stages[stage]):
                    self._load(loader, load, self.full[stage])
            state.advance()

    @T.macro
    def drain(self, state: PipelineState) -> None:
        """Waits for each stage's last release, which must not arrive after the block has gone."""
        for _ in T.serial(self._tiling.num_stages):
            T.mbarrier_wait_parity(self.empty[state.stage], state.parity ^ 1)
            state.advance()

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

    def _load(self, loader: Loader, load: TmaLoad, full: T.Value) -> None:
        """Blocks that need the same tile each fetch a share of its rows, and send it to all."""
        tiling, rank = self._tiling, T.block_rank_in_cluster()
        y, x = rank % tiling.cluster_m, rank // tiling.cluster_m
        if loader.side == "a":
            sharers, own = tiling.cluster_n, x
            mask = sum(1 << tiling.cluster_m * other for other in range(sharers)) << y
        else:
            sharers, own = tiling.cluster_m, y
            mask = (1 << sharers) - 1 << tiling.cluster_m * x
        tensor, (*batch, row, column), tile = load
        rows = tile.shape[0] // sharers
        T.tma_copy(
            tensor[(*batch, row + own * rows, column)],
            tile[own * rows : (own + 1) * rows],
            barrier=full,
            cluster_mask=mask if sharers > 1 else None,
            announce=False,
        )


class PairPipeline(Pipeline):
    """The pipeline of two blocks that share each MMA.

    Each holds half of B's columns, and only the first's `full` is used.
    """

    _PRODUCERS = 2

    def __init__(self, loaders: Loaders, tiling: Tiling, releases: int) -> None:
        super().__init__(loaders, dataclasses.replace(tiling, block_n=tiling.block_n // 2), releases)

    @T.macro
    def _announce(self, full: T.Value, size: int) -> None:
        if T.block_rank_in_cluster() == 0:
            T.mbarrier_arrive_expect_tx(full, 2 * size)
        else:
            T.mbarrier_arrive(full, 0)

    def _load(self, loader: Loader, load: TmaLoad, full: T.Value) -> None:
        tensor, (*batch, row, column), tile = load
        own_half: T.Scalar = T.block_rank_in_cluster() * self._tiling.block_n if loader.side == "b" else 0
        y, x = loader.ordered(own_half, 0)
        source = tensor[(*batch, row + y, column + x)]
        T.tma_copy(source, tile, barrier=full, announce=False, use_2cta=True)
