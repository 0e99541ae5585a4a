"""Ragged float32 products on tensor cores: the split product's pieces and guard, in the ragged seams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.kernels.gemm.dense import MAIN_LOOPS, declare_sizes
from gemmsmith.kernels.gemm.schedule import Sizes, Work
from gemmsmith.kernels.grouped.ragged import seams, window_origin
from gemmsmith.kernels.split.config import SplitConfig
from gemmsmith.kernels.split.guards import guard_for
from gemmsmith.kernels.split.product import PieceLoader
from gemmsmith.kernels.split.source import Source
from gemmsmith.kernels.tensors import batch_sizes


class _WindowPieceLoader(PieceLoader):
    """Each piece comes in the overlapping windows of `WindowLoader`."""

    def _piece_shape(self, source: Source, extent: T.Scalar, sizes: Sizes) -> tuple[T.Scalar, ...]:
        return sizes.k, self._config.gemm.tiling.block_k, extent

    def origin(self, feed: Any, work: Work, k: T.Scalar) -> tuple[T.Scalar, ...]:
        return feed.piece, *window_origin(feed, work, k)


class _WindowSource(Source):
    """Counts its rows as the windows do: from the zeros before a group's first."""

    def read(self, matrix: Sequence[T.Scalar], row: T.Value, column: T.Value) -> T.Value:
        start, zeros = matrix
        return super().read((0,), T.if_then_else(row < zeros, -1, start + row - zeros), column)


def kernel(split: SplitConfig, axis: RaggedAxis) -> T.PrimFunc:
    """`axis` is "m" or "k". A ragged K leaves out the groups that are too short for the scheme."""
    config = split.gemm
    source, loader = (_WindowSource, _WindowPieceLoader) if axis == "k" else (Source, PieceLoader)

    @T.prim_func
    def ragged_split() -> None:
        sizes = declare_sizes(config)
        a = source("a_source", split.a, batch_sizes("a_batch", 1))
        b = source("b_source", split.b, batch_sizes("b_batch", 1))
        pieces, guard = loader(split, sizes, a, b), guard_for(split, a, b)
        schedule, writer = seams(config, sizes, axis, split.scheme.shortest)
        MAIN_LOOPS[config.main_loop](config.tiling, config.accumulator, pieces, schedule, writer, guard)

    return ragged_split
