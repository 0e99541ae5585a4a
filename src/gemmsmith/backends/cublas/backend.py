"""What cuBLAS offers for a problem, and its plans."""

from __future__ import annotations

import functools

from gemmsmith.backends.cublas import costs, library
from gemmsmith.backends.cublas.gemm import Gemm, arithmetic, call_count, routine_name
from gemmsmith.backends.cublas.recipe import Recipe, make_recipe, obstacle
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal, RunValues
from gemmsmith.backends.relayout import whole_finish
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

NAME = "gemm"


def candidates(problem: Problem, gpu: Gpu) -> list[Offer]:
    try:
        session = library.session_for(gpu)
    except UnavailableError as error:
        return [Refusal("cublas", NAME, str(error))]
    if problem.k == 0:
        step = whole_finish(problem, None)
        reason = "there is nothing to multiply, so one pass writes out"
        return [Candidate("cublas", NAME, {}, step.microseconds(gpu), reason, lambda: step.build(gpu))]
    if why_not := obstacle(problem):
        return [Refusal("cublas", NAME, why_not)]
    recipe = make_recipe(problem)
    estimate = costs.microseconds(recipe, gpu)
    build = functools.partial(_Plan, recipe, gpu, session)
    return [Candidate("cublas", NAME, {}, estimate, _describe(recipe), build, arithmetic(problem))]


def restore(problem: Problem, gpu: Gpu, name: str, knobs: Knobs) -> Offer:
    if name != NAME or knobs:
        return Refusal("cublas", name, f"cuBLAS has only {NAME!r}, with no knobs")
    return candidates(problem, gpu)[0]


def _describe(recipe: Recipe) -> str:
    calls = call_count(recipe.problem)
    routine = f"{routine_name(recipe.problem)} {recipe.b.operation}{recipe.a.operation}"
    return f"{routine}{f', {calls} calls' if calls > 1 else ''}; {', '.join(recipe.copies) or 'no copies'}"


def workspace_bytes(problem: Problem, capability: int) -> int:
    """What NVIDIA advises, except for products too small to gain as much as borrowing it costs."""
    if problem.k < 512 and problem.flops < 2**30:
        return 0
    return (32 if capability >= 90 else 4) << 20


class _Plan:
    """The workspace is part of the scratch, so no two streams or graphs ever share one."""

    def __init__(self, recipe: Recipe, gpu: Gpu, session: library.Session) -> None:
        workspace = workspace_bytes(recipe.problem, session.context.capability)
        self.scratch_bytes = recipe.scratch_bytes + workspace
        self._recipe, self._has_workspace = recipe, workspace > 0
        self._gemm = Gemm(recipe, session, workspace)
        self._pack_a, self._pack_b, self._preload, self._finish = (
            step and step.build(gpu) for step in (recipe.pack_a, recipe.pack_b, recipe.preload, recipe.finish)
        )

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        recipe = self._recipe
        if recipe.exchanged:
            a, b = b, a
        if self._pack_a:
            a = _copy(self._pack_a, a, scratch + recipe.a.offset, stream)
        if self._pack_b:
            b = _copy(self._pack_b, b, scratch + recipe.b.offset, stream)
        if self._preload:
            _copy(self._preload, c, out, stream)
        workspace = scratch + recipe.scratch_bytes if self._has_workspace else 0
        if self._finish:
            sums = scratch + recipe.out.offset
            self._gemm(a, b, sums, 1, 0, workspace, stream)
            self._finish.run((sums, 0, c, out, alpha, beta, 0, stream, extras))
        else:
            self._gemm(a, b, out, alpha, beta, workspace, stream)


def _copy(relayout: Plan, source: int, target: int, stream: int) -> int:
    relayout.run((source, 0, 0, target, 1, 0, 0, stream, ()))
    return target
