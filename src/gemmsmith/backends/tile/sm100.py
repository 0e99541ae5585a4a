"""The tilings of the tcgen05 main loop: which are valid, which are tried, and how long they should take.

Nothing here has been timed. Tensor cores are as fast as a B200's data sheet says, and memory as Hopper's was.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile import epilogue_costs
from gemmsmith.backends.tile.gemm import Gemm
from gemmsmith.backends.tile.sm90 import RATES
from gemmsmith.core.integers import ceildiv
from gemmsmith.kernels.gemm.spec import Tiling

MOST_STAGES = 16
_MOST_REGISTERS = 192
_USUAL_WIDTHS = (16, 32, 64, 128, 192, 256)
# 2.25 dense 16-bit PFLOP/s over 148 SMs, as instructions of 128 rows and one column.
_COLUMNS_PER_MICROSECOND = 2.25e9 / 148 / (2 * 128 * 16)
# 128 bytes a cycle, at the clock that the rate above implies.
_SHARED_BYTES_PER_MICROSECOND = 235e3


def reject(gemm: Gemm) -> str | None:
    tiling = gemm.tiling
    if tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        return "one or two warpgroups write together, while the next tile is multiplied"
    if tiling.cluster_m > 2 or tiling.cluster_n > 1:
        return "its only cluster is a pair of blocks along M"
    if tiling.block_m != 128 and (tiling.block_m != 64 or tiling.cluster_m == 2):
        return "a tile has 128 rows, or 64 outside a pair"
    if tiling.block_n % (unit := _column_unit(gemm) * tiling.cluster_m) or tiling.block_n > 256:
        return f"a tile has a multiple of {unit} columns up to 256"
    if tiling.block_k not in (32, 64, 128, 256):
        return "a step is 32, 64, 128 or 256 long"
    if gemm.spec.registers > _MOST_REGISTERS:
        return "its sums do not fit in registers"
    return None


def tilings(gemm: Gemm, exhaustive: bool) -> Iterator[Tiling]:
    """`gemm` gives the problem and its orientation. `num_stages` is an upper bound."""
    depth = 128 // gemm.operands.mma_type.itemsize
    widths = (16, *range(32, 257, 32)) if exhaustive else _USUAL_WIDTHS
    # One warpgroup would hold too many addresses of an unaligned input.
    usual_consumers = (
        (2,) if epilogue_costs.reads_unaligned(gemm) else (1, 2) if gemm.operands.is_promoted else (1,)
    )
    for (block_m, blocks), block_n in itertools.product(((128, 1), (128, 2), (64, 1)), widths):
        # Rows of an MN-major tile load best as whole panels of 128 bytes.
        if gemm.operands.b.k_major or block_n // blocks % depth == 0 or (block_n < depth and blocks == 1):
            for consumers in (1, 2) if exhaustive else usual_consumers:
                yield Tiling(block_m, block_n, depth, MOST_STAGES, consumers, cluster_m=blocks)


def resident_blocks(gemm: Gemm, num_sms: int) -> int:
    size = gemm.tiling.cluster_size
    return max(num_sms // size, 1) * size


def microseconds(gemm: Gemm, num_sms: int) -> float:
    tiling = gemm.tiling
    blocks = gemm.cluster_tiles * tiling.cluster_size
    resident = resident_blocks(gemm, num_sms)
    instructions = tiling.block_k * gemm.operands.mma_type.itemsize // 32
    # An instruction of 64 rows takes as long as one of 128.
    multiply = max(
        instructions * tiling.block_n / _COLUMNS_PER_MICROSECOND,
        gemm.spec.stage_bytes / _SHARED_BYTES_PER_MICROSECOND,
    )
    intake = min(RATES.sm_intake, RATES.l2_supply / min(blocks, resident))
    loop = gemm.split_tiles * slowest(multiply, gemm.spec.stage_bytes / intake)
    written = tiling.block_m * tiling.block_n * gemm.epilogue.out.dtype.itemsize
    write = RATES.tile_start + written / (
        RATES.tma_store if gemm.spec.store.route == "tma" else RATES.thread_store
    )
    start = RATES.cluster_start * (tiling.cluster_size > 1)
    return start + loop + (ceildiv(blocks, resident) - 1) * slowest(loop, write) + write


def _column_unit(gemm: Gemm) -> int:
    """What one block's columns of B are a multiple of."""
    return 8 if gemm.operands.b.k_major and not gemm.operands.mma_type.is_integer else 16
