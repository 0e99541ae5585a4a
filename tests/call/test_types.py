"""Promotion, accumulators and result types."""

import numpy as np
import pytest

from support.paths import DISTINCT_PATHS, on_paths
from support.products import assert_exact, dtype_of, random_values, reference, small_integers

FLOATING_PAIRS = [
    ("bfloat16", "float16", "float32"),
    ("float16", "float64", "float64"),
    ("int8", "float16", "float16"),
    ("uint8", "bfloat16", "bfloat16"),
    ("int32", "float32", "float64"),
    ("int64", "uint64", "float64"),
    ("int8", "float8_e4m3fn", "float32"),
    ("float8_e4m3fn", "float8_e4m3fn", "float32"),
    ("float8_e4m3fn", "float8_e5m2", "float32"),
    ("float8_e5m2", "bfloat16", "bfloat16"),
    ("float32", "complex64", "complex64"),
    ("complex64", "float64", "complex128"),
]


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize(("left", "right", "result"), FLOATING_PAIRS)
def test_mixed_types_promote(path, rng, left, right, result):
    a, b = small_integers(rng, (5, 9), left), small_integers(rng, (9, 7), right)
    assert_exact(path.matmul(a, b), reference(a, b), result)


@on_paths(*DISTINCT_PATHS, without="cublas")
@pytest.mark.parametrize(
    ("left", "right"), [("int16", "int16"), ("int32", "int32"), ("uint64", "uint64"), ("int8", "uint32")]
)
def test_wide_integers_wrap_as_in_numpy(path, rng, left, right):
    a, b = random_values(rng, (5, 9), left), random_values(rng, (9, 7), right)
    c = random_values(rng, (7,), (a @ b).dtype)
    np.testing.assert_array_equal(path.matmul(a, b, c, alpha=3, beta=-1), 3 * (a @ b) - c, strict=True)


@on_paths(*DISTINCT_PATHS, without="cublas")
def test_a_wide_integer_sum_wraps_before_a_floating_scalar_applies(path, rng):
    a = random_values(rng, (5, 5), "int16")
    np.testing.assert_array_equal(path.matmul(a, a, alpha=0.5), 0.5 * (a @ a), strict=True)


@on_paths(*DISTINCT_PATHS, without="cublas")
@pytest.mark.parametrize(("left", "right"), [("int8", "uint8"), ("uint8", "uint8")])
def test_unsigned_bytes_sum_in_int32(path, rng, left, right):
    a, b = random_values(rng, (5, 33), left), random_values(rng, (33, 7), right)
    assert_exact(path.matmul(a, b), reference(a, b), "int32")


@on_paths("cpu", "card-tile", "card-default")
def test_a_sum_of_bytes_wraps_at_32_bits(path):
    a = np.full((4, 140_000), -128, np.int8)
    assert_exact(path.matmul(a, a.T), np.full((4, 4), 140_000 * 2**14 - 2**32), "int32")


@on_paths(*DISTINCT_PATHS)
def test_int8_continues_in_float32_only_for_a_floating_term(path, rng):
    a, b = random_values(rng, (6, 16), "int8"), random_values(rng, (16, 8), "int8")
    c = small_integers(rng, (8,), "int32")
    assert_exact(path.matmul(a, b, c, alpha=-2, beta=3), reference(a, b, c, -2, 3), "int32")
    assert_exact(path.matmul(a, b, alpha=1.0), reference(a, b), "float32")
    assert_exact(path.matmul(a, b, c.astype(np.float64)), reference(a, b, c), "float32")


@on_paths(*DISTINCT_PATHS)
def test_c_never_promotes_and_is_not_rounded_first(path):
    a, b = np.full((8, 8), 16, np.float16), np.full((8, 8), -16, np.float16)
    assert_exact(path.matmul(a, b, np.full((8, 8), 2048.25, np.float64)), np.full((8, 8), 0.25), "float16")


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [("bfloat16", "float32"), ("float16", "bfloat16"), ("float64", "float16"), ("float32", "complex128")],
)
def test_the_sum_is_rounded_once_to_out_dtype(path, rng, dtype, out_dtype):
    a, b = (rng.integers(-30, 30, shape).astype(dtype_of(dtype)) for shape in [(8, 24), (24, 8)])
    assert_exact(path.matmul(a, b, out_dtype=out_dtype), reference(a, b), out_dtype)


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize(
    ("out_dtype", "expected"),
    [
        ("int8", [2, 4, -2, 1, 127, -128, 127, 0]),
        ("uint8", [2, 4, 0, 1, 255, 0, 255, 0]),
        ("float8_e4m3fn", [2.5, 3.5, -1.5, 0.75, 448, -448, 448, np.nan]),
        ("float8_e5m2", [2.5, 3.5, -1.5, 0.75, 57344, -57344, 57344, np.nan]),
    ],
)
def test_8_bit_results_round_and_saturate(path, out_dtype, expected):
    row = np.array([[2.5, 3.5, -1.5, 0.75, 1e6, -1e6, np.inf, np.nan]], np.float32)
    assert_exact(path.matmul(np.ones((1, 1), np.float32), row, out_dtype=out_dtype), [expected], out_dtype)


@on_paths(*DISTINCT_PATHS)
def test_an_integer_sum_saturates_to_8_bits(path, rng):
    a, b = random_values(rng, (6, 4), "int8"), small_integers(rng, (4, 8), "int8")
    assert_exact(path.matmul(a, b, out_dtype="int8"), reference(a, b).clip(-128, 127), "int8")
