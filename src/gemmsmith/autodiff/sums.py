"""`gs.sum` and its derivative."""

from __future__ import annotations

from typing import Any

from gemmsmith.autodiff.algebra import Algebra, sum_type
from gemmsmith.autodiff.narrowing import converted
from gemmsmith.call.epilogue import check_function
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.promotion import Types, holds, resolve_types
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.ops import where


def _types(ops: Algebra, x: Any, function: Formula | None) -> Types:
    if ops.dtype(x) is dtypes.bool_:
        raise ArgumentTypeError("gs.sum takes numbers, not bool: convert x to an integer type")
    types = resolve_types(
        ops.dtype(x), ops.dtype(x), {} if function is None else {"fn": dtypes.float64}, None, function
    )
    check_function(function, types.scalar)
    return types


def summed(ops: Algebra, x: Any, function: Formula | None) -> Any:
    types = _types(ops, x, function)
    if ops.dtype(x).is_float and ops.dtype(x).itemsize == 1:
        # Unlike a framework's own conversion, this one checks the range of its gradient.
        x = converted(ops, x, dtypes.float32)
    terms = x if function is None else ops.elementwise(function, x, dtype=types.scalar)
    if not types.result.is_integer:
        return ops.sum_to(terms, (), types.result)
    widest = ops.nearest(sum_type(ops.dtype(x)))
    return ops.sum_to(terms, (), widest if holds(widest, ops.dtype(x)) else ops.dtype(x))


def sum_gradient(ops: Algebra, x: Any, function: Formula | None, seed: Any) -> Any:
    if function is None:
        gradient = ops.broadcast(seed, tuple(x.shape))
    else:
        scalar = _types(ops, x, function).scalar
        slope = as_function(derivatives.pullback(function, 0, is_complex=scalar.is_complex))

        def masked(value: Any, change: Any) -> Any:
            """A sum that nothing depends on passes nothing on, even where its slope is infinite."""
            return where(change == 0, 0, slope(value, change))

        gradient = ops.elementwise(slope if scalar.is_complex else masked, x, seed, dtype=scalar)
    return converted(ops, gradient, ops.dtype(x), "all") if ops.dtype(x).itemsize == 1 else gradient
