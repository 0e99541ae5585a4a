"""Ranges: what lets bfloat16 slices hold every float32, from subnormals to Inf and NaN.

A block of an operand is multiplied by `LIFT` only if it has a tiny element, so large values keep their room.
Its range is one float32: the largest finite magnitude in its slices, negated if it was lifted.

Inf and NaN go into the last slice, which meets only the other operand's first. That has the sign of its
element, and is zero only if the element is. So tensor cores make Inf and NaN just where a native sum does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.kernels.slices.spec import LIFT
from gemmsmith.kernels.tensors import INFINITY_BITS

# From here up, even the last bits of two elements multiply without underflow.
_TINY = 2.0**-51
# From here up, the first slice could round to Inf.
_HUGE = 2.0**127
# The first slice of Inf: it carries the sign, and no product with it overflows.
_STAND_IN = 2.0**-60
# The least range. It is not zero, so that it has a sign and keeps another's Inf.
LEAST = 2.0**-126


class Extremes(NamedTuple):
    """The bits of a block's largest magnitude, NaN included, and of its smallest other than zero."""

    largest: T.Value
    smallest: T.Value

    @property
    def range(self) -> Any:
        largest, is_tiny = (
            T.reinterpret(self.largest, T.float32),
            T.reinterpret(self.smallest, T.float32) < _TINY,
        )
        reach = T.max(T.if_then_else(is_tiny, largest * LIFT, largest), LEAST)
        reach = T.if_then_else(reach < _HUGE, reach, T.infinity(T.float32))
        return T.if_then_else(is_tiny, -reach, reach)


@T.macro
def extremes(values: Iterable[T.Value], shared: T.Buffer, threads: int) -> Extremes:
    """Over what each of `threads` threads iterates. `shared` is two uint32.

    Doubling the bits drops the sign, and subtracting one then takes zero to the top.
    """
    largest, smallest = T.alloc_var(T.uint32), T.alloc_var(T.uint32, init=2 * INFINITY_BITS - 1)
    if T.shuffle_elect(threads):
        shared[0] = largest
        shared[1] = smallest
    T.sync_threads()
    for value in values:
        doubled = T.reinterpret(value, T.uint32) << 1
        largest = T.max(largest, doubled)
        smallest = T.min(smallest, doubled - 1)
    T.atomic_max(shared[0], largest)
    T.atomic_min(shared[1], smallest)
    T.sync_threads()
    return Extremes(T.int32(shared[0] >> 1), T.int32((shared[1] + 1) >> 1))


@T.macro
def measure(values: Callable[[], Iterable[T.Value]], shared: T.Buffer, threads: int) -> tuple[Any, Any]:
    """A block's range, and whether it holds Inf or NaN."""
    found = extremes(values(), shared, threads)
    block_range, has_special = T.alloc_var(T.float32, init=found.range), found.largest >= INFINITY_BITS
    if has_special:
        finite = (T.if_then_else(is_finite(value), value, 0) for value in values())
        block_range = extremes(finite, shared, threads).range
    return T.float32(block_range), has_special


def is_finite(value: T.Scalar) -> Any:
    return T.abs(value) < T.infinity(T.float32)


def lifted(value: T.Value, block_range: T.Value, has_special: bool) -> Any:
    """What is split."""
    scaled = value * T.if_then_else(block_range < 0, LIFT, T.float32(1))
    return (
        T.if_then_else(is_finite(value), scaled, T.clamp(value, -_STAND_IN, _STAND_IN))
        if has_special
        else scaled
    )


def last_slice(value: T.Value, rest: T.Value) -> Any:
    """That of a block with Inf or NaN, from what the other slices have left."""
    return T.if_then_else(is_finite(value), rest, value)


def lowering(block_range: T.Value) -> Any:
    """What undoes a block's lift."""
    return T.if_then_else(block_range < 0, 1 / LIFT, T.float32(1))
