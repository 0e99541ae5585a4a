"""Walkers and rewriters for the statements and programs of either IR, by their dataclass fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.signature import Requirement

S = TypeVar("S", bound=tile.Statement | machine.Statement)

K = TypeVar("K")

_BODIES = ("body", "then", "otherwise")
_BINDINGS = ("var", "vars", "result", "results")


@cache
def _fields(kind: type[Any], among: tuple[str, ...] | None) -> tuple[str, ...]:
    names = [field.name for field in dataclasses.fields(kind)]
    if among is None:
        return tuple(name for name in names if name not in (*_BODIES, *_BINDINGS, "location"))
    return tuple(name for name in names if name in among)


def _values(statement: Any, among: tuple[str, ...] | None) -> dict[str, Any]:
    kind: type = type(statement)
    return {name: getattr(statement, name) for name in _fields(kind, among)}


def _replace(statement: S, changes: Mapping[str, Any]) -> S:
    """Keeps the statement itself if nothing differs, since analyses key on identity."""
    if all(_same(value, getattr(statement, name)) for name, value in changes.items()):
        return statement
    return dataclasses.replace(statement, **changes)


def _same(new: Any, old: Any) -> bool:
    if isinstance(new, tuple) and isinstance(old, tuple):
        return len(new) == len(old) and all(a is b for a, b in zip(new, old, strict=True))
    return new is old


def bodies(statement: S) -> tuple[tuple[S, ...], ...]:
    return tuple(_values(statement, _BODIES).values())


def statements(body: Iterable[S]) -> Iterator[S]:
    """Every statement at any depth, each before those it holds."""
    for statement in body:
        yield statement
        for inner in bodies(statement):
            yield from statements(inner)


def find(body: Iterable[tile.Statement | machine.Statement], *kinds: type[K]) -> list[K]:
    """The statements of these kinds, at any depth."""
    return [statement for statement in statements(body) if isinstance(statement, kinds)]


def bound(statement: tile.Statement | machine.Statement) -> tuple[Var, ...]:
    """The variables that this statement itself binds."""
    return tuple(var for value in _values(statement, _BINDINGS).values() for var in _leaves(value, Var))


def bound_within(body: Iterable[tile.Statement | machine.Statement]) -> set[Var]:
    """The variables that any statement binds, at any depth."""
    return {var for statement in statements(body) for var in bound(statement)}


def expressions(statement: tile.Statement | machine.Statement) -> list[Expr]:
    """What this statement itself evaluates, with the origins of its regions."""
    return [expr for value in _values(statement, None).values() for expr in _leaves(value, Expr)]


def _leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tile.Region):
        yield from value.origin
    elif isinstance(value, tuple):
        for item in value:
            yield from _leaves(item, kind)


def _map(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, Expr):
        return function(value)
    if isinstance(value, tile.Region):
        origin = _map(value.origin, function)
        return value if _same(origin, value.origin) else dataclasses.replace(value, origin=origin)
    return tuple(_map(item, function) for item in value) if isinstance(value, tuple) else value


def map_expressions(statement: S, function: Callable[[Expr], Expr]) -> S:
    """The statement with each of its own `expressions` passed through `function`."""
    return _replace(statement, {name: _map(v, function) for name, v in _values(statement, None).items()})


def map_bound(statement: S, function: Callable[[Var], Var]) -> S:
    return _replace(statement, {name: _map(v, function) for name, v in _values(statement, _BINDINGS).items()})


def map_bodies(statement: S, function: Callable[[tuple[S, ...]], Iterable[S]]) -> S:
    return _replace(statement, {name: tuple(function(v)) for name, v in _values(statement, _BODIES).items()})


def rewrite(body: Iterable[S], rule: Callable[[S], Iterable[S]]) -> tuple[S, ...]:
    """Replaces each statement by what `rule` makes of it, innermost first."""
    return tuple(new for old in body for new in rule(map_bodies(old, lambda inner: rewrite(inner, rule))))


def replace_statements(body: Iterable[S], replacements: Mapping[S, Iterable[S]]) -> tuple[S, ...]:
    """Swaps the given statements, none of which may lie inside another."""
    return rewrite(body, lambda old: replacements.get(old, [old]))


def substitute(body: Iterable[S], values: Mapping[Var, Expr]) -> tuple[S, ...]:
    return rewrite(body, lambda old: [map_expressions(old, lambda expr: arith.substitute(expr, values))])


def clone(body: Iterable[S], values: Mapping[Var, Expr] | None = None) -> tuple[S, ...]:
    """A copy that shares no statement and no bound variable with `body`, with `values` substituted."""
    body = tuple(body)
    fresh = {var: dataclasses.replace(var) for var in bound_within(body)}
    renamed = substitute(body, {**fresh, **(values or {})})
    return rewrite(renamed, lambda old: [dataclasses.replace(map_bound(old, fresh.__getitem__))])


def replace_buffers(
    body: tile.Body, buffers: Mapping[tile.Buffer, tile.Buffer], leading: tuple[Expr, ...] = ()
) -> tile.Body:
    """Swaps buffers in Tile IR. `leading` indexes the axes that the new ones have gained in front."""

    def in_expression(node: Expr) -> Expr:
        if isinstance(node, tile.Load) and node.buffer in buffers:
            return tile.Load(buffers[node.buffer], (*leading, *node.indices), dtype=node.dtype)
        return node

    def in_statement(old: tile.Statement) -> list[tile.Statement]:
        new = map_expressions(old, lambda expr: arith.transform(expr, in_expression))
        changes: dict[str, Any] = {
            name: tile.Region(buffers[v.buffer], (*leading, *v.origin), (1,) * len(leading) + v.extents)
            for name, v in _values(new, None).items()
            if isinstance(v, tile.Region) and v.buffer in buffers
        }
        if isinstance(new, tile.Store | tile.Atomic) and new.buffer in buffers:
            changes = {"buffer": buffers[new.buffer], "indices": (*leading, *new.indices)}
        if isinstance(new, tile.Reduce) and "source" in changes:
            changes["axis"] = new.axis + len(leading)
        return [_replace(new, changes)]

    return rewrite(body, in_statement)


# Replaces the variables that a launch passes, in a program and in the buffers that they describe.


def restated(program: tile.Program, values: Mapping[Var, Expr]) -> tile.Program:
    """The program with parameters, sizes or strides replaced. Only the last two may become a constant."""
    refined = {old: new for old, new in values.items() if isinstance(new, Var)}

    def each(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(arith.substitute(expr, values) for expr in exprs)

    tensors: dict[tile.Buffer, tile.Buffer] = {}
    for old in (*program.parameters, *buffers(program.body)):
        if isinstance(old, tile.Buffer) and old.scope == "global" and old not in tensors:
            tensors[old] = dataclasses.replace(
                old,
                shape=each(old.shape),
                strides=each(old.strides),
                address=old.address and refined.get(old.address, old.address),
                base=old.base and tensors[old.base],
            )
    # What has become a fact folds to true here. A launch checks facts as well.
    conditions = [(each([item.condition])[0], item.description) for item in program.requirements]
    x, y, z = each(program.grid)
    return dataclasses.replace(
        program,
        parameters=tuple(refined.get(p, p) if isinstance(p, Var) else tensors[p] for p in program.parameters),
        requirements=tuple(Requirement(*item) for item in conditions if item[0] != arith.TRUE),
        grid=(x, y, z),
        body=replace_buffers(substitute(program.body, values), tensors),
    )


def buffers(body: tile.Body) -> Iterator[tile.Buffer]:
    """Each use of a buffer, at any depth."""
    for statement in statements(body):
        parts = [node for expr in expressions(statement) for node in expr.walk()]
        for part in (statement, *vars(statement).values(), *parts):
            if isinstance(part, tile.Store | tile.Atomic | tile.Region | tile.Load):
                yield part.buffer
