"""The products that only layers ask for: two in one call, deferred epilogues, and a softmax."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

from gemmsmith import ops
from gemmsmith.autodiff.running import run_outputs
from gemmsmith.backends import outputs as planning
from gemmsmith.call.adopt import adopt
from gemmsmith.call.call import Call, Options, argument_name
from gemmsmith.call.output_plans import PlannedOutputs
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Output, Outputs
from gemmsmith.dispatch.ranking import check_pin
from gemmsmith.dispatch.tuning import store
from gemmsmith.epilogue.tracing import trace
from support.paths import on_paths

BFLOAT16 = ml_dtypes.bfloat16
WHOLE = {
    "block_k": 64,
    "stages": 3,
    "swap": False,
    "parts": 1,
    "cluster_k": 1,
    "cluster_n": 1,
    "occupancy": 1,
}
DEFERRING = {**WHOLE, "block_m": 128, "block_n": 256, "teams": 2, "ping_pong": False, "defer": True}
PING_PONG = {**WHOLE, "block_m": 64, "block_n": 128, "teams": 2, "ping_pong": True, "defer": False}
TILINGS = {"deferring": {**DEFERRING, "cluster_m": 2}, "ping-pong": {**PING_PONG, "cluster_m": 1}}
on_tilings = pytest.mark.parametrize("knobs", TILINGS.values(), ids=TILINGS)
on_hopper = on_paths("sm_90a", "card-tile")


def integers(seed, *shapes):
    """Their sums are exact in bfloat16."""
    random = np.random.default_rng(seed)
    return [random.integers(-1, 2, shape).astype(BFLOAT16) for shape in shapes]


def wide(*arrays):
    return [x.astype(np.float64) for x in arrays]


def run(path, outputs, knobs=None, types=None, **terms):
    """The results, and the names of the steps."""
    terms = {
        name if len(name) < 5 else argument_name(int(name[-1])): path.put(x) for name, x in terms.items()
    }
    pin, types = knobs and check_pin("gemm", knobs), types or (None,) * len(outputs.parts)
    call = Call("matmul", terms, {}, Options("full", False, path.impl), outputs, types, None, pin)
    adopted = adopt(call)
    steps = [step.name for step in PlannedOutputs(adopted.call, adopted.gpu).plan.steps]
    return [path.machine.get(x) for x in run_outputs(call)], steps


def traced(function, arguments):
    return trace(function, arguments, takes_outputs=True)._replace(may_round=True)


def check(found, *wanted):
    for each, exact in zip(found, wanted, strict=True):
        np.testing.assert_array_equal(each, exact.astype(each.dtype), strict=True)


def sizes(path):
    """No tile divides them, and each block gets several tiles."""
    return (264, 392, 72) if path.is_slow else (2056, 4488, 584)


GATED = traced(lambda gate, up: (ops.relu(gate) * up, gate, up), 1)


@pytest.mark.sweep
@on_hopper
@on_tilings
def test_two_products_side_by_side(path, knobs):
    m, n, k = sizes(path)
    x, gate, up = integers(0, (m, k), (n, k), (n, k))
    found, steps = run(path, GATED, knobs, a=x, b=gate.T, b2=up.T)
    x, gate, up = wide(x, gate, up)
    check(found, np.maximum(x @ gate.T, 0) * (x @ up.T), x @ gate.T, x @ up.T)
    assert steps == ["gemm"]


@on_hopper
def test_two_products_of_one_b(path):
    m, n, k = sizes(path)
    first, second, x = integers(1, (k, m), (k, m), (k, n))
    knobs = {**DEFERRING, "swap": True, "cluster_m": 2}
    found, steps = run(path, traced(lambda p, q: (p, q), 1), knobs, a=first.T, b=x, a2=second.T)
    first, second, x = wide(first, second, x)
    check(found, first.T @ x, second.T @ x)
    assert steps == ["gemm"]


@on_paths("sm_90a", "sm_100a", "card-tile")
def test_two_products_added(path):
    m, n, k = (136, 136, 72) if path.is_slow else (4104, 2056, 584)
    a, a2, b, b2 = integers(2, (m, k), (m, k), (k, n), (k, n))
    found, steps = run(path, traced(lambda p, q: (p + q,), 1), a=a, b=b, a2=a2, b2=b2)
    a, a2, b, b2 = wide(a, a2, b, b2)
    check(found, a @ b + a2 @ b2)
    assert steps == ["gemm"]


@on_paths("cpu", "sm_80", "sm_90a", "fake-cublas", "card-default")
def test_unlike_products_run_apart(path):
    x, y, gate, up = integers(3, (5, 16), (5, 16), (24, 16), (16, 24))
    exact = [p @ q for p, q in (wide(x, gate.T), wide(x, up), wide(y, up))]
    found, _ = run(path, GATED, a=x, b=gate.T, b2=up)
    check(found, np.maximum(exact[0], 0) * exact[1], *exact[:2])
    check(run(path, traced(lambda p, q: (p * q,), 1), a=x, b=gate.T, b2=up)[0], exact[0] * exact[1])
    check(run(path, traced(lambda p, q: (p + q,), 1), a=x, b=gate.T, a2=y, b2=up)[0], exact[0] + exact[2])


@pytest.mark.sweep
@on_hopper
@on_tilings
def test_inputs_and_results_share_their_buffers(path, knobs):
    m, n, k = sizes(path)
    a, b, p, q = integers(4, (m, k), (k, n), (m, n), (m, n))
    reduces = knobs["ping_pong"]
    outputs = traced(
        lambda z, p, q: (z * p + q, z * q - p, p - 2 * q, ops.reduce_sum(z * p, -1))[: 3 + reduces], 2
    )
    found, steps = run(path, outputs, knobs, a=a, b=b, input0=p, input1=q)
    a, b, p, q = wide(a, b, p, q)
    check(found, *(a @ b * p + q, a @ b * q - p, p - 2 * q, (a @ b * p).sum(-1))[: 3 + reduces])
    assert steps == ["gemm", "fold"][: 1 + reduces]


def check_softmax(path, knobs, m, n, count, logit=lambda z: z, slope=lambda z: 1, dtype=BFLOAT16):
    """Rows have logits that are all tiny, all huge, huge in a few tiles, or -Inf in whole tiles."""
    random, (a, b) = np.random.default_rng(5), integers(5, (m, 16), (16, n))
    a[:, :2], b[0], b[1] = 0, 1, np.arange(n) >= n - 9
    a[1::5, 0], a[2::5, 0], a[3::5, 1] = -300, 1e4, 50
    bias = np.where(np.arange(n) // 256 == 1, -np.inf, random.integers(-2, 3, n)).astype(np.float32)
    labels = random.choice(np.nonzero(np.isfinite(bias))[0], (m, 1))
    labels[:4, 0] = 0, n - 1, -100, n - 2
    function = trace(lambda z, label: logit(z), 1, [labels])
    parts = Output(function, "logsumexp", -1), Output(function), Output(function, "sum", -1)
    types = (None, dtypes.named(np.dtype(dtype).name), None)[:count]
    outputs = Outputs(2, parts[:count], is_softmax=True)
    (losses, *rest), steps = run(path, outputs, knobs, types, a=a, b=b, bias=bias, input0=labels)
    sums, is_own = np.matmul(*wide(a, b)) + bias, labels == np.arange(n)
    logs = scipy.special.log_softmax(logit(sums), -1)
    np.testing.assert_allclose(np.delete(losses, 2), -logs[is_own], rtol=2e-5, atol=1e-12)
    if rest:
        assert rest[0].shape == (m, -(-n // 64) * 64)
        found = rest[0][:, :n].astype(np.float64) / (rest[1][:, None] if count == 3 else 1)
        exact = np.where(is_own, np.expm1(logs), np.exp(logs)) * slope(sums)
        np.testing.assert_allclose(
            found, exact, rtol=2**-7 if dtype is BFLOAT16 else 2e-5, atol=1e-7 * bool(function.steps) + 1e-15
        )
    return steps


@pytest.mark.sweep
@on_hopper
@on_tilings
def test_a_softmax_needs_no_pass(path, knobs):
    m, n = (70, 523) if path.is_slow else (1000, 50257)
    assert check_softmax(path, knobs, m, n, 3) == ["repack", "gemm", "softmax_finish"]


@pytest.mark.sweep
@on_paths("cpu", "sm_80", "sm_90a", "card-default")
@pytest.mark.parametrize("count", [1, 2])
def test_a_softmax_in_panels(path, count, monkeypatch):
    monkeypatch.setattr(planning, "GPU_PANEL", 1)
    monkeypatch.setattr(planning, "CPU_PANEL", 1)
    store.announce_change()
    capped = (lambda z: 8 * ops.tanh(z / 8), lambda z: 1 - np.tanh(z / 8) ** 2) * (count == 2)
    check_softmax(path, None, 6 if path.is_slow else 600, 777, count, *capped, dtype=np.float32)
    store.announce_change()
