"""The CPU's passes over tensors with any number of axes, which are NumPy's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.memory import Layout
from gemmsmith.core.view import View
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Ref

# NumPy's speed on strided arrays, and what a call of it takes.
_ELEMENTS_PER_MICROSECOND, _CALL_MICROSECONDS = 500, 3.0


def _layout(view: View) -> Layout:
    strides = tuple(step * view.dtype.itemsize for step in view.strides)
    return Layout(view.shape, numpy_dtype(view.dtype), strides)


def _microseconds(view: View) -> float:
    return _CALL_MICROSECONDS + math.prod(view.shape) / _ELEMENTS_PER_MICROSECOND


def permute(plan: Builder, source: View, target: View, note: str) -> None:
    """Copies the bits of the buffer "a" to "out"."""
    read, written = _layout(source), _layout(target)

    def start(stream: int, a: int, out: int) -> None:
        np.copyto(written.at(out), read.at(a))

    plan.call("permute", lambda: start, [Ref("a"), Ref("out")], _microseconds(source), copies=[note])


def reduce(plan: Builder, source: View, axes: Sequence[int], target: View) -> None:
    """Sums the buffer "a" over those axes in the widest type of its kind, and rounds that once into "out"."""
    read, written = _layout(source), _layout(target)
    kind = target.dtype if source.dtype.is_integer and target.dtype.is_float else source.dtype
    wide = np.int64 if kind.is_integer else np.complex128 if kind.is_complex else np.float64

    def start(stream: int, a: int, out: int) -> None:
        with np.errstate(all="ignore"):
            sums = np.asarray(np.add.reduce(read.at(a), tuple(axes), wide)) if axes else read.at(a)
            convert(sums, written.at(out), conjugate=source.conjugated != target.conjugated)

    note = "NumPy sums in a wide type" if axes else "NumPy converts"
    plan.call("reduce", lambda: start, [Ref("a"), Ref("out")], _microseconds(source), note)


def contract(plan: Builder, a: View, b: View, target: View) -> None:
    """Multiplies the buffers "a" and "b" by NumPy's own loops, and sums the axes that "out" lacks."""
    layouts, axes, kept = (
        list(map(_layout, (a, b, target))),
        [*range(len(a.shape))],
        [*range(len(target.shape))],
    )

    def start(stream: int, *addresses: int) -> None:
        x, y, out = map(Layout.at, layouts, addresses)
        np.einsum(x, axes, y, axes, kept, out=out)

    plan.call("loops", lambda: start, [Ref("a"), Ref("b"), Ref("out")], _microseconds(a), "NumPy's loops")


def ones(plan: Builder, target: View) -> None:
    """Fills the buffer "out"."""
    written = _layout(target)

    def start(stream: int, out: int) -> None:
        written.at(out).fill(1)

    plan.call("ones", lambda: start, [Ref("out")], _microseconds(target))
