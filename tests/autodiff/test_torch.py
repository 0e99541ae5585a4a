"""PyTorch's autograd, `torch.func`, autocast and `torch.compile`."""

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import CASES, assert_close

torch = pytest.importorskip("torch")
ops = gs.ops


def leaves(case):
    return [torch.tensor(x, requires_grad=True) for x in case.inputs()]


def values(tensor):
    return tensor.detach().resolve_conj().numpy()


# gradcheck refuses the strides of empty tensors.
@pytest.mark.parametrize("name", [name for name in CASES if name != "no K"])
def test_first_and_second_derivatives_in_both_modes(name):
    function, inputs = CASES[name].function(torch.tensor), leaves(CASES[name])
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", CASES)
def test_vmap_over_each_array_and_over_all(name):
    case = CASES[name]
    draws = [case.inputs(seed) for seed in range(2)]
    places = range(len(case.shapes))
    for chosen in [*([place] for place in places), places]:
        slices = [[draw[i] if i in chosen else draws[0][i] for i in places] for draw in draws]
        stacks = [np.stack([each[i] for each in slices], -1) if i in chosen else draws[0][i] for i in places]
        mapped = torch.vmap(case.function(torch.tensor), tuple(-1 if i in chosen else None for i in places))
        assert_close(
            values(mapped(*map(torch.tensor, stacks))), np.stack([case.reference(*x) for x in slices])
        )


def test_transforms_compose():
    a, b = (torch.randn(3, 3, dtype=torch.float64) for _ in range(2))
    ours = torch.func.hessian(lambda a: gs.matmul(a, a, bias=b, epilogue="gelu").sum())(a)
    theirs = torch.func.hessian(lambda a: torch.nn.functional.gelu(a @ a + b).sum())(a)
    torch.testing.assert_close(ours, theirs)


def test_only_what_backward_reads_is_saved():
    x, w, c = torch.ones(2, 3, requires_grad=True), torch.ones(3, 4), torch.ones(2, 4)
    y = gs.matmul(x, w, c)
    with torch.no_grad():
        x.mul_(2)
    gs.matmul(x.detach(), w, c, out=c)
    assert (torch.autograd.grad(y.sum(), x, retain_graph=True)[0] == 4).all()
    gs.matmul(torch.eye(3), w.clone(), out=w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_transposed_weight_gets_a_gradient_of_its_own_layout():
    w = torch.ones(4, 3, requires_grad=True)
    assert torch.autograd.grad(gs.matmul(torch.ones(5, 2, 3), w.T).sum(), w)[0].is_contiguous()


def test_autocast_applies_with_and_without_gradients():
    a, w = torch.full((4, 4), 1 + 2.0**-12), torch.eye(4, requires_grad=True)
    for _ in range(3):
        assert gs.matmul(a, a).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        y = gs.matmul(a, w, bias=a[0])
        assert gs.matmul(a, a).dtype == gs.grouped_matmul([a], [a])[0].dtype == y.dtype == torch.bfloat16
        assert gs.matmul(a.double(), a.double()).dtype == torch.float64
        assert torch.equal(gs.matmul(a, w.detach(), out=torch.empty(4, 4)), a)
    y.sum().backward()
    assert w.grad.dtype == torch.float32 and (w.grad == 4).all()
    exact = gs.matmul(a, w)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(torch.autograd.grad(exact, w, torch.eye(4))[0], a)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["scalars and c", "epilogue", "hermitian", "sum", "gram", "grouped", "ragged epilogue"]
)
def test_compiled_as_one_graph(name):
    case, ends = CASES[name], torch.tensor([2, 2, 5])
    function, inputs = case.function(lambda _: ends), leaves(case)
    torch.compiler.reset()
    result = torch.compile(lambda *x: function(*x), fullgraph=True, backend="aot_eager")(*inputs)
    result.backward(torch.tensor(case.seed()))
    assert_close(values(result), case.reference(*case.inputs()))
    for tensor, expected in zip(inputs, case.gradients(), strict=True):
        assert_close(values(tensor.grad), expected)


