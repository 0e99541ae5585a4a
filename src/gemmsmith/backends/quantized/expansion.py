"""Serves quantised operands with any dense algorithm: as bytes with scales, or expanded in panels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from gemmsmith.backends.quantized.operands import (
    as_bytes,
    has_plain_scales,
    in_stored_order,
    is_grouped_along_k,
    matrix_of,
    passes_of,
)
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import promote, real_part
from gemmsmith.core.quantization import BLOCK
from gemmsmith.planner.algorithm import Algorithm, Knobs
from gemmsmith.planner.builder import Builder, Staged, distinct_shape, staged
from gemmsmith.planner.rewrites import Rewritten
from gemmsmith.planner.steps import Plan

# Sums of this many products of int8 cannot wrap.
_LONGEST_INTEGER_SUM = (1 << 17) - 1


def general(
    problem: Problem, dense: Callable[[Problem], Sequence[Algorithm[Problem]]]
) -> list[Algorithm[Problem]]:
    """Each algorithm that `dense` lists for the problem that remains, under its own name."""
    if multiplies_codes(problem):
        return OnCodes.around(dense(on_codes(Builder(None), problem)))
    factors = [each for each in (problem.a, problem.b) if each.quantization]
    # Under batch invariance M must not decide.
    smaller = min(factors, key=lambda each: 0 if problem.batch_invariant else _layout(problem, each)[0].size)
    remainder = problem.replacing(**{smaller.role: _layout(problem, smaller)[1]})
    kind = Dequantized if len(factors) == 2 else DequantizedInPanels
    return kind.around(dense(remainder), smaller.role)


def multiplies_codes(problem: Problem) -> bool:
    """Whether both factors are quantised so that an 8-bit product with scales computes the result."""
    a, b = problem.a.quantization, problem.b.quantization
    if not (a and b and has_plain_scales(problem.a) and has_plain_scales(problem.b)):
        return False
    if problem.block_scales or problem.scalar_type is not dtypes.float32 or problem.out.dtype.is_complex:
        return False
    # Groups of rows would cut blocks.
    if problem.ragged and (problem.ragged == "k" or a.group_rows > 1):
        return False
    if "int8" in (a.format, b.format):
        return a.format == b.format and bool(a.group or b.group or problem.k <= _LONGEST_INTEGER_SUM)
    return True


def on_codes(plan: Builder, problem: Problem) -> Problem:
    """The 8-bit product, of factors that are 8-bit arrays or have plain scales."""
    plain = as_bytes(plan, problem, [each.role for each in (problem.a, problem.b) if each.quantization])
    product = promote(plain.a.dtype, plain.b.dtype)
    accumulator = dtypes.int32 if product.is_integer else dtypes.float32
    return replace(plain, product=product, accumulator=accumulator, precision="full")


class OnCodes(Rewritten):
    """An 8-bit product of both factors' codes, which scales its sums."""

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        return on_codes(plan, problem)


def _layout(problem: Problem, operand: Operand) -> tuple[Staged, Operand]:
    """Room for a factor in its stored orientation, and the factor that then lies there."""
    *batch, rows, columns = distinct_shape(operand, problem.shape_of(operand))
    is_transposed = matrix_of(operand).is_transposed
    shape = (*batch, columns, rows) if is_transposed else (*batch, rows, columns)
    layout = staged(f"{operand.role}_expanded", real_part(problem.product), shape)
    return layout, layout.operand.transposed() if is_transposed else layout.operand


class Dequantized(Rewritten):
    """An algorithm on the problem in which the factor in one role has been written out."""

    def __init__(self, inner: Algorithm[Problem], role: str) -> None:
        super().__init__(inner)
        self._role, self._axis = role, "m" if role == "a" else "n"

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        return self._panel(plan, problem, range(getattr(problem, self._axis)))

    def _factor(self, problem: Problem) -> Operand:
        return problem.a if self._role == "a" else problem.b

    def _panel(self, plan: Builder, problem: Problem, lines: range, room: int = 0) -> Problem:
        """Expands those lines of the factor, in scratch for `room` lines, and gives their problem."""
        operand, axis = self._factor(problem), self._axis
        layout, dense = _layout(problem.replacing(**{axis: room or len(lines)}), operand)
        if not lines.start:
            plan.matrices(layout)
        rows, columns = (lines, range(problem.k))[:: 1 if is_grouped_along_k(operand) else -1]
        passes_of(plan).expand(plan, layout.shape[:-2], operand, layout.operand, rows, columns)

        def aligned(each: Operand) -> Operand:
            # A block scale for 128 lines moves by one element.
            step = each.bytes_along(axis, BLOCK) if len(lines) < getattr(problem, axis) else 0
            return replace(each, alignment=math.gcd(each.alignment, step))

        return problem.map_operands(aligned).replacing(**{self._role: dense, axis: len(lines)})


class DequantizedInPanels(Dequantized):
    """A dense algorithm on the only quantised factor, which is written out a panel of M or N at a time."""

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        """The problem of the first panel."""
        problem = in_stored_order(plan, problem)
        return self._panel(plan, problem, self._panels(plan, problem)[0])

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        problem = in_stored_order(plan, problem)
        panels, products = self._panels(plan, problem), dict[int, Plan]()
        for lines in panels:
            # Every panel has the first one's room.
            part = self._panel(plan, problem, lines, len(panels[0]))
            if len(lines) not in products:
                own = Builder(plan.any_gpu, knobs)
                self.inner.emit(own, part, knobs)
                products[len(lines)] = own.finish()
                if not lines.start:
                    plan.knobs, plan.arithmetic = own.knobs, own.arithmetic
            others = (each for each in (*part.inputs, *part.outputs) if each.role != self._role)
            offsets = {each.name: each.bytes_along(self._axis, lines.start) for each in others}
            plan.include(products[len(lines)], offsets, "" if len(lines) == len(panels[0]) else "_last")

    def _panels(self, plan: Builder, problem: Problem) -> list[range]:
        """Equal parts of the axis that this factor does not share with the other."""
        operand, extent = self._factor(problem), getattr(problem, self._axis)
        if self._axis == problem.ragged:
            return [range(extent)]
        count = ceildiv(_layout(problem, operand)[0].size, passes_of(plan).panel_bytes(problem))
        # Wider tiles stay whole too, where that leaves a choice.
        length = ceildiv(extent, count)
        length = round_up(length, 2 * BLOCK if length > 4 * BLOCK else BLOCK)
        return [range(start, min(start + length, extent)) for start in range(0, extent, length)]
