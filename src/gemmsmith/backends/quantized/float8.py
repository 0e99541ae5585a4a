"""`precision="float8"`: operands are quantised in scratch, and an 8-bit product with scales does the rest.

Each row of `a` and each column of `b` has a scale, so a small line loses nothing beside a large one.
Scales are powers of two. They round nothing themselves, so an element's value does not depend on how many
share its scale, unless it underflows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from gemmsmith.backends.quantized.expansion import on_codes
from gemmsmith.backends.quantized.operands import has_plain_scales, passes_of
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.precision import Mode
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.quantization import BLOCK, WHOLE_ROW, Quantization
from gemmsmith.core.view import dense_strides
from gemmsmith.planner.algorithm import Algorithm, Candidate, Knobs
from gemmsmith.planner.builder import Builder, distinct_shape
from gemmsmith.planner.rewrites import Rewritten
from gemmsmith.runtime.gpu import Gpu

# Gradients take it too: with a scale for each line, its range is enough.
CODE_TYPE = dtypes.float8_e4m3fn
LEAST_SCALE = 2.0**-127
SCALE_TYPE: DType = dtypes.float8_e8m0fnu
_ROUNDED = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
# What one SM takes through an epilogue, for each matrix that it reads or writes.
_ELEMENTS_PER_MICROSECOND = 3500
# The cotangent of a sum repeats one number, and has the size of a real array.
_MOST_EXPANDED = 1 << 28
_FLOAT8 = ("float8_e4m3fn", "float8_e5m2")


def encoding(rows: int, columns: int, group: int = WHOLE_ROW) -> Quantization:
    """That of a rounded operand, whose columns are summed over."""
    return Quantization(CODE_TYPE.name, rows, columns, group, 1, SCALE_TYPE, dtypes.float32)


def is_rounded(operand: Operand) -> bool:
    return operand.encoding is None and operand.dtype in _ROUNDED


def mode_for(problem: Problem) -> Mode:
    """What "float8" comes to. A float32 product that cannot take it gets the next stricter mode."""

    def is_float8(operand: Operand) -> bool:
        if operand.quantization:
            return operand.type_name in _FLOAT8 and has_plain_scales(operand) and not problem.block_scales
        return operand.type_name in _FLOAT8

    factors = problem.a, problem.b
    has_types = any(map(is_rounded, factors)) and all(is_rounded(x) or is_float8(x) for x in factors)
    is_real = problem.scalar_type is dtypes.float32 and not problem.out.dtype.is_complex
    # Whether rounding pays depends on M.
    if has_types and is_real and not (problem.is_structured or problem.batch_invariant):
        return "float8"
    return _stricter(problem)


def _stricter(problem: Problem) -> Mode:
    return "bf16" if problem.product is dtypes.float32 else "full"


def for_outputs(
    problem: Problem, products: int, gpu: Gpu, ranked: Callable[[Problem], Sequence[Candidate]]
) -> Problem:
    """The outputs of so many products keep the mode only if it gains more than their epilogue then costs.

    A float8 GEMM has no registers left to hide an epilogue behind the next tile, as a 16-bit one does. The
    outputs are among the problem's arguments here.
    """
    offers = ranked(problem.summed_into(replace(problem.out, dtype=dtypes.bfloat16)))
    rounded, unrounded = (
        min((x.microseconds for x in offers if (x.arithmetic == "float8") == rounds), default=math.inf)
        for rounds in (True, False)
    )
    matrices = max(sum(all(x.strides[-2:]) for x in problem.epilogue_inputs), 1)
    elements = math.prod(distinct_shape(problem.out, problem.result_shape))
    exposed = matrices * elements / (_ELEMENTS_PER_MICROSECOND * gpu.multiprocessors)
    gains = rounded + exposed / products < unrounded
    return problem if gains else replace(problem, precision=_stricter(problem))


def reject(problem: Problem) -> str | None:
    if problem.k == 0:
        return "there is nothing to multiply"
    repeating = [x for x in (problem.a, problem.b) if is_rounded(x) and 0 in x.strides[-2:]]
    if any(math.prod(distinct_shape(x, problem.shape_of(x))) > _MOST_EXPANDED for x in repeating):
        return "an operand repeats a row or column, which its codes would have to expand"
    if problem.ragged and problem.a.quantization and problem.a.quantization.group_rows > 1:
        return "groups of rows would cut its blocks of scales"
    return None


def rounded(plan: Builder, problem: Problem, in_blocks: Collection[str] = ()) -> Problem:
    """Adds the steps that quantise, and gives the product that remains.

    The factors whose roles are `in_blocks` have a scale for each 128 of a line.
    """
    factors = {}
    for operand in filter(is_rounded, (problem.a, problem.b)):
        role, is_a = operand.role, operand.role == "a"
        source, lines = (operand, problem.m) if is_a else (operand.transposed(), problem.n)
        batch = distinct_shape(source, (*problem.batch, lines, problem.k))[:-2]
        matrix = encoding(lines, problem.k, BLOCK if role in in_blocks else WHOLE_ROW)
        strides = dense_strides((*batch, matrix.nbytes))
        steps = tuple(step * (size > 1) for step, size in zip(strides, batch, strict=False))
        target = Operand(dtypes.uint8, steps, 0, 0, encoding=matrix, name=f"{role}_float8")
        plan.scratch(target.name, math.prod(batch) * matrix.nbytes)
        passes_of(plan).quantize(plan, batch, source, target)
        plan.steps[-1] = replace(plan.steps[-1], copies=(f"rounds {operand.name} to float8",))
        factors[role] = target if is_a else target.transposed()
    return on_codes(plan, problem.replacing(**factors))


class _Rounded(Rewritten):
    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        return rounded(plan, problem)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        super().emit(plan, problem, knobs)
        plan.arithmetic = "float8"


def general(
    problem: Problem, dense: Callable[[Problem], Sequence[Algorithm[Problem]]]
) -> list[Algorithm[Problem]]:
    """Each algorithm that `dense` lists for the CPU's rounded product, under its own name."""
    return _Rounded.around(dense(rounded(Builder(None), problem)))
