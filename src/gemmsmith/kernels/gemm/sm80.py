"""The main loop for GPUs whose newest MMA is mma.sync: every warp loads by cp.async, and multiplies."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.kernels.gemm.accumulate import Promotion, Run
from gemmsmith.kernels.gemm.load import Loaders
from gemmsmith.kernels.gemm.schedule import Scheduler, Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec
from gemmsmith.kernels.gemm.store import Writer
from gemmsmith.kernels.gemm.transform import SharedOperands, SharedTile


@T.macro
def main_loop(
    spec: GemmSpec,
    loaders: Loaders,
    transform: SharedOperands,
    scheduler: Scheduler,
    promotion: Promotion | None,
    writer: Writer,
) -> None:
    """Declares `clusters`, the size of the grid. A cluster is a single block here."""
    tiling, clusters = spec.tiling, T.parameter("clusters", T.int32)
    with T.Kernel(clusters, threads=WARPGROUP * tiling.num_consumers, min_blocks=1) as block:
        tiles = [[loader.allocate(tiling) for _ in range(loader.slices)] for loader in loaders.all]
        acc = _Accumulators(spec, promotion)
        transform.allocate(tiling.block_m)
        writer.allocate(1, tiling.block_m, tiling.store_buffers)
        T.pdl_sync()
        T.pdl_trigger()
        for work in scheduler.tiles(block, clusters, 0):
            acc.clear()
            for k_tile in T.Pipelined(work.k_tiles, num_stages=tiling.num_stages):
                for loader, slices in zip(loaders.all, tiles, strict=True):
                    for number, tile in enumerate(slices):
                        loader.copy(loader.origin(work, work.k(k_tile, tiling), number), tile)
                k, loaded = work.k(k_tile, tiling), [[*map(SharedTile, slices)] for slices in tiles]
                left, right = transform.slices(loaded[0], loaded[1], work, k, None)
                for (i, j), target in zip(spec.products, acc.targets, strict=True):
                    for mma in transform.mmas(left[i], right[j], work, k):
                        transform.multiply(mma, target)
                acc.after_k_tile(work, k_tile)
            for mma in transform.held_back():
                transform.multiply(mma, acc.total)
            acc.finish(work)
            writer.write(lambda start, width: acc.total[:, start : start + width], work, 0, 0)


class _Accumulators:
    """A tile's total, and the fragment that each product adds to: the total itself, unless it is promoted."""

    def __init__(self, spec: GemmSpec, promotion: Promotion | None) -> None:
        tiling, accumulator = spec.tiling, spec.accumulator
        self._promotion, shape = promotion, (tiling.block_m, tiling.block_n * (1 + spec.a.dtype.is_complex))
        self.total = T.alloc_fragment(shape, accumulator if promotion is None else T.float32)
        self.targets = [self.total] * len(spec.products)
        self._partials: list[T.Buffer] = []
        if promotion is not None:
            promotion.allocate(1, *shape)
            self._partials = [T.alloc_fragment(shape, accumulator) for _ in range(promotion.partial_count)]
            self.targets = [self._partials[chain] for chain in promotion.chains]

    def clear(self) -> None:
        (T.clear if self._promotion is None else self._promotion.start)(self.total)
        for partial in self._partials:
            T.clear(partial)

    @T.macro
    def after_k_tile(self, work: Work, k_tile: T.Scalar) -> None:
        promotion = self._promotion
        if promotion is None:
            return
        earlier = k_tile % promotion.period
        if earlier == promotion.period - 1 or k_tile == work.k_tiles - 1:
            run = Run(work, 0, 0, work.first_k_tile + k_tile - earlier, earlier + 1)
            promotion.add(self.total, self._partials, run, promotion.fetch(run))
            for partial in self._partials:
                T.clear(partial)

    def finish(self, work: Work) -> None:
        if self._promotion is not None:
            self._promotion.finish(
                self.total, self._partials, Run(work, 0, 0, work.first_k_tile, work.k_tiles)
            )
