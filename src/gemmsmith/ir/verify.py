"""The verifier: checks the rules of either IR that a faulty pass would otherwise break silently."""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr, Var

_Statement = tile.Statement | machine.Statement
_LOOPS = (tile.For, tile.Loop, machine.For, machine.Loop)
_JUMPS = (tile.Break, tile.Continue, machine.Break, machine.Continue)


def verify_program(program: tile.Program) -> None:
    visible = {program.thread, *program.block, program.cluster_rank, *launch_variables(program)}
    _verify(program.body, visible, in_loop=False)


def verify_kernel(kernel: machine.Kernel) -> None:
    _verify(kernel.body, {*kernel.hardware_variables, *kernel.signature.parameters}, in_loop=False)


def launch_variables(program: tile.Program) -> tuple[Var, ...]:
    """The addresses, sizes, strides and scalars that a launch passes, in order."""
    parts: list[Expr] = []
    for parameter in program.parameters:
        if isinstance(parameter, Var):
            parts.append(parameter)
        elif parameter.address is not None:
            parts += [parameter.address, *parameter.shape, *parameter.strides]
    return tuple(dict.fromkeys(var for part in parts for var in arith.variables(part)))


def _verify(body: Iterable[_Statement], outer: set[Var], in_loop: bool) -> None:
    visible = set(outer)
    for statement in body:
        fault = _fault(statement, visible, in_loop)
        if fault is not None:
            raise CompileError(fault, statement.location)
        inner_bodies = walk.bodies(statement)
        if not inner_bodies:
            visible.update(walk.bound(statement))
        for inner in inner_bodies:
            _verify(inner, {*visible, *walk.bound(statement)}, in_loop or isinstance(statement, _LOOPS))


def _fault(statement: _Statement, visible: set[Var], in_loop: bool) -> str | None:
    for expr in walk.expressions(statement):
        for var in arith.variables(expr):
            if var not in visible:
                return f"`{var.name}` has no value here: nothing passes it, or its scope has ended"
    match statement:
        case tile.Let(var, value) | machine.Let(var, value) if var.dtype is not value.dtype:
            return f"`{var.name}` is {var.dtype} but is given {value.dtype}"
        case tile.Store(buffer, indices, value) if value.dtype is not buffer.dtype or len(indices) != len(
            buffer.shape
        ):
            return f"the store does not fit the type or the axes of `{buffer.name}`"
        case machine.Assign(target, value) if target.file.dtype is not value.dtype:
            return f"`{target.file.name}` holds {target.file.dtype} but is given {value.dtype}"
        case tile.If(condition) | machine.If(condition) if condition.dtype is not dtypes.bool_:
            return f"a condition is {condition.dtype}, not bool"
    return (
        "`break` or `continue` is outside a loop" if isinstance(statement, _JUMPS) and not in_loop else None
    )
