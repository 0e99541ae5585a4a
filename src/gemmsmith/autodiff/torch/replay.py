"""Runs a rule once, and from then on replays its operations on tensors that look the same.

A rule must already work under `torch.compile` and `jax.jit`, so what it does depends only on layouts, types
and numbers. A replay therefore needs none of the rule's Python: a product is one prepared run on addresses,
and a view that only products read is an offset.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import PLAIN, TORCH
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.running import find_prepared
from gemmsmith.autodiff.torch.algebra import Tensors
from gemmsmith.call.call import Call, is_number
from gemmsmith.core.memo import Memo
from gemmsmith.dispatch.tuning import store
from gemmsmith.runtime.gpu import setting

_VIEWS = frozenset(("permute", "reshape", "broadcast", "conj", "real", "corner", "rows"))
_OPERATIONS = (Algebra.__abstractmethods__ | _VIEWS | {"update"}) - {"dtype"}

# Takes an algebra and some tensors, and gives others. None may stand for any of them.
Rule = Callable[[Algebra, Sequence[Any]], Sequence[Any]]
Replay = Callable[[Sequence[Any]], Sequence[Any]]

# None where the rule cannot be replayed.
_replays: Memo[object, Replay | None] = Memo(4096)
store.watch(_replays.clear)


def form_of(call: Call) -> Hashable:
    """All of a call but its arrays."""
    kind, terms, marks, options, function, out_dtype, _, _ = call
    # Unlike the numbers themselves, their texts tell 1 from 1.0 and 0.0 from -0.0.
    named = [(name, repr(x)) if is_number(x) else name for name, x in terms.items()]
    return kind, *named, *marks.items(), options, function, out_dtype


def key_of(tensors: Sequence[Any]) -> Hashable | None:
    """What tensors share that look the same. None unless they are plain, and PyTorch is plainly eager."""
    if internals.is_each_operation_seen():
        return None
    keys: list[Any] = [setting()]
    addresses = []
    for tensor in tensors:
        if tensor is None:
            keys.append(None)
            continue
        if type(tensor) not in PLAIN:
            return None
        try:
            key, address = TORCH.probe(tensor)
        except Exception:
            # The usual way says what is wrong.
            return None
        keys.append(key)
        addresses.append(address)
    if len({*addresses}) < len(addresses):
        keys.append((*map(addresses.index, addresses),))
    return (*keys,)


def replayed(
    ops: Tensors, form: Hashable, rule: Rule, tensors: Sequence[Any], key: Hashable = None
) -> Sequence[Any]:
    """`rule(ops, tensors)`, where no gradient is recorded. `form` stands for the rule.

    A caller whose `form` also stands for the tensors' `key_of` passes an empty `key`.
    """
    if key is None and (key := key_of(tensors)) is None:
        return rule(ops, tensors)
    if (replay := _replays.get((form, key))) is not None:
        return replay(tensors)
    if (form, key) in _replays:
        return rule(ops, tensors)
    recorder = _Recorder(ops, tensors)
    results = rule(recorder, tensors)
    _replays.keep((form, key), recorder.finish(results))
    return results


def recorded(form: Hashable, tensors: Sequence[Any]) -> Replay | None:
    """What `replayed` would run, if it has a replay."""
    return _replays.get((form, key_of(tensors)))


class _Slot(NamedTuple):
    """A tensor's place in the list that a replay works on."""

    place: int


class _Step(NamedTuple):
    # Takes that list, and gives the new tensors.
    run: Callable[[list[Any]], Sequence[Any]]
    reads: list[int]
    writes: range
    is_view: bool


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    """Applies it to the leaves of an operation's arguments or results."""
    if type(x) in (list, tuple):
        return type(x)([_mapped(function, each) for each in x])
    if type(x) is dict:
        return {name: _mapped(function, each) for name, each in x.items()}
    return x._replace(terms=_mapped(function, dict(x.terms))) if type(x) is Call else function(x)


def _leaves(x: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, x)
    return found


def _tensors_in(x: Any) -> list[Any]:
    """One on "meta" stands for a layout, which is a constant here."""
    return [each for each in _leaves(x) if isinstance(each, torch.Tensor) and not each.is_meta]


