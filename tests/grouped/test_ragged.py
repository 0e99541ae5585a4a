"""Ragged products against float64, on small integers, whose sums are exact in any order."""

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.products import (
    LAYOUTS,
    assert_accurate,
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    small_integers,
    widened,
)
from support.ragged import by_rows, groups_of, outer

GPUS = ("sm_80", "sm_90a", "sm_100a", "card-tile", "card-sm_80-tile")
DISTINCT = ("cpu", "sm_90a", "card-tile")
TYPES = ("float16", "bfloat16", "float32", "float64", "complex64", "int8", "float8_e4m3fn")


def run(path, product, *operands, **options):
    return path.matmul(*operands, call=product, impl=path.impl, **options)


def drawn_case(rng, path, dtype, largest):
    rows, k, n = (int(rng.integers(1, limit)) for limit in (2 * largest, largest, largest))
    ends = np.sort(rng.integers(0, rows + 1, rng.integers(1, 6))).astype(rng.choice(["i4", "i8", "u2"]))
    # PyTorch has no negative strides.
    layouts = [each for each in LAYOUTS if each != "reversed" or path.machine.simulated]

    def draw(*shape, dtype=dtype):
        return laid_out(small_integers(rng, shape, dtype), rng.choice(layouts))

    return rows, k, n, laid_out(ends, rng.choice(layouts)), draw


def check_drawn_product(rng, path, dtype, largest):
    rows, k, n, ends, draw = drawn_case(rng, path, dtype, largest)
    wide = np.complex64 if dtype == "complex64" else np.float32
    x, w, bias = draw(rows, k), draw(len(ends), k, n), draw(len(ends), n, dtype=wide)
    out = draw(rows, n, dtype=wide)
    old = widened(out)
    run(path, gs.ragged_matmul, x, w, ends, c=out, alpha=2, beta=-1, bias=bias, out=out)
    assert_exact(out, by_rows(x, w, ends, lambda p, group, rows: 2 * p - old[rows] + bias[group]))
    assert_surroundings_intact(out)


def check_drawn_outer(rng, path, dtype, largest):
    rows, k, n, ends, draw = drawn_case(rng, path, dtype, largest)
    x, y = draw(rows, k), draw(rows, n)
    out = draw(len(ends), k, n, dtype=np.complex64 if dtype == "complex64" else np.float32)
    old = widened(out)
    run(path, gs.ragged_outer, x, y, ends, c=out, alpha=0.5, out=out)
    assert_exact(out, outer(x, y, ends) / 2 + old)
    assert_surroundings_intact(out)


@pytest.mark.parametrize("check", [check_drawn_product, check_drawn_outer])
class TestAnySizesAndLayouts:
    @on_paths("cpu")
    @pytest.mark.parametrize("dtype", TYPES)
    def test_on_the_cpu(self, path, check, dtype):
        for seed in range(12):
            check(np.random.default_rng(seed), path, dtype, largest=3 if seed < 4 else 40)

    @on_paths(*GPUS)
    def test_on_tensor_cores(self, path, check):
        seed = GPUS.index(path.name)
        check(np.random.default_rng(seed), path, TYPES[seed % 2], largest=70 if path.is_slow else 700)

    @on_paths("sm_90a", "card-tile")
    @pytest.mark.parametrize("dtype", ["complex64", "int8"])
    def test_of_other_types(self, path, check, dtype):
        check(np.random.default_rng(len(dtype)), path, dtype, largest=30 if path.is_slow else 300)


@on_paths("cpu", *GPUS)
def test_a_group_sees_nothing_of_its_neighbours(path):
    rng, ends = np.random.default_rng(0), np.array([131, 131, 134, 140], np.int32)
    x, y, w = (random_values(rng, shape, "bfloat16") for shape in [(150, 24), (150, 40), (4, 24, 40)])
    for poison in (x[131:134], y[131:134], x[140:], y[140:], w[1:3]):
        poison[...] = np.nan
    rows = run(path, gs.ragged_matmul, x, w, ends, out=poisoned((150, 40), "bfloat16"))
    weights = run(path, gs.ragged_outer, x, y, ends, out=poisoned(w.shape, "bfloat16"))
    for group in (0, 3):
        own = groups_of(ends)[group]
        assert_accurate(rows[own], x[own], w[group])
        assert_accurate(weights[group], x[own].T, y[own])
    assert np.isnan(rows[131:134]).all()
    assert (rows[140:] == 0).all()
    assert (weights[1] == 0).all()
    if path.is_slow:
        product = {"sm_80": "mma.sync", "sm_90a": "wgmma.mma_async", "sm_100a": "tcgen05.mma"}[path.name]
        assert path.machine.instructions[product]


