"""The splitting pass: reads an input once, and writes its pieces and whatever the guard needs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.split.config import BLOCK, LIFT, RUN, SECOND_LIFT, TOO_LARGE, TOP_EXPONENT, SourceForm
from gemmsmith.kernels.split.source import Source
from gemmsmith.kernels.split.verdicts import declare_alarm
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel

_LANES = BLOCK // RUN
_TURNED_LANES = 8
_INFINITY_BITS = 0x7F800000
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14
# Between these, the product of two scales is a normal number, and no term of a block comes near overflow.
_LOWEST_EXPONENT, _HIGHEST_EXPONENT = -63, 40
# Enough to fill a card, and few enough to return at once.
_FALLBACK_BLOCKS = 1024


def kernel(scheme: Scheme, form: SourceForm, batch_axes: int, is_fallback: bool) -> T.PrimFunc:
    """`pieces` is (piece, *batch, rows, columns), and `scales` has an entry for each block of a matrix.

    Splitting into float16 clears the `alarm`, and its fallback runs only if that has been raised since.
    """
    height, threads = (BLOCK, 512) if scheme.is_scaled else (32, 256)
    turns = height * _LANES // threads

    @T.prim_func
    def split() -> None:
        batch = batch_sizes("batch", batch_axes)
        source = Source("source", form, batch)
        rows, columns = T.dynamic("rows"), T.dynamic("columns", multiple_of=RUN)
        pieces = declare("pieces", TensorForm(scheme.dtype, -1, 16), (scheme.pieces, *batch, rows, columns))
        scales = declare_scales("scales", batch) if scheme.is_scaled else None
        alarm: Any = declare_alarm() if scheme.is_scaled or is_fallback else None
        tiles = (*batch, T.ceildiv(rows, height), T.ceildiv(columns, BLOCK))
        count = math.prod(tiles)
        blocks = T.min(count, _FALLBACK_BLOCKS) if is_fallback else count
        with T.Kernel(blocks, threads=threads, min_blocks=2) as block:
            share = _Share(form, threads)
            values = T.alloc_local((turns, RUN), T.float32)
            T.pdl_sync()
            T.pdl_trigger()
            if scheme.is_scaled and block == 0 and T.get_thread_binding() == 0:
                alarm[0] = 0
            for tile in _raised(alarm, block, count) if is_fallback else [block]:
                *matrix, y, x = (T.max(index, 0) for index in unravel(tile, tiles))
                top, column = y * height, x * BLOCK + share.column
                for turn, j in share.in_order_of_memory(turns):
                    values[turn, j] = source.read(matrix, top + share.row(turn), column + j)
                if scales is None:
                    _lift(values)
                else:
                    _scale(values, scales, (*matrix, y, x))
                for turn in T.unroll(turns):
                    _store(scheme, values[turn], pieces, (*matrix, top + share.row(turn)), column)

    return split


class _Share:
    """A thread's part of a tile: at each turn, `RUN` neighbouring columns of one row.

    If the input is turned, its rows come in runs too, so that it transposes squares in its registers.
    """

    def __init__(self, form: SourceForm, threads: int) -> None:
        self._run, self._threads_down = RUN if form.is_turned else 1, threads // _LANES
        # The lanes of a warp along a row and down a column. Either way they cover whole sectors.
        wide = _TURNED_LANES if form.is_turned else _LANES
        tall = 32 // wide
        y, x, down, across = unravel(
            T.get_thread_binding(), (self._threads_down // tall, _LANES // wide, tall, wide)
        )
        self._down: T.Value = y * tall + down
        self.column = (x * wide + across) * RUN

    def row(self, turn: T.Value) -> T.Value:
        return (turn // self._run * self._threads_down + self._down) * self._run + turn % self._run

    def in_order_of_memory(self, turns: int) -> Iterator[tuple[T.Value, T.Value]]:
        """Each turn and column, in loops that become vector loads."""
        for first in T.unroll(turns // self._run):
            for line in T.unroll(self._run):
                for place in T.vectorized(RUN):
                    yield (first * RUN + place, line) if self._run > 1 else (first, place)


@T.macro
def _raised(alarm: Any, block: T.Scalar, count: T.Scalar) -> Iterator[T.Scalar]:
    if alarm[0] != 0:
        for tile in T.serial(block, count, _FALLBACK_BLOCKS):  # noqa: UP028
            yield tile


def _store(
    scheme: Scheme, rest: T.Buffer, pieces: T.Buffer, row: tuple[T.Scalar, ...], column: T.Scalar
) -> None:
    """Each piece is the rounding of what the earlier ones left, and that subtraction is exact."""
    narrow = T.alloc_local(RUN, scheme.dtype)
    for piece in range(scheme.pieces):
        for j in T.unroll(RUN):
            narrow[j] = rest[j]
            left = rest[j] - T.float32(narrow[j])
            rest[j] = left * SECOND_LIFT if scheme.is_scaled else left
        for j in T.vectorized(RUN):
            pieces[(piece, *row, column + j)] = narrow[j]


def declare_scales(name: str, batch: list[T.Scalar]) -> T.Buffer:
    return declare(name, TensorForm(dtypes.float32, -1, 4), (*batch, *batch_sizes(f"{name}_blocks", 2)))


def _each(values: T.Buffer) -> Iterator[tuple[T.Scalar, T.Scalar]]:
    for turn in T.unroll(values.shape[0]):
        for j in T.unroll(RUN):
            yield turn, j


def _lift(values: T.Buffer) -> None:
    """What is too large becomes infinite, which spoils every sum that it enters and so calls the guard."""
    for index in _each(values):
        value = values[index]
        values[index] = T.if_then_else(T.abs(value) < TOO_LARGE, value * LIFT, T.infinity(T.float32))


@T.macro
def _scale(values: T.Buffer, scales: T.Buffer, place: tuple[T.Scalar, ...]) -> None:
    """Stores the power of two that undoes the scaling, or infinity if the pieces cannot hold the block."""
    largest, smallest = _extremes(values)
    exponent = T.if_then_else(largest == 0, 0, T.max((largest >> 23) - 127 - TOP_EXPONENT, _LOWEST_EXPONENT))
    scale = _power_of_two(-exponent)
    for index in _each(values):
        values[index] *= scale
    if T.get_thread_binding() == 0:
        fits = (
            exponent <= _HIGHEST_EXPONENT
            and T.reinterpret(smallest, T.float32) * scale >= _SMALLEST_NORMAL_FLOAT16
        )
        scales[place] = T.if_then_else(fits, _power_of_two(exponent), T.infinity(T.float32))


@T.macro
def _extremes(values: T.Buffer) -> tuple[T.Value, T.Value]:
    """The bits of the block's largest magnitude, NaN included, and of its smallest other than zero."""
    shared = T.alloc_shared(2, T.int32)
    largest, smallest = T.alloc_var(T.int32), T.alloc_var(T.int32, init=_INFINITY_BITS)
    if T.get_thread_binding() == 0:
        shared[0] = largest
        shared[1] = smallest
    T.sync_threads()
    for index in _each(values):
        bits = T.reinterpret(values[index], T.int32) & 0x7FFFFFFF
        largest = T.max(largest, bits)
        smallest = T.if_then_else(bits == 0, smallest, T.min(smallest, bits))
    T.atomic_max(shared[0], largest)
    T.atomic_min(shared[1], smallest)
    T.sync_threads()
    return T.int32(shared[0]), T.int32(shared[1])


def _power_of_two(exponent: T.Value) -> T.Scalar:
    return T.reinterpret((exponent + 127) << 23, T.float32)
