"""What holds for each of the streaming implementations."""

from __future__ import annotations

import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.backends.tile import backend, small, tiny, vector
from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU
from gemmsmith.planner.algorithm import Candidate, Refusal
from support import products
from support.cubins import assert_clean_build
from support.streaming import check, multiply, problem_of, with_knobs

SAMPLES = {tiny: ((37,), 3, 5, 4), small: ((5,), 24, 40, 72), vector: ((2,), 2, 19, 600)}
each_implementation = pytest.mark.parametrize("implementation", SAMPLES, ids=lambda module: module.NAME)
on_hopper = pytest.mark.targets("sm_90a")


def card(target="sm_90a"):
    """Enough of a GPU to plan for. It builds each kernel that it is asked to load, and runs none."""

    def load(key, build):
        gpu.keys.add(key)
        if gpu.builds:
            assert_clean_build(build())
        return mock.Mock()

    gpu = SimpleNamespace(name="H100", target=TARGETS[target], multiprocessors=132, device=CPU, load=load)
    gpu.keys, gpu.builds = set(), True
    return gpu


def operands(implementation, dtype, make=products.small_integers):
    rng, (batch, m, n, k) = np.random.default_rng(1), SAMPLES[implementation]
    return [make(rng, (*batch, *shape), dtype) for shape in ((m, k), (k, n), (m, n))]


@each_implementation
def test_every_generation_scales_and_adds(machine, implementation):
    check(machine, implementation.candidate, SAMPLES[implementation], "bfloat16", c="dense")


@on_hopper
@each_implementation
def test_random_values_are_within_the_bound(machine, implementation):
    a, b, c = operands(implementation, "float16", products.random_values)
    result = multiply(machine, implementation.candidate, a, b, c, alpha=0.3, beta=1.7, out_dtype="float32")
    products.assert_accurate(result, a, b, c, 0.3, 1.7)


@on_hopper
@each_implementation
def test_out_may_be_c(machine, implementation):
    a, b, c = operands(implementation, "float64")
    expected = products.reference(a, b, c)
    products.assert_exact(multiply(machine, implementation.candidate, a, b, c, out=c), expected)


@on_hopper
@each_implementation
def test_a_zero_on_the_device_drops_its_term(machine, implementation):
    a, b, c = operands(implementation, "float16")
    zero, two, offering = np.zeros((), np.float32), np.full((), 2, np.float32), implementation.candidate
    products.assert_exact(multiply(machine, offering, a * np.nan, b, c, alpha=zero, beta=two), 2 * c)
    result = multiply(machine, offering, a, b, c * np.nan, alpha=two, beta=zero)
    products.assert_exact(result, products.reference(a, b, alpha=2))


@on_hopper
@each_implementation
def test_an_infinity_stays_in_its_row(machine, implementation):
    a, b, _ = (np.ones_like(operand) for operand in operands(implementation, "float16"))
    a[1, 0, -1] = np.inf
    expected = np.full((*a.shape[:-1], b.shape[-1]), float(a.shape[-1]))
    expected[1, 0] = np.inf
    products.assert_exact(multiply(machine, implementation.candidate, a, b), expected)


@on_hopper
@pytest.mark.parametrize("implementation", [tiny, vector], ids=lambda module: module.NAME)
@pytest.mark.parametrize(("dtype", "result"), [("int8", "int32"), ("int32", "int32"), ("uint64", "uint64")])
def test_integers_wrap(machine, implementation, dtype, result):
    a, b, _ = operands(implementation, dtype, products.random_values)
    offering = with_knobs(vector, parts=2, groups=16, lanes=8) if implementation is vector else tiny.candidate
    np.testing.assert_array_equal(multiply(machine, offering, a, b), a.astype(result) @ b.astype(result))


@each_implementation
@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [("float16", {"batch_invariant": True}, "order of summation"), ("complex64", {}, "real|complex64")],
)
def test_problems_are_refused_with_a_reason(implementation, dtype, options, reason):
    problem = problem_of(SAMPLES[implementation], dtype, **options)
    offer = implementation.candidate(problem, card())
    assert isinstance(offer, Refusal)
    assert any(words in offer.reason for words in reason.split("|"))
    assert implementation.variants(problem, card()) == []


