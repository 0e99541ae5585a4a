"""Context managers that Ctrl-C cannot leave half open.

Python may raise `KeyboardInterrupt` at the end of `__enter__`, or at the start of `__exit__`, and the `with`
statement then cleans up nothing. It does always drop the `__exit__` that it looked up, and that ends a block.
"""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar, cast

from gemmsmith.core.errors import ArgumentError

_Value = TypeVar("_Value")
_Method = TypeVar("_Method", bound=Callable[..., Any])
_Parameters = ParamSpec("_Parameters")


class _RunsWhenDropped:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, block: Block[Any] | None, owner: type) -> Callable[..., Any]:
        if block is None:
            return self._method
        bound = functools.partial(self._method, block)
        # `with` looks it up before it enters.
        if not block._is_open:
            block._guard = weakref.ref(
                bound, lambda _: self._method(block, GeneratorExit, GeneratorExit(), None)
            )
        return bound


def _runs_when_dropped(method: _Method) -> _Method:
    return cast(_Method, _RunsWhenDropped(method))


class Block(ABC, Generic[_Value]):
    """A context manager whose `_end` runs to completion whenever any of its `_begin` has run."""

    _is_open = False
    _guard: object = None

    @abstractmethod
    def _begin(self) -> _Value: ...

    @abstractmethod
    def _end(self, *error: Any) -> None:
        """May run after half of `_begin`, and again after half of itself."""

    def _check(self) -> None:
        """Raises if the block cannot be entered."""
        if self._is_open:
            raise ArgumentError("the block is already open")

    def __enter__(self) -> _Value:
        self._check()
        self._is_open = True
        return self._begin()

    @_runs_when_dropped
    def __exit__(self, *error: Any) -> None:
        if self._is_open:
            self._end(*error)
        self._is_open, self._guard = False, None


class Assignment(Block[None], Generic[_Value]):
    """Gives a context variable a value."""

    def __init__(self, variable: ContextVar[_Value], value: _Value) -> None:
        self._variable, self._value = variable, value

    def _check(self) -> None:
        super()._check()
        self._outer = self._variable.get()

    def _begin(self) -> None:
        self._variable.set(self._value)

    def _end(self, *error: Any) -> None:
        if self._variable.get() is self._value:
            self._variable.set(self._outer)


class _Generated(Block[_Value], ContextDecorator):
    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._manager = make, make()

    def _recreate_cm(self) -> _Generated[_Value]:
        return _Generated(self._make)

    def _begin(self) -> _Value:
        return cast(_Value, self._manager.__enter__())

    def _end(self, *error: Any) -> None:
        self._manager.__exit__(*error)


def block(function: Callable[_Parameters, Iterator[_Value]]) -> Callable[_Parameters, _Generated[_Value]]:
    """Like `contextlib.contextmanager`, for a generator that lets exceptions through."""
    manager = contextmanager(function)

    @functools.wraps(function)
    def make(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Generated[_Value]:
        return _Generated(functools.partial(manager, *arguments, **keywords))

    return make
