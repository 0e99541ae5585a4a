"""`gs.diagnose` on results whose arithmetic is known."""

import math
from fractions import Fraction

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.accuracy import data
from support.paths import on_paths
from support.precision import rounded, summed_in_order
from support.products import dtype_of, random_values, reference

A, B = data.operands("normal", 70, 60, 512)
SIZES = [(2, 2, 4), (70, 60, 512)]


@pytest.mark.parametrize("kind", data.DENSE_KINDS)
@pytest.mark.parametrize("size", [*SIZES, (8, 8, 20000)])
def test_native_results_are_full(kind, size):
    a, b = data.operands(kind, *size)
    for d in (a @ b, summed_in_order(a, b)):
        found = gs.diagnose(a, b, d)
        assert found.likely == "full"
        assert 18 <= found.bits <= 24


@pytest.mark.parametrize("kind", data.DENSE_KINDS)
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(("likely", "bits"), [("tf32", 11), ("bf16", 8)])
def test_cut_inputs_are_recognised(kind, size, truncate, likely, bits):
    a, b = data.operands(kind, *size)
    found = gs.diagnose(a, b, rounded(a, bits, truncate) @ rounded(b, bits, truncate))
    assert found.likely == likely
    assert ("truncated" if truncate else "rounded") in str(found)
    assert kind != "normal" or abs(found.bits - bits) < 2


def test_tf32_is_seen_behind_a_truncating_sum():
    a, b = data.operands("same-sign", 64, 64, 4096)
    assert gs.diagnose(a, b, rounded(a, 11) @ rounded(b, 11) * np.float32(1 - 3e-5)).likely == "tf32"


def test_a_long_sum_of_equal_terms_is_not_blamed():
    a = np.full((4, 20000), 0.1, np.float32)
    assert gs.diagnose(a, a.T, summed_in_order(a, a.T)).likely == "full"


def test_other_causes():
    halves = A.astype(np.float16), B.astype(np.float16)
    narrow_sum = np.cumsum(halves[0][:, None] * halves[1].T, axis=-1, dtype=np.float16)[..., -1]
    wide = np.random.default_rng(0).standard_normal((40, 40))
    cases = {
        "tf32x3": (A, B, rounded(A, 16) @ rounded(B, 16)),
        "bf16": (A, B, (rounded(A, 8) @ rounded(B, 8)).astype(dtype_of("bfloat16"))),
        "full": (*halves, reference(*halves).astype(np.float16)),
        "narrow sum": (*halves, narrow_sum),
        "float32": (wide, wide, (wide.astype(np.float32) @ wide.astype(np.float32)).astype(np.float64)),
    }
    assert {likely: gs.diagnose(*case).likely for likely, case in cases.items()} == {x: x for x in cases}


@pytest.mark.parametrize("damage", [0.02, np.nan, np.inf])
def test_one_wrong_element_is_found(damage):
    d = A @ B
    d[37, 11] += damage
    found = gs.diagnose(A, B, d)
    assert (found.likely, found.worst) == ("wrong", (37, 11))
    assert "1 of its 4,200" in str(found)


def test_results_that_are_not_the_product_are_wrong():
    for d in (np.zeros((70, 60), np.float32), (A @ B)[::-1], A[:, :-16] @ B[:-16], np.full((70, 60), np.nan)):
        found = gs.diagnose(A, B, d)
        assert found.likely == "wrong"
        assert 0 <= found.bits < 4


def test_inf_and_nan_in_their_right_places_are_no_fault():
    a = A.copy()
    a[0, 0], a[1, 1], a[2] = np.inf, np.nan, 0
    assert gs.diagnose(a, B, summed_in_order(a, B)).likely == "full"
    assert gs.diagnose(a, B, summed_in_order(rounded(a, 11), rounded(B, 11))).likely == "tf32"


@pytest.mark.parametrize("dtype", ["complex64", "float64", "int8"])
@pytest.mark.parametrize(
    "shapes", [((9,), (9,)), ((2, 1, 3, 9), (4, 9, 5)), ((9,), (2, 9, 5)), ((3, 0), (0, 2)), ((0, 3), (3, 2))]
)
def test_any_shapes_and_types(shapes, dtype):
    a, b = (random_values(np.random.default_rng(0), shape, dtype) for shape in shapes)
    assert gs.diagnose(a, b, gs.matmul(a, b)).likely == "full"


