"""Lowering of `Parallel` loops: which thread runs which iterations."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group
from gemmsmith.compiler.analysis.transfers import (
    async_copy_refusal,
    async_copy_size,
    crossings,
    memory_accesses,
    run_of,
)
from gemmsmith.compiler.desugar import indices_in
from gemmsmith.compiler.layouts.inference import LoopPlan
from gemmsmith.compiler.lowering import memory
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.iterations import BATCH, Batch
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, machine, tile, walk
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.ir.facts import facts, is_multiple, loop_var

# Deals a box of elements out to threads in vectors, in an order that spreads them over the banks.

# Where a thread's next vector starts, and whether it has one.
Place = tuple[tuple[Expr, ...], Expr]


class ThreadTiling(NamedTuple):
    """A division of a box among threads, in which neighbouring threads take neighbouring vectors."""

    extents: Sequence[Expr]
    # The axis that vectors lie along, and the elements in one.
    axis: int
    vector: int
    # If shared memory runs along this other axis, a warp takes 8 vectors of each of 4 steps along it.
    across: int | None = None


def volume(extents: Sequence[Expr]) -> Expr:
    return reduce(arith.mul, extents, arith.const(1))


def deal(
    context: LoweringContext,
    group: Group,
    box: ThreadTiling,
    at_once: int,
    visit: Callable[[Sequence[Place]], None],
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


def _digits(box: ThreadTiling, counts: Sequence[Expr]) -> list[tuple[int, Expr, int]]:
    """Those of a vector's number, least significant first: an axis, a size and a weight."""
    _, axis, vector, across = box
    digits = [(axis, counts[axis], vector)]
    if across is not None and is_multiple(counts[axis], 8):
        digits = [(axis, arith.const(8), vector), (across, counts[across], 1)]
        digits.append((axis, arith.floordiv(counts[axis], 8), 8 * vector))
    dealt = {at for at, _, _ in digits}
    return digits + [(at, counts[at], 1) for at in reversed(range(len(counts))) if at not in dealt]


# Shares the iterations of a `Parallel` loop out among the threads.

# The vectors that a thread moves in one trip of a long loop.
VECTORS_A_TRIP = 4

# The loop's variables in a slot, and the slot's number.
_Slot = tuple[dict[Var, Expr], int]


def lower_parallel(context: LoweringContext, loop: tile.Parallel) -> None:
    group = context.groups.working(loop, "this loop")
    # Iterations that share a thread's own variables must run one after another.
    in_step = all(buffer.scope != "local" for buffer in effects.written(loop.body))
    if (plan := context.fragments.loops.get(loop)) is not None:
        _over_slots(context, loop, plan, group, in_step)
    else:
        _over_memory(context, loop, group, in_step)


