"""How far a result may lie from the exact one, whichever path computes it. docs/bounds.md derives it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.storage import to_host
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.structured.values import written_out
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.precision import Mode
from gemmsmith.core.problem import SCALE_BLOCK, Problem
from gemmsmith.core.promotion import integer_range, real_part
from gemmsmith.core.view import View
from gemmsmith.products.request import Request

Array = NDArray[Any]

# Covers products of errors, and the roundings in computing the bound itself.
_MARGIN = 1 + 2.0**-6
# The relative error of each input. Not every tensor core rounds to TF32: some truncate.
_INPUT_ERROR: dict[Mode, float] = {"tf32x3": 2.0**-21, "tf32": 2.0**-10, "bf16": 2.0**-8}
# Until they move to float32, float8 products are cut 13 bits below the largest one, or below the sum so far.
# That sum is itself cut twice for every 16 terms at most.
_FLOAT8_UNIT, _FLOAT8_RESTARTS = 2.0**-13, 2 * SCALE_BLOCK // 16


class Format(NamedTuple):
    """The limits of a type, or of each part of a complex one. An integer type rounds nothing."""

    bits: int
    # The largest relative error of a rounding, and the spacing of the numbers nearest to zero.
    unit: float
    spacing: float
    smallest_normal: float
    lowest: float
    highest: float


def format_of(dtype: DType) -> Format:
    if dtype.is_integer:
        return Format(dtype.bits, 0.0, 0.0, 1.0, integer_range(dtype)[0], integer_range(dtype)[-1])
    import ml_dtypes

    info = ml_dtypes.finfo(numpy_dtype(real_part(dtype)))  # type: ignore[no-untyped-call, unused-ignore]
    limits = (info.smallest_subnormal, info.smallest_normal, info.min, info.max)
    return Format(int(info.nmant) + 1, float(info.eps) / 2, *map(float, limits))


def widened(values: Any) -> Array:
    return np.array(values, np.complex128 if np.iscomplexobj(values) else np.float64)


def values_of(view: View) -> Array:
    return written_out(widened(to_host(view)), view.structure)


def of_request(request: Request, problem: Problem) -> Array:
    """It broadcasts to the result's shape."""
    a, b = values_of(request.a), values_of(request.b)
    alpha, beta = (
        values_of(x) if isinstance(x, View) else 1 if x is None else x for x in (request.alpha, request.beta)
    )
    estimate = given(np.zeros(()))
    if problem.k and alpha != 0:
        estimate = scaled(_scaled_product(request, problem, a, b), alpha, problem)
    if request.c is not None and beta != 0:
        addend = converted(given(values_of(request.c)), request.c.dtype, problem.scalar_type)
        estimate = added(estimate, scaled(addend, beta, problem), problem)
    if (bias := request.extras.get("bias")) is not None:
        source = (
            bias.dtype
            if isinstance(bias, View)
            else problem.scalar_type
            if isinstance(bias, int)
            else dtypes.float64
        )
        estimate = added(estimate, converted(given(_extra(bias)), source, problem.scalar_type), problem)
    error = converted(estimate, problem.scalar_type, problem.out.dtype).error
    return np.asarray(np.nan_to_num(_MARGIN * error, nan=np.inf, posinf=np.inf))


class Estimate(NamedTuple):
    """A value on the way to the result, and a bound on its error."""

    value: Array
    error: Array
    # The sum of the magnitudes of its terms.
    size: Array


def _extra(value: Any) -> Array:
    return values_of(value) if isinstance(value, View) else widened(value)


