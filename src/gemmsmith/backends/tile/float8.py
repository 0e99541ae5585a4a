"""The algorithm of `precision="float8"` on a GPU: passes that quantise, and the tensor-core GEMM."""

from __future__ import annotations

from collections.abc import Iterable

from gemmsmith.backends.quantized import float8
from gemmsmith.backends.tile import quantized as passes
from gemmsmith.backends.tile.gemm import KNOBS
from gemmsmith.backends.tile.tensor_cores import TensorCores
from gemmsmith.core.problem import Problem
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder
from gemmsmith.runtime.gpu import Gpu

_GEMM = TensorCores("gemm")


class Float8(Algorithm[Problem]):
    """Its knob `blocks` names a factor that has a scale for each 128 of K.

    That saves a factor whose K is not contiguous from being read twice, and costs the GEMM a little.
    """

    family, name = "tile", "float8"
    knobs = {**KNOBS, "blocks": Knob(str, ("none", "a", "b"), "none")}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if not gpu.target.has_float8:
            return f"the tensor cores of {gpu.target.name} do not multiply float8"
        return float8.reject(problem) or _GEMM.reject(remainder(Builder(gpu), problem, "none"), gpu)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        return _GEMM.configs(remainder(Builder(gpu), problem, "none"), gpu, exhaustive)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        _GEMM.emit(plan, remainder(plan, problem, knobs["blocks"]), knobs)
        plan.arithmetic = "float8"


def remainder(plan: Builder, problem: Problem, blocks: str) -> Problem:
    """Adds the passes, and gives the product of their codes."""
    if blocks != "none":
        is_taken = any(each.role == f"{blocks}_scales" for each in problem.block_scales)
        if is_taken or not float8.is_rounded(getattr(problem, blocks)):
            raise Rejected(f"{blocks} has its scales or its codes already")
    return float8.rounded(plan, problem, passes, [blocks])
