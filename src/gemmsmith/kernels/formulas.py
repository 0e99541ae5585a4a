"""Writes a traced epilogue in the tile language."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import INTEGER_OPERATORS, Formula, integer_table
from gemmsmith.kernels.tensors import Number, add, converted, multiply_add, negated

# A polynomial in |x|, highest power first, fitted so that the tail is within 4e-8 everywhere. It falls
# without end, so it needs no clamp.
_LOG2_OF_NORMAL_TAIL = (
    *(-2.1207168e-06, 3.136702e-05, -0.00015098332, -0.00021418884, 0.0071528447),
    *(-0.052549012, -0.45919415, -1.1511064, -1.0),
)


def quick_exp(x: T.Value) -> Any:
    """For a softmax's terms. In float32 it is two instructions, and its error grows with the size of x."""
    return T.fast_exp2(x * math.log2(math.e)) if x.dtype == T.float32 else T.exp(x)


def _sigmoid(x: Any) -> Any:
    if x.dtype != T.float32:
        return T.sigmoid(x)
    # Four instructions and no branch, within a few units in the last place.
    return T.fast_reciprocal(1 + T.fast_exp2(x * -math.log2(math.e)))


def _normal_cdf(x: Any) -> Any:
    if x.dtype != T.float32:
        return 0.5 + 0.5 * T.erf(x * math.sqrt(0.5))
    size = T.abs(x)
    tail = T.fast_exp2(functools.reduce(lambda total, term: T.fma(total, size, term), _LOG2_OF_NORMAL_TAIL))
    tail = tail.named("tail")
    return T.if_then_else(x < 0, tail, 1 - tail)


_REAL: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne")},
    **{name: getattr(T, name) for name in ("abs", "pow", "exp", "exp2", "log", "log2", "sqrt", "rsqrt")},
    **{name: getattr(T, name) for name in ("tanh", "erf", "sin", "cos", "floor", "ceil")},
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "conj": lambda x: x,
    "real": lambda x: x,
    "imag": lambda x: T.cast(0, x.dtype),
    "sigmoid": _sigmoid,
    "normal_cdf": _normal_cdf,
    "maximum": lambda x, y: T.if_then_else((x > y) | (x != x), x, y),
    "minimum": lambda x, y: T.if_then_else((x < y) | (x != x), x, y),
    "and": lambda x, y: (x != 0) & (y != 0),
    "or": lambda x, y: (x != 0) | (y != 0),
    "not": lambda x: x == 0,
    "where": lambda condition, x, y: T.if_then_else(condition != 0, x, y),
}


def _wrapping(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Only unsigned arithmetic is sure to wrap."""
    return lambda x, y: function(T.uint64(x), T.uint64(y))


_REAL |= integer_table(_REAL) | {f"int_{name}": _wrapping(_REAL[name]) for name in ("add", "sub", "mul")}


def _conjugate(x: Number) -> Number:
    return (x[0], *negated(x[1:]))


def _quotient(x: Number, y: Number) -> Number:
    if len(y) == 1:
        return tuple(part / y[0] for part in x)
    # Smith's method, as in NumPy: the divisor's square is never formed, so it cannot overflow or underflow.
    is_flat = (T.abs(y[0]) >= T.abs(y[1])).named("is_flat")
    real, imaginary = x[0], x[1] if len(x) > 1 else T.cast(0, x[0].dtype)
    large, small = (T.if_then_else(is_flat, *parts).named("part") for parts in (y, y[::-1]))
    ratio = (small / large).named("ratio")
    length = T.if_then_else((large == 0) & (small == 0), 0, large + small * ratio).named("length")
    rotated = (
        T.if_then_else(is_flat, real + imaginary * ratio, real * ratio + imaginary),
        T.if_then_else(is_flat, imaginary - real * ratio, imaginary * ratio - real),
    )
    pairs = zip((real, imaginary), rotated, strict=True)
    return tuple(T.if_then_else(length == 0, plain, part) / length for plain, part in pairs)


def _exponential(x: Number) -> Number:
    real, angle = x
    # In two factors where the modulus alone might overflow, though the parts need not.
    is_large = real > 80
    first = T.exp(T.if_then_else(is_large, real * 0.5, real)).named("size")
    second = T.if_then_else(is_large, first, 1).named("size")
    angle = T.if_then_else(real == -math.inf, 0, angle).named("angle")
    return first * T.cos(angle) * second, T.if_then_else(angle == 0, angle, first * T.sin(angle) * second)


def _modulus(x: Number) -> Number:
    """No square of a part is formed, so none overflows. An infinite part wins over NaN, as in `hypot`."""
    p, q = (T.abs(part).named("size") for part in x)
    large, small = (T.if_then_else(p > q, *parts).named("part") for parts in ((p, q), (q, p)))
    ratio = T.if_then_else(small == 0, 0, small / large).named("ratio")
    return (T.if_then_else((p == math.inf) | (q == math.inf), math.inf, large * T.sqrt(1 + ratio * ratio)),)


def _chosen(condition: Number, x: Number, y: Number) -> Number:
    pairs = itertools.zip_longest(x, y, fillvalue=T.cast(0, x[0].dtype))
    return tuple(T.if_then_else(condition[0] != 0, *pair) for pair in pairs)


_COMPLEX: dict[str, Callable[..., Number]] = {
    "add": add,
    "sub": lambda x, y: add(x, negated(y)),
    "mul": multiply_add,
    "div": _quotient,
    "neg": negated,
    "conj": _conjugate,
    "exp": _exponential,
    "where": _chosen,
    "real": lambda x: x[:1],
    "imag": lambda x: x[1:],
    "abs": _modulus,
}


def evaluate(formula: Formula, inputs: Sequence[Number], dtype: DType) -> Number:
    """`dtype` is that of the inputs' parts, except that those of `integer_inputs` may be int64."""

    def parts(number: Number | complex) -> Sequence[T.Scalar]:
        if isinstance(number, tuple):
            return number
        return (number.real, number.imag) if isinstance(number, complex) else (number,)

    def floating(number: Number | complex) -> Number:
        return converted(parts(number), dtype)

    def integer(number: Number | complex) -> Number:
        return converted(parts(number)[:1], dtypes.int64)

    def apply(name: str, *operands: Number) -> Number:
        if all(len(operand) == 1 for operand in operands):
            result: Number = (_REAL[name](*(operand[0] for operand in operands)),)
        else:
            result = _COMPLEX[name](*operands)
        return tuple(
            part.named(name) for part in (integer if name in INTEGER_OPERATORS else floating)(result)
        )

    return formula.compute(inputs, apply, floating, integer)
