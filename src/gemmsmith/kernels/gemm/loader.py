"""The first seam: which tiles a step along K reads, and which of them it multiplies."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import gemmsmith.language as T
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.tensors import batch_sizes, broadcast, declare

_Along = TypeVar("_Along")
# The rows that a `RepeatingFeed` loads at a time at the edge.
_PIECE = 16


@dataclass(frozen=True)
class Feed:
    """One stream of tiles. In global and in shared memory alike, the last axis is the contiguous one."""

    side: Literal["a", "b"]
    tensor: Any
    k_major: bool

    def extent(self, tiling: Tiling) -> int:
        return tiling.block_m if self.side == "a" else tiling.block_n

    def ordered(self, outer: _Along, k: _Along) -> tuple[_Along, _Along]:
        """A pair of indices or sizes, along M or N and along K, in the order of memory."""
        return (outer, k) if self.k_major else (k, outer)

    def shape(self, tiling: Tiling) -> tuple[int, int]:
        return self.ordered(self.extent(tiling), tiling.block_k)

    def load(self, origin: Indices, tile: T.Buffer) -> None:
        """For the main loop in which the threads load."""
        T.copy(self.tensor[origin], tile)

    def tile_bytes(self, tiling: Tiling) -> int:
        return self.extent(tiling) * tiling.block_k * int(self.tensor.dtype.bits) // 8

    def loads(self, origin: Indices, tile: T.Buffer) -> Iterator[tuple[Feed, Indices, T.Buffer]]:
        """The TMA loads that fill a tile: each with its source, origin there, and part of the tile."""
        yield self, origin, tile

    def turns(self, outer: T.Scalar, k: T.Scalar) -> Iterator[bool]:
        """Whether that tile arrives as transposed squares. It may yield in each run-time branch."""
        yield False


@dataclass(frozen=True)
class RepeatingFeed(Feed):
    """Fills a tile that hangs over the last row with rows that exist. Their products are never stored.

    TMA takes about four times as long over a row of zeros as over a real one.
    """

    @T.macro
    def loads(self, origin: Indices, tile: T.Buffer) -> Iterator[tuple[Feed, Indices, T.Buffer]]:
        *batch, row, k = origin
        rows_left = self.tensor.shape[-2] - row
        if rows_left > tile.shape[0] - _PIECE:
            yield self, origin, tile
        else:
            for top in T.serial(0, tile.shape[0], _PIECE):
                yield (
                    self,
                    (*batch, T.if_then_else(top < rows_left, row + top, 0), k),
                    tile[top : top + _PIECE],
                )


class Loader(Protocol):
    @property
    def feeds(self) -> Sequence[Feed]: ...

    @property
    def products(self) -> Sequence[tuple[int, int]]:
        """The pairs of feeds, A's first, whose products each step adds to the sum."""

    def origin(self, feed: Feed, work: Work, k: T.Scalar) -> Indices:
        """The indices in `feed.tensor` of the first element of the tile that starts at `k`."""


class DenseLoader:
    """Declares `a` and `b`. A batch axis of length one is broadcast."""

    products = ((0, 1),)

    def __init__(self, sizes: Sizes, a: TensorForm, b: TensorForm) -> None:
        def feed(side: Literal["a", "b"], form: TensorForm, k_major: bool, extent: T.Scalar) -> Feed:
            matrix = (extent, sizes.k) if k_major else (sizes.k, extent)
            return self._feed(side, form, k_major, (*batch_sizes(f"{side}_batch", len(sizes.batch)), *matrix))

        self.feeds: Sequence[Feed] = (
            feed("a", a, a.unit_axis == -1, sizes.m),
            feed("b", b, b.unit_axis == -2, sizes.n),
        )

    def origin(self, feed: Feed, work: Work, k: T.Scalar) -> Indices:
        batch = broadcast(work.batch, feed.tensor.shape[:-2])
        return (*batch, *feed.ordered(work.row if feed.side == "a" else work.column, k))

    def _feed(self, side: Literal["a", "b"], form: TensorForm, k_major: bool, shape: Indices) -> Feed:
        return Feed(side, declare(side, TensorForm(form.dtype, -1, form.alignment), shape), k_major)
