"""Deals a box of elements out to threads in vectors, in an order that spreads them over the banks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from gemmsmith.compiler.analysis.groups import Group
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.ir import arith, machine
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import is_multiple, loop_var

# Where a thread's next vector starts, and whether it has one.
Place = tuple[tuple[Expr, ...], Expr]


class Box(NamedTuple):
    """Neighbouring threads take neighbouring vectors."""

    extents: Sequence[Expr]
    # The axis that vectors lie along, and the elements in one.
    axis: int
    vector: int
    # If shared memory runs along this other axis, a warp takes 8 vectors of each of 4 steps along it.
    across: int | None = None


def volume(extents: Sequence[Expr]) -> Expr:
    return reduce(arith.mul, extents, arith.const(1))


def deal(
    context: Context, group: Group, box: Box, at_once: int, visit: Callable[[Sequence[Place]], None]
) -> None:
    """Calls `visit` with up to `at_once` of a thread's vectors at a time, in a loop if there are many."""
    counts = [arith.floordiv(n, box.vector) if at == box.axis else n for at, n in enumerate(box.extents)]
    digits, total, rank = _digits(box, counts), volume(counts), context.rank(group)

    def place(turn: Expr) -> Place:
        number = flat = arith.add(arith.mul(turn, group.size), rank)
        position = [arith.const(0)] * len(counts)
        for count, (at, size, weight) in enumerate(digits, 1):
            digit = number if count == len(digits) else arith.mod(number, size)
            position[at] = arith.add(position[at], arith.mul(digit, weight))
            number = arith.floordiv(number, size)
        return tuple(position), arith.lt(flat, total)

    turns = arith.ceildiv(total, group.size)
    known = arith.constant(turns)
    if known is not None and known <= 4 * at_once:
        for start in range(0, known, at_once):
            visit([place(arith.const(turn)) for turn in range(start, min(start + at_once, known))])
        return
    bounds = arith.const(0, turns.dtype), turns, arith.const(at_once, turns.dtype)
    first = loop_var("turn", *bounds)
    with context.nested() as body:
        visit([place(arith.add(first, step)) for step in range(at_once)])
    context.emit(machine.For, first, *bounds, tuple(body), False)


def _digits(box: Box, counts: Sequence[Expr]) -> list[tuple[int, Expr, int]]:
    """Those of a vector's number, least significant first: an axis, a size and a weight."""
    _, axis, vector, across = box
    digits = [(axis, counts[axis], vector)]
    if across is not None and is_multiple(counts[axis], 8):
        digits = [(axis, arith.const(8), vector), (across, counts[across], 1)]
        digits.append((axis, arith.floordiv(counts[axis], 8), 8 * vector))
    dealt = {at for at, _, _ in digits}
    return digits + [(at, counts[at], 1) for at in reversed(range(len(counts))) if at not in dealt]
