"""The learnt choice of a Hopper tiling for one dense product of 16-bit or float8 matrices.

A table lists the tilings. A rough estimate, made for all of them at once, leaves a shortlist, and a network
that was fitted to timings corrects each estimate there. `docs/contributing.md` says how to refit it.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.backends import network, roofline
from gemmsmith.backends.network import Array
from gemmsmith.backends.tile import epilogue_costs, sm90
from gemmsmith.backends.tile.gemm import ANY_TILING, Gemm, Operands
from gemmsmith.backends.tile.stage import Factor
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.planner.algorithm import Knobs
from gemmsmith.runtime.gpu import Gpu

SHORTLIST = 32
_SHARED_BYTES = 230_000
_FEWEST_STAGES = 3
# The rows that the schedule visits together, so that a wave of tiles is about square.
_GROUP_ROWS = 2048
_SMALL_STAGE_BYTES = 16_000


class Side(NamedTuple):
    """M or N, with how its operand lies."""

    extent: int
    k_major: bool
    # 1 if rows do not start on cache lines, and 2 if not even on sectors.
    straddling: int


class Shape(NamedTuple):
    """All that the choice depends on. The result's rows are contiguous."""

    m: Side
    n: Side
    k: int
    itemsize: int
    may_split: bool
    # Whether a last tile along M moves back inside, and so loads no zeros.
    overlaps: bool
    # What the epilogue takes: see `epilogue_costs`.
    epilogue_units: int
    epilogue_registers: int
    num_sms: int
    bytes_per_microsecond: float


class Table(NamedTuple):
    """Tilings, as a column for each of their numbers."""

    swap: Any
    block_m: Any
    consumers: Any
    ping_pong: Any
    defer: Any
    cluster_m: Any
    cluster_n: Any
    cluster_k: Any
    occupancy: Any
    # The bytes of each row in a K tile.
    depth: Any
    # Whether K is split among clusters, as often as fills the GPU.
    fills: Any
    block_n: Any
    prefetches: Any

    @property
    def is_promotable(self) -> bool:
        return bool(not self.defer and self.depth == 128)


