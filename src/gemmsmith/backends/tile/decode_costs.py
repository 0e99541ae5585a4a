"""The tilings of the decoding GEMM: which are tried, and how long they take. A's rows are the weights'."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import isqrt
from typing import NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import epilogue_costs, ragged, sm80, sm90
from gemmsmith.backends.tile.gemm import Cost, Gemm, Operands
from gemmsmith.backends.tile.tensor_cores import filling_splits, reduce_microseconds
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.memo import Memo
from gemmsmith.core.quantization import E2M1_VALUES, INT4_VALUES
from gemmsmith.kernels.gemm.spec import Decode, GemmSpec, LoadCodes, Tiling
from gemmsmith.runtime.gpu import Gpu

# Few, so that a stream of new numbers of tokens needs few kernels.
_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
_MOST_STAGES = 16
# Beyond this width wgmma beats mma.sync.
_WIDEST_SYNC = 16
_CLUSTERS_ALONG_K = (2, 3, 4, 8)
# Instructions, counted in the machine code: to decode a weight, and to scale one in float32.
_INSTRUCTIONS = {INT4_VALUES: 1.45, E2M1_VALUES: 2.45, dtypes.float8_e4m3fn: 3.5}
_OTHER_BYTES, _BY_TABLE, _FLOAT32_SCALE = 2.5, 3.5, 2.5
# And to load and convert a scale of one byte, or a wider one.
_EACH_SCALE = (5, 1)


class _Shape(NamedTuple):
    """A tiling, but for its width and its cluster."""

    block_m: int
    block_k: int
    consumers: int
    occupancy: int
    widest: int
    # wgmma holds more decoded weights in registers than mma.sync.
    fits_wgmma: bool = True


_SHAPES = (
    _Shape(64, 256, 1, 2, 32),
    _Shape(64, 256, 1, 1, 64),
    _Shape(64, 128, 1, 2, 64),
    _Shape(128, 256, 2, 2, 16),
    _Shape(128, 256, 2, 1, 64),
    _Shape(128, 128, 2, 1, 128),
    _Shape(128, 64, 2, 1, 256),
    _Shape(192, 128, 3, 1, 128),
    _Shape(192, 128, 3, 1, 64),
    _Shape(256, 128, 2, 2, 16, fits_wgmma=False),
    _Shape(256, 128, 2, 1, 128),
)
_AMPERE_SHAPES = (_Shape(64, 128, 1, 1, 64), _Shape(128, 64, 1, 1, 96), _Shape(256, 64, 2, 1, 96))


class Rates(NamedTuple):
    """Fitted to timings of many tilings. Times are in microseconds, and speeds in bytes or cycles in one."""

    clock: float = 2240
    # The cycles of the shortest wgmma, and of mma.sync for each column.
    shortest_wgmma: float = 10.8
    sync_column: float = 1.61
    # The cycles for which a scheduler is busy with an instruction, and those that its warp also waits.
    issue: float = 1.23
    stall: float = 0.712
    # The share of those that the tensor cores lose, even where they are the limit.
    contention: float = 0.442
    # Beside decoding: a warp's instructions for each K tile, and for each step of the MMA.
    k_tile_instructions: float = 89.8
    wgmma_instructions: float = 5.27
    sync_instructions: float = 0.268
    sm_intake: float = 225e3
    load_latency: float = 0.968
    # A launch, what it saves by starting beside the kernel before it, and the wait for DRAM's first byte.
    start: float = 1.98
    early_start: float = 0.982
    first_byte: float = 1.6
    tile_start: float = 0.47
    written_bytes: float = 36.4e3
    exchange: float = 0.0775
    exchanged_bytes: float = 46.2e3


RATES = Rates()

_k_tiles: Memo[object, float] = Memo(1024)


def gemms(operands: Operands, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    """Those to choose among, with `num_stages` as an upper bound."""
    problem = operands.problem
    tokens = _long_group(ragged.average_length(problem)) if problem.ragged else problem.n
    is_ampere, is_sync = operands.main_loop == "mma", operands.transform.mma_sync
    if is_sync and tokens > _WIDEST_SYNC and gpu.target.tensor_core == "wgmma" and not exhaustive:
        return
    shapes = _AMPERE_SHAPES if is_ampere else [each for each in _SHAPES if is_sync or each.fits_wgmma]
    for block_m, block_k, consumers, occupancy, widest, _ in shapes:
        width = _WIDTHS[bisect_left(_WIDTHS, ceildiv(tokens, ceildiv(tokens, widest)))]
        if is_ampere:
            tiling = Tiling(block_m, max(width, 16), block_k, sm80.MOST_STAGES, consumers, store_buffers=1)
            yield (whole := Gemm(operands, tiling))
            resident = partial(sm80.resident_blocks, whole, gpu.multiprocessors)
            yield replace(whole, split_k=filling_splits(whole, resident))
            continue
        tiling = Tiling(block_m, width, block_k, _MOST_STAGES, consumers, occupancy=occupancy)
        whole = Gemm(operands, tiling)
        yield whole
        for blocks in _CLUSTERS_ALONG_K:
            if whole.cluster_tiles * blocks <= occupancy * gpu.multiprocessors:
                yield whole.with_tiling(cluster_k=blocks)


def cost(gemm: Gemm, gpu: Gpu) -> Cost:
    loop = _by_cp_async(gemm, gpu) if gemm.operands.main_loop == "mma" else _by_tma(gemm, gpu)
    loop += roofline.tensor_delay(gemm.problem.flops, gemm.operands.mma_type.itemsize, gpu)
    memory = RATES.first_byte + roofline.memory_microseconds(gemm.operands.bytes_moved, gpu)
    product = RATES.start - RATES.early_start * _room(gemm, gpu) + roofline.slowest(loop, memory)
    return Cost(product, reduce_microseconds(gemm, gpu))


def _long_group(average: int) -> int:
    """What few groups exceed, even by chance: one that outgrows its tile reads its weights again."""
    return average + max(average, isqrt(16 * average))


def _room(gemm: Gemm, gpu: Gpu) -> float:
    """The share of its blocks that could start beside those of a kernel like it."""
    blocks = gemm.cluster_tiles * gemm.tiling.cluster_size
    return 0 if gemm.tiling.occupancy == 1 else min(max(2 * gpu.multiprocessors / blocks - 1, 0), 1)


def _by_cp_async(gemm: Gemm, gpu: Gpu) -> float:
    steps = ceildiv(gemm.cluster_tiles, gpu.multiprocessors) * gemm.split_tiles * _strip_steps(gemm.tiling)
    return sm80.microseconds(gemm, gpu.multiprocessors) + steps * _step_instructions(gemm.spec) / RATES.clock


def _by_tma(gemm: Gemm, gpu: Gpu) -> float:
    """The time of the SM with the most tiles."""
    tiling, rates = gemm.tiling, RATES
    usable = sm90.resident_clusters(tiling.cluster_size, 1, gpu.multiprocessors) * tiling.cluster_size
    tiles = ceildiv(gemm.cluster_tiles * tiling.cluster_size, usable)
    together = min(tiles, tiling.occupancy)
    area = tiling.block_m * tiling.block_n
    written = area * gemm.epilogue.out.dtype.itemsize / tiling.cluster_k
    ending = rates.tile_start + written / rates.written_bytes + epilogue_costs.microseconds(gemm)
    if tiling.cluster_k > 1:
        ending += rates.exchange + 4 * area * (1 - 1 / tiling.cluster_k) / rates.exchanged_bytes
    k_tiles = ceildiv(gemm.split_tiles, tiling.cluster_k)
    return tiles * k_tiles * _known_k_tile(gemm, together) + ceildiv(tiles, together) * ending


def _known_k_tile(gemm: Gemm, together: int) -> float:
    """`_k_tile` depends neither on M nor on the cluster, and making its spec is most of a ranking's time."""
    operands, tiling = gemm.operands, gemm.tiling
    kind = operands.a.given.encoding, operands.a.dtype, operands.b.dtype, operands.transform
    sizes = tiling.block_m, tiling.block_n, tiling.block_k, tiling.num_stages
    key = *kind, *sizes, tiling.num_consumers, tiling.ping_pong, together
    return _k_tiles.get(key) or _k_tiles.keep(key, _k_tile(gemm.spec, together))


