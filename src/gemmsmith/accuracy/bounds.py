"""How far a result may lie from the exact one, whichever path computes it. docs/precision.md derives it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.accuracy.reference import Array, Matrices, Panel, Product, widened
from gemmsmith.arrays.storage import to_host
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.quantized import float8
from gemmsmith.backends.quantized.expansion import multiplies_codes
from gemmsmith.backends.quantized.operands import matrix_of
from gemmsmith.call.call import Call
from gemmsmith.call.epilogue import inputs_of
from gemmsmith.call.scalars import Number, promoting_type
from gemmsmith.call.shapes import broadcast, factors
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.normalise import Input
from gemmsmith.core.precision import Mode
from gemmsmith.core.problem import BLOCK_SCALE_ROLES, SCALE_BLOCK, Operand, Problem
from gemmsmith.core.promotion import integer_range, real_part
from gemmsmith.core.view import View
from gemmsmith.quantization import packing

# Covers products of errors, and the roundings in computing the bound itself.
_MARGIN = 1 + 2.0**-6
# The relative error of each input. Not every tensor core rounds to TF32: some truncate.
_INPUT_ERROR: dict[Mode, float] = {"tf32x3": 2.0**-21, "tf32": 2.0**-10, "bf16": 2.0**-8}
# Until they move to float32, float8 products are cut 13 bits below the largest one, or below the sum so far.
# That sum is itself cut twice for every 16 terms at most.
_FLOAT8_UNIT, _FLOAT8_RESTARTS = 2.0**-13, 2 * SCALE_BLOCK // 16
# Of a line's largest block scale, what still counts when the least sum of bytes, 2**-32, is taken by 2**-63.
_LEAST_SHARE_OF_BLOCKS = 2.0**-54


class Format(NamedTuple):
    """The limits of a type, or of each part of a complex one. An integer type rounds nothing."""

    bits: int
    # The largest relative error of a rounding, and the spacing of the numbers nearest to zero.
    unit: float
    spacing: float
    smallest_normal: float
    lowest: float
    highest: float


@functools.cache
def format_of(dtype: DType) -> Format:
    if dtype.is_integer:
        return Format(dtype.bits, 0.0, 0.0, 1.0, integer_range(dtype)[0], integer_range(dtype)[-1])
    import ml_dtypes

    info = ml_dtypes.finfo(numpy_dtype(real_part(dtype)))  # type: ignore[no-untyped-call, unused-ignore]
    limits = (info.smallest_subnormal, info.smallest_normal, info.min, info.max)
    return Format(int(info.nmant) + 1, float(info.eps) / 2, *map(float, limits))


def of_call(call: Call, problem: Problem) -> Array:
    """It has the result's shape."""
    terms = _Terms(call, problem)
    bound = np.empty(terms.product.shape)
    for panel in terms.product.panels():
        error = converted(terms.total(panel), problem.scalar_type, problem.out.dtype).error
        bound[panel] = np.nan_to_num(_MARGIN * error, nan=np.inf, posinf=np.inf)
    return bound.reshape(factors(call.terms["a"], call.terms["b"]).result_shape)


class Estimate(NamedTuple):
    """A value on the way to the result, and a bound on its error."""

    value: Array
    error: Array
    # The sum of the magnitudes of its terms.
    size: Array


