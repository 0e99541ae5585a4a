"""Where a derivative may be held in a type narrower than that of the sums."""

from __future__ import annotations

from typing import Any

from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.float8 import check_holds_gradient
from gemmsmith.call.call import Call, Lines, Options
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.promotion import Types, promote, real_part
from gemmsmith.epilogue.tracing import ACTIVATIONS


def carrier(types: Types, function: Formula | None = None, *, given: DType | None = None) -> DType:
    """The type of the derivative of `a @ b`, behind this epilogue and for a seed of the `given` type.

    16 bits keep the backward products on tensor cores. bfloat16 has the range of float32, but float16 has
    room only behind the named activations, whose slopes are near or below one.
    """
    wide = promote(types.product, types.result if types.scalar.is_complex else real_part(types.result))
    if wide.itemsize == 1 or types.product.is_integer:
        return types.scalar
    is_steep = wide is dtypes.float16 and function is not None and function not in ACTIVATIONS.values()
    would_round = wide.itemsize == 2 and given is not None and promote(wide, given) is not wide
    return types.scalar if is_steep or would_round else wide


def converted(ops: Algebra, x: Any, dtype: DType, checked: Lines | None = None) -> Any:
    """`x` in another real type. This is a product with K = 0, so a graph keeps the check of its range."""
    for each in (dtype, ops.dtype(x)):
        check_holds_gradient(each)
    shape = tuple(x.shape)
    a, b = (ops.ones(each, dtypes.float32, x) for each in ((*shape[:-1], 0), (0, *shape[-1:])))
    return ops.product(
        Call("matmul", {"a": a, "b": b, "c": x}, {}, Options("native", checked=checked), None, dtype)
    )
