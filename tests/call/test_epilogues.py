"""Bias and epilogues on every path."""

import contextlib

import numpy as np
import pytest
import scipy.special

import gemmsmith as gs
from gemmsmith.planner.steps import Kernel
from support.paths import on_paths
from support.products import (
    assert_exact,
    assert_surroundings_intact,
    laid_out,
    poisoned,
    random_values,
    reference,
    small_integers,
    widened,
)

ops = gs.ops
SLOPE = 2
PATHS = ("cpu", "sm_90a", "fake-cublas", "card-default")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def mixed(x, row, column, full, number):
    return ops.where(x > row, x * column, full) - number


@on_paths(*PATHS)
@pytest.mark.parametrize(
    ("dtype", "batch", "layout"),
    [("bfloat16", (), "dense"), ("float32", (2, 3), "transposed"), ("float64", (2,), "reversed")],
)
def test_every_kind_of_argument_is_applied_in_order(path, rng, dtype, batch, layout):
    m, n, k = (9, 11, 5) if path.is_slow else (200, 136, 72)
    shapes = ((*batch, m, k), (k, n), (m, n), (n,), (m, 1), (*batch, 1, n), (*batch, m, n))
    a, b, c, bias, *arrays = (laid_out(small_integers(rng, shape, dtype), layout) for shape in shapes)
    out = laid_out(poisoned((*batch, m, n), dtype), layout)
    path.matmul(a, b, c, alpha=2, beta=-1, bias=bias, epilogue=mixed, epilogue_args=(*arrays, 0.5), out=out)
    x, (row, column, full) = reference(a, b, c, 2, -1) + widened(bias), map(widened, arrays)
    assert_exact(out, np.where(x > row, x * column, full) - 0.5)
    assert_surroundings_intact(out)


