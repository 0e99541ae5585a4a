"""One checked product of a list. It is remembered, so that another list that holds it is quick to plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.backends.lists.member import Member, refusal
from gemmsmith.backends.protocol import Candidate, Scalar
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View
from gemmsmith.dispatch import families
from gemmsmith.products.caller import Values
from gemmsmith.products.prepared import Prepared, extra_converter
from gemmsmith.products.request import Request, describe
from gemmsmith.products.scalars import converter
from gemmsmith.runtime.gpu import Gpu

_VALUE_NAMES = ("a", "b", "c", "alpha", "beta", "out")


class Listed:
    def __init__(self, request: Request, library: Library, gpu: Gpu | None) -> None:
        self.request, self.library, self.gpu = request.without_owners(), library, gpu
        self._described = describe(self.request, gpu)
        self.result, self.problem = self._described.result, self._described.problem
        self._alone: dict[Library, Prepared] = {}

    def alone(self, library: Library) -> Prepared:
        """As an ordinary call, with a result of that library."""
        if library not in self._alone:
            self._alone[library] = Prepared(self.request, library, self.gpu)
        return self._alone[library]

    @cached_property
    def member(self) -> Member | str:
        """Its part in a shared launch, or why it can have none."""
        request, described, problem = self.request, self._described, self.problem
        if problem is None:
            return "its result is empty"
        if self.gpu is None:
            return "the CPU has no launches to save"
        if request.impl not in (None, "tile"):
            return f"impl={request.impl!r} is forced"
        for scalar, negated in (
            (request.alpha, described.alpha_negated),
            (request.beta, described.beta_negated),
        ):
            if isinstance(scalar, View):
                is_lazy = negated or scalar.negated or scalar.conjugated or self.result.conjugated
                if is_lazy or scalar.dtype is not problem.scalar_type:
                    return f"a scalar on the device must first be converted to {problem.scalar_type}"
        try:
            target = self.gpu.target
        except UnavailableError as error:
            return str(error)
        return refusal(problem, target) or Member(problem, target)

    @cached_property
    def suits_vendor(self) -> bool:
        offers = families.offers("cublas", self.problem, self.gpu) if self.problem else ()
        return any(isinstance(offer, Candidate) for offer in offers)

    @cached_property
    def arrays(self) -> list[tuple[str, int, View]]:
        """Those that it touches: each one's name, its place among the values and extras, and its view."""
        if self.problem is None:
            return []
        names, views = (*_VALUE_NAMES, *self.request.extras), self.request.views()
        if self.problem.out_is_c:
            views.pop("c", None)
        return [(name, names.index(name), view) for name, view in views.items() if 0 not in view.shape]

    @cached_property
    def feed(self) -> Callable[[Values, Sequence[Any]], list[Scalar]]:
        """From what the caller gave to what a `ListPlan` takes. It refuses a number that is out of range."""
        request, described, problem = self.request, self._described, self.problem
        if problem is None:
            return lambda values, extras: []
        alpha_of = _scalar_feed("alpha", problem, described.alpha_negated, self.result.conjugated)
        beta_of = _scalar_feed("beta", problem, described.beta_negated, self.result.conjugated)
        converters = [
            (list(request.extras).index(name), extra_converter(name, request, problem, self.gpu))
            for name in problem.extra_names
        ]

        def feed(values: Values, extras: Sequence[Any]) -> list[Scalar]:
            a, b, c, alpha, beta, out = values
            fed = [a, b, c, out, alpha_of(alpha), beta_of(beta), 0]
            return fed + [convert(extras[index]) for index, convert in converters] if converters else fed

        return feed


def _scalar_feed(name: str, problem: Problem, negated: bool, conjugated: bool) -> Callable[[Any], Scalar]:
    kind = problem.alpha if name == "alpha" else problem.beta
    if kind == "device":
        return int
    if kind != "host":
        return lambda number: int(kind == "one")
    convert = converter(name, problem.scalar_type, negated, conjugated)
    return lambda number: convert(1 if number is None else number)
