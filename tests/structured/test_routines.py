"""The table: which routine serves a structured product, with which copies, and that each call is right."""

import itertools
import re

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.pinning import Pin
from support.products import assert_exact, laid_out, poisoned, reference, small_integers
from support.structured import TURNS, factor, multiply

VENDORS = ("cpu", "fake-cublas", "card-cublas")
ORDERS = ("dense", "transposed")
ROUTINES = [
    ("symm", "symmetric", "float64"),
    ("symm", "symmetric", "complex64"),
    ("symm", "hermitian", "float32"),
    ("hemm", "hermitian", "complex128"),
    ("trmm", "triangular", "float32"),
    ("trmm", "unit", "complex64"),
    ("syrk", "general", "float64"),
    ("herk", "general", "complex64"),
    ("dgmm", "diagonal", "complex128"),
]


@pytest.mark.sweep
@on_paths(*VENDORS)
@pytest.mark.parametrize(("routine", "kind", "dtype"), ROUTINES)
def test_each_routine_is_right_on_every_side_and_in_every_order(path, routine, kind, dtype):
    if path.name == "cpu" and routine == "dgmm":
        pytest.skip("BLAS has no dgmm")
    rng, served = np.random.default_rng(0), 0
    turns = TURNS[:2] if routine == "dgmm" else TURNS
    for left, uplo, turn, order in itertools.product((True, False), ("lower", "upper"), turns, ORDERS):
        own = factor(rng, (2, 5, 3 if kind == "general" else 5), dtype, kind, uplo=uplo, turn=turn)
        other = factor(rng, (5, 4) if left else (4, 5), dtype, "general", layout=order)
        a, b = (own, None) if kind == "general" else (own, other) if left else (other, own)
        product = a.dense @ (a.dense.mT.conj() if b is None else b.dense)
        c = small_integers(rng, product.shape, dtype) if uplo == "upper" else None
        out = laid_out(poisoned(product.shape, dtype), order)
        options = {"out": out} | ({} if c is None else {"alpha": 2, "beta": -3})
        try:
            multiply(path, a, b, c, pin=Pin(routine), **options)
            served += 1
        except gs.ArgumentError as error:
            assert "conjugation" in str(error)
            multiply(path, a, b, c, **options)
        assert_exact(out, product if c is None else 2 * product - 3 * c)
    # Two of the four turns conjugate a complex operand in a way that these routines cannot.
    assert served == 8 * (2 if routine in ("symm", "hemm") and "complex" in dtype else len(turns))


@pytest.mark.parametrize(
    ("operands", "words"),
    [
        (
            lambda x: (gs.triangular(x), x),
            "dtrmm.*side=R uplo=U trans=N diag=N.*copies b to the result first",
        ),
        (
            lambda x: (x, gs.triangular(x, "upper", unit=True).T),
            "dtrmm.*side=L uplo=L trans=T diag=U.*copies a",
        ),
        (lambda x: (gs.symmetric(x), x), r"dsymm.*\(side=R uplo=U\); no copies"),
        (lambda x: (gs.gram, x), "dsyrk.*mirrors"),
        (lambda x: (gs.triangular(x), gs.symmetric(x)), "dtrmm.*copies b with its other triangle filled in"),
        (lambda x: (gs.symmetric(x[::-1]), x), "dgemm.*copies a with its other triangle filled in"),
        (lambda x: (gs.diagonal(x[0]), x), "one pass.*no copies"),
    ],
)
def test_explain_names_the_routine_and_the_copies(operands, words):
    explanation = gs.explain(*operands(np.zeros((512, 512))))
    assert re.search(words, explanation.candidates[0].reason)


@on_paths("fake-cublas", "card-cublas")
def test_cublas_says_why_it_has_no_diagonal_product(path):
    rng = np.random.default_rng(0)
    half, single = (factor(rng, (4, 4), dtype, "diagonal") for dtype in ("float16", "float32"))
    with pytest.raises(gs.ArgumentError, match="no dgmm for float16"):
        multiply(path, half, factor(rng, (4, 4), "float16", "general"))
    with pytest.raises(gs.ArgumentError, match="would multiply the zeros"):
        multiply(path, single, single)


@on_paths(*VENDORS)
@pytest.mark.parametrize(
    ("routine", "kind"), [("symm", "symmetric"), ("trmm", "triangular"), ("syrk", "general")]
)
def test_an_update_in_place_reads_c_before_it_is_written(path, routine, kind):
    rng = np.random.default_rng(0)
    a, b = factor(rng, (6, 6), "float64", kind), factor(rng, (6, 6), "float64", "general")
    c = small_integers(rng, (6, 6), "float64")
    expected = reference(a.dense, a.dense.T if routine == "syrk" else b.dense, c, beta=2)
    assert_exact(
        multiply(path, a, None if routine == "syrk" else b, c, beta=2, out=c, pin=Pin(routine)), expected
    )
