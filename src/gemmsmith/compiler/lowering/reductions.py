"""Lowering of reductions: within each thread, then across lanes, then across warps."""

from __future__ import annotations

from functools import reduce

from gemmsmith.compiler.analysis.groups import Group
from gemmsmith.compiler.desugar import FOLDS, identity
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.memory import register
from gemmsmith.core import dtypes
from gemmsmith.core.targets import WARP
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Expr, Var

# A digit of the thread's rank along the folded axis: its size, and the distance between threads.
_Span = tuple[int, int]


def lower_reduce(context: LoweringContext, statement: tile.Reduce) -> None:
    """Every thread that holds a result computes it in the same order, so all copies have the same bits."""
    group = context.groups.working(statement, "this reduction")
    operator, rank = FOLDS[statement.operator], context.rank(group)
    layout = context.fragments.layouts[statement.source.buffer]
    results = context.storage.file(statement.destination.buffer)
    _fold_in_thread(context, statement, rank)
    far: list[_Span] = []
    for digit, stride in layout.strided_digits():
        if digit.axis != statement.axis or digit.size == 1:
            continue
        size = digit.size
        while group.is_made_of(WARP) and size % 2 == 0 and WARP % (2 * stride) == 0:
            _fold_across_lanes(context, results, operator, stride)
            size, stride = size // 2, stride * 2
        if size > 1:
            far.append((size, stride))
    if far:
        _fold_through_memory(context, group, results, operator, far, layout.threads)


def _fold_in_thread(context: LoweringContext, statement: tile.Reduce, rank: Expr) -> None:
    source, destination = statement.source.buffer, statement.destination.buffer
    layout, folded = context.fragments.layouts[source], context.fragments.layouts[destination]
    terms, results = context.storage.file(source), context.storage.file(destination)
    operator, axis, offset = FOLDS[statement.operator], statement.axis, layout.offset(rank)
    for number in range(results.size):
        context.emit(machine.Assign, register(results, number), identity(operator, results.dtype))
    with context.only_if(arith.lt(rank, layout.threads)):
        for number, slot in enumerate(layout.slots):
            total = register(results, folded.slot_numbers[slot[:axis] + slot[axis + 1 :]])
            with context.only_if(layout.holds(number, offset)):
                context.emit(machine.Assign, total, arith.apply(operator, total, register(terms, number)))


def _fold_across_lanes(
    context: LoweringContext, results: machine.RegisterFile, operator: str, distance: int
) -> None:
    def exchange(value: Expr) -> Var:
        other = Var("other", dtype=value.dtype)
        context.emit(machine.Shuffle, other, value, "bfly", arith.const(distance))
        return other

    for number in range(results.size):
        own = register(results, number)
        other: Expr
        if own.dtype.itemsize == 4:
            other = exchange(own)
        else:
            bits = arith.bitcast(own, dtypes.uint64)
            low, high = (exchange(arith.cast(arith.apply("shr", bits, n), dtypes.uint32)) for n in (0, 32))
            upper = arith.apply("shl", arith.cast(high, dtypes.uint64), 32)
            other = arith.bitcast(arith.apply("or", upper, arith.cast(low, dtypes.uint64)), own.dtype)
        context.emit(machine.Assign, own, arith.apply(operator, own, other))


def _fold_through_memory(
    context: LoweringContext,
    group: Group,
    results: machine.RegisterFile,
    operator: str,
    spans: list[_Span],
    threads: int,
) -> None:
    item, rank = results.dtype.itemsize, context.rank(group)
    width = group.teams[-1][-1] + 1 - group.first
    scratch = context.scratch(group, results.size * width * item)

    def cell(number: int, thread: Expr) -> Expr:
        return arith.add(scratch, arith.mul(arith.add(thread, number * width), item))

    own = first = arith.add(arith.sub(context.thread, arith.add(group.first, context.place(group))), rank)
    steps = [0]
    for size, stride in spans:
        first = arith.sub(first, arith.mul(arith.mod(arith.floordiv(rank, stride), size), stride))
        steps = [step + place * stride for place in range(size) for step in steps]
    # The first barrier keeps an earlier reduction's readers from seeing these writes.
    context.synchronise(group)
    for number in range(results.size):
        context.emit(machine.Store, "shared", cell(number, own), (register(results, number),))
    context.synchronise(group)
    with context.only_if(arith.lt(rank, threads)):
        for number in range(results.size):
            parts: list[Expr] = []
            for step in steps:
                parts.append(Var("part", dtype=results.dtype))
                context.emit(machine.Load, "shared", (parts[-1],), cell(number, arith.add(first, step)))
            total = reduce(lambda a, b: arith.apply(operator, a, b), parts)
            context.emit(machine.Assign, register(results, number), total)
