"""The protocol of an algorithm, and the one driver that turns algorithms and knobs into candidates."""

from __future__ import annotations

import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from gemmsmith.core.choices import Family as Family
from gemmsmith.core.errors import UnavailableError
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Plan
from gemmsmith.runtime.gpu import Gpu

# Values that survive a round trip through JSON. Tuning records store their names, which never change.
Knobs = Mapping[str, Any]

log = logging.getLogger("gemmsmith")

P = TypeVar("P")
_REQUIRED = object()


class Knob(NamedTuple):
    """The values that a knob may take, whatever the problem."""

    kind: type
    values: Container[Any]
    # One that has a default may be left out. With None it then stays out.
    default: Any = _REQUIRED


class Rejected(Exception):
    """Why an algorithm cannot serve, in words that complete "it cannot serve this call: ..."."""


class Algorithm(ABC, Generic[P]):
    """One way to compute a `Problem`, or a list of them. It neither compiles nor times anything.

    `gpu` is None exactly for the family "blas". Under `gs.simulate` host arrays stand for device arrays:
    `problem.device` is the CPU and `gpu.simulated` is true.
    """

    family: Family
    # As `gs.explain` shows it, and tuning records store it.
    name: str
    knobs: Mapping[str, Knob] = {}

    def reject(self, problem: P, gpu: Any) -> str | None:
        """Why no knobs could make it serve the problem."""
        return None

    def avoid(self, problem: P, gpu: Any) -> str | None:
        """Why it should serve the problem only if a pin or stored knobs ask for it."""
        return None

    def configs(self, problem: P, gpu: Any, exhaustive: bool) -> Iterable[Knobs]:
        """The knobs that it would use untuned, and if `exhaustive` then the others that are worth timing.

        It may raise `Rejected` if it finds none.
        """
        return ({},)

    @abstractmethod
    def emit(self, plan: Builder, problem: P, knobs: Knobs) -> None:
        """Adds its steps, or raises `Rejected` for knobs that do not fit the problem."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """An algorithm with its knobs, and the plan that it makes of one problem."""

    family: Family
    name: str
    knobs: Knobs
    # The estimated time of a whole run. The lowest wins.
    microseconds: float
    # "native" where the inputs are multiplied as they are, and otherwise what they are split or rounded into.
    arithmetic: str
    algorithm: Algorithm[Any] = field(compare=False, repr=False)
    plan: Plan = field(compare=False, repr=False)

    @property
    def reason(self) -> str:
        """One line on how it works here, naming the routine and any copies."""
        return str(self.plan)


@dataclass(frozen=True, slots=True)
class Refusal:
    """An algorithm that cannot serve, and why."""

    family: Family
    name: str
    reason: str


Offer = Candidate | Refusal


def offer(algorithm: Algorithm[P], problem: P, gpu: Gpu | None, knobs: Knobs | None = None) -> Offer:
    """The candidate with those knobs, which may come from a file, or else with its untuned ones."""
    return next(_offers(algorithm, problem, gpu, knobs, exhaustive=False))


def variants(algorithm: Algorithm[P], problem: P, gpu: Gpu | None) -> list[Candidate]:
    """Each distinct candidate that is worth timing."""
    able = (each for each in _offers(algorithm, problem, gpu, None, True) if isinstance(each, Candidate))
    return list({tuple(sorted(each.knobs.items())): each for each in able}.values())


def pinned(algorithm: Algorithm[P], problem: P, gpu: Gpu | None, knobs: Knobs) -> Offer:
    """The candidate with exactly these knobs, and for the others the best values that go with them."""
    usual = next(_offers(algorithm, problem, gpu, None, False, is_pinned=True))
    if isinstance(usual, Refusal) or not knobs:
        return usual
    near, refusals = [], []
    for others in itertools.chain([usual.knobs], algorithm.configs(problem, gpu, True)):
        found = offer(algorithm, problem, gpu, {**others, **knobs})
        if isinstance(found, Candidate):
            adapted = [f"{name}={x}" for name, x in found.knobs.items() if knobs.get(name, x) != x]
            if not adapted:
                return found
            near.append(Refusal(found.family, found.name, f"here it can only take {', '.join(adapted)}"))
        else:
            refusals.append(found)
    return (near or refusals)[0]


def _offers(
    algorithm: Algorithm[P],
    problem: P,
    gpu: Gpu | None,
    knobs: Knobs | None,
    exhaustive: bool,
    is_pinned: bool = False,
) -> Iterator[Offer]:
    """A candidate for each set of knobs that fits, and last a refusal with the first reason that was met."""
    reasons = []
    try:
        if (reason := algorithm.reject(problem, gpu)) is not None:
            raise Rejected(reason)
        if knobs is None and not is_pinned and (reason := algorithm.avoid(problem, gpu)):
            raise Rejected(reason)
        for each in algorithm.configs(problem, gpu, exhaustive) if knobs is None else [knobs]:
            try:
                plan = Builder(gpu, _parsed(each, algorithm.knobs))
                algorithm.emit(plan, problem, dict(plan.knobs))
            except Rejected as rejection:
                reasons.append(str(rejection))
            else:
                made, title = plan.finish(), (algorithm.family, algorithm.name)
                yield Candidate(*title, plan.knobs, made.microseconds, plan.arithmetic, algorithm, made)
    except (Rejected, UnavailableError) as error:
        reasons.append(str(error))
    yield Refusal(algorithm.family, algorithm.name, reasons[0] if reasons else "no tiling fits")


def _parsed(knobs: Knobs, known: Mapping[str, Knob]) -> Knobs:
    """With the defaults filled in, and in the order of `known`."""
    for name, value in knobs.items():
        if name not in known:
            raise Rejected(f"it has no knob {name!r}" + f"; its knobs are {', '.join(known)}" * bool(known))
        if type(value) is not known[name].kind or value not in known[name].values:
            raise Rejected(f"{value!r} is no value for its knob {name!r}")
    filled = {name: knobs.get(name, knob.default) for name, knob in known.items()}
    if missing := [name for name, value in filled.items() if value is _REQUIRED]:
        raise Rejected(f"the knobs lack {', '.join(missing)}")
    return {name: value for name, value in filled.items() if value is not None}
