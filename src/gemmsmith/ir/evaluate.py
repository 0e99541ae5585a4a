"""Runs integer expressions on the host: on numbers for a launch, on arrays to enumerate a layout."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir.arith import INTEGER_OPERATORS
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, limits

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OPERATORS: dict[str, Callable[..., Any]] = {
    **INTEGER_OPERATORS,
    "min": np.minimum,
    "max": np.maximum,
    "select": np.where,
}


def can_evaluate(expr: Expr, known: Mapping[Var, Any] | set[Var]) -> bool:
    """Whether `evaluate` can run `expr` given values for `known`."""
    return all(
        not node.dtype.is_float
        and (
            isinstance(node, Const)
            or (isinstance(node, Var) and node in known)
            or (isinstance(node, Op) and node.operator in (*_OPERATORS, "cast", "not"))
        )
        for node in expr.walk()
    )


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of an integer or bool expression. int32 and int64 never overflow, and other types wrap."""
    return _evaluate(expr, values, {})


def tabulate(expr: Expr, values: Mapping[Var, Any]) -> NDArray[Any] | None:
    """What a GPU gets for each entry of `values`, where every type wraps. None unless `can_evaluate`."""
    if not can_evaluate(expr, values):
        return None
    operators: dict[str, Callable[..., Any]] = {**_OPERATORS, "not": np.invert, "cast": np.asarray}
    done: dict[int, NDArray[Any]] = {}

    def run(node: Expr) -> NDArray[Any]:
        if id(node) not in done:
            if isinstance(node, Op):
                result = operators[node.operator](*map(run, node.arguments))
            else:
                result = evaluate(node, values)
            done[id(node)] = np.asarray(result).astype(node.dtype.name, copy=False)
        return done[id(node)]

    with np.errstate(all="ignore"):
        return run(expr)


def _evaluate(expr: Expr, values: Mapping[Var, Any], done: dict[int, Any]) -> Any:
    if isinstance(expr, Const):
        return expr.value
    if isinstance(expr, Var):
        return values[expr]
    if id(expr) not in done:
        assert isinstance(expr, Op)
        done[id(expr)] = _apply(expr, [_evaluate(argument, values, done) for argument in expr.arguments])
    return done[id(expr)]


def _apply(node: Op, operands: list[Any]) -> Any:
    is_bool = node.dtype is dtypes.bool_
    if node.operator == "cast":
        result = operands[0] != 0 if is_bool else operands[0] * 1
    elif node.operator == "not":
        result = operands[0] == 0 if is_bool else ~operands[0]
    else:
        result = _OPERATORS[node.operator](*operands)
    if is_bool or (node.dtype in INDEX_TYPES and node.arguments[-1].dtype in INDEX_TYPES):
        return result
    return _wrapped(result, node.dtype)


def _wrapped(value: Any, dtype: DType) -> Any:
    low = limits(dtype).low
    # In Python's integers, since NumPy's int64 cannot hold every uint64.
    result = (np.asarray(value).astype(object) - low) % (1 << dtype.bits) + low
    return result.astype(np.int64) if np.ndim(result) and dtype is not dtypes.uint64 else result
