"""Gradients of several outputs and of layers, against PyTorch's own in float64."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith import ops
from gemmsmith.autodiff import rules
from gemmsmith.autodiff.algebra import operand_shape
from gemmsmith.autodiff.layers import cross_entropy
from support import planning
from support.derivatives import without_replays
from support.frameworks import differentiate, on_frameworks
from support.paths import on_paths

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def normal(seed, *shapes, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def check(framework, ours, theirs, trained, fixed=(), tolerance=2e-5):
    leaves = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in trained]
    result = theirs(*leaves, *map(torch.tensor, fixed))
    (seed,) = normal(99, tuple(result.shape), dtype=trained[0].dtype)
    wanted = [result.detach(), *torch.autograd.grad(result, leaves, torch.tensor(seed.astype(np.float64)))]
    for found, each in zip(differentiate(framework, ours, trained, fixed, seed), wanted, strict=True):
        assert found.shape == each.shape
        np.testing.assert_allclose(found.astype(np.float64), each, 0, tolerance * float(each.abs().max()))


@on_frameworks()
def test_all_outputs_send_their_gradients_back(framework):
    def several(z, gate):
        y = ops.tanh(z) * gate
        rows = ops.reduce_logsumexp(y, -1), ops.reduce_max(y, -1), ops.reduce_argmin(y, -1)
        return y, z, *rows, ops.reduce_sum(y * y, -2), ops.reduce_absmax(z, None), ops.reduce_min(z, -2)

    def ours(a, b, bias, gate, mix):
        y, z, spread, top, _, squares, largest, least = gs.matmul(
            a, b, bias=bias, epilogue=several, epilogue_args=(gate,)
        )
        rows = gs.matmul(y, squares, spread, bias=top, alpha=largest)
        return gs.matmul(mix, rows, gs.matmul(z, least))

    def theirs(a, b, bias, gate, mix):
        z = a @ b + bias
        y = z.tanh() * gate
        rows = z.abs().max() * y @ (y * y).sum(0) + y.logsumexp(1) + y.amax(1)
        return mix @ rows + z @ z.amin(0)

    check(framework, ours, theirs, normal(0, (5, 3), (3, 7), (7,), (5, 1), (5, 5)))


@on_frameworks()
def test_a_lone_reduction_of_a_batch(framework):
    ours = lambda a, b: gs.matmul(a, b, epilogue=lambda z: ops.reduce_logsumexp(z * 2, None))  # noqa: E731
    check(framework, ours, lambda a, b: (a @ b * 2).logsumexp((1, 2)), normal(1, (2, 5, 3), (3, 7)))


@pytest.mark.parametrize("keeps", [False, True])
@pytest.mark.parametrize("framework", ["tape", "torch", "jax"])
def test_ragged_outputs(framework, keeps):
    def ours(x, w, ends):
        several = lambda z: (ops.reduce_sum(ops.exp(z), -2), *(z,) * keeps)  # noqa: E731
        return gs.ragged_matmul(x, w, ends, epilogue=several)[0]

    def theirs(x, w, ends):
        return torch.cat([x[:2] @ w[0], x[2:5] @ w[1]]).exp().sum(0)

    check(framework, ours, theirs, normal(2, (7, 3), (2, 3, 4)), [np.array([2, 5], np.int32)])


def test_the_first_of_equal_extremes_takes_the_gradient():
    c = torch.tensor([[1.0, 3, 3]], requires_grad=True)
    gs.matmul(torch.ones(1, 0), torch.ones(0, 3), c, epilogue=lambda z: ops.reduce_max(z, -1)).backward()
    assert c.grad.tolist() == [[0, 1, 0]]


def test_complex_outputs():
    a, b = (torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((3, 2), (2, 4)))
    several = lambda z: (z, ops.reduce_sum(z * z, -1), ops.exp(z))  # noqa: E731
    assert torch.autograd.gradcheck(lambda a, b: gs.matmul(a, b, epilogue=several), (a, b), fast_mode=True)


def test_parts_and_the_modulus_have_derivatives():
    a, b = (torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in ((3, 2), (2, 4)))
    real = lambda z: ops.tanh(abs(z)) * ops.imag(z * ops.real(z))  # noqa: E731
    several = lambda z: (ops.reduce_absmax(z, -1), ops.reduce_logsumexp(real(z), -2), ops.imag(z))  # noqa: E731
    assert torch.autograd.gradcheck(lambda a, b: gs.matmul(a, b, epilogue=several), (a, b), fast_mode=True)
    single = lambda a, b: gs.matmul(a, b, epilogue=real)  # noqa: E731
    assert torch.autograd.gradcheck(single, (a, b), check_forward_ad=True, fast_mode=True)
    jax = pytest.importorskip("jax")
    x, y = (each.detach().numpy().astype(np.complex64) for each in (a, b))
    (wanted,) = torch.autograd.grad(single(a, b).sum(), a)
    np.testing.assert_allclose(jax.grad(lambda x: single(x, y).sum())(x).conj(), wanted, atol=1e-4)


def depths_of_products(monkeypatch, run):
    """The K of each product that multiplies anything."""
    from gemmsmith.autodiff.torch import products

    depths, originals = [], dict(vars(products))
    for name in ("run", "run_outputs"):

        def counting(call, *more, original=originals[name]):
            depths.append(operand_shape(call, "a")[-1])
            return original(call, *more)

        monkeypatch.setattr(products, name, counting)
    with without_replays():
        run()
    return sorted(filter(None, depths))


def test_a_returned_pre_activation_spares_the_second_product(monkeypatch):
    a, b = (torch.tensor(x, requires_grad=True) for x in normal(3, (5, 3), (3, 7)))
    activation, _ = gs.matmul(a, b, epilogue=lambda z: (ops.gelu(z), z))
    assert depths_of_products(monkeypatch, activation.sum().backward) == [5, 7]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("framework", ["tape", "torch", "torch-compiled"])
def test_a_plain_epilogue_saves_its_input(framework, dtype, monkeypatch):
    depths, original = [], rules._through_epilogue

    def counting(ops, call, *more):
        depths.append(call.terms["a"].shape[-1])
        return original(ops, call, *more)

    monkeypatch.setattr(rules, "_through_epilogue", counting)
    ours, theirs = lambda a, b: gs.matmul(a, b, epilogue="gelu"), lambda a, b: functional.gelu(a @ b)
    with without_replays():
        check(framework, ours, theirs, normal(3, (5, 3), (3, 7), dtype=dtype), tolerance=2**-7)
    assert depths == [0]


def test_jax_multiplies_once_for_an_epilogue_and_its_slope():
    jax = pytest.importorskip("jax")
    both = jax.value_and_grad(lambda a, b: gs.matmul(a, b, epilogue="gelu").sum(), (0, 1))
    steps = jax.make_jaxpr(both)(*normal(3, (5, 3), (3, 7))).eqns
    factors = [
        [x.aval.shape for x in step.invars[:2]] for step in steps if "gemmsmith" in step.primitive.name
    ]
    assert factors.count([(5, 3), (3, 7)]) == 1


def test_saved_inputs_keep_what_the_slope_needs():
    """257 is no bfloat16, and -90000 no float16."""
    a, b = np.array([[256, 1]], ml_dtypes.bfloat16), np.ones((2, 1), ml_dtypes.bfloat16)
    steep = lambda a, b: gs.matmul(a, b, epilogue=lambda z: (z - 256) ** 2)  # noqa: E731
    assert differentiate("torch", steep, [a], [b])[1].tolist() == [[2, 2]]
    a, b = np.float16([[300], [-300]]), np.float16([[300]])
    gelu = lambda a, b: gs.matmul(a, b, epilogue="gelu")  # noqa: E731
    assert differentiate("tape", gelu, [a], [b])[1].tolist() == [[300], [0]]


@on_paths("sm_90a", "card-tile")
def test_a_large_pass_moves_whole_vectors(path):
    c, column = normal(4, (1000, 136), (1000, 1), dtype=np.float16)
    a, b = np.ones((1000, 0), np.float16), np.ones((0, 136), np.float16)
    options = {"epilogue": lambda z, x: z * x, "epilogue_args": path.put((column,)), "impl": "tile"}
    plan = gs.plan(*path.put((a, b, c)), **options)
    assert [step.name for step in plan.steps] == ["elementwise"]
    found = gs.matmul(*path.put((a, b, c)), **options)
    np.testing.assert_array_equal(path.machine.get(found), c * column)


def test_higher_derivatives_are_refused():
    jax = pytest.importorskip("jax")
    total = lambda a: gs.matmul(a, a, epilogue=lambda z: ops.reduce_sum(z * z, None))  # noqa: E731
    a = torch.ones(2, 2, requires_grad=True)
    (gradient,) = torch.autograd.grad(total(a), a, create_graph=True)
    with pytest.raises(gs.ArgumentError, match="first derivatives only"):
        (gradient.sum() + a.sum()).backward()
    with pytest.raises(gs.ArgumentError, match="first derivatives only"):
        torch.func.jvp(total, (a.detach(),), (a.detach(),))
    with pytest.raises(gs.ArgumentError, match="first derivatives only"):
        jax.grad(lambda a: jax.grad(total)(a).sum())(np.ones((2, 2), np.float32))


def test_vmap_of_a_gradient():
    jax = pytest.importorskip("jax")
    a, b = normal(4, (3, 2, 4), (4, 5))
    top = lambda a, b: gs.matmul(a, b, epilogue=lambda z: ops.reduce_logsumexp(z, None))  # noqa: E731
    wanted = (a @ b) - np.log(np.exp(a @ b).sum((1, 2), keepdims=True))
    wanted = np.exp(wanted) @ b.T
    np.testing.assert_allclose(jax.vmap(jax.grad(top), (0, None))(a, b), wanted, atol=1e-5)
    found = torch.func.vmap(torch.func.grad(top), (0, None))(torch.tensor(a), torch.tensor(b))
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def swiglu(x, gate, up, down):
    return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T


MLP = (2, 5, 16), (24, 16), (24, 16), (8, 24)


@on_frameworks()
def test_gated_mlp(framework):
    check(framework, gs.gated_mlp, swiglu, normal(5, *MLP))


@pytest.mark.parametrize("framework", ["tape-sm_90a", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def test_gated_mlp_in_bfloat16(framework):
    tokens, width, hidden = (1000, 256, 1024) if "cuda" in framework else (40, 16, 64)
    arrays = normal(
        6, (tokens, width), (hidden, width), (hidden, width), (width, hidden), dtype=ml_dtypes.bfloat16
    )
    check(framework, lambda *x: gs.gated_mlp(*x, impl="tile"), swiglu, arrays, tolerance=2**-6)


def test_gated_mlp_runs_no_product_twice(monkeypatch):
    arrays = [torch.tensor(x, requires_grad=True) for x in normal(7, *MLP)]
    depths = depths_of_products(monkeypatch, lambda: gs.gated_mlp(*arrays).sum().backward())
    assert depths == [8, 10, 10, 16, 24, 24]


def test_large_layers_launch_only_their_products(monkeypatch):
    """Nothing runs, so the arrays' memory is never touched."""
    launched = []

    def prepare(self, arguments, late=()):
        return lambda stream, *values: launched.append("clusters" in arguments)

    monkeypatch.setattr(planning._IdleFunction, "prepare", prepare)
    shapes = (3000, 1024), (2816, 1024), (2816, 1024), (1024, 2816)
    x, *weights = arrays = [torch.empty(x, dtype=torch.bfloat16, requires_grad=True) for x in shapes]
    with planning.idle_gpu():
        torch.autograd.grad(gs.gated_mlp(*arrays, impl="tile"), arrays, x.detach())
        assert launched == [True] * 6
        loss = gs.linear_cross_entropy(x, weights[0], torch.zeros(3000, dtype=torch.int64), impl="tile")
        torch.autograd.grad(loss, arrays[:2])
        assert sum(launched) == 6 + 2 * 3


