"""Gives each use of a parameter the value that it has in the entry at hand, in a kernel that takes a list."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.loops import evaluate
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.signature import PARAMETER_BYTES, Signature


def lower_enter(context: Context, enter: tile.Enter) -> None:
    """Only marks the place. Which parameters are needed is known once the rest has been lowered."""
    if context.entry is None:
        raise CompileError("this kernel takes no list", enter.location, remedy="call `take_list` first")
    context.emit(machine.Let, context.entry, evaluate(context, enter.entry))


def read_entries(context: Context, signature: Signature) -> machine.Body:
    """The kernel's body, with the parameters read anew at each mark."""
    if context.entry is None:
        return tuple(context.body)
    if signature.capacity * signature.entry_bytes > PARAMETER_BYTES:
        raise CompileError(
            f"{signature.capacity} entries of {signature.entry_bytes} bytes are more than the "
            f"{PARAMETER_BYTES} bytes of parameters that a launch takes",
            context.program.location,
            remedy="allow fewer entries",
        )
    body = _with_reads(context.body, context.entry, signature.parameters)
    return walk.substitute(body, {context.entry: arith.const(0)})


def _with_reads(
    body: Sequence[machine.Statement], mark: Var, parameters: Sequence[Var]
) -> Iterator[machine.Statement]:
    for place, statement in enumerate(body):
        if isinstance(statement, machine.Let) and statement.var is mark:
            yield from _entered(statement, body[place + 1 :], parameters)
            return
        yield walk.map_bodies(statement, lambda inner: _with_reads(inner, mark, parameters))


def _entered(
    mark: machine.Let, rest: Sequence[machine.Statement], parameters: Sequence[Var]
) -> Iterator[machine.Statement]:
    used: set[Var] = set()
    for statement in walk.statements(rest):
        # Earlier passes take a parameter for a constant, and could move its use from one entry to the other.
        if mark.var in walk.bound(statement):
            raise CompileError(
                "an entry is entered inside another", statement.location, remedy="end the first one before"
            )
        used.update(var for expr in walk.expressions(statement) for var in arith.variables(expr))
    entry = dataclasses.replace(mark.var)
    values: dict[Var, Expr] = {mark.var: entry}
    yield dataclasses.replace(mark, var=entry)
    for position, parameter in enumerate(parameters):
        if parameter in used:
            values[parameter] = own = dataclasses.replace(parameter)
            yield machine.ReadParameter(own, position, entry, location=mark.location)
    yield from walk.substitute(rest, values)
