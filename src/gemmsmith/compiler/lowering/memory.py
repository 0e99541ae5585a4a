"""Loads and stores the elements of several iterations at once, as vectors where they lie side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gemmsmith.compiler.analysis.vectors import aligned_length, contiguous_axis
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.registers import as_words, register
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, linear, machine, tile
from gemmsmith.ir.expr import Const, Expr, Var
from gemmsmith.ir.facts import fits, is_multiple, term_facts


class Element(NamedTuple):
    indices: tuple[Expr, ...]
    # Where this is false the element is left alone, and reads as zero.
    wanted: Expr = arith.TRUE


def load(context: Context, buffer: tile.Buffer, elements: Sequence[Element]) -> list[Expr]:
    distinct = list(dict.fromkeys(elements))
    values = [value for run in _runs(buffer, distinct) for value in _load_run(context, buffer, run)]
    found = dict(zip(distinct, values, strict=True))
    return [found[element] for element in elements]


def store(context: Context, buffer: tile.Buffer, elements: Sequence[Element], values: Sequence[Expr]) -> None:
    done = 0
    for run in _runs(buffer, elements):
        _store_run(context, buffer, run, values[done : done + len(run)])
        done += len(run)


def space(buffer: tile.Buffer) -> machine.Space:
    return "global" if buffer.scope == "global" else "shared"


def in_bounds(context: Context, buffer: tile.Buffer, indices: Sequence[Expr]) -> Expr:
    """Only global accesses are checked."""
    if buffer.scope != "global":
        return arith.TRUE
    tests: list[Expr] = []
    for index, extent in zip(indices, buffer.shape, strict=True):
        # Neighbouring elements then differ only in the constant that one shared value is compared with.
        varying, fixed = linear.separate(index)
        room = arith.sub(extent, varying)
        parts = Const(abs(fixed), dtype=index.dtype), varying, room
        if context.options.strict_overflow or all(fits(term_facts(x), x.dtype) for x in parts):
            tests += [arith.le(-fixed, varying), arith.lt(fixed, room)]
        else:
            # Without its sign, an index that is negative or has passed the type's limit is too large.
            tests.append(arith.lt(*(arith.unsigned(arith.cast(x, room.dtype)) for x in (index, extent))))
    return arith.all_of(tests)


def distance(a: Expr, b: Expr) -> int | None:
    """`b - a`, if that is a constant."""
    first, second = linear.linear(a), linear.linear(b)
    return second.constant - first.constant if first.terms == second.terms else None


def _runs(buffer: tile.Buffer, elements: Sequence[Element]) -> Iterator[Sequence[Element]]:
    """Cuts the elements into the longest aligned vectors."""
    axis, start = contiguous_axis(buffer), 0
    while start < len(elements):
        length = 1
        if axis is not None:
            longest = min(aligned_length(buffer, elements[start].indices), len(elements) - start)
            while length < longest and _follows(elements[start], elements[start + length], axis, length):
                length += 1
            length = 1 << length.bit_length() - 1
        yield elements[start : start + length]
        start += length


def _follows(first: Element, other: Element, axis: int, places: int) -> bool:
    pairs = enumerate(zip(first.indices, other.indices, strict=True))
    return all(distance(a, b) == (places if at == axis else 0) for at, (a, b) in pairs)


def _conditions(context: Context, buffer: tile.Buffer, run: Sequence[Element]) -> list[Expr]:
    """When each element is accessed. An aligned vector lies wholly on one side of an aligned edge."""
    axis = contiguous_axis(buffer)
    if (
        axis is not None
        and is_multiple(run[0].indices[axis], len(run))
        and is_multiple(buffer.shape[axis], len(run))
    ):
        inside = [in_bounds(context, buffer, run[0].indices)] * len(run)
    else:
        inside = [in_bounds(context, buffer, element.indices) for element in run]
    return [arith.all_of([element.wanted, test]) for element, test in zip(run, inside, strict=True)]


def _all_hold(context: Context, buffer: tile.Buffer, run: Sequence[Element]) -> Expr:
    ends = (in_bounds(context, buffer, run[0].indices), in_bounds(context, buffer, run[-1].indices))
    return arith.all_of([*dict.fromkeys(element.wanted for element in run), *ends])


def _carrier(dtype: DType, length: int) -> tuple[DType, int]:
    """The type and number of the values that one instruction moves."""
    if dtype.itemsize < 4 <= dtype.itemsize * length:
        return dtypes.uint32, dtype.itemsize * length // 4
    return (dtypes.uint8 if dtype is dtypes.bool_ else dtype), length


def _load_vector(
    context: Context, buffer: tile.Buffer, run: Sequence[Element], condition: Expr
) -> list[Expr]:
    dtype = buffer.dtype
    if condition == arith.FALSE:
        return [arith.const(0, dtype)] * len(run)
    carrier, count = _carrier(dtype, len(run))
    results = tuple(Var(buffer.name, dtype=carrier) for _ in range(count))
    address = context.storage.address(buffer, run[0].indices)
    context.emit(
        machine.Load, space(buffer), results, address, None if condition == arith.TRUE else condition
    )
    return _elements(results, dtype, len(run))


def _load_run(context: Context, buffer: tile.Buffer, run: Sequence[Element]) -> list[Expr]:
    conditions = _conditions(context, buffer, run)
    if len(set(conditions)) == 1:
        return _load_vector(context, buffer, run, conditions[0])
    # The vector may straddle an edge, and is then read one element at a time.
    carrier, count = _carrier(buffer.dtype, len(run))
    file = context.storage.new_file(buffer.name, carrier, count)
    cells = [register(file, number) for number in range(count)]

    def keep(values: Sequence[Expr]) -> None:
        for cell, word in zip(cells, _words(values), strict=True):
            context.emit(machine.Assign, cell, word)

    with context.nested() as whole:
        keep(_load_vector(context, buffer, run, arith.TRUE))
    with context.nested() as singly:
        keep([_load_vector(context, buffer, [e], c)[0] for e, c in zip(run, conditions, strict=True)])
    context.emit(machine.If, _all_hold(context, buffer, run), tuple(whole), tuple(singly))
    return _elements([context.bind(buffer.name, cell) for cell in cells], buffer.dtype, len(run))


def _words(values: Sequence[Expr]) -> tuple[Expr, ...]:
    """The values as one instruction carries them."""
    carrier, count = _carrier(values[0].dtype, len(values))
    return tuple(as_words(values) if count < len(values) else (arith.cast(x, carrier) for x in values))


def _elements(words: Sequence[Expr], dtype: DType, length: int) -> list[Expr]:
    """The inverse of `_words`."""
    if len(words) < length:
        return [value for word in words for value in arith.unpack(word, dtype)]
    return [arith.cast(word, dtype) for word in words]


def _store_run(context: Context, buffer: tile.Buffer, run: Sequence[Element], values: Sequence[Expr]) -> None:
    def put(first: Element, parts: Sequence[Expr]) -> None:
        context.emit(
            machine.Store, space(buffer), context.storage.address(buffer, first.indices), _words(parts)
        )

    conditions = _conditions(context, buffer, run)
    if len(set(conditions)) == 1:
        with context.only_if(conditions[0]):
            put(run[0], values)
        return
    with context.nested() as whole:
        put(run[0], values)
    with context.nested() as singly:
        for element, condition, value in zip(run, conditions, values, strict=True):
            with context.only_if(condition):
                put(element, [value])
    context.emit(machine.If, _all_hold(context, buffer, run), tuple(whole), tuple(singly))


def atomic(
    context: Context, operation: tile.Atomic, indices: Sequence[Expr], value: Expr, condition: Expr
) -> Expr | None:
    """The old value, if the operation asks for it. That is zero where `condition` is false."""
    buffer, order = operation.buffer, operation.order
    if buffer.dtype.itemsize < 4 and buffer.dtype not in (dtypes.float16, dtypes.bfloat16):
        raise CompileError(
            f"there are no atomic operations on {buffer.dtype}, the type of `{buffer.name}`",
            operation.location,
            remedy="use a 32- or 64-bit type, float16 or bfloat16",
        )
    old = None if operation.result is None else Var(operation.result.name, dtype=buffer.dtype)
    cell = None
    if old is not None and condition != arith.TRUE:
        cell = register(context.storage.new_file(old.name, old.dtype, 1), 0)
        context.emit(machine.Assign, cell, arith.const(0, old.dtype))
    with context.only_if(condition):
        where, address = space(buffer), context.storage.address(buffer, indices)
        if operation.operator == "load":
            context.emit(
                machine.Load, where, (old,), address, None, "relaxed" if order == "relaxed" else "acquire"
            )
        elif operation.operator == "store":
            context.emit(
                machine.Store, where, address, (value,), "relaxed" if order == "relaxed" else "release"
            )
        else:
            context.emit(machine.Atomic, where, operation.operator, address, value, old, order)
        if cell is not None:
            context.emit(machine.Assign, cell, old)
    return old if cell is None else context.bind(cell.file.name, cell)
