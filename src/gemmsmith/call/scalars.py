"""`alpha` and `beta`: numbers on the host, or 0-d arrays that only the device reads."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.registry import adopt
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.problem import ScalarKind
from gemmsmith.core.promotion import integer_range, real_part
from gemmsmith.core.view import CPU, View

Number = int | float | complex

_CONCRETE: dict[type, Callable[[Any], Number]] = {
    numbers.Integral: int,
    numbers.Real: float,
    numbers.Complex: complex,
}
# The least number that rounds to infinity in float32.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


def adopt_scalar(
    scalar: Any, name: str, host_is_device: bool, stream: int | None
) -> tuple[Any, Number | View]:
    """Something that can be probed, and the number or its view. An array on the host is read now."""
    if isinstance(scalar, np.generic):
        scalar = scalar.item()
    for abstract, concrete in _CONCRETE.items():
        if isinstance(scalar, abstract):
            number = concrete(scalar)
            return number, number
    if isinstance(scalar, Marked) or not (hasattr(scalar, "shape") or hasattr(scalar, "__dlpack__")):
        raise ArgumentTypeError(f"{name} must be a number or a 0-d array, not {type(scalar).__name__}")
    _, array, view = adopt(scalar, name, stream)
    if view.shape:
        raise ArgumentError(f"{name} must be a number or a 0-d array, but its shape is {view.shape}")
    if view.device == CPU and not host_is_device:
        return adopt_scalar(host_array(view)[()], name, host_is_device, stream)
    return array, view


def promoting_type(scalar: Number | View | None) -> DType | None:
    """How a scalar counts in `resolve_types`: by its kind alone, and an integer not at all."""
    if isinstance(scalar, View):
        return {"float": dtypes.float64, "complex": dtypes.complex128}.get(scalar.dtype.kind)
    return {float: dtypes.float64, complex: dtypes.complex128}.get(type(scalar))


def kind_of(scalar: Number | View, negated: bool) -> ScalarKind:
    if isinstance(scalar, View):
        return "device"
    if scalar == 0:
        return "zero"
    return "one" if scalar == 1 and not negated else "host"


def converter(
    name: str, dtype: DType, negated: bool = False, conjugated: bool = False
) -> Callable[[Any], Number]:
    """Turns a host number into the int, float or complex that a plan takes, or refuses one that overflows."""

    def too_large(number: Number) -> ArgumentError:
        return ArgumentError(f"{name}={number} is beyond the range of {dtype}, in which it is applied")

    def to_integer(number: int) -> int:
        if abs(number) >> dtype.bits:
            raise too_large(number)
        low = integer_range(dtype).start
        return ((-number if negated else number) - low) % (1 << dtype.bits) + low

    limit = _FLOAT32_OVERFLOW if real_part(dtype) is dtypes.float32 else 2**1024 - 2**970

    def to_float(number: float) -> float:
        if limit <= abs(number) < math.inf:
            raise too_large(number)
        return float(-number if negated else number)

    def to_complex(number: complex) -> complex:
        return complex(to_float(number.real), to_float(-number.imag if conjugated else number.imag))

    return to_integer if dtype.is_integer else to_complex if dtype.is_complex else to_float
