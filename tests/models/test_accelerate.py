"""`gemmsmith.torch.accelerate`, `restore` and `report`, on plain modules."""

import copy
import functools
import gc
import inspect
import io
import weakref
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import gemmsmith as gs  # noqa: E402
from gemmsmith.torch import Linear, accelerate, report, restore  # noqa: E402
from gemmsmith.torch import products as routing  # noqa: E402
from support.processors import emulating  # noqa: E402


@pytest.fixture
def routed(routes_everything):
    """Counts the products that reach gemmsmith."""
    with mock.patch.object(routing, "matmul", wraps=routing.matmul) as spy:
        yield spy


class Mixer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        w, y = self.layer.weight, self.layer(x)
        y = torch.baddbmm(y, y @ y.mT, torch.matmul(x, w), beta=2, alpha=0.5).bmm(w.expand(2, 4, 4))
        return torch.addmm(self.layer.bias, y[0].mm(w), w)


def assert_same_training_step(plain, fast, loss):
    losses = [loss(model) for model in (plain, fast)]
    for value in losses:
        value.backward()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*({n: p.grad for n, p in m.named_parameters()} for m in (plain, fast)))
    torch.testing.assert_close(plain.state_dict(), fast.state_dict(), rtol=0, atol=0)


def test_every_kind_of_product_is_routed_and_only_inside_the_model(routed):
    plain, x = Mixer().double(), torch.randn(2, 3, 4, dtype=torch.float64)
    fast = copy.deepcopy(plain)
    assert accelerate(accelerate(fast)) is fast and type(fast) is Mixer
    assert_same_training_step(plain, fast, lambda model: model(x).sum())
    assert routed.call_count == 7
    assert list(inspect.signature(fast.forward).parameters) == ["x"]


def test_after_one_call_only_modules_that_multiply_are_watched(routed):
    watched = []

    class Lookout(torch.nn.Module):
        def forward(self, x):
            watched.append(torch.overrides.has_torch_function((x,)))
            return x

    fast = accelerate(torch.nn.Sequential(Mixer(), Lookout(), torch.nn.Linear(4, 4)))
    for _ in range(3):
        fast(torch.ones(2, 3, 4))
    assert watched == [True, False, False] and routed.call_count == 3 * 8


@pytest.mark.gpu
def test_on_a_card_aligned_16_bit_products_stay_with_pytorch(routed):
    plain = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 37)).to("cuda", torch.bfloat16)
    x = torch.ones(8, 64, dtype=torch.bfloat16, device="cuda")
    torch.testing.assert_close(accelerate(copy.deepcopy(plain))(x), plain(x), rtol=2e-2, atol=2e-2)
    assert routed.call_count == 1


@pytest.mark.parametrize(
    ("processor", "dtype", "rows", "side", "is_routed"),
    [
        ("haswell", "bfloat16", 64, 256, True),
        ("haswell", "bfloat16", 4, 64, False),
        ("haswell", "bfloat16", 1, 1024, False),
        ("znver4", "bfloat16", 64, 256, False),
        ("znver4", "float16", 64, 256, True),
        ("znver4", "float32", 8, 2048, True),
        ("znver4", "float32", 1, 2048, False),
        ("neoverse-n1", "float16", 64, 256, False),
    ],
)
def test_on_the_cpu_pytorch_keeps_what_we_would_make_slower(processor, dtype, rows, side, is_routed):
    pytest.importorskip("llvmlite")
    layer = accelerate(torch.nn.utils.skip_init(torch.nn.Linear, side, side, dtype=getattr(torch, dtype)))
    x = torch.zeros(rows, side, dtype=layer.weight.dtype)
    with emulating(processor), torch.no_grad(), mock.patch.object(routing, "matmul") as ours:
        layer(x)
        assert ours.call_count == is_routed
        with gs.batch_invariant():
            layer(x)
        assert ours.call_count == is_routed + 1


@pytest.mark.parametrize("side", [8, 256])
def test_a_compiled_model_makes_the_same_choice(side):
    pytest.importorskip("llvmlite")
    graphs, layer = [], accelerate(torch.nn.Linear(side, side, dtype=torch.bfloat16))
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.compiler.reset()
    with emulating("haswell"), torch.no_grad():
        compiled(torch.ones(64, side, dtype=torch.bfloat16))
    assert ("gemmsmith" in graphs[0].code) == (side == 256)


