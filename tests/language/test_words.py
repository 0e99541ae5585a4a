"""Packed 16-bit arithmetic, and the operations on words."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.cubins import assert_clean_build
from support.tile_kernels import assert_equal, each_thread, integers, product, run

HALVES = {"float16x2": np.float16, "bfloat16x2": ml_dtypes.bfloat16}
OPERATORS = {
    "add": lambda a, b, c: a + b,
    "sub": lambda a, b, c: a - b,
    "mul": lambda a, b, c: a * b,
    "fma": T.fma,
    "neg": lambda a, b, c: -a,
    "abs": lambda a, b, c: abs(a),
    "min": lambda a, b, c: T.min(a, b),
    "max": lambda a, b, c: T.max(a, b),
    "literal": lambda a, b, c: a * 0.75,
}
on_both = pytest.mark.targets("sm_80", "sm_90a")


def words(seed, count=128):
    return np.random.default_rng(seed).integers(0, 1 << 32, count, dtype=np.uint32)


def rounded(exact, half):
    """To nearest even, from a fraction."""
    info = ml_dtypes.finfo(half)
    step = Fraction(2) ** (max(math.frexp(exact)[1] - 1, int(info.minexp)) - int(info.nmant))
    nearest = float(round(exact / step) * step)
    return nearest if abs(nearest) <= float(info.max) else np.copysign(np.inf, nearest)


def all_operators(pair, count):
    @T.prim_func
    def kernel(
        x: T.Tensor((3, 2 * count), pair[:-2], alignment=4),
        out: T.Tensor((len(OPERATORS), 2 * count), pair[:-2], alignment=4),
    ):
        with T.Kernel(1, threads=count):
            pairs, results, i = T.view(x, dtype=pair), T.view(out, dtype=pair), T.get_thread_binding()
            for row, operator in enumerate(OPERATORS.values()):
                results[row, i] = operator(pairs[0, i], pairs[1, i], pairs[2, i])

    return kernel


@on_both
@pytest.mark.parametrize("pair", HALVES)
def test_each_half_is_rounded_once(machine, pair):
    half = HALVES[pair]
    bits = np.stack([words(seed) for seed in range(3)]).view(np.uint16)
    # Subnormals beside large factors, and then numbers of like size, whose sums cancel.
    bits[0, :32] &= 0x807F
    bits[:, 32:160] = bits[:, 32:160] & 0x87FF | 0x3800
    x = bits.view(half)
    x[:, -3:] = [[np.nan, np.inf, 1], [1, 0, np.nan], [1, 1, 1]]
    with np.errstate(all="ignore"):
        # The product quiets signalling NaNs, which NumPy's minimum would not skip.
        columns = x.astype(np.float64).T * 1

        def expected(operator, column):
            if operator in (OPERATORS["min"], OPERATORS["max"]) or not np.isfinite(column).all():
                rough = float(operator(*map(float, column)))
                return rounded(Fraction(rough), half) if np.isfinite(rough) else rough
            a, b, c = map(Fraction, column)
            return rounded(a * b + c if operator is T.fma else Fraction(operator(a, b, c)), half)

        wanted = [[expected(operator, column) for column in columns] for operator in OPERATORS.values()]
        assert_equal(run(machine, all_operators(pair, 128), x), wanted)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("pair", HALVES)
def test_no_half_goes_through_float32(target, pair):
    kernel = gs.compile(all_operators(pair, 32), target=target)
    assert "cvt" not in kernel.get_kernel_source()
    assert_clean_build(kernel.lowered())


@on_both
@pytest.mark.parametrize("table", [0x00, 0x6A, 0xCA, 0x96, 0x01, 0xFF])
def test_lop3(machine, table):
    a, b, c = (np.unpackbits(words(seed).view(np.uint8)) for seed in range(3))
    result = each_thread(machine, lambda *x: T.lop3(*x, table), "uint32", *map(words, range(3)))
    assert_equal(result, np.packbits(table >> 4 * a + 2 * b + c & 1).view(np.uint32))


@on_both
def test_prmt(machine):
    a, b, selector = map(words, range(3))
    nibbles = selector[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(np.stack([a, b], axis=1).view(np.int8), nibbles % 8, axis=1)
    wanted = np.where(nibbles < 8, picked, picked >> 7).view(np.uint32)[:, 0]
    assert_equal(each_thread(machine, T.prmt, "uint32", a, b, selector), wanted)


@on_both
@pytest.mark.parametrize("dtype", ["int8", "uint16", "float16"])
def test_extract_at_any_index_and_pack(machine, dtype):
    word, index = words(0) & 0xBFFFBFFF, np.arange(-64, 64, dtype=np.int32)
    parts = word.view(dtype).reshape(128, -1)
    taken = each_thread(machine, lambda x, i: T.extract(x, i, dtype), dtype, word, index)
    assert_equal(taken, parts[np.arange(128), index % parts.shape[1]])
    assert_equal(each_thread(machine, T.pack, "uint32", *parts.T), word)


@on_both
def test_conversions_to_pairs(machine):
    x = np.random.default_rng(0).normal(size=32).astype(np.float32)

    def body(value):
        pair = T.bfloat16x2(T.float16x2(value, 3)) * T.bfloat16(2) + T.bfloat16x2(0.0)
        return T.float32(T.extract(pair, 0)) + T.extract(pair, 1)

    twice_rounded = x.astype(np.float16).astype(ml_dtypes.bfloat16).astype(np.float32)
    assert_equal(each_thread(machine, body, "float32", x), 2 * twice_rounded + 6)


@on_both
def test_a_fragment_is_decoded_by_word(machine):
    @T.prim_func
    def kernel(Q: T.Tensor((64, 2), T.uint32), X: T.Tensor((8, 16), T.float16), Y: T.Tensor((64, 8))):
        with T.Kernel(1):
            x, w = T.alloc_shared((8, 16), T.float16), T.alloc_fragment((64, 16), T.float16)
            y = T.alloc_fragment((64, 8), T.float32)
            T.copy(X, x)
            for i, j in T.Parallel(64, 16):
                bits = T.lop3(Q[i, j // 8] >> j % 8 // 2 * 4, 0x000F000F, 0x64006400, 0xF0 & 0xCC | 0xAA)
                w[i, j] = T.extract(T.reinterpret(bits, T.float16x2) - 1032, j)
            T.gemm(w, x, y, transpose_B=True, clear_accum=True)
            T.copy(y, Y)

    q, x = words(0).reshape(64, 2), integers((8, 16), "float16")
    codes = (q[..., None] >> np.array([0, 16, 4, 20, 8, 24, 12, 28]) & 15).reshape(64, 16)
    assert_equal(run(machine, kernel, q, x), product(codes - 8, x.T))
    source = gs.compile(kernel, target=machine.target).get_kernel_source()
    assert source.count("gs::sub_rn_f16x2(") == 4
    assert "mov_b32" not in source


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p, tile: p / p, "operand of `div`"),
        (lambda p, tile: p < p, "operand of `lt`"),
        (lambda p, tile: p & p, "operand of `and`"),
        (lambda p, tile: T.floor(p), "operand of `floor`"),
        (lambda p, tile: T.float32(p), "converted to float32"),
        (lambda p, tile: T.if_then_else(p, 1, 2), "a condition"),
        (lambda p, tile: tile[p, 0], "must be an integer"),
        (lambda p, tile: p * T.float32(1), "combined with float32"),
        (lambda p, tile: p + 1e6, "combined with 1000000"),
        (lambda p, tile: T.float32(1, 2), "two values"),
        (lambda p, tile: T.pack(T.int8(1), T.int8(2)), "cannot fill a word"),
        (lambda p, tile: T.extract(T.uint32(1), 0), "cannot take None"),
        (lambda p, tile: T.prmt(T.int16(1), 0, 0), "32-bit word"),
        (lambda p, tile: T.lop3(p, p, p, 256), "the table"),
        (lambda p, tile: T.parameter("p", T.float16x2), "no array or number"),
        (lambda p, tile: T.copy(tile, T.alloc_shared((16, 16), T.float32)), "single numbers"),
        (lambda p, tile: T.gemm(tile, tile, T.alloc_fragment((16, 16), T.float32)), "single numbers"),
        (lambda p, tile: T.atomic_add(tile[0, 0], p), "single numbers"),
    ],
)
def test_misuse_is_refused(misuse, message):
    def kernel():
        with T.Kernel(1):
            misuse(T.float16x2(T.get_thread_binding()), T.alloc_shared((16, 16), T.float16x2))

    with pytest.raises(gs.CompileError, match=message):
        gs.compile(T.prim_func(kernel), target="sm_80").lowered()