def _every_kind_of_value(x, y, count, mask):
    x += ops.where(mask & (count % 3 == 1), x**2, -(y**-1.5)) + (count // 2 > 1) * abs(x) % 2.5
    mask |= ~(x > 0) ^ (True & (divmod(x, 3)[1] <= 2))
    x = ops.exp(-x * x) + mask
    return ops.clip(ops.gelu(x) + ops.sigmoid(y), -1, 50) / 2


_WAYS_TO_CALL = {
    "names": lambda a: [gs.matmul(a, a, epilogue=name) for name in ("relu", "gelu", "gelu_tanh", "silu")],
    "epilogues": lambda a: [
        gs.matmul(a, a, epilogue=_every_kind_of_value, epilogue_args=[2.0, a.int(), a > 1]),
        gs.sum(a, "relu") + gs.sum(a.int()) + gs.sum(a, lambda x: ops.maximum(x, 1) ** 2),
    ],
    "types": lambda a: [gs.matmul(a, a, out_dtype=kind) for kind in ("bfloat16", torch.float64, np.float16)],
    "options": lambda a: [
        gs.matmul(a=a, b=a, c=a, beta=0.5, bias=1, scale_a=a[:, :1], scale_b=2.0, out=torch.empty_like(a)),
        gs.matmul(a, a, precision="tf32", batch_invariant=True, impl="blas"),
    ],
    "structures": lambda a: [
        gs.matmul(gs.triangular(a, "upper", unit=True).H, gs.symmetric(gs.conj(a).T)),
        gs.matmul(gs.diagonal(a[0]), a),
        gs.gram(gs.triangular(a)),
    ],
    "groups": lambda a: [
        *gs.grouped_matmul(
            [a, a], (a, a.T), [None, a], beta=2, epilogue=ops.maximum, epilogue_args=([a, 1],)
        ),
        gs.ragged_outer(a, a, torch.tensor([1, 2]), alpha=2),
    ],
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", _WAYS_TO_CALL)
def test_each_way_to_call_is_traced_whole(name):
    function, a = _WAYS_TO_CALL[name], torch.tensor([[1.0, -2], [3, 4]])
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="eager")(a), function(a))


