"""A large GPU that plans like a real one, and neither compiles nor runs anything."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.core.targets import TARGETS
from gemmsmith.core.view import CPU
from gemmsmith.runtime.gpu import Function, simulating
from gemmsmith.runtime.idle import IdleGpu


@dataclass(frozen=True, eq=False)
class _CountingGpu(IdleGpu):
    # The kernels that were asked for.
    keys: set[str | None] = field(default_factory=set)

    def load(self, key: str | None, build: Any) -> Function:
        self.keys.add(key)
        return super().load(key, build)


@contextmanager
def idle_gpu(target: str = "sm_90a") -> Iterator[_CountingGpu]:
    gpu = _CountingGpu("idle", TARGETS[target], 132, CPU, simulated=True)
    with simulating(gpu):
        yield gpu
