"""Tunes a list of cases in a separate process, stepping over any candidate that breaks it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import BrokenError, Place, Worker
from gemmsmith.bench.problems import problem_of
from gemmsmith.core.errors import Error
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch.tuning import store, workers
from gemmsmith.dispatch.tuning.keys import problem_key
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.dispatch.tuning.search import CHECKING, Search, field_for, search
from gemmsmith.planner.algorithm import Family
from gemmsmith.runtime.gpu import Gpu


@dataclass(frozen=True)
class Tuning:
    case: Case
    problem: Problem
    found: Search
    # Why there is no winner.
    error: str | None = None

    def to_json(self) -> dict[str, Any]:
        case, records = self.case, self.found.records
        return {
            "case": str(case),
            **asdict(case) | {"dtype": case.dtype.name},
            "problem": problem_key(self.problem),
            "winner": records[0].to_json() if records else None,
            "error": self.error,
            "candidates": [asdict(outcome) for outcome in self.found.outcomes],
        }


class Tuner:
    def __init__(self, place: Place, impl: Family | None, seconds: float, time_limit: float | None) -> None:
        self._device, self._impl, self._seconds = place.device, impl, seconds
        self._worker = Worker(place, time_limit)

    def compile(self, cases: Sequence[Case], progress: Progress) -> None:
        """Builds every case's kernels at once, which keeps all the cores busy. `tune` reports any error."""
        problems = [problem_of(case, self._device) for case in cases]
        with suppress(Error):
            self._worker.call(functools.partial(_compile, problems, self._impl), progress)

    def tune(self, case: Case, progress: Progress) -> Tuning:
        """Stores the winner at once, so that a run that is cut short loses nothing."""
        problem = problem_of(case, self._device)
        try:
            found = self._search(problem, progress)
        except Error as error:
            return Tuning(case, problem, Search([], []), str(error))
        if not found.records:
            return Tuning(case, problem, found, "no candidate passed its check")
        store.add(found.records)
        return Tuning(case, problem, found)

    def close(self) -> None:
        self._worker.close()

    def _search(self, problem: Problem, progress: Progress) -> Search:
        barred: dict[int, str] = {}
        running: int | None = None

        def follow(stage: str, done: int, total: int) -> None:
            nonlocal running
            running = done if stage == CHECKING else None
            progress(stage, done, total)

        while True:
            work = functools.partial(search, problem, impl=self._impl, seconds=self._seconds, barred=barred)
            try:
                return self._worker.call(work, follow)
            except BrokenError as error:
                if running is None or running in barred:
                    raise
                barred[running] = str(error)


def _compile(problems: Sequence[Problem], impl: Family | None, gpu: Gpu | None, progress: Progress) -> None:
    candidates = []
    for done, problem in enumerate(problems):
        progress("listing", done, len(problems))
        candidates += field_for(problem, gpu, impl)
    workers.fill_cache(gpu, candidates, progress)
