"""The register-blocked sweep: outer products of a few rows of `a` with a strip of `b` (Goto's method).

K is cut into chunks of `CHUNK` words. Each is one chain of multiply-adds from zero, which is then added to
the sum. Padding sends every element through the same instructions, so with plain multiply-adds neither the
tile, nor the strides, nor the sharing of the work can change a bit.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.backends.cpu.memory import CACHE_LINE
from gemmsmith.backends.cpu.native.arithmetic import Arithmetic, add_widened_products, may_underflow
from gemmsmith.backends.cpu.native.job import SWEEP, Block, Job, Matrix
from gemmsmith.runtime.native.builder import Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

CHUNK = 256
# The rows of `a` that are packed at once into a strip. Every tile's height and vector's length divides it.
STRIP_ROWS = 48
# The words from one packed line of `a` to the next, which keeps them in different sets of the cache.
_LINE_PITCH = CHUNK + 16
# The words that a sweep keeps in its spare memory, beside one for each column.
SPARE_WORDS = STRIP_ROWS * CHUNK


def tiles(processor: Processor) -> dict[int, int]:
    """The height of the tile for each width in vectors, widest first."""
    return {4: 6, 3: 8, 2: 12, 1: 12} if processor.vector_registers == 32 else {3: 4, 2: 6, 1: 12}


@dataclass(frozen=True)
class Blocked:
    arithmetic: Arithmetic
    # The tile of sums in registers.
    rows: int
    vectors: int
    a_in_strips: bool

    SIGNATURE: ClassVar[tuple[Type, ...]] = SWEEP

    def write(self, code: Builder, processor: Processor) -> None:
        _Sweep(code, self, self.arithmetic.lanes(processor)).write()


class _Sweep:
    def __init__(self, code: Builder, spec: Blocked, lanes: int) -> None:
        self.code, self.spec, self.lanes, self.arithmetic = code, spec, lanes, spec.arithmetic
        self.job, self.block = Job.read(code.parameters[0]), Block(*code.parameters[1:])
        self.a = Matrix.read(self.block.a)
        self.vector, self.size = spec.arithmetic.word.vector(lanes), spec.arithmetic.word.size
        self.width, self.unroll = spec.vectors * lanes, min(4, lanes)
        # Where VNNI's sums start, for each column.
        self.starts = self.block.spare + SPARE_WORDS * self.size

    def write(self) -> None:
        code, spec, job, block = self.code, self.spec, self.job, self.block
        panel, chunk = STRIP_ROWS if spec.a_in_strips else spec.rows, CHUNK * self.arithmetic.depth
        if self.arithmetic.flips_a:
            with code.when(block.b_is_new > 0):
                self._find_starts()
        with (
            code.loop(block.rows, panel) as first,
            code.loop(block.depth, chunk) as k,
        ):
            rows, depth = code.minimum(block.rows - first, panel), code.minimum(block.depth - k, chunk)
            corner = block.row + first, block.k + k
            layout = block.spare, panel, _LINE_PITCH * self.size
            exponent = code.call(job.pack_a, block.a, *corner, rows, depth, *layout)
            is_last = block.depth - k < chunk + 1
            next_row = corner[0] + code.select(is_last, code.index(panel), 0)
            next_k = code.select(is_last, block.k, corner[1] + chunk)
            ahead = self.a.address + (next_row * self.a.line_stride + (next_k * job.a_bits >> 3))
            with (
                code.loop(code.minimum(block.columns, block.reach + first + panel), self.width) as column,
                code.loop(rows if spec.a_in_strips else 1, spec.rows) as row,
            ):
                a, b = block.spare + row * self.size, self._b(column, k)
                sums = block.sums + ((first + row) * job.sums_row + column * self.size)
                arguments = a, b, sums, column, k, depth, ahead
                if self.arithmetic.flushes:
                    is_tiny = may_underflow(exponent, block.b_exponent)
                    with code.when(is_tiny, likely=False):
                        self._tile(add_widened_products, 1, *arguments)
                    with code.when(~is_tiny):
                        self._tile(self.arithmetic.add_products, self.unroll, *arguments)
                else:
                    self._tile(self.arithmetic.add_products, self.unroll, *arguments)

    def _b(self, column: Value, k: Value) -> Value:
        strip = column // self.width * self.job.b_pitch
        return self.block.b + (strip + k * (self.width * self.arithmetic.element.size))

    def _b_vectors(self, b: Value, word: Value) -> list[Value]:
        start = b + word * (self.width * self.size)
        return [self.code.load(self.vector, start + i * self.vector.size) for i in range(self.spec.vectors)]

    def _words(self, depth: Value) -> Value:
        return (depth + (self.arithmetic.depth - 1)) // self.arithmetic.depth

    def _find_starts(self) -> None:
        code, zeros = self.code, self.arithmetic.flipped_zeros(self.code, self.lanes)
        with code.loop(self.block.columns, self.width) as column:
            totals = [code.variable(code.constant(self.vector, 0)) for _ in range(self.spec.vectors)]
            b = self._b(column, code.index(0))
            with code.loop(self._words(self.block.depth)) as word:
                for total, words in zip(totals, self._b_vectors(b, word), strict=True):
                    total.set(self.arithmetic.add_products(total.get(), zeros, words))
            for i, total in enumerate(totals):
                code.store(-total.get(), self.starts + (column + i * self.lanes) * self.size)

    def _tile(
        self,
        add_products: Callable[[Value, Value, Value], Value],
        unroll: int,
        *arguments: Value,
    ) -> None:
        code, spec, job = self.code, self.spec, self.job
        a, b, sums, column, k, depth, ahead = arguments
        starts = [code.constant(self.vector, 0)] * spec.vectors
        if self.arithmetic.flips_a:
            found = (self.starts + (column + i * self.lanes) * self.size for i in range(spec.vectors))
            starts = [code.select(k.equals(0), code.load(self.vector, each), 0) for each in found]
        chains = [[code.variable(start) for start in starts] for _ in range(spec.rows)]
        with code.loop(spec.rows) as row:
            for offset in range(0, self.width * self.size, CACHE_LINE):
                code.prefetch(sums + (row * job.sums_row + offset))
        down, along = (1, STRIP_ROWS) if spec.a_in_strips else (_LINE_PITCH, 1)
        with code.loop(self._words(depth), unroll) as first:
            if not spec.a_in_strips and unroll > 1:
                self._prefetch(ahead, first)
            a, b = a + first * (along * self.size), b + first * (self.width * self.size)
            for word in range(unroll):
                terms, factors = self._b_vectors(b, code.index(word)), a + word * along * self.size
                for i, row_chains in enumerate(chains):
                    factor = code.load(self.arithmetic.word, factors + i * down * self.size).splat(self.lanes)
                    for term, chain in zip(terms, row_chains, strict=True):
                        chain.set(add_products(chain.get(), factor, term))
        places = [
            (chain, sums + (job.sums_row * i + j * self.vector.size))
            for i, row_chains in enumerate(chains)
            for j, chain in enumerate(row_chains)
        ]
        with code.when(self.block.k + k > 0):
            for chain, place in places:
                chain.set(code.load(self.vector, place) + chain.get())
        for chain, place in places:
            code.store(chain.get(), place)

    def _prefetch(self, ahead: Value, word: Value) -> None:
        """A share of the next chunk of `a`. Each cache line's worth of words goes through all of its rows."""
        per_line = CACHE_LINE // self.size
        turns = per_line // self.unroll
        rows = -(-self.spec.rows // turns)
        row = word // self.unroll % turns * rows
        along = (word & -per_line) * (self.job.a_bits * self.arithmetic.depth) >> 3
        for i in range(rows):
            self.code.prefetch(ahead + ((row + i) * self.a.line_stride + along), 2)
