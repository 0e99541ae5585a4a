"""The TMA pipeline: stages of shared tiles that a producer warp fills and the tensor cores empty.

Its barriers follow the PTX manual's sections on mbarrier and cp.async.bulk.tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loader, Loaders, TmaLoad
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import GemmSpec
from gemmsmith.kernels.gemm.transform import SharedTile
from gemmsmith.language import internal


class _Share(NamedTuple):
    """The part of a load that this block issues, with the keywords that `T.tma_copy` takes for it."""

    source: Any
    tile: T.Buffer
    options: dict[str, Any]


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

    A stage is `full` when its tiles have landed, and `empty` after `releases` arrivals. It also decides when
    the next kernel may start. Declares `prefetch_tiles`, if the kernel prefetches.
    """

    # The producers that arrive at one `full` barrier.
    _PRODUCERS = 1

    def __init__(self, spec: GemmSpec, loaders: Loaders, releases: int) -> None:
        self._tiling = tiling = spec.tiling
        self._prefetch_tiles = T.parameter("prefetch_tiles", T.int32) if spec.prefetches else None
        # The stages of each slice of each operand.
        self._buffers: dict[tuple[Loader, int], T.Buffer] = {}
        self._loaders, self._stage_bytes = loaders, 0
        for loader in loaders.all:
            for number in range(loader.slices):
                self._buffers[loader, number] = loader.allocate(tiling, tiling.num_stages)
                if not loader.threads:
                    self._stage_bytes += math.prod(loader.tile_shape(tiling)) * loader.dtype.itemsize
        self._copiers = max(loader.threads for loader in loaders.all)
        self.full = T.alloc_barrier([self._PRODUCERS + self._copiers] * tiling.num_stages)
        self.empty = T.alloc_barrier([releases] * tiling.num_stages)

    def tiles(self, stage: T.Scalar) -> tuple[list[SharedTile], list[SharedTile]]:
        """Those of each slice of A, and of B."""
        a, b = ([SharedTile(self._buffers[x, n], stage) for n in range(x.slices)] for x in self._loaders)
        return a, b

    def await_previous_kernel(self) -> None:
        """For the consumers. They also let the next kernel start, unless the producer does."""
        T.pdl_sync()
        if self._prefetch_tiles is None:
            T.pdl_trigger()

    @T.macro
    def produce(self, state: PipelineState, tiles: Iterator[Work]) -> None:
        """The producer warp's whole work."""
        has_waited = T.alloc_var("bool")
        for work in tiles:
            # So late that the first tile's place is worked out while the previous kernel ends.
            if not has_waited:
                if self._prefetch_tiles is None:
                    T.pdl_sync()
                else:
                    self._prefetch(work, self._prefetch_tiles)
                has_waited = True
            self._fill(state, work)
        if self._prefetch_tiles is not None:
            T.pdl_trigger()

    @T.macro
    def _prefetch(self, work: Work, k_tiles: T.Value) -> None:
        """Asks L2 for so many K tiles, and then awaits the previous kernel.

        If there are any, the next kernel starts only after the last load, so that its own requests do not
        delay this one's.
        """
        for k_tile in T.serial(T.min(k_tiles, work.k_tiles)):
            for source, tile, _ in self._own_loads(work, k_tile, 0):
                internal.tma_prefetch(source, tile)
        T.pdl_sync()
        if k_tiles == 0:
            T.pdl_trigger()

    @T.macro
    def _fill(self, state: PipelineState, work: Work) -> None:
        """Loads every K tile of one tile of the result."""
        for loader in self._loaders:
            loader.begin(work)
        for k_tile in T.serial(work.k_tiles):
            stage = state.stage
            T.mbarrier_wait_parity(self.empty[stage], state.parity ^ 1)
            if T.shuffle_elect(self._copiers or 32):
                self._announce(self.full[stage], self._stage_bytes)
            for source, tile, options in self._own_loads(work, k_tile, stage):
                T.tma_copy(source, tile, barrier=self.full[stage], announce=False, **options)
            if self._copiers:
                for loader in self._loaders:
                    loader.copy_async(work, work.k(k_tile, self._tiling), self._buffers[loader, 0][stage])
                T.cp_async_barrier_noinc(self.full[stage])
            state.advance()

    @T.macro
    def _own_loads(self, work: Work, k_tile: T.Scalar, stage: T.Scalar) -> Iterator[_Share]:
        for (loader, number), stages in self._buffers.items():
            origin = loader.origin(work, work.k(k_tile, self._tiling), number)
            for load in loader.tma_loads(origin, stages[stage]):
                for share in self._shares(loader, load):  # noqa: UP028  A macro has no `yield from`.
                    yield share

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
        tiling, (y, x, first) = self._tiling, self._place()
        other = T.get_thread_binding() % 32
        is_partner = other < tiling.cluster_tiles
        if tiling.partners < tiling.cluster_tiles:
            is_partner = is_partner and (other % tiling.cluster_m == y or other // tiling.cluster_m == x)
        if is_partner:
            T.mbarrier_arrive(self.empty[stage], first + other if tiling.cluster_tiles > 1 else None)

    def _place(self) -> tuple[Any, Any, Any]:
        """This block's place along M and N, and the first rank that has its share of K."""
        tiling, rank = self._tiling, T.block_rank_in_cluster()
        split, place = divmod(rank, tiling.cluster_tiles)
        return place % tiling.cluster_m, place // tiling.cluster_m, split * tiling.cluster_tiles

    def _announce(self, full: T.Value, size: int) -> None:
        T.mbarrier_arrive_expect_tx(full, size)

    @T.macro
    def _shares(self, loader: Loader, load: TmaLoad) -> Iterator[_Share]:
        """Blocks that need the same tile each fetch some of its groups of 8 rows, and send them to all."""
        tiling, (y, x, first) = self._tiling, self._place()
        if loader.side == "a":
            sharers, own = tiling.cluster_n, x
            mask = sum(1 << tiling.cluster_m * other for other in range(sharers)) << first + y
        else:
            sharers, own = tiling.cluster_m, y
            mask = (1 << sharers) - 1 << first + tiling.cluster_m * x
        tensor, (*batch, row, column), tile = load
        options = {"cluster_mask": mask}
        each, more = divmod(tile.shape[0] // 8, sharers)
        if sharers == 1:
            yield _Share(tensor[load.origin], tile, {})
        elif more and own < more:
            top, rows = 8 * (each + 1) * own, 8 * (each + 1)
            yield _Share(tensor[(*batch, row + top, column)], tile[top : top + rows], options)
        else:
            top, rows = 8 * (each * own + more), 8 * each
            yield _Share(tensor[(*batch, row + top, column)], tile[top : top + rows], options)


class PairPipeline(Pipeline):
    """The pipeline of two blocks that share each MMA.

    Each holds half of B's columns, and only the first's `full` is used.
    """

    _PRODUCERS = 2

    def __init__(self, spec: GemmSpec, loaders: Loaders, releases: int) -> None:
        half = replace(spec.tiling, block_n=spec.tiling.block_n // 2)
        super().__init__(replace(spec, tiling=half), loaders, releases)

    @T.macro
    def _announce(self, full: T.Value, size: int) -> None:
        if T.block_rank_in_cluster() == 0:
            T.mbarrier_arrive_expect_tx(full, 2 * size)
        else:
            T.mbarrier_arrive(full, 0)

    def _shares(self, loader: Loader, load: TmaLoad) -> Iterator[_Share]:
        tensor, (*batch, row, column), tile = load
        own_half: T.Scalar = (
            T.block_rank_in_cluster() * self._tiling.block_n if loader is self._loaders.b else 0
        )
        y, x = loader.ordered(own_half, 0)
        yield _Share(tensor[(*batch, row + y, column + x)], tile, {"use_2cta": True})
