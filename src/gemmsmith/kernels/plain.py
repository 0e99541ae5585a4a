"""Products of any types and strides, on the ordinary multiply-add units.

One thread sums an element's terms, or one part of them, from first to last. So its bits depend on where K is
cut, but on neither the kernel nor the other sizes.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.block_scales import BlockScales
from gemmsmith.kernels.config import EpilogueConfig, PlainConfig
from gemmsmith.kernels.elements import (
    MOST_BLOCKS,
    Index,
    Number,
    Tensor,
    converted,
    multiply_add,
    part_count,
    sizes,
    working_type,
)
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.relayout import each_element
from gemmsmith.kernels.tensors import unravel

# A block's threads form a square, and each takes its rows and columns in runs of RUN: one vector from shared
# memory.
SIDE, RUN = 16, 4
THREADS = SIDE * SIDE
# A tile's indices in the batch, its first row and its first column.
Corner = tuple[Index, T.Scalar, T.Scalar]


def kernel(config: PlainConfig, width: int, depth: int) -> T.PrimFunc:
    return _pointwise(config) if width == 1 else tiled(lambda: DenseOperands(config), width, depth)


class Readable(Protocol):
    dtype: DType

    def read(self, index: Index) -> Number: ...


class Operands(ABC):
    """What the tiled kernel multiplies. The tensors, and `first_k:k`, are those of the tile in hand."""

    a: Readable
    b: Readable
    first_k: T.Scalar = 0
    k: T.Value
    # The rows from here on are not stored, if that is known.
    row_stop: T.Value | None = None
    scales: BlockScales
    epilogue: Epilogue
    # As in `PlainConfig`.
    along_k: tuple[bool, bool] | None = None

    def __init__(self, accumulator: DType) -> None:
        self.accumulator = accumulator
        self.working, self.parts = working_type(accumulator), part_count(accumulator)

    @abstractmethod
    def tile_count(self, width: int) -> T.Scalar:
        """An upper bound that the host can work out."""

    @abstractmethod
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        """A run-time loop over one block's tiles."""


class DenseOperands(Operands):
    """Declares the parameters that both kernels have, and if K is cut, `part_length`."""

    def __init__(
        self, config: PlainConfig, epilogue: Callable[[EpilogueConfig, Index], Epilogue] = Epilogue
    ) -> None:
        super().__init__(config.accumulator)
        self.batch = sizes("batch", config.batch_axes)
        self.m, self.n, self.k = T.dynamic("m, n, k", "int64")
        self.a = Tensor("a", config.a, (*self.batch, self.m, self.k))
        self.b = Tensor("b", config.b, (*self.batch, self.k, self.n))
        self.scales = BlockScales(config.block_scales, self.batch, config.epilogue.scalar_type)
        self.epilogue = epilogue(config.epilogue, (*self.batch, self.m, self.n))
        self.row_stop, self._whole_k, self.along_k = self.m, self.k, config.along_k
        self._part_length = T.parameter("part_length", T.int64) if config.is_cut else None

    def enter(self, batch: Index) -> None:
        """Makes this matrix the one in hand."""
        if self._part_length is not None:
            self.first_k = T.max(batch[0] * self._part_length, 0).named("first_k")
            self.k = T.min(self.first_k + self._part_length, self._whole_k).named("stop_k")

    def tile_count(self, width: int) -> T.Scalar:
        return math.prod(self._domain(width))

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[Corner]:
        for tile in T.serial(T.int64(block), self.tile_count(width), blocks):
            position = unravel(tile, self._domain(width))
            self.enter(position[:-2])
            yield position[:-2], position[-2] * width, position[-1] * width

    def _domain(self, width: int) -> Index:
        return *self.batch, T.ceildiv(self.m, width), T.ceildiv(self.n, width)


