"""Plans for the softmax of a product's rows, on any family. `kernels/softmax.py` explains the method."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gemmsmith.backends import outputs, passes_for
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Formula
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.builder import Builder, Staged, staged
from gemmsmith.planner.rewrites import grid_of_panels
from gemmsmith.planner.steps import Plan, Ref

# The exponentials of such logits, any row's sum of them, and its reciprocal stay far inside bfloat16's range.
_UNSHIFTED = 40


class Softmax(NamedTuple):
    """What is asked of one matrix of sums. See `core.formula.Outputs`."""

    logit: Formula
    slope: Formula
    # These have a value for each row.
    labels: Operand
    losses: Operand
    totals: Operand | None
    matrix: Operand | None

    @property
    def unshifted(self) -> int:
        """The size up to which logits are not shifted. Float16 has no range to spare."""
        return 0 if self.matrix and self.matrix.dtype is dtypes.float16 else _UNSHIFTED


def emit(plan: Builder, problem: Problem, softmax: Softmax, chooser: outputs.Chooser) -> None:
    """`problem` has no batch, no function and no arguments."""
    passes = passes_for("softmax", plan.any_gpu)
    problem = outputs.rounded_once(plan, problem, chooser)
    if plan.any_gpu and passes.fused(plan, problem, softmax, chooser):
        return
    rows = passes.Rows(plan, problem, softmax)
    sums_of: dict[Problem, tuple[Plan, Operand, str]] = {}
    size = outputs.GPU_PANEL if plan.any_gpu else outputs.CPU_PANEL
    panels = list(grid_of_panels(replace(problem, outputs=()), size))
    plan.scratch("sums", max(_sums(panel.problem).size for panel in panels))
    plan.alias("out", Ref("sums"))
    for part, offsets, row, column in panels:
        if part not in sums_of:
            sums = _sums(part).operand
            product = chooser.plan(replace(part, outputs=(replace(sums, name="out"),)))
            sums_of[part] = product, sums, f"_{len(sums_of)}"
        product, sums, suffix = sums_of[part]
        plan.include(product, offsets, suffix)
        rows.exponentiate(sums, part.m, part.n, row, column)
    rows.finish()


def _sums(part: Problem) -> Staged:
    return staged("sums", part.scalar_type, part.result_shape)


def moved(plan: Builder, operand: Operand, row: int, column: int = 0) -> Operand:
    """From that element on."""
    offset = (row * operand.row_stride + column * operand.column_stride) * operand.dtype.itemsize
    plan.alias(f"{operand.name} panel", Ref(operand.name, offset))
    return replace(operand, name=f"{operand.name} panel")
