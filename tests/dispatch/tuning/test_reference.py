"""The tuner's judge must pass every right result and see one wrong element."""

from dataclasses import replace

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import reference
from gemmsmith.dispatch.tuning.reference import Reference
from gemmsmith.dispatch.tuning.trial import Entrant, Trial
from gemmsmith.planner.algorithm import Candidate


def zeros(dtype, *shape):
    return np.zeros(shape, numpy_dtype(as_dtype(dtype)))


def described(a="float32", b=None, c=None, k=37, **options):
    addend = c and zeros(c, 11)
    return gs.explain(zeros(a, 9, k), zeros(b or a, 11, k).T, addend, **options).problem


def strided():
    a, b = zeros("float32", 2, 1, 9, 14)[..., ::-1, ::2], zeros("float32", 3, 7, 251)[..., 1:12]
    out = zeros("float32", 2, 3, 11, 20)[..., 3:12].mT
    return gs.explain(a, b, out, beta=2, out=out).problem


PROBLEMS = {
    **{name: described(name) for name in ("bfloat16", "float16", "float64", "complex64", "uint8", "int16")},
    "float8": described("float8_e4m3fn", "float8_e5m2"),
    "saturated float8": described("int8", out_dtype="float8_e4m3fn"),
    "saturated int8": described("float32", alpha=2.0, out_dtype="int8"),
    "overflowing float16": described("uint8", k=4, out_dtype="float16"),
    "scaled int8": described("int8", c="float32", alpha=0.5, beta=3.0),
    "wrapped int8": described("int8", "uint8", c="int32", alpha=5, beta=3),
    "complex with c": described("complex128", c="float32", alpha=1j, beta=2),
    "no k": described(c="float16", k=0),
    "k beyond the period": described("float64", k=70001),
    "strided": strided(),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_every_cpu_candidate_passes(name):
    problem = PROBLEMS[name]
    trial = Trial(problem, None)
    offers = families.offers("blas", problem, None)
    plans = [Entrant.of(each.plan, problem, None) for each in offers if isinstance(each, Candidate)]
    assert {trial.fault_of(plan) for plan in plans} == {None}


def test_any_one_wrong_element_is_found(monkeypatch):
    monkeypatch.setattr(reference, "_ELEMENTS_AT_ONCE", 40)
    problem = strided()
    judge = Reference(problem)

    def values(name):
        operand, shape = problem.operands()[name]
        offsets = np.tensordot(operand.strides, np.indices(shape), 1)
        return judge.sequences[name].take(offsets, mode="wrap").astype(np.float64)

    exact = (values("a") @ values("b") + judge.beta * values("c")).astype(np.float32)
    assert judge.first_error(exact) is None
    for index in [(0, 0, 0, 0), (1, 2, 8, 10), (1, 0, 4, 7)]:
        for error in (1e-4, np.nan, np.inf):
            result = exact.copy()
            result[index] += error
            assert judge.first_error(result).startswith(f"element {index} is ")


@pytest.mark.parametrize(("mode", "passes"), [("bf16", True), ("tf32x3", False), ("full", False)])
def test_rounded_inputs_pass_only_in_a_mode_that_permits_them(mode, passes):
    judge = Reference(replace(described(k=1024), precision=mode))
    a, b = (
        judge.sequences[name].take(np.arange(rows * 1024), mode="wrap").reshape(rows, 1024)
        for name, rows in (("a", 9), ("b", 11))
    )
    a, b = (x.astype(numpy_dtype(as_dtype("bfloat16"))).astype(np.float32) for x in (a, b))
    assert (judge.first_error(a @ b.T) is None) == passes


def test_a_sum_kept_in_16_bits_is_found():
    problem = described("float16", k=1024)
    judge = Reference(problem)
    a = judge.sequences["a"].take(np.arange(9 * 1024), mode="wrap").reshape(9, 1, 1024)
    b = judge.sequences["b"].take(np.arange(11 * 1024), mode="wrap").reshape(11, 1024)
    terms = a.astype(np.float32) * b
    assert judge.first_error(terms.sum(-1).astype(np.float16)) is None
    assert judge.first_error(terms.astype(np.float16).cumsum(-1)[..., -1]) is not None
