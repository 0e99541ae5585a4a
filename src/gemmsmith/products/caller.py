"""The hot path: one look-up on a cheap key, and then the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import MARKED, library_for, maker_of
from gemmsmith.core.memo import Memo
from gemmsmith.products.arguments import Arguments, Options, gather, resolve_stream
from gemmsmith.products.fusion import Fusion, probe_fusion
from gemmsmith.products.prepared import Prepared, Shortcut
from gemmsmith.products.scalars import probe_scalar

# The addresses and numbers of `a`, `b`, `c`, `alpha`, `beta` and `out`.
Values = tuple[int, int, int, Any, Any, int]

_ABSENT = (None, 0)
_DEFAULT_ALPHA = 1
_ONE = probe_scalar(_DEFAULT_ALPHA)


def probe_call(
    library: Library,
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    out: Any,
    rest: object,
    fusion: Fusion | None,
) -> tuple[object, Values, Sequence[Any]]:
    """A key under which everything that was checked and planned stays true, and the values of this call."""
    if library is MARKED:
        library = maker_of(a)
    a_key, a = library_for(type(a)).probe(a)
    b_key, b = library_for(type(b)).probe(b)
    c_key, c = _ABSENT if c is None else library_for(type(c)).probe(c)
    out_key, out = _ABSENT if out is None else library_for(type(out)).probe(out)
    alpha_key, alpha = _ONE if alpha is _DEFAULT_ALPHA else probe_scalar(alpha)
    beta_key, beta = (None, None) if beta is None else probe_scalar(beta)
    fusion_key, extras = (None, ()) if fusion is None else probe_fusion(fusion)
    key = (library, a_key, b_key, c_key, out_key, alpha_key, beta_key, c == out, rest, fusion_key)
    return key, (a, b, c, alpha, beta, out), extras


class Caller:
    """Runs products, and remembers the last `capacity` kinds that it prepared. Threads may share one."""

    def __init__(self, capacity: int, gather: Callable[..., Arguments] = gather) -> None:
        self._gather = gather
        self._known: Memo[object, Prepared] = Memo(capacity)
        # The bare products that were called again, under shorter keys.
        self._shortcuts: Memo[object, Shortcut] = Memo(capacity)

    def call(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any,
        beta: Any,
        out: Any,
        stream: Any,
        options: Options,
        context: object,
        fusion: Fusion | None = None,
    ) -> Any:
        """`context` is whatever else decides the plan."""
        short_key = None
        if c is beta is stream is fusion is None and alpha is _DEFAULT_ALPHA:
            try:
                kind = type(a)
                first = library_for(kind)
                a_key, a_address = first.probe(a)
                b_key, b_address = (first if type(b) is kind else library_for(type(b))).probe(b)
                last = first if out is None or type(out) is kind else library_for(type(out))
                out_key, out_address = _ABSENT if out is None else last.probe(out)
                short_key = (first, a_key, b_key, out_key, options, context)
                shortcut = self._shortcuts.get(short_key)
            except Exception:
                shortcut = None
            if shortcut is not None:
                result = shortcut(a_address, b_address, out_address)
                if out is None:
                    return result
                last.mark_written(out)
                return out
        return self._call_in_general(a, b, c, alpha, beta, out, stream, options, context, fusion, short_key)

    def _call_in_general(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any,
        beta: Any,
        out: Any,
        stream: Any,
        options: Options,
        context: object,
        fusion: Fusion | None,
        short_key: object,
    ) -> Any:
        try:
            key, values, extras = probe_call(
                library_for(type(a)), a, b, c, alpha, beta, out, (options, context), fusion
            )
            prepared = self._known.get(key)
        except Exception:
            # The careful way below says what is wrong.
            prepared = None
        if prepared is None:
            result = self._call_carefully(
                self._gather(a, b, c, alpha, beta, out, stream, options, fusion), out, options, context
            )
        else:
            if short_key is not None and prepared.library is library_for(type(a)):
                self._shortcuts.keep(short_key, prepared.shortcut)
            if stream is not None:
                stream = resolve_stream(stream, prepared.device, prepared.gpu)
            # Only libraries that need stand-ins have anything to export.
            result = prepared.run(*values, stream, extras)
        if out is None:
            return result
        library_for(type(out)).mark_written(out)
        return out

    def prepare(
        self, arguments: Arguments, options: Options, context: object
    ) -> tuple[Prepared, Values, Sequence[Any]]:
        key, values, extras = probe_call(
            arguments.library, *arguments.stand_ins, (options, context), arguments.fusion
        )
        prepared = self._known.get(key) or self._known.keep(
            key, Prepared(arguments.request, arguments.library, arguments.gpu)
        )
        return prepared, values, extras

    def forget(self) -> None:
        """Makes later calls choose again."""
        self._known.clear()
        self._shortcuts.clear()

    def _call_carefully(self, arguments: Arguments, out: Any, options: Options, context: object) -> Any:
        """For a new kind of call, and for arrays that need a stand-in."""
        prepared, values, extras = self.prepare(arguments, options, context)
        result = prepared.run(*values, arguments.stream, extras)
        hold_until_read(list(arguments.request.views().values()), arguments.library, arguments.stream)
        if isinstance(out, np.ndarray) and arguments.stand_ins[-1] is not out:
            out[...] = arguments.stand_ins[-1]
        return None if out is not None else arguments.library.export(result)
