"""A GPU on which plans can be built, to learn about them, with nothing compiled or loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NoReturn, Self

from gemmsmith.core.errors import Error
from gemmsmith.core.targets import Target
from gemmsmith.core.view import Device
from gemmsmith.runtime.gpu import Arguments, Entry, Function, Gpu, Launch, ListLaunch

if TYPE_CHECKING:
    from gemmsmith.ir import machine


@dataclass(frozen=True, eq=False)
class IdleGpu:
    name: str
    target: Target
    multiprocessors: int
    device: Device
    simulated: bool

    @classmethod
    def like(cls, gpu: Gpu, **more: object) -> Self:
        return cls(gpu.name, gpu.target, gpu.multiprocessors, gpu.device, gpu.simulated, **more)

    def load(self, key: str | None, build: Callable[[], machine.Kernel]) -> Function:
        return _IdleFunction(self.multiprocessors)


@dataclass(frozen=True)
class _IdleFunction:
    multiprocessors: int
    spill_bytes: int = 0

    @property
    def signature(self) -> NoReturn:
        raise Error("a kernel that was never compiled has no signature")

    def resident_blocks(self) -> int:
        return self.multiprocessors

    def prepare(self, arguments: Arguments, late: Sequence[str] = ()) -> Launch:
        return lambda stream, *late_values: None

    def prepare_entry(self, arguments: Arguments) -> Entry:
        return Entry(())

    def prepare_list(
        self, entries: Sequence[Entry], numbers: Sequence[Mapping[str, int]], late: Sequence[str]
    ) -> ListLaunch:
        return lambda stream, late_values: None
