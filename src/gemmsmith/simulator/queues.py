"""Asynchronous work that is committed in groups and waited for by count.

Data moves when an operation is issued, and its accesses count as unfinished until a wait covers them.
Whatever could tell that apart from a later move is a race, and is reported whatever the timing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from gemmsmith.ir import machine
from gemmsmith.simulator.clocks import Times
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.memory.races import Access, Footprint, Mark, Shadow
from gemmsmith.simulator.registers import Bank, Claim
from gemmsmith.simulator.scheduler import WarpContext


@dataclass(eq=False)
class _Copy:
    access: Access
    # The lanes that have not yet committed it, waited for it, and tied it to an mbarrier.
    uncommitted: int
    unfinished: int
    unsignalled: int


class GroupQueue:
    """The copies of one warp. Each lane commits and waits for its own."""

    def __init__(self) -> None:
        self._open: list[_Copy] = []
        self._groups: list[tuple[int, list[tuple[_Copy, int]]]] = []
        self._unsignalled: list[_Copy] = []

    def add(self, access: Access) -> None:
        self._open.append(_Copy(access, access.lanes, access.lanes, access.lanes))
        self._unsignalled.append(self._open[-1])

    def commit(self, lanes: int) -> None:
        self._groups.append((lanes, [(copy, copy.uncommitted & lanes) for copy in self._open]))
        for copy in self._open:
            copy.uncommitted &= ~lanes
        self._open = [copy for copy in self._open if copy.uncommitted]

    def wait(self, warp: WarpContext, pending: int) -> None:
        # Entry n holds the waiting lanes that have committed at least n newer groups.
        newer = [warp.mask] + [0] * pending
        remaining = []
        for committers, copies in reversed(self._groups):
            due = committers & newer[pending]
            for copy, lanes in copies:
                if copy.unfinished & lanes & due:
                    copy.unfinished &= ~(lanes & due)
                    if not copy.unfinished:
                        copy.access.marks.append((warp, warp.time))
            if committers & ~due:
                remaining.append((committers & ~due, copies))
            for count in range(pending, 0, -1):
                newer[count] |= newer[count - 1] & committers
        self._groups = remaining[::-1]
        self._unsignalled = [copy for copy in self._unsignalled if copy.unfinished]

    def signal(self, lanes: int, mark: Mark) -> None:
        """Gives `mark` to the earlier copies of `lanes`, whether committed or not."""
        for copy in self._unsignalled:
            copy.unsignalled &= ~lanes
            if not copy.unsignalled:
                copy.access.marks.append(mark)
        self._unsignalled = [copy for copy in self._unsignalled if copy.unsignalled]


class SharedOperand(NamedTuple):
    """What a tensor core read from shared memory, from where, and the writes that had put it there."""

    rows: Array
    shadow: Shadow
    place: Footprint
    writes: list[Access]


@dataclass(eq=False)
class PendingWgmma:
    """One wgmma, which the four warps of a warpgroup issue in their own time."""

    statement: machine.Wgmma
    descriptors: tuple[int | None, int]
    b: SharedOperand
    # Shared by the accesses of all four warps: a wait in any of them covers the whole operation.
    marks: list[Mark]
    issued: Times = field(default_factory=dict)


@dataclass(eq=False)
class Warpgroup:
    members: list[WgmmaQueue] = field(default_factory=list)
    # By serial number, the products that some of the warps have yet to issue.
    forming: dict[int, PendingWgmma] = field(default_factory=dict)
    sleepers: list[WarpContext] = field(default_factory=list)

    def enrol(self) -> WgmmaQueue:
        self.members.append(WgmmaQueue(self))
        return self.members[-1]


@dataclass(eq=False)
class WgmmaQueue:
    """One warp's side of its warpgroup's products."""

    warpgroup: Warpgroup
    issued: int = 0
    has_fenced: bool = False
    # The accumulators of the products since the last fence.
    accumulators: set[tuple[Bank, int]] = field(default_factory=set)
    open: list[tuple[PendingWgmma, list[tuple[Bank, Claim]]]] = field(default_factory=list)
    groups: list[list[tuple[PendingWgmma, list[tuple[Bank, Claim]]]]] = field(default_factory=list)
