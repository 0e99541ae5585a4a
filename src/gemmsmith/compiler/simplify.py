"""The simplifying pass: exposes how indices depend on the thread, and constant indices of registers.

Integers computed from the thread or from a `Parallel` variable are inlined. Others stay where the author put
them, so that a division is not repeated inside a loop, but gain whatever is now known about their range.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from gemmsmith.compiler.analysis import effects
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import facts, loop_var

UNROLL_LIMIT = 256


def simplify(program: tile.Program) -> tile.Program:
    """No statement of the result appears twice in it."""
    body = _simplify(program.body, {}, {program.thread})
    return dataclasses.replace(program, body=tuple(body))


def refined(var: Var, value: Expr) -> Var:
    """A new variable to bind `value` to, with the facts of both."""
    if not var.dtype.is_integer:
        return dataclasses.replace(var)
    old, new = facts(var), facts(value)
    multiple = math.lcm(old.multiple or 1, new.multiple or 1)
    return Var(var.name, max(old.low, new.low), min(old.high, new.high), multiple, dtype=var.dtype)


def trips(loop: tile.For) -> range | None:
    """The values that the loop's variable takes, if they are known."""
    start, stop, step = map(arith.constant, (loop.start, loop.stop, loop.step))
    return None if start is None or stop is None or not step else range(start, stop, step)


def _simplify(body: tile.Body, outer: dict[Var, Expr], per_thread: set[Var]) -> Iterator[tile.Statement]:
    values = dict(outer)
    for old in body:
        statement = walk.map_expressions(_shortened(old), lambda expr: arith.substitute(expr, values))
        match statement:
            case tile.Let(var, value) if _is_inlined(value, per_thread):
                values[var] = value
            case tile.If(Const(holds), then, otherwise):
                yield from _simplify(then if holds else otherwise, values, per_thread)
            case tile.For() if (steps := steps_to_unroll(statement)) is not None:
                for step in steps:
                    values[statement.var] = arith.const(step, statement.var.dtype)
                    yield from _simplify(statement.body, values, per_thread)
            case _:
                fresh = {var: _rebound(statement, var) for var in walk.bound(statement)}
                values.update(fresh)
                if isinstance(statement, tile.Parallel | tile.Teams):
                    per_thread.update(fresh.values())
                statement = dataclasses.replace(walk.map_bound(statement, fresh.__getitem__))
                yield walk.map_bodies(statement, lambda inner: _simplify(inner, values, per_thread))


def _shortened(loop: tile.Statement) -> tile.Statement:
    """A loop over fragments that is all under `if i < n` stops at `n`, so it can take that part's layout."""
    match loop:
        case tile.Parallel(variables, extents, (tile.If(Op("lt", (var, Const() as stop)), body, ()),)) if (
            stop.value > 0
            and any(own is var for own in variables)
            and any(buffer.scope == "fragment" for buffer in effects.buffers(body))
        ):
            pairs = zip(variables, extents, strict=True)
            limits = tuple(arith.minimum(extent, stop) if own is var else extent for own, extent in pairs)
            return dataclasses.replace(loop, extents=limits, body=body)
    return loop


def _rebound(statement: tile.Statement, var: Var) -> Var:
    if isinstance(statement, tile.Let):
        return refined(var, statement.value)
    if isinstance(statement, tile.For):
        return refined(var, loop_var(var.name, statement.start, statement.stop, statement.step))
    return dataclasses.replace(var)


def _is_inlined(value: Expr, per_thread: set[Var]) -> bool:
    if isinstance(value, Const | Var):
        return True
    if any(node.dtype.is_float or isinstance(node, tile.Load) for node in value.walk()):
        return False
    return not per_thread.isdisjoint(arith.variables(value))


def steps_to_unroll(loop: tile.For) -> range | None:
    """Registers cannot be indexed at run time, so a loop whose variable indexes a fragment is unrolled."""
    steps = trips(loop)
    if steps is None or len(steps) > UNROLL_LIMIT:
        return None
    derived = {loop.var}
    indexes_fragment = not steps
    for statement in walk.statements(loop.body):
        if isinstance(statement, tile.Break | tile.Continue):
            return None
        if isinstance(statement, tile.Let) and not derived.isdisjoint(arith.variables(statement.value)):
            derived.add(statement.var)
        for region, _ in effects.own_accesses(statement):
            if region.buffer.scope == "fragment":
                indexes_fragment |= any(var in derived for i in region.origin for var in arith.variables(i))
    return steps if indexes_fragment else None
