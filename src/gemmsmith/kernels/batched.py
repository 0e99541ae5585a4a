"""Batches of small matrices, which are bound by memory: `small` on tensor cores, and `tiny` off them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.epilogue import Epilogue, Placement
from gemmsmith.kernels.simt import fetch, zeros
from gemmsmith.kernels.spec import SmallSpec, TensorSpec, TinySpec
from gemmsmith.kernels.tensors import (
    Number,
    Tensor,
    batch_sizes,
    converted,
    declare,
    multiply_add,
    part_count,
    unravel,
    working_type,
)


class _Panel:
    """Declares an operand, in the order of axes that it has in memory, so that its tiles copy row by row."""

    def __init__(self, name: str, spec: TensorSpec, shape: tuple[T.Scalar, ...]) -> None:
        self.transposed, self._is_aligned = spec.unit_axis == -2, spec.alignment == 16
        in_rows = dataclasses.replace(spec, unit_axis=None if spec.unit_axis is None else -1)
        self._tensor = declare(name, in_rows, self._ordered(shape))

    def _ordered(self, index: tuple[T.Scalar, ...]) -> tuple[T.Scalar, ...]:
        return (*index[:-2], index[-1], index[-2]) if self.transposed else index

    def allocate(self, tiles: int, rows: int, columns: int) -> T.Buffer:
        return T.alloc_shared(self._ordered((tiles, rows, columns)), self._tensor.dtype)

    def start(self, origin: tuple[T.Scalar, ...], tile: T.Buffer) -> None:
        copy = T.async_copy if self._is_aligned else T.copy
        copy(self._tensor[self._ordered(origin)], tile)


def small(spec: SmallSpec) -> T.PrimFunc:
    """A warp, or a few, for each matrix.

    Nothing is pipelined. An SM holds dozens of tiles: while some are multiplied, the rest wait for memory.
    """
    product, rows, columns, depth = spec.product, spec.rows, spec.columns, spec.depth

    @T.prim_func
    def small() -> None:
        batch = batch_sizes("batch", product.batch_axes)
        m, n, k = (
            T.dynamic(name, multiple_of=unit) for name, unit in zip("MNK", spec.multiples, strict=True)
        )
        a, b = _Panel("a", product.a, (*batch, m, k)), _Panel("b", product.b, (*batch, k, n))
        epilogue = Epilogue(product.epilogue, (*batch, m, n))
        tiles = (*batch, T.ceildiv(m, rows), T.ceildiv(n, columns))
        blocks = T.ceildiv(math.prod(tiles), spec.tiles)
        with T.Kernel(blocks, threads=32 * spec.warps * spec.tiles) as block:
            left, right = a.allocate(spec.tiles, rows, depth), b.allocate(spec.tiles, depth, columns)
            with T.teams(32 * spec.warps) as slot:
                acc = T.alloc_fragment((rows, columns), product.accumulator)
                *matrix, tile_m, tile_n = (i.named("tile") for i in unravel(block * spec.tiles + slot, tiles))
                row, column = tile_m * rows, tile_n * columns
                T.clear(acc)
                T.pdl_sync()
                T.pdl_trigger()
                for start in T.serial(0, k, depth):
                    a.start((*matrix, row, start), left[slot])
                    b.start((*matrix, start, column), right[slot])
                    T.ptx_wait_group(0)
                    T.sync_threads()
                    T.gemm(left[slot], right[slot], acc, a.transposed, b.transposed)
                    T.sync_threads()
                if spec.staged:
                    staging = T.alloc_shared((spec.tiles, rows, columns), epilogue.out.dtype)
                    epilogue.apply(acc, Placement(matrix, row, column), into=staging[slot])
                    T.copy(staging[slot], epilogue.out[*matrix, row, column])
                else:
                    epilogue.apply(acc, Placement(matrix, row, column))

    return small


def _flat_size(name: str, matrix: int) -> Any:
    """If it is known to be whole vectors, no copy has to measure how much of its last one exists."""
    return T.dynamic(f"{name}_size", "int64", multiple_of=matrix)


class _Flat:
    """Declares an operand whose matrices follow one another, and reads them from shared memory."""

    def __init__(self, name: str, spec: TensorSpec, shape: Sequence[Any]) -> None:
        self._spec, self._order = spec, 1 if spec.unit_axis == -1 else -1
        self._lines, self._length = shape[-2:][:: self._order]
        self._parts = part_count(spec.dtype)
        size = _flat_size(name, self._lines * self._length * self._parts)
        self._tensor = T.parameter(name, T.Tensor((size,), real_part(spec.dtype), spec.alignment))

    @T.macro
    def start(self, first: T.Value, count: int) -> None:
        size = self._lines * self._length * self._parts
        # Giving it the matrices' own rows lets the compiler swizzle those that would share a bank.
        self._shared = T.alloc_shared((count * self._lines, self._length * self._parts), self._tensor.dtype)
        start, flat = T.int64(first) * size, T.view(self._shared, (count * size,))
        # The array may end inside a piece of `cp.async`, which compute-sanitizer takes for a stray read.
        if self._spec.alignment >= 4 and start + count * size <= self._tensor.shape[0]:
            T.async_copy(self._tensor[start], flat)
        else:
            T.copy(self._tensor[start], flat)

    def read(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar, part: T.Scalar) -> Any:
        """A row or column past the edge only ever feeds results that are dropped."""
        line, place = (row, column)[:: self._order]
        line, place = T.min(line, self._lines - 1), T.min(place, self._length - 1)
        return self._shared[matrix * self._lines + line, place * self._parts + part]


class _Strided:
    """Declares an operand with any strides."""

    def __init__(self, name: str, spec: TensorSpec, shape: Sequence[T.Scalar]) -> None:
        self._tensor, self._batch = Tensor(name, spec, shape), shape[:-2]

    def start(self, first: T.Value, count: int) -> None:
        self._first = first

    def read(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar, part: T.Scalar) -> Any:
        index = (*unravel(self._first + matrix, self._batch), row, column)
        return self._tensor.buffer[(*index, part) if self._tensor.dtype.is_complex else index]


# One row of a thread's results, with the parts of each side by side, and the column that each belongs to.
_Row = Callable[[T.Scalar], Any]


class _FlatResults:
    """Declares results that follow one another. They meet in shared memory, and leave in whole vectors."""

    def __init__(self, spec: TinySpec, batch: Sequence[T.Scalar]) -> None:
        self._spec, self._size, self._parts = spec, spec.m * spec.n, part_count(spec.product.accumulator)
        self._epilogue = Epilogue(spec.product.epilogue, (1, _flat_size("out", self._size)))

    def start(self, first: T.Value, count: int) -> None:
        self._offset = T.int64(first) * self._size
        self._count = count * self._size
        self._shared = T.alloc_shared(self._count * self._parts, real_part(self._spec.product.accumulator))

    def each(self, items: int) -> Iterable[T.Scalar]:
        """A parallel loop, which tells the compiler that no two threads write the same place."""
        return T.Parallel(items)

    def write(self, total: _Row, matrix: T.Scalar, row: T.Scalar, column: _Row) -> None:
        for place in T.vectorized(self._spec.columns * self._parts):
            self._put(total(place), matrix, row, column(place // self._parts), place % self._parts)

    @T.macro
    def _put(
        self, total: T.Scalar, matrix: T.Scalar, row: T.Scalar, column: T.Scalar, part: T.Scalar
    ) -> None:
        if row < self._spec.m and column < self._spec.n:
            self._shared[(matrix * self._size + row * self._spec.n + column) * self._parts + part] = total

    def finish(self) -> None:
        for i in T.Parallel(self._count):
            total = [self._shared[i * self._parts + part] for part in range(self._parts)]
            # Named, or else each use of a part would load it again.
            number = tuple(x.named("total") for x in total) if self._parts > 1 else total[0]
            self._epilogue.store(number, (0, self._offset + i))


class _StridedResults:
    """Declares results with any strides, which each thread writes for itself."""

    def __init__(self, spec: TinySpec, batch: Sequence[T.Scalar]) -> None:
        self._columns, self._parts = spec.columns, part_count(spec.product.accumulator)
        self._epilogue, self._batch = Epilogue(spec.product.epilogue, (*batch, spec.m, spec.n)), batch

    def start(self, first: T.Value, count: int) -> None:
        self._first = first

    @T.macro
    def each(self, items: int) -> Iterator[T.Scalar]:
        """A serial loop, in which a thread's neighbouring stores become one vector."""
        for first in T.serial(0, items, T.get_thread_extent()):
            item = first + T.get_thread_binding()
            if item < items:
                yield item

    def write(self, total: _Row, matrix: T.Scalar, row: T.Scalar, column: _Row) -> None:
        for j in T.vectorized(self._columns):
            number = tuple(total(j * self._parts + part) for part in range(self._parts))
            self._epilogue.store(number, (*unravel(self._first + matrix, self._batch), row, column(j)))

    def finish(self) -> None:
        """Nothing is held back."""


