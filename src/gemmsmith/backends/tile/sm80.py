"""The tilings of the mma.sync main loop: which are valid, which are tried, and how long they take.

All of a block's warps wait at one barrier in each K tile, so two small blocks on an SM beat one
large one. The speeds are fitted to these instructions on a Hopper GPU.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile import epilogue_costs
from gemmsmith.backends.tile.gemm import Gemm
from gemmsmith.core.integers import ceildiv
from gemmsmith.kernels.gemm.spec import Tiling

MOST_STAGES = 4
_MOST_ACCUMULATORS = 128
# The rows, columns and consumers of a tile, and the bytes of a row that a K tile takes.
_USUAL = ((128, 128, 1, 64), (128, 256, 2, 128), (128, 256, 2, 64), (128, 64, 1, 128), (64, 64, 1, 128))
_NARROW = ((64, 32, 1, 128), (64, 16, 1, 128))
_OTHERS = ((128, 128, 1, 128), (256, 128, 2, 64), (64, 128, 1, 128), (64, 64, 1, 64), (64, 16, 1, 256))
# An SM's registers for each thread of one warpgroup, and those that a thread needs beside its
# accumulators.
_REGISTERS, _OTHER_REGISTERS = 512, 110
_MOST_BLOCKS = 4

# In a microsecond: 16-bit multiply-adds, and bytes through shared memory and out to the result.
_MULTIPLY_ADDS, _LOADED_BYTES, _WRITTEN_BYTES = 3.5e6, 84e3, 15e3
# Microseconds in which a block leaves the SM to the others.
_IDLE_IN_A_STEP, _IDLE_IN_A_TILE = 0.15, 0.7
# What a load takes, and the other stages have to cover.
_LATENCY = 0.7


def reject(gemm: Gemm) -> str | None:
    tiling = gemm.tiling
    if tiling.cluster_size > 1 or tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        return "it has no clusters, and one or two warpgroups that work together"
    if tiling.block_m % 64 or tiling.block_n % 16 or tiling.block_k not in (32, 64, 128):
        return "a tile is a multiple of 64x16, and a step is 32, 64 or 128 long"
    if gemm.spec.registers > _MOST_ACCUMULATORS:
        return "its sums do not fit in registers"
    return None


def tilings(gemm: Gemm, exhaustive: bool) -> Iterator[Tiling]:
    """`gemm` gives the problem and its orientation. `num_stages` is an upper bound."""
    shapes = _USUAL + _NARROW * (exhaustive or gemm.problem.n <= 32) + _OTHERS * exhaustive
    for block_m, block_n, consumers, row_bytes in shapes:
        block_k = max(row_bytes // gemm.operands.mma_type.itemsize, 32)
        tiling = Tiling(block_m, block_n, block_k, MOST_STAGES, consumers, store_buffers=1)
        if (
            _is_crowded(gemm)
            and dataclasses.replace(gemm, tiling=tiling).spec.registers == _MOST_ACCUMULATORS
        ):
            tiling = dataclasses.replace(tiling, block_n=block_n * 3 // 4)
        tiled = dataclasses.replace(gemm, tiling=tiling)
        shared_out = _stages_beside_others(tiled, blocks=2)
        if consumers == 1 and 2 <= shared_out < MOST_STAGES:
            yield dataclasses.replace(tiling, num_stages=shared_out)
        yield tiling


def resident_blocks(gemm: Gemm, num_sms: int) -> int:
    tiling = gemm.tiling
    registers = tiling.block_m * tiling.block_n // 128 + tiling.num_consumers * _OTHER_REGISTERS
    counts = range(min(_REGISTERS // registers, _MOST_BLOCKS), 1, -1)
    return num_sms * next((n for n in counts if _stages_beside_others(gemm, n) >= tiling.num_stages), 1)


def microseconds(gemm: Gemm, num_sms: int) -> float:
    tiling, k_tiles = gemm.tiling, gemm.split_tiles
    area, item = tiling.block_m * tiling.block_n, gemm.operands.mma_type.itemsize
    busy = k_tiles * (
        area * tiling.block_k * item / 2 / _MULTIPLY_ADDS + gemm.spec.stage_bytes / _LOADED_BYTES
    )
    idle = (
        k_tiles * _IDLE_IN_A_STEP + _IDLE_IN_A_TILE + area * gemm.epilogue.out.dtype.itemsize / _WRITTEN_BYTES
    )
    alone = max(busy + idle, k_tiles * _LATENCY / max(tiling.num_stages - 1, 1))

    def wave(blocks: int) -> float:
        return slowest(blocks * busy, alone) if blocks else 0

    together = resident_blocks(gemm, 1)
    waves, rest = divmod(ceildiv(gemm.cluster_tiles, num_sms), together)
    return waves * wave(together) + wave(rest)


def _is_crowded(gemm: Gemm) -> bool:
    """Whether the most accumulators would make the epilogue spill, as found by compiling."""
    return epilogue_costs.reads_unaligned(gemm) or bool(gemm.matrices and gemm.problem.pattern.gram)


def _stages_beside_others(gemm: Gemm, blocks: int) -> int:
    """The stages that fit if this many blocks share an SM."""
    return gemm.spec.stages_within(gemm.operands.target.shared_limit, blocks)
