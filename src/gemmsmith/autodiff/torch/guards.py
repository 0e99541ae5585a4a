"""A cache by the layouts, types, alignments and aliasing of tensors, with guards like Dynamo's."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar, cast

import torch

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import PLAIN, TORCH, reach
from gemmsmith.core.memo import Memo, defined
from gemmsmith.runtime.gpu import setting

_Value = TypeVar("_Value")
_Guard = Callable[[Sequence[Any]], bool]

_MOST_GUARDS = 4
_probe, _shape_of = TORCH.probe, torch.Tensor.shape.__get__


def key_of(tensors: Sequence[Any]) -> Hashable | None:
    """What tensors share that look the same. None unless they are plain, and PyTorch is plainly eager."""
    if internals.is_each_operation_seen():
        return None
    keys: list[Any] = [setting()]
    addresses: list[int] = []
    for tensor in tensors:
        if type(tensor) in PLAIN:
            try:
                key, address = _probe(tensor)
            except Exception:
                # The usual way says what is wrong.
                return None
            keys.append((key, addresses.index(address)) if address in addresses else key)
            addresses.append(address)
        elif tensor is None:
            keys.append(None)
        else:
            return None
    return (*keys,)


def shapes_of(tensors: Sequence[Any]) -> Hashable | None:
    """For a form that serves tensors of many shapes. None unless they are plain."""
    for tensor in tensors:
        if type(tensor) not in PLAIN:
            return None
    try:
        return (*map(_shape_of, tensors),)
    except RuntimeError:
        # A nested tensor has none.
        return None


class GuardedCache(Generic[_Value]):
    """Values by a form, which may be anything, and by `key_of` some tensors.

    The first few kinds of tensors that come again under a form get a guard, which takes half the key's time.
    """

    def __init__(self, capacity: int) -> None:
        self._values: Memo[object, _Value] = Memo(capacity)
        self._guarded: Memo[object, list[tuple[_Guard, _Value]]] = Memo(capacity)

    def get(self, form: Hashable, tensors: Sequence[Any]) -> _Value | None:
        if internals.is_each_operation_seen():
            return None
        guarded = self._guarded.get(form, ())
        for matches, value in guarded:
            if matches(tensors):
                return value
        found = self._values.get((form, key_of(tensors)))
        if found is not None and len(guarded) < _MOST_GUARDS:
            self._guarded.keep(form, []).append((_guard(tensors), found))
        return found

    def keep(self, form: Hashable, key: Hashable, value: _Value) -> _Value:
        return self._values.keep((form, key), value)

    def clear(self) -> None:
        self._values.clear()
        self._guarded.clear()


def _guard(tensors: Sequence[Any]) -> _Guard:
    """A test that implies their key. For empty, named or aliased tensors, and in autocast, it fails."""
    present = {f"t{place}": x for place, x in enumerate(tensors) if x is not None}
    addresses = {x.data_ptr() for x in present.values()} - {0}
    has_names = any(hasattr(x, "has_names") and x.has_names() for x in present.values())
    if len(addresses) < len(present) or has_names or internals.is_any_autocast_enabled():
        return lambda tensors: False
    everything = "".join(f"t{place}, " for place in range(len(tensors)))
    tests = [f"t{place} is None" for place, x in enumerate(tensors) if x is None]
    tests += [f"matches({', '.join(present)})", f"is_grad_enabled() is {torch.is_grad_enabled()}"]
    for name, x in present.items():
        needed = f"{name}.storage_offset() * {x.itemsize} + {reach(x)}"
        tests.append(f"(at_{name} := {name}.data_ptr()) & 15 == {x.data_ptr() & 15}")
        tests.append(f"{name}.untyped_storage().nbytes() >= {needed}")
    tests += [
        f"len({{0, {', '.join(f'at_{name}' for name in present)}}}) > {len(present)}",
        "setting() == state",
    ]
    scope = {
        "matches": internals.look_alike_test(*present.values()),
        "is_grad_enabled": torch.is_grad_enabled,
        "setting": setting,
        "state": setting(),
    }
    lines = f"if len(tensors) != {len(tensors)}: return False", f"({everything}) = tensors"
    source = "\n    ".join(["def guard(tensors):", *lines, f"return {' and '.join(tests)}"])
    return cast(_Guard, defined(source, scope))
