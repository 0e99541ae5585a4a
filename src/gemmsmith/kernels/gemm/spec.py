"""What a tensor-core GEMM is compiled for: a tiling, and one value for each part that plugs into a main loop.

    global memory -Load-> shared memory -Transform-> MMA -Accumulate-> epilogue -Store-> global memory

The Schedule says which tiles there are. Every part reports its own shared memory and registers, so a planner
knows what fits without compiling. Sizes and strides are not in a spec, and reading one loads no language.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import Scheme
from gemmsmith.core.structure import Pattern, Structure
from gemmsmith.kernels.slices.spec import NATIVE_DEPTH, SourceSpec
from gemmsmith.kernels.spec import BlockScaleSpec, EpilogueSpec, RaggedSpec, TensorSpec

MainLoop = Literal["mma", "wgmma", "tcgen05"]
# How results leave the registers: through shared memory and TMA, through shared memory and the threads, or
# straight to global memory.
Route = Literal["tma", "staged", "direct"]

WARPGROUP = 128
# The bytes of a row that are stored at a time.
CHUNK_BYTES = 128
# The elements of a transposed chunk.
_TRANSPOSED_CHUNK = 4096
# The K blocks whose scales a consumer keeps in shared memory.
TABLE_RUNS = 16
# The blocks of slices whose ranges it keeps there.
TABLE_RANGES = 64
# The side of the squares in which a tile may arrive transposed. wgmma reads each either way round.
TRANSPOSED_SQUARE = 64
_TILE_ALIGNMENT, _BARRIER_BYTES, _VOTE_BYTES = 1024, 640, 256
_TMA_ALIGNMENT = 128
_WIDEST_SCALED_SUMS = 32
# The shared memory that each block costs beside what it asks for.
_RESERVED_BYTES = 1024


@dataclass(frozen=True)
class Tiling:
    """One block computes `block_m` x `block_n` results, from a pipeline of K tiles `block_k` long."""

    block_m: int
    block_n: int
    block_k: int
    num_stages: int
    # The consumer warpgroups. They share a tile's rows, or with `ping_pong` take whole tiles in turn. Under
    # tcgen05 they only run the epilogue.
    num_consumers: int
    ping_pong: bool = False
    # Blocks along M share their loads of B, and blocks along N those of A. Under tcgen05, two blocks along M
    # are a pair, which shares each MMA.
    cluster_m: int = 1
    cluster_n: int = 1
    # The chunks of results that a consumer may have on their way out.
    store_buffers: int = 2
    # Whether a tile's results leave while the next tile is multiplied.
    defer_store: bool = False
    # Blocks along K each sum a share of it, and add up their tiles through shared memory.
    cluster_k: int = 1
    # The blocks that fit on an SM. With two, the next kernel can start beside this one.
    occupancy: int = 1

    @property
    def cluster_size(self) -> int:
        return self.cluster_tiles * self.cluster_k

    @property
    def cluster_tiles(self) -> int:
        """The tiles of the result that a cluster computes at once."""
        return self.cluster_m * self.cluster_n

    @property
    def partners(self) -> int:
        """The blocks in one block's row or column of the cluster, itself included."""
        return self.cluster_m + self.cluster_n - 1

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.block_m * self.cluster_m, self.block_n * self.cluster_n

    @property
    def square(self) -> int:
        """The side of the smallest square that clusters' tiles fill."""
        return math.lcm(*self.cluster_tile)

    def lower_tiles(self, squares: Any) -> Any:
        """The clusters' tiles in the squares on and below the diagonal, with this many squares a side."""
        return squares * (squares + 1) // 2 * (self.square**2 // math.prod(self.cluster_tile))

    @property
    def consumer_rows(self) -> int:
        return self.block_m if self.ping_pong else self.block_m // self.num_consumers

    def in_complex_numbers(self) -> Tiling:
        """What a tile of a real product covers of the complex one that it stands for."""
        return replace(self, block_n=self.block_n // 2, block_k=self.block_k // 2)


class Part:
    """A piece of a kernel, which knows what it allocates."""

    def shared_bytes(self, gemm: GemmSpec) -> int:
        """The shared memory that it takes beside the pipeline's stages."""
        return 0

    def registers(self, gemm: GemmSpec) -> float:
        """The registers of each consumer thread that its fragments take."""
        return 0


@dataclass(frozen=True)
class Load(Part):
    """Loads a dense operand. The last axis of its tensor is contiguous: K if `k_major`, else M or N."""

    dtype: DType
    k_major: bool

    def tile_bytes(self, extent: int, block_k: int) -> int:
        """Its share of one stage."""
        return extent * block_k * self.dtype.itemsize


@dataclass(frozen=True)
class LoadRepeatingRows(Load):
    """Fills a tile that hangs over the last row with rows that exist, since TMA is slow over zeros."""


@dataclass(frozen=True)
class LoadBeside(Load):
    """Fills each half of B's tile from a matrix of its own, for two products of one A. Only under wgmma."""


@dataclass(frozen=True)
class LoadJoined(Load):
    """Loads the K tiles of one matrix and then another's, for the sum of two products. Not under mma."""


@dataclass(frozen=True)
class LoadTriangle(Load):
    """Reads a stored triangle where it lies, and a copy of its diagonal blocks."""

    structure: Structure


@dataclass(frozen=True)
class LoadGathered(Load):
    """Picks each row along the ragged axis by its number. Only under wgmma, and for one of the operands."""


@dataclass(frozen=True)
class LoadSlices(Load):
    """Loads each narrow slice of a float32 operand once, for several MMAs."""

    scheme: Scheme
    # The operand itself, which the guard reads.
    source: SourceSpec
    # Whether each block has a range, as `slices/ranges.py` describes.
    has_ranges: bool = False

    def tile_bytes(self, extent: int, block_k: int) -> int:
        return self.scheme.pieces * super().tile_bytes(extent, block_k)


@dataclass(frozen=True)
class LoadUnsplit(LoadSlices):
    """Loads a float32 operand as it is, for `Split` to make its slices."""

    def tile_bytes(self, extent: int, block_k: int) -> int:
        return Load.tile_bytes(self, extent, block_k)


@dataclass(frozen=True)
class LoadMixed(Load):
    """For an operand whose layout differs between the products of a grouped launch."""

    # Whether threads load it an element at a time, with any strides. It then uses only one of its stages.
    strided: bool
    # Whether it runs along K in some products and across it in others.
    transposing: bool


@dataclass(frozen=True)
class LoadFloat64(Load):
    """Loads float64 with any strides, or complex128 as pairs of it. Only under mma."""

    tensor: TensorSpec


@dataclass(frozen=True)
class GroupScales:
    """The scales of quantised codes, and any zero points: each a row for every group along K."""

    dtype: DType
    # The length of K that shares a scale, or 0 for all of it, and the rows that do.
    group: int
    group_rows: int = 1
    zeros: DType | None = None

    @property
    def arrays(self) -> dict[str, DType]:
        return {"scales": self.dtype} | ({} if self.zeros is None else {"zeros": self.zeros})

    def tile_shape(self, dtype: DType, rows: int, block_k: int) -> tuple[int, int]:
        """That of one array for a tile of codes. Its rows are widened to where TMA can start the next."""
        lines = round_up(ceildiv(rows, self.group_rows), _TMA_ALIGNMENT // dtype.itemsize)
        return max(block_k // (self.group or block_k), 1), lines


@dataclass(frozen=True)
class LoadCodes(Load):
    """Loads the 8-bit codes of a K-major A, or words of 4-bit ones, and their scales, for `Decode`."""

    # What the 4-bit codes stand for.
    values: tuple[float, ...] = ()
    scales: GroupScales | None = None

    def tile_bytes(self, extent: int, block_k: int) -> int:
        size, scales = extent * block_k // (2 if self.values else 1), self.scales
        if scales is None:
            return size
        types = scales.arrays.values()
        return size + sum(math.prod(scales.tile_shape(x, extent, block_k)) * x.itemsize for x in types)


@dataclass(frozen=True)
class LoadMicroscaled(Load):
    """Loads K-major float8 codes, and for each row a word of four e8m0 scales, for `Microscale`."""

    def tile_bytes(self, extent: int, block_k: int) -> int:
        """A block of a pair holds half of B's codes, but all of its scales."""
        return super().tile_bytes(extent, block_k) + 4 * scale_words(2 * extent)


@dataclass(frozen=True)
class Transform(Part):
    """Takes A's tile from shared memory to the MMA. This one hands it over where it lies."""

    # Whether the main loop of wgmma issues mma.sync instead, which is quicker on the narrowest tiles. Only
    # `Decode` can.
    mma_sync: bool = False


@dataclass(frozen=True)
class Decode(Transform):
    """Reads A's codes into registers, and turns them into B's type there. Not under tcgen05."""

    # Whether every weight must be rounded with its scale, so that no tiling changes a bit.
    rounds_weights: bool = True

    def is_wgmma(self, gemm: GemmSpec) -> bool:
        return gemm.main_loop == "wgmma" and not self.mma_sync

    def scales_sums(self, gemm: GemmSpec) -> bool:
        """Whether each group's sums are scaled in place of its weights: where a thread has fewer of them."""
        assert isinstance(gemm.a, LoadCodes)
        tiling, scales = gemm.tiling, gemm.a.scales
        if scales is None or self.rounds_weights or self.is_wgmma(gemm):
            return False
        # Scaling two weights takes one instruction, or five in float32.
        saved = (scales.group or tiling.block_k) / 4 * (5 if scales.dtype.itemsize == 4 else 1)
        return tiling.block_n < saved and tiling.block_n <= _WIDEST_SCALED_SUMS

    def depth(self, gemm: GemmSpec) -> int:
        """The K of one fragment. Under wgmma two take turns, and share 32 registers or fewer."""
        assert isinstance(gemm.a, LoadCodes)
        tiling, scales = gemm.tiling, gemm.a.scales
        if scales is not None and self.scales_sums(gemm):
            return min(scales.group or 128, tiling.block_k, 128)
        is_roomy = tiling.consumer_rows == 64 and tiling.block_k > 64
        is_crowded = tiling.occupancy > 1 and tiling.num_consumers > 1
        return 32 if self.is_wgmma(gemm) and (is_crowded or not is_roomy) else 64

    def shared_bytes(self, gemm: GemmSpec) -> int:
        """Room for each consumer's table of 16 values."""
        return _TMA_ALIGNMENT * gemm.tiling.num_consumers

    def registers(self, gemm: GemmSpec) -> float:
        """mma.sync takes each step of 16 as soon as it is decoded."""
        depth = 2 * self.depth(gemm) if self.is_wgmma(gemm) else 16
        fragments = gemm.tiling.consumer_rows * depth * gemm.b.dtype.itemsize / 4 / WARPGROUP
        return fragments + self.scales_sums(gemm) * gemm.tile_registers


@dataclass(frozen=True)
class Microscale(Transform):
    """Copies both operands' scales to tensor memory, for the MMA to apply. Only under tcgen05."""


@dataclass(frozen=True)
class Split(Transform):
    """Splits A's float32 tile in registers, and an unsplit B's in shared memory. Not under tcgen05."""

    def shared_bytes(self, gemm: GemmSpec) -> int:
        tiling, b = gemm.tiling, gemm.b
        per_element = b.scheme.pieces * b.scheme.dtype.itemsize if isinstance(b, LoadUnsplit) else 0
        return gemm.epilogue_tiles[0] * tiling.block_n * tiling.block_k * per_element + _VOTE_BYTES

    def registers(self, gemm: GemmSpec) -> float:
        assert isinstance(gemm.a, LoadSlices)
        tiling, scheme = gemm.tiling, gemm.a.scheme
        return tiling.consumer_rows * tiling.block_k * scheme.pieces * scheme.dtype.itemsize / 4 / WARPGROUP


@dataclass(frozen=True)
class Fragments(Transform):
    """Reads float64 tiles into registers a step ahead. Complex ones give each result two accumulators."""


@dataclass(frozen=True)
class Schedule(Part):
    """Deals out the tiles of a batch of matrices."""

    # Whether K is split. The result then has a leading axis, with a partial sum for each split.
    split_k: bool = False
    # The zero tiles to skip, and whether half of the result is a mirror image.
    pattern: Pattern = Pattern()  # noqa: RUF009
    ragged: RaggedSpec | None = None
    # For a grouped launch, the most products that it takes. Each has a value of every parameter.
    capacity: int = 0
    # The axis along which a tile that would hang over the edge moves back inside, since TMA is slow over
    # zeros. Some results are then written twice, with the same bits.
    overlaps: Literal["m", "n"] | None = None
    # Takes only the tiles to which the guard of `kernels/residues` gave this verdict.
    only: int | None = None

    @property
    def ragged_axis(self) -> str | None:
        return None if self.ragged is None else self.ragged.axis


@dataclass(frozen=True)
class Accumulate(Part):
    """Leaves the whole sum to the tensor cores."""

    def registers(self, gemm: GemmSpec) -> float:
        return 0 if gemm.main_loop == "tcgen05" else gemm.tile_registers


@dataclass(frozen=True)
class Promote(Accumulate):
    """Moves the tensor cores' sum to a float32 total after each 128 of K, times any block scales."""

    scales: tuple[BlockScaleSpec, ...] = ()

    def shared_bytes(self, gemm: GemmSpec) -> int:
        (consumers, rows), total = gemm.epilogue_tiles, 0
        for scale in self.scales:
            lines, span = (rows, 1) if scale.side == "a" else (gemm.tiling.block_n, scale.span)
            total += round_up(consumers * TABLE_RUNS * table_pitch(lines, span) * 4, _TILE_ALIGNMENT)
        return total

    def registers(self, gemm: GemmSpec) -> float:
        tiling = gemm.tiling
        if gemm.main_loop == "tcgen05":
            # A lane of tensor memory holds a whole row, however few rows there are.
            return 2 * tiling.block_n / tiling.num_consumers
        by_columns = any(scale.side == "b" and scale.span == 1 for scale in self.scales)
        prefetched = by_columns * TABLE_RUNS * tiling.block_n // tiling.consumer_rows
        return gemm.tile_registers * (2 + prefetched / tiling.block_n)


@dataclass(frozen=True)
class Guard(Accumulate):
    """Adds up the products of slices, and sums natively whatever the slices cannot hold."""

    scheme: Scheme
    # Whether it takes only the tiles that a product of float16 slices has left.
    is_fallback: bool = False
    # Whether K is so short that a compensated total would never be folded. Only with ranges.
    is_short: bool = False

    @property
    def is_masked(self) -> bool:
        """Whether the fallback mask decides which tiles it takes."""
        return self.scheme.is_scaled or self.is_fallback

    def shared_bytes(self, gemm: GemmSpec) -> int:
        (consumers, rows), tiling = gemm.epilogue_tiles, gemm.tiling
        native = consumers * 4 * NATIVE_DEPTH * (rows + tiling.block_n)
        if self.scheme.is_scaled:
            return native
        measured = sum(type(load) is LoadSlices and load.has_ranges for load in (gemm.a, gemm.b))
        ranges = 4 * consumers * TABLE_RANGES * measured
        # The warps add up a tile to see whether it is finite. With mma.sync several of them hold parts of
        # one row, and a thread has up to eight rows. An A in registers gives each warp whole rows if it can.
        has_whole_rows = isinstance(gemm.transform, Split) and tiling.consumer_rows % 64 == 0
        shares_rows = gemm.main_loop == "mma" and not has_whole_rows
        return native + ranges + 4 * WARPGROUP * tiling.num_consumers * (1 + 8 * shares_rows)

    def registers(self, gemm: GemmSpec) -> float:
        """The total, a partial sum, and with several slices one more."""
        return (3 if self.scheme.pieces > 1 and not self.is_short else 2) * gemm.tile_registers


@dataclass(frozen=True)
class Store(Part):
    """Takes finished accumulators through the epilogue to global memory."""

    route: Route
    # The epilogue's inputs that TMA brings into the staging buffers. With one output: one, in ping-pong.
    prefetched: tuple[str, ...] = ()
    # Whether the result's columns are contiguous, so that chunks are transposed on their way to TMA.
    transposed: bool = False

    def chunks(self, gemm: GemmSpec) -> list[tuple[int, int]]:
        """The first column and the width of each chunk. Blocks along K get about equal shares of them."""
        columns, blocks, dtype = gemm.result_tiling.block_n, gemm.tiling.cluster_k, gemm.epilogue.out.dtype
        # A transposed chunk of any width has whole rows, so taller ones can be narrower.
        widest = _TRANSPOSED_CHUNK // gemm.tiling.consumer_rows // 8 * 8 if self.transposed else CHUNK_BYTES
        if blocks == 1:
            return chunks(columns, dtype, widest)
        count = round_up(len(chunks(columns, dtype, widest)), blocks)
        unit = 8 if self.transposed or self.route == "direct" else max(32 // dtype.itemsize, 8)
        return chunks(columns, dtype, round_up(ceildiv(columns, count), unit))

    def inbox_shape(self, gemm: GemmSpec) -> tuple[int, int, int, int]:
        """What other blocks along K send: by consumer, chunk that it finishes, sender and element."""
        (consumers, rows), pieces, blocks = gemm.epilogue_tiles, self.chunks(gemm), gemm.tiling.cluster_k
        return consumers, ceildiv(len(pieces), blocks), blocks - 1, rows * pieces[0][1]

    def shared_bytes(self, gemm: GemmSpec) -> int:
        inbox = round_up(4 * math.prod(self.inbox_shape(gemm)), _TILE_ALIGNMENT)
        if self.route == "direct":
            return inbox
        (consumers, rows), tiling, dtype = gemm.epilogue_tiles, gemm.result_tiling, gemm.epilogue.out.dtype
        widths = [width for _, width in self.chunks(gemm)]
        if self.transposed:
            columns = min(len(widths), tiling.store_buffers) * widths[0]
        else:
            # A narrower last chunk has a buffer of its own.
            whole = min(widths.count(widths[0]), tiling.store_buffers)
            columns = whole * widths[0] + tiling.block_n % widths[0]
        return inbox + consumers * rows * columns * dtype.itemsize

    def registers(self, gemm: GemmSpec) -> float:
        return gemm.tiling.defer_store * gemm.tile_registers * gemm.epilogue.out.dtype.itemsize / 4


@dataclass(frozen=True)
class StoreComplex(Store):
    """Takes the pairs of accumulators of a complex `Fragments` through the epilogue."""

    def chunks(self, gemm: GemmSpec) -> list[tuple[int, int]]:
        return [(start, 16) for start in range(0, gemm.tiling.block_n, 16)]

    def shared_bytes(self, gemm: GemmSpec) -> int:
        return gemm.tiling.block_m * self.chunks(gemm)[0][1] * gemm.a.dtype.itemsize


@dataclass(frozen=True)
class GemmSpec:
    main_loop: MainLoop
    tiling: Tiling
    a: Load
    b: Load
    # The type in which the tensor cores sum.
    accumulator: DType
    epilogue: EpilogueSpec
    store: Store
    batch_axes: int
    # What M, N and K are known to be multiples of.
    multiples: tuple[int, int, int] = (1, 1, 1)
    transform: Transform = Transform()
    schedule: Schedule = Schedule()
    accumulate: Accumulate = Accumulate()
    # Whether L2 is asked for the first K tiles while the previous kernel ends. Not under mma.
    prefetches: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return self.a, self.b, self.transform, self.schedule, self.accumulate, self.store

    @property
    def products(self) -> Sequence[tuple[int, int]]:
        """The pairs of slices, A's first, that are multiplied in each K tile."""
        return self.a.scheme.products if isinstance(self.a, LoadSlices) else ((0, 0),)

    @property
    def is_complex(self) -> bool:
        """Whether it stands for a complex product, of half its N and K."""
        return isinstance(self.a, LoadSlices) and self.a.source.complex_as is not None

    @property
    def producer_threads(self) -> int:
        """Those that load under wgmma. Rows are gathered by the whole warpgroup, where registers allow."""
        gathers = isinstance(self.a, LoadGathered) or isinstance(self.b, LoadGathered)
        return WARPGROUP if gathers and self.tiling.occupancy == 1 else 32

    @property
    def result_tiling(self) -> Tiling:
        """What a tile covers of the result. Two products side by side have half of its columns each."""
        tiling = self.tiling
        return replace(tiling, block_n=tiling.block_n // 2) if isinstance(self.b, LoadBeside) else tiling

    @property
    def epilogue_tiles(self) -> tuple[int, int]:
        """How many tiles a block finishes side by side, and the rows of each."""
        if self.main_loop == "wgmma":
            return self.tiling.num_consumers, self.tiling.consumer_rows
        return 1, self.tiling.block_m

    @property
    def tile_registers(self) -> float:
        """What one 32-bit fragment of the result's tile takes of each consumer thread."""
        return self.tiling.consumer_rows * self.tiling.block_n / WARPGROUP

    @property
    def conflict(self) -> str | None:
        """Why its parts do not make a kernel together, if they do not."""
        schedule, store, axis = self.schedule, self.store, self.schedule.ragged_axis
        is_masked = isinstance(self.accumulate, Guard) and self.accumulate.is_masked
        has_block_scales = isinstance(self.accumulate, Promote) and self.accumulate.scales
        decodes = isinstance(self.transform, Decode)
        if decodes != isinstance(self.a, LoadCodes) or (decodes and self.main_loop == "tcgen05"):
            return "only Decode takes codes, and only as the A of mma or wgmma"
        is_single = not (axis or schedule.capacity)
        if isinstance(self.transform, Microscale) and not (is_single and self.main_loop == "tcgen05"):
            return "Microscale takes one dense product, to tcgen05"
        if isinstance(self.transform, Split) and not (is_single and self.main_loop != "tcgen05"):
            return "Split takes one dense product, to mma or wgmma"
        if isinstance(self.a, LoadFloat64) and not (is_single and self.main_loop == "mma"):
            return "float64 takes one dense product, to mma"
        if schedule.pattern and (schedule.split_k or axis):
            return "a pattern goes with neither split-K nor a ragged axis"
        if schedule.capacity and (axis or is_masked or self.tiling.defer_store):
            return "a grouped launch has no ragged axis, fallback mask or deferred store"
        is_spaced = all(load.k_major and load.dtype.itemsize == 1 for load in (self.a, self.b))
        if axis == "k" and (((self.a.k_major or self.b.k_major) and not is_spaced) or has_block_scales):
            return "a ragged K takes no block scales, and K-major operands only if both are bytes"
        if axis == "n" and (store.route != "direct" or store.prefetched):
            return "whole chunks of results or of an epilogue input would reach into the next group"
        if store.transposed and (store.route != "tma" or store.prefetched or axis or schedule.pattern.gram):
            return "chunks are transposed only for TMA, and neither clipped, mirrored nor prefetched"
        if schedule.overlaps and (axis or schedule.pattern or has_block_scales or self.epilogue.c):
            return "tiles overlap only in a plain grid, with no block scales and no c"
        if self.prefetches and (self.main_loop == "mma" or schedule.capacity):
            return "only TMA prefetches, and only for one product"
        return self._cluster_conflict

    @property
    def _cluster_conflict(self) -> str | None:
        tiling, schedule = self.tiling, self.schedule
        if self.main_loop != "wgmma" and (tiling.cluster_k > 1 or tiling.occupancy > 1):
            return "only wgmma splits K within a cluster, or sets its occupancy"
        if tiling.cluster_k == 1:
            return None
        if tiling.ping_pong or tiling.defer_store or isinstance(self.accumulate, Guard):
            return "split-K within a cluster goes with neither ping-pong, deferred stores nor slices"
        if schedule.split_k or schedule.pattern or schedule.capacity or schedule.ragged_axis == "k":
            return "split-K within a cluster needs every tile to sum the whole of one K"
        return None

    @cached_property
    def registers(self) -> float:
        return sum(part.registers(self) for part in self.parts)

    @cached_property
    def stage_bytes(self) -> int:
        tiling = self.tiling
        # Each block of a pair holds half of B's tile.
        columns = tiling.block_n // tiling.cluster_m if self.main_loop == "tcgen05" else tiling.block_n
        return self.a.tile_bytes(tiling.block_m, tiling.block_k) + self.b.tile_bytes(columns, tiling.block_k)

    @cached_property
    def fixed_shared_bytes(self) -> int:
        """An upper bound on the shared memory of everything but the stages."""
        return _TILE_ALIGNMENT + _BARRIER_BYTES + sum(part.shared_bytes(self) for part in self.parts)

    def stages_within(self, shared_bytes: int, blocks: int = 0) -> int:
        """`shared_bytes` is the most that a block may have. An SM holds `blocks`, or else the tiling's."""
        share = (shared_bytes + _RESERVED_BYTES) // (blocks or self.tiling.occupancy) - _RESERVED_BYTES
        return (share - self.fixed_shared_bytes) // self.stage_bytes


def scale_words(lines: int) -> int:
    """The words that the scales of a tile with this many rows or columns take. They move 128 at a time."""
    return round_up(lines, 128)


def table_pitch(lines: int, span: int) -> int:
    """The words that one K block's scales take in shared memory. The padding spreads them over the banks."""
    return lines // math.gcd(lines, span) + 2


def chunks(columns: int, dtype: DType, widest: int = CHUNK_BYTES) -> list[tuple[int, int]]:
    """The first column and the width of each chunk that a tile's results are stored in."""
    width = min(CHUNK_BYTES // dtype.itemsize, columns, widest)
    return [(start, min(width, columns - start)) for start in range(0, columns, width)]
