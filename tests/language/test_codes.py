"""Buffers of 4-bit numbers and of float8_e8m0fnu, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, each_thread, integers, product, run

pytestmark = pytest.mark.targets("sm_90a")
NIBBLES = ["int4", "uint4", "float4_e2m1fn"]
BYTES = np.arange(256, dtype=np.uint8)


def values_of(octets, name):
    octets = octets.view(np.uint8)
    if name in NIBBLES:
        octets = np.stack([octets & 15, octets >> 4], -1).reshape(*octets.shape[:-1], -1)
    return octets.view(getattr(ml_dtypes, name)).astype(np.float32)


def array_for(octets, name):
    return octets.view({"int4": np.int8, "float8_e8m0fnu": ml_dtypes.float8_e8m0fnu}.get(name, np.uint8))


@pytest.mark.parametrize("name", [*NIBBLES, "float8_e8m0fnu"])
def test_every_code_is_read_from_a_tensor_a_view_and_a_word(machine, name):
    wanted = values_of(BYTES, name)

    @T.prim_func
    def kernel(X: T.Tensor(len(wanted), name), out: T.Tensor((2, len(wanted)))):
        with T.Kernel(1):
            staged = T.alloc_shared(256, T.uint8)
            T.copy(T.view(X, dtype=T.uint8), staged)
            T.copy(T.view(staged, dtype=name), out[0, :])
            for i in T.Parallel(*X.shape):
                out[1, i] = X[i]

    assert_equal(run(machine, kernel, array_for(BYTES, name)), [wanted, wanted])
    each = len(wanted) // 64
    words, index = BYTES.view(np.uint32).repeat(each), np.arange(len(wanted), dtype=np.int32)
    assert_equal(each_thread(machine, lambda x, i: T.extract(x, i, name), "float32", words, index), wanted)


@pytest.mark.targets("sm_80", "sm_90a")
def test_a_pipelined_product_with_4_bit_weights(machine):
    K = T.dynamic("K", multiple_of=32)

    @T.prim_func
    def kernel(X: T.Tensor((8, K), T.float16), W: T.Tensor((64, K), T.float4_e2m1fn), Y: T.Tensor((64, 8))):
        with T.Kernel(1):
            x, codes = T.alloc_shared((8, 32), T.float16), T.alloc_shared((64, 32), W.dtype)
            w, y = T.alloc_fragment((64, 32), T.float16), T.alloc_fragment((64, 8), T.float32)
            for k in T.Pipelined(K // 32, num_stages=2):
                T.copy(X[0, k * 32], x)
                T.copy(W[0, k * 32], codes)
                T.copy(codes, w)
                T.gemm(w, x, y, transpose_B=True, clear_accum=k == 0)
            T.copy(y, Y)

    x, w = integers((8, 96), "float16"), np.random.default_rng(0).integers(0, 256, (64, 48), np.uint8)
    assert_equal(run(machine, kernel, x, w), product(values_of(w, "float4_e2m1fn"), x.T))


@pytest.mark.parametrize("name", NIBBLES)
def test_a_copy_rounds_and_saturates(machine, name):
    @T.prim_func
    def kernel(X: T.Tensor((4, 64)), out: T.Tensor((4, 64), name)):
        with T.Kernel(2) as half:
            T.copy(X[:2, half * 32 : half * 32 + 32], out[0, half * 32])
            codes = T.alloc_fragment((2, 32), name)
            for i, j in T.Parallel(2, 32):
                codes[i, j] = T.cast(X[2 + i, half * 32 + j], name)
            T.copy(codes, out[2, half * 32])

    x = np.arange(-128, 128, dtype=np.float32).reshape(4, 64) / 8
    x[0, :3] = np.inf, -np.inf, -0.0
    limits = {"int4": (-8, 7), "uint4": (0, 15)}.get(name, (-6, 6))
    wanted = x.clip(*limits).astype(getattr(ml_dtypes, name)).astype(np.float32)
    found = values_of(run(machine, kernel, x), name)
    assert_equal(found, wanted)
    assert_equal(np.signbit(found), np.signbit(wanted))


def test_a_product_of_int4(machine):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), T.int4), B: T.Tensor((16, 64), T.int4), C: T.Tensor((64, 16), T.int32)):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 32), T.int4), T.alloc_shared((16, 32), T.int4)
            c = T.alloc_fragment((64, 16), T.int32)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 32], a)
                T.copy(B[0, k * 32], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=k == 0)
            T.copy(c, C)

    a, b = np.split(np.random.default_rng(0).integers(-128, 128, (80, 32), np.int8), [64])
    assert_equal(run(machine, kernel, a, b), product(values_of(a, "int4"), values_of(b, "int4").T))


@pytest.mark.parametrize("name", NIBBLES)
def test_a_product_with_float8_rounds_no_code(machine, name):
    @T.prim_func
    def kernel(A: T.Tensor((16, 32), name), B: T.Tensor((32, 32), T.float8_e5m2), C: T.Tensor((16, 32))):
        with T.Kernel(1, threads=32):
            b, c = T.alloc_shared((32, 32), B.dtype), T.alloc_fragment((16, 32), T.float32)
            T.copy(B, b)
            T.gemm(A, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a = BYTES.reshape(16, 16).view(np.int8 if name == "int4" else np.uint8)
    assert_equal(run(machine, kernel, a, np.eye(32).astype(ml_dtypes.float8_e5m2)), values_of(a, name))


def assign(codes):
    codes[0, 0] = 1


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda codes: T.alloc_shared((16, 7), T.int4), "not known to be even"),
        (lambda codes: T.copy(codes[:, 1:3], T.alloc_shared((16, 2), T.int4)), "not known to be even"),
        (lambda codes: T.copy(codes, T.alloc_shared((16, 16), T.int8)), "unequal shapes"),
        (lambda codes: T.copy(T.alloc_shared(8, T.float32), T.alloc_shared(8, T.float8_e8m0fnu)), "rounded"),
        (lambda codes: T.alloc_var(T.int4), "no scalar is of int4"),
        (lambda codes: T.view(T.alloc_local(8, T.int4), dtype=T.int8), "view of codes"),
        (lambda codes: T.reduce_max(codes, T.alloc_fragment(16, T.int32)), "T.copy can widen"),
        (assign, "shares its byte"),
    ],
)
def test_misuse_is_refused(misuse, message):
    def kernel():
        with T.Kernel(1):
            misuse(T.alloc_shared((16, 32), T.int4))

    with pytest.raises(gs.CompileError, match=message):
        T.prim_func(kernel)


def test_a_result_may_be_of_four_bits(machine):
    @gs.jit
    def narrow(x):
        x: T.Tensor(64, T.uint8)
        y = T.empty(64, T.uint4)
        with T.Kernel(1):
            codes = T.alloc_fragment(64, T.uint4)
            T.copy(x, codes)
            T.copy(codes, y)
        return y

    x = BYTES[:64] % 13
    assert_equal(machine.get(narrow(machine.put(x))), x[::2] | x[1::2] << 4)
