"""Takes the arguments of `gs.grouped_matmul` apart into products, and runs them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.array import public
from gemmsmith.api.calls.options import Keywords, keywords
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.registry import library_for
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.memo import Memo
from gemmsmith.core.precision import check_mode
from gemmsmith.dispatch.ranking import check_impl
from gemmsmith.products.arguments import Arguments, resolve_stream
from gemmsmith.products.caller import probe_call
from gemmsmith.products.grouped import Given, PreparedList, listed, naming, overlapping_results
from gemmsmith.products.listed import Listed

# One product's `a`, its `b`, and its own value of each option.
Member = tuple[Any, Any, Keywords]

_ONE_OR_A_LIST = ("alpha", "beta", "bias", "scale_a", "scale_b")
_PRODUCTS_IN_A_LIST = 16


def members_of(a_list: Any, b_list: Any, c_list: Any, options: dict[str, Any]) -> list[Member]:
    if "c" in options:
        raise ArgumentTypeError("gs.grouped_matmul has no option 'c': pass c_list")
    given = keywords("grouped_matmul", options)
    check_impl(given.impl)
    if given.precision is not None:
        check_mode(given.precision)

    def one_each(name: str, value: Any, *, shared: bool) -> Sequence[Any]:
        if not isinstance(value, (list, tuple)):
            if not shared:
                raise ArgumentTypeError(f"{name} must be a list of arrays, not {type(value).__name__}")
            return [value] * len(a_list)
        if len(value) != len(a_list):
            raise ArgumentError(f"{name} has {len(value)} entries, but a_list has {len(a_list)}")
        return value

    factors = one_each("a_list", a_list, shared=False), one_each("b_list", b_list, shared=False)
    columns = {name: [value] * len(a_list) for name, value in given.named().items()}
    own = {name: one_each(name, getattr(given, name), shared=True) for name in _ONE_OR_A_LIST}
    own["c"] = one_each("c_list", c_list, shared=c_list is None)
    own["out"] = one_each("out", given.out, shared=given.out is None)
    if given.out is not None and any(out is None for out in own["out"]):
        raise ArgumentTypeError("out must hold an array for every product, not None")
    if c_list is not None and not isinstance(given.beta, (list, tuple)):
        own["beta"] = [None if c is None else given.beta for c in c_list]
    if isinstance(given.epilogue_args, (list, tuple)) and given.epilogue_args:
        each = (one_each(f"epilogue_args[{i}]", x, shared=True) for i, x in enumerate(given.epilogue_args))
        own["epilogue_args"] = list(zip(*each, strict=True))
    return list(zip(*factors, map(Keywords, *{**columns, **own}.values()), strict=True))


@computing_once()
def gather_all(members: Sequence[Member]) -> list[Arguments]:
    gathered = []
    for index, (a, b, given) in enumerate(members):
        with naming(index):
            gathered.append(given.gather(a, b, given.fusion()))
    return gathered


class ListCaller:
    """Runs lists, and remembers the last `capacity` kinds that it prepared. Threads may share one.

    With `recombines`, a new list of products that it has seen in other lists is not gathered again.
    """

    def __init__(
        self, capacity: int, gather: Callable[[Sequence[Member]], list[Arguments]], *, recombines: bool
    ) -> None:
        self._gather, self._recombines = gather, recombines
        self._lists: Memo[object, PreparedList] = Memo(capacity)
        self._products: Memo[object, Listed] = Memo(_PRODUCTS_IN_A_LIST * capacity)

    def call(self, members: Sequence[Member], context: object) -> list[Any]:
        if not members:
            return []
        first, rest = members[0][2], (members[0][2].options, context)
        try:
            keys, given = _split(
                probe_call(library_for(type(a)), a, b, x.c, x.alpha, x.beta, x.out, None, x.fusion())
                for a, b, x in members
            )
            prepared = self._lists.get((keys, rest)) or self._recombined(keys, rest)
        except Exception:
            # The careful way below says what is wrong.
            prepared = None
        if prepared is None:
            results = self._call_carefully(members, rest)
        else:
            stream = (
                None if first.stream is None else resolve_stream(first.stream, prepared.device, prepared.gpu)
            )
            results = prepared.run(given, stream)
        if first.out is None:
            return [public(result) for result in results]
        for *_, each in members:
            library_for(type(each.out)).mark_written(each.out)
        return [each.out for *_, each in members]

    def prepare(self, gathered: Sequence[Arguments], rest: object) -> tuple[PreparedList, list[Given]]:
        keys, given = _split(probe_call(x.library, *x.stand_ins, None, x.fusion) for x in gathered)
        prepared = self._lists.get((keys, rest))
        if prepared is None:
            products = listed(gathered)
            if self._recombines:
                products = [
                    self._products.keep((key, rest), x) for key, x in zip(keys, products, strict=True)
                ]
            prepared = self._lists.keep((keys, rest), PreparedList(products))
        return prepared, given

    def forget(self) -> None:
        self._lists.clear()
        self._products.clear()

    def _recombined(self, keys: tuple[object, ...], rest: object) -> PreparedList | None:
        known = [product for key in keys if (product := self._products.get((key, rest)))]
        if len(known) < len(keys):
            return None
        return self._lists.keep((keys, rest), PreparedList(known))

    def _call_carefully(self, members: Sequence[Member], rest: object) -> list[Any]:
        gathered = self._gather(members)
        prepared, given = self.prepare(gathered, rest)
        library, stream = prepared.library, gathered[0].stream
        copied = _copied_outs(members, gathered)
        results = prepared.run(given, stream)
        hold_until_read([view for x in gathered for view in x.request.views().values()], library, stream)
        for out, stand_in in copied:
            out[...] = stand_in
        exporters = [x.library if x.library.name == library.name else library for x in gathered]
        return [None if x is None else each.export(x) for x, each in zip(results, exporters, strict=True)]


def _copied_outs(members: Sequence[Member], gathered: Sequence[Arguments]) -> list[tuple[Any, Any]]:
    """Each `out` that is written through a copy, with that copy, which does not show what it overlaps."""
    outs = {index: each.out for index, (*_, each) in enumerate(members) if isinstance(each.out, np.ndarray)}
    copied = [index for index, out in outs.items() if gathered[index].stand_ins[-1] is not out]
    for index, other in itertools.product(copied, outs):
        if index != other and np.shares_memory(outs[index], outs[other]):
            raise overlapping_results(index, other)
    return [(outs[index], gathered[index].stand_ins[-1]) for index in copied]


def _split(probes: Iterator[tuple[object, Any, Sequence[Any]]]) -> tuple[tuple[object, ...], list[Given]]:
    keys, values, extras = zip(*probes, strict=True)
    return keys, list(zip(values, extras, strict=True))
