"""Loads, stores and atomics that a thread waits for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import Target
from gemmsmith.ir import machine
from gemmsmith.ir.expr import STORAGE_TYPES, Expr
from gemmsmith.simulator import formats, fragments, lanes, operators
from gemmsmith.simulator.clocks import NOTHING
from gemmsmith.simulator.expressions import Expressions
from gemmsmith.simulator.lanes import ALL, Array
from gemmsmith.simulator.memory import sites
from gemmsmith.simulator.memory.access import Access
from gemmsmith.simulator.memory.sites import Site
from gemmsmith.simulator.models import models, since_hopper
from gemmsmith.simulator.state import Step, Warp, Word

_SPACE_NAMES = {"global": "global", "shared": "shared", "cluster": "shared::cluster"}
# What a step returns to let other warps run.
GIVE_WAY = (None,)


def _has_space(statement: machine.Load | machine.Store | machine.Atomic, target: Target) -> bool:
    return statement.space != "cluster" or target.has_tma


def _vector_size(values: Sequence[Expr]) -> int:
    size = len(values) * values[0].dtype.itemsize
    if (
        len(values) not in (1, 2, 4)
        or size > 16
        or any(value.dtype is not values[0].dtype for value in values)
    ):
        raise SimulationError("a load or store moves 1, 2 or 4 values of one type, and at most 16 bytes")
    return size


def _synchronise(warp: Warp, site: Site, access: Access, order: str, observes: bool) -> None:
    """The ordering effects of a strong access."""
    launch = warp.launch
    released = warp.release(access.lanes) if order in ("release", "acq_rel") else warp.fenced
    for address in dict.fromkeys(site.place.starts.tolist()):
        word = launch.words.setdefault((site.block, address), Word())
        if observes and word.writes:
            warp.clock = warp.clock.including({word: word.writes})
            if order in ("acquire", "acq_rel"):
                warp.acquire(word.released)
            else:
                warp.observed = warp.observed.join(word.released)
        if access.kind != "strong read":
            word.writes += 1
            access.marks.append((word, word.writes))
            word.released = word.released.join(released) if access.kind == "atomic" else released


def _note_change(warp: Warp) -> None:
    warp.launch.changes += 1
    warp.launch.scheduler.wake(warp.launch.spinners)


@models(machine.Load, on=_has_space, may_poll=True)
def load(statement: machine.Load, scope: Expressions) -> Step:
    size, dtype = _vector_size(statement.results), statement.results[0].dtype
    address = scope.operand(statement.address)
    predicate = None if statement.predicate is None else scope.operand(statement.predicate)
    variables = [scope.bind(result) for result in statement.results]
    space, order, name = statement.space, statement.order, f"ld.{_SPACE_NAMES[statement.space]}"
    held, unit, depth, count = formats.storage(dtype), np.dtype(f"V{size}"), scope.depth, len(variables)

    def read(warp: Warp, mask: int) -> Array:
        entered, warp.mask = warp.mask, mask
        addresses, warp.mask = address(warp), entered
        data = np.zeros(32, unit)
        for part, site in sites.resolve(warp, space, addresses, mask, size, writing=False):
            access = Access(warp, "strong read" if order else "read", part, site.place)
            if order:
                _synchronise(warp, site, access, order, observes=True)
            if part == ALL:
                return site.read(access)
            data[lanes.numbers(part)] = site.read(access)
        return data

    def step(warp: Warp) -> tuple[None] | None:
        warp.instructions[name] += 1
        mask = warp.mask if predicate is None else warp.mask & lanes.mask_of(predicate(warp))
        values = (read(warp, mask) if mask else np.zeros(32, unit)).view(held)
        variable_values = warp.scopes[depth]
        if count == 1 and dtype.kind == "int":
            variable_values[variables[0]] = lanes.simplest(values, warp.mask)
        else:
            for place, variable in enumerate(variables):
                variable_values[variable] = values[place::count]
        return GIVE_WAY if order else None

    return step


@models(machine.Store, on=_has_space)
def store(statement: machine.Store, scope: Expressions) -> Step:
    size = _vector_size(statement.values)
    address, values = scope.operand(statement.address), scope.operands(statement.values)
    space, order, name = statement.space, statement.order, f"st.{_SPACE_NAMES[statement.space]}"
    unit = np.dtype(f"V{size}")

    def step(warp: Warp) -> None:
        warp.instructions[name] += 1
        data = values(warp).T.ravel().view(unit)
        for part, site in sites.resolve(warp, space, address(warp), warp.mask, size, writing=True):
            access = Access(warp, "strong write" if order else "write", part, site.place)
            if order:
                _synchronise(warp, site, access, order, observes=False)
                _note_change(warp)
            site.write(access, data if part == ALL else data[lanes.numbers(part)])

    return step


def combine(operator: str, dtype: DType, old: Array, value: Array) -> Array:
    """What an atomic operation leaves in memory."""
    working = dtypes.float32 if dtype in STORAGE_TYPES else dtype
    result = operators.function(operator, working, working)(
        formats.widen(old, dtype), formats.widen(value, dtype)
    )
    return result if working is dtype else formats.cast(result, working, dtype)


def _add_flushing(old: Array, value: Array) -> Array:
    """A float32 atomic addition in global memory, where subnormal numbers count as zero."""
    return formats.flushed(formats.flushed(old) + formats.flushed(value))


@models(machine.Atomic, on=_has_space, may_poll=True)
def atomic(statement: machine.Atomic, scope: Expressions) -> Step:
    dtype, order = statement.value.dtype, statement.order
    if dtype.itemsize < (2 if dtype.is_float else 4):
        raise SimulationError(f"there is no atomic operation on {dtype}")
    address, value = scope.operand(statement.address), scope.operands([statement.value])
    result = None if statement.result is None else scope.bind(statement.result)
    name = f"{'red' if result is None else 'atom'}.{_SPACE_NAMES[statement.space]}"
    held = formats.storage(dtype)
    flushes = (statement.space, statement.operator, dtype) == ("global", "add", dtypes.float32)
    operate = _add_flushing if flushes else partial(combine, statement.operator, dtype)
    observes = result is not None or order in ("acquire", "acq_rel")

    def update(warp: Warp, site: Site, values: Array) -> Array:
        memory, index = site.units.view(held), site.indices
        first = memory[index]
        old = first.copy()
        distinct = len(set(index.tolist())) == len(index)
        for part in [slice(None)] if distinct else [slice(lane, lane + 1) for lane in range(len(index))]:
            old[part] = memory[index[part]]
            memory[index[part]] = operate(old[part], values[part])
        if memory[index].tobytes() != first.tobytes():
            _note_change(warp)
        return old

    def step(warp: Warp) -> tuple[None] | None:
        warp.instructions[name] += 1
        values, old = value(warp)[0], np.zeros(32, held)
        for part, site in sites.resolve(warp, statement.space, address(warp), warp.mask, held.itemsize, True):
            access, active = Access(warp, "atomic", part, site.place), lanes.numbers(part)
            # Tiles of sums would fill the table of words, and publish nothing.
            if observes or order != "relaxed" or dtype.is_integer or warp.fenced is not NOTHING:
                _synchronise(warp, site, access, order, observes)
            site.read(access)
            old[active] = update(warp, site, values[active])
        if result is None:
            return None
        warp.scopes[result.depth][result] = lanes.simplest(old, warp.mask) if dtype.is_integer else old
        return GIVE_WAY

    return step


def _matrix_rows(values: Sequence[Expr]) -> int:
    """The lanes that supply row addresses."""
    if len(values) not in (1, 2, 4) or any(value.dtype is not dtypes.uint32 for value in values):
        raise SimulationError("ldmatrix and stmatrix move 1, 2 or 4 uint32 values")
    return (1 << 8 * len(values)) - 1


@models(machine.LoadMatrix)
def load_matrix(statement: machine.LoadMatrix, scope: Expressions) -> Step:
    mask, address = _matrix_rows(statement.results), scope.operand(statement.address)
    variables, depth = [scope.bind(result) for result in statement.results], scope.depth
    positions = fragments.matrices(len(variables), statement.transposed)

    def step(warp: Warp) -> None:
        warp.matrix_collective("ldmatrix")
        site = sites.in_shared(warp.block, lanes.pick(address(warp), mask), 16, mask)
        data = site.read(Access(warp, "read", mask, site.place))
        warp.converge()
        warp.scopes[depth].update(
            zip(variables, data.view(np.uint16).take(positions).view(np.uint32), strict=True)
        )

    return step


@models(machine.StoreMatrix, on=since_hopper)
def store_matrix(statement: machine.StoreMatrix, scope: Expressions) -> Step:
    mask, address = _matrix_rows(statement.values), scope.operand(statement.address)
    values = scope.operands(statement.values)
    positions = fragments.inverse(fragments.matrices(len(statement.values), statement.transposed), -1)

    def step(warp: Warp) -> None:
        warp.matrix_collective("stmatrix")
        site = sites.in_shared(warp.block, lanes.pick(address(warp), mask), 16, mask)
        data = np.ascontiguousarray(values(warp)).view(np.uint16).take(positions).view("V16")
        site.write(Access(warp, "write", mask, site.place), data)
        warp.converge()

    return step
