"""The tilings of the mma.sync main loop: which are valid, which are tried, and how long they take.

All of a block's warps wait at one barrier in each step, so two small blocks on a multiprocessor beat one
large one. The speeds are fitted to these instructions on a Hopper card.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile.gemm import epilogue_costs
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.kernels.gemm.spec import Tiling

MOST_STAGES = 4
_MOST_SUMS = 128
# The rows, columns and teams of a tile, and the bytes of a row that a step takes.
_USUAL = ((128, 128, 1, 64), (128, 256, 2, 128), (128, 256, 2, 64), (128, 64, 1, 128), (64, 64, 1, 128))
_NARROW = ((64, 32, 1, 128), (64, 16, 1, 128))
_OTHERS = ((128, 128, 1, 128), (256, 128, 2, 64), (64, 128, 1, 128), (64, 64, 1, 64), (64, 16, 1, 256))
# A multiprocessor has this much more shared memory than one block may ask for, and each block costs as much.
_RESERVED_BYTES = 1024
# A multiprocessor's registers for each thread of one warpgroup, and those that a thread needs beside its
# sums.
_REGISTERS, _OTHER_REGISTERS = 512, 110
_MOST_BLOCKS = 4

# In a microsecond: 16-bit multiply-adds, and bytes through shared memory and out to the result.
_MULTIPLY_ADDS, _LOADED_BYTES, _WRITTEN_BYTES = 3.5e6, 84e3, 15e3
# Microseconds in which a block leaves the multiprocessor to the others.
_IDLE_IN_A_STEP, _IDLE_IN_A_TILE = 0.15, 0.7
# What a load takes, and the other stages have to cover.
_LATENCY = 0.7


def refusal(recipe: Recipe) -> str | None:
    tiling = recipe.choice.tiling
    if tiling.cluster_size > 1 or tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        return "it has no clusters, and one or two warpgroups that work together"
    if tiling.block_m % 64 or tiling.block_n % 16 or tiling.block_k not in (32, 64, 128):
        return "a tile is a multiple of 64x16, and a step is 32, 64 or 128 long"
    if _sums(recipe) > _MOST_SUMS:
        return "its sums do not fit in registers"
    return None


def tilings(recipe: Recipe, exhaustive: bool) -> Iterator[Tiling]:
    """`recipe` gives the problem and its orientation. `stages` is an upper bound."""
    shapes = _USUAL + _NARROW * (exhaustive or recipe.problem.n <= 32) + _OTHERS * exhaustive
    for block_m, block_n, teams, row_bytes in shapes:
        block_k = max(row_bytes // recipe.item, 32)
        tiling = Tiling(block_m, block_n, block_k, MOST_STAGES, teams, store_buffers=1)
        if _is_crowded(recipe) and _sums(recipe.with_choice(tiling=tiling)) == _MOST_SUMS:
            tiling = dataclasses.replace(tiling, block_n=block_n * 3 // 4)
        tiled = recipe.with_choice(tiling=tiling)
        shared_out = _stages_beside_others(tiled, blocks=2)
        if teams == 1 and 2 <= shared_out < MOST_STAGES:
            yield dataclasses.replace(tiling, num_stages=shared_out)
        yield tiling


def resident_blocks(recipe: Recipe, multiprocessors: int) -> int:
    tiling = recipe.choice.tiling
    registers = tiling.block_m * tiling.block_n // 128 + tiling.num_consumers * _OTHER_REGISTERS
    counts = range(min(_REGISTERS // registers, _MOST_BLOCKS), 1, -1)
    return multiprocessors * next(
        (n for n in counts if _stages_beside_others(recipe, n) >= tiling.num_stages), 1
    )


def microseconds(recipe: Recipe, multiprocessors: int) -> float:
    tiling, steps = recipe.choice.tiling, recipe.part_steps
    area, item = tiling.block_m * tiling.block_n, recipe.item
    busy = steps * (area * tiling.block_k * item / 2 / _MULTIPLY_ADDS + recipe.stage_bytes / _LOADED_BYTES)
    idle = (
        steps * _IDLE_IN_A_STEP + _IDLE_IN_A_TILE + area * recipe.epilogue.out.dtype.itemsize / _WRITTEN_BYTES
    )
    alone = max(busy + idle, steps * _LATENCY / max(tiling.num_stages - 1, 1))

    def wave(blocks: int) -> float:
        return slowest(blocks * busy, alone) if blocks else 0

    together = resident_blocks(recipe, 1)
    waves, rest = divmod(ceildiv(recipe.cluster_tiles, multiprocessors), together)
    return waves * wave(together) + wave(rest)


def _sums(recipe: Recipe) -> float:
    """The registers that hold each thread's sums."""
    tiling = recipe.choice.tiling
    return tiling.block_m * (tiling.block_n + recipe.promotion_words) / (128 * tiling.num_consumers)


def _is_crowded(recipe: Recipe) -> bool:
    """Whether the most sums would make the epilogue spill, as found by compiling."""
    return epilogue_costs.reads_unaligned(recipe) or bool(recipe.matrices and recipe.problem.pattern.gram)


def _stages_beside_others(recipe: Recipe, blocks: int) -> int:
    """The stages that fit if this many blocks share a multiprocessor."""
    limit = (recipe.target.shared_limit + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
    return recipe.stages_within(limit, recipe.choice.tiling.store_buffers)
