"""The measuring pass: from the norms of each line, its quantum and its terms of the guard's inequality.

Rounding moves an element of row i by at most d_i, and one of column j by e_j. So it moves their sum by at
most d_i |b_j|_1 + e_j (|a_i|_1 + K d_i). The guard passes an element if that is within a budget of unit
roundoffs of |a_i| . |b_j|, which one int8 product of magnitudes bounds from below. In units of the
magnitudes' steps, the test is

    sum >= error_i * size_j + size_i * error_j
"""

from __future__ import annotations

import math

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.residues.spec import LinesSpec, moduli_for
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import Number, Tensor, declare

_UNIT_ROUNDOFF = 2.0**-53
# A line's typical element has this many steps of magnitude. On normal data they then end at 3.3 deviations.
_TYPICAL_STEPS = 48
# Between these sums of squares, no native sum overflows and the product of two quanta is a normal number.
_LEAST_SQUARES, _MOST_SQUARES = 2.0**-880, 2.0**1000
# Covers the roundings in the norms and in the guard's float32 test.
_MARGIN = 1 + 2.0**-10
_FRACTION_BITS = 52


class Lines:
    """An operand as (batch, lines, K). Declares `source`, and the lines' `quanta` and `steps`."""

    def __init__(self, spec: LinesSpec) -> None:
        self.spec, self.batch = spec, T.dynamic("batch")
        self.count = T.dynamic("lines", multiple_of=1 if spec.k_major else spec.multiple)
        self.k = T.dynamic("K", multiple_of=spec.multiple if spec.k_major else 1)
        self._source = Tensor("source", spec.tensor, (self.batch, *self.ordered(self.count, self.k)))
        self.quanta, self.steps = (
            declare_lines(name, dtypes.float64, self.batch, self.count) for name in ("quanta", "steps")
        )

    def ordered(self, line: T.Scalar, k: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """Puts a pair in the order of memory, or takes it back."""
        return (line, k) if self.spec.k_major else (k, line)

    def read(self, matrix: T.Scalar, line: T.Scalar, k: T.Scalar) -> Number:
        """Zero outside the matrix."""
        return tuple(part.named("part") for part in self._source.read((matrix, *self.ordered(line, k))))


def declare_lines(name: str, dtype: dtypes.DType, batch: T.Scalar, count: T.Scalar) -> T.Buffer:
    """A number for each line."""
    return declare(name, TensorSpec(dtype, -1, dtype.itemsize), (batch, count))


def kernel(spec: LinesSpec, count: int, depth: int, threads: int) -> T.PrimFunc:
    """A block measures `count` lines, `depth` of K at a time. It also clears `verdicts`, a flat array."""

    @T.prim_func
    def measure() -> None:
        lines = Lines(spec)
        errors, sizes = (
            declare_lines(x, dtypes.float32, lines.batch, lines.count) for x in ("errors", "sizes")
        )
        verdicts = declare("verdicts", TensorSpec(dtypes.int32, -1, 4), (T.dynamic("verdict_count"),))
        groups = T.max(T.ceildiv(lines.count, count), 1)
        with T.Kernel(lines.batch * groups, threads=threads, min_blocks=1024 // threads) as block:
            matrix, first = block // groups, block % groups * count
            shape = lines.ordered(count, depth)
            sums, squares = T.alloc_fragment(shape, T.float64), T.alloc_fragment(shape, T.float64)
            T.clear(sums)
            T.clear(squares)
            T.pdl_sync()
            T.pdl_trigger()
            if block == 0:
                for place in T.serial(T.get_thread_binding(), verdicts.shape[0], threads):
                    verdicts[place] = 0
            for start in T.serial(0, lines.k, depth):
                for y, x in T.Parallel(*shape):
                    line, k = lines.ordered(y, x)
                    size, square = _size_and_square(lines.read(matrix, first + line, start + k))
                    sums[y, x] += size
                    squares[y, x] += square
            line_sums, line_squares = T.alloc_fragment(count, T.float64), T.alloc_fragment(count, T.float64)
            T.reduce_sum(sums, line_sums, dim=int(spec.k_major))
            T.reduce_sum(squares, line_squares, dim=int(spec.k_major))
            for i in T.Parallel(count):
                found = _scales(spec, line_sums[i], line_squares[i], lines.k)
                for array, value in zip((lines.quanta, lines.steps, errors, sizes), found, strict=True):
                    array[matrix, first + i] = value

    return measure


def _size_and_square(number: Number) -> tuple[T.Value, T.Value]:
    """The size is at least the magnitude, even where the square underflows."""
    if len(number) == 1:
        return T.abs(number[0]), number[0] * number[0]
    real, imaginary = number
    square = T.fma(real, real, imaginary * imaginary).named("square")
    return T.if_then_else(square > 2.0**-1000, T.sqrt(square), T.abs(real) + T.abs(imaginary)), square


@T.macro
def _scales(spec: LinesSpec, size: T.Value, squares: T.Value, k: T.Scalar) -> tuple[T.Value, ...]:
    """A line's quantum, its steps in a unit of magnitude, and its `error` and `size`.

    The budget is sqrt(K) roundoffs, less one for the result's own rounding. It is smaller where few elements
    carry the line, since a native sum of few terms errs little. With only one, as in a permutation, it is
    nothing. The `error` of such a line is infinite, as is that of one with Inf, NaN or an extreme norm.
    """
    moduli, norm = moduli_for(spec.tensor.dtype), T.sqrt(squares)
    budget = T.min(T.sqrt(T.float64(k)), 4 * size / norm - 3) - 1
    is_fit = squares >= _LEAST_SQUARES and squares <= _MOST_SQUARES and budget >= 1
    quantum = T.if_then_else(is_fit, _next_power_of_two(norm * (1 / moduli.largest_norm)), 1)
    steps = T.if_then_else(is_fit, _TYPICAL_STEPS * (size / squares), 0)
    moved = quantum * (math.sqrt(moduli.parts) / 2)
    unfit_error = T.if_then_else(size == 0, 0, T.infinity(T.float64))
    error = T.if_then_else(is_fit, moved * steps * (_MARGIN / _UNIT_ROUNDOFF) / budget, unfit_error)
    return quantum, steps, error, T.if_then_else(is_fit, (size + T.float64(k) * moved) * steps, 0)


def _next_power_of_two(value: T.Value) -> T.Value:
    exponent = (T.reinterpret(value, T.uint64) >> _FRACTION_BITS) + 1
    return T.reinterpret(exponent << _FRACTION_BITS, T.float64)


def reciprocal(power_of_two: T.Value) -> T.Value:
    return T.reinterpret(T.uint64(2046 << _FRACTION_BITS) - T.reinterpret(power_of_two, T.uint64), T.float64)
