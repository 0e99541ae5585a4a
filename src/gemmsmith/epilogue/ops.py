"""`gs.ops`: the functions that an epilogue may call.

On numbers and NumPy arrays they compute at once, so an epilogue is also its own reference.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.formula import Reduction
from gemmsmith.epilogue.evaluation import reduce
from gemmsmith.epilogue.values import Reduced, Value, operate

__all__ = [
    "abs",
    "ceil",
    "clip",
    "conj",
    "cos",
    "erf",
    "exp",
    "exp2",
    "floor",
    "gelu",
    "gelu_tanh",
    "imag",
    "isnan",
    "log",
    "log2",
    "maximum",
    "minimum",
    "real",
    "reduce_absmax",
    "reduce_argmax",
    "reduce_argmin",
    "reduce_logsumexp",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "relu",
    "rsqrt",
    "sigmoid",
    "silu",
    "sin",
    "sqrt",
    "tanh",
    "where",
]

_TANH_SLOPE = math.sqrt(2 / math.pi)


def _function(operator: str) -> Callable[[Any], Any]:
    def function(x: Any) -> Any:
        return operate(operator, x)

    function.__name__ = function.__qualname__ = operator
    return function


exp, exp2, log, log2 = map(_function, ("exp", "exp2", "log", "log2"))
sqrt, rsqrt, sin, cos = map(_function, ("sqrt", "rsqrt", "sin", "cos"))
sigmoid, tanh, erf = map(_function, ("sigmoid", "tanh", "erf"))
abs, conj, floor, ceil = map(_function, ("abs", "conj", "floor", "ceil"))
real, imag = map(_function, ("real", "imag"))


def maximum(x: Any, y: Any) -> Any:
    """The greater, or NaN if either is."""
    return operate("maximum", x, y)


def minimum(x: Any, y: Any) -> Any:
    """The lesser, or NaN if either is."""
    return operate("minimum", x, y)


def clip(x: Any, low: Any, high: Any) -> Any:
    return minimum(maximum(x, low), high)


def where(condition: Any, x: Any, y: Any) -> Any:
    """`x` where the condition is not zero, and otherwise `y`. NaN on the other side has no effect."""
    return operate("where", condition, x, y)


def isnan(x: Any) -> Any:
    return operate("ne", x, x)


def relu(x: Any) -> Any:
    return maximum(x, 0)


def silu(x: Any) -> Any:
    """`x * sigmoid(x)`."""
    return x * sigmoid(x)


def gelu(x: Any) -> Any:
    """`x` times the normal distribution's probability below `x`."""
    return x * operate("normal_cdf", x)


def gelu_tanh(x: Any) -> Any:
    """`0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))`."""
    # 1 + tanh(u) is 2 * sigmoid(2 * u), which is cheaper and does not cancel for negative x.
    return x * sigmoid(x * (x * x * (2 * _TANH_SLOPE * 0.044715) + 2 * _TANH_SLOPE))


def _reduction(reduction: Reduction, meaning: str) -> Callable[[Any, int | None], Any]:
    def function(value: Any, axis: int | None) -> Any:
        if axis is not None and (not isinstance(axis, (int, numbers.Integral)) or axis not in (-1, -2)):
            raise ArgumentError(f"the axis of reduce_{reduction} must be -1, -2 or None, not {axis!r}")
        if isinstance(value, (Value, Reduced)):
            return Reduced(value, reduction, axis and int(axis))
        # Left as it is, an epilogue's constant would become a whole matrix.
        if type(value) in (bool, int, float, complex) or (axis and isinstance(value, numbers.Number)):
            raise ArgumentError(f"reduce_{reduction} is given the constant {value!r}, which has no axes")
        return reduce(value, reduction, axis)

    function.__name__ = function.__qualname__ = f"reduce_{reduction}"
    function.__doc__ = f"{meaning} along the axis -1, -2, or with None both. An epilogue can only return it."
    return function


reduce_sum = _reduction("sum", "The sum")
reduce_max = _reduction("max", "The greatest value, or NaN if there is one,")
reduce_min = _reduction("min", "The least value, or NaN if there is one,")
reduce_absmax = _reduction("absmax", "The greatest magnitude, or NaN if there is one,")
reduce_logsumexp = _reduction("logsumexp", "`log(sum(exp(value)))`, without overflow,")
reduce_argmax = _reduction("argmax", "The index of the first NaN, or else of the first greatest value,")
reduce_argmin = _reduction("argmin", "The index of the first NaN, or else of the first least value,")
