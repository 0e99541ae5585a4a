"""Passes for structured operands: `expand` for a stored triangle, and `diagonal` for a diagonal one."""

from __future__ import annotations

import math

import gemmsmith.language as T
from gemmsmith.core.promotion import real_part
from gemmsmith.core.structure import Structure
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.spec import DIAGONAL_BLOCK, DiagonalSpec, ExpandSpec
from gemmsmith.kernels.tensors import (
    Number,
    Tensor,
    batch_sizes,
    converted,
    multiply_add,
    part_count,
    unravel,
    working_type,
)

THREADS = 256


def expand(spec: ExpandSpec) -> T.PrimFunc:
    """Writes out the whole matrix that a stored triangle stands for. Each stored tile is read once."""
    side, structure = spec.side, spec.structure

    @T.prim_func
    def expand() -> None:
        batch, n = batch_sizes("batch", spec.batch_axes), T.dynamic("n", multiple_of=spec.multiple)
        target = Tensor("target", spec.target, (*batch, n, DIAGONAL_BLOCK if spec.diagonal_blocks else n))
        source = target if spec.source is None else Tensor("source", spec.source, (*batch, n, n))
        tiles_n = DIAGONAL_BLOCK // side if spec.diagonal_blocks else T.ceildiv(n, side)
        tiles = (*batch, T.ceildiv(n, DIAGONAL_BLOCK) * tiles_n if spec.diagonal_blocks else tiles_n, tiles_n)
        with T.Kernel(math.prod(tiles), threads=4 * side) as block:
            *matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            # The first column that the target holds of these rows.
            left = y // tiles_n * DIAGONAL_BLOCK if spec.diagonal_blocks else 0
            row, column = y * side, left + x * side
            tile = _Tile(spec)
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

    def __init__(self, spec: ExpandSpec) -> None:
        dtype, side = spec.target.dtype, spec.side
        self._structure, self._part = spec.structure, real_part(dtype)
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


def diagonal(spec: DiagonalSpec) -> T.PrimFunc:
    """A product with a diagonal operand: one multiplication for each element, in one pass."""
    (height, width), working = spec.tile, working_type(spec.accumulator)

    @T.prim_func
    def diagonal() -> None:
        batch, m = batch_sizes("batch", spec.batch_axes), T.dynamic("M")
        n = T.dynamic("N", multiple_of=spec.n_multiple)
        a, b = Tensor("a", spec.a, (*batch, m, n)), Tensor("b", spec.b, (*batch, m, n))
        epilogue = Epilogue(spec.epilogue, (*batch, m, n))
        tiles = (*batch, T.ceildiv(m, height), T.ceildiv(n, width))
        with T.Kernel(math.prod(tiles), threads=THREADS) as block:
            *matrix, y, x = (T.max(index, 0) for index in unravel(block, tiles))
            T.pdl_sync()
            T.pdl_trigger()
            for i, j in T.Parallel(height, width):
                row, column = y * height + i, x * width + j
                index = (*matrix, row, column)
                product = multiply_add(converted(a.read(index), working), converted(b.read(index), working))
                if spec.is_diagonal:
                    product = tuple(
                        T.if_then_else(row == column, part, T.cast(0, working)) for part in product
                    )
                epilogue.store(converted(product, real_part(spec.accumulator)), index)

    return diagonal
