"""The tensor-core GEMM on one problem: what a tiling makes of it, as a kernel's spec and as steps.

Dense and ragged products in every encoding come through here. Which tilings are tried, and how long they
take, is for the algorithms in `tensor_cores.py` and `emulate.py` to say.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from gemmsmith.backends.tile import ragged
from gemmsmith.backends.tile.arguments import (
    REDUCE_NOTE,
    Side,
    block_scale_arguments,
    block_scale_specs,
    epilogue_arguments,
    epilogue_arrays,
    epilogue_spec,
    tensor_spec,
)
from gemmsmith.backends.tile.stage import Factor, FusedFactor, SlicedFactor, stage, suits_tma
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, SCALE_BLOCK, Operand, Problem
from gemmsmith.core.structure import Pattern
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import (
    Accumulate,
    Decode,
    GemmSpec,
    Guard,
    Load,
    Microscale,
    Promote,
    Route,
    Schedule,
    Split,
    Store,
    Tiling,
    Transform,
)
from gemmsmith.kernels.spec import EpilogueSpec, RaggedSpec
from gemmsmith.planner.algorithm import Knob, Knobs
from gemmsmith.planner.builder import Builder, KernelArguments, Staged, Tensor, distinct_shape, staged
from gemmsmith.planner.steps import Kernel, Resident

# TMA has five axes, and a product whose K is split spends one on the splits.
MOST_BATCH_AXES = 2
# Stands in where only what does not depend on the tiling is wanted.
ANY_TILING = Tiling(64, 64, 64, 2, 1)
_SIZE_LIMIT = 1 << 30
# The threads that share an element's partial sums in a wider type, if there are more than a few.
_LANES, _FEW_SPLITS = 16, 32
# Up to this many columns, a tile is too small to gain by a way through shared memory.
_NARROW = 16
# The diagonal squares of a gram product are computed whole, so large ones save little.
_LARGEST_SQUARE = 512
# What clusters lose to waiting for the last of them, in units of the longest tile.
_IMBALANCE = 0.1

# No knob is anywhere near this, and it keeps a damaged record from costing time or memory.
_COUNT, _FLAG = range(1, 4097), (False, True)
# Each knob under its stored name, with the field of `Tiling` that it sets.
_TILING_KNOBS = {
    "block_m": ("block_m", Knob(int, _COUNT)),
    "block_n": ("block_n", Knob(int, _COUNT)),
    "block_k": ("block_k", Knob(int, _COUNT)),
    "stages": ("num_stages", Knob(int, _COUNT)),
    "teams": ("num_consumers", Knob(int, _COUNT)),
    "ping_pong": ("ping_pong", Knob(bool, _FLAG, False)),
    "cluster_m": ("cluster_m", Knob(int, _COUNT, 1)),
    "cluster_n": ("cluster_n", Knob(int, _COUNT, 1)),
    "store_buffers": ("store_buffers", Knob(int, _COUNT, 2)),
    "defer": ("defer_store", Knob(bool, _FLAG, False)),
    "cluster_k": ("cluster_k", Knob(int, _COUNT, 1)),
    "occupancy": ("occupancy", Knob(int, (1, 2, 3), 1)),
}
KNOBS = {
    **{name: knob for name, (_, knob) in _TILING_KNOBS.items()},
    "swap": Knob(bool, _FLAG, False),
    "parts": Knob(int, _COUNT, 1),
    "band": Knob(int, _COUNT, 8),
    "prefetch": Knob(int, range(65), 0),
}


def reject_sizes(problem: Problem) -> str | None:
    """Why no tiling could serve, whatever the types."""
    if problem.ragged:
        if reason := ragged.reject(problem):
            return reason
        if problem.ragged != "k":
            # One group has at most all the tiles of a ragged side.
            problem = problem.group(problem.ragged_length)
    # Under batch invariance K is never split.
    most_axes = MOST_BATCH_AXES + problem.batch_invariant
    if len(problem.batch) > most_axes:
        return f"the batch has more than {most_axes} axes that cannot be merged"
    tiles = problem.batch_count * ceildiv(problem.m, 64) * ceildiv(problem.n, 64)
    if max(problem.m, problem.n, problem.k, 8 * tiles) > _SIZE_LIMIT:
        return "a size is too large for its 32-bit indices"
    repeats = any(0 in each.strides[-2:] for each in (problem.a, problem.b) if not each.quantization)
    if repeats and not problem.batch_invariant:
        return "an operand repeats a row or column, which a copy would have to expand"
    return None


class Operands:
    """A problem as the kernel sees it: all that is the same for the dozens of tilings that planning tries.

    With `swap` the kernel computes the transposed product, so that a short M can lie along the instruction's
    adjustable side.
    """

    def __init__(
        self,
        given: Problem,
        target: Target,
        swap: bool = False,
        *,
        is_fallback: bool = False,
        is_short_sum: bool = False,
    ) -> None:
        self._given = given
        self.target, self.main_loop, self.swap = target, target.tensor_core, swap
        self.problem = problem = (given.transposed() if swap else given).with_batch_axis()
        # float16 holds both float8 types, for GPUs that cannot multiply them.
        a, b = (x.dtype for x in (problem.a, problem.b))
        if a.itemsize == b.itemsize == 1 and a.is_float and not target.has_float8:
            a = b = dtypes.float16
        # The type in which the tensor cores multiply, up to its sign or exponent bits.
        self.mma_type = max(b, a, key=lambda dtype: dtype.itemsize)
        if a.itemsize != b.itemsize:
            a = b = self.mma_type
        self.a, self.b = self._stage("a", a), self._stage("b", b)
        self.transform = Split() if isinstance(self.a, FusedFactor) else Transform()
        self.accumulate = Accumulate()
        # Before tcgen05, tensor cores sum float8 products with only about 14 bits.
        is_short = self.mma_type.itemsize == 1 and self.mma_type.is_float and self.main_loop != "tcgen05"
        if isinstance(self.a, SlicedFactor):
            self.accumulate = Guard(self.a.encoding.scheme, is_fallback, is_short_sum)
        elif is_short or problem.block_scales:
            self.accumulate = Promote(block_scale_specs(problem))

    def _stage(self, side: Side, dtype: DType) -> Factor:
        return stage(self.problem, side, dtype)

    @cached_property
    def bytes_moved(self) -> int:
        return ragged.bytes_moved(self.problem)

    @cached_property
    def epilogue(self) -> EpilogueSpec:
        return epilogue_spec(self.problem)

    @cached_property
    def matrices(self) -> dict[str, Operand]:
        """The epilogue's inputs that change along both axes, by the names of its parameters."""
        return {name: x for name, x in epilogue_arrays(self.problem).items() if all(x.strides[-2:])}

    @cached_property
    def transposed(self) -> Operands:
        """The other orientation of a plain product."""
        return Operands(self._given, self.target, not self.swap)

    @property
    def is_plain(self) -> bool:
        """Whether it is a dense product of operands that the tensor cores take as they are loaded."""
        problem, is_dense = self.problem, type(self.a) is type(self.b) is Factor
        return is_dense and self.transform == Transform() and not (problem.ragged or problem.pattern)

    @cached_property
    def overlaps(self) -> Literal["m", "n"] | None:
        """The axis along which tiles may overlap. Neither its operand nor the result is packed along it.

        An epilogue's matrix may be the result itself, which must then be written only once.
        """
        problem, unit_axis = self.problem, self.epilogue.out.unit_axis
        if (
            not self.is_plain
            or self.main_loop != "wgmma"
            or problem.c
            or self.matrices
            or problem.block_scales
        ):
            return None
        return (
            "m" if unit_axis == -1 and self.a.k_major else "n" if unit_axis == -2 and self.b.k_major else None
        )

    @property
    def is_promoted(self) -> bool:
        return isinstance(self.accumulate, Promote)

    @property
    def is_complex(self) -> bool:
        """Whether it stands for a complex product of half its N and K."""
        return isinstance(self.a, SlicedFactor) and self.a.encoding.source.dtype.is_complex

    @cached_property
    def ragged(self) -> RaggedSpec | None:
        """A scheme keeps its promise only on sums of some length, unless it is another's fallback."""
        axis, guard = self.problem.ragged, self.accumulate
        skips = axis == "k" and isinstance(guard, Guard) and not guard.is_fallback
        return axis and RaggedSpec(axis, guard.scheme.shortest if isinstance(guard, Guard) and skips else 0)

    def tiled(self, knobs: Knobs) -> Gemm:
        tiling = Tiling(**{field: knobs[name] for name, (field, _) in _TILING_KNOBS.items()})
        return Gemm(self, tiling, knobs["parts"], knobs["band"], prefetch=knobs["prefetch"])


