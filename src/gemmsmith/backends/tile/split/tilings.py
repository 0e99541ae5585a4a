"""The tilings of a split product: which are valid, which are tried, and how long they take."""

from __future__ import annotations

from collections.abc import Iterator

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.split.recipe import PieceRecipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.kernels.slices.spec import BLOCK
from gemmsmith.runtime.gpu import Gpu

MOST_STAGES = 8

# The rows and columns of a tile, its teams, and the blocks along M in a cluster.
_SHAPES: dict[MainLoop, tuple[tuple[int, int, int, int], ...]] = {
    "mma": ((128, 128, 2, 1), (128, 64, 2, 1), (64, 64, 1, 1), (64, 32, 1, 1)),
    "wgmma": (
        (128, 128, 2, 1),
        (128, 128, 2, 2),
        (128, 64, 2, 1),
        (64, 128, 1, 1),
        (64, 64, 1, 1),
    ),
    "tcgen05": ((128, 128, 2, 2), (128, 128, 2, 1), (128, 64, 2, 2), (128, 64, 1, 1)),
}
# The sums that a thread has registers for: the total, a partial one, and with several pieces one more.
_MOST_SUMS: dict[MainLoop, int] = {"mma": 128, "wgmma": 192, "tcgen05": 192}
# One multiprocessor's multiply-adds in a microsecond, measured with wgmma on 128x128 tiles. The fewer
# products a step has, the more its loads and additions count.
_MULTIPLY_ADDS = {"bf16x6": 2.95e6, "f16x3": 2.35e6, "f16": 1.75e6, "bf16": 2.45e6}
# The other main loops' speeds beside that, from data sheets.
_RELATIVE_SPEED: dict[MainLoop, float] = {"mma": 0.45, "wgmma": 1.0, "tcgen05": 2.0}
# In microseconds: what each launch adds, and what a tile spends outside its loop.
_LAUNCH, _TILE = 1.3, 1.5
# Two that judge the bands, and three that return at once unless a band was left.
_FALLBACK_LAUNCHES = 5


def refusal(recipe: PieceRecipe) -> str | None:
    scheme, tiling = recipe.splitting.scheme, recipe.choice.tiling
    if tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        return "one or two teams work on a tile together, and write it at once"
    if tiling.cluster_size > 2:
        return "a cluster has one or two blocks"
    if tiling.block_k < 32 or scheme.run % tiling.block_k:
        return f"a step is at least 32 long, and divides the {scheme.run} that {scheme.name} sums at a time"
    if scheme.is_scaled and (BLOCK % tiling.block_m or BLOCK % tiling.block_n):
        return f"a tile's sides divide the {BLOCK} that share a scale"
    fragments = 3 if scheme.pieces > 1 else 2
    if (
        fragments * tiling.block_m * tiling.block_n
        > 128 * tiling.num_consumers * _MOST_SUMS[recipe.main_loop]
    ):
        return "its sums do not fit in registers"
    return None


def worth_trying(scheme: Scheme, main_loop: MainLoop) -> Iterator[Tiling]:
    """`stages` is an upper bound."""
    block_k = 32 if main_loop == "mma" else min(scheme.run, 64)
    stages = 4 if main_loop == "mma" else MOST_STAGES
    for block_m, block_n, teams, cluster_m in _SHAPES[main_loop]:
        yield Tiling(block_m, block_n, block_k, stages, teams, cluster_m=cluster_m, store_buffers=1)


def microseconds(recipe: PieceRecipe, gpu: Gpu) -> float:
    splitting, tiling, scheme = recipe.splitting, recipe.choice.tiling, recipe.splitting.scheme
    # A narrow tile waits for shared memory, and a lone team for its own additions.
    columns = (16 + 0.875 * tiling.block_n) * (1.35 if tiling.num_consumers == 1 else 1)
    work = len(scheme.products) * tiling.block_m * columns * tiling.block_k
    step = work / (_MULTIPLY_ADDS[scheme.name] * _RELATIVE_SPEED[recipe.main_loop])
    waves = ceildiv(recipe.cluster_tiles, max(gpu.multiprocessors // tiling.cluster_size, 1))
    product = waves * (recipe.part_steps * step + _TILE)
    product += roofline.tensor_delay(len(scheme.products) * splitting.given.flops, 2, gpu)
    product *= recipe.time_share(gpu.multiprocessors)
    passes = [side.pieces[1] * (1 + 2 / scheme.pieces) for side in splitting.sides]
    passes += [2 * recipe.partial[2], 2 * splitting.sums[1] if splitting.sums else 0]
    launches = 1 + _FALLBACK_LAUNCHES * scheme.is_scaled
    return (
        launches * _LAUNCH
        + product
        + sum(_LAUNCH + roofline.memory_microseconds(size, gpu) for size in passes if size)
    )