@on_paths(*DISTINCT)
@pytest.mark.parametrize("size", [16, 8])
def test_empty_groups_and_unused_rows_are_zero(path, size):
    x, w = np.ones((32, 16), np.float16), np.ones((4, 16, 16), np.float16)
    ends = np.cumsum([size, 0, size, 0], dtype=np.int32)
    rows = run(path, gs.ragged_matmul, x, w, ends, out=poisoned(x.shape, x.dtype))
    weights = run(path, gs.ragged_outer, x, x, ends, out=poisoned(w.shape, w.dtype))
    assert_exact(rows, x * 16 * (np.arange(32) < 2 * size)[:, None])
    assert_exact(weights, w * np.reshape([size, 0, size, 0], (4, 1, 1)))


@on_paths(*DISTINCT)
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_the_mean_over_an_empty_group_is_zero(path, dtype):
    x, ends = np.ones((6, 8), dtype), np.array([0, 4], np.int32)
    inverse_sizes = np.array([np.inf, 0.25], np.float32).reshape(2, 1, 1)
    found = run(path, gs.ragged_outer, x, x, ends, scale_a=inverse_sizes, bias=1.0)
    assert_exact(found, np.ones((2, 8, 8)) * [[[1]], [[2]]])
    assert_exact(run(path, gs.ragged_outer, x, x, ends, alpha=np.inf)[0], np.zeros((8, 8)))


@on_paths("sm_90a", "card-tile")
def test_bad_ends_are_clamped_on_a_device(path):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (32, 16), "float16"), small_integers(rng, (5, 16, 16), "float16")
    ends, clamped = np.array([-7, 9, 4, 2**32 + 10, 20]), [0, 9, 9, 32, 32]
    assert_exact(run(path, gs.ragged_matmul, x, w, ends), by_rows(x, w, clamped))
    assert_exact(run(path, gs.ragged_outer, x, x, ends), outer(x, x, clamped))


@on_paths("sm_90a", "card-tile")
def test_more_groups_than_a_block_has_threads(path):
    rng = np.random.default_rng(0)
    x, w = small_integers(rng, (32, 16), "float16"), small_integers(rng, (260, 16, 16), "float16")
    ends = np.repeat([0, 3, 11, 30], [100, 156, 3, 1])
    assert_exact(run(path, gs.ragged_matmul, x, w, ends), by_rows(x, w, ends))


@on_paths(*DISTINCT)
def test_each_expert_has_its_own_bias_and_scales(path):
    rng, ends = np.random.default_rng(0), np.array([5, 5, 37], np.int32)
    x, w = small_integers(rng, (40, 256), "float8_e4m3fn"), small_integers(rng, (3, 256, 16), "float8_e4m3fn")
    shapes = [(3, 16), (40, 1), (3, 2, 1), (40, 16)]
    bias, of_rows, of_blocks, gate = (small_integers(rng, shape, "float32") for shape in shapes)
    options = {"epilogue": lambda v, g: gs.ops.maximum(v, 0) * g + 1, "epilogue_args": (gate,)}
    found = run(path, gs.ragged_matmul, x, w, ends, bias=bias, scale_a=of_rows, scale_b=of_blocks, **options)
    scaled = widened(x) * of_rows, widened(w) * of_blocks.repeat(128, axis=1)
    assert_exact(
        found, by_rows(*scaled, ends, lambda p, g, rows: np.maximum(p + bias[g], 0) * gate[rows] + 1)
    )


@pytest.mark.parametrize(
    ("shape", "meant"),
    [((), ()), ((3,), (3, 1, 1)), ((4,), (4,)), ((1, 4), (4,)), ((3, 4), (3, 1, 4)), ((3, 1, 4), (3, 1, 4))],
)
def test_scale_b_may_have_a_leading_axis_of_groups(shape, meant):
    rng, ends = np.random.default_rng(0), [2, 3, 6]
    x, w, scale = (small_integers(rng, each, "float32") for each in [(6, 2), (3, 2, 4), shape])
    assert_exact(gs.ragged_matmul(x, w, ends, scale_b=scale), by_rows(x, w * scale.reshape(meant), ends))


