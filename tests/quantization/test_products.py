"""Products of quantised operands on every path, against values that are known without the library."""

import pickle

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.cpu import quantized as cpu_passes
from gemmsmith.backends.tile import quantized as tile_passes
from gemmsmith.dispatch.ranking import rank
from gemmsmith.dispatch.tuning.trial import Entrant, Trial
from support.paths import DISTINCT_PATHS, on_paths
from support.planning import idle_gpu
from support.products import dtype_of, poisoned, random_values, small_integers
from support.quantized import DISTINCT, Kind, exact, reordered

INT4, BYTES = Kind("int4", 32, True), Kind("int8", None)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def wide(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def assert_exact(path, a, b, expected, **options):
    out = poisoned(expected.shape, "float32")
    np.testing.assert_array_equal(path.matmul(a, b, out=out, **options), expected)


@on_paths("cpu", "card-tile", "card-cublas", "card-default")
@pytest.mark.parametrize("kind", DISTINCT, ids=str)
def test_each_format_is_within_its_bound(path, kind, rng):
    x, (q, w) = random_values(rng, (5, 136), "bfloat16"), exact(rng, (19, 136), kind)
    found, bound = path.matmul(x, q.T), gs.error_bound(x, q.T)
    assert found.dtype == x.dtype
    assert (np.abs(wide(found) - wide(x) @ wide(w).T) <= bound).all()
    assert (bound <= 2**-6 * (np.abs(wide(x)) @ np.abs(w).T)).all()


@on_paths()
def test_on_either_side_and_in_either_orientation(path, rng):
    q, w = exact(rng, (24, 72), INT4)
    x, y = small_integers(rng, (9, 72), "bfloat16"), small_integers(rng, (9, 24), "bfloat16")
    assert_exact(path, x, q.T, wide(x) @ w.T)
    if path.name not in ("sm_80", "sm_100a"):
        assert_exact(path, q, x.T, w @ wide(x).T)
        assert_exact(path, y, q, wide(y) @ w)
        assert_exact(path, q.T, y.T, w.T @ wide(y).T)


@on_paths(*DISTINCT_PATHS)
def test_reordered_inputs(path, rng):
    q, w = reordered(rng, (24, 72))
    x, y = small_integers(rng, (9, 72), "float16"), small_integers(rng, (9, 24), "float16")
    assert_exact(path, x, q.T, wide(x) @ w.T)
    assert_exact(path, q, x.T, w @ wide(x).T)
    assert_exact(path, y, q, wide(y) @ w)


@on_paths("cpu", "sm_90a", "card-tile")
def test_reordered_inputs_under_batch_invariance(path, rng):
    (q, w), x = reordered(rng, (24, 72)), small_integers(rng, (9, 72), "float16")
    assert_exact(path, x, q.T, wide(x) @ w.T, batch_invariant=True)


@on_paths("cpu", "sm_90a", "card-tile")
def test_the_backward_product_of_reordered_weights_is_in_panels_too(path, rng, monkeypatch):
    for passes in (cpu_passes, tile_passes):
        monkeypatch.setattr(passes, "panel_bytes", lambda problem: 1)
    (p, v), (q, w) = (reordered(rng, (24, 136)) for _ in "pq")
    both, y = gs.Quantized(np.stack([p.array, q.array]), q.marks), small_integers(rng, (3, 24), "float32")
    a, b = path.put(y), path.put(both)
    plan = gs.plan(a, b, impl=path.impl, kernel=path.impl and "plain")
    assert [step.name for step in plan.steps].count("dequantize") == 2
    assert plan.scratch_bytes < 2 * w.nbytes
    np.testing.assert_array_equal(path.machine.get(plan(a, b)), y @ np.stack([v, w]))


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("kind", [Kind("int4", 20, True), Kind("int8", 7)], ids=str)
def test_groups_of_any_size(path, kind, rng):
    (q, w), x = exact(rng, (19, 72), kind), small_integers(rng, (3, 72), "bfloat16")
    assert_exact(path, x, q.T, wide(x) @ w.T, batch_invariant=True)


@on_paths(*DISTINCT_PATHS)
@pytest.mark.parametrize("kind", [INT4, Kind("nvfp4", 16)], ids=str)
def test_with_every_other_term(path, kind, rng):
    q, w = exact(rng, (2, 24, 72), kind)
    x, c, bias = (small_integers(rng, shape, "bfloat16") for shape in ((3, 1, 9, 72), (9, 24), (24,)))
    scale = np.exp2(rng.integers(3, size=24)).astype(np.float32)
    expected = np.maximum(0.5 * scale * (wide(x) @ w.mT) + 2 * wide(c) + wide(bias), 0)
    assert_exact(path, x, q.mT, expected, c=c, alpha=0.5, beta=2, bias=bias, scale_b=scale, epilogue="relu")


@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        *((name, name) for name in ("float16", "bfloat16", "float32", "float64", "complex64")),
        *((name, "float16") for name in ("int8", "float8_e4m3fn")),
        ("int32", "float64"),
    ],
)
def test_the_result_has_the_other_operands_type(dtype, result, rng):
    (q, w), x = exact(rng, (6, 40), INT4, "float16"), small_integers(rng, (3, 40), dtype)
    expected = (wide(x) @ w.T).astype(dtype_of(result))
    np.testing.assert_array_equal(x @ q.T, expected, strict=True)
    np.testing.assert_array_equal(q @ x[0], expected[0], strict=True)


