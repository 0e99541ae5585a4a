"""The error of "full" beside that of the vendor's native arithmetic, on every kind of data."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.bench import machine
from gemmsmith.bench.accuracy import data
from gemmsmith.bench.case import Case
from gemmsmith.bench.results import read_saved
from gemmsmith.core.view import CPU, Device


class Errors(NamedTuple):
    data: str
    # The norm of the error over that of the exact result.
    full: float
    native: float
    # The largest error of an element under "full", as a share of its `error_bound`.
    share_of_bound: float

    @property
    def ratio(self) -> float:
        return self.full / self.native if self.native else np.inf if self.full else 1.0


class Survey(NamedTuple):
    # As a `Case` prints itself.
    problem: str
    # What served "full", and whose native arithmetic it is compared with.
    arithmetic: str
    vendor: str
    # The device comes first.
    machine: dict[str, str]
    rows: list[Errors]

    @property
    def title(self) -> str:
        device = next(iter(self.machine.values()), "").partition(",")[0]
        return f"{self.problem} on {device}, where full is {self.arithmetic}"

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"rows": [row._asdict() for row in self.rows]}

    @classmethod
    def load(cls, path: Path) -> Survey:
        def parse(saved: Any) -> Survey:
            rows = [Errors(str(x["data"]), *(float(x[f]) for f in Errors._fields[1:])) for x in saved["rows"]]
            details = {name: str(detail) for name, detail in dict(saved["machine"]).items()}
            return cls(str(saved["problem"]), str(saved["arithmetic"]), str(saved["vendor"]), details, rows)

        return read_saved(path, "accuracy --by-data --json", parse)


def survey(case: Case, device: Device) -> Survey:
    lines, rows = data.sampled_rows(case.m), []
    for kind in data.KINDS:
        a, b = data.operands(kind, case.m, case.n, case.k)
        left, right = (gs.array(x, device=str(device)) for x in (a, b))
        full = gs.matmul(left, right, precision="full").numpy()
        native = a @ b if device == CPU else gs.matmul(left, right, precision="native", impl="cublas").numpy()
        exact = a[lines].astype(np.float64) @ b.astype(np.float64)
        error, bound = np.abs(full[lines] - exact), gs.error_bound(a[lines], b, precision="full")
        share = float(np.divide(error, bound, out=np.zeros_like(error), where=error != 0).max())
        ours, theirs = (data.relative_error(d[lines], exact) for d in (full, native))
        rows.append(Errors(kind, ours, theirs, share))
    arithmetic = str(gs.explain(left, right, precision="full").arithmetic)
    return Survey(
        str(case), arithmetic, "NumPy" if device == CPU else "cuBLAS", machine.describe(device), rows
    )
