"""Applies a problem's scales, bias and epilogue to one panel of its result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu.memory import Array, Layout, pieces
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem, Role
from gemmsmith.epilogue.evaluation import evaluate

Index = tuple[slice, ...]

# A formula keeps an array for each step, and pieces of this many elements keep them all in the cache.
_PIECE = 1 << 14


def _pieces(array: Array) -> Iterator[Index]:
    """Cut first along the axes whose elements lie furthest apart."""
    extents = list(array.shape)
    for axis in sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])):
        extents[axis] = min(max(_PIECE * extents[axis] // math.prod(extents), 1), extents[axis])
    return pieces(array.shape, extents)


def _shifted(array: Array, exponents: Any) -> Array:
    """Multiplies it in place by two to those powers."""
    for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
        np.ldexp(part, exponents, out=part)
    return array


def further_inputs(problem: Problem) -> list[str]:
    """The names of the values that a `Fusion` takes."""
    return [each.name for each in (*problem.block_scales, *problem.epilogue_inputs)]


class Fusion:
    """One run's scales, bias and arguments. `values` are their numbers and addresses."""

    def __init__(self, problem: Problem, layouts: dict[str, Layout], values: Sequence[Any]) -> None:
        self._problem, self._dtype = problem, numpy_dtype(problem.scalar_type)
        self._arrays = {
            name: layouts[name].at(x) if name in layouts else np.array(x, self._dtype)
            for name, x in zip(further_inputs(problem), values, strict=True)
        }

    def scale(self, sums: Array, index: Index, start: int = 0) -> None:
        """By all the scales, with those of blocks at `start` in K."""
        *batch, rows, columns = index
        scales = []
        for scale in self._problem.block_scales:
            cut, count = (rows, sums.shape[-2]) if scale.role == "a_scales" else (columns, sums.shape[-1])
            lines = (cut.start + np.arange(count)) // scale.span
            values = self._arrays[scale.name][tuple(batch)][..., lines, start // SCALE_BLOCK]
            scales.append(
                np.expand_dims(self._typed(values, scale.negated), -1 if scale.role == "a_scales" else -2)
            )
        scales += self._inputs("scale", index, ...)
        # If none is above one, no later scale brings back what has left the range. Bits may then depend on
        # other rows, though only those of subnormal results.
        if len(scales) < 2 or (
            not self._problem.batch_invariant and all((abs(x) <= 1).all() for x in scales)
        ):
            for values in scales:
                sums *= values
            return
        exponents = [np.frexp(abs(values))[1] for values in scales]
        for values, exponent in zip(scales, exponents, strict=True):
            sums *= _shifted(np.array(values), -exponent)
        _shifted(sums, sum(exponents))

    def finish(self, total: Array, index: Index) -> None:
        for bias in self._inputs("bias", index, ...):
            total += bias
        if (function := self._problem.function) is None:
            return
        for piece in _pieces(total):
            # NumPy's strided loops may round otherwise than its contiguous ones.
            inputs = (total[piece], *self._inputs("argument", index, piece))
            total[piece] = evaluate(function, [np.ascontiguousarray(x) for x in inputs], self._dtype)

    def _inputs(self, role: Role, index: Index, piece: Any) -> list[Array]:
        return [self._read(operand, index, piece) for operand in self._problem.inputs if operand.role == role]

    def _read(self, operand: Operand, index: Index, piece: Any) -> Array:
        """With a length of one on each broadcast axis."""
        values = self._arrays[operand.name]
        if not operand.is_number:
            values = values[index][piece]
            values = values[tuple(slice(None if step else 1) for step in values.strides)]
            values = values.conj() if operand.conjugated else values
        if operand.role == "argument" and values.dtype.kind in "iu":
            # The formula rounds it only for the steps that are not on integers.
            return -values.astype(np.int64) if operand.negated else values
        return self._typed(values, operand.negated)

    def _typed(self, values: Array, negated: bool) -> Array:
        values = values.astype(self._dtype, copy=False)
        return -values if negated else values
