"""What is offered, what it says of itself, and the memory that it uses."""

import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends.cpu import engines, library
from gemmsmith.dispatch.families import offers, restore
from gemmsmith.planner.algorithm import Refusal
from gemmsmith.planner.steps import bind
from gemmsmith.runtime.native import compiler
from support.cpu import Product, assert_close, laid_out, poisoned, random


def peak_bytes(product):
    tracemalloc.start()
    try:
        product.run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("layouts", list(itertools.product(["padded", "columns"], repeat=3)))
def test_transposed_views_and_updates_in_place_copy_nothing(layouts):
    a, b, c = (laid_out(np.ones((200, 200)), layout) for layout in layouts)
    product = Product(a, b, c, alpha=2.0, beta=3.0, out=c)
    assert product.best.reason.count("(dgemm(") == 1
    assert product.best.reason.endswith("no copies)")
    # The first plan of a process compiles a line of Python.
    gs.plan(a, b, c, alpha=2.0, beta=3.0, out=c)
    assert peak_bytes(product) < c.nbytes / 10
    assert (c == 403).all()


def test_a_copy_is_named():
    a = np.ones((40, 40), np.float32)
    assert Product(a[:, ::2], a[:20]).best.reason.endswith("copies a to float32 panels)")
    assert Product(a, a, a).best.reason.endswith("copies c into out first)")


def test_the_log_tells_the_routine_and_its_arguments(caplog):
    a, b = np.ones((20, 30), np.float32), np.ones((40, 30), np.float32).T
    with caplog.at_level("DEBUG", "gemmsmith"):
        Product(a, b, alpha=0.5).run()
        Product(a, b[:, :1]).run()
    gemm, gemv = (line for line in caplog.messages if line.startswith("sgem"))
    assert gemm.startswith(
        f"sgemm(transa=T, transb=N, m=40, n=20, k=30, alpha=0.5, a={b.ctypes.data:#x}, lda=30"
    )
    assert gemv.startswith("sgemv(trans=T, m=30, n=20,")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(compiler, "available", lambda: False)
    a = np.ones((9000, 3, 3), np.float32)
    product = Product(a, a)
    assert product.best.name == "numpy"
    assert "gemmsmith[cpu]" in product.verdicts["tiny"].reason


def test_restore():
    product = Product(np.ones((3, 3)), np.ones((3, 3)))
    assert restore("blas", product.problem, None, "direct", {}).reason in product.best.reason
    assert isinstance(restore("blas", product.problem, None, "direct", {"tile": 4}), Refusal)
    assert isinstance(restore("blas", product.problem, None, "other", {}), Refusal)


@pytest.mark.parametrize(("alpha", "beta", "expected"), [(2, 3, 11), (0, 3, 3), (2, 0, 8), (0, 0, 0)])
def test_scalars_in_memory_drop_their_term_when_zero(alpha, beta, expected):
    a, c = (np.ones((4, 4), np.float32) if x else poisoned((4, 4), np.float32) for x in (alpha, beta))
    # A call reads host scalars at once, so this plan is bound by hand.
    problem = replace(Product(a, a, c).problem, alpha="device", beta="device")
    scalars, names = np.array([[alpha], [beta]], np.float32), ["a", "b", "c", "alpha", "beta", "out"]
    able = {each.name: each.plan for each in offers("blas", problem, None) if not isinstance(each, Refusal)}
    assert "numpy" in able
    for plan in able.values():
        out, (_owner, scratch) = poisoned((4, 4), np.float32), host_memory(plan.scratch_bytes)
        bind(plan, None, names)(0, [*(x.ctypes.data for x in (a, a, c, *scalars, out)), scratch])
        assert (out == expected).all()


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_broadcast_is_not_expanded(dtype):
    product = Product(np.ones((3, 64, 64), dtype), np.ones((4096, 3, 64, 1), dtype))
    assert peak_bytes(product) < 10 * 2**20
    assert (product.out == 64).all()


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "options"),
    [
        (1, 1, 2**24, "float8_e5m2", {}),
        (5000, 5000, 2, "int8", {"alpha": 0.5, "out_dtype": "int8"}),
        (5000, 5000, 2, "int8", {"out_dtype": "float8_e4m3fn"}),
        (1, 5000, 5000, "int8", {}),
        (2000, 2000, 2, "complex64", {"alpha": 1j, "batch_invariant": True}),
    ],
)
def test_memory_stays_within_twice_the_operands_and_64_mib(m, n, k, dtype, options):
    product = Product(np.ones((m, k), dtype), np.ones((k, n), dtype), **options)
    assert peak_bytes(product) <= 2 * product.problem.bytes_moved + 64 * 2**20


@pytest.fixture
def use_library(monkeypatch):
    engines._call.cache_clear()
    yield lambda blas: monkeypatch.setattr(library, "load", lambda: blas)
    engines._call.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize("n", [1, 30])
def test_scipy_serves_where_numpy_has_another_blas(dtype, n, use_library):
    use_library(library.from_scipy())
    rng = np.random.default_rng(0)
    product = Product(random(rng, (20, 40), dtype), random(rng, (40, n), dtype), alpha=-2.0)
    assert "SciPy" in product.best.reason
    assert_close(product)


def test_a_stride_beyond_32_bits_never_reaches_a_32_bit_blas(use_library):
    use_library(library.from_scipy())
    problem = Product(np.ones((20, 20)), np.ones((20, 20))).problem
    far = problem.replacing(a=replace(problem.a, row_stride=2**31))
    assert isinstance(restore("blas", far, None, "direct", {}), Refusal)
    assert "copies a" in restore("blas", far, None, "gemm", {}).reason
