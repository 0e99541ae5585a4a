"""Copies a block of a factor into the words that an `Arithmetic` takes, whatever its type and strides.

K is padded with zeros to whole vectors of words, and the lines to a multiple of the width. A packed block is

- in lines: each line's words are contiguous, and lines are a pitch apart; or
- in strips, a pitch apart: each holds the first word of `width` lines, then their second, and so on.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, Literal

from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic, ExponentWatch
from gemmsmith.backends.cpu.native.job import PACK, Matrix
from gemmsmith.core.dtypes import DType
from gemmsmith.runtime.native.builder import Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# x86's cheap shuffles stay within this many bytes.
_SHUFFLE_BYTES = 16
_PREFETCH_ROWS = 16
_UNROLLED = 4


def padded_copy(
    source: Value, strides: Sequence[Value], extents: Sequence[Value], element: Type, shape: tuple[int, int]
) -> Value:
    """A dense tile on the stack, which starts with `extents` of the source and is otherwise zero."""
    code, pitch = source.code, shape[1] * element.size
    tile, is_dense = code.slot(shape[0] * pitch), strides[1].equals(element.size)
    length = code.maximum(code.minimum(extents[1], shape[1]), 0)
    code.clear(tile, shape[0] * pitch)
    with code.loop(code.minimum(extents[0], shape[0])) as row:
        start, target = source + row * strides[0], tile + row * pitch
        with code.when(is_dense):
            code.copy(start, target, length * element.size)
        with code.when(~is_dense), code.loop(length) as place:
            code.store(code.load(element, start + place * strides[1]), target + place * element.size)
    return tile


def whole_tile(
    source: Value, strides: Sequence[Value], extents: Sequence[Value], element: Type, shape: tuple[int, int]
) -> tuple[Value, Value]:
    """The address and pitch of a tile with dense rows: the source's own, or else those of a padded copy."""
    code = source.code
    tile, pitch = code.variable(source), code.variable(strides[0])
    is_cut = (extents[0] < shape[0]) | (extents[1] < shape[1])
    with code.when(is_cut | ~strides[1].equals(element.size), likely=False):
        tile.set(padded_copy(source, strides, extents, element, shape))
        pitch.set(code.index(shape[1] * element.size))
    return tile.get(), pitch.get()


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of vectors, end to end."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffled(range(2 * (first.type.lanes or 1)), second)


def interleaved(rows: Sequence[Value]) -> Value:
    """The first lane of each vector, then the second of each, and so on."""
    if len(rows) == 1:
        return rows[0]
    even, odd = interleaved(rows[::2]), interleaved(rows[1::2])
    lanes = even.type.lanes or 1
    return even.shuffled([lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)], odd)


