"""What holds for each of the memory-bound algorithms."""

from __future__ import annotations

import json

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.targets import TARGETS
from gemmsmith.dispatch import families
from gemmsmith.planner.algorithm import Candidate, Refusal, offer, variants
from support import products
from support.cubins import assert_clean_plan
from support.pinning import Pin, check, multiply, with_knobs
from support.planning import IdleGpu, algorithm_for, problem_of

SAMPLES = {"tiny": ((37,), 3, 5, 4), "small": ((5,), 24, 40, 72), "vector": ((2,), 2, 19, 600)}
each_kernel = pytest.mark.parametrize("kernel", SAMPLES)
on_hopper = pytest.mark.targets("sm_90a")


def offered(kernel, problem, knobs=None, target="sm_90a"):
    return offer(algorithm_for(problem, kernel), problem, IdleGpu(TARGETS[target]), knobs)


def operands(kernel, dtype, make=products.small_integers):
    rng, (batch, m, n, k) = np.random.default_rng(1), SAMPLES[kernel]
    return [make(rng, (*batch, *shape), dtype) for shape in ((m, k), (k, n), (m, n))]


@pytest.mark.sweep
@each_kernel
def test_every_generation_scales_and_adds(machine, kernel):
    check(machine, Pin(kernel), SAMPLES[kernel], "bfloat16", c="dense")


@on_hopper
@each_kernel
def test_random_values_are_within_the_bound(machine, kernel):
    a, b, c = operands(kernel, "float16", products.random_values)
    result = multiply(machine, Pin(kernel), a, b, c, alpha=0.3, beta=1.7, out_dtype="float32")
    products.assert_accurate(result, a, b, c, 0.3, 1.7)


@on_hopper
@each_kernel
def test_out_may_be_c(machine, kernel):
    a, b, c = operands(kernel, "float64")
    expected = products.reference(a, b, c)
    products.assert_exact(multiply(machine, Pin(kernel), a, b, c, out=c), expected)


@on_hopper
@each_kernel
def test_a_zero_on_the_device_drops_its_term(machine, kernel):
    a, b, c = operands(kernel, "float16")
    zero, two, pin = np.zeros((), np.float32), np.full((), 2, np.float32), Pin(kernel)
    products.assert_exact(multiply(machine, pin, a * np.nan, b, c, alpha=zero, beta=two), 2 * c)
    result = multiply(machine, pin, a, b, c * np.nan, alpha=two, beta=zero)
    products.assert_exact(result, products.reference(a, b, alpha=2))


@on_hopper
@each_kernel
def test_an_infinity_stays_in_its_row(machine, kernel):
    a, b, _ = (np.ones_like(operand) for operand in operands(kernel, "float16"))
    a[1, 0, -1] = np.inf
    expected = np.full((*a.shape[:-1], b.shape[-1]), float(a.shape[-1]))
    expected[1, 0] = np.inf
    products.assert_exact(multiply(machine, Pin(kernel), a, b), expected)


@on_hopper
@pytest.mark.parametrize("kernel", ["tiny", "vector"])
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("int32", "int32"), ("uint64", "uint64")])
def test_integers_wrap(machine, kernel, dtype, result):
    a, b, _ = operands(kernel, dtype, products.random_values)
    pin = with_knobs("vector", parts=2, groups=16, lanes=8) if kernel == "vector" else Pin("tiny")
    np.testing.assert_array_equal(multiply(machine, pin, a, b), a.astype(result) @ b.astype(result))


@pytest.mark.parametrize(
    ("kernel", "dtype", "options", "reason"),
    [
        *((kernel, "float16", {"batch_invariant": True}, "order of summation") for kernel in SAMPLES),
        *((kernel, "complex64", {}, "real|complex64") for kernel in ("small", "vector")),
    ],
)
def test_problems_are_refused_with_a_reason(kernel, dtype, options, reason):
    problem = problem_of(SAMPLES[kernel], dtype, **options)
    found = offered(kernel, problem)
    assert isinstance(found, Refusal)
    assert any(words in found.reason for words in reason.split("|"))
    assert variants(algorithm_for(problem, kernel), problem, IdleGpu()) == []


@on_hopper
@each_kernel
def test_a_negative_stride_is_refused(machine, kernel):
    a, b, c = operands(kernel, "float16")
    with pytest.raises(gs.Error, match="negative stride"):
        multiply(machine, Pin(kernel), a, b, products.laid_out(c, "reversed"))


