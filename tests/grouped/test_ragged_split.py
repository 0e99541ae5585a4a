"""Ragged float32 products in bfloat16 pieces."""

from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.grouped import backend, split
from gemmsmith.core.precision import SCHEMES
from gemmsmith.dispatch import panels
from support.paths import on_paths
from support.precision import ONE_TILE_PATH, TILE_PATHS, any_bits, only_splitting, summed_in_order
from support.products import (
    assert_accurate,
    assert_exact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
)


def run(path, product, *operands, **options):
    with only_splitting(), mock.patch.object(backend, "_implementations", lambda: (split,)):
        return path.matmul(*operands, call=product, impl="tile", **options)


@on_paths(*TILE_PATHS)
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
    monkeypatch.setattr(panels, "scratch_limit", lambda problem: 0)
    with mock.patch.dict(SCHEMES, {"bf16": SCHEMES["bf16"]}, clear=True):
        operands = laid_out(x, "transposed"), laid_out(w, "transposed"), ends
        found = run(path, gs.ragged_matmul, *operands, bias=bias, epilogue="relu", precision="bf16")
    assert_exact(found, np.maximum(reference(x, w[0]) + bias, 0) * (np.arange(12) < 9)[:, None])


@pytest.mark.parametrize(
    ("options", "arithmetic"),
    [
        ({}, "bf16x6"),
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
