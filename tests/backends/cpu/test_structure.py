"""Structured products that save work on the CPU: `gram`, `x.T @ x`, and a triangle times vectors."""

import itertools
import tracemalloc

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.cpu import panels
from support.cpu import at_the_end_of_memory, laid_out, poisoned, random
from support.processors import on


def small_integers(rng, shape, dtype):
    """Their sums are exact in any order."""
    values = rng.integers(-3, 4, (2, *shape))
    return (values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]).astype(dtype)


def wide(x):
    return x.astype(np.complex128)


@pytest.mark.usefixtures("llvmlite", "small_blocks", "four_cores")
@pytest.mark.parametrize(
    ("processor", "dtype"),
    [("host", "float64"), ("host", "bfloat16"), ("znver4", "int8")],
    indirect=["processor"],
)
def test_generated_gram_updates_both_halves(processor, dtype):
    rng, total = np.random.default_rng(0), {"bfloat16": "float32", "int8": "int32"}.get(dtype, dtype)
    for (n, k), layout, transposed in zip(
        ((301, 270), (2, 5), (97, 33)),
        ("padded", "padded columns", "rows"),
        (False, False, True),
        strict=True,
    ):
        p, c = (laid_out(small_integers(rng, *x), layout) for x in (((2, n, k), dtype), ((2, n, n), total)))
        expected = 2 * wide(c) - wide(p) @ wide(p).mT
        gs.plan(gs.gram, p, c, alpha=-1, beta=2, out=c, kernel="gram", knobs={"transposed": transposed})(
            p, c, out=c
        )
        np.testing.assert_array_equal(c, expected)


@pytest.mark.parametrize("dtype", ["complex64", "float16", "int8"])
def test_gram_in_panels_finishes_each_half_on_its_own(dtype, monkeypatch):
    monkeypatch.setattr(panels, "_SMALLEST_MIRRORED_SIDE", 16)
    rng = np.random.default_rng(1)
    p = small_integers(rng, (2, 41, 1100), dtype)
    c, scale, bias = (small_integers(rng, x, "float32") for x in ((41, 41), (41, 1), (41,)))
    options = {"alpha": 2.0, "scale_a": scale, "bias": bias, "epilogue": lambda x: -x}
    out = poisoned((2, 41, 41), np.result_type(dtype, "float32"))
    gs.plan(gs.gram, p, c, out=out, kernel="gram_panels", **options)(p, c, out=out, scale_a=scale, bias=bias)
    np.testing.assert_array_equal(out, -(2 * scale * (wide(p) @ wide(p).conj().mT) + c + bias))


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_gram_in_place_needs_no_temporary_of_its_size(dtype):
    p, c = np.ones((1500, 16), dtype), np.zeros((1500, 1500), dtype)
    plan = gs.plan(gs.gram, p, c, alpha=-1, out=c)
    tracemalloc.start()
    plan(p, c, out=c)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < c.nbytes / 4
    assert (c == -16).all()


@pytest.mark.usefixtures("either_install")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex128"])
@pytest.mark.parametrize("shape", [(300, 151), (7, 5), (3, 9, 4)])
def test_a_product_with_its_own_transpose_is_recognised(dtype, shape):
    x, y = (random(np.random.default_rng(seed), shape, dtype) for seed in range(2))
    assert gs.explain(x.mT, x).problem.pattern.gram and not gs.explain(x.mT, y).problem.pattern.gram
    # A remembered call must tell the two apart, in either order.
    for multiply in (gs.matmul, gs.plan(x.mT, x), lambda a, b: gs.matmul(a, b, alpha=1.0)):
        for other in (x, x, x, y, y, y, x):
            out = multiply(x.mT, other)
            np.testing.assert_allclose(wide(out), wide(x).mT @ wide(other), 2**-8, 1e-3)
            assert (out == out.mT).all() == (other is x)


