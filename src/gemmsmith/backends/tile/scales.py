"""Keeps the total in range where one factor has block scales, and the other's wait for the epilogue.

Such a total has only one side's scales, and may overflow although the result does not. So a small pass takes
a power of two out of each line's block scales, which the epilogue then applies with the other side's.
"""

from __future__ import annotations

import math
from dataclasses import replace

from gemmsmith.backends.quantized.operands import with_inputs
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import block_scale_specs
from gemmsmith.core import dtypes
from gemmsmith.core.problem import Problem
from gemmsmith.planner.builder import Builder, Tensor, distinct_shape, staged
from gemmsmith.planner.rewrites import Rewritten
from gemmsmith.planner.steps import Kernel

# The types of scales that can take a sum out of float32's range.
_FAR_REACHING = (dtypes.float8_e8m0fnu, dtypes.bfloat16, dtypes.float32, dtypes.float64)


def needs_normalising(problem: Problem) -> bool:
    blocks, others = problem.block_scales, sum(each.role == "scale" for each in problem.inputs)
    return len(blocks) == 1 and others >= (1 if blocks[0].dtype in _FAR_REACHING else 2)


def normalised(plan: Builder, problem: Problem) -> Problem:
    """Adds the pass if it is needed, and gives the problem that remains."""
    if not needs_normalising(problem):
        return problem
    (given,), dtype = problem.block_scales, problem.scalar_type
    shape, is_a = distinct_shape(given, problem.shape_of(given)), given.role == "a_scales"
    batch, lines = shape[:-2], problem.m if is_a else problem.n
    relative = plan.matrices(staged("relative_scales", dtype, shape, by_columns=True))
    own = plan.matrices(staged("line_scales", dtype, (*batch, lines, 1), by_columns=True))
    tensors = {
        "block_scale0": Tensor.of(given, shape),
        "relative": Tensor.of(relative, shape),
        "line_scales": Tensor(own.name, (*batch, lines), own.strides[:-1], dtype),
    }
    kernel = Kernel("scales:normalise", (*block_scale_specs(problem), dtype, len(batch)))
    time = copy.microseconds(math.prod(shape) * (given.dtype.itemsize + dtype.itemsize), plan.gpu)
    plan.launch(
        "normalise_scales", kernel, tensors, time, "each line's largest block scale waits for the epilogue"
    )
    own = replace(own, role="scale", row_stride=int(lines > 1), column_stride=0)
    inputs = (
        replace(relative, role=given.role, span=given.span) if x is given else x for x in problem.inputs
    )
    return with_inputs(replace(problem, inputs=tuple(inputs)), [own if is_a else own.transposed()])


class Normalised(Rewritten):
    """Another algorithm, after that pass."""

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        return normalised(plan, problem)