def test_a_compiled_checkpoint_under_autocast():
    def function(a):
        return torch.utils.checkpoint.checkpoint(lambda x: gs.matmul(x, x).square(), a, use_reentrant=False)

    a, gradients = torch.tensor([[1.0, -2], [3, 4]], requires_grad=True), []
    for each in (function, torch.compile(function, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", torch.bfloat16):
            gradients += torch.autograd.grad(each(a).sum(), a)
    assert torch.equal(*gradients)


def test_compiled_code_follows_the_precision_and_what_an_epilogue_reads():
    graphs, slope, a = [], 2.0, torch.eye(2)

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    @torch.compile(fullgraph=True, backend=backend)
    def function(a):
        return gs.matmul(a, a, epilogue=lambda x: slope * x)

    function(a)
    with gs.precision("tf32"):
        function(a)
    function(a)
    assert [("tf32" in code, "full" in code) for code in graphs] == [(False, True), (True, False)]
    slope = 3.0
    assert torch.equal(function(a), 3 * a)


def test_transforms_work_inside_compiled_code():
    a = torch.arange(4.0).reshape(2, 2)

    def derivatives(product):
        def square(x):
            return product(x, x).sum()

        return lambda x: (torch.func.grad(square)(x), torch.func.jvp(square, (x,), (x,))[1])

    compiled = torch.compile(derivatives(gs.matmul), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(a), derivatives(torch.matmul)(a))


def test_a_product_of_constants_works_inside_a_transform():
    a = torch.ones(2, 2)
    assert torch.equal(torch.func.grad(lambda x: (gs.matmul(a, a) * x).sum())(a), 2 * a)


def test_vmap_over_nothing():
    a = torch.ones(2, 3)
    assert torch.vmap(lambda alpha: gs.matmul(a, a.T, alpha=alpha))(torch.ones(0)).shape == (0, 2, 2)


@pytest.mark.filterwarnings("ignore")
def test_a_graph_made_from_real_tensors_holds_the_product():
    from torch.fx.experimental.proxy_tensor import make_fx

    a = torch.ones(2, 2)
    for _ in range(3):
        gs.matmul(a, a)
    assert torch.equal(make_fx(lambda x: gs.matmul(x, x))(a)(3 * a), 18 * a)
    assert torch.equal(torch.func.linearize(lambda x: gs.matmul(x, x), a)[1](3 * a), 12 * a)


def test_bad_shapes_are_named_while_compiling():
    function = torch.compile(lambda a: gs.matmul(a, a), fullgraph=True, dynamic=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="a has 4 columns but b has 3 rows"):
        function(torch.ones(3, 4, requires_grad=True))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_tracing_is_refused():
    a = torch.ones(2, 2)
    for _ in range(3):
        gs.matmul(a, a)
    with pytest.raises(gs.ArgumentError, match="cannot record a product"):
        torch.jit.trace(lambda x: gs.matmul(x, x), a)


def test_the_product_itself_can_be_compiled():
    a = torch.ones(2, 2)
    assert torch.equal(torch.compile(gs.matmul, fullgraph=True, backend="eager")(a, a, alpha=3), 6 * a)


def test_one_compiled_graph_serves_many_sizes():
    function = torch.compile(
        lambda a, b: gs.matmul(a, b, alpha=2), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    function(torch.ones(5, 3, requires_grad=True), torch.ones(3, 4))
    a = torch.ones(7, 6, requires_grad=True)
    with torch.compiler.set_stance("fail_on_recompile"):
        function(a, torch.ones(6, 9)).sum().backward()
    assert (a.grad == 18).all()


def test_the_operator_passes_opcheck():
    from gemmsmith.autodiff import recipes
    from gemmsmith.autodiff.torch import operators  # noqa: F401
    from gemmsmith.call.call import parse_call

    a, b, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (4, 5), (5,)))
    call = parse_call("matmul", precision="full", a=a, b=b, bias=bias, alpha=0.5, epilogue="relu")
    torch.library.opcheck(torch.ops.gemmsmith.product.default, recipes.encode(call))


def test_a_pytorch_that_is_too_old_to_compile_is_named(monkeypatch):
    a = torch.ones(2, 2, requires_grad=True)
    torch.compiler.reset()
    function = torch.compile(lambda a: gs.matmul(a, a), backend="eager")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    assert (torch.autograd.grad(gs.matmul(a, a).sum(), a)[0] == 4).all()
    with pytest.raises(RuntimeError, match=r"needs PyTorch 2\.8 or later, not 2\.5\.1"):
        function(a)


def test_a_graph_break_leaves_the_call_to_run_eagerly():
    a, graphs = torch.ones(2, 2), []

    def function(a):
        return gs.matmul(a + 1, a, epilogue=lambda x: (torch._dynamo.graph_break(), 2 * x)[1]) + 1

    torch.compiler.reset()
    assert (torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(a) == 9).all()
    assert len(graphs) == 2


def test_what_autograd_cannot_record_is_refused():
    a = torch.ones(2, 256, requires_grad=True)
    for call, words in [
        (lambda: gs.matmul(a, np.ones((256, 2), np.float32)), "cannot pass between libraries"),
        (lambda: gs.matmul(a, a.T, out_dtype="int8"), "int8 has none"),
        (lambda: gs.matmul(a, a.T, scale_a=torch.ones(2, 2, requires_grad=True)), "no rule"),
        (lambda: gs.matmul(a, a), "cannot multiply"),
        (lambda: gs.matmul(a, a.T, stream=0), "host memory"),
        (lambda: gs.plan(a.detach(), a.T.detach())(a, a.T), "needs a gradient.*call gs.matmul"),
        (lambda: gs.matmul_backward(a, a.T, None, 1.0), "grad_d must be an array"),
    ]:
        with pytest.raises(gs.Error, match=words):
            call()


@pytest.mark.gpu
def test_backward_keeps_float32_whole_with_tf32_allowed(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    a, b = (torch.eye(256, device="cuda", requires_grad=True) for _ in range(2))
    gs.matmul(a, b).backward(torch.full_like(a, 1 + 2.0**-12))
    assert (a.grad == 1 + 2.0**-12).all() and (b.grad == 1 + 2.0**-12).all()


def test_a_graph_with_integer_and_floating_numbers_can_be_saved(tmp_path):
    class Update(torch.nn.Module):
        def forward(self, x):
            return gs.matmul(x, x, x, alpha=2, beta=0.5)

    x = torch.arange(4.0).reshape(2, 2)
    torch.export.save(torch.export.export(Update(), (x,)), tmp_path / "graph.pt2")
    assert torch.export.load(tmp_path / "graph.pt2").module()(x).tolist() == [[4, 6.5], [13, 23.5]]
