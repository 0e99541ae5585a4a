"""Repeated calls under PyTorch skip the rules' Python, and give what a first call gives."""

import gc
import weakref
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from support.derivatives import CASES, assert_close, without_replays

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import (  # noqa: E402
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from gemmsmith.autodiff import recipes, rules  # noqa: E402
from gemmsmith.autodiff.layers import gated_mlp  # noqa: E402
from gemmsmith.autodiff.torch import guards, products, replay  # noqa: E402
from gemmsmith.autodiff.torch.guards import GuardedCache, key_of  # noqa: E402
from gemmsmith.call import caller  # noqa: E402

functional = torch.nn.functional
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def integers(*shapes, device="cpu", **options):
    return [
        torch.randint(-3, 4, x, device=device, dtype=torch.float32).requires_grad_(**options) for x in shapes
    ]


def forbidden(owner, name):
    return mock.patch.object(owner, name, side_effect=AssertionError(f"{name} ran again"))


def with_gradients(function, inputs, seed):
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs, seed)]


@pytest.mark.parametrize("name", CASES)
def test_a_replay_on_new_values_equals_the_rule(name):
    case = CASES[name]
    function, seed = case.function(torch.tensor), torch.tensor(case.seed())
    for turn in range(4):
        inputs = [torch.tensor(x, requires_grad=True) for x in case.inputs(turn)]
        found = with_gradients(function, inputs, seed * (1 + turn))
    assert_close(found[0].detach().resolve_conj().numpy(), np.asarray(case.reference(*case.inputs(turn))))
    with without_replays():
        expected = with_gradients(function, inputs, seed * (1 + turn))
    for ours, wanted in zip(found, expected, strict=True):
        assert torch.equal(ours, wanted) and ours.stride() == wanted.stride()


@on_devices
def test_a_repeated_linear_layer_runs_no_rule(device):
    def check():
        *inputs, seed = integers((2, 3, 8), (5, 8), (5,), (2, 3, 5), device=device)
        ours = with_gradients(lambda x, w, bias: gs.matmul(x, w.T, bias=bias), inputs, seed)
        assert all(map(torch.equal, ours, with_gradients(functional.linear, inputs, seed)))

    check(), check()
    with forbidden(rules, "pullback"), forbidden(caller.Caller, "_run_carefully"), forbidden(products, "run"):
        check()


def test_what_changes_between_calls_is_followed():
    a, b, seed = integers((4, 4), (4, 4), (4, 4))
    seeds = [seed, seed.T, seed[0].expand(4, 4), torch.ones(17)[1:].view(4, 4)]
    pairs = [(a, b), (a, a), (a.T, a), (a.T, b), (a, b.detach()), (a.detach(), b), (b, a)]
    for alpha in (1, 2, 2.0, -3.0, 0.5):
        for left, right in pairs * 2:
            for given in seeds:
                leaves, ours, theirs = (a, b), gs.matmul(left, right, alpha=alpha), alpha * left @ right
                assert torch.equal(ours, theirs)
                found, wanted = (
                    torch.autograd.grad(y, leaves, given, materialize_grads=True) for y in (ours, theirs)
                )
                assert all(map(torch.equal, found, wanted))


def test_a_known_call_still_serves_transformations_and_second_derivatives():
    a, b, seed = integers((3, 3), (3, 3), (3, 3))
    for _ in range(3):
        with_gradients(gs.matmul, (a, b), seed)

    def all_ways(product):
        (first,) = torch.autograd.grad(product(a, b), a, seed, create_graph=True)
        yield torch.autograd.grad(first.square().sum(), b)[0]
        y = product(a, b)
        yield torch.vmap(lambda s: torch.autograd.grad(y, a, s)[0])(torch.stack([seed, -seed]))
        yield torch.func.grad(lambda s: (s * product(a, b)).sum())(seed)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.T.contiguous(), lambda x: x.T):
            yield torch.autograd.grad(product(a, b), a, seed)[0]
        for dtype in (torch.bfloat16, torch.float16) * 3:
            with torch.autocast("cpu", dtype):
                yield product(a, b)

    for ours, theirs in zip([*all_ways(gs.matmul)], [*all_ways(torch.mm)], strict=True):
        assert ours.dtype == theirs.dtype and torch.equal(ours, theirs)


def test_a_storage_that_was_freed_is_refused_by_a_known_backward_pass():
    a, b, seed = integers((3, 3), (3, 3), (3, 3))
    for _ in range(3):
        with_gradients(gs.matmul, (a, b), seed)
    y = gs.matmul(a, b)
    b.untyped_storage().resize_(0)
    with pytest.raises((gs.ArgumentError, RuntimeError), match="storage"):
        y.backward(seed)


