"""Feeds that read a structured operand's stored half where it lies.

Only tiles that touch the diagonal hold elements which must not count. They come from the band: a copy of the
squares on the diagonal, written out whole, and stacked in one column. A symmetric operand's unstored tiles
are loaded from their mirror images, and so arrive turned.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import gemmsmith.language as T
from gemmsmith.core.structure import Structure
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.config import TURNED
from gemmsmith.kernels.gemm.loader import Feed
from gemmsmith.kernels.structured.config import BAND
from gemmsmith.kernels.tensors import declare


@dataclass(frozen=True)
class HalfFeed(Feed):
    """No tile may straddle two squares."""

    # That of `tensor`.
    structure: Structure
    band: Feed

    @staticmethod
    def of(whole: Feed, structure: Structure) -> HalfFeed:
        """Declares `a_band` or `b_band`."""
        form = TensorForm(whole.tensor.dtype, -1, 16)
        band = declare(f"{whole.side}_band", form, (*whole.tensor.shape[:-1], BAND))
        return HalfFeed(
            whole.side, whole.tensor, whole.k_major, structure, Feed(whole.side, band, whole.k_major)
        )

    @T.macro
    def loads(
        self, origin: tuple[T.Scalar, ...], tile: T.Buffer
    ) -> Iterator[tuple[Feed, tuple[T.Scalar, ...], T.Buffer]]:
        *batch, row, column = origin
        if self._is_inside(row, column):
            yield self, origin, tile
        elif self.structure.kind != "triangular" and self._is_inside(column, row):
            for first in list(range(0, tile.shape[0], TURNED)):
                yield self, (*batch, column, row + first), tile[first : first + TURNED]
        else:
            # A triangle's zeros lie outside the band, where a load gives zeros.
            yield self.band, (*batch, row, column - row // BAND * BAND), tile

    @T.macro
    def turns(self, outer: T.Scalar, k: T.Scalar) -> Iterator[bool]:
        if self.structure.kind != "triangular" and self._is_inside(k, outer):
            yield True
        else:
            yield False

    def _is_inside(self, row: T.Scalar, column: T.Scalar) -> T.Scalar:
        """Whether an element's whole square is stored."""
        down, across = row // BAND, column // BAND
        return across < down if self.structure.uplo == "lower" else down < across
