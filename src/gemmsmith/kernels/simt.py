"""The SIMT product: any types and strides, on the ordinary multiply-add units.

One thread sums an element's terms, or one split of them, from first to last. So its bits depend on where K is
split, but on neither the kernel nor the other sizes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.copy import each_element
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.grouped import GroupedTiles
from gemmsmith.kernels.ragged import Layout, takes
from gemmsmith.kernels.scales import BlockScales
from gemmsmith.kernels.spec import RaggedSpec, SimtSpec, TensorSpec
from gemmsmith.kernels.tensors import (
    MOST_BLOCKS,
    Index,
    Number,
    Tensor,
    converted,
    multiply_add,
    part_count,
    sizes,
    unravel,
    working_type,
)

# A block's threads form a square, and each takes its rows and columns in runs of RUN: one vector from shared
# memory.
SIDE, RUN = 16, 4
THREADS = SIDE * SIDE
# A tile's indices in the batch, its first row and its first column.
Corner = tuple[Index, T.Scalar, T.Scalar]


def kernel(spec: SimtSpec, width: int, depth: int) -> T.PrimFunc:
    return _pointwise(spec) if width == 1 else _tiled(spec, width, depth)


class Readable(Protocol):
    dtype: DType

    def read(self, index: Index) -> Number: ...


class Operands:
    """What the kernels multiply. The tensors, `first_k:k` and the epilogue are those of the tile in hand.

    Declares the parameters that both kernels have, and with split-K, `split_length`.
    """

    def __init__(self, spec: SimtSpec) -> None:
        self.accumulator, self.along_k = spec.accumulator, spec.along_k
        self.working, self.parts = working_type(spec.accumulator), part_count(spec.accumulator)
        self.batch = sizes("batch", spec.batch_axes)
        self.m, self.n, self.k = T.dynamic("m, n, k", "int64")
        self.a: Readable = Tensor("a", spec.a, (*self.batch, self.m, self.k))
        self.b: Readable = Tensor("b", spec.b, (*self.batch, self.k, self.n))
        self.scales = BlockScales(spec.block_scales, self.batch, spec.epilogue.scalar_type)
        self.epilogue = self._whole_epilogue = Epilogue(spec.epilogue, (*self.batch, self.m, self.n))
        self.first_k: T.Scalar = 0
        # The rows from here on are not stored.
        self.row_stop, self._whole_k = self.m, self.k
        self._split_length = T.parameter("split_length", T.int64) if spec.split_k else None

    def enter(self, batch: Index) -> None:
        """Makes this matrix the one in hand."""
        if self._split_length is not None:
            self.first_k = T.max(batch[0] * self._split_length, 0).named("first_k")
            self.k = T.min(self.first_k + self._split_length, self._whole_k).named("stop_k")

    def tile_count(self, width: int) -> Any:
        """An upper bound that the host can work out."""
        return math.prod(self._domain(width))

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        """A run-time loop over one block's tiles."""
        for tile in T.serial(T.int64(block), math.prod(self._domain(width)), blocks):
            position = unravel(tile, self._domain(width))
            self.enter(position[:-2])
            yield position[:-2], position[-2] * width, position[-1] * width

    def _domain(self, width: int) -> Index:
        return *self.batch, T.ceildiv(self.m, width), T.ceildiv(self.n, width)


