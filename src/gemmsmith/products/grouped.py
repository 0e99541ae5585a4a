"""A list of requests, made ready to run on the addresses of any arrays that look the same."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_of
from gemmsmith.backends.lists.plan import ListPlan
from gemmsmith.backends.protocol import Scalar
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View, dense_strides
from gemmsmith.products.caller import Values
from gemmsmith.products.overlap import overlap
from gemmsmith.products.prepared import Prepared, assignment, extra_converter
from gemmsmith.products.request import Description, Request, describe
from gemmsmith.products.scalars import converter
from gemmsmith.products.sharing import share
from gemmsmith.runtime.gpu import Gpu

# One product's addresses and numbers, and those of its extras.
Given = tuple[Values, Sequence[Any]]

_VALUE_NAMES = ("a", "b", "c", "alpha", "beta", "out")


@contextmanager
def naming(index: int) -> Iterator[None]:
    """Says in a refusal which product it is about."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"product {index}: {error}") from None


def describe_all(requests: Sequence[Request], gpu: Gpu | None) -> list[Description]:
    descriptions, home = [], requests[0].a.device
    for index, request in enumerate(requests):
        with naming(index):
            if request.a.device != home:
                raise ArgumentError(f"it is on {request.a.device}, but the first is on {home}")
            descriptions.append(describe(request, gpu))
    return descriptions


class PreparedList:
    """It acts as if all inputs were read before any result is written.

    All products have an `out`, or none.
    """

    def __init__(self, requests: Sequence[Request], library: Library, gpu: Gpu | None) -> None:
        self._requests = requests = [request.without_owners() for request in requests]
        self.library, self.gpu, self.device = library, gpu, requests[0].a.device
        self._descriptions = describe_all(requests, gpu)
        self.results = [described.result for described in self._descriptions]
        launches, alone = share(requests, self._descriptions, gpu)
        self._launches = [(members, ListPlan(recipe)) for members, recipe in launches]
        self._alone: dict[int, Prepared] = {}
        for index in alone:
            with naming(index):
                self._alone[index] = Prepared(requests[index], library, gpu)
        self._feeds = [_feed(*pair, gpu) for pair in zip(requests, self._descriptions, strict=True)]
        self._has_outs = requests[0].out is not None
        self._uses = list(self._memory_uses()) if self._has_outs else []
        # The last addresses that were examined, and whether a result overlapped an input there.
        self._examined: tuple[list[int], bool] = [], False

    def run(self, given: Sequence[Given], stream: int | None) -> list[Any]:
        """Gives the new results, or a None for each `out`."""
        # This also refuses a number that is out of range, before anything is written.
        values = [feed(*each) for feed, each in zip(self._feeds, given, strict=True)]
        if self._has_outs and self._has_hazard(given):
            self._run_apart(given, stream)
            return [None] * len(given)
        results: list[Any] = [None] * len(given)
        for members, plan in self._launches:
            for index in () if self._has_outs else members:
                results[index], values[index][3] = self._empty(self.results[index], stream)
            plan.run([values[index] for index in members], self._handle(stream))
        for index, prepared in self._alone.items():
            results[index] = prepared.run(*given[index][0], stream, given[index][1])
        return results

    def _handle(self, stream: int | None) -> int:
        if stream is not None:
            return stream
        return self.library.current_stream(self.device) if self.device.kind == "cuda" else 0

    def _empty(self, like: View, stream: int | None) -> tuple[Any, int]:
        return self.library.empty(like.shape, like.dtype, self.device, stream)

    def _memory_uses(self) -> Iterator[tuple[int, str, int, View]]:
        """Each array with its product, its name, and its place among that product's values and extras."""
        for index, (request, described) in enumerate(zip(self._requests, self._descriptions, strict=True)):
            for name, view in request.views().items() if described.problem else ():
                if 0 not in view.shape and not (
                    name == "c" and described.problem and described.problem.out_is_c
                ):
                    yield index, name, (*_VALUE_NAMES, *request.extras).index(name), view

    def _has_hazard(self, given: Sequence[Given]) -> bool:
        flat = [(*values, *extras) for values, extras in given]
        addresses = [flat[index][place] for index, _, place, _ in self._uses]
        known, verdict = self._examined
        if addresses != known:
            pairs = zip(self._uses, addresses, strict=True)
            verdict = _overwrites([(i, name, view._replace(address=at)) for (i, name, _, view), at in pairs])
            self._examined = addresses, verdict
        return verdict

    @cached_property
    def _apart(self) -> tuple[PreparedList, list[Prepared]]:
        """The products into new arrays, and the copies from there to each `out`."""
        requests, copies = [], []
        for request, result in zip(self._requests, self.results, strict=True):
            requests.append(request._replace(out=None, out_dtype=result.dtype))
            new = View(0, result.shape, dense_strides(result.shape), result.dtype, self.device)
            assert request.out is not None
            copies.append(assignment(new, request.out, self.library, self.gpu, request.impl))
        return PreparedList(requests, self.library, self.gpu), copies

    def _run_apart(self, given: Sequence[Given], stream: int | None) -> None:
        products, copies = self._apart
        for result, copy, (values, _) in zip(products.run(given, stream), copies, given, strict=True):
            copy.run(0, 0, library_of(result).probe(result)[1], 1, 1, values[-1], stream)


def _overwrites(arrays: list[tuple[int, str, View]]) -> bool:
    """Whether a result overlaps an input. Raises if two results overlap."""
    spans = sorted(
        (view.address + view.span[0], view.address + view.span[1], place)
        for place, (_, _, view) in enumerate(arrays)
    )
    found = False
    for number, (_, end, place) in enumerate(spans):
        index, name, view = arrays[place]
        for *_, later in spans[number + 1 : bisect.bisect_left(spans, (end,))]:
            other_index, other_name, other = arrays[later]
            if "out" in (name, other_name) and overlap(view, other):
                if name == other_name:
                    raise ArgumentError(
                        f"out[{min(index, other_index)}] overlaps out[{max(index, other_index)}]"
                    )
                found = True
    return found


def _feed(request: Request, described: Description, gpu: Gpu | None) -> Callable[..., list[Scalar]]:
    """From what the caller gave to what a `ListPlan` takes."""
    problem = described.problem
    if problem is None:
        return lambda values, extras: []
    alpha_of = _scalar_feed("alpha", problem, described.alpha_negated, described.result.conjugated)
    beta_of = _scalar_feed("beta", problem, described.beta_negated, described.result.conjugated)
    converters = [
        (list(request.extras).index(name), extra_converter(name, request, problem, gpu))
        for name in problem.extra_names
    ]

    def feed(values: Values, extras: Sequence[Any]) -> list[Scalar]:
        a, b, c, alpha, beta, out = values
        return [
            a,
            b,
            c,
            out,
            alpha_of(alpha),
            beta_of(beta),
            0,
            *(convert(extras[i]) for i, convert in converters),
        ]

    return feed


def _scalar_feed(name: str, problem: Problem, negated: bool, conjugated: bool) -> Callable[[Any], Scalar]:
    kind = problem.alpha if name == "alpha" else problem.beta
    if kind == "device":
        return int
    if kind != "host":
        return lambda number: int(kind == "one")
    convert = converter(name, problem.scalar_type, negated, conjugated)
    return lambda number: convert(1 if number is None else number)
