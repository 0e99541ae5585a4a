"""Translates a kernel, once, into the steps that its warps run."""

from __future__ import annotations

from functools import lru_cache

from gemmsmith.core.errors import SimulationError
from gemmsmith.core.targets import TARGETS
from gemmsmith.ir import machine, walk
from gemmsmith.simulator.expressions import OUTERMOST, Expressions, constant
from gemmsmith.simulator.instructions import control
from gemmsmith.simulator.memory.shared import SharedLayout
from gemmsmith.simulator.models import Run, model_of
from gemmsmith.simulator.scheduler import Pauses
from gemmsmith.simulator.state import Step, Warp

_MOST_UNROLLED = 2048


class Translator(Expressions):
    def __init__(self, kernel: machine.Kernel) -> None:
        super().__init__(kernel.register_files)
        self.target = TARGETS[kernel.signature.target]
        self._pairing: set[bool] = set()

    @property
    def in_loop(self) -> bool:
        return self.depth > OUTERMOST

    def body(self, statements: machine.Body) -> control.Body:
        parts: list[tuple[machine.Statement, Step | Run]] = []
        with self.scope():
            self._extend(parts, statements)
        steps = [(statement, part.step() if isinstance(part, Run) else part) for statement, part in parts]

        def run(warp: Warp) -> Pauses:
            warp.launch.budget.spend(warp, len(steps) or 1)
            for warp.statement, step in steps:
                pauses = step(warp)
                if pauses is not None:
                    yield from pauses
                    if not warp.mask:
                        return

        return run

    def _extend(self, parts: list[tuple[machine.Statement, Step | Run]], statements: machine.Body) -> None:
        for statement in statements:
            try:
                last = parts[-1][1] if parts else None
                if isinstance(statement, machine.For) and (counter := self._unrolled(statement)):
                    for value in counter:
                        with self.scope():
                            self.alias(statement.var, constant(value, statement.var.dtype))
                            self._extend(parts, statement.body)
                elif not (isinstance(last, Run) and last.take(statement)):
                    part = model_of(statement, self.target).translate(statement, self)
                    parts += [] if part is None else [(statement, part)]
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

    def agree_on_pairing(self, pair: bool) -> None:
        self._pairing.add(pair)
        if len(self._pairing) > 1:
            raise SimulationError("a kernel cannot mix tcgen05 instructions for one block and for a pair")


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
