"""Plans for a ragged product whose `b` has two halves along N. The epilogue gets a sum from each."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from dataclasses import replace

from gemmsmith.backends import outputs as several
from gemmsmith.core.formula import Output
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.steps import Ref


def emit(plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: several.Chooser) -> None:
    """`problem` has all of `b`, and matrices half as wide as outputs. Zero sums must give zeros."""
    half = replace(problem, n=problem.n // 2)
    if not problem.is_quantized and several.fused_ragged(
        plan, half, outputs, chooser, right(plan, half.b, half.n)
    ):
        return
    # On a GPU the pass would otherwise move twice the bytes.
    dtype = problem.out.dtype if plan.any_gpu and chooser.may_round else problem.scalar_type
    sums = plan.matrices(staged("sums", dtype, (problem.m, problem.n)))
    plan.alias("out", Ref("sums"))
    plan.include(
        chooser.plan(problem.summed_into(replace(sums, name="out", batch_strides=(0,)))), {}, "_product"
    )
    inputs = (*problem.inputs[:2], replace(right(plan, sums, half.n), role="argument"))
    passes = importlib.import_module(f"gemmsmith.backends.{'tile' if plan.any_gpu else 'cpu'}.outputs")
    passes.from_sums(plan, several.as_dense(replace(half, inputs=inputs)), outputs, sums)


def right(plan: Builder, whole: Operand, columns: int) -> Operand:
    """What follows that many columns."""
    name, offset = f"{whole.name} right", columns * whole.column_stride * whole.dtype.itemsize
    plan.alias(name, Ref(whole.name, offset))
    return replace(whole, name=name, alignment=math.gcd(whole.alignment, offset))
