"""The algorithm that multiplies 16-bit activations by narrow weights, which it decodes in registers.

The weights are the MMA's A operand, so the tokens lie along its adjustable side. Blackwell runs Hopper's main
loop with mma.sync, since tcgen05 takes no operand from registers.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gemmsmith.backends.quantized.operands import (
    as_bytes,
    has_plain_scales,
    is_grouped_along_k,
    matrix_of,
)
from gemmsmith.backends.tile import decode_costs
from gemmsmith.backends.tile.arguments import Side
from gemmsmith.backends.tile.gemm import KNOBS, Gemm, Operands, reject_sizes
from gemmsmith.backends.tile.stage import Factor, QuantizedFactor, stage
from gemmsmith.backends.tile.tensor_cores import checked, reject_types
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.quantization import UNIT_COLUMNS, WHOLE_ROW
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import Decode, GroupScales, Load, LoadCodes, MainLoop, Tiling
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.runtime.gpu import Gpu

_HALVES = (dtypes.float16, dtypes.bfloat16)
_MOST_VARIANTS = 48
_KNOBS = {
    **{name: knob for name, knob in KNOBS.items() if name not in ("swap", "cluster_n")},
    "mma_sync": Knob(bool, (False, True), False),
}


def weight_of(problem: Problem) -> Operand | None:
    """The factor that is quantised or of 8 bits, if the other is of a 16-bit floating type."""
    for weight, other in ((problem.a, problem.b), (problem.b, problem.a)):
        if weight.dtype.itemsize == 1 and other.dtype in _HALVES and not (weight.structure or other.encoding):
            return weight
    return None


@dataclass(frozen=True)
class _ByteFactor(Factor):
    """A plain 8-bit A."""

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        return LoadCodes(self.dtype, k_major=True)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        if tiling.block_k % UNIT_COLUMNS or tiling.consumer_rows % 64 or tiling.cluster_n > 1:
            return f"a step is a multiple of {UNIT_COLUMNS}, and each consumer has a multiple of 64 rows"
        return None


@dataclass(frozen=True)
class _CodesFactor(_ByteFactor, QuantizedFactor):
    """A quantised A, with its scales and any zero points."""

    def load(self, tiling: Tiling, main_loop: MainLoop) -> Load:
        matrix = matrix_of(self.given)
        zeros = matrix.sections["zeros"].dtype if matrix.has_zeros else None
        scales = GroupScales(matrix.scale_type, matrix.group, matrix.group_rows, zeros)
        return LoadCodes(matrix.sections["codes"].dtype, True, matrix.kind.values, scales)

    def reject(self, tiling: Tiling, main_loop: MainLoop) -> str | None:
        group = matrix_of(self.given).group
        if group % tiling.block_k and tiling.block_k % group:
            return f"a step of {tiling.block_k} would cut a group of {group}"
        return super().reject(tiling, main_loop)

    def emit(self, plan: Builder) -> dict[str, Tensor | float]:
        names = {"codes": "a", "scales": "a_scales", "zeros": "a_zeros"}
        sections = (name for name in names if name in matrix_of(self.given).sections)
        return {names[x]: self.section(plan, x) for x in sections}


class _Operands(Operands):
    """With the weight as A."""

    def __init__(self, given: Problem, target: Target, mma_sync: bool) -> None:
        super().__init__(given, target, swap=weight_of(given) is given.b)
        self.main_loop = "mma" if target.tensor_core == "mma" else "wgmma"
        self.transform = Decode(mma_sync, rounds_weights=given.batch_invariant)

    def _stage(self, side: Side, dtype: DType) -> Factor:
        problem, weight = self.problem, self.problem.a
        if side == "b":
            return stage(problem, side, dtype)
        if weight.quantization:
            return _CodesFactor.of(problem, side, dtype)
        return stage(problem, side, weight.dtype, _ByteFactor)


class Decoded(Algorithm[Problem]):
    """The GEMM on quantised or 8-bit weights, with no copy of them in a wider type."""

    family, name, knobs = "tile", "decode", _KNOBS

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        weight = weight_of(problem)
        if weight is None or problem.pattern or problem.out.dtype.is_complex:
            return "it multiplies float16 or bfloat16 by quantised or 8-bit weights, into a plain real result"
        if problem.ragged == "k" or (problem.ragged and problem.ragged == {"a": "m", "b": "n"}[weight.role]):
            return "only the rows of the activations may be ragged"
        if not weight.quantization:
            return reject_types(problem) or reject_sizes(problem)
        if not is_grouped_along_k(weight):
            return "the sum must run along the weight's groups"
        return "there is nothing to multiply" if problem.k == 0 else reject_sizes(problem)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        problem = _with_row_scales(Builder(gpu), problem)
        gemms = [next(_ranked(problem, gpu, False))]
        if exhaustive:
            gemms += itertools.islice(_ranked(problem, gpu, True), _MOST_VARIANTS)
        return map(self._knobs, gemms)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        target, mma_sync = plan.gpu.target, knobs["mma_sync"]
        if mma_sync not in _instructions(problem, target):
            raise Rejected(f"here it takes only mma_sync={not mma_sync}")
        operands = _Operands(_with_row_scales(plan, problem), target, mma_sync)
        gemm = checked(operands.tiled({**knobs, "cluster_n": 1}))
        plan.knobs |= self._knobs(gemm)
        gemm.emit(plan, decode_costs.cost(gemm, plan.gpu))

    def _knobs(self, gemm: Gemm) -> Knobs:
        knobs = {**gemm.knobs(), "mma_sync": gemm.operands.transform.mma_sync}
        return {name: knobs[name] for name in self.knobs}


def _with_row_scales(plan: Builder, problem: Problem) -> Problem:
    """An 8-bit weight's one scale for each row is left to the epilogue, where it costs nothing."""
    weight = weight_of(problem)
    if weight and weight.quantization and weight.quantization.group == WHOLE_ROW and has_plain_scales(weight):
        return as_bytes(plan, problem, (weight.role,))
    return problem


def _instructions(problem: Problem, target: Target) -> tuple[bool, ...]:
    """The values that `mma_sync` may take. Nothing promises that the two instructions give the same bits."""
    if target.tensor_core == "wgmma" and not problem.batch_invariant:
        return False, True
    return (target.tensor_core == "tcgen05",)


def _ranked(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterator[Gemm]:
    """The valid configs, with the stages that fit, and the fastest first. Raises if there is none.

    Fitting the stages takes long and shortens the pipeline, so a config is fitted only once it leads.
    """
    listed = [
        gemm
        for mma_sync in _instructions(problem, gpu.target)
        for gemm in decode_costs.gemms(_Operands(problem, gpu.target, mma_sync), gpu, exhaustive)
    ]
    queue = sorted((sum(decode_costs.cost(x, gpu)), number, False, x) for number, x in enumerate(listed))
    reasons = {}
    while queue:
        _, number, is_fitted, gemm = heapq.heappop(queue)
        if is_fitted:
            yield gemm
            continue
        try:
            gemm = checked(gemm)
        except Rejected as reason:
            reasons[number] = reason
        else:
            heapq.heappush(queue, (sum(decode_costs.cost(gemm, gpu)), number, True, gemm))
    if len(reasons) == len(listed):
        raise reasons[0]
