"""Simplified index arithmetic means what plain Python means, and what is known about it is true."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from gemmsmith.core import dtypes
from gemmsmith.ir import arith, linear
from gemmsmith.ir.evaluate import can_evaluate, evaluate, tabulate
from gemmsmith.ir.expr import Op, Var
from gemmsmith.ir.facts import facts, loop_var
from gemmsmith.ir.text import show

LANE = Var("lane", 0, 31, dtype=dtypes.int32)
WARP = Var("warp", 0, 3, dtype=dtypes.int32)
SIGNED = Var("signed", -24, 16, 8, dtype=dtypes.int32)
LONG = Var("long", -3, 6, 3, dtype=dtypes.int64)
VARIABLES = (LANE, WARP, SIGNED, LONG)
# Every combination of their values.
POINTS = dict(
    zip(
        VARIABLES,
        np.array(list(itertools.product(*(range(v.low, v.high + 1, v.multiple) for v in VARIABLES)))).T,
        strict=True,
    )
)
PLAIN = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "xor", "floordiv", "mod")},
    **{name: getattr(operator, name) for name in ("lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "min": np.minimum,
    "max": np.maximum,
    "shl": operator.lshift,
    "shr": operator.rshift,
}


def random_expression(rng, depth):
    """An expression, and its value at every point by plain arithmetic."""
    if depth == 0 or rng.random() < 0.1:
        leaf = rng.choice([*VARIABLES, LANE, rng.randint(-9, 33)])
        return arith.as_expr(leaf), POINTS[leaf] if isinstance(leaf, Var) else np.int64(leaf)
    (a, x), (b, y) = (random_expression(rng, depth - 1) for _ in "ab")
    name = rng.choice([*PLAIN, "neg", "abs", "widen", *["add", "mul", "floordiv", "mod"] * 4])
    if name in ("neg", "abs"):
        return arith.apply(name, a), -x if name == "neg" else abs(x)
    if name == "widen":
        return arith.cast(a, dtypes.int64), x
    if name in ("shl", "shr"):
        b = y = rng.randint(0, 3)
    elif name in ("mul", "floordiv", "mod", "and") and rng.random() < 0.8:
        b = y = rng.choice([1, 2, 3, 4, 6, 7, 8, 16, 31, 32, -4])
    elif name in ("floordiv", "mod", "mul"):
        b, y = arith.add(WARP, 1), POINTS[WARP] + 1
    if name in ("lt", "le", "eq", "ne"):
        return arith.select(arith.apply(name, a, b), a, 5), np.where(PLAIN[name](x, y), x, 5)
    return arith.apply(name, a, b), PLAIN[name](x, y)


@pytest.mark.parametrize("seed", range(4))
def test_simplifying_keeps_every_value(seed):
    rng = random.Random(seed)
    for _ in range(400):
        expr, expected = random_expression(rng, rng.randint(1, 4))
        low, high, multiple = facts(expr)
        assert np.all(tabulate(expr, POINTS) == expected), show(expr)
        assert low <= np.min(expected) and np.max(expected) <= high, show(expr)
        assert not np.any(expected % multiple if multiple else expected), show(expr)
        point = rng.randrange(len(POINTS[LANE]))
        constants = {var: arith.const(values[point], var.dtype) for var, values in POINTS.items()}
        folded = arith.constant(arith.substitute(expr, constants))
        assert folded == evaluate(expr, {var: values[point] for var, values in POINTS.items()}), show(expr)
        assert folded == np.broadcast_to(expected, POINTS[LANE].shape)[point], show(expr)


@pytest.mark.parametrize("name", ["int8", "uint8", "uint16", "uint32", "uint64"])
def test_evaluation_wraps_the_types_that_wrap(name):
    dtype, lanes = dtypes.named(name), np.arange(32)
    wrapped = arith.mul(arith.sub(arith.cast(LANE, dtype), 8), 20)
    expected = (lanes.astype(name) - 8) * 20
    assert tabulate(wrapped, {LANE: lanes}).tolist() == expected.tolist()
    for lane, value in enumerate(expected):
        assert evaluate(wrapped, {LANE: lane}) == value
        assert evaluate(arith.not_(arith.lt(wrapped, 64)), {LANE: lane}) == (value >= 64)
        assert evaluate(arith.cast(wrapped, dtypes.int32), {LANE: lane}) == value.astype(np.int32)


def test_evaluation_visits_a_shared_node_once():
    expr, expected = LANE, 21
    for _ in range(100):
        expr, expected = arith.xor(expr, arith.floordiv(expr, 2)), expected ^ expected // 2
    assert evaluate(expr, {LANE: 21}) == expected


def test_digits_come_apart():
    thread = arith.add(arith.mul(WARP, 32), LANE)
    assert arith.floordiv(arith.add(thread, 64), 32) == arith.add(WARP, 2)
    assert arith.mod(thread, 4) == arith.mod(LANE, 4)
    assert arith.lt(thread, 128) == arith.TRUE
    assert arith.sub(arith.add(thread, 7), thread) == arith.const(7)
    assert linear.separate(arith.add(thread, 7)) == (thread, 7)


@pytest.mark.parametrize(
    ("dtype", "a", "b", "total"),
    [(dtypes.int8, 100, 100, -56), (dtypes.uint8, 200, 100, 44), (dtypes.uint32, 2**32 - 1, 2, 1)],
)
def test_narrow_and_unsigned_integers_wrap(dtype, a, b, total):
    assert arith.constant(arith.add(arith.const(a, dtype), arith.const(b, dtype))) == total
    low, high, _ = facts(arith.add(Var("a", a - 1, a, dtype=dtype), b))
    assert low <= total <= high


def test_floats_are_never_rearranged():
    x = Var("x", dtype=dtypes.float32)
    for expr in (arith.add(x, 0.0), arith.mul(x, 0.0), arith.sub(x, x)):
        assert isinstance(expr, Op) and expr.arguments[0] is x
    assert arith.const(-0.0, dtypes.float32) != arith.const(0.0, dtypes.float32)
    assert arith.const(1e39, dtypes.float32).value == math.inf
    assert not can_evaluate(arith.lt(x, 1.0), {x})


def test_half_precision_is_computed_in_float32():
    x = Var("x", dtype=dtypes.bfloat16)
    assert show(arith.mul(x, x)) == "bfloat16((float32(x) * float32(x)))"


def test_a_division_by_zero_is_left_to_run_time():
    assert arith.constant(arith.floordiv(1, 0)) is None


def test_types_must_agree():
    with pytest.raises(TypeError, match="different types"):
        arith.add(LANE, Var("x", dtype=dtypes.float32))


def test_packing_undoes_unpacking():
    word = Var("word", dtype=dtypes.uint32)
    parts = arith.unpack(word, dtypes.int8)
    assert arith.pack(parts) is word
    assert arith.pack(parts[::-1]) is not word


@pytest.mark.parametrize("bounds", [(0, 10, 4), (6, 40, 4), (9, -4, -3), (5, 6, 1)])
def test_a_loops_variable_knows_its_values(bounds):
    low, high, multiple = facts(loop_var("i", *map(arith.const, bounds)))
    assert all(low <= value <= high and value % multiple == 0 for value in range(*bounds))