def spread(path, function, x, *arguments, dtype="float32"):
    """`function` of each of `x`, as the epilogue of a product with one."""
    x, *arguments = (np.array(values, dtype)[:, None] for values in (x, *arguments))
    return path.matmul(x, np.ones((1, 1), dtype), epilogue=function, epilogue_args=tuple(arguments))[:, 0]


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize("name", ["relu", "silu", "gelu", "gelu_tanh"])
def test_activations_are_accurate_to_float32(path, name):
    x = np.float32([*np.linspace(-12, 12, 61), 1e-20, 1e4, -1e4, 3e38, -3e38, np.inf, np.nan]).astype(float)
    with np.errstate(all="ignore"):
        weight = {
            "relu": x > 0,
            "silu": scipy.special.expit(x),
            "gelu": scipy.special.ndtr(x),
            "gelu_tanh": (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
        }[name]
    np.testing.assert_allclose(spread(path, name, x), x * weight, rtol=1e-6, atol=5e-7)


@on_paths("cpu", "sm_80", "card-tile")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_every_function_is_numpys(path, dtype, tolerance):
    unary = {name: getattr(np, name, None) for name in ops.__all__}
    unary = {name: f for name, f in unary.items() if getattr(f, "nin", 0) == 1}
    unary |= {"erf": scipy.special.erf, "sigmoid": scipy.special.expit, "rsqrt": lambda x: 1 / np.sqrt(x)}
    pairs = [(getattr(ops, name), function) for name, function in unary.items()]
    pairs += [
        (lambda x: ops.maximum(x, 1), lambda x: np.maximum(x, 1)),
        (lambda x: ops.minimum(1, x), lambda x: np.minimum(1, x)),
        (lambda x: ops.clip(x, -1, 2), lambda x: np.clip(x, -1, 2)),
        *((f, f) for f in (lambda x: x**1.5, lambda x: 3 / x, lambda x: ((x > 0) & ~(x > 2)) | (x == -3))),
    ]

    def chosen(x, which):
        return sum(ops.where(which == number, ours(x), 0) for number, (ours, _) in enumerate(pairs))

    x = np.array([-3, -0.5, 0.25, 1.5, 7, np.nan])
    which = np.arange(len(pairs)).repeat(len(x))
    with np.errstate(all="ignore"):
        expected = np.concatenate([theirs(x) for _, theirs in pairs])
    found = spread(path, chosen, np.tile(x, len(pairs)), which, dtype=dtype)
    np.testing.assert_allclose(found, expected, rtol=tolerance)


@on_paths("cpu", "sm_80", "card-cublas")
def test_complex_products_take_arithmetic(path, rng):
    a, b, bias, z = (random_values(rng, shape, "complex64") for shape in ((5, 3), (3, 4), (4,), (5, 4)))

    def function(x, z, w):
        return ops.conj(x) ** 2 / z - ops.exp(x * 0.25j) + w / 2

    found = path.matmul(
        a, b, alpha=1j, scale_a=2 - 1j, bias=bias, epilogue=function, epilogue_args=(z, 1 + 2j)
    )
    x = reference(a, b, alpha=1j * (2 - 1j)) + bias
    np.testing.assert_allclose(found, x.conj() ** 2 / z - np.exp(x * 0.25j) + 0.5 + 1j, rtol=2e-5)


@on_paths(*PATHS)
def test_alpha_is_not_dropped_by_an_activation(path):
    a = np.full((16, 64), 256, np.float16)
    assert_exact(path.matmul(a, a.T, alpha=2**-26, epilogue="relu"), np.full((16, 16), 0.0625))


@on_paths(*PATHS, without="card")
@pytest.mark.parametrize(("k", "alpha"), [(0, 1), (4, 0), (4, np.zeros((), np.float32))])
def test_the_epilogue_still_runs_without_a_product(path, k, alpha):
    a, b, bias = poisoned((3, k), "float32"), poisoned((k, 2), "float32"), np.float32([-1, 5])
    found = path.matmul(a, b, alpha=alpha, scale_a=np.nan, bias=bias, epilogue=lambda x: x + 1)
    assert_exact(found, [[0, 6]] * 3)


@on_paths("cpu", "sm_90a")
def test_vectors_masks_and_an_out_that_is_an_argument(path, rng):
    a, v, gate = (small_integers(rng, shape, "float32") for shape in ((7, 5), (5,), (7,)))
    mask, expected = gate > 0, np.where(gate > 0, a @ v + 1, gate[::-1])

    def call(a, v, mask, gate):
        options = {"bias": 1, "epilogue": lambda x, m, g: ops.where(m, x, g), "impl": path.impl}
        return gs.matmul(a, v, epilogue_args=(mask, gate[::-1]), out=gate, **options)

    assert_exact(path.matmul(a, v, mask, gate, call=call), expected)


@on_paths("cpu", "sm_90a")
@pytest.mark.parametrize("planned", [False, True])
def test_closure_and_global_values_never_go_stale(path, monkeypatch, planned):
    a, offsets = path.put(np.ones((2, 2), np.float32)), [0]

    def function(x):
        return x * SLOPE + offsets[0]

    plan = gs.plan(a, a, epilogue=function, impl=path.impl)

    def first():
        return path.machine.get(
            plan(a, a) if planned else gs.matmul(a, a, epilogue=function, impl=path.impl)
        )[0, 0]

    assert first() == 4
    offsets[0] = 1
    assert first() == 5
    monkeypatch.setitem(globals(), "SLOPE", 3)
    assert first() == 7


@on_paths("sm_90a", "fake-cublas")
def test_changing_numbers_compile_nothing(path, monkeypatch):
    a = np.ones((4, 4), np.float16)

    def run(x):
        options = {"alpha": x, "beta": x, "bias": x, "scale_b": x, "epilogue_args": (x,)}
        return path.matmul(a, a, a, epilogue=lambda total, y: total * y, **options)[0, 0]

    assert run(2.0) == 40
    monkeypatch.setattr(Kernel, "lower", None)
    assert [run(x) for x in (3.0, 1.0, -1, np.float32(0.5))] == [126, 6, -2, 1]


@on_paths("cpu", "sm_90a", "card-tile")
def test_a_plan_takes_its_extras_anew(path, rng):
    a, bias, other, gate = (small_integers(rng, shape, "float32") for shape in ((4, 4), (4,), (4,), (4, 4)))
    x, first, second, g = map(path.put, (a, bias, laid_out(other, "shifted"), gate))
    plan = gs.plan(
        x, x, bias=first, scale_a=2, epilogue=lambda x, g: x * g, epilogue_args=(g,), impl=path.impl
    )
    assert_exact(path.machine.get(plan(x, x, bias=first, epilogue_args=(g,))), (2 * a @ a + bias) * gate)
    assert_exact(
        path.machine.get(plan(x, x, bias=second, scale_a=3, epilogue_args=[x])), (3 * a @ a + other) * a
    )
    with pytest.raises(ValueError, match=r"in this plan bias is float32 of shape \(4,\).* here it is absent"):
        plan(x, x, epilogue_args=(g,))
    with pytest.raises(ValueError, match=r"in this plan bias is .* here it is float32 of shape \(4, 4\)"):
        plan(x, x, bias=g, epilogue_args=(g,))
    with pytest.raises(ValueError, match="in this plan scale_b is absent, but here it is a number"):
        plan(x, x, bias=first, scale_b=2, epilogue_args=(g,))


@pytest.mark.parametrize("target", [None, "sm_90a"])
def test_pytorchs_lazy_signs_are_honoured(target):
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    a, bias, z = (torch.randn(3, 3, dtype=torch.complex64, generator=generator) for _ in range(3))
    out = torch._neg_view(torch.empty_like(a).conj())
    with gs.simulate(target) if target else contextlib.nullcontext():
        gs.matmul(
            a,
            a.conj(),
            bias=bias.conj(),
            epilogue=lambda x, z: x * z,
            epilogue_args=(torch._neg_view(z),),
            out=out,
        )
    torch.testing.assert_close(out.resolve_conj().resolve_neg(), (a @ a.conj() + bias.conj()) * -z)


def test_a_large_result_is_finished_panel_by_panel(rng):
    a, b, row, gate = (
        small_integers(rng, shape, "float16") for shape in ((2100, 2), (2, 1100), (2100, 1), (2100, 1100))
    )
    found = gs.matmul(a, b, scale_a=row, bias=b[0], epilogue=lambda x, g: x * g, epilogue_args=(gate,))
    assert_exact(found, (reference(a, b) * row + b[0]) * gate)


@pytest.mark.parametrize("target", [None, "sm_80"])
def test_a_fused_product_can_be_tuned_and_its_record_found(target, rng, tmp_path, monkeypatch):
    monkeypatch.setenv("GEMMSMITH_CACHE_DIR", str(tmp_path))
    a, gate = small_integers(rng, (40, 40), "float32"), small_integers(rng, (40, 40), "float32")
    extras = {"bias": a[0], "scale_a": 2.0, "epilogue_args": (gate,)}

    def function(x, g):
        return ops.relu(x) * g

    with gs.simulate(target) if target else contextlib.nullcontext():
        plan = gs.tune(a, a, epilogue=function, **extras)
        assert_exact(plan(a, a, **extras), np.maximum(2 * a @ a + a[0], 0) * gate)
        assert "untuned" not in str(gs.explain(a, a, epilogue=function, **extras))
        assert "untuned" in str(gs.explain(a, a, epilogue=lambda x, g: x * g, **extras))


A = np.ones((3, 3), np.float32)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"epilogue": "swish"}, ValueError, "one of 'relu', 'gelu', 'gelu_tanh', 'silu', not 'swish'"),
        ({"epilogue": 3}, TypeError, "a function or a name, not int"),
        ({"epilogue": "relu", "epilogue_args": (1,)}, ValueError, "takes no epilogue_args"),
        ({"epilogue_args": (1,)}, ValueError, "no epilogue to take them"),
        ({"epilogue": lambda x, y: x}, TypeError, "cannot be called with the sum and 0 of epilogue_args"),
        ({"epilogue": lambda x, y: x, "epilogue_args": A}, TypeError, "must be a tuple, not ndarray"),
        ({"epilogue": lambda x, y: x, "epilogue_args": (None,)}, TypeError, r"epilogue_args\[0\]"),
        ({"epilogue": lambda x, y: x, "epilogue_args": (A[:2],)}, ValueError, r"epilogue_args\[0\] of shape"),
        ({"epilogue": lambda x: x * 1j}, TypeError, "the epilogue is complex, but the product"),
        ({"bias": np.ones(2)}, ValueError, r"bias of shape \(2,\) does not broadcast"),
        ({"bias": A * 1j}, TypeError, "bias is complex"),
        ({"bias": 1e300}, ValueError, "beyond the range of float32"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_written(options, kind, message):
    out = poisoned((3, 3), "float32")
    with pytest.raises(kind, match=message) as caught:
        gs.matmul(A, A, out=out, **options)
    assert isinstance(caught.value, gs.Error)
    assert np.isnan(out).all()


def test_a_complex_product_refuses_a_function_of_real_numbers():
    with pytest.raises(TypeError, match="the product is complex, but the epilogue uses 'maximum'"):
        gs.matmul(A * 1j, A, epilogue="relu")
