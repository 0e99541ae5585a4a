"""`gs.jit` in both styles."""

from __future__ import annotations

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, integers, plain_gemm, poisoned, product

pytestmark = pytest.mark.targets("sm_90a")
X = integers((4, 8))


@gs.jit
def affine(x, bias=None, slope=2, block=4):
    M, N = T.const("M, N")
    x: T.Tensor[[M, N], x.dtype]
    bias: T.Tensor(N, "float32")
    assert M % block == 0
    y = T.empty((M, N), "float32")
    with T.Kernel(len(range(0, M, block)), threads=32) as row:
        for i, j in T.Parallel(block, N):
            y[row * block + i, j] = slope * x[row * block + i, j] + (0 if bias is None else bias[j])
    return y


def test_a_function_that_returns_a_prim_func(machine):
    @gs.jit(out_idx=[-1])
    def gemm(m, n, k, dtype=T.float16):
        return plain_gemm(m, n, k, dtype)

    a, b = integers((64, 32), "float16"), integers((32, 64), "float16", seed=1)
    assert_equal(machine.get(gemm(64, 64, 32)(machine.put(a), machine.put(b))), product(a, b))
    assert gemm(64, 64, 32) is gemm(64, 64, 32) is not gemm(64, 64, 64)
    assert gemm.get_kernel_source(64, 64, 32) == gemm(64, 64, 32).get_kernel_source()


def test_the_direct_style_specialises_on_sizes_types_and_values(machine):
    wide, bias = integers((8, 3), "float16"), np.arange(8, dtype=np.float32)
    for _ in range(2):
        assert_equal(machine.get(affine(machine.put(X))), 2 * X)
        assert_equal(machine.get(affine(machine.put(wide))), 2 * wide)
        assert_equal(machine.get(affine(machine.put(X.astype(np.int8)))), 2 * X)
        assert_equal(machine.get(affine(machine.put(X), machine.put(bias), slope=0.5)), X / 2 + bias)


def test_equal_numbers_of_different_kinds_are_different_kernels(machine):
    signs = [np.signbit(machine.get(filled(machine.put(X), zero))).all() for zero in (0, 0.0, -0.0)]
    assert signs == [False, False, True]


@gs.jit
def filled(x: T.Tensor((4, 8), "float32"), value):
    with T.Kernel(1, threads=32):
        T.fill(x, value)
    return x


def test_dynamic_sizes_and_scalars_need_one_kernel(machine):
    @gs.jit
    def split(x, limit: T.float32, low):
        M, step = T.dynamic("M"), T.const("step")
        x: T.StridedTensor(M, (step,), "float32")
        low: T.float32
        above, count = T.empty(M, dtype="bool"), T.empty(1, "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(M):
                above[i] = low < x[i] < limit
            T.fill(count, M)
        return above, count

    values = np.arange(40, dtype=np.float32)
    for x, limit in ((values[:9], 5), (values, 30), (values[::2], 9)):
        above, count = split(machine.put(x), limit, 1)
        assert_equal(machine.get(above), (x > 1) & (x < limit))
        assert machine.get(count) == len(x)
    assert split.compile(machine.put(values[:9])) is split.compile(step=1) is not split.compile(step=2)


def test_compile_needs_no_arrays():
    @gs.jit(target="sm_80")
    def transpose(x, y, dtype: T.dtype = T.float32):
        M, N = T.const("M N")
        x: T.Tensor((M, N), dtype)
        y: T.Tensor((N, M), dtype)
        with T.Kernel(1, threads=32):
            for i, j in T.Parallel(M, N):
                y[j, i] = x[i, j]

    kernel, y = transpose.compile(M=4, N=8), poisoned((8, 4), "float32")
    assert kernel.cubin.startswith(b"\x7fELF")
    assert kernel is transpose.compile(X, y)
    with gs.simulate("sm_80"):
        assert kernel(X, y) is None
    assert_equal(y, X.T)
    with pytest.raises(gs.ArgumentError, match="needs the size N: pass an array for x, or N="):
        transpose.compile(M=4)
    with pytest.raises(gs.CompileError, match="`K` is neither a parameter nor"):
        transpose.compile(M=4, N=8, K=1)


def test_each_closure_value_has_its_own_kernel(machine):
    def make(value):
        @gs.jit
        def constant():
            out = T.empty(4, "int32")
            with T.Kernel(1, threads=32):
                T.fill(out, value)
            return out

        def change(new):
            nonlocal value
            value = new

        return constant, change

    (first, change), (second, _) = make(1), make(2)
    assert [machine.get(function())[0] for function in (first, second)] == [1, 2]
    change(3)
    assert machine.get(first())[0] == 3


@pytest.mark.parametrize(
    ("arguments", "named", "kind", "words"),
    [
        ((X[0],), {}, gs.ArgumentError, "x must have 2 axes"),
        ((X, X[0, :4]), {}, gs.ArgumentError, "axis 0 of bias"),
        ((X, X[0].astype(np.float64)), {}, gs.ArgumentTypeError, "bias must hold float32"),
        (("text",), {}, gs.ArgumentTypeError, "x cannot be used"),
        ((X,), {"slope": X}, gs.ArgumentTypeError, "slope is an array, but has no annotation"),
        ((X,), {"x": X}, gs.ArgumentTypeError, "once each"),
        ((X,), {"colour": "red"}, gs.ArgumentTypeError, "no parameter colour"),
        ((X,), {"block": 3}, gs.CompileError, "assert M % block == 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls(arguments, named, kind, words):
    with gs.simulate("sm_80"), pytest.raises(kind, match=words):
        affine(*arguments, **named)


def test_a_function_of_neither_style_is_refused():
    @gs.jit
    def nothing():
        return 3

    with pytest.raises(gs.ArgumentTypeError, match="nothing returned 3"):
        nothing()
