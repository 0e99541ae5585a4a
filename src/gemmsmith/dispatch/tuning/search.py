"""Builds, checks and races every candidate for a problem."""

from __future__ import annotations

import contextvars
import functools
import json
import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from gemmsmith.core.errors import DeviceError, Error, OutOfMemoryError
from gemmsmith.core.problem import Problem
from gemmsmith.core.version import __version__
from gemmsmith.dispatch import families, ranking
from gemmsmith.dispatch.tuning import workers
from gemmsmith.dispatch.tuning.keys import device_key, problem_key
from gemmsmith.dispatch.tuning.progress import Progress, silent
from gemmsmith.dispatch.tuning.records import Record
from gemmsmith.dispatch.tuning.trial import Entrant, Trial, in_order
from gemmsmith.planner.algorithm import Candidate, Family, Knobs, Refusal, log
from gemmsmith.runtime import timing
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.streams import Stream

# The stage in which `done` is the index of the candidate that is about to run for the first time.
CHECKING = "checking"

# How long each finalist runs.
DEFAULT_SECONDS = 0.12

_GLANCE_SECONDS = 0.002
# A candidate this many times slower than the best at a glance is timed no further.
_HOPELESS = 2.0
_SCREENING_SHARE = 0.1
_FINALISTS = 4
# The untuned choice stays unless another beats it by more than noise does.
_MARGIN = 1.005
# A smaller product on the CPU wakes no threads, so there are none to wait for.
_THREADED_FLOPS = 1 << 20


@dataclass
class Outcome:
    """What became of one candidate. Times are in microseconds, and None where it was not timed."""

    family: Family
    name: str
    knobs: Knobs
    estimate: float
    # Why it was rejected.
    fault: str | None = None
    screened: float | None = None
    final: float | None = None

    def __str__(self) -> str:
        return title(self.family, self.name, self.knobs)


@dataclass(frozen=True)
class Search:
    # The untuned choice comes first.
    outcomes: list[Outcome]
    # The winner's, and if cuBLAS won an open race then also the best tile kernel's. Empty if none passed.
    records: list[Record]


def title(family: Family, name: str, knobs: Knobs) -> str:
    return " ".join([family, name, *(f"{knob}={value}" for knob, value in knobs.items())])


def field_for(problem: Problem, gpu: Gpu | None, impl: Family | None) -> list[Candidate]:
    """Every distinct candidate that may race, with the untuned choice first."""
    ranked = ranking.rank(problem, gpu, impl, tuned=False).ranked
    offers = [*ranked]
    for family in dict.fromkeys(candidate.family for candidate in ranked):
        offers += families.variants(family, problem, gpu)
    distinct: dict[str, Candidate] = {}
    for each in offers:
        distinct.setdefault(json.dumps((each.family, each.name, dict(each.knobs)), sort_keys=True), each)
    return list(distinct.values())


def search(
    problem: Problem,
    gpu: Gpu | None,
    progress: Progress = silent,
    *,
    impl: Family | None = None,
    seconds: float = DEFAULT_SECONDS,
    barred: Mapping[int, str] | None = None,
) -> Search:
    """Stores nothing. `barred` gives the faults of candidates that must not run, by index in the field."""
    field = field_for(problem := in_order(problem), gpu, impl)
    outcomes = [
        Outcome(each.family, each.name, _through_json(each.knobs), each.microseconds) for each in field
    ]
    for index, fault in (barred or {}).items():
        outcomes[index].fault = fault
    workers.fill_cache(gpu, field, progress)
    plans = _build_all(problem, gpu, outcomes, progress)

    stream = Stream(problem.device) if problem.device.kind == "cuda" else None
    clock = None if gpu is not None and gpu.simulated else clock_for(problem, stream)
    try:
        trial = Trial(problem, stream, timing.ROTATED_BYTES if clock else 0)
    except MemoryError as error:
        raise OutOfMemoryError(f"tuning {problem} needs room for operands of its own: {error}") from None
    stopwatches = {}
    for index, plan in plans.items():
        progress(CHECKING, index, len(outcomes))
        outcome = outcomes[index]
        try:
            if problem.batch_invariant and outcomes[0].fault is not None:
                raise Error("batch_invariant=True needs the bits of the untuned choice, which failed")
            outcome.fault = trial.fault_of(plan, same_bits=problem.batch_invariant)
            if outcome.fault is None and clock is not None:
                stopwatch = clock.prepare(trial.calls(plan))
                glance = stopwatch(_GLANCE_SECONDS)
                stopwatches[index], outcome.screened = stopwatch, 1e6 * glance.seconds / glance.calls
        except Exception as error:
            outcome.fault = describe(error)
            _check_gpu(stream, outcome)
    if stopwatches:
        _race(outcomes, stopwatches, seconds, progress)
    for outcome in outcomes:
        if outcome.fault is not None:
            log.warning("%s: rejected %s: %s", problem, outcome, outcome.fault)
    return Search(outcomes, _records(problem, gpu, impl, outcomes))