def whole(a, kind, uplo):
    stored = np.tril(a) if uplo == "lower" else np.triu(a)
    beside = stored * ~np.eye(a.shape[-1], dtype=bool)
    if kind == "hermitian":
        return beside + beside.conj().mT + (stored - beside).real
    return {"symmetric": stored + beside.mT, "triangular": stored, "unit": beside + np.eye(a.shape[-1])}[kind]


def declared(a, kind, uplo):
    return gs.triangular(a, uplo, unit=True) if kind == "unit" else getattr(gs, kind)(a, uplo)


@pytest.mark.usefixtures("llvmlite", "small_blocks", "four_cores")
@pytest.mark.parametrize(
    ("processor", "kind", "dtype"),
    [
        ("host", "symmetric", "float64"),
        ("host", "symmetric", "complex64"),
        ("host", "hermitian", "complex128"),
        ("host", "triangular", "float16"),
        ("host", "unit", "float32"),
        ("znver4", "symmetric", "bfloat16"),
        ("neoverse-n1", "hermitian", "complex128"),
    ],
    indirect=["processor"],
)
def test_a_triangle_times_vectors(processor, kind, dtype):
    rng, total = np.random.default_rng(2), np.result_type(dtype, "float32")
    for n, uplo, by_columns in itertools.product((2, 64, 83), ("lower", "upper"), (False, True)):
        a, x = small_integers(rng, (2, n, n), dtype), small_integers(rng, (n, 1 + n % 3), dtype)
        matrix = whole(wide(a), kind, uplo)
        a[:, ~np.tri(n, dtype=bool) if uplo == "lower" else np.tri(n, k=-1, dtype=bool)] = np.nan
        operand = declared(
            at_the_end_of_memory(a.mT).mT if by_columns else at_the_end_of_memory(a), kind, uplo
        )
        for factors, options, expected in (
            ((operand, x), {}, matrix @ wide(x)),
            ((gs.conj(x.T), operand.H), {"alpha": 2, "bias": 1}, 2 * (matrix @ wide(x)).conj().mT + 1),
        ):
            out = poisoned(expected.shape, total)
            gs.plan(*factors, out=out, kernel="matvec", **options)(*factors, out=out)
            np.testing.assert_array_equal(out, expected)


@on("host", "znver4")
@pytest.mark.parametrize("uplo", ["lower", "upper"])
def test_an_infinite_vector_meets_no_zero_of_the_other_triangle(llvmlite, processor, uplo):
    a, x = gs.symmetric(np.ones((21, 21), "bfloat16"), uplo), np.ones(21, "bfloat16")
    x[[2, 19]] = np.inf
    assert (gs.plan(a, x, kernel="matvec")(a, x) == np.inf).all()


@pytest.mark.parametrize(
    ("kind", "dtype", "kernel"), [("symmetric", "float32", "symv"), ("hermitian", "complex128", "hemv")]
)
def test_blas_multiplies_a_vector(kind, dtype, kernel):
    rng = np.random.default_rng(3)
    a, x, c = (small_integers(rng, shape, dtype) for shape in ((9, 9), (9,), (9,)))
    operand = declared(a.T, kind, "upper")
    assert gs.explain(operand, x).candidates[0].name == kernel
    np.testing.assert_array_equal(
        gs.matmul(operand, x, c, alpha=2, beta=3), 2 * whole(a.T, kind, "upper") @ x + 3 * c
    )


@pytest.mark.parametrize("dtype", ["float32", "complex128"])
def test_a_large_matrix_times_a_vector_takes_generated_code_in_each_call(llvmlite, dtype):
    rng = np.random.default_rng(4)
    a = small_integers(rng, (901, 901), dtype)
    matrix = whole(a, "hermitian", "lower")
    assert gs.explain(gs.hermitian(a), a[0]).candidates[0].name == "matvec"
    for x in a[:3]:
        np.testing.assert_array_equal(gs.hermitian(a) @ x, matrix @ x)
