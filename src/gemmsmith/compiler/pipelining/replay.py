"""Cuts out of a body just what decides whether some statements run, and with which operands.

A copy can be issued early, or by another thread, if that slice gives the same answers there and then. So the
slice may depend on nothing that the kernel computes from its data, and not on which thread runs it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Set

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.pipelining.staging import Obstacle, exits
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Var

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
