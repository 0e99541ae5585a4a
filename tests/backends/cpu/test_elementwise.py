"""Conversions against the values that each narrow type can hold."""

import numpy as np
import pytest

from gemmsmith.backends.cpu.elementwise import convert
from support.cpu import laid_out, poisoned

pytestmark = pytest.mark.usefixtures("either_install")
NARROW = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def every_value(dtype):
    """Repeated where needed to be long enough for generated code."""
    return np.arange(2**16).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)


def converted(source, dtype):
    target = poisoned(source.shape, dtype)
    convert(source, target)
    return target.astype(np.float64)


@pytest.mark.parametrize("layout", ["rows", "padded", "columns", "reversed"])
@pytest.mark.parametrize("dtype", NARROW)
def test_widening_is_exact(dtype, layout):
    values = laid_out(every_value(dtype).reshape(256, 256)[:, :-3], layout)
    result, expected = converted(values, "float32"), values.astype(np.float64)
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("wide", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_is_once_to_nearest_even(dtype, wide):
    values = every_value(dtype).astype(np.float64)
    ladder = np.unique(values[np.isfinite(values) & ~np.signbit(values)])
    low, high = ladder[:-1], ladder[1:]
    tie = ((low + high) / 2).astype(wide)
    even = np.where(np.arange(low.size) % 2, high, low)
    for source, expected in ((np.nextafter(tie, 0), low), (tie, even), (np.nextafter(tie, np.inf), high)):
        np.testing.assert_array_equal(converted(source, dtype), expected)
        np.testing.assert_array_equal(converted(-source, dtype), -expected)


@pytest.mark.parametrize("repeats", [1, 2**13])
@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("float16", [np.inf, -np.inf, np.inf, np.nan, np.nan]),
        ("bfloat16", [np.inf, -np.inf, np.inf, np.nan, np.nan]),
        ("float8_e4m3fn", [448, -448, 448, np.nan, np.nan]),
        ("float8_e5m2", [57344, -57344, 57344, np.nan, np.nan]),
        ("int8", [127, -128, 127, 0, 0]),
        ("uint8", [255, 0, 255, 0, 0]),
    ],
)
def test_the_ends_of_the_range(dtype, expected, repeats):
    bits = np.array([0x7F800000, 0xFF800000, 0x7F7FFFFF, 0x7F800001, 0xFFFFFFFF], np.uint32)
    result = converted(np.tile(bits.view(np.float32), repeats), dtype)
    np.testing.assert_array_equal(result, np.tile(expected, repeats))


def test_an_integer_is_rounded_once():
    assert converted(np.array([2**30 + 2**22 + 1], np.int32), "bfloat16") == 2**30 + 2**23
