"""Integers near the limits of their types, and constants that one rounding too many would change."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler.driver import lower
from gemmsmith.core.targets import TARGETS
from support.cubins import assert_clean_build
from support.random_programs.numbers import FORMATS, TYPES, limits, wrapped
from support.tile_kernels import each_thread, run

pytestmark = pytest.mark.targets("sm_90a")
LOW, HIGH = limits("int32")


def results(machine, body, dtype, *columns, into=None):
    return each_thread(machine, body, into or dtype, *(np.array(x, dtype) for x in columns)).tolist()


@pytest.mark.parametrize(
    ("body", "values"),
    [
        (lambda x: (x - 1) % HIGH, [5, 0, HIGH, LOW + 1]),
        (lambda x: (x - 1) // 8, [HIGH, LOW + 1]),
        (lambda x: (x - 100000) * 30000 // 7, [100005, 99000, 171582]),
        (lambda x: ((x - 100000) * 30000 < 10) * 1, [100005, 99999]),
        (lambda x: (x - HIGH + x) // 3, [HIGH, 1 << 30]),
        (lambda x: (x // 65536 - 32767) * 65536 * 65536 % 7, [HIGH]),
    ],
)
def test_the_simplifier_adds_no_overflow(machine, body, values):
    assert results(machine, body, "int32", values) == [body(x) for x in values]


NEGATIONS = [
    lambda x: -x,
    lambda x: x * -1,
    lambda x: ~x + 1,
    lambda x: T.abs(x),
    lambda x: T.int16(-T.int32(x)),
    lambda x: T.int16(-T.uint16(x)),
]


@pytest.mark.parametrize("negated", NEGATIONS)
def test_the_least_int16_is_its_own_negative(machine, negated):
    assert results(machine, lambda x: T.int64(negated(x)), "int16", [-32768], into="int64") == [-32768]


def test_no_negation_is_left_to_a_16_bit_instruction():
    """ptxas widens its result before it has wrapped."""

    @T.prim_func
    def kernel(x: T.Tensor(8, "int16"), out: T.Tensor(8, "int64")):
        with T.Kernel(1, threads=1):
            for number, negated in enumerate([*NEGATIONS, lambda x: -T.int32(x) << 16 >> 16]):
                out[number] = negated(x[number])

    ptx = assert_clean_build(lower(kernel.program, TARGETS["sm_90a"])).ptx
    assert "neg.s32" in ptx
    assert not re.search(r"(neg|abs|sub)\.s16", ptx)


def test_a_sum_stays_exact_when_a_loop_is_unrolled(machine):
    @T.prim_func
    def kernel(x: T.Tensor(1, "int32"), out: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=1):
            y = T.clamp(x[0], 99_000, 101_000)
            for i in T.unroll(100_000, 100_002):
                out[i - 100_000] = (i - y) * 30000 // 7

    assert run(machine, kernel, np.array([100_005], np.int32)).tolist() == [-150000 // 7, -120000 // 7]


@pytest.mark.parametrize("dtype", TYPES)
def test_divisions_at_the_limits(machine, dtype):
    low, high = limits(dtype)
    pairs = [
        (a, b) for a in (low, low + 1, 7, high - 5, high) for b in (16, 3, high, 0, *[-3, low] * (low < 0))
    ]
    a, b = zip(*pairs, strict=True)
    assert results(machine, T.ceildiv, dtype, a, b) == [y and math.ceil(Fraction(x, y)) for x, y in pairs]
    assert results(machine, T.floordiv, dtype, a, b) == [y and x // y for x, y in pairs]
    assert results(machine, lambda x: T.ceildiv(x, 16), dtype, a) == [-(-x // 16) for x in a]
    assert results(machine, lambda x: T.ceildiv(T.max(x, 0), 3), dtype, a) == [-(-max(x, 0) // 3) for x in a]
    if low:
        assert results(machine, T.floormod, dtype, [low], [-1]) == [0]


def test_helpers_on_python_and_numpy_numbers():
    assert [T.ceildiv(7, -3), T.ceildiv(np.uint8(250), 16), T.ceildiv(7.5, 2)] == [-2, 16, 4]
    assert [T.min(-1, 2**63 + 1), T.max(2**70 + 1, 3), T.abs(np.int8(-128))] == [-1, 2**70 + 1, 128]
    assert T.fma(1 + 2**-30, 1 - 2**-30, -1) == -(2**-60)


def test_no_helper_overflows_on_the_way(machine):
    assert results(machine, T.fma, "int32", [65536], [32768], [-5]) == [HIGH - 4]
    assert results(machine, lambda x: T.fma(x, x, T.int32(x)), "int8", [100], into="int32") == [10100]
    assert results(machine, lambda x: T.ceildiv(x, 2), "float32", [4.5, -4.5]) == [3, -2]

    @T.macro
    def is_in(x):
        return x in range(-100, 120, 7)

    assert results(machine, is_in, "int8", [96, 100]) == [1, 0]


@pytest.mark.parametrize("dtype", TYPES)
def test_tile_operations_at_the_limits(machine, dtype):
    (low, high), wide = limits(dtype), "uint64" if dtype.startswith("u") else "int64"
    # The last row's sum fits, though the sums of its halves do not.
    rows = [[low] * 64, [high] * 64, [low, 5] * 32, [high] * 32 + [-high if low else 0] * 32]
    folds = {"max": max, "min": min, "absmax": lambda row: max(map(abs, row)), "sum": sum}

    @T.prim_func
    def kernel(x: T.Tensor((4, 64), dtype), out: T.Tensor((6, 4), wide)):
        with T.Kernel(1, threads=128):
            tile, folded = T.alloc_fragment((4, 64), dtype), T.alloc_fragment(4, wide)
            T.copy(x, tile)
            for number, name in list(enumerate(folds)):
                getattr(T, f"reduce_{name}")(tile, folded)
                T.copy(folded, out[number, :])
            shared = T.alloc_shared((2, 4), dtype)
            T.fill(shared[0, :], T.min_value(dtype))
            T.fill(shared[1, :], high)
            if T.dtype(dtype).bits >= 32:
                T.atomic_max(shared[0, :], high - 1)
                T.atomic_min(shared[1, :], low + 1)
            T.copy(shared, out[4:, :])

    out = run(machine, kernel, np.array(rows, dtype)).tolist()
    assert out[:4] == [[wrapped(fold(row), wide) for row in rows] for fold in folds.values()]
    assert out[4:] == [[end] * 4 for end in ((high - 1, low + 1) if high > 1 << 16 else (low, high))]


@pytest.mark.parametrize("dtype", ["uint32", "int32", "int64", "int8"])
def test_a_shift_past_the_width_leaves_only_the_sign(machine, dtype):
    @T.prim_func
    def kernel(x: T.Tensor(2, dtype), out: T.Tensor((2, 10), dtype)):
        with T.Kernel(1, threads=1):
            for j in T.unroll(10):
                out[0, j] = x[0] >> (8 * j)
                out[1, j] = x[1] << (8 * j)

    x = wrapped(0x8182838485868788 >> 64 - T.dtype(dtype).bits, dtype)
    expected = [[x >> 8 * j for j in range(10)], [wrapped(x << 8 * j, dtype) for j in range(10)]]
    assert run(machine, kernel, np.array([x, x], dtype)).tolist() == expected


def test_a_step_may_have_any_sign_when_the_kernel_runs(machine):
    @T.prim_func
    def kernel(start: T.int32, stop: T.int32, step: T.int32, out: T.Tensor(6, "int32")):
        with T.Kernel(1, threads=1):
            count = T.alloc_var("int32")
            for i in T.serial(start, stop, step):
                out[count] = i
                count += 1

    for bounds in ((10, 0, -3), (0, 10, -3), (0, 10, 3), (0, 10, 0), (HIGH, LOW, LOW), (LOW, HIGH, HIGH)):
        expected = list(range(*bounds)) if bounds[2] else []
        assert run(machine, kernel, *bounds).tolist() == expected + [91] * (6 - len(expected))


def test_a_pipeline_whose_bounds_are_far_apart_in_the_wrong_order_is_empty(machine):
    @T.prim_func
    def kernel(start: T.int32, stop: T.int32, x: T.Tensor((4, 64), "float32"), out: T.Tensor(64, "float32")):
        with T.Kernel(1, threads=32):
            tile, total = T.alloc_shared(64, "float32"), T.alloc_fragment(64, "float32")
            T.clear(total)
            for k in T.Pipelined(start, stop, num_stages=2):
                T.copy(x[k % 4, :], tile)
                for i in T.Parallel(64):
                    total[i] += tile[i]
            T.copy(total, out)

    assert not run(machine, kernel, HIGH, LOW + 2, np.ones((4, 64), np.float32)).any()


def test_a_tile_whose_origin_is_near_a_limit_is_out_of_range(machine):
    @T.prim_func
    def kernel(origin: T.int32, x: T.Tensor(10, "float32"), out: T.Tensor(128, "float32")):
        with T.Kernel(1, threads=32):
            T.copy(x[T.max(origin, 0)], out)

    assert not run(machine, kernel, HIGH - 3, np.ones(10, np.float32)).any()


def test_a_swizzle_with_huge_panels_visits_every_block(machine):
    @T.prim_func
    def kernel(out: T.Tensor((3, T.dynamic("n")), "int32")):
        with T.Kernel(out.shape[1], 3, threads=1) as (x, y):
            T.use_swizzle(1 << 30)
            T.atomic_add(out[y, x], 1)

    assert (run(machine, kernel, np.zeros((3, 4), np.int32)) == 1).all()


def test_an_integer_is_compared_with_a_python_number_exactly(machine):
    assert results(machine, lambda x: x > -1, "uint64", [2**63]) == [1]
    assert results(machine, lambda x: x < 2**63, "int64", [-1]) == [1]
    assert results(machine, lambda x: x == 16777217.0, "int32", [16777216, 16777217]) == [0, 1]
    assert results(machine, lambda x: T.max(x, -1), "uint64", [2**63]) == [2**63]


@pytest.mark.parametrize(("dtype", "divisor"), [("uint64", -3), ("int64", 2**63), ("int64", 2**64 - 1)])
def test_a_divisor_that_no_type_holds_beside_the_dividend(machine, dtype, divisor):
    x = [*limits(dtype), 0, 7, limits(dtype)[0] + 1]
    assert results(machine, lambda v: v // divisor, dtype, x, into="int64") == [v // divisor for v in x]
    assert results(machine, lambda v: T.ceildiv(v, divisor), dtype, x, into="int64") == [
        -(-v // divisor) for v in x
    ]
    into = "int64" if divisor < 0 else "uint64"
    assert results(machine, lambda v: v % divisor, dtype, x, into=into) == [v % divisor for v in x]


@pytest.mark.parametrize(
    ("number", "dtype", "expected"),
    [(1e10 + 1, "int64", 10**10 + 1), (1 + 2**-11 + 2**-40, "float16", 1 + 2**-10)],
)
def test_a_choice_of_python_numbers_is_converted_once(machine, number, dtype, expected):
    @T.macro
    def chosen(x):
        return number if x > 0 else 2.0

    for body in (chosen, lambda x: T.if_then_else(x > 0, number, 2.0)):
        assert results(machine, body, "int32", [1, -1], into=dtype) == [expected, 2]


@T.macro
def named(x):
    scale = 0.1 if x > 0 else 0.2
    return x * -(-scale * 2) / 2


@T.macro
def with_statements(x):
    return x * (T.alloc_var("int32")[0] + 0.1 if x > 0 else 0.2)


@T.macro
def read_before_a_store(x):
    flag = T.alloc_var("bool", x > 0)
    scale = T.if_then_else(flag, 0.1, 0.2)
    flag = False
    return x * scale


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x * T.if_then_else(x > 0, 0.1, 0.2),
        lambda x: x * T.if_then_else(x > 0, T.if_then_else(x > 5, 7, 0.1), 0.2),
        lambda x: T.if_then_else(x > 0, 0.1, -0.2),
        lambda x: T.int32(x) * 0.1 - (x < 0) * 0.1,
        named,
        with_statements,
        read_before_a_store,
    ],
)
def test_python_floats_reach_float64_whole(machine, body):
    assert results(machine, body, "float64", [1, -1]) == [0.1, -0.2]


def test_a_float32_that_is_asked_for_stays_one(machine):
    rounded = results(machine, lambda x: x * T.float32(T.if_then_else(x > 0, 0.1, 0.2)), "float64", [1])
    assert rounded == [float(np.float32(0.1))]


@pytest.mark.parametrize(
    ("number", "dtype", "expected"),
    [
        (1 + 2**-11 + 2**-40, "float16", 1 + 2**-10),
        (1 + 3 * 2**-8 - 2**-40, "bfloat16", 1 + 2**-7),
        (1 + 2**-11 - 2**-40, "tfloat32", 1),
        (2**60 + 2**36 + 1, "float32", 2**60 + 2**37),
        (10**400, "float64", math.inf),
    ],
)
def test_a_constant_is_rounded_once(machine, number, dtype, expected):
    assert results(machine, lambda x: T.cast(number, dtype), "float64", [0]) == [expected]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "tfloat32"])
def test_a_scalar_argument_is_rounded_once(machine, dtype):
    @T.prim_func
    def kernel(x: T.dtype(dtype), out: T.Tensor(1, "float64")):
        with T.Kernel(1, threads=1):
            out[0] = x

    half = 2.0 ** -FORMATS[dtype][1]
    assert [run(machine, kernel, 1 + half + nudge)[0] for nudge in (-(2**-40), 2**-40)] == [1, 1 + 2 * half]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "tfloat32"])
def test_infinity_is_infinite(machine, dtype):
    @T.macro
    def either(x):
        lowest = -T.infinity(dtype)
        return T.abs(lowest) if x > 1 else -lowest if x > 0 else lowest

    assert results(machine, either, "float32", [2, 1, -1]) == [math.inf, math.inf, -math.inf]
    if dtype == "float8_e5m2":
        assert results(machine, either, "float32", [2, 1, -1], into=dtype) == [math.inf, math.inf, -math.inf]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_minus_zero_is_the_lesser_zero(machine, dtype):
    zeros = [0.0, -0.0, 0.0, -0.0], [-0.0, 0.0, 0.0, -0.0]
    assert np.signbit(results(machine, T.min, dtype, *zeros)).tolist() == [True, True, False, True]
    assert np.signbit(results(machine, T.max, dtype, *zeros)).tolist() == [False, False, False, True]


def test_literals_that_no_one_type_holds_are_refused():
    with pytest.raises(gs.CompileError, match="no integer type can hold"):
        T.if_then_else(T.dynamic("n") > 3, -1, 2**63)
