"""Offers a ragged product on the shared main loops."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from gemmsmith.backends.grouped.layout import PASS_MICROSECONDS
from gemmsmith.backends.grouped.recipe import RaggedRecipe, build
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile.gemm import offers as dense
from gemmsmith.backends.tile.gemm.knobs import Choice, parse
from gemmsmith.backends.tile.gemm.recipe import Recipe, problem_refusal
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.kernels.gemm.config import Tiling
from gemmsmith.runtime.gpu import Gpu

NAME = "ragged"

_MOST_VARIANTS = 32
# Groups no longer than this on average may lie along the instruction's adjustable side. That is left to the
# tuner, since one group that outgrows its tile reads its weights again.
_SHORT_GROUP = 32
_BAND_ROWS = 2048


def candidate(problem: RaggedProblem, gpu: Gpu) -> Offer:
    if (reason := refusal(problem)) is not None:
        return Refusal("tile", NAME, reason)
    return _candidate(_ranked(problem, gpu, exhaustive=False)[0], gpu)


def restore(problem: RaggedProblem, gpu: Gpu, knobs: Knobs) -> Offer:
    choice = refusal(problem) or parse(knobs)
    if isinstance(choice, str):
        return Refusal("tile", NAME, choice)
    recipe = dense.restored(RaggedRecipe(problem, choice, gpu.target))
    reason = "it does not cut K" if choice.parts > 1 else dense.refusal(recipe)
    return _candidate(recipe, gpu) if reason is None else Refusal("tile", NAME, reason)


def variants(problem: RaggedProblem, gpu: Gpu) -> list[Knobs]:
    if refusal(problem) is not None:
        return []
    recipes = [*_ranked(problem, gpu, exhaustive=False), *_ranked(problem, gpu, exhaustive=True)]
    return [choice.knobs() for choice in dict.fromkeys(recipe.choice for recipe in recipes)][:_MOST_VARIANTS]


def refusal(problem: RaggedProblem) -> str | None:
    if problem.axis == "k" and problem.a.dtype.itemsize == 1:
        return "tensor cores take bytes only along K, where a group's rows cannot be told from the next one's"
    # One group has at most all the tiles of a ragged side.
    return problem_refusal(problem if problem.axis == "k" else problem.group(problem.length))


def _ranked(problem: RaggedProblem, gpu: Gpu, exhaustive: bool) -> list[Recipe]:
    recipes = (
        dense.fitted(RaggedRecipe(problem, choice, gpu.target))
        for choice in _choices(problem, gpu, exhaustive)
    )
    able = (recipe for recipe in recipes if dense.refusal(recipe) is None)
    return sorted(able, key=lambda recipe: dense.microseconds(recipe, gpu))


def _choices(problem: RaggedProblem, gpu: Gpu, exhaustive: bool) -> Iterator[Choice]:
    by_columns = problem.out.is_by_columns
    average = ceildiv(problem.length, problem.groups)
    is_short = exhaustive and problem.axis == "m" and average <= _SHORT_GROUP
    for swap in (by_columns, not by_columns)[: 1 + is_short]:
        # The tilings are those for one group that is somewhat longer than most.
        typical = Recipe(problem.group(2 * average), Choice(Tiling(64, 64, 64, 2, 1), swap), gpu.target)
        for usual in dense.GENERATIONS[typical.main_loop].tilings(typical, exhaustive):
            yield from (choice_for(problem, tiling, swap) for tiling in _clusters(usual))


def choice_for(problem: RaggedProblem, tiling: Tiling, swap: bool) -> Choice:
    line = tiling.cluster_tile[problem.axis == "m" and swap]
    return Choice(tiling, swap, band=max(_BAND_ROWS // max(line, 128), 1))


def _clusters(tiling: Tiling) -> Iterator[Tiling]:
    """A cluster that lies along the ragged axis wastes more of each group's last tile."""
    shapes = (tiling.cluster_m, tiling.cluster_n), (tiling.cluster_n, tiling.cluster_m), (1, 1)
    for down, across in dict.fromkeys(shapes):
        yield dataclasses.replace(tiling, cluster_m=down, cluster_n=across)


def _candidate(recipe: Recipe, gpu: Gpu) -> Candidate:
    assert isinstance(recipe, RaggedRecipe)
    reason = f"{dense.summary(recipe)}; the ends are read on the device"
    estimate = PASS_MICROSECONDS + dense.microseconds(recipe, gpu)
    return Candidate(
        "tile", NAME, recipe.choice.knobs(), estimate, reason, functools.partial(build, recipe, gpu)
    )
