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
from gemmsmith.backends.tile.gemm.limits import problem_refusal
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.runtime.gpu import Gpu

NAME = "ragged"

_MOST_VARIANTS = 32
# Groups no longer than this on average may lie along the instruction's adjustable side. That is left to the
# tuner, since one group that outgrows its tile reads its weights again.
_SHORT_GROUP = 32
_BAND_ROWS = 2048
# Where each group brings its own weights from memory, clusters and teams that take turns ran slower than the
# dense product's model says.
_CLUSTER_COST, _PING_PONG_COST = 1.03, 1.03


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


def _ranked(problem: RaggedProblem, gpu: Gpu, exhaustive: bool) -> list[RaggedRecipe]:
    recipes = (
        dense.fitted(RaggedRecipe(problem, choice, gpu.target))
        for choice in _choices(problem, gpu, exhaustive)
    )
    able = (recipe for recipe in recipes if dense.refusal(recipe) is None)
    return sorted(able, key=lambda recipe: _microseconds(recipe, gpu))


def _choices(problem: RaggedProblem, gpu: Gpu, exhaustive: bool) -> Iterator[Choice]:
    by_columns = problem.out.is_by_columns
    average = ceildiv(problem.length, problem.groups)
    is_short = exhaustive and problem.axis == "m" and average <= _SHORT_GROUP
    for swap in (by_columns, not by_columns)[: 1 + is_short]:
        # The tilings are those for one group that is somewhat longer than most.
        typical = Recipe(problem.group(2 * average), Choice(Tiling(64, 64, 64, 2, 1), swap), gpu.target)
        for usual in dense.GENERATIONS[typical.main_loop].tilings(typical, exhaustive):
            yield from (choice_for(problem, tiling, swap, gpu) for tiling in _clusters(usual))


def choice_for(problem: RaggedProblem, tiling: Tiling, swap: bool, gpu: Gpu) -> Choice:
    line, across = tiling.cluster_tile[:: -1 if problem.axis == "m" and swap else 1]
    band = max(_BAND_ROWS // max(line, 128), 1)
    if problem.axis == "m":
        # A band of whole waves, so that the tiles which share a group's weights run at the same time.
        lines_at_once = gpu.multiprocessors / (tiling.cluster_size * ceildiv(problem.n, across))
        band = max(int(lines_at_once * max(round(band / lines_at_once), 1)), 1)
    return Choice(tiling, swap, band=band)


def _microseconds(recipe: RaggedRecipe, gpu: Gpu) -> float:
    time, tiling = dense.microseconds(recipe, gpu), recipe.choice.tiling
    if recipe.ragged.axis != "k" and recipe.main_loop == "wgmma":
        time *= (_CLUSTER_COST if tiling.cluster_size > 1 else 1) * (
            _PING_PONG_COST if tiling.ping_pong else 1
        )
    return PASS_MICROSECONDS + time


def _clusters(tiling: Tiling) -> Iterator[Tiling]:
    """A cluster that lies along the ragged axis wastes more of each group's last tile."""
    shapes = (tiling.cluster_m, tiling.cluster_n), (tiling.cluster_n, tiling.cluster_m), (1, 1)
    for down, across in dict.fromkeys(shapes):
        yield dataclasses.replace(tiling, cluster_m=down, cluster_n=across)


def _candidate(recipe: RaggedRecipe, gpu: Gpu) -> Candidate:
    reason = f"{dense.summary(recipe)}; the ends are read on the device"
    estimate = _microseconds(recipe, gpu)
    return Candidate(
        "tile", NAME, recipe.choice.knobs(), estimate, reason, functools.partial(build, recipe, gpu)
    )
