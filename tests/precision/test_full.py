"""The promise of "full", on the path that splits inputs for the tensor cores."""

import dataclasses

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.accuracy import data
from gemmsmith.core.precision import SCHEMES, SHORTEST_FULL_SPLIT
from support.paths import on_paths
from support.precision import (
    ONE_TILE_PATH,
    TILE_PATHS,
    any_bits,
    error_norm,
    side_for,
    split,
    splitting,
    summed_in_order,
)
from support.products import assert_exact, random_values, reference


@on_paths("sm_90a")
@pytest.mark.parametrize("kind", data.DENSE_KINDS)
def test_the_error_is_below_that_of_native_arithmetic_at_a_short_k(path, kind):
    a, b = data.operands(kind, 64, 64, 256)
    assert error_norm(split(path, a, b), a, b) <= error_norm(summed_in_order(a, b), a, b)


@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize("kind", data.KINDS)
def test_every_element_is_within_the_bound_at_the_shortest_k(path, kind):
    a, b = data.operands(kind, side_for(path), side_for(path), SHORTEST_FULL_SPLIT)
    assert (np.abs(split(path, a, b) - reference(a, b)) <= gs.error_bound(a, b)).all()


@on_paths("card-default")
@pytest.mark.parametrize("kind", data.DENSE_KINDS)
@pytest.mark.parametrize(("side", "k"), [(512, 256), (2048, 256), (1024, 1024), (256, 16384), (256, 1 << 16)])
def test_the_error_is_no_larger_than_that_of_cublas(path, kind, side, k):
    a, b = data.operands(kind, side, side, k)
    native = path.machine.get(gs.matmul(path.put(a), path.put(b), precision="native", impl="cublas"))
    assert error_norm(path.matmul(a, b), a, b) <= error_norm(native, a, b)


@on_paths("sm_90a", "card-tile", "card-sm_80-tile")
@pytest.mark.parametrize("kind", data.DOMINATED_KINDS)
def test_where_a_few_terms_dominate_every_element_is_within_the_bound(path, kind):
    a, b = data.operands(kind, side_for(path), side_for(path), 256)
    assert (np.abs(split(path, a, b) - reference(a, b)) <= gs.error_bound(a, b)).all()


@on_paths("card-tile")
@pytest.mark.parametrize(
    "sizes", [(32, 32, 128), (64, 64, 256), (256, 256, 256), (256, 256, 512), (384, 384, 384)], ids=str
)
def test_a_small_product_has_no_more_error_than_in_pytorch(path, sizes):
    for kind in data.DENSE_KINDS:
        a, b = data.operands(kind, *sizes)
        theirs = path.machine.get(path.put(a) @ path.put(b))
        assert error_norm(path.matmul(a, b), a, b) <= error_norm(theirs, a, b), kind


@pytest.mark.parametrize("kind", ["same-sign", "spread"])
def test_a_small_product_has_no_more_error_than_a_finely_cut_sum(kind):
    a, b = data.operands(kind, 32, 32, 256)
    cut = sum(summed_in_order(a[:, k : k + 32], b[k : k + 32]) for k in range(0, 256, 32))
    with gs.simulate("sm_90a"):
        assert error_norm(gs.matmul(a, b), a, b) <= error_norm(cut, a, b)


def _errors_of_one_long_sum(target):
    """One multiprocessor leaves K uncut, so that only the moves to the rounded total shorten the chain."""
    a, b = data.operands("same-sign", 64, 64, 512)
    with gs.simulate(target, multiprocessors=1):
        return error_norm(splitting().on()(a, b), a, b), error_norm(summed_in_order(a, b), a, b)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
def test_the_truncating_sum_is_moved_to_a_rounded_one(target):
    ours, native = _errors_of_one_long_sum(target)
    assert ours <= native / 2


def test_without_that_move_the_simulator_shows_a_larger_error_than_native(monkeypatch):
    monkeypatch.setitem(SCHEMES, "bf16x6", dataclasses.replace(SCHEMES["bf16x6"], run=1024))
    ours, native = _errors_of_one_long_sum("sm_90a")
    assert ours > 4 * native


@on_paths(*TILE_PATHS)
def test_tensor_cores_alone_multiply_by_the_identity_exactly(path):
    side = side_for(path)
    a = any_bits(np.random.default_rng(0), (side, max(side, 256)), high=60)
    assert_exact(split(path, a, np.eye(a.shape[1], side, dtype=np.float32)), a[:, :side])


@on_paths(*ONE_TILE_PATH)
def test_the_identity_is_exact_over_the_whole_range(path):
    side = side_for(path)
    a = any_bits(np.random.default_rng(0), (side, max(side, 256)))
    limits, identity = np.finfo(np.float32), np.eye(a.shape[1], side, dtype=np.float32)
    a[0, :4] = limits.max, -limits.max, limits.smallest_subnormal, limits.smallest_normal
    assert_exact(split(path, identity.T, a.T), a.T[:side])


@on_paths(*ONE_TILE_PATH)
def test_the_complex_identity_is_exact(path):
    side = side_for(path)
    a = any_bits(np.random.default_rng(0), (side, 2 * max(side, 256)), high=60).view(np.complex64)
    assert_exact(split(path, a, np.eye(a.shape[1], side, dtype=np.complex64)), a[:, :side])


@on_paths(*ONE_TILE_PATH)
def test_results_in_the_subnormal_range_are_no_worse_than_native(path):
    rng, side = np.random.default_rng(0), side_for(path)
    a, b = (random_values(rng, shape, "float32") * 2.0**-70 for shape in ((side, 256), (256, side)))
    assert 0 < error_norm(split(path, a, b), a, b) <= error_norm(summed_in_order(a, b), a, b)
