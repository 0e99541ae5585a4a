"""Products in double precision and beyond, on the host, for judging other arithmetic.

They are formed a panel at a time, so an operand that is diagonal or repeats its elements is never expanded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.storage import to_host
from gemmsmith.backends.cpu.memory import halve, pieces
from gemmsmith.call.shapes import Factors
from gemmsmith.core.view import View
from gemmsmith.quantization import packing

Array = NDArray[Any]
# Rows or columns.
Lines = slice | Array
# A slice of each batch axis, then the rows, and then the columns.
Panel = tuple[Any, ...]

# In elements, of a panel and of a piece of an operand.
_SMALLEST_PANEL, _LARGEST_PANEL = 1 << 11, 1 << 20
_LONGEST_STRETCH = 1 << 12


def widened(values: Any) -> Array:
    return np.array(values, np.complex128 if np.iscomplexobj(values) else np.float64)


class Matrices:
    """A batch of them, with its structure and its lazy signs. `tables` has the values of a format's codes."""

    def __init__(self, view: View, tables: Callable[[str], Array] = packing.code_values) -> None:
        self._view, self.structure = view, view.structure
        self._stored = to_host(view.stored._replace(conjugated=False, negated=False))
        if (matrix := view.quantization) is not None:
            distinct = self._stored[tuple(slice(None if step else 1) for step in view.strides[:-2])]
            elements = packing.values(matrix, distinct, table=tables(matrix.format))
            self._stored = np.broadcast_to(elements.mT if matrix.is_transposed else elements, view.shape)
        self.is_diagonal = view.structure is not None and view.structure.kind == "diagonal"

    def piece(self, panel: Panel, convert: Callable[[Array], Array] = widened) -> Array:
        """With a length of one on each batch axis that repeats."""
        *batch, rows, columns = panel
        stored, structure = self._batch(batch), self.structure
        values = convert(_taken(stored, rows, columns))
        if structure is not None:
            i, j = _numbers(rows, stored.shape[-2])[:, None], _numbers(columns, stored.shape[-1])
            other: Any = 0
            if structure.kind in ("symmetric", "hermitian"):
                other = convert(_taken(stored, columns, rows)).mT
                other = other.conj() if structure.kind == "hermitian" else other
            middle = 1 if structure.unit else values.real if structure.kind == "hermitian" else values
            is_stored = False if self.is_diagonal else i > j if structure.uplo == "lower" else i < j
            values = np.where(i == j, middle, np.where(is_stored, values, other))
        return self._signed(values)

    def diagonal(self, batch: list[slice], lines: Lines, convert: Callable[[Array], Array]) -> Array:
        return self._signed(convert(self._batch(batch).diagonal(0, -2, -1)[..., lines]))

    def _batch(self, batch: list[slice]) -> Array:
        steps = self._stored.strides[:-2]
        return self._stored[tuple(cut if step else slice(1) for cut, step in zip(batch, steps, strict=True))]

    def _signed(self, values: Array) -> Array:
        values = values.conj() if self._view.conjugated else values
        return -values if self._view.negated else values


def _taken(stored: Array, rows: Lines, columns: Lines) -> Array:
    is_sampled = not (isinstance(rows, slice) or isinstance(columns, slice))
    return stored[..., np.asarray(rows)[:, None] if is_sampled else rows, columns]


def _numbers(lines: Lines, size: int) -> Array:
    return np.arange(*lines.indices(size)) if isinstance(lines, slice) else lines


