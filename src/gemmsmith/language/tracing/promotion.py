"""Reads the names of element types, and finds the type in which mixed operands meet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir.arith import Operand
from gemmsmith.ir.expr import Expr
from gemmsmith.ir.facts import limits
from gemmsmith.language.tracing.source import error

TYPES = {
    name: dtype
    for name, dtype in dtypes.BY_NAME.items()
    if not dtype.is_complex and dtype is not dtypes.float8_e8m0fnu
}
_ALIASES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "int": "int32",
    "bool_": "bool",
    "float8_e4m3": "float8_e4m3fn",
}
# The least and greatest magnitudes of the floating types whose range is far short of float32's.
NARROW_RANGES = {
    dtypes.float8_e4m3fn: (2.0**-9, 448.0),
    dtypes.float8_e5m2: (2.0**-16, 57344.0),
    dtypes.float16: (2.0**-24, 65504.0),
}


def resolve(dtype: object) -> DType:
    """The type that a string, or a type object of ours, NumPy's or PyTorch's, names."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    found = TYPES.get(_ALIASES.get(name, name))
    if found is None:
        raise error(
            f"{dtype!r} is not an element type of the tile language", f"use one of {', '.join(TYPES)}"
        )
    return found


def common_type(operands: Sequence[Operand]) -> DType:
    """A Python number takes the type of the other operands, unless that cannot hold it."""
    typed = [operand.dtype for operand in operands if isinstance(operand, Expr)]
    result = reduce(_wider, typed) if typed else dtypes.bool_
    for operand in operands:
        if not isinstance(operand, Expr) and not _holds(result, operand):
            result = _widened(result, operand)
    if not typed and not all(
        _holds(result, operand) for operand in operands if not isinstance(operand, Expr)
    ):
        raise error(f"no integer type can hold all of {list(operands)}", "convert them with T.cast")
    return result


def arithmetic_type(operands: Sequence[Operand]) -> DType:
    """As `common_type`, but bool counts as int32, and formats made only for storage as float32."""
    dtype = common_type(operands)
    if dtype is dtypes.tfloat32 or (dtype.is_float and dtype.itemsize == 1):
        return dtypes.float32
    return dtypes.int32 if dtype is dtypes.bool_ else dtype


def float_type(operands: Sequence[Operand]) -> DType:
    dtype = arithmetic_type(operands)
    return dtype if dtype.is_float else dtypes.float32


def _holds(dtype: DType, number: int | float) -> bool:
    if dtype in NARROW_RANGES and 0 < abs(number) < math.inf:
        least, greatest = NARROW_RANGES[dtype]
        return least <= abs(number) <= greatest
    if dtype.is_float or isinstance(number, bool):
        return True
    return isinstance(number, int) and dtype.is_integer and limits(dtype).low <= number <= limits(dtype).high


def _widened(dtype: DType, number: int | float) -> DType:
    if dtype.is_float or isinstance(number, float):
        return dtypes.float32
    for wider in (_wider(dtype, dtypes.int32), dtypes.int64, dtypes.uint64):
        if _holds(wider, number):
            return wider
    raise error(f"no integer type can hold {number}", "keep integers within 64 bits, or write it as a float")


def _wider(a: DType, b: DType) -> DType:
    if a is b:
        return a
    if a.is_float and b.is_float and a.itemsize == b.itemsize:
        return dtypes.float32
    return max(
        a, b, key=lambda dtype: (dtype.is_float, dtype.itemsize, dtype.is_integer, dtype.kind == "uint")
    )
