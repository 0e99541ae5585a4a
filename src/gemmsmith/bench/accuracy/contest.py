"""Measures every library in a process of its own, so that none can crash, stall or configure another."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.bench.accuracy import data
from gemmsmith.bench.accuracy.entrants import LIBRARIES, Entrants
from gemmsmith.bench.accuracy.standings import Row, Standings
from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import Place, Worker
from gemmsmith.bench.workbench import describe
from gemmsmith.core.errors import Error
from gemmsmith.core.view import Device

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
    a, b = data.operands(task.data, case.m, case.n, case.k)
    rows = data.sampled_rows(case.m)
    exact = a[rows].astype(np.float64) @ b.astype(np.float64)
    try:
        entrants = LIBRARIES[library](a, b, task.device)
    except Exception as error:
        raise Error(describe(error)) from None
    errors, notes = {}, []
    for mode, multiply in entrants.modes.items():
        try:
            errors[mode] = data.relative_error(entrants.to_host(multiply())[rows], exact)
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
