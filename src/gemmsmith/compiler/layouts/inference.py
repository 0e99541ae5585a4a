"""Layout inference for fragments, and for the loops that access them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.analysis.transfers import memory_accesses, run_of
from gemmsmith.compiler.layouts import tensor_memory
from gemmsmith.compiler.layouts.fragment import FragmentLayout, spread
from gemmsmith.compiler.limits import MOST_REGISTERS
from gemmsmith.compiler.products import GemmOperand, MmaProduct
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, linear, tile, walk
from gemmsmith.ir.evaluate import tabulate
from gemmsmith.ir.expr import Var

# Finds the register behind each fragment access of a loop, by trying every slot of every thread.


class ConflictError(Exception):
    """A statement cannot find its elements in its threads' registers. Moving any suspect out may help."""

    def __init__(
        self,
        location: Location,
        *suspects: tile.Buffer,
        reason: str = "needs elements that other threads hold",
    ) -> None:
        super().__init__()
        # Completes "this line ...".
        self.reason = reason
        self.location = location
        self.suspects = suspects


@dataclass
class LoopPlan:
    layout: FragmentLayout
    # The axis of `layout` that each loop variable runs along. None is a variable that is always zero.
    axes: tuple[int | None, ...]
    # The fragment that the layout came from.
    source: tile.Buffer | None
    # For each fragment element in the body, its register in each slot. None is outside the fragment.
    registers: dict[tile.Region, list[int | None]] = field(default_factory=dict)


def fragment_accesses(loop: tile.Parallel) -> list[effects.BufferAccess]:
    return list(dict.fromkeys(a for a in effects.accesses(loop.body) if a.region.buffer.scope == "fragment"))


def place(loop: tile.Parallel, plan: LoopPlan, layouts: Mapping[tile.Buffer, FragmentLayout]) -> None:
    """Fills in `plan.registers`."""
    accesses = fragment_accesses(loop)
    for region, writes in accesses:
        wanted = _wanted(loop, plan, region)
        if wanted is None:
            raise ConflictError(loop.location, region.buffer, reason="picks its elements at run time")
        found = _locate(loop, plan, region, wanted, layouts[region.buffer], writes)
        if found is None:
            raise ConflictError(loop.location, region.buffer, *([plan.source] if plan.source else []))
        plan.registers[region] = found
    written = [access.region.buffer for access in accesses if access.writes]
    if plan.layout.is_replicated and written and _cannot_repeat(loop):
        raise ConflictError(
            loop.location, *written, reason="would run in several threads that each hold a copy"
        )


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
    layout: FragmentLayout,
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
    plan: LoopPlan, wanted: NDArray[np.int64], active: NDArray[np.bool_], layout: FragmentLayout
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
    return any(
        isinstance(statement, tile.If) or any(map(effects.has_guard, walk.expressions(statement)))
        for statement in walk.statements(loop.body)
    )


def _cannot_repeat(loop: tile.Parallel) -> bool:
    """Whether threads that run one iteration would see one another's effects, or each add it to a sum."""
    first = {access.storage: access for access in reversed(list(effects.accesses(loop.body)))}
    return any(
        buffer.scope in ("global", "shared") or (buffer.scope == "local" and not first[buffer].writes)
        for buffer in effects.read(loop.body) & effects.written(loop.body)
    )


# Gives every fragment a layout, and every loop over fragments an iteration for each slot of each thread.
#
# Products and tensor memory fix the layouts of their operands. A loop takes the layout of a fragment that it
# covers and passes it on to the others that it touches. When nothing more follows, the largest loop left gets
# a default. `place` then checks by enumeration that each thread holds what it touches, so these rules
# need only be good guesses.

# For each axis of an access: the loop variable in its index, if any, and the constant added to that.
Pattern = list[tuple[Var | None, int]]


