"""The tilings of the wgmma main loop: which are valid, which are tried, and how long they take."""

from __future__ import annotations

import dataclasses
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile import epilogue_costs
from gemmsmith.backends.tile.gemm import Gemm
from gemmsmith.backends.tile.stage import Factor
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import SCALE_BLOCK, Operand
from gemmsmith.kernels.gemm.spec import Guard, LoadRepeatingRows, Tiling

MOST_STAGES = 16
# The registers that one thread can give to fragments without spilling, by the number of consumers.
_MOST_ACCUMULATORS = {1: 208, 2: 208, 3: 100}
_MOST_PROMOTED = {1: 192, 2: 208, 3: 128}
_MOST_GUARDED = 216
_MOST_BESIDE_ANOTHER = {1: 128, 2: 56, 3: 16}
_MOST_BESIDE_TWO = 72
_LARGEST_CLUSTER = 8
# A cluster stays inside a group of SMs. These give what an H100 with 132 SMs reports for each size above two.
_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
# The tiles along N that give nearly every SM one.
_WAVE = 128
_STEP_BYTES = 128
# The rows of a tile, its consumers, and whether they take turns.
_CONSUMERS = ((64, 1, False), (128, 2, False), (128, 2, True), (192, 3, False), (256, 2, False))
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (1, 4))


class Rates(NamedTuple):
    """Fitted to timings of many tilings. Times are in microseconds, and speeds in bytes or cycles in one."""

    clock: float = 2050
    # How much slower the clock runs when every SM multiplies, as the GPU limits its power.
    throttle: float = 0.443
    # The cycles of the shortest instruction, and of each of its rows and columns read from shared memory.
    shortest_instruction: float = 31.9
    operand_cycles: float = 0.216
    sm_intake: float = 269e3
    l2_supply: float = 15.6e6
    # The share of a multicast tile's later copies that still counts against L2.
    multicast_cost: float = 0.568
    # The cost of a byte that lands in shared memory, beside that of one fetched.
    landing_cost: float = 0.25
    split_line: float = 0.836
    split_sector: float = 0.911
    # What TMA spends on each row of zeros beyond the last row of A.
    outside_row: float = 0.0025
    step_start: float = 0.0393
    load_latency: float = 0.689
    tile_start: float = 0.366
    tma_store: float = 43.8e3
    thread_store: float = 12.8e3
    # What each tile adds if its rows end inside a cache line, which a neighbour then shares.
    shared_line: float = 0.179
    # The share of a tile's writing that deferral fails to hide.
    exposed_write: float = 0.317
    # In ping-pong one consumer writes a whole tile, and nothing hides the last one.
    last_write: float = 1.28
    exposed_epilogue: float = 0.3
    cluster_start: float = 0.505
    first_load: float = 0.114


RATES = Rates()
# How much promotion lengthens a K tile, by the consumers that can multiply while one adds.
# The figure for one is a guess.
_PROMOTED = {1: 1.6, 2: 1.2, 3: 1.12}
# Over many waves of long tiles, a small tile's extra loads cost power, and blocks that wait for them fall out
# of step and miss L2. This is how much that lengthens its loop, by whether a cluster shares the loads.
_SMALL_TILE, _MANY_WAVES, _LONG_TILE = 128 * 128, 4, 10
_SUSTAINED = {True: 1.07, False: 1.09}


