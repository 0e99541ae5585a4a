"""float32 and complex64 on tensor cores: operands are split into narrow slices, whose products are added.

The method is Ootomo and Yokota's, and for bfloat16 that of Henry, Tang and Heinecke. Around one inner GEMM
the steps are: split `a` and `b`; multiply; for scaled slices, split and multiply again what they could not
hold; add up any partial sums; and finish a complex result.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from gemmsmith.backends import roofline
from gemmsmith.backends.tile import copy, ragged, simt
from gemmsmith.backends.tile.gemm import KNOBS, Cost, Gemm, Operands, reject_sizes
from gemmsmith.backends.tile.stage import Side, SlicedFactor, real_factors, required_major
from gemmsmith.backends.tile.tensor_cores import GENERATIONS, check_stages, filling_splits, ragged_group_m
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import FULL_SCHEME, SCHEMES, TYPES_WITH_MODES, Scheme, permits
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem, Slices
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.kernels.slices.spec import BLOCK, RUN
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import CACHE_LINE, Builder, Staged, Tensor, distinct_shape, staged
from gemmsmith.planner.rewrites import scratch_allowance
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT, Kernel
from gemmsmith.runtime.gpu import Gpu

_MOST_STAGES, _FALLBACK_STAGES = 8, 4
_MOST_VARIANTS = 16
# Their tensor cores are too slow, beside their float32 units, for six products to beat one.
_CONSUMER_TARGETS = ("sm_86", "sm_89", "sm_120")
# In elements: rows from the first length on start on cache lines, and those below the second are padded too
# much and load slowly.
_LONG_ROW, _SHORT_ROW = 512, 32
# For splits of K that take several waves: their least K, their greatest number, and the share of blocks that
# they keep busy.
_SHORTEST_WAVE, _MOST_WAVE_SPLITS, _FULL_ENOUGH = 1024, 8, 0.9
# For a small result cuBLAS splits K finely, which leaves it little error. Staying below that takes frequent
# compensation, which costs up to 15% more time.
_FEW_RESULTS, _FOLD_OFTEN, _FOLD_SELDOM = 1 << 21, 2, 16
# The tile of the SIMT kernel that takes the groups which are too short to split.
_SHORT_GROUP_WIDTH = 128

# The rows and columns of a tile, its consumers, and the blocks along M in a cluster.
_SHAPES: dict[MainLoop, tuple[tuple[int, int, int, int], ...]] = {
    "mma": ((128, 128, 2, 1), (128, 64, 2, 1), (64, 64, 1, 1), (64, 32, 1, 1)),
    "wgmma": ((128, 128, 2, 1), (128, 128, 2, 2), (128, 64, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1)),
    "tcgen05": ((128, 128, 2, 2), (128, 128, 2, 1), (128, 64, 2, 2), (128, 64, 1, 1)),
}
# One SM's multiply-adds in a microsecond, measured with wgmma on 128x128 tiles. The fewer products a K tile
# has, the more its loads and additions count.
_MULTIPLY_ADDS = {"bf16x6": 2.95e6, "f16x3": 2.35e6, "f16": 1.75e6, "bf16": 2.45e6}
# The other main loops' speeds beside that, from data sheets.
_RELATIVE_SPEED: dict[MainLoop, float] = {"mma": 0.45, "wgmma": 1.0, "tcgen05": 2.0}
# In microseconds: what each launch adds, and what a tile spends outside its loop.
_LAUNCH, _TILE = 1.3, 1.5


class Slicing:
    """What a scheme makes of a problem, whatever the tiling: the slices, and their real product.

    `k_major` forces the layout of each operand's slices.
    """

    def __init__(
        self,
        given: Problem,
        scheme: Scheme,
        target: Target,
        swap: bool = False,
        *,
        k_major: tuple[bool, bool] | None = None,
        is_fallback: bool = False,
    ) -> None:
        self.given, self.scheme, self.swap, self.is_fallback = given, scheme, swap, is_fallback
        self.problem = problem = (given.transposed() if swap else given).with_batch_axis()
        majors = k_major or (self._is_k_major("a"), self._is_k_major("b"))
        a, b = self._sliced("a", majors[0]), self._sliced("b", majors[1])
        if problem.pattern.gram and not problem.product.is_complex and a.strides == b.strides:
            # `b` is `a` transposed, so one set of slices serves both.
            b = replace(b, name=a.name)
        self.operands = Operands(self._real(a, b.transposed()), target, is_fallback=is_fallback)

    def _is_k_major(self, side: Side) -> bool:
        problem = self.problem
        operand, extent = (problem.a, problem.m) if side == "a" else (problem.b.transposed(), problem.n)
        if (required := required_major(problem, side)) is not None:
            return required
        return problem.k >= extent if min(extent, problem.k) < _SHORT_ROW else not operand.is_by_columns

    def _sliced(self, side: Side, k_major: bool) -> Operand:
        """The first slice, as M or N by K."""
        problem = self.problem
        source, extent = (problem.a, problem.m) if side == "a" else (problem.b.transposed(), problem.n)
        outer_factor, k_factor = real_factors(side, source)
        shape = distinct_shape(source, (*problem.batch, outer_factor * extent, k_factor * problem.k))
        row_bytes = CACHE_LINE if shape[-1 if k_major else -2] >= _LONG_ROW else MAX_ALIGNMENT
        name, dtype = f"{side}_{'fallback_' * self.is_fallback}slices", self.scheme.dtype
        one = staged(name, dtype, shape, by_columns=not k_major, row_bytes=row_bytes)
        return replace(one.operand, encoding=Slices(self.scheme, one.size // dtype.itemsize, source))

    @cached_property
    def sums(self) -> Staged | None:
        """Complex sums in scratch, unless they can go straight to `out`."""
        problem, out = self.problem, self.problem.out
        is_bare = problem.alpha == "one" and problem.c is None and not problem.is_fused
        if not problem.product.is_complex or (
            is_bare and out.dtype is dtypes.complex64 and out.column_stride == 1
        ):
            return None
        return staged("sums", dtypes.complex64, problem.result_shape, row_bytes=MAX_ALIGNMENT)

    def _real(self, a: Operand, b: Operand) -> Problem:
        problem = self.problem
        if problem.product.is_complex:
            out = problem.out if self.sums is None else self.sums.operand
            *batch, row_stride = (2 * step for step in out.strides[:-1])
            pairs = Operand(dtypes.float32, tuple(batch), row_stride, 1, out.alignment, name=out.name)
            real: dict[str, Any] = dict.fromkeys(("accumulator", "scalar_type"), dtypes.float32)
            problem = replace(problem.summed_into(pairs), n=2 * problem.n, k=2 * problem.k, **real)
        return problem.replacing(a=a, b=b, product=self.scheme.dtype)

    @cached_property
    def factors(self) -> dict[Side, SlicedFactor]:
        a, b = self.operands.a, self.operands.b
        assert isinstance(a, SlicedFactor) and isinstance(b, SlicedFactor)
        return {"a": a, "b": b}

    @property
    def distinct(self) -> list[SlicedFactor]:
        """Those that have slices of their own."""
        a, b = self.factors.values()
        return [a] if a.given.name == b.given.name else [a, b]

    @cached_property
    def fallback(self) -> Slicing | None:
        """What takes the strips that float16 slices cannot hold."""
        if not self.scheme.is_scaled:
            return None
        return Slicing(self.given, FULL_SCHEME, self.operands.target, self.swap, is_fallback=True)

    @cached_property
    def scratch_bytes(self) -> int:
        """All but partial sums and tables. A fallback runs last, so its slices replace the first ones."""

        def total(sizes: Iterable[int]) -> int:
            return sum(round_up(size, SCRATCH_ALIGNMENT) for size in sizes)

        slices = max(
            total(size for factor in each.distinct for size in factor.scratch_sizes)
            for each in (self, self.fallback or self)
        )
        masks = [4, *(4 * math.prod(factor.mask_shape) for factor in self.distinct)] if self.fallback else []
        return slices + total([*masks, self.sums.size if self.sums else 0])

    @property
    def skips_short_groups(self) -> bool:
        return bool(self.operands.ragged and self.operands.ragged.shortest)

    def reject(self) -> str | None:
        problem, scheme, target = self.given, self.scheme, self.operands.target
        if not permits(problem.precision, scheme.mode):
            return f"{scheme.name} keeps too few bits for precision={problem.precision!r}"
        if scheme.mode == "full" and target.name in _CONSUMER_TARGETS:
            return f"six products are no faster than native float32 on {target.name}"
        if problem.k < scheme.shortest:
            return f"below K = {scheme.shortest} the native sum can be the more accurate"
        if self.scratch_bytes > scratch_allowance(problem.bytes_moved):
            return "the slices would take more than twice the memory of the operands and the result"
        return reject_sizes(self.operands.problem)


def reject_problem(problem: Problem) -> str | None:
    """Why no scheme could serve."""
    if problem.product not in TYPES_WITH_MODES:
        return f"it splits float32 and complex64, not {problem.product}"
    if problem.precision == "native":
        return 'precision="native" rules out tensor cores'
    if problem.batch_invariant:
        return "whether splitting pays depends on M, so batch_invariant=True stays native"
    if len({operand.dtype.is_complex for operand in (problem.a, problem.b, problem.out)}) > 1:
        return "a, b and the result are not all real or all complex"
    if problem.ragged and problem.product.is_complex:
        return "it takes real products"
    if problem.block_scales:
        return "it takes no block scales"
    if problem.k == 0:
        return "there is nothing to multiply"
    if 0 in (*problem.a.strides[-2:], *problem.b.strides[-2:]):
        return "an operand repeats a row or column, which its slices would have to expand"
    return None


class Emulated(Algorithm[Problem]):
    """The schemes that the precision mode permits, on the tensor-core GEMM."""

    family = "tile"
    knobs = {**KNOBS, "scheme": Knob(str, tuple(SCHEMES)), "fold": Knob(int, (_FOLD_OFTEN, _FOLD_SELDOM))}  # noqa: RUF012

    def __init__(self, name: str) -> None:
        self.name = name

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        return reject_problem(problem)

    def avoid(self, problem: Problem, gpu: Gpu) -> str | None:
        # It still keeps the error bound, and a large product's panels may be this small.
        if simt.needs_short_sums(problem, gpu):
            return "for so small a product, a native sum in short splits of K is the more accurate"
        return None

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        by_columns = problem.out.is_by_columns and not problem.ragged
        # The slices of a complex `b` are twice the size of an `a`'s, so the other way round may be better.
        swaps = (by_columns, not by_columns)[: 1 + problem.product.is_complex]
        schemes = (scheme for scheme in SCHEMES.values() if permits(problem.precision, scheme.mode))
        slicings = [Slicing(problem, scheme, gpu.target, swap) for scheme in schemes for swap in swaps]
        if not (able := [slicing for slicing in slicings if slicing.reject() is None]):
            raise Rejected(slicings[-len(swaps)].reject())
        found = [(each, gemm) for each in able for gemm in valid(each, _gemms(each, gpu))]
        found.sort(key=lambda pair: microseconds(pair[0], pair[1], gpu))
        return (
            {**gemm.knobs(), "swap": each.swap, "scheme": each.scheme.name, "fold": usual_fold(problem)}
            for each, gemm in found[:_MOST_VARIANTS]
        )

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        if problem.ragged and knobs["swap"]:
            raise Rejected("it does not transpose a ragged product")
        slicing = Slicing(problem, SCHEMES[knobs["scheme"]], plan.gpu.target, knobs["swap"])
        if (reason := slicing.reject()) is not None:
            raise Rejected(reason)
        gemm = _checked(slicing, slicing.operands.tiled(knobs))
        plan.knobs["stages"], plan.arithmetic = gemm.tiling.num_stages, slicing.scheme.name
        _emit(plan, slicing, gemm, knobs["fold"])


def _emit(plan: Builder, slicing: Slicing, gemm: Gemm, fold: int) -> None:
    gpu, fallback = plan.gpu, slicing.fallback
    flag, masks = {}, {}
    if fallback is not None:
        flag = {"fallback_flag": plan.array("fallback_flag", (1,), dtypes.int32)}
        own = {
            x.side: plan.array(f"{x.side}_fallback_mask", x.mask_shape, dtypes.int32)
            for x in slicing.distinct
        }
        masks = {f"{side}_fallback_mask": own.get(side, own["a"]) for side in slicing.factors}
    if slicing.sums:
        plan.matrices(slicing.sums)
    tables, time = gemm.emit_shared(plan), cost(slicing, gemm, gpu)
    with plan.temporarily():
        scales = _emit_slices(plan, slicing, flag)
        for factor in slicing.distinct if fallback else ():
            _emit_mask(
                plan, factor, scales[f"{factor.side}_scales"], masks[f"{factor.side}_fallback_mask"], flag
            )
        arguments = {**gemm.emit_factors(plan), **scales, **tables, **flag, **masks}
        gemm.emit_product(
            plan, arguments | guard_arguments(slicing.scheme, fold), time.product, _summary(slicing, gemm)
        )
    if fallback is not None:
        again = _fallback_gemm(fallback, gemm)
        _emit_slices(plan, fallback, flag)
        arguments = {
            **again.emit_factors(plan),
            **tables,
            **flag,
            **masks,
            **guard_arguments(FULL_SCHEME, fold),
        }
        again.emit_product(plan, arguments, _LAUNCH, f"{FULL_SCHEME.name} takes what float16 cannot hold")
    # Adding many splits in float32 would make more error than all the rest.
    gemm.emit_reduce(plan, tables, time.reduce, dtypes.float64)
    if slicing.skips_short_groups:
        shortest, short = slicing.scheme.shortest, _short_groups_microseconds(slicing, gpu)
        note = f"groups of under {shortest} rows are summed natively"
        simt.emit_product(plan, slicing.given, _SHORT_GROUP_WIDTH, tables, short, note, below=shortest)
    if slicing.sums:
        time_to_finish = _pass_microseconds(2 * slicing.sums.size, gpu)
        copy.finish(
            plan, slicing.problem, slicing.sums.operand, time_to_finish, copies=["finishes in a second pass"]
        )


def _emit_slices(plan: Builder, slicing: Slicing, flag: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits each operand, and gives the GEMM's arguments for any scales."""
    scheme, scales = slicing.scheme, {}
    for factor in slicing.distinct:
        plan.scratch(factor.given.name, factor.size)
        arguments = {**factor.source_arguments("source"), "slices": factor.slices(RUN), **flag}
        if scheme.is_scaled:
            own = plan.array(f"{factor.side}_slice_scales", factor.scales_shape, dtypes.float32)
            arguments["scales"] = scales[f"{factor.side}_scales"] = own
        kernel = Kernel(
            "slices.split", (scheme, factor.source_spec, len(factor.shape) - 2, slicing.is_fallback)
        )
        # A fallback's steps return at once unless the flag is raised.
        time = _LAUNCH if slicing.is_fallback else slicing_microseconds(factor.size, scheme, plan.gpu)
        plan.launch(
            "split", kernel, arguments, time, copies=[f"splits {factor.encoding.source.name} into slices"]
        )
    return {"b_scales": scales["a_scales"], **scales} if scales else {}


