"""Chooses among candidates by records and estimates, never by timing, so a call always takes one path."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gemmsmith.backends.protocol import Candidate, Family, Plan, Refusal, log
from gemmsmith.core.errors import ArgumentError, OutOfMemoryError, UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import families, panels, validation
from gemmsmith.dispatch.families import FAMILIES
from gemmsmith.dispatch.tuning import lookup
from gemmsmith.runtime.gpu import Gpu


@dataclass(frozen=True)
class Ranking:
    """Every offer for one problem. `ranked` has those that may run, best first, and is never empty."""

    ranked: tuple[Candidate, ...]
    # Able, but of a family other than the one forced.
    excluded: tuple[Candidate, ...]
    refused: tuple[Refusal, ...]
    vendor_first: bool
    # Its candidate, if it has one, is the first of `ranked`.
    tuned: lookup.Tuned


def check_impl(impl: Any) -> Family | None:
    if impl is not None and not (isinstance(impl, str) and impl in FAMILIES):
        raise ArgumentError(f"impl must be None or one of {', '.join(map(repr, FAMILIES))}, not {impl!r}")
    return impl


def rank(
    problem: Problem, gpu: Gpu | None, impl: Family | None, *, exhaustive: bool = False, tuned: bool = True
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
    excluded = tuple(candidate for candidate in able if impl not in (None, candidate.family))
    found = lookup.find(problem, gpu, impl, ranked[0].family) if tuned else lookup.Tuned()
    if found.candidate is not None:
        ranked = (found.candidate, *(candidate for candidate in ranked if candidate != found.candidate))
    return Ranking(ranked, excluded, refused, vendor_first, found)


def choose(problem: Problem, gpu: Gpu | None, impl: Family | None) -> tuple[Candidate, Plan]:
    """Builds the best candidate that keeps to the limit on scratch, or if none can, the best of all.

    One that needs a missing library gives way to the next.
    """
    ranking = rank(problem, gpu, impl)
    over_limit: list[tuple[Candidate, Plan]] = []
    failures: list[Exception] = []
    for candidate in ranking.ranked:
        try:
            plan, fits = build(candidate, problem, gpu)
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
            if fits:
                break
            over_limit.append((candidate, plan))
    else:
        if not over_limit:
            raise failures[-1]
        candidate, plan = over_limit[0]
    log.debug(
        "%s: chose %s %s %s: %s", problem, candidate.family, candidate.name, candidate.knobs, candidate.reason
    )
    return candidate, plan


def build(candidate: Candidate, problem: Problem, gpu: Gpu | None) -> tuple[Plan, bool]:
    """Its plan, in panels if need be, and whether that keeps to the limit, which only a GPU has."""
    plan = candidate.build()
    if (
        gpu is None
        or not plan.scratch_bytes
        or plan.scratch_bytes <= (limit := panels.scratch_limit(problem))
    ):
        return plan, True
    parts = panels.Panels(problem, candidate, gpu, limit)
    return parts.build(), parts.fits
