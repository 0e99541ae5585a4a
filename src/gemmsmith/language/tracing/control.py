"""Branches, `while` loops and jumps: plain Python where the condition is known, and otherwise statements."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, tile
from gemmsmith.ir.arith import Operand
from gemmsmith.ir.expr import Const, Expr
from gemmsmith.language.tracing.builder import Frame, TraceBuilder, current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import (
    Derivation,
    Value,
    choices_of,
    common_type,
    condition,
    operand,
    typed,
)

Jump = Literal["break", "continue"]
# A loop that Python has run this often is taken never to end.
_MOST_ITERATIONS = 1 << 16


class Branch:
    """One `if`. Rewritten code asks `then()` and `otherwise()` which arms to trace, and calls `end()`."""

    def __init__(self, test: object) -> None:
        self._builder, self._condition = current(), condition(test)
        self._arms: list[Frame] = []

    def then(self) -> bool:
        if isinstance(self._condition, Const):
            return bool(self._condition.value)
        self._arms.append(self._builder.open("branch", self._condition))
        return True

    def otherwise(self) -> bool:
        if isinstance(self._condition, Const):
            return not self._condition.value
        self._builder.close(self._arms[0])
        self._arms[0].alternative = self._builder.open("branch", arith.not_(self._condition))
        self._arms.append(self._arms[0].alternative)
        return True

    def end(self) -> None:
        if self._arms:
            self._builder.close(self._arms[-1])
            bodies = [arm.body() for arm in self._arms]
            if any(bodies):
                self._builder.emit(tile.If(self._condition, *bodies, location=self._arms[0].location))


def choose(test: object, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`. It is a select, or a branch if a side makes statements."""
    builder, chosen = current(), condition(test)
    if isinstance(chosen, Const):
        return then() if chosen.value else otherwise()
    frames, sides = [], []
    for guard, compute in ((chosen, then), (arith.not_(chosen), otherwise)):
        frame, result = builder.open("branch", guard), compute()
        frames.append(frame)
        sides.append([_side(item) for item in (result if isinstance(result, tuple) else [result])])
        builder.close(frame)
    results = _merge(builder, chosen, frames, list(zip(*sides, strict=True)))
    return tuple(results) if isinstance(result, tuple) else results[0]


class _Side(NamedTuple):
    """What one arm gives, taken while the arm is open."""

    usual: Operand
    # The same in float64, if it has no floating type of its own.
    precise: Operand | None
    choices: tuple[int | float, ...]


def _side(value: object) -> _Side:
    usual = operand(value)
    if isinstance(value, Value) and value.derivation is not None:
        return _Side(usual, typed(value, dtypes.float64), choices_of(value))
    return _Side(
        usual, None if isinstance(usual, Expr) and usual.dtype.is_float else usual, choices_of(value)
    )


def _merge(
    builder: TraceBuilder, chosen: Expr, arms: list[Frame], pairs: list[tuple[_Side, ...]]
) -> list[Value]:
    location, branches = here(), any(arm.body() for arm in arms)

    def merged(items: list[Operand], dtype: DType) -> Expr:
        converted = [arith.cast(item, dtype) for item in items]
        if not branches:
            return arith.select(chosen, *converted)
        node = tile.Buffer("choice", "local", dtype, (), location)
        for arm, item in zip(arms, converted, strict=True):
            arm.statements.append(tile.Store(node, (), item, location=location))
        return tile.Load(node, (), dtype=dtype)

    exprs: list[tuple[Expr, Expr | None]] = []
    for pair in pairs:
        dtype = common_type([side.usual for side in pair])
        precise = [side.precise if side.precise is not None else side.usual for side in pair]
        usual = merged(precise if dtype is dtypes.float64 else [side.usual for side in pair], dtype)
        is_default = dtype is dtypes.float32 and all(side.precise is not None for side in pair)
        exprs.append((usual, merged(precise, dtypes.float64) if is_default else None))
    if branches:
        builder.emit(tile.If(chosen, arms[0].body(), arms[1].body(), location=location))
    results = [Value(usual) for usual, _ in exprs]
    for result, (_, wide), (a, b) in zip(results, exprs, pairs, strict=True):
        result.derivation = (
            None if wide is None else Derivation(lambda x: x, (Value(wide),), a.choices + b.choices)
        )
    return results


