"""A ranking, told to a user."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from gemmsmith.backends.protocol import Candidate, Family, Knobs, Refusal
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import panels
from gemmsmith.dispatch.ranking import Ranking, rank
from gemmsmith.dispatch.tuning.lookup import Tuned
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


def explain(problem: Problem, gpu: Gpu | None, impl: Family | None) -> Explanation:
    ranking = rank(problem, gpu, impl, exhaustive=True)
    if gpu is not None:
        ranking = _within_scratch_limit(ranking, problem, gpu)
    tuned = ranking.tuned
    basis = f"tuned: {tuned.source}" if tuned.candidate else "untuned: the estimates decide"
    verdicts = tuple(_verdicts(ranking))
    winner = ranking.ranked[0]
    return Explanation(
        winner.family, problem, verdicts, problem.precision, (basis, *tuned.stale), winner.arithmetic
    )


def _within_scratch_limit(ranking: Ranking, problem: Problem, gpu: Gpu) -> Ranking:
    """What `ranking.choose` finds out as it builds."""
    limit, refused = panels.scratch_limit(problem), list(ranking.refused)
    for place, candidate in enumerate(ranking.ranked):
        parts = panels.Panels(problem, candidate, gpu, limit)
        if parts.fits:
            if parts.count > 1:
                candidate = replace(candidate, reason=f"{candidate.reason}; in {parts.count} panels")
            ranked = (candidate, *ranking.ranked[place + 1 :])
            tuned = Tuned(stale=ranking.tuned.stale) if place else ranking.tuned
            return replace(ranking, ranked=ranked, refused=tuple(refused), tuned=tuned)
        reason = (
            f"its smallest panels need {parts.scratch_bytes:,} bytes of scratch, and the limit is {limit:,}"
        )
        refused.append(Refusal(candidate.family, candidate.name, reason))
    return ranking


def _verdicts(ranking: Ranking) -> Iterator[Verdict]:
    winner = ranking.ranked[0]
    for candidate in (*ranking.ranked, *ranking.excluded):
        reason = f"{_why(candidate, ranking)}, about {candidate.microseconds:,.1f} us ({candidate.reason})"
        status: Literal["chosen", "passed over"] = "chosen" if candidate is winner else "passed over"
        yield Verdict(
            candidate.family, candidate.name, status, reason, candidate.microseconds, candidate.knobs
        )
    for refusal in ranking.refused:
        yield Verdict(refusal.family, refusal.name, "cannot serve", refusal.reason, None, {})


def _why(candidate: Candidate, ranking: Ranking) -> str:
    winner = ranking.ranked[0]
    if candidate in ranking.excluded:
        return f"impl={winner.family!r} is forced"
    if ranking.tuned.candidate is not None:
        return "the tuning record names it" if candidate is winner else "the tuning record names another"
    if ranking.vendor_first and winner.family == "cublas" and len(ranking.ranked) > 1:
        return "the vendor is the default on this card until `gemmsmith selftest` has passed on it"
    if candidate is not winner:
        return "a higher estimate" if candidate.microseconds > winner.microseconds else "no lower an estimate"
    return "the lowest estimate" if len(ranking.ranked) > 1 else "the only candidate"
