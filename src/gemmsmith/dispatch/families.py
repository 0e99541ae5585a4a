"""The one way that dispatch reaches a back end. Each is imported on first use."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import get_args

from gemmsmith.backends.protocol import Backend, Family, Knobs, Offer, Refusal
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.runtime.gpu import Gpu

FAMILIES: tuple[Family, ...] = get_args(Family)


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


def offers(family: Family, problem: Problem, gpu: Gpu | None) -> Sequence[Offer]:
    """Each implementation with its untuned knobs."""
    return _ask(family, problem, gpu, lambda backend: backend.candidates(problem, gpu))


def variants(family: Family, problem: Problem, gpu: Gpu | None) -> Sequence[Offer]:
    """What is worth measuring. Only tile kernels have knobs to search."""
    if family != "tile" or gpu is None:
        return []
    return _ask(family, problem, gpu, lambda backend: backend.variants(problem, gpu))


def restore(family: Family, problem: Problem, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
    (offer,) = _ask(family, problem, gpu, lambda backend: [backend.restore(problem, gpu, name, knobs)])
    return offer


def _ask(
    family: Family, problem: Problem, gpu: Gpu | None, question: Callable[[Backend], Sequence[Offer]]
) -> Sequence[Offer]:
    if reason := misplaced(family, gpu):
        return [Refusal(family, family, reason)]
    try:
        return question(_backend(family, problem))
    except UnavailableError as error:
        return [Refusal(family, family, str(error))]


def _backend(family: Family, problem: Problem) -> Backend:
    backend: Backend
    if isinstance(problem, RaggedProblem):
        backend = importlib.import_module("gemmsmith.backends.grouped.backend").RaggedBackend(family)
    elif problem.is_structured:
        backend = importlib.import_module("gemmsmith.backends.structured.backend").StructuredBackend(family)
    else:
        backend = importlib.import_module(f"gemmsmith.backends.{family}.backend")
    return backend
