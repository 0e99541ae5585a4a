"""Writes out the whole matrix that a stored triangle stands for. Each stored tile is read once."""

from __future__ import annotations

import math

import gemmsmith.language as T
from gemmsmith.core.promotion import real_part
from gemmsmith.core.structure import Structure
from gemmsmith.kernels.elements import Number, Tensor, part_count
from gemmsmith.kernels.structured.config import BAND, ExpandConfig
from gemmsmith.kernels.tensors import batch_sizes, unravel


def kernel(config: ExpandConfig) -> T.PrimFunc:
    side, structure = config.side, config.structure

    @T.prim_func
    def expand() -> None:
        batch, n = batch_sizes("batch", config.batch_axes), T.dynamic("n", multiple_of=config.multiple)
        target = Tensor("target", config.target, (*batch, n, BAND if config.band else n))
        source = target if config.source is None else Tensor("source", config.source, (*batch, n, n))
        across = BAND // side if config.band else T.ceildiv(n, side)
        tiles = (*batch, T.ceildiv(n, BAND) * across if config.band else across, across)
        with T.Kernel(math.prod(tiles), threads=4 * side) as block:
            *matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            # The first column that the target holds of these rows.
            left = y // across * BAND if config.band else 0
            row, column = y * side, left + x * side
            tile = _Tile(config)
            T.pdl_sync()
            T.pdl_trigger()
            if _is_stored(structure, row, column):
                for i, j in T.Parallel(side, side):
                    tile.write(i, j, source.read((*matrix, row + i, column + j)))
                if row == column:
                    for i, j in T.Parallel(side, side):
                        target.write((*matrix, row + i, column - left + j), tile.completed(i, j))
                else:
                    if source is not target:
                        for i, j in T.Parallel(side, side):
                            target.write((*matrix, row + i, column - left + j), tile.stored(i, j))
                    for i, j in T.Parallel(side, side):
                        target.write((*matrix, column + i, row - left + j), tile.opposite(i, j))

    return expand


def _is_stored(structure: Structure, row: T.Scalar, column: T.Scalar) -> T.Scalar:
    return column <= row if structure.uplo == "lower" else row <= column


def _select(condition: T.Scalar, first: Number, second: Number) -> Number:
    return tuple(T.if_then_else(condition, x, y) for x, y in zip(first, second, strict=True))


class _Tile:
    """A tile of the stored triangle, in shared memory."""

    def __init__(self, config: ExpandConfig) -> None:
        dtype, side = config.target.dtype, config.side
        self._structure, self._part = config.structure, real_part(dtype)
        # The padding spreads a column over the banks.
        self._parts = T.alloc_shared(
            (part_count(dtype), side, side + max(4 // self._part.itemsize, 1)), self._part
        )

    def write(self, i: T.Scalar, j: T.Scalar, number: Number) -> None:
        for part, value in enumerate(number):
            self._parts[part, i, j] = value

    def stored(self, i: T.Scalar, j: T.Scalar) -> Number:
        return tuple(self._parts[part, i, j] for part in range(self._parts.shape[0]))

    def opposite(self, i: T.Scalar, j: T.Scalar) -> Number:
        """An element of the tile that lies across the diagonal from this one."""
        if self._structure.kind == "triangular":
            return self._real(0)
        real, *imaginary = self.stored(j, i)
        return (real, *(-part if self._structure.kind == "hermitian" else part for part in imaginary))

    def completed(self, i: T.Scalar, j: T.Scalar) -> Number:
        """An element of this tile, if it lies on the diagonal."""
        number = _select(_is_stored(self._structure, i, j), self.stored(i, j), self.opposite(i, j))
        if self._structure.unit:
            return _select(i == j, self._real(1), number)
        return (
            _select(i == j, self._real(number[0]), number) if self._structure.kind == "hermitian" else number
        )

    def _real(self, value: T.Scalar) -> Number:
        return (T.cast(value, self._part), T.cast(0, self._part))[: self._parts.shape[0]]
