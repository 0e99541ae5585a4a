"""Lowering of ordinary statements, for several independent iterations in step.

Each statement is emitted for all the iterations before the next one is. Neighbouring accesses then meet and
become vectors, and a thread's loads are all in flight before it uses the first. Code outside any `Parallel`
loop is the case of a single iteration.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass

from gemmsmith.compiler.analysis import effects
from gemmsmith.compiler.layouts.inference import LoopPlan
from gemmsmith.compiler.lowering import memory
from gemmsmith.compiler.lowering.context import LoweringContext
from gemmsmith.compiler.lowering.memory import GuardedElement, store_matrices
from gemmsmith.compiler.simplify import trips
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import arith, linear, machine, tile, walk
from gemmsmith.ir.expr import Const, Expr, Var

# The iterations that run in step, each of which may hold loaded values in registers.
BATCH = 32
LONG_BODY = 24


@dataclass(frozen=True)
class Iteration:
    values: MutableMapping[Var, Expr]
    # Its slot in the loop's layout.
    slot: int = 0


@dataclass(frozen=True)
class Batch:
    context: LoweringContext
    iterations: Sequence[Iteration]
    plan: LoopPlan | None = None
    # Where threads repeat an iteration, true in the one that writes memory.
    writes_memory: Expr = arith.TRUE
    # Whether all lanes of a warp are sure to be here, with indices that differ only through the lane number.
    whole_warps: bool = False

    @staticmethod
    def single(context: LoweringContext) -> Batch:
        return Batch(context, [Iteration(context.values)])

    def branch(self, values: Sequence[dict[Var, Expr]], slots: Sequence[int] | None = None) -> Batch:
        """Iterations inside this batch's only one."""
        outer = self.iterations[0]
        pairs = zip(values, slots or [outer.slot] * len(values), strict=True)
        return dataclasses.replace(
            self, iterations=[Iteration(ChainMap(v, outer.values), s) for v, s in pairs]
        )

    def evaluate(self, expr: Expr) -> list[Expr]:
        done: dict[int, list[Expr]] = {}
        for loads in _neighbours(expr):
            rows = zip(*(self._indices(load.indices) for load in loads), strict=True)
            values = memory.load(
                self.context, loads[0].buffer, [GuardedElement(at) for row in rows for at in row]
            )
            done.update({id(load): values[place :: len(loads)] for place, load in enumerate(loads)})
        return self._evaluate(expr, [arith.TRUE] * len(self.iterations), done)

    def run(self, body: tile.Body) -> None:
        for statement in body:
            self.step(statement, Batch.run)

    def step(self, statement: tile.Statement, run: Callable[[Batch, tile.Body], None]) -> None:
        """Lowers one statement, and through `run` the bodies inside it."""
        context = self.context
        context.location = statement.location
        match statement:
            case tile.Let(var, value):
                values = self.evaluate(value)
                bound = {id(each): each for each in values}
                bound = {key: context.bind(var, each) for key, each in bound.items()}
                for iteration, each in zip(self.iterations, values, strict=True):
                    iteration.values[var] = bound[id(each)]
            case tile.Store():
                self._store(statement)
            case tile.Atomic():
                self._atomic(statement)
            case tile.Print():
                self._print(statement)
            case tile.Trap(message):
                context.emit(machine.Trap, message)
            case tile.If():
                self._if(statement, run)
            case tile.For(var) if (steps := _independent_steps(statement)) is not None:
                for iteration in self.iterations:
                    alone = dataclasses.replace(self, iterations=[iteration], whole_warps=False)
                    alone.branch([{var: arith.const(step, var.dtype)} for step in steps]).run(statement.body)
            case tile.For() | tile.Loop():
                self._loop(statement, run)
            case tile.Break():
                context.emit(machine.Break)
            case tile.Continue():
                context.emit(machine.Continue)
            case _:
                raise CompileError(
                    "a tile operation cannot run inside `T.Parallel`",
                    statement.location,
                    remedy="move it out of the loop, or make the loop `T.serial`",
                )

    def _evaluate(self, expr: Expr, wanted: list[Expr], done: dict[int, list[Expr]]) -> list[Expr]:
        if id(expr) not in done:
            done[id(expr)] = self._compute(expr, wanted, done)
        return done[id(expr)]

    def _compute(self, expr: Expr, wanted: list[Expr], done: dict[int, list[Expr]]) -> list[Expr]:
        if isinstance(expr, Const):
            return [expr] * len(self.iterations)
        if isinstance(expr, Var):
            return [iteration.values.get(expr, expr) for iteration in self.iterations]
        if isinstance(expr, tile.Load) and expr.buffer.scope == "fragment":
            slots = self._slots(expr.buffer, expr.indices)
            zero = arith.const(0, expr.dtype)
            return [zero if s is None else memory.read_slot(self.context, expr.buffer, s) for s in slots]
        columns: list[list[Expr]] = []
        for position, operand in enumerate(expr.operands):
            if (when := effects.guard(expr, position)) is None or not effects.loads(operand):
                columns.append(self._evaluate(operand, wanted, done))
            else:
                # As in Python, the branch not taken reads no memory: its index may be out of range.
                tests = columns[0] if when else map(arith.not_, columns[0])
                narrowed = [arith.all_of(pair) for pair in zip(wanted, tests, strict=True)]
                columns.append(self._evaluate(operand, narrowed, dict(done)))
        rows = self._rows(columns)
        if isinstance(expr, tile.Load):
            return self._load(expr.buffer, [GuardedElement(*pair) for pair in zip(rows, wanted, strict=True)])
        built: dict[tuple[int, ...], Expr] = {}
        for row in rows:
            if (key := tuple(map(id, row))) not in built:
                built[key] = arith.rebuild(expr, row)
        return [built[tuple(map(id, row))] for row in rows]

    def _rows(self, columns: Sequence[list[Expr]]) -> list[tuple[Expr, ...]]:
        return list(zip(*columns, strict=True)) if columns else [()] * len(self.iterations)

    def _indices(self, indices: Sequence[Expr]) -> list[tuple[Expr, ...]]:
        return self._rows([self.evaluate(index) for index in indices])

    def _slots(self, fragment: tile.Buffer, indices: tuple[Expr, ...]) -> list[int | None]:
        assert self.plan is not None
        found = self.plan.registers[effects.element(fragment, indices)]
        return [found[iteration.slot] for iteration in self.iterations]

    def _load(self, buffer: tile.Buffer, elements: list[GuardedElement]) -> list[Expr]:
        if buffer.scope == "local":
            cells = (memory.local_register(self.context, buffer, element.indices) for element in elements)
            return [arith.bitcast(cell, buffer.dtype) for cell in cells]
        return memory.load(self.context, _addressable(buffer, self.context), elements)

    def _store(self, store: tile.Store) -> None:
        context, buffer, values = self.context, store.buffer, self.evaluate(store.value)
        if buffer.scope == "fragment":
            pairs = zip(self._slots(buffer, store.indices), values, strict=True)
            memory.write_slots(context, buffer, {slot: value for slot, value in pairs if slot is not None})
        elif buffer.scope == "local":
            for indices, value in zip(self._indices(store.indices), values, strict=True):
                cell = memory.local_register(context, buffer, indices)
                context.emit(machine.Assign, cell, arith.bitcast(value, cell.dtype))
        else:
            elements = [
                GuardedElement(indices, self.writes_memory) for indices in self._indices(store.indices)
            ]
            if isinstance(store, tile.RemoteStore):
                rank, *place = self._indices((store.rank, *store.barrier.indices))[0]
                barrier = context.storage.address(store.barrier.buffer, place)
                memory.store_remote(context, buffer, elements, values, rank, barrier)
            elif not (self.whole_warps and store_matrices(context, buffer, elements, values)):
                memory.store(context, _addressable(buffer, context), elements, values)

    def _atomic(self, atomic: tile.Atomic) -> None:
        context, buffer = self.context, _addressable(atomic.buffer, self.context)
        values = self.evaluate(atomic.value if atomic.value is not None else arith.const(0))
        rows = self._indices(atomic.indices)
        if memory.adds_vectors(atomic, context.target):
            memory.add(
                context, atomic, [GuardedElement(indices, self.writes_memory) for indices in rows], values
            )
            return
        for iteration, indices, value in zip(self.iterations, rows, values, strict=True):
            condition = arith.all_of([self.writes_memory, memory.in_bounds(context, buffer, indices)])
            old = memory.atomic(context, atomic, indices, value, condition)
            if atomic.result is not None and old is not None:
                iteration.values[atomic.result] = old

    def _print(self, line: tile.Print) -> None:
        count = len(self.iterations)
        columns = [[part] * count if isinstance(part, str) else self.evaluate(part) for part in line.parts]
        with self.context.only_if(self.writes_memory):
            for parts in zip(*columns, strict=True):
                self.context.emit(machine.Print, parts)

    def _if(self, statement: tile.If, run: Callable[[Batch, tile.Body], None]) -> None:
        pairs = zip(self.evaluate(statement.condition), self.iterations, strict=True)
        for condition, members in itertools.groupby(pairs, key=lambda pair: pair[0]):
            part = dataclasses.replace(self, iterations=[iteration for _, iteration in members])
            if isinstance(condition, Const):
                run(part, statement.then if condition.value else statement.otherwise)
                continue
            if self.context.lane in arith.variables(condition) or not self._is_uniform(statement):
                part = dataclasses.replace(part, whole_warps=False)
            with self.context.nested() as then:
                run(part, statement.then)
            with self.context.nested() as otherwise:
                run(part, statement.otherwise)
            self.context.location = statement.location
            self.context.emit(machine.If, condition, tuple(then), tuple(otherwise))

    def _is_uniform(self, statement: tile.If) -> bool:
        return self.context.groups.is_uniform(statement.condition, self.context.groups.block)

    def _loop(self, loop: tile.For | tile.Loop, run: Callable[[Batch, tile.Body], None]) -> None:
        context = self.context
        bounds = self._indices((loop.start, loop.stop, loop.step) if isinstance(loop, tile.For) else ())
        jumps = walk.find(loop.body, tile.Break, tile.Continue)
        pairs = zip(bounds, self.iterations, strict=True)
        for _, members in itertools.groupby(pairs, key=lambda pair: id(pair[1]) if jumps else pair[0]):
            limits, iterations = zip(*members, strict=True)
            counters = [dataclasses.replace(var) for var in walk.bound(loop)]
            for iteration in iterations:
                iteration.values.update(zip(walk.bound(loop), counters, strict=True))
            with context.nested() as body:
                run(dataclasses.replace(self, iterations=iterations, whole_warps=False), loop.body)
            context.location = loop.location
            if isinstance(loop, tile.For):
                context.emit(machine.For, *counters, *limits[0], tuple(body), _unrolling(loop, body))
            else:
                context.emit(machine.Loop, tuple(body))