def test_layers_take_quantised_weights():
    x, *weights = normal(8, (300, 128), (128, 128), (128, 128), (128, 128))
    codes, labels = [gs.quantize(w / 8, "int8") for w in weights], np.arange(300) % 128
    dense = [torch.tensor(q.dequantize().astype(np.float64)) for q in codes]
    check("torch", lambda x: gs.gated_mlp(x, *codes), lambda x: swiglu(x, *dense), [x])
    loss = lambda x, labels: functional.cross_entropy(x @ dense[0].T, labels)  # noqa: E731
    check("tape", lambda x, labels: gs.linear_cross_entropy(x, codes[0], labels), loss, [x], [labels])


@on_paths("cpu", "fake-cublas", "card-default")
def test_layers_without_gradients(path):
    x, *weights = arrays = normal(9, *MLP)
    out = path.put(np.full((2, 5, 8), np.nan, np.float32))
    assert gs.gated_mlp(*map(path.put, arrays), activation=lambda z: z * z, out=out, impl=path.impl) is out
    x, gate, up, down = (each.astype(np.float64) for each in arrays)
    exact = ((x @ gate.T) ** 2 * (x @ up.T)) @ down.T
    np.testing.assert_allclose(path.machine.get(out), exact, 0, 2e-5 * abs(exact).max())
    if path.impl is None:
        labels = np.arange(10).reshape(2, 5)
        loss = gs.linear_cross_entropy(path.put(arrays[0]), path.put(weights[0]), path.put(labels))
        wanted = functional.cross_entropy(torch.tensor(x @ gate.T).flatten(0, 1), torch.arange(10))
        np.testing.assert_allclose(path.machine.get(loss), np.float32(wanted), rtol=1e-6, strict=True)