class Product:
    """`a @ b`, as a sum of products of pieces. With a diagonal operand each element is a 1x1 product."""

    def __init__(self, pair: Factors, tables: Callable[[str], Array] = packing.code_values) -> None:
        self._a, self._b = Matrices(pair.a, tables), Matrices(pair.b, tables)
        self.shape = (*pair.a.shape[:-1], pair.b.shape[-1])
        self._is_elementwise = self._a.is_diagonal or self._b.is_diagonal
        # How many terms each sum has.
        self.terms = 1 if self._is_elementwise else pair.a.shape[-1]

    def panels(self) -> Iterator[Panel]:
        """So small that work on one takes less memory than the result, or a few dozen megabytes."""
        extents, depth = list(self.shape), min(self.terms, _LONGEST_STRETCH)
        work = math.prod(self.shape) * max(self.terms, 1)
        most = min(max(work // 64, _SMALLEST_PANEL), _LARGEST_PANEL)

        def size() -> int:
            *batch, m, n = extents
            return math.prod(batch) * max(m * n, m * depth, n * depth)

        while size() > max(most, 16 * depth):
            batch = [axis for axis, extent in enumerate(extents[:-2]) if extent > 1]
            halve(extents, batch[0] if batch else -2 if extents[-2] >= extents[-1] else -1)
        return pieces(self.shape, extents)

    def pieces(
        self, panel: Panel, stretch: slice = slice(None), convert: Callable[[Array], Array] = widened
    ) -> tuple[Array, Array]:
        """The factors of a panel's sums over that stretch of K. Their product goes through `shaped`."""
        *batch, rows, columns = panel
        a, b = self._a, self._b
        if not self._is_elementwise:
            return a.piece((*batch, rows, stretch), convert), b.piece((*batch, stretch, columns), convert)
        if a.is_diagonal and not b.is_diagonal:
            x, y = a.diagonal(batch, rows, convert)[..., None], b.piece(panel, convert)
        elif a.is_diagonal:
            x, y = a.piece(panel, convert), b.piece(panel, convert)
        else:
            x, y = a.piece(panel, convert), b.diagonal(batch, columns, convert)[..., None, :]
        return x[..., None, None], y[..., None, None]

    def shaped(self, sums: Array) -> Array:
        return sums[..., 0, 0] if self._is_elementwise else sums

    def stretches(self, start: int = 0, length: int | None = None) -> Iterator[slice]:
        """At least one."""
        stop = self.terms if length is None else min(start + length, self.terms)
        for first in range(start, max(stop, start + 1), _LONGEST_STRETCH):
            yield slice(first, min(first + _LONGEST_STRETCH, stop))

    def exact(self, panel: Panel) -> tuple[Array, Array]:
        """The sums rounded to float64, and what that left. Together they err by under 2**-55 |a| @ |b|."""
        total: Any = 0.0
        rest: Any = 0.0
        for stretch in self.stretches():
            leading, trailing = map(self.shaped, in_two_parts(*self.pieces(panel, stretch)))
            total, lost = _two_sum(total, leading)
            rest = rest + trailing + lost
        return _two_sum(total, rest)


def _two_sum(x: Array, y: Array) -> tuple[Array, Array]:
    """The rounded sum, and its error where it is finite."""
    total = x + y
    part = total - x
    return total, np.nan_to_num((x - (total - part)) + (y - part), nan=0, posinf=0, neginf=0)


def _leading(values: Array, bits: int, axis: int | tuple[()]) -> Array:
    """Cut off that many bits below the largest along the axis, so that all are multiples of one unit."""
    exponent = np.frexp(np.abs(values).max(axis, keepdims=True, initial=0))[1] - bits
    return np.asarray(np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent))


def in_two_parts(a: Array, b: Array) -> tuple[Array, Array]:
    """`a @ b` as a part without error and a far smaller one, as in Ozaki's scheme."""
    if np.iscomplexobj(a) or np.iscomplexobj(b):
        pairs = np.concatenate([a.real, a.imag], -1)
        real, imaginary = (
            in_two_parts(pairs, np.concatenate(y, -2)) for y in ((b.real, -b.imag), (b.imag, b.real))
        )
        leading, trailing = (np.stack(x, -1).view(complex)[..., 0] for x in zip(real, imaginary, strict=True))
        return leading, trailing
    spare = 53 - a.shape[-1].bit_length()
    x, y = _leading(a, spare // 2, -1), _leading(b, spare // 2, -2)
    leading, trailing = x @ y, x @ (b - y) + (a - x) @ b
    # Where only a line's small elements count, the leading parts hold too little of the sum.
    is_poor = np.abs(x) @ np.abs(b - y) + np.abs(a - x) @ np.abs(b) > 2.0**-15 * (np.abs(x) @ np.abs(y))
    rows, columns = (np.broadcast_to(z, (*leading.shape[:-2], *z.shape[-2:])) for z in (a, b.mT))
    poor, count = np.argwhere(is_poor), max(_LARGEST_PANEL // 16 // max(a.shape[-1], 1), 1)
    for first in range(0, len(poor), count):
        *batch, i, j = poor[first : first + count].T
        sums = _term_by_term(rows[*batch, i], columns[*batch, j], spare)
        leading[*batch, i, j], trailing[*batch, i, j] = sums
    if (is_finite := np.isfinite(leading + trailing)).all():
        return leading, trailing
    return np.where(is_finite, leading, a @ b), np.where(is_finite, trailing, 0)


def _term_by_term(a: Array, b: Array, bits: int) -> tuple[Array, Array]:
    """The same for the dot products of rows, in which that many bits of each term add up without error."""
    x, y = _leading(a, 26, ()), _leading(b, 26, ())
    terms = x * y
    leading = _leading(terms, bits, -1)
    return leading.sum(-1), (terms - leading + x * (b - y) + (a - x) * b).sum(-1)
