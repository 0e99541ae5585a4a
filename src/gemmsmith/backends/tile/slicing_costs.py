"""How long the steps of a split float32 product take."""

from __future__ import annotations

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import ragged, simt
from gemmsmith.backends.tile.gemm import Cost, Gemm
from gemmsmith.backends.tile.slicing import Slicing
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.runtime.gpu import Gpu

# One SM's multiply-adds in a microsecond, measured with wgmma on 128x128 tiles. The fewer products a K tile
# has, the more its loads and additions count.
_MULTIPLY_ADDS = {"bf16x6": 2.95e6, "f16x3": 2.35e6, "f16": 1.75e6, "bf16": 2.45e6}
# The other main loops' speeds beside that, from data sheets.
_RELATIVE_SPEED: dict[MainLoop, float] = {"mma": 0.45, "wgmma": 1.0, "tcgen05": 2.0}
# In microseconds: what each launch adds, and what a tile spends outside its loop.
LAUNCH, _TILE = 1.3, 1.5
# In microseconds, what a consumer that splits spends on a K tile, on each line that it splits, and on each
# column of sums.
_FUSED_STEP, _SPLIT_LINE, _ADDED_COLUMN = 0.2, 0.002, 0.0007
# The tile of the SIMT kernel that takes the groups which are too short to split.
SHORT_GROUP_WIDTH = 128


def cost(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> Cost:
    tiling, together = gemm.tiling, gemm.tiling.occupancy
    waves = ceildiv(gemm.cluster_tiles, max(together * gpu.multiprocessors // tiling.cluster_size, 1))
    k_tile = _k_tile(slicing, tiling) if slicing.fused == "none" else _fused_k_tile(slicing, tiling, together)
    loop = waves * (gemm.split_tiles * k_tile / _RELATIVE_SPEED[gemm.operands.main_loop] + _TILE)
    loop += roofline.tensor_delay(len(slicing.scheme.products) * slicing.given.flops, 2, gpu)
    # Slices are larger than what they were made of.
    moved = slicing.given.bytes_moved + sum(
        x.size * (1 - 2 / slicing.scheme.pieces) for x in slicing.distinct
    )
    product = roofline.slowest(
        loop * gemm.time_share(gpu.multiprocessors), roofline.memory_microseconds(moved, gpu)
    )
    return Cost(LAUNCH + product, pass_microseconds(2 * gemm.partials.size, gpu) if gemm.partials else 0)


def _fused_k_tile(slicing: Slicing, tiling: Tiling, together: int) -> float:
    """Each consumer splits, multiplies and adds in turn, and they share the tensor cores."""
    rows, columns = tiling.consumer_rows, tiling.block_n
    multiplying = (
        len(slicing.scheme.products) * rows * max(columns, 32) * tiling.block_k / _MULTIPLY_ADDS["bf16x6"]
    )
    lines = rows + columns * (slicing.fused == "both")
    alone = multiplying + _FUSED_STEP + lines * _SPLIT_LINE + columns * _ADDED_COLUMN
    return roofline.slowest(alone, together * tiling.num_consumers * multiplying)


def _k_tile(slicing: Slicing, tiling: Tiling) -> float:
    scheme = slicing.scheme
    # A narrow tile waits for shared memory, and a lone consumer for its own additions.
    columns = (16 + 0.875 * tiling.block_n) * (1.35 if tiling.num_consumers == 1 else 1)
    work = len(scheme.products) * tiling.block_m * columns * tiling.block_k
    return work / _MULTIPLY_ADDS[scheme.name]


def microseconds(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> float:
    """That of all its steps, but for a ragged product's tables."""
    passes = sum(slicing_microseconds(factor.size, slicing.scheme, gpu) for factor in slicing.distinct)
    passes += pass_microseconds(2 * slicing.sums.size, gpu) if slicing.sums else 0
    # For each operand a mask and a second splitting, and then the second product.
    fallback = LAUNCH * (2 * len(slicing.distinct) + 1) if slicing.fallback else 0
    short = short_groups_microseconds(slicing, gpu) if slicing.skips_short_groups else 0
    return sum(cost(slicing, gemm, gpu)) + passes + fallback + short


def slicing_microseconds(size: int, scheme: Scheme, gpu: Gpu) -> float:
    """The pass that writes this many bytes of slices."""
    return pass_microseconds(size * (1 + 2 / scheme.pieces), gpu)


def pass_microseconds(size: float, gpu: Gpu) -> float:
    return LAUNCH + roofline.memory_microseconds(size, gpu)


def short_groups_microseconds(slicing: Slicing, gpu: Gpu) -> float:
    # The share of the rows that lie in short groups, if the sizes spread evenly up to twice their mean.
    share = min(slicing.scheme.shortest / (2 * ragged.average_length(slicing.given)), 1) ** 2
    return share * simt.ragged_microseconds(slicing.given, gpu, SHORT_GROUP_WIDTH)
