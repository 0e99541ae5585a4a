"""Epilogues that return a tuple or a reduction."""

import pickle
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import gemmsmith as gs
from gemmsmith import ops
from gemmsmith.backends import outputs as planning
from gemmsmith.dispatch.tuning import store
from support.paths import DISTINCT_PATHS, on_paths
from support.planning import idle_gpu

REFERENCES = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "absmax": lambda x, axis: np.abs(x).max(axis),
    "logsumexp": scipy.special.logsumexp,
    "argmax": np.argmax,
    "argmin": np.argmin,
}
KINDS = tuple(REFERENCES)


def reduced(kind, x, axis):
    if axis is None:
        x, axis = x.reshape(*x.shape[:-2], -1), -1
    with np.errstate(all="ignore"):
        return REFERENCES[kind](x, axis=axis)


def reducing(*pairs):
    return lambda z: tuple(getattr(ops, f"reduce_{kind}")(z, axis) for kind, axis in pairs)


def integers(seed, *shapes, dtype=np.float16):
    """Their sums are exact, and often equal."""
    random = np.random.default_rng(seed)
    return [random.integers(-3, 4, shape).astype(dtype) for shape in shapes]


def call(path, *operands, product=gs.matmul, **options):
    moved = {name: path.put(value) for name, value in options.items()}
    made = product(*map(path.put, operands), impl=path.impl, **moved)
    return tuple(map(path.machine.get, made)) if isinstance(made, tuple) else path.machine.get(made)


def check_reductions(found, pairs, exact, dtype=np.float32):
    for each, (kind, axis) in zip(found, pairs, strict=True):
        wanted = reduced(kind, exact, axis)
        assert (each.shape, each.dtype) == (wanted.shape, np.int64 if "arg" in kind else dtype)
        np.testing.assert_allclose(each, wanted, rtol=1e-6 * (kind == "logsumexp"), err_msg=f"{kind} {axis}")


@pytest.fixture
def small_panels(monkeypatch):
    for name in ("CPU_PANEL", "GPU_PANEL", "FUSED_PANEL"):
        monkeypatch.setattr(planning, name, 256 * 256)
    store.announce_change()
    yield
    store.announce_change()


@on_paths(without="sm_100a")
def test_matrices_and_reductions_come_from_one_call(path):
    a, b, bias, gate = integers(0, (70, 24), (24, 136), (136,), (70, 136))
    out = (np.full((70, 136), np.nan, np.float16), np.full((136, 70), np.nan, np.float32).T)
    out += (
        np.full((70, 136), np.nan, np.float16)[::-1],
        np.full(140, np.nan, np.float32)[::2],
        np.full(70, -1),
    )

    def several(z, gate):
        return z * gate, z, ops.relu(z), ops.reduce_logsumexp(z, -1), ops.reduce_argmin(z - gate, -1)

    found = call(path, a, b, alpha=2, bias=bias, epilogue=several, epilogue_args=(gate,), out=out)
    exact = 2 * a.astype(float) @ b + bias
    for each, wanted in zip(found, (exact * gate, exact, exact.clip(0)), strict=False):
        np.testing.assert_array_equal(each, wanted)
    check_reductions(found[3:4], [("logsumexp", -1)], exact)
    check_reductions(found[4:], [("argmin", -1)], exact - gate)


@on_paths(*DISTINCT_PATHS, without="fake")
def test_every_reduction_takes_ties_infinities_and_nan_as_numpy_does(path):
    a, b, c = integers(1, (3, 35, 8), (8, 136), (3, 35, 136))
    c[0, 3, [70, 131]], c[0, 33, 70], c[1, 1], c[1, :, 2] = np.nan, np.nan, -np.inf, -np.inf
    c[1, 5, [9, 130]], c[2, 7] = np.inf, 30000
    pairs = [(kind, axis) for kind in KINDS for axis in (-1, -2, None)]
    pairs = [("argmin", -2), ("absmax", -1), ("logsumexp", -2), ("argmax", None)] if path.is_slow else pairs
    check_reductions(call(path, a, b, c, epilogue=reducing(*pairs)), pairs, a.astype(float) @ b + c)


