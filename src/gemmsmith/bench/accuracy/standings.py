"""What a contest found, and the JSON that holds it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from gemmsmith.bench.results import read_saved


class Row(NamedTuple):
    library: str
    mode: str
    microseconds: float
    teraflops: float
    # The norm of the error over that of the exact result.
    error: float


@dataclass
class Standings:
    rows: list[Row] = field(default_factory=list)
    # Why a library or one of its modes is left out.
    notes: list[str] = field(default_factory=list)


class Report(NamedTuple):
    # As a `Case` prints itself.
    problem: str
    data: str
    # The device comes first.
    machine: dict[str, str]
    standings: Standings

    @property
    def title(self) -> str:
        sizes = self.problem.rpartition(" ")[2].replace(",", " x ")
        device = next(iter(self.machine.values()), "").partition(",")[0]
        return f"float32 {sizes}, {self.data} data, {device}"

    def to_json(self) -> dict[str, Any]:
        rows = [
            row._asdict() | {"error": row.error if math.isfinite(row.error) else None}
            for row in self.standings.rows
        ]
        about = {"problem": self.problem, "data": self.data, "machine": self.machine}
        return about | {"rows": rows, "notes": self.standings.notes}

    @classmethod
    def load(cls, path: Path) -> Report:
        def parse(document: Any) -> Report:
            standings = Standings(list(map(_row, document["rows"])), list(map(str, document["notes"])))
            machine = {name: str(detail) for name, detail in dict(document["machine"]).items()}
            return cls(str(document["problem"]), str(document["data"]), machine, standings)

        return read_saved(path, "accuracy --json", parse)


def _row(saved: dict[str, Any]) -> Row:
    error = math.nan if saved["error"] is None else float(saved["error"])
    speed = float(saved["microseconds"]), float(saved["teraflops"])
    return Row(str(saved["library"]), str(saved["mode"]), *speed, error)
