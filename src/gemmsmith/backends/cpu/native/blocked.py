"""A register-blocked real product in which every element is summed in the same order.

K is cut into blocks of `BLOCK`. Each block is one chain of multiply-adds from zero, which is scaled by alpha
and added to the result. Every element goes through the same instructions: at an edge the last row or column
is repeated and the surplus is dropped. So how the work is shared out cannot change a bit.
"""

from __future__ import annotations

import functools
import itertools

import numpy as np

from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cpu.memory import CACHE_LINE, Array, log_call
from gemmsmith.backends.cpu.native import compiler
from gemmsmith.backends.cpu.native.builder import DOUBLE, INDEX, POINTER, REAL_OF_SIZE, Builder, Value, zero
from gemmsmith.backends.cpu.native.walk import Walk, merged_axes, walk
from gemmsmith.core.integers import ceildiv

BLOCK = 256
_ROWS_IN_REGISTERS = 6
_GATHERED_COLUMNS = 8  # Few enough streams for one set of the first-level cache.
# One block of a task's rows of `a` stays in the second-level cache.
_TASK_COLUMN_BYTES = 1536
_TASK_COLUMNS = 256
_TASK_PRODUCTS = 2**23


def multiply(a: Array, b: Array, out: Array, alpha: float, beta: float) -> None:
    """The rows of `a` and `out` must be contiguous."""
    log_call("blocked", a, b, out, alpha, beta)
    (m, n), k, size = out.shape[-2:], a.shape[-1], out.itemsize
    host = compiler.processor()
    lanes = host.vector_bytes // size
    vectors = min(host.vector_registers // 8, ceildiv(n, lanes))
    kernel = _kernel(size, lanes, vectors)
    batch = Walk((a, b, out), merged_axes((a, b, out), out.shape[:-2]))
    height = min(m, _TASK_COLUMN_BYTES // size)
    products = max(height, _ROWS_IN_REGISTERS) * max(min(n, _TASK_COLUMNS), lanes) * k
    length = max(1, _TASK_PRODUCTS // products)
    strides = a_row, _, b_column, out_row = a.strides[-2], *b.strides[-2:], out.strides[-2]

    def task(corner: tuple[int, int, int]) -> None:
        start, row, column = corner
        offsets = row * a_row, column * b_column, row * out_row + column * size
        addresses = map(sum, zip(batch.addresses, offsets, strict=True))
        sizes = min(height, m - row), min(_TASK_COLUMNS, n - column), k
        strip = np.empty(BLOCK * vectors * host.vector_bytes + CACHE_LINE, np.uint8)
        aligned = strip.ctypes.data + -strip.ctypes.data % CACHE_LINE
        kernel(*batch.span(start, length), *addresses, *sizes, *strides, aligned, alpha, beta)

    corners = range(0, batch.count, length), range(0, m, height), range(0, n, _TASK_COLUMNS)
    threads.for_each(task, list(itertools.product(*corners)), alone=batch.count * m * n * k < _TASK_PRODUCTS)


@functools.lru_cache(maxsize=16)
def _kernel(size: int, lanes: int, vectors: int) -> compiler.Kernel:
    code = Builder()
    with walk(code, 3) as pointers:
        _Product(code, size, lanes, vectors).write(*pointers)
    return compiler.compile_kernel(code, f"a blocked float{8 * size} product {lanes * vectors} columns wide")


class _Product:
    """Writes the code for one matrix: a strip of `b` is packed, then passed by every group of rows of `a`."""

    def __init__(self, code: Builder, size: int, lanes: int, vectors: int) -> None:
        self.code, self.size, self.lanes, self.width = code, size, lanes, lanes * vectors
        self.real = REAL_OF_SIZE[size]
        self.m, self.n, self.k = (code.parameter(INDEX) for _ in range(3))
        self.a_row, self.b_row, self.b_column, self.out_row = (code.parameter(INDEX) for _ in range(4))
        self.strip = code.parameter(POINTER)
        self.alpha, self.beta = (code.cast("fptrunc", code.parameter(DOUBLE), self.real) for _ in range(2))

    def write(self, a: Value, b: Value, out: Value) -> None:
        code = self.code
        with code.loop(self.k, BLOCK) as k, code.loop(self.n, self.width) as column:
            depth = code.minimum(code.apply("sub", self.k, k), BLOCK)
            columns = code.minimum(code.apply("sub", self.n, column), self.width)
            beta = code.select(code.compare("icmp eq", k, 0), self.beta, Value(self.real, "1.0"))
            self._pack(code.offset(code.offset(b, k, self.b_row), column, self.b_column), depth, columns)
            with code.loop(self.m, _ROWS_IN_REGISTERS) as row:
                rows = code.minimum(code.apply("sub", self.m, row), _ROWS_IN_REGISTERS)
                sums = self._sum(code.offset(code.offset(a, row, self.a_row), k, self.size), rows, depth)
                corner = code.offset(code.offset(out, row, self.out_row), column, self.size)
                self._add_to(corner, sums, rows, columns, beta)

    def _element(self, block: Value, row: Value | int, column: Value | int) -> Value:
        """In the strip or the sums, whose rows are `width` long."""
        return self.code.offset(self.code.offset(block, row, self.width * self.size), column, self.size)

    def _clamped(self, base: Value, first: Value, count: int, limit: Value, stride: Value) -> list[Value]:
        """Pointers to `count` rows or columns from `first` on, with the last one standing for any beyond."""
        code, last = self.code, self.code.apply("sub", limit, 1)
        return [
            code.offset(base, code.minimum(code.apply("add", first, i), last), stride) for i in range(count)
        ]

    def _pack(self, b: Value, depth: Value, columns: Value) -> None:
        code, group = self.code, min(_GATHERED_COLUMNS, self.lanes)
        contiguous = code.compare("icmp eq", self.b_column, self.size)
        whole = code.apply("and", contiguous, code.compare("icmp eq", columns, self.width))
        with code.when(whole), code.loop(depth) as k:
            row = code.load(self.real.vector(self.width), code.offset(b, k, self.b_row))
            code.store(row, self._element(self.strip, k, 0))
        with code.when(code.apply("xor", whole, 1)), code.loop(self.width, group) as first:
            sources = self._clamped(b, first, group, columns, self.b_column)
            with code.loop(depth) as k:
                scalars = [code.load(self.real, code.offset(source, k, self.b_row)) for source in sources]
                code.store(code.vector(scalars), self._element(self.strip, k, first))

    def _sum(self, a: Value, rows: Value, depth: Value) -> Value:
        """One block's chains for a group of rows. Returns where the sums are."""
        code, vector = self.code, self.real.vector(self.lanes)
        columns = range(0, self.width, self.lanes)
        sources = self._clamped(a, zero(INDEX), _ROWS_IN_REGISTERS, rows, self.a_row)
        chains = [[code.variable(zero(vector)) for _ in columns] for _ in sources]
        with code.loop(depth) as k:
            terms = [code.load(vector, self._element(self.strip, k, column)) for column in columns]
            for source, row_chains in zip(sources, chains, strict=True):
                factor = code.splat(code.load(self.real, code.offset(source, k, self.size)), self.lanes)
                for term, chain in zip(terms, row_chains, strict=True):
                    chain.set(code.multiply_add(factor, term, chain.get()))
        sums = code.slot(self.real.vector(_ROWS_IN_REGISTERS * self.width))
        for row, row_chains in enumerate(chains):
            for column, chain in zip(columns, row_chains, strict=True):
                code.store(chain.get(), self._element(sums, row, column))
        return sums

    def _add_to(self, out: Value, sums: Value, rows: Value, columns: Value, beta: Value) -> None:
        code = self.code
        in_vectors = code.apply("and", columns, -self.lanes)
        with code.loop(rows) as row:
            source, target = self._element(sums, row, 0), code.offset(out, row, self.out_row)
            with code.loop(in_vectors, self.lanes) as column:
                self._update(source, target, column, self.lanes, beta)
            with code.loop(code.apply("sub", columns, in_vectors)) as extra:
                self._update(source, target, code.apply("add", in_vectors, extra), 1, beta)

    def _update(self, sums: Value, out: Value, column: Value, lanes: int, beta: Value) -> None:
        code, vector = self.code, self.real.vector(lanes)
        target = code.offset(out, column, self.size)
        block = code.load(vector, code.offset(sums, column, self.size))
        total = code.variable(code.apply("fmul", code.splat(self.alpha, lanes), block))
        with code.when(code.compare("fcmp une", beta, zero(self.real))):
            earlier = code.apply("fmul", code.splat(beta, lanes), code.load(vector, target))
            total.set(code.apply("fadd", earlier, total.get()))
        code.store(total.get(), target)
