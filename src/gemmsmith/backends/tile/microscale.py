"""The algorithm that multiplies two MXFP8 operands as they are stored, by Blackwell's block-scaled MMA."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gemmsmith.backends.quantized.operands import is_grouped_along_k, matrix_of, section_of
from gemmsmith.backends.tile import copy, sm100
from gemmsmith.backends.tile.arguments import Side
from gemmsmith.backends.tile.gemm import ANY_TILING, KNOBS, Gemm, Operands, reject_sizes
from gemmsmith.backends.tile.stage import Factor, QuantizedFactor
from gemmsmith.backends.tile.tensor_cores import checked, cost, ranked, with_splits
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import Load, LoadMicroscaled, MainLoop, Microscale, Tiling, scale_words
from gemmsmith.planner.algorithm import Algorithm, Knobs
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

# The K of a word of scales, and the widest tile whose two sets of sums leave tensor memory room for them.
_STEP, _WIDEST = 128, 224
_MOST_VARIANTS = 32


def is_microscaled(problem: Problem) -> bool:
    return all(each.quantization and each.quantization.format == "mxfp8" for each in (problem.a, problem.b))


@dataclass(frozen=True)
class _ScaledFactor(QuantizedFactor):
    """An MXFP8 operand. Its scales come as words, which `_emit_words` gathers."""

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadMicroscaled(self.dtype, k_major=True)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        if tiling.block_m != 128 or tiling.block_k != _STEP or tiling.block_n > _WIDEST:
            return f"a tile has 128 rows and at most {_WIDEST} columns, and a step is {_STEP} long"
        return None

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        return {self.side: self.section(plan, "codes")}


class _Operands(Operands):
    def __init__(self, given: Problem, target: Target, swap: bool) -> None:
        super().__init__(given, target, swap)
        self.mma_type, self.transform = dtypes.float8_e4m3fn, Microscale()

    def _stage(self, side: Side, dtype: DType) -> Factor:
        return _ScaledFactor.of(self.problem, side, dtypes.float8_e4m3fn)


class Microscaled(Algorithm[Problem]):
    """The GEMM on both factors' codes and scales, with no copy of either in a wider type."""

    family, name, knobs = "tile", "microscale", KNOBS

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if gpu.target.tensor_core != "tcgen05":
            return "it needs Blackwell's tcgen05"
        factors = problem.a, problem.b
        if not is_microscaled(problem) or any(matrix_of(each).has_order for each in factors):
            return "it multiplies two mxfp8 operands"
        if not all(map(is_grouped_along_k, factors)):
            return "the sum must run along the groups of both"
        if problem.product.itemsize != 2 or problem.out.dtype.is_complex:
            return "its sums are only as precise as those of 16-bit operands"
        if problem.ragged or problem.pattern or problem.block_scales or problem.batch_invariant:
            return "it takes dense products, with neither further block scales nor batch invariance"
        return "there is nothing to multiply" if problem.k == 0 else reject_sizes(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        gemms = ranked(_gemms(problem, gpu, False), gpu)[:1]
        if exhaustive:
            gemms += ranked(_gemms(problem, gpu, True), gpu)[:_MOST_VARIANTS]
        return map(Gemm.knobs, gemms)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        gemm = checked(_Operands(problem, plan.gpu.target, knobs["swap"]).tiled(knobs))
        plan.knobs |= gemm.knobs()
        a = _emit_words(plan, gemm.operands.a, gemm.tiling.block_m)
        b = _emit_words(plan, gemm.operands.b, gemm.tiling.block_n)
        gemm.emit(plan, cost(gemm, plan.gpu), {"a_words": a, "b_words": b})


def _gemms(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    for swap in (problem.out.is_by_columns, not problem.out.is_by_columns):
        operands = _Operands(problem, gpu.target, swap)
        for tiling in sm100.tilings(Gemm(operands, ANY_TILING), exhaustive):
            yield from with_splits(Gemm(operands, tiling), gpu)


def _emit_words(plan: Builder, factor: Factor, lines: int) -> Tensor:
    """Gathers a factor's scales for tiles of this many of its stored rows."""
    batch, matrix = factor.shape[:-2], matrix_of(factor.given)
    shape = (*batch, ceildiv(matrix.columns, _STEP), ceildiv(matrix.rows, lines) * scale_words(lines))
    words = plan.array(f"{factor.name}_words", shape, dtypes.uint32)
    plan.launch(
        "scale_words",
        Kernel("gemm.microscale:words", (lines, len(batch))),
        {"scales": section_of(plan, batch, factor.given, "scales"), "words": words},
        copy.microseconds(8 * math.prod(shape), plan.gpu),
    )
    return words