class Cost(NamedTuple):
    """In microseconds."""

    product: float
    # That of adding up the partial sums, if K is split.
    reduce: float


@dataclass(frozen=True)
class Gemm:
    """For a ragged problem, the counts of tiles are those expected of uneven groups."""

    operands: Operands
    tiling: Tiling
    # The splits of K that were asked for.
    split_k: int = 1
    # The rows of clusters that the schedule visits together.
    group_m: int = 8
    # That of a grouped launch, which all its products must be able to take.
    common_route: Route | None = None
    # The K tiles that each block asks L2 for while the previous kernel ends.
    prefetch: int = 0

    def with_tiling(self, **changes: Any) -> Gemm:
        return replace(self, tiling=replace(self.tiling, **changes))

    def knobs(self) -> Knobs:
        tiling = {name: getattr(self.tiling, field) for name, (field, _) in _TILING_KNOBS.items()}
        launch = {"parts": self.split_k, "band": self.group_m, "prefetch": self.prefetch}
        return {**tiling, "swap": self.operands.swap, **launch}

    @property
    def problem(self) -> Problem:
        return self.operands.problem

    @cached_property
    def k_tiles(self) -> int:
        problem = self.problem
        if problem.ragged == "k":
            return ceildiv(ragged.expected_tiles(problem, self.tiling.block_k), problem.batch_count)
        return ceildiv(problem.k, self.tiling.block_k)

    @cached_property
    def split_tiles(self) -> int:
        """The K tiles of one split. With slices, a split starts where a block of their scales does."""
        unit = (
            max(SCALE_BLOCK // self.tiling.block_k, 1) if isinstance(self.operands.accumulate, Guard) else 1
        )
        return min(round_up(ceildiv(self.k_tiles, self.split_k), unit), self.k_tiles)

    @cached_property
    def splits(self) -> int:
        """Fewer than asked for if the last ones would be empty, as far as the host can know."""
        return self.split_k if self.problem.ragged == "k" else ceildiv(self.k_tiles, self.split_tiles)

    @property
    def ragged_height(self) -> int:
        """A cluster's extent along the ragged axis."""
        height, width = self.tiling.cluster_tile
        return {"m": height, "n": width}.get(self.problem.ragged or "", self.problem.k)

    @cached_property
    def cluster_tiles(self) -> int:
        return self._cluster_tiles(ragged.expected_tiles)

    @property
    def grid(self) -> Resident:
        return Resident(self._cluster_tiles(ragged.most_tiles), self.tiling.cluster_size)

    def _cluster_tiles(self, ragged_tiles: Any) -> int:
        problem, (height, width) = self.problem, self.tiling.cluster_tile
        tiles_m, tiles_n = ceildiv(problem.m, height), ceildiv(problem.n, width)
        if problem.ragged in ("m", "n"):
            others = tiles_n if problem.ragged == "m" else tiles_m
            return int(self.splits * ragged_tiles(problem, self.ragged_height) * others)
        return self.splits * problem.batch_count * tiles_m * tiles_n

    @property
    def _pattern_tiling(self) -> Tiling:
        """In elements of the inputs, which is what their pattern speaks of."""
        return self.tiling.in_complex_numbers() if self.operands.is_complex else self.tiling

    @cached_property
    def pattern(self) -> Pattern:
        """The part of the problem's pattern that this tiling can use.

        Leaving out K tiles would move the places where a sum is rounded, which `batch_invariant` forbids.
        """
        pattern = self.problem.pattern
        if not pattern or self.splits > 1 or self.tiling.cluster_k > 1 or self.problem.batch_invariant:
            return Pattern()
        can_mirror = not self.tiling.defer_store and self._pattern_tiling.square <= _LARGEST_SQUARE
        return replace(pattern, gram=pattern.gram and can_mirror)

    def time_share(self, resident_blocks: int) -> float:
        """What the pattern leaves of the dense main loop's time."""
        if not (pattern := self.pattern):
            return 1
        problem, tiling = self.problem, self._pattern_tiling
        clusters, (height, width) = max(resident_blocks // tiling.cluster_size, 1), self.tiling.cluster_tile
        tiles_m, tiles_n = ceildiv(problem.m, height), ceildiv(problem.n, width)
        dense_waves = ceildiv(problem.batch_count * tiles_m * tiles_n, clusters)
        tiles = tiling.lower_tiles(ceildiv(problem.m, tiling.square)) if pattern.gram else tiles_m * tiles_n
        waves = problem.batch_count * tiles / clusters
        if not (pattern.a or pattern.b):
            return math.ceil(waves) / dense_waves
        length = (0.5 + 0.5 / tiles_m if pattern.a else 1) * (0.5 + 0.5 / tiles_n if pattern.b else 1)
        return float(min(max(waves * length + _IMBALANCE, 1) / dense_waves, 1))

    @property
    def sum_type(self) -> DType:
        return dtypes.float32 if self.operands.is_promoted else self.problem.accumulator

    @cached_property
    def partials(self) -> Staged | None:
        """The partial sums, if K is split. Their rows are filled up to 16 bytes, with zeros."""
        if self.splits == 1:
            return None
        problem = self.problem
        columns = round_up(problem.n, MAX_ALIGNMENT // self.sum_type.itemsize)
        shape = (self.splits, *distinct_shape(problem.out, (*problem.batch, problem.m, columns)))
        layout = staged("partials", self.sum_type, shape, row_bytes=MAX_ALIGNMENT)
        # The groups of a ragged M or N share one matrix, as they share the result.
        return layout._replace(shape=(self.splits, *problem.batch, problem.m, columns))

    @cached_property
    def epilogue(self) -> EpilogueSpec:
        """That of the product's own kernel."""
        partials = self.partials
        return (
            EpilogueSpec(tensor_spec(partials.operand), self.sum_type) if partials else self.operands.epilogue
        )

    @property
    def matrices(self) -> dict[str, Operand]:
        """Those that the product's own kernel reads."""
        return {} if self.partials else self.operands.matrices

    @property
    def n_multiple(self) -> int:
        unit = MAX_ALIGNMENT // self.epilogue.out.dtype.itemsize
        has_rows = self.splits == 1 and self.epilogue.out.unit_axis != -2
        return unit if has_rows and self.problem.n % unit == 0 else 1

    @property
    def _multiples(self) -> tuple[int, int, int]:
        """Of M, N and K. Unlike TMA, cp.async is cheaper where no row ends inside a piece of 16 bytes."""
        problem, a, b = self.problem, self.operands.a, self.operands.b
        unit = MAX_ALIGNMENT // problem.a.dtype.itemsize

        def known(size: int, runs_along_rows: bool) -> int:
            return unit if self.operands.main_loop == "mma" and runs_along_rows and size % unit == 0 else 1

        n = max(self.n_multiple, known(problem.n, not b.k_major))
        return known(problem.m, not a.k_major), n, known(problem.k, a.k_major or b.k_major)

    @property
    def _route(self) -> Route:
        out, main_loop = self.epilogue.out, self.operands.main_loop
        if out.unit_axis != -1 or self.tiling.block_n * out.dtype.itemsize % 32 or self.problem.ragged == "n":
            return "direct"
        # TMA writes whole pieces of 16 bytes, so a row must end with one.
        is_whole = self.splits > 1 or (self.n_multiple > 1 and suits_tma(self.problem.out))
        if main_loop != "mma" and out.alignment == MAX_ALIGNMENT and is_whole:
            return "tma"
        # Four lanes then hold a whole 32-byte sector, so shared memory would gain nothing. From tensor
        # memory, though, each lane gets a row of its own.
        is_wide = out.dtype.itemsize >= 4 and out.alignment == MAX_ALIGNMENT
        return "direct" if is_wide and main_loop != "tcgen05" else "staged"

    @property
    def _stores_transposed(self) -> bool:
        """Whether a result with contiguous columns goes through stmatrix and TMA.

        Stored from registers, its 16-bit elements would fill half of each sector.
        """
        problem, out = self.problem, self.epilogue.out
        if self.common_route or problem.ragged or self.pattern.gram or self.operands.main_loop != "wgmma":
            return False
        is_whole = out.alignment == MAX_ALIGNMENT and problem.m % 8 == 0 and suits_tma(problem.out)
        return out.unit_axis == -2 and out.dtype.itemsize == 2 and is_whole and self.tiling.block_n > _NARROW

    @property
    def prefetchable(self) -> tuple[str, ...]:
        """The epilogue's matrices that are laid out like the result, so that TMA can fill its buffers."""
        problem, out, shape = self.problem, self.epilogue.out, self.problem.result_shape
        # The groups of a ragged M share one matrix.
        whole = (1, *shape[1:]) if problem.ragged else shape

        def fits(matrix: Operand) -> bool:
            is_whole = distinct_shape(matrix, shape) == distinct_shape(problem.out, shape) == whole
            has_rows = matrix.row_stride >= problem.n and suits_tma(matrix)
            return tensor_spec(matrix) == out and is_whole and has_rows

        return tuple(name for name, matrix in self.matrices.items() if fits(matrix))

    @property
    def _store(self) -> Store:
        if self._stores_transposed:
            return Store("tma", transposed=True)
        route, is_narrow = self.common_route or self._route, self.epilogue.out.dtype.itemsize <= 2
        # In a ragged product a matrix's tiles would reach into other groups.
        is_grid = not (self.pattern.gram or self.problem.ragged)
        prefetches = self.tiling.ping_pong and route == "tma" and is_narrow and is_grid
        return Store(route, self.prefetchable[:1] if prefetches else ())

    @cached_property
    def spec(self) -> GemmSpec:
        operands, tiling = self.operands, self.tiling
        overlaps = (
            None if self.common_route or (self.splits > 1 and operands.overlaps == "n") else operands.overlaps
        )
        is_inside = overlaps == "m" and self.problem.m >= tiling.block_m
        return GemmSpec(
            operands.main_loop,
            tiling,
            Load(operands.a.dtype, True) if is_inside else operands.a.load(tiling, operands.main_loop),
            operands.b.load(tiling, operands.main_loop),
            self.problem.accumulator,
            self.epilogue,
            self._store,
            len(self.problem.batch),
            self._multiples,
            operands.transform,
            Schedule(self.splits > 1, self.pattern, operands.ragged, overlaps=overlaps),
            operands.accumulate,
            # One kernel then serves with and without.
            self.prefetch > 0
            or (operands.is_plain and operands.main_loop == "wgmma" and not self.common_route),
        )

    @property
    def most_stages(self) -> int:
        return self.spec.stages_within(self.operands.target.shared_limit)

    def __str__(self) -> str:
        pattern, tiling = self.pattern, self.tiling
        transform = self.operands.transform
        instruction = "mma" if transform.mma_sync else self.operands.main_loop
        return (
            f"{instruction} on {tiling.block_m}x{tiling.block_n} tiles"
            + " of the transposed product" * self.operands.swap
            + ", decoding the weights in registers" * isinstance(transform, Decode)
            + ", skipping the zero tiles" * bool(pattern.a or pattern.b)
            + ", half of them mirrored" * pattern.gram
            + f", {self.splits}-way split-K" * (self.splits > 1)
            + f", {tiling.cluster_k}-way split-K within a cluster" * (tiling.cluster_k > 1)
            + ", with the scales in tensor memory" * isinstance(transform, Microscale)
        )

    def emit(self, plan: Builder, cost: Cost, tables: dict[str, Tensor] | None = None) -> None:
        """Adds all its steps: those that stage the factors, the product, and the reduction.

        Any `tables` are those that earlier steps have written, in place of a ragged problem's own.
        """
        factors = self.emit_factors(plan)
        tables = self.emit_shared(plan, tables)
        self.emit_product(plan, {**factors, **tables}, cost.product, str(self))
        self.emit_reduce(plan, tables, cost.reduce)

    def emit_factors(self, plan: Builder) -> KernelArguments:
        arguments = self.operands.a.emit(plan) | self.operands.b.emit(plan)
        if self.problem.ragged == "k":
            for side in "ab":
                if f"{side}_rows" not in arguments and not self.operands.a.k_major:
                    arguments[side] = _windows(arguments[side], self.tiling.block_k)
        return arguments

    def emit_shared(self, plan: Builder, tables: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Reserves the partial sums, and gives those tables, or else any of a ragged problem."""
        if self.partials:
            plan.matrices(self.partials)
        if tables is None and self.problem.ragged:
            return ragged.emit_tables(plan, self.problem, self.ragged_height)
        return tables or {}

    def arguments(self) -> dict[str, Any]:
        """The kernel's arguments, but for its factors and any tables."""
        problem = self.problem
        found: dict[str, Any] = block_scale_arguments(problem)
        found |= {"clusters": self.grid, "group_m": self.group_m}
        if self.spec.prefetches:
            found["prefetch_tiles"] = self.prefetch
        if self.partials is not None:
            length = {} if problem.ragged == "k" else {"split_tiles": self.split_tiles}
            return found | {"out": self.partials.tensor, **length}
        found |= epilogue_arguments(problem)
        if self.spec.store.transposed:
            found["out_transposed"] = found["out"].transposed()
        return found

    def emit_product(self, plan: Builder, given: KernelArguments, microseconds: float, note: str) -> None:
        kernel = Kernel("gemm.kernel", (self.spec,))
        plan.launch("gemm", kernel, {**given, **self.arguments()}, microseconds, note)

    def emit_reduce(
        self, plan: Builder, tables: dict[str, Tensor], microseconds: float, adder: DType | None = None
    ) -> None:
        """Adds up any partial sums, in the type `adder` or else in their own."""
        if self.partials is None:
            return
        operands, problem = self.operands, self.problem
        # One thread would wait for memory too often.
        lanes = _LANES if adder and self.splits > _FEW_SPLITS and not problem.ragged else 1
        specs = (operands.epilogue, self.sum_type, len(problem.batch), adder, operands.ragged, lanes)
        arguments = {"partial": self.partials.tensor, **epilogue_arguments(problem)}
        if problem.ragged:
            arguments["bounds"] = tables["bounds"]
        kernel = Kernel("reduce:splitk_reduce", specs)
        plan.launch("splitk_reduce", kernel, arguments, microseconds, REDUCE_NOTE)


def _windows(rows: Any, block_k: int) -> Tensor:
    """For a ragged K: a tensor whose batch of one matrix has become a window that starts at each row."""
    *leading, _, length, extent = rows.shape
    *steps, _, row_stride, column_stride = rows.strides
    strides = (*steps, row_stride, row_stride, column_stride)
    return Tensor(rows.name, (*leading, length, block_k, extent), strides, rows.dtype)
