"""Runs a list of products, and remembers the lists and the products that it has seen."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.registry import library_for, library_of
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.call.adopt import Adopted, adopt, copy_back, resolve_stream, safe_to_write
from gemmsmith.call.call import Call, parse_call
from gemmsmith.call.caller import probe
from gemmsmith.call.overlap import overlapping_pair, refuse_overlap
from gemmsmith.call.prepared import Prepared, assign, assignment, borrow
from gemmsmith.call.sharing import Listed, for_each, naming, share
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.memo import Memo
from gemmsmith.core.view import View, dense_strides
from gemmsmith.planner.steps import Run, Step, bind

_PRODUCTS_IN_A_LIST = 16


def parse_list(products: Sequence[Mapping[str, Any]]) -> list[Call]:
    """The calls of what `split_list` gives."""
    return for_each(lambda arguments: parse_call("matmul", **arguments), products)


@computing_once()
def adopt_list(calls: Sequence[Call]) -> list[Adopted]:
    return for_each(adopt, calls)


def listed(adopted: Sequence[Adopted]) -> list[Listed]:
    return for_each(lambda each: Listed(each.call, each.library, each.gpu), adopted)


class _Shared(NamedTuple):
    """A bound plan for several products, whose values are their frames end to end."""

    places: list[int]
    run: Run
    scratch_bytes: int


class PreparedList:
    """A list of products that acts as if all inputs were read before any result is written.

    All products have an `out`, or none. New results are of the first one's library.
    """

    def __init__(self, products: Sequence[Listed]) -> None:
        self.products, first = products, products[0]
        self.library, self.gpu, self.device = first.library, first.gpu, first.result.device
        groups, alone = share(products)
        self._shared = []
        for places, candidate in groups:
            names = [f"{name}[{place}]" for place in places for name in products[place].frame.names]
            run = self.library.profiled(bind(candidate.plan, self.gpu, names), "grouped_matmul", {})
            self._shared.append(_Shared(places, run, candidate.plan.scratch_bytes))
        self._alone: dict[int, Prepared] = {}
        for place in alone:
            with naming(place):
                self._alone[place] = products[place].alone(self.library)
        self._plans = [candidate.plan for _, candidate in groups]
        self._has_outs = "out" in first.call.terms
        self._allocators = [
            self.library.allocator(x.result.shape, x.result.dtype, self.device) for x in products
        ]
        self._uses = [(i, *use) for i, x in enumerate(products) for use in x.arrays] if self._has_outs else []
        # The last addresses that were examined, and whether a result overlapped an input there.
        self._examined: tuple[list[int], bool] = [], False

    @property
    def steps(self) -> tuple[Step, ...]:
        steps = [plan.steps for plan in self._plans] + [each.steps for each in self._alone.values()]
        return tuple(itertools.chain(*steps))

    @property
    def scratch_bytes(self) -> int:
        """The most that it holds at once."""
        alone = max((each.scratch_bytes for each in self._alone.values()), default=0)
        return alone + sum(plan.scratch_bytes for plan in self._plans)

    def run(self, values: Sequence[list[Any]], stream: int | None) -> list[Any]:
        """Gives the new results, or a None for each `out`. `values` has those of each product's terms."""
        frames, products, library, device = self._frames(values), self.products, self.library, self.device
        results: list[Any] = [None] * len(values)
        if self._has_outs and self._has_hazard(values):
            self._run_apart(values, stream)
            return results
        # All memory is found before anything is written.
        scratches = [
            borrow(library, x.scratch_bytes, device, stream) if x.scratch_bytes else (None, 0)
            for x in self._shared
        ]
        for (places, run, _), (_, scratch) in zip(self._shared, scratches, strict=True):
            flat = []
            for place in places:
                if not self._has_outs:
                    like = products[place].result
                    results[place], frames[place][-1] = (
                        self._allocators[place]()
                        if stream is None
                        else library.empty(like.shape, like.dtype, device, stream)
                    )
                flat += frames[place]
            flat.append(scratch)
            run(self._handle(stream), flat)
        for place, prepared in self._alone.items():
            results[place] = prepared.run(values[place], stream)
        return results

    def _frames(self, values: Sequence[list[Any]]) -> list[list[Any]]:
        """Each product's frame. A number that is out of range is refused here, before any write."""
        frames: list[list[Any]] = []
        try:
            for product, each in zip(self.products, values, strict=True):
                frames.append(product.frame.filled(each))
        except ArgumentError:
            with naming(len(frames)):
                raise
        return frames

    def _handle(self, stream: int | None) -> int:
        if stream is not None:
            return stream
        return self.library.current_stream(self.device) if self.device.kind == "cuda" else 0

    def _has_hazard(self, values: Sequence[list[Any]]) -> bool:
        addresses = [values[product][place] for product, _, place, _ in self._uses]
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
        for call, result in ((product.call, product.result) for product in self.products):
            products.append(
                Listed(call.without("out")._replace(out_dtype=result.dtype), self.library, self.gpu)
            )
            new = View(0, result.shape, dense_strides(result.shape), result.dtype, self.device)
            copies.append(assignment(new, call.terms["out"], self.library, self.gpu, call.options.impl))
        return PreparedList(products), copies

    def _run_apart(self, values: Sequence[list[Any]], stream: int | None) -> None:
        products, copies = self._apart
        results = products.run([each[:-1] for each in values], stream)
        for result, copy, each in zip(results, copies, values, strict=True):
            assign(copy, library_of(result).probe(result)[1], each[-1], stream)