@on_frameworks()
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_linear_cross_entropy(framework, reduction):
    softcap, temperature = (None, 1) if reduction == "mean" else (3.0, 0.7)
    labels = np.array([[0, 300, -100], [256, 17, 255]], np.int32)

    def ours(x, w, bias, labels):
        return gs.linear_cross_entropy(
            x, w, labels, bias=bias, reduction=reduction, softcap=softcap, temperature=temperature
        )

    def theirs(x, w, bias, labels):
        z = x @ w.T + bias
        z = (z if softcap is None else softcap * (z / softcap).tanh()) / temperature
        return functional.cross_entropy(z.transpose(1, 2), labels.long(), reduction=reduction)

    check(framework, ours, theirs, normal(10, (2, 3, 8), (301, 8), (301,)), [labels])


@pytest.mark.parametrize("framework", ["tape-sm_90a", pytest.param("torch-cuda", marks=pytest.mark.gpu)])
def test_linear_cross_entropy_in_bfloat16(framework):
    tokens, width, words = (1000, 64, 50257) if "cuda" in framework else (4, 16, 8)
    arrays = normal(11, (tokens, width), (words, width), dtype=ml_dtypes.bfloat16)
    ours = lambda *x: gs.linear_cross_entropy(*x, reduction="sum")  # noqa: E731
    theirs = lambda x, w, labels: functional.cross_entropy(x @ w.T, labels, reduction="sum")  # noqa: E731
    check(framework, ours, theirs, arrays, [np.arange(tokens) * 7 % words], tolerance=2**-6)


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("FEWEST_LOGITS", "FEWEST_TOKENS"):
        monkeypatch.setattr(cross_entropy, name, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("tokens", [1030, 2570])
@pytest.mark.parametrize(
    "framework", ["tape", "torch", "torch-compiled", "jax", pytest.param("torch-cuda", marks=pytest.mark.gpu)]
)
def test_a_loss_in_pieces(framework, tokens, small_pieces):
    """Four pieces are summed in bfloat16, and ten in float32."""
    if tokens > 2000 and framework in ("torch-compiled", "jax"):
        tokens = 600
    labels = np.where(np.arange(tokens) % 7, np.arange(tokens) % 37, -100)
    ours = lambda x, w, bias, labels: gs.linear_cross_entropy(x, w, labels, bias=bias)  # noqa: E731
    theirs = lambda x, w, bias, labels: functional.cross_entropy(x @ w.T + bias, labels)  # noqa: E731
    arrays = normal(16, (tokens, 8), (37, 8), (37,), dtype=ml_dtypes.bfloat16)
    check(framework, ours, theirs, arrays, [labels], tolerance=2**-6)


def test_a_loss_takes_three_products_and_any_number_of_backward_passes(monkeypatch, small_pieces):
    x, w = (torch.tensor(x, requires_grad=True) for x in normal(17, (512, 8), (37, 8)))
    labels = torch.arange(512) % 37
    run = lambda: gs.linear_cross_entropy(x, w, labels).backward()  # noqa: E731
    assert depths_of_products(monkeypatch, run) == [8, 8, 37, 37, 256, 256]
    wanted = torch.autograd.grad(functional.cross_entropy(x @ w.T, labels), (x, w))
    for _ in range(2):
        loss = gs.linear_cross_entropy(x, w, labels)
        for scale, keeps in ((3, True), (0, True), (-2, False)):
            found = torch.autograd.grad(loss * scale, (x, w), retain_graph=keeps)
            torch.testing.assert_close(found, [each * scale for each in wanted])


@pytest.mark.parametrize(
    "framework", ["torch", "tape-sm_90a", pytest.param("torch-cuda", marks=pytest.mark.gpu)]
)
def test_float16_keeps_small_probabilities(framework):
    """The second word's probability, 2e-9, is far below the least float16."""
    x, w, labels = np.zeros((3, 8), np.float16), np.zeros((5, 8), np.float16), np.zeros(3, int)
    x[:, 0], w[:, 0] = 1, [0, -0.625, -9, -9, -9]
    ours = lambda x, w, labels: gs.linear_cross_entropy(x, w, labels, temperature=1 / 32)  # noqa: E731
    loss, _, found = differentiate(framework, ours, [x, w], [labels], seed=65536)
    np.testing.assert_allclose(loss, np.exp(-20), rtol=1e-5)
    np.testing.assert_allclose(found[:, 0], np.exp(-20) * 65536 * 32 * np.array([-1, 1, 0, 0, 0]), rtol=2**-9)


def test_large_logits_and_ignored_tokens():
    x, w = normal(12, (6, 4), (9, 4), dtype=np.float64)
    theirs = lambda x, w, labels: functional.cross_entropy(x @ w.T, labels, ignore_index=2)  # noqa: E731
    ours = lambda x, w, labels: gs.linear_cross_entropy(x, w, labels, ignore_index=2)  # noqa: E731
    check("torch", ours, theirs, [x * 1e4, w], [np.arange(6)], tolerance=1e-10)
    loss, *gradients = differentiate("torch", ours, [x, w], [np.full(6, 2)])
    assert np.isnan(loss) and not any(each.any() for each in gradients)


@pytest.mark.parametrize("framework", ["tape", "tape-sm_90a"])
@pytest.mark.parametrize(("level", "seed"), [(38, 2.0**-90), (-38, 2.0**80)])
def test_a_tokens_cotangent_has_the_range_of_bfloat16_whatever_its_logits(framework, level, seed):
    x, w = normal(14, (3, 8), (9, 8), dtype=ml_dtypes.bfloat16)
    trained, labels = [(x / 16).astype(x.dtype), w, np.full(9, level, np.float32)], np.arange(3)
    ours = lambda x, w, b, labels: gs.linear_cross_entropy(x, w, labels, bias=b, reduction="none")  # noqa: E731
    x, w, bias = leaves = [torch.tensor(each.astype(np.float64), requires_grad=True) for each in trained]
    total = functional.cross_entropy(x @ w.T + bias, torch.tensor(labels), reduction="sum")
    found = differentiate(framework, ours, trained, [labels], seed)[1:]
    for each, wanted in zip(found, torch.autograd.grad(total, leaves), strict=True):
        np.testing.assert_allclose(each / seed, wanted, 0, 0.02 * float(wanted.abs().max()))


def test_a_narrow_cap_and_temperature_round_nothing():
    (x, w), labels = normal(15, (3, 8), (9, 8), dtype=np.float64), np.arange(3)
    cap, heat = np.float32(3.3), np.float16(0.7)
    logits = torch.tensor(np.tanh(x @ w.T / float(cap)) * float(cap) / float(heat))
    found = gs.linear_cross_entropy(x, w, labels, softcap=cap, temperature=heat)
    np.testing.assert_allclose(found, functional.cross_entropy(logits, torch.tensor(labels)), 1e-13)


def test_a_label_outside_the_vocabulary():
    x, w = normal(13, (2, 4), (3, 4))
    with pytest.raises(gs.ArgumentError, match="labels has 3"):
        gs.linear_cross_entropy(x, w, np.array([0, 3]))
    jax = pytest.importorskip("jax")
    losses = jax.jit(lambda labels: gs.linear_cross_entropy(x, w, labels, reduction="none"))(
        np.array([0, -1])
    )
    assert np.isnan(losses).tolist() == [False, True]


def test_a_compiled_model_takes_other_numbers_of_tokens_and_its_loss_changes_in_place():
    weights = [torch.tensor(x, requires_grad=True) for x in normal(14, (6, 4), (6, 4), (4, 6), (9, 4))]

    def model(x, labels):
        return gs.linear_cross_entropy(gs.gated_mlp(x, *weights[:3]), weights[3], labels)

    torch.compiler.reset()
    compiled = torch.compile(model, dynamic=True, fullgraph=True, backend="aot_eager")
    for function, tokens in ((model, 3), (compiled, 5), (compiled, 7)):
        x, labels = torch.tensor(normal(15, (tokens, 4))[0]), torch.arange(tokens)
        loss, wanted = (
            function(x, labels),
            functional.cross_entropy(swiglu(x, *weights[:3]) @ weights[3].T, labels),
        )
        loss /= 2
        torch.testing.assert_close(
            *(torch.autograd.grad(each, weights) for each in (loss, wanted / 2)), atol=1e-4, rtol=1e-4
        )


def test_an_index_is_as_wide_as_jax_allows():
    jax = pytest.importorskip("jax")
    first = lambda x: gs.matmul(x, x, epilogue=lambda z: ops.reduce_argmin(z, -1))  # noqa: E731
    for function in (first, jax.jit(first)):
        np.testing.assert_array_equal(function(jax.numpy.eye(2)), np.int32([1, 0]), strict=True)


X, W, LABELS = np.ones((2, 4), np.float32), np.ones((3, 4), np.float32), np.zeros(2, int)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: gs.gated_mlp(X, W, W, W), r"down \(O, I\)"),
        (lambda: gs.gated_mlp(X, W, W, 2), "down must be an array"),
        (lambda: gs.gated_mlp(X.astype(int), W, W, W.T), "x must be a plain array of real floats"),
        (lambda: gs.gated_mlp(X, W, W, W.T, bias=1), "no option 'bias'"),
        (lambda: gs.gated_mlp(X, W, W, W.T, activation="swish"), "activation must be a function or one of"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS[:1]), r"labels \(...\)"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS * 1.0), "labels must hold integers"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS, bias=X), "bias has shape"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS, reduction="max"), "reduction must be"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS, temperature=0), "temperature must be a positive"),
        (lambda: gs.linear_cross_entropy(X, W, LABELS, softcap=1e39), "softcap must be a positive"),
        (lambda: gs.linear_cross_entropy(X, W, None), "labels must be an array"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(gs.Error, match=words):
        call()