@on_paths("cpu", "sm_90a", "card-tile", "card-cublas")
def test_panels_join_up(path, small_panels):
    pairs = [("argmax", -1), ("sum", None), ("logsumexp", -1), ("argmax", -2), ("argmin", None)]
    if path.is_slow:
        planning.GPU_PANEL, planning.FUSED_PANEL, pairs = 1, 1, pairs[:1]
    a, b = integers(2, (8 if path.is_slow else 520, 8), (8, 770))
    *found, matrix = call(path, a, b, epilogue=lambda z: (*reducing(*pairs)(z), -z))
    check_reductions(found, pairs, a.astype(float) @ b)
    np.testing.assert_array_equal(matrix, -a.astype(float) @ b)


@on_paths("card-default", "card-tile")
@pytest.mark.parametrize("shape", [(4100, 4200, 512), (129, 50257, 64), (3000, 72, 4096), (8, 4096, 4096)])
def test_the_tilings_of_large_products(path, shape):
    m, n, k = shape
    a, b, gate = integers(14, (m, k), (n, k), (m, n))
    exact, pairs = np.float32(a) @ np.float32(b).T, [("argmin", -1), ("max", None), ("logsumexp", -1)]
    several = lambda z, gate: (*reducing(*pairs)(z), z * gate, z)  # noqa: E731
    *found, gated, plain = call(path, a, b.T, epilogue=several, epilogue_args=(gate,))
    check_reductions(found, pairs, exact.astype(float))
    np.testing.assert_array_equal([gated, plain], np.float16([exact * gate, exact]))


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_type_on_the_cpu(seed, small_panels):
    random = np.random.default_rng(seed)
    m, n = random.choice([1, 2, 37, 530], 2)
    batch = [(), (1,), (3,), (2, 1, 3)][seed % 4]
    dtype = [np.float32, np.float64, np.int8, ml_dtypes.bfloat16, np.float16][seed % 5]
    k, shared = random.choice([0, 1, 5]), int(random.integers(3))
    a, b = integers(seed, (*batch * (shared != 0), m, k), (*batch * (shared != 1), k, n), dtype=dtype)
    pairs = [(random.choice(KINDS), [-1, -2, None][random.integers(3)]) for _ in range(random.integers(1, 4))]
    found = gs.matmul(a, b, epilogue=reducing(*pairs))
    check_reductions(found, pairs, a.astype(float) @ b.astype(float), dtype if seed % 5 == 1 else np.float32)


@on_paths(*DISTINCT_PATHS)
def test_a_ragged_product_reduces_the_matrix_that_it_would_return(path):
    x, w, y = integers(3, (20, 16), (3, 16, 8), (20, 8))
    ends, exact = np.array([5, 5, 17], np.int32), np.zeros((20, 8))
    exact[:5], exact[5:17] = x[:5].astype(float) @ w[0] - 99, x[5:17].astype(float) @ w[2] - 99
    if path.impl == "cublas":
        with pytest.raises(gs.ArgumentError, match="cublas"):
            call(path, x, w, ends, product=gs.ragged_matmul, epilogue=reducing(("sum", -1)))
        return
    pairs = [("min", -1), ("argmax", -2)]
    matrix, *found = call(
        path, x, w, ends, product=gs.ragged_matmul, epilogue=lambda z: (z - 99, *reducing(*pairs)(z - 99))
    )
    np.testing.assert_array_equal(matrix, exact)
    check_reductions(found, pairs, exact)
    outer = np.stack([x[i:j].T.astype(float) @ y[i:j] for i, j in ((0, 5), (5, 5), (5, 17))])
    check_reductions(call(path, x, y, ends, product=gs.ragged_outer, epilogue=reducing(*pairs)), pairs, outer)


