"""An epilogue gives what the same function gives on NumPy arrays, or is refused."""

import itertools
import operator
import random

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.formula import Formula, Step
from support.paths import on_paths

ops = gs.ops
PATHS = ("cpu", "sm_90a", "card-tile", "card-cublas")
FLOATS = [0.0, -0.0, 1, -1, 3, -3, 0.1, -2.5, 1e9, -1e9, 2**24, 1e-40, 3e38, np.inf, -np.inf, np.nan]
INTEGERS = [0, 1, -1, 2, 3, -7, 2**24, 2**24 + 1, -(2**31), 2**53, 2**53 + 1, 2**63 - 1]


def applied(path, function, *arrays, dtype="float32"):
    """`function` of these arrays, as the epilogue of a product that it ignores."""
    one = np.ones((1, 1), dtype)
    columns = tuple(x[:, None] if isinstance(x, np.ndarray) else x for x in arrays)
    rows = np.ones((len(arrays[0]), 1), dtype)
    return path.matmul(rows, one, epilogue=lambda _, *xs: function(*xs), epilogue_args=columns)[:, 0]


def assert_same(path, functions, *arrays, dtype="float32"):
    """To the bit, but for NaN's. One kernel serves all the functions."""
    with np.errstate(all="ignore"):
        expected = np.concatenate([np.asarray(f(*arrays)).astype(dtype) for f in functions])

    def chosen(which, *values):
        result = 0.0
        for number, function in enumerate(functions):
            result = ops.where(which == number, function(*values), result)
        return result

    which = np.arange(len(functions), dtype=dtype).repeat(len(arrays[0]))
    found = applied(path, chosen, which, *(np.tile(x, len(functions)) for x in arrays), dtype=dtype)
    wrong = ~((found == expected) & (np.signbit(found) == np.signbit(expected)))
    wrong &= ~(np.isnan(found) & np.isnan(expected))
    cases = [divmod(int(place), len(arrays[0])) + (place,) for place in np.flatnonzero(wrong)[:5]]  # noqa: RUF005
    assert not [(f, [x[i] for x in arrays], found[place], expected[place]) for f, i, place in cases]


def pairs(values, dtype):
    return tuple(np.array(list(itertools.product(values, repeat=2)), dtype).T)