@each_kernel
def test_damaged_knobs_are_refused(kernel):
    problem = problem_of(SAMPLES[kernel], "float16")
    knobs = json.loads(json.dumps(offered(kernel, problem).knobs))
    assert isinstance(offered(kernel, problem, knobs), Candidate)
    damaged = [{}, {**knobs, "other": 1}]
    damaged += [
        {**knobs, name: value} for name in knobs for value in (-1, 1 << 40, 1.0, True, "1", None, [1])
    ]
    for each in damaged:
        assert isinstance(offered(kernel, problem, each), Refusal), each


@each_kernel
def test_untuned_knobs_fit_whatever_it_takes(kernel):
    rng = np.random.default_rng(2)
    for _ in range(300):
        m, n, k = (
            int(2 ** rng.uniform(0, top))
            for top in {"tiny": (5, 5, 5), "small": (7, 7, 12)}.get(kernel, (3, 20, 24))
        )
        dtype = rng.choice(["float16", "float64", *(() if kernel == "small" else ("float32", "int8"))])
        dtype = rng.choice([dtype, "complex64", "complex128"]) if kernel == "tiny" else dtype
        sizes = ((int(2 ** rng.uniform(0, 9)),), *((m, n) if rng.integers(2) else (n, m)), k)
        problem = problem_of(sizes, dtype, rng.choice(["nn", "nt", "tn", "tt"]))
        assert isinstance(offered(kernel, problem), Candidate), (problem, offered(kernel, problem))


@pytest.mark.parametrize(
    ("sizes", "dtype", "order", "name"),
    [
        (((90001,), 4, 3, 2), "float32", "nt", "tiny"),
        (((50000,), 7, 9, 8), "float64", "nn", "tiny"),
        (((90001,), 8, 8, 8), "float16", "nn", "tiny"),
        (((), 3000001, 3, 3), "float32", "nn", "tiny"),
        (((), 3000001, 2, 6), "complex64", "nn", "tiny"),
        (((9001,), 12, 20, 24), "complex64", "nt", "tiny"),
        (((20000,), 32, 48, 32), "bfloat16", "nt", "small"),
        (((), 1, 11008, 4096), "float32", "nt", "vector"),
        (((), 8191, 2, 8191), "float32", "tn", "vector"),
        (((), 1, 1, 1 << 26), "float64", "nn", "vector"),
    ],
)
def test_the_estimates_pick_it(sizes, dtype, order, name):
    offers = families.offers("tile", problem_of(sizes, dtype, order), IdleGpu())
    able = (each for each in offers if isinstance(each, Candidate))
    assert min(able, key=lambda candidate: candidate.microseconds).name == name


@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        ("tiny", lambda size: ((size,), 3, 3, 3)),
        ("tiny", lambda size: ((), size + 4, 4, 4)),
        ("small", lambda size: ((size,), 17 + size % 16, 32, 32)),
        ("vector", lambda size: ((), 1, size + 3, 4096)),
    ],
)
def test_new_sizes_need_few_kernels(kernel, sizes):
    plans = (offered(kernel, problem_of(sizes(size), "float16", "nt")).plan for size in range(2, 40000, 397))
    assert len({each.key for plan in plans for each in plan.kernels()}) <= 3


@pytest.mark.parametrize(
    ("target", "kernel", "sizes", "dtype", "order"),
    [
        ("sm_100a", "tiny", ((1000,), 3, 3, 3), "float32", "nn"),
        ("sm_80", "tiny", ((1000,), 31, 30, 32), "float64", "nt"),
        ("sm_90a", "tiny", ((1000,), 31, 30, 32), "complex128", "tn"),
        ("sm_90a", "small", ((1000,), 64, 64, 64), "bfloat16", "tn"),
        ("sm_100a", "small", ((1000,), 31, 31, 63), "float16", "nt"),
        ("sm_80", "vector", ((), 4, 4096, 4096), "bfloat16", "nt"),
        ("sm_90a", "vector", ((), 7, 512, 65536), "float64", "nn"),
    ],
)
def test_cubins_are_clean(target, kernel, sizes, dtype, order):
    assert_clean_plan(offered(kernel, problem_of(sizes, dtype, order), target=target).plan, TARGETS[target])
