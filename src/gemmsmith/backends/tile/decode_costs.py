"""The tilings of the decoding GEMM: which are tried, and how long they take. A's rows are the weights'."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import epilogue_costs, ragged, sm80
from gemmsmith.backends.tile.gemm import Cost, Gemm, Operands
from gemmsmith.backends.tile.stage import GAP
from gemmsmith.backends.tile.tensor_cores import filling_splits
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.quantization import E2M1_VALUES, INT4_VALUES
from gemmsmith.kernels.gemm.spec import Decode, GemmSpec, LoadCodes, Tiling
from gemmsmith.runtime.gpu import Gpu

# Few, so that a stream of new numbers of tokens needs few kernels.
_WIDTHS = (8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
_MOST_STAGES = 16
# Beyond this width wgmma beats mma.sync.
_WIDEST_SYNC = 16
_CLUSTERS_ALONG_K = (1, 2, 3, 4, 8)
# What a thread issues for each weight, from the machine code: to decode it, and to scale it in float32.
_INSTRUCTIONS = {INT4_VALUES: 1.5, E2M1_VALUES: 2.5, dtypes.float8_e4m3fn: 3.6}
_OTHER_BYTES, _BY_TABLE, _FLOAT32_SCALE, _EACH_SCALE = 2.6, 2.2, 2.5, 4.0


class _Shape(NamedTuple):
    """A tiling, but for its width and its cluster."""

    block_m: int
    block_k: int
    consumers: int
    occupancy: int
    widest: int


_SHAPES = (
    _Shape(64, 128, 1, 2, 64),
    _Shape(128, 128, 2, 2, 32),
    _Shape(128, 256, 2, 1, 32),
    _Shape(128, 128, 2, 1, 128),
    _Shape(256, 128, 2, 1, 128),
    _Shape(128, 64, 2, 1, 256),
)
_AMPERE_SHAPES = (_Shape(64, 128, 1, 1, 64), _Shape(128, 64, 1, 1, 96), _Shape(256, 64, 2, 1, 96))


class Rates(NamedTuple):
    """Times are in microseconds, and speeds in bytes or cycles in one."""

    clock: float = 1750
    # The cycles of the shortest wgmma, and of mma.sync for each column.
    shortest_wgmma: float = 24
    sync_column: float = 0.9
    # The cycles for which a scheduler is busy with an instruction, and those that its warp also waits.
    issue: float = 1.1
    stall: float = 0.9
    k_tile_instructions: float = 30
    sm_intake: float = 45e3
    tile_start: float = 0.6
    written_bytes: float = 40e3
    exchange: float = 0.6


RATES = Rates()


def gemms(operands: Operands, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    """Those to choose among, with `num_stages` as an upper bound."""
    problem = operands.problem
    # A group that outgrows its tile reads its weights again.
    tokens = 2 * ragged.average_length(problem) if problem.ragged else problem.n
    is_ampere, is_sync = operands.main_loop == "mma", operands.transform == Decode(mma_sync=True)
    if is_sync and tokens > _WIDEST_SYNC and gpu.target.tensor_core == "wgmma" and not exhaustive:
        return
    for block_m, block_k, consumers, occupancy, widest in _AMPERE_SHAPES if is_ampere else _SHAPES:
        width = _WIDTHS[bisect_left(_WIDTHS, ceildiv(tokens, ceildiv(tokens, widest)))]
        if is_ampere:
            tiling = Tiling(block_m, max(width, 16), block_k, sm80.MOST_STAGES, consumers, store_buffers=1)
            yield (whole := Gemm(operands, tiling))
            resident = partial(sm80.resident_blocks, whole, gpu.multiprocessors)
            yield replace(whole, split_k=filling_splits(whole, resident))
            continue
        tiling = Tiling(block_m, width, block_k, _MOST_STAGES, consumers, occupancy=occupancy)
        whole = Gemm(operands, tiling, prefetch=0 if problem.ragged else 8)
        for blocks in _CLUSTERS_ALONG_K:
            if blocks == 1 or whole.cluster_tiles * blocks <= occupancy * gpu.multiprocessors:
                yield whole.with_tiling(cluster_k=blocks)


def cost(gemm: Gemm, gpu: Gpu) -> Cost:
    loop = _by_cp_async(gemm, gpu) if gemm.operands.main_loop == "mma" else _by_tma(gemm, gpu)
    loop += roofline.tensor_delay(gemm.problem.flops, gemm.operands.mma_type.itemsize, gpu)
    product = GAP + roofline.slowest(loop, roofline.memory_microseconds(gemm.operands.bytes_moved, gpu))
    return Cost(product, GAP + roofline.memory_microseconds(gemm.partials.size, gpu) if gemm.partials else 0)


def _by_cp_async(gemm: Gemm, gpu: Gpu) -> float:
    steps = ceildiv(gemm.cluster_tiles, gpu.multiprocessors) * gemm.split_tiles * _strip_steps(gemm.tiling)
    return sm80.microseconds(gemm, gpu.multiprocessors) + steps * _step_instructions(gemm.spec) / RATES.clock


def _by_tma(gemm: Gemm, gpu: Gpu) -> float:
    """That of the SM with the most tiles."""
    tiling, spec, rates = gemm.tiling, gemm.spec, RATES
    usable = gpu.multiprocessors if tiling.cluster_size <= 2 else max(gpu.multiprocessors * 10 // 11, 1)
    tiles = ceildiv(gemm.cluster_tiles * tiling.cluster_size, usable)
    together = min(tiles, tiling.occupancy)
    warps = (1 if tiling.ping_pong else tiling.num_consumers) * together
    instructions = (
        _strip_steps(tiling) * _step_instructions(spec) + rates.k_tile_instructions * warps / together
    )
    if spec.transform == Decode(mma_sync=True):
        step = rates.sync_column * tiling.block_n
    else:
        step = max(tiling.block_n / 2, rates.shortest_wgmma)
    cycles = roofline.slowest(instructions * (rates.issue + rates.stall / warps), _strip_steps(tiling) * step)
    k_tile = roofline.slowest(cycles / rates.clock, spec.stage_bytes / rates.sm_intake)
    written = tiling.block_m * tiling.block_n * gemm.epilogue.out.dtype.itemsize
    ending = rates.tile_start + written / rates.written_bytes + epilogue_costs.microseconds(gemm)
    ending += rates.exchange * (tiling.cluster_k > 1)
    return tiles * ceildiv(gemm.split_tiles, tiling.cluster_k) * k_tile + ceildiv(tiles, together) * ending


def _strip_steps(tiling: Tiling) -> int:
    """The pieces of 64 rows by 16 of K in a tile."""
    return tiling.block_m // 64 * tiling.block_k // 16


def _step_instructions(spec: GemmSpec) -> float:
    """What a warp issues to decode its share of one such piece: eight weights in each thread."""
    load = spec.a
    assert isinstance(load, LoadCodes)
    each = _INSTRUCTIONS.get(load.values or load.dtype, _BY_TABLE if load.values else _OTHER_BYTES)
    if load.scales is not None:
        is_wide = load.scales.dtype is dtypes.float32 or each == _BY_TABLE
        each += _FLOAT32_SCALE if is_wide else 0.5 + 0.5 * (load.scales.dtype is not spec.b.dtype)
        each += 4 * _EACH_SCALE / (load.scales.group or spec.tiling.block_k)
    return 8 * each
