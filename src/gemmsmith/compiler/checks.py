"""Refuses the tile operations that have no meaning, or none on this target, before any pass rewrites them."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.compiler import products
from gemmsmith.compiler.analysis.groups import Groups
from gemmsmith.compiler.blackwell import checks as blackwell
from gemmsmith.compiler.lowering import tma
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, tile, walk

_TILE_OPERATIONS = (tile.Parallel, tile.Copy, tile.AsyncCopy, tile.TmaCopy, tile.Gemm, tile.Reduce)


def check_operations(program: tile.Program, target: Target) -> None:
    if program.cluster != (1, 1, 1) and not target.has_tma:
        raise CompileError(
            f"{target.name} has no clusters", program.location, remedy="use `T.Kernel`, or compile for sm_90a"
        )
    blackwell.check(program, target)
    operations = [s for s in walk.statements(program.body) if isinstance(s, _TILE_OPERATIONS)]
    for operation in operations:
        if isinstance(operation, tile.Gemm) and not blackwell.is_tensor_product(operation):
            products.check(operation)
        elif isinstance(operation, tile.TmaCopy):
            tma.check(operation, target)
    _check_agreement(program, operations)


def _check_agreement(program: tile.Program, operations: Sequence[tile.Statement]) -> None:
    """Threads that share an operation out would each do their part of a different one."""
    suspects = [
        (operation, expr)
        for operation in operations
        for expr in walk.expressions(operation)
        if program.thread in arith.variables(expr)
    ]
    if not suspects:
        return
    groups = Groups(program)
    for operation, expr in suspects:
        if operation in groups and groups.surely_differs(expr, groups[operation]):
            raise CompileError(
                f"{groups[operation]} share this operation, but an index, extent or condition of it differs "
                "between them",
                operation.location,
                remedy="put it inside `T.teams`, so that each team runs one of its own",
            )