def _independent_steps(loop: tile.For) -> range | None:
    """Those of a short unrolled loop that can run as one batch, so that it is vectorised."""
    steps = trips(loop)
    if not loop.unroll or not steps or len(steps) > BATCH:
        return None
    stores = [statement for statement in loop.body if not isinstance(statement, tile.Let)]
    match stores:
        case [tile.Store(buffer) | tile.Atomic("add", buffer, result=None, order="relaxed")]:
            operands = (expr for statement in loop.body for expr in walk.expressions(statement))
            loaded = {load.buffer.storage for expr in operands for load in effects.loads(expr)}
            return None if buffer.storage in loaded else steps
    return None


def _unrolling(loop: tile.For, body: Sequence[machine.Statement]) -> bool | None:
    """NVRTC would unroll even a long body of unknown trip count, which costs seconds and gains nothing."""
    if trips(loop) is not None:
        return loop.unroll or None
    inner = list(walk.statements(body))
    is_long = len(inner) > LONG_BODY and not any(isinstance(statement, machine.Wgmma) for statement in inner)
    return loop.unroll or (False if is_long else None)


def _neighbours(expr: Expr) -> Iterator[list[tile.Load]]:
    """Loads of one expression that lie side by side, such as `x[2 * i]` and `x[2 * i + 1]`, in order."""
    rows: dict[object, list[tuple[int, tile.Load]]] = defaultdict(list)
    for load in () if effects.has_guard(expr) else effects.loads(expr):
        if load.buffer.scope in ("global", "shared") and load.indices:
            terms, offset = linear.linear(load.indices[-1])
            rows[load.buffer, load.indices[:-1], frozenset(terms.items())].append((offset, load))
    for row in rows.values():
        row.sort(key=lambda member: member[0])
        if len(row) > 1 and all(a + 1 == b for (a, _), (b, _) in itertools.pairwise(row)):
            yield [load for _, load in row]


def _addressable(buffer: tile.Buffer, context: LoweringContext) -> tile.Buffer:
    if buffer.scope not in ("global", "shared"):
        raise CompileError(
            f"`{buffer.name}` is in {buffer.scope} memory, whose elements cannot be used in this way",
            context.location,
            remedy="use `T.copy` for tensor memory, `T.mbarrier_*` for a barrier, and atomics on shared or "
            "global memory",
        )
    return buffer
