"""The outer loop of the elementwise and tiny kernels: a range of positions along any number of strided axes.

The kernel reads the axes from a table, innermost first, with one row `extent, stride of each array` for each.
Only the innermost axis is a loop; the others are decoded from the position whenever that loop starts anew.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gemmsmith.backends.cpu.memory import Array
from gemmsmith.core.normalise import Axis, merge_axes
from gemmsmith.runtime.native.builder import INDEX, POINTER, Builder, Value

# A kernel's first parameters: the table, its rank, and the range. One pointer for each array follows them.
SPAN = (POINTER, INDEX, INDEX, INDEX)


def merged_axes(arrays: Sequence[Array], shape: Sequence[int]) -> list[Axis]:
    """The leading axes `shape` of the arrays, which broadcast to it: innermost first, in bytes."""
    axes = [
        Axis(size, tuple(array.strides[axis] if array.shape[axis] > 1 else 0 for array in arrays))
        for axis, size in enumerate(shape)
    ]
    return merge_axes(axes)[::-1]


class Walk:
    """The caller's side of `walk`."""

    def __init__(self, arrays: Sequence[Array], axes: Sequence[Axis]) -> None:
        axes = axes or [Axis(1, (0,) * len(arrays))]
        entries = [entry for axis in axes for entry in (axis.size, *axis.strides)]
        self._table = (ctypes.c_int64 * len(entries))(*entries)
        self._rank = len(axes)
        self.count = math.prod(axis.size for axis in axes)
        self.addresses: list[int] = [array.ctypes.data for array in arrays]

    def span(self, start: int, length: int) -> tuple[int, int, int, int]:
        """The arguments for `SPAN`."""
        return ctypes.addressof(self._table), self._rank, start, min(start + length, self.count)


@contextmanager
def walk(code: Builder, arrays: int) -> Iterator[list[Value]]:
    """Runs the block with each position's pointers."""
    table, rank, start, stop, *bases = code.parameters[: len(SPAN) + arrays]
    inner_extent, *inner_strides = code.integers(table, 1 + arrays)
    counter = code.variable(start)
    with code.while_below(counter, stop) as position:
        origins = [code.variable(base) for base in bases]
        rest = code.variable(position)
        with code.loop(rank) as axis:
            extent, *strides = code.integers(table + axis * (8 + 8 * arrays), 1 + arrays)
            index = rest.get() % extent
            rest.set(rest.get() // extent)
            for origin, stride in zip(origins, strides, strict=True):
                origin.set(origin.get() + index * stride)
        length = code.minimum(inner_extent - position % inner_extent, stop - position)
        with code.loop(length) as step:
            yield [origin.get() + step * x for origin, x in zip(origins, inner_strides, strict=True)]
        counter.set(position + length)
