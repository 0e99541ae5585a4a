"""The outer loop of every kernel: a range of positions along any number of strided axes.

The kernel reads the axes from a table, innermost first, with one row `extent, stride of each array` for each.
Only the innermost axis is a loop; the others are decoded from the position whenever that loop starts anew.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gemmsmith.backends.cpu.memory import Array
from gemmsmith.backends.cpu.native.builder import INDEX, POINTER, Builder, Value
from gemmsmith.core.normalise import Axis, merge_axes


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
        """A kernel's first arguments. One address for each array follows them."""
        return ctypes.addressof(self._table), self._rank, start, min(start + length, self.count)


@contextmanager
def walk(code: Builder, arrays: int) -> Iterator[list[Value]]:
    """Declares the kernel's first parameters, and runs the block with each position's pointers."""
    table = code.parameter(POINTER)
    rank, start, stop = (code.parameter(INDEX) for _ in range(3))
    bases = [code.parameter(POINTER) for _ in range(arrays)]

    def row(axis: Value | int) -> list[Value]:
        first = code.offset(table, axis, 8 * (1 + arrays))
        return [code.load(INDEX, code.offset(first, entry, 8)) for entry in range(1 + arrays)]

    inner_extent, *inner_strides = row(0)
    counter = code.variable(start)
    with code.while_below(counter, stop) as position:
        origins = [code.variable(base) for base in bases]
        rest = code.variable(position)
        with code.loop(rank) as axis:
            extent, *strides = row(axis)
            index = code.apply("urem", rest.get(), extent)
            rest.set(code.apply("udiv", rest.get(), extent))
            for origin, stride in zip(origins, strides, strict=True):
                origin.set(code.offset(origin.get(), index, stride))
        to_end = code.apply("sub", inner_extent, code.apply("urem", position, inner_extent))
        length = code.minimum(to_end, code.apply("sub", stop, position))
        with code.loop(length) as step:
            yield [code.offset(o.get(), step, s) for o, s in zip(origins, inner_strides, strict=True)]
        counter.set(code.apply("add", position, length))
