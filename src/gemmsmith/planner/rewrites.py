"""Plans around another algorithm's steps: on panels of the result, in a batch loop, or after first passes."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.algorithm import Algorithm, Candidate, Knobs, offer
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Loop, Plan, Ref
from gemmsmith.runtime.gpu import Gpu

_MOST_SCRATCH = 2 << 30
_SPARE_SCRATCH = 64 << 20
# Rows and columns are cut at multiples of this, which keeps tiles, scales and the guard's strips whole.
_GRAIN = 256
# Where the limit can be reached, some cut saves more than this share of the excess.
_LEAST_SAVING = 1 / 32
# The host's time for one more turn of a loop, which is longer than a small kernel's.
_TURN_MICROSECONDS = 8.0

# A batch axis by its number, or "m" or "n".
_Axis = int | str


def scratch_allowance(bytes_moved: int) -> int:
    """The scratch that a product of so many bytes may take, were there no upper limit."""
    return 2 * bytes_moved + _SPARE_SCRATCH


def scratch_limit(bytes_moved: int) -> int:
    return min(scratch_allowance(bytes_moved), _MOST_SCRATCH)


class _Cut(NamedTuple):
    halves: tuple[Problem, Problem]
    # How far each of the second half's operands lies from the first's, in bytes.
    offsets: Mapping[str, int]


class Panels:
    """Halves a problem until the candidate needs at most `limit` bytes of scratch, or no cut helps.

    Every panel has the same algorithm, knobs and alignment and all of K, so our kernels give the same bits as
    in one go. An algorithm that makes its own panels is told the limit through its knob `scratch`, and only
    its batch is cut.
    """

    def __init__(self, problem: Problem, candidate: Candidate, gpu: Gpu | None, limit: int) -> None:
        self._makes_panels = "scratch" in candidate.algorithm.knobs
        if self._makes_panels and candidate.plan.scratch_bytes > limit:
            thrifty = offer(candidate.algorithm, problem, gpu, {**candidate.knobs, "scratch": limit})
            candidate = thrifty if isinstance(thrifty, Candidate) else candidate
        self._candidate, self._gpu, self.limit = candidate, gpu, limit
        self._plans: dict[Problem, Plan | None] = {}
        self._cuts: dict[Problem, _Cut | None] = {}
        panels = list(self._divided(problem, {})) if candidate.plan.scratch_bytes > limit else []
        self.count, self.plan = len(panels) or 1, candidate.plan
        if self.count > 1:
            whole = Builder(gpu)
            suffixes: dict[int, str] = {}
            for plan, offsets in panels:
                whole.include(plan, offsets, suffixes.setdefault(id(plan), f"_{len(suffixes)}"))
            self.plan = whole.finish()
        self.fits = self.plan.scratch_bytes <= limit

    def _divided(self, part: Problem, offsets: Mapping[str, int]) -> Iterator[tuple[Plan, Mapping[str, int]]]:
        plan = self._plan(part)
        assert plan is not None
        if part not in self._cuts:
            self._cuts[part] = self._best_cut(part, plan.scratch_bytes)
        if (cut := self._cuts[part]) is None:
            yield plan, offsets
        else:
            yield from self._divided(cut.halves[0], offsets)
            yield from self._divided(
                cut.halves[1], {x: offsets.get(x, 0) + by for x, by in cut.offsets.items()}
            )

    def _best_cut(self, part: Problem, uncut: int) -> _Cut | None:
        best, least = None, uncut - _LEAST_SAVING * (uncut - self.limit)
        axes = [x for x in _axes(part) if isinstance(x, int) or not self._makes_panels]
        for axis in axes if uncut > self.limit else ():
            cut = _halved(part, axis)
            first, second = map(self._plan, cut.halves)
            if first and second and (needed := max(first.scratch_bytes, second.scratch_bytes)) < least:
                best, least = cut, needed
        return best

    def _plan(self, part: Problem) -> Plan | None:
        if part not in self._plans:
            found = offer(self._candidate.algorithm, part, self._gpu, self._candidate.knobs)
            self._plans[part] = found.plan if isinstance(found, Candidate) else None
        return self._plans[part]


def _axes(problem: Problem) -> list[_Axis]:
    """Part of an encoded matrix is not in that encoding, and a group's start depends on those before it."""
    axes: list[_Axis] = [] if problem.ragged else list(range(len(problem.batch)))
    for axis, extent, factor in (("m", problem.m, problem.a), ("n", problem.n, problem.b)):
        if extent >= 2 * _GRAIN and not (factor.encoding or problem.pattern.gram):
            axes.append(axis)
    return axes