@pytest.mark.sweep
@on_paths("cpu", "sm_90a", "card-tile", "card-default")
@pytest.mark.parametrize(
    ("left", "right", "expands"),
    [
        (BYTES, BYTES, False),
        (Kind("float8_e4m3fn", 128), Kind("float8_e4m3fn", (128, 128)), False),
        (Kind("float8_e5m2", None), Kind("float8_e4m3fn", 128), False),
        (BYTES, INT4, True),
    ],
    ids=str,
)
def test_both_quantised(path, left, right, expands, rng):
    (p, x), (q, w) = exact(rng, (9, 144), left, "float16"), exact(rng, (136, 144), right)
    assert_exact(path, p, q.T, x @ w.T + 1, bias=1)
    plan = gs.plan(path.put(p), path.put(q).T, impl=path.impl)
    assert any(step.name == "dequantize" for step in plan.steps) == expands
    assert path.machine.get(plan(path.put(p), path.put(q).T)).dtype == np.float16


@on_paths("cpu", "sm_90a", "card-tile")
def test_float8_codes_are_within_their_bound(path, rng):
    x, w = (
        random_values(rng, (9, 144), "float32") * np.float32(10.0 ** -rng.integers(7, size=144)) for _ in "xw"
    )
    p, q = (gs.quantize(each, "float8_e4m3fn") for each in (x, w))
    expected = wide(p.dequantize()) @ wide(q.dequantize()).T
    assert (np.abs(path.matmul(p, q.T) - expected) <= gs.error_bound(p, q.T)).all()


@pytest.mark.sweep
@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("size", [1e-20, 1e23])
def test_the_bound_allows_for_the_product_of_two_block_scales(path, size):
    """Large elements meet only zeros, so every result is finite."""
    x, w = np.float32(size * np.eye(9, 144)), np.float32(size * np.eye(9, 144, 9 * (size > 1)))
    p, q = (gs.quantize(each, "float8_e4m3fn", group=128) for each in (x, w))
    error, bound = (
        np.abs(path.matmul(p, q.T) - wide(p.dequantize()) @ wide(q.dequantize()).T),
        gs.error_bound(p, q.T),
    )
    assert ((error <= bound) | np.isinf(bound)).all()
    assert size > 1 or (bound < 1e-37).all()


def test_the_bound_allows_for_activations_that_overflow_beside_unscaled_codes():
    x, q = (
        np.full((2, 128), 1e30, dtype_of("bfloat16")),
        gs.quantize(np.full((3, 128), 1e-9, "float32"), "int8"),
    )
    x[1] = 1e36
    assert np.isinf(gs.error_bound(x, q.T)).tolist() == [[False] * 3, [True] * 3]


def test_quantised_activations_leave_a_four_bit_weight_to_be_decoded_in_registers():
    p, q = (
        gs.quantize(np.ones((rows, 512), "float16"), format) for rows, format in ((4, "int8"), (512, "int4"))
    )
    with idle_gpu():
        steps = gs.plan(p, q.T, impl="tile").steps
    assert [step.buffers[0] for step in steps if step.name == "dequantize"] == ["a"]


def test_a_long_sum_of_int8_codes_does_not_wrap():
    q = gs.quantize(np.full((1, 140_000), 127, np.float32), "int8")
    np.testing.assert_allclose(gs.matmul(q, q.T), 140_000 * 127**2, rtol=1e-3)


def in_groups(x, w, ends):
    result = np.zeros((len(x), w.shape[-1]))
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        result[start:end] = wide(x[start:end]) @ w[group]
    return result


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize(
    ("left", "right"), [(None, INT4), (None, Kind("nvfp4", 16)), (BYTES, BYTES), (INT4, None)], ids=str
)
def test_experts(path, left, right, rng):
    def operand(shape, kind):
        return (small_integers(rng, shape, "bfloat16"),) * 2 if kind is None else exact(rng, shape, kind)

    (p, x), (q, w), ends = operand((11, 80), left), operand((3, 24, 80), right), np.int32([4, 4, 9])
    out = poisoned((11, 24), "float32")
    path.matmul(p, q.mT, ends, out=out, call=lambda *x, **y: gs.ragged_matmul(*x, **y, impl=path.impl))
    np.testing.assert_array_equal(out, in_groups(x, wide(w).mT, ends))


