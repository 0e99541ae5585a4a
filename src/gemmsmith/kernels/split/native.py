"""What the guard falls back on: part of a team's tile, summed from the inputs by float32 multiply-adds."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.kernels.gemm.promotion import Run
from gemmsmith.kernels.split.config import NATIVE_DEPTH
from gemmsmith.kernels.split.source import Source


class NativeSum:
    def __init__(self, a: Source, b: Source, block_k: int) -> None:
        self._a, self._b, self._block_k = a, b, block_k

    def allocate(self, teams: int, rows: int, columns: int) -> None:
        self._left = T.alloc_shared((teams, NATIVE_DEPTH, rows), T.float32)
        self._right = T.alloc_shared((teams, NATIVE_DEPTH, columns), T.float32)

    @T.macro
    def add(self, sums: T.Buffer, run: Run) -> None:
        """Adds the run's terms to the fragment, in the order of K."""
        work, left, right = run.work, self._left[run.team], self._right[run.team]
        first = run.first_step * self._block_k
        for k in T.serial(first, first + run.steps * self._block_k, NATIVE_DEPTH):
            _load(self._a, work.batch, work.row + run.first_row, k, left)
            _load(self._b, work.batch, work.column, k, right)
            for depth in T.serial(NATIVE_DEPTH):
                for i, j in T.Parallel(*sums.shape):
                    sums[i, j] = T.fma(left[depth, i], right[depth, j], sums[i, j])


def _load(source: Source, batch: tuple[T.Scalar, ...], outer: T.Scalar, k: T.Scalar, tile: T.Buffer) -> None:
    row, column = source.ordered(outer, k)
    for i, j in T.Parallel(*source.ordered(tile.shape[1], NATIVE_DEPTH)):
        tile[source.ordered(i, j)[::-1]] = source.read(batch, row + i, column + j)
