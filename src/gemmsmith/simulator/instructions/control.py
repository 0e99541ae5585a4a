"""Branches and loops. Lanes that part run one side after the other, and meet again at the end."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from gemmsmith.core.errors import DeadlockError, SimulationError
from gemmsmith.ir import machine, walk
from gemmsmith.ir.expr import Const
from gemmsmith.simulator import formats, lanes
from gemmsmith.simulator.budget import Progress
from gemmsmith.simulator.lanes import Value
from gemmsmith.simulator.models import model_of, models
from gemmsmith.simulator.scheduler import Pauses, Wait
from gemmsmith.simulator.state import Step, Warp

if TYPE_CHECKING:
    from gemmsmith.simulator.program import Translator

# A `Loop` that a warp goes round this often is taken to be endless.
ITERATION_LIMIT = 200_000

Body = Callable[[Warp], Pauses]
Rounds = Iterator[tuple[int, dict[object, Value]]]


@models(machine.If, may_poll=True)
def branch(statement: machine.If, scope: Translator) -> Step:
    condition = scope.operand(statement.condition)
    then, otherwise = scope.body(statement.then), scope.body(statement.otherwise)

    def diverge(warp: Warp, taken: int) -> Pauses:
        warp.mask, others = taken, warp.mask & ~taken
        yield from then(warp)
        warp.mask, survivors = others, warp.mask
        yield from otherwise(warp)
        warp.mask |= survivors

    def step(warp: Warp) -> Pauses | None:
        taken = lanes.mask_of(condition(warp)) & warp.mask
        if taken == warp.mask:
            return then(warp)
        if taken:
            return diverge(warp, taken)
        return otherwise(warp) if statement.otherwise else None

    return step


def _iterate(warp: Warp, depth: int, body: Body, rounds: Rounds, trips: int = 0) -> Pauses:
    """Each round names the lanes that are still in range, and the loop's variable.

    `trips` is 0 if unknown.
    """
    progress = Progress(trips, warp.steps)
    warp.loops.append(progress)
    entered, outer_broken = warp.mask, warp.broken
    warp.broken = 0
    for in_range, variables in rounds:
        warp.mask = entered & in_range & ~warp.broken
        if not warp.mask:
            break
        warp.scopes[depth] = variables
        progress.begun += 1
        yield from body(warp)
    warp.loops.pop()
    warp.mask, warp.broken = entered, outer_broken


def _limited(rounds: Rounds, at_once: bool) -> Rounds:
    yield from itertools.islice(rounds, 0 if at_once else ITERATION_LIMIT + 1)
    raise SimulationError(
        f"a loop has more than {ITERATION_LIMIT} iterations, the simulator's limit",
        remedy="simulate a smaller problem",
    )


def _trips(start: int, stop: int, stride: int) -> int:
    return max(-((start - stop) // stride), 0)


@models(machine.For)
def for_loop(statement: machine.For, scope: Translator) -> Step:
    bounds = [scope.operand(bound) for bound in (statement.start, statement.stop, statement.step)]
    descends = isinstance(statement.step, Const) and statement.step.value < 0
    may_end_early = any(isinstance(inner, machine.Break) for inner in walk.statements(statement.body))
    held = formats.storage(statement.var.dtype)
    with scope.scope(loop=True):
        variable = scope.bind(statement.var)
        body = scope.body(statement.body)

    def by_lane(value: Value, stop: Value, stride: Value) -> Rounds:
        going = np.ones(32, bool)
        while True:
            going = going & (value > stop if descends else value < stop)
            yield lanes.mask_of(going), {variable: value.astype(held)}
            value, before = value + stride, value
            # A step past the end of int64 wraps.
            going &= value < before if descends else value > before

    def step(warp: Warp) -> Pauses:
        start, stop, stride = (bound(warp) for bound in bounds)
        if not descends and lanes.mask_of(stride <= 0) & warp.mask:
            raise SimulationError(
                "a loop's step must be positive, or a negative constant",
                remedy="put the loop under an `if` on its step, or count upwards and compute the index",
            )
        if any(isinstance(bound, np.ndarray) for bound in (start, stop, stride)):
            rounds = by_lane(lanes.pick(start, lanes.ALL), stop, stride)
            bounds_by_lane = (lanes.pick(bound, warp.mask).tolist() for bound in (start, stop, stride))
            trips = max(map(_trips, *bounds_by_lane))
        else:
            rounds = ((lanes.ALL, {variable: n}) for n in range(start, stop, stride))
            trips = _trips(start, stop, stride)
        if trips > ITERATION_LIMIT:
            rounds = _limited(rounds, at_once=not may_end_early)
        return _iterate(warp, variable.depth, body, rounds, 0 if may_end_early else trips)

    return step


@models(machine.Loop)
def loop(statement: machine.Loop, scope: Translator) -> Step:
    inside = list(walk.statements(statement.body))
    banks = {scope.bank(inner.target.file) for inner in inside if isinstance(inner, machine.Assign)}
    with scope.scope(loop=True):
        depth, body = scope.depth, scope.body(statement.body)
    polls = all(model_of(inner, scope.target).may_poll for inner in inside)

    def poll(warp: Warp) -> Pauses:
        def state() -> tuple[object, ...]:
            return warp.launch.changes, warp.broken, [warp.banks[bank].values.tobytes() for bank in banks]

        before, mask = state(), warp.mask
        yield from body(warp)
        if state() == before:
            warp.statement, warp.mask = statement, mask
            yield Wait(warp.launch.spinners, lambda: "in a loop, for memory that nothing will change")

    def rounds(warp: Warp) -> Rounds:
        yield from ((lanes.ALL, {}) for _ in itertools.repeat(None, ITERATION_LIMIT))
        raise DeadlockError(
            f"deadlock: {warp.name} has gone round this loop {ITERATION_LIMIT} times, the simulator's limit",
            statement.location,
        )

    return lambda warp: _iterate(warp, depth, poll if polls else body, rounds(warp))


@models(machine.Break, may_poll=True)
@models(machine.Continue, may_poll=True)
def leave(statement: machine.Break | machine.Continue, scope: Translator) -> Step:
    if not scope.in_loop:
        raise SimulationError(f"{type(statement).__name__} outside a loop")

    def step(warp: Warp) -> tuple[()]:
        if isinstance(statement, machine.Break):
            warp.broken |= warp.mask
        warp.mask = 0
        return ()

    return step
