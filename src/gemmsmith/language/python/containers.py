"""Python's containers with run-time members or keys, which Python itself would tell apart by identity."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Mapping, Set
from functools import reduce
from typing import Any, NoReturn

from gemmsmith.ir.expr import Const
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import Value, condition

_BY_KEY = ("get", "pop", "setdefault", "discard", "remove")
_BY_COLLECTION = ("difference", "intersection", "symmetric_difference", "union", "isdisjoint", "issu")


class _Undecided:
    """A set or dictionary of whose keys it is not known which are equal. It can grow, and take `in`."""

    def __init__(self, held: Any) -> None:
        self.held = held

    def __getattr__(self, name: str) -> Any:
        return getattr(self.held, name) if name in ("add", "update", "clear") else self._refuse()

    def __setitem__(self, key: Any, value: object) -> None:
        self.held[key] = value

    def _refuse(self, *_: Any) -> NoReturn:
        subject = "a dictionary has keys" if isinstance(self.held, dict) else "a set holds values"
        raise error(
            f"{subject} that are known only when the kernel runs, so which are equal is not known",
            "use it only with `in`, or keep the values in a tuple",
        )

    __iter__ = __len__ = __getitem__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = _refuse
    __and__ = __or__ = __xor__ = __sub__ = __rand__ = __ror__ = __rxor__ = __rsub__ = __delitem__ = _refuse


def guarded(items: Any) -> Any:
    """A set or a dictionary, or a stand-in if Python could get it wrong."""
    if not _has_run_time(items):
        return items
    if isinstance(items, dict) and not any(_may_equal(*pair) for pair in itertools.combinations(items, 2)):
        return items
    return _Undecided(items)


def contains(item: Any, items: Any) -> Any:
    items = items.held if type(items) is _Undecided else items
    if isinstance(item, Value) and isinstance(items, range) and items:
        low, high = sorted((items[0], items[-1]))
        return (low <= item) & (item <= high) & (item % abs(items.step) == low % abs(items.step))
    candidates = items if isinstance(items, tuple | list | Set | Mapping) else ()
    if any(map(_is_run_time, (item, *candidates))):
        return reduce(operator.or_, (_equal(item, other) for other in items), False)
    return item in items


def checked_key(holder: Any, key: Any) -> Any:
    """The key, unless looking for it by identity could miss another that is equal."""
    is_hashed = isinstance(holder, set | dict) and key not in holder
    if is_hashed and (_is_run_time(key) or _has_run_time(holder)) and any(_may_equal(key, x) for x in holder):
        raise error(
            f"a {'set' if isinstance(holder, set) else 'dictionary'} is asked for a key, but which of its "
            "own is equal to that is known only when the kernel runs",
            "compare the key in `if` statements, or keep the table in a tensor",
        )
    return key


def checked_method(holder: Any, name: str) -> Any:
    """A stand-in for a method of a set or a dictionary that compares its arguments, or else None."""

    def by_key(*arguments: Any, **named: Any) -> Any:
        return method(*(checked_key(holder, key) for key in arguments[:1]), *arguments[1:], **named)

    def by_collection(*others: Any) -> Any:
        return method(*(guarded(set(other)) for other in others))

    method = getattr(holder, name)
    if name in _BY_KEY:
        return by_key
    return by_collection if isinstance(holder, Set) and name.startswith(_BY_COLLECTION) else None


def _is_run_time(item: object) -> bool:
    return any(map(_is_run_time, item)) if isinstance(item, tuple) else isinstance(item, Value)


def _has_run_time(items: Collection[Any]) -> bool:
    # A table may be large, and is asked at each use.
    return not {int, float, str}.issuperset(map(type, items)) and any(map(_is_run_time, items))


def _equal(a: Any, b: Any) -> Any:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and reduce(operator.and_, map(_equal, a, b), True)
    return a == b


def _may_equal(a: Any, b: Any) -> bool:
    same = _equal(a, b)
    if not isinstance(same, Value):
        return False
    known = condition(same)
    return not isinstance(known, Const) or bool(known.value)
