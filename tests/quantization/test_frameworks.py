"""Gradients past frozen weights, and quantised operands under each framework's transformations."""

import copy
import pickle

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff import running
from support.frameworks import differentiate, on_frameworks
from support.planning import idle_gpu
from support.products import dtype_of, small_integers
from support.quantized import Kind, exact, reordered

INT4, ENDS = Kind("int4", 32, True), np.int32([2, 2, 5])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@on_frameworks("tape-sm_90a")
def test_a_low_rank_adapter_trains_beside_a_frozen_weight(framework, rng):
    q, w = exact(rng, (24, 72), INT4)
    x, down, up = (small_integers(rng, shape, "float32") for shape in ((5, 72), (2, 72), (24, 2)))

    def layer(x, down, up, buffer):
        frozen = gs.Quantized(buffer, q.marks)
        return gs.matmul(x, frozen.T, gs.matmul(gs.matmul(x, down.T), up.T), epilogue="relu")

    y, *found = differentiate(framework, layer, (x, down, up), (q.array,))
    np.testing.assert_array_equal(y, np.maximum(x @ (w + up @ down).T, 0))
    seed = y > 0
    for gradient, expected in zip(
        found, (seed @ (w + up @ down), (seed @ up).T @ x, seed.T @ x @ down.T), strict=True
    ):
        np.testing.assert_array_equal(gradient, expected)


@on_frameworks()
def test_gradients_past_experts_a_batch_and_a_reordered_weight(framework, rng):
    (q, w), (p, v) = exact(rng, (3, 8, 40), INT4), reordered(rng, (8, 40), 16)
    x = small_integers(rng, (6, 40), "float32")

    def gradient(product, operand, *more):
        def function(x, buffer, *more):
            return product(x, gs.Quantized(buffer, operand.marks), *more)

        return differentiate(framework, function, (x,), (operand.array, *more))[1]

    by_expert = np.vstack([w.sum(1)[[0, 0, 2, 2, 2]], np.zeros(40)])
    np.testing.assert_array_equal(gradient(gs.ragged_matmul, q.mT, ENDS), by_expert)
    np.testing.assert_array_equal(gradient(gs.matmul, q.mT), np.tile(w.sum((0, 1)), (6, 1)))
    np.testing.assert_array_equal(gradient(lambda x, p: gs.matmul(p, x.T), p), np.tile(v.sum(0), (6, 1)))
    x = x[0, :8]
    np.testing.assert_array_equal(gradient(lambda x, p: gs.matmul(gs.diagonal(x), p), p), v.sum(1))


def spread(scale, shape):
    for axis in (-2, -1):
        if scale.shape[axis] != shape[axis]:
            scale = scale.repeat(128, axis).take(range(shape[axis]), axis)
    return scale


@on_frameworks()
@pytest.mark.parametrize(
    ("of_a", "of_b"), [((3, 1), (2, 2)), ((2, 3, 2), (2, 130)), ((1, 2), (1, 130))], ids=str
)
def test_gradients_past_block_scales(framework, of_a, of_b, rng):
    a, b = small_integers(rng, (3, 140), "float32"), small_integers(rng, (2, 140, 130), "float32")
    scales = [np.exp2(rng.integers(-2, 3, shape)).astype(np.float32) for shape in (of_a, of_b)]
    _, a_gradient, b_gradient = differentiate(
        framework, lambda a, b, s, t: gs.matmul(a, b, alpha=2, scale_a=s, scale_b=t), (a, b), scales
    )
    s, t = (
        np.broadcast_to(x if 1 in x.shape[-1 - n :][:1] else spread(x, y.shape), (2, *y.shape[-2:]))
        for n, (x, y) in enumerate(zip(scales, (a, b), strict=True))
    )
    seed = np.full((2, 3, 130), 2)
    np.testing.assert_array_equal(a_gradient, (seed @ (t * b).mT * s).sum(0))
    np.testing.assert_array_equal(b_gradient, (s * a).mT @ seed * t)


@on_frameworks()
@pytest.mark.parametrize("shape", [(3, 2, 2), (2, 130)], ids=str)
def test_gradients_past_block_scaled_experts(framework, shape, rng):
    x, w = small_integers(rng, (6, 140), "float32"), small_integers(rng, (3, 140, 130), "float8_e4m3fn")
    scale = np.exp2(rng.integers(-2, 3, shape)).astype(np.float32)
    _, gradient = differentiate(
        framework, lambda x, w, s, ends: gs.ragged_matmul(x, w, ends, scale_b=s), (x,), (w, scale, ENDS)
    )
    weights = w.astype(np.float32) * spread(scale, w.shape)
    np.testing.assert_array_equal(gradient, np.vstack([weights.sum(2)[[0, 0, 2, 2, 2]], np.zeros(140)]))


def test_a_block_scale_has_no_gradient_of_its_own():
    a, scale = gs.array(np.ones((2, 256))), gs.array(np.ones((2, 2)), requires_grad=True)
    with (
        gs.Tape(),
        pytest.raises(gs.ArgumentError, match="no rule for a scale_a of each block that needs one"),
    ):
        gs.matmul(a, a.T, scale_a=scale)


@pytest.mark.parametrize("scale", [None, (2, 4), (2, 512), (1, 512)], ids=str)
def test_the_backward_product_runs_on_tensor_cores(scale, monkeypatch):
    x, seed = (np.ones(shape, dtype_of("bfloat16")) for shape in ((512, 256), (512, 512)))
    w = gs.quantize(x, "nf4") if scale is None else x.astype(dtype_of("float8_e4m3fn"))
    calls, run = [], running._caller.run
    monkeypatch.setattr(
        running._caller, "run", lambda call, context: calls.append(call) or run(call, context)
    )
    gs.matmul_backward(x, w.T, None, seed, scale_b=scale and np.ones(scale, np.float32), alpha=2**-9)
    product = next(
        call for call in calls if getattr(call.terms["a"], "array", call.terms["a"]).shape == seed.shape
    )
    with idle_gpu():
        assert gs.explain(**product.terms, impl="tile").candidates[0].name in ("gemm", "decode")


