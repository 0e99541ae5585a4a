"""The multicast pass: finds the TMA loads that all blocks of their mask make alike, so that one is enough.

Every value gets one label for each rank of the cluster, such that blocks with equal labels hold equal values.
With clusters of two along x, `bx // 2` and `by` have one label, and `bx` has two.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterable

from gemmsmith.compiler.analysis import effects
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Var

_Labels = tuple[int, ...]


def mark_multicasts(program: tile.Program) -> tile.Program:
    """Sets `once` on those copies."""
    copies = [copy for copy in walk.find(program.body, tile.TmaCopy) if copy.cluster_mask is not None]
    if not copies or program.cluster == (1, 1, 1):
        return program
    ranks = _Ranks(program)
    marked: dict[tile.Statement, list[tile.Statement]] = {
        copy: [dataclasses.replace(copy, once=True)] for copy in copies if ranks.is_repeated(copy)
    }
    return dataclasses.replace(program, body=walk.replace_statements(program.body, marked))


class _Ranks:
    def __init__(self, program: tile.Program) -> None:
        corners = [Var("cluster", 0, None, dtype=dtypes.int32) for _ in program.cluster]
        # For each rank, the variables that follow from the block's place alone.
        self._exact: list[dict[Var, Expr]] = []
        for rank, place in enumerate(itertools.product(*map(range, reversed(program.cluster)))):
            axes = zip(program.block, corners, program.cluster, reversed(place), strict=True)
            indices = {var: arith.add(arith.mul(corner, size), step) for var, corner, size, step in axes}
            self._exact.append({program.cluster_rank: arith.const(rank), **indices})
        self._same, self._distinct = (0,) * len(self._exact), tuple(range(len(self._exact)))
        self._labels: dict[Var | tile.Buffer | tile.Statement, _Labels] = {
            buffer: self._distinct for buffer in effects.written(program.body) if buffer.scope != "local"
        }
        self._controls: dict[tile.Statement, _Labels] = {}
        self._reached: dict[tile.Statement, frozenset[int]] = {}
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(program.body, frozenset(self._distinct), self._same, None)

    def is_repeated(self, copy: tile.TmaCopy) -> bool:
        """Whether the blocks of each mask reach it together, with the same operands."""
        assert copy.cluster_mask is not None
        control = self._controls[copy]
        labels = _join(control, *map(self._label, walk.expressions(copy)))
        for sender in self._reached[copy]:
            mask = arith.constant(arith.substitute(copy.cluster_mask, self._exact[sender]))
            members = [rank for rank in self._distinct if mask is None or mask >> rank & 1]
            if (
                len(members) < 2
                or len({labels[rank] for rank in members}) > 1
                or control[members[0]] != control[sender]
            ):
                return False
        return True

    def _visit(
        self, body: tile.Body, ranks: frozenset[int], control: _Labels, loop: tile.Statement | None
    ) -> None:
        for statement in body:
            self._controls[statement], self._reached[statement] = control, ranks
            if isinstance(statement, tile.Let) and self._is_exact(statement.value):
                for own in self._exact:
                    own[statement.var] = arith.substitute(statement.value, own)
                continue
            operands = _join(self._same, *map(self._label, walk.expressions(statement)))
            for var in walk.bound(statement):
                self._widen(var, self._distinct if isinstance(statement, tile.Atomic) else operands)
            inner = _join(control, operands, self._labels.get(statement, self._same))
            if isinstance(statement, tile.Store):
                self._widen(statement.buffer.storage, inner)
            elif isinstance(statement, tile.Break | tile.Continue) and loop is not None:
                self._widen(loop, control)
            if isinstance(statement, tile.If):
                tests = {rank: arith.substitute(statement.condition, self._exact[rank]) for rank in ranks}
                for branch, never in ((statement.then, arith.FALSE), (statement.otherwise, arith.TRUE)):
                    self._visit(branch, frozenset(r for r in ranks if tests[r] != never), inner, loop)
            elif isinstance(statement, tile.For | tile.Loop | tile.Parallel | tile.Teams):
                self._visit(
                    statement.body, ranks, inner, loop if isinstance(statement, tile.Teams) else statement
                )

    def _is_exact(self, value: Expr) -> bool:
        return not effects.loads(value) and all(var not in self._labels for var in arith.variables(value))

    def _label(self, expr: Expr) -> _Labels:
        others = [*arith.variables(expr), *(load.buffer.storage for load in effects.loads(expr))]
        own = _numbered(arith.substitute(expr, values) for values in self._exact)
        return _join(own, *(self._labels[other] for other in others if other in self._labels))

    def _widen(self, key: Var | tile.Buffer | tile.Statement, labels: _Labels) -> None:
        new = _join(self._labels.get(key, self._same), labels)
        if new != self._labels.get(key):
            self._labels[key], self._changed = new, True


def _numbered(keys: Iterable[Hashable]) -> _Labels:
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(key, len(numbers)) for key in keys)


def _join(*labels: _Labels) -> _Labels:
    return _numbered(zip(*labels, strict=True))
