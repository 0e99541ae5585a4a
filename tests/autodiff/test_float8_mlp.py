"""The layers under `precision="float8"`."""

import functools

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.autodiff.layers import gated_mlp
from gemmsmith.backends.quantized import float8
from gemmsmith.call import rounding
from gemmsmith.core.formula import Output, Outputs
from gemmsmith.epilogue.tracing import trace
from support import machines
from support.frameworks import differentiate
from support.planning import idle_gpu
from support.products import dtype_of, widened

NAMES = ("x", "gate", "up", "down")


def layer_of(leading, width, hidden, dtype):
    """Its arrays, and a tiny seed."""
    rng, tiny = np.random.default_rng(0), 2.0**-12 if dtype == "float16" else 2.0**-80
    shapes = (*leading, width), (hidden, width), (hidden, width), (width, hidden), (*leading, width)
    sizes = 1, width**-0.5, width**-0.5, hidden**-0.5, tiny
    return [(rng.standard_normal(x) * y).astype(dtype_of(dtype)) for x, y in zip(shapes, sizes, strict=True)]


def exactly(x, gate, up, down, seed):
    """The result and the four gradients."""
    shape, (x, seed) = x.shape, (widened(each).reshape(-1, each.shape[-1]) for each in (x, seed))
    gate, up, down = map(widened, (gate, up, down))
    g, u, change = x @ gate.T, x @ up.T, seed @ down
    s = 1 / (1 + np.exp(-g))
    hidden, to_gate, to_up = g * s * u, change * u * s * (1 + g * (1 - s)), change * g * s
    to_x = (to_gate @ gate + to_up @ up).reshape(shape)
    return (hidden @ down.T).reshape(shape), to_x, to_gate.T @ x, to_up.T @ x, seed.T @ hidden


def assert_like_float8(found, expected):
    """No row is far off, and the whole is further off than in 16 bits."""
    error = widened(found) - expected
    assert (np.linalg.norm(error, axis=-1) <= 0.2 * np.linalg.norm(expected, axis=-1)).all()
    assert 0.02 < np.linalg.norm(error) / np.linalg.norm(expected) < 0.08


def in_float8(*arrays):
    return gs.gated_mlp(*arrays, precision="float8")


@pytest.mark.parametrize("framework", ["tape", "torch", "torch-compiled", "jax"])
def test_the_gated_mlp_and_its_tiny_gradients(framework):
    *arrays, seed = layer_of((3, 20), 48, 72, "bfloat16")
    for pair in zip(
        differentiate(framework, in_float8, arrays, seed=seed), exactly(*arrays, seed), strict=True
    ):
        assert_like_float8(*pair)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_experts_and_their_tiny_gradients(framework):
    tokens, width, hidden = 240, 48, 72
    x, gate, up, down, seed = layer_of((tokens,), width, hidden, "bfloat16")
    ids, weights = np.arange(tokens, dtype=np.int32)[:, None] % 2, np.ones((tokens, 1), np.float32)
    experts = [np.stack([each, each]) for each in (np.concatenate([gate, up]), down)]
    layer = functools.partial(gs.moe, precision="float8")
    y, to_x, to_both, to_down = differentiate(framework, layer, [x, *experts], [ids, weights], seed)
    for expert in range(2):
        own = slice(expert, None, 2)
        found = y[own], to_x[own], *np.split(to_both[expert], 2), to_down[expert]
        for pair in zip(found, exactly(x[own], gate, up, down, seed[own]), strict=True):
            assert_like_float8(*pair)


@pytest.mark.parametrize(("framework", "wanted"), [("torch-compiled", NAMES), ("tape-sm_90a", ("down",))])
def test_a_large_one_writes_its_wide_matrices_only_as_codes(framework, wanted, monkeypatch):
    passes, real = [], rounding.rounded
    monkeypatch.setattr(
        rounding, "rounded", lambda outputs, *rest: passes.append(outputs) or real(outputs, *rest)
    )
    monkeypatch.setattr(gated_mlp, "SHORTEST_SIDE", 1)
    *arrays, seed = layer_of((2, 12), 32, 136, "bfloat16")
    given, others = dict(zip(NAMES, arrays, strict=True)), [name for name in NAMES if name not in wanted]

    def function(*arrays):
        return in_float8(*map(dict(zip((*wanted, *others), arrays, strict=True)).get, NAMES))

    with machines.opened("sm_90a"):
        found = differentiate(
            framework, function, [given[x] for x in wanted], [given[x] for x in others], seed
        )
    expected = dict(zip(("y", *NAMES), exactly(*arrays, seed), strict=True))
    for name, each in zip(("y", *wanted), found, strict=True):
        assert_like_float8(each, expected[name])
    assert [len(x.parts) for x in passes] == [1, len(wanted) + ("x" in wanted)]


