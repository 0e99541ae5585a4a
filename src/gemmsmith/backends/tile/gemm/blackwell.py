"""The tilings of the tcgen05 main loop: which are valid, which are tried, and how long they should take.

Nothing here has been timed. Tensor cores are as fast as a B200's data sheet says, and memory as Hopper's was.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile.gemm import epilogue_costs
from gemmsmith.backends.tile.gemm.hopper_costs import RATES
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.kernels.gemm.spec import Tiling

MOST_STAGES = 16
_MOST_WORDS = 192
_USUAL_WIDTHS = (16, 32, 64, 128, 192, 256)
# 2.25 dense 16-bit PFLOP/s over 148 multiprocessors, as instructions of 128 rows and one column.
_COLUMNS_PER_MICROSECOND = 2.25e9 / 148 / (2 * 128 * 16)
# 128 bytes a cycle, at the clock that the rate above implies.
_SHARED_BYTES_PER_MICROSECOND = 235e3


def refusal(recipe: Recipe) -> str | None:
    tiling = recipe.choice.tiling
    if tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        return "one or two warpgroups write together, while the next tile is multiplied"
    if tiling.cluster_m > 2 or tiling.cluster_n > 1:
        return "its only cluster is a pair of blocks along M"
    if tiling.block_m != 128 and (tiling.block_m != 64 or tiling.cluster_m == 2):
        return "a tile has 128 rows, or 64 outside a pair"
    if tiling.block_n % (unit := _column_unit(recipe) * tiling.cluster_m) or tiling.block_n > 256:
        return f"a tile has a multiple of {unit} columns up to 256"
    if tiling.block_k not in (32, 64, 128, 256):
        return "a step is 32, 64, 128 or 256 long"
    if recipe.is_promoted and 2 * tiling.block_n > _MOST_WORDS * tiling.num_consumers:
        return "its promoted sums do not fit in registers"
    return None


def tilings(recipe: Recipe, exhaustive: bool) -> Iterator[Tiling]:
    """`recipe` gives the problem and its orientation. `stages` is an upper bound."""
    depth = 128 // recipe.problem.a.dtype.itemsize
    widths = (16, *range(32, 257, 32)) if exhaustive else _USUAL_WIDTHS
    # One warpgroup would hold too many addresses of an unaligned input.
    usual_teams = (2,) if epilogue_costs.reads_unaligned(recipe) else (1, 2) if recipe.is_promoted else (1,)
    for (block_m, blocks), block_n in itertools.product(((128, 1), (128, 2), (64, 1)), widths):
        # Rows of an MN-major tile load best as whole panels of 128 bytes.
        if recipe.b.k_major or block_n // blocks % depth == 0 or (block_n < depth and blocks == 1):
            for teams in (1, 2) if exhaustive else usual_teams:
                yield Tiling(block_m, block_n, depth, MOST_STAGES, teams, cluster_m=blocks)


def resident_blocks(recipe: Recipe, multiprocessors: int) -> int:
    size = recipe.choice.tiling.cluster_size
    return max(multiprocessors // size, 1) * size


def microseconds(recipe: Recipe, multiprocessors: int) -> float:
    tiling = recipe.choice.tiling
    blocks = recipe.cluster_tiles * tiling.cluster_size
    resident = resident_blocks(recipe, multiprocessors)
    instructions = tiling.block_k * recipe.problem.a.dtype.itemsize // 32
    # An instruction of 64 rows takes as long as one of 128.
    multiply = max(
        instructions * tiling.block_n / _COLUMNS_PER_MICROSECOND,
        recipe.stage_bytes / _SHARED_BYTES_PER_MICROSECOND,
    )
    intake = min(RATES.multiprocessor_intake, RATES.l2_supply / min(blocks, resident))
    loop = recipe.part_steps * slowest(multiply, recipe.stage_bytes / intake)
    written = tiling.block_m * tiling.block_n * recipe.epilogue.out.dtype.itemsize
    write = RATES.tile_start + written / (RATES.tma_store if recipe.route == "tma" else RATES.thread_store)
    start = RATES.cluster_start * (tiling.cluster_size > 1)
    return start + loop + (ceildiv(blocks, resident) - 1) * slowest(loop, write) + write


def _column_unit(recipe: Recipe) -> int:
    """What one block's columns of B are a multiple of."""
    return 8 if recipe.b.k_major and not recipe.problem.b.dtype.is_integer else 16