def _halved(problem: Problem, axis: _Axis) -> _Cut:
    extent, grain = (problem.batch[axis], 1) if isinstance(axis, int) else (getattr(problem, axis), _GRAIN)
    middle = extent // (2 * grain) * grain
    first, second = (_part(problem, {axis: size}) for size in (middle, extent - middle))
    if axis == problem.ragged:
        second = replace(second, origin=second.origin + middle)
    operands = (*problem.inputs, *problem.outputs)
    return _Cut((first, second), {each.name: middle // grain * _stride(each, axis) for each in operands})


def _stride(operand: Operand, axis: _Axis) -> int:
    """The bytes that it moves for one index of a batch axis, or one grain of M or N."""
    if isinstance(axis, int):
        return operand.batch_strides[axis] * operand.dtype.itemsize
    return operand.bytes_along(axis, _GRAIN)


def _part(problem: Problem, extents: Mapping[_Axis, int]) -> Problem:
    """It is aligned only as well as every such part is, since wider loads may sum in another order."""
    kept = [axis for axis in range(len(problem.batch)) if extents.get(axis) != 1]

    def part(operand: Operand) -> Operand:
        alignment = math.gcd(operand.alignment, *(_stride(operand, axis) for axis in extents))
        return replace(
            operand, batch_strides=tuple(operand.batch_strides[x] for x in kept), alignment=alignment
        )

    batch = tuple(extents.get(axis, problem.batch[axis]) for axis in kept)
    return problem.map_operands(
        part, batch=batch, m=extents.get("m", problem.m), n=extents.get("n", problem.n)
    )


class Panel(NamedTuple):
    """A part of a problem's result, with all of K."""

    problem: Problem
    # How far each operand lies from the whole problem's, in bytes.
    offsets: Mapping[str, int]
    row: int
    column: int


def grid_of_panels(problem: Problem, elements: int) -> Iterator[Panel]:
    """Panels of about that many elements, as far as cuts can be made, in row-major order.

    Under batch invariance their width depends on N alone.
    """
    plain = replace(problem, pattern=replace(problem.pattern, gram=False))
    sizes: dict[_Axis, int] = {**dict(enumerate(problem.batch)), "m": problem.m, "n": problem.n}
    steps, cuttable, side = dict(sizes), _axes(plain), math.isqrt(elements)
    if problem.ragged == "k":
        elements //= problem.batch_count
    height = side if problem.batch_invariant else min(problem.m, side) if "m" in cuttable else problem.m
    if "n" in cuttable:
        steps["n"] = min(max(elements // height // _GRAIN, 1) * _GRAIN, problem.n)
    if "m" in cuttable:
        steps["m"] = min(max(elements // steps["n"] // _GRAIN, 1) * _GRAIN, problem.m)
    room = elements // (steps["m"] * steps["n"])
    for axis in [axis for axis in cuttable if isinstance(axis, int)][::-1]:
        steps[axis] = min(max(room, 1), sizes[axis])
        room //= steps[axis]

    def pieces(axis: _Axis) -> list[tuple[int, int]]:
        """A remnant of less than a grain joins the piece before it."""
        last = sizes[axis] - (0 if isinstance(axis, int) else _GRAIN - 1)
        starts = range(0, max(last, 1), steps[axis])
        return [(start, stop - start) for start, stop in itertools.pairwise([*starts, sizes[axis]])]

    cuts = {axis: found for axis in sizes if len(found := pieces(axis)) > 1}
    for chosen in itertools.product(*cuts.values()):
        starts = {axis: start for axis, (start, _) in zip(cuts, chosen, strict=True)}
        extents = {axis: size for axis, (_, size) in zip(cuts, chosen, strict=True)}
        part = _part(plain if "m" in cuts or "n" in cuts else problem, extents)
        if problem.ragged == "m":
            part = replace(part, origin=starts.get("m", 0))
        grains = {axis: start if isinstance(axis, int) else start // _GRAIN for axis, start in starts.items()}
        offsets = {
            each.name: sum(count * _stride(each, axis) for axis, count in grains.items())
            for each in (*problem.inputs, *problem.outputs)
        }
        yield Panel(part, offsets, starts.get("m", 0), starts.get("n", 0))


class BatchLoop(Algorithm[Problem]):
    """Serves a batch with more axes than `inner` takes, by a turn for each index of the shortest ones."""

    def __init__(self, inner: Algorithm[Problem], most_axes: int) -> None:
        self.family, self.name, self.knobs = inner.family, inner.name, inner.knobs
        self._inner, self._most_axes = inner, most_axes

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        return self._inner.reject(self._one_turn(problem), gpu)

    def avoid(self, problem: Problem, gpu: Gpu) -> str | None:
        return self._inner.avoid(self._one_turn(problem), gpu)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        return self._inner.configs(self._one_turn(problem), gpu, exhaustive)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        first, axes = len(plan.steps), self._looped_axes(problem)
        self._inner.emit(plan, self._one_turn(problem), knobs)
        if not axes:
            return
        turn, plan.steps[first:] = Plan(tuple(plan.steps[first:])), []
        arrays = {each.name: each for each, _ in problem.operands().values()}
        strides = {
            name: tuple(_stride(arrays[name], axis) for axis in axes) if name in arrays else ()
            for step in turn.steps
            for name in step.buffers
        }
        counts = tuple(problem.batch[axis] for axis in axes)
        notes = "; ".join(step.note for step in turn.steps if step.note)
        plan.add(
            f"{self.name} loop",
            Loop(turn.steps, counts, strides),
            list(map(Ref, strides)),
            math.prod(counts) * max(turn.microseconds, _TURN_MICROSECONDS),
            f"for each of {math.prod(counts)} parts of the batch, {notes}",
            [copy for step in turn.steps for copy in step.copies],
        )

    def _looped_axes(self, problem: Problem) -> list[int]:
        """Under batch invariance K is never split, which frees the axis that would count the splits."""
        longest_first = sorted(range(len(problem.batch)), key=lambda axis: -problem.batch[axis])
        return sorted(longest_first[self._most_axes + problem.batch_invariant :])

    def _one_turn(self, problem: Problem) -> Problem:
        axes = self._looped_axes(problem)
        return _part(problem, dict.fromkeys(axes, 1)) if axes else problem


class Rewritten(Algorithm[Problem]):
    """Another algorithm, under its own name and knobs, on the problem that some first steps leave."""

    def __init__(self, inner: Algorithm[Problem]) -> None:
        self.family, self.name, self.knobs, self.inner = inner.family, inner.name, inner.knobs, inner
        self._leader = self

    @classmethod
    def around(cls, inners: Iterable[Algorithm[Problem]], *options: Any) -> list[Algorithm[Problem]]:
        """One for each of those algorithms. They share the work of finding the problem that remains."""
        found = [cls(inner, *options) for inner in inners]
        for each in found:
            each._leader = found[0]
        return list(found)

    @abstractmethod
    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        """Adds the first steps, and gives the problem that remains."""

    def remaining(self, problem: Problem, gpu: Any) -> Problem:
        """The problem that remains, without the steps."""
        return _remaining(self._leader, problem, gpu)

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        return self.inner.reject(self.remaining(problem, gpu), gpu)

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        return self.inner.avoid(self.remaining(problem, gpu), gpu)

    def configs(self, problem: Problem, gpu: Any, exhaustive: bool) -> Iterable[Knobs]:
        return self.inner.configs(self.remaining(problem, gpu), gpu, exhaustive)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        self.inner.emit(plan, self.remainder(plan, problem), knobs)


@functools.lru_cache(4)
def _remaining(algorithm: Rewritten, problem: Problem, gpu: Gpu | None) -> Problem:
    return algorithm.remainder(Builder(gpu), problem)
