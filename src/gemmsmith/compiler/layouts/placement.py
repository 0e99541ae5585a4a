"""Finds the register behind each fragment access of a loop, by trying every slot of every thread."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.layouts.fragment import Layout
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import tile, walk
from gemmsmith.ir.evaluate import tabulate


class ConflictError(Exception):
    """A statement cannot find its elements in its threads' registers. Moving any suspect out may help."""

    def __init__(self, location: Location, *suspects: tile.Buffer) -> None:
        super().__init__()
        self.location = location
        self.suspects = suspects


@dataclass
class LoopPlan:
    layout: Layout
    # The axis of `layout` that each loop variable runs along. None is a variable that is always zero.
    axes: tuple[int | None, ...]
    # The fragment that the layout came from.
    source: tile.Buffer | None
    # For each fragment element in the body, its register in each slot. None is outside the fragment.
    registers: dict[tile.Region, list[int | None]] = field(default_factory=dict)


def fragment_accesses(loop: tile.Parallel) -> list[effects.Access]:
    return list(dict.fromkeys(a for a in effects.accesses(loop.body) if a.region.buffer.scope == "fragment"))


def place(loop: tile.Parallel, plan: LoopPlan, layouts: Mapping[tile.Buffer, Layout]) -> None:
    """Fills in `plan.registers`."""
    accesses = fragment_accesses(loop)
    for region, writes in accesses:
        wanted = _wanted(loop, plan, region)
        if wanted is None:
            raise ConflictError(loop.location, region.buffer)
        found = _locate(loop, plan, region, wanted, layouts[region.buffer], writes)
        if found is None:
            raise ConflictError(loop.location, region.buffer, *([plan.source] if plan.source else []))
        plan.registers[region] = found
    written = [access.region.buffer for access in accesses if access.writes]
    if plan.layout.is_replicated and written and _cannot_repeat(loop):
        raise ConflictError(loop.location, *written)


def _wanted(loop: tile.Parallel, plan: LoopPlan, region: tile.Region) -> NDArray[np.int64] | None:
    """The element that the access means, by slot, rank and axis."""
    indices = plan.layout.indices
    values = {
        var: 0 if axis is None else indices[..., axis] for var, axis in zip(loop.vars, plan.axes, strict=True)
    }
    wanted = np.empty((*plan.layout.held.shape, len(region.origin)), dtype=np.int64)
    for axis, index in enumerate(region.origin):
        if (table := tabulate(index, values)) is None:
            return None
        wanted[..., axis] = table
    return wanted


def _locate(
    loop: tile.Parallel,
    plan: LoopPlan,
    region: tile.Region,
    wanted: NDArray[np.int64],
    layout: Layout,
    writes: bool,
) -> list[int | None] | None:
    active = plan.layout.held & layout.contains(wanted)
    if (active != plan.layout.held).any() and not _has_condition(loop):
        raise CompileError(
            f"this loop reaches outside `{region.buffer.name}`, whose shape is {layout.shape}",
            loop.location,
            remedy="shorten the loop, or guard the access with `if`",
        )
    if active[:, layout.threads :].any():
        return None
    threads = min(layout.threads, plan.layout.threads)
    registers: list[int | None] = []
    for slots, users in zip(wanted[:, :threads] - layout.offsets[:threads], active[:, :threads], strict=True):
        needed = slots[users]
        register = layout.slot_numbers.get(tuple(needed[0].tolist())) if len(needed) else None
        if len(needed) and (register is None or (needed != needed[0]).any()):
            return None
        registers.append(register)
    return registers if not writes or _writes_every_copy_once(plan, wanted, active, layout) else None


def _writes_every_copy_once(
    plan: LoopPlan, wanted: NDArray[np.int64], active: NDArray[np.bool_], layout: Layout
) -> bool:
    elements = np.unique(_flat(wanted[active], layout.shape))
    iterations = np.unique(_flat(plan.layout.indices[active], plan.layout.shape))
    copies = np.isin(_flat(layout.indices[layout.held], layout.shape), elements).sum()
    return bool(len(elements) == len(iterations) and copies == active.sum())


def _flat(indices: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray[np.int64]:
    flat = np.zeros(len(indices), dtype=np.int64)
    for axis, extent in enumerate(shape):
        flat = flat * extent + indices[:, axis]
    return flat


def _has_condition(loop: tile.Parallel) -> bool:
    statements = list(walk.statements(loop.body))
    nodes = (node for statement in statements for expr in walk.expressions(statement) for node in expr.walk())
    guards = any(effects.guard(node, 1) is not None for node in nodes)
    return guards or any(isinstance(statement, tile.If) for statement in statements)


def _cannot_repeat(loop: tile.Parallel) -> bool:
    """Whether threads that run one iteration would see one another's effects, or each add it to a sum."""
    first = {access.storage: access for access in reversed(list(effects.accesses(loop.body)))}
    return any(
        buffer.scope in ("global", "shared") or (buffer.scope == "local" and not first[buffer].writes)
        for buffer in effects.read(loop.body) & effects.written(loop.body)
    )
