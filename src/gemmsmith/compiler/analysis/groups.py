"""Divergence analysis: which threads reach each statement, and whether they reach it together.

Every value gets one label for each thread, such that threads with equal labels are sure to hold equal values.
A condition on the thread index alone is simply run for each thread. So under `if tx < 32 and k > 0` the group
is warp 0, together; under its `else` the group is the whole block, but not together.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, linear, tile
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.expr import Const, Expr, Op, Var

# None stands for labels that are all equal.
Labels = tuple[int, ...] | None


@dataclass(frozen=True)
class Group:
    """Threads that work on a statement: one team, or several that each do the whole of it."""

    teams: tuple[tuple[int, ...], ...]
    # The distance from one team to the next.
    period: int = 0
    together: bool = True
    is_block: bool = field(default=False, compare=False)

    def __hash__(self) -> int:
        return hash(self.members)

    @cached_property
    def members(self) -> frozenset[int]:
        return frozenset(thread for team in self.teams for thread in team)

    @property
    def first(self) -> int:
        return self.teams[0][0]

    @property
    def size(self) -> int:
        """The threads in one team."""
        return len(self.teams[0])

    @property
    def team_count(self) -> int:
        """One more than the largest `team_of`. A condition may have left out teams in between."""
        return (self.teams[-1][0] - self.first) // self.period + 1 if len(self.teams) > 1 else 1

    def team_of(self, thread: Expr) -> Expr:
        """The number of a member's team."""
        if len(self.teams) == 1:
            return arith.const(0)
        return arith.floordiv(arith.sub(thread, self.first), self.period)

    def offset_of(self, thread: Expr) -> Expr:
        """How far a member is from the first of its team."""
        offset = arith.sub(thread, self.first)
        return offset if len(self.teams) == 1 else arith.mod(offset, self.period)

    @property
    def is_contiguous(self) -> bool:
        return self.teams[0][-1] - self.first + 1 == self.size

    def is_made_of(self, unit: int) -> bool:
        """Whether each team is a run of whole warps or warpgroups."""
        return self.is_contiguous and self.size % unit == 0 and all(t[0] % unit == 0 for t in self.teams)

    @cached_property
    def lane_masks(self) -> list[int]:
        """The lanes of the teams, if each lies in one warp and a lane's number tells which they are."""
        if any(team[0] // WARP != team[-1] // WARP for team in self.teams):
            return []
        masks = sorted({sum(1 << thread % WARP for thread in team) for team in self.teams})
        return [] if any(a & b for a, b in itertools.combinations(masks, 2)) else masks

    @property
    def can_synchronise(self) -> bool:
        if not self.together:
            return False
        whole_warps = all(len({t // WARP for t in team}) * WARP == len(team) for team in self.teams)
        return whole_warps or self.is_block or bool(self.lane_masks)

    def covers(self, other: Group) -> bool:
        """Whether each team of `other` lies inside one team of this group."""
        if len(self.teams) == 1:
            return self.members >= other.members
        return self == other or all(any(set(own).issuperset(t) for own in self.teams) for t in other.teams)

    def __str__(self) -> str:
        span = f"{self.first} to {self.teams[0][-1]}"
        if len(self.teams) > 1:
            return f"teams of {self.size} threads"
        return f"threads {span}" if self.is_contiguous else f"{self.size} scattered threads from {span}"


class Groups:
    """The group of each statement that some thread can reach."""

    def __init__(self, program: tile.Program) -> None:
        self.thread = program.thread
        self.block = Group((tuple(range(program.threads)),), is_block=True)
        self._each = np.arange(program.threads)
        self._all_differ = tuple(range(program.threads))
        self._by_warp = _join(tuple(thread // WARP for thread in self._all_differ))
        self._groups: dict[tile.Statement, Group] = {}
        # The variables that are functions of the thread alone, with their value in each thread.
        self._exact: dict[Var, Any] = {program.thread: self._each}
        self._labels: dict[Var | tile.Buffer | tile.Statement, Labels] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(program.body, self.block, None, None)

    def __getitem__(self, statement: tile.Statement) -> Group:
        return self._groups[statement]

    def __contains__(self, statement: tile.Statement) -> bool:
        return statement in self._groups

    def values(self, expr: Expr) -> NDArray[Any] | None:
        """The value in each thread of the block, if it depends on nothing else."""
        table = tabulate(expr, self._exact)
        return None if table is None else np.broadcast_to(table, self._each.shape)

    def is_uniform(self, expr: Expr, group: Group) -> bool:
        return _agree(self._label(expr), group)

    def surely_differs(self, expr: Expr, group: Group) -> bool:
        """Whether the threads' indices alone are enough to tell that a team disagrees on it."""
        if (values := self.values(expr)) is None:
            terms = linear.linear(expr).terms.items()
            tables = [(atom, weight, self.values(atom)) for atom, weight in terms]
            if not all(table is not None or self.is_uniform(atom, group) for atom, _, table in tables):
                return False
            known = (weight * table.astype(object) for _, weight, table in tables if table is not None)
            values = sum(known, np.zeros_like(self._each))
        return not _agree(tuple(values.tolist()), group)

    def working(self, statement: tile.Statement, what: str) -> Group:
        """The group of a statement whose work is shared out, which must be a run of threads in step."""
        group = self[statement]
        require_together(group, what, statement.location)
        if not group.is_contiguous:
            raise CompileError(
                f"{what} is reached by {group}",
                statement.location,
                remedy="guard it with a range of threads, such as `if tx < 128`",
            )
        return group

    def _visit(self, body: tile.Body, group: Group, control: Labels, loop: tile.Statement | None) -> None:
        group = dataclasses.replace(group, together=_is_regular(group) and _agree(control, group))
        for statement in body:
            self._groups[statement] = group
            match statement:
                case tile.Let(var, value):
                    self._widen(var, self._label(value))
                case tile.Store(buffer, indices, value) if buffer.scope == "local":
                    differences = _join(control, *map(self._label, (*indices, value)))
                    self._widen(buffer.storage, differences)
                case tile.Store(buffer, indices, value) if buffer.scope == "fragment" and group.together:
                    # Outside a `Parallel` loop, each thread may keep a value of its own there.
                    if not self.is_uniform(value, group) and all(self.is_uniform(i, group) for i in indices):
                        self._widen(buffer.storage, self._label(value))
                case tile.Copy(_, destination) if destination.buffer.scope == "local":
                    self._widen(destination.buffer.storage, self._all_differ)
                case tile.Atomic(result=Var() as result):
                    self._widen(result, self._all_differ)
                case tile.Shuffle(result, value, mode, lane) if self._label(value) is not None:
                    by_source = _join(self._by_warp, self._label(lane))
                    self._widen(result, by_source if mode == "idx" else self._all_differ)
                case tile.Vote(result):
                    self._widen(result, self._by_warp)
                case tile.Break() | tile.Continue() if loop is not None:
                    self._widen(loop, control)
                case tile.If(condition, then, otherwise):
                    inner = _join(control, self._label(condition))
                    for branch, holds in ((then, True), (otherwise, False)):
                        if (narrowed := self._narrow(group, condition, holds)) is not None:
                            self._visit(branch, narrowed, inner, loop)
                case tile.For(var, start, stop, step):
                    inner = _join(
                        control, self._labels.get(statement), *map(self._label, (start, stop, step))
                    )
                    self._widen(var, _join(self._label(start), self._label(step)))
                    self._visit(statement.body, group, inner, statement)
                case tile.Loop():
                    self._visit(statement.body, group, _join(control, self._labels.get(statement)), statement)
                case tile.Parallel():
                    for var in statement.vars:
                        self._widen(var, self._all_differ)
                    self._visit(statement.body, group, self._all_differ, None)
                case tile.Teams():
                    self._visit(statement.body, self._split(group, statement), control, loop)

    def _split(self, group: Group, teams: tile.Teams) -> Group:
        if not group.is_contiguous or group.size % teams.size:
            raise CompileError(
                f"{group} cannot be split into teams of {teams.size}",
                teams.location,
                remedy="use a run of threads whose number is a multiple of the team's size",
            )
        offsets = self._each - group.first
        self._exact[teams.var] = (offsets % group.period if group.period else offsets) // teams.size
        starts = range(0, group.size, teams.size)
        parts = tuple(team[start : start + teams.size] for team in group.teams for start in starts)
        return Group(parts, teams.size) if parts != group.teams else group

    def _narrow(self, group: Group, condition: Expr, holds: bool) -> Group | None:
        possible = np.ones(len(self._each), dtype=bool)
        for term, wanted in _implied(condition, holds):
            if (values := self.values(term)) is not None:
                possible &= values == wanted
        kept = possible.tolist()
        teams = (tuple(thread for thread in team if kept[thread]) for team in group.teams)
        remaining = tuple(team for team in teams if team)
        if remaining == group.teams:
            return group
        return Group(remaining, group.period if len(remaining) > 1 else 0) if remaining else None

    def _label(self, expr: Expr) -> Labels:
        """Joins the labels of its largest exact parts with those of its other variables and loads."""
        has_exact_part = any(var in self._exact for var in arith.variables(expr))
        parts: list[Labels] = []
        seen, stack = set[int](), [expr]
        while stack:
            node = stack.pop()
            if isinstance(node, Const) or id(node) in seen:
                continue
            seen.add(id(node))
            if has_exact_part and (values := self.values(node)) is not None:
                parts.append(tuple(values.tolist()))
                continue
            if isinstance(node, Var | tile.Load):
                parts.append(self._labels.get(node if isinstance(node, Var) else node.buffer.storage))
            stack += node.operands
        return _join(*parts)

    def _widen(self, key: Var | tile.Buffer | tile.Statement, labels: Labels) -> None:
        old = self._labels.get(key)
        new = _join(old, labels)
        if new != old:
            self._labels[key] = new
            self._changed = True


def require_together(group: Group, what: str, location: Location) -> None:
    if not group.together:
        raise CompileError(
            f"{what} is under a condition or in a loop that may differ between {group}",
            location,
            remedy="choose threads by their index alone, as in `if tx < 128` or `T.teams`, and keep "
            "other conditions the same for all of them",
        )


def _implied(condition: Expr, holds: bool) -> Iterator[tuple[Expr, bool]]:
    """The parts of a condition whose truth follows from that of the whole."""
    if isinstance(condition, Op) and condition.operator == "not":
        yield from _implied(condition.arguments[0], not holds)
    elif isinstance(condition, Op) and condition.operator == ("and" if holds else "or"):
        for argument in condition.arguments:
            yield from _implied(argument, holds)
    else:
        yield condition, holds


@lru_cache(maxsize=256)
def _is_regular(group: Group) -> bool:
    """Whether every team is the first one moved along by whole periods."""
    pattern = [thread - group.first for thread in group.teams[0]]
    return all(
        (team[0] - group.first) % group.period == 0 and [thread - team[0] for thread in team] == pattern
        for team in group.teams[1:]
    )


@lru_cache(maxsize=256)
def _agree(labels: Labels, group: Group) -> bool:
    return labels is None or all(len({labels[thread] for thread in team}) == 1 for team in group.teams)


def _join(*all_labels: Labels) -> Labels:
    """Labels, numbered from zero, that are equal only where all of these are."""
    distinct = frozenset(labels for labels in all_labels if labels is not None)
    return _renumber(distinct) if distinct else None


@lru_cache(maxsize=256)
def _renumber(all_labels: frozenset[tuple[int, ...]]) -> Labels:
    numbers: dict[tuple[int, ...], int] = {}
    result = tuple(numbers.setdefault(key, len(numbers)) for key in zip(*all_labels, strict=True))
    return result if len(numbers) > 1 else None
