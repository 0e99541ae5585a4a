"""Analysis of a pipelined loop: the copies that can be staged, and the program slice that controls them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Var

# Finds the copies of a pipelined loop whose destination may be spread over several stages.


class Obstacle(Exception):
    """Why a copy cannot run ahead, in words that complete "it cannot, because ..."."""


class StageCopy(NamedTuple):
    """A copy, the body that holds it, and the span of that body over which its data is in use."""

    copy: tile.Copy
    scope: tile.Body
    first_use: int
    last_use: int

    @property
    def buffer(self) -> tile.Buffer:
        return self.copy.destination.buffer


def loads_of(body: tile.Body) -> Iterator[tuple[tile.Copy, tile.Body]]:
    """The global-to-shared copies that run at most once in an iteration, each with the body that holds it."""
    for statement in body:
        match statement:
            case tile.Copy(source, destination):
                if (source.buffer.scope, destination.buffer.scope) == ("global", "shared"):
                    yield statement, body
            case tile.If(_, then, otherwise):
                yield from loads_of(then)
                yield from loads_of(otherwise)


def exits(body: tile.Body) -> Iterator[tile.Statement]:
    """The `Break` and `Continue` statements that belong to the loop with this body."""
    for statement in body:
        if isinstance(statement, tile.Break | tile.Continue):
            yield statement
        elif not isinstance(statement, tile.For | tile.Loop):
            for inner in walk.bodies(statement):
                yield from exits(inner)


def stage_copy(copy: tile.Copy, scope: tile.Body, loop: tile.For, kernel: tile.Body) -> StageCopy:
    """Proves that the value which `copy` loads is used by its own iteration alone, or raises `Obstacle`."""
    buffer = copy.destination.buffer
    if any(exits(loop.body)):
        raise Obstacle("the loop has a `break` or `continue`")
    if any(other.base is buffer.storage for other in effects.buffers(loop.body)):
        raise Obstacle(f"the loop uses `{buffer.storage.name}` through a view")
    if not effects.overwrites(copy, buffer):
        raise Obstacle(f"it fills only a part of `{buffer.name}`")

    place = scope.index(copy)
    later = set(walk.statements(scope[place + 1 :]))
    for statement in walk.statements(loop.body):
        for access in effects.own_accesses(statement):
            if access.storage is not buffer or statement is copy:
                continue
            if access.writes:
                raise Obstacle(f"line {statement.location.line} writes `{buffer.name}` too")
            if statement not in later:
                raise Obstacle(
                    f"line {statement.location.line} may read an earlier iteration's `{buffer.name}`"
                )
    if _outlives(buffer, loop, kernel, replaced=False):
        raise Obstacle(f"`{buffer.name}` may be read outside the loop")

    uses = [index for index in range(place + 1, len(scope)) if buffer in effects.read([scope[index]])]
    if not uses:
        raise Obstacle(f"nothing in the loop reads `{buffer.name}`")
    return StageCopy(copy, scope, uses[0], max(_finished_by(scope, index, buffer) for index in uses))


def with_stages(buffer: tile.Buffer, stages: int) -> tile.Buffer:
    return dataclasses.replace(buffer, shape=(arith.const(stages), *buffer.shape))


def stage_of(staged: tile.Buffer, stage: Expr) -> tile.Region:
    everything = effects.whole(staged)
    return tile.Region(staged, (stage, *everything.origin[1:]), (1, *everything.extents[1:]))


def any_stage(buffer: tile.Buffer, stages: int) -> tile.Region:
    """What a copy's destination will look like, for asking whether an instruction can fill it."""
    return stage_of(with_stages(buffer, stages), Var("stage", 0, stages - 1, dtype=dtypes.int32))


