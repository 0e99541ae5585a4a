"""Ranges: what lets bfloat16 slices hold every float32, from subnormals to Inf and NaN.

A block of an operand is multiplied by `LIFT` only if it has a tiny element, so large values keep their room.
Its range is one float32: the largest finite magnitude in its slices, negated if it was lifted.

Inf and NaN go into the last slice, which meets only the other operand's first. That has the sign of its
element, and is zero only if the element is. So tensor cores make Inf and NaN just where a native sum does.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.kernels.slices.spec import LIFT

INFINITY_BITS = 0x7F800000
# From here up, even the last bits of two elements multiply without underflow.
_TINY = 2.0**-51
# From here up, the first slice could round to Inf.
_HUGE = 2.0**127
# The first slice of Inf: it carries the sign, and no product with it overflows.
_STAND_IN = 2.0**-60
# The least range. It is not zero, so that it has a sign and keeps another's Inf.
LEAST = 2.0**-126


class Extremes(NamedTuple):
    """The bits of a block's largest magnitude, and of its smallest other than zero."""

    largest: T.Value
    smallest: T.Value

    @property
    def lift(self) -> Any:
        return T.if_then_else(T.reinterpret(self.smallest, T.float32) < _TINY, LIFT, T.float32(1))

    @property
    def range(self) -> Any:
        reach = T.max(T.reinterpret(self.largest, T.float32) * self.lift, LEAST)
        reach = T.if_then_else(reach < _HUGE, reach, T.infinity(T.float32))
        return T.if_then_else(self.lift == 1, reach, -reach)


@T.macro
def extremes(values: Iterable[T.Value], shared: T.Buffer, threads: int) -> Extremes:
    """Over what each of `threads` threads iterates, with NaN as the largest. `shared` is two int32."""
    largest, smallest = T.alloc_var(T.int32), T.alloc_var(T.int32, init=INFINITY_BITS)
    if T.shuffle_elect(threads):
        shared[0] = largest
        shared[1] = smallest
    T.sync_threads()
    for value in values:
        bits = T.reinterpret(value, T.int32) & 0x7FFFFFFF
        largest = T.max(largest, bits)
        smallest = T.if_then_else(bits == 0, smallest, T.min(smallest, bits))
    T.atomic_max(shared[0], largest)
    T.atomic_min(shared[1], smallest)
    T.sync_threads()
    return Extremes(T.int32(shared[0]), T.int32(shared[1]))


def is_finite(value: T.Scalar) -> Any:
    return T.abs(value) < T.infinity(T.float32)


def finite_part(value: T.Value) -> Any:
    return T.if_then_else(is_finite(value), value, 0)


def lifted(value: T.Value, lift: T.Scalar) -> Any:
    """What is split. The caller puts Inf and NaN into the last slice."""
    return T.if_then_else(is_finite(value), value * lift, T.clamp(value, -_STAND_IN, _STAND_IN))


def lowering(block_range: T.Value) -> Any:
    """What undoes a block's lift."""
    return T.if_then_else(block_range < 0, 1 / LIFT, T.float32(1))