def _scaled_product(request: Request, problem: Problem, a: Array, b: Array) -> Estimate:
    """`(scale_a * a) @ (scale_b * b)` in the scalar type."""
    left, right = np.atleast_2d(a), b if b.ndim > 1 else b[:, None]
    (m, k), n = left.shape[-2:], right.shape[-1]
    length = SCALE_BLOCK if problem.block_scales else k

    def stretch(start: int) -> Estimate:
        term = product(problem, left[..., start : start + length], right[..., start : start + length, :])
        term = converted(term, problem.accumulator, problem.scalar_type)
        for scale in problem.block_scales:
            values, block = _extra(request.extras[scale.name]), [start // length]
            lines = np.arange(m if scale.side == "a" else n) // scale.span
            rows, columns = (lines, block) if scale.side == "a" else (block, lines)
            term = scaled(term, values.take(rows, -2).take(columns, -1), problem)
        return term

    total = stretch(0)
    for start in range(length, k, length):
        total = added(total, stretch(start), problem)
    for extra in problem.extras:
        if extra.role == "scale":
            total = scaled(total, _extra(request.extras[extra.name]), problem)
    vectors = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return Estimate(*(part.squeeze(vectors) for part in total))


def product(problem: Problem, a: Array, b: Array) -> Estimate:
    """`a @ b` in the accumulator."""
    limits, value, size = format_of(problem.accumulator), a @ b, np.abs(a) @ np.abs(b)
    if problem.accumulator.is_integer:
        return Estimate(value, _infinite_outside(value, 0, limits), size)
    # Each part of a complex product is a real sum of twice as many terms.
    terms, parts = (2 * a.shape[-1], math.sqrt(2)) if problem.product.is_complex else (a.shape[-1], 1.0)
    input_error = _INPUT_ERROR.get(problem.precision, 0.0)
    relative, weight = terms * limits.unit, size
    if input_error or real_part(problem.product).itemsize < 4:
        # Tensor cores truncate, and treat a subnormal input as if it were of the smallest normal size.
        relative = (
            math.expm1((2 * terms + 4) * limits.unit) * (1 + input_error) ** 2 + (1 + input_error) ** 2 - 1
        )
        weight = _as_tensor_cores_see(a, problem) @ _as_tensor_cores_see(b, problem)
    if problem.a.dtype.itemsize == problem.b.dtype.itemsize == 1 and problem.product.itemsize <= 2:
        relative += (min(terms, SCALE_BLOCK) + _FLOAT8_RESTARTS) * _FLOAT8_UNIT
        weight = _at_least_normal(a, problem.a.dtype) @ _at_least_normal(b, problem.b.dtype)
    underflow = np.minimum(2 * terms * limits.spacing, size)
    error = parts * (relative * weight + underflow)
    return Estimate(value, error + _infinite_outside(size, error, limits), size)


def _at_least_normal(values: Array, dtype: DType) -> Array:
    return np.where(values == 0, 0, np.maximum(np.abs(values), format_of(dtype).smallest_normal))


def _as_tensor_cores_see(values: Array, problem: Problem) -> Array:
    limits, sizes = format_of(problem.product), _at_least_normal(values, problem.product)
    if problem.precision in ("tf32", "bf16"):
        return sizes + _infinite_outside(sizes, _INPUT_ERROR[problem.precision] * sizes, limits)
    return sizes


def scaled(estimate: Estimate, factor: Any, problem: Problem) -> Estimate:
    """Two roundings: of the factor to the scalar type, and of the product."""
    if np.all(factor == 1):
        return estimate
    limits, magnitude = format_of(problem.scalar_type), np.abs(factor)
    roundings = 2 * (2 if problem.scalar_type.is_complex else 1)
    reach = estimate.size + estimate.error
    error = magnitude * (estimate.error + roundings * limits.unit * reach) + limits.spacing * (
        reach + roundings
    )
    size = magnitude * estimate.size
    return Estimate(factor * estimate.value, error + _infinite_outside(size, error, limits), size)


def added(estimate: Estimate, addend: Estimate, problem: Problem) -> Estimate:
    """BLAS may start its sum from the addend, which then takes part in every rounding."""
    limits, parts = format_of(problem.scalar_type), 2 * math.sqrt(2) if problem.scalar_type.is_complex else 1
    size = estimate.size + addend.size
    error = estimate.error + addend.error + parts * limits.unit * (size + problem.k * addend.size)
    return Estimate(estimate.value + addend.value, error + _infinite_outside(size, error, limits), size)


def given(values: Array) -> Estimate:
    return Estimate(values, np.zeros(values.shape), np.abs(values))


def converted(estimate: Estimate, source: DType, target: DType) -> Estimate:
    """Rounded to nearest. An 8-bit type saturates, and a wider one overflows."""
    old, new = format_of(source), format_of(target)
    value, error = estimate.value, estimate.error
    if real_part(source) is real_part(target) or (target.is_float and new.bits >= old.bits):
        return estimate
    rounding = new.unit * (np.abs(value) + error) + (
        0.5 * source.is_float if target.is_integer else new.spacing
    )
    if target.itemsize == 1:
        excess = np.abs(value - np.clip(value, new.lowest, new.highest))
        return estimate._replace(error=error + rounding + excess)
    return estimate._replace(error=error + rounding + _infinite_outside(value, error, new))


def _infinite_outside(value: Array, error: Any, limits: Format) -> Array:
    """Zero where `value` is sure to be in range."""
    value = np.abs(value) if np.iscomplexobj(value) else value
    return np.where((limits.lowest <= value - error) & (value + error <= limits.highest), 0.0, np.inf)