COMPARISONS = [getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")]
ARITHMETIC = [getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod")]
BITWISE = [operator.and_, operator.or_, operator.xor]


@on_paths(*PATHS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_floats(path, dtype):
    others = [
        lambda x, y: x / y,
        lambda x, y: x % 3,
        lambda x, y: 7 // y,
        lambda x, y: divmod(x, -0.1)[0],
        lambda x, y: x**0.5,
        lambda x, y: x**2,
        lambda x, y: x**-1,
        lambda x, y: -abs(x),
        lambda x, y: ops.floor(x) * ops.ceil(y),
        lambda x, y: ops.where(x, y, 5),
        # Which of two zeros is the greater depends on the processor.
        lambda x, y: ops.maximum(x, y) + 0.0,
        lambda x, y: ops.minimum(x, y) + 0.0,
    ]
    assert_same(path, ARITHMETIC + COMPARISONS + others, *pairs(FLOATS, dtype), dtype=dtype)


@on_paths(*PATHS)
def test_integer_arguments_are_not_rounded(path):
    others = [
        lambda i, j: i % 3,
        lambda i, j: i // 0,
        lambda i, j: i & 1,
        lambda i, j: i == 2**53 + 1,
        lambda i, j: i == 2.0**24,
        lambda i, j: -i + abs(j),
        lambda i, j: i**3 % 1000,
        lambda i, j: (ops.maximum(i, j) - ops.minimum(i, 5)) % 10,
        lambda i, j: ops.where(j, i, 7) & 15,
        lambda i, j: (i > 0) & j,
    ]
    assert_same(path, ARITHMETIC + COMPARISONS + BITWISE + others, *pairs(INTEGERS, np.int64))


@on_paths(*PATHS)
def test_masks(path):
    others = [
        lambda p, q: ~p,
        lambda p, q: p + q + True,
        lambda p, q: p * 1 + q,
        lambda p, q: (p * q) + (p | q),
        lambda p, q: ops.where(p, q, True) + q,
        lambda p, q: (p * 2 + q) & 2,
        lambda p, q: p * -3,
        lambda p, q: p**2 + q**2,
        lambda p, q: (p * (2**24 + 1) + q) % 2,
    ]
    functions = [operator.add, operator.mul, operator.floordiv, operator.mod, ops.maximum, *others]
    assert_same(path, functions + COMPARISONS + BITWISE, *pairs([False, True], bool))


def random_function(rng, depth, kind):
    """A function of floats x and y, integers i and j and a mask p, each step of which has one right value."""
    if depth == 0:
        leaves = {"float": "x y x y 0.5 -3.0", "int": "i j i j 3 -2", "bool": "p (x>y) (i<j)"}[kind]
        return f"({rng.choice(leaves.split())})"
    forms = {
        "float": "F+F|F-F|F*F|F/x|x%F|F//y|F%3|-F|abs(F)|F*B|ops.floor(F)|ops.where(B,F,x)",
        "int": "I+I|I-I|I*I|I%j|i//I|I&I|I^I|-I|abs(I)|B*I|I+B|ops.maximum(I,I)|ops.where(B,I,I)",
        "bool": "B+B|B*B|B&B|B^B|~B|x<F|F>=y|F!=x|i==I|I<=j|ops.isnan(F+x)",
    }[kind].split("|")
    kinds = {"F": "float", "I": "int", "B": "bool"}
    text = "".join(random_function(rng, depth - 1, kinds[c]) if c in kinds else c for c in rng.choice(forms))
    # An array of the same kind in each part keeps NumPy from widening a constant to float64.
    return f"(({text}){rng.choice(['+x', '*y'])})" if kind == "float" else f"({text})"


@on_paths(*PATHS)
@pytest.mark.parametrize("seed", range(2))
def test_random_functions(path, seed):
    rng, picks = random.Random(seed), np.random.default_rng(seed)
    arrays = [picks.choice(np.float64(FLOATS), 64) for _ in "xy"] + [picks.choice(INTEGERS, 64) for _ in "ij"]
    mask = picks.random(64) < 0.5
    for _ in range(25 if path.name == "cpu" else 1):
        texts = [random_function(rng, 3, kind) for kind in ("float", "int", "bool") * 2]
        functions = [eval(f"lambda x, y, i, j, p: {text} * p**0") for text in texts]
        assert_same(path, functions, *arrays, mask, dtype="float64")


@on_paths(*PATHS)
def test_complex_quotients_and_exponentials_at_the_edges(path):
    values = [0, 1, -2j, 3 + 4j, 1e30 + 2e30j, 1e-30j, complex(np.inf, 1)]
    x, y = pairs(values, np.complex64)
    z = np.complex64([100, 89 + 1.2j, complex(-np.inf, np.inf), np.inf, 1j])
    with np.errstate(all="ignore"):
        cases = [(operator.truediv, (x, y), x / y), (ops.exp, (z,), np.exp(z))]
    for function, arrays, expected in cases:
        found = applied(path, function, *arrays, dtype="complex64")
        np.testing.assert_allclose(found.view(np.float32), expected.view(np.float32), rtol=1e-6)


@on_paths("cpu", "sm_90a", "card-tile")
def test_a_complex_product_takes_integer_arithmetic(path):
    found = applied(path, lambda i, n: (i + n) % 5 * 1j, np.int32([2**30 + 1, 7]), 2, dtype="complex64")
    assert found.tolist() == [2j, 4j]


@on_paths("cpu", "sm_80", "sm_90a", "fake-cublas", "card-tile", "card-cublas")
def test_a_sum_of_8_bit_integers_reaches_a_remainder_unrounded(path):
    a, b = np.full((16, 1056), 127, np.int8), np.full((16, 1056), 127, np.int8)
    a[:, 0], b[:, 0] = np.arange(16), 1

    def function(x):
        return x % 3 + 10 * (x == 1055 * 127**2 + 2)

    found = path.matmul(a, b.T, epilogue=function)
    assert found.dtype == np.float32 and (found == function(a.astype(int) @ b.T)).all()


@on_paths("cpu", "sm_90a", "card-tile")
def test_a_remainder_of_a_sum_that_float64_cannot_hold_is_nan(path):
    found = path.matmul(np.int64([[2**53 - 1], [2**53 + 1]]), np.int64([[1]]), epilogue=lambda x: x % 10)
    np.testing.assert_array_equal(found, [[1], [np.nan]])


def adds_to_an_alias(x, *_):
    y = x
    y += 1
    return x * y


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x, y: x & 1, 1, "to the sum or to a float"),
        (lambda x, y: (x > 0) | y, np.ones(1), "to the sum or to a float"),
        (lambda x, y: ~x, 1, "`~` to a number"),
        (lambda x, y: x * ~y, np.uint8([1]), "`~` to a number"),
        (lambda x, y: (x > 0) * np.arange(3), 1, "epilogue_args"),
        (lambda x, y: x >> 1, 1, "shifts bits"),
        (lambda x, y: x * (y > 1), np.uint64([1]), "as int64"),
        (lambda x, y: x * (y % 2), 2**24 + 1, "would be rounded to float32"),
        (adds_to_an_alias, 1, "changed in place"),
    ],
)
def test_what_would_differ_is_refused(function, argument, message):
    a, out = np.ones((1, 1), np.float32), np.full((1, 1), np.nan, np.float32)
    with pytest.raises(gs.Error, match=message):
        gs.matmul(a, a, epilogue=function, epilogue_args=(argument,), out=out)
    assert np.isnan(out).all()