def test_copies_use_their_own_weights(routed):
    fast, file, x = accelerate(torch.nn.Linear(2, 2, bias=False)), io.BytesIO(), torch.ones(2)
    torch.save(fast, file)
    file.seek(0)
    for other in (copy.deepcopy(fast), torch.load(file, weights_only=False)):
        other.weight.data.fill_(3)
        assert other(x).tolist() == [6, 6] != fast(x).tolist()
    assert routed.call_count == 4


def test_weights_that_start_at_an_odd_byte_are_moved(routed):
    layer = torch.nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1).view(2, 2).fill_(3)
    assert accelerate(layer)(torch.ones(2)).tolist() == [6, 6] and routed.call_count == 1


def test_bad_calls_keep_pytorchs_errors_and_end_the_routing(routed):
    fast = accelerate(torch.nn.Linear(2, 2))
    for x in (torch.ones(3), torch.ones(2, dtype=torch.float64)):
        with pytest.raises(RuntimeError):
            fast(x)
    torch.eye(2) @ torch.eye(2)
    assert routed.call_count == 0
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        accelerate(print)


@pytest.mark.filterwarnings("ignore")
def test_a_torchscript_trace_gets_the_plain_model_and_leaves_ours_routed(routed):
    fast, x = accelerate(torch.nn.Linear(2, 2)), torch.ones(2)
    torch.testing.assert_close(torch.jit.trace(fast, x, check_trace=False)(2 * x), fast(2 * x))
    assert routed.call_count == 1


def test_autocast_checkpointing_and_compiling(routes_everything):
    fast, x = accelerate(Mixer()), torch.randn(2, 3, 4, requires_grad=True)
    with torch.autocast("cpu"):
        assert fast(x).dtype == torch.bfloat16
    expected = torch.autograd.grad(fast(x).sum(), x)
    again = torch.utils.checkpoint.checkpoint(fast, x, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(again.sum(), x), expected)
    graphs = []
    compiled = torch.compile(
        fast, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x), expected)
    assert graphs[0].count("torch.ops.gemmsmith.product") == 7


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


X = torch.linspace(-1, 1, 24).reshape(2, 3, 4)


@pytest.mark.parametrize("duplicate", [reloaded, copy.deepcopy])
def test_a_model_with_a_list_is_copied_with_its_options(duplicate):
    model = accelerate(
        Stack([Mixer(), nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))]), None, None, True
    )
    if duplicate is reloaded:
        # PyTorch pickles no parametrisation.
        del model.layers[1]
    expected, other = model(X), duplicate(model)
    del model
    assert torch.equal(other(X), expected) and report(other, X).routed == 1


@pytest.mark.parametrize("is_in_place", [False, True])
def test_like_layers_share_one_graph(is_in_place, routes_everything):
    class Layer(Mixer):
        def forward(self, x):
            return super().forward(x).tanh().repeat(2, 1, 1)

    graphs, model = [], accelerate(Stack([Layer() for _ in range(12)]))
    plain, how = restore(copy.deepcopy(model)), {"backend": lambda graph, _: graphs.append(graph) or graph}
    torch.compiler.reset()
    for place, layer in enumerate(model.layers):
        if is_in_place:
            layer.compile(**how, fullgraph=True)
        else:
            model.layers[place] = torch.compile(layer, **how, fullgraph=True)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(model(X / 8), plain(X / 8))
    assert len(graphs) == 1 and graphs[0].code.count("torch.ops.gemmsmith") == 7


@pytest.mark.parametrize("is_outer_accelerated", [False, True])
def test_compiled_code_may_checkpoint_a_watched_module(is_outer_accelerated, routes_everything):
    class Saving(Stack):
        def forward(self, x):
            return checkpoint.checkpoint(self.layers[0], x, use_reentrant=False)

    plain, graphs = Saving([Mixer()]), []
    fast = copy.deepcopy(plain)
    accelerate(fast if is_outer_accelerated else fast.layers[0])
    fast.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert_same_training_step(plain, fast, lambda model: model(X).sum())
    assert graphs[0].print_readable(False).count("= torch.ops.gemmsmith") == 7


