"""Blackwell's main loop: in persistent blocks one warp loads, one issues tcgen05 products, and a team writes.

The sums are in tensor memory, twice over, so that one set is read while the next is multiplied. A cluster is
a pair: its first block issues the products of both, and each block holds only half of B's tile.
"""

from __future__ import annotations

from collections.abc import Iterator

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.loader import Loader
from gemmsmith.kernels.gemm.promotion import Promotion, Run
from gemmsmith.kernels.gemm.ring import Cursor, PairRing, Ring
from gemmsmith.kernels.gemm.schedule import Schedule, Work
from gemmsmith.kernels.gemm.writer import Writer

WARP, WARPGROUP = 32, 128
SETS = 2
# Beside two warpgroups that write, the third gives up its registers to them.
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


@T.macro
def main_loop(
    tiling: Tiling,
    accumulator: DType,
    loader: Loader,
    schedule: Schedule,
    writer: Writer,
    promotion: Promotion | None = None,
) -> None:
    """Declares `clusters`, the size of the grid. All of `tiling.teams` write as one team."""
    clusters = T.parameter("clusters", T.int32)
    writers, blocks, moves_registers = WARPGROUP * tiling.teams, tiling.cluster_size, tiling.teams > 1
    threads = writers + (WARPGROUP if moves_registers else 2 * WARP)
    with T.ClusterKernel(clusters * blocks, cluster_dims=blocks, threads=threads) as block:
        ring = (PairRing if blocks == 2 else Ring)(loader, tiling, releases=1)
        sums = _Sums(tiling, accumulator, loader, promotion)
        writer.allocate(1, tiling.block_m, tiling.block_n, tiling.store_buffers)
        thread, rank = T.get_thread_binding(), T.block_rank_in_cluster()
        share = (block // blocks, clusters, rank)
        T.pdl_sync()
        T.pdl_trigger()
        if thread < writers:
            if moves_registers:
                T.inc_max_nreg(_MANY_REGISTERS)
            place = Cursor(SETS)
            for work in schedule.tiles(*share):
                sums.write(place, writer, work)
            writer.finish(0)
        else:
            if moves_registers:
                T.dec_max_nreg(_FEW_REGISTERS)
            if thread < writers + WARP:
                cursor = Cursor(tiling.stages)
                for work in schedule.tiles(*share):
                    ring.fill(cursor, work)
                ring.drain(cursor)
            elif thread < writers + 2 * WARP and rank == 0:
                place, cursor = Cursor(SETS), Cursor(tiling.stages)
                for work in schedule.tiles(*share):
                    sums.multiply(place, ring, cursor, work)


class _Sums:
    """A set is `full` when its products have ended, and `empty` when every writer has read it.

    It holds a whole tile's sums, or with a promotion the partial sums of one run.
    """

    def __init__(
        self, tiling: Tiling, accumulator: DType, loader: Loader, promotion: Promotion | None
    ) -> None:
        self._loader, self._promotion, self._dtype = loader, promotion, accumulator
        self._shape, self._is_paired = (tiling.block_m, tiling.block_n), tiling.cluster_size == 2
        self._chains = (0,) * len(loader.products) if promotion is None else promotion.chains
        self._sets = T.alloc_tmem((SETS, max(self._chains) + 1, *self._shape), accumulator)
        self._full = T.alloc_barrier([1] * SETS)
        self._empty = T.alloc_cluster_barrier([WARPGROUP * tiling.teams * tiling.cluster_size] * SETS)
        if promotion is not None:
            promotion.allocate(1, *self._shape)

    @T.macro
    def multiply(self, place: Cursor, ring: Ring, cursor: Cursor, work: Work) -> None:
        for steps in self._run_lengths(work):
            T.mbarrier_wait_parity(self._empty[place.stage], place.parity ^ 1)
            for step in T.serial(steps):
                T.mbarrier_wait_parity(ring.full[cursor.stage], cursor.parity)
                self._issue(place, ring, cursor.stage, is_first=step == 0)
                T.tcgen05_mma_arrive(ring.empty[cursor.stage], arrive_2cta=self._is_paired)
                cursor.advance()
            T.tcgen05_mma_arrive(self._full[place.stage], arrive_2cta=self._is_paired)
            place.advance()

    @T.macro
    def write(self, place: Cursor, writer: Writer, work: Work) -> None:
        promotion = self._promotion
        if promotion is None:
            T.mbarrier_wait_parity(self._full[place.stage], place.parity)
            writer.write(lambda start, width: self._read(place, 0, start, self._fragment(width)), work, 0, 0)
            self._release(place)
            return
        total = T.alloc_fragment(self._shape, T.float32)
        partials = [self._fragment(self._shape[1]) for _ in range(promotion.partial_count)]
        # This gives the total its layout, even if the promotion only ever adds a few columns at a time.
        for i, j in T.Parallel(*self._shape):
            total[i, j], partials[0][i, j] = 0, 0
        promotion.start(total)
        for run in promotion.runs(work, 0, 0):
            fetched = promotion.fetch(run)
            T.mbarrier_wait_parity(self._full[place.stage], place.parity)
            for chain, partial in enumerate(partials):
                self._read(place, chain, 0, partial)
            self._release(place)
            promotion.add(total, partials, run, fetched)
        promotion.finish(total, partials, Run(work, 0, 0, work.first_step, work.steps))
        writer.write(lambda start, width: total[:, start : start + width], work, 0, 0)

    @T.macro
    def _run_lengths(self, work: Work) -> Iterator[T.Scalar]:
        if self._promotion is None:
            yield work.steps
        else:
            for run in self._promotion.runs(work, 0, 0):
                yield run.steps

    @T.macro
    def _issue(self, place: Cursor, ring: Ring, stage: T.Scalar, is_first: T.Value) -> None:
        feeds = self._loader.feeds
        for number, ((a, b), chain) in enumerate(zip(self._loader.products, self._chains, strict=True)):
            T.tcgen05_gemm(
                ring.tiles[a][stage],
                ring.tiles[b][stage],
                self._sets[place.stage, chain],
                transpose_A=not feeds[a].k_major,
                transpose_B=feeds[b].k_major,
                clear_accum=number == self._chains.index(chain) and is_first,
                mbar=None,
                use_2cta=self._is_paired,
            )

    def _release(self, place: Cursor) -> None:
        T.mbarrier_arrive(self._empty[place.stage], 0)
        place.advance()

    def _fragment(self, columns: int) -> T.Buffer:
        return T.alloc_fragment((self._shape[0], columns), self._dtype)

    def _read(self, place: Cursor, chain: int, start: int, fragment: T.Buffer) -> T.Buffer:
        T.copy(self._sets[place.stage, chain, :, start : start + fragment.shape[1]], fragment)
        return fragment