@dataclass
class Fragments:
    products: Mapping[tile.Gemm, MmaProduct]
    layouts: dict[tile.Buffer, FragmentLayout] = field(default_factory=dict)
    loops: dict[tile.Parallel, LoopPlan] = field(default_factory=dict)
    # For each loop that was left to a fragment's owners, the threads that reach it as its author wrote it.
    handed: dict[tile.Statement, Group] = field(default_factory=dict)

    def registers(self, region: tile.Region, layout: FragmentLayout) -> list[int] | None:
        """The register of each slot of `layout`, which spans the region, if the fragment holds them so."""
        own = self.layouts[region.buffer]
        origin = [arith.constant(start) for start in region.origin]
        if None in origin or _significant(own) != _significant(layout):
            return None
        slots = (tuple(a + (b or 0) for a, b in zip(slot, origin, strict=True)) for slot in layout.slots)
        found = [own.slot_numbers.get(slot, -1) for slot in slots]
        return None if -1 in found else found


def accumulator_layout(gemm: tile.Gemm, product: MmaProduct) -> FragmentLayout:
    """Over all the axes of `gemm.c`."""
    return product.accumulator.select([*[None] * (len(gemm.c.extents) - 2), 0, 1])


def operand_layout(operand: GemmOperand, over_extent_and_k: FragmentLayout) -> FragmentLayout:
    """Over all the axes of the operand's region."""
    leading: list[int | None] = [None] * (len(operand.region.extents) - 2)
    return over_extent_and_k.select([*leading, *((0, 1) if operand.k_major else (1, 0))])


def infer(body: tile.Body, groups: Groups, products: Mapping[tile.Gemm, MmaProduct]) -> Fragments:
    """Raises `ConflictError` if no layouts are found that suit every use."""
    result = Fragments(products)
    for gemm, product in products.items():
        require(result, gemm, gemm.c, accumulator_layout(gemm, product), consecutive=True)
    for gemm, product in products.items():
        if product.a.buffer.scope == "fragment":
            require(result, gemm, gemm.a, operand_layout(product.a, product.a_layout))
        if product.b.buffer.scope == "fragment":
            require(result, gemm, gemm.b, operand_layout(product.b, product.b_layout))
    statements = [statement for statement in walk.statements(body) if statement in groups]
    for copy in (statement for statement in statements if isinstance(statement, tile.Copy)):
        region, held = tensor_memory.sides(copy)
        result.layouts[held.buffer] = tensor_memory.move_layout(
            region, tensor_memory.movers(copy, groups).size
        )
    loops = [s for s in statements if isinstance(s, tile.Parallel) and fragment_accesses(s)]
    reductions = [statement for statement in statements if isinstance(statement, tile.Reduce)]
    _Propagation(result, groups, loops, reductions).run()
    for loop in loops:
        place(loop, result.loops[loop], result.layouts)
    return result


def require(
    fragments: Fragments,
    user: tile.Statement,
    region: tile.Region,
    layout: FragmentLayout,
    *,
    consecutive: bool = False,
) -> None:
    """An instruction needs the region in this layout, and perhaps in registers that follow one another."""
    buffer = region.buffer
    if buffer not in fragments.layouts and _tiles(layout, buffer):
        fragments.layouts[buffer] = layout.repeated(buffer.extents)
    found = fragments.registers(region, layout) if buffer in fragments.layouts else None
    if found is None or (consecutive and found != list(range(found[0], found[0] + len(found)))):
        raise ConflictError(user.location, buffer, reason="needs it in another layout than its other uses")


