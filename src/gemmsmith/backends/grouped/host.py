"""A ragged product on the CPU, where the ends can be read: one ordinary product for each group."""

from __future__ import annotations

import functools

from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends.blas import backend as blas
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal, RunValues
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.core.view import CPU, View

NAME = "ragged"

_MOST_PLANS = 512


def candidates(problem: RaggedProblem) -> list[Offer]:
    typical = _best(problem.group(ceildiv(problem.length, problem.groups)))
    reason = f"one product for each group; for an average one, {typical.reason}"
    return [
        Candidate("blas", NAME, {}, problem.groups * typical.microseconds, reason, lambda: _Plan(problem))
    ]


def restore(problem: RaggedProblem, name: str, knobs: Knobs) -> Offer:
    if name != NAME or knobs:
        return Refusal("blas", name, f"a ragged product has only {NAME!r}, with no knobs")
    return candidates(problem)[0]


def _best(problem: Problem) -> Candidate:
    able = (offer for offer in blas.candidates(problem) if isinstance(offer, Candidate))
    return min(able, key=lambda candidate: candidate.microseconds)


class _Plan:
    """Its scratch depends on the ends, so each run finds its own."""

    scratch_bytes = 0

    def __init__(self, problem: RaggedProblem) -> None:
        self._problem = problem
        self._steps = {name: problem.steps(name) for name in problem.operands()}
        self._planned = functools.lru_cache(_MOST_PLANS)(functools.partial(_planned, problem))

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        problem = self._problem
        given = {"a": a, "b": b, "c": c, "out": out} | dict(zip(problem.extra_names, extras, strict=True))
        ends = [min(end, problem.length) for end in host_array(problem.ends_at(extras[-1])).tolist()]
        groups = [
            (group, start, *self._planned(end - start))
            for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
            if end > start or problem.axis == "k"
        ]
        _owner, scratch = host_memory(max((plan.scratch_bytes for *_, plan in groups), default=0))
        for group, start, dense, plan in groups:
            moved = {name: given[name] + group * x + start * y for name, (x, y) in self._steps.items()}
            at = given | moved
            operands, own = (at["a"], at["b"], at["c"], at["out"]), tuple(map(at.get, dense.extra_names))
            plan.run((*operands, alpha if dense.k else 1, beta, scratch, stream, own))
        if problem.axis == "m" and ends[-1] < problem.m:
            rest = View(out, (problem.m, problem.n), problem.out.strides[1:], problem.out.dtype, CPU)
            host_array(rest)[ends[-1] :] = 0


def _planned(problem: RaggedProblem, size: int) -> tuple[Problem, Plan]:
    group = problem.group(size)
    return group, _best(group).build()