def logical(operator: Literal["and", "or"], left: Any, right: Callable[[], Any]) -> Any:
    """Python's `and` and `or`, which give one of their operands."""
    builder, test = current(), condition(left)
    if isinstance(test, Const):
        return right() if bool(test.value) == (operator == "and") else left
    frame = builder.open("branch", test if operator == "and" else arith.not_(test))
    other = right()
    first, second = _side(left), _side(other if isinstance(other, Value | numbers.Real) else bool(other))
    builder.close(frame)
    if not frame.body() and common_type((first.usual, second.usual)) is dtypes.bool_:
        return Value(arith.apply(operator, first.usual, second.usual))
    order = 1 if operator == "and" else -1
    return _merge(
        builder, test, [frame, Frame("branch", frame.location)][::order], [(second, first)[::order]]
    )[0]


def repeat(test: Callable[[], object] | None) -> Iterator[None]:
    """`while test()`, or `while True`. Python runs the iterations for which it knows the test."""
    builder = current()
    for _ in range(_MOST_ITERATIONS):
        frame = builder.open("loop")
        going = arith.TRUE if test is None else condition(test())
        if not isinstance(going, Const) or (test is None and builder.in_kernel):
            if not isinstance(going, Const):
                leave = (tile.Break(location=frame.location),)
                builder.emit(tile.If(arith.not_(going), leave, location=frame.location))
            yield
            builder.close(frame)
            builder.emit(tile.Loop(frame.body(), location=frame.location))
            return
        builder.close(frame)
        for statement in frame.body():
            builder.emit(statement)
        if not going.value:
            return
        yield
    raise error(
        "this loop's condition is known when the kernel is compiled, and never becomes false",
        "use T.alloc_var for what the condition reads, or write `while True` and `break`",
    )


class LoopScope:
    """One `for` or `while` statement, over anything: it gives `break` and `continue` their meaning."""

    def __init__(self, items: Iterable[Any], has_else: bool) -> None:
        self._builder, self._items, self._has_else = current(), items, has_else
        self._outside = self._inside = self._builder.top
        self._jumps: dict[Jump, tuple[Frame, CompileError]] = {}

    def __iter__(self) -> Iterator[Any]:
        resumed = 0
        for item in self._items:
            self._check_jumps(resumed, finished=False)
            self._inside = self._builder.top
            if isinstance(self._items, enumerate | zip) and self._run_time_loops():
                raise error(
                    f"`{type(self._items).__name__}` sees only one step of a run-time loop",
                    "use the loop's own index, count in a T.alloc_var, or loop over `list(range(n))`",
                )
            yield item
            resumed = self._builder.effects
        self._check_jumps(resumed, finished=True)

    def is_python(self) -> bool:
        """Whether Python itself can make a jump from here."""
        return self._builder.top is self._outside

    def jump(self, kind: Jump) -> bool:
        """Emits the jump, and says whether it always happens, which makes the rest of the body dead."""
        always = self._builder.top is self._inside
        if always and kind == "continue":
            return True
        loop = self._target(kind)
        refusal = error(
            f"`{kind}` would not resume this loop's generator where Python would",
            "put the rest of the body under an `if`, or end the generator's one loop with its `yield`",
        )
        self._jumps[kind] = (loop, refusal)
        self._builder.emit((tile.Break if kind == "break" else tile.Continue)(location=here()))
        return always

    def _run_time_loops(self) -> list[Frame]:
        """Those that the iterable has opened around the present item, innermost first."""
        return [frame for frame in self._inside.outwards(self._outside) if frame.repeats]

    def _target(self, kind: Jump) -> Frame:
        loops = self._run_time_loops()
        if not loops:
            problem = "depends on a run-time condition, but its loop is run by Python"
        elif loops[0].kind == "parallel":
            problem = "is in T.Parallel, whose iterations have no order"
        elif kind == "break" and len(loops) > 1:
            problem = "would leave several nested loops"
        elif kind == "break" and self._has_else:
            problem = "leaves a run-time loop that has an `else`"
        else:
            return loops[0]
        raise error(f"`{kind}` {problem}", "put the rest of the body under an `if`, or use one T.serial loop")

    def _check_jumps(self, resumed: int, finished: bool) -> None:
        """A jump acts on the generator's loop, so the generator may do nothing that it would disturb."""
        for kind, (loop, refusal) in self._jumps.items():
            if kind == "break" and (not finished or self._builder.effects != loop.effects_at_close):
                raise refusal
            if kind == "continue" and (loop.is_open or loop.effects_at_close != resumed):
                raise refusal
        self._jumps.clear()