class _Propagation:
    def __init__(
        self, result: Fragments, groups: Groups, loops: list[tile.Parallel], reductions: list[tile.Reduce]
    ) -> None:
        self.layouts, self.plans = result.layouts, result.loops
        self.groups, self.loops, self.reductions = groups, loops, reductions
        self.folded = {reduce.destination.buffer for reduce in reductions}
        self.accesses = {loop: fragment_accesses(loop) for loop in loops}

    def run(self) -> None:
        for loop in self.loops:
            # A thread's iterations are unrolled, so they must be known and few.
            most = MOST_REGISTERS * self.groups[loop].size
            if None in map(arith.constant, loop.extents) or math.prod(_extents(loop)) > most:
                buffer = self.accesses[loop][0].region.buffer
                raise ConflictError(loop.location, buffer, reason="is a loop too long, or of run-time length")
        while True:
            while self._spread_once():
                pass
            waiting = [loop for loop in self.loops if loop not in self.plans]
            if not waiting:
                break
            self._adopt(loop := max(waiting, key=self._precedence), self._default(loop))
        for loop in self.loops:
            for region, _ in self.accesses[loop]:
                if region.buffer not in self.layouts:
                    raise ConflictError(loop.location, region.buffer)

    def _spread_once(self) -> bool:
        before = len(self.layouts), len(self.plans)
        for reduce in self.reductions:
            if (source := self.layouts.get(reduce.source.buffer)) is not None:
                kept = [axis for axis in range(len(source.shape)) if axis != reduce.axis]
                self.layouts.setdefault(reduce.destination.buffer, source.select(kept))
        for loop in self.loops:
            if loop not in self.plans and (plan := self._borrow(loop)) is not None:
                self._adopt(loop, plan)
        return before != (len(self.layouts), len(self.plans))

    def _borrow(self, loop: tile.Parallel) -> LoopPlan | None:
        """The layout of a fragment that the loop covers. Every copy of a written one must take part."""
        extents = dict(zip(loop.vars, _extents(loop), strict=True))
        for region, _ in sorted(self.accesses[loop], key=lambda access: not access.writes):
            layout, pattern = self.layouts.get(region.buffer), _pattern(region, loop)
            if layout is None or pattern is None:
                continue
            axes = {var: axis for axis, (var, _) in enumerate(pattern) if var is not None}
            origin = [start for _, start in pattern]
            shape = [1 if var is None else extents[var] for var, _ in pattern]
            inside = all(0 <= a <= whole - n for a, n, whole in zip(origin, shape, layout.shape, strict=True))
            if inside and all(var in axes or extent == 1 for var, extent in extents.items()):
                return LoopPlan(layout.window(origin, shape), tuple(map(axes.get, loop.vars)), region.buffer)
        return None

    def _adopt(self, loop: tile.Parallel, plan: LoopPlan) -> None:
        self.plans[loop] = plan
        axes = dict(zip(loop.vars, plan.axes, strict=True))
        for region, _ in self.accesses[loop]:
            buffer, pattern = region.buffer, _pattern(region, loop)
            if buffer in self.layouts or buffer in self.folded or pattern is None:
                continue
            part = plan.layout.select([None if var is None else axes[var] for var, _ in pattern])
            if (
                _tiles(part, buffer)
                and not _is_wasteful(part, buffer)
                and all(at % n == 0 for (_, at), n in zip(pattern, part.shape, strict=True))
            ):
                self.layouts[buffer] = part.repeated(buffer.extents)

    def _precedence(self, loop: tile.Parallel) -> tuple[int, bool, bool]:
        has_inner_loop = any(isinstance(statement, tile.For) for statement in loop.body)
        return math.prod(_extents(loop)), has_inner_loop, bool(memory_accesses(loop))

    def _default(self, loop: tile.Parallel) -> LoopPlan:
        extents = _extents(loop) or (1,)
        axis, vector = run_of(loop)
        layout = spread(extents, self.groups.working(loop, "this loop").size, axis, min(vector, 8))
        return LoopPlan(layout, tuple(range(len(loop.vars))), None)


def _extents(loop: tile.Parallel) -> tuple[int, ...]:
    return tuple(arith.constant(extent) or 0 for extent in loop.extents)


def _pattern(region: tile.Region, loop: tile.Parallel) -> Pattern | None:
    pattern: Pattern = []
    for index in region.origin:
        terms, offset = linear.linear(index)
        var = next((var for var in loop.vars if terms == {var: 1}), None)
        if terms and (var is None or any(var is seen for seen, _ in pattern)):
            return None
        pattern.append((var, offset))
    return pattern


def _tiles(part: FragmentLayout, buffer: tile.Buffer) -> bool:
    if part.shape == buffer.extents:
        return True
    return bool(part.held.all()) and all(n % m == 0 for n, m in zip(buffer.extents, part.shape, strict=True))


def _is_wasteful(part: FragmentLayout, buffer: tile.Buffer) -> bool:
    """Whether the buffer would take far more registers than its share. A whole broadcast may take more."""
    slots = len(part.slots) * buffer.size // math.prod(part.shape)
    return part.is_replicated and slots > max(
        4 * buffer.size // part.threads, 128 if part.shape == buffer.extents else 32
    )


def _significant(layout: FragmentLayout) -> Iterable[object]:
    return [digit for digit in layout.digits if digit.size > 1]
