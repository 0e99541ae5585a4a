"""Number formats and their roundings. bfloat16 and float8 values are held as their bits."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.simulator.lanes import Array

FLOAT8_FRACTION_BITS = {dtypes.float8_e4m3fn: 3, dtypes.float8_e5m2: 2}
_HELD_AS = {
    dtypes.bfloat16: "uint16",
    dtypes.float8_e4m3fn: "uint8",
    dtypes.float8_e5m2: "uint8",
    dtypes.tfloat32: "float32",
    dtypes.float16x2: "uint32",
    dtypes.bfloat16x2: "uint32",
}
_TF32_BITS = np.uint32(0xFFFFE000)


@cache
def storage(dtype: DType) -> np.dtype[Any]:
    if dtype.is_complex:
        raise SimulationError(f"{dtype} is not a machine type")
    return np.dtype(_HELD_AS.get(dtype, dtype.name))


def cast(values: Array, source: DType, target: DType) -> Array:
    if source.is_float:
        values = widen(values, source)
    if target is dtypes.bool_:
        return np.not_equal(values, 0)
    if target.is_integer and source.is_float:
        return _to_integer(values, storage(target))
    if target.is_integer or target in (dtypes.float32, dtypes.float64):
        return values.astype(storage(target))
    return _narrow(values if values.dtype == np.float32 else _to_odd_float32(values), target)


def widen(values: Array, dtype: DType) -> Array:
    """The same numbers as float32, or as they are if NumPy computes in their type."""
    if dtype is dtypes.bfloat16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    if dtype in FLOAT8_FRACTION_BITS:
        return _float8_values(dtype).take(values)
    return values.astype(np.float32) if dtype is dtypes.float16 else values


def multiplicand(values: Array, dtype: DType) -> Array:
    """What a tensor core reads from these bits, as float64."""
    if dtype is dtypes.tfloat32:
        values = values.view(np.uint32) & _TF32_BITS
    return widen(values.view(storage(dtype)), dtype).astype(np.float64)


def accumulate(products: Array, previous: Array | None, dtype: DType, bits: int = 24) -> Array:
    """One tensor-core instruction's result. A float32 sum keeps `bits` significant bits, cut toward zero."""
    total = products if previous is None else products + previous
    if dtype is dtypes.float32:
        return (total.view(np.int64) & -(1 << 53 - bits)).view(np.float64).astype(np.float32)
    return (total.astype(np.int64) if dtype.is_integer else total).astype(storage(dtype))


def flushed(values: Array) -> Array:
    """float32 values with subnormals as zeros of the same sign."""
    return values * ~(np.abs(values) < np.finfo(np.float32).smallest_normal)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return _fma64(a, b, c)
    product = np.multiply(a, b, dtype=np.float64)
    total = product + c
    result = total.astype(np.float32)
    # Rounding twice goes wrong only if the first rounding lands on a tie of the second.
    if np.count_nonzero((total.view(np.int64) & 0x0FFFFFFF == 0) & (result != total)):
        return _to_odd(*_two_sum(product, c.astype(np.float64))).astype(np.float32)
    return result


def sum_to_odd(a: Array, b: Array) -> Array:
    """A float64 that rounds to any narrower type as the exact sum would."""
    return _to_odd(*_two_sum(a, b))


def _fma64(a: Array, b: Array, c: Array) -> Array:
    """Exact unless a partial product overflows or underflows."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, error = _two_sum(product, c)
    correction = _to_odd(*_two_sum(error, lost))
    return np.where(np.isfinite(correction) & (correction != 0), total + correction, total)


def _halves(values: Array) -> tuple[Array, Array]:
    scaled = values * (2.0**27 + 1)
    high = scaled - (scaled - values)
    return high, values - high


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _to_odd(rounded: Array, error: Array) -> Array:
    """Rounds `rounded + error` to odd, so that a second, narrower rounding is as good as one."""
    bits = rounded.view(f"i{rounded.itemsize}")
    inexact = (error != 0) & np.isfinite(error)
    toward_zero = bits - (inexact & (np.signbit(error) != np.signbit(rounded)))
    return (toward_zero | inexact).view(rounded.dtype)


def _to_odd_float32(values: Array) -> Array:
    if values.dtype.kind in "iu" and values.itemsize == 8:
        sticky = (values >> 11 | (values & 0x7FF != 0)) << 11
        values = np.where(np.abs(values.astype(np.float64)) < 2.0**53, values, sticky)
    wide = values.astype(np.float64)
    rounded = wide.astype(np.float32)
    return _to_odd(rounded, wide - rounded)


def _narrow(values: Array, dtype: DType) -> Array:
    bits, nan = values.view(np.uint32), 0x7FFF
    if dtype is dtypes.bfloat16:
        result = ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype(np.uint16)
    elif dtype is dtypes.float16:
        result = values.astype(np.float16).view(np.uint16)
    elif dtype is dtypes.tfloat32:
        result, nan = (bits + 0x1000) & _TF32_BITS, 0x7FFFE000
    else:
        result, nan = _float8_magnitude(np.abs(values), dtype) | (bits >> 24 & 0x80).astype(np.uint8), 0x7F
    result[np.isnan(values)] = nan
    return result.view(storage(dtype))


@cache
def _float8_values(dtype: DType) -> Array:
    fraction_bits = FLOAT8_FRACTION_BITS[dtype]
    exponent, fraction = np.divmod(np.arange(128), 1 << fraction_bits)
    bias = (1 << 6 - fraction_bits) - 1
    values = ((exponent > 0) + fraction / (1 << fraction_bits)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype is dtypes.float8_e5m2:
        values[124:] = np.inf, np.nan, np.nan, np.nan
    values[127] = np.nan
    return np.concatenate([values, -values]).astype(np.float32)


@cache
def _float8_midpoints(dtype: DType) -> Array:
    positive = _float8_values(dtype)[:128]
    finite = positive[np.isfinite(positive)]
    return (finite[:-1] + finite[1:]) / 2


def _float8_magnitude(magnitudes: Array, dtype: DType) -> Array:
    midpoints = _float8_midpoints(dtype)
    down, up = midpoints.searchsorted(magnitudes, "left"), midpoints.searchsorted(magnitudes, "right")
    return np.where(down & 1, up, down).astype(np.uint8)


def _to_integer(values: Array, target: np.dtype[Any]) -> Array:
    limits = np.iinfo(target)
    wide = np.nan_to_num(values.astype(np.float64))
    too_large = wide >= float(limits.max)
    result = np.where(too_large, 0, np.maximum(wide, float(limits.min))).astype(target)
    result[too_large] = limits.max
    return result
