"""Chooses among candidates by records and estimates, never by timing, so a call always takes one path."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gemmsmith.core.choices import FAMILIES
from gemmsmith.core.choices import Pin as Pin
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import families, validation
from gemmsmith.dispatch.tuning import lookup
from gemmsmith.planner.algorithm import Candidate, Family, Refusal, log, pinned
from gemmsmith.planner.rewrites import Panels, scratch_limit
from gemmsmith.planner.steps import Plan, Run, bind
from gemmsmith.runtime.gpu import Gpu


@dataclass(frozen=True)
class Ranking:
    """Every offer for one problem. `ranked` has those that may run, best first, and is never empty."""

    ranked: tuple[Candidate, ...]
    # Able, but not what `impl` or a pin asks for.
    excluded: tuple[Candidate, ...]
    refused: tuple[Refusal, ...]
    vendor_first: bool
    # Its candidate, if it has one, is the first of `ranked`.
    tuned: lookup.Tuned


class Bound(NamedTuple):
    """A candidate that is ready to run."""

    candidate: Candidate
    # The candidate's own, or that of its panels.
    plan: Plan
    run: Run


def check_pin(kernel: Any, knobs: Any) -> Pin | None:
    if not isinstance(kernel, str | None):
        raise ArgumentTypeError(f"kernel must be a name that gs.explain shows, not {kernel!r}")
    if not isinstance(knobs, Mapping | None):
        raise ArgumentTypeError(f"knobs must be a dictionary, not {type(knobs).__name__}")
    # NumPy's numbers become Python's.
    values = {
        name: x.item() if hasattr(x, "item") and not x.shape else x for name, x in (knobs or {}).items()
    }
    for name, value in values.items():
        if not isinstance(value, int | str):
            raise ArgumentTypeError(f"the knob {name!r} must be an integer, a flag or a name, not {value!r}")
    return None if kernel is None and not values else Pin(kernel, tuple(values.items()))


def rank(
    problem: Any,
    gpu: Gpu | None,
    impl: Family | None,
    pin: Pin | None = None,
    *,
    exhaustive: bool = False,
    tuned: bool = True,
) -> Ranking:
    """Raises if nothing may run. Families that `impl` rules out are asked only if `exhaustive`."""
    asked = FAMILIES if impl is None or exhaustive else (impl,)
    offers = [offer for family in asked for offer in families.offers(family, problem, gpu)]
    refused = tuple(offer for offer in offers if isinstance(offer, Refusal))
    vendor_first = not validation.is_trusted(gpu)
    able = sorted(
        (offer for offer in offers if isinstance(offer, Candidate)),
        key=lambda candidate: (vendor_first and candidate.family == "tile", candidate.microseconds),
    )
    ranked = tuple(candidate for candidate in able if impl in (None, candidate.family))
    if not ranked:
        if impl is None:
            reasons = "; ".join(f"{refusal.name}: {refusal.reason}" for refusal in refused)
            raise UnavailableError(f"nothing here can serve {problem}: {reasons}")
        reasons = "; ".join(dict.fromkeys(refusal.reason for refusal in refused if refusal.family == impl))
        raise ArgumentError(f"impl={impl!r} cannot serve {problem}: {reasons}")
    if pin is not None:
        chosen = _pinned(pin, problem, gpu, ranked, [each for each in refused if impl in (None, each.family)])
        others = tuple(each for each in able if (each.family, each.name) != (chosen.family, chosen.name))
        return Ranking((chosen,), others, refused, vendor_first, lookup.Tuned())
    excluded = tuple(candidate for candidate in able if impl not in (None, candidate.family))
    has_records = tuned and isinstance(problem, Problem)
    found = lookup.find(problem, gpu, impl, ranked[0].family) if has_records else lookup.Tuned()
    if found.candidate is not None:
        ranked = (found.candidate, *(candidate for candidate in ranked if candidate != found.candidate))
    return Ranking(ranked, excluded, refused, vendor_first, found)


def _pinned(
    pin: Pin, problem: Any, gpu: Gpu | None, able: Sequence[Candidate], refused: Sequence[Refusal]
) -> Candidate:
    """A name that two families have means our own kernel, if that is among the candidates."""

    def is_named(offer: Candidate | Refusal) -> bool:
        return pin.kernel in (offer.name, f"{offer.family} {offer.name}")

    knobs = dict(pin.knobs)
    if pin.kernel is None:
        named = [each for each in able if knobs.keys() <= each.algorithm.knobs.keys()] or [able[0]]
    else:
        named = sorted(filter(is_named, able), key=lambda each: each.family != "tile")
    # One that declined to offer itself may still serve when it is asked to.
    algorithms = [each.algorithm for each in named] or [
        algorithm
        for refusal in filter(is_named, refused)
        for algorithm in families.algorithms(refusal.family, problem)
        if algorithm.name == refusal.name
    ]
    found = (
        pinned(algorithms[0], problem, gpu, knobs) if algorithms else next(filter(is_named, refused), None)
    )
    if isinstance(found, Candidate):
        return found
    reason = (
        found.reason
        if found
        else f"the candidates are {', '.join(dict.fromkeys(repr(x.name) for x in able))}"
    )
    raise ArgumentError(f"{pin} cannot serve {problem}: {reason}")


def choose(
    problem: Problem, gpu: Gpu | None, impl: Family | None, pin: Pin | None, names: Sequence[str]
) -> Bound:
    """Binds the best candidate that keeps to the limit on scratch, or if none can, the best of all.

    One that needs a missing library gives way to the next. `names` are those of a run's values.
    """
    ranking = rank(problem, gpu, impl, pin)
    failures: list[Exception] = []

    def attempt(candidate: Candidate, plan: Plan) -> Bound | None:
        try:
            run = bind(plan, gpu, names)
        except UnavailableError as error:
            log.debug("%s %s is unavailable: %s", candidate.family, candidate.name, error)
            failures.append(error)
        except Exception as error:
            # Its knobs come from a file, and no file may break a product.
            if candidate is not ranking.tuned.candidate or isinstance(error, OutOfMemoryError):
                raise
            log.warning("%s: %s no longer compiles: %s", problem, ranking.tuned.source, error)
            failures.append(error)
        else:
            log.debug(
                "%s: chose %s %s %s: %s", problem, candidate.family, candidate.name, candidate.knobs, plan
            )
            return Bound(candidate, plan, run)
        return None

    for candidate, plan in _preferences(ranking, problem, gpu):
        if bound := attempt(candidate, plan):
            return bound
    raise failures[-1]


def preferred(
    problem: Problem, gpu: Gpu | None, impl: Family | None, pin: Pin | None
) -> tuple[Candidate, Plan]:
    """What `choose` tries first. Nothing is compiled."""
    return next(_preferences(rank(problem, gpu, impl, pin), problem, gpu))


def _preferences(ranking: Ranking, problem: Problem, gpu: Gpu | None) -> Iterator[tuple[Candidate, Plan]]:
    """The candidates with the plans that would run, best first. Those with too much scratch come last."""
    over_limit = []
    for candidate in ranking.ranked:
        panels = in_panels(candidate, problem, gpu)
        if panels.fits:
            yield candidate, panels.plan
        else:
            over_limit.append((candidate, panels.plan))
    yield from over_limit


def in_panels(candidate: Candidate, problem: Problem, gpu: Gpu | None) -> Panels:
    """The candidate within the limit on scratch, which only a GPU has."""
    size = candidate.plan.scratch_bytes
    return Panels(problem, candidate, gpu, scratch_limit(problem.bytes_moved) if gpu and size else size)
