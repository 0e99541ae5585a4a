"""Multiplies vectors by a matrix of which one triangle is stored, reading that triangle once.

A stored line gives a dot product, for its own row of the result, and a multiple of itself, for the rows of
its mirror image. A symmetric matrix needs both, and a triangular one either.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.pack import whole_tile
from gemmsmith.backends.cpu.native.streamed import lane_sums
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.runtime.native.builder import INDEX, INT32, POINTER, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# Tasks start on multiples of this, and `x` and `y` are padded to one.
GRAIN = 16


@dataclass(frozen=True)
class Triangle:
    """Takes the matrix, its pitch and side, a range of its lines, `x`, `y`, their pitch and their number.

    It adds those lines' share of the product to `y`.
    """

    dtype: DType
    accumulator: DType
    # Whether each line is stored up to the diagonal, and not from it on.
    is_lower: bool
    has_dots: bool
    has_multiples: bool
    is_hermitian: bool
    skips_diagonal: bool

    SIGNATURE: ClassVar[tuple[Type, ...]] = (POINTER, *[INDEX] * 4, POINTER, POINTER, INDEX, INDEX)

    def write(self, code: Builder, processor: Processor) -> None:
        _Lines(code, self, processor).write()


def _exchanged(pairs: Value) -> Value:
    return pairs.shuffled([lane ^ 1 for lane in range(pairs.type.lanes or 1)])


class _Lines:
    def __init__(self, code: Builder, spec: Triangle, processor: Processor) -> None:
        self.code, self.spec, self.parts = code, spec, 1 + spec.accumulator.is_complex
        self.real, self.size = narrow.stored(real_part(spec.accumulator)), spec.accumulator.itemsize
        self.lanes = processor.vector_bytes // self.real.size
        self.vector, self.width = self.real.vector(self.lanes), self.lanes // self.parts
        self.stored = narrow.stored(real_part(spec.dtype)).vector(self.lanes)
        # More lines at once keep more of the memory's channels busy.
        self.height = min(self.width, 8 // self.parts)

    def write(self) -> None:
        code, spec, width, size = self.code, self.spec, self.width, self.spec.dtype.itemsize
        a, pitch, n, start, stop, x, y, vector_pitch, count = code.parameters
        with code.loop(stop, self.height, start) as row, code.loop(count) as index:
            self.row, self.x, self.y = row, x + index * vector_pitch, y + index * vector_pitch
            places = [
                (row + i) * self.size + part * self.real.size
                for i in range(self.height)
                for part in range(self.parts)
            ]
            self.factors = [code.load(self.real, self.x + place).splat(self.lanes) for place in places]
            self.dots = [code.variable(code.constant(self.vector, 0)) for _ in places]
            lines, diagonal, ragged = a + row * pitch, row & -width, n & -width
            # Lines beyond the matrix can only be among those that cross its ragged end.
            first, last = (code.index(0), diagonal) if spec.is_lower else (diagonal + width, ragged)
            whole = code.select(n - row < self.height, first, last)
            with code.loop(whole, width, first) as column:
                for i in range(self.height):
                    code.prefetch(lines + (pitch * (self.height + i) + column * size))
                self._add(lines + column * size, pitch, column, is_edge=False)
            # What is left: the diagonal, and any vectors that the matrix does not fill.
            counter = code.variable(whole if spec.is_lower else diagonal)
            with code.while_below(counter, diagonal + 1 if spec.is_lower else n) as column:
                strides, extents = (
                    (pitch, code.index(self.stored.bits // 8)),
                    (n - row, (n - column) * self.parts),
                )
                shape = self.height, self.lanes
                tile = whole_tile(lines + column * size, strides, extents, self.stored.vector(None), shape)
                self._add(*tile, column, is_edge=True)
                counter.set(code.maximum(column + width, whole))
            if spec.has_dots:
                dots = [each.get() for each in self.dots]
                if self.parts == 2:
                    dots[::2] = [each * self._signs(1, -1) for each in dots[::2]]
                sums, place = lane_sums(dots), self.y + row * self.size
                code.store(code.load(sums.type, place) + sums, place)

    def _signs(self, even: float, odd: float) -> Value:
        return self.code.constant(self.vector, [float(even), float(odd)] * self.width)

    def _add(self, tile: Value, pitch: Value, column: Value, *, is_edge: bool) -> None:
        """At an edge it drops products, not factors, since a zero times an infinite `x` would be NaN."""
        code, spec, parts = self.code, self.spec, self.parts
        x = code.load(self.vector, self.x + column * self.size)
        multiples = [code.constant(self.vector, 0)] * parts
        lanes = code.constant(INT32.vector(self.lanes), [lane // parts for lane in range(self.lanes)])
        for i in range(self.height):
            line = narrow.widened(code.load(self.stored, tile + pitch * i), real_part(spec.dtype), self.real)
            distance = code.maximum(code.minimum(self.row + i - column, self.width), -1)
            diagonal = distance.cast("trunc", INT32).splat(self.lanes)
            is_beside = lanes < diagonal if spec.is_lower else lanes > diagonal
            is_counted = is_beside if spec.skips_diagonal else is_beside | lanes.equals(diagonal)
            if is_edge and spec.is_hermitian:
                line = code.select(is_beside | (self._signs(1, -1) > 0.0), line, 0.0)
            for part in range(parts):
                if spec.has_dots:
                    dot = self.dots[i * parts + part]
                    total = code.multiply_add(line, _exchanged(x) if part else x, dot.get())
                    dot.set(code.select(is_counted, total, dot.get()) if is_edge else total)
                total = code.multiply_add(line, self.factors[i * parts + part], multiples[part])
                is_added = is_beside if spec.has_dots else is_counted
                multiples[part] = code.select(is_added, total, multiples[part]) if is_edge else total
        if spec.has_multiples:
            place, total = self.y + column * self.size, multiples[0]
            if spec.is_hermitian:
                total = code.multiply_add(total, self._signs(1, -1), _exchanged(multiples[1]))
            elif parts == 2:
                total = code.multiply_add(_exchanged(multiples[1]), self._signs(-1, 1), total)
            code.store(code.load(self.vector, place) + total, place)
