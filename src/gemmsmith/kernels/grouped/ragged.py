"""Ragged products on tensor cores: schedules, a loader and a writer that follow the groups' bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import gemmsmith.language as T
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.config import GemmConfig, Tiling
from gemmsmith.kernels.gemm.dense import MAIN_LOOPS, declare_sizes, promotion_for
from gemmsmith.kernels.gemm.loader import DenseLoader, Feed
from gemmsmith.kernels.gemm.schedule import GridSchedule, Schedule, Sizes, Work
from gemmsmith.kernels.gemm.writer import Writer, writer_for
from gemmsmith.kernels.grouped.layout import Layout
from gemmsmith.kernels.grouped.writer import ClippedEpilogue, OuterEpilogue, clipping_writer
from gemmsmith.kernels.tensors import declare


class ListedSchedule(GridSchedule):
    """For a ragged M or N. The grid has a line of tiles for each entry of the layout's list."""

    def __init__(self, sizes: Sizes, tiling: Tiling, layout: Layout, axis: RaggedAxis) -> None:
        super().__init__(sizes._replace(batch=()), tiling)
        self._layout, self._along_m = layout, axis == "m"

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        height, width = tiling.cluster_tile
        T.pdl_sync()
        lines = self._layout.tile_count()
        others = T.ceildiv(sizes.n, width) if self._along_m else T.ceildiv(sizes.m, height)
        for number in T.serial(cluster, lines * others, clusters):
            line, other = self._position(number, lines, others)
            group, first = self._layout.tile(T.max(line, 0))
            top, left = (
                (first, T.max(other, 0) * width) if self._along_m else (T.max(other, 0) * height, first)
            )
            row = top + rank % tiling.cluster_m * tiling.block_m
            column = left + rank // tiling.cluster_m * tiling.block_n
            yield Work((group,), row, column, 0, T.ceildiv(sizes.k, tiling.block_k), (group,))


class WindowSchedule(GridSchedule):
    """For a ragged K, and its groups of at least `shortest` rows.

    A tile's `batch` is its group's start, and the zeros that fill up its first step.
    """

    def __init__(
        self, sizes: Sizes, tiling: Tiling, layout: Layout, epilogue: OuterEpilogue, shortest: int
    ) -> None:
        super().__init__(sizes, tiling)
        self._layout, self._epilogue, self._shortest = layout, epilogue, shortest

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        depth = self._tiling.block_k
        T.pdl_sync()
        for work in super().tiles(cluster, clusters, rank):
            start, size = self._layout.stretch(work.batch[0])
            steps = T.max(T.ceildiv(size, depth), 1)
            if not self._shortest:
                self._epilogue.is_empty = size == 0
            if not self._shortest or size >= self._shortest:
                yield work._replace(batch=(start, steps * depth - size), steps=steps)


class WindowLoader:
    """Declares `a` and `b` as overlapping windows: for r below a step, (p, r, i) is in row p + r.

    A load at a negative r gets zeros and then the rows from p on. So a group's short step comes first, and
    never reads a row of another group.
    """

    products = ((0, 1),)

    def __init__(self, sizes: Sizes, config: GemmConfig) -> None:
        def windows(name: str, form: TensorForm, extent: T.Scalar) -> T.Buffer:
            shape = (sizes.k, config.tiling.block_k, extent)
            return declare(name, TensorForm(form.dtype, -1, form.alignment), shape)

        self.feeds: Sequence[Feed] = (
            Feed("a", windows("a", config.a, sizes.m), k_major=False),
            Feed("b", windows("b", config.b, sizes.n), k_major=False),
        )

    def origin(self, feed: Feed, work: Work, k: T.Scalar) -> tuple[T.Scalar, ...]:
        return window_origin(feed, work, k)


def window_origin(feed: Feed, work: Work, k: T.Scalar) -> tuple[T.Scalar, ...]:
    start, zeros = work.batch
    return (
        start + T.max(k - zeros, 0),
        T.if_then_else(k == 0, -zeros, 0),
        work.row if feed.side == "a" else work.column,
    )


def seams(config: GemmConfig, sizes: Sizes, axis: RaggedAxis, shortest: int = 0) -> tuple[Schedule, Writer]:
    """The schedule and the writer. A ragged K leaves out the groups that are shorter than `shortest`."""
    layout, shape, tiling = Layout(), (*sizes.batch, sizes.m, sizes.n), config.tiling
    if axis == "k":
        outer = OuterEpilogue(config.epilogue, shape)
        return WindowSchedule(sizes, tiling, layout, outer, shortest), writer_for(outer, config.route, tiling)
    clipped = ClippedEpilogue(config.epilogue, shape, layout, axis)
    return ListedSchedule(sizes, tiling, layout, axis), clipping_writer(clipped, config.route, tiling)


def kernel(config: GemmConfig, axis: RaggedAxis) -> T.PrimFunc:
    @T.prim_func
    def ragged() -> None:
        sizes = declare_sizes(config)
        loader = WindowLoader(sizes, config) if axis == "k" else DenseLoader(sizes, config.a, config.b)
        schedule, writer = seams(config, sizes, axis)
        promotion = promotion_for(config, sizes)
        MAIN_LOOPS[config.main_loop](config.tiling, config.accumulator, loader, schedule, writer, promotion)

    return ragged
