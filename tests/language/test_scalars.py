"""Types, promotion and the functions of scalars."""

import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.core import dtypes
from support.tile_kernels import assert_equal, each_thread

pytestmark = pytest.mark.targets("sm_90a")


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", 0.5, "float16"),
        ("float16", 100_000, "float32"),
        ("float16", 1e-9, "float32"),
        ("float16", math.inf, "float16"),
        ("int8", 3, "int8"),
        ("int8", 300, "int32"),
        ("int32", 1 << 40, "int64"),
        ("uint32", -1, "int64"),
        ("uint64", 1 << 63, "uint64"),
        ("int32", 0.5, "float32"),
        ("int32", np.float64(0.5), "float32"),
        ("bool", True, "int32"),
        ("int64", "float16", "float16"),
        ("float16", "bfloat16", "float32"),
        ("float32", "float64", "float64"),
        ("int32", "uint32", "uint32"),
        ("uint8", "int16", "int16"),
        ("float8_e4m3fn", 2.0, "float32"),
        ("tfloat32", "tfloat32", "float32"),
    ],
)
def test_promotion(left, right, result):
    a, b = T.cast(T.dynamic("n"), left), T.cast(T.dynamic("m"), right) if isinstance(right, str) else right
    assert (a * b).dtype == (b + a).dtype == result
    assert (a < b).dtype == "bool"


@pytest.mark.parametrize(
    "name", ["bfloat16", T.bfloat16, dtypes.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]
)
def test_a_type_has_many_spellings(name):
    assert T.dtype(name) == T.bfloat16 == "bfloat16"
    assert (T.dtype(name).bits, T.dtype(name).itemsize) == (16, 2)


def test_pytorch_types_go_both_ways():
    torch = pytest.importorskip("torch")
    assert T.dtype(torch.float8_e5m2).as_torch() is torch.float8_e5m2


