"""Offers split products to dispatch: the schemes that the mode permits, ranked by their estimates."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TypeVar

from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Refusal
from gemmsmith.backends.tile.gemm import patterns
from gemmsmith.backends.tile.gemm.knobs import Choice, parse
from gemmsmith.backends.tile.gemm.limits import problem_refusal as pieces_refusal
from gemmsmith.backends.tile.gemm.offers import GENERATIONS
from gemmsmith.backends.tile.plain import needs_short_sums
from gemmsmith.backends.tile.split import tilings
from gemmsmith.backends.tile.split.plan import SplitPlan
from gemmsmith.backends.tile.split.recipe import PieceRecipe
from gemmsmith.backends.tile.split.splitting import Splitting
from gemmsmith.core.integers import round_up
from gemmsmith.core.precision import SCHEMES, TYPES_WITH_MODES, Scheme, permits
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

NAME = "split"

R = TypeVar("R", bound=PieceRecipe)

# Their tensor cores are too slow, beside their float32 units, for six products to beat one.
_CONSUMER_TARGETS = ("sm_86", "sm_89", "sm_120")
_SCRATCH_ALLOWANCE = 64 << 20
_SHORTEST_PART = 256
# For parts that take several waves: their least K, their greatest number, and the share of blocks kept busy.
_SHORTEST_WAVE, _MOST_WAVE_PARTS, _FULL_ENOUGH = 1024, 8, 0.9
_MOST_VARIANTS = 16
# For a small result cuBLAS cuts K into many parts, which leaves it little error. Staying below that takes
# frequent compensation, which costs up to 15% more time.
_FEW_RESULTS, _FOLD_OFTEN, _FOLD_SELDOM = 1 << 21, 2, 16


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    reason = _untuned_refusal(problem, gpu)
    if reason is None and (recipes := _ranked(problem, gpu)):
        return _candidate(recipes[0], gpu)
    if reason is None:
        *_, loosest = (scheme for scheme in SCHEMES.values() if permits(problem.precision, scheme.mode))
        reason = _splitting_refusal(Splitting(problem, loosest, swap=False), gpu)
    return Refusal("tile", NAME, reason or "no tiling fits")


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    recipe = problem_refusal(problem) or parsed(PieceRecipe, problem, gpu, knobs)
    if isinstance(recipe, str):
        return Refusal("tile", NAME, recipe)
    reason = _splitting_refusal(recipe.splitting, gpu) or refusal(recipe)
    return _candidate(recipe, gpu) if reason is None else Refusal("tile", NAME, reason)


def parsed(kind: type[R], problem: Problem, gpu: Gpu, knobs: Knobs) -> R | str:
    """The recipe, which may yet be refused, or what is wrong with the knobs."""
    choice = parse({name: knobs[name] for name in knobs if name not in ("scheme", "fold")})
    if isinstance(choice, str):
        return choice
    if (scheme := SCHEMES.get(str(knobs.get("scheme")))) is None:
        return f"its knob 'scheme' is one of {', '.join(SCHEMES)}"
    if type(fold := knobs.get("fold")) is not int or fold not in (_FOLD_OFTEN, _FOLD_SELDOM):
        return f"its knob 'fold' is {_FOLD_OFTEN} or {_FOLD_SELDOM}"
    return kind.of(Splitting(problem, scheme, choice.swap), choice, gpu.target, fold).fitted(
        choice.tiling.num_stages
    )


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    recipes = [] if _untuned_refusal(problem, gpu) else _ranked(problem, gpu)
    return [recipe.knobs() for recipe in recipes[:_MOST_VARIANTS]]


def _untuned_refusal(problem: Problem, gpu: Gpu) -> str | None:
    """`restore` does not ask, so that a large product's panels may be small."""
    reason = problem_refusal(problem)
    if reason is None and needs_short_sums(problem, gpu):
        return "for so small a product, a native sum in short parts is the more accurate"
    return reason


def problem_refusal(problem: Problem) -> str | None:
    if problem.product not in TYPES_WITH_MODES:
        return f"it splits float32 and complex64, not {problem.product}"
    if problem.precision == "native":
        return 'precision="native" rules out tensor cores'
    if problem.batch_invariant:
        return "whether splitting pays depends on M, so batch_invariant=True stays native"
    if len({operand.dtype.is_complex for operand in (problem.a, problem.b, problem.out)}) > 1:
        return "a, b and the result are not all real or all complex"
    if problem.block_scales:
        return "it takes no block scales"
    if problem.k == 0:
        return "there is nothing to multiply"
    if 0 in (*problem.a.strides[-2:], *problem.b.strides[-2:]):
        return "an operand repeats a row or column, which its pieces would have to expand"
    return None


def _splitting_refusal(splitting: Splitting, gpu: Gpu) -> str | None:
    return scheme_refusal(splitting, gpu) or pieces_refusal(splitting.real)


def scheme_refusal(splitting: Splitting, gpu: Gpu) -> str | None:
    problem, scheme = splitting.given, splitting.scheme
    if not permits(problem.precision, scheme.mode):
        return f"{scheme.name} keeps too few bits for precision={problem.precision!r}"
    if scheme.mode == "full" and gpu.target.name in _CONSUMER_TARGETS:
        return f"six products are no faster than native float32 on {gpu.target.name}"
    if problem.k < scheme.shortest:
        return f"below K = {scheme.shortest} the native sum can be the more accurate"
    if splitting.offsets.end > 2 * problem.bytes_moved + _SCRATCH_ALLOWANCE:
        return "the pieces would take more than twice the memory of the operands and the result"
    return None


