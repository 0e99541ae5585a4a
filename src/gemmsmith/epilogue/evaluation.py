"""The NumPy evaluator of formulas."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.core.formula import Formula, Reduction, integer_table

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _special(name: str) -> Callable[[Any], Any]:
    """SciPy is slow to import, and most formulas do not need it."""
    return lambda x: getattr(importlib.import_module("scipy.special"), name)(x)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "conj", "floor", "ceil", "sqrt", "sin", "cos", "tanh")},
    **{name: getattr(np, name) for name in ("exp", "exp2", "log", "log2", "maximum", "minimum", "where")},
    "real": np.real,
    "imag": np.imag,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "neg": np.negative,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _special("erf"),
    "normal_cdf": _special("ndtr"),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
}
OPERATORS |= integer_table(OPERATORS)


def evaluate(formula: Formula, inputs: Sequence[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Inputs broadcast together. `dtype` is that of the result, and of every step that is not on integers."""
    with np.errstate(all="ignore"):
        return formula.compute(
            inputs,
            lambda operator, *operands: OPERATORS[operator](*operands),
            lambda value: np.asarray(value).astype(dtype, copy=False),
            lambda value: np.asarray(value).real.astype(np.int64, copy=False),
            (lambda value: np.asarray(value).real.astype(np.finfo(dtype).dtype))
            if dtype.kind == "c"
            else None,
        )


def reduce(values: Any, reduction: Reduction, axis: int | None) -> Any:
    """Along the axis -1, -2, or with None the last two. An index then counts in row-major order."""
    values = np.asarray(values)
    if axis is None:
        values, axis = values.reshape(*values.shape[:-2], math.prod(values.shape[-2:])), -1
    if reduction == "logsumexp":
        return importlib.import_module("scipy.special").logsumexp(values, axis)
    return np.abs(values).max(axis) if reduction == "absmax" else getattr(values, reduction)(axis)
