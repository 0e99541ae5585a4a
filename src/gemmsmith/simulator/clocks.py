"""Vector clocks: what each warp knows to have happened.

A clock maps a source of events (a warp, an mbarrier, a queue, an atomic word) to the latest of its times
that is known. Clocks are never changed in place, so they are shared freely.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

Times = dict[object, int]


def later(a: Times, b: Times) -> Times:
    if a is b or not b:
        return a
    if not a:
        return b
    known = a.get
    newer = {source: time for source, time in b.items() if time > known(source, 0)}
    return a | newer if newer else a


class Clock(NamedTuple):
    # Events that are over. That is enough to overwrite what they read, and to read what TMA wrote.
    done: Times
    # Events whose ordinary writes can be read. Between blocks, synchronisation at CTA scope adds none.
    visible: Times
    # Events that a proxy fence has followed, so that TMA and tensor cores see their shared writes.
    shared_fenced: Times

    def join(self, other: Clock) -> Clock:
        if self is NOTHING or other is NOTHING or self is other:
            return other if self is NOTHING else self
        done = later(self.done, other.done)
        alike = self.visible is self.done and other.visible is other.done
        return Clock(
            done,
            done if alike else later(self.visible, other.visible),
            later(self.shared_fenced, other.shared_fenced),
        )

    def including(self, times: Times) -> Clock:
        return self.join(Clock(times, times, {}))

    def without_writes(self) -> Clock:
        return Clock(self.done, {}, self.shared_fenced)


_NO_TIMES: Times = {}
NOTHING = Clock(_NO_TIMES, _NO_TIMES, _NO_TIMES)


class Timeline:
    """A warp's place in the order of events.

    Its lanes share what they learn from other warps, but one lane's accesses are ordered with another's
    only once they converge. So a release by a few lanes vouches for the whole warp up to `converged`, and
    for those lanes alone since then: the source `some_lanes` stands for such releases.
    """

    def __init__(self, everyone: int) -> None:
        self.everyone = everyone
        self.clock = NOTHING
        self.time = 1
        self.converged = 0
        self.some_lanes = object()
        self._partial_releases: list[tuple[int, int]] = []

    def converge(self) -> None:
        self.converged = self.time
        self.time += 1

    def release(self, lanes: int) -> Clock:
        """What an observer of an operation by `lanes` learns."""
        if lanes == self.everyone:
            own: Times = {self: self.time}
        else:
            own = {self: self.converged, self.some_lanes: self.time}
            self._partial_releases.append((self.time, lanes))
        self.time += 1
        return self.clock.including(own)

    def acquire(self, clock: Clock) -> None:
        self.clock = self.clock.join(clock)

    def lanes_known(self, times: Times, time: int) -> int:
        """The lanes that released, by themselves and within `times`, what they did at `time`."""
        latest, lanes = times.get(self.some_lanes, 0), 0
        for index in range(bisect_left(self._partial_releases, (time, 0)), len(self._partial_releases)):
            released_at, releasers = self._partial_releases[index]
            if released_at > latest:
                break
            lanes |= releasers
        return lanes

    def progress(self, times: Times) -> int:
        """How far `times` knows any one lane to have got."""
        return max(times.get(self, 0), times.get(self.some_lanes, 0))
