"""The state of lowering: what is known about the kernel, and the body that is being built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from gemmsmith.compiler.analysis.groups import Group, Groups
from gemmsmith.compiler.layouts.inference import Fragments
from gemmsmith.compiler.lowering.storage import BufferStorage
from gemmsmith.compiler.options import Options
from gemmsmith.compiler.simplify import refined
from gemmsmith.core import dtypes
from gemmsmith.core.errors import CompileError
from gemmsmith.core.targets import WARP, WARPGROUP, Target
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Const, Expr, Var
from gemmsmith.ir.facts import var_like
from gemmsmith.ir.signature import Requirement, TensorMap

NAMED_BARRIERS = 16


class _StatementClass(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> machine.Statement: ...


class LoweringContext:
    def __init__(
        self,
        program: tile.Program,
        target: Target,
        fragments: Fragments,
        storage: BufferStorage,
        options: Options,
    ) -> None:
        self.options = options
        self.program, self.target, self.fragments, self.storage = program, target, fragments, storage
        self.groups = Groups(program)
        self.warp = Var("warp", 0, (program.threads - 1) // WARP, dtype=dtypes.int32)
        self.lane = Var("lane", 0, min(program.threads, WARP) - 1, dtype=dtypes.int32)
        self.thread = arith.add(arith.mul(self.warp, WARP), self.lane)
        # What each variable of the program has become.
        self.values: dict[Var, Expr] = {program.thread: self.thread}
        # Stands for the entry at hand, if the launch passes a list.
        self.entry = Var("entry", 0, program.capacity - 1, dtype=dtypes.int32) if program.capacity else None
        self.location = program.location
        self.body: list[machine.Statement] = []
        self.tensor_maps: dict[object, TensorMap] = {}
        self.requirements: dict[Requirement, None] = {}
        # Files whose words are written a part at a time, and so must start with some value.
        self.zeroed_files: dict[machine.RegisterFile, None] = {}
        self._barrier_numbers: dict[object, int] = {}
        self._next_barrier = 1
        self._scratch: dict[tuple[Group, int], int] = {}

    def emit(self, kind: _StatementClass, *fields: Any, **named: Any) -> None:
        self.body.append(kind(*fields, **named, location=self.location))

    def bind(self, name: str | Var, value: Expr) -> Expr:
        """Evaluates `value` here and now. Given a variable, the result keeps its name and facts."""
        if isinstance(value, Const | Var):
            return value
        var = refined(name, value) if isinstance(name, Var) else var_like(name, value)
        self.emit(machine.Let, var, value)
        return var

    @contextmanager
    def nested(self) -> Iterator[list[machine.Statement]]:
        """Collects what is emitted inside, for the caller to wrap."""
        outer, self.body = self.body, []
        try:
            yield self.body
        finally:
            self.body = outer

    @contextmanager
    def only_if(self, condition: Expr) -> Iterator[None]:
        if condition == arith.TRUE:
            yield
            return
        with self.nested() as inner:
            yield
        if inner and condition != arith.FALSE:
            self.emit(machine.If, condition, tuple(inner))

    def rank(self, group: Group) -> Expr:
        """Which share of its team's work a thread takes.

        In sets of four warps it keeps `warp % 4`, which fixes the tensor memory that a warp reaches.
        """
        if group.is_made_of(WARP) and group.size % WARPGROUP == 0 and not group.is_made_of(WARPGROUP):
            return arith.mod(self.thread, group.size)
        return self.place(group)

    def place(self, group: Group) -> Expr:
        """How far a thread is from the first of its team.

        For whole warps it stays a sum, `32 * warp + lane`, that digits can split.
        """
        if group.is_made_of(WARP):
            return arith.add(arith.mul(self._warp_place(group), WARP), self.lane)
        if group.size == 1:
            return arith.const(0)
        offset = group.offset_of(self.thread)
        return self.bind(Var("rank", 0, group.size - 1, dtype=dtypes.int32), offset)

    def _warp_place(self, group: Group) -> Expr:
        warps = group.size // WARP
        if warps == 1:
            return arith.const(0)
        offset = arith.sub(self.warp, group.first // WARP)
        # The remainder changes no value in a lone team, but tells the simplifier its range.
        return arith.mod(offset, group.period // WARP if len(group.teams) > 1 else warps)

    def synchronise(self, group: Group) -> None:
        if group.size == 1:
            return
        if masks := group.lane_masks:
            own = arith.apply("shl", arith.const(1, dtypes.uint32), arith.cast(self.lane, dtypes.uint32))
            for mask in masks:
                with self.only_if(
                    arith.ne(arith.apply("and", own, mask), 0) if len(masks) > 1 else arith.TRUE
                ):
                    self.emit(machine.SyncWarp, mask)
        elif group.is_block:
            self.emit(machine.SyncThreads, arith.const(0), None)
        elif group.can_synchronise:
            self.emit(machine.SyncThreads, self._barrier_number(group), group.size)
        else:
            raise CompileError(
                f"a barrier is needed among {group}, which are not whole warps in step",
                self.location,
                remedy="let whole warps of 32 threads reach it, under conditions that are the same for all",
            )

    @contextmanager
    def elected(self, group: Group) -> Iterator[None]:
        """What is emitted inside runs in one thread of each team, the same one each time."""
        if group.size == 1:
            yield
        elif group.is_made_of(WARP) and self.target.has_tma:
            with self.only_if(arith.eq(self._warp_place(group), 0)):
                leader = Var("leader", dtype=dtypes.bool_)
                self.emit(machine.Elect, leader)
                with self.only_if(leader):
                    yield
                self.emit(machine.SyncWarp)
        else:
            with self.only_if(arith.eq(group.offset_of(self.thread), 0)):
                yield

    def scratch(self, group: Group, size: int) -> Expr:
        """The address of shared bytes that the group may use between two of its barriers."""
        if (group, size) not in self._scratch:
            self._scratch[group, size] = self.storage.allocate("scratch", size, 16, self.location)
        return arith.add(self.storage.shared_base, self._scratch[group, size])

    def _barrier_number(self, group: Group) -> Expr:
        if group.teams not in self._barrier_numbers:
            self._barrier_numbers[group.teams] = self._next_barrier
            self._next_barrier += group.team_count
        if self._next_barrier > NAMED_BARRIERS:
            raise CompileError(
                f"more than {NAMED_BARRIERS - 1} different sets of warps need barriers of their own",
                self.location,
                remedy="use fewer roles or teams",
            )
        return arith.add(group.team_of(arith.mul(self.warp, WARP)), self._barrier_numbers[group.teams])