def lower_async_copy(context: LoweringContext, copy: tile.AsyncCopy) -> None:
    if (reason := async_copy_refusal(copy.source, copy.destination)) is not None:
        raise CompileError(
            f"`async_copy` cannot make this copy: {reason}", copy.location, remedy="use `T.copy`"
        )
    source, destination = (evaluate_region(context, region) for region in (copy.source, copy.destination))
    size = async_copy_size(source, destination) or 0
    item = source.buffer.dtype.itemsize

    def issue(places: Sequence[Place]) -> None:
        for position, exists in places:
            position = position[: len(source.shape)]
            indices = indices_in(source, position)
            inside, length = memory.in_bounds(context, source.buffer, indices), arith.const(size)
            if not is_multiple(source.buffer.shape[-1], size // item):
                left = arith.minimum(arith.sub(source.buffer.shape[-1], indices[-1]), size // item)
                length = arith.mul(arith.cast(left, dtypes.int32), item)
            target = context.storage.address(destination.buffer, indices_in(destination, position))
            address = context.storage.address(source.buffer, indices)
            with context.only_if(exists):
                context.emit(machine.CopyAsync, target, address, size, arith.select(inside, length, 0))

    extents = [arith.const(extent) for extent in source.shape or (1,)]
    group = context.groups.working(copy, "this copy")
    deal(context, group, ThreadTiling(extents, len(extents) - 1, size // item), BATCH, issue)


def evaluate(context: LoweringContext, expr: Expr) -> Expr:
    return Batch.single(context).evaluate(expr)[0]


def evaluate_region(context: LoweringContext, region: tile.Region) -> tile.Region:
    return dataclasses.replace(region, origin=tuple(evaluate(context, start) for start in region.origin))


def _over_slots(
    context: LoweringContext, loop: tile.Parallel, plan: LoopPlan, group: Group, in_step: bool
) -> None:
    layout, rank = plan.layout, context.rank(group)
    offset, first_copy = layout.offset(rank), layout.is_first_copy(rank)
    has_work = arith.lt(rank, layout.threads)
    if all(buffer.scope != "fragment" for buffer in effects.written(loop.body)):
        has_work, first_copy = arith.all_of([has_work, first_copy]), arith.TRUE
    # Slots that the same threads hold share one test, and run in step.
    tests: dict[bytes, Expr] = {}
    places: dict[Expr, list[_Slot]] = defaultdict(list)
    for number, slot in enumerate(layout.slots):
        index = [arith.add(start, step) for start, step in zip(offset, slot, strict=True)]
        if (holders := layout.held[number].tobytes()) not in tests:
            tests[holders] = layout.holds(number, offset)
        pairs = zip(loop.vars, plan.axes, strict=True)
        places[tests[holders]].append(
            ({var: arith.const(0) if axis is None else index[axis] for var, axis in pairs}, number)
        )
    whole_warps = group.is_made_of(WARP) and layout.threads % WARP == 0 and not layout.is_replicated
    whole_warps = whole_warps and _stores_by_lane(context, loop)
    # A loop inside is shared by all the slots, so that what it loads serves each of them.
    size = 1 if not in_step else len(layout.slots) if walk.find(loop.body, tile.For) else BATCH
    with context.only_if(has_work):
        for held, members in places.items():
            outer = dataclasses.replace(
                Batch.single(context),
                plan=plan,
                writes_memory=first_copy,
                whole_warps=whole_warps and held == arith.TRUE,
            )
            with context.only_if(held):
                for chunk in _chunks(members, size):
                    outer.branch([values for values, _ in chunk], [slot for _, slot in chunk]).run(loop.body)


def _stores_by_lane(context: LoweringContext, loop: tile.Parallel) -> bool:
    """Whether the indices of stores to memory differ between threads only through the loop's variables."""
    group, zeros = context.groups[loop], {var: arith.const(0) for var in loop.vars}
    indices = [index for region, writes in memory_accesses(loop) if writes for index in region.origin]
    gathers = (load for index in indices for load in effects.loads(index))
    if any(var in zeros for load in gathers for var in arith.variables(load)):
        return False
    return all(context.groups.is_uniform(arith.substitute(index, zeros), group) for index in indices)


def _chunks(items: list[_Slot], size: int) -> Iterator[list[_Slot]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _over_memory(context: LoweringContext, loop: tile.Parallel, group: Group, in_step: bool) -> None:
    extents = [arith.maximum(evaluate(context, extent), 0) for extent in loop.extents] or [arith.const(1)]
    axis, vector = run_of(loop)
    total = facts(volume(extents)).high
    while vector > 1 and not (
        in_step and is_multiple(extents[axis], vector) and 2 * total > vector * group.size
    ):
        vector //= 2

    def run(places: Sequence[Place]) -> None:
        for exists, members in itertools.groupby(places, key=lambda place: place[1]):
            values: list[dict[Var, Expr]] = []
            for position, _ in members:
                for step in range(vector):
                    index = [
                        arith.add(start, step) if at == axis else start for at, start in enumerate(position)
                    ]
                    values.append({var: arith.cast(index[at], var.dtype) for at, var in enumerate(loop.vars)})
            with context.only_if(exists):
                Batch.single(context).branch(values).run(loop.body)

    at_once = max(VECTORS_A_TRIP, 16 // vector) if in_step else 1
    across = next((other for other in crossings(loop).values() if other != axis), None)
    deal(context, group, ThreadTiling(extents, axis, vector, across), at_once, run)
