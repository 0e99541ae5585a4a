"""Keys for compiled kernels, from the Python values that they were made from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any

_EXACT = frozenset({int, str, bool, type(None)})


def frozen(value: Any) -> Hashable:
    """A key that differs wherever a kernel could: between 1, 1.0 and True, and between 0.0 and -0.0."""
    kind: Any = type(value)
    if kind in _EXACT:
        return kind, value
    if isinstance(value, float):
        return kind, value.hex()
    if isinstance(value, tuple | list):
        return kind, *map(frozen, value)
    if isinstance(value, dict):
        return kind, *((frozen(key), frozen(item)) for key, item in value.items())
    if hasattr(kind, "__dataclass_fields__") and kind.__hash__ is None:
        return kind, *(frozen(getattr(value, name)) for name in kind.__dataclass_fields__)
    # What cannot be compared equals nothing, so its kernel is made anew each time.
    return object() if kind.__hash__ is None or hasattr(kind, "__dlpack__") else (kind, value)


class Surroundings:
    """The globals and closure variables that a function names, which may change between calls."""

    def __init__(self, function: FunctionType) -> None:
        self._globals, self._cells = function.__globals__, function.__closure__ or ()
        self._names = sorted(set(_names_in(function.__code__)))
        self._named: list[str] = []
        self._size = -1

    def key(self) -> Hashable:
        scope = self._globals
        if len(scope) != self._size:
            self._named, self._size = [name for name in self._names if name in scope], len(scope)
        values = [scope.get(name) for name in self._named]
        for cell in self._cells:
            try:
                values.append(cell.cell_contents)
            except ValueError:
                values.append(None)
        return tuple([frozen(v) if callable(v) or isinstance(v, _SETTINGS) else None for v in values])


_SETTINGS = (int, float, str, tuple)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
