"""Refuses a launch that would take too many steps, as soon as its pace shows that."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from gemmsmith.core.errors import SimulationError

if TYPE_CHECKING:
    from gemmsmith.simulator.state import Warp

# A step is one statement of one warp.
MOST_STEPS = 30_000_000
STEPS_BETWEEN_REVIEWS = 50_000


@dataclass(slots=True)
class Progress:
    """How far a warp is through a loop."""

    # 0 if unknown.
    trips: int
    steps_before: int
    begun: int = 0


class Budget:
    """Takes the iterations and the warps that are still to come to cost what the earlier ones have."""

    def __init__(self, warps: int) -> None:
        self._warps, self._started = warps, 0
        self._running: set[Warp] = set()
        self._spent, self._next_review = 0, STEPS_BETWEEN_REVIEWS

    def start(self, warp: Warp) -> None:
        self._started += 1
        self._running.add(warp)

    def finish(self, warp: Warp) -> None:
        self._running.remove(warp)

    def spend(self, warp: Warp, steps: int) -> None:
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


def _steps_ahead(warp: Warp) -> int:
    ahead = 0
    for loop in reversed(warp.loops):
        so_far = warp.steps - loop.steps_before + ahead
        ahead += so_far * max(loop.trips - loop.begun, 0) // loop.begun
    return ahead
