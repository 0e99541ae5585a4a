"""`gs.plan`, `gs.explain` and `gs.tune` of `gs.grouped_matmul`."""

from __future__ import annotations

import contextvars
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gemmsmith.api.calls.lists import ListCaller, Member, gather_all, members_of
from gemmsmith.api.calls.matmul import explained
from gemmsmith.api.plans.plan import check_like, outline
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.dispatch.explanation import Explanation
from gemmsmith.products.arguments import Arguments
from gemmsmith.products.grouped import describe_all, naming
from gemmsmith.products.sharing import share


class GroupedPlan:
    """Call it like `grouped_matmul`, on lists of the same shapes and types. It takes what a `Plan` takes."""

    def __init__(
        self, members: Sequence[Member], gathered: Sequence[Arguments], options: dict[str, Any]
    ) -> None:
        self._requests = [arguments.request.without_owners() for arguments in gathered]
        self._fixed = {name: options[name] for name in options.keys() & _FIXED_OPTIONS}
        self._defaults = {name: x for name, x in options.items() if _is_kept(name, x)}
        self._context = contextvars.copy_context()
        self._caller = ListCaller(capacity=64, gather=self._gather)
        self._results = (
            self._caller.prepare(gathered, (members[0][2].options, None))[0].results if members else []
        )

    def __call__(
        self, a_list: Sequence[Any], b_list: Sequence[Any], c_list: Any = None, **anew: Any
    ) -> list[Any]:
        for name in sorted(anew.keys() & _FIXED_OPTIONS):
            raise ArgumentTypeError(f"{name} is fixed when a plan is made")
        given = {name: value for name, value in anew.items() if value is not None}
        members = members_of(a_list, b_list, c_list, self._defaults | given | self._fixed)
        if len(members) != len(self._requests):
            raise ArgumentError(
                f"this plan has {len(self._requests)} products, but here there are {len(members)}"
            )
        return self._caller.call(members, None)

    def __repr__(self) -> str:
        return f"<gemmsmith plan: {len(self._requests)} grouped products>"

    def _gather(self, members: Sequence[Member]) -> list[Arguments]:
        gathered = []
        for index, arguments in enumerate(self._context.copy().run(gather_all, members)):
            planned, request, result = self._requests[index], arguments.request, self._results[index]
            with naming(index):
                for name in sorted(planned.extras.keys() ^ request.extras.keys()):
                    there, here = outline(planned.extras.get(name)), outline(request.extras.get(name))
                    raise ArgumentError(f"in this plan {name} is {there}, but here it is {here}")
                check_like(planned, result, request)
            gathered.append(arguments._replace(request=request._replace(out_dtype=result.dtype)))
        return gathered


_FIXED_OPTIONS = {"epilogue", "out_dtype", "precision", "batch_invariant", "impl"}


def _is_kept(name: str, value: Any) -> bool:
    """A plan keeps its scalars and its stream, but no matrix."""

    def is_numbers(value: Any) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_numbers, value))
        return value is None or isinstance(value, int | float | complex | np.number)

    return name in ("alpha", "beta", "stream") or is_numbers(value)


@dataclass(frozen=True, repr=False)
class GroupedExplanation(Explanation):
    """`impl` is "tile" if any products share a launch, and otherwise that of the first."""

    # The products of each shared launch, by their places in the list, and how it works.
    launches: tuple[tuple[tuple[int, ...], str], ...] = ()
    # Each of the others, why it runs on its own, and how.
    alone: tuple[tuple[int, str, Explanation], ...] = ()

    def __repr__(self) -> str:
        lines = [
            f"products {', '.join(map(str, places))}: one launch, {how}" for places, how in self.launches
        ]
        for index, reason, explanation in self.alone:
            lines += [f"product {index}: on its own, since {reason}"]
            lines += [f"  {line}" for line in str(explanation).splitlines()]
        return "\n".join(lines) or "the list is empty, so nothing runs"


def about_grouped(verb: str, a_list: Any, b_list: Any, c_list: Any = None, **options: Any) -> Any:
    """`gs.explain`, `gs.plan` or `gs.tune`, as `verb` says, of `grouped_matmul`."""
    members = members_of(a_list, b_list, c_list, options)
    gathered = gather_all(members)
    if verb == "plan" or (verb == "tune" and not members):
        return GroupedPlan(members, gathered, options)
    if not members:
        return GroupedExplanation("blas")
    requests, gpu = [arguments.request for arguments in gathered], gathered[0].gpu
    descriptions = describe_all(requests, gpu)
    launches, alone = share(requests, descriptions, gpu)
    if verb == "explain":
        others = tuple((index, reason, explained(gathered[index])) for index, reason in alone.items())
        return GroupedExplanation(
            "tile" if launches else others[0][2].impl,
            precision=requests[0].precision,
            launches=tuple((tuple(places), str(recipe)) for places, recipe in launches),
            alone=others,
        )
    # The tuner is slow to import.
    from gemmsmith.api.plans.tune import measure

    for index in {descriptions[index].problem: index for index in alone}.values():
        measure(gathered[index])
    return GroupedPlan(members, gathered, options)
