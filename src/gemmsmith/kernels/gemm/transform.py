"""Transforms: how a K tile gets from shared memory to the MMA.

Each kind of `Transform` has one implementation, which registers itself with `transform_for`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loader, Loaders
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import GemmSpec, Transform
from gemmsmith.language import internal


class SharedTile(NamedTuple):
    """One stage of a buffer in shared memory. With no `stage`, the buffer is the tile."""

    buffer: T.Buffer
    stage: T.Scalar | None = None

    @property
    def tile(self) -> T.Buffer:
        return _at(*self)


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
    # A factor for each row of its sum. Only a transform whose `multiply` applies it gives one.
    scales: T.Buffer | None = None


class SharedOperands:
    """Hands both tiles to the MMA where they lie. One of transposed squares is read the other way round."""

    # Whether Hopper's main loop leaves its MMAs in flight as wgmma, or waits for each as mma.sync.
    is_wgmma = True

    def __init__(self, transform: Transform, spec: GemmSpec, loaders: Loaders) -> None:
        self._spec, self._loaders = spec, loaders

    def allocate(self, rows: int) -> None:
        """Called once by the threads that issue MMAs, with the rows of A that they multiply."""

    def slices(
        self, a: Sequence[SharedTile], b: Sequence[SharedTile], work: Work, k: T.Scalar, rows: slice | None
    ) -> tuple[Sequence[SharedTile], Sequence[SharedTile]]:
        """Called once for each K tile, with what was loaded. `mmas` then gets pairs of what this returns."""
        return a, b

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

    def held_back(self) -> Iterator[Mma]:
        """Those that are left after a tile's last K tile. Only the main loop of mma.sync asks."""
        return iter(())

    def multiply(self, mma: Mma, acc: T.Buffer, clear: T.Value | bool = False) -> None:
        """Issues one of `mmas`, into registers or tensor memory."""
        a, b, spec = mma.a, mma.b, self._spec
        operands = a.tile, b.tile, acc, not a.k_major, b.k_major
        if spec.main_loop == "tcgen05":
            T.tcgen05_gemm(*operands, clear_accum=clear, mbar=None, use_2cta=spec.tiling.cluster_size == 2)
        else:
            (T.gemm if spec.main_loop == "mma" else T.wgmma_gemm)(*operands, clear_accum=clear)

    @T.macro
    def _in_place(self, loader: Loader, tile: SharedTile, work: Work, k: T.Scalar) -> Iterator[MmaOperand]:
        if loader.is_transposed(loader.outer(work), k):
            yield MmaOperand(_at(internal.transposed(tile.buffer), tile.stage), not loader.k_major)
        else:
            yield MmaOperand(_at(*tile), loader.k_major)


@functools.singledispatch
def transform_for(transform: Transform, spec: GemmSpec, loaders: Loaders) -> SharedOperands:
    return SharedOperands(transform, spec, loaders)


def _at(buffer: T.Buffer, stage: T.Scalar | None) -> T.Buffer:
    tile: T.Buffer = buffer if stage is None else buffer[stage]
    return tile
