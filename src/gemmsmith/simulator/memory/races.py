"""The race detector: accesses, their ordering, and the shadow memory that remembers them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.ir import machine
from gemmsmith.simulator import lanes
from gemmsmith.simulator.clocks import Timeline, Times
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.scheduler import BlockContext, WarpContext

# One instruction's access to memory, and whether it is ordered with another.

# The "strong" kinds and "atomic" do not race with one another.
Kind = Literal["read", "write", "strong read", "strong write", "atomic"]
READS = ("read", "strong read")
# An event, as a source and one of its times.
Mark = tuple[object, int]


class Background(NamedTuple):
    """An instruction whose accesses last until something waits for them, as race reports describe it."""

    name: str
    remedy: str
    # Whether it sees ordinary writes only after `fence.proxy.async`.
    async_proxy: bool = False


# For each kind of statement, as its `@models` gives it.
BACKGROUNDS: dict[type[machine.Statement], Background | None] = {}


@dataclass(eq=False, slots=True)
class Footprint:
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
    """One instruction's access to memory, and the events that show it to be over."""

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
        warp: WarpContext,
        kind: Kind,
        mask: int,
        pieces: Footprint | None = None,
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
        self.background = BACKGROUNDS[type(warp.statement)]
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
            remedy = "different lanes of one warp make these accesses: call T.sync_warp() between them"
        elif earlier.warp.block is self.warp.block:
            remedy = (
                "put a barrier between the two accesses: T.sync_threads(), or between roles T.alloc_barrier"
            )
        else:
            remedy = (
                "order the two blocks with a barrier or atomics whose scope covers both: "
                "T.alloc_cluster_barrier, T.atomic_store and T.atomic_load, T.cluster_sync() or "
                "T.sync_grid()"
            )
        return self.conflict(earlier, "race", buffer, remedy)

    def outlives(self, block: BlockContext) -> RaceError:
        means, remedy, _ = self.background or Background("an access", "")
        if self.warp.block is not block:
            remedy = "end the kernel with T.cluster_sync(), or wait for everything that other blocks send"
        return RaceError(
            f"early exit: {block.name} can exit while {means} by {self.warp.name} "
            "still uses its shared memory",
            self.statement.location,
            notes=[(f"warp 0 of {block.name} last ran this:", block.warps[0].location)],
            remedy=remedy,
        )


def _overlaps(rows: Footprint, columns: Footprint) -> Array:
    gap = rows.starts[:, None] - columns.starts
    return (gap < columns.size) & (gap > -rows.size)


# The latest accesses to each cell of a buffer, against which every new access is checked.
#
# Cells start at 16 bytes and split when a narrower access comes. Cells with the same past share one
# `_History`, so an access costs one check for each distinct past, however many bytes it covers.

_MOST_TWINS = 32
_RIVALS = {
    "read": ("strong write", "atomic"),
    "strong read": (),
    "strong write": ("read",),
    "atomic": ("read",),
}


class _History:
    """The last plain write, and each agent's other accesses since."""

    __slots__ = ("others", "write")

    def __init__(self, write: Access | None, others: list[Access]) -> None:
        self.write = write
        self.others = others


