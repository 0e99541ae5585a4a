"""The barrier pass: finds memory hazards, and inserts the barriers and proxy fences that order them."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.desugar import counters, indices_in
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.options import Options
from gemmsmith.compiler.products import is_paired
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARPGROUP
from gemmsmith.ir import arith, linear, tile, walk
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts

# The accesses to shared, global and tensor memory that statements make, and whether two may clash.

# The threads of the innermost enclosing branch that signals with mbarriers, if there is one.
Role = frozenset[int] | None
_Bound = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Touch:
    """An access whose `indices` may take any value that their variables allow."""

    statement: tile.Statement
    buffer: tile.Buffer
    indices: tuple[Expr, ...]
    writes: bool
    group: Group
    role: Role
    # TMA and tensor cores go through the async proxy, which sees ordinary writes only after a fence.
    is_async: bool = False
    atomic: tile.Atomic | None = None
    in_teams: bool = False

    @cached_property
    def variables(self) -> frozenset[Var]:
        return frozenset(var for index in self.indices for var in arith.variables(index))

    @property
    def is_load_in_flight(self) -> bool:
        """Its author waits for such a write, so no barrier is owed after it."""
        is_load = isinstance(self.statement, tile.TmaCopy | tile.AsyncCopy)
        return self.writes and (is_load or self.buffer.scope == "barrier")

    def is_settled_by(self, group: Group) -> bool:
        """Whether a barrier of the group ends it. What came before teams parted concerns them all."""
        return group.covers(self.group) and (self.in_teams or len(group.teams) == 1)

    @property
    def must_be_ordered(self) -> bool:
        """If false, a barrier before it is a courtesy, given where one fits."""
        return self.buffer.scope not in ("global", "barrier") and not self.is_load_in_flight


class Hazards:
    """The hazard analysis of one program: its memory accesses, and whether two may clash."""

    def __init__(self, program: tile.Program, fragments: Fragments, groups: Groups) -> None:
        self._groups, self._products, self._handed = groups, fragments.products, fragments.handed
        self._statements = [statement for statement in walk.statements(program.body) if statement in groups]
        teams = (statement for statement in self._statements if isinstance(statement, tile.Teams))
        self._in_teams = set(walk.statements(teams))
        self._written = effects.written(program.body)
        self._touches: dict[tile.Statement, list[Touch]] = {}
        self._overlaps: dict[tuple[Touch, Touch, frozenset[Var]], bool] = {}
        self.used_async = {
            access.storage
            for statement in self._statements
            if self._is_async(statement)
            for access in effects.own_accesses(statement)
            if access.storage.scope != "tmem"
        }
        # The threads that have TMA or a tensor core read each buffer.
        self.async_readers: dict[tile.Buffer, frozenset[int]] = defaultdict(frozenset)
        for statement in filter(self._is_async, self._statements):
            for buffer in effects.read([statement]):
                self.async_readers[buffer] |= groups[statement].members
        self._committed = {b.buffer for statement in self._statements if (b := _commit_barrier(statement))}

    def touches(self, statement: tile.Statement, role: Role) -> list[Touch]:
        """What the statement begins, or for a `Wait`, what it ends."""
        if statement not in self._touches:
            self._touches[statement] = [
                dataclasses.replace(touch, in_teams=statement in self._in_teams)
                for touch in self._find(statement, role)
            ]
        return self._touches[statement]

    def may_clash(self, earlier: Touch, later: Touch, stale: frozenset[Var]) -> bool:
        """`stale` are the variables bound anew between the two."""
        if earlier.buffer.storage is not later.buffer.storage or not (earlier.writes or later.writes):
            return False
        if _are_atomics_in_any_order(earlier, later) or _are_in_different_roles(earlier, later):
            return False
        if later.buffer.scope == "global" and not _is_global_concern(earlier, later, stale):
            return False
        if later.buffer.scope == "tmem" and _are_in_order(earlier, later):
            return False
        if earlier.buffer is not later.buffer:
            return True
        key = earlier, later, stale
        if key not in self._overlaps:
            self._overlaps[key] = self._may_overlap(*key)
        return self._overlaps[key]

    def is_apart_in_each_thread(self, earlier: Touch, later: Touch) -> bool:
        """Whether the two meet only if data makes them, as `S[start]` and `S[start + 1]` do."""
        if earlier.buffer is not later.buffer:
            return False
        gaps = [arith.sub(a, b) for a, b in zip(earlier.indices, later.indices, strict=True)]
        by_data = any(
            self._groups.values(var) is None and not self._groups.is_uniform(var, self._groups.block)
            for var in earlier.variables & later.variables
        )
        return by_data and any(arith.eq(gap, 0) == arith.FALSE for gap in gaps)

    def _may_overlap(self, earlier: Touch, later: Touch, stale: frozenset[Var]) -> bool:
        """Whether one thread's access may meet another's.

        An asynchronous one may meet its own thread's too.
        """
        groups = (earlier.group, later.group)
        wider = (a for a, b in (groups, groups[::-1]) if earlier.in_teams == later.in_teams and a.covers(b))
        both = next(wider, self._groups.block)
        first, second = (np.array(sorted(group.members)) for group in groups)
        meet = (first[:, None] != second) | earlier.is_async | later.is_async
        for a, b in zip(earlier.indices, later.indices, strict=True):
            (mine, offset), (theirs, other_offset) = linear.linear(a), linear.linear(b)
            # An unknown term cancels only if both threads give it one value, at both times.
            common = {
                atom
                for atom, weight in mine.items()
                if theirs.get(atom) == weight
                and stale.isdisjoint(arith.variables(atom))
                and not effects.loads(atom)
                and self._groups.values(atom) is None
                and self._groups.is_uniform(atom, both)
            }
            sides = [[term for term in terms.items() if term[0] not in common] for terms in (mine, theirs)]
            step = math.gcd(*(weight * facts(atom).multiple for side in sides for atom, weight in side))
            if step and (offset - other_offset) % step:
                return False
            (low, high), (start, end) = self._reach(sides[0], offset), self._reach(sides[1], other_offset)
            if low.ndim or start.ndim:
                low, high, start, end = np.broadcast_arrays(low, high, start, end)
                meet &= (low[first, None] <= end[second]) & (start[second] <= high[first, None])
            elif low > end or start > high:
                return False
        return bool(meet.any())

    def _reach(self, terms: Iterable[tuple[Expr, int]], offset: int) -> tuple[_Bound, _Bound]:
        """The least and the greatest value of a sum: in each thread, or in all if they are alike."""
        low = high = np.array(float(offset))
        for atom, weight in terms:
            exact = self._groups.values(atom)
            ends = [float(weight) * end for end in (facts(atom)[:2] if exact is None else (exact,))]
            low, high = low + np.minimum(ends[0], ends[-1]), high + np.maximum(ends[0], ends[-1])
        return low, high

    def _find(self, statement: tile.Statement, role: Role) -> Iterator[Touch]:
        group = self._handed.get(statement, self._groups[statement])
        if isinstance(statement, tile.Wait):
            for region in self._awaited(statement):
                yield Touch(
                    statement, region.buffer, _anywhere(region), statement.work == "copy", group, role
                )
            return
        # A product must not end a barrier's next phase while some warp has yet to see the last one end.
        if (barrier := _commit_barrier(statement)) is not None:
            yield Touch(statement, barrier.buffer, _anywhere_in(barrier), True, group, role)
        elif isinstance(statement, tile.BarrierWait) and statement.barrier.buffer in self._committed:
            yield Touch(
                statement, statement.barrier.buffer, _anywhere_in(statement.barrier), False, group, role
            )
        for part in walk.statements([statement]) if isinstance(statement, tile.Parallel) else [statement]:
            for region, writes in effects.own_accesses(part):
                buffer = region.buffer
                if buffer.scope not in ("shared", "global", "tmem") or buffer.storage not in self._written:
                    continue
                atomic = part if isinstance(part, tile.Atomic) and part.buffer is buffer else None
                touch = Touch(
                    statement, buffer, _anywhere(region), writes, group, role, self._is_async(part), atomic
                )
                # A stage chosen at run time belongs to a pipeline, whose author orders its use.
                in_pipeline = touch.is_load_in_flight and None in map(arith.constant, region.origin)
                if not in_pipeline and not (touch.is_async and buffer.scope == "global"):
                    yield touch

    def _awaited(self, wait: tile.Wait) -> list[tile.Region]:
        buffers: list[tile.Buffer] = []
        for statement in self._statements:
            if self._groups[statement].members.isdisjoint(self._groups[wait].members):
                continue
            match wait.work, statement:
                case "copy", tile.AsyncCopy(_, destination):
                    buffers.append(destination.buffer)
                case "tma_store", tile.TmaCopy(source):
                    buffers.append(source.buffer)
                case "wgmma", tile.Gemm(a, b, instruction="wgmma"):
                    buffers += [a.buffer, b.buffer]
        return [effects.whole(buffer) for buffer in dict.fromkeys(buffers) if buffer.scope == "shared"]

    def _is_async(self, statement: tile.Statement) -> bool:
        if isinstance(statement, tile.Gemm):
            return statement not in self._products or self._products[statement].instruction == "wgmma"
        return isinstance(statement, tile.TmaCopy | tile.CopyScales)


def _anywhere(region: tile.Region) -> tuple[Expr, ...]:
    """Indices that range over the region."""
    return indices_in(region, counters(region.shape))


def _anywhere_in(barrier: tile.Load) -> tuple[Expr, ...]:
    return _anywhere(effects.element(barrier.buffer, barrier.indices))


def _commit_barrier(statement: tile.Statement) -> tile.Load | None:
    match statement:
        case tile.Gemm(instruction="tcgen05", barrier=barrier) | tile.AsyncArrive("tcgen05", barrier):
            return barrier
    return None


def _are_atomics_in_any_order(earlier: Touch, later: Touch) -> bool:
    """Single threads order their own atomics. Those of a tile must commute, and show no value in between."""
    a, b = earlier.atomic, later.atomic
    if a is None or b is None:
        return False
    commute = a.operator == b.operator != "store" and a.result is None and b.result is None
    return commute or not _either_is_a_tile(earlier, later)


def _either_is_a_tile(earlier: Touch, later: Touch) -> bool:
    return isinstance(earlier.statement, tile.Parallel) or isinstance(later.statement, tile.Parallel)


def _are_by_single_threads(*touches: Touch) -> bool:
    """Whether the author chose which thread makes each access, and which memory it goes to."""
    shared_out = (
        tile.Parallel,
        tile.Copy,
        tile.AsyncCopy,
        tile.TmaCopy,
        tile.CopyScales,
        tile.Gemm,
        tile.Wait,
    )
    return not any(isinstance(t.statement, shared_out) or t.buffer.storage.moved for t in touches)


def _are_in_order(earlier: Touch, later: Touch) -> bool:
    """In tensor memory, one thread issues a group's products, and each of four warps has rows of its own."""
    if earlier.group != later.group or earlier.is_async != later.is_async:
        return False
    return earlier.is_async or earlier.group.size == WARPGROUP