def _outlives(buffer: tile.Buffer, loop: tile.For, body: tile.Body, *, replaced: bool) -> bool:
    """Whether a read in `body` but outside `loop` may see what the loop left in `buffer`.

    `replaced` says that on entry the buffer holds something newer.
    """
    for statement in body:
        if any(inner is loop for inner in walk.statements([statement])):
            replaced = False
        if statement is loop:
            continue
        reads = (access.storage for access in effects.own_accesses(statement) if not access.writes)
        if not replaced and buffer in reads:
            return True
        if any(_outlives(buffer, loop, inner, replaced=replaced) for inner in walk.bodies(statement)):
            return True
        replaced = replaced or effects.overwrites(statement, buffer)
    return False


def _finished_by(scope: tile.Body, index: int, buffer: tile.Buffer) -> int:
    """The statement of `scope` after which the one at `index` no longer reads `buffer`."""
    last = index
    for reader in walk.statements([scope[index]]):
        if effects.runs_in_background(reader) and buffer in effects.read([reader]):
            waits = (place for place in range(index + 1, len(scope)) if effects.awaits(scope[place], reader))
            if (wait := next(waits, None)) is None:
                raise Obstacle(f"line {reader.location.line} may still be reading when the iteration ends")
            last = max(last, wait)
    return last


# Cuts out of a body just what decides whether some statements run, and with which operands.
#
# A copy can be issued early, or by another thread, if that slice gives the same answers there and then. So
# the slice may depend on nothing that the kernel computes from its data, and not on which thread runs it.

_REPEATABLE = (tile.Let, tile.Store, tile.If, tile.For, tile.Loop, tile.Break, tile.Continue)


class Replay:
    """Slices of `body`. They may read global and local buffers, except those that are `changing`."""

    def __init__(self, body: tile.Body, thread: Var, changing: Set[tile.Buffer]) -> None:
        self._body = body
        self._thread = thread
        self._changing = changing
        self._parents: dict[tile.Statement, tile.Statement] = {}
        self._definitions: dict[Var | tile.Buffer, list[tile.Statement]] = {}
        for statement in walk.statements(body):
            self._parents.update({child: statement for inner in walk.bodies(statement) for child in inner})
            written = [access.storage for access in effects.own_accesses(statement) if access.writes]
            defined: list[Var | tile.Buffer] = [*walk.bound(statement), *written]
            for name in defined:
                self._definitions.setdefault(name, []).append(statement)

    def needs(self, roots: Iterable[tile.Statement]) -> set[tile.Statement]:
        """The roots and everything that they depend on. Raises `Obstacle` if that cannot be repeated."""
        needed = set(roots)
        pending = list(needed)
        while pending:
            for statement in self._dependencies(pending.pop()):
                if statement in needed:
                    continue
                if not isinstance(statement, _REPEATABLE):
                    raise Obstacle(f"it depends on line {statement.location.line}, which cannot be repeated")
                needed.add(statement)
                pending.append(statement)
        return needed

    def of(self, replacements: Mapping[tile.Statement, tile.Body]) -> tile.Body:
        """The slice of the keys, with each of them replaced. It binds variables of its own."""
        needed = self.needs(replacements)

        def keep(body: tile.Body) -> Iterator[tile.Statement]:
            for statement in body:
                if statement in replacements:
                    yield from replacements[statement]
                elif statement in needed:
                    kept = walk.map_bodies(statement, keep)
                    yield dataclasses.replace(kept, stages=0) if isinstance(kept, tile.For) else kept

        return walk.clone(keep(self._body))

    def _dependencies(self, statement: tile.Statement) -> Iterator[tile.Statement]:
        if statement in self._parents:
            yield self._parents[statement]
        if isinstance(statement, tile.For | tile.Loop):
            yield from exits(statement.body)
        line = statement.location.line
        for expr in walk.expressions(statement):
            for var in arith.variables(expr):
                if var is self._thread:
                    raise Obstacle(f"line {line} depends on the thread")
                yield from self._definitions.get(var, ())
        for buffer in (access.storage for access in effects.own_accesses(statement) if not access.writes):
            if buffer in self._changing or buffer.scope not in ("global", "local"):
                raise Obstacle(f"line {line} reads `{buffer.name}`, which may change in the meantime")
            yield from self._definitions.get(buffer, ())
