"""Ragged products of any types and strides, on the ordinary multiply-add units."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.kernels import plain
from gemmsmith.kernels.config import PlainConfig
from gemmsmith.kernels.elements import Index, Number
from gemmsmith.kernels.grouped.layout import Layout
from gemmsmith.kernels.grouped.writer import ClippedEpilogue, OuterEpilogue


def kernel(config: PlainConfig, axis: RaggedAxis, below: int | None, width: int, depth: int) -> T.PrimFunc:
    """`axis` is "m" or "k". With `below`, a ragged K takes only the groups that are shorter than that."""
    return plain.tiled(lambda: _RaggedK(config, below) if axis == "k" else _RaggedM(config), width, depth)


class _RaggedM(plain.DenseOperands):
    epilogue: ClippedEpilogue

    def __init__(self, config: PlainConfig) -> None:
        self._layout = Layout()
        super().__init__(config, functools.partial(ClippedEpilogue, layout=self._layout, axis="m"))

    def tile_count(self, width: int) -> Any:
        return self._layout.tiles.shape[0] * T.ceildiv(self.n, width)

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[plain.Corner]:
        across = T.ceildiv(self.n, width)
        for number in T.serial(T.int64(block), self._layout.tile_count() * across, blocks):
            group, row = self._layout.tile(number // across)
            self.epilogue.enter(group)
            self.row_stop = self.epilogue.stop
            yield (group,), row, number % across * width


class _Stretch:
    """The part of a tensor that one group has along `axis`, with zeros after it."""

    def __init__(self, tensor: plain.Readable, axis: int, length: T.Scalar) -> None:
        self.dtype, self._tensor, self._axis, self._length = tensor.dtype, tensor, axis, length

    def enter(self, start: T.Scalar, size: T.Scalar) -> None:
        self._start, self._size = start, size

    def read(self, index: Index) -> Number:
        moved, place = list(index), index[self._axis]
        moved[self._axis] = T.if_then_else(place < self._size, self._start + place, self._length)
        return self._tensor.read(moved)


class _RaggedK(plain.DenseOperands):
    epilogue: OuterEpilogue

    def __init__(self, config: PlainConfig, below: int | None) -> None:
        self._layout, self._below = Layout(), below
        super().__init__(config, OuterEpilogue)
        self._stretches = _Stretch(self.a, -1, self.k), _Stretch(self.b, -2, self.k)
        self.a, self.b = self._stretches

    @T.macro
    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[plain.Corner]:
        for batch, row, column in super().tiles(block, blocks, width):
            start, size = self._layout.stretch(batch[0])
            for stretch in self._stretches:
                stretch.enter(start, size)
            self.k, self.epilogue.is_empty = size, size == 0
            if self._below is None or size < self._below:
                yield batch, row, column
