"""Operand loaders: how an operand's K tiles get from global to shared memory.

Each kind of `Load` has one loader, which registers itself with `loader_for`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import gemmsmith.language as T
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.gemm.spec import (
    TABLE_RANGES,
    TRANSPOSED_SQUARE,
    GemmSpec,
    Load,
    LoadBeside,
    LoadJoined,
    LoadMixed,
    LoadRepeatingRows,
    LoadSlices,
    LoadTriangle,
    LoadUnsplit,
    Tiling,
)
from gemmsmith.kernels.slices.spec import BLOCK, RANGE_DEPTH
from gemmsmith.kernels.slices.split import Source, declare_scales
from gemmsmith.kernels.spec import DIAGONAL_BLOCK, TensorSpec
from gemmsmith.kernels.tensors import batch_sizes, broadcast, declare

Side = Literal["a", "b"]
_Along = TypeVar("_Along")
# The rows that are loaded at a time where a tile repeats rows.
_REPEATED_ROWS = 16


class TmaLoad(NamedTuple):
    """Fills `tile` from `tensor`, starting at `origin`."""

    tensor: Any
    origin: Indices
    tile: T.Buffer


class Loader:
    """Loads a dense operand. In global and in shared memory alike, the last axis is the contiguous one.

    Declares `a` or `b`. A batch axis of length one is broadcast. With a ragged K that is not its last axis,
    the tensor has no batch, and comes as the overlapping windows that `Window` describes.
    """

    # The tiles that it has in each stage.
    slices = 1
    # Further tensors that are loaded with each of its tiles.
    companions: tuple[Loader, ...] = ()
    # The producer's threads that fill its tiles by cp.async, where TMA does not.
    threads = 0

    def __init__(self, load: Load, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        self.side, self.dtype, self.k_major = side, load.dtype, load.k_major
        self.batch = batch_sizes(f"{side}_batch", spec.batch_axes)
        extent = sizes.m if side == "a" else sizes.n
        if spec.schedule.ragged_axis == "k" and not load.k_major:
            self._shape: Indices = (sizes.k, spec.tiling.block_k, extent)
        else:
            self._shape = (*self.batch, *self.ordered(extent, sizes.k))

    def declare_given(self) -> None:
        """Declares the operand as the call has it."""
        self.tensor = self._declare(self.side, self._shape)

    def declare_prepared(self) -> None:
        """Declares what an earlier pass has made of it."""

    def ordered(self, outer: _Along, k: _Along) -> tuple[_Along, _Along]:
        """A pair of indices or sizes, along M or N and along K, in the order of memory."""
        return (outer, k) if self.k_major else (k, outer)

    def outer(self, work: Work) -> T.Scalar:
        return work.row if self.side == "a" else work.column

    def tile_shape(self, tiling: Tiling) -> tuple[int, ...]:
        return self.ordered(tiling.block_m if self.side == "a" else tiling.block_n, tiling.block_k)

    def allocate(self, tiling: Tiling, *stages: int) -> T.Buffer:
        """The shared memory of one slice."""
        return T.alloc_shared((*stages, *self.tile_shape(tiling)), self.dtype)

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        """The indices in `tensor` at which slice `number` of the K tile at `k` starts."""
        if work.window is not None:
            return *work.window.origin(k), self.outer(work)
        return *broadcast(work.batch, self.batch), *self.ordered(self.outer(work), k)

    def copy(self, origin: Indices, tile: T.Buffer) -> None:
        """Fills a tile, in the main loop whose threads load."""
        T.copy(self.tensor[origin], tile)

    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        """The loads that fill a tile. It may yield in each run-time branch."""
        yield TmaLoad(self.tensor, origin, tile)

    def begin(self, work: Work) -> None:
        """Called by the producer before the first K tile."""

    def copy_async(self, work: Work, k: T.Scalar, tile: T.Buffer) -> None:
        """Starts to fill a tile, if it has `threads`. It is called for each K tile in turn."""

    def is_transposed(self, outer: T.Scalar, k: T.Scalar) -> T.Scalar | bool:
        """Whether TMA brings that tile as transposed squares."""
        return False

    def _declare(self, name: str, shape: Indices) -> Any:
        return declare(name, TensorSpec(self.dtype, -1, MAX_ALIGNMENT), shape)


class Loaders(NamedTuple):
    a: Loader
    b: Loader

    @property
    def all(self) -> tuple[Loader, ...]:
        return *self, *self.a.companions, *self.b.companions


@functools.singledispatch
def loader_for(load: Load, side: Side, spec: GemmSpec, sizes: Sizes) -> Loader:
    return Loader(load, side, spec, sizes)


def loaders_for(spec: GemmSpec, sizes: Sizes) -> Loaders:
    loaders = Loaders(loader_for(spec.a, "a", spec, sizes), loader_for(spec.b, "b", spec, sizes))
    for loader in loaders.all:
        loader.declare_given()
    for loader in loaders:
        loader.declare_prepared()
    return loaders


@loader_for.register(LoadRepeatingRows)
class _RepeatingLoader(Loader):
    """Fills a tile that hangs over the last row with rows that exist. Their products are never stored.

    TMA takes about four times as long over a row of zeros as over a real one.
    """

    @T.macro
    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        *batch, row, k = origin
        rows_left = self.tensor.shape[-2] - row
        if rows_left > tile.shape[0] - _REPEATED_ROWS:
            yield TmaLoad(self.tensor, origin, tile)
        else:
            for top in T.serial(0, tile.shape[0], _REPEATED_ROWS):
                yield TmaLoad(
                    self.tensor,
                    (*batch, T.if_then_else(top < rows_left, row + top, 0), k),
                    tile[top : top + _REPEATED_ROWS],
                )


class _TwinLoader(Loader):
    """Also declares `a_second` or `b_second`: a second product's operand of the same shape."""

    def __init__(self, load: Load, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._block_k, self._k = spec.tiling.block_k, sizes.k

    def declare_prepared(self) -> None:
        self._second = self._declare(f"{self.side}_second", self._shape)


@loader_for.register(LoadBeside)
class _BesideLoader(_TwinLoader):
    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        half = self.ordered(*tile.shape)[0] // 2
        for first, tensor in ((0, self.tensor), (half, self._second)):
            yield TmaLoad(tensor, origin, tile[self.ordered(slice(first, first + half), slice(None))])


@loader_for.register(LoadJoined)
class _JoinedLoader(_TwinLoader):
    @T.macro
    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        outer, k = self.ordered(*origin[-2:])
        beyond = k - T.ceildiv(self._k, self._block_k) * self._block_k
        if beyond < 0:
            yield TmaLoad(self.tensor, origin, tile)
        else:
            yield TmaLoad(self._second, (*origin[:-2], *self.ordered(outer, beyond)), tile)


@loader_for.register(LoadTriangle)
class _TriangleLoader(Loader):
    """Reads a structured operand's stored half where it lies. No tile may straddle two diagonal blocks.

    Only tiles that touch the diagonal hold elements which must not count. They come from `a_diagonal` or
    `b_diagonal`: a copy of the diagonal blocks, written out whole, and stacked in one column. A symmetric
    operand's unstored tiles are loaded from their mirror images, and so arrive transposed.
    """

    def __init__(self, load: LoadTriangle, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._structure = load.structure

    def declare_prepared(self) -> None:
        self._diagonal = self._declare(f"{self.side}_diagonal", (*self._shape[:-1], DIAGONAL_BLOCK))

    @T.macro
    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        *batch, row, column = origin
        if self._is_inside(row, column):
            yield TmaLoad(self.tensor, origin, tile)
        elif self.is_transposed(row, column):
            for first in list(range(0, tile.shape[0], TRANSPOSED_SQUARE)):
                yield TmaLoad(
                    self.tensor, (*batch, column, row + first), tile[first : first + TRANSPOSED_SQUARE]
                )
        else:
            # A triangle's zeros lie outside the copy, where a load gives zeros.
            yield TmaLoad(
                self._diagonal, (*batch, row, column - row // DIAGONAL_BLOCK * DIAGONAL_BLOCK), tile
            )

    def is_transposed(self, outer: T.Scalar, k: T.Scalar) -> T.Scalar | bool:
        return self._structure.kind != "triangular" and self._is_inside(k, outer)

    def _is_inside(self, row: T.Scalar, column: T.Scalar) -> T.Scalar:
        """Whether an element's whole block is stored."""
        y, x = row // DIAGONAL_BLOCK, column // DIAGONAL_BLOCK
        return x < y if self._structure.uplo == "lower" else y < x


@loader_for.register(LoadSlices)
class SliceLoader(Loader):
    """Loads the slices of a float32 operand, which lie along the first axis of `a` or `b`.

    Also declares the operand itself, as `a_source` or `b_source`, and any `a_ranges` or `b_ranges`.
    """

    # One float32 in each consumer thread, which the guard allocates: the range of the current K tile.
    range: T.Buffer

    def __init__(self, load: LoadSlices, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self.scheme, self.slices, self._source_spec = load.scheme, load.scheme.pieces, load.source
        self.has_ranges = load.has_ranges

    def declare_given(self) -> None:
        self.source = Source(f"{self.side}_source", self._source_spec, self.batch)

    def declare_prepared(self) -> None:
        self.tensor = self._declare(self.side, (self.slices, *self._shape))
        if self.has_ranges:
            self._ranges = declare_scales(f"{self.side}_ranges", self.batch)

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        return number, *super().origin(work, k, number)

    def read_range(self, work: Work, block: T.Scalar) -> Any:
        """That of the tile's block with this number along K."""
        return self._ranges[*broadcast(work.batch, self.batch), self.outer(work) // BLOCK, block]


class RangeTable:
    """The ranges of some operands for a long stretch of K, in each consumer's shared memory.

    Read from global memory for each K tile, they would slow narrow tiles by a fifth.
    """

    def __init__(self, loaders: Sequence[SliceLoader], consumers: int, block_k: int) -> None:
        self._loaders, self._block_k = loaders, block_k
        # Flat, so that it is not swizzled.
        self._entries = T.alloc_shared(consumers * TABLE_RANGES * len(loaders), T.float32)

    @T.macro
    def fetch(self, work: Work, k: T.Scalar, consumer: T.Scalar) -> None:
        """Sets each loader's `range`. It is called for each K tile in turn."""
        first, place = divmod(T.max(k, 0) // RANGE_DEPTH, TABLE_RANGES)
        if k == work.first_k_tile * self._block_k or k % (TABLE_RANGES * RANGE_DEPTH) == 0:
            for entry in T.Parallel(TABLE_RANGES):
                found = [
                    loader.read_range(work, first * TABLE_RANGES + entry).named("range")
                    for loader in self._loaders
                ]
                for number, value in enumerate(found):
                    self._entries[self._index(consumer, entry, number)] = value
            # Left to the compiler, the barrier would come before the reads, and so in every K tile.
            T.sync_threads()
        for number, loader in enumerate(self._loaders):
            loader.range[0] = self._entries[self._index(consumer, place, number)]

    def _index(self, consumer: T.Scalar, entry: T.Scalar, number: int) -> T.Scalar:
        return (consumer * TABLE_RANGES + entry) * len(self._loaders) + number


@loader_for.register(LoadUnsplit)
class _UnsplitLoader(SliceLoader):
    """Loads a float32 operand as a dense one. The transform makes its slices, and sets its `range`."""

    def __init__(self, load: LoadUnsplit, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self.slices = 1

    def declare_prepared(self) -> None:
        self.tensor = self._declare(self.side, self._shape)

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        return Loader.origin(self, work, k, number)


@loader_for.register(LoadMixed)
def _mixed_loader(load: LoadMixed, side: Side, spec: GemmSpec, sizes: Sizes) -> Loader:
    if load.strided:
        return _StridedLoader(load, side, spec, sizes)
    return (_TransposingLoader if load.transposing else Loader)(load, side, spec, sizes)


def _declare_transposed(side: Side) -> T.Value:
    """Whether this product's operand runs across the way that its `Load` says."""
    is_transposed: T.Value = T.parameter(f"{side}_transposed", T.int32) != 0
    return is_transposed


class _TransposingLoader(Loader):
    """Loads by TMA an operand that may run either way. Declares `a_transposed` or `b_transposed`.

    The tensor is in the order of memory. Tiles come as squares, which one tensor map serves either way.
    """

    def declare_given(self) -> None:
        self._transposed = _declare_transposed(self.side)
        matrix = T.dynamic(f"{self.side}_rows, {self.side}_columns")
        self.tensor = self._declare(self.side, (*self.batch, *matrix))

    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        (*batch, row, column), side = origin, TRANSPOSED_SQUARE
        for top, left in itertools.product(*(range(0, extent, side) for extent in tile.shape)):
            y, x = row + top, column + left
            corner = T.if_then_else(self._transposed, x, y), T.if_then_else(self._transposed, y, x)
            yield TmaLoad(self.tensor, (*batch, *corner), tile[top : top + side, left : left + side])

    def is_transposed(self, outer: T.Scalar, k: T.Scalar) -> T.Scalar | bool:
        return self._transposed


class _StridedLoader(Loader):
    """Loads single elements, with any strides. If it is transposing, declares what that loader does.

    A tile waits in registers, so that the next one arrives while this one is multiplied. Each element has a
    register to itself, since packing two would wait for both.
    """

    def __init__(self, load: LoadMixed, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._is_transposing = load.transposing

    def declare_given(self) -> None:
        self._transposed = self._is_transposing and _declare_transposed(self.side)
        self.tensor = declare(self.side, TensorSpec(self.dtype, None, self.dtype.itemsize), self._shape)

    @T.macro
    def copy(self, origin: Indices, tile: T.Buffer) -> None:
        held = T.alloc_local(tile.shape[0] * tile.shape[1] // T.get_thread_extent(), T.uint32)
        if self._transposed:
            self._carry(held, origin, tile, [place[::-1] for place in _places(*tile.shape[::-1])])
        else:
            self._carry(held, origin, tile, _places(*tile.shape))

    @T.macro
    def _carry(self, held: T.Buffer, origin: Indices, tile: T.Buffer, places: list[Indices]) -> None:
        *batch, top, left = origin
        outer, k = self.ordered(top, left)
        if k == 0:
            self._fetch(held, (*batch, top, left), places)
        for item, place in enumerate(places):
            tile[place] = T.reinterpret(T.uint16(held[item]), tile.dtype)
        self._fetch(held, (*batch, *self.ordered(outer, k + self.ordered(*tile.shape)[1])), places)

    def _fetch(self, held: T.Buffer, origin: Indices, places: list[Indices]) -> None:
        *batch, top, left = origin
        for item, (row, column) in enumerate(places):
            held[item] = T.uint32(T.reinterpret(self.tensor[*batch, top + row, left + column], T.uint16))


def _places(rows: int, columns: int) -> list[Indices]:
    """Where this thread's elements lie in a tile. Neighbouring threads take neighbouring columns."""
    row, column = divmod(T.get_thread_binding(), columns)
    return [(top + row, column) for top in range(0, rows, T.get_thread_extent() // columns)]
