"""Fragment layouts: which thread holds which element, in which register.

Slot `r` of the thread of rank `t` holds the element `offset(t) + slots[r]`, if that is inside `shape`. The
offset comes from the mixed-radix digits of `t`. A 16x8 tensor-core accumulator is

    digits = Digit(axis=1, size=4, weight=2), Digit(axis=0, size=8, weight=1)
    slots  = (0, 0), (0, 1), (8, 0), (8, 1)

so lane 5, with digits 1 and 1, holds (1, 2), (1, 3), (9, 2) and (9, 3).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.core.integers import ceildiv
from gemmsmith.ir import arith
from gemmsmith.ir.expr import Expr

Index = tuple[int, ...]


class Digit(NamedTuple):
    """One digit of a thread's rank. With no axis, threads that differ only in it hold the same elements."""

    axis: int | None
    size: int
    weight: int = 0


@dataclass(frozen=True)
class FragmentLayout:
    """A map from each thread and register slot to an element of a tile."""

    shape: tuple[int, ...]
    # Least significant first. Threads whose rank they cannot spell hold nothing.
    digits: tuple[Digit, ...]
    slots: tuple[Index, ...]

    @property
    def threads(self) -> int:
        return math.prod(digit.size for digit in self.digits)

    def strided_digits(self) -> Iterator[tuple[Digit, int]]:
        """Each digit with the distance in rank between two threads that differ by one in it."""
        stride = 1
        for digit in self.digits:
            yield digit, stride
            stride *= digit.size

    def digit_values(self, rank: Expr) -> list[tuple[Digit, Expr]]:
        return [(d, arith.mod(arith.floordiv(rank, stride), d.size)) for d, stride in self.strided_digits()]

    def offset(self, rank: Expr) -> tuple[Expr, ...]:
        values = self.digit_values(rank)
        return tuple(
            arith.add(*(arith.mul(value, digit.weight) for digit, value in values if digit.axis == axis))
            for axis in range(len(self.shape))
        )

    def is_first_copy(self, rank: Expr) -> Expr:
        """True in exactly one of the threads that hold the same elements."""
        return arith.all_of(
            arith.eq(value, 0) for digit, value in self.digit_values(rank) if digit.axis is None
        )

    @property
    def is_replicated(self) -> bool:
        return any(digit.axis is None and digit.size > 1 for digit in self.digits)

    @cached_property
    def offsets(self) -> NDArray[np.int64]:
        """By rank and axis."""
        table = np.zeros((self.threads, len(self.shape)), dtype=np.int64)
        for digit, stride in self.strided_digits():
            if digit.axis is not None:
                table[:, digit.axis] += np.arange(self.threads) // stride % digit.size * digit.weight
        return table

    @cached_property
    def indices(self) -> NDArray[np.int64]:
        """By slot, rank and axis."""
        slots = np.array(self.slots, dtype=np.int64).reshape(len(self.slots), 1, len(self.shape))
        return slots + self.offsets

    @cached_property
    def held(self) -> NDArray[np.bool_]:
        """By slot and rank: whether there is an element there."""
        return self.contains(self.indices)

    def contains(self, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which elements lie inside `shape`. The last axis of `indices` has the indices of one."""
        return np.asarray(((indices >= 0) & (indices < np.array(self.shape, dtype=np.int64))).all(axis=-1))

    def holds(self, number: int, offset: Sequence[Expr]) -> Expr:
        """Whether the thread with this `offset` has an element in a slot."""
        if self.held[number].all():
            return arith.TRUE
        pairs = zip(map(arith.add, offset, self.slots[number]), self.shape, strict=True)
        return arith.all_of(test for i, n in pairs for test in (arith.le(0, i), arith.lt(i, n)))

    @cached_property
    def slot_numbers(self) -> dict[Index, int]:
        return {slot: number for number, slot in enumerate(self.slots)}

    def window(self, origin: Sequence[int], shape: Sequence[int]) -> FragmentLayout:
        """The layout of a box inside this one."""
        moved = tuple(tuple(a - b for a, b in zip(slot, origin, strict=True)) for slot in self.slots)
        used = np.asarray(FragmentLayout(tuple(shape), self.digits, moved).held.any(axis=1))
        return FragmentLayout(tuple(shape), self.digits, tuple(itertools.compress(moved, used)))

    def select(self, axes: Sequence[int | None]) -> FragmentLayout:
        """Keeps these axes in this order, None being a new one of length 1.

        Threads along the rest hold copies.
        """
        kept = list(axes)
        digits = tuple(
            digit._replace(axis=kept.index(digit.axis))
            if digit.axis is not None and digit.axis in kept
            else Digit(None, digit.size)
            for digit in self.digits
        )
        slots = dict.fromkeys(
            tuple(0 if axis is None else slot[axis] for axis in axes) for slot in self.slots
        )
        return FragmentLayout(
            tuple(1 if axis is None else self.shape[axis] for axis in axes), digits, tuple(slots)
        )

    def repeated(self, shape: Sequence[int]) -> FragmentLayout:
        """Copies of this layout side by side over `shape`, each in the next run of slots."""
        corners = itertools.product(*(range(0, n, step) for n, step in zip(shape, self.shape, strict=True)))
        slots = (
            tuple(a + b for a, b in zip(corner, s, strict=True)) for corner in corners for s in self.slots
        )
        return FragmentLayout(tuple(shape), self.digits, tuple(slots))


def spread(shape: Sequence[int], threads: int, fast_axis: int, vector: int) -> FragmentLayout:
    """A layout for unconstrained work: short runs along `fast_axis`, next threads taking next runs."""
    while vector > 1 and (shape[fast_axis] % vector or math.prod(shape) < vector * threads):
        vector //= 2
    order = [fast_axis, *(axis for axis in reversed(range(len(shape))) if axis != fast_axis)]
    digits: list[Digit] = []
    positions: dict[int, list[int]] = {}
    for axis in order:
        run = vector if axis == fast_axis else 1
        runs = shape[axis] // run
        options = [count for count in range(1, threads + 1) if threads % count == 0]
        count = min(options, key=lambda option: _cost(runs, option, threads, is_last=axis == order[-1]))
        threads //= count
        digits.append(Digit(axis, count, run))
        positions[axis] = [start + i for start in range(0, shape[axis], count * run) for i in range(run)]
    slowest_first = order[::-1]
    slots = (
        tuple(values[slowest_first.index(axis)] for axis in range(len(shape)))
        for values in itertools.product(*(positions[axis] for axis in slowest_first))
    )
    return FragmentLayout(tuple(shape), tuple(digit for digit in digits if digit.size > 1), tuple(slots))


def _cost(runs: int, count: int, threads: int, is_last: bool) -> tuple[int, ...]:
    """Prefers no padding, then up to a warp along the axis; on the last axis, the fewest slots."""
    slots = ceildiv(runs, count)
    if is_last:
        return slots, count
    wastes = slots * count * 8 > runs * 9
    too_few = count < min(runs, threads, 8)
    return wastes + 2 * too_few, slots * count if wastes else 0, -count if count <= 32 else count