def _emit_mask(
    plan: Builder, factor: SlicedFactor, scales: Tensor, mask: Tensor, flag: dict[str, Tensor]
) -> None:
    if not factor.k_major:
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (scales.shape, scales.strides))
        scales = scales._replace(shape=shape, strides=strides)
    kernel, note = (
        Kernel("slices.fallback", (len(factor.shape) - 2,)),
        "a guard finds what float16 cannot hold",
    )
    plan.launch("fallback_mask", kernel, {"scales": scales, "fallback_mask": mask, **flag}, _LAUNCH, note)


def guard_arguments(scheme: Scheme, fold: int) -> dict[str, int]:
    """`fold` counts the runs between two compensated additions, in the scheme that makes them."""
    return {"fold": fold} if scheme.mode == "full" else {}


def usual_fold(problem: Problem) -> int:
    return _FOLD_OFTEN if problem.m * problem.n < _FEW_RESULTS else _FOLD_SELDOM


def describe(scheme: Scheme) -> str:
    if scheme.pieces == 1:
        return f"inputs rounded to {'scaled ' * scheme.is_scaled}{scheme.dtype} and multiplied"
    return f"{len(scheme.products)} products of {scheme.pieces} {scheme.dtype} slices"


def _summary(slicing: Slicing, gemm: Gemm) -> str:
    return f"{describe(slicing.scheme)} by {gemm}, moved to a rounded sum every {slicing.scheme.run} of K"