@on_hopper
@each_implementation
def test_a_negative_stride_is_refused(machine, implementation):
    a, b, c = operands(implementation, "float16")
    with pytest.raises(gs.Error, match="negative stride"):
        multiply(machine, implementation.candidate, a, b, products.laid_out(c, "reversed"))


@each_implementation
def test_damaged_knobs_are_refused(implementation):
    problem, gpu = problem_of(SAMPLES[implementation], "float16"), card()
    knobs = json.loads(json.dumps(implementation.candidate(problem, gpu).knobs))
    assert isinstance(implementation.restore(problem, gpu, knobs), Candidate)
    damaged = [{}, {**knobs, "other": 1}]
    damaged += [
        {**knobs, name: value} for name in knobs for value in (-1, 1 << 40, 1.0, True, "1", None, [1])
    ]
    for each in damaged:
        assert isinstance(implementation.restore(problem, gpu, each), Refusal), each


@each_implementation
def test_untuned_knobs_fit_whatever_it_takes(implementation):
    rng, gpu = np.random.default_rng(2), card()
    for _ in range(300):
        m, n, k = (
            int(2 ** rng.uniform(0, top))
            for top in {tiny: (5, 5, 5), small: (7, 7, 12)}.get(implementation, (3, 20, 24))
        )
        dtype = rng.choice(["float16", "float64", *(() if implementation is small else ("float32", "int8"))])
        sizes = ((int(2 ** rng.uniform(0, 9)),), *((m, n) if rng.integers(2) else (n, m)), k)
        problem = problem_of(sizes, dtype, rng.choice(["nn", "nt", "tn", "tt"]))
        assert isinstance(offer := implementation.candidate(problem, gpu), Candidate), (problem, offer)


@pytest.mark.parametrize(
    ("sizes", "dtype", "order", "name"),
    [
        (((90001,), 4, 3, 2), "float32", "nt", "tiny"),
        (((50000,), 7, 9, 8), "float64", "nn", "tiny"),
        (((90001,), 8, 8, 8), "float16", "nn", "tiny"),
        (((), 3000001, 3, 3), "float32", "nn", "tiny"),
        (((20000,), 32, 48, 32), "bfloat16", "nt", "small"),
        (((), 1, 11008, 4096), "float32", "nt", "vector"),
        (((), 8191, 2, 8191), "float32", "tn", "vector"),
        (((), 1, 1, 1 << 26), "float64", "nn", "vector"),
    ],
)
def test_the_estimates_pick_it(sizes, dtype, order, name):
    offers = backend.candidates(problem_of(sizes, dtype, order), card())
    able = (offer for offer in offers if isinstance(offer, Candidate))
    assert min(able, key=lambda candidate: candidate.microseconds).name == name


@pytest.mark.parametrize(
    ("implementation", "sizes"),
    [
        (tiny, lambda size: ((size,), 3, 3, 3)),
        (tiny, lambda size: ((), size + 4, 4, 4)),
        (small, lambda size: ((size,), 17 + size % 16, 32, 32)),
        (vector, lambda size: ((), 1, size + 3, 4096)),
    ],
)
def test_new_sizes_need_few_kernels(implementation, sizes):
    gpu = card()
    gpu.builds = False
    for size in range(2, 40000, 397):
        implementation.candidate(problem_of(sizes(size), "float16", "nt"), gpu).build()
    assert len(gpu.keys) <= 3


@pytest.mark.parametrize(
    ("target", "implementation", "sizes", "dtype", "order"),
    [
        ("sm_100a", tiny, ((1000,), 3, 3, 3), "float32", "nn"),
        ("sm_80", tiny, ((1000,), 31, 30, 32), "float64", "nt"),
        ("sm_90a", small, ((1000,), 64, 64, 64), "bfloat16", "tn"),
        ("sm_100a", small, ((1000,), 31, 31, 63), "float16", "nt"),
        ("sm_80", vector, ((), 4, 4096, 4096), "bfloat16", "nt"),
        ("sm_90a", vector, ((), 7, 512, 65536), "float64", "nn"),
    ],
)
def test_cubins_are_clean(target, implementation, sizes, dtype, order):
    gpu = card(target)
    implementation.candidate(problem_of(sizes, dtype, order), gpu).build()
    assert gpu.keys
