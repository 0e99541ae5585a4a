"""Scales a task's sums, adds `c` and a bias, and rounds them into the result.

It runs along the lines in which `out` is contiguous, and rounds each step as `fusion` does in NumPy.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.job import FINISH, Matrix
from gemmsmith.backends.cpu.native.pack import transposed
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Role
from gemmsmith.runtime.native.builder import Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# Sums that lie across the lines are transposed this many at a time.
_TURNED = 256
_LINES_AHEAD = 12


class Term(NamedTuple):
    """An array with a value for each element of the result, and how those lie along a line."""

    role: Role
    dtype: DType
    access: Literal["contiguous", "constant", "strided"]


@dataclass(frozen=True)
class Finish:
    accumulator: DType
    scalar_type: DType
    # `out`, the scales, `c` and the bias.
    terms: tuple[Term, ...]

    SIGNATURE: ClassVar[tuple[Type, ...]] = FINISH

    def write(self, code: Builder, processor: Processor) -> None:
        table, sums, sums_line, sums_stride, line0, place0, lines, length, low, high, *given = code.parameters
        scalar, accumulator = narrow.stored(self.scalar_type), narrow.stored(self.accumulator)
        alpha, beta = (each.cast("fptrunc" if scalar.kind == "f" else "fptosi", scalar) for each in given)
        out, *matrices = (Matrix.read(table, place) for place in range(len(self.terms)))
        lanes = processor.vector_bytes // scalar.size if self.terms[0].access == "contiguous" else 1
        is_dense = sums_stride.equals(accumulator.size)

        def finish(value: Value, line: Value, place: Value) -> None:
            count = value.type.lanes or 1
            value = narrow.widened(value, self.accumulator, scalar)
            terms = [
                (term.role, narrow.widened(_load(term, matrix, line, place, count), term.dtype, scalar))
                for term, matrix in zip(self.terms[1:], matrices, strict=True)
            ]
            value = _scaled(value, [term for role, term in terms if role == "scale"]) * alpha.splat(count)
            for role, term in terms:
                if role != "scale":
                    value = value + (term * beta.splat(count) if role == "c" else term)
            code.store(narrow.rounded(value, self.terms[0].dtype), out.at(line, place))

        side = processor.vector_bytes // accumulator.size
        span, turned = code.select(is_dense, length, _TURNED), code.slot(side * _TURNED * accumulator.size)
        with code.loop(length, span) as first, code.loop(lines, side) as first_line:
            end = code.minimum(first + span, length)
            with (
                code.when(~is_dense),
                code.loop(code.minimum(end, first_line + side + high), side, first) as place,
            ):
                sources = [
                    code.minimum(place + i, end - 1) * sums_stride + first_line * sums_line
                    for i in range(side)
                ]
                for i, vector in enumerate(transposed([sums + each for each in sources], accumulator)):
                    code.store(vector, turned + (place - first + i * _TURNED) * accumulator.size)
            with code.loop(code.minimum(first_line + side, lines), 1, first_line) as line:
                start, stop = code.maximum(first, line + low), code.minimum(end, line + high)
                whole = start + (code.maximum(stop - start, 0) & -lanes)
                in_turned = turned + ((line - first_line) * _TURNED - first) * accumulator.size
                source = code.select(is_dense, sums + line * sums_line, in_turned)
                for step, since, until in ((lanes, start, whole), (1, whole, stop)):
                    with code.loop(until, step, since) as place:
                        if step > 1:
                            code.prefetch(out.at(line0 + line + _LINES_AHEAD, place0 + place))
                        value = code.load(accumulator.vector(step), source + place * accumulator.size)
                        finish(value, line0 + line, place0 + place)


def _scaled(value: Value, scales: list[Value]) -> Value:
    """As `kernels.scales.scaled`, so that a huge scale and a tiny one do not leave the range on the way."""
    count, code, real = len(scales), value.code, value.type.vector(None)
    if count < 2:
        return value * scales[0] if scales else value
    integer, (fraction, bias) = Type("i", real.bits), (23, 127) if real.bits == 32 else (52, 1023)
    most, roots = (bias - 1) // count, []

    def power(exponent: Value) -> Value:
        return (exponent + bias << fraction).viewed(real)

    for scale in scales:
        biased = scale.viewed(integer) >> fraction & 2 * bias + 1
        share = code.minimum(code.maximum((biased + (count - 1) * bias) // count + (1 - bias), -most), most)
        value = value * (scale * power(share * -count))
        roots.append(power(share))
    root = functools.reduce(operator.mul, roots)
    return functools.reduce(operator.mul, [root] * count, value)


def _load(term: Term, matrix: Matrix, line: Value, place: Value, lanes: int) -> Value:
    code, element, pointer = line.code, narrow.stored(term.dtype), matrix.at(line, place)
    if term.access == "constant":
        return code.load(element, pointer).splat(lanes)
    if term.access == "contiguous":
        return code.load(element.vector(lanes), pointer)
    return code.gather(element.vector(lanes), pointer, matrix.stride)
