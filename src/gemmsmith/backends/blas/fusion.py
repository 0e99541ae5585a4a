"""Applies a problem's scales, bias and epilogue to one panel of its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.blas import cutting
from gemmsmith.backends.blas.memory import Array, Layout
from gemmsmith.backends.protocol import Scalar
from gemmsmith.core.problem import SCALE_BLOCK, Extra, Problem, Role
from gemmsmith.epilogue.evaluation import evaluate

Index = tuple[slice, ...]

# A formula keeps an array for each step, and pieces of this many elements keep them all in the cache.
_PIECE = 1 << 14


def _pieces(array: Array) -> Iterator[Index]:
    """Cut first along the axes whose elements lie furthest apart."""
    extents = list(array.shape)
    for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
        extents[axis] = min(max(_PIECE * extents[axis] // math.prod(extents), 1), extents[axis])
    return cutting.pieces(array.shape, extents)


class Fusion:
    """One run's extras. `values` are their numbers and addresses."""

    def __init__(self, problem: Problem, layouts: dict[str, Layout], values: Sequence[Scalar]) -> None:
        self._problem, self._dtype = problem, numpy_dtype(problem.scalar_type)
        self._arrays = {
            name: layouts[name].at(x) if name in layouts else np.array(x, self._dtype)
            for name, x in zip(problem.extra_names, values, strict=True)
        }

    def scale_stretch(self, sums: Array, index: Index, start: int) -> None:
        """By the block scales at `start` in K."""
        *batch, rows, columns = index
        for scale in self._problem.block_scales:
            cut, count = (rows, sums.shape[-2]) if scale.side == "a" else (columns, sums.shape[-1])
            lines = (cut.start + np.arange(count)) // scale.span
            values = self._arrays[scale.name][tuple(batch)][..., lines, start // SCALE_BLOCK]
            sums *= np.expand_dims(self._typed(values, scale.negated), -1 if scale.side == "a" else -2)

    def scale(self, sums: Array, index: Index) -> None:
        for values in self._extras("scale", index, ...):
            sums *= values

    def finish(self, total: Array, index: Index) -> None:
        for bias in self._extras("bias", index, ...):
            total += bias
        if (function := self._problem.function) is None:
            return
        for piece in _pieces(total):
            # NumPy's strided loops may round otherwise than its contiguous ones.
            inputs = (total[piece], *self._extras("argument", index, piece))
            total[piece] = evaluate(function, [np.ascontiguousarray(x) for x in inputs], self._dtype)

    def _extras(self, role: Role, index: Index, piece: Any) -> list[Array]:
        return [self._read(extra, index, piece) for extra in self._problem.extras if extra.role == role]

    def _read(self, extra: Extra, index: Index, piece: Any) -> Array:
        """With a length of one on each broadcast axis."""
        values = self._arrays[extra.name]
        if extra.operand is not None:
            values = values[index][piece]
            values = values[tuple(slice(None if step else 1) for step in values.strides)]
            values = values.conj() if extra.operand.conjugated else values
        if extra.role == "argument" and values.dtype.kind in "iu":
            # The formula rounds it only for the steps that are not on integers.
            return -values.astype(np.int64) if extra.negated else values
        return self._typed(values, extra.negated)

    def _typed(self, values: Array, negated: bool) -> Array:
        values = values.astype(self._dtype, copy=False)
        return -values if negated else values
