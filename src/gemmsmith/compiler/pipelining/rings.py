"""Overlap through TMA: a producer fills a ring of stages, and the author's threads consume them.

    producer, for each use of the ring        consumers, for each use of the ring
        wait(empty[stage])                        wait(full[stage])
        arrive(full[stage]), expecting bytes      compute
        tma(..., full[stage])                     arrive(empty[stage]), once for each warp

Each side counts its own uses, and both follow the same control flow. So a skipped copy takes no stage, and
the producer runs on into the next loop, or the next tile, while the consumers finish this one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemmsmith.compiler.analysis.groups import WARP
from gemmsmith.compiler.pipelining.staging import stage_of, with_stages
from gemmsmith.core import dtypes
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr, Var


@dataclass(frozen=True)
class Ring:
    """Stages for buffers that are filled together and released together."""

    stages: int
    staged: dict[tile.Buffer, tile.Buffer]
    full: tile.Buffer
    empty: tile.Buffer
    # Each thread's count of uses, modulo two laps: enough to give both the stage and the parity.
    position: tile.Buffer

    @staticmethod
    def of(buffers: Sequence[tile.Buffer], stages: int, consumers: int, at: Location) -> Ring:
        name = "_".join(buffer.name for buffer in buffers)

        def barriers(role: str, arrivals: int) -> tile.Buffer:
            shape, counts = (arith.const(stages),), (arrivals,) * stages
            return tile.Buffer(f"{name}_{role}", "barrier", dtypes.uint64, shape, at, arrivals=counts)

        staged = {buffer: with_stages(buffer, stages) for buffer in buffers}
        full, empty = barriers("full", 1), barriers("empty", consumers // WARP)
        return Ring(stages, staged, full, empty, scalar(f"{name}_position", at))

    def start(self) -> tile.Statement:
        return tile.Store(self.position, (), arith.const(0), location=self.position.location)

    def advance(self, at: Location) -> tuple[tile.Body, Expr, Expr]:
        """Takes the next use: the statements that do so, its stage, and the parity of its lap."""
        use = Var("use", 0, 2 * self.stages - 1, dtype=dtypes.int32)
        following = arith.select(arith.eq(use, 2 * self.stages - 1), 0, arith.add(use, 1))
        statements = (
            tile.Let(use, value_of(self.position), location=at),
            tile.Store(self.position, (), following, location=at),
        )
        return statements, arith.mod(use, self.stages), arith.floordiv(use, self.stages)

    def fill(self, copies: Sequence[tile.Copy]) -> dict[tile.Statement, tile.Body]:
        """What the one producing thread does in place of each copy.

        Its first lap waits on the phase before the first, which passes.
        """
        at = copies[0].location
        advance, stage, parity = self.advance(at)
        full, size = value_of(self.full, stage), arith.const(sum(buffer.bytes for buffer in self.staged))
        opening: tile.Body = (
            *advance,
            tile.BarrierWait(value_of(self.empty, stage), arith.sub(1, parity), location=at),
            tile.BarrierArrive(full, expect_bytes=size, location=at),
        )
        work: dict[tile.Statement, tile.Body] = {}
        for copy in copies:
            destination = stage_of(self.staged[copy.destination.buffer], stage)
            load = tile.TmaCopy(copy.source, destination, full, announce=False, location=copy.location)
            work[copy] = (load,) if work else (*opening, load)
        return work

    def acquire(self, at: Location) -> tuple[tile.Body, Expr]:
        """Waits for the next stage to be full, and says which one that is."""
        advance, stage, parity = self.advance(at)
        return (*advance, tile.BarrierWait(value_of(self.full, stage), parity, location=at)), stage

    def release(self, stage: Expr, thread: Var, at: Location, *, read_by_lanes: bool) -> tile.Body:
        """One lane arrives for its warp, so it must come after the ordinary reads of the other lanes."""
        arrive = tile.BarrierArrive(value_of(self.empty, stage), location=at)
        by_one_lane = tile.If(arith.eq(arith.mod(thread, WARP), 0), (arrive,), location=at)
        if not read_by_lanes:
            return (by_one_lane,)
        warp = Var("warp", 0, self.empty.arrivals[0] - 1, dtype=dtypes.int32)
        meet = tile.Teams(warp, WARP, (tile.Sync("threads", location=at),), location=at)
        return (tile.Fence("proxy.async", location=at), meet, by_one_lane)


def scalar(name: str, at: Location) -> tile.Buffer:
    return tile.Buffer(name, "local", dtypes.int32, (), at)


def value_of(buffer: tile.Buffer, *indices: Expr) -> tile.Load:
    return tile.Load(buffer, indices, dtype=buffer.dtype)
