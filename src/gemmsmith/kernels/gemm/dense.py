"""The dense, batched product: the plainest loader, schedule and writer around a main loop."""

from __future__ import annotations

from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.block_scales import BlockScales
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm import ampere, blackwell, hopper
from gemmsmith.kernels.gemm.config import GemmConfig
from gemmsmith.kernels.gemm.exchanging import ExchangingWriter
from gemmsmith.kernels.gemm.loader import DenseLoader, RepeatingFeed
from gemmsmith.kernels.gemm.promotion import Promotion
from gemmsmith.kernels.gemm.scaling import ScalingPromotion
from gemmsmith.kernels.gemm.schedule import GridSchedule, Schedule, Sizes
from gemmsmith.kernels.gemm.writer import Writer, writer_for
from gemmsmith.kernels.structured.feed import HalfFeed
from gemmsmith.kernels.structured.schedule import PatternSchedule
from gemmsmith.kernels.structured.writer import MirroringWriter
from gemmsmith.kernels.tensors import batch_sizes

MAIN_LOOPS = {"mma": ampere.main_loop, "wgmma": hopper.main_loop, "tcgen05": blackwell.main_loop}


def declare_sizes(config: GemmConfig) -> Sizes:
    m, n, k = (T.dynamic(name, multiple_of=unit) for name, unit in zip("MNK", config.multiples, strict=True))
    return Sizes(batch_sizes("batch", config.batch_axes), m, n, k)


def seams(
    config: GemmConfig, sizes: Sizes, epilogue: Epilogue, parts: Sequence[T.Value]
) -> tuple[Schedule, Writer]:
    """The schedule and the writer. `parts` holds their number if K is cut."""
    tiling, pattern = config.tiling, config.pattern
    schedule = PatternSchedule(sizes, tiling, pattern) if pattern else GridSchedule(sizes, tiling, *parts)
    if pattern.gram:
        return schedule, MirroringWriter(epilogue, config.route, tiling.square)
    if config.exchanged is not None:
        return schedule, ExchangingWriter(epilogue, config.exchanged)
    return schedule, writer_for(epilogue, config.route, tiling)


def promotion_for(config: GemmConfig, sizes: Sizes) -> Promotion | None:
    if config.block_scales:
        return ScalingPromotion(BlockScales(config.block_scales, sizes.batch, dtypes.float32), config.tiling)
    return Promotion(SCALE_BLOCK // config.tiling.block_k) if config.promoted else None


def kernel(config: GemmConfig) -> T.PrimFunc:
    @T.prim_func
    def gemm() -> None:
        sizes = declare_sizes(config)
        parts = [T.dynamic("parts")] if config.split else []
        loader = DenseLoader(sizes, config.a, config.b)
        a, b = loader.feeds
        if config.repeats_rows:
            a = RepeatingFeed(a.side, a.tensor, a.k_major)
        pairs = zip((a, b), config.halves, strict=True)
        loader.feeds = [feed if half is None else HalfFeed.of(feed, half) for feed, half in pairs]
        # Rows of partial sums are filled up to 16 bytes.
        columns = T.dynamic("padded", multiple_of=4) if config.split else sizes.n
        epilogue = Epilogue(config.epilogue, (*parts, *sizes.batch, sizes.m, columns))
        schedule, writer = seams(config, sizes, epilogue, parts)
        promotion = promotion_for(config, sizes)
        MAIN_LOOPS[config.main_loop](config.tiling, config.accumulator, loader, schedule, writer, promotion)

    return gemm
