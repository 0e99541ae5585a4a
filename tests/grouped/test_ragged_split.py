"""Ragged products with float32 on tensor cores, in every precision mode, and with split-K."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.dispatch import ranking
from support.paths import on_paths
from support.pinning import Pin
from support.precision import ONE_TILE_PATH, SCHEME_OF, TILE_PATHS, any_bits, splitting, summed_in_order
from support.products import (
    assert_accurate,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)
from support.ragged import groups_of, ragged_reference


def run(path, product, *operands, precision="full", **options):
    call = splitting(precision, "ragged split").on(product)
    return path.matmul(*operands, call=call, precision=precision, **options)


@on_paths(*TILE_PATHS)
@pytest.mark.sweep
def test_each_group_of_rows_keeps_every_bit(path):
    """Each expert picks other columns of `x`. One huge element calls the guard, and NaN lies all around."""
    x, ends = any_bits(np.random.default_rng(0), (50, 256), high=60), np.array([5, 5, 44], np.int32)
    w = np.array([np.eye(256, 24, -24 * group, np.float32) for group in range(3)])
    x[7, 50], x[44:], w[1] = 2.0**100, np.nan, np.nan
    found = run(path, gs.ragged_matmul, x, w, ends, out=poisoned((50, 24), "float32"))
    assert_exact(found, np.concatenate([x[:5, :24], x[5:44, 48:72], np.zeros((6, 24))]))


@on_paths(*TILE_PATHS)
def test_an_outer_product_splits_long_groups_and_sums_short_ones_natively(path):
    rng, ends = np.random.default_rng(1), np.array([7, 7, 270], np.int32)
    x, y = random_values(rng, (280, 12), "float32"), random_values(rng, (280, 20), "float32")
    x[270:], y[270:], x[100, 3] = np.nan, np.nan, 2.0**70
    found = run(path, gs.ragged_outer, x, y, ends, out=poisoned((3, 12, 20), "float32"))
    assert_exact(found[0], summed_in_order(x[:7].T, y[:7]))
    assert (found[1] == 0).all()
    assert_accurate(found[2], x[7:270].T, y[7:270])


@on_paths(*ONE_TILE_PATH)
def test_other_layouts_and_an_epilogue_in_panels(path, monkeypatch):
    rng, ends = np.random.default_rng(2), np.array([9], np.int32)
    x, w, bias = (small_integers(rng, shape, "float32") for shape in [(12, 40), (1, 40, 512), (1, 512)])
    monkeypatch.setattr(ranking, "scratch_limit", lambda bytes_moved: 0)
    operands = laid_out(x, "transposed"), laid_out(w, "transposed"), ends
    found = run(path, gs.ragged_matmul, *operands, bias=bias, epilogue="relu", precision="bf16")
    assert_exact(found, np.maximum(reference(x, w[0]) + bias, 0) * (np.arange(12) < 9)[:, None])


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        ({}, "bf16x6"),
        ({"precision": "tf32x3"}, "f16x3"),
        ({"precision": "tf32"}, "f16"),
        ({"precision": "bf16"}, "bf16"),
        ({"precision": "native"}, "native"),
        ({"batch_invariant": True}, "native"),
    ],
)
def test_large_groups_are_split_where_the_mode_permits(options, arithmetic):
    x, w, ends = np.empty((4096, 1024), np.float32), np.empty((4, 1024, 1024), np.float32), np.zeros(4, int)
    with gs.simulate("sm_90a", multiprocessors=132):
        assert gs.explain(gs.ragged_matmul, x, w, ends, **options).arithmetic == arithmetic
        assert gs.explain(gs.ragged_outer, x, x, ends, **options).arithmetic == arithmetic


PRODUCTS = pytest.mark.parametrize("product", [gs.ragged_matmul, gs.ragged_outer], ids=lambda x: x.__name__)
# Groups that are short, empty, and across two blocks of scales. Ten more rows are in none. Only a long
# group of an outer product is split in every mode.
ENDS = {gs.ragged_matmul: np.array([7, 7, 134], np.int32), gs.ragged_outer: np.array([7, 7, 290], np.int32)}


def operands_for(product, draw, k=260):
    """NaN lies in all that belongs to no group."""
    is_outer, last = product is gs.ragged_outer, ENDS[product][-1]
    x, other = draw((last + 10, 12 if is_outer else k)), draw((last + 10, 20) if is_outer else (3, k, 20))
    x[last:] = other[np.s_[last:] if is_outer else 1] = np.nan
    return x, other


def check_bound(path, product, x, other, pin, precision):
    """Each group is within the bound of an ordinary product, and all else is zero."""
    with np.errstate(all="ignore"):
        expected = ragged_reference(product, x, other, ENDS[product])
    bound, out = np.zeros(expected.shape), laid_out(poisoned(expected.shape, "float32"), "padded")
    for group, rows in enumerate(groups_of(ENDS[product])):
        is_outer = product is gs.ragged_outer
        place, a, b = (group, x[rows].T, other[rows]) if is_outer else (rows, x[rows], other[group])
        bound[place] = gs.error_bound(a, b, precision=precision)
    path.matmul(x, other, ENDS[product], call=pin.on(product), precision=precision, out=out)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(out[~finite], expected[~finite])
    assert np.isfinite(bound[finite]).all()
    wrong = ~(np.abs(out[finite] - expected[finite]) <= bound[finite])
    assert not wrong.any(), np.argwhere(finite)[wrong]
    assert_surroundings_intact(out)


def wide_ranging(product):
    """The largest values meet zeros, so each sum depends on those that float16 slices would lose."""
    rng = np.random.default_rng(4)
    x, other = operands_for(product, lambda shape: random_values(rng, shape, "float32"))
    if product is gs.ragged_outer:
        x[[3, 100]], other[[3, 100]], x[200, 5] = 2.0**60, 0, np.inf
    else:
        x[:100, 9], other[[0, 2], 9], x[130, 5] = 2.0**60, 0, np.inf
    return x, other


@on_paths(*ONE_TILE_PATH)
@PRODUCTS
@pytest.mark.parametrize("precision", SCHEME_OF)
@pytest.mark.sweep
def test_every_mode_keeps_its_bound(path, product, precision):
    rng = np.random.default_rng(3)
    x, other = operands_for(product, lambda shape: random_values(rng, shape, "float32"))
    check_bound(path, product, x, other, splitting(precision, "ragged split"), precision)


@on_paths(*TILE_PATHS)
@PRODUCTS
@pytest.mark.sweep
def test_the_fallback_takes_what_float16_cannot_hold(path, product):
    precision = "tf32" if "sm_80" in path.name else "tf32x3"
    check_bound(path, product, *wide_ranging(product), splitting(precision, "ragged split"), precision)


def has_split_k(plan):
    assert "splitk_reduce" in [step.name for step in plan.steps]


@on_paths(*ONE_TILE_PATH)
@PRODUCTS
@pytest.mark.parametrize("precision", ["full", "tf32x3"])
@pytest.mark.sweep
def test_split_k_of_slices(path, product, precision):
    pin = Pin("ragged split", {"scheme": SCHEME_OF[precision], "parts": 2}, has_split_k)
    check_bound(path, product, *wide_ranging(product), pin, precision)


@pytest.mark.sweep
@on_paths(*TILE_PATHS)
@PRODUCTS
def test_split_k_with_an_epilogue(path, product):
    rng = np.random.default_rng(5)
    x, other = operands_for(product, lambda shape: small_integers(rng, shape, "bfloat16"), k=200)
    sums = ragged_reference(product, x, other, ENDS[product])
    c, bias = small_integers(rng, sums.shape, "float32"), small_integers(rng, (20,), "float32")
    out = laid_out(poisoned(sums.shape, "float32"), "padded")
    call = Pin("ragged", {"parts": 3}, has_split_k).on(product)
    path.matmul(
        x, other, ENDS[product], call=call, c=c, alpha=2, beta=-1, bias=bias, epilogue="relu", out=out
    )
    expected = np.maximum(2 * sums - c + bias, 0)
    if product is gs.ragged_matmul:
        expected[ENDS[product][-1] :] = 0
    assert_exact(out, expected)
    assert_surroundings_intact(out)