def _are_in_different_roles(a: Touch, b: Touch) -> bool:
    return any(
        own.role is not None and own.role.isdisjoint(other.group.members) for own, other in ((a, b), (b, a))
    )


def _is_global_concern(earlier: Touch, later: Touch, stale: frozenset[Var]) -> bool:
    """Single threads order their own global accesses."""
    if earlier is later and isinstance(later.statement, tile.Parallel):
        return not all(_moves_by_whole_tiles(index, later.statement, stale) for index in later.indices)
    return _either_is_a_tile(earlier, later)


def _moves_by_whole_tiles(index: Expr, loop: tile.Parallel, stale: frozenset[Var]) -> bool:
    """Whether two runs of the loop give the index separate ranges, or else the same value in each thread."""
    own = walk.bound_within([loop])
    span = step = 0
    for atom, weight in linear.linear(index).terms.items():
        variables, (low, high, multiple) = set(arith.variables(atom)), facts(atom)
        is_data = effects.loads(atom) or variables & own.difference(loop.vars)
        if is_data or variables & own:
            span += abs(weight) * (high - low)
        if is_data or variables & (stale - own):
            step = math.gcd(step, weight * multiple)
    return not step or span < step


# Inserts the barriers and proxy fences that make tile operations look synchronous.
#
# The pass carries along the accesses that some thread may still be making. When a new access clashes with one
# of them, a barrier goes before it, or before the innermost enclosing statement that all the threads
# concerned reach together. Teams, and roles that signal with mbarriers, order their accesses to one another
# by themselves.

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


