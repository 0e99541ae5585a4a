"""The checking pass: refuses tile operations that have no meaning, or none on this target."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.compiler import blackwell as blackwell
from gemmsmith.compiler import products
from gemmsmith.compiler.analysis.groups import Groups
from gemmsmith.compiler.lowering import tma
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Var

_TILE_OPERATIONS = (tile.Parallel, tile.Copy, tile.AsyncCopy, tile.TmaCopy, tile.Gemm, tile.Reduce)


def check_operations(program: tile.Program, target: Target) -> None:
    if program.cluster != (1, 1, 1) and not target.has_tma:
        raise CompileError(
            f"{target.name} has no clusters", program.location, remedy="use `T.Kernel`, or compile for sm_90a"
        )
    _check_pairs(program)
    blackwell.check(program, target)
    operations = [s for s in walk.statements(program.body) if isinstance(s, _TILE_OPERATIONS)]
    for operation in operations:
        if isinstance(operation, tile.Gemm) and not blackwell.is_tensor_product(operation):
            products.check(operation)
        elif isinstance(operation, tile.TmaCopy):
            tma.check(operation, target)
    # One elected thread makes this arrival for all.
    arrivals = (s for s in walk.statements(program.body) if isinstance(s, tile.AsyncArrive))
    _check_agreement(program, [*operations, *(s for s in arrivals if s.work == "tcgen05")])


def _check_pairs(program: tile.Program) -> None:
    """Pairs are copied and computed with, but never summed up, and never turned into single numbers."""
    for statement in walk.statements(program.body):
        regions: tuple[tile.Region | tile.Atomic, ...] = ()
        match statement:
            case tile.Gemm(a, b, c):
                regions = a, b, c
            case tile.Reduce(_, source, destination) | tile.TmaCopy(source, destination, add=True):
                regions = source, destination
            case tile.Copy(source, destination) if not destination.buffer.dtype.is_pair:
                regions = (source,)
            case tile.Atomic():
                regions = (statement,)
        for buffer in (region.buffer for region in regions):
            if buffer.dtype.is_pair:
                raise CompileError(
                    f"this operation takes single numbers, and `{buffer.name}` holds {buffer.dtype}",
                    statement.location,
                    remedy="use `T.view` to see its memory as halves, or `T.extract` on each element",
                )


def _check_agreement(program: tile.Program, operations: Sequence[tile.Statement]) -> None:
    """Threads that share an operation out would each do their part of a different one."""
    own = _may_differ(program)
    suspects = [
        (operation, expr) for operation in operations for expr in _operands(operation) if _uses(expr, own)
    ]
    if not suspects:
        return
    groups = Groups(program)
    for operation, expr in suspects:
        # Where the threads are not together, lowering has a better message.
        if operation not in groups or not (group := groups[operation]).together:
            continue
        if not groups.is_uniform(expr, group):
            raise CompileError(
                f"{group} share this operation, but an index, extent, value or condition of it "
                f"{'differs' if groups.surely_differs(expr, group) else 'may differ'} between them",
                operation.location,
                remedy="put it inside `T.teams`, so that each team runs one of its own; or let each thread "
                "loop over the elements with `T.serial`; or pass one thread's value through shared memory",
            )


def _operands(operation: tile.Statement) -> list[Expr]:
    exprs = walk.expressions(operation)
    if isinstance(operation, tile.Parallel) and operation.is_operation:
        first = {var: arith.const(0, var.dtype) for var in operation.vars}
        body = walk.statements(walk.substitute(operation.body, first))
        exprs += [expr for statement in body for expr in walk.expressions(statement)]
    return exprs


def _may_differ(program: tile.Program) -> set[Var]:
    """A quick and generous guess at the variables that hold a thread's own values."""
    own = {program.thread}
    for statement in walk.statements(program.body):
        if isinstance(statement, tile.Atomic | tile.Teams) or any(
            _uses(expr, own) for expr in (walk.expressions(statement) if walk.bound(statement) else ())
        ):
            own.update(walk.bound(statement))
    return own


def _uses(expr: Expr, own: set[Var]) -> bool:
    return any(
        node in own
        if isinstance(node, Var)
        else isinstance(node, tile.Load) and node.buffer.scope in ("local", "fragment")
        for node in expr.walk()
    )