def _transposed_within(vectors: Sequence[Value]) -> list[Value]:
    """Transposes each of the squares that lie side by side in these vectors."""
    side, lanes = len(vectors), vectors[0].type.lanes or 1
    for _ in range(side.bit_length() - 1):
        vectors = [
            first.shuffled(
                [i - i % side + half + i % side // 2 + i % 2 * lanes for i in range(lanes)], second
            )
            for first, second in zip(vectors[: side // 2], vectors[side // 2 :], strict=True)
            for half in (0, side // 2)
        ]
    return list(vectors)


def transposed(rows: Sequence[Value], element: Type) -> list[Value]:
    """The columns of a square in memory, from the addresses of its rows."""
    side = _SHUFFLE_BYTES // element.size

    def pieces(first_row: int, column: int) -> Value:
        return joined(
            [x.code.load(element.vector(side), x + column * element.size) for x in rows[first_row::side]]
        )

    squares = ([pieces(i, column) for i in range(side)] for column in range(0, len(rows), side))
    return [each for square in squares for each in _transposed_within(square)]


@dataclass(frozen=True)
class Pack:
    """Returns the smallest exponent field that it saw, if the arithmetic flushes."""

    dtype: DType
    arithmetic: Arithmetic
    # "copy" makes lines and "transpose" strips, both from a source that is best read along K. "interleave"
    # makes strips from one that is best read across its lines.
    method: Literal["copy", "transpose", "interleave"]
    is_a: bool = False
    # A permutation that "copy" applies to each stretch of K of its length.
    order: tuple[int, ...] = ()

    SIGNATURE: ClassVar[tuple[Type, ...]] = PACK

    def write(self, code: Builder, processor: Processor) -> None:
        packer = _Packer(code, self, self.arithmetic.lanes(processor))
        getattr(packer, self.method)()
        if self.arithmetic.flushes:
            code.result.set(packer.watch.smallest())


class _Packer:
    def __init__(self, code: Builder, spec: Pack, lanes: int) -> None:
        self.code, self.spec, self.lanes = code, spec, lanes
        matrix, line, k, self.lines, self.depth, self.target, self.width, self.pitch = code.parameters
        self.source = Matrix.read(matrix)
        self.source = self.source._replace(address=self.source.at(line, k))
        self.stored, self.word = narrow.stored(spec.dtype), spec.arithmetic.word
        # The elements in a word, and in a vector of words.
        self.per_word, self.per_vector = spec.arithmetic.depth, spec.arithmetic.depth * lanes
        self.watch = ExponentWatch(code, lanes)

    def copy(self) -> None:
        code, source, order = self.code, self.source, self.spec.order or range(self.per_vector)
        step = len(order)
        whole = code.select(source.stride.equals(self.stored.size), self.depth & -step, 0)

        def move(start: Value, target: Value, k: Value) -> None:
            stored = code.load(self.stored.vector(step), start)
            for first in range(0, step, self.per_vector):
                words = self._words(stored.shuffled(order[first : first + self.per_vector]))
                code.store(words, target + (k + first) * self.spec.arithmetic.element.size)

        with code.loop(self.lines.round_up(self.width)) as line:
            start, target = source.address + line * source.line_stride, self.target + line * self.pitch
            in_place = code.select(line < self.lines, whole, 0)
            unrolled = in_place & -_UNROLLED * step if not self.spec.order else code.index(0)
            with code.loop(unrolled, _UNROLLED * step) as first:
                for k in (first + i * step for i in range(_UNROLLED)):
                    move(start + k * self.stored.size, target, k)
            with code.loop(in_place, step, unrolled) as k:
                move(start + k * self.stored.size, target, k)
            with code.loop(self.depth, step, in_place) as k:
                extents = self.lines - line, self.depth - k
                move(padded_copy(source.at(line, k), source[1:], extents, self.stored, (1, step)), target, k)

    def transpose(self) -> None:
        """Loads put each line's 16 bytes into their part of a vector, so that no shuffle crosses parts."""
        code, source, lanes = self.code, self.source, self.lanes
        side = _SHUFFLE_BYTES // self.word.size
        piece = self.stored.vector(side * self.per_word)
        with self._vectors_of_lines() as (line, target), code.loop(self.depth, self.per_vector) as k:
            extents, shape = (self.lines - line, self.depth - k), (lanes, self.per_vector)
            tile, pitch = whole_tile(source.at(line, k), source[1:], extents, self.stored, shape)
            for each in range(lanes):
                code.prefetch(source.at(line + (lanes + each), k), 2)
            with code.loop(lanes // side) as square:
                start = tile + square * piece.size
                vectors = [
                    self._words(joined([code.load(piece, start + pitch * x) for x in range(i, lanes, side)]))
                    for i in range(side)
                ]
                first = k // self.per_word + square * side
                for i, words in enumerate(_transposed_within(vectors)):
                    code.store(words, target + (first + i) * self.width * self.word.size)

    def interleave(self) -> None:
        code, source, per_word = self.code, self.source, self.per_word
        vector = self.stored.vector(self.lanes)
        # Several rows at a time fill whole cache lines of each strip.
        rows = min(self.lanes, 4) * per_word
        with (
            code.loop(self.depth.round_up(self.per_vector), rows) as k,
            self._vectors_of_lines() as (line, target),
        ):
            extents, strides = (self.depth - k, self.lines - line), (source.stride, source.line_stride)
            tile, pitch = whole_tile(source.at(line, k), strides, extents, self.stored, (rows, self.lanes))
            for row in range(rows):
                code.prefetch(source.at(line, k + (row + _PREFETCH_ROWS)))
            for first in range(0, rows, per_word):
                elements = interleaved(
                    [code.load(vector, tile + pitch * (first + i)) for i in range(per_word)]
                )
                place = (k + first) // per_word * self.width
                code.store(self._words(elements), target + place * self.word.size)

    @contextmanager
    def _vectors_of_lines(self) -> Iterator[tuple[Value, Value]]:
        """Each vector's first line, and the address of its first words."""
        code = self.code
        with (
            code.loop((self.lines + self.width - 1) // self.width) as strip,
            code.loop(self.width, self.lanes) as within,
        ):
            yield strip * self.width + within, self.target + (strip * self.pitch + within * self.word.size)

    def _words(self, stored: Value) -> Value:
        spec = self.spec
        words = spec.arithmetic.elements(stored, spec.dtype, is_a=spec.is_a).viewed(self.word)
        if spec.arithmetic.flushes:
            self.watch.see(words)
        return words
