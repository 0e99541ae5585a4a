"""The hooks that a rewritten function calls, and the name bindings that they track."""

from __future__ import annotations

import builtins
import numbers
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith
from gemmsmith.ir.expr import Const
from gemmsmith.language.python import containers
from gemmsmith.language.tracing import control
from gemmsmith.language.tracing.buffers import Buffer, Element, Reading, Variable
from gemmsmith.language.tracing.builder import Frame, TraceBuilder, current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Dtype, Value, condition
from gemmsmith.language.vocabulary import loops, parameters, scalars

# Follows what Python names stand for, since tracing runs each loop body once and both arms of a branch.
#
#     total = 0
#     for i in T.serial(n):
#         total = total + A[i]
#
# Traced naively, this adds one element to zero. So each assignment records the run-time frame it is made in,
# and a use that tracing would get wrong is refused.


@dataclass(eq=False)
class NameBinding:
    """The value of a name, and the frame in which it was bound."""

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


class Namespace:
    """The local names of one call of a function, or the attributes or items of one object."""

    def __init__(self, builder: TraceBuilder, home: Frame | None = None) -> None:
        self.builder = builder
        # The frame of the values that were there before any assignment was seen.
        self.home = home or self._conditional_frame()
        self._history: dict[Hashable, list[NameBinding]] = {}

    def read(self, name: Hashable, value: object) -> Any:
        binding = self._visible(name, self._history_of(name, value))
        loops = [frame for frame in self.builder.top.outwards(binding.frame) if frame.repeats]
        if loops:
            binding.read_by = loops[-1]
        if isinstance(binding.value, set | dict):
            return containers.guarded(binding.value)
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
            NameBinding(value, frame, here()),
        ]
        return value

    def notice(self, name: Hashable, value: object) -> None:
        """Records a value that code which is not rewritten has assigned."""
        self._history_of(name, value)

    def _history_of(self, name: Hashable, value: object) -> list[NameBinding]:
        history = self._history.get(name)
        if not history or history[-1].value is not value:
            home = next(frame for frame in self.home.outwards() if frame.is_open)
            history = self._history[name] = [NameBinding(value, home)]
            self._meet(value, home)
        return history

    def _meet(self, value: object, frame: Frame) -> None:
        """An object is at least as old as the first name for it."""
        if is_record(value):
            names_of(self.builder, value, frame)

    def _in_scope(self, history: list[NameBinding]) -> NameBinding:
        return next((binding for binding in reversed(history) if binding.frame.is_open), history[-1])

    def _visible(self, name: Hashable, history: list[NameBinding]) -> NameBinding:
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


def _stale(name: Hashable, binding: NameBinding) -> CompileError:
    place = "loop" if binding.frame.repeats else "branch"
    return _carried(name, f"is assigned in a run-time {place} and used outside it", binding.location)


def _carried(name: Hashable, problem: str, location: Location | None) -> CompileError:
    shown = f"`{name}`" if isinstance(name, str) else f"item {name!r}"
    return error(
        f"{shown} {problem}, but a plain name cannot change while the kernel runs",
        "use T.alloc_var beforehand to make it a variable, or give the new value another name",
        *([("see also:", location)] if location else []),
    )


def names_of(builder: TraceBuilder, holder: object, home: Frame | None = None) -> Namespace:
    if id(holder) not in builder.objects:
        builder.objects[id(holder)] = (holder, Namespace(builder, home))
    names: Namespace = builder.objects[id(holder)][1]
    return names


def is_record(value: object) -> bool:
    """Whether the attributes of `value` may be the author's own state."""
    return not isinstance(
        value, ModuleType | type | FunctionType | Value | Buffer | str | int | float | super
    )


