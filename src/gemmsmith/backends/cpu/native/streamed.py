"""Sweeps for a `b` of few columns. They read `a` once, where it lies, and widen it in registers.

`b` is packed in lines, and each column's sums are contiguous.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.backends.cpu.memory import CACHE_LINE
from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.arithmetic import (
    Arithmetic,
    ExponentWatch,
    add_widened_products,
    may_underflow,
)
from gemmsmith.backends.cpu.native.job import SWEEP, Block, Job, Matrix
from gemmsmith.backends.cpu.native.pack import interleaved, joined, padded_copy, whole_tile
from gemmsmith.core.dtypes import DType
from gemmsmith.runtime.native.builder import Builder, Type, Value, Variable
from gemmsmith.runtime.native.compiler import Processor

AXPY_VECTORS = 2
_MOST_UNROLLED = 4
_AHEAD_BYTES = 512


def most_columns(processor: Processor) -> int:
    """In one pass of `Dot`."""
    return 6 if processor.vector_registers == 32 else 4


def lane_sums(vectors: Sequence[Value]) -> Value:
    """The sum of each vector's lanes, as one vector."""
    count = 1 << (len(vectors) - 1).bit_length()
    value = joined([*vectors, *vectors[: count - len(vectors)]])
    length = vectors[0].type.lanes or 1
    while length > 1:
        length //= 2
        low = [2 * length * i + lane for i in range(count) for lane in range(length)]
        value = value.shuffled(low) + value.shuffled([lane + length for lane in low])
    return value.shuffled(range(len(vectors)))


