"""Functions of scalars. On Python numbers they give Python numbers, so they also work outside kernels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import reduce
from typing import Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.ir import arith
from gemmsmith.ir.facts import INDEX_TYPES, fits, limits, span
from gemmsmith.language.tracing.codes import decoded, encoded
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import (
    NARROW_RANGES,
    Scalar,
    Value,
    arithmetic_type,
    code_type,
    condition,
    operand,
    operate,
    resolve,
    selected,
    typed,
)

_LARGEST = {
    **{dtype: greatest for dtype, (_, greatest) in NARROW_RANGES.items()},
    dtypes.bfloat16: (2 - 2**-7) * 2.0**127,
    dtypes.tfloat32: (2 - 2**-10) * 2.0**127,
    dtypes.float32: (2 - 2**-23) * 2.0**127,
    dtypes.float64: (2 - 2**-52) * 2.0**1023,
}


def _apply(operator: str, python: Callable[..., Any], *values: Scalar) -> Any:
    if any(isinstance(value, Value) for value in values):
        return operate(operator, *values)
    with np.errstate(all="ignore"):
        return operand(python(*map(operand, values)))


def _function(operator: str, python: Callable[[Any], Any]) -> Callable[[Scalar], Any]:
    return lambda x: _apply(operator, python, x)


exp, exp2 = _function("exp", np.exp), _function("exp2", np.exp2)
log, log2 = _function("log", np.log), _function("log2", np.log2)
sqrt, rsqrt = _function("sqrt", np.sqrt), _function("rsqrt", lambda x: 1 / np.sqrt(x))
sin, cos = _function("sin", np.sin), _function("cos", np.cos)
tanh, erf = _function("tanh", np.tanh), _function("erf", math.erf)


def absolute(x: Scalar) -> Any:
    return abs(x) if isinstance(x, Value) else _apply("abs", abs, x)


def floor(x: Scalar) -> Any:
    return x if _is_integer(x) else _apply("floor", np.floor, x)


def ceil(x: Scalar) -> Any:
    return x if _is_integer(x) else _apply("ceil", np.ceil, x)


def _is_integer(x: Scalar) -> bool:
    return arith.as_expr(operand(x)).dtype.kind not in ("float", "pair")


def sigmoid(x: Scalar) -> Any:
    # An unsigned integer would wrap when it is negated.
    return 1 / (1 + exp(-(x * 1.0 if _is_integer(x) else x)))


def fast_exp2(x: Scalar) -> Any:
    """One float32 instruction, within 2 units in the last place. A subnormal result is zero."""
    return operate("fast_exp2", cast(x, dtypes.float32))


def fast_reciprocal(x: Scalar) -> Any:
    """One float32 instruction, within 1 unit in the last place. Subnormals count as zero."""
    return operate("fast_reciprocal", cast(x, dtypes.float32))


def power(x: Scalar, y: Scalar) -> Any:
    return _apply("pow", pow, x, y)


def fma(a: Scalar, b: Scalar, c: Scalar) -> Any:
    """`a * b + c`, rounded once."""
    if not any(isinstance(value, Value) for value in (a, b, c)):
        numbers: list[Any] = [operand(value) for value in (a, b, c)]
        rough = numbers[0] * numbers[1] + numbers[2]
        if isinstance(rough, int) or not math.isfinite(rough):
            return rough
        x, y, z = map(Fraction, numbers)
        return float(x * y + z) or rough * 0.0
    if not all(map(_is_integer, (a, b, c))):
        return operate("fma", a, b, c)
    dtype = arithmetic_type([operand(value) for value in (a, b, c)])
    exprs = [typed(value, dtype) for value in (a, b, c)]
    if dtype in INDEX_TYPES and not fits(span(arith.mul(*exprs[:2])), dtype):
        # The product may overflow although the sum does not.
        exprs = [arith.unsigned(expr) for expr in exprs]
    return Value(arith.cast(arith.add(arith.mul(*exprs[:2]), exprs[2]), dtype))


def _extreme(
    operator: str, on_integers: Callable[..., Any], on_floats: Callable[..., Any], *values: Scalar
) -> Any:
    def python(a: float, b: float) -> Any:
        return on_floats(float(a), float(b)) if isinstance(a + b, float) else on_integers(a, b)

    return reduce(lambda a, b: _apply(operator, python, a, b), values)


def minimum(first: Scalar, *others: Scalar) -> Any:
    """The least operand. A NaN is skipped."""
    return _extreme("min", min, np.fmin, first, *others)


def maximum(first: Scalar, *others: Scalar) -> Any:
    """The greatest operand. A NaN is skipped."""
    return _extreme("max", max, np.fmax, first, *others)


def clamp(dst: Scalar, min_val: Scalar, max_val: Scalar) -> Any:
    return minimum(maximum(dst, min_val), max_val)


def ceildiv(a: Scalar, b: Scalar) -> Any:
    """`a / b` rounded up."""
    if not (isinstance(a, Value) or isinstance(b, Value)):
        return _apply("ceildiv", lambda x, y: -(-x // y), a, b)
    if _is_integer(a) and _is_integer(b):
        return operate("ceildiv", a, b)
    return -(-(a * 1.0 if _is_integer(a) else a) // b)


def floordiv(a: Scalar, b: Scalar) -> Any:
    return a // b


def floormod(a: Scalar, b: Scalar) -> Any:
    return a % b


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The indices of element number `index` of a row-major array. A first size of None has no end."""
    coordinates = []
    for size in reversed(shape):
        index, coordinate = (0, index) if size is None else divmod(index, size)
        coordinates.append(coordinate)
    return coordinates[::-1]


