"""float32 and complex64 on tensor cores: operands are split into narrow slices, whose products are added.

The method is Ootomo and Yokota's, and for bfloat16 that of Henry, Tang and Heinecke. Around one inner GEMM
the steps are: split `a` and `b`, unless the GEMM does; multiply; for scaled slices, split and multiply again
what they could not hold; add up any partial sums; and finish a complex result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import get_args

from gemmsmith.backends.tile import copy, simt
from gemmsmith.backends.tile import slicing_costs as costs
from gemmsmith.backends.tile.gemm import KNOBS, Gemm
from gemmsmith.backends.tile.slicing import FOLD_OFTEN, FOLD_SELDOM, Fused, Slicing, reject_problem
from gemmsmith.backends.tile.stage import FusedFactor, SlicedFactor
from gemmsmith.backends.tile.tensor_cores import GENERATIONS, check_stages, filling_splits, ragged_group_m
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import FULL_SCHEME, SCHEMES, Scheme, permits
from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import MainLoop, Tiling
from gemmsmith.kernels.slices.spec import BLOCK, RUN
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.rewrites import scratch_allowance
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

_MOST_STAGES, _FALLBACK_STAGES = 8, 4
# Beyond these, a tuner is offered only the best of each way to slice.
_MOST_VARIANTS = 16
# For splits of K that take several waves: their least K, their greatest number, and the share of blocks that
# they keep busy.
_SHORTEST_WAVE, _MOST_WAVE_SPLITS, _FULL_ENOUGH = 1024, 8, 0.9
# The widths that a thin product's one tile may have. Only those that divide 64 suit a B that is not K-major.
_THIN_WIDTHS = (16, 32, 48, 64, 96)
_SHORT_K = 256
# By the result's shorter side: up to the first, multiply-adds keep up with memory, and beyond the second,
# so many tiles read each operand that passes pay.
_FEW_VECTORS, _MANY_READERS = 4, 1024
# Passes over fewer bytes cost too little to give up a reduced mode's fewer products for.
_FEW_BYTES = 1 << 20

# The rows and columns of a tile, its consumers, and the blocks along M in a cluster.
_SHAPES: dict[MainLoop, tuple[tuple[int, int, int, int], ...]] = {
    "mma": ((128, 128, 2, 1), (128, 64, 2, 1), (64, 64, 1, 1), (64, 32, 1, 1)),
    "wgmma": ((128, 128, 2, 1), (128, 128, 2, 2), (128, 64, 2, 1), (64, 128, 1, 1), (64, 64, 1, 1)),
    "tcgen05": ((128, 128, 2, 2), (128, 128, 2, 1), (128, 64, 2, 2), (128, 64, 1, 1)),
}


class Emulated(Algorithm[Problem]):
    """The schemes that the precision mode permits, on the tensor-core GEMM."""

    family = "tile"
    knobs = {  # noqa: RUF012
        **KNOBS,
        "scheme": Knob(str, tuple(SCHEMES)),
        "fold": Knob(int, (FOLD_OFTEN, FOLD_SELDOM)),
        "fused": Knob(str, get_args(Fused), "none"),
    }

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
        slicings = [
            _slicing(problem, scheme, gpu.target, swap, "none") for scheme in schemes for swap in swaps
        ]
        if not (able := [x for x in (*slicings, *_fusing(problem, gpu, exhaustive)) if x.reject() is None]):
            raise Rejected(slicings[-len(swaps)].reject())
        found = [(each, gemm) for each in able for gemm in _gemms(each, gpu)]
        found.sort(key=lambda pair: costs.microseconds(pair[0], pair[1], gpu))
        offered: list[Slicing] = []
        for each, untried in found:
            is_wanted = len(offered) < _MOST_VARIANTS or each not in offered
            for gemm in valid(each, [untried] * is_wanted):
                offered.append(each)
                own = {"swap": each.swap, "scheme": each.scheme.name, "fold": each.fold, "fused": each.fused}
                yield {**gemm.knobs(), **own}

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        if problem.ragged and knobs["swap"]:
            raise Rejected("it does not transpose a ragged product")
        scheme, target, swap, fused = SCHEMES[knobs["scheme"]], plan.gpu.target, knobs["swap"], knobs["fused"]
        has_ranges, fold = _suits_ranges(problem, knobs), knobs["fold"]
        slicing = _slicing(problem, scheme, target, swap, fused)
        if not has_ranges or fold != slicing.fold:
            slicing = Slicing(problem, scheme, target, swap, fused=fused, has_ranges=has_ranges, fold=fold)
        if (reason := slicing.reject()) is not None:
            raise Rejected(reason)
        gemm = _checked(slicing, slicing.operands.tiled(knobs))
        plan.knobs["stages"], plan.arithmetic = gemm.tiling.num_stages, slicing.scheme.name
        _emit(plan, slicing, gemm)


@functools.lru_cache(16)
def _slicing(problem: Problem, scheme: Scheme, target: Target, swap: bool, fused: Fused) -> Slicing:
    """`emit` asks for one that `configs` has just made."""
    return Slicing(problem, scheme, target, swap, fused=fused)


def _fusing(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Slicing]:
    """The slicings that the GEMM itself makes. Only A is split in registers, so the longer side is tried."""
    shorter = min(problem.m, problem.n)
    has_cheaper_scheme = problem.precision != "full" and problem.bytes_moved < _FEW_BYTES
    is_unlikely = shorter <= _FEW_VECTORS or has_cheaper_scheme
    if problem.ragged or problem.product.is_complex or (is_unlikely and not exhaustive):
        return
    natural, has_many_readers = problem.out.is_by_columns, shorter > _MANY_READERS and not exhaustive
    turns = problem.m != problem.n and not has_many_readers
    for swap in dict.fromkeys((natural, problem.n > problem.m if turns else natural)):
        for fused in get_args(Fused)[1 : 3 - (has_many_readers and problem.k > _SHORT_K)]:
            yield _slicing(problem, FULL_SCHEME, gpu.target, swap, fused)


def _suits_ranges(problem: Problem, knobs: Knobs) -> bool:
    """Whether no tile meets two blocks to which a pass gives ranges of their own."""
    m, n = (problem.m, problem.n)[:: -1 if knobs["swap"] else 1]
    sides = (m, knobs["block_m"]), (n * (1 + problem.product.is_complex), knobs["block_n"])
    measured = sides[get_args(Fused).index(knobs["fused"]) :]
    return all(BLOCK % tile == 0 or extent <= BLOCK for extent, tile in measured)


def _emit(plan: Builder, slicing: Slicing, gemm: Gemm) -> None:
    gpu, fallback = plan.gpu, slicing.fallback
    flag, masks = {}, {}
    if fallback is not None:
        flag = {"fallback_flag": plan.array("fallback_flag", (1,), dtypes.int32)}
        own = {
            x.side: plan.array(f"{x.given.name}_mask", x.mask_shape, dtypes.int32) for x in slicing.distinct
        }
        masks = {f"{side}_fallback_mask": own.get(side, own["a"]) for side in slicing.factors}
    if slicing.sums:
        plan.matrices(slicing.sums)
    tables, time = gemm.emit_shared(plan), costs.cost(slicing, gemm, gpu)
    shared = {**tables, **flag, **masks}
    with plan.temporarily():
        scales = _emit_slices(plan, slicing, flag)
        for x in slicing.distinct if fallback else ():
            _emit_mask(plan, x, scales[f"{x.side}_scales"], masks[f"{x.side}_fallback_mask"], flag)
        arguments = {**gemm.emit_factors(plan), **scales, **shared, **slicing.guard_arguments}
        gemm.emit_product(plan, arguments, time.product, _summary(slicing, gemm))
    if fallback is not None:
        again, ranges = _fallback_gemm(fallback, gemm), _emit_slices(plan, fallback, flag)
        arguments = {**again.emit_factors(plan), **ranges, **shared, **fallback.guard_arguments}
        again.emit_product(
            plan, arguments, costs.LAUNCH, f"{FULL_SCHEME.name} takes what float16 cannot hold"
        )
    # Adding many splits in float32 would make more error than all the rest.
    gemm.emit_reduce(plan, tables, time.reduce, dtypes.float64)
    if slicing.skips_short_groups:
        shortest, short = slicing.scheme.shortest, costs.short_groups_microseconds(slicing, gpu)
        note = f"groups of under {shortest} rows are summed natively"
        simt.emit_product(plan, slicing.given, costs.SHORT_GROUP_WIDTH, tables, short, note, below=shortest)
    if sums := slicing.sums:
        finishing = costs.pass_microseconds(2 * sums.size, gpu)
        copy.finish(plan, slicing.problem, sums.operand, finishing, copies=["finishes in a second pass"])


def _emit_slices(plan: Builder, slicing: Slicing, flag: dict[str, Tensor]) -> dict[str, Tensor]:
    """Splits each operand, and gives the GEMM's arguments for any scales or ranges."""
    scheme, scales = slicing.scheme, {}
    for factor in slicing.distinct:
        plan.scratch(factor.given.name, factor.size)
        arguments = {**factor.source_arguments("source"), "slices": factor.slices(RUN), **flag}
        if scheme.is_scaled:
            own = plan.array(f"{factor.given.name}_scales", factor.scales_shape, dtypes.float32)
            arguments["scales"] = scales[f"{factor.side}_scales"] = own
        if slicing.has_ranges:
            own = plan.array(f"{factor.given.name}_ranges", factor.ranges_shape, dtypes.float32)
            arguments["ranges"] = scales[f"{factor.side}_ranges"] = own
        axes = len(factor.shape) - 2
        kernel = Kernel(
            "slices.split", (scheme, factor.source_spec, axes, slicing.is_fallback, 0, slicing.has_ranges)
        )
        # A fallback's steps return at once unless the flag is raised.
        time = (
            costs.LAUNCH if slicing.is_fallback else costs.slicing_microseconds(factor.size, scheme, plan.gpu)
        )
        plan.launch(
            "split", kernel, arguments, time, copies=[f"splits {factor.encoding.source.name} into slices"]
        )
    # Slices that serve both operands are A's.
    return {**{f"b{name[1:]}": each for name, each in scales.items()}, **scales}


