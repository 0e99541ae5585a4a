"""`gs.plan(kernel=, knobs=)`, and what a plan says about its steps."""

import copy
import pickle

import numpy as np
import pytest

import gemmsmith as gs
from support.paths import on_paths
from support.planning import idle_gpu
from support.products import assert_exact, poisoned, reference, small_integers

RNG = np.random.default_rng(0)
A, B = small_integers(RNG, (70, 520), "float16"), small_integers(RNG, (520, 48), "float16")
LARGE = np.empty((2048, 2048), np.float16)


def names(plan):
    return [step.name for step in plan.steps]


@on_paths("sm_90a", "card-tile")
@pytest.mark.parametrize(
    ("kernel", "knobs", "steps"),
    [("gemm", {"parts": 1}, ["gemm"]), ("tile gemm", {"parts": 3}, ["gemm", "splitk_reduce"])],
)
def test_a_pinned_plan_runs_its_steps(path, kernel, knobs, steps):
    def call(a, b, out):
        plan = gs.plan(a, b, out=out, kernel=kernel, knobs=knobs)
        assert names(plan) == steps
        assert (plan.scratch_bytes >= 3 * 70 * 48 * 4) if len(steps) > 1 else (plan.scratch_bytes == 0)
        return plan(a, b, out=out)

    assert_exact(path.matmul(A, B, out=poisoned((70, 48), "float32"), call=call), reference(A, B))


def test_other_knobs_keep_their_defaults_and_explain_shows_the_pin():
    with idle_gpu():
        usual = gs.explain(LARGE, LARGE, impl="tile").candidates[0]
        explanation = gs.explain(LARGE, LARGE, kernel="gemm", knobs={"band": np.int64(3)})
        narrow = gs.explain(LARGE, LARGE, knobs={"block_n": 64}).candidates[0]
    assert explanation.candidates[0].knobs == {**usual.knobs, "band": 3}
    assert "pinned: kernel='gemm', knobs={'band': 3}" in str(explanation)
    assert (narrow.name, narrow.knobs["block_n"]) == ("gemm", 64)


def test_steps_describe_themselves():
    with idle_gpu():
        pin = {"kernel": "gemm", "knobs": {"swap": False}}
        plan = gs.plan(LARGE[:, 1:], LARGE[1:], **pin)
        estimate = gs.explain(LARGE[:, 1:], LARGE[1:], **pin).candidates[0].microseconds
    assert names(plan) == ["repack", "gemm"]
    assert sum(step.microseconds for step in plan.steps) == pytest.approx(estimate)
    assert str(plan.steps[1]).startswith("gemm(a_aligned, b, out): ")
    assert plan.scratch_bytes == LARGE.nbytes


def test_a_pin_holds_for_other_strides():
    with idle_gpu() as gpu:
        gs.plan(LARGE, LARGE, kernel="plain")(LARGE.T, LARGE, out=np.empty_like(LARGE))
    assert {key.split("(")[0] for key in gpu.keys} == {"simt"}


@pytest.mark.parametrize(
    ("pin", "error", "message"),
    [
        ({"kernel": "best"}, gs.ArgumentError, "kernel='best' cannot serve .* the candidates are .*'gemm'"),
        ({"kernel": "split"}, gs.ArgumentError, "it splits float32 and complex64, not float16"),
        (
            {"kernel": "gemm", "knobs": {"width": 1}},
            gs.ArgumentError,
            "no knob 'width'; its knobs are block_m",
        ),
        ({"kernel": "gemm", "knobs": {"block_m": -1}}, gs.ArgumentError, "-1 is no value for its knob"),
        ({"kernel": "gemm", "knobs": {"block_n": 256, "stages": 16}}, gs.ArgumentError, "only take stages="),
        ({"kernel": "plain", "impl": "blas"}, gs.ArgumentError, "impl='blas' cannot serve"),
        ({"kernel": 3}, gs.ArgumentTypeError, "kernel must be a name"),
        ({"knobs": [1]}, gs.ArgumentTypeError, "knobs must be a dictionary"),
        ({"knobs": {"band": 1.5}}, gs.ArgumentTypeError, "must be an integer"),
    ],
)
def test_a_pin_that_cannot_serve_is_refused(pin, error, message):
    with idle_gpu(), pytest.raises(error, match=message):
        gs.plan(LARGE, LARGE, **pin)


@on_paths("sm_90a", "card-tile")
def test_a_pinned_plan_takes_an_alpha_of_zero(path):
    def call(a, b, c):
        return gs.plan(a, b, c, alpha=2, kernel="gemm")(a, b, c, alpha=0)

    assert_exact(path.matmul(A * np.nan, B, A[:, :48], call=call), A[:, :48])


def test_a_list_takes_the_name_that_explain_shows():
    lists = [[LARGE[:64, :64]] * 2] * 2
    with idle_gpu():
        assert str(gs.explain(gs.grouped_matmul, *lists)).endswith("(grouped)")
        assert names(gs.plan(gs.grouped_matmul, *lists, kernel="grouped")) == ["grouped gemm"]


def test_other_products_take_pins():
    x, ends = np.empty((512, 512), np.float32), np.zeros(2, np.int32)
    with idle_gpu():
        assert names(gs.plan(gs.ragged_outer, x, x, ends, kernel="ragged plain"))[-1] == "simt"
        assert names(gs.plan(gs.gram, x, kernel="plain"))[0] == "simt"
        assert names(gs.plan(gs.grouped_matmul, [x, x], [x, x], kernel="grouped")) == ["grouped simt"]
        assert names(gs.plan(gs.grouped_matmul, [x, x], [x, x], kernel="grouped split"))[-1] == "grouped gemm"
        assert (
            names(gs.plan(gs.grouped_matmul, [x, x], [x, x], kernel="plain", knobs={"parts": 1}))
            == ["simt"] * 2
        )


def test_a_pin_survives_copies_and_pickles():
    a = A.astype(np.float32)
    *_, last = (each for each in gs.explain(a, a.T).candidates if each.microseconds is not None)
    plan = gs.plan(a, a.T, kernel=last.name)
    assert names(plan) != names(gs.plan(a, a.T))
    for twin in (copy.copy(plan), copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))):
        assert names(twin) == names(plan)
        assert_exact(twin(a, a.T), reference(a, a.T))


def test_an_empty_product_has_no_steps():
    for plan in (gs.plan(A[:0], B), gs.plan(gs.grouped_matmul, [], [])):
        assert (plan.steps, plan.scratch_bytes) == ((), 0)


@pytest.mark.parametrize(
    ("dtype", "kernel", "scratch"), [("float16", "gemm", "a_aligned"), ("float32", "split", "a_slices")]
)
def test_a_transposed_product_names_its_copies_after_the_callers_operands(dtype, kernel, scratch):
    a, b = np.empty((2048, 2049), dtype)[:, 1:], np.empty((2048, 2048), dtype)
    with idle_gpu():
        plan = gs.plan(a, b, kernel=kernel, knobs={"swap": True})
    (step,) = (each for each in plan.steps if "a" in each.buffers and each.name != "gemm")
    assert scratch in step.buffers
