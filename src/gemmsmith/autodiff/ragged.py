"""Takes the terms of `ragged_matmul` from its groups to its rows, and their gradients back."""

from __future__ import annotations

from typing import Any

from gemmsmith.autodiff.algebra import Algebra, result_shape
from gemmsmith.call.call import Call, Shape, is_number
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType

# A float32 chain of this many rows loses less than rounding its sum to 16 bits does.
_SHORT = 1 << 15


def in_groups(ops: Algebra, call: Call, x: Any, name: str = "c", dtype: DType | None = None) -> Any:
    """`x`, read as a `c` or a bias, with zeros in the rows that are in no group."""
    if call.kind != "ragged_matmul":
        return x
    (rows, columns), ends, dtype = result_shape(call), call.terms["ends"], dtype or ops.dtype(x)
    a, b = (ops.ones(shape, dtype, ends) for shape in ((rows, 0), (*ends.shape, 0, columns)))
    return ops.product(_helper("ragged_matmul", call, dtype).with_terms({"a": a, "b": b, name: x}))


def for_each_row(ops: Algebra, call: Call, name: str, x: Any, dtype: DType) -> Any:
    """`x`, which is like that term, as each row has it. Rows in no group get zeros, in place of any NaN."""
    if is_number(x) or call.kind != "ragged_matmul":
        return x
    if ops.dtype(x) is dtypes.float8_e8m0fnu:
        # No product takes it as an addend.
        x = ops.elementwise(lambda scale: scale, x, dtype=dtypes.float32)
    return in_groups(ops, call, x, "bias" if _is_for_each_group(call, name) else "c", dtype)


def for_each_group(ops: Algebra, call: Call, name: str, rows: Any, dtype: DType) -> Any:
    """The adjoint of `for_each_row`, but for the sums that broadcasting calls for."""
    if not _is_for_each_group(call, name):
        return rows
    # A symbolic size is not compared, which would tie a graph to the outcome.
    is_short = isinstance(rows.shape[0], int) and rows.shape[0] <= _SHORT
    is_narrow = ops.dtype(call.terms[name]).itemsize == ops.dtype(rows).itemsize == 2
    # A product with int32 is summed in float64, even for a framework that has no such arrays.
    ones = ops.ones((rows.shape[0], 1), ops.dtype(rows) if is_short and is_narrow else dtypes.int32, rows)
    sums = ops.product(_helper("ragged_outer", call, dtype).with_terms({"a": ones, "b": rows}))
    return ops.reshape(sums, (sums.shape[0], sums.shape[2]))


def _is_for_each_group(call: Call, name: str) -> bool:
    shape: Shape = getattr(call.terms[name], "shape", ())
    return call.kind == "ragged_matmul" and name in ("bias", "scale_b") and len(shape) == 2 and shape[0] != 1


def _helper(kind: str, call: Call, dtype: DType) -> Call:
    """It moves or adds up rows, which is no reason to round them to float8."""
    mode = "full" if call.options.precision == "float8" else call.options.precision
    options = call.options._replace(impl=None, precision=mode)
    return Call(kind, {"ends": call.terms["ends"]}, {}, options, None, dtype)