def _emit_mask(
    plan: Builder, factor: SlicedFactor, scales: Tensor, mask: Tensor, flag: dict[str, Tensor]
) -> None:
    kernel = Kernel("slices.fallback", (len(factor.shape) - 2,))
    arguments = {"scales": scales if factor.k_major else scales.transposed(), "fallback_mask": mask, **flag}
    plan.launch("fallback_mask", kernel, arguments, costs.LAUNCH, "a guard finds what float16 cannot hold")


def describe(scheme: Scheme) -> str:
    if scheme.pieces == 1:
        return f"inputs rounded to {'scaled ' * scheme.is_scaled}{scheme.dtype} and multiplied"
    return f"{len(scheme.products)} products of {scheme.pieces} {scheme.dtype} slices"


def _summary(slicing: Slicing, gemm: Gemm) -> str:
    sources = [x.encoding.source.name for x in slicing.factors.values() if isinstance(x, FusedFactor)]
    fusing = f", which splits {' and '.join(sorted(sources))} as it loads" * bool(sources)
    scheme = slicing.scheme
    return f"{describe(scheme)} by {gemm}{fusing}, moved to a rounded sum every {scheme.run} of K"


def tilings(scheme: Scheme, main_loop: MainLoop) -> list[Tiling]:
    """Those worth trying, the widest first, with `num_stages` as an upper bound."""
    block_k, stages = (32, 4) if main_loop == "mma" else (min(scheme.run, 64), _MOST_STAGES)
    return [
        Tiling(block_m, block_n, block_k, stages, consumers, cluster_m=cluster_m, store_buffers=1)
        for block_m, block_n, consumers, cluster_m in _SHAPES[main_loop]
    ]