def tilings(scheme: Scheme, main_loop: MainLoop) -> list[Tiling]:
    """Those worth trying, the widest first, with `num_stages` as an upper bound."""
    block_k, stages = (32, 4) if main_loop == "mma" else (min(scheme.run, 64), _MOST_STAGES)
    return [
        Tiling(block_m, block_n, block_k, stages, consumers, cluster_m=cluster_m, store_buffers=1)
        for block_m, block_n, consumers, cluster_m in _SHAPES[main_loop]
    ]


def valid(slicing: Slicing, gemms: Iterable[Gemm]) -> Iterator[Gemm]:
    """Those that can run, with the stages that fit."""
    for gemm in gemms:
        try:
            yield _checked(slicing, gemm)
        except Rejected:
            continue


def _checked(slicing: Slicing, gemm: Gemm) -> Gemm:
    """With the stages that fit. Raises `Rejected` if it cannot run."""
    scheme, tiling = slicing.scheme, gemm.tiling
    if tiling.ping_pong or tiling.defer_store or tiling.num_consumers > 2:
        raise Rejected("one or two consumer warpgroups work on a tile together, and write it at once")
    if tiling.cluster_size > 2:
        raise Rejected("a cluster has one or two blocks")
    if tiling.block_k < 32 or scheme.run % tiling.block_k:
        raise Rejected(
            f"a step is at least 32 long, and divides the {scheme.run} that {scheme.name} sums at a time"
        )
    if scheme.is_scaled and (BLOCK % tiling.block_m or BLOCK % tiling.block_n):
        raise Rejected(f"a tile's sides divide the {BLOCK} that share a scale")
    if (reason := GENERATIONS[gemm.operands.main_loop].reject(gemm) or gemm.spec.conflict) is not None:
        raise Rejected(reason)
    if slicing.fallback is not None:
        try:
            _fallback_gemm(slicing.fallback, gemm)
        except Rejected as reason_for_fallback:
            raise Rejected(f"for its fallback, {reason_for_fallback}") from None
    gemm = gemm.with_tiling(num_stages=min(tiling.num_stages, gemm.most_stages))
    check_stages(gemm, _MOST_STAGES)
    return gemm


