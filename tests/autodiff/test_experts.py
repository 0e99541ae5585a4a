"""`gs.moe` and its gradients, against a loop over the experts in PyTorch's float64."""

import functools

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff.running import run
from gemmsmith.call.call import Call, Options
from gemmsmith.core import dtypes
from support.experts import arguments, assert_close, reference
from support.frameworks import differentiate, on_frameworks
from support.paths import on_paths

torch = pytest.importorskip("torch")
BFLOAT16 = ml_dtypes.bfloat16


def check(framework, trained, ids, tolerance, **options):
    seed = np.random.default_rng(9).standard_normal(trained[0].shape).astype(trained[0].dtype)

    def layer(x, gate_up, down, weights, ids):
        return gs.moe(x, gate_up, down, ids, weights, **options)

    found = differentiate(framework, layer, trained, [ids.astype(np.int32)], seed)
    for ours, theirs in zip(
        found, reference(trained, ids, seed, options.get("activation", "silu")), strict=True
    ):
        assert_close(ours, theirs, tolerance)
    return found


@on_frameworks()
def test_results_and_gradients(framework):
    check(framework, *arguments(0, 9, 6, 5, 4, 3, unrouted=True), 2e-6)


def test_gradients_for_each_sample():
    trained, ids = arguments(0, 9, 6, 5, 4, 3)
    x, gate_up, down, weights = map(torch.tensor, trained)
    gradient = torch.func.grad(lambda down, x: gs.moe(x, gate_up, down, torch.tensor(ids), weights).sum())
    found = torch.vmap(gradient, (None, 0))(down.requires_grad_(), torch.stack([-x, x]))
    assert_close(found[1].detach().numpy(), reference(trained, ids, np.ones(x.shape))[3], 2e-6)


def test_float64_keeps_its_precision():
    check("torch", *arguments(1, 9, 6, 5, 4, 2, np.float64), 1e-14, activation="gelu")


@pytest.mark.parametrize(
    "framework",
    ["torch", "tape-sm_90a", *(pytest.param(x, marks=pytest.mark.gpu) for x in ("torch-cuda", "tape-cuda"))],
)
def test_bfloat16_beside_a_float32_router(framework):
    trained, ids = arguments(2, 20, 40, 24, 3, 2, BFLOAT16, unrouted=True)
    check(framework, [*trained[:3], trained[3].astype(np.float32)], ids, 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [((4100, 512, 384, 16, 4), BFLOAT16, 2e-2), ((700, 256, 200, 300, 8), np.float16, 3e-3)],
)
def test_a_layer_that_fills_the_card_has_the_same_bits_every_time(sizes, dtype, tolerance):
    trained, ids = arguments(3, *sizes, dtype, unrouted=True)
    for first, second in zip(*(check("torch-cuda", trained, ids, tolerance) for _ in range(2)), strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    "sizes", [(0, 4, 3, 3, 2), (5, 0, 3, 3, 2), (5, 4, 0, 3, 2), (5, 4, 3, 3, 0), (1, 1, 1, 1, 1)]
)
@pytest.mark.parametrize("framework", ["torch", "tape"])
def test_empty_and_single_axes(framework, sizes):
    check(framework, *arguments(4, *sizes), 1e-6)


def moe_on(path, trained, ids, **options):
    layer = functools.partial(gs.moe, impl=path.impl)
    return path.matmul(*trained[:3], ids, trained[3], call=layer, **options)


@pytest.mark.sweep
@on_paths(without="cublas")
def test_what_no_token_chose_has_no_effect(path):
    trained, ids = arguments(5, 11, 16, 8, 4, 3, np.float16, unrouted=True)
    ids[0] = -1, 4, -1
    wanted, (x, gate_up, down, weights) = reference(trained, ids), trained
    x[0] = gate_up[2] = down[2] = weights[(ids == -1) | (ids == 4)] = np.nan
    assert_close(moe_on(path, trained, ids, out=np.full_like(x, np.nan)), wanted, 3e-3)


