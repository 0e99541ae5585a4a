"""The one way that dispatch reaches the algorithms. Each family's are imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

from gemmsmith.planner import algorithm
from gemmsmith.planner.algorithm import Algorithm, Candidate, Family, Knobs, Offer, Refusal
from gemmsmith.runtime.gpu import Gpu

_MODULES = {"tile": "tile", "cublas": "cublas", "blas": "cpu"}
# A tuner does not race what is this many times slower than the best, by their estimates.
_FAR_SLOWER = 4


def misplaced(family: Family, gpu: Gpu | None) -> str | None:
    """Why a family cannot reach the memory that `gpu` serves, or with None the host's."""
    if gpu is None:
        hint = ", or use gs.simulate" if family == "tile" else ""
        return None if family == "blas" else f"the arrays are in host memory: move them to a GPU{hint}"
    if family == "blas":
        return (
            "under gs.simulate host arrays stand for device arrays"
            if gpu.simulated
            else "the arrays are on a GPU"
        )
    return None


def algorithms(family: Family, problem: Any) -> Sequence[Algorithm[Any]]:
    """Those that are meant for that kind of problem."""
    module = importlib.import_module(f"gemmsmith.backends.{_MODULES[family]}.algorithms")
    found: Sequence[Algorithm[Any]] = module.algorithms(problem)
    return found


def offers(family: Family, problem: Any, gpu: Gpu | None) -> Sequence[Offer]:
    """Each algorithm with its untuned knobs."""
    if reason := misplaced(family, gpu):
        return [Refusal(family, family, reason)]
    found = [algorithm.offer(each, problem, gpu) for each in algorithms(family, problem)]
    return found or [Refusal(family, family, "it would multiply the zeros of a diagonal operand")]


def variants(family: Family, problem: Any, gpu: Gpu | None) -> Sequence[Candidate]:
    """What is worth measuring."""
    tunable = [] if misplaced(family, gpu) else [each for each in algorithms(family, problem) if each.knobs]
    able = [candidate for each in tunable for candidate in algorithm.variants(each, problem, gpu)]
    best = min((candidate.microseconds for candidate in able), default=0)
    return [candidate for candidate in able if candidate.microseconds <= _FAR_SLOWER * best]


def restore(family: Family, problem: Any, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
    """The candidate with that name and those knobs, which may come from a file."""
    if reason := misplaced(family, gpu):
        return Refusal(family, family, reason)
    named = next((each for each in algorithms(family, problem) if each.name == name), None)
    if named is None:
        return Refusal(family, name, "no algorithm has that name")
    return algorithm.offer(named, problem, gpu, knobs)
