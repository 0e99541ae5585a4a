"""A list of products, made ready to run on the addresses of any arrays that look the same."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from gemmsmith.arrays.registry import library_of
from gemmsmith.backends.lists.entry import PLACES
from gemmsmith.backends.lists.plan import ListPlan
from gemmsmith.backends.protocol import Scalar
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View, dense_strides
from gemmsmith.products.arguments import Arguments
from gemmsmith.products.caller import Values
from gemmsmith.products.listed import Listed
from gemmsmith.products.overlap import overlapping_pair
from gemmsmith.products.prepared import Prepared, assignment
from gemmsmith.products.sharing import share

# One product's addresses and numbers, and those of its extras.
Given = tuple[Values, Sequence[Any]]


@contextmanager
def naming(index: int) -> Iterator[None]:
    """Says in a refusal which product it is about."""
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"product {index}: {error}") from None


def overlapping_results(*places: int) -> ArgumentError:
    return ArgumentError(f"out[{min(places)}] overlaps out[{max(places)}]")


def listed(gathered: Sequence[Arguments]) -> list[Listed]:
    products = []
    for index, arguments in enumerate(gathered):
        with naming(index):
            products.append(Listed(arguments.request, arguments.library, arguments.gpu))
    return products


class PreparedList:
    """It acts as if all inputs were read before any result is written.

    All products have an `out`, or none. New results are of the first one's library.
    """

    def __init__(self, products: Sequence[Listed]) -> None:
        self.products, first = products, products[0]
        self.library, self.gpu, self.device = first.library, first.gpu, first.result.device
        launches, alone = share(products)
        self._launches = [(members, ListPlan(recipe)) for members, recipe in launches]
        self._alone: dict[int, Prepared] = {}
        for index in alone:
            with naming(index):
                self._alone[index] = products[index].alone(self.library)
        self._has_outs = first.request.out is not None
        self._uses = [(i, *use) for i, x in enumerate(products) for use in x.arrays] if self._has_outs else []
        # The last addresses that were examined, and whether a result overlapped an input there.
        self._examined: tuple[list[int], bool] = [], False

    def run(self, given: Sequence[Given], stream: int | None) -> list[Any]:
        """Gives the new results, or a None for each `out`."""
        values = self._fed(given)
        if self._has_outs and self._has_hazard(given):
            self._run_apart(given, stream)
            return [None] * len(given)
        results: list[Any] = [None] * len(given)
        for members, plan in self._launches:
            for index in () if self._has_outs else members:
                results[index], values[index][PLACES["out"]] = self._empty(
                    self.products[index].result, stream
                )
            plan.run([values[index] for index in members], self._handle(stream))
        for index, prepared in self._alone.items():
            results[index] = prepared.run(*given[index][0], stream, given[index][1])
        return results

    def _fed(self, given: Sequence[Given]) -> list[list[Scalar]]:
        """Also refuses a number that is out of range, before anything is written."""
        values: list[list[Scalar]] = []
        try:
            for product, each in zip(self.products, given, strict=True):
                values.append(product.feed(*each))
        except ArgumentError:
            with naming(len(values)):
                raise
        return values

    def _handle(self, stream: int | None) -> int:
        if stream is not None:
            return stream
        return self.library.current_stream(self.device) if self.device.kind == "cuda" else 0

    def _empty(self, like: View, stream: int | None) -> tuple[Any, int]:
        return self.library.empty(like.shape, like.dtype, self.device, stream)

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
        products, copies = [], []
        for request, result in ((product.request, product.result) for product in self.products):
            products.append(
                Listed(request._replace(out=None, out_dtype=result.dtype), self.library, self.gpu)
            )
            new = View(0, result.shape, dense_strides(result.shape), result.dtype, self.device)
            assert request.out is not None
            copies.append(assignment(new, request.out, self.library, self.gpu, request.impl))
        return PreparedList(products), copies

    def _run_apart(self, given: Sequence[Given], stream: int | None) -> None:
        products, copies = self._apart
        for result, copy, (values, _) in zip(products.run(given, stream), copies, given, strict=True):
            copy.run(0, 0, library_of(result).probe(result)[1], 1, 1, values[-1], stream)


def _overwrites(arrays: list[tuple[int, str, View]]) -> bool:
    """Whether a result overlaps an input. Raises if two results overlap."""
    owners = [index for index, name, _ in arrays if name == "out"]
    results = [view for _, name, view in arrays if name == "out"]
    # An input that products share counts once.
    inputs = {view[:4]: view for _, name, view in arrays if name != "out"}
    if overlapping_pair([*results, *inputs.values()], len(results)) is None:
        return False
    if (pair := overlapping_pair(results, len(results))) is not None:
        raise overlapping_results(*(owners[place] for place in pair))
    return True
