"""The warp scheduler, with its deadlock detection and its limit on steps."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.core.errors import DeadlockError, SimulationError
from gemmsmith.core.location import Location
from gemmsmith.ir import machine
from gemmsmith.simulator import lanes
from gemmsmith.simulator.clocks import NOTHING, Timeline, Times

# Interleaves warps and asynchronous signals in a seeded order, and notices when all are stuck.

_MOST_WAITS_SHOWN = 12


@dataclass(slots=True)
class Progress:
    """How far a warp is through a loop."""

    # 0 if unknown.
    trips: int
    steps_before: int
    begun: int = 0


class BlockContext:
    """The part of `state.Block` that barriers and race reports need."""

    name: str
    warps: Sequence[WarpContext]


class WarpContext(Timeline):
    """The part of `state.Warp` that scheduling, barriers and race checks need: no registers or memory."""

    def __init__(self, block: BlockContext, number: int, width: int, location: Location) -> None:
        super().__init__((1 << width) - 1)
        self.block, self.number = block, number
        self.statement = machine.Statement(location=location)
        # The active lanes.
        self.mask = self.everyone
        self.steps = 0
        self.loops: list[Progress] = []
        # What relaxed atomics release thanks to an earlier fence, and acquire at the next.
        self.fenced = self.observed = NOTHING
        # A source of events: its tcgen05 before-fences.
        self.tensor_fence = object()
        # What it knew at its last tcgen05 after-fence.
        self.tensor_view: Times = {}

    @property
    def name(self) -> str:
        return f"warp {self.number} of {self.block.name}"

    @property
    def location(self) -> Location:
        return self.statement.location


class Sleep(NamedTuple):
    """A warp's request to sleep until `sleepers` is woken. It yields None just to let others run."""

    sleepers: list[WarpContext]
    # Completes "the warp waits ...".
    reason: Callable[[], str]


Pauses = Iterator[Sleep | None]


class Signal(NamedTuple):
    deliver: Callable[[], None]
    warp: WarpContext
    location: Location


class Scheduler:
    """A seeded interleaving of warps and asynchronous signals."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        # Under some seeds signals come at once, and under others only when every warp waits.
        self._promptness = self._random.choice((0.01, 0.1, 0.6))
        # How readily a warp that could go on gives way. Low values let one run far ahead.
        self._politeness = self._random.choice((0.05, 0.3, 0.9))
        self._runnable: list[WarpContext] = []
        # The warp whose statement is running.
        self.running: WarpContext | None = None
        self._warps: dict[WarpContext, Pauses] = {}
        self._waits: dict[WarpContext, Sleep] = {}
        self._channels: dict[object, deque[Signal]] = {}

    def start(self, warp: WarpContext, program: Pauses) -> None:
        self._warps[warp] = program
        self._runnable.append(warp)

    def wake(self, sleepers: list[WarpContext]) -> None:
        self._runnable += sleepers
        sleepers.clear()

    def post(self, warp: WarpContext, deliver: Callable[[], None], channel: object = None) -> None:
        """Calls `deliver` at some later time. Only signals on one channel keep their order."""
        self._channels.setdefault(channel or deliver, deque()).append(Signal(deliver, warp, warp.location))

    def run(self) -> None:
        while self._runnable or self._channels:
            if self._channels and (not self._runnable or self._random.random() < self._promptness):
                self._deliver()
            else:
                self._advance(self._runnable.pop(int(self._random.random() * len(self._runnable))))
        if self._warps:
            raise self._deadlock()

    def _advance(self, warp: WarpContext) -> None:
        self.running = warp
        try:
            for wait in self._warps[warp]:
                if wait is not None:
                    wait.sleepers.append(warp)
                    self._waits[warp] = wait
                    return
                if self._random.random() < self._politeness:
                    self._runnable.append(warp)
                    return
        except SimulationError as error:
            _attribute(error, warp, warp.location)
            raise
        del self._warps[warp]
        self._waits.pop(warp, None)

    def _deliver(self) -> None:
        channel = self._random.choice(list(self._channels))
        signal = self._channels[channel].popleft()
        if not self._channels[channel]:
            del self._channels[channel]
        try:
            signal.deliver()
        except SimulationError as error:
            _attribute(error, signal.warp, signal.location)
            raise

    def _deadlock(self) -> DeadlockError:
        alike: dict[tuple[str, str, Location], list[int]] = {}
        for warp in self._warps:
            reason = self._waits[warp].reason()
            if warp.mask != warp.everyone:
                reason += f", in {lanes.describe(warp.mask)} while the rest stand by"
            alike.setdefault((warp.block.name, reason, warp.location), []).append(warp.number)
        notes = [
            (f"{_subject(numbers, block)} {reason}:", location)
            for (block, reason, location), numbers in alike.items()
        ][:_MOST_WAITS_SHOWN]
        return DeadlockError(
            f"deadlock: all {len(self._warps)} running warps wait, and nothing is in flight",
            notes[0][1],
            notes=notes,
            remedy="check each barrier's arrival count, expected bytes and parity, and who reaches it",
        )


def _subject(numbers: list[int], block: str) -> str:
    if len(numbers) == 1:
        return f"warp {numbers[0]} of {block} waits"
    return f"warps {lanes.spans(numbers)} of {block} wait"


def _attribute(error: SimulationError, warp: WarpContext, location: Location) -> None:
    """Code that finds a fault need not know who ran into it."""
    if error.location is None:
        error.location = location
        error.message += f" (in {warp.name})"


# Refuses a launch that would take too many steps, as soon as its pace shows that.

# A step is one statement of one warp.
MOST_STEPS = 30_000_000
STEPS_BETWEEN_REVIEWS = 50_000


class Budget:
    """The limit on steps. Iterations and warps still to come are taken to cost what earlier ones have."""

    def __init__(self, warps: int) -> None:
        self._warps, self._started = warps, 0
        self._running: set[WarpContext] = set()
        self._spent, self._next_review = 0, STEPS_BETWEEN_REVIEWS

    def start(self, warp: WarpContext) -> None:
        self._started += 1
        self._running.add(warp)

    def finish(self, warp: WarpContext) -> None:
        self._running.remove(warp)

    def spend(self, warp: WarpContext, steps: int) -> None:
        warp.steps += steps
        self._spent += steps
        if self._spent >= self._next_review:
            self._next_review += STEPS_BETWEEN_REVIEWS
            self._review()

    def _review(self) -> None:
        expected = (self._spent + sum(map(_steps_ahead, self._running))) * self._warps // self._started
        if expected > MOST_STEPS:
            raise SimulationError(
                f"this launch would take about {expected:.2g} steps, and the simulator's limit is "
                f"{MOST_STEPS}",
                remedy="simulate a smaller problem",
            )


def _steps_ahead(warp: WarpContext) -> int:
    ahead = 0
    for loop in reversed(warp.loops):
        so_far = warp.steps - loop.steps_before + ahead
        ahead += so_far * max(loop.trips - loop.begun, 0) // loop.begun
    return ahead
