"""`gs.plan`, `gs.explain` and `gs.tune` of `gs.grouped_matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.api.calls.lists import ListCaller, Member, gather_all, members_of
from gemmsmith.api.plans.fixed import Outline, Place
from gemmsmith.api.plans.single import explained
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.products.arguments import Arguments
from gemmsmith.products.grouped import listed, naming
from gemmsmith.products.sharing import share
from gemmsmith.runtime.gpu import setting, using


class GroupedPlan:
    """Call it like `grouped_matmul`, on lists of the same shapes and types. It takes what a `Plan` takes."""

    def __init__(
        self, members: Sequence[Member], gathered: Sequence[Arguments], options: dict[str, Any]
    ) -> None:
        self._fixed = {name: options[name] for name in options.keys() & _FIXED_OPTIONS}
        self._defaults = {name: x for name, x in options.items() if _is_kept(name, x)}
        self._place = Place(setting(), options.get("stream"))
        # A product's place decides its shapes and the type of its result, so none is reused elsewhere.
        self._caller = ListCaller(capacity=64, gather=self._gather, recombines=False)
        products = (
            self._caller.prepare(gathered, (members[0][2].options, None))[0].products if members else []
        )
        self._outlines = [Outline(product.request, product.result) for product in products]

    def __call__(
        self, a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **anew: Any
    ) -> list[Any]:
        for name in sorted(anew.keys() & _FIXED_OPTIONS):
            raise ArgumentTypeError(f"{name} is fixed when a plan is made")
        given = {"stream": self._place.stream} | {
            name: value for name, value in anew.items() if value is not None
        }
        members = members_of(a_list, b_list, c_list, self._defaults | given | self._fixed)
        if len(members) != len(self._outlines):
            raise ArgumentError(
                f"this plan has {len(self._outlines)} products, but here there are {len(members)}"
            )
        return self._caller.call(members, None)

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {len(self._outlines)} grouped products>"

    def _gather(self, members: Sequence[Member]) -> list[Arguments]:
        with using(self._place.setting):
            gathered = gather_all(members)
        for index, (arguments, outline) in enumerate(zip(gathered, self._outlines, strict=True)):
            with naming(index):
                outline.check(arguments.request)
            request = arguments.request._replace(out_dtype=outline.result.dtype)
            gathered[index] = arguments._replace(request=request)
        return gathered


_FIXED_OPTIONS = {"epilogue", "out_dtype", "precision", "batch_invariant", "impl"}


def _is_kept(name: str, value: Any) -> bool:
    """A plan keeps its scalars, but no matrix."""

    def is_numbers(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_numbers, value))
        return value is None or isinstance(value, int | float | complex | np.number)

    return name in ("alpha", "beta") or (name != "stream" and is_numbers(value))


@dataclass(frozen=True, repr=False)
class GroupedExplanation(Explanation):
    """`impl` is "tile" if any products share a launch, and otherwise that of the first."""

    # The products of each shared launch, by their places in the list, and how it works.
    launches: tuple[tuple[tuple[int, ...], str], ...] = ()
    # Each of the others, why it runs on its own, and how.
    alone: tuple[tuple[int, str, Explanation], ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"product{'s' * (len(places) > 1)} {', '.join(map(str, places))}: one launch, {how}"
            for places, how in self.launches
        ]
        for index, reason, explanation in self.alone:
            lines += [f"product {index}: on its own, since {reason}"]
            lines += [f"  {line}" for line in str(explanation).splitlines()]
        return "\n".join(lines) or "the list is empty, so nothing runs"


class Grouped(NamedTuple):
    members: list[Member]
    gathered: list[Arguments]
    options: dict[str, Any]

    def explain(self) -> Explanation:
        if not self.members:
            return GroupedExplanation("blas")
        launches, alone = share(listed(self.gathered))
        others = tuple((index, reason, explained(self.gathered[index])) for index, reason in alone.items())
        return GroupedExplanation(
            "tile" if launches else others[0][2].impl,
            precision=self.gathered[0].request.precision,
            launches=tuple((tuple(places), str(recipe)) for places, recipe in launches),
            alone=others,
        )

    def plan(self) -> GroupedPlan:
        return GroupedPlan(*self)

    def to_tune(self) -> list[Arguments]:
        """One of each kind among the products that run on their own."""
        if not self.members:
            return []
        products = listed(self.gathered)
        return list(
            {products[index].problem: self.gathered[index] for index in share(products).alone}.values()
        )


def about_grouped(name: str, /, a_list: Any, b_list: Any, c_list: Any = None, **options: Any) -> Grouped:
    members, gathered = members_of(a_list, b_list, c_list, options), []
    for index, (a, b, given) in enumerate(members):
        with naming(index):
            gathered.append(given.gather_detached(a, b))
    return Grouped(members, gathered, options)
