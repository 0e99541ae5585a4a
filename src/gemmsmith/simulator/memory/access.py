"""One instruction's access to memory, and whether it is ordered with another."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.ir import machine
from gemmsmith.simulator import lanes
from gemmsmith.simulator.clocks import Timeline, Times
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.models import MODELS, Background

if TYPE_CHECKING:
    from gemmsmith.simulator.state import Block, Warp

# The "strong" kinds and "atomic" do not race with one another.
Kind = Literal["read", "write", "strong read", "strong write", "atomic"]
READS = ("read", "strong read")
# An event, as a source and one of its times.
Mark = tuple[object, int]


@dataclass(eq=False, slots=True)
class Place:
    """Pieces of `size` bytes in one buffer. Each start is a multiple of `alignment`."""

    name: str
    starts: Array
    size: int
    alignment: int
    _cells: dict[int, list[int]] = field(default_factory=dict)

    @property
    def granule(self) -> int:
        return math.gcd(self.size, self.alignment)

    def cells(self, granule: int) -> list[int]:
        if granule not in self._cells:
            first = self.starts // granule
            every = first if granule == self.size else first[:, None] + np.arange(self.size // granule)
            self._cells[granule] = every.ravel().tolist()
        return self._cells[granule]


class Access:
    __slots__ = (
        "agent",
        "async_proxy",
        "background",
        "kind",
        "lanes",
        "marks",
        "pieces",
        "statement",
        "twins",
        "warp",
    )

    def __init__(
        self,
        warp: Warp,
        kind: Kind,
        mask: int,
        pieces: Place | None = None,
        *,
        agent: object = None,
        marks: list[Mark] | None = None,
    ) -> None:
        self.warp, self.kind, self.lanes, self.statement = warp, kind, mask, warp.statement
        # Present if each lane has a piece of its own.
        self.pieces = pieces
        # Accesses by one agent finish in order, so only its latest read of a byte is kept.
        self.agent = agent or warp
        # Whoever knows any of these events knows that it is over. An asynchronous access starts with none.
        self.marks: list[Mark] = [(warp, warp.time)] if marks is None else marks
        self.background = MODELS[type(warp.statement)].background
        self.async_proxy = self.background is not None and self.background.async_proxy
        # Unordered writes of the same values, which this one replaced.
        self.twins: tuple[Access, ...] = ()

    def open_lanes(self, times: Times) -> int:
        """The lanes whose part of this access `times` does not know to be over."""
        for source, time in self.marks:
            if times.get(source, 0) >= time:
                return 0
        mask = self.lanes
        for source, time in self.marks:
            if isinstance(source, Timeline):
                mask &= ~source.lanes_known(times, time)
        return mask

    def is_over(self, times: Times) -> bool:
        return not self.open_lanes(times)

    def racing_lanes(self, later: Access, times: Times) -> int:
        """The lanes of `later`, an overlapping access that knows `times`, that are not ordered after this."""
        warp, same_warp = later.warp, False
        for source, time in self.marks:
            if times.get(source, 0) >= time:
                return 0
            if source is warp:
                if time <= warp.converged:
                    return 0
                same_warp = True
        unordered = self.open_lanes(times)
        if not unordered or (same_warp and unordered == later.lanes and unordered.bit_count() == 1):
            return 0
        if self.pieces is None or later.pieces is None:
            return later.lanes
        mine, theirs = lanes.numbers(self.lanes), lanes.numbers(later.lanes)
        ordered = ~lanes.flags(unordered)[mine] | ((theirs[:, None] == mine) & same_warp)
        racing = _overlaps(later.pieces, self.pieces) & ~ordered
        if self.kind not in READS and racing.any():
            # Lanes that wrote to one address wrote one value, so it is enough to follow any of them.
            racing &= ~(ordered @ _overlaps(self.pieces, self.pieces))
        return lanes.subset(later.lanes, racing.any(axis=1))

    def overlapping_lanes(self, other: Access) -> int:
        if self.pieces is None or other.pieces is None:
            return 0
        return lanes.subset(self.lanes, _overlaps(self.pieces, other.pieces).any(axis=1))

    def describe(self, buffer: str = "it") -> str:
        verb = "reads" if self.kind in READS else "updates" if self.kind == "atomic" else "writes"
        return f"{self.warp.name} {verb} {buffer}" + (
            f" by {self.background.name}" if self.background else ""
        )

    def conflict(self, earlier: Access, problem: str, buffer: str, remedy: str) -> RaceError:
        return RaceError(
            f"{problem} on {buffer}: {self.describe()}, unordered with an access by {earlier.warp.name}",
            self.statement.location,
            notes=[(f"{earlier.describe()} here:", earlier.statement.location)],
            remedy=remedy,
        )

    def race(self, earlier: Access, buffer: str) -> SimulationError:
        if isinstance(earlier.statement, machine.MbarrierInit):
            return self.conflict(earlier, "race", buffer, "these bytes hold an mbarrier: keep data elsewhere")
        if earlier.background:
            remedy = earlier.background.remedy
        elif earlier.warp is self.warp:
            remedy = "different lanes of one warp make these accesses: synchronise the warp between them"
        elif earlier.warp.block is self.warp.block:
            remedy = "put a barrier between the two accesses"
        else:
            remedy = "order the two blocks with a release and an acquire whose scope covers both"
        return self.conflict(earlier, "race", buffer, remedy)

    def outlives(self, block: Block) -> RaceError:
        means, remedy, _ = self.background or Background("an access", "")
        if self.warp.block is not block:
            remedy = "end the kernel with a cluster barrier, or wait for everything that other blocks send"
        return RaceError(
            f"early exit: {block.name} can exit while {means} by {self.warp.name} "
            "still uses its shared memory",
            self.statement.location,
            notes=[(f"warp 0 of {block.name} last ran this:", block.warps[0].location)],
            remedy=remedy,
        )


def _overlaps(rows: Place, columns: Place) -> Array:
    gap = rows.starts[:, None] - columns.starts
    return (gap < columns.size) & (gap > -rows.size)
