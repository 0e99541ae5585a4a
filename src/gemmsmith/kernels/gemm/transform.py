"""Transforms: how a K tile gets from shared memory to the MMA.

Each kind of `Transform` has one implementation, which registers itself with `transform_for`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.load import Loader, Loaders
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import Convert, GemmSpec, Transform
from gemmsmith.language import internal

# The float32 whose last place is one, with room for either sign, and its bits.
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000


class SharedTile(NamedTuple):
    """One stage of a buffer in shared memory. With no `stage`, the buffer is the tile."""

    buffer: T.Buffer
    stage: T.Scalar | None = None


class MmaOperand(NamedTuple):
    """A tile in shared memory, or a fragment."""

    tile: T.Buffer
    k_major: bool

    def lines(self, lines: slice) -> MmaOperand:
        """Some of its rows of A, or columns of B."""
        return self._replace(tile=self.tile[lines, :] if self.k_major else self.tile[:, lines])

    def terms(self, terms: slice) -> MmaOperand:
        """A part of its K."""
        return self._replace(tile=self.tile[:, terms] if self.k_major else self.tile[terms, :])


class Mma(NamedTuple):
    a: MmaOperand
    b: MmaOperand
    # Whether it starts its K tile, and so may be the one that clears the accumulator.
    is_first: bool = True


class SharedOperands:
    """Hands both tiles to the MMA where they lie. One of transposed squares is read the other way round."""

    def __init__(self, transform: Transform, spec: GemmSpec, loaders: Loaders) -> None:
        self._spec, self._loaders = spec, loaders

    def allocate(self, rows: int) -> None:
        """Called once by the threads that issue MMAs, with the rows of A that they multiply."""

    @T.macro
    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        """The MMAs that multiply the K tile at `k`, for these `rows` of A's tile.

        The main loop issues each before it asks for the next. They may come from several run-time branches.
        """
        for left in self._in_place(self._loaders.a, a, work, k):
            for right in self._in_place(self._loaders.b, b, work, k):
                yield Mma(left if rows is None else left.lines(rows), right)

    @T.macro
    def _in_place(self, loader: Loader, tile: SharedTile, work: Work, k: T.Scalar) -> Iterator[MmaOperand]:
        if loader.is_transposed(loader.outer(work), k):
            yield MmaOperand(_at(internal.transposed(tile.buffer), tile.stage), not loader.k_major)
        else:
            yield MmaOperand(_at(*tile), loader.k_major)


@functools.singledispatch
def transform_for(transform: Transform, spec: GemmSpec, loaders: Loaders) -> SharedOperands:
    return SharedOperands(transform, spec, loaders)


@transform_for.register(Convert)
class _ConvertedA(SharedOperands):
    """Reads A's tile into fragments of B's type, which the MMA takes from registers.

    A wgmma reads its registers until it ends. So a K tile is multiplied in two halves, and each is converted
    while the other is in flight.
    """

    def allocate(self, rows: int) -> None:
        halves = 2 if self._spec.main_loop == "wgmma" else 1
        shape = (rows, self._spec.tiling.block_k // halves)
        self._fragments = [T.alloc_fragment(shape, self._loaders.b.dtype) for _ in range(halves)]

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        left = _at(*a) if rows is None else _at(*a)[rows, :]
        for number, fragment in enumerate(self._fragments):
            start = number * fragment.shape[1]
            if number:
                # For the previous K tile's second half. The main loop's own wait has freed the first.
                T.wait_wgmma(1)
            for i, j in T.Parallel(*fragment.shape):
                fragment[i, j] = _widened(left[i, start + j], self._loaders.a.dtype)
            for right in self._in_place(self._loaders.b, b, work, k):
                terms = right.terms(slice(start, start + fragment.shape[1]))
                yield Mma(MmaOperand(fragment, k_major=True), terms, is_first=number == 0)


def _widened(element: T.Value, dtype: DType) -> T.Scalar:
    """An integer goes through the significand of a float32, since conversion instructions are slower."""
    if not dtype.is_integer:
        return element
    return T.reinterpret(T.int32(element) + _MAGIC_BITS, T.float32) - _MAGIC


def _at(buffer: T.Buffer, stage: T.Scalar | None) -> T.Buffer:
    tile: T.Buffer = buffer if stage is None else buffer[stage]
    return tile
