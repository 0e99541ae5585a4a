"""Batches of matrices with a few elements a side, on the ordinary multiply-add units.

Matrices that follow one another in memory reach shared memory as one flat run, in 16-byte pieces whatever
their size. Results may leave the same way. Any others are read and written where they lie, with neighbouring
threads at neighbouring results.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.streaming.config import TinyConfig
from gemmsmith.kernels.streaming.registers import add_product, fetch, zeros
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel


def _flat_size(name: str, matrix: int) -> Any:
    """If it is known to be whole vectors, no copy has to measure how much of its last one exists."""
    return T.dynamic(f"{name}_size", "int64", multiple_of=matrix)


class _Flat:
    """Declares a factor whose matrices follow one another, and reads them from shared memory."""

    def __init__(self, name: str, form: TensorForm, shape: Sequence[Any]) -> None:
        self._form, self._order = form, 1 if form.unit_axis == -1 else -1
        self._lines, self._length = shape[-2:][:: self._order]
        size = _flat_size(name, self._lines * self._length)
        self._tensor = T.parameter(name, T.Tensor((size,), form.dtype, form.alignment))

    @T.macro
    def start(self, first: T.Value, count: int) -> None:
        size = self._lines * self._length
        # Giving it the matrices' own rows lets the compiler swizzle those that would share a bank.
        self._shared = T.alloc_shared((count * self._lines, self._length), self._form.dtype)
        start, flat = T.int64(first) * size, T.view(self._shared, (count * size,))
        # The array may end inside a piece of `cp.async`, which compute-sanitizer takes for a stray read.
        if self._form.alignment >= 4 and start + count * size <= self._tensor.shape[0]:
            T.async_copy(self._tensor[start], flat)
        else:
            T.copy(self._tensor[start], flat)

    def read(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> Any:
        """A row or column past the edge only ever feeds results that are dropped."""
        line, place = (row, column)[:: self._order]
        return self._shared[
            matrix * self._lines + T.min(line, self._lines - 1), T.min(place, self._length - 1)
        ]


class _Strided:
    """Declares a factor with any strides."""

    def __init__(self, name: str, form: TensorForm, shape: Sequence[T.Scalar]) -> None:
        self._tensor, self._batch = declare(name, form, shape), shape[:-2]

    def start(self, first: T.Value, count: int) -> None:
        self._first = first

    def read(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> Any:
        return self._tensor[*unravel(self._first + matrix, self._batch), row, column]


class _FlatResults:
    """Declares results that follow one another. They meet in shared memory, and leave in whole vectors."""

    def __init__(self, config: TinyConfig, batch: Sequence[T.Scalar]) -> None:
        self._config, self._size = config, config.m * config.n
        self._epilogue = Epilogue(config.product.epilogue, (1, _flat_size("out", self._size)))

    def start(self, first: T.Value, count: int) -> None:
        self._offset = T.int64(first) * self._size
        self._shared = T.alloc_shared(count * self._size, self._config.product.accumulator)

    def each(self, items: int) -> Iterable[T.Scalar]:
        """A parallel loop, which tells the compiler that no two threads write the same place."""
        return T.Parallel(items)

    @T.macro
    def write(self, total: T.Scalar, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> None:
        if row < self._config.m and column < self._config.n:
            self._shared[matrix * self._size + row * self._config.n + column] = total

    def finish(self) -> None:
        for i in T.Parallel(*self._shared.shape):
            self._epilogue.store(self._shared[i], (0, self._offset + i))


class _StridedResults:
    """Declares results with any strides, which each thread writes for itself."""

    def __init__(self, config: TinyConfig, batch: Sequence[T.Scalar]) -> None:
        self._epilogue, self._batch = Epilogue(config.product.epilogue, (*batch, config.m, config.n)), batch

    def start(self, first: T.Value, count: int) -> None:
        self._first = first

    @T.macro
    def each(self, items: int) -> Iterator[T.Scalar]:
        """A serial loop, in which a thread's neighbouring stores become one vector."""
        for first in T.serial(0, items, T.get_thread_extent()):
            item = first + T.get_thread_binding()
            if item < items:
                yield item

    def write(self, total: T.Scalar, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> None:
        self._epilogue.store(total, (*unravel(self._first + matrix, self._batch), row, column))

    def finish(self) -> None:
        """Nothing is held back."""


_Factor = _Flat | _Strided
_Results = _FlatResults | _StridedResults


def _compute(config: TinyConfig, a: _Factor, b: _Factor, results: _Results, item: T.Scalar) -> None:
    """One thread's results. Its rows lie apart, and so do its columns unless they fill whole runs."""
    product, (down, across) = config.product, config.shares
    matrix, top, left = unravel(item, (config.matrices, down, across))
    depth = math.gcd(config.k, 4, 16 // product.accumulator.itemsize)
    sums = zeros(product.accumulator, config.rows, config.columns)

    def column(j: T.Scalar) -> Any:
        return left + j * across if config.n % config.columns else left * config.columns + j

    def add_step(start: T.Scalar) -> None:
        x = fetch(product.a, config.rows, depth, lambda i, k: a.read(matrix, top + i * down, start + k))
        y = fetch(product.b, depth, config.columns, lambda k, j: b.read(matrix, start + k, column(j)))
        add_product(x, y, sums)

    for start in T.serial(0, config.k, depth):
        add_step(start)
    for i in T.unroll(config.rows):
        for j in T.vectorized(config.columns):
            results.write(T.cast(sums[i, j], product.accumulator), matrix, top + i * down, column(j))


def kernel(config: TinyConfig) -> T.PrimFunc:
    product, m, n, k = config.product, config.m, config.n, config.k
    items = config.matrices * math.prod(config.shares)

    @T.prim_func
    def tiny() -> None:
        count = T.parameter("count", T.int32)
        T.assume(count > 0)
        batch = batch_sizes("batch", product.batch_axes)
        a = (_Flat if "a" in config.flat else _Strided)("a", product.a, (*batch, m, k))
        b = (_Flat if "b" in config.flat else _Strided)("b", product.b, (*batch, k, n))
        results = (_FlatResults if "out" in config.flat else _StridedResults)(config, batch)
        with T.Kernel(T.ceildiv(count, config.matrices), threads=config.threads) as block:
            T.pdl_sync()
            T.pdl_trigger()
            for operand in (a, b, results):
                operand.start(block * config.matrices, config.matrices)
            if "a" in config.flat or "b" in config.flat:
                T.ptx_wait_group(0)
                T.sync_threads()
            for item in results.each(items):
                _compute(config, a, b, results, item)
            results.finish()

    return tiny
