"""The checking pass: refuses tile operations that have no meaning, or none on this target."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from gemmsmith.compiler import blackwell, products
from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Groups
from gemmsmith.compiler.lowering import tma
from gemmsmith.compiler.simplify import trips
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP, Target
from gemmsmith.ir import arith, linear, tile, walk
from gemmsmith.ir.expr import Expr, Var

_TILE_OPERATIONS = (
    tile.Parallel,
    tile.Copy,
    tile.AsyncCopy,
    tile.TmaCopy,
    tile.CopyScales,
    tile.Gemm,
    tile.Reduce,
)


def check_operations(program: tile.Program, target: Target) -> None:
    if program.cluster != (1, 1, 1) and not target.has_tma:
        raise CompileError(
            f"{target.name} has no clusters", program.location, remedy="use `T.Kernel`, or compile for sm_90a"
        )
    _check_pairs(program)
    blackwell.check(program, target)
    operations = walk.find(program.body, *_TILE_OPERATIONS)
    loaded: set[Var] = set()
    for let in walk.find(program.body, tile.Let):
        if effects.is_loaded(let.value, loaded):
            loaded.add(let.var)
    for operation in operations:
        if isinstance(operation, tile.Gemm) and not blackwell.is_tensor_product(operation):
            products.check(operation)
        elif isinstance(operation, tile.TmaCopy):
            tma.check(operation, target, loaded)
    # One elected thread makes this arrival for all.
    arrivals = [s for s in walk.find(program.body, tile.AsyncArrive) if s.work == "tcgen05"]
    _check_agreement(program, [*operations, *arrivals])
    _check_lanes(program)


def _check_lanes(program: tile.Program) -> None:
    """A shuffle or a vote waits for every lane of its mask."""
    exchanges = [s for s in walk.statements(program.body) if isinstance(s, tile.Shuffle | tile.Vote)]
    if not exchanges:
        return
    groups = Groups(program)
    for exchange in (exchange for exchange in exchanges if exchange in groups):
        members = groups[exchange].members
        for first in {thread - thread % WARP for thread in members}:
            named = {first + lane for lane in range(WARP) if exchange.mask >> lane & 1}
            if not named & groups.block.members <= members:
                raise CompileError(
                    f"this needs every lane of the mask {exchange.mask:#x}, but {groups[exchange]} reach it",
                    exchange.location,
                    remedy="move it out of the condition, or name the lanes that are here with `mask=`",
                )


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


# Refuses a loop that is certain to run off the end of a buffer. Only global memory gives that a meaning.


def check_indices(program: tile.Program) -> None:
    _check_ranges(program.body, {}, {})


def _check_ranges(body: tile.Body, ranges: Mapping[Var, range], outer: Mapping[Var, Expr]) -> None:
    """`ranges` has the loops of which every iteration reaches `body`, and `outer` the names of their sums."""
    names = dict(outer)
    for statement in body:
        for region in _certain_accesses(statement) if ranges else ():
            for axis, start in enumerate(region.origin):
                _check_axis(statement, region, axis, arith.substitute(start, names), ranges)
        if (
            isinstance(statement, tile.Let)
            and ranges
            and set(arith.variables(statement.value)) <= {*ranges, *names}
        ):
            names[statement.var] = arith.substitute(statement.value, names)
        inner: dict[Var, range] = {}
        if (own := _loop_ranges(statement)) is not None:
            inner = {**ranges, **own}
        for nested in walk.bodies(statement):
            _check_ranges(nested, inner, names)


def _loop_ranges(statement: tile.Statement) -> dict[Var, range] | None:
    """Those of a loop that is sure to run, and to run to its end."""
    if isinstance(statement, tile.Parallel):
        own = {
            var: range(arith.constant(n) or 0)
            for var, n in zip(statement.vars, statement.extents, strict=True)
        }
    elif isinstance(statement, tile.For):
        own = {statement.var: trips(statement) or range(0)}
    else:
        return None
    may_end_early = walk.find(statement.body, tile.Break, tile.Continue, tile.Trap)
    return own if all(own.values()) and not may_end_early else None


def _certain_accesses(statement: tile.Statement) -> Iterator[tile.Region]:
    regions = [
        r for r, _ in effects.own_accesses(statement) if r.buffer.scope in ("shared", "fragment", "local")
    ]
    if regions and not any(map(effects.has_guard, walk.expressions(statement))):
        yield from regions


def _check_axis(
    statement: tile.Statement, region: tile.Region, axis: int, start: Expr, ranges: Mapping[Var, range]
) -> None:
    terms, low = linear.linear(start)
    high = low + region.extents[axis] - 1
    for atom, weight in terms.items():
        if not isinstance(atom, Var) or atom not in ranges:
            return
        ends = weight * ranges[atom][0], weight * ranges[atom][-1]
        low, high = low + min(ends), high + max(ends)
    buffer = region.buffer
    if low < 0 or high >= buffer.extents[axis]:
        raise CompileError(
            f"this loop reaches outside `{buffer.name}`, whose shape is {buffer.extents}: the index of axis "
            f"{axis} runs from {low} to {high}",
            statement.location,
            notes=[("it is allocated here", buffer.location)],
            remedy="shorten the loop, or guard the access with `if`",
        )