@dataclass(frozen=True)
class Dot:
    """For an `a` whose rows are contiguous: a tile of dot products, each with a vector's lanes along K."""

    dtype: DType
    arithmetic: Arithmetic
    columns: int

    SIGNATURE: ClassVar[tuple[Type, ...]] = SWEEP

    def rows(self, processor: Processor) -> int:
        needs_temporary = self.arithmetic.instruction == "pairs"
        return min(4, (processor.vector_registers - 1 - needs_temporary) // (self.columns + 1))

    def write(self, code: Builder, processor: Processor) -> None:
        _Dots(code, self, processor).write()


class _Dots:
    def __init__(self, code: Builder, spec: Dot, processor: Processor) -> None:
        self.code, self.spec, self.arithmetic = code, spec, spec.arithmetic
        self.rows, self.lanes = spec.rows(processor), spec.arithmetic.lanes(processor)
        self.job, self.block = Job.read(code.parameters[0]), Block(*code.parameters[1:])
        self.a, self.vector = Matrix.read(self.block.a), spec.arithmetic.word.vector(self.lanes)
        self.per_vector = self.lanes * spec.arithmetic.depth
        self.stored = narrow.stored(spec.dtype).vector(self.per_vector)
        self.unroll = max(1, min(_MOST_UNROLLED, CACHE_LINE // self.stored.size))
        self.whole = self.block.depth & -(self.unroll * self.per_vector)

    def write(self) -> None:
        code, block, a, arithmetic = self.code, self.block, self.a, self.arithmetic
        if arithmetic.flips_a:
            with code.when(block.b_is_new > 0):
                self._find_starts()
        # A tile's rows lie far apart, so that each one's next row continues its stream through memory.
        apart = (block.rows + (self.rows - 1)) // self.rows
        with code.loop(apart) as row:
            # The last row stands for any beyond it.
            lines = (code.minimum(row + apart * i, block.rows - 1) for i in range(self.rows))
            sources = [a.at(block.row + line, block.k) for line in lines]
            rest, shape = code.variable(sources[0]), (self.rows, self.unroll * self.per_vector)
            with code.when(self.whole < block.depth):
                extents = (block.rows - row + apart - 1) // apart, block.depth - self.whole
                start = sources[0] + self.whole * a.stride
                rest.set(
                    padded_copy(
                        start, (a.line_stride * apart, a.stride), extents, self.stored.vector(None), shape
                    )
                )
            with code.loop(block.columns, self.spec.columns) as column:
                totals = [
                    [code.variable(self._start(column + j)) for j in range(self.spec.columns)]
                    for _ in sources
                ]
                watch = ExponentWatch(code, self.lanes) if arithmetic.flushes else None
                self._add_up(arithmetic.add_products, totals, sources, rest.get(), column, watch)
                if watch is not None:
                    with code.when(may_underflow(watch.smallest(), block.b_exponent), likely=False):
                        for total in (each for line in totals for each in line):
                            total.set(code.constant(self.vector, 0))
                        self._add_up(add_widened_products, totals, sources, rest.get(), column, None)
                self._add_to_sums(row, apart, column, totals)

    def _add_to_sums(self, row: Value, apart: Value, column: Value, totals: list[list[Variable]]) -> None:
        code, block, word = self.code, self.block, self.arithmetic.word
        for j, vectors in enumerate(zip(*totals, strict=True)):
            sums = lane_sums([each.get() for each in vectors])
            for i in range(self.rows):
                place = block.sums + ((column + j) * self.job.sums_column + (row + apart * i) * word.size)
                code.store(
                    code.select(block.k > 0, code.load(word, place) + sums.lane(i), sums.lane(i)), place
                )

    def _b(self, column: Value, k: Value) -> Value:
        offset = column * self.job.b_pitch + k * self.arithmetic.element.size
        return self.code.load(self.vector, self.block.b + offset)

    def _find_starts(self) -> None:
        code, zeros = self.code, self.arithmetic.flipped_zeros(self.code, self.lanes)
        with code.loop(self.block.columns.round_up(self.spec.columns)) as column:
            total = code.variable(code.constant(self.vector, 0))
            with code.loop(self.block.depth, self.per_vector) as k:
                total.set(self.arithmetic.add_products(total.get(), zeros, self._b(column, k)))
            code.store(-total.get(), self.block.spare + column * self.vector.size)

    def _start(self, column: Value) -> Value:
        if self.arithmetic.flips_a:
            return self.code.load(self.vector, self.block.spare + column * self.vector.size)
        return self.code.constant(self.vector, 0)

    def _add_up(
        self,
        add_products: Callable[[Value, Value, Value], Value],
        totals: list[list[Variable]],
        sources: list[Value],
        rest: Value,
        column: Value,
        watch: ExponentWatch | None,
    ) -> None:
        code, arithmetic, size = self.code, self.arithmetic, self.spec.dtype.itemsize

        def step(pointers: list[Value], k: Value) -> None:
            loaded = (code.load(self.stored, each) for each in pointers)
            factors = [
                arithmetic.elements(x, self.spec.dtype, is_a=True).viewed(arithmetic.word) for x in loaded
            ]
            for factor in factors if watch else ():
                watch.see(factor)  # type: ignore[union-attr]
            for j in range(self.spec.columns):
                term = self._b(column + j, k)
                for factor, line in zip(factors, totals, strict=True):
                    line[j].set(add_products(line[j].get(), factor, term))

        with code.loop(self.whole, self.unroll * self.per_vector) as first:
            for source in sources:
                code.prefetch(source + (first * size + _AHEAD_BYTES))
            for k in (first + i * self.per_vector for i in range(self.unroll)):
                step([source + k * size for source in sources], k)
        with code.loop(self.block.depth, self.per_vector, self.whole) as k:
            start = rest + (k - self.whole) * size
            step([start + i * self.unroll * self.stored.size for i in range(self.rows)], k)


@dataclass(frozen=True)
class Axpy:
    """For an `a` whose columns are contiguous: a few of them at a time are scaled and added to the sums."""

    dtype: DType
    arithmetic: Arithmetic

    SIGNATURE: ClassVar[tuple[Type, ...]] = SWEEP

    def write(self, code: Builder, processor: Processor) -> None:
        job, block, arithmetic = Job.read(code.parameters[0]), Block(*code.parameters[1:]), self.arithmetic
        a, lanes, word = Matrix.read(block.a), arithmetic.lanes(processor), arithmetic.word
        stored, words = narrow.stored(self.dtype).vector(lanes), min(lanes, processor.vector_registers // 4)
        shape = depth, width = words * arithmetic.depth, AXPY_VECTORS * lanes
        with code.when(block.k.equals(0)):
            code.clear(block.sums, block.columns * job.sums_column)
        with code.loop(block.depth, depth) as k, code.loop(block.rows, width) as row:
            source, extents = a.at(block.row + row, block.k + k), (block.depth - k, block.rows - row)
            tile, pitch = whole_tile(source, (a.stride, a.line_stride), extents, stored.vector(None), shape)
            for i in range(depth):
                code.prefetch(source + a.stride * (depth + i), 2)

            def factor(vector: int, first: int) -> Value:
                starts = (
                    tile + (pitch * (first + i) + vector * stored.size) for i in range(arithmetic.depth)
                )
                elements = interleaved([code.load(stored, start) for start in starts])
                return arithmetic.elements(elements, self.dtype, is_a=True).viewed(word)

            factors = [[factor(v, i) for i in range(0, depth, arithmetic.depth)] for v in range(AXPY_VECTORS)]
            with code.loop(block.columns) as column:
                b = block.b + (column * job.b_pitch + k * arithmetic.element.size)
                terms = [code.load(word, b + i * word.size).splat(lanes) for i in range(words)]
                for vector, own in enumerate(factors):
                    place = block.sums + (column * job.sums_column + (row + vector * lanes) * word.size)
                    total = code.constant(word.vector(lanes), 0)
                    for x, y in zip(own, terms, strict=True):
                        total = arithmetic.add_products(total, x, y)
                    code.store(code.load(total.type, place) + total, place)
