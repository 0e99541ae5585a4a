"""Blackwell's main loop: in persistent blocks one warp loads, one issues tcgen05 MMAs, and the rest write.

The accumulators are in tensor memory, twice over, so that one set is read while the next is multiplied. A
cluster is a pair: its first block issues the MMAs of both, and each block holds only half of B's tile. See
the PTX manual's section on fifth-generation tensor core instructions.
"""

from __future__ import annotations

from collections.abc import Iterator

import gemmsmith.language as T
from gemmsmith.kernels.gemm.accumulate import Promotion, Run
from gemmsmith.kernels.gemm.load import Loaders
from gemmsmith.kernels.gemm.pipeline import PairPipeline, Pipeline, PipelineState
from gemmsmith.kernels.gemm.schedule import Scheduler, Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec
from gemmsmith.kernels.gemm.store import Writer
from gemmsmith.kernels.gemm.transform import SharedOperands

WARP = 32
SETS = 2
# Beside two warpgroups that write, the third gives up its registers to them.
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


@T.macro
def main_loop(
    spec: GemmSpec,
    loaders: Loaders,
    transform: SharedOperands,
    scheduler: Scheduler,
    promotion: Promotion | None,
    writer: Writer,
) -> None:
    """Declares `clusters`, the size of the grid. All consumer warpgroups write as one."""
    tiling, clusters = spec.tiling, T.parameter("clusters", T.int32)
    writers, blocks = WARPGROUP * tiling.num_consumers, tiling.cluster_size
    moves_registers = tiling.num_consumers > 1
    threads = writers + (WARPGROUP if moves_registers else 2 * WARP)
    with T.ClusterKernel(clusters * blocks, cluster_dims=blocks, threads=threads) as block:
        pipeline = (PairPipeline if blocks == 2 else Pipeline)(spec, loaders, releases=1)
        acc = _Accumulators(spec, transform, promotion)
        writer.allocate(1, tiling.block_m, tiling.store_buffers)
        thread, rank = T.get_thread_binding(), T.block_rank_in_cluster()
        share = (block // blocks, clusters, rank)
        if thread < writers:
            pipeline.await_previous_kernel()
            if moves_registers:
                T.inc_max_nreg(_MANY_REGISTERS)
            acc_state = PipelineState(SETS)
            for work in scheduler.tiles(*share):
                acc.write(acc_state, writer, work)
            writer.finish(0)
        else:
            if moves_registers:
                T.dec_max_nreg(_FEW_REGISTERS)
            if thread < writers + WARP:
                state = PipelineState(tiling.num_stages)
                pipeline.produce(state, scheduler.tiles(*share))
                pipeline.drain(state)
            elif thread < writers + 2 * WARP and rank == 0:
                acc_state, state = PipelineState(SETS), PipelineState(tiling.num_stages)
                for work in scheduler.tiles(*share):
                    acc.multiply(acc_state, pipeline, state, work)


class _Accumulators:
    """The sets of accumulators in tensor memory.

    A set is `full` when its MMAs have ended, and `empty` when every writer has read it.
    It holds a whole tile's accumulators, or with a promotion the partial sums of one run.
    """

    def __init__(self, spec: GemmSpec, transform: SharedOperands, promotion: Promotion | None) -> None:
        tiling, accumulator = spec.tiling, spec.accumulator
        self._spec, self._transform, self._promotion, self._dtype = spec, transform, promotion, accumulator
        self._shape, self._is_paired = (tiling.block_m, tiling.block_n), tiling.cluster_size == 2
        self._chains = (0,) * len(spec.products) if promotion is None else promotion.chains
        self._sets = T.alloc_tmem((SETS, max(self._chains) + 1, *self._shape), accumulator)
        transform.allocate(tiling.block_m)
        self._full = T.alloc_barrier([1] * SETS)
        self._empty = T.alloc_cluster_barrier([WARPGROUP * tiling.num_consumers * tiling.cluster_size] * SETS)
        if promotion is not None:
            promotion.allocate(1, *self._shape)

    @T.macro
    def multiply(
        self, acc_state: PipelineState, pipeline: Pipeline, state: PipelineState, work: Work
    ) -> None:
        for first, k_tiles in self._runs(work):
            T.mbarrier_wait_parity(self._empty[acc_state.stage], acc_state.parity ^ 1)
            for k_tile in T.serial(k_tiles):
                T.mbarrier_wait_parity(pipeline.full[state.stage], state.parity)
                self._issue(acc_state, pipeline, state.stage, work, first + k_tile, is_first=k_tile == 0)
                T.tcgen05_mma_arrive(pipeline.empty[state.stage], arrive_2cta=self._is_paired)
                state.advance()
            T.tcgen05_mma_arrive(self._full[acc_state.stage], arrive_2cta=self._is_paired)
            acc_state.advance()

    @T.macro
    def write(self, acc_state: PipelineState, writer: Writer, work: Work) -> None:
        promotion = self._promotion
        if promotion is None:
            T.mbarrier_wait_parity(self._full[acc_state.stage], acc_state.parity)
            writer.write(
                lambda start, width: self._read(acc_state, 0, start, self._fragment(width)), work, 0, 0
            )
            self._release(acc_state)
            return
        total = T.alloc_fragment(self._shape, T.float32)
        partials = [self._fragment(self._shape[1]) for _ in range(promotion.partial_count)]
        # This gives the total its layout, even if the promotion only ever adds a few columns at a time.
        for i, j in T.Parallel(*self._shape):
            total[i, j], partials[0][i, j] = 0, 0
        promotion.start(total)
        for run in promotion.runs(work, 0, 0):
            fetched = promotion.fetch(run)
            T.mbarrier_wait_parity(self._full[acc_state.stage], acc_state.parity)
            for chain, partial in enumerate(partials):
                self._read(acc_state, chain, 0, partial)
            self._release(acc_state)
            promotion.add(total, partials, run, fetched)
        promotion.finish(total, partials, Run(work, 0, 0, work.first_k_tile, work.k_tiles))
        writer.write(lambda start, width: total[:, start : start + width], work, 0, 0)

    @T.macro
    def _runs(self, work: Work) -> Iterator[tuple[T.Scalar, T.Scalar]]:
        """The first K tile that each set sums, and their number."""
        if self._promotion is None:
            yield work.first_k_tile, work.k_tiles
        else:
            for run in self._promotion.runs(work, 0, 0):
                yield run.first_k_tile, run.k_tiles

    @T.macro
    def _issue(
        self,
        acc_state: PipelineState,
        pipeline: Pipeline,
        stage: T.Scalar,
        work: Work,
        k_tile: T.Scalar,
        is_first: T.Value,
    ) -> None:
        k = k_tile * self._spec.tiling.block_k
        left, right = self._transform.slices(*pipeline.tiles(stage), work, k, None)
        for number, ((i, j), chain) in enumerate(zip(self._spec.products, self._chains, strict=True)):
            for mma in self._transform.mmas(left[i], right[j], work, k):
                clear = number == self._chains.index(chain) and mma.is_first and is_first
                self._transform.multiply(mma, self._sets[acc_state.stage, chain], clear)

    def _release(self, acc_state: PipelineState) -> None:
        T.mbarrier_arrive(self._empty[acc_state.stage], 0)
        acc_state.advance()

    def _fragment(self, columns: int) -> T.Buffer:
        return T.alloc_fragment((self._shape[0], columns), self._dtype)

    def _read(self, acc_state: PipelineState, chain: int, start: int, fragment: T.Buffer) -> T.Buffer:
        T.copy(self._sets[acc_state.stage, chain, :, start : start + fragment.shape[1]], fragment)
        return fragment
