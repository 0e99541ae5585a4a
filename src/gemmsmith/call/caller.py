"""The hot path: one look-up on a cheap key, and then the plan."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import MARKED, library_for, maker_of
from gemmsmith.call.adopt import Adopted, adopt, resolve_stream
from gemmsmith.call.call import SCALARS, Call, Options
from gemmsmith.call.prepared import Prepared, Shortcut
from gemmsmith.core.memo import Memo

_NUMBERS = frozenset((int, float, complex))
_BARE_TERMS, _ONE = ("a", "b", "alpha"), 1


def probe(call: Call, library: Library | None = None) -> tuple[object, list[Any]]:
    """A key under which everything that was checked and planned stays true, and each term's value.

    The result is of `library`, by default `a`'s.
    """
    kind, terms, _, options, function, out_dtype, _, pin = call
    if library is None and (library := library_for(type(terms["a"]))) is MARKED:
        library = maker_of(terms["a"])
    if tuple(terms) == _BARE_TERMS and terms["alpha"] is _ONE:
        # Only the factors, as in most products of a list, where the loop below would add up.
        a, b = terms["a"], terms["b"]
        (left, first), (right, second) = library_for(type(a)).probe(a), library_for(type(b)).probe(b)
        is_same = first == second and _are_dense(a, b)
        return (library, kind, options, function, out_dtype, pin, left, right, is_same), [first, second, 1]
    key, values, at = [library, kind, options, function, out_dtype, pin, *terms], [], {}
    for name, value in terms.items():
        if type(value) in _NUMBERS or isinstance(value, np.number):
            value = value if type(value) in _NUMBERS else value.item()
            key.append((type(value), value == 0, value == 1) if name in SCALARS else type(value))
        else:
            found, value = library_for(type(value)).probe(value)
            key.append(found)
            at[name] = value
        values.append(value)
    # One factor may be the other's transpose, and `c` may be `out`.
    key.append(at.get("a") == at.get("b") and _are_dense(terms["a"], terms["b"]))
    key.append(at.get("c") == at.get("out"))
    return tuple(key), values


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
        # The bare products that were called again, under shorter keys.
        self._shortcuts: Memo[object, Shortcut] = Memo(capacity)

    def bare(self, a: Any, b: Any, out: Any, options: tuple[Any, ...], context: object) -> Any:
        """`a @ b`. `options` are the precision, `batch_invariant`, `impl` and `out_dtype`."""
        short_key = shortcut = None
        try:
            kind = type(a)
            first = library_for(kind)
            a_key, a_address = first.probe(a)
            b_key, b_address = (first if type(b) is kind else library_for(type(b))).probe(b)
            last = first if out is None or type(out) is kind else library_for(type(out))
            out_key, out_address = (None, 0) if out is None else last.probe(out)
            may_mirror = a_address == b_address and _are_dense(a, b)
            short_key = (first, a_key, b_key, out_key, options, context, may_mirror)
            shortcut = self._shortcuts.get(short_key)
        except Exception:
            # The careful way says what is wrong.
            short_key = None
        if shortcut is None:
            terms = {"a": a, "b": b, "alpha": 1} if out is None else {"a": a, "b": b, "alpha": 1, "out": out}
            return self.run(
                Call("matmul", terms, {}, Options(*options[:3]), None, options[3]), context, short_key
            )
        result = shortcut(a_address, b_address, out_address)
        if out is None:
            return result
        last.mark_written(out)
        return out

    def run(self, call: Call, context: object, short_key: object = None) -> Any:
        try:
            key, values = probe(call)
            prepared = self._known.get((key, context))
        except Exception:
            # The careful way says what is wrong.
            prepared = None
        out, stream = call.terms.get("out"), call.stream
        if prepared is None:
            result = self._run_carefully(self._adopt(call), out, context)
        else:
            if short_key is not None and prepared.library is _library_of_result(call.terms["a"]):
                self._shortcuts.keep(short_key, prepared.shortcut)
            if stream is not None:
                stream = resolve_stream(stream, prepared.device, prepared.gpu)
            # Only libraries that need stand-ins have anything to export.
            result = prepared.run(values, stream)
        if out is None:
            return result
        library_for(type(out)).mark_written(out)
        return out

    def prepare(self, adopted: Adopted, context: object) -> tuple[Prepared, list[Any]]:
        """With the values to run it on."""
        key, values = probe(adopted.stand_ins, adopted.library)
        prepared = self._known.get((key, context)) or self._known.keep(
            (key, context), Prepared(adopted.call, adopted.library, adopted.gpu)
        )
        return prepared, values

    def forget(self) -> None:
        """Makes later calls choose again."""
        self._known.clear()
        self._shortcuts.clear()

    def _run_carefully(self, adopted: Adopted, out: Any, context: object) -> Any:
        """For a new kind of call, and for arrays that need a stand-in."""
        (prepared, values), stream = self.prepare(adopted, context), adopted.call.stream
        result = prepared.run(values, stream)
        hold_until_read(list(adopted.call.views.values()), adopted.library, stream)
        if isinstance(out, np.ndarray) and adopted.stand_ins.terms["out"] is not out:
            out[...] = adopted.stand_ins.terms["out"]
        return None if out is not None else adopted.library.export(result)
