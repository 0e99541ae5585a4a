"""Operators and casts build for every type, and give the values that the IR defines."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from gemmsmith.compiler.cuda.printer import print_kernel
from gemmsmith.compiler.cuda.scalars import SCALARS, UNSIGNED
from gemmsmith.core import dtypes as t
from gemmsmith.ir import arith
from gemmsmith.ir import machine as m
from gemmsmith.ir.expr import MATH_OPERATORS, STORAGE_TYPES, Op, Var
from gemmsmith.runtime import nvrtc
from gemmsmith.runtime.gpu import gpu_for
from support.handwritten import Skeleton, do, element, size, view_of

NUMBERS = [dtype for dtype in SCALARS if dtype not in (*STORAGE_TYPES, *t.HALVES, t.bool_)]
NARROW = [dtype for dtype in SCALARS if dtype.itemsize < 4 and dtype is not t.bool_]


def operations_on(a, b, flag):
    dtype = a.dtype
    yield arith.select(flag, a, b)
    yield from (arith.cast(a, other) for other in SCALARS if other.is_pair or not dtype.is_pair)
    yield from (arith.bitcast(a, other) for other in SCALARS if other.itemsize == dtype.itemsize)
    if dtype.is_pair:
        # test_words.py builds their arithmetic.
        return
    unary, binary = [], ["lt", "le", "eq", "ne"]
    if dtype in NUMBERS:
        unary, binary = ["neg", "abs"], [*binary, "add", "sub", "mul", "min", "max"]
    if not dtype.is_float:
        unary, binary = [*unary, "not"], [*binary, "and", "or", "xor"]
    if dtype.is_integer:
        binary += ["floordiv", "mod", "shl", "shr"]
        yield from (arith.apply(op, a, divisor) for op in ("floordiv", "mod") for divisor in (8, 7))
    if dtype in (t.float32, t.float64):
        unary, binary = [*unary, *sorted(MATH_OPERATORS - {"pow", "fmod"})], [*binary, "div", "pow", "fmod"]
        yield arith.apply("fma", a, b, a)
        yield from (arith.mul(a, value) for value in (float("nan"), -float("inf"), -0.0, 1e-45, -1e30))
    yield from (arith.apply(operator, a) for operator in unary)
    yield from (arith.apply(operator, a, b) for operator in binary)


def packings(word, wide):
    for dtype in NARROW:
        parts = arith.unpack(word, dtype)
        yield arith.pack(parts[::-1])
        yield from (arith.pack(arith.cast(value, dtype) for _ in parts) for value in wide)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_every_operator_and_cast_builds(target):
    k = Skeleton(target)
    out, flag = k.scalar("out", t.int64), k.scalar("flag", t.bool_)
    pairs = {dtype: (k.scalar(f"a_{dtype}", dtype), k.scalar(f"b_{dtype}", dtype)) for dtype in SCALARS}
    values = [value for a, b in pairs.values() for value in operations_on(a, b, flag)]
    values += packings(pairs[t.uint32][0], [pairs[dtype][0] for dtype in (t.float32, t.float64, t.int32)])
    values += [arith.const(limit, dtype) for dtype in NUMBERS for limit in (-(1 << dtype.bits - 1), -1)]
    body = [do(m.Store, "global", arith.add(out, 8 * i), (value,)) for i, value in enumerate(values)]
    assert nvrtc.build(print_kernel(k.kernel(body)), target).cubin


def numpy_type(dtype):
    return np.dtype(np.float32 if dtype is t.tfloat32 else getattr(ml_dtypes, dtype.name, dtype.name))


def apply_on(machine, function, *arrays):
    """Runs `function`, from expressions to a list of them, on each element. Gives one array a result."""
    k, n = Skeleton(machine.target), size("n")
    i = arith.add(arith.mul(k.block[0], 32), k.lane)
    inputs = [Var("x", dtype=t.named(array.dtype.name)) for array in arrays]
    results = function(*inputs)
    outputs = [np.full(len(arrays[0]), 85, f"u{result.dtype.itemsize}") for result in results]
    tensors, body = {}, []
    for number, (array, value) in enumerate(zip((*arrays, *outputs), (*inputs, *results), strict=True)):
        written, bits = number >= len(arrays), UNSIGNED[array.itemsize]
        tensor = k.tensor(f"array{number}", t.uint8, [arith.mul(n, bits.itemsize)], written=written)
        tensors[tensor.name], at = (
            machine.put(array.view(np.uint8)),
            element(tensor, arith.mul(i, bits.itemsize)),
        )
        body.append(do(m.Store, "global", at, (value,)) if written else do(m.Load, "global", (value,), at))
    kernel = k.kernel([do(m.If, arith.lt(i, n), tuple(body))], grid=(arith.ceildiv(n, 32),))
    views = {name: view_of(tensor, machine.device) for name, tensor in tensors.items()}
    gpu_for(machine.device).load(None, lambda: kernel).prepare(views)(0)
    written = list(tensors.values())[len(arrays) :]
    return [machine.get(out).view(numpy_type(r.dtype)) for out, r in zip(written, results, strict=True)]


def assert_same(actual, expected):
    """Equal, with NaNs alike and zeros of the same sign."""
    with np.errstate(invalid="ignore"):
        actual, expected = actual.astype(np.float64), np.asarray(expected).astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def finite_values(dtype):
    every = np.arange(1 << dtype.bits - 1, dtype=f"u{dtype.itemsize}").view(numpy_type(dtype))
    with np.errstate(invalid="ignore"):
        values = every.astype(np.float64)
    return values[np.isfinite(values)]


def nearest(values, dtype):
    """Rounding by search in the table of the type's values, where even places hold even mantissas."""
    table = finite_values(dtype)
    if dtype.itemsize == 2:
        table = np.append(table, 2 * table[-1] - table[-2])
    size = np.minimum(np.abs(values), table[-1])
    above = np.clip(np.searchsorted(table, size), 1, len(table) - 1)
    middle = (table[above - 1] + table[above]) / 2
    place = above - ((size < middle) | ((size == middle) & (above % 2 == 1)))
    rounded = np.where((place == len(table) - 1) & (dtype.itemsize == 2), np.inf, table[place])
    return np.where(np.isnan(values), np.nan, np.copysign(rounded, values))


