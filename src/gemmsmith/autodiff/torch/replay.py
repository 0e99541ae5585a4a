"""Runs a rule once, and from then on replays its operations on tensors that look the same.

A rule must already work under `torch.compile` and `jax.jit`, so what it does depends only on layouts, types
and numbers. A replay therefore needs none of the rule's Python: a product is one prepared run on addresses,
and a view that only products read is an offset.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch

from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.running import find_prepared
from gemmsmith.autodiff.torch.algebra import Tensors
from gemmsmith.autodiff.torch.guards import GuardedCache, key_of
from gemmsmith.call.call import Call, is_number
from gemmsmith.core.memo import defined
from gemmsmith.dispatch.tuning import store

_VIEWS = frozenset(("permute", "swap", "reshape", "broadcast", "conj", "real", "corner", "rows"))
_OPERATIONS = (Algebra.__abstractmethods__ | _VIEWS | {"update"}) - {"dtype"}

# Takes an algebra and some tensors, and gives others. None may stand for any of them.
Rule = Callable[[Algebra, Sequence[Any]], Sequence[Any]]
Replay = Callable[[Sequence[Any]], Sequence[Any]]

# False where the rule cannot be replayed.
REPLAYS: GuardedCache[Replay | Literal[False]] = GuardedCache(4096)
store.watch(REPLAYS.clear)


def form_of(call: Call) -> Hashable:
    """All of a call but its arrays."""
    kind, terms, marks, options, function, out_dtype, _, _ = call
    # Unlike the numbers themselves, their texts tell 1 from 1.0 and 0.0 from -0.0.
    named = [(name, repr(x)) if is_number(x) else name for name, x in terms.items()]
    return kind, *named, *marks.items(), options, function, out_dtype


def replayed(ops: Tensors, form: Hashable, rule: Rule, tensors: Sequence[Any]) -> Sequence[Any]:
    """`rule(ops, tensors)`, where no gradient is recorded. `form` stands for the rule."""
    if replay := REPLAYS.get(form, tensors):
        return replay(tensors)
    if replay is not None or (key := key_of(tensors)) is None:
        return rule(ops, tensors)
    results, replay = _recorded(ops, rule, tensors)
    REPLAYS.keep(form, key, replay or False)
    return results


class Replayer:
    """A rule whose caller knows that its tensors always look the same."""

    def __init__(self, ops: Tensors, rule: Rule) -> None:
        self._ops, self._rule = ops, rule
        # It gives way to the replay.
        self.run: Replay = self._record

    def _record(self, tensors: Sequence[Any]) -> Sequence[Any]:
        results, replay = _recorded(self._ops, self._rule, tensors)
        self.run = replay or functools.partial(self._rule, self._ops)
        return results


def _recorded(ops: Tensors, rule: Rule, tensors: Sequence[Any]) -> tuple[Sequence[Any], Replay | None]:
    # The recorder knows a tensor by its identity, and one that is given twice may be two in the next call.
    ids = [*map(id, tensors)]
    distinct = [
        x if x is None or ids.index(id(x)) == place else x.detach() for place, x in enumerate(tensors)
    ]
    recorder = _Recorder(ops, distinct)
    results = rule(recorder, distinct)
    return results, recorder.finish(results)


class _Step(NamedTuple):
    """A statement of the replay, in which tensor n is `tn`."""

    text: str
    reads: list[int]
    writes: range
    is_view: bool


def _tensors_in(x: Any) -> list[Any]:
    """Of an operation's arguments or results. One on "meta" stands for a layout, which is a constant here."""
    if type(x) in (list, tuple, dict, Call):
        parts = x.terms.values() if type(x) is Call else x.values() if type(x) is dict else x
        return [tensor for part in parts for tensor in _tensors_in(part)]
    return [x] if isinstance(x, torch.Tensor) and not x.is_meta else []


def _names(places: Iterable[int | None]) -> str:
    return "".join("None, " if place is None else f"t{place}, " for place in places)