def test_ragged_panels_and_no_groups(small_panels):
    x, w = integers(4, (800, 4), (2, 4, 520))
    exact = np.concatenate([x[:300].astype(float) @ w[0] + 1, x[300:700].astype(float) @ w[1] + 1])
    pairs = [("sum", -1), ("argmax", -2), ("sum", None)]
    found = gs.ragged_matmul(x, w, np.array([300, 700]), epilogue=lambda z: reducing(*pairs)(z + 1))
    check_reductions(found, pairs, np.pad(exact, ((0, 100), (0, 0))))
    found = gs.ragged_matmul(x, w[:0], np.zeros(0, int), epilogue=lambda z: reducing(*pairs)(z + 1))
    check_reductions(found, pairs, np.zeros((800, 520)))


@on_paths(*DISTINCT_PATHS, without="sm_90a")
def test_quantised_and_structured_operands(path):
    x, w = integers(5, (5, 128), (32, 128))
    q, pairs = gs.quantize(w, "int8"), [("max", -1), ("sum", -2)]
    for each, (kind, axis) in zip(call(path, x, q.T, epilogue=reducing(*pairs)), pairs, strict=True):
        np.testing.assert_allclose(each, reduced(kind, x.astype(float) @ q.dequantize().T, axis), atol=0.2)
    check_reductions(call(path, w, product=gs.gram, epilogue=reducing(*pairs)), pairs, w.astype(float) @ w.T)


def test_scales_of_blocks_and_a_gram_product_are_cut_into_panels(small_panels):
    a, b, left, right = integers(6, (520, 256), (256, 600), (520, 2), (2, 5), dtype=np.float32)
    exact = (a * left.repeat(128, 1)).astype(float) @ (b * right.repeat(128, 0).repeat(128, 1)[:, :600])
    pairs = [("argmin", -1), ("max", -2)]
    check_reductions(gs.matmul(a, b, scale_a=left, scale_b=right, epilogue=reducing(*pairs)), pairs, exact)
    check_reductions(gs.gram(a, epilogue=reducing(*pairs)), pairs, a.astype(float) @ a.T)


@on_paths("cpu", "sm_90a", "card-tile")
def test_complex_sums_and_exact_integers(path):
    real, imaginary, b = integers(7, (5, 4), (5, 4), (4, 6), dtype=np.float32)
    a = real + 1j * imaginary
    total, square = call(path, a, b.astype(a.dtype), epilogue=lambda z: (ops.reduce_sum(z, -2), z * z))
    np.testing.assert_array_equal(total, (a @ b).sum(0))
    np.testing.assert_array_equal(square, (a @ b) ** 2)
    # float32 cannot tell these sums apart.
    ones, bias = np.ones((1, 4), np.int8), np.array([2**30, 2**30 + 1, 2**30], np.int32)
    assert call(path, ones, ones.T.repeat(3, 1), bias=bias, epilogue=lambda z: ops.reduce_argmax(z, -1)) == [
        1
    ]


def test_vectors_and_empty_results():
    a, v = integers(8, (2, 5, 3), (3,), dtype=np.float64)
    np.testing.assert_array_equal(
        gs.matmul(a, v, epilogue=lambda z: ops.reduce_argmax(z, -1)), (a @ v).argmax(-1)
    )
    np.testing.assert_array_equal(
        gs.matmul(v, a.mT, epilogue=lambda z: ops.reduce_sum(z, None)), (a @ v).sum(-1)
    )
    total, spread, rows = gs.matmul(
        a, np.ones((3, 0)), epilogue=reducing(("sum", -1), ("logsumexp", None), ("max", -2))
    )
    assert (total.tolist(), spread.tolist(), rows.shape) == ([[0] * 5] * 2, [-np.inf] * 2, (2, 0))


@on_paths("cpu", "card-tile")
def test_an_out_may_overlap_an_input(path):
    a, b = integers(9, (8, 8), (8, 8))
    exact, moved, total = a.astype(float) @ b, path.put(a), path.put(np.zeros(8, np.float32))
    gs.matmul(
        moved, path.put(b), epilogue=lambda z: (z, ops.reduce_sum(z, -1)), out=(moved, total), impl=path.impl
    )
    np.testing.assert_array_equal(path.machine.get(moved), exact)
    np.testing.assert_array_equal(path.machine.get(total), exact.sum(1))


