"""Hopper's main loop: persistent blocks in which one warp loads by TMA while teams multiply by wgmma."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.loader import Loader
from gemmsmith.kernels.gemm.promotion import Promotion, Run
from gemmsmith.kernels.gemm.ring import Cursor, Ring
from gemmsmith.kernels.gemm.schedule import Schedule, Work
from gemmsmith.kernels.gemm.writer import Writer
from gemmsmith.language.internal import turned

TEAM = 128
# The registers of the producer's warpgroup and of each team, by the number of teams. One team needs no more
# than its even share.
_REGISTERS = {2: (24, 240), 3: (32, 160)}


@T.macro
def main_loop(
    tiling: Tiling,
    accumulator: DType,
    loader: Loader,
    schedule: Schedule,
    writer: Writer,
    promotion: Promotion | None = None,
) -> None:
    """Declares `clusters`, the size of the grid."""
    clusters = T.parameter("clusters", T.int32)
    consumers, registers = tiling.teams * TEAM, _REGISTERS.get(tiling.teams)
    threads = consumers + (TEAM if registers else 32)
    with T.ClusterKernel(
        clusters * tiling.cluster_size, cluster_dims=tiling.cluster_size, threads=threads
    ) as block:
        readers = 4 if tiling.ping_pong else 4 * tiling.teams
        ring = Ring(loader, tiling, releases=readers * tiling.partners)
        writer.allocate(tiling.teams, tiling.team_rows, tiling.block_n, tiling.store_buffers)
        if promotion is not None:
            promotion.allocate(tiling.teams, tiling.team_rows, tiling.block_n)
        share = (block // tiling.cluster_size, clusters, T.block_rank_in_cluster())
        if T.get_thread_binding() >= consumers:
            if registers:
                T.dec_max_nreg(registers[0])
            if T.get_thread_binding() < consumers + 32:
                cursor = Cursor(tiling.stages)
                has_waited = T.alloc_var("bool")
                for work in schedule.tiles(*share):
                    # So late that the first tile's place is worked out while the previous kernel ends.
                    if not has_waited:
                        T.pdl_sync()
                        has_waited = True
                    ring.fill(cursor, work)
        else:
            if registers:
                T.inc_max_nreg(registers[1])
            T.pdl_sync()
            T.pdl_trigger()
            with T.teams(TEAM) as team:
                consumer = _Consumer(tiling, accumulator, loader, ring, writer, team, promotion)
                for work in schedule.tiles(*share):
                    consumer.take(work)
                writer.finish(team)


class _Operand(NamedTuple):
    tile: T.Buffer
    k_major: bool


class _Consumer:
    def __init__(
        self,
        tiling: Tiling,
        accumulator: DType,
        loader: Loader,
        ring: Ring,
        writer: Writer,
        team: T.Scalar,
        promotion: Promotion | None,
    ):
        self.tiling, self.loader, self.ring, self.writer, self.team = tiling, loader, ring, writer, team
        self.first_row = 0 if tiling.ping_pong else team * tiling.team_rows
        self.promotion, shape = promotion, (tiling.team_rows, tiling.block_n)
        self.sums = T.alloc_fragment(shape, accumulator if promotion is None else T.float32)
        if promotion is not None:
            self.partials = [T.alloc_fragment(shape, accumulator) for _ in range(promotion.partial_count)]
        self.cursor = Cursor(tiling.stages)
        if tiling.ping_pong:
            self.turn = Cursor(tiling.teams)
            self.may_start = T.alloc_barrier([4] * tiling.teams)

    @T.macro
    def take(self, work: Work) -> None:
        if not self.tiling.ping_pong:
            self._multiply(work)
            self._write(work)
            return
        # Teams multiply in turn, so that one writes its results while the next keeps the tensor cores busy.
        if self.turn.stage == self.team:
            self.writer.expect(work, self.team, self.first_row)
            T.mbarrier_wait_parity(self.may_start[self.team], self.turn.parity ^ (self.team == 0))
            self._multiply(work)
            self._write(work)
        else:
            self.cursor.skip(work.steps)
        self.turn.advance()

    @T.macro
    def _multiply(self, work: Work) -> None:
        promotion = self.promotion
        if promotion is None:
            stage = self._start(work, 0, work.steps, [self.sums] * len(self.loader.products))
            self._pass_turn()
            self._await(stage)
            return
        promotion.start(self.sums)
        for run in promotion.runs(work, self.team, self.first_row):
            fetched = promotion.fetch(run)
            partials = [self.partials[chain] for chain in promotion.chains]
            self._await(self._start(work, run.first_step - work.first_step, run.steps, partials))
            promotion.add(self.sums, self.partials, run, fetched)
        self._pass_turn()
        promotion.finish(
            self.sums, self.partials, Run(work, self.team, self.first_row, work.first_step, work.steps)
        )

    @T.macro
    def _start(self, work: Work, done: T.Scalar, steps: T.Scalar, sums: Sequence[T.Buffer]) -> Any:
        """Sums each product from zero into its fragment.

        Gives the stage of the last step, still in flight.
        """
        previous = T.alloc_var("int32")
        for step in T.serial(steps):
            stage = self.cursor.stage
            T.mbarrier_wait_parity(self.ring.full[stage], self.cursor.parity)
            for number, (a, b) in enumerate(self.loader.products):
                is_first = not any(earlier is sums[number] for earlier in sums[:number])
                k = (work.first_step + done + step) * self.tiling.block_k
                for a_turned in self.loader.feeds[a].turns(work.row, k):
                    for b_turned in self.loader.feeds[b].turns(work.column, k):
                        operands = self._operand(a, stage, a_turned), self._operand(b, stage, b_turned)
                        self._issue(*operands, sums[number], clear=is_first and step == 0)
            # This step stays in flight, and the one before it is done with its stage.
            T.wait_wgmma(len(self.loader.products))
            if step > 0:
                self.ring.release(previous)
            self.writer.proceed(self.team, done + step, work.steps)
            previous = stage
            self.cursor.advance()
        return previous

    @T.macro
    def _pass_turn(self) -> None:
        if self.tiling.ping_pong and T.shuffle_elect(32):
            T.mbarrier_arrive(self.may_start[(self.team + 1) % self.tiling.teams])

    def _await(self, stage: T.Scalar) -> None:
        T.wait_wgmma(0)
        self.ring.release(stage)

    def _operand(self, feed: int, stage: T.Scalar, is_turned: bool) -> _Operand:
        tiles = turned(self.ring.tiles[feed]) if is_turned else self.ring.tiles[feed]
        return _Operand(tiles[stage], self.loader.feeds[feed].k_major != is_turned)

    def _issue(self, a: _Operand, b: _Operand, sums: T.Buffer, clear: T.Value | bool) -> None:
        rows = slice(self.first_row, self.first_row + self.tiling.team_rows)
        own = a.tile[rows, :] if a.k_major else a.tile[:, rows]
        T.wgmma_gemm(own, b.tile, sums, transpose_A=not a.k_major, transpose_B=b.k_major, clear_accum=clear)

    def _write(self, work: Work) -> None:
        self.writer.write(
            lambda start, width: self.sums[:, start : start + width], work, self.team, self.first_row
        )
        if self.writer.reads_matrices and self.promotion is None and not self.tiling.defer:
            # The next tile discards these sums under a run-time test, so the register allocator would keep
            # them all through the epilogue. Clearing takes time, so it is left out where they fit.
            T.clear(self.sums)
