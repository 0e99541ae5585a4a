"""What a run found, and the JSON that holds it."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from gemmsmith.core.errors import ArgumentError
from gemmsmith.runtime import files

FORMAT = 1

_Saved = TypeVar("_Saved")
Verdict = Literal["failed", "skipped", "misses", "holds", "reaches aim", "measured"]


@dataclass(frozen=True)
class Goal:
    # The speed-up that must hold, and the one that we are after.
    floor: float | None = None
    aim: float | None = None
    # In place of a speed-up: the most seconds that we may take beyond the fastest peer, if there is one.
    allowance: float | None = None
    # For the geometric mean of the group's speed-ups.
    mean_floor: float | None = None
    mean_aim: float | None = None


@dataclass(frozen=True)
class Measurement:
    """Times are seconds a call. Ours is absent if the row failed or was skipped."""

    seconds: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    # The implementation that served the call.
    impl: str = ""
    error: str | None = None
    notes: list[str] = field(default_factory=list)
    # What the hardware would take at its peak rates: see `limits.py`.
    limit_seconds: float | None = None

    @classmethod
    def of(cls, times: Mapping[str, float], impl: str, parts: int = 1) -> Measurement:
        """From a race between "ours" and the peers, for each of a call's `parts`."""
        peers = {name: seconds / parts for name, seconds in times.items()}
        return cls(peers.pop("ours"), peers, impl)


@dataclass(frozen=True)
class Result:
    group: str
    workload: str
    flops: int | None
    goal: Goal
    measured: Measurement

    @property
    def fastest_peer(self) -> tuple[str, float] | None:
        return min(self.measured.peers.items(), key=lambda peer: peer[1], default=None)

    @property
    def speedup(self) -> float | None:
        peer, seconds = self.fastest_peer, self.measured.seconds
        return peer[1] / seconds if peer and seconds else None

    @property
    def share_of_limit(self) -> float | None:
        limit, seconds = self.measured.limit_seconds, self.measured.seconds
        return limit / seconds if limit and seconds else None

    @property
    def is_slower(self) -> bool:
        """Than the fastest peer, by enough to show in two decimals."""
        return self.speedup is not None and round(self.speedup, 2) < 1

    @property
    def verdict(self) -> Verdict:
        goal, seconds, speedup = self.goal, self.measured.seconds, self.speedup
        if seconds is None:
            return "skipped" if self.measured.error is None else "failed"
        if goal.allowance is not None:
            excess = seconds - min(self.measured.peers.values(), default=0)
            return "holds" if excess <= goal.allowance else "misses"
        if speedup is None or goal.floor is None:
            return "measured"
        if speedup < goal.floor:
            return "misses"
        return "reaches aim" if goal.aim is not None and speedup >= goal.aim else "holds"


@dataclass
class Run:
    # The device and the versions of everything that took part.
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)

    def to_json(self) -> str:
        rows = [asdict(row) | {"speedup": row.speedup, "verdict": row.verdict} for row in self.results]
        return json.dumps({"format": FORMAT, "machine": self.machine, "results": rows}, indent=1)

    def save(self, path: Path) -> None:
        files.write(path, f"{self.to_json()}\n".encode())

    @classmethod
    def load(cls, path: Path) -> Run:
        def parse(document: Any) -> Run:
            if (found := document["format"]) != FORMAT:
                raise ArgumentError(f"{path} has results in format {found}, but this version reads {FORMAT}")
            return cls(dict(document["machine"]), [_result(row) for row in document["results"]])

        return read_saved(path, "bench", parse)


def read_saved(path: Path, command: str, parse: Callable[[Any], _Saved]) -> _Saved:
    """`parse` gets the JSON, and may trip over any that `command` did not write."""
    try:
        return parse(json.loads(files.read_text(path)))
    except ArgumentError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ArgumentError(f"{path} does not hold results saved by gemmsmith {command}, in UTF-8") from None


def _result(row: dict[str, Any]) -> Result:
    return Result(
        row["group"], row["workload"], row["flops"], Goal(**row["goal"]), Measurement(**row["measured"])
    )