def test_a_large_one_without_gradients_runs_the_passes_that_its_plan_lists(monkeypatch):
    passes, real = [], rounding.rounded
    monkeypatch.setattr(rounding, "rounded", lambda *given: passes.append(given) or real(*given))
    monkeypatch.setattr(gated_mlp, "SHORTEST_SIDE", 1)
    *arrays, cotangent = layer_of((2, 12), 32, 136, "bfloat16")
    out = np.full_like(arrays[0], np.nan)
    with machines.opened("sm_90a"):
        assert gs.gated_mlp(*arrays, precision="float8", out=out) is out
    assert_like_float8(widened(out), exactly(*arrays, cotangent)[0])
    assert len(passes) == 1


@pytest.mark.parametrize("name", ["sm_90a", pytest.param("card", marks=pytest.mark.gpu)])
def test_the_pass_gives_each_block_its_nearest_codes(name):
    """The function is not zero at zero, so what lies outside the matrix must not count."""
    x = (1024 + 8 * np.random.default_rng(0).integers(-3, 4, (131, 141))).astype(dtype_of("bfloat16"))
    x[0] = 1024 - 4 * np.arange(141)
    x[7] = 1024
    x[5, 130] = np.inf
    function = trace(lambda x: x - 1024, 0)
    with machines.opened(name) as machine:
        source = gs.array(x, device=None if machine.simulated else "cuda")
        made = rounding.rounded(
            Outputs(1, (Output(function, None, -1), Output(function, None, -2))), [source]
        )
        made = [widened(gs.array(each).numpy()) for each in made]
    values = widened(x) - 1024
    for codes, scales, lines in zip(made[::2], made[1::2], (values, values.T), strict=True):
        largest = np.maximum.reduceat(abs(lines), [0, 128], 1)
        with np.errstate(all="ignore"):
            wanted = np.where(largest < np.inf, np.exp2(np.ceil(np.log2(largest / 448)).clip(-127)), np.nan)
            steps = wanted.repeat(128, 1)[:, : lines.shape[1]]
            nearest = widened((lines / steps).astype(dtype_of("float8_e4m3fn")))
        np.testing.assert_array_equal(scales.T, wanted)
        np.testing.assert_array_equal(codes[:, : lines.shape[1]] * steps, nearest * steps)


@pytest.mark.parametrize(
    "framework",
    ["torch", pytest.param("tape-sm_90a", marks=pytest.mark.sweep)],
)
def test_the_loss_and_its_tiny_gradients(framework, monkeypatch):
    monkeypatch.setattr(float8, "for_outputs", lambda problem, *_: problem)
    tokens, width, words = 24, 48, 203
    x, w, *_ = layer_of((tokens,), width, words, "bfloat16")
    labels = np.random.default_rng(0).integers(words, size=tokens)
    layer = functools.partial(gs.linear_cross_entropy, precision="float8", reduction="sum")
    loss, to_x, to_w = differentiate(framework, layer, [x, w], [labels], 2.0**-80)
    x, w = widened(x), widened(w)
    shares = np.exp(x @ w.T) / np.exp(x @ w.T).sum(1, keepdims=True)
    assert 1e-6 < abs(loss / -np.log(shares[range(tokens), labels]).sum() - 1) < 5e-3
    shares[range(tokens), labels] -= 1
    for found, expected in ((to_x, shares @ w), (to_w, shares.T @ x)):
        errors = np.linalg.norm(found * 2.0**80 - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # A logit is off by 0.04 on average, and so is its share.
        assert errors.max() < 0.2 and errors.mean() < 0.06


@pytest.mark.parametrize(("side", "passes"), [(8192, 2), (2560, 0)])
def test_several_outputs_come_from_one_gemm_on_operands_that_are_rounded_once(side, passes):
    a = np.empty((side, side), dtype_of("bfloat16"))
    with idle_gpu():
        plan = gs.plan(a, a.T, epilogue=lambda x: (x, x * x), precision="float8", impl="tile")
    assert [step.name for step in plan.steps] == ["quantize"] * passes + ["gemm"]