def _families() -> Iterator[tuple[tuple[int, ...], range]]:
    """Each one's columns from `block_m` to `fills`, and its widths."""
    multicasts = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2))
    for m, n in multicasts:
        yield (64, 1, 0, 0, m, n, 1, 1, 128, 0), range(8 if m == n == 1 else 32, 257)
        yield (128, 2, 0, 0, m, n, 1, 1, 128, 0), range(8 if m == n == 1 else 56, 257)
    for m, n in multicasts[:4]:
        yield (192, 3, 0, 0, m, n, 1, 1, 128, 0), range(64, 201)
        yield (128, 2, 1, 0, m, n, 1, 1, 128, 0), range(96, 209)
    for m, n in multicasts[1:3]:
        yield (128, 2, 0, 1, m, n, 1, 1, 128, 0), range(160, 257)
        yield (256, 2, 0, 0, m, n, 1, 1, 128, 0), range(96, 209)
        yield (256, 2, 0, 1, m, n, 1, 1, 128, 0), range(96, 137)
    for m, n in multicasts[:3]:
        for rows, widths in ((64, range(32, 257)), (128, range(56, 257)), (192, range(56, 193))):
            yield (rows, rows // 64, 0, 0, m, n, 2, 1, 128, 0), widths
        yield (256, 2, 0, 0, m, n, 2, 1, 128, 0), range(64, 137)
        # Shallower K tiles leave room for the partial sums of the largest tiles.
        yield (192, 3, 0, 0, m, n, 2, 1, 64, 0), range(160, 193)
        yield (128, 2, 0, 0, m, n, 2, 1, 64, 0), range(192, 257)
        yield (256, 2, 0, 0, m, n, 2, 1, 64, 0), range(128, 153)
    for splits in (1, 2, 3, 4, 6, 8):
        yield (64, 1, 0, 0, 1, 1, splits, 2, 128, 0), range(8, 65)
    for splits in (3, 4, 6):
        yield (64, 1, 0, 0, 1, 1, splits, 1, 128, 0), range(32, 137)
        yield (128, 2, 0, 0, 1, 1, splits, 1, 128, 0), range(8, 201 if splits < 6 else 137)
    for splits in (3, 4):
        yield (192, 3, 0, 0, 1, 1, splits, 1, 128, 0), range(96, 145)
    yield (64, 1, 0, 0, 1, 1, 1, 1, 256, 0), range(8, 65)
    for rows, columns in ((64, 64), (64, 128), (128, 128), (128, 192), (128, 256), (192, 192)):
        yield (rows, rows // 64, 0, 0, 1, 1, 1, 1, 128, 1), range(columns, columns + 1)
    for (m, n), columns in itertools.product(multicasts[1:3], (192, 256)):
        yield (128, 2, 0, 0, m, n, 1, 1, 128, 1), range(columns, columns + 1)


class _Tilings(NamedTuple):
    """The table for one layout and type, with what rules most of it out at a glance."""

    table: Array
    # Those of a cluster's tile, and the width of the next narrower one.
    height: Array
    width: Array
    narrower: Array
    # The SMs that a cluster takes if it splits K, and else zero.
    splitting_sms: Array


@functools.cache
def _tilings(m_k_major: bool, n_k_major: bool, itemsize: int) -> _Tilings:
    rows, narrower = [], []
    for (family, widths), swap in itertools.product(_families(), (0, 1)):
        unit = (8 if swap else 16) if (m_k_major if swap else n_k_major) else 32
        for width in widths[::8]:
            row = Table._make((swap, *family, width, 0))
            # Rows shorter than 128 bytes load at half speed.
            if row.depth < 128 and m_k_major and n_k_major:
                continue
            if (width % unit == 0 or (width, unit) == (8, 16)) and (itemsize == 2 or row.is_promotable):
                rows.append(row)
                # Rows of whole cache lines move faster, and may be worth a wider tile.
                is_whole = width % 64 == 0 and (unit == 32 or not swap)
                narrower.append(0 if row.fills else width - (64 if is_whole else unit))
    table = Table(*np.array(rows, np.float64).T)
    sms = table.cluster_m * table.cluster_n * (table.cluster_k + table.fills) / table.occupancy
    height, width = table.block_m * table.cluster_m, table.block_n * table.cluster_n
    splits = table.cluster_k + table.fills > 1
    return _Tilings(np.array(table), height, width, np.array(narrower) * table.cluster_n, sms * splits)


def shape_of(operands: Operands, gpu: Gpu) -> Shape | None:
    """None for a product unlike those that were timed. A tiling's `swap` counts from that of `operands`."""
    problem, (a, b) = operands.problem, (operands.a, operands.b)
    if not operands.is_plain or not operands.mma_type.is_float or problem.block_scales:
        return None
    if operands.main_loop != "wgmma" or not roofline.is_like_those_timed(problem, gpu):
        return None
    out, gemm = operands.epilogue.out, Gemm(operands, ANY_TILING)
    if (out.dtype.itemsize, out.unit_axis, out.alignment) != (2, -1, MAX_ALIGNMENT) or problem.n % 8:
        return None
    # With many tiles it matters most how such an epilogue overlaps the next tile, which no timing here shows.
    if (
        problem.function or operands.matrices
    ) and problem.m * problem.n > 2 * 128 * 128 * gpu.multiprocessors:
        return None

    def side(extent: int, factor: Factor) -> Side:
        pitch = factor.loaded.row_stride * factor.dtype.itemsize
        return Side(extent, factor.k_major, bool(pitch % 128) + bool(pitch % 32))

    # The float8 timings had a scale for each row and each column.
    itemsize = operands.mma_type.itemsize
    return Shape(
        side(problem.m, a),
        side(problem.n, b),
        problem.k,
        itemsize,
        not problem.batch_invariant,
        operands.overlaps == "m",
        max(epilogue_costs.units(gemm) - 2 * (itemsize == 1), 0),
        epilogue_costs.registers(gemm) if problem.function or operands.matrices else 0,
        gpu.multiprocessors,
        1 / roofline.memory_microseconds(1, gpu),
    )


class Estimates:
    """What follows from one shape for each tiling of a table, with a rough time in microseconds."""

    def __init__(self, shape: Shape, table: Table) -> None:
        self.shape, self.table = shape, table
        self.m = np.where(table.swap, shape.n.extent, shape.m.extent)
        self.n = np.where(table.swap, shape.m.extent, shape.n.extent)
        self.a_k_major = np.where(table.swap, shape.n.k_major, shape.m.k_major)
        self.b_k_major = np.where(table.swap, shape.m.k_major, shape.n.k_major)
        self.tiles_m = np.ceil(self.m / (table.block_m * table.cluster_m))
        self.tiles_n = np.ceil(self.n / (table.block_n * table.cluster_n))
        size, tiles = table.cluster_m * table.cluster_n * table.cluster_k, self.tiles_m * self.tiles_n
        resident = _resident_clusters(shape.num_sms)[table.occupancy.astype(int), size.astype(int)]
        all_k_tiles = np.ceil(shape.k * shape.itemsize / table.depth)
        self.splits = np.where(table.fills, np.maximum(np.minimum(resident // tiles, all_k_tiles // 4), 1), 1)
        self.k_tiles = np.ceil(all_k_tiles / (table.cluster_k * self.splits))
        self.waves = np.ceil(tiles * self.splits / resident)
        self.blocks = tiles * self.splits * size
        self.busy = np.minimum(self.blocks / self.waves / shape.num_sms, 1)
        self._size_pipeline()
        self._add_up()

    def of_rows(self, rows: Any, table: Table) -> Estimates:
        """`table` holds those rows. They may differ in their prefetch, which no estimate here depends on."""
        chosen = copy.copy(self)
        vars(chosen).update((name, x[rows]) for name, x in vars(self).items() if isinstance(x, np.ndarray))
        chosen.table = table
        return chosen

    def _size_pipeline(self) -> None:
        table = self.table
        self.stage_bytes = (table.block_m + table.block_n) * table.depth
        # As `Store.chunks` cuts a tile.
        widest, unit = np.where(table.swap, 4096 * table.consumers / table.block_m, 64), 16 - 8 * table.swap
        each = np.ceil(np.ceil(table.block_n / widest) / table.cluster_k)
        chunk = np.ceil(table.block_n / (each * table.cluster_k * unit)) * unit
        self.inbox = 4 * table.block_m * each * chunk * (table.cluster_k - 1)
        rows = np.where(table.swap, 64 * table.consumers, table.block_m * (1 + table.ping_pong))
        staging = 2 * rows * np.minimum(np.where(table.cluster_k > 1, chunk, table.block_n), 64)
        room = _SHARED_BYTES / table.occupancy - self.inbox - staging
        self.stages = np.minimum(room // self.stage_bytes, sm90.MOST_STAGES)

    def _add_up(self) -> None:
        shape, table, area = self.shape, self.table, self.table.block_m * self.table.block_n
        # A block that shares its SM takes longer over each K tile.
        steps = self.waves * self.k_tiles * np.maximum(self.blocks / self.waves / shape.num_sms, 1)
        promoting = np.where(table.consumers - table.ping_pong > 1, 1.15, 1.5) if shape.itemsize == 1 else 1
        self.multiply = steps * area * table.depth / 8.1e6 * (1 + 0.2 * self.busy) * promoting
        rows, columns = table.block_m / table.cluster_n, table.block_n / table.cluster_m
        fetched = (rows + columns) * table.depth
        # TMA spends as long on half a cache line as on a whole one.
        is_shallow = table.depth < 128
        short_a = is_shallow & self.a_k_major
        short_b = np.where(self.b_k_major, is_shallow, table.block_n % 64 > 0)
        self.wasted = (rows * short_a + columns * short_b) * table.depth
        # An SM takes in 64 bytes a cycle.
        self.intake = steps * np.maximum(self.stage_bytes, fetched + self.wasted) / 125e3
        self.l2 = self.blocks * self.k_tiles * fetched / 10e6
        m, n = shape.m.extent, shape.n.extent
        self.dram = ((m + n) * shape.k * shape.itemsize + 2 * m * n) / shape.bytes_per_microsecond
        self.latency = self.waves * self.k_tiles / np.maximum(self.stages - 1, 1)
        self.writes = np.where(table.ping_pong + table.defer, 1 + 0.2 * (self.waves - 1), self.waves)
        self.write = self.writes * (0.3 + area / table.cluster_k / 25e3 + self.inbox / 30e3)
        reduce = np.where(self.splits > 1, 1.2 + self.splits * m * n * 8 / 6e6, 0)
        terms = (self.multiply, self.intake, self.l2, self.dram, self.latency)
        start = 1.8 + 0.2 * (table.cluster_m * table.cluster_n * table.cluster_k > 1)
        self.rough = (
            start + np.sqrt(np.sqrt(sum(np.square(np.square(x)) for x in terms))) + self.write + reduce
        )

    def is_worth_timing(self) -> Any:
        shape, table = self.shape, self.table
        registers = table.block_n * table.block_m / np.where(table.ping_pong, 128, 128 * table.consumers)
        is_promoted = shape.itemsize == 1
        registers = registers * (1 + is_promoted + table.defer / 2) + shape.epilogue_registers
        most = sm90.most_registers(is_promoted)[table.occupancy.astype(int), table.consumers.astype(int)]
        is_split = (table.cluster_k > 1) | (table.fills > 0)
        return (
            (registers <= most)
            & (self.stages >= _FEWEST_STAGES)
            & (table.block_n >= 8 * table.cluster_m)
            & ((table.fills == 0) | (self.splits > 1))
            & (~is_split | (shape.may_split & (self.waves == 1) & (self.k_tiles >= 2)))
            & ((table.defer == 0) | (self.waves > 1))
            # A block that is wholly outside the result only loads zeros, and slowly.
            & (self.m > table.block_m * (table.cluster_m - 1))
            & (self.n > table.block_n * (table.cluster_n - 1))
        )

    def zeros(self) -> tuple[Any, Any]:
        """The rows of zeros that a cluster's last tile loads, of A and of B."""
        table, overlaps = self.table, self.shape.overlaps
        rows = np.where(
            overlaps & (table.swap == 0), table.block_m, self.tiles_m * table.cluster_m * table.block_m
        )
        moves = overlaps & (table.swap == 1) & (self.splits == 1)
        columns = np.where(moves, table.block_n, self.tiles_n * table.cluster_n * table.block_n)
        return np.maximum(rows - self.m, 0), np.maximum(columns - self.n, 0)

    def features(self) -> Array:
        shape, table = self.shape, self.table
        a = self.a_k_major, np.where(table.swap, shape.n.straddling, shape.m.straddling)
        b = self.b_k_major, np.where(table.swap, shape.m.straddling, shape.n.straddling)
        terms = (self.multiply, self.intake, self.l2, self.dram, self.latency, self.write, 1.8)
        height, width = table.block_m * table.cluster_m, table.block_n * table.cluster_n
        sizes = (
            *(table.block_m, table.block_n, table.cluster_m, table.cluster_n, table.cluster_k, table.depth),
            *(self.splits, self.stages, self.k_tiles, self.waves, self.tiles_m, self.tiles_n),
            self.blocks / self.waves / shape.num_sms,
            # The bytes in flight that no other block asks for too.
            self.stages * self.dram / (self.waves * self.k_tiles),
            *(1 + zeros for zeros in self.zeros()),
        )
        flags = (table.swap, table.ping_pong, table.defer, table.occupancy, table.consumers, shape.itemsize)
        columns = (
            *(term / self.rough for term in terms),
            *map(np.log2, sizes),
            *(self.tiles_m * height / self.m, self.tiles_n * width / self.n, self.busy),
            *(table.prefetches, self.wasted / self.stage_bytes, self.inbox / 65536),
            *(*flags, *a, *b, table.block_n % 64 == 0, table.block_n % 16 == 0, table.cluster_k > 1),
        )
        features = np.empty((len(self.rough), len(columns)))
        for number, column in enumerate(columns):
            features[:, number] = column
        return features

    def knobs(self, row: int) -> Knobs:
        """`stages` and `store_buffers` are upper bounds."""
        own = Table(*(int(column[row]) for column in self.table))
        return {
            "block_m": own.block_m,
            "block_n": own.block_n,
            "block_k": own.depth // self.shape.itemsize,
            "stages": sm90.MOST_STAGES,
            "teams": own.consumers,
            "ping_pong": bool(own.ping_pong),
            "cluster_m": own.cluster_m,
            "cluster_n": own.cluster_n,
            "store_buffers": 2,
            "defer": bool(own.defer),
            "cluster_k": own.cluster_k,
            "occupancy": own.occupancy,
            "swap": bool(own.swap),
            "parts": int(self.splits[row]),
            "band": _GROUP_ROWS // max(own.block_m, 128) // own.cluster_m,
            "prefetch": own.prefetches * (2 if self.stage_bytes[row] < _SMALL_STAGE_BYTES else 1),
        }


def row_of(knobs: Knobs, itemsize: int) -> Table:
    """The row of a table that stands for these knobs."""
    names = "swap block_m teams ping_pong defer cluster_m cluster_n cluster_k occupancy".split()  # noqa: SIM905
    rest = knobs["block_k"] * itemsize, knobs["parts"] > 1, knobs["block_n"], knobs["prefetch"] > 0
    return Table._make((*(knobs[name] for name in names), *rest))


@functools.cache
def _resident_clusters(num_sms: int) -> Array:
    """By occupancy and cluster size."""
    return np.array([[sm90.resident_clusters(size or 1, x, num_sms) for size in range(9)] for x in range(3)])


def shortlist(shape: Shape) -> Estimates:
    """The tilings with the lowest rough estimates, each without and with a prefetch."""
    tilings = _tilings(shape.m.k_major, shape.n.k_major, shape.itemsize)
    n = np.where(tilings.table[0], shape.m.extent, shape.n.extent)
    tiles_m, tiles_n = (
        np.ceil((shape.m.extent + shape.n.extent - n) / tilings.height),
        np.ceil(n / tilings.width),
    )
    # A tile is too wide if a narrower one covers N in as many tiles. K is split only within one wave.
    fits = (tiles_n * tilings.narrower < n) & (tiles_m * tiles_n * tilings.splitting_sms <= shape.num_sms)
    tight = tilings.table.compress(fits, axis=1)
    found = Estimates(shape, Table(*tight))
    (able,) = found.is_worth_timing().nonzero()
    best = able[found.rough[able].argsort(kind="stable")[:SHORTLIST]].repeat(2)
    return found.of_rows(best, Table(*tight.take(best, axis=1))._replace(prefetches=np.arange(len(best)) % 2))


@functools.lru_cache(8)
def ranking(shape: Shape) -> tuple[Estimates, Array]:
    """The shortlist, and the microseconds of each tiling there."""
    found = shortlist(shape)
    area = found.table.block_m * found.table.block_n / found.table.cluster_k
    epilogue = np.where(found.table.ping_pong, found.writes, found.waves) * epilogue_costs.of_tile(
        shape.epilogue_units, area
    )
    return found, network.corrected(__package__, found.rough, found.features()) + epilogue


def microseconds(shape: Shape, knobs: Knobs) -> float | None:
    """The time of the product and any reduction, if the tiling is on the shortlist."""
    found, times = ranking(shape)
    matches = (np.transpose(found.table) == row_of(knobs, shape.itemsize)).all(1) & (
        found.splits == knobs["parts"]
    )
    return float(times[matches][0]) if matches.any() else None
