"""`bf16x6` holds every float32 on tensor cores, wherever its slices are made."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.pinning import with_knobs
from support.precision import ONE_TILE_PATH, any_bits, side_for, summed_in_order
from support.products import assert_exact, poisoned, random_values, reference

K = 96
FUSED = ("none", "a", "both")
LARGEST = np.finfo(np.float32).max
everywhere = pytest.mark.parametrize("fused", FUSED)


def _product(path, a, b, fused):
    out = poisoned((len(a), b.shape[1]), "float32")
    return path.matmul(a, b, out=out, call=with_knobs("split", fused=fused, swap=False).on(), impl="tile")


def _operands(side, seed=0):
    rng = np.random.default_rng(seed)
    return random_values(rng, (side, K), "float32"), random_values(rng, (K, side // 2), "float32")


def _assert_as_native(result, a, b):
    """Inf and NaN are those of a sum in order, and the rest is within the bound."""
    native = summed_in_order(a, b)
    is_finite = np.isfinite(native)
    np.testing.assert_array_equal(result[~is_finite], native[~is_finite])
    with np.errstate(all="ignore"):
        assert (np.abs(result - reference(a, b)) <= gs.error_bound(a, b))[is_finite].all()


def _scatter_specials(rng, *operands):
    for operand in operands:
        for value in (np.inf, -np.inf, np.nan, 0, 0, 1, 1e-42, -1e-42):
            operand[tuple(rng.integers(operand.shape))] = value


def _with_specials(side):
    a, b = _operands(side)
    _scatter_specials(np.random.default_rng(1), a, b)
    # Inf meets zero, a subnormal, a number of one slice, and Inf.
    a[5], b[:, :5] = 1, 1
    a[5, 40], b[40, :5] = -np.inf, (0, 1e-44, -2, np.inf, -np.inf)
    return a, b


@pytest.mark.sweep
@on_paths(*ONE_TILE_PATH)
@everywhere
def test_inf_and_nan_are_those_of_a_native_sum(path, fused):
    a, b = _with_specials(side_for(path))
    result = _product(path, a, b, fused)
    _assert_as_native(result, a, b)
    np.testing.assert_array_equal(result[5, :5], [np.nan, -np.inf, np.inf, -np.inf, np.inf])


@pytest.mark.parametrize("fused", ["none", "both"])
@on_paths("sm_80", "card-sm_80-tile")
def test_mma_makes_the_same_inf_and_nan(path, fused):
    a, b = _with_specials(side_for(path))
    _assert_as_native(_product(path, a, b, fused), a, b)


@on_paths(*ONE_TILE_PATH)
@everywhere
def test_a_power_of_two_changes_only_the_exponents(path, fused):
    a, b = _operands(side_for(path))
    usual = _product(path, a, b, fused)
    for up_a, up_b in ((110, 0), (-90, 115)):
        result = _product(path, np.ldexp(a, up_a), np.ldexp(b, up_b), fused)
        assert_exact(result, np.ldexp(usual, up_a + up_b))


@on_paths(*ONE_TILE_PATH)
@everywhere
def test_the_identity_is_exact_from_subnormals_to_the_largest_number(path, fused):
    a = any_bits(np.random.default_rng(0), (side_for(path), K))
    a[:, 32:64] = any_bits(np.random.default_rng(1), (len(a), 32), high=-100)
    a[0, :2] = LARGEST, -LARGEST
    assert_exact(_product(path, a, np.eye(K, 32, dtype=np.float32), fused), a[:, :32])
    a[:, :32] = a[:, 64:] = 0
    assert_exact(_product(path, a, np.eye(K, 32, -32, np.float32), fused), a[:, 32:64])


@on_paths(*ONE_TILE_PATH)
@everywhere
def test_an_overflow_is_that_of_a_native_sum_and_changes_no_other_bit(path, fused):
    a, b = _operands(side_for(path))
    b[:4, :] = 1.5
    usual = _product(path, a, b, fused)
    a[0, :4], a[1, :2] = (1e38, 2e38, -2e38, -1e38), (LARGEST, -LARGEST)
    result = _product(path, a, b, fused)
    assert np.isposinf(result[:2]).all()
    assert_exact(result[2:], usual[2:])


@on_paths(*ONE_TILE_PATH)
def test_an_infinite_total_stays_infinite_through_its_compensation(path):
    a, b = (np.ones(shape, np.float32) for shape in ((side_for(path), 288), (288, 32)))
    a[0, 0], a[1, 70], a[2, [0, 200]] = np.inf, -np.inf, (np.inf, -np.inf)
    result = path.matmul(a, b, call=with_knobs("split", fold=2, parts=1).on(), impl="tile")
    np.testing.assert_array_equal(result[:4].T, [[np.inf, -np.inf, np.nan, 288]] * 32)


@on_paths(*ONE_TILE_PATH)
def test_ranges_follow_a_long_k(path):
    """The kernel keeps those of 4096 terms at a time. Only the last block here is lifted."""
    a, b = np.zeros((8, 4160), np.float32), np.zeros((4160, 8), np.float32)
    a[:, 5], b[5], a[:, -1], b[-1] = 2.0**-40, 2.0**-40, 2.0**-20, 2.0**-59
    result = path.matmul(
        a, b, call=with_knobs("split", fused="a", parts=1, block_m=64, block_n=16, teams=1).on()
    )
    assert (result == 3 * 2.0**-80).all()


@on_paths(*ONE_TILE_PATH)
def test_one_operand_may_be_large_and_then_the_other(path):
    a, b = _operands(side_for(path))
    a[:, :64] *= 2.0**70
    b[64:] *= 2.0**90
    _assert_as_native(_product(path, a, b, "both"), a, b)


@everywhere
def test_only_what_may_overflow_is_read_again(fused):
    """The native sum loads single elements, where the main loop has TMA."""

    def loads(value):
        a, b = _operands(64)
        a[::8, K // 2 :] = value
        with gs.simulate("sm_90a") as simulation:
            with_knobs("split", fused=fused, swap=False).on()(a, b)
        return sum(count for name, count in simulation.instructions.items() if name.startswith("ld.global"))

    usual = loads(1)
    assert [loads(value) for value in (-1e30, -np.inf, np.nan)] == [usual] * 3
    assert loads(LARGEST) > usual


@on_paths(*ONE_TILE_PATH)
@pytest.mark.parametrize("seed", range(3))
def test_blocks_of_any_magnitudes_keep_the_bound(path, seed):
    rng, side = np.random.default_rng(seed), side_for(path)

    def drawn(lines):
        lows = rng.integers(-149, 50, K // 32)
        return np.hstack([any_bits(rng, (lines, 32), low, low + rng.integers(1, 12)) for low in lows])

    a, b = drawn(side), drawn(side // 2).T.copy()
    _scatter_specials(rng, a, b)
    _assert_as_native(_product(path, a, b, FUSED[seed]), a, b)