class _RaggedM(Operands):
    def __init__(self, spec: SimtSpec) -> None:
        self._layout = Layout()
        super().__init__(spec)

    def tile_count(self, width: int) -> Any:
        return self._layout.tiles.shape[0] * T.ceildiv(self.n, width)

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        tiles_n = T.ceildiv(self.n, width)
        for number in T.serial(T.int64(block), self._layout.tile_count() * tiles_n, blocks):
            group, row = self._layout.tile(number // tiles_n)
            self.row_stop = self._layout.stop(group)
            self.epilogue = self._whole_epilogue.clipped(-2, self.row_stop)
            yield (group,), row, number % tiles_n * width


class _GroupRows:
    """The part of a tensor that one group has along `axis`, with zeros after it."""

    def __init__(self, tensor: Readable, axis: int, length: T.Scalar) -> None:
        self.dtype, self._tensor, self._axis, self._length = tensor.dtype, tensor, axis, length

    def enter(self, start: T.Scalar, size: T.Scalar) -> None:
        self._start, self._size = start, size

    def read(self, index: Index) -> Number:
        moved, place = list(index), index[self._axis]
        moved[self._axis] = T.if_then_else(place < self._size, self._start + place, self._length)
        return self._tensor.read(moved)


class _RaggedK(Operands):
    def __init__(self, spec: SimtSpec, ragged: RaggedSpec) -> None:
        self._layout, self._ragged = Layout(), ragged
        super().__init__(spec)
        self._rows = _GroupRows(self.a, -1, self.k), _GroupRows(self.b, -2, self.k)
        self.a, self.b = self._rows

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        for batch, row, column in super().tiles(block, blocks, width):
            start, size = self._layout.span(batch[0])
            for rows in self._rows:
                rows.enter(start, size)
            is_empty = size == 0
            self.k, self.epilogue = size, self._whole_epilogue.emptied(is_empty)
            if takes(self._ragged, size):
                yield batch, row, column


class _Grouped(Operands):
    def __init__(self, spec: SimtSpec) -> None:
        super().__init__(spec)
        self._grouped = GroupedTiles(spec.capacity)

    def tile_count(self, width: int) -> Any:
        return self._grouped.count

    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        tiles_from = functools.partial(super().tiles, blocks=blocks, width=width)
        return self._grouped.visit(block, blocks, tiles_from)


def _operands(spec: SimtSpec) -> Operands:
    if spec.ragged is not None:
        return _RaggedK(spec, spec.ragged) if spec.ragged.axis == "k" else _RaggedM(spec)
    return _Grouped(spec) if spec.capacity else Operands(spec)


class _Accumulators:
    """A thread's square of accumulators. `place` takes a row and a column of it to an index in the result."""

    def __init__(self, operands: Operands, side: int, place: Callable[[T.Value, T.Value], Index]) -> None:
        self._operands, self._side, self._place = operands, side, place
        self._running = self._zeros(operands.parts, operands.working)
        self._scaled = self._zeros(1, operands.scales.dtype) if operands.scales.specs else None

    def _zeros(self, parts: int, dtype: DType) -> T.Buffer:
        acc = T.alloc_local((parts, self._side, self._side), dtype)
        for i, j in _square(self._side):
            _put(acc, (i, j), [0] * parts)
        return acc

    def add(self, i: T.Scalar, j: T.Scalar, x: Number, y: Number) -> None:
        _put(self._running, (i, j), multiply_add(x, y, _get(self._running, i, j)))

    @T.macro
    def reach(self, k: T.Value) -> None:
        """Called when the terms before `k` are in."""
        operands = self._operands
        if self._scaled is not None and (k % SCALE_BLOCK == 0 or k >= operands.k):
            for i, j in _square(self._side):
                block_sum = T.cast(
                    T.cast(self._running[0, i, j], operands.accumulator), operands.scales.dtype
                )
                self._scaled[0, i, j] += operands.scales.apply(block_sum, self._place(i, j), k - 1)
                self._running[0, i, j] = 0

    def store(self) -> None:
        accumulator = self._operands.accumulator
        for i, j in _square(self._side):
            parts = converted(_get(self._running, i, j), real_part(accumulator))
            if self._scaled is not None:
                parts = _get(self._scaled, i, j)
            elif not accumulator.is_integer:
                # A sum that underflows to -0 would otherwise keep its sign only if K needs no padding.
                parts = tuple(T.if_then_else(part == 0, 0, part) for part in parts)
            self._operands.epilogue.store(parts, self._place(i, j))


def _get(buffer: T.Buffer, *index: T.Scalar) -> Number:
    """Parts lie along a buffer's first axis."""
    return tuple(buffer[part, *index] for part in range(buffer.shape[0]))


def _put(buffer: T.Buffer, index: Index, number: Sequence[T.Scalar]) -> None:
    for part, value in enumerate(number):
        buffer[part, *index] = value


def _only_place(index: Index, *held: T.Value) -> Index:
    return index


def _pointwise(spec: SimtSpec) -> T.PrimFunc:
    """A thread for each element of the result, for matrices too small to fill a tile."""

    @T.prim_func
    def simt_pointwise() -> None:
        operands = Operands(spec)
        working = operands.working
        for index in each_element((*operands.batch, operands.m, operands.n), 1):
            operands.enter(index[:-2])
            acc = _Accumulators(operands, 1, functools.partial(_only_place, index))
            for k in T.serial(operands.first_k, operands.k):
                x = converted(operands.a.read((*index[:-1], k)), working)
                y = converted(operands.b.read((*index[:-2], k, index[-1])), working)
                acc.add(0, 0, x, y)
                acc.reach(k + 1)
            acc.store()

    return simt_pointwise


class _Panel:
    """Carries `width` rows of `a`, or columns of `b`, through shared memory, `depth` of K at a time."""

    def __init__(
        self, tensor: Readable, is_a: bool, along_k: T.Value | bool, working: DType, width: int, depth: int
    ) -> None:
        self._tensor, self._is_a, self._along_k = tensor, is_a, along_k
        self._width, self._depth, self._count = width, depth, width * depth // THREADS
        parts = part_count(tensor.dtype)
        self._fetched = T.alloc_local((parts, self._count), real_part(tensor.dtype))
        # The padding spreads a thread's neighbours along K over the banks.
        self._shared = T.alloc_shared((parts, depth, width + RUN), working)
        self.held = T.alloc_local((parts, width // SIDE), working)

    def _place(self, item: int, along_k: bool) -> tuple[T.Value, T.Value]:
        """Where in the panel this thread's item lies. Neighbouring threads follow the smaller stride."""
        thread, width, depth = T.get_thread_binding(), self._width, self._depth
        if along_k:
            return thread // depth + item * (THREADS // depth), thread % depth
        return thread % width, thread // width + item * (THREADS // width)

    def fetch(self, batch: Index, first: T.Scalar, first_k: T.Scalar) -> None:
        for item in range(self._count):
            choices = zip(self._place(item, True), self._place(item, False), strict=True)
            outer, inner = (T.if_then_else(self._along_k, *choice) for choice in choices)
            position = (first + outer, first_k + inner)
            _put(
                self._fetched,
                (item,),
                self._tensor.read((*batch, *(position if self._is_a else position[::-1]))),
            )

    @T.macro
    def publish(self) -> None:
        # With fixed places in each branch, the compiler sees that no two threads write to one.
        if self._along_k:
            self._publish(along_k=True)
        else:
            self._publish(along_k=False)

    def _publish(self, along_k: bool) -> None:
        for item in range(self._count):
            line, k = self._place(item, along_k)
            _put(self._shared, (k, line if self._is_a else _slot(line)), _get(self._fetched, item))

    def hold(self, k: T.Value, lane: T.Value) -> None:
        for part in range(self.held.shape[0]):
            for run in range(self.held.shape[1] // RUN):
                for i in T.vectorized(RUN):
                    self.held[part, run * RUN + i] = self._shared[part, k, (run * SIDE + lane) * RUN + i]


def _square(side: int) -> Iterator[tuple[T.Value, T.Value]]:
    for i in T.unroll(side):
        for j in T.unroll(side):
            yield i, j


def _slot(column: T.Value) -> T.Value:
    """Where a column lies in shared memory. A thread's columns are `SIDE` apart, so that stores coalesce."""
    return _spread(column // SIDE, column % SIDE)


def _spread(item: T.Value, lane: T.Value) -> T.Value:
    """The place in a panel that a thread holds as its `item`."""
    return (item // RUN * SIDE + lane) * RUN + item % RUN


def _place(
    batch: Index, row: T.Scalar, column: T.Scalar, thread_m: T.Value, thread_n: T.Value, *held: T.Value
) -> Index:
    return *batch, row + _spread(held[0], thread_m), column + held[1] * SIDE + thread_n


def _resident_blocks(operands: Operands, side: int) -> int:
    """A step waits for its loads, so several blocks should take turns if the registers allow it."""
    epilogue, sum_bytes = operands.epilogue.spec, side * side * operands.parts * operands.working.itemsize
    if sum_bytes > 64 or operands.along_k is None or operands.scales.specs or epilogue.function:
        return 1
    return 3 if epilogue.inputs else 4


def _tiled(spec: SimtSpec, width: int, depth: int) -> T.PrimFunc:
    """A block for each square tile. Declares `a_along_k` and `b_along_k`, unless the operands know them."""
    side = width // SIDE

    @T.prim_func
    def simt_tiled() -> None:
        operands = _operands(spec)
        a_along_k, b_along_k = operands.along_k or [T.parameter(f"{x}_along_k", T.int32) != 0 for x in "ab"]
        blocks = T.min(operands.tile_count(width), MOST_BLOCKS)
        with T.Kernel(blocks, threads=THREADS, min_blocks=_resident_blocks(operands, side)) as block:
            T.pdl_sync()
            T.pdl_trigger()
            thread_m, thread_n = divmod(T.get_thread_binding(), SIDE)
            a = _Panel(operands.a, True, a_along_k, operands.working, width, depth)
            b = _Panel(operands.b, False, b_along_k, operands.working, width, depth)
            for batch, row, column in operands.tiles(block, T.max(blocks, 1), width):
                acc = _Accumulators(
                    operands, side, functools.partial(_place, batch, row, column, thread_m, thread_n)
                )
                has_rows = row + thread_m * RUN < operands.row_stop
                a.fetch(batch, row, operands.first_k)
                b.fetch(batch, column, operands.first_k)
                for first_k in T.serial(operands.first_k, operands.k, depth):
                    a.publish()
                    b.publish()
                    T.sync_threads()
                    # The next panels arrive while these are multiplied.
                    a.fetch(batch, row, first_k + depth)
                    b.fetch(batch, column, first_k + depth)
                    if has_rows:
                        for k in T.unroll(depth):
                            a.hold(k, thread_m)
                            b.hold(k, thread_n)
                            for i, j in _square(side):
                                acc.add(i, j, _get(a.held, i), _get(b.held, j))
                    T.sync_threads()
                    acc.reach(first_k + depth)
                acc.store()

    return simt_tiled


def fetch(
    spec: TensorSpec, rows: int, columns: int, element: Callable[[T.Value, T.Value], T.Scalar]
) -> T.Buffer:
    """A tile of an operand, in one thread's registers.

    The inner loop follows memory, so that it becomes vector loads.
    """
    tile, order = T.alloc_local((rows, columns), spec.dtype), -1 if spec.unit_axis == -2 else 1
    lines, length = (rows, columns)[::order]
    for line in T.unroll(lines):
        for place in T.vectorized(length):
            i, j = (line, place)[::order]
            tile[i, j] = element(i, j)
    return tile


def zeros(accumulator: DType, rows: int, columns: int) -> T.Buffer:
    acc = T.alloc_local((rows, columns), working_type(accumulator))
    T.clear(acc)
    return acc


def add_product(a: T.Buffer, b: T.Buffer, acc: T.Buffer) -> None:
    for k in T.unroll(a.shape[1]):
        for i in T.unroll(a.shape[0]):
            for j in T.unroll(b.shape[1]):
                acc[i, j] = T.fma(T.cast(a[i, k], acc.dtype), T.cast(b[k, j], acc.dtype), acc[i, j])
