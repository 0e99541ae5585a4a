"""A ranking, told to a user."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from gemmsmith.core.problem import Problem
from gemmsmith.dispatch.ranking import Pin, Ranking, in_panels, rank
from gemmsmith.dispatch.tuning.lookup import Tuned
from gemmsmith.planner.algorithm import Candidate, Family, Knobs, Refusal
from gemmsmith.runtime.gpu import Gpu


class Verdict(NamedTuple):
    """What became of one implementation."""

    family: Family
    name: str
    status: Literal["chosen", "passed over", "cannot serve"]
    reason: str
    # An estimate, or None for one that cannot serve.
    microseconds: float | None
    knobs: Knobs


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a call would run. An empty result has no problem and no candidates."""

    impl: Family
    problem: Problem | None = None
    candidates: tuple[Verdict, ...] = ()
    # The mode that is in force.
    precision: str = "full"
    # Which tuning record applied, and why others did not.
    tuning: tuple[str, ...] = ()
    # What runs: "native", or what the inputs are split or rounded into.
    arithmetic: str = "native"

    def __repr__(self) -> str:
        problem = self.problem
        if problem is None:
            return "the result is empty, so nothing runs"
        lines = [str(problem)]
        lines += [f"  {name}: {operand}" for name, (operand, _) in problem.operands().items()]
        lines.append(
            f"  sums in {problem.accumulator}, precision {self.precision!r}, {self.arithmetic} arithmetic"
        )
        lines += [f"  {line}" for line in self.tuning]
        for verdict in self.candidates:
            title = verdict.family if verdict.name == verdict.family else f"{verdict.family} {verdict.name}"
            lines.append(f"{title}: {verdict.status}: {verdict.reason}")
        return "\n".join(lines)


def explain(problem: Problem, gpu: Gpu | None, impl: Family | None, pin: Pin | None = None) -> Explanation:
    ranking, panels = _within_scratch_limit(rank(problem, gpu, impl, pin, exhaustive=True), problem, gpu)
    tuned, winner = ranking.tuned, ranking.ranked[0]
    untuned = f"pinned: {pin}" if pin else "untuned: the estimates decide"
    basis = f"tuned: {tuned.source}" if tuned.candidate else untuned
    verdicts = tuple(_verdicts(ranking, panels, pin))
    return Explanation(
        winner.family, problem, verdicts, problem.precision, (basis, *tuned.stale), winner.arithmetic
    )


def fields_of_slowest(products: Iterable[Explanation], otherwise: Family) -> dict[str, Any]:
    """For the explanation of a call that has several products, or none."""
    served = (each for each in products if each.candidates)
    slowest = max(served, key=lambda x: x.candidates[0].microseconds or 0, default=Explanation(otherwise))
    return {field.name: getattr(slowest, field.name) for field in fields(Explanation)}


def _within_scratch_limit(ranking: Ranking, problem: Problem, gpu: Gpu | None) -> tuple[Ranking, int]:
    """With the winner that `ranking.choose` finds, and the number of its panels."""
    refused = list(ranking.refused)
    for place, candidate in enumerate(ranking.ranked):
        panels = in_panels(candidate, problem, gpu)
        if panels.fits:
            tuned = Tuned(stale=ranking.tuned.stale) if place else ranking.tuned
            return replace(
                ranking, ranked=ranking.ranked[place:], refused=tuple(refused), tuned=tuned
            ), panels.count
        size, limit = panels.plan.scratch_bytes, panels.limit
        reason = f"its smallest panels need {size:,} bytes of scratch, and the limit is {limit:,}"
        refused.append(Refusal(candidate.family, candidate.name, reason))
    return ranking, 1


def _verdicts(ranking: Ranking, panels: int, pin: Pin | None) -> Iterator[Verdict]:
    winner = ranking.ranked[0]
    for candidate in (*ranking.ranked, *ranking.excluded):
        why = _why(candidate, ranking, pin)
        how = candidate.reason + f"; in {panels} panels" * (candidate is winner and panels > 1)
        reason = f"{why}, about {candidate.microseconds:,.1f} us ({how})"
        status: Literal["chosen", "passed over"] = "chosen" if candidate is winner else "passed over"
        yield Verdict(
            candidate.family, candidate.name, status, reason, candidate.microseconds, candidate.knobs
        )
    for refusal in ranking.refused:
        yield Verdict(refusal.family, refusal.name, "cannot serve", refusal.reason, None, {})


def _why(candidate: Candidate, ranking: Ranking, pin: Pin | None) -> str:
    winner = ranking.ranked[0]
    if pin is not None:
        return "it is pinned" if candidate is winner else "another is pinned"
    if candidate in ranking.excluded:
        return f"impl={winner.family!r} is forced"
    if ranking.tuned.candidate is not None:
        return "the tuning record names it" if candidate is winner else "the tuning record names another"
    if ranking.vendor_first and winner.family == "cublas" and len(ranking.ranked) > 1:
        return "the vendor is the default on this GPU until `gemmsmith selftest` has passed on it"
    if candidate is not winner:
        return "a higher estimate" if candidate.microseconds > winner.microseconds else "no lower an estimate"
    return "the lowest estimate" if len(ranking.ranked) > 1 else "the only candidate"
