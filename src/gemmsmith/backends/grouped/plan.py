"""Runs a ragged product on a GPU: any copies, the pass that lays out the groups, and the product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.backends.grouped.layout import Tables
from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT, RunValues
from gemmsmith.core.integers import round_up
from gemmsmith.runtime.gpu import Gpu, Launch


class Copy(NamedTuple):
    """A launch that takes a factor, 0 for `a` or 1 for `b`, and then `size` bytes of scratch."""

    launch: Launch
    factor: int
    size: int


class Multiply(NamedTuple):
    """A launch that takes the tables, its inputs, the block scales, and then the epilogue's arguments."""

    launch: Launch
    # Places in the list of `a`, `b` and then the copies.
    inputs: tuple[int, ...] = (0, 1)


class RaggedPlan:
    def __init__(
        self, tables: Tables, gpu: Gpu, multiplies: Sequence[Multiply], copies: Sequence[Copy] = ()
    ) -> None:
        self._lay_out, self._multiplies = tables.build(gpu), multiplies
        self._has_c, self._block_scales = tables.problem.c is not None, len(tables.problem.block_scales)
        self.scratch_bytes = tables.bytes
        self._copies: list[tuple[Launch, int, int]] = []
        for launch, factor, size in copies:
            self._copies.append((launch, factor, self.scratch_bytes))
            self.scratch_bytes += round_up(size, SCRATCH_ALIGNMENT)

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        addresses = [a, b]
        for launch, factor, offset in self._copies:
            launch(stream, addresses[factor], scratch + offset)
            addresses.append(scratch + offset)
        tables = self._lay_out(stream, extras[-1], out, scratch)
        result = (out, alpha, c, beta) if self._has_c else (out, alpha)
        rest = (*extras[: self._block_scales], *result, *extras[self._block_scales : -1])
        for launch, inputs in self._multiplies:
            launch(stream, *tables, *[addresses[place] for place in inputs], *rest)
