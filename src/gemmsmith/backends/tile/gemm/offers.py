"""Offers the tensor-core product to dispatch: lists choices, filters them, and ranks them by estimate."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Protocol, TypeVar

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile.gemm import ampere, blackwell, halves, hopper, patterns
from gemmsmith.backends.tile.gemm.knobs import Choice, parse
from gemmsmith.backends.tile.gemm.limits import problem_refusal
from gemmsmith.backends.tile.gemm.plan import build
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.problem import SCALE_BLOCK, Problem
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.runtime.gpu import Gpu

NAME = "gemm"

_MOST_VARIANTS = 48
_ENOUGH_STAGES = 5
# Microseconds: the gap between kernels that may start early, and the wait for DRAM's first answer.
_GAP = 1.5
_FIRST_BYTE = 1.0
# A part shorter than this spends more on its partial sums than on multiplying.
_SHORTEST_PART = 256

_Recipe = TypeVar("_Recipe", bound=Recipe)


class Generation(Protocol):
    """A module that knows one main loop."""

    def refusal(self, recipe: Recipe) -> str | None: ...

    def tilings(self, recipe: Recipe, exhaustive: bool) -> Iterator[Tiling]:
        """Those to choose among for the recipe's problem, with `stages` as an upper bound."""

    def resident_blocks(self, recipe: Recipe, multiprocessors: int) -> int: ...

    def microseconds(self, recipe: Recipe, multiprocessors: int) -> float:
        """The product's own kernel, if memory were no limit."""


GENERATIONS: dict[MainLoop, Generation] = {"mma": ampere, "wgmma": hopper, "tcgen05": blackwell}


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    if (reason := problem_refusal(problem)) is not None:
        return Refusal("tile", NAME, reason)
    recipes = _ranked(problem, gpu, exhaustive=False)
    return _candidate(recipes[0], gpu) if recipes else Refusal("tile", NAME, halves.NEEDS)


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    choice = problem_refusal(problem) or parse(knobs)
    if isinstance(choice, str):
        return Refusal("tile", NAME, choice)
    recipe = restored(Recipe(problem, choice, gpu.target))
    reason = refusal(recipe)
    return _candidate(recipe, gpu) if reason is None else Refusal("tile", NAME, reason)


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    if problem_refusal(problem) is not None:
        return []
    recipes = [*_ranked(problem, gpu, exhaustive=False)[:1], *_ranked(problem, gpu, exhaustive=True)]
    return [choice.knobs() for choice in dict.fromkeys(recipe.choice for recipe in recipes)][:_MOST_VARIANTS]


def refusal(recipe: Recipe) -> str | None:
    if recipe.given.batch_invariant and recipe.choice.parts > 1:
        return "cutting K would make a row's bits depend on the size of the batch"
    if not halves.can_read(recipe):
        return halves.NEEDS
    if (reason := _promotion_refusal(recipe) or GENERATIONS[recipe.main_loop].refusal(recipe)) is not None:
        return reason
    if not 2 <= recipe.choice.tiling.num_stages <= min(recipe.most_stages, 32):
        return f"it takes from 2 to {min(recipe.most_stages, 32)} such stages"
    return None


def _promotion_refusal(recipe: Recipe) -> str | None:
    tiling = recipe.choice.tiling
    if recipe.is_promoted and (SCALE_BLOCK % tiling.block_k or tiling.defer_store):
        return f"promoted sums take steps that divide {SCALE_BLOCK}, and are not deferred"
    if recipe.is_promoted and recipe.parts > 1 and recipe.part_steps * tiling.block_k % SCALE_BLOCK:
        return f"promoted sums are cut only at multiples of {SCALE_BLOCK}"
    return None


def _ranked(problem: Problem, gpu: Gpu, exhaustive: bool) -> list[Recipe]:
    recipes = (recipe for recipe in _recipes(problem, gpu, exhaustive) if refusal(recipe) is None)
    return sorted(recipes, key=lambda recipe: microseconds(recipe, gpu))


def _recipes(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Recipe]:
    by_columns = abs(problem.out.row_stride) < abs(problem.out.column_stride)
    is_thin = (problem.n if by_columns else problem.m) <= (128 if exhaustive else 32)
    for swap in (by_columns, not by_columns)[: 1 + is_thin]:
        oriented = Recipe(problem, Choice(Tiling(64, 64, 64, 2, 1), swap), gpu.target)
        generation = GENERATIONS[oriented.main_loop]
        for tiling in generation.tilings(oriented, exhaustive):
            whole = oriented.with_choice(tiling=tiling, band=max(16 // tiling.cluster_m, 1))
            fill = generation.resident_blocks(whole, gpu.multiprocessors) // tiling.cluster_size
            parts = min(fill // whole.cluster_tiles, problem.k // _SHORTEST_PART)
            yield fitted(whole)
            if parts > 1:
                yield fitted(whole.with_choice(parts=parts))


def fitted(recipe: _Recipe) -> _Recipe:
    """With the stages that fit. A short ring takes room from the results' buffers."""
    tiling, enough = recipe.choice.tiling, min(_ENOUGH_STAGES, recipe.steps + 1)
    stages = {}
    for buffers in range(tiling.store_buffers, 0, -1):
        stages[buffers] = min(tiling.num_stages, recipe.stages_within(recipe.target.shared_limit, buffers))
        if stages[buffers] >= enough:
            break
    buffers = max(stages, key=stages.__getitem__)
    return recipe.with_tiling(store_buffers=buffers, num_stages=stages[buffers])


def restored(recipe: _Recipe) -> _Recipe:
    """Stages change no bit, so knobs from another shape get as many of theirs as fit this one."""
    return recipe if recipe.choice.tiling.num_stages <= recipe.most_stages else fitted(recipe)


def microseconds(recipe: Recipe, gpu: Gpu) -> float:
    generation = GENERATIONS[recipe.main_loop]
    product = generation.microseconds(recipe, gpu.multiprocessors)
    product += roofline.tensor_delay(recipe.problem.flops, recipe.item, gpu)
    product *= recipe.time_share(generation.resident_blocks(recipe, gpu.multiprocessors))
    memory = _FIRST_BYTE + roofline.memory_microseconds(recipe.bytes_moved, gpu)
    passes = [2 * recipe.a.scratch_bytes, 2 * recipe.b.scratch_bytes, recipe.parts > 1 and recipe.partial[2]]
    extra = sum(_GAP + roofline.memory_microseconds(size, gpu) for size in passes if size)
    return _GAP + roofline.slowest(product, memory) + extra


def summary(recipe: Recipe) -> str:
    tiling, names = recipe.choice.tiling, "ba" if recipe.choice.swap else "ab"
    reason = f"{recipe.main_loop} on {tiling.block_m}x{tiling.block_n} tiles"
    if recipe.choice.swap:
        reason += " of the transposed product"
    reason += patterns.describe(recipe.pattern)
    if recipe.parts > 1:
        reason += f", K cut into {recipe.parts} parts"
    copied = sorted(name for name, side in zip(names, (recipe.a, recipe.b), strict=True) if side.needs_copy)
    return reason + (f"; copies {' and '.join(copied)} into aligned rows" if copied else "; no copies")


def _candidate(recipe: Recipe, gpu: Gpu) -> Candidate:
    reason, estimate = summary(recipe), microseconds(recipe, gpu)
    return Candidate(
        "tile", NAME, recipe.choice.knobs(), estimate, reason, functools.partial(build, recipe, gpu)
    )
