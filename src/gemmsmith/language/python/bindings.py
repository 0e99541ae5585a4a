"""Follows what Python names stand for, since tracing runs each loop body once and both arms of a branch.

    total = 0
    for i in T.serial(n):
        total = total + A[i]

Traced naively, this adds one element to zero. So each assignment records the run-time frame it is made in,
and a use that tracing would get wrong is refused.
"""

from __future__ import annotations

import numbers
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.language.tracing.buffers import Buffer, Variable
from gemmsmith.language.tracing.builder import Builder, Frame
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Value


@dataclass(eq=False)
class Binding:
    value: object
    frame: Frame
    # None if the assignment was not seen. Then `frame` is only where the value was first met.
    location: Location | None = None
    # The outermost loop, begun after this binding, that has read it.
    read_by: Frame | None = None

    @property
    def in_other_arm(self) -> bool:
        """Whether it was made under an `if` whose `else` is now being traced."""
        return self.location is not None and any(
            frame.alternative and frame.alternative.is_open for frame in self.frame.outwards()
        )


class Names:
    """The local names of one call of a function, or the attributes or items of one object."""

    def __init__(self, builder: Builder, home: Frame | None = None) -> None:
        self.builder = builder
        # The frame of the values that were there before any assignment was seen.
        self.home = home or self._conditional_frame()
        self._history: dict[Hashable, list[Binding]] = {}

    def read(self, name: Hashable, value: object) -> Any:
        binding = self._visible(name, self._history_of(name, value))
        loops = [frame for frame in self.builder.top.outwards(binding.frame) if frame.repeats]
        if loops:
            binding.read_by = loops[-1]
        return binding.value.read() if isinstance(binding.value, Variable) else binding.value

    def assign(self, name: Hashable, value: object) -> Any:
        """`name = value`, which stores to a variable. Returns what the name stands for afterwards."""
        history = self._history.get(name)
        if history and isinstance(value, Value | numbers.Real) and not isinstance(value, Variable):
            target = self._in_scope(history)
            if isinstance(target.value, Variable) and not target.in_other_arm:
                target.value.store(value)
                del history[history.index(target) + 1 :]
                return target.value
        return self.rebind(name, value)

    def rebind(self, name: Hashable, value: object) -> Any:
        history = self._history.setdefault(name, [])
        if history and value is history[-1].value and history[-1].frame.is_open:
            return value
        for earlier in history:
            if earlier.read_by is not None and earlier.read_by.is_open:
                raise _carried(name, "is read and then assigned in a run-time loop", earlier.read_by.location)
        if isinstance(value, Value):
            value = value.named(name if isinstance(name, str) else "item")
        frame = self._conditional_frame()
        self._meet(value, frame)
        history[:] = [
            *(earlier for earlier in history if earlier.frame is not frame),
            Binding(value, frame, here()),
        ]
        return value

    def notice(self, name: Hashable, value: object) -> None:
        """Records a value that code which is not rewritten has assigned."""
        self._history_of(name, value)

    def _history_of(self, name: Hashable, value: object) -> list[Binding]:
        history = self._history.get(name)
        if not history or history[-1].value is not value:
            home = next(frame for frame in self.home.outwards() if frame.is_open)
            history = self._history[name] = [Binding(value, home)]
            self._meet(value, home)
        return history

    def _meet(self, value: object, frame: Frame) -> None:
        """An object is at least as old as the first name for it."""
        if is_record(value):
            names_of(self.builder, value, frame)

    def _in_scope(self, history: list[Binding]) -> Binding:
        return next((binding for binding in reversed(history) if binding.frame.is_open), history[-1])

    def _visible(self, name: Hashable, history: list[Binding]) -> Binding:
        binding = self._in_scope(history)
        if not binding.frame.is_open:
            # With one assignment and nothing computed at run time, there is only one thing it can mean. A
            # value that was only met in that frame may be older, and knows itself if it is out of scope.
            is_static = isinstance(binding.value, Variable) or not isinstance(binding.value, Value)
            if binding.location is None or (is_static and len(history) == 1):
                return binding
            raise _stale(name, binding)
        in_loop = any(frame.repeats for frame in self.builder.top.outwards(binding.frame))
        for later in reversed(history):
            if later is binding:
                break
            if in_loop or not later.in_other_arm:
                raise _stale(name, later)
        return binding

    def _conditional_frame(self) -> Frame:
        frames = list(self.builder.top.outwards())
        return next((frame for frame in frames if frame.kind != "block"), frames[-1])


def _stale(name: Hashable, binding: Binding) -> CompileError:
    place = "loop" if binding.frame.repeats else "branch"
    return _carried(name, f"is assigned in a run-time {place} and used outside it", binding.location)


def _carried(name: Hashable, problem: str, location: Location | None) -> CompileError:
    shown = f"`{name}`" if isinstance(name, str) else f"item {name!r}"
    return error(
        f"{shown} {problem}, but a plain name cannot change while the kernel runs",
        "use T.alloc_var beforehand to make it a variable, or give the new value another name",
        *([("see also:", location)] if location else []),
    )


def names_of(builder: Builder, holder: object, home: Frame | None = None) -> Names:
    if id(holder) not in builder.objects:
        builder.objects[id(holder)] = (holder, Names(builder, home))
    names: Names = builder.objects[id(holder)][1]
    return names


def is_record(value: object) -> bool:
    """Whether the attributes of `value` may be the author's own state."""
    return not isinstance(
        value, ModuleType | type | FunctionType | Value | Buffer | str | int | float | super
    )


class Attributes:
    """Stands in for an object, so that its attributes behave as local names do."""

    def __init__(self, holder: object, names: Names) -> None:
        object.__setattr__(self, "target", (holder, names))

    def __getattribute__(self, name: str) -> Any:
        holder, names = object.__getattribute__(self, "target")
        return names.read(name, getattr(holder, name))

    def __setattr__(self, name: str, value: object) -> None:
        holder, names = object.__getattribute__(self, "target")
        if hasattr(holder, name):
            names.notice(name, getattr(holder, name))
        result = names.assign(name, value)
        if not isinstance(result, Variable) or result is value:
            setattr(holder, name, result)


class Items:
    """Stands in for a list, tuple or dictionary, so that its items behave as local names do."""

    def __init__(self, holder: Any, names: Names) -> None:
        self._holder, self._names = holder, names

    def __getitem__(self, key: Any) -> Any:
        item = self._holder[key]
        return item if isinstance(key, slice) else self._names.read(self._name(key), item)

    def __setitem__(self, key: Any, value: object) -> None:
        if isinstance(key, slice):
            self._holder[key] = value
            return
        if not isinstance(self._holder, dict) or key in self._holder:
            self._names.notice(self._name(key), self._holder[key])
        result = self._names.assign(self._name(key), value)
        if not isinstance(result, Variable) or result is value:
            self._holder[key] = result

    def _name(self, key: Any) -> Any:
        return key if isinstance(self._holder, dict) else int(key) % len(self._holder)
