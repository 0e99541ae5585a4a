"""A GPU whose memory is the host's and whose kernels run in the simulator."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gemmsmith.core.location import Location
from gemmsmith.core.targets import Target
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime.architectures import check_runs_on
from gemmsmith.runtime.binding import (
    Binding,
    bind,
    bind_list,
    positions_of,
    rebinding,
    without_late_owners,
)
from gemmsmith.runtime.protocols import Arguments, Entry, Function, Launch, ListLaunch

if TYPE_CHECKING:
    from gemmsmith.ir import machine
    from gemmsmith.ir.signature import Signature


@dataclass(frozen=True, eq=False)
class SimulatedGpu:
    target: Target
    seed: int = 0
    # So few that a persistent kernel goes round its loop even on a small product.
    multiprocessors: int = 4
    instructions: Counter[str] = field(default_factory=Counter)
    device: Device = field(default=CPU, init=False)
    simulated: bool = field(default=True, init=False)

    @property
    def name(self) -> str:
        return f"simulated {self.target.name}"

    def load(self, key: str | None, build: Callable[[], machine.Kernel]) -> Function:
        slot = [] if key is None else _kernel_slot(key, self.target)
        if not slot:
            slot.append(build())
        check_runs_on(slot[0].signature, self.target.capability, self.name)
        return SimulatedFunction(self, slot[0])


@functools.lru_cache(maxsize=1024)
def _kernel_slot(key: str, target: Target) -> list[machine.Kernel]:
    """Where a lowered kernel is kept from one simulation to the next."""
    return []


@dataclass(frozen=True, eq=False)
class SimulatedFunction:
    gpu: SimulatedGpu
    kernel: machine.Kernel
    spill_bytes: int = field(default=0, init=False)
    # What each source line issued in the latest launch.
    by_line: dict[Location, Counter[str]] = field(default_factory=dict, init=False)

    @property
    def signature(self) -> Signature:
        return self.kernel.signature

    def resident_blocks(self) -> int:
        cluster = math.prod(self.signature.cluster)
        return max(self.gpu.multiprocessors * self.signature.min_resident_blocks // cluster, 1) * cluster

    def prepare(self, arguments: Arguments, late: Sequence[str] = ()) -> Launch:
        bind(self.signature, arguments, CPU)
        return rebinding(without_late_owners(self.signature, arguments, late), tuple(late), self._run)

    def prepare_entry(self, arguments: Arguments) -> Entry:
        values = bind(self.signature, arguments, CPU).values
        return Entry(tuple(values[var] for var in self.signature.parameters))

    def prepare_list(
        self, entries: Sequence[Entry], numbers: Sequence[Mapping[str, int]], late: Sequence[str]
    ) -> ListLaunch:
        rows, grid = bind_list(self.signature, entries, numbers)
        positions, parameters = positions_of(self.signature), self.signature.parameters
        changing = [parameters[positions[name]] for name in late]

        def launch(stream: int, late_values: Sequence[Sequence[int | float]], /) -> None:
            kept = (dict(zip(parameters, row, strict=True)) for row in rows)
            given = (dict(zip(changing, values, strict=True)) for values in late_values)
            self._simulate([Binding(old | new, grid) for old, new in zip(kept, given, strict=True)])

        return launch

    def _run(self, arguments: Arguments, stream: int) -> None:
        self._simulate([bind(self.signature, arguments, CPU)])

    def _simulate(self, entries: Sequence[Binding]) -> None:
        from gemmsmith.simulator.launch import run

        self.by_line.clear()
        if not entries[0].is_empty:
            run(
                self.kernel,
                *(entry.values for entry in entries),
                seed=self.gpu.seed,
                resident_blocks=self.resident_blocks(),
                instructions=self.gpu.instructions,
                by_line=self.by_line,
            )