def reject(gemm: Gemm) -> str | None:
    tiling = gemm.tiling
    if tiling.num_consumers not in _MOST_ACCUMULATORS or tiling.block_m % (
        64 if tiling.ping_pong else 64 * tiling.num_consumers
    ):
        return "each of one to three consumer warpgroups takes a multiple of 64 rows"
    if tiling.block_n % 8 or tiling.block_n > 256 or tiling.block_k not in (32, 64, 128, 256):
        return "a tile has a multiple of 8 columns up to 256, and a step is 32, 64, 128 or 256 long"
    if gemm.problem.accumulator.is_integer and tiling.block_n % 16:
        return "a tile of integers has a multiple of 16 columns"
    out_bytes = gemm.epilogue.out.dtype.itemsize
    if tiling.defer_store and (gemm.spec.store.route == "direct" or out_bytes > 2):
        return "only narrow results that pass through shared memory can be deferred"
    if gemm.spec.registers > _most_registers(gemm):
        return "its accumulators do not fit in registers"
    if tiling.cluster_size > _LARGEST_CLUSTER or (tiling.ping_pong and tiling.num_consumers < 2):
        return f"a cluster has up to {_LARGEST_CLUSTER} blocks, and ping-pong needs two consumer warpgroups"
    a_rows = tiling.block_m if gemm.operands.a.k_major else tiling.block_k
    b_rows = tiling.block_n if gemm.operands.b.k_major else tiling.block_k
    if a_rows < 8 * tiling.cluster_n or b_rows < 8 * tiling.cluster_m:
        return "a tile has too few rows for each block that shares it to load 8"
    run = SCALE_BLOCK if gemm.operands.is_promoted else tiling.block_k
    if tiling.cluster_k > 1 and ceildiv(gemm.problem.k, run) < tiling.cluster_k:
        return f"K is too short for each block of the cluster to take {run} of it"
    return None


def _most_registers(gemm: Gemm) -> int:
    if gemm.tiling.occupancy > 2:
        return _MOST_BESIDE_TWO * (gemm.tiling.num_consumers == 1)
    if gemm.tiling.occupancy > 1:
        return _MOST_BESIDE_ANOTHER[gemm.tiling.num_consumers]
    if isinstance(gemm.operands.accumulate, Guard):
        return _MOST_GUARDED
    return (_MOST_PROMOTED if gemm.operands.is_promoted else _MOST_ACCUMULATORS)[gemm.tiling.num_consumers]


def tilings(gemm: Gemm, exhaustive: bool) -> Iterator[Tiling]:
    """`gemm` gives the problem and its orientation. `num_stages` is an upper bound."""
    return _all_tilings(gemm) if exhaustive else _usual_tilings(gemm)


def _widths(gemm: Gemm) -> tuple[int, ...]:
    """Rows of an MN-major tile that are not whole panels of 128 bytes load at half speed."""
    return (8, *range(16, 257, 16)) if gemm.operands.b.k_major else (16, 32, 64, 128, 192, 256)


def _usual_tilings(gemm: Gemm) -> Iterator[Tiling]:
    """A short ladder whose widths depend on N alone, so that a stream of new Ms needs few kernels."""
    n, widths, block_k = gemm.problem.n, _widths(gemm), _STEP_BYTES // gemm.operands.mma_type.itemsize

    def covering(columns: int) -> int:
        return widths[min(bisect_left(widths, columns), len(widths) - 1)]

    def even(limit: int) -> int:
        """The narrowest tile that covers N in as few tiles as the widest one within the limit."""
        return covering(ceildiv(n, ceildiv(n, widths[bisect_right(widths, limit) - 1])))

    def tiling(block_m: int, block_n: int, consumers: int, **more: Any) -> Tiling:
        return Tiling(block_m, block_n, block_k, MOST_STAGES, consumers, **more)

    if n <= 32:
        yield tiling(64, covering(max(n, 16)), 1)
        return
    yield tiling(64, covering(max(ceildiv(n, _WAVE), 32)), 1)
    yield tiling(64, max(even(64), covering(ceildiv(2 * n, _WAVE))), 1, cluster_m=2)
    yield tiling(64, even(128), 1)
    if gemm.operands.is_promoted:
        for limit, cluster_m in ((128, 1), (192, 2)):
            yield tiling(128, even(limit), 2, cluster_m=cluster_m)
        yield tiling(192, even(128), 3, cluster_n=2)
        return
    sums = _MOST_ACCUMULATORS[2] - epilogue_costs.registers(gemm)
    k_tiles = ceildiv(gemm.problem.k, block_k)
    if k_tiles <= 2 and even(256) == 256 and sums == _MOST_ACCUMULATORS[2]:
        # Writing is most of the work. Memory takes long rows faster, and blocks that load little ahead.
        yield Tiling(64, 256, block_k, k_tiles + 1, 2, ping_pong=True, store_buffers=4)
    else:
        # Beside an epilogue's matrices, narrow tiles that shared no loads ran a long product 14% slower.
        shares = bool(gemm.matrices) and gemm.problem.m >= 4096 and k_tiles >= 16 and not gemm.problem.pattern
        for limit, cluster_m in ((min(sums, 128), 1 + shares), (sums, 2)):
            yield tiling(128, even(limit), 2, ping_pong=True, cluster_m=cluster_m)
        if k_tiles >= _LONG_TILE and even(sums) > 192 and n % 192 == 0:
            # Nearly as wide, and it wastes no column.
            yield tiling(128, 192, 2, ping_pong=True, cluster_m=2)
    if gemm.problem.pattern.gram and sums >= 192:
        # Half as many tiles fill their last wave less well, so it helps to have more sizes.
        yield tiling(128, 128, 2, ping_pong=True, cluster_m=2, cluster_n=2)
        yield tiling(128, 192, 2)
        yield tiling(192, 192, 3)
    for defer in (True, False) if sums >= 192 else (False,):
        yield tiling(128, even(256), 2, cluster_m=2, defer_store=defer)


