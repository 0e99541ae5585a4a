"""Writes structured operands out in scratch, so that an algorithm which knows less about them can go on."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Structure
from gemmsmith.planner.algorithm import Algorithm, Family, Knobs
from gemmsmith.planner.builder import Builder, Staged, distinct_shape, staged
from gemmsmith.planner.rewrites import Rewritten


class Passes(Protocol):
    """The memory-bound steps around a structured product: `tile.copy` on a GPU, or `cpu.structured`.

    `time` is a step's estimate, and `about` has its other arguments for `Builder.add`.
    """

    def microseconds(self, size: float, gpu: Any) -> float:
        """The time of a pass that moves this many bytes."""

    def expand(
        self,
        plan: Builder,
        shape: Sequence[int],
        source: Operand,
        target: Operand | None,
        time: float,
        **about: Any,
    ) -> None:
        """Writes out all of a structured `source`, unconjugated. With no `target`, where it lies."""

    def convert(
        self,
        plan: Builder,
        shape: Sequence[int],
        source: Operand,
        target: Operand,
        through: DType,
        *,
        time: float,
        **about: Any,
    ) -> None:
        """A strided copy that converts and conjugates."""

    def finish(self, plan: Builder, problem: Problem, sums: Operand, time: float, **about: Any) -> None:
        """Makes the result from finished sums."""

    def scale(self, plan: Builder, problem: Problem, time: float, **about: Any) -> None:
        """A product in which each operand is diagonal or dense, and one at least is diagonal."""


def diagonals(problem: Problem) -> list[str]:
    """The roles of its diagonal factors."""
    return [x.role for x in (problem.a, problem.b) if x.structure and x.structure.kind == "diagonal"]


def result_bytes(problem: Problem, dtype: DType) -> int:
    return math.prod(problem.result_shape) * dtype.itemsize


class Expansion:
    """`problem` is what remains of `given` once its structured operands, but for those `kept`, are dense."""

    def __init__(self, given: Problem, kept: Collection[str] = ()) -> None:
        self._copies: list[tuple[Operand, Staged]] = []
        whole: dict[str, Operand] = {}
        zeros = {}
        for operand in (given.a, given.b):
            if operand.structure is None or operand.role in kept:
                continue
            if given.pattern.gram and whole:
                written = whole["a"].transposed()
            else:
                shape = distinct_shape(operand, given.shape_of(operand))
                layout = staged(
                    f"{operand.role}_expanded", operand.dtype, shape, by_columns=operand.is_by_columns
                )
                self._copies.append((operand, layout))
                written = layout.operand
            whole[operand.role] = replace(written, conjugated=operand.conjugated)
            if operand.structure.kind == "triangular":
                zeros[operand.role] = operand.structure.uplo
        self.problem = given.replacing(
            **whole, pattern=replace(given.pattern, a=zeros.get("a"), b=zeros.get("b"))
        )

    def emit(self, plan: Builder, passes: Passes) -> None:
        for operand, layout in self._copies:
            time = passes.microseconds(1.5 * layout.size, plan.any_gpu)
            copies = [f"copies {operand.name} with its other triangle filled in"]
            passes.expand(plan, layout.shape, operand, plan.matrices(layout), time, copies=copies)


def emit_mirror(
    plan: Builder, problem: Problem, half: Operand, passes: Passes, time: float, words: str
) -> None:
    """Completes Hermitian matrices of the result's shape, in place, from their lower triangles."""
    lower = replace(half, encoding=Structure("hermitian"))
    passes.expand(plan, problem.result_shape, lower, None, time, copies=[words])


class Expanded(Rewritten):
    """A dense algorithm on operands that are written out first."""

    def __init__(self, inner: Algorithm[Problem], passes: Passes, sums_alike: bool = False) -> None:
        super().__init__(inner)
        self._passes, self._sums_alike = passes, sums_alike

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        expansion = Expansion(problem)
        expansion.emit(plan, self._passes)
        return expansion.problem

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        super().emit(plan, problem, knobs)
        # Our kernels add the same terms in the same order for (i, j) and (j, i), but for slices.
        sums_alike = self.family == "tile" and not (
            problem.product.is_complex or problem.product is dtypes.float32
        )
        if _is_hermitian(problem) and not (sums_alike or self._sums_alike):
            time = self._passes.microseconds(result_bytes(problem, problem.out.dtype), plan.any_gpu)
            emit_mirror(plan, problem, problem.out, self._passes, time, "makes the halves of out agree")


def _is_hermitian(problem: Problem) -> bool:
    """Whether the result is, so that its halves should agree to the last bit."""
    scales_evenly = problem.alpha == "one" or not problem.product.is_complex
    return problem.pattern.gram and scales_evenly and problem.c is None and not problem.is_fused


class Diagonal(Algorithm[Problem]):
    """Scales rows or columns, and never multiplies a diagonal operand's zeros."""

    name = "diagonal"

    def __init__(self, family: Family, passes: Passes) -> None:
        self.family, self._passes = family, passes

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        expansion = Expansion(problem, kept=diagonals(problem))
        expansion.emit(plan, self._passes)
        time = self._passes.microseconds(problem.bytes_moved, plan.any_gpu)
        self._passes.scale(plan, expansion.problem, time, note="one pass that scales rows or columns")
