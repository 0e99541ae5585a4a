"""How long the wgmma main loop takes, if DRAM is no limit.

The rates are fitted to timings of many tilings.
"""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends.roofline import slowest
from gemmsmith.backends.tile.gemm import epilogue_costs
from gemmsmith.backends.tile.gemm.inputs import Input
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand


class Rates(NamedTuple):
    """Times are in microseconds, and speeds in bytes or cycles a microsecond."""

    clock: float = 2050
    # How much slower the clock runs when every multiprocessor multiplies, as the card limits its power.
    throttle: float = 0.443
    # The cycles of the shortest instruction, and of each of its rows and columns read from shared memory.
    shortest_instruction: float = 31.9
    operand_cycles: float = 0.216
    multiprocessor_intake: float = 269e3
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
    # In ping-pong one team writes a whole tile, and nothing hides the last one.
    last_write: float = 1.28
    exposed_epilogue: float = 0.3
    cluster_start: float = 0.505
    first_load: float = 0.114


RATES = Rates()
# How much promotion lengthens a step, by the teams that can multiply while one adds. That for one is a guess.
_PROMOTED = {1: 1.6, 2: 1.2, 3: 1.12}


def estimate(recipe: Recipe, multiprocessors: int, resident: int) -> float:
    tiling, rates = recipe.choice.tiling, RATES
    blocks = recipe.cluster_tiles * tiling.cluster_size
    waves = ceildiv(blocks, resident)
    loop = recipe.part_steps * _step(recipe, blocks / waves, multiprocessors)
    row_bytes = tiling.block_n * recipe.epilogue.out.dtype.itemsize
    size = tiling.block_m * row_bytes
    speed = (
        rates.tma_store / _straddling(recipe.problem.out) ** 0.5
        if recipe.route == "tma"
        else rates.thread_store
    )
    write = rates.tile_start + size / speed
    start = rates.cluster_start * (tiling.cluster_size > 1) + rates.first_load
    # Only in ping-pong do the tensor cores run during the epilogue, and then they compete with it.
    epilogue = epilogue_costs.microseconds(recipe)
    exposed = epilogue * (rates.exposed_epilogue if tiling.ping_pong else 1)
    loop, write = loop + exposed, write + epilogue - exposed
    if not (tiling.ping_pong or tiling.defer_store):
        return start + waves * (loop + write)
    later = slowest(loop, write) + rates.exposed_write * write * tiling.defer_store
    later += rates.shared_line * bool(row_bytes % 128)
    return start + loop + (waves - 1) * later + write * (rates.last_write if tiling.ping_pong else 1)


def _step(recipe: Recipe, busy: float, multiprocessors: int) -> float:
    tiling, rates, item = recipe.choice.tiling, RATES, recipe.problem.a.dtype.itemsize
    instructions = tiling.block_m // 64 * tiling.block_k * item // 32
    shared_reads = (64 + tiling.block_n) * rates.operand_cycles
    cycles = instructions * slowest(tiling.block_n / 2, shared_reads, rates.shortest_instruction)
    multiply = cycles / rates.clock * (1 + rates.throttle * busy / multiprocessors)
    if recipe.is_promoted:
        multiply *= _PROMOTED[1 if tiling.ping_pong else tiling.num_consumers]
    fetched = _fetched(recipe.a, min(tiling.block_m, recipe.problem.m), tiling.block_k, tiling.cluster_n)
    fetched += _fetched(recipe.b, min(tiling.block_n, recipe.problem.n), tiling.block_k, tiling.cluster_m)
    # Blocks past half of the multiprocessors crowd into a few of L2's clients, which are then at full load.
    crowd = busy if 2 * busy <= multiprocessors else multiprocessors
    intake = (
        rates.step_start + (fetched + rates.landing_cost * recipe.stage_bytes) / rates.multiprocessor_intake
    )
    intake += rates.outside_row * _outside_rows(recipe, busy)
    round_trip = (rates.load_latency + 2 * multiply) / tiling.num_stages
    return slowest(multiply, intake, fetched * crowd / rates.l2_supply, round_trip)


def _outside_rows(recipe: Recipe, busy: float) -> float:
    """The rows of zeros that the slowest block loads in a step, on average over its tiles."""
    if recipe.repeats_rows or not recipe.a.k_major:
        return 0
    tiling, m = recipe.choice.tiling, recipe.problem.m
    height, waves = tiling.cluster_tile[0], recipe.cluster_tiles * tiling.cluster_size / busy
    return min(-m % height, tiling.block_m) / tiling.cluster_n / min(ceildiv(m, height), waves)


def _fetched(side: Input, extent: int, depth: int, sharers: int) -> float:
    """What one block's share of a tile costs, in bytes.

    TMA spends as long on a short row as on a cache line.
    """
    rows, length = (extent, depth) if side.k_major else (depth, extent)
    size = rows * max(length * side.loaded.dtype.itemsize, 128) * _straddling(side.loaded)
    return size * (1 + RATES.multicast_cost * (sharers - 1)) / sharers


def _straddling(operand: Operand) -> float:
    """How much more a row costs that does not start on a cache line, or not even on a sector."""
    pitch = operand.row_stride * operand.dtype.itemsize
    return 1 + RATES.split_line * bool(pitch % 128) + RATES.split_sector * bool(pitch % 32)
