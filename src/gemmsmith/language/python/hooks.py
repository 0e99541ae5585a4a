"""What a rewritten function calls in place of Python's own assignment, branching and looping."""

from __future__ import annotations

import builtins
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from gemmsmith.ir import arith
from gemmsmith.ir.expr import Const
from gemmsmith.language.python.bindings import Attributes, Items, Names, is_record, names_of
from gemmsmith.language.tracing import control
from gemmsmith.language.tracing.buffers import Element, Reading, Variable
from gemmsmith.language.tracing.builder import current
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.values import Dtype, Value, condition
from gemmsmith.language.vocabulary import assumptions, loops, parameters, scalars


def _contains(item: Any, items: Any) -> Any:
    if isinstance(item, Value) and isinstance(items, range) and items:
        low, high = sorted((items[0], items[-1]))
        return (low <= item) & (item <= high) & (item % abs(items.step) == low % abs(items.step))
    candidates = items if isinstance(items, tuple | list) else ()
    if any(isinstance(side, Value) for side in (item, *candidates)):
        return reduce(operator.or_, (item == other for other in items), False)
    return item in items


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
    "In": _contains,
    "NotIn": lambda item, items: _negate(_contains(item, items)),
}


class Hooks(Names):
    """Made at the start of each call of a rewritten function."""

    branch = control.Branch
    iterate = control.Iteration
    choose = staticmethod(control.choose)
    logical = staticmethod(control.logical)
    repeat = staticmethod(control.repeat)
    negate = staticmethod(_negate)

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
        """Stands in for `min`, `max`, and the `range` of a `for` statement."""
        if function is builtins.range and self.builder.in_kernel:
            return loops.serial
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
        if not assumptions.require(self.builder, known):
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
