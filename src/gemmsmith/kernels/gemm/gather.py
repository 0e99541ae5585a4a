"""The loader of a gathered operand. TMA cannot pick rows, so the producer's threads copy them by cp.async."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.gemm.load import Loader, Side, TmaLoad, loader_for
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.gemm.spec import GemmSpec, LoadGathered

# The threads that share a row, and so fetch a cache line at a time.
_LANES = 8


@loader_for.register(LoadGathered)
class _GatheringLoader(Loader):
    """Declares the stored rows as `a` or `b`, and as `a_rows` or `b_rows` which lies at each ragged index.

    A team of threads keeps the numbers of its rows in registers. Along a ragged K, each lane has those of
    another K tile, since a look-up takes longer than a K tile's MMAs.
    """

    def __init__(self, load: LoadGathered, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._tiling, self._unit = spec.tiling, MAX_ALIGNMENT // load.dtype.itemsize
        self.threads, (self._height, width) = spec.producer_threads, self.tile_shape(spec.tiling)
        self._lanes = min(_LANES, width // self._unit)
        self._teams = self.threads // self._lanes

    def declare_given(self) -> None:
        side = self.side
        shape = T.dynamic(f"{side}_lines"), T.dynamic(f"{side}_width", multiple_of=self._unit)
        self.tensor = self._declare(side, shape)
        self._indices = T.parameter(f"{side}_rows", T.Tensor((T.dynamic(f"{side}_length"),), T.int32))

    def tma_loads(self, origin: Indices, tile: T.Buffer) -> Iterator[TmaLoad]:
        return iter(())

    def begin(self, work: Work) -> None:
        self._numbers = T.alloc_local(ceildiv(self._height, self._teams), T.int32)
        self._look_up(work, work.k(0, self._tiling))

    @T.macro
    def copy_async(self, work: Work, k: T.Scalar, tile: T.Buffer) -> None:
        column, block_k = k if self.k_major else self.outer(work), self._tiling.block_k
        lane = (k // block_k - work.first_k_tile) % self._lanes
        numbers = [self._numbers[turn] for turn in range(self._numbers.shape[0])]
        if not self.k_major:
            numbers = [T.shfl_sync(number, lane, self._lanes) for number in numbers]
        with T.teams(self._lanes) as team:
            for turn, number in enumerate(numbers):
                line = turn * self._teams + team
                # A line outside the group gets the row -1, which is filled with zeros.
                row = T.if_then_else(self._index(work, k, line) >= 0, number, -1).named("row")
                if line < self._height:
                    source = self.tensor[row : row + 1, column : column + tile.shape[1]]
                    T.async_copy(source, tile[line : line + 1], commit=False)
        if not self.k_major and lane == self._lanes - 1:
            self._look_up(work, k + block_k)

    def _look_up(self, work: Work, k: T.Scalar) -> None:
        team, lane = divmod(T.get_thread_binding() % self.threads, self._lanes)
        for turn in range(self._numbers.shape[0]):
            index = self._index(work, k + lane * self._tiling.block_k, turn * self._teams + team)
            self._numbers[turn] = self._indices[index]

    def _index(self, work: Work, k: T.Scalar, line: T.Scalar) -> Any:
        """Where a line of the tile lies on the ragged axis, or -1 if that is outside its group."""
        if work.window is not None:
            return work.window.row(k + line)
        return T.if_then_else(self.outer(work) + line < work.stop, self.outer(work) + line, -1)
