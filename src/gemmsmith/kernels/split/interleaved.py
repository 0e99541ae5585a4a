"""The structured seams for a complex product, which runs as a real one of twice its N and K."""

from __future__ import annotations

from collections.abc import Iterator

import gemmsmith.language as T
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.config import GemmConfig
from gemmsmith.kernels.gemm.schedule import Schedule, Sizes, Work
from gemmsmith.kernels.gemm.writer import Sums, TileWriter, Writer
from gemmsmith.kernels.split.config import in_complex_numbers
from gemmsmith.kernels.structured.schedule import PatternSchedule


def seams(config: GemmConfig, sizes: Sizes, epilogue: Epilogue) -> tuple[Schedule, Writer]:
    """`config.pattern` is that of the complex product."""
    tiling = in_complex_numbers(config.tiling)
    schedule = _InterleavedSchedule(sizes._replace(n=sizes.n // 2, k=sizes.k // 2), tiling, config.pattern)
    if config.pattern.gram:
        return schedule, _ConjugatingWriter(epilogue, config)
    return schedule, TileWriter(epilogue, config.route)


class _InterleavedSchedule(PatternSchedule):
    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        for work in super().tiles(cluster, clusters, rank):
            yield work._replace(column=2 * work.column)


class _ConjugatingWriter(TileWriter):
    """Stores each number below the squares on the diagonal a second time, conjugated, at its mirror image."""

    def __init__(self, epilogue: Epilogue, config: GemmConfig) -> None:
        super().__init__(epilogue, config.route)
        self._square = in_complex_numbers(config.tiling).square

    @T.macro
    def write(self, sums: Sums, work: Work, team: T.Scalar, first_row: T.Scalar) -> None:
        super().write(sums, work, team, first_row)
        if work.column // 2 // self._square < work.row // self._square:
            for start, width in self._chunks:
                totals = sums(start, width)
                for i, j in T.Parallel(self._rows, width):
                    place = ((work.column + start) // 2 + j // 2, 2 * (work.row + first_row + i) + j % 2)
                    part = T.if_then_else(j % 2 == 0, totals[i, j], -totals[i, j])
                    self._epilogue.store(part, (*work.destination, *place))