def _tilings_for(slicing: Slicing) -> Iterable[Tiling]:
    operands = slicing.operands
    usual = tilings(slicing.scheme, operands.main_loop)
    if operands.main_loop == "wgmma" and slicing.has_ranges and operands.problem.k <= _SHORT_K:
        # Writing is much of the work, and a short pipeline leaves room for it.
        usual = [replace(x, store_buffers=4) if x.num_consumers > 1 else x for x in usual]
    if slicing.fused == "none":
        return usual
    # The narrowest tile that covers N as the widest does. It may not meet two ranges of a pass.
    n = operands.problem.n
    columns = ceildiv(n, ceildiv(n, BLOCK)) if slicing.fused == "both" else n
    widest = next((x for x in _THIN_WIDTHS if x >= columns and (operands.b.k_major or 64 % x == 0)), BLOCK)

    def fitted(tiling: Tiling) -> Tiling:
        """A lone consumer cannot split and multiply at once, so narrow blocks share an SM."""
        block_n = min(tiling.block_n, widest)
        shares = operands.main_loop == "wgmma" and tiling.num_consumers == 1 and block_n <= 64
        return replace(tiling, block_n=block_n, occupancy=(3 if block_n <= 32 else 2) if shares else 1)

    return dict.fromkeys(fitted(tiling) for tiling in usual if tiling.cluster_size == 1)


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
    if slicing.fused != "none" and tiling.block_k != scheme.run:
        raise Rejected("a step's slices replace the last one's, so each step must be a run of its own")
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
        for x in _tilings_for(slicing)
    ]
    # A narrower tile that fills the waves by itself is faster than splits, which have to be added up.
    wastes_a_wave = not any(_fills_waves(x, 1, gpu) for x in wholes if x.tiling.num_consumers > 1)
    for whole in wholes:
        # Narrow tiles lose more to such splits than the full wave gains them.
        is_widest = whole.tiling.block_n == wholes[0].tiling.block_n and whole.tiling.num_consumers > 1
        may_gain = wastes_a_wave and (is_widest or slicing.fused != "none")
        full_waves = _splits_for_full_waves(slicing, whole, gpu) if may_gain else 1
        resident = gpu.multiprocessors * whole.tiling.occupancy
        for splits in dict.fromkeys((1, filling_splits(whole, functools.partial(int, resident)), full_waves)):
            yield whole if splits == 1 else replace(whole, split_k=splits)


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
    room = scratch_allowance(slicing.bytes_moved) - slicing.scratch_bytes
    split_bytes = whole.sum_type.itemsize * math.prod(problem.result_shape)
    most = min(problem.k // _SHORTEST_WAVE, room // split_bytes, _MOST_WAVE_SPLITS)
    return next((splits for splits in range(1, most + 1) if _fills_waves(whole, splits, gpu)), 1)