class _Recorder(Tensors):
    """An algebra that writes what it does as a function, in whose text are only names and numbers of ours.

        def replay(tensors):
            (t0, t1) = tensors
            t2 = c0([t0.data_ptr(), t1.data_ptr() + 256, c1])
            t3 = c2(t2, c3)
            return [t3]

    It keeps no tensor alive.
    """

    def __init__(self, ops: Tensors, tensors: Sequence[Any]) -> None:
        super().__init__(ops.product, ops.outputs, ops.update)
        self._steps: list[_Step] = []
        self._constants: dict[str, Any] = {}
        self._places: dict[int, tuple[weakref.ref[Any], int]] = {}
        # For each tensor, the one whose memory it views, and its offset from there in bytes.
        self._roots: list[tuple[int, int]] = []
        self._inputs, self._is_complete = range(len(tensors)), True
        for tensor in tensors:
            self._add(tensor)
        for name in _OPERATIONS:
            setattr(self, name, functools.partial(self._apply, name, getattr(ops, name)))

    def rounder(self, x: Any) -> Any:
        operation = super().rounder(x)
        return operation and functools.partial(self._apply, "rounded", operation)

    def finish(self, results: Sequence[Any]) -> Replay | None:
        places = [None if x is None else self._place_of(x) for x in results]
        if not self._is_complete:
            return None
        # From the last line to the first.
        lines, needed = [f"return [{_names(places)}]"], {*places, *self._inputs}
        for text, reads, writes, is_view in reversed(self._steps):
            if not is_view or not needed.isdisjoint(writes):
                lines += [f"del ({_names({*reads, *writes} - needed)})", text]
                needed.update(reads)
        lines += [f"({_names(self._inputs)}) = tensors", "def replay(tensors):"]
        return cast(Replay, defined("\n    ".join(lines[::-1]), self._constants))

    def _add(self, tensor: Any, root: tuple[int, int] | None = None) -> None:
        if tensor is not None:
            self._places[id(tensor)] = weakref.ref(tensor), len(self._roots)
        self._roots.append(root or (len(self._roots), 0))

    def _place_of(self, tensor: Any) -> int:
        known, place = self._places.get(id(tensor), (None, 0))
        # It may have been made behind the algebra's back.
        self._is_complete &= known is not None and known() is tensor
        return place

    def _apply(self, name: str, operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = operation(*arguments, **keywords)
        given, made = _tensors_in((arguments, keywords)), _tensors_in(result)
        reads, start = [self._place_of(x) for x in given], len(self._roots)
        if not self._is_complete or not (given or made):
            return result
        is_product = name in ("product", "outputs") and len(arguments) == 1 and not keywords
        if text := self._prepared_run(arguments[0]) if is_product else None:
            reads = [self._roots[place][0] for place in reads]
        else:
            named = [f"**{self._text(keywords)}"] if keywords else []
            text = f"{self._constant(operation)}({', '.join([*map(self._text, arguments), *named])})"
        for tensor in made:
            self._add(tensor, self._root_of(tensor, given[0]) if name in _VIEWS else None)
        writes = range(start, len(self._roots))
        if made and result is made[0]:
            text = f"t{start} = {text}"
        elif made and len(made) == len(result):
            text = f"({_names(writes)}) = {text}"
        else:
            text = f"({_names(writes)}) = {self._constant(_tensors_in)}({text})"
        self._steps.append(_Step(text, reads, writes, name in _VIEWS))
        return result

    def _root_of(self, view: Any, source: Any) -> tuple[int, int] | None:
        if not view.numel() or view.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
            return None
        root, offset = self._roots[self._place_of(source)]
        return root, offset + view.data_ptr() - source.data_ptr()

    def _constant(self, value: Any) -> str:
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _text(self, x: Any) -> str:
        """An expression for an operation's argument."""
        if not _tensors_in(x):
            return self._constant(x)
        if type(x) is Call:
            return f"{self._constant(x._replace(terms={}))}.with_terms({self._text(dict(x.terms))})"
        if type(x) is dict:
            return f"{{{', '.join(f'{self._constant(name)}: {self._text(x[name])}' for name in x)}}}"
        if type(x) in (list, tuple):
            items = "".join(f"{self._text(each)}, " for each in x)
            return f"[{items}]" if type(x) is list else f"({items})"
        return f"t{self._place_of(x)}"

    def _prepared_run(self, call: Call) -> str | None:
        """None if the product does more than run a plan on its tensors' addresses."""
        prepared, values = find_prepared(call)
        if prepared is None:
            return None
        roots = {name: self._roots[self._place_of(x)] for name, x in call.arrays.items()}
        if call.terms["a"].data_ptr() == call.terms["b"].data_ptr() and roots["a"][1] != roots["b"][1]:
            # Its plan may rely on that, and `key_of` sees only tensors that start together.
            return None
        addresses = {name: f"t{x}.data_ptr()" + f" + {by}" * (by != 0) for name, (x, by) in roots.items()}
        texts = [addresses.get(name) or self._constant(x) for name, x in zip(call.terms, values, strict=True)]
        return f"{self._constant(prepared.repeat)}([{', '.join(texts)}])"