def test_a_result_of_another_shape_is_refused():
    with pytest.raises(gs.ArgumentError, match=r"d has shape \(60, 70\), not \(70, 60\)"):
        gs.diagnose(A, B, (A @ B).T)


@on_paths("card-tile", "card-cublas")
@pytest.mark.parametrize("kind", ["normal", "same-sign"])
@pytest.mark.parametrize("mode", ["full", "native", "tf32"])
def test_results_on_a_card(path, kind, mode):
    a, b = map(path.put, data.operands(kind, 1024, 1024, 1024))
    found = gs.diagnose(a, b, gs.matmul(a, b, precision=mode, impl=path.impl))
    assert found.likely == ("tf32" if mode == "tf32" else "full"), found


def exactly(a, b):
    """The product of real matrices, rounded once."""
    a, b = (np.vectorize(Fraction, [object])(x) for x in (a, b))
    return (a @ b).astype(float)


def test_a_float64_result_is_judged_against_the_exact_sum():
    a, b = np.full(200_000, 0.1), np.ones(200_000)
    exact, plain = math.fsum(a), a.cumsum()[-1]
    assert gs.diagnose(a, b, np.array(exact)).bits == 53
    found, missed = gs.diagnose(a, b, np.array(plain)), abs(Fraction(plain) - 200_000 * Fraction(0.1))
    assert (found.likely, found.exact) == ("full", exact)
    assert found.bits == pytest.approx(-math.log2(missed / 20_000)) and found.bits < 42


@pytest.mark.parametrize("spread", [1, 30, 400])
def test_correctly_rounded_results_keep_every_bit(spread):
    rng = np.random.default_rng(0)
    a, b, c, d = np.ldexp(rng.random((4, 300, 4)), rng.integers(-spread, spread, (4, 300, 4)))
    assert gs.diagnose(a.T, b, exactly(a.T, b)).bits == 53
    parts = exactly(np.hstack([a.T, c.T]), np.block([[b, d], [-d, b]]))
    assert gs.diagnose((a + 1j * c).T, b + 1j * d, parts[:, :4] + 1j * parts[:, 4:]).bits == 53


def test_64_bit_integers_are_compared_exactly():
    a, b = np.int64([[2**60 + 1, 3]]), np.int64([[3], [5]])
    assert gs.diagnose(a, b, a @ b).likely == "full"
    found = gs.diagnose(a, b, a @ b + 1)
    assert found.likely != "full" and found.bits == pytest.approx(math.log2(3 * 2**60))


def printed(values, style):
    return np.vectorize(lambda x: float(style % x))(values).astype(values.dtype)


@pytest.mark.parametrize(
    ("dtype", "style"),
    [("f4", "%.4f"), ("f4", "%.1f"), ("f4", "%.3e"), ("f8", "%.4f"), ("f8", "%.8f"), ("f8", "%g")],
)
@pytest.mark.parametrize("size", [(3, 3, 3), (20, 20, 64)])
def test_a_printed_result_is_inconclusive(dtype, style, size):
    a, b = (x.astype(dtype) / 3 for x in data.operands("normal", *size))
    d = printed(a @ b, style)
    assert gs.diagnose(a, b, d).likely == "inconclusive"
    assert gs.diagnose(a, b, d.astype(float)).likely == "inconclusive"
    assert style == "%.1f" or gs.diagnose(printed(a, style), printed(b, style), d).likely == "inconclusive"
    d[1, 1] += 5
    assert gs.diagnose(a, b, d).likely == "wrong"


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_a_result_that_passed_through_a_narrower_type_is_inconclusive(narrow):
    found = gs.diagnose(A, B, (A @ B).astype(dtype_of(narrow)).astype(np.float32))
    assert found.likely == "inconclusive" and "d was rounded to" in found.cause


def test_printing_does_not_hide_a_larger_error():
    assert gs.diagnose(A, B, printed(rounded(A, 11) @ rounded(B, 11), "%.4f")).likely == "tf32"
