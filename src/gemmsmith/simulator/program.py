"""Translates a kernel, once, into the steps that its warps run."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import TARGETS
from gemmsmith.ir import machine, walk
from gemmsmith.simulator import legality
from gemmsmith.simulator.expressions import OUTERMOST, Expressions, constant
from gemmsmith.simulator.instructions import (
    control,
    copies,
    mma,
    synchronisation,
    tcgen05,
    transfers,
    values,
    wgmma,
)
from gemmsmith.simulator.memory.shared import SharedLayout
from gemmsmith.simulator.scheduler import Pauses
from gemmsmith.simulator.state import Step, Warp

_MOST_UNROLLED = 2048
# Consecutive statements that become one step.
_Run = values.Assignments | mma.Products

_TRANSLATORS: dict[type, Callable[[Any, Translator], Step | None]] = {
    machine.Let: values.let,
    machine.Assign: values.assign,
    machine.ReadParameter: values.read_parameter,
    machine.Shuffle: values.shuffle,
    machine.Elect: values.elect,
    machine.MapShared: values.map_shared,
    machine.If: control.branch,
    machine.For: control.for_loop,
    machine.Loop: control.loop,
    machine.Break: control.leave,
    machine.Continue: control.leave,
    machine.Load: transfers.load,
    machine.Store: transfers.store,
    machine.Atomic: transfers.atomic,
    machine.LoadMatrix: transfers.load_matrix,
    machine.StoreMatrix: transfers.store_matrix,
    machine.CopyAsync: copies.copy_async,
    machine.CopyAsyncArrive: copies.copy_async_arrive,
    machine.TmaLoad: copies.tma_load,
    machine.TmaStore: copies.tma_store,
    machine.CommitGroup: copies.commit_copies,
    machine.WaitGroup: copies.wait_for_copies,
    machine.SyncWarp: synchronisation.sync_warp,
    machine.SyncThreads: synchronisation.sync_threads,
    machine.ClusterArrive: synchronisation.cluster_arrive,
    machine.ClusterWait: synchronisation.cluster_wait,
    machine.Fence: synchronisation.fence,
    machine.MbarrierInit: synchronisation.mbarrier_init,
    machine.MbarrierArrive: synchronisation.mbarrier_arrive,
    machine.MbarrierExpect: synchronisation.mbarrier_expect,
    machine.MbarrierWait: synchronisation.mbarrier_wait,
    machine.SetMaxRegisters: synchronisation.set_max_registers,
    machine.GridDependency: synchronisation.grid_dependency,
    machine.PrefetchTensorMap: lambda *_: synchronisation.without_effect("prefetch.tensormap"),
    machine.PinRegisters: lambda *_: synchronisation.without_effect(None),
    machine.Wgmma: wgmma.wgmma,
    machine.TmemAllocate: tcgen05.allocate,
    machine.TmemRelinquish: tcgen05.relinquish,
    machine.TmemFree: tcgen05.free,
    machine.Tcgen05Mma: tcgen05.multiply,
    machine.Tcgen05Commit: tcgen05.commit,
    machine.TmemLoad: tcgen05.move,
    machine.TmemStore: tcgen05.move,
    machine.TmemWait: tcgen05.wait,
}


class Translator(Expressions):
    def __init__(self, kernel: machine.Kernel) -> None:
        super().__init__(kernel.register_files)
        self.target = TARGETS[kernel.signature.target]
        self._pairing: set[bool] = set()

    @property
    def in_loop(self) -> bool:
        return self.depth > OUTERMOST

    def body(self, statements: machine.Body) -> control.Body:
        parts: list[tuple[machine.Statement, Step | _Run]] = []
        with self.scope():
            self._extend(parts, statements)
        steps = [(statement, part.step() if isinstance(part, _Run) else part) for statement, part in parts]

        def run(warp: Warp) -> Pauses:
            for warp.statement, step in steps:
                pauses = step(warp)
                if pauses is not None:
                    yield from pauses
                    if not warp.mask:
                        return

        return run

    def _extend(self, parts: list[tuple[machine.Statement, Step | _Run]], statements: machine.Body) -> None:
        for statement in statements:
            try:
                last = parts[-1][1] if parts else None
                if isinstance(statement, machine.For) and (counter := self._unrolled(statement)):
                    for value in counter:
                        with self.scope():
                            self.alias(statement.var, constant(value, statement.var.dtype))
                            self._extend(parts, statement.body)
                elif not (isinstance(last, _Run) and last.take(statement)) and (
                    part := self._start(statement)
                ):
                    parts.append((statement, part))
            except SimulationError as error:
                error.location = error.location or statement.location
                raise

    def _unrolled(self, loop: machine.For) -> range | None:
        """The values of a loop worth unrolling, which fixes its register indices and lets runs form."""
        bounds = [self.node(bound) for bound in (loop.start, loop.stop, loop.step)]
        if not loop.unroll or any(bound.operator != "constant" for bound in bounds) or bounds[2].detail <= 0:
            return None
        counter, inside = range(*(bound.detail for bound in bounds)), list(walk.statements(loop.body))
        leaves = any(isinstance(inner, machine.Break | machine.Continue) for inner in inside)
        return None if leaves or len(counter) * len(inside) > _MOST_UNROLLED else counter

    def _start(self, statement: machine.Statement) -> Step | _Run | None:
        legality.check_statement(statement, self.target)
        if isinstance(statement, legality.TCGEN05) and hasattr(statement, "pair"):
            self._pairing.add(statement.pair)
            if len(self._pairing) > 1:
                raise SimulationError("a kernel cannot mix tcgen05 instructions for one block and for a pair")
        run: _Run
        match statement:
            case machine.Assign() if values.fixed_position(statement.target, self) is not None:
                run = values.Assignments(statement, self)
            case machine.Mma():
                run = mma.Products(statement, self)
            case machine.Fence(kind="wgmma"):
                return wgmma.fence
            case machine.CommitGroup(queue="wgmma"):
                return wgmma.commit
            case machine.WaitGroup(queue="wgmma"):
                return partial(wgmma.wait, pending=statement.pending)
            case _ if type(statement) in _TRANSLATORS:
                return _TRANSLATORS[type(statement)](statement, self)
            case _:
                raise SimulationError(f"the simulator does not model {type(statement).__name__}")
        run.take(statement)
        return run


class Program:
    """A kernel ready to run. Launches share it, and do not change it."""

    def __init__(self, kernel: machine.Kernel) -> None:
        translator = Translator(kernel)
        hardware = (kernel.warp, kernel.lane, *kernel.block, kernel.cluster_rank, kernel.shared_base)
        self.inputs = {var: translator.bind(var) for var in (*kernel.signature.parameters, *hardware)}
        self.run = translator.body(kernel.body)
        self.scope_count = translator.deepest + 1
        self.layout = SharedLayout(kernel.shared, kernel.signature.shared_bytes)


translate = lru_cache(maxsize=32)(Program)
