"""Python functions become formulas, or errors that say what to write instead."""

import math
import pickle

import numpy as np
import pytest
import scipy.special

import gemmsmith as gs
from gemmsmith.epilogue.evaluation import evaluate
from gemmsmith.epilogue.tracing import trace

ops = gs.ops
X = np.array([-30, -2.5, -1, -0.0, 0.25, 1, 3.5, 30])
SETTINGS = {"slope": 2.0}


def through_a_formula(function, *inputs):
    return evaluate(trace(function, len(inputs) - 1), inputs, np.dtype("float64"))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("relu", np.where(X > 0, X, 0)),
        ("silu", X * scipy.special.expit(X)),
        ("gelu", X * scipy.special.ndtr(X)),
        ("gelu_tanh", X / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (X + 0.044715 * X**3)))),
    ],
)
def test_named_activations_are_the_textbook_ones(name, expected):
    np.testing.assert_allclose(through_a_formula(name, X), expected, rtol=1e-12, atol=1e-15)
    np.testing.assert_allclose(getattr(ops, name)(X), expected, rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (1 - x) / (2 + y * y) - 3 / y + +x * -y,
        lambda x, y: x**2 + x**7 + y**-3 + x**0 + abs(x) ** 0.5 + 2**y + abs(x) ** y,
        lambda x, y: x // y + x % y + 7 // y + 7 % y,
        lambda x, y: (x < y) * 1 + (x <= 1) * 2 + (x > y) * 4 + (1 >= x) * 8 + (x == 1) * 16 + (x != y) * 32,  # noqa: SIM300
        lambda x, y: ((x > 0) & (y > 2)) * 1 + ((x > 0) | ~(y > 2)) * 2,
        lambda x, y: np.float32(2) * x + np.array(3) * y + True,
    ],
)
def test_operators_mean_what_they_do_in_numpy(function):
    y = np.arange(1.0, 9) / 2
    np.testing.assert_allclose(through_a_formula(function, X, y), function(X, y), rtol=1e-13)


def test_the_text_is_stable_and_a_repeated_step_is_kept_once():
    formula = trace(lambda x, gate: ops.exp(x) * gate + ops.exp(x) * 0.5, 1)
    assert repr(formula) == (
        "(x0, x1) -> x6; x2 = exp(x0); x3 = mul(x2, x1); x4 = 0.5; x5 = mul(x2, x4); x6 = add(x3, x5)"
    )
    assert pickle.loads(pickle.dumps(formula)) == formula


def test_constants_are_told_apart_by_their_bits():
    def adding(number):
        return trace(lambda x: x + number, 0)

    assert adding(0.0) != adding(-0.0)
    assert adding(math.nan) == adding(math.nan)
    assert adding(1) == adding(1.0) != adding(1 + 2**-52)


def test_a_change_anywhere_that_the_function_reads_is_seen(monkeypatch):
    def helper(x):
        return x * SETTINGS["slope"]

    before = trace(helper, 0)
    monkeypatch.setitem(SETTINGS, "slope", 3.0)
    assert trace(helper, 0) != before


def branches(x):
    if x > 0:
        return x
    return 0


@pytest.mark.parametrize(
    ("function", "line", "remedy"),
    [
        (branches, "if x > 0:", "gs.ops.where"),
        (lambda x: np.exp(x), "np.exp(x)", "gs.ops.exp"),
        (lambda x: np.where(x > 0, x, 0), "np.where(", "gs.ops.where"),
        (lambda x: np.clip(x, 0, 6), "np.clip(", "gs.ops.clip"),
        (lambda x: math.tanh(x), "math.tanh(x)", "gs.ops.tanh"),
        (lambda x: scipy.special.expit(x), "expit(x)", "gs.ops.sigmoid"),
        (lambda x: max(x, 0), "max(x, 0)", "gs.ops.maximum"),
        (lambda x: x.clamp(0, 1), "x.clamp(", "gs.ops.clip"),
        (lambda x: np.arctan(x), "np.arctan(x)", "erf, exp"),
        (lambda x: x * X, "x * X", "epilogue_args"),
        (lambda x: [x, x], "[x, x]", "one number"),
        (lambda x: None, "None", "one number"),
    ],
)
def test_what_cannot_be_traced_is_shown_with_its_remedy(function, line, remedy):
    with pytest.raises(gs.CompileError) as caught:
        trace(function, 0)
    *_, marker, source, advice = str(caught.value).splitlines()
    assert isinstance(caught.value, TypeError)
    assert f"--> {__file__}:" in marker
    assert line in source
    assert remedy in advice


def test_another_librarys_function_is_named_too():
    with pytest.raises(gs.Error, match=r"gs\.ops\.tanh"):
        trace(np.tanh, 0)


def test_a_value_cannot_be_kept_for_another_call():
    kept = []

    def hoarding(x):
        kept.append(x)
        return x + kept[0]

    trace(hoarding, 0)
    with pytest.raises(gs.Error, match="kept from another call"):
        trace(hoarding, 0)
