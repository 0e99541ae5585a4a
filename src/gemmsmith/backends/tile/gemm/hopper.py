"""The tilings of the wgmma main loop: which are valid, which are tried, and how long they take."""

from __future__ import annotations

import dataclasses
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any

from gemmsmith.backends.tile.gemm import epilogue_costs
from gemmsmith.backends.tile.gemm.hopper_costs import estimate
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.kernels.gemm.spec import Tiling

MOST_STAGES = 16
# The sums that one thread can hold without spilling, by the number of teams.
_MOST_SUMS = {1: 208, 2: 208, 3: 96}
_MOST_PROMOTED = {1: 192, 2: 208, 3: 128}
# The tiles along N that give nearly every multiprocessor one.
_WAVE = 128
_STEP_BYTES = 128
# The rows of a tile, its teams, and whether they take turns.
_TEAMS = ((64, 1, False), (128, 2, False), (128, 2, True), (192, 3, False), (256, 2, False))
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))


def refusal(recipe: Recipe) -> str | None:
    tiling = recipe.choice.tiling
    if tiling.num_consumers not in _MOST_SUMS or tiling.block_m % (
        64 if tiling.ping_pong else 64 * tiling.num_consumers
    ):
        return "each of one to three teams takes a multiple of 64 rows"
    if tiling.block_n % 8 or tiling.block_n > 256 or tiling.block_k not in (32, 64, 128, 256):
        return "a tile has a multiple of 8 columns up to 256, and a step is 32, 64, 128 or 256 long"
    if recipe.problem.accumulator.is_integer and tiling.block_n % 16:
        return "a tile of integers has a multiple of 16 columns"
    out_bytes = recipe.epilogue.out.dtype.itemsize
    if tiling.defer_store and (recipe.route == "direct" or out_bytes > 2):
        return "only narrow results that pass through shared memory can be deferred"
    words = tiling.consumer_rows * (
        tiling.block_n * (4 + tiling.defer_store * out_bytes) // 4 + recipe.promotion_words
    )
    if words > 128 * (_MOST_PROMOTED if recipe.is_promoted else _MOST_SUMS)[tiling.num_consumers]:
        return "its sums do not fit in registers"
    if tiling.cluster_size not in (1, 2, 4) or (tiling.ping_pong and tiling.num_consumers < 2):
        return "a cluster has 1, 2 or 4 blocks, and taking turns needs two teams"
    a_rows = tiling.block_m if recipe.a.k_major else tiling.block_k
    b_rows = tiling.block_n if recipe.b.k_major else tiling.block_k
    if a_rows % (8 * tiling.cluster_n) or b_rows % (8 * tiling.cluster_m):
        return "a tile cannot be shared out among the cluster in whole groups of 8 rows"
    return None


def tilings(recipe: Recipe, exhaustive: bool) -> Iterator[Tiling]:
    """`recipe` gives the problem and its orientation. `stages` is an upper bound."""
    return _all_tilings(recipe) if exhaustive else _usual_tilings(recipe)


def _widths(recipe: Recipe) -> tuple[int, ...]:
    """Rows of an MN-major tile that are not whole panels of 128 bytes load at half speed."""
    return (8, *range(16, 257, 16)) if recipe.b.k_major else (16, 32, 64, 128, 192, 256)


def _usual_tilings(recipe: Recipe) -> Iterator[Tiling]:
    """A short ladder whose widths depend on N alone, so that a stream of new Ms needs few kernels."""
    n, widths = recipe.problem.n, _widths(recipe)

    def covering(columns: int) -> int:
        return widths[min(bisect_left(widths, columns), len(widths) - 1)]

    def even(limit: int) -> int:
        """The narrowest tile that covers N in as few tiles as the widest one within the limit."""
        return covering(ceildiv(n, ceildiv(n, widths[bisect_right(widths, limit) - 1])))

    def tiling(block_m: int, block_n: int, teams: int, **more: Any) -> Tiling:
        return Tiling(block_m, block_n, _STEP_BYTES // recipe.item, MOST_STAGES, teams, **more)

    if n <= 32:
        yield tiling(64, covering(max(n, 16)), 1)
        return
    yield tiling(64, covering(max(ceildiv(n, _WAVE), 32)), 1)
    yield tiling(64, max(even(64), covering(ceildiv(2 * n, _WAVE))), 1, cluster_m=2)
    yield tiling(64, even(128), 1)
    if recipe.is_promoted:
        for limit, cluster_m in ((128, 1), (192, 2)):
            yield tiling(128, even(limit), 2, cluster_m=cluster_m)
        yield tiling(192, even(128), 3, cluster_n=2)
        return
    sums = _MOST_SUMS[2] - epilogue_costs.registers(recipe)
    steps = ceildiv(recipe.problem.k * recipe.item, _STEP_BYTES)
    if steps <= 2 and even(256) == 256 and sums == _MOST_SUMS[2]:
        # Writing is most of the work. Memory takes long rows faster, and blocks that load little ahead.
        yield Tiling(64, 256, _STEP_BYTES // recipe.item, steps + 1, 2, ping_pong=True, store_buffers=4)
    else:
        for limit, cluster_m in ((min(sums, 128), 1), (sums, 2)):
            yield tiling(128, even(limit), 2, ping_pong=True, cluster_m=cluster_m)
    for defer in (True, False) if sums >= 192 else (False,):
        yield tiling(128, even(256), 2, cluster_m=2, defer_store=defer)


def _all_tilings(recipe: Recipe) -> Iterator[Tiling]:
    widths = _widths(recipe)
    for (block_m, teams, ping_pong), block_n, cluster in itertools.product(_TEAMS, widths, _CLUSTERS):
        tiling = Tiling(block_m, block_n, _STEP_BYTES // recipe.item, MOST_STAGES, teams, ping_pong, *cluster)
        yield tiling
        if teams > 1 and block_n >= 96 and not ping_pong:
            yield dataclasses.replace(tiling, defer_store=True)
        if block_m + block_n <= 128:
            yield dataclasses.replace(tiling, block_k=2 * tiling.block_k)


def resident_blocks(recipe: Recipe, multiprocessors: int) -> int:
    # A cluster stays inside a group of 16 or 18 multiprocessors.
    size = recipe.choice.tiling.cluster_size
    usable = multiprocessors if size <= 2 or multiprocessors < 64 else multiprocessors * 10 // 11
    return max(usable // size, 1) * size


def microseconds(recipe: Recipe, multiprocessors: int) -> float:
    return estimate(recipe, multiprocessors, resident_blocks(recipe, multiprocessors))
