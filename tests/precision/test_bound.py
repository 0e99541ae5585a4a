"""`gs.error_bound` is never exceeded, and is not much larger than it has to be."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith.bench.accuracy import data
from gemmsmith.core.precision import MODES
from support.paths import on_paths
from support.precision import ONE_TILE_PATH, SCHEME_OF, side_for, split
from support.products import dtype_of, is_integer, random_values, widened

TYPES = ("float32", "complex64", "float64", "complex128", "float16", "bfloat16", "float8_e4m3fn", "int8")


def _assert_within_bound(result, a, b, c=None, **options):
    wide = np.clongdouble if result.dtype.kind == "c" else np.longdouble
    exact = options.get("alpha", 1) * (widened(a).astype(wide) @ widened(b).astype(wide))
    if c is not None:
        exact = exact + options.get("beta", 1) * widened(c).astype(wide)
    bound = gs.error_bound(a, b, c, **options)
    assert (bound.shape, bound.dtype) == (result.shape, np.float64)
    assert ((np.abs(widened(result) - exact) <= bound) | (bound == np.inf)).all()
    return bound


@st.composite
def _calls(draw, largest):
    dtype, rng = draw(st.sampled_from(TYPES)), np.random.default_rng(draw(st.integers(0, 99)))
    m, n, k = (draw(st.integers(1, largest)) for _ in range(3))
    arrays = [
        random_values(rng, shape, dtype) for shape in ((m, k), (k, n), (m, n))[: draw(st.integers(2, 3))]
    ]
    if not is_integer(dtype):
        shift, same_sign = draw(st.sampled_from([0, 0, -12, -70])), draw(st.booleans())
        arrays = [((np.abs(x) if same_sign else x) * 2.0**shift).astype(x.dtype) for x in arrays]
    options = {"precision": draw(st.sampled_from(MODES)), "alpha": draw(st.sampled_from([1, 1, 0.1, -3]))}
    if len(arrays) == 3:
        options["beta"] = draw(st.sampled_from([1, 0.3]))
    if "complex" not in dtype and (dtype != "int8" or options["alpha"] == 0.1):
        options["out_dtype"] = draw(
            st.sampled_from([None, "float32", "bfloat16", "float16", "int8", "float8_e4m3fn"])
        )
    return arrays, options


@on_paths("cpu", "card-cublas")
@given(st.data())
def test_no_call_exceeds_its_bound(path, drawn):
    for _ in range(3 if path.name == "cpu" else 1):
        arrays, options = drawn.draw(_calls(200))
        if path.impl != "cublas" or not is_integer(arrays[0].dtype):
            _assert_within_bound(path.matmul(*arrays, **options), *arrays, **options)


@on_paths("sm_90a", "card-tile")
@settings(max_examples=8)
@given(_calls(24))
def test_no_tile_kernel_exceeds_its_bound(path, call):
    arrays, options = call
    _assert_within_bound(path.matmul(*arrays, **options), *arrays, **options)


@pytest.mark.sweep
@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize("mode", SCHEME_OF)
def test_split_products_stay_within_it_at_their_worst(path, mode):
    a, b = data.operands("same-sign", side_for(path), side_for(path), 256)
    # Just below a tie, where rounding loses the most and always in the same direction.
    worst = 1 + 2.0 ** -(8 if mode in ("full", "bf16") else 11) - 2.0**-23
    a[:8], b[:, :8] = worst, worst
    result = split(path, a, b, precision=mode)
    assert np.isfinite(_assert_within_bound(result, a, b, precision=mode)).all()


@on_paths("card-cublas")
@pytest.mark.parametrize("mode", ["tf32", "bf16"])
@pytest.mark.parametrize("shifts", [(0, 0), (-135, 40), (-70, -70)])
def test_the_rounding_modes_of_cublas_stay_within_it(path, mode, shifts):
    a, b = map(np.ldexp, data.operands("same-sign", 256, 256, 512), shifts)
    _assert_within_bound(path.matmul(a, b, precision=mode), a, b, precision=mode)


@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize("k", [1, 2, 256, 100000])
def test_full_is_within_four_times_the_textbook_bound(dtype, k):
    a, b = (random_values(np.random.default_rng(0), shape, dtype) for shape in ((3, k), (k, 4)))
    a[0] = 0
    textbook, bound = k * 2.0**-24 * np.abs(widened(a)) @ np.abs(widened(b)), gs.error_bound(a, b)
    assert (textbook <= bound).all() and (bound <= 4 * textbook).all()


def test_a_sum_that_loses_every_term_nearly_reaches_it():
    a = np.array([1] + [2.0**-24] * 99, np.float32)
    lost = 99 * 2.0**-24
    assert lost <= gs.error_bound(a, np.ones(100, np.float32)) <= 1.05 * lost


def test_it_is_infinite_exactly_where_the_result_may_not_be_finite():
    a = np.array([[1, 1], [np.inf, 1], [np.nan, 1], [3e38, -3e38], [300, 0]], np.float32)
    b = np.full((2, 1), 300, np.float32)
    assert np.isinf(gs.error_bound(a, b)).ravel().tolist() == [False, True, True, True, False]
    assert np.isinf(gs.error_bound(a, b, out_dtype="float16")).ravel().tolist() == [False, *[True] * 4]


def test_dropped_terms_and_exact_sums_have_no_error():
    nan, integers = np.full((2, 2), np.nan, np.float32), np.full((2, 64), 127, np.int8)
    assert not gs.error_bound(nan, nan, nan, alpha=0, beta=0).any()
    assert not gs.error_bound(integers, integers.T).any()
    assert gs.error_bound(nan[:0], nan).shape == (0, 2)


def test_it_follows_the_mode_only_for_float32():
    a = np.ones((2, 8), np.float32)
    with gs.precision("bf16"):
        assert (gs.error_bound(a, a.T) > 8 * 2.0**-7).all()
        narrow = a.astype(dtype_of("bfloat16"))
        assert (gs.error_bound(narrow, narrow.T) == gs.error_bound(narrow, narrow.T, precision="full")).all()


def test_it_leaves_out_alone_and_checks_the_call():
    a, out = np.ones((2, 2), np.float32), np.full((2, 2), 7, np.float16)
    assert (gs.error_bound(a, a, out=out) > 2.0**-11).all() and (out == 7).all()
    with pytest.raises(gs.ArgumentError, match="2 columns but b has 1 rows"):
        gs.error_bound(a, a[:1])


@pytest.mark.gpu
def test_it_is_of_the_first_arrays_library_and_on_its_device():
    torch = pytest.importorskip("torch")
    a = torch.randn(64, 64, device="cuda", dtype=torch.complex64)
    exact = a.conj().to(torch.complex128) @ a.to(torch.complex128)
    assert ((gs.matmul(a.conj(), a) - exact).abs() <= gs.error_bound(a.conj(), a)).all()


def _with_peak_memory(function, *arguments, **options):
    tracemalloc.start()
    try:
        return function(*arguments, **options), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("side", ["a", "b"])
def test_a_diagonal_operand_is_not_expanded(side):
    v, x = np.random.default_rng(0).standard_normal((2, 100_000), np.float32)
    a, b = (gs.diagonal(v), x) if side == "a" else (x, gs.diagonal(v))
    gs.error_bound(gs.diagonal(v[:2]), x[:2])
    bound, peak = _with_peak_memory(gs.error_bound, a, b)
    assert peak < 1.5 * bound.nbytes
    np.testing.assert_allclose(bound, 2.0**-24 * np.abs(widened(v) * x), rtol=0.02)
    found, peak = _with_peak_memory(gs.diagnose, a, b, v * x)
    assert found.likely == "full" and peak < 10 * bound.nbytes


@pytest.mark.parametrize("shape", [(4000, 4000), (40, 400, 1000)])
def test_a_broadcast_operand_is_not_expanded(shape):
    a, b = np.broadcast_to(np.float32(2), shape), np.ones(shape[-1], np.float32)
    bound, peak = _with_peak_memory(gs.error_bound, a, b)
    assert peak < a.size
    np.testing.assert_allclose(bound, 2 * len(b) ** 2 * 2.0**-24, rtol=0.02)


def test_panels_and_stretches_make_up_the_whole_bound():
    rng = np.random.default_rng(0)
    a, b, c = (random_values(rng, shape, "float32") for shape in ((2, 70, 5000), (5000, 50), (70, 1)))
    sizes = np.abs(widened(a)) @ np.abs(widened(b))
    np.testing.assert_allclose(gs.error_bound(a, b, c), 5000 * 2.0**-24 * (sizes + np.abs(c)), rtol=0.02)


@pytest.mark.parametrize("uplo", ["lower", "upper"])
def test_a_structured_operand_has_the_bound_of_its_dense_form(uplo):
    a, b = random_values(np.random.default_rng(0), (2, 200, 200), "complex64")
    half = np.tril(a, -1) if uplo == "lower" else np.triu(a, 1)
    forms = [
        (gs.hermitian(a, uplo), half + half.conj().T + np.diag(a.diagonal().real)),
        (gs.symmetric(a, uplo).H, (half + half.T + np.diag(a.diagonal())).conj()),
        (gs.triangular(a, uplo, unit=True).T, half.T + np.eye(200, dtype=a.dtype)),
    ]
    for marked, dense in forms:
        np.testing.assert_allclose(gs.error_bound(marked, b), gs.error_bound(dense, b), rtol=1e-12)
        assert gs.diagnose(b, marked, b @ dense).likely == "full"