@on_paths("sm_90a", "card-tile")
def test_a_gpu_drops_any_id_out_of_range(path):
    trained, ids = arguments(5, 11, 16, 8, 4, 3, np.float16)
    ids[1], ids[2, 0] = (-7, 1 << 32, 5), -(1 << 32) + 1
    assert_close(moe_on(path, trained, ids), reference(trained, ids), 3e-3)


@on_paths("cpu", "sm_90a", "card-tile")
def test_quantised_experts(path):
    (x, *experts, weights), ids = arguments(6, 5, 64, 64, 3, 2, BFLOAT16)
    experts = [gs.quantize(w, "int4", group=32) for w in experts]
    wanted = reference([x, *(q.dequantize("float32") for q in experts), weights], ids)
    assert_close(moe_on(path, [x, *experts, weights], ids), wanted, 2e-2)


@pytest.mark.parametrize("framework", ["tape", "torch", "torch-compiled", "jax"])
def test_gradients_pass_quantised_experts(framework):
    (x, *experts, weights), ids = arguments(7, 5, 32, 32, 3, 2)
    gate_up, down = experts = [gs.quantize(w, "int8") for w in experts]
    wanted = reference([x, *(q.dequantize() for q in experts), weights], ids, np.ones(x.shape))
    if framework.startswith("torch"):
        gate_up, down = (gs.Quantized(torch.from_numpy(q.array), q.marks) for q in experts)
    layer = lambda x, weights, ids: gs.moe(x, gate_up, down, ids, weights)  # noqa: E731
    found = differentiate(framework, layer, [x, weights], [ids.astype(np.int32)])
    for ours, place in zip(found, (0, 1, 4), strict=True):
        assert_close(ours, wanted[place], 1e-5)


def test_refusals():
    (x, gate_up, down, weights), ids = arguments(8, 5, 4, 3, 3, 2)
    given = {"x": x, "gate_up": gate_up, "down": down, "ids": ids, "weights": weights}
    out = np.full_like(x, np.nan)
    for change, words in [
        ({"ids": ids + 3}, "ids has [45], but there are 3 experts"),
        ({"ids": ids - 3}, "ids has -[23]"),
        ({"ids": ids[:4]}, r"must both be \(5, k\)"),
        ({"ids": weights}, "ids must be a plain array of integers"),
        ({"weights": ids}, "weights must be a plain array of floats"),
        ({"weights": 1.0}, "weights must be an array"),
        ({"gate_up": gate_up[:, 1:]}, r"gate_up \(E, 2I, D\)"),
        ({"x": x.astype(np.complex64)}, "x must be a plain array of real floats"),
        ({"out": out[1:]}, "out has shape"),
        ({"out_dtype": np.float64}, "out_dtype is float64"),
        ({"bias": x}, "gs.moe has no option 'bias'"),
    ]:
        with pytest.raises(gs.Error, match=words):
            gs.moe(**{**given, "out": out, **change})
    assert np.isnan(out).all()


@on_paths("cpu", "sm_90a", "card-tile")
@pytest.mark.parametrize(
    ("tokens", "experts", "dtype"), [(90, 5, np.int64), (4, 300, np.int16), (9, 200, np.uint8)]
)
def test_the_sort_is_stable(path, tokens, experts, dtype):
    tokens *= 1000 if path.name == "card-tile" else 1
    ids = np.random.default_rng(0).integers(-(dtype != np.uint8), experts + 1, (6, tokens)).astype(dtype).T

    def route(ids, ruler):
        return run(Call("route", {"a": ids, "b": ruler}, {}, Options(), None, dtypes.int32))

    ends, rest = np.split(path.matmul(ids, np.zeros(experts), call=route), [experts])
    (own, order, places), keys = rest.reshape(3, -1), ids.ravel().astype(int) % (experts + 1)
    chosen, padding = np.argsort(keys, kind="stable")[: ends[-1]], [-1] * (ids.size - ends[-1])
    assert ends.tolist() == [(keys <= expert).sum() for expert in range(experts)]
    assert (order.tolist(), own.tolist()) == ([*chosen, *padding], [*(chosen // 6), *padding])
    assert places[chosen].tolist() == list(range(ends[-1])) and (places[keys == experts] == -1).all()