def test_a_shallow_copy_and_a_replica_follow_their_own_state(routed):
    class Dropping(nn.Dropout):
        def forward(self, x):
            return super().forward(x) @ torch.eye(4)

    for kind in (nn.Dropout, Dropping):
        first = accelerate(kind(1.0))
        for other in (copy.copy(first), first._replicate_for_data_parallel()):
            assert torch.equal(other.eval()(X), X) and not first(X).any()
    assert routed.call_count == 4


def test_an_fx_graph_may_be_edited_afterwards(routed):
    graph = accelerate(torch.fx.symbolic_trace(lambda x: torch.relu(x @ x.mT)))
    next(node for node in graph.graph.nodes if node.target is torch.relu).target = torch.neg
    graph.recompile()
    torch.testing.assert_close(graph(X), -X @ X.mT)
    assert routed.call_count == 1
    torch.testing.assert_close(reloaded(graph)(X), -X @ X.mT)


def test_a_weight_of_a_subclass_is_left_to_pytorch():
    class OnlyLinear(torch.Tensor):
        """Like torchao's, which have few operations and no transpose."""

        @classmethod
        def __torch_function__(cls, function, types, operands=(), keywords=None):
            if function in (torch.Tensor.t, torch.Tensor.data_ptr, torch.Tensor.T.__get__):
                raise NotImplementedError
            return super().__torch_function__(function, types, operands, keywords)

    layer = nn.Linear(4, 4)
    expected, layer.weight = layer(X), nn.Parameter(layer.weight.data.as_subclass(OnlyLinear), False)
    assert torch.equal(accelerate(layer, batch_invariant=True)(X), expected)
    assert "not a plain tensor" in str(report(layer, X))
    with pytest.raises(gs.ArgumentError, match="cannot be quantised: its weight is a OnlyLinear"):
        accelerate(layer, quantize="int8")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_deleting_a_model_frees_it_without_the_collector(quantize):
    def make():
        model = accelerate(Stack([Mixer()]), quantize, batch_invariant=True)
        return model, model(X).sum().backward(), report(model, X)

    make()
    gc.disable()
    try:
        model = make()[0]
        parts = [weakref.ref(x) for x in (*model.modules(), *model.parameters(), *model.buffers())]
        forward = model.layers[0].forward
        del model
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()
    with pytest.raises(gs.ArgumentError, match="has been freed"):
        forward(X)


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"precision": "float8"}])
def test_pytorchs_tools_see_the_products(options, routes_everything):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(X).sum().backward()
            with torch.no_grad():
                model(X)
        return counter.get_total_flops()

    plain = Mixer()
    fast = accelerate(copy.deepcopy(plain), **options)
    assert flops(fast) == flops(plain) > 0
    with torch.profiler.profile() as profile:
        expected = fast(X)
    assert [event.name for event in profile.events()].count("gemmsmith::matmul") == 7
    program = torch.export.export(fast, (X,))
    assert ("gemmsmith" if options else "aten.linear") in program.graph_module.code
    torch.testing.assert_close(program.module()(X), expected)


def test_selective_checkpointing_saves_the_products_that_it_names(routes_everything):
    seen, model = [], accelerate(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))

    def choose(context, operator, *_, **__):
        seen.append(operator)
        return operator is torch.ops.aten.addmm.default

    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, choose)
    found = checkpoint.checkpoint(model, X, use_reentrant=False, context_fn=contexts)
    gradients = [torch.autograd.grad(y.sum(), model[0].weight) for y in (found, model(X))]
    torch.testing.assert_close(*gradients)
    assert torch.ops.aten.addmm.default in seen


