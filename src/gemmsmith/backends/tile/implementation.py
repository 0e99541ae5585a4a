"""What plans one kind of kernel, and how a back end chooses among several that do."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, TypeVar

from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

P_contra = TypeVar("P_contra", bound=Problem, contravariant=True)
P = TypeVar("P", bound=Problem)

# A tuner does not race what is this many times slower than the best, by their estimates.
_FAR_SLOWER = 4


class Implementation(Protocol[P_contra]):
    """Most are modules."""

    NAME: str

    def candidate(self, problem: P_contra, gpu: Gpu) -> Offer:
        """With the knobs that it would use untuned."""

    def restore(self, problem: P_contra, gpu: Gpu, knobs: Knobs) -> Offer:
        """With these knobs, which may come from a file."""

    def variants(self, problem: P_contra, gpu: Gpu) -> list[Knobs]:
        """The knobs that are worth timing."""


def offers(among: Sequence[Implementation[P]], problem: P, gpu: Gpu) -> list[Offer]:
    """On a card older than every target, those that ask for its target refuse, and the others still serve."""
    found: list[Offer] = []
    for implementation in among:
        try:
            found.append(implementation.candidate(problem, gpu))
        except UnavailableError as error:
            found.append(Refusal("tile", implementation.NAME, str(error)))
    return found


def restore_named(among: Sequence[Implementation[P]], problem: P, gpu: Gpu, name: str, knobs: Knobs) -> Offer:
    for implementation in among:
        if name == implementation.NAME:
            return implementation.restore(problem, gpu, knobs)
    return Refusal("tile", name, "no implementation has that name")


def worth_racing(among: Sequence[Implementation[P]], problem: P, gpu: Gpu) -> list[Candidate]:
    offers = (each.restore(problem, gpu, knobs) for each in among for knobs in each.variants(problem, gpu))
    able = [offer for offer in offers if isinstance(offer, Candidate)]
    best = min((candidate.microseconds for candidate in able), default=0)
    return [candidate for candidate in able if candidate.microseconds <= _FAR_SLOWER * best]