def test_nothing_remembered_keeps_a_tensor():
    inputs, (seed,) = integers((2, 7), (6, 7), (6, 7), (3, 6)), integers((2, 3))
    gc.disable()
    try:
        for _ in range(3):
            with_gradients(gs.gated_mlp, inputs, seed)
            gs.matmul(inputs[0], inputs[1].T).sum().backward()
            with torch.no_grad():
                gs.gated_mlp(*inputs)
        watched = [weakref.ref(x) for x in (*inputs, seed)]
        del inputs, seed
        assert not any(each() is not None for each in watched)
    finally:
        gc.enable()


@on_devices
@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_repeated_mlp_runs_no_rule(device, is_quantized):
    def check():
        x, *weights = (x.detach() for x in integers((1, 2, 32), *[(32, 32)] * 3, device=device))
        given = [gs.quantize(w, "int8") if is_quantized else torch.nn.Parameter(w) for w in weights]
        gate, up, down = (w.dequantize().double() if is_quantized else w.double() for w in given)
        with torch.no_grad():
            found = gs.gated_mlp(x, *given, activation="relu")
            expected = ((x.double() @ gate.T).relu() * (x.double() @ up.T)) @ down.T
        torch.testing.assert_close(found.double(), expected, rtol=1e-5, atol=0.05 * is_quantized)

    check(), check()
    with forbidden(gated_mlp.GatedMlp, "check"):
        check()


def test_a_replay_frees_each_tensor_after_its_last_use():
    alive, counts = [], []

    class Counting(products.Tensors):
        def sum(self, x, axes, dtype):
            counts.append(sum(each() is not None for each in alive))
            alive.append(weakref.ref(result := x + 1))
            return result

    def rule(ops, given):
        (x,) = given
        for _ in range(4):
            x = ops.sum(x, (), None)
        return [x]

    ops, form = Counting(None, None, None), object()
    for start in (0, 10):
        assert replay.replayed(ops, form, rule, [torch.tensor([start])])[0].item() == start + 4
    assert counts == [0, 1, 1, 1] * 2
    assert replay.REPLAYS.get(form, [torch.tensor([0])])


def test_a_guard_tells_apart_all_that_the_key_does():
    def square(start=0):
        return torch.ones(40)[start : start + 16].view(4, 4)

    known, shrunk, x = GuardedCache(8), square(16), square()
    known.keep("form", key_of([x, None, square()]), "value")
    assert known.get("form", [square(4), None, x]) == "value"
    with mock.patch.object(guards, "key_of", side_effect=AssertionError):
        assert known.get("form", [square(), None, square(8)]) == "value"
    shrunk.untyped_storage().resize_(64)
    others = [square(1), square().T, square()[:3], square().int(), square().requires_grad_(), x.view(4, 4), x]
    for other in [*others, shrunk, torch._neg_view(square()), torch._efficientzerotensor(4, 4), None, 1]:
        assert known.get("form", [x, None, other]) is None
    assert known.get("form", [x, square(), square()]) is known.get("form", [x]) is None
    for block in (gs.precision("tf32"), torch.autocast("cpu"), Operators()):
        with block:
            assert known.get("form", [x, None, square()]) is None
    weight = torch.nn.Parameter(square())
    with torch.no_grad():
        assert known.get("form", [x, None, weight]) == known.get("form", [x, None, weight]) == "value"
    assert known.get("form", [x, None, weight]) is None


def test_a_rule_that_goes_around_its_algebra_is_run_every_time():
    def rule(ops, given):
        return [ops.reshape(given[0] + 1, (1, 1))]

    form = object()
    results = [replay.replayed(products.TENSORS, form, rule, [torch.tensor([n])])[0].item() for n in range(3)]
    assert results == [1, 2, 3]


@on_devices
@pytest.mark.filterwarnings("ignore:Attempting to run cuBLAS, but there was no current CUDA context")
def test_compiled_code_reaches_its_plan_without_the_recipe(device):
    compiled = torch.compile(lambda x, w: gs.matmul(x, w.T, alpha=2), backend="aot_eager", fullgraph=True)

    def check():
        *inputs, seed = integers((3, 8), (5, 8), (3, 5), device=device)
        theirs = with_gradients(lambda x, w: 2 * x @ w.T, inputs, seed)
        assert all(map(torch.equal, with_gradients(compiled, inputs, seed), theirs))

    check()
    with forbidden(recipes, "decode"), forbidden(products, "replayed"):
        check()


def test_a_known_operator_still_records_gradients_and_shows_itself_to_modes():
    a, b = integers((3, 3), (3, 3))
    graph = torch.export.export(
        type("M", (torch.nn.Module,), {"forward": lambda _, a, b: gs.matmul(a, b)})(), (a, b)
    )
    assert "gemmsmith.product" in str(graph.graph)
    run, seen = graph.module(), []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    for _ in range(3):
        with torch.no_grad():
            run(a, b)
        assert torch.equal(torch.autograd.grad(run(a, b).sum(), a)[0], torch.ones(3, 3) @ b.T)
    with torch.no_grad(), Watching():
        run(a, b)
    assert torch.ops.gemmsmith.product.default in seen