class _Terms:
    """The terms of a call, on the host."""

    def __init__(self, call: Call, problem: Problem) -> None:
        terms, pair = call.terms, factors(call.terms["a"], call.terms["b"])
        self._terms, self._problem, self.product = terms, problem, Product(pair)
        is_float8 = multiplies_codes(problem) and problem.a.type_name != "int8"
        self._float8_sizes = Product(pair, _normal_code_sizes) if is_float8 else None
        has_blocks = multiplies_codes(problem) and all(matrix_of(x).group for x in (problem.a, problem.b))
        self._scales = Product(pair, lambda format: np.ones(256, np.float32)) if has_blocks else None
        self._alpha, self._beta = _number(terms.get("alpha")), _number(terms.get("beta"))
        self._inputs = list(
            inputs_of(call._replace(function=None).epilogue_inputs, pair, problem.scalar_type)
        )
        self._arrays = {each.name: Matrices(each.view) for each in self._inputs if each.view is not None}
        if "c" in terms and (c := broadcast(terms["c"], pair.result_shape)) is not None:
            self._arrays["c"] = Matrices(pair.as_matrices(c))

    def total(self, panel: Panel) -> Estimate:
        """In the scalar type."""
        terms, problem, scalar = self._terms, self._problem, self._problem.scalar_type
        estimate = given(np.zeros(()))
        if problem.k and self._alpha != 0:
            estimate = scaled(self._scaled_product(panel), [self._alpha], problem)
        if "c" in terms and self._beta != 0:
            addend = converted(given(self._read("c", panel)), terms["c"].dtype, scalar)
            estimate = added(estimate, scaled(addend, [self._beta], problem), problem)
        if (bias := terms.get("bias")) is not None:
            source = bias.dtype if isinstance(bias, View) else promoting_type(bias) or scalar
            estimate = added(estimate, converted(given(self._read("bias", panel)), source, scalar), problem)
        return estimate

    def _read(self, name: str, panel: Panel) -> Array:
        return self._arrays[name].piece(panel) if name in self._arrays else widened(self._terms[name])

    def _scaled_product(self, panel: Panel) -> Estimate:
        """`(scale_a * a) @ (scale_b * b)`. The scales act as one, so only the end has to be in range."""
        problem, blocks = self._problem, [each for each in self._inputs if each.role in BLOCK_SCALE_ROLES]
        length, limits = SCALE_BLOCK if blocks else self.product.terms, format_of(problem.scalar_type)
        of_lines = [self._read(each.name, panel) for each in self._inputs if each.role == "scale"]
        of_blocks = [self._block_scales(each, panel) for each in blocks]
        # Two scales each meet the sum first as a fraction of their line's largest, which may underflow.
        largest = [abs(x).max(0) for x in of_blocks] + [abs(x) for x in of_lines]
        growth = math.prod(4 * np.maximum(x, limits.smallest_normal) for x in largest)
        has_bytes = 1 in (problem.a.dtype.itemsize, problem.b.dtype.itemsize)
        share = 0 if not blocks else _LEAST_SHARE_OF_BLOCKS if has_bytes else limits.spacing

        def stretch(start: int) -> Estimate:
            sums = converted(self._sums(panel, start, length), problem.accumulator, problem.scalar_type)
            term = scaled(sums, [x[start // length] for x in of_blocks] + of_lines, problem)
            lost = (2 * limits.spacing + share * sums.size) * growth
            if len(blocks) == 2:
                both = np.multiply(*(x[start // length] for x in of_blocks))
                lost = lost + limits.spacing * sums.size + _infinite_outside(both, 0, limits)
            return term._replace(error=term.error + (lost if len(largest) > 1 else 0))

        return functools.reduce(
            lambda x, y: added(x, y, problem), map(stretch, range(0, self.product.terms, length))
        )

    def _block_scales(self, scale: Input, panel: Panel) -> Array:
        """For each block of K, scales that broadcast to the panel."""
        axis = -2 if scale.role == "a_scales" else -1
        lines = np.arange(*panel[axis].indices(self.product.shape[axis])) // scale.span
        values = self._read(scale.name, (*panel[:-2], lines, slice(None)))
        return np.expand_dims(np.moveaxis(values, -1, 0), -3 - axis)

    def _sums(self, panel: Panel, start: int, length: int) -> Estimate:
        """That stretch of `a @ b`, in the accumulator."""
        problem, limits = self._problem, format_of(self._problem.accumulator)
        if problem.precision == "float8":
            return self._rounded_sums(panel, start, length)
        if problem.is_quantized:
            return self._quantized_sums(panel, start, length)
        input_error = _INPUT_ERROR.get(problem.precision, 0.0)
        # Tensor cores truncate, and treat a subnormal input as if it were of the smallest normal size.
        truncates = not problem.product.is_integer and (
            input_error or real_part(problem.product).itemsize < 4
        )
        is_float8 = (
            truncates
            and problem.a.dtype.itemsize == problem.b.dtype.itemsize == 1
            and problem.product.itemsize <= 2
        )
        value, size, weight = (np.zeros(()),) * 3
        for stretch in self.product.stretches(start, length):
            a, b = self.product.pieces(panel, stretch)
            value, size = value + a @ b, size + np.abs(a) @ np.abs(b)
            if is_float8:
                left = _at_least_normal(a, self._terms["a"].dtype)
                weight = weight + left @ _at_least_normal(b, self._terms["b"].dtype)
            elif truncates:
                weight = weight + _as_tensor_cores_see(a, problem) @ _as_tensor_cores_see(b, problem)
        value, size, weight = map(self.product.shaped, (value, size, weight if truncates else size))
        if problem.accumulator.is_integer:
            return Estimate(value, _infinite_outside(value, 0, limits), size)
        # Each part of a complex product is a real sum of twice as many terms.
        count = min(length, self.product.terms - start)
        terms, parts = (2 * count, math.sqrt(2)) if problem.product.is_complex else (count, 1.0)
        relative = terms * limits.unit
        if truncates:
            grown = (1 + input_error) ** 2
            relative = math.expm1((2 * terms + 4) * limits.unit) * grown + grown - 1
        if is_float8:
            relative += _float8_cut(terms)
        underflow = np.minimum(2 * terms * limits.spacing, size)
        error = parts * (relative * weight + underflow)
        return Estimate(value, error + _infinite_outside(size, error, limits), size)

    def _rounded_sums(self, panel: Panel, start: int, length: int) -> Estimate:
        """Under "float8". Every other arithmetic that the mode permits errs less."""
        problem, limits = self._problem, format_of(self._problem.accumulator)
        rows, columns = (np.zeros(()),) * 2
        for stretch in self.product.stretches():
            a, b = map(np.abs, self.product.pieces(panel, stretch))
            rows = np.maximum(rows, a.max(-1, keepdims=True, initial=0))
            columns = np.maximum(columns, b.max(-2, keepdims=True, initial=0))

        def rounding(sizes: Array, operand: Operand) -> tuple[Array, Array]:
            # No scale is larger than this. That of a block is at most its line's.
            wanted = 2 * (rows if operand.role == "a" else columns) / format_of(float8.CODE_TYPE).highest
            return _rounding_to_float8(sizes, np.maximum(wanted, float8.LEAST_SCALE), operand, problem)

        (value, moved, size), weight = self._sums_of_inexact(panel, start, length, rounding)
        terms = min(length, self.product.terms - start)
        relative = math.expm1((2 * terms + 16) * limits.unit) + _float8_cut(terms)
        error = moved + relative * weight + 2 * (terms + 1) * limits.spacing * (size > 0)
        return Estimate(value, error + _infinite_outside(size, error, limits), size)

    def _quantized_sums(self, panel: Panel, start: int, length: int) -> Estimate:
        """The exact factors are the codes' float32 values, which a path may round to the product's type."""
        problem, limits = self._problem, format_of(self._problem.accumulator)

        def decoding(sizes: Array, operand: Operand) -> tuple[Array, Array]:
            error = _decoding_error(sizes, operand, problem)
            return error, _as_tensor_cores_see(sizes + error, problem)

        (value, moved, size), weight = self._sums_of_inexact(panel, start, length, decoding)
        terms = min(length, self.product.terms - start) * (3 if problem.product.is_complex else 1)
        grown = (1 + _INPUT_ERROR.get(problem.precision, 0.0)) ** 2
        # Sums are truncated, and some paths scale those of each group.
        relative = math.expm1((2 * terms + 16) * limits.unit) * grown + grown - 1
        error = moved + relative * weight + np.minimum(2 * terms * limits.spacing, size)
        for stretch in self.product.stretches(start, length):
            error = error + self._lost_on_codes(panel, stretch)
        return Estimate(value, error + _infinite_outside(size, error, limits), size)

    def _sums_of_inexact(
        self, panel: Panel, start: int, length: int, inexact: Callable[[Array, Operand], tuple[Array, Array]]
    ) -> tuple[Estimate, Array]:
        """The sums with what the factors' errors add, and the terms' weight as tensor cores align them.

        From the sizes of a factor's elements, `inexact` gives their errors and their aligned sizes.
        """
        value, size, moved, weight = (np.zeros(()),) * 4
        for stretch in self.product.stretches(start, length):
            a, b = self.product.pieces(panel, stretch)
            x, y = np.abs(a), np.abs(b)
            (x_error, left), (y_error, right) = inexact(x, self._problem.a), inexact(y, self._problem.b)
            value, size, weight = value + a @ b, size + x @ y, weight + left @ right
            moved = moved + x_error @ (y + y_error) + x @ y_error
        return Estimate(*map(self.product.shaped, (value, moved, size))), self.product.shaped(weight)

    def _lost_on_codes(self, panel: Panel, stretch: slice) -> Any:
        """The further error of a path that sums the codes' products, and scales those sums."""
        problem, limits = self._problem, format_of(self._problem.accumulator)
        a, b = problem.a.quantization, problem.b.quantization
        if not (a and b):
            if problem.product is not dtypes.bfloat16:
                return 0
            # Only these activations can overflow such a sum. A zero point at most doubles a code.
            sizes, matrix = (
                np.abs(self.product.pieces(panel, stretch)[1 if a else 0]),
                a or matrix_of(problem.b),
            )
            reach = self.product.terms * sizes.max(-2 if a else -1, keepdims=True)
            return self.product.shaped(_infinite_outside(2 * matrix.kind.largest * reach, 0, limits))
        lost: Any = 0
        if self._float8_sizes is not None:
            lost = _float8_cut(self.product.terms) * np.matmul(
                *map(abs, self._float8_sizes.pieces(panel, stretch))
            )
        if self._scales is not None:
            # Tensor cores' sums meet the product of two block scales, which may leave float32's range.
            scales = np.matmul(*map(abs, self._scales.pieces(panel, stretch)))
            codes = (stretch.stop - stretch.start) * a.kind.largest * b.kind.largest
            lost = lost + limits.spacing * codes + _infinite_outside(scales, 0, limits)
        return lost


def _float8_cut(terms: int) -> float:
    """The relative error of the tensor cores' short sums."""
    return (min(terms, SCALE_BLOCK) + _FLOAT8_RESTARTS) * _FLOAT8_UNIT


def _rounding_to_float8(
    sizes: Array, scale: Array, operand: Operand, problem: Problem
) -> tuple[Array, Array]:
    """The error of each element, and its size as tensor cores align it."""
    codes = format_of(float8.CODE_TYPE)
    if float8.is_rounded(operand):
        error = np.minimum(np.maximum(codes.unit * sizes, scale * codes.spacing / 2), sizes)
    else:
        error = _decoding_error(sizes, operand, problem)
    least = np.maximum(scale * codes.smallest_normal, format_of(problem.product).smallest_normal)
    return error, np.where(sizes == 0, 0, np.maximum(sizes + error, least))


def _normal_code_sizes(format: str) -> Array:
    return _at_least_normal(packing.code_values(format), dtypes.named(format))


def _decoding_error(values: Array, operand: Operand, problem: Problem) -> Array:
    """Of each element, as a product reads it. Scales may also be applied in another order than in float32."""
    if operand.quantization is None:
        return np.zeros(values.shape)
    limits, single = format_of(problem.product), format_of(dtypes.float32)
    error = (limits.unit + 4 * single.unit) * np.abs(values) + max(limits.spacing, single.spacing) * (
        values != 0
    )
    return np.asarray(error + _infinite_outside(values, error, limits))


def _number(scalar: Number | View | None) -> Any:
    return widened(to_host(scalar)) if isinstance(scalar, View) else 1 if scalar is None else scalar


def _at_least_normal(values: Array, dtype: DType) -> Array:
    return np.where(values == 0, 0, np.maximum(np.abs(values), format_of(dtype).smallest_normal))


def _as_tensor_cores_see(values: Array, problem: Problem) -> Array:
    limits, sizes = format_of(problem.product), _at_least_normal(values, problem.product)
    if problem.precision in ("tf32", "bf16"):
        return sizes + _infinite_outside(sizes, _INPUT_ERROR[problem.precision] * sizes, limits)
    return sizes


def scaled(estimate: Estimate, factors: Sequence[Any], problem: Problem) -> Estimate:
    """Two roundings for each factor: its own to the scalar type, and the product's."""
    (value, error, size), limits = estimate, format_of(problem.scalar_type)
    roundings = 2 * (2 if problem.scalar_type.is_complex else 1)
    factors = [each for each in factors if np.any(each != 1)]
    for factor in factors:
        reach, magnitude = size + error, np.abs(factor)
        error = magnitude * (error + roundings * limits.unit * reach) + limits.spacing * reach
        value, size = factor * value, magnitude * size
        error = error + _infinite_outside(magnitude, 0, limits)
    error = error + len(factors) * roundings * limits.spacing
    return Estimate(value, error + _infinite_outside(size, error, limits), size) if factors else estimate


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
