"""The algorithms that give 16-bit and 8-bit operands to the tensor cores: list configs, filter, and rank."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Protocol

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import learnt, ragged, sm80, sm90, sm100
from gemmsmith.backends.tile.gemm import ANY_TILING, KNOBS, Cost, Gemm, Operands, reject_sizes
from gemmsmith.backends.tile.stage import GAP
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem
from gemmsmith.core.structure import Triangle
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.kernels.spec import DIAGONAL_BLOCK
from gemmsmith.planner.algorithm import Algorithm, Knobs, Rejected
from gemmsmith.planner.builder import Builder
from gemmsmith.runtime.gpu import Gpu

# A split shorter than this spends more on its partial sums than on multiplying.
SHORTEST_SPLIT = 256
_MOST_VARIANTS, _MOST_RAGGED_VARIANTS, _MOST_LEARNT = 48, 32, 24
_MOST_STAGES, _ENOUGH_STAGES = 32, 5
# Over a long K the wait for DRAM counts for more than that for a tile's stores.
_LONG_K_TILES, _ENOUGH_FOR_LONG_K = 32, 8
# In microseconds, the wait for DRAM's first answer.
_FIRST_BYTE = 1.0
# Groups no longer than this on average may lie along the instruction's adjustable side. That is left to the
# tuner, since one group that outgrows its tile reads its weights again.
_SHORT_GROUP = 32
_RAGGED_GROUP_ROWS = 2048
# Where each group brings its own weights from memory, clusters and ping-pong ran slower than the dense
# product's model says.
_RAGGED_CLUSTER_COST, _RAGGED_PING_PONG_COST = 1.03, 1.03
# Its smaller tiles gather more rows for the same work.
_GATHERING_PING_PONG_COST = 1.1

_BYTES = {dtypes.int8, dtypes.uint8}, {dtypes.float8_e4m3fn, dtypes.float8_e5m2}
_HALVES = {dtypes.float16}, {dtypes.bfloat16}


class Generation(Protocol):
    """The module of one main loop: `sm80`, `sm90` or `sm100`."""

    def reject(self, gemm: Gemm) -> str | None: ...

    def tilings(self, gemm: Gemm, exhaustive: bool) -> Iterator[Tiling]:
        """Those to choose among for that GEMM's operands, with `num_stages` as an upper bound."""

    def resident_blocks(self, gemm: Gemm, num_sms: int) -> int: ...

    def microseconds(self, gemm: Gemm, num_sms: int) -> float:
        """The product's own kernel, if memory were no limit."""


GENERATIONS: dict[MainLoop, Generation] = {"mma": sm80, "wgmma": sm90, "tcgen05": sm100}


def is_native(problem: Problem) -> bool:
    """Whether one instruction multiplies the two types with each other, into a real result."""
    types = {problem.a.dtype, problem.b.dtype}
    return any(types <= kin for kin in (*_BYTES, *_HALVES)) and not problem.out.dtype.is_complex


def reject_types(problem: Problem) -> str | None:
    """The reasons that do not depend on M or on the batch."""
    narrow, wide = sorted((problem.a.dtype, problem.b.dtype), key=lambda dtype: dtype.itemsize)
    # Either 16-bit type holds every 8-bit number. Batch invariance keeps such pairs on one kernel, as a list
    # has them.
    widens = any(narrow in kin for kin in _BYTES) and {wide} in _HALVES and not problem.batch_invariant
    if problem.out.dtype.is_complex and wide.itemsize <= 2:
        return f"its results are real, not {problem.out.dtype}"
    if not (widens or is_native(problem)):
        kinds = "float16, bfloat16, 8-bit integers or float8"
        return f"it multiplies {kinds}, not {problem.a.dtype} by {problem.b.dtype}"
    return "there is nothing to multiply" if problem.k == 0 else None