FUNCTIONS = {
    "exp": np.exp,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "erf": scipy.special.erf,
    "sin": np.sin,
    "cos": np.cos,
    "sigmoid": scipy.special.expit,
    "floor": np.floor,
    "ceil": np.ceil,
    "abs": np.abs,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_of_one_number(machine, name):
    x, function = np.linspace(0.1, 6, 32, dtype=np.float32), getattr(T, name)
    expected = FUNCTIONS[name](x.astype(np.float64))
    np.testing.assert_allclose(each_thread(machine, function, "float32", x), expected, rtol=2e-6, atol=1e-6)
    assert function(2.25) == pytest.approx(FUNCTIONS[name](2.25), rel=1e-14)


PAIRS = {
    "min": (T.min, np.minimum),
    "max": (lambda a, b: T.max(a, b, 1), lambda a, b: np.maximum(np.maximum(a, b), 1)),
    "clamp": (lambda a, b: T.clamp(a, -1, b), lambda a, b: np.clip(a, -1, b)),
    "floordiv": (T.floordiv, np.floor_divide),
    "floormod": (T.floormod, np.mod),
    "fma": (lambda a, b: T.fma(a, b, 3), lambda a, b: a * b + 3),
    "pow": (lambda a, b: T.pow(b, a), lambda a, b: b**a),
    "divide": (lambda a, b: a / b, np.divide),
    "select": (lambda a, b: T.if_then_else(a > 0, a, b * 0.5), lambda a, b: np.where(a > 0, a, b * 0.5)),
}


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_two_numbers(machine, name, dtype):
    a, b = (np.ravel(axis).astype(dtype) for axis in np.mgrid[-4:4, 1:5])
    ours, reference = PAIRS[name]
    expected = reference(a.astype(np.float64), b.astype(np.float64))
    np.testing.assert_allclose(each_thread(machine, ours, "float32", a, b), expected, rtol=2e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_divide_with_the_remainder_that_python_gives(machine, dtype):
    a, b = (np.ravel(axis).astype(dtype) for axis in np.meshgrid([1, -1, 0.3, 7, 6000], [0.1, -0.1, 7, 3.5]))
    quotient, rest = np.divmod(a.astype(np.float64), b.astype(np.float64))
    assert_equal(each_thread(machine, T.floordiv, dtype, a, b), quotient.astype(dtype))
    assert_equal(each_thread(machine, T.floormod, dtype, a, b), rest.astype(dtype))


def test_a_remainder_is_exact_whatever_the_quotient(machine):
    a, b = np.float32([1e9, -1e9, 3e38, 1]), np.float32([3, 3, 1e-30, np.inf])
    assert_equal(each_thread(machine, T.floormod, "float32", a, b), np.remainder(a, b))


def test_the_sigmoid_of_an_unsigned_integer(machine):
    x = np.arange(4, dtype=np.uint8)
    np.testing.assert_allclose(
        each_thread(machine, T.sigmoid, "float32", x), 1 / (1 + np.exp(-1.0 * x)), 1e-6
    )


def test_a_python_float_converts_to_an_integer_as_a_run_time_one_does():
    numbers = (-1.5, 2.75, 300.5, math.inf, math.nan)
    assert [int(T.uint8(number)) for number in numbers] == [0, 2, 255, 255, 0]


def test_sizes_stay_python_integers():
    sizes = T.ceildiv(130, 64), T.min(3, 4), T.max(1 << 40, 2), T.if_then_else(True, 5, 6), T.abs(-2)
    assert sizes == (3, 3, 1 << 40, 5, 2)
    assert {type(size) for size in sizes} == {int}


def test_ceildiv_at_run_time(machine):
    n = np.arange(-5, 27, dtype=np.int32)
    assert_equal(each_thread(machine, lambda x: T.ceildiv(x, 8), "int32", n), np.ceil(n / 8))


def test_a_constant_shift_past_the_width_leaves_only_the_sign(machine):
    n = np.arange(-5, 27, dtype=np.int32)
    assert_equal(each_thread(machine, lambda x: (x >> 40) + (x << 32), "int32", n), np.where(n < 0, -1, 0))


def test_a_grid_may_be_worked_out_in_floats(machine):
    @T.prim_func
    def mark(x: T.Tensor((T.dynamic("n"),), "int32")):
        # No multiprocessor holds that many blocks, so the wish is ignored.
        with T.Kernel(T.int32(T.ceil(x.shape[0] * 0.5 / 4)), min_blocks=32) as block:
            if T.get_thread_binding() == 0:
                x[block] = 1

    x = machine.put(np.zeros(17, np.int32))
    gs.compile(mark)(x)
    assert machine.get(x).tolist() == [1] * 3 + [0] * 14


def test_conversions(machine):
    @T.macro
    def annotated(x):
        whole: T.int32 = x
        return whole

    x = np.array([-2.75, 1 + 2**-9, 300.5, 1000.0], np.float32)
    assert_equal(each_thread(machine, annotated, "float32", x), [-2, 1, 300, 1000])
    assert_equal(each_thread(machine, T.bfloat16, "float32", x), [-2.75, 1, 300, 1000])
    assert_equal(
        each_thread(machine, lambda v: v.astype("float8_e4m3fn"), "float32", x), [-2.75, 1, 288, 448]
    )
    assert_equal(each_thread(machine, lambda v: T.Cast("uint8", v), "float32", x), [0, 1, 255, 255])
    assert_equal(each_thread(machine, lambda v: T.reinterpret(v, "int32"), "int32", x), x.view(np.int32))
    assert_equal(each_thread(machine, lambda v: T.reinterpret("uint32", v), "uint32", x), x.view(np.uint32))


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64", "int8"]
)
def test_extreme_values(machine, dtype):
    limits = (np.iinfo if dtype == "int8" else ml_dtypes.finfo)(getattr(ml_dtypes, dtype, dtype))
    side = np.array([0, 1], np.int32)
    result = each_thread(
        machine, lambda s: T.if_then_else(s, T.max_value(dtype), T.min_value(dtype)), dtype, side
    )
    assert_equal(result, [float(limits.min), float(limits.max)])


def test_infinity_and_a_python_float_keep_their_precision(machine):
    one = np.ones(1)
    assert each_thread(machine, lambda x: x * -T.infinity("float16"), "float64", one) == -math.inf
    assert each_thread(machine, lambda x: x * 0.1 * T.sqrt(2), "float64", one) == 0.1 * math.sqrt(2)
