"""What the pieces cannot hold is summed natively, in every mode and without touching its neighbours."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.precision import (
    ONE_TILE_PATH,
    TILE_PATHS,
    any_bits,
    side_for,
    split,
    splitting,
    summed_in_order,
)
from support.products import assert_exact, random_values, reference, small_integers, widened

LARGEST = np.finfo(np.float32).max


def _troubled(side):
    """Ones, with a different trouble in each of the first rows, and factors on both sides of 1."""
    a, b = np.ones((side, 256), np.float32), np.full((256, side), 1.0001, np.float32)
    b[:, 1::2], b[0, 2] = 0.9999, 0
    a[0, 0] = np.inf
    a.view(np.uint32)[1, 0] = 0x7F800001
    a[2, :2] = np.inf, -np.inf
    # The exact sum is small, but a native one overflows on the way.
    a[3, :4] = LARGEST, LARGEST, -LARGEST, -LARGEST
    a[4], b[5, 3] = 0, 0.5
    a[4, 5] = LARGEST
    return a, b


def _assert_as_native(result, a, b, rtol):
    expected = summed_in_order(a[:8], b)
    assert (
        np.isposinf(expected[0, :2]).all() and np.isnan(expected[1]).all() and expected[4, 3] == LARGEST / 2
    )
    np.testing.assert_allclose(result[:8], expected, rtol=rtol)
    np.testing.assert_allclose(result[8:], reference(a[8:], b), rtol=rtol)


@on_paths(*TILE_PATHS)
def test_inf_nan_and_overflow_appear_where_they_do_natively(path):
    a, b = _troubled(side_for(path))
    _assert_as_native(split(path, a, b), a, b, rtol=1e-5)


@pytest.mark.sweep
@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize(("precision", "rtol"), [("tf32x3", 1e-5), ("tf32", 2**-10), ("bf16", 2**-7)])
def test_the_other_modes_are_guarded_too(path, precision, rtol):
    a, b = _troubled(side_for(path))
    _assert_as_native(split(path, b.T, a.T, precision=precision).T, a, b, rtol=rtol)


@on_paths(*ONE_TILE_PATH)
def test_products_that_overflow_do_not_cancel_inside_a_tensor_core(path):
    side = side_for(path)
    a, b = np.ones((side, 256), np.float32), np.ones((256, side), np.float32)
    a[0, :2], b[:2, 0] = 1e30, (1e30, -1e30)
    a[1], b[2:, 1], b[130:, 1] = 2.0**50, 2.0**50, -(2.0**49)
    result = split(path, a, b)
    assert result[0, 0] == np.inf
    assert result[1, 1] == 65 * 2.0**100


@on_paths(*ONE_TILE_PATH)
def test_the_guard_sees_c_before_it_is_overwritten(path):
    rng, side = np.random.default_rng(0), side_for(path)
    a, b, c = (small_integers(rng, shape, "float32") for shape in ((side, 256), (256, side), (side, side)))
    a[0] *= 2.0**100
    c[0] *= 2.0**100
    expected, moved = reference(a, b, c, 2, -1), path.put(c)
    splitting().on()(path.put(a), path.put(b), moved, alpha=2, beta=-1, out=moved, impl="tile")
    assert_exact(path.machine.get(moved), expected)


@on_paths(*ONE_TILE_PATH)
def test_a_trouble_in_one_row_changes_no_bit_of_another(path):
    rng, side = np.random.default_rng(0), side_for(path)
    a, b = random_values(rng, (side, 256), "float32"), random_values(rng, (256, side), "float32")
    clean = split(path, a, b)
    a[0, 7] = np.nan
    assert_exact(split(path, a, b)[1:], clean[1:])


@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize(("low", "high"), [(-149, 128), (-14, 14), (-149, -126)])
def test_tf32x3_keeps_21_bits_of_every_element(path, low, high):
    side = side_for(path)
    a = any_bits(np.random.default_rng(0), (side, max(side, 256)), low, high)
    result = split(path, a, np.eye(a.shape[1], side, dtype=np.float32), precision="tf32x3")
    np.testing.assert_allclose(widened(result), widened(a[:, :side]), rtol=2**-22, atol=0)


@on_paths(*ONE_TILE_PATH)
def test_one_stray_element_costs_only_its_own_block_of_k(path):
    rng = np.random.default_rng(0)
    a, b = any_bits(rng, (64, 256), -4, 4), np.eye(256, 64, -100, np.float32)
    a[0, 100] = 2.0**-40 * (1 + 2**-23)
    is_exact = split(path, a, b, precision="tf32x3") == a[:, 100:164]
    assert is_exact[:, :28].all() and not is_exact[:, 28:].all()


@on_paths(*TILE_PATHS)
@pytest.mark.sweep
def test_a_band_that_float16_cannot_hold_is_left_to_bfloat16_pieces(path):
    """One band of rows is exact, as only three pieces make it, and the other still takes two."""
    rng, identity = np.random.default_rng(0), np.eye(256, 32, dtype=np.float32)
    a = np.concatenate([any_bits(rng, (256, 256), -4, 4), any_bits(rng, (8, 256), -60, 0)])
    result = split(path, a, identity, precision="tf32x3")
    assert_exact(result[256:], a[256:, :32])
    assert 0 < np.abs(result[:256] / a[:256, :32] - 1).max() <= 2**-22


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["full", "tf32x3"])
def test_the_guard_follows_new_values_in_a_graph(precision):
    torch = pytest.importorskip("torch")
    a, b, out = (torch.ones(2048, 2048, device="cuda") for _ in range(3))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        gs.matmul(a, b, out=out, precision=precision)
    for value in (1, float("inf"), 1):
        a[0, 0] = value
        graph.replay()
        assert (out[0] == 2047 + value).all() and (out[1:] == 2048).all()
