"""`precision="float8"`, against operands that NumPy has rounded."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gemmsmith as gs
from gemmsmith.bench.arena import placeholders
from gemmsmith.bench.case import Case
from gemmsmith.core import dtypes
from gemmsmith.core.view import CPU
from support.frameworks import differentiate
from support.paths import on_paths
from support.planning import idle_gpu
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    dtype_of,
    laid_out,
    poisoned,
    random_values,
    widened,
)
from support.ragged import by_rows, groups_of

E4M3 = dtype_of("float8_e4m3fn")
PATHS = ("cpu", "sm_90a", "card-tile")


def rounded(x, axis):
    """Under the least power of two for each line along that axis which clips nothing."""
    x = widened(x)
    with np.errstate(divide="ignore"):
        scale = np.exp2(np.maximum(np.ceil(np.log2(abs(x).max(axis, keepdims=True, initial=0) / 448)), -127))
    return widened((x / scale).astype(E4M3)) * scale


def lines(shape, dtype, axis, seed=0, spread=12):
    """Each line has a size of its own. Its elements are small integers after rounding, but not before."""
    rng = np.random.default_rng(seed)
    sizes = np.exp2(rng.integers(-spread, spread + 1, np.delete(shape, axis)))
    values = rng.integers(-3, 4, shape) * (1 + rng.integers(-3, 4, shape) / 128)
    return (values * np.expand_dims(sizes, axis)).astype(dtype_of(dtype))


def in_float8(path, *arguments, function=gs.matmul, knobs=None, **options):
    """On a GPU, products as small as these are rounded only when that is pinned."""

    def call(*arguments, **options):
        fixed = {name: options.pop(name) for name in ("out_dtype", "epilogue") if name in options}
        pin = {} if path.name == "cpu" else {"kernel": "float8", "knobs": knobs}
        return gs.plan(function, *arguments, **options, **fixed, precision="float8", **pin)(
            *arguments, **options
        )

    return path.matmul(*arguments, call=call, **options)


@pytest.mark.sweep
@on_paths(*PATHS)
@pytest.mark.parametrize(
    ("dtype", "batch", "layouts", "blocks"),
    [
        ("bfloat16", (), ("dense", "transposed"), "none"),
        ("bfloat16", (), ("transposed", "dense"), "a"),
        ("float16", (2,), ("stepped", "padded"), "b"),
        ("float32", (), ("transposed", "shifted"), "none"),
    ],
)
def test_the_result_is_the_product_of_the_rounded_operands(path, dtype, batch, layouts, blocks):
    (m, n, k), spread = (24, 40, 264) if path.is_slow else (520, 264, 1160), 12 if dtype == "float16" else 40
    a, b = lines((*batch, m, k), dtype, -1, 0, spread), lines((k, n), dtype, -2, 1, spread)
    out = laid_out(poisoned((*batch, m, n), "float32"), "padded")
    in_float8(path, *map(laid_out, (a, b), layouts), knobs={"blocks": blocks}, out=out, alpha=0.5)
    assert_exact(out, 0.5 * rounded(a, -1) @ rounded(b, -2))
    assert_surroundings_intact(out)
    assert (out != 0.5 * widened(a) @ widened(b)).mean() > 0.9


@pytest.mark.sweep
@on_paths(*PATHS)
@pytest.mark.parametrize("blocks", ["none", "a", "b"])
def test_a_huge_operand_meets_a_tiny_one(path, blocks):
    """The largest elements need a scale of 2**120, under which their code is 240."""
    a, b = lines((8, 144), "bfloat16", -1, 0, 0), lines((8, 144), "bfloat16", -1, 1, 0).T
    a[0, 0] = b[0, 0] = 15
    for left, right in ((124, -120), (-120, 124)):
        x, y = (np.ldexp(widened(each), n).astype(each.dtype) for each, n in ((a, left), (b, right)))
        result = in_float8(path, x, y, knobs={"blocks": blocks}, out_dtype="float32")
        assert_exact(result, rounded(x, -1) @ rounded(y, -2))
        assert (assert_within_bound(result, x, y) > 0).any()


@pytest.mark.sweep
@on_paths("sm_100a")
def test_blackwell_takes_it(path):
    a, b = lines((24, 136), "bfloat16", -1), lines((136, 40), "bfloat16", -2, 1)
    assert_exact(in_float8(path, a, b), rounded(a, -1) @ rounded(b, -2), "bfloat16")


@on_paths(*PATHS)
def test_each_expert_and_row_of_a_ragged_product_has_its_own_scales(path):
    x, w = lines((40, 72), "bfloat16", -1), lines((3, 24, 72), "bfloat16", -1, 1).mT
    x[37:], ends = np.nan, np.array([5, 5, 37])
    result = in_float8(path, x, w, ends, function=gs.ragged_matmul)
    assert_exact(result, by_rows(rounded(x[:37], -1)[np.minimum(range(40), 36)], rounded(w, -2), ends))


@on_paths(*PATHS)
def test_a_tiny_group_of_a_ragged_outer_product_survives_its_neighbours(path):
    ends, (m, n) = np.array([0, 3, 131, 131, 300]), (24, 40) if path.is_slow else (264, 520)
    x, y = lines((310, m), "bfloat16", 0), lines((310, n), "bfloat16", 0, 1)
    x[:3] *= 2.0**-60
    x[300:], y[300:], out = np.nan, np.inf, poisoned((5, m, n), "float32")
    in_float8(path, x, y, ends, function=gs.ragged_outer, knobs={"parts": 2}, out=out)
    assert_exact(out, [rounded(x[rows], 0).T @ rounded(y[rows], 0) for rows in groups_of(ends)])


@on_paths("cpu")
@pytest.mark.parametrize("group", [None, (128, 128)])
def test_float8_weights_stay_as_they_are(path, group):
    x, w = lines((24, 136), "bfloat16", -1), random_values(np.random.default_rng(0), (40, 136), "bfloat16")
    q = gs.quantize(w, "float8_e4m3fn", group=group)
    result, weights = in_float8(path, x, q.T, out_dtype="float32"), widened(q.dequantize("float32")).T
    assert (abs(result - rounded(x, -1) @ weights) <= 2**-11 * abs(widened(x)) @ abs(weights)).all()
    assert (abs(result - widened(x) @ weights) <= gs.error_bound(x, q.T, precision="float8")).all()


@on_paths(*PATHS)
def test_nan_and_inf_spoil_only_their_own_lines(path):
    a, b = lines((24, 264), "bfloat16", -1), lines((264, 40), "bfloat16", -2, 1)
    a[5], b[:, 7] = 0, 0
    expected = rounded(a, -1) @ rounded(b, -2)
    a[1, 3], a[2, 263], b[200, 9], b[0, 39] = np.inf, np.nan, -np.inf, np.nan
    expected[1:3], expected[:, [9, 39]] = np.nan, np.nan
    assert_exact(in_float8(path, a, b), expected)
    assert (np.isinf(gs.error_bound(a, b, precision="float8")) == np.isnan(expected)).all()


def assert_within_bound(result, a, b):
    bound = gs.error_bound(a, b, precision="float8", out_dtype=result.dtype)
    with np.errstate(invalid="ignore"):
        error = abs(widened(result) - widened(a) @ widened(b))
        assert ((error <= bound) | (bound == np.inf)).all()
        return error / bound


@on_paths(*PATHS)
def test_the_bound_is_nearly_reached(path):
    a, b = (
        np.full((24, 264), 1 + 2**-4, dtype_of("bfloat16")),
        np.full((264, 40), 1 + 2**-4, dtype_of("bfloat16")),
    )
    # These underflow beside a large element, which meets a zero.
    a[1], a[1, 0], b[0] = 2**-10, 225, 0
    assert (assert_within_bound(in_float8(path, a, b), a, b) > 0.65).all()


@given(st.integers(0, 9999), st.sampled_from(["bfloat16", "float16", "float32"]), st.integers(0, 30))
def test_the_bound_holds_over_the_whole_range(seed, dtype, spread):
    rng, reach = np.random.default_rng(seed), 20 if dtype == "float16" else 135
    m, n, k = rng.integers(1, 40, 3)
    with np.errstate(over="ignore"):
        a, b = (
            (
                rng.standard_normal(x) * np.exp2(rng.integers(-reach, reach) + rng.integers(-spread, 1, x))
            ).astype(dtype_of(dtype))
            for x in ((m, k), (k, n))
        )
    assert_within_bound(gs.matmul(a, b, precision="float8", out_dtype="float32"), a, b)


@pytest.mark.parametrize("framework", ["tape", "torch", "torch-compiled", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_backward_products_are_rounded_too_and_tiny_gradients_survive(framework, dtype):
    tokens, width = 12, 20
    rng, seed = np.random.default_rng(0), lines((tokens, 1), "float32", -1, spread=0) * 2.0**-100
    x, w = (lines(shape, dtype, -1, n, 0) for n, shape in enumerate([(tokens, width), (width, width)]))
    seed = (seed * rng.integers(-1, 2, (tokens, width))).astype(x.dtype)
    y, dx, dw = differentiate(
        framework, lambda x, w: gs.matmul(x, w.T, precision="float8"), [x, w], seed=seed
    )
    x, w, seed = (rounded(each, None) for each in (x, w, seed))
    for found, expected in ((y, x @ w.T), (dx, seed @ w), (dw, seed.T @ x)):
        assert_exact(found.astype(dtype_of(dtype)), expected)


def test_the_gradient_of_a_ragged_bias_is_not_rounded():
    x, w, bias = (np.ones(shape, dtype_of("bfloat16")) for shape in ((4, 8), (2, 8, 3), (2, 3)))

    def layer(bias, x, w, ends):
        return gs.ragged_matmul(x, w, ends, bias=bias, precision="float8")

    _, gradient = differentiate("tape", layer, [bias], [x, w, np.array([2, 4])], seed=1 + 2**-6)
    assert (gradient == 2 + 2**-5).all()


@pytest.mark.parametrize(
    ("case", "options", "target", "arithmetic"),
    [
        *((Case(4096, 4096, 4096, dtypes.bfloat16, x), {}, "sm_90a", "float8") for x in ("nt", "nn", "tn")),
        (Case(4096, 4096, 4096, dtypes.float32), {}, "sm_90a", "float8"),
        (Case(16, 4096, 4096, dtypes.bfloat16, "nt"), {}, "sm_90a", "native"),
        (Case(4096, 4096, 4096, dtypes.bfloat16), {"batch_invariant": True}, "sm_90a", "native"),
        (Case(4096, 4096, 4096, dtypes.bfloat16), {}, "sm_80", "native"),
        (Case(4096, 4096, 4096, dtypes.float32), {}, "sm_80", "bf16"),
        (Case(4096, 4096, 4096, dtypes.complex64), {}, "sm_90a", "bf16x6"),
        (Case(4096, 4096, 4096, dtypes.float16), {"precision": "bf16"}, "sm_90a", "native"),
    ],
)
def test_a_gpu_rounds_where_that_is_faster(case, options, target, arithmetic):
    options = {"precision": "float8", "impl": "tile", **options}
    with idle_gpu(target):
        told = gs.explain(*placeholders(case, CPU), **options)
    assert (told.precision, told.arithmetic) == (options["precision"], arithmetic)


def test_the_cotangent_of_a_sum_is_rounded_too():
    codes, seed = (
        np.empty((4096, 4096), E4M3),
        np.broadcast_to(np.ones(1, dtype_of("bfloat16")), (4096, 4096)),
    )
    with idle_gpu():
        assert gs.explain(seed, codes.T, precision="float8", impl="tile").arithmetic == "float8"


def test_diagnose_names_it():
    a, b = random_values(np.random.default_rng(0), (2, 40, 160), "bfloat16")
    assert gs.diagnose(a, b.T, gs.matmul(a, b.T, precision="float8")).likely == "float8"


def test_a_pin_needs_the_mode():
    a = np.ones((64, 64), np.float16)
    with gs.simulate("sm_90a"), pytest.raises(gs.ArgumentError, match="the candidates are"):
        gs.plan(a, a, kernel="float8")
