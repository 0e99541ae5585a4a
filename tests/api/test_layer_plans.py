"""`gs.explain`, `gs.plan` and `gs.tune` of the layers."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
from support.experts import arguments
from support.planning import idle_gpu

(X, GATE_UP, DOWN, WEIGHTS), IDS = arguments(0, 6, 8, 4, 3, 2)
CALLS = {
    "moe": (gs.moe, (X, GATE_UP, DOWN, IDS, WEIGHTS), {"activation": "relu"}, 2),
    "gated_mlp": (gs.gated_mlp, (X, GATE_UP[0], GATE_UP[1], gs.quantize(GATE_UP[2], "int8")), {}, 2),
    "loss": (gs.linear_cross_entropy, (X, GATE_UP[0], IDS[:, 0]), {"softcap": 2}, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_plan_gives_what_the_layer_does(name):
    layer, arrays, options, products = CALLS[name]
    explained = gs.explain(layer, *arrays, **options).products
    assert len(explained) == products and all(each.candidates for each in explained)
    plan = pickle.loads(pickle.dumps(gs.plan(layer, *arrays, **options)))
    np.testing.assert_array_equal(plan(-X, *arrays[1:]), layer(-X, *arrays[1:], **options))
    assert len(plan.steps) >= products
    with pytest.raises(gs.ArgumentError, match=r"in this plan x is float32 of shape \(6, 8\)"):
        plan(X[1:], *arrays[1:])
    with pytest.raises(gs.ArgumentTypeError, match="this plan takes the arrays x, "):
        plan(X)


def test_experts_on_hopper_make_no_copy_and_no_elementwise_pass():
    shapes = (2048, 512), (8, 512, 512), (8, 512, 256), (2048, 4)
    *arrays, weights = (np.empty(shape, ml_dtypes.bfloat16) for shape in shapes)
    with idle_gpu():
        plan = gs.plan(gs.moe, *arrays, np.zeros(weights.shape, np.int64), weights)
    names = [step.name for step in plan.steps if step.name != "ragged_layout"]
    assert names == ["route_count", "route", "gemm", "gemm", "combine"]


@pytest.mark.parametrize("name", ["moe", "gated_mlp"])
def test_tuning_records_serve_gathered_and_paired_products(name):
    layer, arrays, options, _ = CALLS[name]
    wanted = layer(*arrays, **options)
    np.testing.assert_allclose(gs.tune(layer, *arrays, **options)(*arrays), wanted, atol=1e-6)
    assert all("tuned: " in str(x) and "untuned" not in str(x) for x in gs.explain(layer, *arrays).products)
    with pytest.raises(gs.ArgumentError, match="neither kernel nor knobs"):
        gs.plan(layer, *arrays, kernel="ragged")
