"""The product of the pieces: a loader that feeds all of them, and a guard, around the shared main loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import gemmsmith.language as T
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.dense import MAIN_LOOPS, declare_sizes, seams
from gemmsmith.kernels.gemm.loader import Feed
from gemmsmith.kernels.gemm.schedule import Sizes, Work
from gemmsmith.kernels.split import interleaved
from gemmsmith.kernels.split.config import SplitConfig
from gemmsmith.kernels.split.guards import guard_for
from gemmsmith.kernels.split.source import Source
from gemmsmith.kernels.split.verdicts import JudgedSchedule
from gemmsmith.kernels.tensors import batch_sizes, broadcast, declare


@dataclass(frozen=True)
class _PieceFeed(Feed):
    piece: int = 0


class PieceLoader:
    """Declares `a` and `b`, which hold the pieces.

    Each is loaded once a step, and used in several products.
    """

    def __init__(self, config: SplitConfig, sizes: Sizes, a: Source, b: Source) -> None:
        self._config, scheme = config, config.scheme
        self.products = [(i, scheme.pieces + j) for i, j in scheme.products]
        self.feeds = [*self._feeds("a", a, sizes.m, sizes), *self._feeds("b", b, sizes.n, sizes)]

    def origin(self, feed: Any, work: Work, k: T.Scalar) -> tuple[T.Scalar, ...]:
        batch = broadcast(work.batch, feed.tensor.shape[1:-2])
        return (feed.piece, *batch, *feed.ordered(work.row if feed.side == "a" else work.column, k))

    def _feeds(self, side: Literal["a", "b"], source: Source, extent: T.Scalar, sizes: Sizes) -> list[Feed]:
        scheme = self._config.scheme
        shape = (scheme.pieces, *self._piece_shape(source, extent, sizes))
        tensor = declare(side, TensorForm(scheme.dtype, -1, 16), shape)
        return [_PieceFeed(side, tensor, source.form.k_major, piece) for piece in range(scheme.pieces)]

    def _piece_shape(self, source: Source, extent: T.Scalar, sizes: Sizes) -> tuple[T.Scalar, ...]:
        return *source.batch, *source.ordered(extent, sizes.k)


def kernel(split: SplitConfig) -> T.PrimFunc:
    config = split.gemm

    @T.prim_func
    def split_gemm() -> None:
        sizes = declare_sizes(config)
        parts = [T.dynamic("parts")] if config.split else []
        a = Source("a_source", split.a, batch_sizes("a_batch", config.batch_axes))
        b = Source("b_source", split.b, batch_sizes("b_batch", config.batch_axes))
        loader = PieceLoader(split, sizes, a, b)
        guard = guard_for(split, a, b)
        columns = T.dynamic("padded", multiple_of=4) if config.split else sizes.n
        epilogue = Epilogue(config.epilogue, (*parts, *sizes.batch, sizes.m, columns))
        if config.pattern and split.a.complex_as:
            schedule, writer = interleaved.seams(config, sizes, epilogue)
        else:
            schedule, writer = seams(config, sizes, epilogue, parts)
        if split.scheme.is_scaled or split.is_fallback:
            schedule = JudgedSchedule(schedule, a.batch, b.batch, takes_left=split.is_fallback)
        MAIN_LOOPS[config.main_loop](config.tiling, config.accumulator, loader, schedule, writer, guard)

    return split_gemm
