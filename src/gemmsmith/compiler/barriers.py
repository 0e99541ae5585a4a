"""Inserts the barriers and proxy fences that make tile operations look synchronous.

The pass carries along the accesses that some thread may still be making. When a new access clashes with one
of them, a barrier goes before it, or before the innermost enclosing statement that all the threads concerned
reach together. Teams, and roles that signal with mbarriers, order their accesses to one another by
themselves.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.hazards import Hazards, Role, Touch
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.products import is_paired
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Var

_SIGNALS = (tile.BarrierWait, tile.BarrierArrive, tile.AsyncArrive)


class _Pending(NamedTuple):
    touch: Touch
    # The variables of its indices that have been bound anew since.
    stale: frozenset[Var] = frozenset()
    # The widest groups that have met at a barrier since the access, and since its proxy fence.
    seen_by: Group | None = None
    fenced: bool = False
    seen_async_by: Group | None = None


# Ordered, so that the same program always gets the same barriers.
_State = dict[_Pending, None]


class _UnorderedError(Exception):
    """Travels outwards until a barrier between the two fits."""

    def __init__(self, earlier: Touch, later: Touch) -> None:
        super().__init__()
        self.earlier, self.later = earlier, later


@dataclass
class _OpenLoop:
    group: Group
    statements: set[tile.Statement]
    # What was pending at its `break` and `continue` statements.
    jumps: _State


def insert_barriers(program: tile.Program, fragments: Fragments) -> tile.Program:
    inserter = _Inserter(program, fragments)
    while True:
        try:
            inserter.order(program.body, {}, None, None)
        except _UnorderedError as error:
            is_up_to_data = inserter.hazards.is_apart_in_each_thread(error.earlier, error.later)
            if error.later.must_be_ordered and not is_up_to_data:
                raise _refusal(error.earlier, error.later) from None
            inserter.excused.add((error.earlier, error.later))
        else:
            return dataclasses.replace(program, body=tuple(inserter.apply(program.body)))


class _Inserter:
    def __init__(self, program: tile.Program, fragments: Fragments) -> None:
        self.groups = Groups(program)
        self.hazards = Hazards(program, fragments, self.groups)
        # The statements that get a barrier before them, and whether it needs a proxy fence too.
        self.barriers: dict[tile.Statement, bool] = {}
        self.fenced_waits: set[tile.Statement] = set()
        self.fenced_syncs: set[tile.Statement] = set()
        self.is_paired = is_paired(program)
        self.signallers: dict[tile.Buffer, frozenset[int]] = defaultdict(frozenset)
        for statement in walk.statements(program.body):
            if (barrier := effects.barrier_of(statement)) is not None and statement in self.groups:
                self.signallers[barrier.buffer] |= self.groups[statement].members
        self.excused: set[tuple[Touch, Touch]] = set()

    def apply(self, body: tile.Body) -> Iterator[tile.Statement]:
        for statement in body:
            if self.barriers.get(statement) or statement in self.fenced_syncs:
                yield tile.Fence("proxy.async", location=statement.location)
            if statement in self.barriers:
                yield tile.Sync("threads", location=statement.location)
            yield walk.map_bodies(statement, self.apply)
            if statement in self.fenced_waits:
                yield tile.Fence("proxy.async", location=statement.location)

    def order(self, body: tile.Body, state: _State, role: Role, loop: _OpenLoop | None) -> _State:
        for statement in body:
            if statement in self.groups:
                state = self._order_one(statement, state, role, loop)
        return state

    def _order_one(
        self, statement: tile.Statement, before: _State, role: Role, loop: _OpenLoop | None
    ) -> _State:
        group = self.groups[statement]
        while True:
            state = before
            if statement in self.barriers:
                state = self._meet(_fence(state, group) if self.barriers[statement] else state, group)
            try:
                return self._step(statement, state, role, loop)
            except _UnorderedError as error:
                earlier, fence = error.earlier, _needs_fence(error.earlier, error.later)
                helps = statement not in self.barriers or (fence and not self.barriers[statement])
                fits = _can_order(group, earlier) and any(pending.touch is earlier for pending in state)
                once_is_enough = (
                    loop and earlier.statement not in loop.statements and _can_order(loop.group, earlier)
                )
                if once_is_enough or not (helps and fits):
                    raise
                self.barriers[statement] = fence

    def _step(self, statement: tile.Statement, state: _State, role: Role, loop: _OpenLoop | None) -> _State:
        group = self.groups[statement]
        state = self._add_touches(statement, state, role)
        match statement:
            case tile.Sync("cluster"):
                # The leader of a pair reads the other block's tiles, and cannot fence for that block.
                if self.is_paired and any(self._owes_fence(p.touch) and not p.fenced for p in state):
                    self.fenced_syncs.add(statement)
                return self._meet(
                    _fence(state, group) if statement in self.fenced_syncs else state, self.groups.block
                )
            case tile.Sync():
                return self._meet(state, group)
            case tile.Fence("proxy.async"):
                return _fence(state, group)
            case tile.Wait("copy") if any(
                touch.buffer.storage in self.hazards.used_async
                for touch in self.hazards.touches(statement, role)
            ):
                # Fencing here lets the author's own barrier after the wait serve tensor cores as well.
                self.fenced_waits.add(statement)
                return _fence(state, group)
            case tile.Break() | tile.Continue() if loop is not None:
                loop.jumps.update(state)
            case tile.If(_, then, otherwise):
                first = self.order(then, state, self._role(then, group, role), loop)
                return first | self.order(otherwise, state, self._role(otherwise, group, role), loop)
            case tile.Teams(_, _, body):
                return self.order(body, state, role, loop)
            case tile.For() | tile.Loop():
                return self._order_loop(statement, state, role)
        return state

    def _add_touches(self, statement: tile.Statement, state: _State, role: Role) -> _State:
        touches = self.hazards.touches(statement, role)
        for later in () if isinstance(statement, tile.Wait) else touches:
            for pending in state:
                earlier = pending.touch
                seen_by = pending.seen_async_by if _needs_fence(earlier, later) else pending.seen_by
                if (
                    not (seen_by is not None and seen_by.covers(later.group))
                    and self.hazards.may_clash(earlier, later, pending.stale)
                    and (earlier, later) not in self.excused
                ):
                    raise _UnorderedError(earlier, later)
        return state | {_Pending(touch): None for touch in touches if not touch.is_load_in_flight}

    def _order_loop(self, statement: tile.For | tile.Loop, before: _State, role: Role) -> _State:
        inside: set[tile.Statement] = set(walk.statements([statement]))
        rebound = frozenset(var for part in inside for var in walk.bound(part))
        entry = before
        while True:
            loop = _OpenLoop(self.groups[statement], inside, {})
            end = self.order(statement.body, entry, role, loop) | loop.jumps
            after = {_carried(p, rebound) if p.touch.statement in inside else p: None for p in end}
            if after.keys() <= entry.keys():
                return after if _surely_runs(statement) else before | after
            entry = entry | after

    def _role(self, branch: tile.Body, outer: Group, role: Role) -> Role:
        if not branch or branch[0] not in self.groups or self.groups[branch[0]].members == outer.members:
            return role
        members = self.groups[branch[0]].members
        barriers = (s.barrier.buffer for s in walk.statements(branch) if isinstance(s, _SIGNALS))
        return members if any(self.signallers[barrier] - members for barrier in barriers) else role

    def _meet(self, state: _State, group: Group) -> _State:
        result: _State = {}
        for pending in state:
            touch = pending.touch
            if touch.is_settled_by(group):
                seen_async_by = _wider(pending.seen_async_by, group) if pending.fenced else None
                pending = pending._replace(
                    seen_by=_wider(pending.seen_by, group), seen_async_by=seen_async_by
                )
            if (pending.seen_async_by if self._owes_fence(touch) else pending.seen_by) != self.groups.block:
                result[pending] = None
        return result

    def _owes_fence(self, touch: Touch) -> bool:
        return touch.writes and touch.buffer.storage in self.hazards.used_async


def _carried(pending: _Pending, rebound: frozenset[Var]) -> _Pending:
    return pending._replace(stale=pending.stale | (rebound & pending.touch.variables))


def _fence(state: _State, group: Group) -> _State:
    return {
        p._replace(fenced=True) if group.together and group.members >= p.touch.group.members else p: None
        for p in state
    }


def _needs_fence(earlier: Touch, later: Touch) -> bool:
    return later.is_async and earlier.writes and later.buffer.scope != "tmem"


def _can_order(group: Group, earlier: Touch) -> bool:
    return group.can_synchronise and earlier.is_settled_by(group)


def _wider(old: Group | None, new: Group) -> Group:
    return old if old is not None and old.covers(new) else new


def _surely_runs(loop: tile.For | tile.Loop) -> bool:
    if isinstance(loop, tile.Loop):
        return True
    return arith.lt(0, loop.step) == arith.TRUE and arith.lt(loop.start, loop.stop) == arith.TRUE


def _refusal(earlier: Touch, later: Touch) -> CompileError:
    cause = "they are not whole warps" if later.group.together else "they may not all reach it together"
    if later.group.can_synchronise:
        cause = f"{earlier.group} do not reach it"
    verb, activity = "writes" if later.writes else "reads", "writing" if earlier.writes else "reading"
    return CompileError(
        f"this {verb} elements of `{later.buffer.name}` that other threads may still be {activity}, and "
        f"{later.group} cannot meet at a barrier here: {cause}",
        later.statement.location,
        notes=[("the other access is here", earlier.statement.location)],
        remedy="end the `if` after the first access and open another for the second, so that a barrier fits "
        "between",
    )
