"""A large GPU that plans like a real one, and neither compiles nor runs anything."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.core.view import CPU
from gemmsmith.runtime.gpu import simulating


@dataclass(eq=False)
class IdleGpu:
    """It is also each function that it loads."""

    target: Target
    # The kernels that were asked for.
    keys: set[str | None] = field(default_factory=set)
    name = "idle"
    multiprocessors = 132
    device = CPU
    simulated = True
    spill_bytes = 0

    def load(self, key: str | None, build: Any) -> IdleGpu:
        self.keys.add(key)
        return self

    def resident_blocks(self) -> int:
        return self.multiprocessors

    def prepare(self, arguments: Any, late: Any = ()) -> Any:
        return lambda stream, *values: None

    prepare_list = prepare


@contextmanager
def idle_gpu(target: str = "sm_90a") -> Iterator[IdleGpu]:
    gpu = IdleGpu(TARGETS[target])
    with simulating(gpu):
        yield gpu
