"""Runs a GPU product a part of the result at a time, when the whole would need too much scratch.

Every panel has the same implementation, knobs and alignment and all of K, so our kernels give the same bits
as in one go.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gemmsmith.backends.protocol import Candidate, Plan, RunValues
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.dispatch import families
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.idle import IdleGpu

_MOST_SCRATCH = 2 << 30
_SPARE_SCRATCH = 64 << 20
# Rows and columns are cut at multiples of this, which keeps tiles, scales and bands whole.
_GRAIN = 256
# Where the limit can be reached, some cut saves more than this share of the excess.
_LEAST_SAVING = 1 / 32
_ROWS, _COLUMNS = -2, -1


def scratch_limit(problem: Problem) -> int:
    return min(2 * problem.bytes_moved + _SPARE_SCRATCH, _MOST_SCRATCH)


class _Cut(NamedTuple):
    halves: tuple[Problem, Problem]
    # How far the second half's `a`, `b`, `c`, `out` and extras lie from the first's, in bytes.
    offsets: tuple[int, ...]


class Panels:
    """Halves a problem until the candidate needs at most `limit` bytes of scratch, or no cut helps.

    Nothing is compiled before `build`.
    """

    def __init__(self, problem: Problem, candidate: Candidate, gpu: Gpu, limit: int) -> None:
        self._problem, self._candidate, self._gpu, self._limit = problem, candidate, gpu, limit
        self._cuts: dict[Problem, _Cut] = {}
        # For each part, the scratch that it needs once it is cut, and the number of its panels.
        self._needs: dict[Problem, tuple[int, int]] = {}
        self.scratch_bytes, self.count = self._divide(problem, self._uncut_scratch(problem) or 0)
        self.fits = self.scratch_bytes <= limit

    def build(self) -> Plan:
        if self.count == 1:
            return self._candidate.build()
        plans: dict[Problem, Plan] = {}
        for part in self._needs:
            if cut := self._cuts.get(part):
                first, second = (plans[half] for half in cut.halves)
                plans[part] = _Halves(
                    first, second, cut.offsets, max(first.scratch_bytes, second.scratch_bytes)
                )
            else:
                plan = self._plan(part, self._gpu)
                assert plan is not None
                plans[part] = plan
        return plans[self._problem]

    def _divide(self, part: Problem, uncut: int) -> tuple[int, int]:
        """Halves come before their whole in `_needs`."""
        if part not in self._needs:
            options = self._helpful_cuts(part, uncut) if uncut > self._limit else []
            if options:
                scratches, self._cuts[part] = min(options, key=lambda option: max(option[0]))
                sizes, counts = zip(*map(self._divide, self._cuts[part].halves, scratches), strict=True)
                self._needs[part] = max(sizes), sum(counts)
            else:
                self._needs[part] = uncut, 1
        return self._needs[part]

    def _helpful_cuts(self, part: Problem, uncut: int) -> list[tuple[tuple[int, int], _Cut]]:
        """Each with the scratch of its halves."""
        worthwhile, found = uncut - _LEAST_SAVING * (uncut - self._limit), []
        for axis in _axes(part):
            cut = _halved(part, axis)
            first, second = map(self._uncut_scratch, cut.halves)
            if first is not None and second is not None and max(first, second) < worthwhile:
                found.append(((first, second), cut))
        return found

    def _uncut_scratch(self, part: Problem) -> int | None:
        plan = self._plan(part, IdleGpu.like(self._gpu))
        return None if plan is None else plan.scratch_bytes

    def _plan(self, part: Problem, gpu: Gpu) -> Plan | None:
        chosen = self._candidate
        offer = families.restore(chosen.family, part, gpu, chosen.name, chosen.knobs)
        return offer.build() if isinstance(offer, Candidate) else None


@dataclass(frozen=True, slots=True)
class _Halves:
    first: Plan
    second: Plan
    offsets: tuple[int, ...]
    scratch_bytes: int

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        self.first.run(values)
        # A number has no offset, and adding zero to it would lose the sign of -0.0.
        a, b, c, out, *moved = (
            x + step if step else x for x, step in zip((a, b, c, out, *extras), self.offsets, strict=True)
        )
        self.second.run((a, b, c, out, alpha, beta, scratch, stream, tuple(moved)))


def _axes(problem: Problem) -> list[int]:
    """Part of a structured matrix has no structure, and a group's start depends on those before it."""
    axes = [] if isinstance(problem, RaggedProblem) else list(range(len(problem.batch)))
    for axis, extent, factor in ((_ROWS, problem.m, problem.a), (_COLUMNS, problem.n, problem.b)):
        if extent >= 2 * _GRAIN and not (factor.structure or problem.pattern.gram):
            axes.append(axis)
    return axes


def _halved(problem: Problem, axis: int) -> _Cut:
    extent, grain = (*problem.batch, problem.m, problem.n)[axis], 1 if axis >= 0 else _GRAIN
    steps, grains = _steps(problem, axis, grain), extent // (2 * grain)
    middle = grains * grain
    first, second = (_part(problem, axis, size, steps) for size in (middle, extent - middle))
    if isinstance(second, RaggedProblem) and axis == {"m": _ROWS, "n": _COLUMNS}.get(second.axis):
        second = replace(second, first=second.first + middle)
    names = ("a", "b", "c", "out", *problem.extra_names)
    return _Cut((first, second), tuple(grains * steps.get(name, 0) for name in names))


def _steps(problem: Problem, axis: int, grain: int) -> dict[str, int]:
    """The bytes that each operand moves for `grain` indices along an axis of the result."""
    operands = {name: operand for name, (operand, _) in problem.operands().items()}
    steps = {name: operand.strides[axis] * grain for name, operand in operands.items()}
    if axis < 0:
        side = "a" if axis == _ROWS else "b"
        steps["b" if side == "a" else "a"] = 0
        for scale in problem.block_scales:
            steps[scale.name] = (scale.side == side) * scale.operand.row_stride * (grain // scale.span)
    return {name: steps[name] * operand.dtype.itemsize for name, operand in operands.items()}


def _part(problem: Problem, axis: int, extent: int, steps: dict[str, int]) -> Problem:
    """It is aligned only as well as every part is, since wider loads may sum in another order."""
    sizes = [*problem.batch, problem.m, problem.n]
    sizes[axis] = extent
    *batch, m, n = sizes
    kept = [index for index, size in enumerate(batch) if index != axis or size > 1]

    def part(name: str, operand: Operand) -> Operand:
        strides = tuple(operand.batch_strides[index] for index in kept)
        return replace(operand, batch_strides=strides, alignment=math.gcd(operand.alignment, steps[name]))

    return replace(
        problem,
        batch=tuple(batch[index] for index in kept),
        m=m,
        n=n,
        a=part("a", problem.a),
        b=part("b", problem.b),
        c=problem.c and part("c", problem.c),
        out=part("out", problem.out),
        block_scales=tuple(replace(x, operand=part(x.name, x.operand)) for x in problem.block_scales),
        extras=tuple(replace(x, operand=x.operand and part(x.name, x.operand)) for x in problem.extras),
    )