class ListCaller:
    """Runs lists, and remembers the last `capacity` kinds that it prepared. Threads may share one.

    With `recombines`, a new list of products that it has seen in other lists is not adopted again.
    """

    def __init__(
        self, capacity: int, adopt: Callable[[Sequence[Call]], list[Adopted]], *, recombines: bool
    ) -> None:
        self._adopt, self._recombines = adopt, recombines
        self._lists: Memo[object, PreparedList] = Memo(capacity)
        self._products: Memo[object, Listed] = Memo(_PRODUCTS_IN_A_LIST * capacity)

    def run(self, calls: Sequence[Call], context: object) -> list[Any]:
        if not calls:
            return []
        try:
            keys, values = zip(*map(probe, calls), strict=True)
            prepared = self._lists.get((keys, context)) or self._recombined(keys, context)
        except Exception:
            # The careful way says what is wrong.
            prepared = None
        outs = [call.terms["out"] for call in calls] if "out" in calls[0].terms else None
        if prepared is None or (outs and np.memmap in map(type, outs)):
            results = self._run_carefully(calls, context)
        else:
            stream = calls[0].stream
            results = prepared.run(
                values, None if stream is None else resolve_stream(stream, prepared.device, prepared.gpu)
            )
        if outs is None:
            return results
        for out in outs:
            library_for(type(out)).mark_written(out)
        return outs

    def prepare(
        self, adopted: Sequence[Adopted], context: object
    ) -> tuple[PreparedList, Sequence[list[Any]]]:
        """The prepared list, and the values to run it on."""
        keys, values = zip(*(probe(each.stand_ins, each.library) for each in adopted), strict=True)
        prepared = self._lists.get((keys, context))
        if prepared is None:
            products = listed(adopted)
            if self._recombines:
                products = [
                    self._products.keep((key, context), x) for key, x in zip(keys, products, strict=True)
                ]
            prepared = self._lists.keep((keys, context), PreparedList(products))
        return prepared, values

    def forget(self) -> None:
        self._lists.clear()
        self._products.clear()

    def _recombined(self, keys: Sequence[object], context: object) -> PreparedList | None:
        known = [product for key in keys if (product := self._products.get((key, context)))]
        return self._lists.keep((keys, context), PreparedList(known)) if len(known) == len(keys) else None

    def _run_carefully(self, calls: Sequence[Call], context: object) -> list[Any]:
        adopted = safe_to_write(calls, self._adopt(calls))
        prepared, values = self.prepare(adopted, context)
        library, stream = prepared.library, adopted[0].call.stream
        results = prepared.run(values, stream)
        hold_until_read([view for x in adopted for view in x.call.views.values()], library, stream)
        for call, each in zip(calls, adopted, strict=True):
            copy_back(call, each)
        exporters = [x.library if x.library.name == library.name else library for x in adopted]
        return [None if x is None else each.export(x) for x, each in zip(results, exporters, strict=True)]


def _overwrites(arrays: list[tuple[int, str, View]]) -> bool:
    """Whether a result overlaps an input. Raises if two results overlap."""
    results = {place: view for place, name, view in arrays if name == "out"}
    # An input that products share counts once.
    inputs = {view.stored[:4]: view for _, name, view in arrays if name != "out"}
    if overlapping_pair([*results.values(), *inputs.values()], len(results)) is None:
        return False
    refuse_overlap(results)
    return True
