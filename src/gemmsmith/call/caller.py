"""The hot path: one look-up on a cheap key, and then the plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import memmap

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import library_for, maker_of
from gemmsmith.call.adopt import Adopted, adopt, copy_back, resolve_stream, safe_to_write
from gemmsmith.call.call import FACTORS, Call, Options
from gemmsmith.call.outputs import has_outputs, with_outs
from gemmsmith.core.memo import Memo
from gemmsmith.runtime.gpu import Gpu

if TYPE_CHECKING:
    from gemmsmith.call.output_plans import PreparedOutputs
    from gemmsmith.call.prepared import Prepared, Runner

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
        found, term = (None, term) if term is _ONE else probe_for(type(term))(term)
        keys.append(found)
        middle.append(term)
    values[2:3] = middle
    is_in_place = out is not None and "c" in others and middle[keys.index("c")] == address
    return (library, key, is_in_place, *keys), values


def _find_probe(kind: type) -> Callable[[Any], tuple[Hashable, Any]]:
    return _probe_number if kind is not bool and issubclass(kind, _NUMBERS) else library_for(kind).probe


# For a class of arrays or numbers, what gives the key and the address or value of one.
probe_for: Callable[[type], Any] = functools.lru_cache(maxsize=256)(_find_probe)


def _probe_number(number: Any) -> tuple[Any, Any]:
    """A number's key and value. A zero or a one may drop a term or a multiplication."""
    number = number.item() if isinstance(number, np.number) else number
    return None if number is _ONE else (type(number), number == 0, number == 1), number


def _library_of_result(a: Any) -> Library:
    return maker_of(a) if isinstance(a, Marked) else library_for(type(a))


def _are_dense(*factors: Any) -> bool:
    return not any(isinstance(each, Marked) and each.marks.structure for each in factors)


class Caller:
    """Runs products, and remembers the last `capacity` kinds that it prepared. Threads may share one.

    A `context` is whatever else decides the plan. An `np.memmap` as `out` always goes the careful way,
    since addresses do not show whether an input maps the same bytes.
    """

    def __init__(self, capacity: int, adopt: Callable[[Call], Adopted] = adopt) -> None:
        self._adopt = adopt
        self._known: Memo[object, Prepared | PreparedOutputs] = Memo(capacity)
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
        if prepared is None or type(out) is memmap:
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
        if prepared is None or type(out) is memmap:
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

    def run_outputs(self, call: Call, outs: Sequence[Any] | None, context: object) -> tuple[Any, ...]:
        """`run`, for a call with several outputs. It gives `outs`, or new arrays."""
        if outs is None:
            return tuple(self.run(call, context))
        (self._run_carefully if memmap in map(type, outs) else self.run)(with_outs(call, outs), context)
        for out in outs:
            library_for(type(out)).mark_written(out)
        return tuple(outs)

    def find(self, call: Call, context: object) -> tuple[Runner | None, list[Any]]:
        """What `run` would use at once for a call that it has just served, and the values."""
        key, values = probe(call, None, context)
        return self._known.get(key), values

    def divert(self, call: Call, context: object, diversion: Diversion) -> None:
        """Sends later calls like this one, which `adopt` refused, there unless they name a stream."""
        self._diverted.keep(probe(call, None, context)[0], diversion)

    def prepare(self, adopted: Adopted, context: object) -> tuple[Prepared | PreparedOutputs, list[Any]]:
        """The runner of an adopted call, and the values to run it on."""
        call, stand_ins, library, gpu = adopted
        key, values = probe(stand_ins, library, context)
        return self._known.get(key) or self._known.keep(key, prepared_for(call, library, gpu)), values

    def forget(self) -> None:
        """Makes later calls choose again."""
        self._known.clear()
        self._diverted.clear()

    def _run_carefully(self, call: Call, context: object) -> Any:
        """The slow path: for a new kind of call, for arrays that need a stand-in, and for every refusal."""
        return run_carefully(call, self._adopt(call), lambda adopted: self.prepare(adopted, context))


def prepared_for(call: Call, library: Library, gpu: Gpu | None) -> Prepared | PreparedOutputs:
    """Plans and binds an adopted call."""
    # The planner would be a third of the time that the package takes to import.
    if has_outputs(call):
        from gemmsmith.call.output_plans import PreparedOutputs

        return PreparedOutputs(call, library, gpu)
    from gemmsmith.call.prepared import Prepared

    return Prepared(call, library, gpu)


def run_carefully(
    given: Call, adopted: Adopted, prepare: Callable[[Adopted], tuple[Runner, list[Any]]]
) -> Any:
    """Runs a call on the stand-ins of its arrays, and gives its `out` or what is new."""
    call, _, library, _ = adopted = safe_to_write([given], [adopted])[0]
    prepared, values = prepare(adopted)
    result = prepared.run(values, call.stream)
    hold_until_read(list(call.views.values()), library, call.stream)
    copy_back(given, adopted)
    if result is not None:
        return list(map(library.export, result)) if isinstance(result, list) else library.export(result)
    if (out := given.terms.get("out")) is not None:
        library_for(type(out)).mark_written(out)
    return out