def insert_barriers(program: tile.Program, fragments: Fragments, options: Options) -> tile.Program:
    inserter = _Inserter(program, fragments, options)
    while True:
        try:
            inserter.order(program.body, {}, None, None)
        except _UnorderedError as error:
            is_up_to_data = inserter.hazards.is_apart_in_each_thread(error.earlier, error.later)
            is_authors = not options.orders_threads and error.later.buffer.storage.moved is None
            if error.later.must_be_ordered and not is_up_to_data and not is_authors:
                raise _refusal(error.earlier, error.later) from None
            inserter.excused.add((error.earlier, error.later))
        else:
            return dataclasses.replace(program, body=tuple(inserter.apply(program.body)))


class _Inserter:
    def __init__(self, program: tile.Program, fragments: Fragments, options: Options) -> None:
        self.groups, self.orders_threads = Groups(program), options.orders_threads
        self.hazards = Hazards(program, fragments, self.groups)
        # The statements that get a barrier before them, and whether it needs a proxy fence too.
        self.barriers: dict[tile.Statement, bool] = {}
        self.fenced_waits: set[tile.Statement] = set()
        self.fenced_syncs: set[tile.Statement] = set()
        self.is_paired = is_paired(program)
        reached = [statement for statement in walk.statements(program.body) if statement in self.groups]
        self.signallers: dict[tile.Buffer, frozenset[int]] = defaultdict(frozenset)
        for statement in reached:
            if (barrier := effects.barrier_of(statement)) is not None:
                self.signallers[barrier.buffer] |= self.groups[statement].members
        self.excused: set[tuple[Touch, Touch]] = set()
        # For each barrier that `cp.async` signals, the threads whose tensor cores then read what was copied.
        self.after_copies: dict[tile.Buffer, frozenset[int]] = defaultdict(frozenset)
        copied = {s.destination.buffer.storage for s in reached if isinstance(s, tile.AsyncCopy)}
        for statement in reached:
            if isinstance(statement, tile.AsyncArrive) and statement.work == "copy":
                readers = (self.hazards.async_readers.get(buffer, ()) for buffer in copied)
                self.after_copies[statement.barrier.buffer] = frozenset().union(*readers)

    def apply(self, body: tile.Body) -> Iterator[tile.Statement]:
        for statement, following in itertools.zip_longest(body, body[1:]):
            if self.barriers.get(statement) or statement in self.fenced_syncs:
                yield tile.Fence("proxy.async", location=statement.location)
            if statement in self.barriers:
                yield tile.Sync("threads", location=statement.location)
            yield walk.map_bodies(statement, self.apply)
            has_fence = isinstance(statement, tile.BarrierWait) and _is_proxy_fence(following)
            if statement in self.fenced_waits and not has_fence:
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
            case tile.BarrierArrive() | tile.AsyncArrive("copy") if any(
                self._hands_over(p.touch, group) and not p.fenced for p in state
            ):
                self.fenced_syncs.add(statement)
                return _fence(state, group)
            case tile.BarrierWait(barrier) if barrier.buffer in self.after_copies and (
                group.members & self.after_copies[barrier.buffer]
            ):
                self.fenced_waits.add(statement)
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
                    and (self.orders_threads or not _are_by_single_threads(earlier, later))
                ):
                    raise _UnorderedError(earlier, later)
        return state | {_Pending(touch): None for touch in touches if not touch.is_load_in_flight}

    def _order_loop(self, statement: tile.For | tile.Loop, before: _State, role: Role) -> _State:
        inside: set[tile.Statement] = set(walk.statements([statement]))
        rebound = frozenset(walk.bound_within([statement]))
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

    def _hands_over(self, touch: Touch, group: Group) -> bool:
        """Whether an arrival of the group may pass this write to another role's TMA or tensor cores."""
        readers = self.hazards.async_readers.get(touch.buffer.storage, frozenset())
        is_ordinary_write = touch.writes and not touch.is_async and touch.buffer.scope == "shared"
        return is_ordinary_write and bool(
            group.members & touch.group.members and readers - touch.group.members
        )

    def _owes_fence(self, touch: Touch) -> bool:
        return touch.writes and touch.buffer.storage in self.hazards.used_async


def _is_proxy_fence(statement: tile.Statement | None) -> bool:
    return isinstance(statement, tile.Fence) and statement.kind == "proxy.async"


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
