"""What makes repeated work cheap: a cache of bounded size, and functions written out for one case."""

from __future__ import annotations

import functools
from typing import Any, Self, TypeVar

from gemmsmith.core import forks

K = TypeVar("K")
V = TypeVar("V")


class Memo(dict[K, V]):
    """A dictionary that forgets its oldest entries. Reading it takes no lock.

    Deep copies of its owner share it, and a pickled one comes back empty.
    """

    def __init__(self, capacity: int = 256) -> None:
        super().__init__()
        self.capacity, self._lock = capacity, forks.lock()

    def keep(self, key: K, value: V) -> V:
        """Gives the value under `key`, which is another thread's if that came first."""
        with self._lock:
            if key not in self and len(self) >= self.capacity:
                del self[next(iter(self))]
            return self.setdefault(key, value)

    def clear(self) -> None:
        with self._lock:
            super().clear()

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        return type(self), (self.capacity,)


def defined(source: str, names: dict[str, Any]) -> Any:
    """The one function that `source` defines, with those global names."""
    made: dict[str, Any] = {}
    exec(_compiled(source), names, made)
    return made.popitem()[1]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<gemmsmith>", "exec")