def test_the_other_products(rng):
    (q, w), y, ends = exact(rng, (11, 40), INT4, "float32"), small_integers(rng, (11, 5), "float32"), [4, 9]
    np.testing.assert_array_equal(gs.ragged_outer(q, y, ends), [w[:4].T @ y[:4], w[4:9].T @ y[4:9]])
    np.testing.assert_array_equal(gs.gram(q), w @ w.T)
    np.testing.assert_array_equal(gs.matmul(gs.diagonal(y[:, 0]), q), y[:, :1] * w)
    np.testing.assert_array_equal(gs.matmul(gs.triangular(y @ y.T), q), np.tril(y @ y.T) @ w)
    with gs.simulate("sm_90a"):
        np.testing.assert_array_equal(gs.grouped_matmul([y.T, y.T], [q, w]), [y.T @ w] * 2)


@on_paths("cpu", "sm_90a", "fake-cublas", "card-tile", "card-cublas")
def test_a_large_weight_is_expanded_in_panels(path, rng, monkeypatch):
    for passes in (cpu_passes, tile_passes):
        monkeypatch.setattr(passes, "panel_bytes", lambda problem: 1)
    (q, w), x = exact(rng, (2, 136, 136), INT4), small_integers(rng, (3, 136), "float32")
    bias = small_integers(rng, (136,), "float32")
    kernel = {"tile": "plain", "cublas": "gemm", None: "numpy"}[path.impl]
    for operand, values in ((q.mT, w.mT), (q, w)):
        a, b, c = map(path.put, (x, operand, bias))
        plan = gs.plan(a, b, bias=c, impl=path.impl, kernel=kernel)
        assert [step.name for step in plan.steps].count("dequantize") == 2
        np.testing.assert_array_equal(path.machine.get(plan(a, b, bias=c)), x @ values + bias)


@on_paths("cpu", "sm_90a", "card-tile", "card-default")
def test_batch_invariance(path, rng):
    q, x = (
        gs.quantize(random_values(rng, (24, 264), "bfloat16"), "int4"),
        random_values(rng, (70, 264), "bfloat16"),
    )
    whole = path.matmul(x, q.T, batch_invariant=True, out_dtype="float32")
    np.testing.assert_array_equal(
        path.matmul(x[5:6], q.T, batch_invariant=True, out_dtype="float32"), whole[5:6]
    )


def test_empty_sums_and_a_zero_alpha():
    q = gs.quantize(np.full((3, 5), np.nan, np.float32), "int4")
    assert not gs.matmul(np.ones((2, 5), np.float32), q.T, alpha=0).any()
    assert gs.matmul(np.ones((2, 0)), gs.quantize(np.ones((3, 0)), "nf4").T, bias=1).tolist() == [[1] * 3] * 2
    assert gs.matmul(np.ones((0, 5)), q.T).shape == (0, 3)


def test_an_out_that_overlaps_the_codes(rng):
    (q, w), x = exact(rng, (130, 64), INT4), small_integers(rng, (2, 64), "float32")
    out = q.array[-2 * 130 * 4 :].view(np.float32).reshape(2, 130)
    np.testing.assert_array_equal(gs.matmul(x, q.T, out=out), x @ w.T)


def test_a_plan_keeps_its_format(rng):
    (q, w), x = exact(rng, (6, 40), INT4), small_integers(rng, (3, 40), "float32")
    plan = pickle.loads(pickle.dumps(gs.plan(x, q.T)))
    np.testing.assert_array_equal(plan(x, q.T), x @ w.T)
    with pytest.raises(
        gs.ArgumentError, match=r"in this plan b is int4 in groups of 32 .* but here it is nf4"
    ):
        plan(x, gs.quantize(w, "nf4").T)
    assert "float32 @ int4 -> float32" in str(gs.explain(x, q.T))


@pytest.mark.parametrize("kind", DISTINCT, ids=str)
def test_tuning_checks_candidates_on_made_up_codes(kind, rng):
    q, x = exact(rng, (3, 400, 400), kind)[0], np.ones((2, 400), np.float32)
    for operands in ((x, q.mT), (x, q), (q, q.mT), (x, reordered(rng, (8, 400))[0].T))[
        : 4 if kind in (BYTES, INT4) else 1
    ]:
        problem = gs.explain(*operands).problem
        trial, right = (
            Trial(problem, None),
            Entrant.of(rank(problem, None, None).ranked[0].plan, problem, None),
        )
        assert trial.fault_of(right) is None
        assert "element" in trial.fault_of(Entrant(lambda stream, values: None, 0))


def test_tune(rng):
    (q, w), x = exact(rng, (6, 40), INT4), small_integers(rng, (3, 40), "float32")
    np.testing.assert_array_equal(gs.tune(x, q.T)(x, q.T), x @ w.T)
    assert "tuned: your tuning record" in str(gs.explain(x, q.T))
    assert "untuned" in str(gs.explain(x, gs.quantize(w, "nf4").T))