def refusal(recipe: PieceRecipe) -> str | None:
    if reason := tilings.refusal(recipe) or GENERATIONS[recipe.main_loop].refusal(recipe):
        return reason
    if recipe.fallback is not None and (reason := refusal(recipe.fallback)):
        return f"for its fallback, {reason}"
    most = min(recipe.most_stages, tilings.MOST_STAGES)
    return None if 2 <= recipe.choice.tiling.num_stages <= most else f"it takes from 2 to {most} such stages"


def _ranked(problem: Problem, gpu: Gpu) -> list[PieceRecipe]:
    by_columns = problem.out.is_by_columns
    # The pieces of a complex `b` are twice the size of an `a`'s, so the other way round may be better.
    swaps = (by_columns, not by_columns) if problem.product.is_complex else (by_columns,)
    splittings = (Splitting(problem, scheme, swap) for scheme in SCHEMES.values() for swap in swaps)
    recipes = (
        recipe
        for splitting in splittings
        if _splitting_refusal(splitting, gpu) is None
        for recipe in _recipes(splitting, gpu)
        if refusal(recipe) is None
    )
    return sorted(recipes, key=lambda recipe: tilings.microseconds(recipe, gpu))


def usual_fold(problem: Problem) -> int:
    return _FOLD_OFTEN if problem.m * problem.n < _FEW_RESULTS else _FOLD_SELDOM


def _recipes(splitting: Splitting, gpu: Gpu) -> Iterator[PieceRecipe]:
    tried = list(tilings.worth_trying(splitting.scheme, gpu.target.tensor_core))
    first = PieceRecipe.of(splitting, Choice(tried[0]), gpu.target, usual_fold(splitting.given))
    wholes = [first.with_choice(tiling=tiling, band=16 // tiling.cluster_m) for tiling in tried]
    # A narrower tile that fills the waves by itself is faster than parts, which have to be added up.
    wastes_a_wave = not any(_fills_waves(x, 1, gpu) for x in wholes if x.choice.tiling.num_consumers > 1)
    for whole, tiling in zip(wholes, tried, strict=True):
        fill = gpu.multiprocessors // (tiling.cluster_size * whole.cluster_tiles)
        one_wave = max(min(fill, splitting.real.k // _SHORTEST_PART), 1)
        # Narrow tiles lose more to such parts than the full wave gains them.
        is_widest = tiling.block_n == tried[0].block_n and tiling.num_consumers > 1
        full_waves = _parts_for_full_waves(whole, gpu) if wastes_a_wave and is_widest else 1
        for parts in dict.fromkeys((1, one_wave, full_waves)):
            yield whole.with_choice(parts=parts).fitted(tiling.num_stages)


def _fills_waves(whole: PieceRecipe, parts: int, gpu: Gpu) -> bool:
    resident = max(gpu.multiprocessors // whole.choice.tiling.cluster_size, 1)
    tiles = parts * whole.cluster_tiles
    return tiles >= _FULL_ENOUGH * round_up(tiles, resident)


def _parts_for_full_waves(whole: PieceRecipe, gpu: Gpu) -> int:
    """The fewest parts of K with which hardly any block is idle in the last wave, or else 1.

    A weight's gradient has few tiles and a long K, and 144 tiles would take 132 blocks two whole waves.
    """
    problem, splitting = whole.problem, whole.splitting
    if problem.pattern:
        return 1
    room = 2 * splitting.given.bytes_moved + _SCRATCH_ALLOWANCE - splitting.offsets.end
    part_bytes = whole.sum_type.itemsize * problem.batch_count * problem.m * problem.n
    most = min(problem.k // _SHORTEST_WAVE, room // part_bytes, _MOST_WAVE_PARTS)
    return next((parts for parts in range(1, most + 1) if _fills_waves(whole, parts, gpu)), 1)


def _candidate(recipe: PieceRecipe, gpu: Gpu) -> Candidate:
    estimate, build = tilings.microseconds(recipe, gpu), functools.partial(SplitPlan, recipe, gpu)
    return Candidate(
        "tile", NAME, recipe.knobs(), estimate, summary(recipe), build, recipe.splitting.scheme.name
    )


def summary(recipe: PieceRecipe) -> str:
    scheme, tiling = recipe.splitting.scheme, recipe.choice.tiling
    cut = f", K cut into {recipe.parts} parts" if recipe.parts > 1 else ""
    return (
        f"{_describe(scheme)} by {recipe.main_loop} on {tiling.block_m}x{tiling.block_n} tiles, "
        f"moved to a rounded sum every {scheme.run} of K{patterns.describe(recipe.pattern)}{cut}"
    )


def _describe(scheme: Scheme) -> str:
    if scheme.pieces == 1:
        return f"inputs rounded to {'scaled ' * scheme.is_scaled}{scheme.dtype} and multiplied"
    return f"{len(scheme.products)} products of {scheme.pieces} {scheme.dtype} pieces"