def layer(x, w):
    return (
        gs.matmul(gs.quantize(x, "float8_e4m3fn"), w.T, bias=1)
        + gs.matmul(x, w.T) @ w.T.dequantize().T[:, :8]
    )


def test_pytorch(rng):
    torch = pytest.importorskip("torch")
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((3, 72), (8, 72)))
    expected, q = (
        layer(x, gs.quantize(w, "float8_e4m3fn")),
        gs.quantize(torch.nn.Parameter(torch.tensor(w)), "float8_e4m3fn"),
    )
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for function in (layer, compiled, torch.vmap(lambda x, _=q: layer(x[None], q)[0], (0, None))):
        for rows in (3, 2):
            torch.testing.assert_close(function(torch.tensor(x[:rows]), q), torch.tensor(expected[:rows]))
    narrow = gs.quantize(torch.tensor(w[:, :64]), "float8_e4m3fn")
    torch.testing.assert_close(
        compiled(torch.tensor(x[:, :64]), narrow), layer(torch.tensor(x[:, :64]), narrow)
    )
    stored = gs.Quantized.from_state_dict({name: torch.from_numpy(x) for name, x in q.state_dict().items()})
    for twin in (
        stored,
        pickle.loads(pickle.dumps(q)),
        copy.deepcopy(q),
        q.to("cpu"),
        gs.quantize(w, q.format).to(q.array.device),
    ):
        assert torch.equal(twin.dequantize(), q.dequantize())
    # A weight that NumPy holds has no gradient to pass between libraries.
    leaf = torch.tensor(x, requires_grad=True)
    gs.matmul(leaf, gs.quantize(w, q.format).T).sum().backward()
    torch.testing.assert_close(leaf.grad, q.dequantize().sum(0).expand(3, -1))
    with torch.autocast("cpu", torch.bfloat16):
        assert gs.matmul(leaf, q.T).dtype == (leaf.detach() @ q.T).dtype == torch.bfloat16


@pytest.mark.parametrize("format", ["float8_e4m3fn", "int4"])
def test_quantised_activations_compile_for_any_number_of_rows(format, rng):
    torch = pytest.importorskip("torch")
    from torch._dynamo.testing import CompileCounterWithBackend

    def both(x, q, w):
        codes = gs.quantize(x, format)
        return gs.matmul(codes, q.T, bias=0.5) + gs.matmul(codes, w.T), codes

    torch.compiler.reset()
    w, counter = torch.tensor(small_integers(rng, (8, 72), "float32")), CompileCounterWithBackend("aot_eager")
    q, compiled = gs.quantize(w, format), torch.compile(both, fullgraph=True, backend=counter)
    w.requires_grad_()
    for rows in (3, 2, 17, 40):
        x = torch.tensor(rng.standard_normal((rows, 72), np.float32))
        found, expected = (
            (y, codes.dequantize(), torch.autograd.grad(y, w, torch.ones_like(y)))
            for y, codes in (compiled(x, q, w), both(x, q, w))
        )
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert counter.frame_count == 2


def test_jax(rng):
    jax = pytest.importorskip("jax")
    x, w = (rng.standard_normal(shape, np.float32) for shape in ((3, 72), (8, 72)))
    expected, q = layer(x, gs.quantize(w, "int8")), gs.quantize(jax.numpy.asarray(w), "int8")
    assert isinstance(q.dequantize(), jax.Array)
    for function in (layer, jax.jit(layer), jax.vmap(lambda x, q: layer(x[None], q)[0], (0, None))):
        np.testing.assert_allclose(function(jax.numpy.asarray(x), q), expected, rtol=1e-5, atol=1e-4)
    made = jax.jit(lambda w: gs.quantize(w, "int8"))(w)
    np.testing.assert_array_equal(made.dequantize(), gs.quantize(w, "int8").to(jax.devices()[1]).dequantize())
    assert not jax.grad(lambda w: gs.quantize(w, "int8").dequantize().sum())(w).any()


def test_warp(rng):
    warp = pytest.importorskip("warp")
    w = small_integers(rng, (8, 40), "float32")
    q = gs.quantize(warp.array(w, device="cpu"), "mxfp8")
    np.testing.assert_array_equal(q.T.dequantize().numpy(), w.T)
    x = warp.ones((2, 40), device="cpu", requires_grad=True)
    with warp.Tape() as tape:
        y = gs.matmul(x, q.T)
    tape.backward(grads={y: warp.ones_like(y)})
    np.testing.assert_array_equal(x.grad.numpy(), [w.sum(0)] * 2)


@pytest.mark.gpu
def test_in_a_graph(rng):
    q, w = exact(rng, (136, 144), Kind("int8", None))
    values = np.float32(127 * np.sign(rng.standard_normal((9, 144))))
    x, weight = gs.array(values, device="cuda"), q.to("cuda")
    assert weight.device == "cuda:0" and np.array_equal(weight.to("cpu").array, q.array)
    with gs.capture() as graph:
        results = gs.matmul(x, weight.T), gs.matmul(gs.quantize(x, "int8"), weight.T)
    graph.replay()
    for result in results:
        np.testing.assert_array_equal(result.numpy(), values @ w.T)