def _k_tile(spec: GemmSpec, together: int) -> float:
    """What each K tile takes of an SM that holds `together` blocks."""
    tiling, rates, steps = spec.tiling, RATES, _strip_steps(spec.tiling)
    consumers = 1 if tiling.ping_pong else tiling.num_consumers
    if spec.transform.mma_sync:
        tensor, overhead = rates.sync_column * tiling.block_n, rates.sync_instructions * tiling.block_n
    else:
        tensor, overhead = max(tiling.block_n / 2, rates.shortest_wgmma), rates.wgmma_instructions
    instructions = _step_instructions(spec) + overhead + rates.k_tile_instructions * consumers / steps
    issue = instructions * (rates.issue + rates.stall / (consumers * together))
    multiply = steps * roofline.slowest(issue, tensor + rates.contention * issue) / rates.clock
    # A stage is released one K tile late.
    round_trip = (rates.load_latency + 2 * multiply * together) / (tiling.num_stages * together)
    return roofline.slowest(multiply, spec.stage_bytes / rates.sm_intake, round_trip)


def _strip_steps(tiling: Tiling) -> int:
    """The pieces of 64 rows by 16 of K in a tile."""
    return tiling.block_m // 64 * tiling.block_k // 16


def _step_instructions(spec: GemmSpec) -> float:
    """What a warp issues to decode its share of one such piece: eight weights in each thread."""
    load, transform = spec.a, spec.transform
    assert isinstance(transform, Decode)
    assert isinstance(load, LoadCodes)
    each = _INSTRUCTIONS.get(load.values or load.dtype, _BY_TABLE if load.values else _OTHER_BYTES)
    if load.scales is not None:
        if not transform.scales_sums(spec):
            is_wide = load.scales.dtype is dtypes.float32
            is_split = load.scales.dtype is dtypes.float16 and spec.b.dtype is dtypes.bfloat16
            each += 1 if each == _BY_TABLE else _FLOAT32_SCALE if is_wide else 0.5 + 0.5 * is_split
        each += 4 * _EACH_SCALE[load.scales.dtype.itemsize > 1] / (load.scales.group or spec.tiling.block_k)
    return 8 * each
