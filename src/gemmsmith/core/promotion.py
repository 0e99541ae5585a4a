"""Which types a product is computed and returned in."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.formula import Formula

_INTEGERS = tuple(dtypes.named(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u"))
_FLOAT8 = (dtypes.float8_e4m3fn, dtypes.float8_e5m2)
_REAL_PART = {dtypes.complex64: dtypes.float32, dtypes.complex128: dtypes.float64}
_UNSUPPORTED = (dtypes.bool_, dtypes.tfloat32)


class Types(NamedTuple):
    """See `Problem` for the first three."""

    product: DType
    accumulator: DType
    scalar: DType
    result: DType


def real_part(dtype: DType) -> DType:
    return _REAL_PART.get(dtype, dtype)


def stored_as(dtype: DType) -> DType:
    """The type of a kernel's parameter for such elements."""
    return dtypes.uint8 if dtype is dtypes.float8_e8m0fnu else dtype


def integer_range(dtype: DType) -> range:
    low = -(1 << dtype.bits - 1) if dtype.kind == "int" else 0
    return range(low, low + (1 << dtype.bits))


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of the real type `narrow` is also one of the real type `wide`."""
    if wide.is_integer and narrow.is_integer:
        outer, inner = integer_range(wide), integer_range(narrow)
        return outer.start <= inner.start and inner.stop <= outer.stop
    return wide is narrow or (wide.is_float and wide.itemsize > narrow.itemsize)


def promote(x: DType, y: DType) -> DType:
    """NumPy's promotion, with float32 as the common type of small types that do not hold each other."""
    if x.is_complex or y.is_complex:
        double = promote(real_part(x), real_part(y)) is dtypes.float64
        return dtypes.complex128 if double else dtypes.complex64
    wider: tuple[DType, ...] = (dtypes.float32,)
    if x.is_integer and y.is_integer:
        wider = _INTEGERS
    elif x in _FLOAT8 and y in _FLOAT8:
        wider = (dtypes.float16,)
    return next((dtype for dtype in (x, y, *wider) if holds(dtype, x) and holds(dtype, y)), dtypes.float64)


def resolve_types(
    a: DType, b: DType, terms: Mapping[str, DType], result: DType | None, function: Formula | None = None
) -> Types:
    """The types of `alpha * a @ b + beta * c`.

    `terms` has the type of `c` and of each scalar that was given, by name. A Python float counts as float64,
    and an integer scalar is left out, as it takes the type of whatever it scales. The epilogue's `function`
    may make a complex result real.
    """
    for name, dtype in {"a": a, "b": b, **terms, "the result": result}.items():
        if dtype is dtypes.float8_e8m0fnu:
            raise ArgumentTypeError(
                f"{name} is {dtype}, which has no sign and no zero: it is a type for scales"
            )
        if dtype in _UNSUPPORTED:
            raise ArgumentTypeError(f"{name} is {dtype}, which products do not take (a is {a}, b is {b})")
    product = promote(a, b)
    for name, dtype in terms.items():
        if dtype.is_complex and not product.is_complex:
            raise ArgumentTypeError(f"{name} is complex, but the product of a ({a}) and b ({b}) is real")

    narrow = a.itemsize == b.itemsize == 1
    if product.is_integer:
        accumulator = dtypes.int32 if narrow else product
        scalar = accumulator
        for dtype in terms.values():
            scalar = promote(scalar, dtype)
        if narrow and scalar.is_float:
            scalar = dtypes.float32
        default = dtypes.int32 if narrow and scalar.is_integer else scalar
    else:
        accumulator = scalar = product if product.itemsize >= 4 else dtypes.float32
        default = dtypes.float32 if narrow else product

    makes_real = scalar.is_complex and function is not None and function.makes_real
    result = result or (real_part(default) if makes_real else default)
    if scalar.is_complex and not (result.is_complex or makes_real):
        raise ArgumentTypeError(f"a ({a}) times b ({b}) is complex, so it cannot be stored as {result}")
    if result.is_integer and result.itemsize > 1 and not scalar.is_integer:
        raise ArgumentTypeError(
            f"a ({a}) times b ({b}) is finished in {scalar}, so it cannot be stored as {result}; "
            "among integers only int8 and uint8 take a floating result"
        )
    return Types(product, accumulator, scalar, result)
