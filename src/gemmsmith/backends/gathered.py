"""Serves a gathered factor with any algorithm, after a pass that copies its rows into their order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from gemmsmith.backends import passes_for
from gemmsmith.core import dtypes
from gemmsmith.core.problem import Gathered, Operand, Problem
from gemmsmith.core.promotion import promote
from gemmsmith.core.routing import Combination
from gemmsmith.planner.algorithm import Algorithm
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.rewrites import Rewritten


def general(
    problem: Problem, dense: Callable[[Problem], Sequence[Algorithm[Problem]]]
) -> list[Algorithm[Problem]]:
    """Each algorithm that `dense` lists for the problem that remains, under its own name."""
    return _AfterGather.around(dense(copied(Builder(None), problem)))


class _AfterGather(Rewritten):
    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        return copied(plan, problem)


def copied(plan: Builder, problem: Problem) -> Problem:
    """Adds the pass for any gathered factor, and gives the problem that remains."""
    for factor in (problem.a, problem.b):
        if not isinstance(encoding := factor.encoding, Gathered):
            continue
        is_by_rows = (factor.role == "a") != (problem.ragged == "k")
        length, width = problem.shape_of(factor)[-2:][:: 1 if is_by_rows else -1]
        source = replace(factor if is_by_rows else factor.transposed(), batch_strides=(), encoding=None)
        target = plan.matrices(staged(f"{factor.name}_gathered", factor.dtype, (length, width)))
        places = Operand(dtypes.int32, (), 1, 0, dtypes.int32.itemsize, name=encoding.indices)
        wide = promote(factor.dtype, dtypes.float32)
        job = Combination(length, 1, encoding.lines, width, target, source, places, None, wide)
        passes_for("routing", plan.any_gpu).combine(plan, job, copies=[f"gathers the rows of {factor.name}"])
        target = replace(target, batch_strides=(0,))
        problem = problem.replacing(**{factor.role: target if is_by_rows else target.transposed()})
    return problem
