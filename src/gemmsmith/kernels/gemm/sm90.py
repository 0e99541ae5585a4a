"""Hopper's main loop: in persistent blocks one warp loads by TMA, and consumer warpgroups issue wgmma.

The ping-pong and cooperative schedules are those of CUTLASS. What may be touched while a wgmma is in flight
is in the PTX manual's section on asynchronous warpgroup-level matrix instructions.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.gemm.accumulate import Promotion, Run
from gemmsmith.kernels.gemm.load import Loaders
from gemmsmith.kernels.gemm.pipeline import Pipeline, PipelineState
from gemmsmith.kernels.gemm.schedule import Scheduler, Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, Accumulate, GemmSpec, Transform
from gemmsmith.kernels.gemm.store import Writer
from gemmsmith.kernels.gemm.transform import SharedOperands
from gemmsmith.language import internal

# The registers of the producer's warpgroup and of each consumer, by their number. One consumer needs no more
# than its even share.
_REGISTERS = {2: (24, 240), 3: (32, 160)}
_GATHERING_REGISTERS = (40, 232)


@T.macro
def main_loop(
    spec: GemmSpec,
    loaders: Loaders,
    transform: SharedOperands,
    scheduler: Scheduler,
    promotion: Promotion | None,
    writer: Writer,
) -> None:
    """Declares `clusters`, the size of the grid."""
    tiling, clusters = spec.tiling, T.parameter("clusters", T.int32)
    consumer_threads = tiling.num_consumers * WARPGROUP
    registers = _REGISTERS.get(tiling.num_consumers) if tiling.occupancy == 1 else None
    if registers and spec.producer_threads > 32:
        registers = _GATHERING_REGISTERS
    with T.ClusterKernel(
        clusters * tiling.cluster_size,
        cluster_dims=tiling.cluster_size,
        threads=consumer_threads + (WARPGROUP if registers else spec.producer_threads),
        min_blocks=tiling.occupancy,
    ) as block:
        internal.promise_to_drain()
        readers = 4 if tiling.ping_pong else 4 * tiling.num_consumers
        pipeline = Pipeline(spec, loaders, releases=readers * tiling.partners)
        writer.allocate(tiling.num_consumers, tiling.consumer_rows, tiling.store_buffers)
        if promotion is not None:
            promotion.allocate(tiling.num_consumers, tiling.consumer_rows, tiling.block_n)
        share = (block // tiling.cluster_size, clusters, T.block_rank_in_cluster())
        if T.get_thread_binding() >= consumer_threads:
            if registers:
                T.dec_max_nreg(registers[0])
            if T.get_thread_binding() < consumer_threads + spec.producer_threads:
                state = PipelineState(tiling.num_stages)
                pipeline.produce(state, scheduler.tiles(*share))
                if tiling.cluster_tiles > 1:
                    pipeline.drain(state)
        else:
            if registers:
                T.inc_max_nreg(registers[1])
            pipeline.await_previous_kernel()
            with T.teams(WARPGROUP) as index:
                consumer = _Consumer(spec, pipeline, transform, promotion, writer, index)
                for work in scheduler.tiles(*share):
                    consumer.take(work)
                writer.finish(index)


class _Consumer:
    """One consumer warpgroup: multiplies its rows of each tile, and writes them."""

    def __init__(
        self,
        spec: GemmSpec,
        pipeline: Pipeline,
        transform: SharedOperands,
        promotion: Promotion | None,
        writer: Writer,
        index: T.Scalar,
    ) -> None:
        tiling, accumulator = spec.tiling, spec.accumulator
        self.tiling, self.products, self.index = tiling, spec.products, index
        self.pipeline, self.transform, self.writer = pipeline, transform, writer
        self.first_row = 0 if tiling.ping_pong else index * tiling.consumer_rows
        self.promotion, shape = promotion, (tiling.consumer_rows, tiling.block_n)
        self.acc = T.alloc_fragment(shape, accumulator if promotion is None else T.float32)
        if promotion is not None:
            self.partials = [T.alloc_fragment(shape, accumulator) for _ in range(promotion.partial_count)]
        transform.allocate(tiling.consumer_rows)
        self.state = PipelineState(tiling.num_stages)
        # Whether all its rows may lie past a group's end. It then leaves the tensor cores to the others.
        is_alone = tiling.cluster_tile[0] == tiling.consumer_rows
        self.may_idle = spec.schedule.ragged_axis == "m" and not is_alone and spec.accumulate == Accumulate()
        self.may_idle &= tiling.cluster_k == 1 and spec.transform == Transform()
        if tiling.ping_pong:
            self.turn = PipelineState(tiling.num_consumers)
            self.may_start = T.alloc_barrier([4] * tiling.num_consumers)

    @T.macro
    def take(self, work: Work) -> None:
        if not self.tiling.ping_pong:
            if self.may_idle and work.row + self.first_row >= work.stop:
                self._release_all(work)
            else:
                self._multiply(work)
                self._write(work)
            return
        # Consumers multiply in turn, so that one writes results while the next keeps the tensor cores busy.
        if self.turn.stage == self.index:
            self.writer.prefetch(work, self.index, self.first_row)
            T.mbarrier_wait_parity(self.may_start[self.index], self.turn.parity ^ (self.index == 0))
            self._multiply(work)
            self._write(work)
        else:
            self.state.skip(work.k_tiles)
        self.turn.advance()

    @T.macro
    def _release_all(self, work: Work) -> None:
        for _ in T.serial(work.k_tiles):
            T.mbarrier_wait_parity(self.pipeline.full[self.state.stage], self.state.parity)
            self.pipeline.release(self.state.stage)
            self.state.advance()

    @T.macro
    def _multiply(self, work: Work) -> None:
        promotion = self.promotion
        if promotion is None:
            stage = self._issue(work, 0, work.k_tiles, [self.acc] * len(self.products))
            self._pass_turn()
            self._await(stage)
            return
        promotion.start(self.acc)
        for run in promotion.runs(work, self.index, self.first_row):
            fetched = promotion.fetch(run)
            partials = [self.partials[chain] for chain in promotion.chains]
            self._await(self._issue(work, run.first_k_tile - work.first_k_tile, run.k_tiles, partials))
            promotion.add(self.acc, self.partials, run, fetched)
        self._pass_turn()
        promotion.finish(
            self.acc, self.partials, Run(work, self.index, self.first_row, work.first_k_tile, work.k_tiles)
        )

    @T.macro
    def _issue(self, work: Work, done: T.Scalar, k_tiles: T.Scalar, acc: Sequence[T.Buffer]) -> Any:
        """Issues the MMAs that sum each product from zero into its fragment.

        Returns the stage of the last K tile, which is still in flight.
        """
        previous = T.alloc_var("int32")
        for k_tile in T.serial(k_tiles):
            stage = self.state.stage
            T.mbarrier_wait_parity(self.pipeline.full[stage], self.state.parity)
            k = (work.first_k_tile + done + k_tile) * self.tiling.block_k
            rows = slice(self.first_row, self.first_row + self.tiling.consumer_rows)
            left, right = self.transform.slices(*self.pipeline.tiles(stage), work, k, rows)
            for number, (i, j) in enumerate(self.products):
                is_first = not any(earlier is acc[number] for earlier in acc[:number])
                for mma in self.transform.mmas(left[i], right[j], work, k, rows):
                    self.transform.multiply(mma, acc[number], is_first and mma.is_first and k_tile == 0)
            # This K tile stays in flight, and the one before it is done with its stage.
            self._wait(len(self.products))
            if k_tile > 0:
                self.pipeline.release(previous)
            self.writer.store_next_chunk(self.index, done + k_tile, work.k_tiles)
            previous = stage
            self.state.advance()
        return previous

    @T.macro
    def _pass_turn(self) -> None:
        if self.tiling.ping_pong and T.shuffle_elect(32):
            T.mbarrier_arrive(self.may_start[(self.index + 1) % self.tiling.num_consumers])

    def _wait(self, pending: int) -> None:
        if self.transform.is_wgmma:
            T.wait_wgmma(pending)

    def _await(self, stage: T.Scalar) -> None:
        self._wait(0)
        self.pipeline.release(stage)

    def _write(self, work: Work) -> None:
        self.writer.write(
            lambda start, width: self.acc[:, start : start + width], work, self.index, self.first_row
        )
        if self.writer.reads_matrices and self.promotion is None and not self.tiling.defer_store:
            # The next tile discards the accumulators under a run-time test, so the register allocator would
            # keep them through the epilogue. Clearing takes time, so it is left out where they fit.
            T.clear(self.acc)