class Shadow:
    """Shadow memory: the latest accesses to each cell of a buffer."""

    def __init__(self, space: Literal["global", "shared", "tensor"]) -> None:
        self._space = space
        self._granule = 16
        self._histories: dict[int, _History] = {}

    def share(self, place: Footprint, access: Access) -> list[Access]:
        """Records a read or a strong access, and returns the plain writes that it sees."""
        cells = self._cells(place)
        pasts = list(map(self._histories.get, cells))
        futures: dict[_History | None, _History] = {}
        writes: dict[Access, None] = {}
        agent, kind, rivals = access.agent, access.kind, _RIVALS[access.kind]
        for past in dict.fromkeys(pasts):
            if past is None:
                if self._space != "global" and kind != "strong write":
                    raise self._uninitialised(place, access)
                futures[past] = _History(None, [access])
                continue
            others = [access]
            for other in past.others:
                if other.kind in rivals:
                    self.check(other, access, place)
                if other.agent is not agent or other.kind != kind:
                    others.append(other)
            if past.write is not None:
                writes[past.write] = None
            futures[past] = _History(past.write, others)
        for write in writes:
            self.check(write, access, place)
        self._histories.update(zip(cells, map(futures.__getitem__, pasts), strict=True))
        return list(writes)

    def write(self, place: Footprint, access: Access, unchanged: Callable[[], int] | None = None) -> None:
        """Records a plain write. `unchanged` gives the lanes that store what is there already."""
        cells = self._cells(place)
        pasts = [past for past in dict.fromkeys(map(self._histories.get, cells)) if past is not None]
        if pasts:
            earlier = [a for past in pasts if past.write for a in (past.write, *past.write.twins)]
            earlier += [other for past in pasts for other in past.others]
            self._check_overwrite(dict.fromkeys(earlier), access, place, unchanged)
            if access.async_proxy:
                # A write that has been read back has landed, and needs no fence.
                for write in dict.fromkeys(past.write for past in pasts if past.write and not past.others):
                    self._check_proxy(write, access, place)
        self._histories.update(dict.fromkeys(cells, _History(access, [])))

    def forget_repeated(self, place: Footprint, access: Access) -> None:
        """For bytes that `access` leaves as they are: stores of its own kind may write them in any order."""
        for cell in self._cells(place):
            past = self._histories.get(cell)
            if (
                past
                and past.write
                and not past.others
                and type(past.write.statement) is type(access.statement)
            ):
                del self._histories[cell]

    def forget(self, place: Footprint) -> None:
        for cell in self._cells(place):
            self._histories.pop(cell, None)

    def check(self, earlier: Access, access: Access, place: Footprint) -> None:
        """Raises unless `access` sees the result of `earlier`."""
        clock = access.warp.clock
        plain = not (earlier.async_proxy or access.async_proxy or earlier.kind in READS)
        times = clock.visible if plain else clock.done
        racing = earlier.racing_lanes(access, times)
        if racing:
            for twin in earlier.twins:
                racing &= ~(access.overlapping_lanes(twin) & ~twin.racing_lanes(access, times))
            if racing:
                raise access.race(earlier, place.name)
        if access.async_proxy:
            self._check_proxy(earlier, access, place)

    def _check_overwrite(
        self, earlier: Iterable[Access], access: Access, place: Footprint, unchanged: Callable[[], int] | None
    ) -> None:
        done = access.warp.clock.done
        rivals = [(other, racing) for other in earlier if (racing := other.racing_lanes(access, done))]
        if not rivals:
            return
        # Threads that hold copies of a value may all store it, in any order.
        twins = [(other, racing) for other, racing in rivals if other.kind == "write" and other.pieces]
        repeated = 0
        for _, racing in twins:
            repeated |= racing
        repeated &= unchanged() if unchanged and repeated else 0
        for other, racing in rivals:
            if racing & ~repeated:
                raise access.race(other, place.name)
        access.twins = tuple(other for other, _ in twins[:_MOST_TWINS])

    def _check_proxy(self, earlier: Access, access: Access, place: Footprint) -> None:
        if earlier.async_proxy or earlier.kind in READS:
            return
        if self._space == "global":
            remedy = "use T.copy for global memory that threads of the same kernel have written"
        elif earlier.is_over(access.warp.clock.shared_fenced):
            return
        else:
            remedy = "each thread that writes must call T.fence_proxy_async(), and then reach the barrier"
        raise access.conflict(earlier, "missing proxy fence", place.name, remedy)

    def _uninitialised(self, place: Footprint, access: Access) -> SimulationError:
        return SimulationError(
            f"uninitialised read: {access.describe(place.name)}, where nothing has been written yet",
            access.statement.location,
            remedy="write all of it first; if another warp or a copy does, a wait or barrier is missing",
        )

    def _cells(self, place: Footprint) -> list[int]:
        if place.size % self._granule or place.alignment % self._granule:
            parts = self._granule // min(place.granule, self._granule)
            self._histories = {
                cell * parts + part: history
                for cell, history in self._histories.items()
                for part in range(parts)
            }
            self._granule //= parts
        return place.cells(self._granule)
