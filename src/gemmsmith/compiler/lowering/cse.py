"""Common-subexpression elimination for integers, which keeps the CUDA short and the simulator quick."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterator

from gemmsmith.ir import arith, machine, walk
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import standing_for, var_like


def share_expressions(body: machine.Body) -> machine.Body:
    """A value is named just before its first use.

    It leaves no loop, and no branch but a guard on accesses.
    """
    uses: Counter[Expr] = Counter()

    def count(expr: Expr) -> None:
        if _is_pure_index(expr):
            uses[expr] += 1
        if uses[expr] <= 1:
            for operand in expr.operands:
                count(operand)

    for statement in walk.statements(body):
        for expr in walk.expressions(statement):
            count(expr)
    return tuple(_share(body, ChainMap(), {expr for expr, times in uses.items() if times > 1}))


def _is_pure_index(expr: Expr) -> bool:
    known: bool | None = expr.memo.get("is_pure_index")
    if known is None:
        known = expr.memo["is_pure_index"] = (
            isinstance(expr, Op)
            and not expr.dtype.is_float
            and all(isinstance(part, Const | Var) or _is_pure_index(part) for part in expr.arguments)
        )
    return known


def _share(
    body: machine.Body, outer: ChainMap[Expr, Var], repeated: set[Expr]
) -> Iterator[machine.Statement]:
    names = outer.new_child()
    for statement in body:
        lets: list[machine.Statement] = []
        namer = _Namer(names, repeated, statement, lets)
        shared = walk.map_expressions(statement, namer.name)
        for address in _guarded_addresses(statement):
            namer.name(address)
        yield from lets
        yield walk.map_bodies(shared, lambda inner: _share(inner, names, repeated))


def _guarded_addresses(statement: machine.Statement) -> list[Expr]:
    """What the accesses of a tile's edge have in common would otherwise be computed under each guard."""
    if not isinstance(statement, machine.If):
        return []
    addresses, results = [], set[Var]()
    for inner in walk.statements([statement]):
        if not isinstance(inner, machine.If | machine.Load | machine.Store | machine.Assign):
            return []
        if isinstance(inner, machine.Load | machine.Store) and results.isdisjoint(
            arith.variables(inner.address)
        ):
            addresses.append(inner.address)
        results.update(walk.bound(inner))
    return addresses


class _Namer:
    def __init__(
        self,
        names: ChainMap[Expr, Var],
        repeated: set[Expr],
        user: machine.Statement,
        lets: list[machine.Statement],
    ) -> None:
        self.names, self.repeated, self.location, self.lets = names, repeated, user.location, lets
        self.done: dict[int, Expr] = {}

    def name(self, expr: Expr) -> Expr:
        if not expr.operands:
            return expr
        if id(expr) not in self.done:
            self.done[id(expr)] = self.names.get(expr) or self._name_anew(expr)
        return self.done[id(expr)]

    def _name_anew(self, expr: Expr) -> Expr:
        operands = tuple(map(self.name, expr.operands))
        if isinstance(expr, machine.Register):
            return machine.Register(expr.file, operands[0], dtype=expr.dtype)
        assert isinstance(expr, Op)
        value = standing_for(expr, Op(expr.operator, operands, dtype=expr.dtype))
        if expr not in self.repeated:
            return value
        var = self.names[expr] = standing_for(expr, var_like("t", expr))
        self.lets.append(machine.Let(var, value, location=self.location))
        return var
