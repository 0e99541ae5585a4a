"""Every rule on our own tape, against finite differences of a NumPy reference."""

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.evaluation import evaluate
from gemmsmith.epilogue.tracing import trace
from support.derivatives import CASES, assert_close

ops = gs.ops


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences(name):
    case = CASES[name]
    arrays = [gs.array(x, requires_grad=True) for x in case.inputs()]
    with gs.Tape() as tape:
        result = case.function(gs.array)(*arrays)
    tape.backward(grads={result: case.seed()})
    assert_close(result.numpy(), np.asarray(case.reference(*case.inputs())))
    for array, expected in zip(arrays, case.gradients(), strict=True):
        assert_close(array.grad.numpy(), expected)


_UNARY = sorted(x for x in set(ops.__all__) - {"clip", "maximum", "minimum", "where"} if "reduce" not in x)
_FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(ops, name)(x * y) * y for name in _UNARY},
    "arithmetic": lambda x, y: (x - y) / (x + y) * -x + abs(x - 1),
    "powers": lambda x, y: x**y + 2**x + y**0.3 + x**-3,
    "choices": lambda x, y: ops.where(x > y, x * x, ops.clip(y, 0.7, 1.3)) + ops.minimum(x, y) + x % 0.9,
    "unused": lambda x, y: y,
}


@pytest.mark.parametrize("name", _FUNCTIONS)
def test_formulas_are_differentiated_in_both_directions(name):
    function, double = _FUNCTIONS[name], np.dtype(float)
    x, y, seed = np.random.default_rng(0).uniform(0.5, 1.5, (3, 40))
    formula, step = trace(function, 1), 1e-6
    for index, (dx, dy) in enumerate(np.eye(2) * step):
        expected = seed * (function(x + dx, y + dy) * 1.0 - function(x - dx, y - dy)) / (2 * step)
        pulled = derivatives.pullback(formula, index, is_complex=False)
        for derivative in (pulled, derivatives.pushforward(formula, (index,))):
            np.testing.assert_allclose(
                evaluate(derivative, (x, y, seed), double), expected, atol=1e-6, rtol=1e-6
            )


def test_relu_passes_nothing_at_zero_or_below_not_even_infinity():
    a = np.array([[-1.0], [0.0], [1.0]])
    grad_a, _, _ = gs.matmul_backward(
        a, np.ones((1, 1)), None, np.array([[np.inf], [5], [7]]), epilogue="relu"
    )
    assert grad_a.tolist() == [[0], [0], [7]]


def test_the_unstored_triangle_gets_zero_and_is_never_read():
    a = gs.triangular(np.array([[1, np.nan], [2, 3]]))
    grad_a, grad_b, _ = gs.matmul_backward(a, np.eye(2), None, np.ones((2, 2)))
    assert (grad_a.tolist(), grad_b.tolist()) == ([[1, 0], [1, 1]], [[3, 3], [3, 3]])


@pytest.mark.parametrize("structure", [gs.triangular, gs.symmetric])
def test_infinity_does_not_reach_the_unstored_triangle(structure):
    grad_a, _, _ = gs.matmul_backward(structure(np.eye(2)), np.full((2, 1), np.inf), None, np.ones((2, 1)))
    assert grad_a.tolist() == [[np.inf, 0], [np.inf, np.inf]]


def test_gradients_take_their_arrays_types():
    a, b, c = np.ones((2, 3), np.float16), np.ones((3, 4), np.int8), np.ones(4, np.float64)
    grad_a, grad_b, grad_c = gs.matmul_backward(a, b, c, np.ones((2, 4), np.float32), out_dtype="float32")
    assert (grad_a.dtype, grad_b, grad_c.dtype) == (np.float16, None, np.float64)
    assert (grad_a == 4).all() and (grad_c == 2).all()


def test_a_gradient_of_c_is_a_new_array():
    seed = np.ones((2, 2))
    assert not np.shares_memory(gs.matmul_backward(seed, seed, seed, seed)[2], seed)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"out_dtype": "int8"}, "a result of int8 has none"),
        ({"grad_d": np.ones((2, 2))}, r"grad_d has shape \(2, 2\), not the result's \(2, 3\)"),
        ({"out": np.ones((2, 3))}, "takes no out"),
        ({"gamma": 1}, "no option 'gamma'"),
        ({"c": np.ones(5)}, "does not broadcast"),
    ],
)
def test_what_has_no_rule_is_refused(options, words):
    a, b = np.ones((2, 256), np.float32), np.ones((256, 3), np.float32)
    with pytest.raises(gs.Error, match=words):
        gs.matmul_backward(a, b, **{"c": None, "grad_d": np.ones((2, 3)), **options})


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.int8, np.complex64])
def test_sum_takes_plain_arrays_and_keeps_a_wide_total(dtype):
    total = gs.sum(np.ones((3, 1, 4096), dtype)[::-1])
    assert (type(total), total.shape, total) == (np.ndarray, (), 3 * 4096)
    assert gs.sum(np.full((2, 2), 3, dtype), lambda x: x * x) == 36
    assert gs.sum(np.ones((0, 2), dtype)) == 0
