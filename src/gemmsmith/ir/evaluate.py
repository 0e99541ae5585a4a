"""The host's evaluator of expressions: on numbers for a launch, on arrays to enumerate a layout."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.ir.arith import INTEGER_OPERATORS
from gemmsmith.ir.expr import COMPARISONS, DIVISIONS, STORAGE_TYPES, Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, limits, wrapped

if TYPE_CHECKING:
    from numpy.typing import NDArray

_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **INTEGER_OPERATORS,
    "select": lambda condition, then, otherwise: then if condition else otherwise,
    "cast": int,
    "not": operator.invert,
}
_ON_ARRAYS: dict[str, Callable[..., Any]] = {
    **_ON_NUMBERS,
    "min": np.minimum,
    "max": np.maximum,
    "ceildiv": lambda a, b: a // b + (a % b != 0),
    "shl": np.left_shift,
    "shr": np.right_shift,
    "select": np.where,
    "cast": np.asarray,
}
# Those that give the same bits on the host as on a GPU.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: _ON_NUMBERS[name] for name in ("add", "sub", "mul", "neg", "abs", "select", *COMPARISONS)},
    "div": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "floor": np.floor,
    "ceil": np.ceil,
    "sqrt": np.sqrt,
    "cast": lambda value: value,
}


def can_evaluate(expr: Expr, known: Container[Var]) -> bool:
    """Whether `expr` needs only integer arithmetic, and values for `known`."""
    return all(
        not node.dtype.is_float
        and (
            isinstance(node, Const)
            or (isinstance(node, Var) and node in known)
            or (isinstance(node, Op) and node.operator in _ON_NUMBERS)
        )
        for node in expr.walk()
    )


def can_launch(expr: Expr) -> bool:
    """Whether a launch can work out this size from its parameters."""
    return all(
        node.dtype not in STORAGE_TYPES
        and (
            isinstance(node, Const | Var)
            or (isinstance(node, Op) and node.operator in (_ON_FLOATS if _has_floats(node) else _ON_NUMBERS))
        )
        for node in expr.walk()
    )


def evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    """The value of an expression that `can_launch`. int32 and int64 never overflow, and other types wrap."""
    return _evaluate(expr, values, {})


def tabulate(expr: Expr, values: Mapping[Var, Any]) -> NDArray[Any] | None:
    """What a GPU gets for each entry of `values`, where every type wraps. None unless `can_evaluate`."""
    if not can_evaluate(expr, values):
        return None
    done: dict[int, NDArray[Any]] = {}

    def run(node: Expr) -> NDArray[Any]:
        if id(node) not in done:
            if isinstance(node, Op):
                result = _ON_ARRAYS[node.operator](*map(run, node.arguments))
            elif isinstance(node, Const) and node.dtype.is_integer:
                result = wrapped(int(node.value), node.dtype)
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
        operands = [_evaluate(argument, values, done) for argument in expr.arguments]
        done[id(expr)] = (_apply_to_floats if _has_floats(expr) else _apply)(expr, operands)
    return done[id(expr)]


def _has_floats(node: Op) -> bool:
    return node.dtype.is_float or node.arguments[-1].dtype.is_float


def _apply_to_floats(node: Op, operands: list[Any]) -> Any:
    with np.errstate(all="ignore"):
        typed = (np.array(x, each.dtype.name) for x, each in zip(operands, node.arguments, strict=True))
        result = _ON_FLOATS[node.operator](*typed)
        if not node.dtype.is_integer:
            return result.astype(node.dtype.name).item()
    low, high, _ = limits(node.dtype)
    return 0 if np.isnan(result) else int(min(max(result.item(), low), high))


def _apply(node: Op, operands: list[Any]) -> int:
    if node.operator in DIVISIONS and not operands[1]:
        raise ZeroDivisionError("integer division by zero")
    result: int = _ON_NUMBERS[node.operator](*map(int, operands))
    if node.dtype is dtypes.bool_:
        return not operands[0] if node.operator == "not" else bool(result)
    if node.dtype in INDEX_TYPES and node.arguments[-1].dtype in INDEX_TYPES:
        return result
    return wrapped(result, node.dtype)