def clock_for(problem: Problem, stream: Stream | None) -> timing.Clock:
    if stream is not None:
        return timing.GraphClock(stream)
    pause = timing.SPIN_SECONDS * (problem.flops >= _THREADED_FLOPS)
    return timing.HostClock(settle=functools.partial(time.sleep, pause))


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _through_json(knobs: Knobs) -> Knobs:
    restored: Knobs = json.loads(json.dumps(dict(knobs)))
    return restored


def _build_all(
    problem: Problem, gpu: Gpu | None, outcomes: Sequence[Outcome], progress: Progress
) -> dict[int, Entrant]:
    """Builds each candidate from what a record would hold, so that what is measured is what later runs."""

    def build(outcome: Outcome) -> Entrant:
        offer = families.restore(outcome.family, problem, gpu, outcome.name, outcome.knobs)
        if isinstance(offer, Refusal):
            raise Error(f"its knobs cannot be restored: {offer.reason}")
        panels = ranking.in_panels(offer, problem, gpu)
        if not panels.fits and outcome is not outcomes[0]:
            size = panels.plan.scratch_bytes
            raise Error(f"its smallest panels need {size:,} bytes of scratch, which is too much")
        return Entrant.of(panels.plan, problem, gpu)

    plans = {}
    pool = ThreadPoolExecutor(workers.processors(), "gemmsmith-tune")
    try:
        builds = {
            index: pool.submit(contextvars.copy_context().run, build, outcome)
            for index, outcome in enumerate(outcomes)
            if outcome.fault is None
        }
        for index, future in builds.items():
            progress("building", index, len(outcomes))
            try:
                plans[index] = future.result()
            except Exception as error:
                outcomes[index].fault = describe(error)
    finally:
        pool.shutdown(cancel_futures=True)
    return plans


def _check_gpu(stream: Stream | None, outcome: Outcome) -> None:
    """After a kernel faults, every later CUDA call in its process fails."""
    try:
        if stream is not None:
            stream.synchronize()
    except Error as error:
        raise DeviceError(
            f"{outcome} left the GPU unusable in this process ({error}): `gemmsmith tune` steps over such "
            "a candidate, and we would like to see the report of `gemmsmith selftest`"
        ) from error


def _race(
    outcomes: Sequence[Outcome],
    stopwatches: Mapping[int, timing.Stopwatch],
    seconds: float,
    progress: Progress,
) -> None:
    def race(indices: Sequence[int], seconds: float) -> dict[int, float]:
        times = timing.race({str(index): stopwatches[index] for index in indices}, seconds)
        return {int(index): 1e6 * each for index, each in times.items()}

    def screened(index: int) -> float:
        return outcomes[index].screened or math.inf

    limit = _HOPELESS * min(map(screened, stopwatches))
    hopeful = [index for index in stopwatches if screened(index) <= limit]
    if len(hopeful) > _FINALISTS:
        progress("timing", 0, 2)
        for index, microseconds in race(hopeful, seconds * _SCREENING_SHARE).items():
            outcomes[index].screened = microseconds
    # A glance can be unlucky, so the untuned choice and each family's best always get a second look.
    order = sorted(stopwatches, key=screened)
    leaders = {outcomes[index].family: index for index in reversed(order)}.values()
    finalists = {*sorted(hopeful, key=screened)[:_FINALISTS], *leaders, min(stopwatches)}
    progress("timing", 1, 2)
    for index, microseconds in race(sorted(finalists), seconds).items():
        outcomes[index].final = microseconds


def _records(problem: Problem, gpu: Gpu | None, impl: Family | None, outcomes: list[Outcome]) -> list[Record]:
    def cost(outcome: Outcome) -> float:
        """With no clock, as in the simulator, the estimates decide."""
        return (outcome.final or outcome.estimate) / (_MARGIN if outcome is outcomes[0] else 1)

    def record(outcome: Outcome, within: Family | None) -> Record:
        measured = outcome.final and round(outcome.final, 2)
        choice = (outcome.family, outcome.name, outcome.knobs)
        return Record(device_key(gpu), problem_key(problem), within, *choice, measured, __version__)

    passed = [outcome for outcome in outcomes if outcome.fault is None]
    ranked = sorted([outcome for outcome in passed if outcome.final] or passed, key=cost)
    if not ranked:
        return []
    best_tile = next((outcome for outcome in ranked if outcome.family == "tile"), ranked[0])
    return [record(ranked[0], impl), *([] if best_tile is ranked[0] else [record(best_tile, "tile")])]