def test_work_in_place_that_no_other_name_sees_is_taken():
    def function(x, n, mask):
        m = n
        m += 1
        x *= m * n
        x **= 2
        return x * ~mask

    found = gs.matmul(np.ones((2, 1)), np.ones(1), epilogue=function, epilogue_args=(2, [True, False]))
    assert found.tolist() == [0, 36]


def test_a_stored_formula_keeps_its_meaning():
    steps = (Step("constant", (), "1.0"), Step("and", (0, 1)), Step("lt", (1, 0)), Step("add", (2, 3)))
    assert gs.matmul(np.float32([[2]]), np.float32([[1]]), epilogue=Formula(1, steps, 4)) == 2


def _layer(x, divisor, ids, mask):
    return (x % divisor) * (ids % 2) * (mask + mask) + x // divisor


X, DIVISOR = np.float32([[1e9], [-7.5], [4]]), np.float32([[3], [2], [3]])
IDS, MASK = np.int32([[2**24 + 1], [3], [2]]), np.ones((3, 1), bool)
SLOPES = IDS % 2, -(X // DIVISOR) * (IDS % 2)


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorchs_gradients(compiled):
    torch = pytest.importorskip("torch")
    x, divisor = (torch.tensor(each, requires_grad=True) for each in (X, DIVISOR))

    def call(x, *arguments):
        return gs.matmul(x, torch.ones(1, 1), epilogue=_layer, epilogue_args=arguments)

    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    y = call(x, divisor, torch.tensor(IDS), torch.tensor(MASK))
    y.sum().backward()
    np.testing.assert_allclose(y.detach(), _layer(X, DIVISOR, IDS, MASK), rtol=1e-7)
    np.testing.assert_array_equal([x.grad.numpy(), divisor.grad.numpy()], SLOPES)


def test_numbers_that_pytorchs_compiler_makes_symbolic():
    torch = pytest.importorskip("torch")

    @torch.compile(fullgraph=True, backend="eager", dynamic=True)
    def call(x, ids, n, weight):
        def function(x, ids, n, weight):
            return x * (ids % n) + (x > weight) * n * weight

        return gs.matmul(x, x[0], epilogue=function, epilogue_args=(ids, n, weight))

    found = [call(torch.ones(2, 1), torch.tensor([5, 7]), n, 0.5).tolist() for n in (3, 4)]
    assert found == [[3.5, 2.5], [3, 5]]


def test_jaxs_gradients():
    jax = pytest.importorskip("jax")

    def loss(x, *arguments):
        return gs.matmul(x, jax.numpy.ones((1, 1)), epilogue=_layer, epilogue_args=arguments).sum()

    np.testing.assert_array_equal(jax.jit(jax.grad(loss, (0, 1)))(X, DIVISOR, IDS, MASK), SLOPES)
