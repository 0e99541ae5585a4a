"""Times contenders against each other.

A clock turns one contender's calls, one for each input set, into a stopwatch. `race` runs the stopwatches in
turn, because a device slows as it heats: whoever ran alone and first would win.

    clock = GraphClock(stream)
    race({name: clock.prepare([partial(f, *inputs) for inputs in sets]) for name, f in contenders.items()})
"""

from __future__ import annotations

import itertools
import math
import operator
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from gemmsmith.runtime import graphs, memory, streams

DEFAULT_SECONDS = 0.25
# Several times any cache, so that every call reads its operands from memory.
ROTATED_BYTES = 200_000_000
# A BLAS's threads spin for a while after a call, and would slow the next contender's.
SPIN_SECONDS = 0.05

_TURNS = 10
# For calls so slow that one of them outlasts a turn.
_FEWEST_TURNS = 3
# A graph this long hides the few microseconds between two replays.
_GRAPH_SECONDS = 1e-3
_MOST_CALLS_IN_A_GRAPH = 256


class Turn(NamedTuple):
    calls: int
    seconds: float


Call = Callable[[], object]
# Makes calls for about that many seconds. Even a turn of zero seconds makes one; the first is `calls[0]`.
Stopwatch = Callable[[float], Turn]


class Clock(Protocol):
    def prepare(self, calls: Sequence[Call]) -> Stopwatch: ...


def race(stopwatches: Mapping[str, Stopwatch], seconds: float = DEFAULT_SECONDS) -> dict[str, float]:
    """Each contender's seconds a call, after running each of them for at least `seconds`.

    A card's clock falls in steps of up to 15%. Medians of the turns alone would differ by a whole step if it
    came in mid-race, so each turn counts relative to its round.
    """
    turns: dict[str, list[Turn]] = {name: [] for name in stopwatches}

    def unfinished(taken: list[Turn]) -> bool:
        return len(taken) < _FEWEST_TURNS or sum(turn.seconds for turn in taken) < seconds

    orders = _balanced_orders(list(stopwatches))
    while any(map(unfinished, turns.values())):
        for name in next(orders):
            turns[name].append(stopwatches[name](seconds / _TURNS))
    laps = {name: [turn.seconds / turn.calls for turn in taken] for name, taken in turns.items()}
    levels = [statistics.median_low(each) for each in zip(*laps.values(), strict=True)]
    return {
        name: statistics.median(levels) * statistics.median(map(operator.truediv, own, levels))
        for name, own in laps.items()
    }


def _balanced_orders(names: Sequence[str]) -> Iterator[list[str]]:
    """Rounds in which each name follows every other equally often: the rows of a Williams square.

    A card that has just run a slow kernel has power to spare, and runs the next one faster for a while.
    """
    count = len(names)
    zigzag = [(place + 1) // 2 if place % 2 else -place // 2 for place in range(count)]
    for shift in itertools.count():
        order = [names[(step + shift) % count] for step in zigzag]
        yield order
        if count % 2:
            yield order[::-1]


class HostClock:
    """The wall time of the calls themselves. `settle` runs, untimed, before each turn."""

    def __init__(self, settle: Call = lambda: None) -> None:
        self._settle = settle

    def prepare(self, calls: Sequence[Call]) -> Stopwatch:
        rotation = itertools.cycle(calls)

        def stopwatch(seconds: float) -> Turn:
            self._settle()
            count, start = 0, time.perf_counter()
            while True:
                next(rotation)()
                count += 1
                if (elapsed := time.perf_counter() - start) >= seconds:
                    return Turn(count, elapsed)

        return stopwatch


class GraphClock:
    """A card's time for calls that work on `stream`, replayed from a graph so that no host time counts."""

    def __init__(self, stream: streams.Stream) -> None:
        self._stream = stream

    def prepare(self, calls: Sequence[Call]) -> Stopwatch:
        return _GraphStopwatch(self._stream, calls)


class _GraphStopwatch:
    def __init__(self, stream: streams.Stream, calls: Sequence[Call]) -> None:
        # The graph holds only addresses, so what the calls work on must stay alive.
        self._stream, self._captured = stream, calls
        self._start, self._end = streams.Event(stream.device), streams.Event(stream.device)
        # PyTorch's graphs hold only kernels. Allocation nodes in the others would make the race unequal.
        self._scratch = memory.Reserve()
        with self._scratch.lending():
            # Compiling, and making handles and scratch, must happen outside the capture.
            calls[0]()
            self._capture(calls)
            repeats = min(math.ceil(_GRAPH_SECONDS / self._lap), _MOST_CALLS_IN_A_GRAPH // len(calls))
            if repeats > 1:
                self._capture(list(calls) * repeats)

    def __call__(self, seconds: float) -> Turn:
        replays = max(1, math.ceil(seconds / self._lap))
        return Turn(replays * self._calls, self._time(replays))

    def _capture(self, calls: Sequence[Call]) -> None:
        with graphs.capture(self._stream.device, self._stream.handle) as graph:
            for call in calls:
                call()
        # The first replay also uploads the graph.
        graph.replay()
        self._graph, self._calls = graph, len(calls)
        self._lap = self._time(1)

    def _time(self, replays: int) -> float:
        self._start.record(self._stream.handle)
        for _ in range(replays):
            self._graph.replay()
        self._end.record(self._stream.handle)
        # Events resolve about half a microsecond, so an empty graph can read as zero.
        return max(self._end.seconds_since(self._start), 1e-6)
