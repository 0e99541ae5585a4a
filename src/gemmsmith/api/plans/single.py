"""`gs.explain`, `gs.plan` and `gs.tune` of every product that is not a list."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from gemmsmith.api.calls.options import Keywords, keywords
from gemmsmith.api.calls.structured import adjoint
from gemmsmith.api.plans.plan import GramPlan, Plan, RaggedPlan
from gemmsmith.core.ragged import RaggedAxis
from gemmsmith.dispatch import explanation
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.products.arguments import Arguments
from gemmsmith.products.request import describe


class Single(NamedTuple):
    arguments: Arguments
    given: Keywords
    plan_class: Callable[[Arguments, Keywords], Any]

    def explain(self) -> Explanation:
        return explained(self.arguments)

    def plan(self) -> Any:
        return self.plan_class(self.arguments, self.given)

    def to_tune(self) -> list[Arguments]:
        return [self.arguments]


def explained(arguments: Arguments) -> Explanation:
    problem = describe(arguments.request, arguments.gpu).problem
    mode, impl = arguments.request.precision, arguments.request.impl
    if problem is None:
        return Explanation(impl or ("blas" if arguments.gpu is None else "tile"), precision=mode)
    return dataclasses.replace(explanation.explain(problem, arguments.gpu, impl), precision=mode)


def about_matmul(name: str, /, a: Any, b: Any, c: Any = None, **options: Any) -> Single:
    given = keywords(name, {"c": c, **options})
    return Single(given.gather_detached(a, b), given, Plan)


def about_gram(name: str, /, a: Any, c: Any = None, **options: Any) -> Single:
    return about_matmul(name, a, adjoint(a), c, **options)._replace(plan_class=GramPlan)


def about_ragged_matmul(name: str, /, x: Any, w: Any, ends: Any, **options: Any) -> Single:
    return _ragged(x, w, ends, "m", keywords(name, options))


def about_ragged_outer(name: str, /, x: Any, y: Any, ends: Any, **options: Any) -> Single:
    return _ragged(x, y, ends, "k", keywords(name, options))


def _ragged(x: Any, other: Any, ends: Any, axis: RaggedAxis, given: Keywords) -> Single:
    return Single(given.gather_detached(x, other, (ends, axis)), given, RaggedPlan)