def test_known_calls_and_graphs_can_be_traced_again_and_mapped():
    a, b = (x.detach() for x in integers((3, 3), (3, 3)))

    def product(x):
        return gs.matmul(x, b)

    graph = make_fx(product)(a)
    for function in (graph, product, lambda x: gs.einsum("ij,jk", x, b)):
        function(a), function(a)
        for pre_dispatch in (False, True):
            assert torch.equal(make_fx(function, pre_dispatch=pre_dispatch)(a)(a + 1), (a + 1) @ b)
        assert torch.equal(torch.vmap(function)(torch.stack([a, -a])), torch.stack([a @ b, -a @ b]))


class Operators(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function.namespace == "gemmsmith"
        return function(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_known_products_that_need_no_gradient():
    a, out = (x.detach() for x in integers((4, 4), (4, 4)))
    plan, codes = gs.plan(a, a), gs.quantize(a.numpy(), "int8")
    seen = [
        lambda: gs.matmul(a, a),
        lambda: gs.matmul(a, codes.T),
        lambda: gs.matmul(a, a, epilogue=lambda x: (x, -x))[1],
        lambda: gs.grouped_matmul([a], [a])[0],
        lambda: gs.gated_mlp(a, a, a, a),
    ]
    unseen = [lambda: plan(a, a), lambda: gs.matmul(a, a, out=out), lambda: gs.matmul(a, a.numpy())]
    for call in seen + unseen:
        expected = [call().clone() for _ in range(3)][-1]
        for _ in range(2):
            with Operators() as mode:
                found = call()
            assert torch.equal(found, expected) and (mode.count > 0) == (call in seen)


def test_the_flop_counter_counts_layers_as_it_does_pytorchs():
    inputs, (seed,) = integers((2, 3, 7), (6, 7), (6, 7), (4, 6)), integers((2, 3, 4))
    labels, linear = torch.tensor([[0, 1, 2]] * 2), functional.linear

    def count(function, inputs, seed):
        with FlopCounterMode(display=False) as counter:
            # As if it had been made before our operators were.
            del counter.flop_registry[torch.ops.gemmsmith.product]
            with_gradients(function, inputs, seed)
        return counter.get_total_flops()

    def mlp(x, gate, up, down):
        return linear(functional.silu(linear(x, gate)) * linear(x, up), down)

    def loss(x, w):
        return functional.cross_entropy(linear(x, w).flatten(0, 1), labels.flatten())

    products.register_with_tools()
    assert count(gs.gated_mlp, inputs, seed) == count(mlp, inputs, seed) > 0
    assert count(lambda x, w: gs.linear_cross_entropy(x, w, labels), inputs[:2], None) == count(
        loss, inputs[:2], None
    )


def test_selective_checkpointing_can_keep_a_product():
    a, b = integers((4, 4), (4, 4))
    counts = []
    for policy in (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.MUST_RECOMPUTE):

        def contexts(policy=policy):
            return create_selective_checkpoint_contexts(
                lambda _, op, *x, **y: (
                    policy if op.namespace == "gemmsmith" else CheckpointPolicy.PREFER_RECOMPUTE
                )
            )

        y = checkpoint(lambda a: gs.matmul(a, b).square(), a, use_reentrant=False, context_fn=contexts)
        with torch.autograd.profiler.profile() as profile:
            (found,) = torch.autograd.grad(y.sum(), a)
        assert torch.equal(found, 2 * a @ b @ b.T)
        counts.append(sum(event.name == "gemmsmith::matmul" for event in profile.function_events))
    assert counts == [2, 3]


@on_devices
def test_the_profiler_shows_known_calls_with_their_shapes(device):
    a, b, out = (x.detach() for x in integers((2, 3), (3, 4), (2, 4), device=device))
    plan = gs.plan(a, b, out=out)
    calls = [lambda: gs.matmul(a, b), lambda: plan(a, b, out=out)]
    for call in calls * 2:
        call()
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        for call in calls:
            call()
    events = [x for x in profile.function_events if x.name == "gemmsmith::matmul"]
    assert [x.input_shapes[:2] for x in events] == [[[2, 3], [3, 4]]] * 2


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x, y, w: gs.matmul(x, w, c=y, beta=1), lambda x, y, w: x @ w + y),
        (lambda x, y, w: gs.matmul(w, x, c=y, beta=1), lambda x, y, w: w @ x + y),
        (lambda x, y, w: gs.matmul(gs.symmetric(x), y), lambda x, y, w: x @ y),
    ],
)
def test_a_tensor_that_was_given_twice_may_be_two_in_the_next_call(ours, theirs):
    x, y, w = (torch.randn(11, 11, dtype=torch.float64) for _ in range(3))
    x, y = (x + x.T).requires_grad_(), y.requires_grad_()
    for second in (x, x, x, y, y):
        torch.testing.assert_close(ours(x, second, w), theirs(x, second, w))
