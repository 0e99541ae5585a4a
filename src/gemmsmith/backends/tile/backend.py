"""The `tile` family: every implementation that is written in the tile language."""

from __future__ import annotations

from gemmsmith.backends.protocol import Candidate, Knobs, Offer
from gemmsmith.backends.tile import plain, small, tiny, vector
from gemmsmith.backends.tile.batch_loop import BatchLoop
from gemmsmith.backends.tile.gemm import offers as gemm
from gemmsmith.backends.tile.implementation import Implementation, offers, restore_named, worth_racing
from gemmsmith.backends.tile.split import offers as split
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

_TENSOR_CORES = BatchLoop(gemm), BatchLoop(split)
IMPLEMENTATIONS: tuple[Implementation[Problem], ...] = (*_TENSOR_CORES, small, tiny, vector, plain)


def candidates(problem: Problem, gpu: Gpu) -> list[Offer]:
    return offers(IMPLEMENTATIONS, problem, gpu)


def restore(problem: Problem, gpu: Gpu, name: str, knobs: Knobs) -> Offer:
    return restore_named(IMPLEMENTATIONS, problem, gpu, name, knobs)


def variants(problem: Problem, gpu: Gpu) -> list[Candidate]:
    return worth_racing(IMPLEMENTATIONS, problem, gpu)