def test_types_of_outputs():
    a, b = integers(10, (4, 3), (3, 5))
    both = lambda z: (z, ops.reduce_sum(z, -1), ops.reduce_argmax(z, -1))  # noqa: E731
    types = lambda **options: [x.dtype.name for x in gs.matmul(a, b, epilogue=both, **options)]  # noqa: E731
    assert types() == ["float16", "float32", "int64"]
    assert types(out_dtype="float64") == ["float64", "float32", "int64"]
    assert types(out_dtype=("int8", "float16", "int32")) == ["int8", "float16", "int32"]
    assert types(out_dtype=(None, "float64", None)) == ["float16", "float64", "int64"]


def test_a_rows_bits_do_not_depend_on_the_others(small_panels):
    random = np.random.default_rng(11)
    a, b = random.standard_normal((600, 8), np.float32), random.standard_normal((8, 900), np.float32)
    options = {"epilogue": lambda z: ops.reduce_logsumexp(z, -1), "batch_invariant": True}
    np.testing.assert_array_equal(gs.matmul(a, b, **options)[:3], gs.matmul(a[:3], b, **options))


def test_the_matrix_is_never_stored_whole():
    a = np.ones((4096, 2), np.float32)
    tracemalloc.start()
    total = gs.matmul(a, a.T, epilogue=lambda z: ops.reduce_sum(z, None))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 2 * 4096**2 and peak < 4096**2 * 4 / 3


@pytest.mark.targets("sm_80", "sm_100a")
def test_every_gemm_makes_several_matrices(machine):
    a, b = integers(17, (136, 64), (64, 136))
    options = {"epilogue": lambda z: (z, -z, z * z), "out_dtype": ("float16", "float16", "float32")}
    plan = gs.plan(*(moved := (machine.put(a), machine.put(b))), kernel="gemm", **options)
    exact = a.astype(float) @ b
    np.testing.assert_array_equal([machine.get(x) for x in plan(*moved)], [exact, -exact, exact**2])
    assert [step.name for step in plan.steps] == ["gemm"]


def test_hoppers_gemm_makes_the_outputs_itself():
    a, b = integers(12, (130, 64), (64, 200))
    pairs = [("logsumexp", -1), ("argmax", -1)]
    with gs.simulate("sm_90a"):
        plan = gs.plan(a, b, epilogue=reducing(*pairs), impl="tile")
        check_reductions(plan(a, b), pairs, a.astype(float) @ b)
    assert [step.name for step in plan.steps] == ["gemm", "fold", "fold"]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "sm_100a"])
@pytest.mark.parametrize("axis", [-1, -2, None])
def test_scratch_is_a_small_part_of_a_large_product(target, axis):
    a = np.empty((30000, 64), np.float16)
    with idle_gpu(target):
        options = {"epilogue": reducing(("argmax", axis)), "impl": "tile"}
        assert gs.plan(a, a.T, **options).scratch_bytes < 30000**2 * 4 / 50
        assert "for each panel" in str(gs.explain(a, a.T, **options))


def test_a_list_gives_a_tuple_for_each_product():
    arrays, pairs = integers(16, (2, 3), (4, 5)), [("max", -1), ("argmin", None)]
    for a, found in zip(
        arrays, gs.grouped_matmul(arrays, [a.T for a in arrays], epilogue=reducing(*pairs)), strict=True
    ):
        check_reductions(found, pairs, a.astype(float) @ a.T)


def pair(z, limit):
    return z, ops.reduce_sum(ops.minimum(z, limit), -1)


