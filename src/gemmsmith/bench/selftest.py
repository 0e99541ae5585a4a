"""Runs every implementation on a few awkward problems, and compares each element with float64."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Literal, NamedTuple

from gemmsmith.bench.case import Case
from gemmsmith.bench.isolation import Place, Worker
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.rows.ragged import RaggedCase
from gemmsmith.bench.rows.weights import WeightsCase
from gemmsmith.core.choices import FAMILIES
from gemmsmith.core.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float8_e4m3fn,
    float16,
    float32,
    float64,
    int8,
)
from gemmsmith.core.errors import Error
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import workers
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.dispatch.tuning.search import describe, field_for
from gemmsmith.dispatch.tuning.trial import Entrant, Trial
from gemmsmith.planner.algorithm import Candidate, Family, Knobs, Offer, Refusal, pinned
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.streams import Stream

DEFAULT_TIME_LIMIT = 60.0

# Each case with its options for `problem_of`. These are small enough to simulate.
SMALL: tuple[tuple[Case, dict[str, Any]], ...] = (
    (Case(136, 264, 200, bfloat16, "nt"), {}),
    (Case(77, 131, 93, float16, "nn"), {"misaligned": True}),
    (Case(200, 72, 136, bfloat16, "tn"), {"updates": True}),
    (Case(64, 40, 72, float16, "tt", 3), {"out_dtype": float32}),
    (Case(3, 72, 1040, bfloat16, "nt"), {}),
    (Case(16, 32, 32, float16, "nt", 21), {}),
    (Case(45, 67, 33, float32, "nn"), {"batch_invariant": True}),
    (Case(70, 90, 300, float32, "nt"), {}),
    (Case(3, 3, 3, float32, "nn", 301), {}),
    (Case(8, 8, 8, float64, "tn", 37), {}),
    (Case(70, 40, 600, float64, "nn"), {}),
    (Case(40, 70, 90, complex128, "tn"), {"updates": True}),
    (Case(19, 23, 17, complex64, "nt"), {"updates": True, "device_scalars": True}),
    (RaggedCase(150, 40, 72, bfloat16, "nt", groups=3), {}),
    (RaggedCase(150, 40, 72, bfloat16, groups=3, is_outer=True), {}),
    (RaggedCase(150, 40, 72, bfloat16, "nt", groups=3), {"gathered": True}),
    (RaggedCase(50, 24, 256, float32, "nn", groups=2), {}),
    (Case(40, 72, 144, int8, "nt"), {}),
    (Case(40, 72, 144, float8_e4m3fn, "nt"), {}),
    (WeightsCase(5, 72, 200, bfloat16, "nt"), {}),
)
# These fill a card several times over.
_LARGE = (
    Case(4096, 4096, 1024, bfloat16, "nt"),
    Case(2047, 2049, 1021, float16, "nn"),
    Case(16, 4096, 8192, bfloat16, "nt"),
    Case(256, 256, 64, bfloat16, "tn", 300),
    Case(2, 3, 4, float32, "nn", 163837),
    Case(1100, 2100, 520, float32, "nn"),
    Case(1100, 1300, 520, float64, "nt"),
)
# On a card, every setting of the knobs runs on this one.
_EVERY_VARIANT = Case(1160, 2056, 520, bfloat16, "nt")


class Check(NamedTuple):
    """One implementation on one problem."""

    family: Family
    name: str
    knobs: Knobs
    # Empty for an implementation that serves none of the problems.
    subject: str
    status: Literal["passed", "failed", "skipped"]
    detail: str | None = None


def run(place: Place, time_limit: float, progress: Progress) -> Iterator[Check]:
    """Checks the families that reach this place's memory. One that hangs or crashes costs only itself."""
    with place.entered() as gpu:
        entries, idle = _survey(place, gpu)
        workers.fill_cache(gpu, [candidate for *_, candidate in entries], progress)
    with closing(Worker(place, time_limit)) as worker:
        for done, (subject, problem, candidate) in enumerate(entries):
            progress("checking", done, len(entries))
            choice = (candidate.family, candidate.name, dict(candidate.knobs))
            try:
                fault = worker.call(functools.partial(_fault_of, problem, *choice))
            except Error as error:
                fault = str(error)
            yield Check(*choice, subject, "failed" if fault else "passed", fault)
    for refusal in idle:
        yield Check(refusal.family, refusal.name, {}, "", "skipped", refusal.reason)


def _survey(place: Place, gpu: Gpu | None) -> tuple[list[tuple[str, Problem, Candidate]], Sequence[Refusal]]:
    """What to run, and the implementations that refuse every problem."""
    on_card = place.device.kind == "cuda"
    entries, refusals = [], {}
    for case, options in (*SMALL, *((case, {}) for case in _LARGE if on_card)):
        problem = problem_of(case, place.device, **options)
        notes = [name if value is True else f"{name}={value}" for name, value in options.items()]
        for family in FAMILIES:
            for offer in () if families.misplaced(family, gpu) else _offers(family, problem, gpu):
                if isinstance(offer, Refusal):
                    refusals[offer.family, offer.name] = offer
                else:
                    entries.append((", ".join([str(case), *notes]), problem, offer))
    if on_card and any(candidate.family == "tile" for *_, candidate in entries):
        problem = problem_of(_EVERY_VARIANT, place.device)
        entries += [(str(_EVERY_VARIANT), problem, each) for each in field_for(problem, gpu, "tile")]
    served = {(candidate.family, candidate.name) for *_, candidate in entries}
    return entries, [refusal for name, refusal in refusals.items() if name not in served]


def _offers(family: Family, problem: Problem, gpu: Gpu | None) -> Iterator[Offer]:
    """Residues offer themselves only for products that are too large to simulate, so they are asked."""
    yield from families.offers(family, problem, gpu)
    for each in families.algorithms(family, problem):
        if each.name == "residues" and each.avoid(problem, gpu) and not problem.batch:
            yield pinned(each, problem, gpu, {})


def _fault_of(
    problem: Problem, family: Family, name: str, knobs: Knobs, gpu: Gpu | None, progress: Progress
) -> str | None:
    try:
        offer = families.restore(family, problem, gpu, name, knobs)
        return (
            offer.reason
            if isinstance(offer, Refusal)
            else _trial(problem).fault_of(Entrant.of(offer.plan, problem, gpu))
        )
    except Exception as error:
        return describe(error)


@functools.lru_cache(maxsize=1)
def _trial(problem: Problem) -> Trial:
    return Trial(problem, Stream(problem.device) if problem.device.kind == "cuda" else None)