class Attributes:
    """Stands in for an object, so that its attributes behave as local names do."""

    def __init__(self, holder: object, names: Namespace) -> None:
        object.__setattr__(self, "target", (holder, names))

    def __getattribute__(self, name: str) -> Any:
        holder, names = object.__getattribute__(self, "target")
        if isinstance(holder, set | frozenset | dict) and (method := containers.checked_method(holder, name)):
            return method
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

    def __init__(self, holder: Any, names: Namespace) -> None:
        self._holder, self._names = holder, names

    def __getitem__(self, key: Any) -> Any:
        item = self._holder[containers.checked_key(self._holder, key)]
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


# What a rewritten function calls in place of Python's own assignment, branching and looping.


def _negate(value: Any) -> Any:
    return Value(arith.not_(condition(value))) if isinstance(value, Value) else not value


def _extreme(python: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        items = list(arguments[0] if len(arguments) == 1 else arguments)
        is_ours = not options and any(isinstance(item, Value) for item in items)
        return ours(*items) if is_ours else python(items, **options)

    return call


_EXTREMES = {min: _extreme(min, scalars.minimum), max: _extreme(max, scalars.maximum)}
# By the names of Python's syntax nodes.
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": containers.contains,
    "NotIn": lambda item, items: _negate(containers.contains(item, items)),
}


class Hooks(Namespace):
    """The hooks of one call of a rewritten function."""

    branch = control.Branch
    iterate = control.LoopScope
    choose = staticmethod(control.choose)
    logical = staticmethod(control.logical)
    repeat = staticmethod(control.repeat)
    negate = staticmethod(_negate)
    members = staticmethod(containers.guarded)

    def __init__(self) -> None:
        super().__init__(current())
        self._entry = self.builder.top

    def argument(self, name: str, value: object, by_reference: bool) -> Any:
        if by_reference and isinstance(value, Reading):
            value = value.variable
        elif by_reference and isinstance(value, Element):
            value = Variable(value.node, value.indices)
        return self.rebind(name, value)

    def declare(self, name: str, value: object, annotation: Callable[[], object]) -> Any:
        """A bare annotation of a parameter, as in `A: T.Tensor((M, K), dtype)`."""
        return self.rebind(
            name, value.declare(annotation()) if isinstance(value, parameters.Undeclared) else value
        )

    def convert(self, value: Any, annotation: object) -> Any:
        is_number = isinstance(value, Value | int | float) and not isinstance(value, Variable)
        return annotation(value) if is_number and isinstance(annotation, Dtype) else value

    def attributes(self, holder: object) -> Any:
        return Attributes(holder, names_of(self.builder, holder)) if is_record(holder) else holder

    def items(self, holder: object) -> Any:
        is_container = isinstance(holder, list | tuple | dict)
        return Items(holder, names_of(self.builder, holder)) if is_container else holder

    def builtin(self, function: Any) -> Any:
        """Stands in for `min`, `max`, `set`, `frozenset`, and the `range` of a `for` statement."""
        if function is builtins.range and self.builder.in_kernel:
            return loops.serial
        if function is set or function is frozenset:
            return lambda *items: containers.guarded(function(*items))
        return _EXTREMES.get(function, function)

    def compare(self, left: Any, *steps: tuple[str, Callable[[], Any]]) -> Any:
        right = steps[0][1]()
        result = _COMPARISONS[steps[0][0]](left, right)
        return self.logical("and", result, lambda: self.compare(right, *steps[1:])) if steps[1:] else result

    def holds(self, test: object) -> bool:
        """An `assert`. One about run-time parameters is checked at each launch."""
        known = condition(test)
        if isinstance(known, Const):
            return bool(known.value)
        if not parameters.require(self.builder, known):
            raise error(
                "this assertion can be checked neither when the kernel is compiled nor when it is launched",
                "assert only on sizes and integer parameters, outside run-time loops and branches",
            )
        return True

    def returning(self, value: Any = None) -> Any:
        for frame in self.builder.top.outwards(self._entry):
            if frame.kind != "block":
                raise error(
                    "`return` is inside a run-time loop or branch",
                    "put the rest under `else`; keep a result in T.alloc_var, and return it at the end",
                    ("which begins here:", frame.location),
                )
        return value
