"""The hot path: one look-up on a cheap key, and then the plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import library_for, maker_of
from gemmsmith.call.adopt import Adopted, adopt, resolve_stream
from gemmsmith.call.call import FACTORS, Call, Options
from gemmsmith.core.memo import Memo

if TYPE_CHECKING:
    from gemmsmith.call.prepared import Prepared

_NUMBERS = (int, float, complex, np.number)
_ONE = 1
_PLAIN = ("a", "b", "alpha")

# Takes the terms of a call, and gives its result.
Diversion = Callable[[Mapping[str, Any]], Any]


def probe(call: Call, library: Library | None = None, context: object = None) -> tuple[object, list[Any]]:
    """A key under which everything that was checked and planned stays true, and each term's value.

    The result is of `library`, by default `a`'s.
    """
    kind, terms, _, options, function, out_dtype, _, pin = call
    a, b, out, names = terms["a"], terms["b"], terms.get("out"), (*terms,)
    if library is not None and library is _library_of_result(a):
        library = None
    form: object = options, out_dtype, context
    if function or pin or library or kind != "matmul":
        form = form, function, pin, library, kind
    usual = names[:-1] if names[-1] == "out" else names
    if usual == _PLAIN and terms["alpha"] is _ONE:
        return _probe(form, a, b, None, out)
    others = {**terms}
    del others["a"], others["b"]
    others.pop("out", None)
    key, values = _probe(form, a, b, others, out)
    if names[:2] == FACTORS and "out" not in usual:
        return key, values
    places = [*FACTORS, *others, "out"]
    return (key, names), [values[places.index(name)] for name in names]


def _probe(form: object, a: Any, b: Any, others: Mapping[str, Any] | None, out: Any) -> tuple[Any, list[Any]]:
    """`probe`, for the arguments of `Caller.matmul`. The key starts with `a`'s library."""
    kind = type(a)
    library = library_for(kind)
    left, first = library.probe(a)
    right, second = (library if type(b) is kind else library_for(type(b))).probe(b)
    # One factor may be the other's transpose.
    is_same = first == second and _are_dense(a, b)
    if out is None:
        key: Any = library, form, left, right, is_same, None
        values = [first, second, 1]
    else:
        last, address = (library if type(out) is kind else library_for(type(out))).probe(out)
        key, values = (library, form, left, right, is_same, last), [first, second, 1, address]
    if others is None:
        return key, values
    keys: list[Any] = [*others]
    middle = []
    for term in others.values():
        found, term = (None, term) if term is _ONE else _probe_for(type(term))(term)
        keys.append(found)
        middle.append(term)
    values[2:3] = middle
    is_in_place = out is not None and "c" in others and middle[keys.index("c")] == address
    return (library, key, is_in_place, *keys), values


def _find_probe(kind: type) -> Callable[[Any], tuple[Hashable, Any]]:
    return _probe_number if kind is not bool and issubclass(kind, _NUMBERS) else library_for(kind).probe


_probe_for: Callable[[type], Any] = functools.lru_cache(maxsize=256)(_find_probe)


def _probe_number(number: Any) -> tuple[Any, Any]:
    """A zero or a one may drop a term or a multiplication."""
    number = number.item() if isinstance(number, np.number) else number
    return None if number is _ONE else (type(number), number == 0, number == 1), number


def _library_of_result(a: Any) -> Library:
    return maker_of(a) if isinstance(a, Marked) else library_for(type(a))


def _are_dense(*factors: Any) -> bool:
    return not any(isinstance(each, Marked) and each.marks.structure for each in factors)


class Caller:
    """Runs products, and remembers the last `capacity` kinds that it prepared. Threads may share one.

    A `context` is whatever else decides the plan.
    """

    def __init__(self, capacity: int, adopt: Callable[[Call], Adopted] = adopt) -> None:
        self._adopt = adopt
        self._known: Memo[object, Prepared] = Memo(capacity)
        self._diverted: Memo[object, Diversion] = Memo(capacity)

    def matmul(
        self, a: Any, b: Any, others: Mapping[str, Any] | None, out: Any, form: tuple[Any, Any, object]
    ) -> Any:
        """`run` with no epilogue or stream, which needs no `Call` if the product is known.

        No `others` means an `alpha` of one. `form` is the fields of `Options`, `out_dtype` and the context.
        """
        try:
            key, values = _probe(form, a, b, others, out)
            prepared = self._known.get(key)
        except Exception:
            key = prepared = None
        if prepared is None:
            terms, (options, out_dtype, context) = {"a": a, "b": b, **(others or {"alpha": 1})}, form
            if (diversion := self._diverted.get(key)) is not None:
                return diversion(terms)
            terms = terms if out is None else {**terms, "out": out}
            call = Call("matmul", terms, {}, Options(*options), None, out_dtype)
            return self._run_carefully(call, context)
        if out is None:
            return prepared.repeat(values)
        prepared.repeat(values)
        (key[0] if type(out) is type(a) else library_for(type(out))).mark_written(out)
        return out

    def run(self, call: Call, context: object) -> Any:
        try:
            key, values = probe(call, None, context)
            prepared = self._known.get(key)
        except Exception:
            key = prepared = None
        out, stream = call.terms.get("out"), call.stream
        if prepared is None:
            if stream is None and (diversion := self._diverted.get(key)) is not None:
                return diversion(call.terms)
            return self._run_carefully(call, context)
        if stream is not None:
            stream = resolve_stream(stream, prepared.device, prepared.gpu)
        # Only libraries that need stand-ins have anything to export.
        result = prepared.repeat(values) if stream is None else prepared.run(values, stream)
        if out is None:
            return result
        library_for(type(out)).mark_written(out)
        return out

    def find(self, call: Call, context: object) -> tuple[Prepared | None, list[Any]]:
        """What `run` would use at once for a call that it has just served, and the values."""
        key, values = probe(call, None, context)
        return self._known.get(key), values

    def divert(self, call: Call, context: object, diversion: Diversion) -> None:
        """Sends later calls like this one, which `adopt` refused, there unless they name a stream."""
        self._diverted.keep(probe(call, None, context)[0], diversion)

    def prepare(self, adopted: Adopted, context: object) -> tuple[Prepared, list[Any]]:
        """With the values to run it on."""
        # The planner would be a third of the time that the package takes to import.
        from gemmsmith.call.prepared import Prepared

        key, values = probe(adopted.stand_ins, adopted.library, context)
        prepared = self._known.get(key) or self._known.keep(
            key, Prepared(adopted.call, adopted.library, adopted.gpu)
        )
        return prepared, values

    def forget(self) -> None:
        """Makes later calls choose again."""
        self._known.clear()
        self._diverted.clear()

    def _run_carefully(self, call: Call, context: object) -> Any:
        """For a new kind of call, for arrays that need a stand-in, and to say why one cannot be probed."""
        adopted, out = self._adopt(call), call.terms.get("out")
        (prepared, values), stream = self.prepare(adopted, context), adopted.call.stream
        result = prepared.run(values, stream)
        hold_until_read(list(adopted.call.views.values()), adopted.library, stream)
        if out is None:
            return adopted.library.export(result)
        if isinstance(out, np.ndarray) and adopted.stand_ins.terms["out"] is not out:
            out[...] = adopted.stand_ins.terms["out"]
        library_for(type(out)).mark_written(out)
        return out