class TensorCores(Algorithm[Problem]):
    """The GEMM on operands in their own types, which are copied first only if they lie badly."""

    family, knobs = "tile", KNOBS

    def __init__(self, name: str) -> None:
        self.name = name

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if problem.ragged == "k" and problem.a.dtype.itemsize == problem.b.dtype.itemsize == 1:
            return "tensor cores take bytes only along K, where one group cannot be told from the next"
        return reject_types(problem) or reject_sizes(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        listed = _ragged_gemms if problem.ragged else _dense_gemms
        operands, shape = by_rows(problem, gpu)
        if shape:
            gemms = list(itertools.islice(learnt_gemms(operands, shape), _MOST_LEARNT if exhaustive else 1))
        if not (shape and gemms):
            gemms = ranked(listed(problem, gpu, False), gpu)[: None if problem.ragged else 1]
        if exhaustive:
            gemms += ranked(listed(problem, gpu, True), gpu)
        distinct: dict[object, Gemm] = {}
        for gemm in gemms:
            distinct.setdefault((gemm.operands.swap, gemm.tiling, gemm.split_k, gemm.group_m), gemm)
        most = _MOST_RAGGED_VARIANTS if problem.ragged else _MOST_VARIANTS
        return map(Gemm.knobs, list(distinct.values())[:most])

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        operands, shape = by_rows(problem, plan.gpu)
        gemm = checked((operands if knobs["swap"] == operands.swap else operands.transposed).tiled(knobs))
        plan.knobs |= gemm.knobs()
        total = shape and learnt.microseconds(shape, {**plan.knobs, "swap": gemm.operands is not operands})
        reduce = reduce_microseconds(gemm, plan.gpu)
        gemm.emit(plan, Cost(max(total - reduce, total / 2), reduce) if total else cost(gemm, plan.gpu))


class StoredHalves(TensorCores):
    """The GEMM on stored triangles where they lie, with only their diagonal blocks copied."""

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.target.tensor_core == "mma":
            return "it needs the main loop of Hopper or Blackwell"
        if not problem.a.dtype.itemsize == problem.b.dtype.itemsize == 2 or problem.block_scales:
            return "it takes 16-bit types, with no scales for blocks of K"
        if problem.k <= DIAGONAL_BLOCK:
            return f"up to a side of {DIAGONAL_BLOCK}, the diagonal blocks are the whole matrix"
        return super().reject(problem, gpu)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        return super().configs(_with_pattern(problem), gpu, exhaustive)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        super().emit(plan, _with_pattern(problem), knobs)


class Gathering(TensorCores):
    """The GEMM on a gathered factor, whose rows it picks as it loads them."""

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.target.tensor_core != "wgmma":
            return "it needs the main loop of Hopper"
        if not problem.a.dtype.itemsize == problem.b.dtype.itemsize == 2:
            return "it takes 16-bit types"
        return super().reject(problem, gpu)


def _with_pattern(problem: Problem) -> Problem:
    """With a triangle's zeros in the pattern. A symmetric operand, its own transpose, can be K-major."""

    def along_k(operand: Operand) -> Operand:
        is_symmetric = operand.structure and operand.structure.kind != "triangular"
        other_stride = operand.row_stride if operand.role == "a" else operand.column_stride
        return operand.transposed() if is_symmetric and other_stride == 1 else operand

    def zeros(operand: Operand) -> Triangle | None:
        return (
            operand.structure.uplo if operand.structure and operand.structure.kind == "triangular" else None
        )

    pattern = replace(problem.pattern, a=zeros(problem.a), b=zeros(problem.b))
    return problem.map_operands(along_k, ("a", "b"), pattern=pattern)


def by_rows(problem: Problem, gpu: Gpu) -> tuple[Operands, learnt.Shape | None]:
    """The orientation that stores rows, and its shape if the choice is learnt."""
    operands = _by_rows(problem, gpu.target)
    return operands, learnt.shape_of(operands, gpu)


@functools.lru_cache(2)
def _by_rows(problem: Problem, target: Target) -> Operands:
    """`emit` asks for what `configs` has just made."""
    return Operands(problem, target, problem.out.is_by_columns)


def learnt_gemms(operands: Operands, shape: learnt.Shape) -> Iterator[Gemm]:
    """The valid ones of the shortlist, with the stages that fit, and the fastest first."""
    found, times = learnt.ranking(shape)
    for row in times.argsort(kind="stable"):
        knobs = found.knobs(row)
        gemm = (operands.transposed if knobs["swap"] else operands).tiled(knobs)
        enough = _ENOUGH_FOR_LONG_K if found.k_tiles[row] >= _LONG_K_TILES else _ENOUGH_STAGES
        if _reject_tiling(gemm) is None and (gemm := _fitted(gemm, enough)).tiling.num_stages >= 2:
            yield gemm


def reduce_microseconds(gemm: Gemm, gpu: Gpu) -> float:
    """The time to add up its partial sums, if K is split."""
    return GAP + roofline.memory_microseconds(gemm.partials.size, gpu) if gemm.partials else 0


def cost(gemm: Gemm, gpu: Gpu) -> Cost:
    generation, tiling = GENERATIONS[gemm.operands.main_loop], gemm.tiling
    loop = generation.microseconds(gemm, gpu.multiprocessors)
    loop += roofline.tensor_delay(gemm.problem.flops, gemm.operands.mma_type.itemsize, gpu)
    loop *= gemm.time_share(generation.resident_blocks(gemm, gpu.multiprocessors))
    memory = _FIRST_BYTE + roofline.memory_microseconds(gemm.operands.bytes_moved, gpu)
    product = GAP + roofline.slowest(loop, memory)
    if gemm.problem.ragged in ("m", "n") and generation is sm90:
        product *= (
            _RAGGED_CLUSTER_COST ** (tiling.cluster_size > 1) * _RAGGED_PING_PONG_COST**tiling.ping_pong
        )
    if gemm.problem.is_gathered and tiling.ping_pong:
        product *= _GATHERING_PING_PONG_COST
    return Cost(product, reduce_microseconds(gemm, gpu))


def microseconds(gemm: Gemm, gpu: Gpu) -> float:
    """The time of all its steps, but for a ragged product's tables."""
    return sum(cost(gemm, gpu)) + gemm.operands.a.microseconds(gpu) + gemm.operands.b.microseconds(gpu)


def ranked(gemms: Iterable[Gemm], gpu: Gpu) -> list[Gemm]:
    """Those that are valid, with the stages that fit, and the fastest first. Raises if there is none."""
    able, reasons = [], []
    for gemm in gemms:
        if (reason := _reject_tiling(gemm)) is not None:
            reasons.append(reason)
            continue
        # The small tiles of a gram product wait for their loads.
        is_long = gemm.pattern.gram and gemm.k_tiles >= _LONG_K_TILES
        if (gemm := _fitted(gemm, _ENOUGH_FOR_LONG_K if is_long else _ENOUGH_STAGES)).tiling.num_stages >= 2:
            able.append(gemm)
    if not able:
        raise Rejected(reasons[0] if reasons else "no tiling fits")
    return sorted(able, key=lambda gemm: microseconds(gemm, gpu))


def checked(gemm: Gemm) -> Gemm:
    """Raises unless it is valid. Stages change no bit, so it keeps as many of its own as fit."""
    if (reason := _reject_tiling(gemm)) is not None:
        raise Rejected(reason)
    gemm = gemm if gemm.tiling.num_stages <= gemm.most_stages else _fitted(gemm)
    check_stages(gemm, _MOST_STAGES)
    return gemm


def check_stages(gemm: Gemm, most: int) -> None:
    most = min(gemm.most_stages, most)
    if most < 2:
        raise Rejected("two such stages do not fit in shared memory")
    if not 2 <= gemm.tiling.num_stages <= most:
        raise Rejected(f"it takes from 2 to {most} such stages")


def _reject_tiling(gemm: Gemm) -> str | None:
    operands, tiling = gemm.operands, gemm.tiling
    if gemm.problem.batch_invariant and gemm.split_k * tiling.cluster_k > 1:
        return "split-K would make a row's bits depend on the size of the batch"
    if reason := operands.a.reject(tiling, operands.main_loop) or operands.b.reject(
        tiling, operands.main_loop
    ):
        return reason
    if operands.is_promoted:
        if SCALE_BLOCK % tiling.block_k or tiling.defer_store:
            return f"promoted sums take steps that divide {SCALE_BLOCK}, and are not deferred"
        if gemm.splits > 1 and gemm.split_tiles * tiling.block_k % SCALE_BLOCK:
            return f"promoted sums are split only at multiples of {SCALE_BLOCK}"
    return GENERATIONS[operands.main_loop].reject(gemm) or gemm.spec.conflict


def _fitted(gemm: Gemm, enough: int = _ENOUGH_STAGES) -> Gemm:
    """With the stages that fit. A short pipeline takes room from the results' buffers."""
    enough, best = min(enough, gemm.k_tiles + 1), (-1, 0)
    for buffers in range(gemm.tiling.store_buffers, 0, -1):
        sized = gemm if buffers == gemm.tiling.store_buffers else gemm.with_tiling(store_buffers=buffers)
        best = max(best, (min(gemm.tiling.num_stages, sized.most_stages), buffers))
        if best[0] >= enough:
            break
    return gemm.with_tiling(num_stages=best[0], store_buffers=best[1])


def _orientations(problem: Problem, gpu: Gpu, tries_both: bool) -> Iterator[Operands]:
    """First that which stores rows."""
    by_columns = problem.out.is_by_columns
    for swap in (by_columns, not by_columns)[: 1 + tries_both]:
        yield Operands(problem, gpu.target, swap)


def with_splits(whole: Gemm, gpu: Gpu) -> Iterator[Gemm]:
    """Itself, and with as many splits of K as fill the GPU once."""
    yield whole
    resident = GENERATIONS[whole.operands.main_loop].resident_blocks
    if (splits := filling_splits(whole, lambda: resident(whole, gpu.multiprocessors))) > 1:
        yield replace(whole, split_k=splits)


def filling_splits(whole: Gemm, resident_blocks: Callable[[], int]) -> int:
    """The splits of K that fill the GPU once. `resident_blocks` is slow, so a short K does not ask it."""
    problem = whole.problem
    most = (ragged.average_length(problem) if problem.ragged == "k" else problem.k) // SHORTEST_SPLIT
    if most < 2:
        return 1
    return max(min(resident_blocks() // whole.tiling.cluster_size // whole.cluster_tiles, most), 1)


def _dense_gemms(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    is_thin = (problem.n if problem.out.is_by_columns else problem.m) <= (128 if exhaustive else 32)
    for operands in _orientations(problem, gpu, is_thin):
        yield from usual_gemms(operands, gpu, exhaustive)


def usual_gemms(operands: Operands, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    """The generation's tilings for one orientation of a dense product, each without and with split-K."""
    for tiling in GENERATIONS[operands.main_loop].tilings(Gemm(operands, ANY_TILING), exhaustive):
        yield from with_splits(Gemm(operands, tiling, group_m=max(16 // tiling.cluster_m, 1)), gpu)


def _ragged_gemms(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    average = ragged.average_length(problem)
    for operands in _orientations(
        problem, gpu, exhaustive and problem.ragged == "m" and average <= _SHORT_GROUP
    ):
        # The tilings are those for one group that is somewhat longer than most.
        typical = Gemm(Operands(problem.group(2 * average), gpu.target, operands.swap), ANY_TILING)
        for usual in GENERATIONS[operands.main_loop].tilings(typical, exhaustive):
            # A cluster that lies along the ragged axis wastes more of each group's last tile.
            for m, n in dict.fromkeys(
                [(usual.cluster_m, usual.cluster_n), (usual.cluster_n, usual.cluster_m), (1, 1)]
            ):
                tiling = replace(usual, cluster_m=m, cluster_n=n)
                yield from with_splits(
                    Gemm(operands, tiling, group_m=ragged_group_m(operands, tiling, gpu)), gpu
                )


def ragged_group_m(operands: Operands, tiling: Tiling, gpu: Gpu) -> int:
    """The lines of tiles along the ragged axis that are visited together."""
    problem = operands.problem
    line, width = tiling.cluster_tile[:: -1 if problem.ragged == "n" else 1]
    lines = max(_RAGGED_GROUP_ROWS // max(line, 128), 1)
    if problem.ragged == "k":
        return lines
    # Whole waves, so that the tiles which share a group's weights run at the same time.
    others = ceildiv(problem.n if problem.ragged == "m" else problem.m, width)
    lines_at_once = gpu.multiprocessors / (tiling.cluster_size * others)
    return max(int(lines_at_once * max(round(lines / lines_at_once), 1)), 1)
