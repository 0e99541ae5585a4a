"""Effect analysis: which buffers a statement reads and writes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.expr import Expr, Op, Var


class BufferAccess(NamedTuple):
    """An access to a region of a buffer. A single element is a region whose extents are all one."""

    region: tile.Region
    writes: bool

    @property
    def storage(self) -> tile.Buffer:
        return self.region.buffer.storage


def element(buffer: tile.Buffer, indices: tuple[Expr, ...]) -> tile.Region:
    return tile.Region(buffer, indices, (1,) * len(indices))


def whole(buffer: tile.Buffer) -> tile.Region:
    return tile.Region(buffer, (arith.const(0),) * len(buffer.shape), buffer.extents)


def loads(expr: Expr) -> list[tile.Load]:
    return [node for node in expr.walk() if isinstance(node, tile.Load)]


def is_loaded(expr: Expr, loaded: set[Var]) -> bool:
    """Whether a value depends on what a tensor holds, given that the variables `loaded` do."""
    return any(
        node.buffer.scope == "global"
        if isinstance(node, tile.Load)
        else isinstance(node, Var) and node in loaded
        for node in expr.walk()
    )


def guard(expr: Expr, position: int) -> bool | None:
    """What the first operand must be for the one at `position` to be read, or None if it always is."""
    if not isinstance(expr, Op) or position == 0:
        return None
    if expr.operator == "select":
        return position == 1
    return expr.operator == "and" if expr.operator in ("and", "or") and expr.dtype is dtypes.bool_ else None


def has_guard(expr: Expr) -> bool:
    """Whether some part of it is read only under a condition."""
    return any(guard(node, 1) is not None for node in expr.walk())


def own_accesses(statement: tile.Statement) -> Iterator[BufferAccess]:
    """Those of the statement itself, reads first. Operations on a barrier are not accesses."""
    for expr in walk.expressions(statement):
        for load in loads(expr):
            if load.buffer.scope != "barrier":
                yield BufferAccess(element(load.buffer, load.indices), writes=False)
    match statement:
        case tile.Store(buffer, indices):
            yield BufferAccess(element(buffer, indices), writes=True)
        case tile.Atomic(operator, buffer, indices):
            if operator != "store":
                yield BufferAccess(element(buffer, indices), writes=False)
            if operator != "load":
                yield BufferAccess(element(buffer, indices), writes=True)
        case tile.Copy() | tile.AsyncCopy() | tile.TmaCopy() | tile.CopyScales():
            yield BufferAccess(statement.source, writes=False)
            yield BufferAccess(statement.destination, writes=True)
        case tile.Gemm(a, b, c):
            for operand in (a, b, *statement.scales):
                yield BufferAccess(operand, writes=False)
            if statement.clear != arith.TRUE:
                yield BufferAccess(c, writes=False)
            yield BufferAccess(c, writes=True)
        case tile.Reduce(_, source, destination):
            yield BufferAccess(source, writes=False)
            if not statement.clear:
                yield BufferAccess(destination, writes=False)
            yield BufferAccess(destination, writes=True)


def accesses(body: Iterable[tile.Statement]) -> Iterator[BufferAccess]:
    """Those of every statement at any depth, in the order of the text."""
    for statement in walk.statements(body):
        yield from own_accesses(statement)


def read(body: Iterable[tile.Statement]) -> set[tile.Buffer]:
    """The buffers read, with each view counted as its `storage`."""
    return {access.storage for access in accesses(body) if not access.writes}


def written(body: Iterable[tile.Statement]) -> set[tile.Buffer]:
    return {access.storage for access in accesses(body) if access.writes}


def buffers(body: Iterable[tile.Statement]) -> list[tile.Buffer]:
    """Every buffer, view and barrier that is named, in the order of first use."""
    found: list[tile.Buffer] = []
    for statement in walk.statements(body):
        found += [access.region.buffer for access in own_accesses(statement)]
        found += [load.buffer for expr in walk.expressions(statement) for load in loads(expr)]
    return list(dict.fromkeys(found))


def barrier_of(statement: tile.Statement) -> tile.Load | None:
    """The barrier that the statement signals or waits at."""
    return getattr(statement, "barrier", None)


def signals(body: Iterable[tile.Statement]) -> dict[tile.Buffer, list[tile.Statement]]:
    """For each buffer of barriers, the statements that move its phases on."""
    found: dict[tile.Buffer, list[tile.Statement]] = defaultdict(list)
    for statement in walk.statements(body):
        barrier = barrier_of(statement)
        if barrier is not None and not isinstance(statement, tile.BarrierWait):
            found[barrier.buffer].append(statement)
    return found


def overwrites(statement: tile.Statement, buffer: tile.Buffer) -> bool:
    """Whether it is a copy that leaves nothing of what the buffer held."""
    is_copy = isinstance(statement, tile.Copy) and statement.destination == whole(buffer)
    return is_copy and buffer not in read([statement])


def runs_in_background(statement: tile.Statement) -> bool:
    if isinstance(statement, tile.Gemm):
        return statement.instruction != "auto"
    return isinstance(statement, tile.TmaCopy | tile.AsyncCopy | tile.CopyScales)


def awaits(statement: tile.Statement, work: tile.Statement) -> bool:
    """Whether earlier work in the background has let go of shared memory once `statement` has run."""
    match statement, work:
        case tile.Wait("wgmma", 0), tile.Gemm(instruction="wgmma"):
            return True
        case (tile.Wait("tma_store", 0), tile.TmaCopy()) | (tile.Wait("copy", 0), tile.AsyncCopy()):
            return True
        case tile.BarrierWait(barrier), tile.Gemm(barrier=signalled):
            return barrier == signalled
    return False
