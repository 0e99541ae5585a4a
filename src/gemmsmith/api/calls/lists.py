"""Takes the arguments of `gs.grouped_matmul` apart into products, and runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gemmsmith.api.array import public
from gemmsmith.api.calls.options import Keywords, keywords
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.registry import library_for
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.memo import Memo
from gemmsmith.products.arguments import Arguments, resolve_stream
from gemmsmith.products.caller import probe_call
from gemmsmith.products.grouped import Given, PreparedList, naming

# One product's `a`, its `b`, and its own value of each option.
Member = tuple[Any, Any, Keywords]

_ONE_OR_A_LIST = ("alpha", "beta", "bias", "scale_a", "scale_b")


def members_of(a_list: Any, b_list: Any, c_list: Any, options: dict[str, Any]) -> list[Member]:
    if "c" in options:
        raise ArgumentTypeError("gs.grouped_matmul has no option 'c': pass c_list")
    given = keywords("grouped_matmul", options)

    def listed(name: str, value: Any, *, shared: bool) -> Sequence[Any]:
        if not isinstance(value, list | tuple):
            if not shared:
                raise ArgumentTypeError(f"{name} must be a list of arrays, not {type(value).__name__}")
            return [value] * len(a_list)
        if len(value) != len(a_list):
            raise ArgumentError(f"{name} has {len(value)} entries, but a_list has {len(a_list)}")
        return value

    factors = listed("a_list", a_list, shared=False), listed("b_list", b_list, shared=False)
    columns = {name: [value] * len(a_list) for name, value in given._asdict().items()}
    own = {name: listed(name, getattr(given, name), shared=True) for name in _ONE_OR_A_LIST}
    own["c"] = listed("c_list", c_list, shared=c_list is None)
    own["out"] = listed("out", given.out, shared=given.out is None)
    if given.out is not None and any(out is None for out in own["out"]):
        raise ArgumentTypeError("out must hold an array for every product, not None")
    if c_list is not None and not isinstance(given.beta, list | tuple):
        own["beta"] = [None if c is None else given.beta for c in c_list]
    if given.epilogue_args and isinstance(given.epilogue_args, list | tuple):
        each = (listed(f"epilogue_args[{i}]", x, shared=True) for i, x in enumerate(given.epilogue_args))
        own["epilogue_args"] = list(zip(*each, strict=True))
    return list(zip(*factors, map(Keywords, *{**columns, **own}.values()), strict=True))


def gather_all(members: Sequence[Member]) -> list[Arguments]:
    gathered = []
    for index, (a, b, given) in enumerate(members):
        with naming(index):
            gathered.append(given.gather(a, b, given.fusion()))
    return gathered


class ListCaller:
    """Runs lists, and remembers the last `capacity` kinds that it prepared. Threads may share one."""

    def __init__(
        self, capacity: int, gather: Callable[[Sequence[Member]], list[Arguments]] = gather_all
    ) -> None:
        self._gather = gather
        self._known: Memo[object, PreparedList] = Memo(capacity)

    def call(self, members: Sequence[Member], context: object) -> list[Any]:
        if not members:
            return []
        first = members[0][2]
        try:
            keys, given = _split(
                probe_call(library_for(type(a)), a, b, x.c, x.alpha, x.beta, x.out, None, x.fusion())
                for a, b, x in members
            )
            prepared = self._known.get((keys, first.options, context))
        except Exception:
            # The careful way below says what is wrong.
            prepared = None
        if prepared is None:
            results = self._call_carefully(members, context)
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

    def prepare(
        self, gathered: Sequence[Arguments], rest: tuple[object, ...]
    ) -> tuple[PreparedList, list[Given]]:
        keys, given = _split(probe_call(x.library, *x.stand_ins, None, x.fusion) for x in gathered)
        prepared = self._known.get((keys, *rest))
        if prepared is None:
            prepared = PreparedList([x.request for x in gathered], gathered[0].library, gathered[0].gpu)
            prepared = self._known.keep((keys, *rest), prepared)
        return prepared, given

    def forget(self) -> None:
        self._known.clear()

    def _call_carefully(self, members: Sequence[Member], context: object) -> list[Any]:
        gathered = self._gather(members)
        prepared, given = self.prepare(gathered, (members[0][2].options, context))
        library, stream = prepared.library, gathered[0].stream
        results = prepared.run(given, stream)
        hold_until_read([view for x in gathered for view in x.request.views().values()], library, stream)
        for (*_, each), arguments in zip(members, gathered, strict=True):
            if isinstance(each.out, np.ndarray) and arguments.stand_ins[-1] is not each.out:
                each.out[...] = arguments.stand_ins[-1]
        return [None if result is None else library.export(result) for result in results]


def _split(probes: Iterator[tuple[object, Any, Sequence[Any]]]) -> tuple[object, list[Given]]:
    keys, values, extras = zip(*probes, strict=True)
    return keys, list(zip(values, extras, strict=True))
