"""Tile schedulers: which tiles of the result there are, in what order, and which K tiles each one sums.

One scheduler lays the tiles out: as a grid, by a pattern, or along a ragged axis. The others each wrap any
scheduler, and narrow or select its work.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import gemmsmith.language as T
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.structure import Pattern
from gemmsmith.kernels.epilogue import Placement
from gemmsmith.kernels.gemm.spec import GemmSpec, Guard, LoadJoined, Tiling
from gemmsmith.kernels.grouped import GroupedTiles
from gemmsmith.kernels.ragged import Layout, spaced_start, takes
from gemmsmith.kernels.slices.fallback import declare_flag, declare_mask
from gemmsmith.kernels.slices.spec import STRIP
from gemmsmith.kernels.tensors import Index, clamped, unravel

Indices = tuple[T.Scalar, ...]


class Sizes(NamedTuple):
    # Their number with split-K, and else empty.
    splits: Sequence[T.Scalar]
    batch: Sequence[T.Scalar]
    m: T.Scalar
    n: T.Scalar
    k: T.Scalar


class Window(Protocol):
    """The rows of a ragged K that one group sums.

    Its operands come as overlapping windows: for r below `block_k`, (p, r, i) is in row p + r. A load at a
    negative r gets zeros and then the rows from p on, so a short K tile never reads a row of another group.
    """

    def origin(self, k: T.Scalar) -> Indices:
        """The p and r of the K tile that starts at `k`."""

    def row(self, k: T.Scalar) -> Any:
        """The operands' row that is the term `k`, or -1 for a term that is zero."""


class Work(NamedTuple):
    """One block's tile. It may lie partly or wholly outside the result, but has at least one K tile."""

    batch: Indices
    row: T.Scalar
    column: T.Scalar
    first_k_tile: T.Scalar
    k_tiles: T.Scalar
    # The indices of its matrix in the result: any split, and then the batch.
    destination: Indices
    # For a ragged K, its group's rows, and whether there are none.
    window: Window | None = None
    is_empty: T.Value | bool = False
    # For a ragged M or N, where its group ends.
    stop: T.Scalar = 0

    def place(self, first_row: T.Scalar) -> Placement:
        """That of a consumer's rows, which start `first_row` into the tile."""
        return Placement(self.destination, self.row + first_row, self.column)

    def k(self, k_tile: T.Scalar, tiling: Tiling) -> T.Scalar:
        """Where one of its K tiles starts."""
        return (self.first_k_tile + k_tile) * tiling.block_k


class Scheduler(Protocol):
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        """A run-time loop over the work of block `rank` in one of the clusters.

        All blocks of a cluster get the same number of tiles. Ranks count along M first, then along N, and
        last along K. Blocks that differ only along M or N get the same K tiles.

        The previous kernel may still be running, so a scheduler that reads memory first calls `T.pdl_sync`.
        """


