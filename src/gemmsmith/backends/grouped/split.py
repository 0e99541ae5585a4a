"""Offers a ragged float32 product in bfloat16 pieces, on the shared main loops."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from gemmsmith.backends.grouped import plain, tensor_cores
from gemmsmith.backends.grouped.layout import PASS_MICROSECONDS
from gemmsmith.backends.grouped.plan import Copy, Multiply, RaggedPlan
from gemmsmith.backends.grouped.recipe import RaggedRecipe, as_ragged
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import finishing
from gemmsmith.backends.tile.split import offers as dense
from gemmsmith.backends.tile.split import tilings
from gemmsmith.backends.tile.split.plan import splitting_pass
from gemmsmith.backends.tile.split.recipe import PieceRecipe
from gemmsmith.backends.tile.split.splitting import Splitting
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import FULL_SCHEME, SCHEMES
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.core.view import View
from gemmsmith.runtime.gpu import Gpu

NAME = "ragged split"

# The tile of the plain kernel, which takes the groups that are too short to split.
_SHORT_WIDTH = 128


@dataclass(frozen=True, kw_only=True)
class _Recipe(PieceRecipe, RaggedRecipe):
    @property
    def whole(self) -> RaggedProblem:
        """The product of the inputs, where `ragged` is that of their pieces."""
        return as_ragged(self.splitting.given)

    @property
    def shortest(self) -> int:
        return self.splitting.scheme.shortest

    @property
    def leaves_short_groups(self) -> bool:
        return self.ragged.axis == "k" and self.splitting.scheme.shortest > 0


def candidate(problem: RaggedProblem, gpu: Gpu) -> Offer:
    reason = _problem_refusal(problem)
    if reason is None and (recipes := _ranked(problem, gpu)):
        return _candidate(recipes[0], gpu)
    reason = reason or _splitting_refusal(Splitting(problem, FULL_SCHEME, swap=False), gpu)
    return Refusal("tile", NAME, reason or "no tiling fits")


def restore(problem: RaggedProblem, gpu: Gpu, knobs: Knobs) -> Offer:
    recipe = _problem_refusal(problem) or dense.parsed(_Recipe, problem, gpu, knobs)
    if isinstance(recipe, str):
        return Refusal("tile", NAME, recipe)
    if recipe.splitting.swap or recipe.choice.parts > 1:
        return Refusal("tile", NAME, "it neither transposes the product nor cuts K")
    reason = _splitting_refusal(recipe.splitting, gpu) or dense.refusal(recipe)
    return _candidate(recipe, gpu) if reason is None else Refusal("tile", NAME, reason)


def variants(problem: RaggedProblem, gpu: Gpu) -> list[Knobs]:
    return [] if _problem_refusal(problem) else [recipe.knobs() for recipe in _ranked(problem, gpu)]


def _problem_refusal(problem: RaggedProblem) -> str | None:
    return dense.problem_refusal(problem) or (
        "it takes real products" if problem.product.is_complex else None
    )


def _splitting_refusal(splitting: Splitting, gpu: Gpu) -> str | None:
    if splitting.scheme.is_scaled:
        return f"{splitting.scheme.name} has a scale for each block of rows, which groups would cut"
    return dense.scheme_refusal(splitting, gpu) or tensor_cores.refusal(as_ragged(splitting.real))


def _ranked(problem: RaggedProblem, gpu: Gpu) -> list[_Recipe]:
    splittings, fold = (
        (Splitting(problem, x, swap=False) for x in SCHEMES.values()),
        dense.usual_fold(problem),
    )
    recipes = (
        _Recipe.of(splitting, tensor_cores.choice_for(problem, tiling, False, gpu), gpu.target, fold).fitted(
            tiling.num_stages
        )
        for splitting in splittings
        if _splitting_refusal(splitting, gpu) is None
        for tiling in tilings.worth_trying(splitting.scheme, gpu.target.tensor_core)
    )
    able = (recipe for recipe in recipes if dense.refusal(recipe) is None)
    return sorted(able, key=lambda recipe: _microseconds(recipe, gpu))


def _microseconds(recipe: _Recipe, gpu: Gpu) -> float:
    time = tilings.microseconds(recipe, gpu)
    if not recipe.leaves_short_groups:
        return PASS_MICROSECONDS + time
    # The share of the rows that lie in short groups, if the sizes spread evenly up to twice their mean.
    problem = recipe.whole
    short = min(recipe.splitting.scheme.shortest / (2 * ceildiv(problem.length, problem.groups)), 1) ** 2
    return PASS_MICROSECONDS + time + short * plain.microseconds(problem, gpu, _SHORT_WIDTH)


def _candidate(recipe: _Recipe, gpu: Gpu) -> Candidate:
    scheme, reason = recipe.splitting.scheme, dense.summary(recipe)
    if recipe.leaves_short_groups:
        reason += f"; groups of under {scheme.shortest} rows are summed natively"
    build = functools.partial(_build, recipe, gpu)
    return Candidate("tile", NAME, recipe.knobs(), _microseconds(recipe, gpu), reason, build, scheme.name)


def _build(recipe: _Recipe, gpu: Gpu) -> Plan:
    splitting, tables, copies = recipe.splitting, recipe.tables, []
    sources: dict[str, View] = {}
    pieces: dict[str, View] = {}
    for factor, (name, side) in enumerate((("a", splitting.a), ("b", splitting.b))):
        copies.append(Copy(splitting_pass(side, gpu), factor, side.scratch_bytes))
        sources[f"{name}_source"], pieces[name] = side.source_view(gpu.device), side.pieces_view(gpu.device)
        if recipe.ragged.axis == "k":
            pieces[name] = recipe.windows(pieces[name])
    function = load(gpu, "gemm.kernel", recipe.split_config)
    fixed = recipe.grid(function) | recipe.guard_arguments
    launch = finishing(function, recipe.problem, tables.views() | sources | pieces, loose=False, **fixed)
    multiplies = [Multiply(launch, (0, 1, 2, 3))]
    if recipe.leaves_short_groups:
        short = plain.prepare(recipe.whole, tables, gpu, _SHORT_WIDTH, below=splitting.scheme.shortest)
        multiplies.append(Multiply(short))
    return RaggedPlan(tables, gpu, multiplies, copies)
