"""Roundings, against exact rational arithmetic and ml_dtypes."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.core import dtypes
from gemmsmith.simulator import expressions, formats
from support.machine_builder import numpy_type
from support.probes import CAST_TYPES, awkward_values

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def rounded(exact, dtype):
    """A fraction as the nearest value of a float type."""
    limits = ml_dtypes.finfo(numpy_type(dtype))
    size, largest = abs(exact), Fraction(float(limits.max))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent = max(exponent - (size < Fraction(2) ** exponent), limits.minexp)
    if dtype is dtypes.tfloat32:
        step = Fraction(2) ** (exponent - 10)
        size = math.floor(size / step + Fraction(1, 2)) * step
    else:
        step = Fraction(2) ** (exponent - limits.nmant)
        size = round(size / step) * step
    result = float(size) if size <= largest else float(largest) if dtype.itemsize == 1 else math.inf
    return -result if exact < 0 else result


def expected_cast(value, source, target):
    if source.is_float and math.isnan(value):
        return value if target.is_float else 0
    exact = Fraction(value) if math.isfinite(value) else Fraction(2) ** 2000 * (1 if value > 0 else -1)
    if target.is_float:
        return math.copysign(rounded(exact, target), value)
    limits = np.iinfo(target.name)
    if source.is_float:
        return min(max(int(exact), limits.min), limits.max)
    return (value - limits.min) % (1 << target.bits) + limits.min


@pytest.mark.parametrize("source", [t for t in CAST_TYPES if t.name not in ("tfloat32", "uint32")], ids=str)
def test_every_cast_rounds_once(source):
    values = awkward_values(source)
    numbers = values.astype(np.float64).tolist() if source.is_float else values.tolist()
    for target in CAST_TYPES:
        result = formats.cast(values.view(formats.storage(source)), source, target).view(numpy_type(target))
        expected = [expected_cast(number, source, target) for number in numbers]
        if target is not source:
            actual = result.astype(np.float64) if target.is_float else result
            assert list(map(repr, actual.tolist())) == list(map(repr, expected)), target


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_fma_rounds_once(dtype):
    held, rng = numpy_type(dtype), np.random.default_rng(0)
    a, b, c = rng.standard_normal((3, 300)).astype(held)
    c[:100] = -(a * b)[:100]
    # Products on a tie, which an addend far below the last place must break.
    bits = np.finfo(held).nmant + 1
    a[100:102], b[100:102], c[100:102] = (
        1 + 2.0 ** -(bits // 2),
        1 + 2.0 ** -(bits - bits // 2),
        (1e-36, -1e-36),
    )
    exact = (Fraction(x) * Fraction(y) + Fraction(z) for x, y, z in np.stack([a, b, c], axis=1).tolist())
    result = formats.fma(a, b, c)
    assert result.tolist() == [rounded(value, dtype) for value in exact]
    assert result[100] > result[101]
    special = formats.fma(*np.array([[np.inf, np.inf, -0.0], [2, 0, 1], [1, 1, -0.0]], held))
    assert list(map(repr, special.tolist())) == ["inf", "nan", "-0.0"]


def test_approximate_functions_flush_subnormals():
    def apply(name, values):
        return expressions.function_for(name, dtypes.float32, dtypes.float32)(np.float32(values)).tolist()

    assert apply("fast_exp2", [3, -126, -127]) == [8, 2.0**-126, 0]
    assert apply("fast_reciprocal", [4, 2.0**127, -(2.0**-127)]) == [0.25, 0, -math.inf]


def test_tensor_cores_cut_toward_zero():
    sums = np.array([1 + 0.75 * 2**-23, -1 - 0.75 * 2**-23, 16385, np.inf, np.nan])
    np.testing.assert_array_equal(
        formats.accumulate(sums, None, dtypes.float32), [1, -1, 16385, np.inf, np.nan]
    )
    assert formats.accumulate(sums, None, dtypes.float32, bits=14)[2] == 16384
    assert formats.multiplicand(np.float32([1 + 2**-10 + 2**-11 + 2**-12]), dtypes.tfloat32) == 1 + 2**-10
