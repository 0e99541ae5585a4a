"""Serves a batch with more axes than TMA has, by a launch for each index of the shortest ones."""

from __future__ import annotations

import dataclasses
import itertools
import math
import operator
from dataclasses import dataclass

from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, RunValues
from gemmsmith.backends.tile.gemm.limits import MOST_BATCH_AXES
from gemmsmith.backends.tile.implementation import Implementation
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.runtime.gpu import Gpu

# The host's time for one more launch, which is longer than a small kernel's.
_CALL_MICROSECONDS = 8.0


class BatchLoop:
    """Has the name and the knobs of the implementation that it runs."""

    def __init__(self, inner: Implementation[Problem]) -> None:
        self.NAME, self._inner = inner.NAME, inner

    def candidate(self, problem: Problem, gpu: Gpu) -> Offer:
        return _around(self._inner.candidate(_one_turn(problem), gpu), problem)

    def restore(self, problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
        return _around(self._inner.restore(_one_turn(problem), gpu, knobs), problem)

    def variants(self, problem: Problem, gpu: Gpu) -> list[Knobs]:
        return self._inner.variants(_one_turn(problem), gpu)


def _looped_axes(problem: Problem) -> list[int]:
    """Under batch invariance K is never cut, which frees the axis that would count its parts."""
    longest_first = sorted(range(len(problem.batch)), key=lambda axis: -problem.batch[axis])
    return sorted(longest_first[MOST_BATCH_AXES + problem.batch_invariant :])


def _byte_steps(operand: Operand, axes: list[int]) -> tuple[int, ...]:
    return tuple(operand.batch_strides[axis] * operand.dtype.itemsize for axis in axes)


def _one_turn(problem: Problem) -> Problem:
    if not (looped := _looped_axes(problem)):
        return problem

    def kept(values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(value for axis, value in enumerate(values) if axis not in looped)

    def part(operand: Operand) -> Operand:
        alignment = math.gcd(operand.alignment, *_byte_steps(operand, looped))
        return dataclasses.replace(operand, batch_strides=kept(operand.batch_strides), alignment=alignment)

    return dataclasses.replace(problem.with_operands(part), batch=kept(problem.batch))


def _around(offer: Offer, problem: Problem) -> Offer:
    if not (isinstance(offer, Candidate) and (looped := _looped_axes(problem))):
        return offer
    sizes = tuple(problem.batch[axis] for axis in looped)
    known = {name: _byte_steps(operand, looped) for name, (operand, _) in problem.operands().items()}
    steps = tuple(known.get(name, ()) for name in ("a", "b", "c", "out", *problem.extra_names))
    return dataclasses.replace(
        offer,
        microseconds=math.prod(sizes) * max(offer.microseconds, _CALL_MICROSECONDS),
        reason=f"for each of {math.prod(sizes)} parts of the batch, {offer.reason}",
        build=lambda: _Plan(offer.build(), sizes, steps),
    )


@dataclass(frozen=True, slots=True)
class _Plan:
    inner: Plan
    sizes: tuple[int, ...]
    # For `a`, `b`, `c`, `out` and each extra, the bytes from one index to the next. A number has none.
    steps: tuple[tuple[int, ...], ...]

    @property
    def scratch_bytes(self) -> int:
        return self.inner.scratch_bytes

    def run(self, values: RunValues) -> None:
        *operands, alpha, beta, scratch, stream, extras = values
        for index in itertools.product(*map(range, self.sizes)):
            a, b, c, out, *moved = (
                first + sum(map(operator.mul, index, steps)) if steps else first
                for first, steps in zip((*operands, *extras), self.steps, strict=True)
            )
            self.inner.run((a, b, c, out, alpha, beta, scratch, stream, tuple(moved)))