def test_block_scales_of_x_follow_its_rows():
    rng, ends = np.random.default_rng(0), [3, 7]
    x, w, scale = (small_integers(rng, each, "float32") for each in [(8, 256), (2, 256, 4), (8, 2)])
    assert_exact(gs.ragged_matmul(x, w, ends, scale_a=scale), by_rows(x * scale.repeat(128, axis=1), w, ends))


def test_an_outer_product_takes_options_for_each_group():
    rng, ends = np.random.default_rng(0), [2, 2, 6]
    shapes = [(6, 2), (6, 4), (3, 2, 1), (3, 1, 4), (4,)]
    x, y, of_x, of_y, bias = (small_integers(rng, each, "float32") for each in shapes)
    found = gs.ragged_outer(x, y, ends, scale_a=of_x, scale_b=of_y, bias=bias, epilogue="relu")
    assert_exact(found, np.maximum(outer(x, y, ends) * of_x * of_y + bias, 0))


@on_paths("cpu", "sm_80")
def test_nothing_to_multiply(path):
    x, w, ends = np.full((4, 2), np.nan), np.ones((2, 2, 3)), np.array([1, 3])
    assert_exact(run(path, gs.ragged_matmul, x, w, ends, alpha=0, bias=1.0), [[1] * 3] * 3 + [[0] * 3])
    assert_exact(run(path, gs.ragged_matmul, x, w[:0], ends[:0], bias=1.0), np.zeros((4, 3)))
    assert_exact(run(path, gs.ragged_matmul, x[:0], w, ends * 0), np.zeros((0, 3)))
    assert_exact(run(path, gs.ragged_outer, x, x, ends, alpha=0), np.zeros((2, 2, 2)))
    assert_exact(run(path, gs.ragged_outer, x[:0], x[:0], ends * 0), np.zeros((2, 2, 2)))
    assert_exact(run(path, gs.ragged_outer, x, x, ends[:0]), np.zeros((0, 2, 2)))


def test_out_may_be_an_input():
    rng, ends = np.random.default_rng(0), [2, 5]
    x, w = small_integers(rng, (6, 4), "float64"), small_integers(rng, (2, 4, 4), "float64")
    expected = by_rows(x, w, ends)
    assert gs.ragged_matmul(x, w, ends, out=x) is x
    assert_exact(x, expected)
    expected = outer(x, x, ends) + w[0]
    assert_exact(gs.ragged_outer(x, x, ends, c=w[0], out=w), expected)


X, W, ENDS = np.ones((6, 2)), np.ones((2, 2, 3)), np.array([2, 5])


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"ends": np.array([5, 2])}, ValueError, r"must not decrease, but ends\[1\] is 2"),
        ({"ends": np.array([-1, 2])}, ValueError, "must not decrease"),
        ({"ends": np.array([2, 7])}, ValueError, "only 6 rows"),
        ({"ends": np.array([2.0, 5.0])}, TypeError, "must hold integers"),
        ({"ends": None}, TypeError, "ends must be an array"),
        ({"ends": 3}, ValueError, "one axis"),
        ({"ends": np.array([2])}, ValueError, r"w \(G, K, N\)"),
        ({"w": W[0]}, ValueError, r"w \(G, K, N\)"),
        ({"w": gs.triangular(W[..., :2])}, ValueError, "no structured operand"),
        ({"bias": np.ones((6, 3))}, ValueError, "bias has shape"),
        ({"c": np.ones((2, 6, 3))}, ValueError, "does not broadcast"),
        ({"scale_b": np.ones((3, 1, 3))}, ValueError, "there are 2 groups"),
        ({"impl": "cublas"}, ValueError, "cannot serve"),
        ({"offs": ENDS}, TypeError, "no option 'offs'"),
    ],
)
def test_refusals_come_before_any_write(changes, error, words):
    out = poisoned((6, 3), "float64")
    # The same kind of call has run before, so its checks might have been skipped.
    gs.ragged_matmul(X, W, ENDS, out=out.copy())
    with pytest.raises(error, match=words) as caught:
        gs.ragged_matmul(**{"x": X, "w": W, "ends": ENDS, "out": out} | changes)
    assert isinstance(caught.value, gs.Error)
    assert np.isnan(out).all()
