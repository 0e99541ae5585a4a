"""Runs a ragged product on a GPU: any copies, the pass that lays out the groups, and the product."""

from __future__ import annotations

from collections.abc import Mapping

from gemmsmith.backends.grouped.layout import Tables
from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT, RunValues
from gemmsmith.backends.tile.gemm.plan import prepare_repack
from gemmsmith.backends.tile.gemm.recipe import Input
from gemmsmith.core.integers import round_up
from gemmsmith.runtime.gpu import Gpu, Launch


class RaggedPlan:
    """`multiply` takes the tables, the factors, the block scales, and then the epilogue's arguments."""

    def __init__(
        self, tables: Tables, gpu: Gpu, multiply: Launch, copied: Mapping[int, Input], swap: bool = False
    ) -> None:
        """`copied` has the factors that are repacked, by their place in the launch."""
        self._lay_out, self._multiply, self._swap = tables.build(gpu), multiply, swap
        self._has_c, self._block_scales = tables.problem.c is not None, len(tables.problem.block_scales)
        self.scratch_bytes = tables.bytes
        self._copies: list[tuple[int, Launch, int]] = []
        for place, side in copied.items():
            self._copies.append((place, prepare_repack(side, gpu), self.scratch_bytes))
            self.scratch_bytes += round_up(side.scratch_bytes, SCRATCH_ALIGNMENT)

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        factors = [b, a] if self._swap else [a, b]
        for place, repack, offset in self._copies:
            repack(stream, factors[place], scratch + offset)
            factors[place] = scratch + offset
        tables = self._lay_out(stream, extras[-1], out, scratch)
        result = (out, alpha, c, beta) if self._has_c else (out, alpha)
        scales = self._block_scales
        self._multiply(stream, *tables, *factors, *extras[:scales], *result, *extras[scales:-1])