def if_then_else(cond: object, t: Scalar, f: Scalar) -> Any:
    """`t if cond else f`. Elements on the side that is not chosen need not exist."""
    if not any(isinstance(item, Value) for item in (cond, t, f)):
        return t if cond else f
    return selected(condition(cond), t, f)


def cast(value: Scalar, dtype: object) -> Value:
    """Rounded to a 4-bit type, a value is held as one of its elements is read."""
    if codes := code_type(dtype):
        return decoded(encoded(value, codes).astype("uint32"), codes)
    return Value(typed(value, resolve(dtype)))


def Cast(dtype: object, value: Scalar) -> Value:
    return cast(value, dtype)


def reinterpret(value: Any, dtype: Any) -> Value:
    """The same bits as another type of the same size. The type may also come first."""
    if isinstance(value, str):
        value, dtype = dtype, value
    expr, wanted = arith.as_expr(operand(value)), resolve(dtype)
    if expr.dtype.itemsize != wanted.itemsize or dtypes.bool_ in (expr.dtype, wanted):
        raise error(
            f"{expr.dtype} cannot be reinterpreted as {wanted}", "choose a number type of the same size"
        )
    return Value(arith.bitcast(expr, wanted))


def _number_type(dtype: object) -> dtypes.DType:
    """A pair's limits are those of its halves."""
    return dtypes.HALVES.get(resolve(dtype), resolve(dtype))


def infinity(dtype: object) -> Value:
    """Positive infinity. float8_e4m3fn has none, and gets that of float32, in which it computes."""
    if not _number_type(dtype).is_float:
        raise error(f"{resolve(dtype)} has no infinity", "use T.max_value or T.min_value")
    return cast(math.inf, dtypes.float32 if resolve(dtype) is dtypes.float8_e4m3fn else dtype)


def max_value(dtype: object) -> Value:
    """The largest finite value."""
    element = _number_type(dtype)
    return cast(_LARGEST[element] if element.is_float else limits(element).high, dtype)


def min_value(dtype: object) -> Value:
    """The most negative finite value."""
    element = _number_type(dtype)
    return cast(-_LARGEST[element] if element.is_float else limits(element).low, dtype)
