"""Migrates plans that were pickled in format 1, which held the objects of that release as they were."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any, NamedTuple

from gemmsmith.api import plans
from gemmsmith.core.view import View


class Request(NamedTuple):
    a: View
    b: View
    c: View | None
    out: View | None
    alpha: Any
    beta: Any
    out_dtype: Any
    batch_invariant: bool
    impl: Any
    precision: Any
    extras: Any
    function: Any
    ragged: Any


class Outline(NamedTuple):
    request: Request
    result: View

    def product(self) -> tuple[Any, ...]:
        """As format 2 has it."""
        a, b, c, out, alpha, beta, _, batch_invariant, impl, precision, extras, function, ragged = (
            self.request
        )
        kind = {None: "matmul", "m": "ragged_matmul", "k": "ragged_outer"}[ragged]
        terms = {"a": a, "b": b, "alpha": alpha, "c": c, "beta": beta, **extras, "out": out}
        given = {name: x for name, x in terms.items() if x is not None}
        return kind, given, (precision, batch_invariant, impl), function, self.result


Place = Caller = ListCaller = SimpleNamespace


class Plan(plans.Plan):
    """Becomes today's plan as soon as it gets its state."""

    # The pickled caller refers to this method.
    _gather = None
    successor: type = plans.Plan

    def __setstate__(self, old: dict[str, Any]) -> None:
        state = self.migrated(old)
        self.__class__ = self.successor
        self.__setstate__(state)

    def migrated(self, old: dict[str, Any]) -> dict[str, Any]:
        _, batch_invariant, impl, precision = old["_options"]
        fixed = {
            "epilogue": old["_epilogue"],
            "precision": precision,
            "batch_invariant": batch_invariant,
            "impl": impl,
        }
        defaults = {**old["_numbers"], "alpha": old["_alpha"], "beta": old["_beta"]}
        return _state([old["_outline"]], fixed, defaults, old["_place"])


class RaggedPlan(Plan):
    successor = plans.RaggedPlan


class GramPlan(Plan):
    successor = plans.GramPlan

    def migrated(self, old: dict[str, Any]) -> dict[str, Any]:
        return dict(old["_plan"].__getstate__())


class GroupedPlan(Plan):
    successor = plans.GroupedPlan

    def migrated(self, old: dict[str, Any]) -> dict[str, Any]:
        return _state(old["_outlines"], old["_fixed"], old["_defaults"], old["_place"])


def _state(outlines: list[Outline], fixed: Any, defaults: Any, place: Any) -> dict[str, Any]:
    products, mode = [outline.product() for outline in outlines], place.setting and place.setting.precision
    return {
        "format": 2,
        "products": products,
        "fixed": fixed,
        "defaults": defaults,
        "mode": mode,
        "pin": None,
    }