@pytest.mark.parametrize("is_forward_counted", [False, True])
def test_a_counter_may_watch_only_one_pass_of_a_checkpoint(is_forward_counted, routes_everything):
    model, x = accelerate(Mixer()), X.clone().requires_grad_()
    passes = [lambda _: checkpoint.checkpoint(model, x, use_reentrant=False).sum(), torch.Tensor.backward]
    passes[not is_forward_counted] = counted(passes[not is_forward_counted])
    passes[1](passes[0](None))
    torch.testing.assert_close(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


def counted(function):
    def run(argument):
        with FlopCounterMode(display=False):
            return function(argument)

    return run


def test_under_autocast_a_weight_is_cast_once_for_each_region(routed):
    model = accelerate(Stack([nn.Linear(4, 4, bias=False)] * 20))
    for value in (0.25, -0.25):
        # This changes no version counter.
        model.layers[0].weight.data.fill_(value)
        with torch.autocast("cpu"):
            result = model(torch.ones(1, 4))
            assert model.layers[0](torch.ones(4)).tolist() == [4 * value] * 4
        assert len({call.args[1].data_ptr() for call in routed.call_args_list}) == 1
        assert routed.call_count == 21 and result.dtype == torch.bfloat16
        routed.reset_mock()
    result.sum().backward()
    assert (model.layers[0].weight.grad == -20).all()


def test_a_branch_that_is_taken_later_is_routed(routed):
    class Branching(nn.Module):
        def forward(self, x, multiplies=False):
            return x @ x.mT if multiplies or not self.training else x

    model = accelerate(Branching())
    model(X)
    with gs.batch_invariant():
        model(X, True)
    model.eval()(X)
    assert routed.call_count == 2


def test_a_forward_that_somebody_else_replaced_is_kept(routed):
    before, after = nn.Linear(4, 4), accelerate(nn.Linear(4, 4))
    before.forward = mine = lambda x: x @ x.mT
    inner = after.forward
    after.forward = lambda x: -inner(x)
    torch.testing.assert_close(accelerate(before)(X), X @ X.mT)
    expected = after(X)
    assert restore(before).forward is mine and routed.call_count == 2
    torch.testing.assert_close(restore(after)(X), expected)
    assert routed.call_count == 2


def test_restore_leaves_no_trace():
    model = Stack([Mixer(), nn.GELU()])
    before = [dict(vars(module)) for module in model.modules()]
    accelerate(model, precision="tf32")(X)
    assert [vars(module) for module in restore(model).modules()] == before


def test_options_reach_the_products_and_bad_ones_change_nothing(routed):
    model = accelerate(Mixer(), precision="bf16", batch_invariant=True)
    for bad in ({"precision": "fp8"}, {"quantize": "int3"}, {"batch_invariant": "yes"}, {"fuse": None}):
        with pytest.raises(gs.Error, match=f"{next(iter(bad))}|format"):
            accelerate(model, **bad)
    with gs.precision("tf32"):
        model(X)
    assert {(x.kwargs["precision"], x.kwargs["batch_invariant"]) for x in routed.mock_calls} == {
        ("bf16", True)
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_row_of_a_batch_invariant_model_does_not_depend_on_the_others(dtype, device):
    torch.manual_seed(0)
    model = accelerate(nn.Linear(1024, 64, device=device, dtype=dtype))
    x = torch.randn(70, 1024).to(device, dtype)
    with gs.batch_invariant():
        assert torch.equal(model(x)[:1], model(x[:1])) and report(model, x).routed == 1


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_report_weighs_each_layer_by_its_flops(mode):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.ours, self.theirs = Linear.from_float(nn.Linear(4, 12), "int8"), nn.Linear(12, 2)

        def forward(self, x, *, mixes):
            y = self.theirs(self.ours(x))
            return torch.einsum("bik,bjk->bij", y, x[..., :2].repeat(1, 4, 1)) if mixes else y

    with mode():
        found = report(accelerate(Both()), X, mixes=True)
    assert [(row.layer, row.is_routed, row.flops) for row in found.rows] == [
        ("ours", True, 576),
        ("theirs", False, 288),
        ("Both", False, 288),
    ]
    assert found.routed == 0.5 and "int8" in str(found) and "too small" in str(found)
    assert "not accelerated" in str(report(nn.Linear(4, 4), X)) and report(nn.ReLU(), X).routed == 0


def test_a_report_explains_the_tf32_flag(routes_everything, request):
    model, advice = accelerate(nn.Linear(4, 4)), 'precision="tf32") restores'
    assert advice not in str(report(model, X))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.backends.cuda.matmul.allow_tf32 = True
    assert advice in str(report(model, X))
    assert advice not in str(report(accelerate(model, precision="tf32"), X))


def test_a_quantised_layer_is_saved_loaded_and_moved():
    torch.manual_seed(0)
    source, x = nn.Linear(40, 6), torch.randn(3, 40, requires_grad=True)
    layer = Linear.from_float(source, "int4", group=32, zero_point=True)
    weight = gs.quantize(source.weight, "int4", group=32, zero_point=True).dequantize()
    expected = (x.double() @ weight.double().T + source.bias).float()
    others = [Linear(40, 6), Linear.from_float(nn.Linear(40, 6), "int8"), Linear(40, 6, device="meta")]
    for other in others:
        other.load_state_dict(reloaded(layer.state_dict()), assign=other.bias.is_meta)
    for each in (layer, *others, reloaded(layer), copy.deepcopy(layer).double().type(torch.float32)):
        torch.testing.assert_close(each(x), expected)
    replica = layer._replicate_for_data_parallel()
    replica.bias = layer.bias.data
    torch.testing.assert_close(replica(x), expected)
    layer(x).sum().backward()
    torch.testing.assert_close((x.grad[0], layer.bias.grad), (weight.sum(0), torch.full((6,), 3.0)))
    assert torch.equal(layer.weight, weight) and layer.bfloat16().weight.dtype == torch.bfloat16
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    x = x.detach().bfloat16()
    assert torch.equal(compiled(x), layer(x))


def test_a_quantised_layer_refuses_what_it_cannot_do():
    layer = Linear.from_float(nn.Linear(4, 4), "int8")

    def merge():
        layer.weight.data += 1

    for change in (merge, lambda: nn.init.zeros_(layer.weight), lambda: layer.weight.data.copy_(X[0, 0])):
        with pytest.raises(gs.ArgumentError, match="cannot be changed"):
            change()
    with pytest.raises(RuntimeError, match=r"not the layer's \(4, 5\)"):
        Linear(5, 4).load_state_dict(layer.state_dict())
    with pytest.raises(RuntimeError, match=r"(?s)Missing.*quantized\.codes.*Unexpected.*weight"):
        layer.load_state_dict(nn.Linear(4, 4).state_dict())
    with pytest.raises(gs.ArgumentError, match="no weights yet"):
        Linear(4, 4)(X)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("data", [lambda x: x, lambda x: x.data, lambda x: x.detach(), lambda x: x[:]])
def test_a_float_layer_can_take_the_data_of_a_quantised_one(mode, data):
    layer, other = Linear.from_float(nn.Linear(4, 4), "int8"), nn.Linear(4, 4)
    expected = layer.weight.clone()
    with mode():
        other.weight.data = data(layer.weight)
        assert other.weight.data_ptr() and torch.equal(other.weight, expected)
        nn.init.zeros_(other.weight)
    assert torch.equal(layer.weight, expected)


def test_quantising_keeps_hooks_ties_and_the_head():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight, model[3].weight, calls = model[1].weight, model[0].weight, []
    model[1].register_forward_hook(lambda *_: calls.append(1))
    expected = model(torch.arange(4))
    torch.testing.assert_close(
        restore(accelerate(model, "int8"))(torch.arange(4)), expected, atol=0.05, rtol=0
    )
    assert [type(x) for x in model] == [nn.Embedding, Linear, Linear, nn.Linear] and len(calls) == 2
    assert model[1].quantized is model[2].quantized


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight[0].zero_(),
        lambda layer: layer.weight.data.T.chunk(2)[0].mul_(2),
        lambda layer: torch.mul(layer.weight, 2, out=layer.weight),
        lambda layer: nn.init.normal_(layer.weight),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 32))),
    ],
)
def test_no_write_to_a_quantised_weight_is_lost_in_silence(write, mode):
    layer = Linear.from_float(nn.Linear(32, 8), "int8")
    weight = layer.weight.requires_grad_(False).clone()
    with mode(), pytest.raises(gs.ArgumentError, match="a quantised weight cannot be"):
        write(layer)
    assert torch.equal(layer.weight.T[1], weight[:, 1])
