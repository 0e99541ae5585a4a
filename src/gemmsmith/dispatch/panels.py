"""Runs a GPU product a part of the result at a time, when the whole would need too much scratch.

Every panel uses the same implementation and knobs and all of K, so our kernels give the same bits as in one
go.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gemmsmith.backends.protocol import Candidate, Plan, RunValues
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.dispatch import families
from gemmsmith.runtime.gpu import Gpu

MOST_SCRATCH = 2 << 30
_SPARE_SCRATCH = 64 << 20
# Rows and columns are cut at multiples of this, which keeps tiles whole, addresses aligned and scales in
# step.
_GRAIN = 256
_ROWS, _COLUMNS = -2, -1


def scratch_limit(problem: Problem) -> int:
    return min(2 * problem.bytes_moved + _SPARE_SCRATCH, MOST_SCRATCH)


def within(limit: int, problem: Problem, candidate: Candidate, gpu: Gpu) -> Plan:
    """The candidate's plan, in panels that bring its scratch down to `limit` bytes, or as near as can be."""
    return _Cutter(limit, candidate, gpu).fit(problem, candidate.build())


@dataclass(frozen=True, slots=True)
class _Halves:
    first: Plan
    second: Plan
    # How far the second half's `a`, `b`, `c`, `out` and extras lie from the first's, in bytes.
    offsets: tuple[int, ...]
    scratch_bytes: int

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        self.first.run(values)
        a, b, c, out, *moved = (
            x + step for x, step in zip((a, b, c, out, *extras), self.offsets, strict=True)
        )
        self.second.run((a, b, c, out, alpha, beta, scratch, stream, tuple(moved)))


class _Cutter:
    def __init__(self, limit: int, candidate: Candidate, gpu: Gpu) -> None:
        self._limit, self._candidate, self._gpu = limit, candidate, gpu
        self._fitted: dict[Problem, Plan] = {}

    def fit(self, problem: Problem, whole: Plan) -> Plan:
        if problem not in self._fitted:
            self._fitted[problem] = (
                whole if whole.scratch_bytes <= self._limit else self._halve(problem, whole)
            )
        return self._fitted[problem]

    def _halve(self, problem: Problem, whole: Plan) -> Plan:
        best, smallest = None, whole.scratch_bytes
        for axis in _axes(problem):
            extent, grain = (*problem.batch, problem.m, problem.n)[axis], 1 if axis >= 0 else _GRAIN
            start = extent // (2 * grain) * grain
            halves = _panel(problem, axis, 0, start), _panel(problem, axis, start, extent - start)
            first, second = map(self._plan, halves)
            if first and second and (needed := max(first.scratch_bytes, second.scratch_bytes)) < smallest:
                best, smallest = (halves, first, second, _offsets(problem, axis, start)), needed
        if best is None:
            return whole
        halves, first, second, offsets = best
        first, second = self.fit(halves[0], first), self.fit(halves[1], second)
        names = ("a", "b", "c", "out", *problem.extra_names)
        steps = tuple(offsets.get(name, 0) for name in names)
        return _Halves(first, second, steps, max(first.scratch_bytes, second.scratch_bytes))

    def _plan(self, problem: Problem) -> Plan | None:
        chosen = self._candidate
        offer = families.restore(chosen.family, problem, self._gpu, chosen.name, chosen.knobs)
        return offer.build() if isinstance(offer, Candidate) else None


def _axes(problem: Problem) -> list[int]:
    """Part of a structured matrix has no structure, so such a product is cut only between matrices."""
    if isinstance(problem, RaggedProblem):
        return []
    sides = () if problem.is_structured else ((_ROWS, problem.m), (_COLUMNS, problem.n))
    return [*range(len(problem.batch)), *(axis for axis, extent in sides if extent >= 2 * _GRAIN)]


def _offsets(problem: Problem, axis: int, start: int) -> dict[str, int]:
    """Where each operand's part begins, in bytes, for the panel from `start` along an axis of the result."""
    steps = {name: operand.strides[axis] * start for name, (operand, _) in problem.operands().items()}
    if axis < 0:
        side = "a" if axis == _ROWS else "b"
        steps["b" if side == "a" else "a"] = 0
        for scale in problem.block_scales:
            steps[scale.name] = (scale.side == side) * scale.operand.row_stride * (start // scale.span)
    return {name: steps[name] * operand.dtype.itemsize for name, (operand, _) in problem.operands().items()}


def _panel(problem: Problem, axis: int, start: int, extent: int) -> Problem:
    offsets, sizes = _offsets(problem, axis, start), [*problem.batch, problem.m, problem.n]
    sizes[axis] = extent
    *batch, m, n = sizes

    def part(name: str, operand: Operand) -> Operand:
        strides = tuple(step for step, size in zip(operand.batch_strides, batch, strict=True) if size > 1)
        return replace(operand, batch_strides=strides, alignment=math.gcd(operand.alignment, offsets[name]))

    return replace(
        problem,
        batch=tuple(size for size in batch if size > 1),
        m=m,
        n=n,
        a=part("a", problem.a),
        b=part("b", problem.b),
        c=problem.c and part("c", problem.c),
        out=part("out", problem.out),
        block_scales=tuple(replace(x, operand=part(x.name, x.operand)) for x in problem.block_scales),
        extras=tuple(replace(x, operand=x.operand and part(x.name, x.operand)) for x in problem.extras),
    )
