"""Models of control flow, variables and register assignments."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from gemmsmith.core.errors import DeadlockError, SimulationError
from gemmsmith.ir import machine, walk
from gemmsmith.ir.expr import Const, Expr
from gemmsmith.simulator import formats, lanes, registers
from gemmsmith.simulator.expressions import Expressions, Node, inspector, rows, undefined_lanes
from gemmsmith.simulator.lanes import ALL, Value
from gemmsmith.simulator.memory.spaces import RANK_SHIFT
from gemmsmith.simulator.program import Body, FusedSteps, Translator, model_of, models, since_hopper
from gemmsmith.simulator.scheduler import Pauses, Progress, Sleep
from gemmsmith.simulator.state import Step, Warp

# Branches and loops. Lanes that part run one side after the other, and meet again at the end.

# A `Loop` that a warp goes round this often is taken to be endless.
ITERATION_LIMIT = 200_000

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
    may_end_early = bool(walk.find(statement.body, machine.Break))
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
            yield Sleep(warp.launch.spinners, lambda: "in a loop, for memory that nothing will change")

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


# Statements that bind variables and assign registers.

# Evaluation recurses, so long chains of variables are cut.
_TALLEST_ALIAS = 32


def _mark_undefined(warp: Warp, variable: Node, missing: int) -> None:
    if missing:
        warp.undefined_variables[variable] = (missing, warp.last_undefined)
    else:
        warp.undefined_variables.pop(variable, None)


@models(machine.Let, may_poll=True)
def let(statement: machine.Let, scope: Expressions) -> Step | None:
    value = scope.node(statement.value)
    # What reads no register is the same whenever it is computed, so it needs no step of its own.
    if not value.reads and value.height < _TALLEST_ALIAS:
        scope.alias(statement.var, value)
        return None
    _check_types(statement.var.name, statement.var, value)
    variable = scope.bind(statement.var, value.from_registers)
    evaluate, inspect, depth = value.evaluate, inspector([value]), variable.depth

    def step(warp: Warp) -> None:
        if inspect(warp):
            _mark_undefined(warp, variable, undefined_lanes(value, warp, {}) & warp.mask)
        warp.scopes[depth][variable] = evaluate(warp)

    return step


def _check_types(name: str, target: Expr, value: Node) -> None:
    if target.dtype is not value.dtype:
        raise SimulationError(f"`{name}` holds {target.dtype}, but is given {value.dtype}")


def _fixed_position(register: machine.Register, scope: Expressions) -> int | None:
    index = scope.node(register.index)
    return index.detail if index.operator == "constant" and 0 <= index.detail < register.file.size else None


class _Assignments(FusedSteps):
    """Assignments to fixed registers that run at once, since none uses or repeats an earlier one."""

    def __init__(self, first: machine.Assign, scope: Expressions) -> None:
        self._first, self._scope = first, scope
        self._bank, self._written = scope.bank(first.target.file), 0
        self._values: dict[int, Node] = {}
        self.take(first)

    def take(self, statement: machine.Statement) -> bool:
        if not isinstance(statement, machine.Assign) or statement.location != self._first.location:
            return False
        position, value = _fixed_position(statement.target, self._scope), self._scope.node(statement.value)
        if position is None or statement.target.file is not self._first.target.file:
            return False
        if position in self._values or self._written & value.reads.get(self._bank, 0):
            return False
        _check_types(statement.target.file.name, statement.target, value)
        self._values[position] = value
        self._written |= registers.span(position, 1)
        return True

    def step(self) -> Step:
        first, number, written, values = self._first, self._bank, self._written, self._values
        index = np.array(list(values)) if len(values) > 1 else next(iter(values))
        evaluate, inspect = rows(list(values.values())), inspector(list(values.values()))

        def step(warp: Warp) -> None:
            bank, mask, missing = warp.banks[number], warp.mask, 0
            if inspect(warp):
                for position, value in values.items():
                    missing |= (undefined_lanes(value, warp, {}) & mask) << 32 * position
            result = evaluate(warp)
            bank.note_write(first, written, mask)
            if missing:
                bank.undefined |= missing
            bank.values[index] = (
                result if mask == ALL else np.where(lanes.flags(mask), result, bank.values[index])
            )

        return step


@models(machine.Assign, may_poll=True)
def assign(statement: machine.Assign, scope: Expressions) -> Step | FusedSteps:
    if _fixed_position(statement.target, scope) is not None:
        return _Assignments(statement, scope)
    number, value = scope.bank(statement.target.file), scope.node(statement.value)
    _check_types(statement.target.file.name, statement.target, value)
    index, inspect = scope.operand(statement.target.index), inspector([value])

    def step(warp: Warp) -> None:
        bank, positions = warp.banks[number], lanes.groups(index(warp), warp.mask)
        missing = undefined_lanes(value, warp, {}) if inspect(warp) else 0
        result = value.evaluate(warp)
        for position, mask in positions.items():
            bank.check_index(position)
            bank.note_write(statement, registers.span(position, 1), mask)
            bank.undefined |= (missing & mask) << 32 * position
            np.copyto(bank.values[position], result, where=lanes.flags(mask))

    return step


@models(machine.ReadParameter)
def read_parameter(statement: machine.ReadParameter, scope: Expressions) -> Step:
    entry, variable = scope.operand(statement.entry), scope.bind(statement.result)

    def step(warp: Warp) -> None:
        number = lanes.uniform(entry(warp), warp.mask, "an entry's number")
        warp.scopes[variable.depth][variable] = warp.launch.entry(number).parameters[statement.position]

    return step


@models(machine.Shuffle, may_poll=True)
def shuffle(statement: machine.Shuffle, scope: Expressions) -> Step:
    value, operand = scope.node(statement.value), scope.operand(statement.operand)
    if value.dtype.itemsize != 4:
        raise SimulationError(f"shfl.sync moves 32 bits, not {value.dtype}")
    inspect, variable = inspector([value]), scope.bind(statement.result, from_registers=True)
    own = lanes.LANE if statement.mode == "bfly" else np.zeros_like(lanes.LANE)

    def step(warp: Warp) -> None:
        warp.collective_of("shfl.sync", statement.mask)
        sources, missing = (own ^ operand(warp)) & 31, ALL & ~warp.mask
        if inspect(warp) or missing:
            warp.last_undefined = "(of a lane that takes no part)"
            missing |= undefined_lanes(value, warp, {})
            _mark_undefined(warp, variable, lanes.mask_of(lanes.flags(missing)[sources]) & warp.mask)
        held = value.evaluate(warp)
        warp.scopes[variable.depth][variable] = held[sources] if np.size(held) == 32 else held

    return step


@models(machine.Vote, may_poll=True)
def vote(statement: machine.Vote, scope: Expressions) -> Step:
    condition, variable = scope.operand(statement.condition), scope.bind(statement.result)

    def step(warp: Warp) -> None:
        warp.collective_of("vote.sync", statement.mask)
        warp.scopes[variable.depth][variable] = lanes.mask_of(condition(warp)) & warp.mask

    return step


@models(machine.Elect, on=since_hopper, may_poll=True)
def elect(statement: machine.Elect, scope: Expressions) -> Step:
    variable, elected = scope.bind(statement.result), lanes.flags(1)

    def step(warp: Warp) -> None:
        warp.collective("elect.sync")
        warp.scopes[variable.depth][variable] = elected

    return step


@models(machine.MapShared, on=since_hopper)
def map_shared(statement: machine.MapShared, scope: Expressions) -> Step:
    address, rank = scope.operand(statement.address), scope.operand(statement.rank)
    variable = scope.bind(statement.result)

    def step(warp: Warp) -> None:
        warp.instructions["mapa"] += 1
        offset = address(warp) & (1 << RANK_SHIFT) - 1
        warp.scopes[variable.depth][variable] = offset | (rank(warp) & 127) << RANK_SHIFT

    return step


# Printing and assertions.


@models(machine.Print)
def print_line(statement: machine.Print, scope: Expressions) -> Step:
    parts = [part if isinstance(part, str) else scope.operands([part]) for part in statement.parts]

    def step(warp: Warp) -> None:
        warp.instructions["printf"] += 1
        columns = [[part] * 32 if isinstance(part, str) else _spelt(part(warp)[0]) for part in parts]
        for lane in lanes.numbers(warp.mask).tolist():
            print("".join(column[lane] for column in columns))

    return step


def _spelt(values: lanes.Array) -> list[str]:
    form = {"float32": ".9g", "float64": ".17g"}.get(values.dtype.name, "d")
    return [format(value, form) for value in values.tolist()]


@models(machine.Trap)
def trap(statement: machine.Trap, scope: Expressions) -> Step:
    def step(warp: Warp) -> None:
        raise SimulationError(f"assertion failed in {lanes.describe(warp.mask)}: {statement.message}")

    return step
