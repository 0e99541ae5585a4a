"""Barriers that count warps, and mbarriers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gemmsmith.core.errors import RaceError, SimulationError
from gemmsmith.core.location import Location
from gemmsmith.simulator.clocks import NOTHING, Clock
from gemmsmith.simulator.memory.races import Access
from gemmsmith.simulator.scheduler import BlockContext, Pauses, Scheduler, Sleep, WarpContext

MBARRIER_LIMIT = 1 << 20


@dataclass(eq=False)
class _Round:
    name: str
    # How many warps it takes, or None for all that have not exited.
    expected: int | None
    location: Location
    arrived: set[WarpContext] = field(default_factory=set)
    clock: Clock = NOTHING
    # A barrier lets one thread's atomic pair with another's fence, as it does on the hardware.
    fenced: Clock = NOTHING
    observed: Clock = NOTHING
    complete: bool = False
    sleepers: list[WarpContext] = field(default_factory=list)


class Barriers:
    """The numbered barriers of a block, or the one barrier of a cluster."""

    def __init__(self, scheduler: Scheduler, warps: Sequence[WarpContext]) -> None:
        self.running = set(warps)
        # What the warps that have exited knew.
        self.departed = NOTHING
        self._size = len(warps)
        self._scheduler = scheduler
        self._rounds: dict[str, _Round] = {}
        self._joined: dict[WarpContext, _Round] = {}

    def arrive(self, warp: WarpContext, name: str, expected: int | None, releases: bool = True) -> None:
        if warp in self._joined:
            raise SimulationError(f"a second arrival at {name} before waiting for the first")
        if name not in self._rounds:
            self._rounds[name] = _Round(name, expected, warp.location)
        current = self._joined[warp] = self._rounds[name]
        if (current.expected or self._size) != (expected or self._size):
            raise SimulationError(
                f"{name} is in use for {32 * (current.expected or self._size)} threads, "
                f"but this arrival counts {32 * (expected or self._size)}",
                notes=[("the first arrival was here:", current.location)],
                remedy="give each set of threads a barrier of its own",
            )
        current.arrived.add(warp)
        clock = warp.release(warp.everyone)
        current.clock = current.clock.join(clock if releases else clock.without_writes())
        current.fenced, current.observed = (
            current.fenced.join(warp.fenced),
            current.observed.join(warp.observed),
        )
        self._settle(current)

    def wait(self, warp: WarpContext) -> Pauses:
        current = self._joined.pop(warp, None)
        if current is None:
            raise SimulationError("a wait at the cluster barrier without an arrival")
        yield None if current.complete else Sleep(current.sleepers, lambda: self._describe(current))
        warp.acquire(current.clock)
        warp.fenced, warp.observed = warp.fenced.join(current.fenced), warp.observed.join(current.observed)

    def leave(self, warp: WarpContext, clock: Clock) -> None:
        self.running.remove(warp)
        self.departed = self.departed.join(clock)
        for current in list(self._rounds.values()):
            self._settle(current)

    def _settle(self, current: _Round) -> None:
        if current.expected in (None, self._size):
            if not self.running <= current.arrived:
                return
            current.clock = current.clock.join(self.departed)
        elif len(current.arrived) != current.expected:
            return
        current.complete = True
        del self._rounds[current.name]
        self._scheduler.wake(current.sleepers)

    def _describe(self, current: _Round) -> str:
        expected = current.expected or len(self.running | current.arrived)
        return f"at {current.name}, which {32 * len(current.arrived)} of {32 * expected} threads have reached"


class _Watcher(NamedTuple):
    # The wait passes while exactly this many phases are complete.
    phases: int
    time: int
    location: Location


class Mbarrier:
    """An mbarrier. It is also a source of events, whose time is the number of complete phases."""

    def __init__(
        self, scheduler: Scheduler, block: BlockContext, name: str, count: int, initialisation: Access
    ) -> None:
        self.block, self.name, self.count = block, name, count
        self.phases, self.pending, self.bytes = 0, count, 0
        self._scheduler = scheduler
        self._initialisation = initialisation
        self._users: set[WarpContext] = set()
        # What a wait acquires at CTA scope and at cluster scope: of the present phase, and of complete ones.
        self._gathering = self._complete = (NOTHING, NOTHING)
        self._watchers: dict[WarpContext, _Watcher] = {}
        self._sleepers: list[WarpContext] = []
        # When each warp last arrived, in this phase and in the one before.
        self._arrivals: dict[WarpContext, int] = {}
        self._earlier_arrivals: dict[WarpContext, int] = {}

    def use(self, warp: WarpContext) -> None:
        if warp in self._users:
            return
        first = self._initialisation
        if warp is not first.warp and not first.is_over(warp.clock.done):
            raise RaceError(
                f"race on the mbarrier {self.name}: nothing orders this use after its initialisation",
                notes=[(f"{first.warp.name} initialises it here:", first.statement.location)],
                remedy=f"call T.{'sync_threads' if warp.block is self.block else 'cluster_sync'}() in "
                "between",
            )
        self._users.add(warp)

    def arrive(self, warp: WarpContext, count: int, clock: Clock, cluster_clock: Clock | None = None) -> None:
        if count > self.pending:
            raise RaceError(
                f"lapped barrier: {self.name} gets {count} arrivals with room for {self.pending} "
                f"of its {self.count}",
                notes=[("it is initialised here:", self._initialisation.statement.location)],
                remedy="each thread's arrival counts: correct the count, or wait for the phase to end",
            )
        if clock.done.get(self, 0) < self.phases:
            self._check_turn(clock)
        self._arrivals[warp] = warp.progress(clock.done)
        self.pending -= count
        self._gather(clock, cluster_clock or clock)

    def expect(self, count: int) -> None:
        self._add_bytes(count)
        self._gather(NOTHING, NOTHING)

    def receive(self, count: int, clock: Clock) -> None:
        self._add_bytes(-count)
        self._gather(clock, clock)

    def wait(self, warp: WarpContext, parity: int, cluster_scope: bool) -> Pauses:
        blocked = self.phases % 2 == parity
        watcher = _Watcher(self.phases + blocked, warp.time, warp.location)
        if blocked:
            self._watchers.setdefault(warp, watcher)
            yield Sleep(self._sleepers, lambda: self._describe(parity))
        self._watchers[warp] = watcher
        warp.acquire(self._complete[cluster_scope])

    def _check_turn(self, clock: Clock) -> None:
        for other, time in self._earlier_arrivals.items():
            if other.progress(clock.done) < time:
                raise RaceError(
                    f"lapped barrier: this arrival at {self.name} can overtake one by {other.name}, "
                    "and be counted in the phase before",
                    notes=[("it is initialised here:", self._initialisation.statement.location)],
                    remedy="check the arrival count, and that nothing arrives again before the phase ends",
                )

    def _add_bytes(self, count: int) -> None:
        self.bytes += count
        if abs(self.bytes) >= MBARRIER_LIMIT:
            raise SimulationError(f"the byte count of the mbarrier {self.name} overflows: {self.bytes}")

    def _gather(self, clock: Clock, cluster_clock: Clock) -> None:
        near, far = self._gathering
        joined = near.join(clock)
        self._gathering = (
            joined,
            joined if near is far and clock is cluster_clock else far.join(cluster_clock),
        )
        if not self.pending and not self.bytes:
            self._advance()

    def _advance(self) -> None:
        near, far = self._gathering
        for warp, watcher in list(self._watchers.items()):
            if watcher.phases <= self.phases:
                if warp.progress(near.done) < watcher.time:
                    raise self._lapped(warp, watcher)
                del self._watchers[warp]
        self.phases += 1
        self.pending = self.count
        self._earlier_arrivals, self._arrivals = self._arrivals, {}
        complete = near.including({self: self.phases})
        self._complete = complete, complete if far is near else far.including({self: self.phases})
        self._gathering = self._complete
        self._scheduler.wake(self._sleepers)

    def _lapped(self, warp: WarpContext, watcher: _Watcher) -> RaceError:
        return RaceError(
            f"lapped barrier: phase {self.phases} of {self.name} can end before {warp.name} has seen the "
            "phase before it, and then that wait would miss its turn",
            notes=[(f"{warp.name} waits here:", watcher.location)],
            remedy="check the parity and the arrival count; every waiting warp must hold the next phase back",
        )

    def _describe(self, parity: int) -> str:
        missing = [f"{self.pending} of {self.count} arrivals"] if self.pending else []
        if self.bytes:
            missing.append(f"{'' if self.bytes > 0 else 'the announcement of '}{abs(self.bytes)} bytes")
        return f"for parity {parity} of {self.name}, whose phase {self.phases} lacks {' and '.join(missing)}"
