"""The main loop for cards whose newest product is mma.sync: every warp loads by cp.async, and multiplies."""

from __future__ import annotations

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.kernels.gemm.loader import Loader
from gemmsmith.kernels.gemm.promotion import Promotion, Run
from gemmsmith.kernels.gemm.schedule import Schedule, Work
from gemmsmith.kernels.gemm.writer import Writer


@T.macro
def main_loop(
    tiling: Tiling,
    accumulator: DType,
    loader: Loader,
    schedule: Schedule,
    writer: Writer,
    promotion: Promotion | None = None,
    min_blocks: int = 1,
) -> None:
    """Declares `clusters`, the size of the grid. A cluster is a single block here."""
    clusters = T.parameter("clusters", T.int32)
    with T.Kernel(clusters, threads=128 * tiling.teams, min_blocks=min_blocks) as block:
        tiles = [T.alloc_shared(feed.shape(tiling), feed.tensor.dtype) for feed in loader.feeds]
        sums = _Sums(tiling, accumulator, len(loader.products), promotion)
        writer.allocate(1, tiling.block_m, tiling.block_n, tiling.store_buffers)
        T.pdl_sync()
        T.pdl_trigger()
        for work in schedule.tiles(block, clusters, 0):
            sums.clear()
            for step in T.Pipelined(work.steps, num_stages=tiling.stages):
                for feed, tile in zip(loader.feeds, tiles, strict=True):
                    feed.load(loader.origin(feed, work, (work.first_step + step) * tiling.block_k), tile)
                for (a, b), target in zip(loader.products, sums.targets, strict=True):
                    T.gemm(tiles[a], tiles[b], target, not loader.feeds[a].k_major, loader.feeds[b].k_major)
                sums.after_step(work, step)
            sums.finish(work)
            writer.write(lambda start, width: sums.total[:, start : start + width], work, 0, 0)


class _Sums:
    """A tile's total, and the fragment that each product adds to: the total itself, unless it is promoted."""

    def __init__(
        self, tiling: Tiling, accumulator: DType, products: int, promotion: Promotion | None
    ) -> None:
        self._promotion, shape = promotion, (tiling.block_m, tiling.block_n)
        self.total = T.alloc_fragment(shape, accumulator if promotion is None else T.float32)
        self.targets = [self.total] * products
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
    def after_step(self, work: Work, step: T.Scalar) -> None:
        promotion = self._promotion
        if promotion is None:
            return
        earlier = step % promotion.period
        if earlier == promotion.period - 1 or step == work.steps - 1:
            run = Run(work, 0, 0, work.first_step + step - earlier, earlier + 1)
            promotion.add(self.total, self._partials, run, promotion.fetch(run))
            for partial in self._partials:
                T.clear(partial)

    def finish(self, work: Work) -> None:
        if self._promotion is not None:
            self._promotion.finish(self.total, self._partials, Run(work, 0, 0, work.first_step, work.steps))
