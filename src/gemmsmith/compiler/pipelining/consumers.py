"""Rewrites a pipelined loop to take its operands from rings, instead of loading them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.pipelining.rings import Ring, scalar, value_of
from gemmsmith.compiler.pipelining.staging import StageCopy
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Var

IsWgmma = Callable[[tile.Gemm], bool]


class Feed(NamedTuple):
    """Copies of one body that share a ring. All of them come before the first use of any."""

    ring: Ring
    members: Sequence[StageCopy]

    @property
    def copies(self) -> list[tile.Copy]:
        return [member.copy for member in self.members]

    @property
    def users(self) -> tile.Body:
        """The statements during which a stage is held."""
        first, last = min(m.first_use for m in self.members), max(m.last_use for m in self.members)
        return self.members[0].scope[first : last + 1]


class Consumers:
    """The author's side of every ring in a kernel."""

    def __init__(
        self, feeds: dict[tile.For, list[Feed]], thread: Var, is_wgmma: IsWgmma, run_on: bool
    ) -> None:
        self._thread = thread
        self._is_wgmma = is_wgmma
        self._before: dict[tile.Statement, tile.Body] = {}
        self._after: dict[tile.Statement, tile.Body] = {}
        self._removed: set[tile.Statement] = set()
        self._in_flight: set[tile.Statement] = set()
        self._stages: dict[tile.Statement, list[tuple[Ring, Expr]]] = {}
        for loop, fed in feeds.items():
            for feed in fed:
                self._plan(loop, feed, in_flight=run_on and len(fed) == 1 and self._may_run_on(loop, feed))

    def rewrite(self, body: tile.Body) -> Iterator[tile.Statement]:
        for old in body:
            new: tile.Body = () if old in self._removed else (walk.map_bodies(old, self.rewrite),)
            if isinstance(old, tile.Gemm) and old in self._in_flight:
                new = (dataclasses.replace(old, instruction="wgmma"),)
            for ring, stage in self._stages.get(old, ()):
                new = walk.replace_buffers(new, ring.staged, (stage,))
            yield from (*self._before.get(old, ()), *new, *self._after.get(old, ()))

    def _plan(self, loop: tile.For, feed: Feed, *, in_flight: bool) -> None:
        users = feed.users
        acquire, stage = feed.ring.acquire(users[0].location)
        self._removed.update(feed.copies)
        for user in users:
            self._stages.setdefault(user, []).append((feed.ring, stage))
        self._surround(users[0], before=acquire)
        if in_flight:
            self._release_one_late(loop, feed, stage)
        else:
            self._surround(users[-1], after=self._release(feed, stage))

    def _release_one_late(self, loop: tile.For, feed: Feed, stage: Expr) -> None:
        """Issues an iteration's products before the last one's have ended, so tensor cores never idle."""
        users, at = feed.users, feed.users[-1].location
        products = [user for user in users if isinstance(user, tile.Gemm)]
        self._in_flight.update(products)
        held = scalar("held_stage", at)

        def settle(pending: int) -> tile.Body:
            release = tile.If(arith.le(0, value_of(held)), self._release(feed, value_of(held)), location=at)
            return (tile.Wait("wgmma", pending, location=at), release)

        self._surround(users[-1], after=(*settle(len(products)), tile.Store(held, (), stage, location=at)))
        self._surround(loop, before=(tile.Store(held, (), arith.const(-1), location=at),), after=settle(0))

    def _may_run_on(self, loop: tile.For, feed: Feed) -> bool:
        """Whether nothing in the loop could tell that its products end an iteration late."""
        users = feed.users
        products = [statement for statement in walk.statements(loop.body) if isinstance(statement, tile.Gemm)]
        # With two stages, holding one for an extra iteration leaves none to load ahead into.
        if loop.stages < 3 or not products:
            return False
        if not all(
            gemm in users and gemm.instruction == "auto" and self._is_wgmma(gemm) for gemm in products
        ):
            return False
        accumulators = {gemm.c.buffer.storage for gemm in products}
        operands = {region.buffer.storage for gemm in products for region in (gemm.a, gemm.b)}
        if any(operand.scope != "shared" for operand in operands):
            return False
        for statement in walk.statements(loop.body):
            if isinstance(statement, tile.Wait | tile.BarrierArrive | tile.Sync):
                return False
            if statement in products or statement in feed.copies:
                continue
            for access in effects.own_accesses(statement):
                if access.storage in accumulators or (access.writes and access.storage in operands):
                    return False
        return True

    def _release(self, feed: Feed, stage: Expr) -> tile.Body:
        users = feed.users
        read_by_lanes = any(
            not (isinstance(statement, tile.Gemm) and statement in users and self._is_wgmma(statement))
            for statement in walk.statements(users)
            if any(access.storage in feed.ring.staged for access in effects.own_accesses(statement))
        )
        return feed.ring.release(stage, self._thread, users[-1].location, read_by_lanes=read_by_lanes)

    def _surround(self, statement: tile.Statement, before: tile.Body = (), after: tile.Body = ()) -> None:
        self._before[statement] = (*self._before.get(statement, ()), *before)
        self._after[statement] = (*self._after.get(statement, ()), *after)