SMALL_FLOATS = [t.float16, t.bfloat16, t.float8_e4m3fn, t.float8_e5m2]


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_narrowing_rounds_once(machine, source):
    tables = [finite_values(dtype) for dtype in SMALL_FLOATS]
    ties = np.concatenate([((v[:-1] + v[1:]) / 2)[:: len(v) // 256 | 1] for v in tables]).astype(source)
    extremes = np.array([0, np.inf, np.nan, 3.4e38, 65520, 65519, 465, 1e5, 1e-45], source)
    values = np.concatenate(
        [ties, np.nextafter(ties, source(0)), np.nextafter(ties, source(np.inf)), extremes]
    )
    values[::2] *= -1

    def narrow(x):
        packed = [
            arith.pack([arith.cast(x, d), *(arith.const(1, d) for _ in range(4 // d.itemsize - 1))])
            for d in SMALL_FLOATS
        ]
        return [*(arith.cast(x, d) for d in SMALL_FLOATS), *packed]

    results = apply_on(machine, narrow, values)
    for dtype, single, words in zip(SMALL_FLOATS, results[:4], results[4:], strict=True):
        parts = words.view(numpy_type(dtype)).reshape(len(values), -1)
        assert_same(single, nearest(values.astype(np.float64), dtype))
        assert_same(parts[:, 0], single)
        assert_same(parts[:, -1], np.ones(len(values)))


@pytest.mark.targets("sm_80", "sm_90a")
def test_widening_is_exact(machine):
    words = np.arange(256, dtype=np.uint32) * 0x01010101 ^ 0x00010000

    def widen(word):
        return [arith.cast(part, t.float32) for dtype in SMALL_FLOATS for part in arith.unpack(word, dtype)]

    expected = [part for dtype in SMALL_FLOATS for part in words.view(numpy_type(dtype)).reshape(256, -1).T]
    for actual, wanted in zip(apply_on(machine, widen, words), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.targets("sm_90a")
def test_tfloat32_rounds_ties_away_and_keeps_nan(machine):
    bits = np.array([0x3F801000, 0xBF801000, 0x3F800FFF, 0x7F800000, 0x7F800001, 0x7F7FFFFF], np.uint32)
    (result,) = apply_on(machine, lambda x: [arith.cast(x, t.tfloat32)], bits.view(np.float32))
    assert_same(result, [1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan, np.inf])


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_casts_to_integers_truncate_and_saturate(machine, source):
    values = np.array([np.nan, -2.75, 2.75, 200.5, -4e4, 2.0**40, -(2.0**70), 2.0**70], source)
    types = [dtype for dtype in NUMBERS if dtype.is_integer]
    for result in apply_on(machine, lambda x: [arith.cast(x, dtype) for dtype in types], values):
        limits = np.iinfo(result.dtype)
        assert result.tolist() == [0, *(min(max(int(v), limits.min), limits.max) for v in values[1:])]


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_division_rounds_down(machine, dtype):
    a, b = np.array([*itertools.product(range(-17, 18), (-8, -3, 1, 5))], dtype).T.copy()

    def divide(x, y):
        return [arith.apply(op, x, by) for by in (y, 8, 7, -4) for op in ("floordiv", "mod")]

    expected = [part for by in (b, 8, 7, -4) for part in divmod(a, by)]
    np.testing.assert_array_equal(apply_on(machine, divide, a, b), expected)


@pytest.mark.targets("sm_90a")
def test_only_fma_fuses_and_subnormals_survive(machine):
    x = np.array([1 + 2**-12, 2**-70], np.float32)
    y = np.array([-1 - 2**-11, 0], np.float32)

    def square_and_add(a, b):
        return [arith.add(arith.mul(a, a), b), Op("fma", (a, a, b), dtype=t.float32)]

    apart, fused = apply_on(machine, square_and_add, x, y)
    assert (apart.tolist(), fused.tolist()) == ([0, 2**-140], [2**-24, 2**-140])
