"""Batches of small matrices on tensor cores: a warp, or a few, for each.

Nothing is pipelined. A multiprocessor holds dozens of teams, and while some multiply, the rest wait for
memory.
"""

from __future__ import annotations

import dataclasses
import math

import gemmsmith.language as T
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.streaming.config import SmallConfig
from gemmsmith.kernels.tensors import batch_sizes, declare, unravel


class _Panel:
    """Declares a factor, in the order of axes that it has in memory, so that its tiles copy row by row."""

    def __init__(self, name: str, form: TensorForm, shape: tuple[T.Scalar, ...]) -> None:
        self.transposed, self._is_aligned = form.unit_axis == -2, form.alignment == 16
        in_rows = dataclasses.replace(form, unit_axis=None if form.unit_axis is None else -1)
        self._tensor = declare(name, in_rows, self._ordered(shape))

    def _ordered(self, index: tuple[T.Scalar, ...]) -> tuple[T.Scalar, ...]:
        return (*index[:-2], index[-1], index[-2]) if self.transposed else index

    def allocate(self, teams: int, rows: int, columns: int) -> T.Buffer:
        return T.alloc_shared(self._ordered((teams, rows, columns)), self._tensor.dtype)

    def start(self, origin: tuple[T.Scalar, ...], tile: T.Buffer) -> None:
        copy = T.async_copy if self._is_aligned else T.copy
        copy(self._tensor[self._ordered(origin)], tile)


def kernel(config: SmallConfig) -> T.PrimFunc:
    product, rows, columns, depth = config.product, config.rows, config.columns, config.depth

    @T.prim_func
    def small() -> None:
        batch = batch_sizes("batch", product.batch_axes)
        m, n, k = (
            T.dynamic(name, multiple_of=unit) for name, unit in zip("MNK", config.multiples, strict=True)
        )
        a, b = _Panel("a", product.a, (*batch, m, k)), _Panel("b", product.b, (*batch, k, n))
        epilogue = Epilogue(product.epilogue, (*batch, m, n))
        tiles = (*batch, T.ceildiv(m, rows), T.ceildiv(n, columns))
        blocks = T.ceildiv(math.prod(tiles), config.teams)
        with T.Kernel(blocks, threads=32 * config.warps * config.teams) as block:
            left, right = a.allocate(config.teams, rows, depth), b.allocate(config.teams, depth, columns)
            with T.teams(32 * config.warps) as team:
                sums = T.alloc_fragment((rows, columns), product.accumulator)
                *matrix, down, across = (i.named("tile") for i in unravel(block * config.teams + team, tiles))
                row, column = down * rows, across * columns
                T.clear(sums)
                T.pdl_sync()
                T.pdl_trigger()
                for start in T.serial(0, k, depth):
                    a.start((*matrix, row, start), left[team])
                    b.start((*matrix, start, column), right[team])
                    T.ptx_wait_group(0)
                    T.sync_threads()
                    T.gemm(left[team], right[team], sums, a.transposed, b.transposed)
                    T.sync_threads()
                if config.staged:
                    staging = T.alloc_shared((config.teams, rows, columns), epilogue.out.dtype)
                    for i, j in T.Parallel(rows, columns):
                        staging[team, i, j] = epilogue.value(sums[i, j], (*matrix, row + i, column + j))
                    T.copy(staging[team], epilogue.out[*matrix, row, column])
                else:
                    for i, j in T.Parallel(rows, columns):
                        epilogue.store(sums[i, j], (*matrix, row + i, column + j))

    return small
