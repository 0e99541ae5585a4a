"""How long the steps of a split float32 product take."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import ragged, simt
from gemmsmith.backends.tile.gemm import Cost, Gemm
from gemmsmith.backends.tile.slicing import Slicing
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.gemm.spec import MainLoop
from gemmsmith.runtime.gpu import Gpu

# One SM's multiply-adds in a microsecond, measured with wgmma on 128x128 tiles. The fewer products a K tile
# has, the more its loads and additions count.
_MULTIPLY_ADDS = {"bf16x6": 3.1e6, "f16x3": 2.35e6, "f16": 1.75e6, "bf16": 2.45e6}
# The other main loops' speeds beside that, from data sheets.
_RELATIVE_SPEED: dict[MainLoop, float] = {"mma": 0.45, "wgmma": 1.0, "tcgen05": 2.0}
# In microseconds: what each launch adds, and what a tile spends outside its loop.
LAUNCH, _TILE = 1.3, 1.5
# What a pass waits for memory's first answer.
_FIRST_BYTE = 1.0
# The float32 elements of a cache line.
_LINE = 32
# The tile of the SIMT kernel that takes the groups which are too short to split.
SHORT_GROUP_WIDTH = 128


class FusedRates(NamedTuple):
    """The microseconds of a kernel that splits its tiles. A consumer splits, multiplies and adds in turn.

    They are fitted to 545 timings of drawn shapes on an H100 and an H200, with a spread of 11%.
    """

    # What a K tile takes a consumer that has the SM to itself: in any case, for each column that it
    # multiplies, and for each that it splits.
    step: float = 0.205
    column: float = 0.0049
    split_column: float = 0.0017
    # How long those keep the SM from its other consumers.
    busy_step: float = 0.18
    busy_column: float = 0.003
    busy_split_column: float = 0.00175
    # What a tile takes outside its loop, and more for each column that it writes.
    tile: float = 0.125
    written_column: float = 0.0076
    # What TMA spends on each 128 bytes of float32, and how much more if they straddle cache lines.
    line: float = 0.0026
    straddling: float = 0.2
    # The wait for the first tiles.
    start: float = 2.9
    # How much longer than at memory's full speed its loads take.
    memory: float = 1.1


RATES = FusedRates()


def cost(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> Cost:
    loop = (_loop if slicing.fused == "none" else _fused_loop)(slicing, gemm, gpu)
    loop += roofline.tensor_delay(len(slicing.scheme.products) * slicing.given.flops, 2, gpu)
    loop *= gemm.time_share(gpu.multiprocessors)
    # Slices differ in size from what they were made of.
    grown = sum(factor.size for factor in slicing.distinct) * (1 - 2 / slicing.scheme.pieces)
    memory = roofline.memory_microseconds(slicing.bytes_moved + grown, gpu)
    memory *= 1 if slicing.fused == "none" else RATES.memory
    reduce = pass_microseconds(2 * gemm.partials.size, gpu) if gemm.partials else 0
    return Cost(LAUNCH + roofline.slowest(loop, memory), reduce)


def _fused_loop(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> float:
    tiling, rates, columns = gemm.tiling, RATES, gemm.tiling.block_n
    split_columns = columns * (slicing.fused == "both")
    alone = rates.step + rates.column * columns + rates.split_column * split_columns
    busy = rates.busy_step + rates.busy_column * columns + rates.busy_split_column * split_columns

    loading = rates.line * sum(
        max(extent, _LINE * (not factor.k_major))
        * (1 + rates.straddling * bool(factor.given.row_stride % _LINE))
        for factor, extent in zip(slicing.factors.values(), (tiling.block_m, columns), strict=True)
    )
    speed = _RELATIVE_SPEED[gemm.operands.main_loop]

    def wave(blocks: int) -> float:
        k_tile = roofline.slowest(
            alone / speed, blocks * tiling.block_m / 64 * busy / speed, blocks * loading
        )
        return gemm.split_tiles * k_tile + rates.tile + rates.written_column * columns if blocks else 0

    waves, rest = divmod(ceildiv(gemm.cluster_tiles, gpu.multiprocessors), tiling.occupancy)
    return rates.start + waves * wave(tiling.occupancy) + wave(rest)


def _loop(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> float:
    tiling, scheme = gemm.tiling, slicing.scheme
    # A narrow tile waits for shared memory, and a lone consumer for its own additions.
    columns = (16 + 0.875 * tiling.block_n) * (1.35 if tiling.num_consumers == 1 else 1)
    work = len(scheme.products) * tiling.block_m * columns * tiling.block_k
    k_tile = work / (_MULTIPLY_ADDS[scheme.name] * _RELATIVE_SPEED[gemm.operands.main_loop])
    waves = ceildiv(gemm.cluster_tiles, max(gpu.multiprocessors // tiling.cluster_size, 1))
    return waves * (gemm.split_tiles * k_tile + _TILE)


def microseconds(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> float:
    """The time of all its steps, but for a ragged product's tables."""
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
    return LAUNCH + _FIRST_BYTE + roofline.memory_microseconds(size, gpu)


def short_groups_microseconds(slicing: Slicing, gpu: Gpu) -> float:
    # The share of the rows that lie in short groups, if the sizes spread evenly up to twice their mean.
    share = min(slicing.scheme.shortest / (2 * ragged.average_length(slicing.given)), 1) ** 2
    return share * simt.ragged_microseconds(slicing.given, gpu, SHORT_GROUP_WIDTH)
