"""The fourth seam: moves the tensor cores' sums, which truncate, into a total that rounds to nearest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.kernels.gemm.schedule import Work


class Run(NamedTuple):
    """Consecutive steps of a tile, as seen by the team whose rows start `first_row` into it."""

    work: Work
    team: T.Scalar
    first_row: T.Scalar
    # Counted from the start of K, as `Work.first_step` is.
    first_step: T.Scalar
    steps: T.Scalar


class Promotion:
    """Every `period` steps the tensor cores start again from zero, and what they had is added to the total.

    Product `i` of the loader goes to partial sum `chains[i]`. A subclass may scale, fetch and check. All but
    `allocate` are run by one team at a time, and `total` and the partial sums are fragments of one shape.
    The total is float32, whatever the main loop's accumulator is.
    """

    def __init__(self, period: int, chains: Sequence[int] = (0,)) -> None:
        self.period, self.chains = period, tuple(chains)

    @property
    def partial_count(self) -> int:
        return max(self.chains) + 1

    @T.macro
    def runs(self, work: Work, team: T.Scalar, first_row: T.Scalar) -> Iterator[Run]:
        """A run-time loop. Only the last run may be short."""
        for done in T.serial(0, work.steps, self.period):
            steps = 1 if self.period == 1 else T.min(self.period, work.steps - done)
            yield Run(work, team, first_row, work.first_step + done, steps)

    def allocate(self, teams: int, rows: int, columns: int) -> None:
        """Called once inside the kernel, with the size of each team's tile."""

    def start(self, total: T.Buffer) -> None:
        """Called before a tile's first run."""
        T.clear(total)

    def fetch(self, run: Run) -> Any:
        """Reads what `add` needs, such as scales, while the run is still being multiplied."""

    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: Any) -> None:
        """The partial sums may be overwritten."""
        for i, j in T.Parallel(*total.shape):
            total[i, j] += sum((partial[i, j] for partial in partials[1:]), partials[0][i, j])

    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        """Called before the total is written, with all of the tile's steps as one run."""
