"""Lowering of element accesses: registers, vector loads and stores, and stores of MMA results."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gemmsmith.compiler.analysis.transfers import aligned_length, contiguous_axis
from gemmsmith.compiler.layouts.shared import flat_index
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import Target
from gemmsmith.ir import arith, linear, machine, tile
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import fits, is_multiple, term_facts

# Reads and writes the elements of fragments and local buffers.


def register(file: machine.RegisterFile, index: int | Expr) -> machine.Register:
    return machine.Register(file, arith.as_expr(index), dtype=file.dtype)


def read_slot(context: LoweringContext, fragment: tile.Buffer, slot: int) -> Expr:
    file = context.storage.file(fragment)
    if not context.storage.is_packed(fragment):
        return arith.cast(register(file, slot), fragment.dtype)
    word, place = divmod(slot, 4 // fragment.dtype.itemsize)
    return arith.unpack(register(file, word), fragment.dtype)[place]


def write_slots(context: LoweringContext, fragment: tile.Buffer, values: Mapping[int, Expr]) -> None:
    file = context.storage.file(fragment)
    if not context.storage.is_packed(fragment):
        for slot, value in values.items():
            context.emit(machine.Assign, register(file, slot), arith.cast(value, file.dtype))
        return
    each = 4 // fragment.dtype.itemsize
    words: dict[int, dict[int, Expr]] = defaultdict(dict)
    for slot, value in values.items():
        words[slot // each][slot % each] = value
    for word, parts in words.items():
        old = arith.unpack(register(file, word), fragment.dtype)
        if len(parts) < each:
            context.zeroed_files[file] = None
        context.emit(
            machine.Assign, register(file, word), arith.pack(parts.get(i, old[i]) for i in range(each))
        )


def as_words(values: Sequence[Expr]) -> list[Expr]:
    """Packed into 32-bit words. Wider values stay as they are."""
    each = 4 // values[0].dtype.itemsize
    if not each:
        return list(values)
    return [arith.pack(values[at : at + each]) for at in range(0, len(values), each)]


def local_register(
    context: LoweringContext, buffer: tile.Buffer, indices: Sequence[Expr]
) -> machine.Register:
    if buffer.dtype.itemsize != buffer.storage.dtype.itemsize:
        raise CompileError(
            f"`{buffer.name}` views registers of {buffer.storage.dtype} as {buffer.dtype}, of another size",
            context.location,
            remedy="view a shared buffer instead, or convert each value with `T.reinterpret`",
        )
    narrow = [arith.cast(index, dtypes.int32) for index in indices]
    return register(context.storage.file(buffer), flat_index(buffer.extents, narrow))


# Loads and stores the elements of several iterations at once, as vectors where they lie side by side.


class GuardedElement(NamedTuple):
    indices: tuple[Expr, ...]
    # Where this is false the element is left alone, and reads as zero.
    wanted: Expr = arith.TRUE


def load(context: LoweringContext, buffer: tile.Buffer, elements: Sequence[GuardedElement]) -> list[Expr]:
    distinct = list(dict.fromkeys(elements))
    values = [value for run in _runs(buffer, distinct) for value in _load_run(context, buffer, run)]
    found = dict(zip(distinct, values, strict=True))
    return [found[element] for element in elements]


def store(
    context: LoweringContext, buffer: tile.Buffer, elements: Sequence[GuardedElement], values: Sequence[Expr]
) -> None:
    done = 0
    for run in _runs(buffer, elements):
        _store_run(context, buffer, run, values[done : done + len(run)])
        done += len(run)


def store_remote(
    context: LoweringContext,
    buffer: tile.Buffer,
    elements: Sequence[GuardedElement],
    values: Sequence[Expr],
    rank: Expr,
    barrier: Expr,
) -> None:
    """To the shared memory of block `rank`. `barrier` is an address in this block."""
    base, remote_base = context.storage.shared_base, Var("remote", dtype=dtypes.int32)
    context.emit(machine.MapShared, remote_base, base, rank)
    shift, done = arith.sub(remote_base, base), 0
    for run in _runs(buffer, elements):
        address = arith.add(context.storage.address(buffer, run[0].indices), shift)
        words = tuple(arith.bitcast(value, dtypes.uint32) for value in values[done : done + len(run)])
        with context.only_if(run[0].wanted):
            context.emit(machine.StoreAsync, address, words, arith.add(barrier, shift))
        done += len(run)


def space(buffer: tile.Buffer) -> machine.Space:
    return "global" if buffer.scope == "global" else "shared"


def in_bounds(context: LoweringContext, buffer: tile.Buffer, indices: Sequence[Expr]) -> Expr:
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


def _runs(
    buffer: tile.Buffer, elements: Sequence[GuardedElement], most: int = 16
) -> Iterator[Sequence[GuardedElement]]:
    """Cuts the elements into the longest aligned vectors."""
    axis, start = contiguous_axis(buffer), 0
    while start < len(elements):
        length = 1
        if axis is not None:
            longest = min(aligned_length(buffer, elements[start].indices), len(elements) - start, most)
            while length < longest and _follows(elements[start], elements[start + length], axis, length):
                length += 1
            length = 1 << length.bit_length() - 1
        yield elements[start : start + length]
        start += length


def _follows(first: GuardedElement, other: GuardedElement, axis: int, places: int) -> bool:
    pairs = enumerate(zip(first.indices, other.indices, strict=True))
    return all(distance(a, b) == (places if at == axis else 0) for at, (a, b) in pairs)


def _conditions(context: LoweringContext, buffer: tile.Buffer, run: Sequence[GuardedElement]) -> list[Expr]:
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


def _all_hold(context: LoweringContext, buffer: tile.Buffer, run: Sequence[GuardedElement]) -> Expr:
    ends = (in_bounds(context, buffer, run[0].indices), in_bounds(context, buffer, run[-1].indices))
    return arith.all_of([*dict.fromkeys(element.wanted for element in run), *ends])


def _carrier(dtype: DType, length: int) -> tuple[DType, int]:
    """The type and number of the values that one instruction moves."""
    if dtype.itemsize < 4 <= dtype.itemsize * length:
        return dtypes.uint32, dtype.itemsize * length // 4
    return (dtypes.uint8 if dtype is dtypes.bool_ else dtype), length


def _load_vector(
    context: LoweringContext, buffer: tile.Buffer, run: Sequence[GuardedElement], condition: Expr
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


def _load_run(context: LoweringContext, buffer: tile.Buffer, run: Sequence[GuardedElement]) -> list[Expr]:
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


def _store_run(
    context: LoweringContext, buffer: tile.Buffer, run: Sequence[GuardedElement], values: Sequence[Expr]
) -> None:
    def put(first: GuardedElement, parts: Sequence[Expr]) -> None:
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


def adds_vectors(operation: tile.Atomic, target: Target) -> bool:
    """Whether one instruction can make this atomic on neighbouring elements."""
    buffer, types = operation.buffer, (dtypes.float16, dtypes.bfloat16, dtypes.float32)
    is_plain_sum = (operation.operator, operation.order, operation.result) == ("add", "relaxed", None)
    return (
        is_plain_sum
        and buffer.scope == "global"
        and buffer.dtype in types[: 3 if target.capability >= 90 else 1]
    )


def add(
    context: LoweringContext,
    operation: tile.Atomic,
    elements: Sequence[GuardedElement],
    values: Sequence[Expr],
) -> None:
    """Atomic sums for which `adds_vectors` holds."""
    buffer, rest = operation.buffer, iter(values)
    for run in _runs(buffer, elements, 8 if context.target.capability >= 90 else 2):
        conditions, (first, *further) = _conditions(context, buffer, run), itertools.islice(rest, len(run))
        if len(set(conditions)) > 1:
            for element, value, condition in zip(run, (first, *further), conditions, strict=True):
                atomic(context, operation, element.indices, value, condition)
            continue
        with context.only_if(conditions[0]):
            address = context.storage.address(buffer, run[0].indices)
            context.emit(machine.Atomic, "global", "add", address, first, further=tuple(further))


def atomic(
    context: LoweringContext, operation: tile.Atomic, indices: Sequence[Expr], value: Expr, condition: Expr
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


# Stores values that lie as a tensor core's results do: lane `4g + q` holds columns `2q` and `2q + 1` of row
# `g` of several 8x8 matrices. Stored as they are, such pairs waste banks or half of each sector.

_G, _Q = Var("g", 0, 7, dtype=dtypes.int32), Var("q", 0, 3, dtype=dtypes.int32)
_Step = tuple[int, ...]


class _Quad(NamedTuple):
    """Four matrices. Number `j` is `j % 2` of the first step and `j // 2` of the second from the corner."""

    # Where row `_G` of the first starts.
    corner: tuple[Expr, ...]
    steps: tuple[_Step, _Step]
    pairs: Sequence[Sequence[Expr]]

    @property
    def has_consecutive_rows(self) -> bool:
        *leading, row, column = self.corner
        rest = (*leading, arith.sub(row, _G), column)
        return all(_G not in arith.variables(index) for index in rest)

    def row_start(self, matrix: Expr, row: Expr) -> tuple[Expr, ...]:
        low, high = arith.mod(matrix, 2), arith.floordiv(matrix, 2)
        return tuple(
            arith.add(arith.substitute(index, {_G: row}), arith.mul(low, first), arith.mul(high, second))
            for index, first, second in zip(self.corner, *self.steps, strict=True)
        )


def store_matrices(
    context: LoweringContext, buffer: tile.Buffer, elements: Sequence[GuardedElement], values: Sequence[Expr]
) -> bool:
    """Whether it could. Whole warps must be here together, and only `lane` may differ within one."""
    item, last = buffer.dtype.itemsize, len(buffer.shape) - 1
    if last < 1 or contiguous_axis(buffer) != last:
        return False
    if buffer.scope == "shared" and item == 2:
        return context.target.has_tma and any(
            _with_stmatrix(context, buffer, elements, values, transposed) for transposed in (False, True)
        )
    if buffer.scope == "global":
        store = _in_whole_sectors if item == 2 else None
    else:
        layout = context.storage.layouts[buffer.storage]
        store = _in_two_orders if item == 4 and layout.in_panels and layout.swizzle == 128 else None
    quads = store and _quads(context, elements, values, along_rows=True)
    if not store or not quads or any(aligned_length(buffer, quad.corner) * item < 16 for quad in quads):
        return False
    for quad in quads:
        store(context, buffer, quad)
    return True


def _with_stmatrix(
    context: LoweringContext,
    buffer: tile.Buffer,
    elements: Sequence[GuardedElement],
    values: Sequence[Expr],
    transposed: bool,
) -> bool:
    """Lane `8j + r` names row `r` of matrix `j`, which is its column `r` if it is stored `transposed`."""
    if transposed:
        elements = [GuardedElement(_flipped(element.indices), element.wanted) for element in elements]
    quads = _quads(context, elements, values, along_rows=False) or []
    matrix, row = arith.floordiv(context.lane, 8), arith.mod(context.lane, 8)
    starts = [quad.row_start(matrix, row) for quad in quads]
    if transposed:
        if not all(quad.has_consecutive_rows for quad in quads):
            return False
        corners = (quad.row_start(matrix, arith.const(0)) for quad in quads)
        starts = [(*leading, arith.add(column, row), top) for *leading, top, column in corners]
    if not quads or any(aligned_length(buffer, start) < 8 for start in starts):
        return False
    for quad, start in zip(quads, starts, strict=True):
        words = tuple(map(arith.pack, quad.pairs))
        context.emit(machine.StoreMatrix, context.storage.address(buffer, start), words, transposed)
    return True


def _flipped(indices: tuple[Expr, ...]) -> tuple[Expr, ...]:
    return (*indices[:-2], indices[-1], indices[-2])


def _in_whole_sectors(context: LoweringContext, buffer: tile.Buffer, quad: _Quad) -> None:
    """Four lanes swap words until each has a row of one matrix, which is 16 bytes."""
    words = [context.bind("word", arith.pack(pair)) for pair in quad.pairs]
    for bit in (1, 2):
        is_upper = arith.eq(arith.mod(arith.floordiv(context.lane, bit), 2), 1)
        for low in (0, 3 - bit):
            other = Var("word", dtype=dtypes.uint32)
            sent = arith.select(is_upper, words[low], words[low + bit])
            context.emit(machine.Shuffle, other, sent, "bfly", arith.const(bit))
            words[low] = context.bind("word", arith.select(is_upper, other, words[low]))
            words[low + bit] = context.bind("word", arith.select(is_upper, words[low + bit], other))
    start = quad.row_start(arith.mod(context.lane, 4), arith.floordiv(context.lane, 4))
    _store_along(
        context, buffer, start, [value for word in words for value in arith.unpack(word, buffer.dtype)]
    )


def _in_two_orders(context: LoweringContext, buffer: tile.Buffer, quad: _Quad) -> None:
    """TMA's swizzle keeps two rows of a matrix in the same banks, so odd rows start with the third matrix."""
    row = arith.floordiv(context.lane, 4)
    is_odd = arith.mod(row, 2)
    for turn in range(4):
        matrix = arith.add(turn, arith.mul(is_odd, (turn ^ 2) - turn))
        *leading, column = quad.row_start(matrix, row)
        choices = zip(quad.pairs[turn ^ 2], quad.pairs[turn], strict=True)
        pair = [arith.select(arith.eq(is_odd, 1), *choice) for choice in choices]
        _store_along(
            context, buffer, (*leading, arith.add(column, arith.mul(arith.mod(context.lane, 4), 2))), pair
        )