def scheduler_for(
    spec: GemmSpec, sizes: Sizes, layout: Layout | None, batches: Sequence[Index], period: int
) -> Scheduler:
    """`batches` are the batch sizes of A and of B, and `period` the K tiles in a run of the promotion.

    Declares what its schedulers do, and for split-K `split_tiles`.
    """
    schedule, tiling, axis = spec.schedule, spec.result_tiling, spec.schedule.ragged_axis
    guard = spec.accumulate if isinstance(spec.accumulate, Guard) else None
    scheduler: Scheduler
    if layout is not None and axis != "k":
        scheduler = _RaggedLines(sizes, tiling, layout, along_m=axis == "m")
    elif schedule.pattern and spec.is_complex:
        # The pattern is that of the complex product, which has half the N and K.
        halved = sizes._replace(n=sizes.n // 2, k=sizes.k // 2)
        scheduler = _Patterned(halved, tiling.in_complex_numbers(), schedule.pattern)
        scheduler = _Changed(scheduler, lambda work: work._replace(column=2 * work.column))
    elif schedule.pattern:
        scheduler = _Patterned(sizes, tiling, schedule.pattern)
    else:
        scheduler = _Grid(sizes, tiling)
    if isinstance(spec.b, LoadJoined):
        # The second product's K tiles follow the first's.
        scheduler = _Changed(scheduler, lambda work: work._replace(k_tiles=2 * work.k_tiles))
    if schedule.overlaps:
        along_m = schedule.overlaps == "m"
        last = sizes.m - tiling.block_m if along_m else sizes.n - tiling.block_n
        scheduler = _Changed(scheduler, lambda work: _moved_inside(work, last, along_m))
    if layout is not None and axis == "k":
        scheduler = _RaggedK(scheduler, spec, sizes, layout, period)
    elif schedule.split_k:
        split_tiles = T.parameter("split_tiles", T.int32)
        scheduler = _Changed(scheduler, lambda work: _share_of_k(work, split_tiles))
    if tiling.cluster_k > 1:
        scheduler = _ClusterSplitK(scheduler, tiling, period)
    if guard is not None and guard.is_masked:
        scheduler = _Masked(scheduler, spec, batches, guard.is_fallback)
    return _Grouped(scheduler, spec) if schedule.capacity else scheduler


class _Grid:
    """Deals the tiles out in groups of `group_m` rows of clusters, so that those in progress share inputs.

    Declares `group_m`.
    """

    def __init__(self, sizes: Sizes, tiling: Tiling) -> None:
        self._sizes, self._tiling = sizes, tiling
        self._group_m = T.parameter("group_m", T.int32)
        T.assume(self._group_m >= 1)

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        matrices = [*sizes.splits, *sizes.batch]
        tiles_m = T.ceildiv(sizes.m, tiling.block_m * tiling.cluster_m)
        tiles_n = T.ceildiv(sizes.n, tiling.block_n * tiling.cluster_n)
        k_tiles = T.ceildiv(sizes.k, tiling.block_k)
        for number in T.serial(cluster, math.prod(matrices) * tiles_m * tiles_n, clusters):
            matrix = T.max(number // (tiles_m * tiles_n), 0)
            y, x = self._position(number - matrix * tiles_m * tiles_n, tiles_m, tiles_n)
            # The maxima change no value, but spare each access its test for a negative index.
            row = (T.max(y, 0) * tiling.cluster_m + rank % tiling.cluster_m) * tiling.block_m
            column = (T.max(x, 0) * tiling.cluster_n + rank // tiling.cluster_m) * tiling.block_n
            # Named, or else every load would repeat the divisions.
            destination = tuple(index.named("index") for index in unravel(matrix, matrices))
            yield Work(destination[len(sizes.splits) :], row, column, 0, k_tiles, destination)

    @T.macro
    def _position(self, place: T.Scalar, tiles_m: T.Scalar, tiles_n: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        group = place // (self._group_m * tiles_n)
        inside = place - group * self._group_m * tiles_n
        height = T.min(tiles_m - group * self._group_m, self._group_m)
        x = inside // height
        # Every other group runs backwards, and so starts on the tiles of B that are still in L2.
        return group * self._group_m + inside - x * height, T.if_then_else(group % 2 == 0, x, tiles_n - 1 - x)


class _Patterned(_Grid):
    """Leaves out K tiles of zeros, and tiles that mirror others.

    Tiles come longest first, and every other round is dealt backwards, so clusters end together.
    """

    def __init__(self, sizes: Sizes, tiling: Tiling, pattern: Pattern) -> None:
        super().__init__(sizes, tiling)
        self._pattern = pattern
        self._height, self._width = tiling.cluster_tile

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        count = self._count()
        total = math.prod(sizes.batch) * count
        rounds = total // clusters
        rounds_here = rounds + T.int32(_seat(rounds, cluster, clusters) < total - rounds * clusters)
        for wave in T.serial(rounds_here):
            number = wave * clusters + _seat(wave, cluster, clusters)
            matrix = T.max(number // count, 0)
            y, x = (self._in_lower_half if self._pattern.gram else self._longest_first)(
                number - matrix * count
            )
            # The maxima change no value, but spare each access its test for a negative index.
            top, left = T.max(y, 0) * self._height, T.max(x, 0) * self._width
            row = top + rank % tiling.cluster_m * tiling.block_m
            column = left + rank // tiling.cluster_m * tiling.block_n
            batch = unravel(matrix, sizes.batch)
            yield Work(batch, row, column, *self._k_range(top, left), batch)

    def _count(self) -> Any:
        """The clusters' tiles in one matrix."""
        if self._pattern.gram:
            return self._tiling.lower_tiles(T.ceildiv(self._sizes.m, self._tiling.square))
        return T.ceildiv(self._sizes.m, self._height) * T.ceildiv(self._sizes.n, self._width)

    def _longest_first(self, place: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        pattern = self._pattern
        tiles_m, tiles_n = T.ceildiv(self._sizes.m, self._height), T.ceildiv(self._sizes.n, self._width)
        if pattern.a:
            y, x = self._position(place, tiles_m, tiles_n)
        else:
            x, y = self._position(place, tiles_n, tiles_m)
        return tiles_m - 1 - y if pattern.a == "lower" else y, tiles_n - 1 - x if pattern.b == "upper" else x

    @T.macro
    def _in_lower_half(self, place: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """Folds the triangle of squares into a rectangle, by pairing each long row with a short one.

        Four rows fold as  30 31 32 33 00  and  20 21 22 10 11.
        """
        side = self._tiling.square
        tall, wide = side // self._height, side // self._width
        squares = T.ceildiv(self._sizes.m, side)
        even = 1 - squares % 2
        y, x = self._position(place // (tall * wide), (squares + 1) // 2, squares + even)
        is_long = x < squares - y
        row = T.if_then_else(is_long, squares - 1 - y, y - 1 + even)
        column = T.if_then_else(is_long, x, x - squares + y)
        return row * tall + place % tall, column * wide + place // tall % wide

    @T.macro
    def _k_range(self, top: T.Scalar, left: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """The first K tile and their number. Where two triangles do not meet, one K tile is of zeros."""
        pattern, k, block_k = self._pattern, self._sizes.k, self._tiling.block_k
        start, stop = 0, k
        if pattern.a == "lower":
            stop = T.min(stop, top + self._height)
        if pattern.a == "upper":
            start = T.max(start, top)
        if pattern.b == "lower":
            start = T.max(start, left)
        if pattern.b == "upper":
            stop = T.min(stop, left + self._width)
        # A range never cuts a block that shares one scale.
        unit = math.lcm(SCALE_BLOCK, block_k)
        first = start // unit * (unit // block_k)
        return first, T.max(T.ceildiv(stop, block_k) - first, 1)


def _seat(wave: T.Scalar, cluster: T.Scalar, clusters: T.Scalar) -> Any:
    return T.if_then_else(wave % 2 == 0, cluster, clusters - 1 - cluster)


class _RaggedLines(_Grid):
    """The tiles of a ragged M or N: a line of tiles for each entry of the layout's list."""

    def __init__(self, sizes: Sizes, tiling: Tiling, layout: Layout, along_m: bool) -> None:
        super().__init__(sizes, tiling)
        self._layout, self._along_m = layout, along_m

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        sizes, tiling = self._sizes, self._tiling
        height, width = tiling.cluster_tile
        T.pdl_sync()
        lines = self._layout.tile_count()
        others = T.ceildiv(sizes.n, width) if self._along_m else T.ceildiv(sizes.m, height)
        for number in T.serial(cluster, math.prod(sizes.splits) * lines * others, clusters):
            *split, place = unravel(number, [*sizes.splits, lines * others])
            line, other = self._position(place, lines, others)
            group, first = self._layout.tile(T.max(line, 0))
            top, left = (
                (first, T.max(other, 0) * width) if self._along_m else (T.max(other, 0) * height, first)
            )
            row = top + rank % tiling.cluster_m * tiling.block_m
            column = left + rank // tiling.cluster_m * tiling.block_n
            destination = (*(T.max(index, 0).named("split") for index in split), group)
            work = Work((group,), row, column, 0, T.ceildiv(sizes.k, tiling.block_k), destination)
            yield work._replace(stop=self._layout.bound(group + 1))


class _Changed:
    """The tiles of another scheduler, each passed through a function."""

    def __init__(self, inner: Scheduler, change: Callable[[Work], Work]) -> None:
        self._inner, self._change = inner, change

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        for work in self._inner.tiles(cluster, clusters, rank):
            yield self._change(work)


@T.macro
def _moved_inside(work: Work, last: T.Scalar, along_m: bool) -> Work:
    """A tile that would start after the `last` row, or column, moves back as far as it can."""
    start = T.max(T.min(work.row if along_m else work.column, last), 0)
    return work._replace(row=start) if along_m else work._replace(column=start)


@T.macro
def _share_of_k(work: Work, split_tiles: T.Scalar) -> Work:
    """That of its split, which has `split_tiles` K tiles unless it is the last. None may be empty."""
    first = work.destination[0] * split_tiles
    return work._replace(first_k_tile=first, k_tiles=T.min(split_tiles, work.k_tiles - first))


class _ClusterSplitK:
    """Shares the runs of `period` K tiles evenly among a cluster's blocks along K. None may go without."""

    def __init__(self, inner: Scheduler, tiling: Tiling, period: int) -> None:
        self._inner, self._tiling, self._period = inner, tiling, period

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        blocks, period = self._tiling.cluster_k, self._period
        split, place = divmod(rank, self._tiling.cluster_tiles)
        for work in self._inner.tiles(cluster, clusters, place):
            runs = T.ceildiv(work.k_tiles, period)
            first = runs * split // blocks * period
            stop = T.min(runs * (split + 1) // blocks * period, work.k_tiles)
            yield work._replace(first_k_tile=first, k_tiles=stop - first)


@dataclass(frozen=True)
class _PackedWindow:
    """A window whose K counts from the `zeros` that fill up its first K tile, the only short one."""

    start: T.Scalar
    zeros: T.Scalar

    def origin(self, k: T.Scalar) -> Indices:
        return self.start + T.max(k - self.zeros, 0), T.if_then_else(k == 0, -self.zeros, 0)

    def row(self, k: T.Scalar) -> Any:
        return T.if_then_else(k < self.zeros, -1, self.start + k - self.zeros)


@dataclass(frozen=True)
class _AlignedWindow:
    """A window whose K counts the operands' own rows, so that no K tile meets two blocks of scales."""

    start: T.Scalar
    stop: T.Scalar
    block_k: int

    def origin(self, k: T.Scalar) -> Indices:
        first = T.max(self.start, k)
        return first, T.max(T.min(self.stop, k + self.block_k) - first, 0) - self.block_k

    def row(self, k: T.Scalar) -> Any:
        return T.if_then_else((k >= self.start) & (k < self.stop), k, -1)


class _RaggedK:
    """Gives each tile the rows of its group, and leaves out the groups that the spec does not take.

    With split-K, each group's own runs of `period` K tiles are shared evenly among the splits.
    """

    def __init__(self, inner: Scheduler, spec: GemmSpec, sizes: Sizes, layout: Layout, period: int) -> None:
        assert spec.schedule.ragged is not None
        self._inner, self._layout, self._ragged = inner, layout, spec.schedule.ragged
        self._block_k, self._period, self._splits = spec.tiling.block_k, period, sizes.splits
        self._is_aligned = isinstance(spec.accumulate, Guard) and spec.accumulate.scheme.is_scaled
        self._is_spaced, self._length = spec.a.k_major, sizes.k

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        T.pdl_sync()
        for work in self._inner.tiles(cluster, clusters, rank):
            start, size = self._layout.span(work.batch[0])
            share = self._spaced if self._is_spaced else self._aligned if self._is_aligned else self._packed
            own = share(work, start, size)
            is_empty = not self._ragged.shortest and size == 0
            if takes(self._ragged, size):
                yield own._replace(is_empty=is_empty)

    @T.macro
    def _packed(self, work: Work, start: T.Value, size: T.Value) -> Work:
        all_tiles = T.max(T.ceildiv(size, self._block_k), 1)
        first, k_tiles, is_idle = self._share(work, all_tiles)
        window = _PackedWindow(
            start, T.if_then_else(is_idle, self._block_k, all_tiles * self._block_k - size)
        )
        return work._replace(first_k_tile=first, k_tiles=k_tiles, window=window)

    @T.macro
    def _spaced(self, work: Work, start: T.Value, size: T.Value) -> Work:
        """For K-major operands, in which `spaced_start` has left zeros after each group."""
        first, k_tiles, is_idle = self._share(work, T.max(T.ceildiv(size, self._block_k), 1))
        origin = T.if_then_else(is_idle, self._length, spaced_start(start, work.batch[0]))
        return work._replace(first_k_tile=origin // self._block_k + first, k_tiles=k_tiles)

    @T.macro
    def _aligned(self, work: Work, start: T.Value, size: T.Value) -> Work:
        skipped = start // (self._period * self._block_k) * self._period
        first, k_tiles, is_idle = self._share(
            work, T.max(T.ceildiv(start + size, self._block_k) - skipped, 1)
        )
        stop = T.if_then_else(is_idle, start, start + size)
        window = _AlignedWindow(start, stop, self._block_k)
        return work._replace(first_k_tile=skipped + first, k_tiles=k_tiles, window=window)

    @T.macro
    def _share(self, work: Work, all_tiles: T.Value) -> tuple[T.Scalar, T.Scalar, T.Value | bool]:
        """A split's first K tile, their number, and whether it has none and so sums one of zeros."""
        if not self._splits:
            return 0, all_tiles, False
        split, period = work.destination[0], self._period
        each, more = divmod(T.ceildiv(all_tiles, period), T.max(self._splits[0], 1))
        runs = each + T.int32(split < more)
        first = T.if_then_else(runs == 0, 0, (split * each + T.min(split, more)) * period)
        k_tiles = T.max(T.min(runs * period, all_tiles - first), 1)
        return first, k_tiles, runs == 0


class _Masked:
    """The tiles that lie in a strip of the fallback mask, or else the others.

    Declares `a_fallback_mask`, `b_fallback_mask` and `fallback_flag`.
    """

    def __init__(self, inner: Scheduler, spec: GemmSpec, batches: Sequence[Index], is_fallback: bool) -> None:
        self._tiling, self._ragged_axis = spec.tiling, spec.schedule.ragged_axis
        self._inner, self._is_fallback = inner, is_fallback
        self._a, self._b = (
            declare_mask(f"{side}_fallback_mask", batch) for side, batch in zip("ab", batches, strict=True)
        )
        self._flag = declare_flag()

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        T.pdl_sync()
        is_any_left = self._flag[0] != 0
        if is_any_left or not self._is_fallback:
            for work in self._inner.tiles(cluster, clusters, rank):
                is_left = T.alloc_var(T.int32)
                if is_any_left:
                    is_left = self._is_masked(work, rank)
                if is_left == int(self._is_fallback):
                    yield work

    def _is_masked(self, work: Work, rank: T.Scalar) -> Any:
        """Along a ragged axis a cluster's tile starts anywhere, and so may meet two strips."""
        tiling, rows, columns = self._tiling, [work.row], [work.column]
        height, width = tiling.cluster_tile
        if self._ragged_axis == "m":
            top = work.row - rank % tiling.cluster_m * tiling.block_m
            rows = [top, T.min(top + height, work.stop) - 1]
        elif self._ragged_axis == "n":
            left = work.column - rank // tiling.cluster_m * tiling.block_n
            columns = [left, T.min(left + width, work.stop) - 1]
        sides = (self._a, rows), (self._b, columns)
        entries = (clamped(mask, (*work.batch, line // STRIP)) for mask, lines in sides for line in lines)
        return functools.reduce(operator.or_, entries)


class _Grouped:
    """The tiles of each product of a grouped launch in turn. Declares what `GroupedTiles` does."""

    def __init__(self, inner: Scheduler, spec: GemmSpec) -> None:
        self._inner, self._grouped = inner, GroupedTiles(spec.schedule.capacity)
        self._from_zero = spec.main_loop == "tcgen05"

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        tiles_from = functools.partial(self._inner.tiles, clusters=clusters, rank=rank)
        for work in self._grouped.visit(cluster, clusters, tiles_from, self._from_zero):
            # K may be 0, and the one K tile then loads zeros.
            yield work._replace(k_tiles=T.max(work.k_tiles, 1))
