"""Every way that a product can run, behind one call on NumPy arrays."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import gemmsmith as gs
from support import fake_cublas, machines

# The machine and the `impl` of each path. On a simulated machine cuBLAS is the fake one.
_PATHS = {
    "cpu": (None, None),
    **{target: (target, "tile") for target in machines.SIMULATED},
    "fake-cublas": ("sm_90a", "cublas"),
    **{f"{card}-tile": (card, "tile") for card in machines.CARDS},
    "card-cublas": ("card", "cublas"),
    "card-default": ("card", None),
}
CARD_PATHS = tuple(name for name in _PATHS if name.startswith("card"))
# One of each kind, for behaviour that no GPU generation changes.
DISTINCT_PATHS = ("cpu", "sm_90a", "fake-cublas", "card-tile", "card-cublas")


@dataclass
class Path:
    name: str
    machine: machines.Machine
    impl: str | None

    @property
    def is_slow(self) -> bool:
        """Whether its kernels run in the simulator, as the copies around the fake cuBLAS also do."""
        return self.machine.simulated and self.name != "cpu"

    def matmul(self, *operands: Any, call: Callable[..., Any] | None = None, **options: Any) -> np.ndarray:
        """Moves the arrays to the machine, and the result back. All of `out`'s buffer comes back with it."""
        moved = {name: self.put(value) for name, value in options.items()}
        if call is None:
            call, moved["impl"] = gs.matmul, self.impl
        result = call(*map(self.put, operands), **moved)
        if "out" not in options:
            return self.machine.get(result)
        assert result is moved["out"]
        machines.base_of(options["out"])[...] = self.machine.get_base(result)
        return options["out"]

    def put(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.put, value))
        if isinstance(value, gs.Quantized):
            return gs.Quantized(self.machine.put(value.array), value.marks)
        return self.machine.put(value) if isinstance(value, np.ndarray) else value


@contextmanager
def opened(name: str) -> Iterator[Path]:
    machine_name, impl = _PATHS[name]
    with ExitStack() as stack:
        machine = machines.SimulatedMachine("cpu", Counter())
        if machine_name is not None:
            machine = stack.enter_context(machines.opened(machine_name))
        if name == "fake-cublas":
            stack.enter_context(fake_cublas.installed())
        yield Path(name, machine, impl)


def on_paths(*names: str, without: str | None = None) -> pytest.MarkDecorator:
    """Runs a test on the named paths, or on all, except those whose name contains `without`."""
    chosen = [name for name in names or _PATHS if without is None or without not in name]
    cases = [pytest.param(name, marks=[pytest.mark.gpu] if name in CARD_PATHS else []) for name in chosen]
    return pytest.mark.parametrize("path", cases, indirect=True)