def _store_along(
    context: LoweringContext, buffer: tile.Buffer, start: Sequence[Expr], values: Sequence[Expr]
) -> None:
    elements = [GuardedElement((*start[:-1], arith.add(start[-1], step))) for step in range(len(values))]
    store(context, buffer, elements, values)


def _quads(
    context: LoweringContext, elements: Sequence[GuardedElement], values: Sequence[Expr], *, along_rows: bool
) -> list[_Quad] | None:
    """The elements in fours of matrices: as they come, or with `along_rows` grouped by their rows."""
    first = elements[0].indices
    offsets = [_offset(first, element.indices) for element in elements]
    corner = _corner(context, first)
    if corner is None or len(elements) % 8 or any(element.wanted != arith.TRUE for element in elements):
        return None
    matrices: list[tuple[_Step, Sequence[Expr]]] = []
    for at in range(0, len(elements), 2):
        left = offsets[at]
        if left is None or left[-1] % 8 or offsets[at + 1] != (*left[:-1], left[-1] + 1):
            return None
        matrices.append((left, values[at : at + 2]))
    if along_rows:
        matrices.sort(key=lambda matrix: matrix[0])
    quads = []
    for at in range(0, len(matrices), 4):
        (a, b, c, d), pairs = zip(*matrices[at : at + 4], strict=True)
        if _difference(a, b) != _difference(c, d):
            return None
        quads.append(_Quad(tuple(map(arith.add, corner, a)), (_difference(a, b), _difference(a, c)), pairs))
    return quads


def _corner(context: LoweringContext, indices: Sequence[Expr]) -> tuple[Expr, ...] | None:
    """The indices of lane `4 * _G`, if the next three lanes follow it along a row, two columns apart."""
    if not all(isinstance(node, Const | Op | Var) for index in indices for node in index.walk()):
        return None
    *leading, column = (arith.substitute(i, {context.lane: arith.add(arith.mul(_G, 4), _Q)}) for i in indices)
    corner = (*leading, arith.sub(column, arith.mul(arith.cast(_Q, column.dtype), 2)))
    return None if any(_Q in arith.variables(i) for i in corner) or not is_multiple(corner[-1], 8) else corner


def _offset(start: Sequence[Expr], end: Sequence[Expr]) -> _Step | None:
    steps = tuple(step for step in map(distance, start, end) if step is not None)
    return steps if len(steps) == len(start) else None


def _difference(start: _Step, end: _Step) -> _Step:
    return tuple(b - a for a, b in zip(start, end, strict=True))