class _Recorder(Tensors):
    """An algebra that notes what it does. It keeps no tensor alive."""

    def __init__(self, ops: Tensors, tensors: Sequence[Any]) -> None:
        super().__init__(ops.product, ops.outputs, ops.update)
        self._steps: list[_Step] = []
        self._slots: dict[int, tuple[weakref.ref[Any], int]] = {}
        # For each slot, that of the tensor whose memory it views, and its offset from there in bytes.
        self._roots: list[tuple[int, int]] = []
        self._inputs, self._is_complete = len(tensors), True
        for tensor in tensors:
            self._add(tensor)
        for name in _OPERATIONS:
            setattr(self, name, functools.partial(self._apply, name, getattr(ops, name)))

    def rounder(self, x: Any) -> Any:
        operation = super().rounder(x)
        return operation and functools.partial(self._apply, "rounded", operation)

    def finish(self, results: Sequence[Any]) -> Replay | None:
        places = [len(self._roots) if x is None else self._slot_of(x) for x in results]
        if not self._is_complete:
            return None
        steps, spare = list(self._live_steps(places))[::-1], [None] * (len(self._roots) + 1 - self._inputs)

        def replay(tensors: Sequence[Any]) -> Sequence[Any]:
            slots = [*tensors, *spare]
            for run, writes, last_uses in steps:
                slots[writes] = run(slots)
                for place in last_uses:
                    slots[place] = None
            return [slots[place] for place in places]

        return replay

    def _live_steps(self, results: list[int]) -> Iterator[tuple[Any, slice, set[int]]]:
        """Last first, each with the slots that nothing reads after it."""
        needed = {*results, *range(self._inputs)}
        for run, reads, writes, is_view in reversed(self._steps):
            if not is_view or not needed.isdisjoint(writes):
                yield run, slice(writes.start, writes.stop), {*reads, *writes} - needed
                needed.update(reads)

    def _add(self, tensor: Any, root: tuple[int, int] | None = None) -> None:
        if tensor is not None:
            self._slots[id(tensor)] = weakref.ref(tensor), len(self._roots)
        self._roots.append(root or (len(self._roots), 0))

    def _slot_of(self, tensor: Any) -> int:
        known, place = self._slots.get(id(tensor), (None, 0))
        # It was made behind the algebra's back.
        self._is_complete &= known is not None and known() is tensor
        return place

    def _apply(self, name: str, operation: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        result = operation(*arguments, **keywords)
        given, made = _tensors_in((arguments, keywords)), _tensors_in(result)
        if not given and not made:
            return result
        reads, start = [self._slot_of(x) for x in given], len(self._roots)
        is_product = name in ("product", "outputs") and len(arguments) == 1 and not keywords
        run = self._prepared_run(arguments[0], name == "outputs") if is_product else None
        if run is None:
            run = self._operation_run(operation, arguments, keywords)
        else:
            reads = [self._roots[place][0] for place in reads]
        for tensor in made:
            self._add(tensor, self._root_of(tensor, given[0]) if name in _VIEWS else None)
        self._steps.append(_Step(run, reads, range(start, len(self._roots)), name in _VIEWS))
        return result

    def _root_of(self, view: Any, source: Any) -> tuple[int, int] | None:
        if not view.numel() or view.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
            return None
        root, offset = self._roots[self._slot_of(source)]
        return root, offset + view.data_ptr() - source.data_ptr()

    def _operation_run(self, operation: Callable[..., Any], *given: Any) -> Callable[[list[Any]], Any]:
        def slot(x: Any) -> Any:
            return _Slot(self._slot_of(x)) if isinstance(x, torch.Tensor) and not x.is_meta else x

        arguments, keywords = _mapped(slot, given)

        def run(slots: list[Any]) -> Sequence[Any]:
            filled = _mapped(lambda x: slots[x.place] if type(x) is _Slot else x, (arguments, keywords))
            return _tensors_in(operation(*filled[0], **filled[1]))

        leaves = _leaves((arguments, keywords))
        if keywords or type(arguments[0]) is not _Slot or _Slot in map(type, leaves[1:]):
            return run
        # Most take one tensor, and give one.
        (place,), rest = arguments[0], arguments[1:]
        return lambda slots: _listed(operation(slots[place], *rest))

    def _prepared_run(self, call: Call, has_outputs: bool) -> Callable[[list[Any]], Any] | None:
        """None if the product does more than run a plan on its tensors' addresses."""
        prepared, values = find_prepared(call)
        if prepared is None or not self._is_complete:
            return None
        roots = {name: self._roots[self._slot_of(x)] for name, x in call.arrays.items()}
        sources = [(place, *roots[name]) for place, name in enumerate(call.terms) if name in roots]
        if call.terms["a"].data_ptr() == call.terms["b"].data_ptr() and roots["a"][1] != roots["b"][1]:
            # Its plan may rely on that, and `key_of` sees only tensors that start together.
            return None
        repeat = prepared.repeat

        def run(slots: list[Any]) -> Sequence[Any]:
            current = values.copy()
            for place, root, offset in sources:
                current[place] = slots[root].data_ptr() + offset
            made: Sequence[Any] = repeat(current) if has_outputs else (repeat(current),)
            return made

        return run


def _listed(result: Any) -> Sequence[Any]:
    return (result,) if isinstance(result, torch.Tensor) and not result.is_meta else _tensors_in(result)