class _Sums:
    """A thread's square of sums. `place` gives the index in the result of the one in a row and a column."""

    def __init__(self, operands: Operands, side: int, place: Callable[[T.Value, T.Value], Index]) -> None:
        self._operands, self._side, self._place = operands, side, place
        self._running = self._zeros(operands.parts, operands.working)
        self._scaled = self._zeros(1, operands.scales.dtype) if operands.scales.forms else None

    def _zeros(self, parts: int, dtype: DType) -> T.Buffer:
        sums = T.alloc_local((parts, self._side, self._side), dtype)
        for i, j in _square(self._side):
            _put(sums, (i, j), [0] * parts)
        return sums

    def add(self, i: T.Scalar, j: T.Scalar, x: Number, y: Number) -> None:
        _put(self._running, (i, j), multiply_add(x, y, _get(self._running, i, j)))

    @T.macro
    def reach(self, k: T.Value) -> None:
        """Called when the terms before `k` are in."""
        operands = self._operands
        if self._scaled is not None and (k % SCALE_BLOCK == 0 or k >= operands.k):
            for i, j in _square(self._side):
                stretch = T.cast(T.cast(self._running[0, i, j], operands.accumulator), operands.scales.dtype)
                self._scaled[0, i, j] += stretch * operands.scales.product(self._place(i, j), k - 1)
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


def _pointwise(config: PlainConfig) -> T.PrimFunc:
    """A thread for each element of the result, for matrices too small to fill a tile."""

    @T.prim_func
    def plain_pointwise() -> None:
        operands = DenseOperands(config)
        working = operands.working
        for index in each_element((*operands.batch, operands.m, operands.n), 1):
            operands.enter(index[:-2])
            sums = _Sums(operands, 1, functools.partial(_only_place, index))
            for k in T.serial(operands.first_k, operands.k):
                x = converted(operands.a.read((*index[:-1], k)), working)
                y = converted(operands.b.read((*index[:-2], k, index[-1])), working)
                sums.add(0, 0, x, y)
                sums.reach(k + 1)
            sums.store()

    return plain_pointwise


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
    batch: Index, row: T.Scalar, column: T.Scalar, down: T.Value, across: T.Value, *held: T.Value
) -> Index:
    return *batch, row + _spread(held[0], down), column + held[1] * SIDE + across


def _resident_blocks(operands: Operands, side: int) -> int:
    """A step waits for its loads, so several blocks should take turns if the registers allow it."""
    epilogue, sum_bytes = operands.epilogue.config, side * side * operands.parts * operands.working.itemsize
    if sum_bytes > 64 or operands.along_k is None or operands.scales.forms or epilogue.function:
        return 1
    return 3 if epilogue.extras else 4


def tiled(declare: Callable[[], Operands], width: int, depth: int) -> T.PrimFunc:
    """A block for each square tile. Declares `a_along_k` and `b_along_k`, unless the operands know them."""
    side = width // SIDE

    @T.prim_func
    def plain_tiled() -> None:
        operands = declare()
        a_along_k, b_along_k = operands.along_k or [T.parameter(f"{x}_along_k", T.int32) != 0 for x in "ab"]
        blocks = T.min(operands.tile_count(width), MOST_BLOCKS)
        with T.Kernel(blocks, threads=THREADS, min_blocks=_resident_blocks(operands, side)) as block:
            T.pdl_sync()
            T.pdl_trigger()
            down, across = divmod(T.get_thread_binding(), SIDE)
            a = _Panel(operands.a, True, a_along_k, operands.working, width, depth)
            b = _Panel(operands.b, False, b_along_k, operands.working, width, depth)
            for batch, row, column in operands.tiles(block, T.max(blocks, 1), width):
                sums = _Sums(operands, side, functools.partial(_place, batch, row, column, down, across))
                has_rows = operands.row_stop is None or row + down * RUN < operands.row_stop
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
                            a.hold(k, down)
                            b.hold(k, across)
                            for i, j in _square(side):
                                sums.add(i, j, _get(a.held, i), _get(b.held, j))
                    T.sync_threads()
                    sums.reach(first_k + depth)
                sums.store()

    return plain_tiled