def _fallback_gemm(fallback: Slicing, first: Gemm) -> Gemm:
    """On the same tiles and splits of K."""
    tiling = replace(first.tiling, block_k=fallback.scheme.run, num_stages=_FALLBACK_STAGES)
    return _checked(fallback, replace(first, operands=fallback.operands, tiling=tiling))


def _gemms(slicing: Slicing, gpu: Gpu) -> Iterator[Gemm]:
    operands = slicing.operands
    wholes = [
        Gemm(operands, x, group_m=ragged_group_m(operands, x, gpu) if operands.ragged else 16 // x.cluster_m)
        for x in tilings(slicing.scheme, operands.main_loop)
    ]
    # A narrower tile that fills the waves by itself is faster than splits, which have to be added up.
    wastes_a_wave = not any(_fills_waves(x, 1, gpu) for x in wholes if x.tiling.num_consumers > 1)
    for whole in wholes:
        # Narrow tiles lose more to such splits than the full wave gains them.
        is_widest = whole.tiling.block_n == wholes[0].tiling.block_n and whole.tiling.num_consumers > 1
        full_waves = _splits_for_full_waves(slicing, whole, gpu) if wastes_a_wave and is_widest else 1
        for splits in dict.fromkeys((1, filling_splits(whole, lambda: gpu.multiprocessors), full_waves)):
            yield replace(whole, split_k=splits)


def _fills_waves(whole: Gemm, splits: int, gpu: Gpu) -> bool:
    tiles = splits * whole.cluster_tiles
    return tiles >= _FULL_ENOUGH * round_up(tiles, max(gpu.multiprocessors // whole.tiling.cluster_size, 1))


def _splits_for_full_waves(slicing: Slicing, whole: Gemm, gpu: Gpu) -> int:
    """The fewest splits of K with which hardly any block is idle in the last wave, or else 1.

    A weight's gradient has few tiles and a long K, and 144 tiles would take 132 blocks two whole waves.
    """
    problem = whole.problem
    # How many tiles a ragged product has is known only on the device.
    if problem.ragged or (problem.pattern and not whole.operands.is_complex):
        return 1
    room = scratch_allowance(slicing.given.bytes_moved) - slicing.scratch_bytes
    split_bytes = whole.sum_type.itemsize * math.prod(problem.result_shape)
    most = min(problem.k // _SHORTEST_WAVE, room // split_bytes, _MOST_WAVE_SPLITS)
    return next((splits for splits in range(1, most + 1) if _fills_waves(whole, splits, gpu)), 1)


def cost(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> Cost:
    tiling, scheme = gemm.tiling, slicing.scheme
    # A narrow tile waits for shared memory, and a lone consumer for its own additions.
    columns = (16 + 0.875 * tiling.block_n) * (1.35 if tiling.num_consumers == 1 else 1)
    work = len(scheme.products) * tiling.block_m * columns * tiling.block_k
    k_tile = work / (_MULTIPLY_ADDS[scheme.name] * _RELATIVE_SPEED[gemm.operands.main_loop])
    waves = ceildiv(gemm.cluster_tiles, max(gpu.multiprocessors // tiling.cluster_size, 1))
    loop = waves * (gemm.split_tiles * k_tile + _TILE)
    loop += roofline.tensor_delay(len(scheme.products) * slicing.given.flops, 2, gpu)
    product = _LAUNCH + loop * gemm.time_share(gpu.multiprocessors)
    return Cost(product, _pass_microseconds(2 * gemm.partials.size, gpu) if gemm.partials else 0)


def microseconds(slicing: Slicing, gemm: Gemm, gpu: Gpu) -> float:
    """That of all its steps, but for a ragged product's tables."""
    passes = sum(slicing_microseconds(factor.size, slicing.scheme, gpu) for factor in slicing.distinct)
    passes += _pass_microseconds(2 * slicing.sums.size, gpu) if slicing.sums else 0
    # For each operand a mask and a second splitting, and then the second product.
    fallback = _LAUNCH * (2 * len(slicing.distinct) + 1) if slicing.fallback else 0
    short = _short_groups_microseconds(slicing, gpu) if slicing.skips_short_groups else 0
    return sum(cost(slicing, gemm, gpu)) + passes + fallback + short


def slicing_microseconds(size: int, scheme: Scheme, gpu: Gpu) -> float:
    """The pass that writes this many bytes of slices."""
    return _pass_microseconds(size * (1 + 2 / scheme.pieces), gpu)


def _pass_microseconds(size: float, gpu: Gpu) -> float:
    return _LAUNCH + roofline.memory_microseconds(size, gpu)


def _short_groups_microseconds(slicing: Slicing, gpu: Gpu) -> float:
    # The share of the rows that lie in short groups, if the sizes spread evenly up to twice their mean.
    share = min(slicing.scheme.shortest / (2 * ragged.average_length(slicing.given)), 1) ** 2
    return share * simt.ragged_microseconds(slicing.given, gpu, _SHORT_GROUP_WIDTH)