_Operand = _Flat | _Strided
_Results = _FlatResults | _StridedResults


class _Held:
    """A tile of a factor in one thread's registers. Complex parts lie along the contiguous axis."""

    def __init__(self, spec: TensorSpec, rows: int, columns: int, element: Callable[..., Any]) -> None:
        self._spec, parts = spec, part_count(spec.dtype)
        self._down, self._across = down, across = (parts, 1) if spec.unit_axis == -2 else (1, parts)
        self._tile = fetch(
            dataclasses.replace(spec, dtype=real_part(spec.dtype)),
            rows * down,
            columns * across,
            lambda i, j: element(i // down, j // across, i % down + j % across),
        )

    def number(self, i: T.Value, j: T.Value) -> Number:
        down, across = self._down, self._across
        first = self._tile[i * down, j * across]
        if not self._spec.dtype.is_complex:
            return (first,)
        second = self._tile[i * down + down - 1, j * across + across - 1]
        return first, -second if self._spec.conjugated else second


def _compute(spec: TinySpec, a: _Operand, b: _Operand, results: _Results, item: T.Scalar) -> None:
    """One thread's results. Its rows lie apart, and so do its columns unless they fill whole vectors."""
    product, (threads_m, threads_n) = spec.product, spec.shares
    matrix, top, left = unravel(item, (spec.matrices, threads_m, threads_n))
    depth, parts = math.gcd(spec.k, 4, 16 // product.accumulator.itemsize), part_count(product.accumulator)
    acc = zeros(product.accumulator, spec.rows, spec.columns * parts)
    working = working_type(product.accumulator)
    # A complex result is stored as a vector of its own.
    is_spread = spec.n % spec.columns or (parts > 1 and "out" not in spec.flat)

    def column(j: T.Scalar) -> Any:
        return left + j * threads_n if is_spread else left * spec.columns + j

    def add_step(start: T.Scalar) -> None:
        x = _Held(
            product.a, spec.rows, depth, lambda i, k, p: a.read(matrix, top + i * threads_m, start + k, p)
        )
        y = _Held(product.b, depth, spec.columns, lambda k, j, p: b.read(matrix, start + k, column(j), p))
        for k in T.unroll(depth):
            for i in T.unroll(spec.rows):
                for j in T.unroll(spec.columns):
                    p, q = converted(x.number(i, k), working), converted(y.number(k, j), working)
                    total = tuple(acc[i, j * parts + part] for part in range(parts))
                    for part, value in enumerate(multiply_add(p, q, total)):
                        acc[i, j * parts + part] = value

    def write_row(i: T.Value) -> None:
        part_type = real_part(product.accumulator)
        results.write(lambda place: T.cast(acc[i, place], part_type), matrix, top + i * threads_m, column)

    for start in T.serial(0, spec.k, depth):
        add_step(start)
    for i in T.unroll(spec.rows):
        write_row(i)


def tiny(spec: TinySpec) -> T.PrimFunc:
    """Matrices with a few elements a side, on the ordinary multiply-add units.

    Matrices that follow one another in memory reach shared memory as one flat run, in 16-byte pieces whatever
    their size. Results may leave the same way. Any others are read and written where they lie, with
    neighbouring threads at neighbouring results.
    """
    product, m, n, k = spec.product, spec.m, spec.n, spec.k
    items = spec.matrices * math.prod(spec.shares)

    @T.prim_func
    def tiny() -> None:
        count = T.parameter("count", T.int32)
        T.assume(count > 0)
        batch = batch_sizes("batch", product.batch_axes)
        a = (_Flat if "a" in spec.flat else _Strided)("a", product.a, (*batch, m, k))
        b = (_Flat if "b" in spec.flat else _Strided)("b", product.b, (*batch, k, n))
        results = (_FlatResults if "out" in spec.flat else _StridedResults)(spec, batch)
        with T.Kernel(T.ceildiv(count, spec.matrices), threads=spec.threads) as block:
            T.pdl_sync()
            T.pdl_trigger()
            for operand in (a, b, results):
                operand.start(block * spec.matrices, spec.matrices)
            if "a" in spec.flat or "b" in spec.flat:
                T.ptx_wait_group(0)
                T.sync_threads()
            for item in results.each(items):
                _compute(spec, a, b, results, item)
            results.finish()

    return tiny