def _all_tilings(gemm: Gemm) -> Iterator[Tiling]:
    widths, block_k = _widths(gemm), _STEP_BYTES // gemm.operands.mma_type.itemsize
    for (block_m, consumers, ping_pong), block_n, cluster in itertools.product(_CONSUMERS, widths, _CLUSTERS):
        tiling = Tiling(block_m, block_n, block_k, MOST_STAGES, consumers, ping_pong, *cluster)
        yield tiling
        if consumers > 1 and block_n >= 96 and not ping_pong:
            yield dataclasses.replace(tiling, defer_store=True)
        if block_m + block_n <= 128:
            yield dataclasses.replace(tiling, block_k=2 * tiling.block_k)


def most_registers(is_promoted: bool) -> NDArray[np.int_]:
    """Those that a thread can give to fragments, by occupancy and number of consumers."""
    limits = (_MOST_PROMOTED if is_promoted else _MOST_ACCUMULATORS, _MOST_BESIDE_ANOTHER)
    return np.array([[0] * 4, *([0, *each.values()] for each in limits)])


def resident_clusters(size: int, occupancy: int, num_sms: int) -> int:
    """How many clusters of that many blocks run at once."""
    if size <= 2 or num_sms < 64:
        return max(num_sms * occupancy // size, 1)
    return sum(group * occupancy // size for group in _GROUPS) * num_sms // 132


def resident_blocks(gemm: Gemm, num_sms: int) -> int:
    size = gemm.tiling.cluster_size
    return resident_clusters(size, gemm.tiling.occupancy, num_sms) * size


def microseconds(gemm: Gemm, num_sms: int) -> float:
    """The time of the product's own kernel, if DRAM is no limit."""
    tiling, rates, resident = gemm.tiling, RATES, resident_blocks(gemm, num_sms)
    blocks = gemm.cluster_tiles * tiling.cluster_size
    waves = ceildiv(blocks, resident)
    loop = ceildiv(gemm.split_tiles, tiling.cluster_k) * _k_tile(gemm, blocks / waves, num_sms)
    if waves > _MANY_WAVES and gemm.split_tiles >= _LONG_TILE:
        loop *= _sustained(gemm)
    row_bytes = tiling.block_n * gemm.epilogue.out.dtype.itemsize
    size = tiling.block_m * row_bytes
    speed = (
        rates.tma_store / _straddling(gemm.problem.out) ** 0.5
        if gemm.spec.store.route == "tma"
        else rates.thread_store
    )
    write = rates.tile_start + size / speed
    start = rates.cluster_start * (tiling.cluster_size > 1) + rates.first_load
    # Only in ping-pong do the tensor cores run during the epilogue, and then they compete with it.
    epilogue = epilogue_costs.microseconds(gemm)
    exposed = epilogue * (rates.exposed_epilogue if tiling.ping_pong else 1)
    loop, write = loop + exposed, write + epilogue - exposed
    if not (tiling.ping_pong or tiling.defer_store):
        return start + waves * (loop + write)
    later = slowest(loop, write) + rates.exposed_write * write * tiling.defer_store
    later += rates.shared_line * bool(row_bytes % 128)
    return start + loop + (waves - 1) * later + write * (rates.last_write if tiling.ping_pong else 1)


def _sustained(gemm: Gemm) -> float:
    operands, tiling = gemm.operands, gemm.tiling
    is_timed = operands.is_plain and not operands.is_promoted and gemm.spec.store.route == "tma"
    is_small = tiling.block_m * tiling.block_n <= _SMALL_TILE
    return _SUSTAINED[tiling.cluster_size > 1] if is_timed and is_small else 1


def _k_tile(gemm: Gemm, busy: float, num_sms: int) -> float:
    """The time of one K tile, while `busy` blocks run."""
    tiling, rates, item = gemm.tiling, RATES, gemm.operands.mma_type.itemsize
    instructions = tiling.block_m // 64 * tiling.block_k * item // 32
    shared_reads = (64 + tiling.block_n) * rates.operand_cycles
    cycles = instructions * slowest(tiling.block_n / 2, shared_reads, rates.shortest_instruction)
    multiply = cycles / rates.clock * (1 + rates.throttle * busy / num_sms)
    if gemm.operands.is_promoted:
        multiply *= _PROMOTED[1 if tiling.ping_pong else tiling.num_consumers]
    fetched = _fetched(gemm.operands.a, min(tiling.block_m, gemm.problem.m), tiling.block_k, tiling.cluster_n)
    fetched += _fetched(
        gemm.operands.b, min(tiling.block_n, gemm.problem.n), tiling.block_k, tiling.cluster_m
    )
    # Blocks past half of the SMs crowd into a few of L2's clients, which are then at full load.
    crowd = busy if 2 * busy <= num_sms else num_sms
    intake = rates.step_start + (fetched + rates.landing_cost * gemm.spec.stage_bytes) / rates.sm_intake
    intake += rates.outside_row * _outside_rows(gemm, busy)
    round_trip = (rates.load_latency + 2 * multiply) / tiling.num_stages
    return slowest(multiply, intake, fetched * crowd / rates.l2_supply, round_trip)


def _outside_rows(gemm: Gemm, busy: float) -> float:
    """The rows of zeros that the slowest block loads in a K tile, on average over its tiles."""
    is_inside = gemm.spec.schedule.overlaps == "m" and gemm.problem.m >= gemm.tiling.block_m
    if is_inside or isinstance(gemm.spec.a, LoadRepeatingRows) or not gemm.operands.a.k_major:
        return 0
    tiling, m = gemm.tiling, gemm.problem.m
    height, waves = tiling.cluster_tile[0], gemm.cluster_tiles * tiling.cluster_size / busy
    return min(-m % height, tiling.block_m) / tiling.cluster_n / min(ceildiv(m, height), waves)


def _fetched(side: Factor, extent: int, depth: int, sharers: int) -> float:
    """What one block's share of a tile costs, in bytes.

    TMA spends as long on a short row as on a cache line.
    """
    rows, length = (extent, depth) if side.k_major else (depth, extent)
    size = rows * max(length * side.loaded.dtype.itemsize, 128)
    # A row that straddles lines is slow only for the block that fetches it.
    return size * max(1 + RATES.multicast_cost * (sharers - 1), _straddling(side.loaded)) / sharers


def _straddling(operand: Operand) -> float:
    """How much more a row costs that does not start on a cache line, or not even on a sector."""
    pitch = operand.row_stride * operand.dtype.itemsize
    return 1 + RATES.split_line * bool(pitch % 128) + RATES.split_sector * bool(pitch % 32)