def test_a_plan_keeps_its_numbers_types_and_pin():
    a, b = integers(15, (4, 3), (3, 5), dtype=np.float32)
    plan = gs.plan(
        a, b, alpha=2, epilogue=pair, epilogue_args=(1,), out_dtype=("float16", None), kernel="numpy"
    )
    assert plan.steps[0].name == "numpy"
    for each in (plan, plan, pickle.loads(pickle.dumps(plan))):
        matrix, total = each(a, b)
        np.testing.assert_array_equal(matrix, np.float16(2 * a @ b), strict=True)
        np.testing.assert_array_equal(total, np.minimum(2 * a @ b, 1).sum(1), strict=True)
    assert plan(a, b, alpha=1, epilogue_args=(np.inf,), out=(matrix, total))[1] is total
    np.testing.assert_array_equal(total, (a @ b).sum(1))
    with pytest.raises(gs.ArgumentError, match="in this plan a is"):
        plan(a[:2], b)


A, WHOLE = np.ones((2, 2), np.float32), np.zeros((2, 2), np.float32)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"epilogue": lambda z: z - ops.reduce_max(z, -1)}, "computes with a reduction"),
        ({"epilogue": lambda z: ops.log(ops.reduce_sum(z, -1))}, "computes with a reduction"),
        ({"epilogue": lambda z: ops.reduce_sum(ops.reduce_sum(z, -1), -1)}, "computes with a reduction"),
        ({"epilogue": lambda z: ops.reduce_sum(z, 0)}, "must be -1, -2 or None"),
        ({"epilogue": lambda z: ops.reduce_sum(1, None)}, "constant 1, which has no axes"),
        ({"epilogue": lambda z: ops.reduce_max(ops.exp(1), np.int64(-1))}, "which has no axes"),
        ({"epilogue": lambda z: ()}, "empty tuple"),
        ({"epilogue": lambda z: (z, z), "out": WHOLE}, "out must be a tuple of 2"),
        ({"epilogue": lambda z: (z, z), "out_dtype": ("float32",)}, "out_dtype must be a tuple of 2"),
        ({"epilogue": lambda z: (z, z), "out": (WHOLE, WHOLE.T)}, r"out\[0\] overlaps out\[1\]"),
        ({"epilogue": lambda z: (z, z), "out": (WHOLE, WHOLE[0])}, r"out\[1\] has shape"),
        ({"epilogue": reducing(("argmax", -1)), "out_dtype": ("float32",)}, "is an index"),
        ({"epilogue": reducing(("sum", -1)), "out_dtype": ("int32",)}, "cannot be stored as int32"),
        ({"epilogue": reducing(("max", -1)), "a": A + 1j}, "no order"),
        ({"epilogue": reducing(("max", -1)), "b": A[:, :0]}, "max of no values"),
        ({"epilogue": reducing(("max", -2)), "b": A[0]}, "vector has dropped"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(gs.Error, match=words):
        gs.matmul(**{"a": A, "b": A, **options})
    assert not WHOLE.any()


def test_an_error_bound_is_of_one_product_with_one_result():
    with pytest.raises(gs.ArgumentError, match="or a reduction"):
        gs.error_bound(A, A, epilogue=lambda z: (z, z))
    with pytest.raises(gs.ArgumentTypeError, match="each product of a layer"):
        gs.error_bound(gs.gated_mlp, A, A, A, A)


@on_paths(*DISTINCT_PATHS, without="fake")
def test_parts_and_the_modulus_of_a_complex_product_are_real(path):
    real, imaginary, b = integers(13, (5, 64), (5, 64), (64, 6), dtype=np.float32)
    a, b = real + 1j * imaginary, b * np.complex64(2.0**100)
    exact = a.astype(complex) @ b
    found = call(path, a, b, epilogue=lambda z: ops.maximum(abs(z) - ops.imag(z), ops.real(z)))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, np.maximum(abs(exact) - exact.imag, exact.real), rtol=1e-5)
    if not path.is_slow:
        largest, first = call(
            path, a, b, epilogue=lambda z: (ops.reduce_absmax(z, -1), ops.reduce_argmax(ops.real(z), -1))
        )
        np.testing.assert_allclose(largest, np.float32(abs(exact).max(1)), rtol=1e-6, strict=True)
        np.testing.assert_array_equal(first, exact.real.argmax(1))
