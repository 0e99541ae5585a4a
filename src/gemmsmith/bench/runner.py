"""Runs workloads in a separate process, so that one that breaks it does not cost the rows that follow."""

from __future__ import annotations

import functools
from collections.abc import Generator, Sequence
from contextlib import closing, suppress

from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import BrokenError, Place, Worker
from gemmsmith.bench.measure import measure_rows
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.results import Measurement, Result
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.core.errors import Error
from gemmsmith.core.view import Device
from gemmsmith.dispatch.ranking import rank
from gemmsmith.dispatch.tuning import workers
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.runtime.gpu import Gpu

DEFAULT_TIME_LIMIT = 120.0

_workbench = functools.cache(Workbench)


def run(
    device: Device,
    workloads: Sequence[Workload],
    *,
    lowered_to: str | None = None,
    time_limit: float = DEFAULT_TIME_LIMIT,
) -> Generator[Result, None, None]:
    """Yields the result of each row as soon as it is known. `time_limit` is in seconds, for each one."""
    with closing(Worker(Place(device, lowered_to), time_limit)) as worker:
        if device.kind == "cuda":
            with suppress(Error):
                worker.call(functools.partial(compile_ahead, device, workloads))
        for workload in workloads:
            try:
                measured = worker.call(functools.partial(_measure, device, workload))
            except BrokenError as error:
                measured = [Measurement(error=str(error))] * len(workload.rows)
            flops = None if isinstance(workload.subject, str) else workload.subject.flops
            for row, found in zip(workload.rows, measured, strict=True):
                yield Result(row.group, str(row.subject), flops, row.goal, found)


def compile_ahead(device: Device, workloads: Sequence[Workload], gpu: Gpu | None, progress: Progress) -> None:
    """Fills the disk cache on several cores, so that the rows do not wait for one kernel after another."""
    entries = []
    for row in (row for workload in workloads for row in workload.rows):
        # The row meets any error again, and reports it.
        with suppress(Error):
            if isinstance(row.subject, Case):
                problem = problem_of(row.subject, device)
                entries.append(rank(problem, gpu, row.impl).ranked[0])
    workers.fill_cache(gpu, entries, progress)


def _measure(device: Device, workload: Workload, gpu: Gpu | None, progress: Progress) -> list[Measurement]:
    return measure_rows(_workbench(device), workload)
