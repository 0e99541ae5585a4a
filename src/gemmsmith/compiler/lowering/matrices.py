"""Stores values that lie as a tensor core's results do: lane `4g + q` holds columns `2q` and `2q + 1` of row
`g` of several 8x8 matrices. Stored as they are, such pairs waste banks or half of each sector.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.compiler.analysis.vectors import aligned_length, contiguous_axis
from gemmsmith.compiler.lowering import memory
from gemmsmith.compiler.lowering.context import Context
from gemmsmith.compiler.lowering.memory import Element, distance
from gemmsmith.core import dtypes
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import is_multiple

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
    context: Context, buffer: tile.Buffer, elements: Sequence[Element], values: Sequence[Expr]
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
    context: Context,
    buffer: tile.Buffer,
    elements: Sequence[Element],
    values: Sequence[Expr],
    transposed: bool,
) -> bool:
    """Lane `8j + r` names row `r` of matrix `j`, which is its column `r` if it is stored `transposed`."""
    if transposed:
        elements = [Element(_flipped(element.indices), element.wanted) for element in elements]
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


def _in_whole_sectors(context: Context, buffer: tile.Buffer, quad: _Quad) -> None:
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


def _in_two_orders(context: Context, buffer: tile.Buffer, quad: _Quad) -> None:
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
    context: Context, buffer: tile.Buffer, start: Sequence[Expr], values: Sequence[Expr]
) -> None:
    elements = [Element((*start[:-1], arith.add(start[-1], step))) for step in range(len(values))]
    memory.store(context, buffer, elements, values)


def _quads(
    context: Context, elements: Sequence[Element], values: Sequence[Expr], *, along_rows: bool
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


def _corner(context: Context, indices: Sequence[Expr]) -> tuple[Expr, ...] | None:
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
