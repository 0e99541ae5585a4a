"""Statements that bind variables and assign registers."""

from __future__ import annotations

import numpy as np

from gemmsmith.core.errors import SimulationError
from gemmsmith.ir import machine
from gemmsmith.ir.expr import Expr
from gemmsmith.simulator import lanes, registers
from gemmsmith.simulator.expressions import Expressions, Node, inspector, rows, undefined_lanes
from gemmsmith.simulator.lanes import ALL
from gemmsmith.simulator.memory.shared import RANK_SHIFT
from gemmsmith.simulator.models import Run, models, since_hopper
from gemmsmith.simulator.state import Step, Warp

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


class _Assignments(Run):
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
def assign(statement: machine.Assign, scope: Expressions) -> Step | Run:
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
        warp.collective("shfl.sync")
        sources, missing = (own ^ operand(warp)) & 31, ALL & ~warp.mask
        if inspect(warp) or missing:
            warp.last_undefined = "(of a lane that the warp lacks)"
            missing |= undefined_lanes(value, warp, {})
            _mark_undefined(warp, variable, lanes.mask_of(lanes.flags(missing)[sources]) & warp.mask)
        held = value.evaluate(warp)
        warp.scopes[variable.depth][variable] = held[sources] if np.size(held) == 32 else held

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
