"""The accuracy measurements: library against library, and by kind of data."""

from __future__ import annotations

import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.bench import machine
from gemmsmith.bench.accuracy import data
from gemmsmith.bench.accuracy.entrants import LIBRARIES, Entrants
from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import Place, Worker
from gemmsmith.bench.results import read_saved
from gemmsmith.bench.workbench import describe
from gemmsmith.core.errors import Error
from gemmsmith.core.precision import DOUBLE_TYPES
from gemmsmith.core.view import CPU, Device

# What a contest found, and the JSON that holds it.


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
        return f"{self.problem.partition(' ')[0]} {sizes}, {self.data} data, {_device_name(self.machine)}"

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


# Measures every library in a process of its own, so that none can crash, stall or configure another.

_ROUNDS = 5


class Task(NamedTuple):
    case: Case
    data: str
    device: Device
    # How long each mode is timed for.
    seconds: float


def hold(task: Task, libraries: Sequence[str], time_limit: float) -> Standings:
    """The libraries start and compile side by side, and are then timed one at a time."""
    standings = Standings()
    with ExitStack() as stack:
        workers = {name: Worker(Place(task.device), time_limit) for name in libraries}
        for worker in workers.values():
            stack.callback(worker.close)

        def succeeds(work: Callable[..., Standings], name: str) -> bool:
            try:
                found = workers[name].call(functools.partial(work, task, name))
            except Error as error:
                standings.notes.append(f"{name} is left out: {error}.")
                return False
            standings.rows += found.rows
            standings.notes += found.notes
            return True

        with ThreadPoolExecutor(len(workers)) as pool:
            ready = list(pool.map(functools.partial(succeeds, _prepare), workers))
        for name, is_ready in zip(workers, ready, strict=True):
            if is_ready:
                succeeds(_measure, name)
    return standings


@functools.lru_cache(maxsize=1)
def _entered(task: Task, library: str) -> tuple[Entrants, dict[str, float], list[str]]:
    """The entrants, the error of each mode that works, and notes on the others."""
    case = task.case
    a, b = data.operands(task.data, case.m, case.n, case.k, case.dtype.name)
    rows = data.sampled_rows(case.m)
    exact = data.Exact(a[rows], b)
    try:
        entrants = LIBRARIES[library](a, b, task.device)
    except Exception as error:
        raise Error(describe(error)) from None
    errors, notes = {}, []
    for mode, multiply in entrants.modes.items():
        try:
            errors[mode] = exact.relative_error(entrants.to_host(multiply())[rows])
        except Exception as error:
            notes.append(f"{library} {mode} is left out: {describe(error)}.")
    return entrants, errors, notes


def _prepare(task: Task, library: str, *_: object) -> Standings:
    return Standings(notes=_entered(task, library)[2])


def _measure(task: Task, library: str, *_: object) -> Standings:
    entrants, errors, _notes = _entered(task, library)
    rows = []
    for mode, error in errors.items():
        seconds = _seconds(entrants.modes[mode], entrants.wait, task.seconds)
        rows.append(Row(library, mode, seconds * 1e6, task.case.flops / seconds / 1e12, error))
    return Standings(rows)


def _seconds(multiply: Callable[[], Any], wait: Callable[[Any], object], total: float) -> float:
    """By the host's clock, which every library can be read by. Calls follow one another without a pause."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = multiply()
        wait(result)
        return (time.perf_counter() - start) / calls

    calls = max(round(total / _ROUNDS / timed(2)), 1)
    return statistics.median(timed(calls) for _ in range(_ROUNDS))


# The error of "full" beside that of the vendor's native arithmetic, on every kind of data.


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
        return f"{self.problem} on {_device_name(self.machine)}, where full is {self.arithmetic}"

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
    for kind in data.ALL_KINDS if case.dtype in DOUBLE_TYPES else data.KINDS:
        a, b = data.operands(kind, case.m, case.n, case.k, case.dtype.name)
        left, right = (gs.array(x, device=str(device)) for x in (a, b))
        full = gs.matmul(left, right, precision="full").numpy()
        native = a @ b if device == CPU else gs.matmul(left, right, precision="native", impl="cublas").numpy()
        exact = data.Exact(a[lines], b)
        error, bound = exact.errors(full[lines]), gs.error_bound(a[lines], b, precision="full")
        share = float(np.divide(error, bound, out=np.zeros_like(error), where=error != 0).max())
        ours, theirs = (exact.relative_error(d[lines]) for d in (full, native))
        rows.append(Errors(kind, ours, theirs, share))
    arithmetic = str(gs.explain(left, right, precision="full").arithmetic)
    return Survey(
        str(case), arithmetic, "NumPy" if device == CPU else "cuBLAS", machine.describe(device), rows
    )


def _device_name(described: dict[str, str]) -> str:
    """The first entry up to its first comma outside brackets."""
    return re.split(r",(?![^(]*\))", next(iter(described.values()), ""))[0]
