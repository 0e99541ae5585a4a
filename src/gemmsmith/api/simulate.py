"""`gs.simulate`: runs tile kernels without a GPU."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral

from gemmsmith.autodiff.jax.modes import telling_jax
from gemmsmith.core.blocks import block
from gemmsmith.core.errors import ArgumentError
from gemmsmith.runtime.gpu import simulating, target_named
from gemmsmith.runtime.simulated import SimulatedGpu


@dataclass(frozen=True)
class Simulation:
    target: str
    # How often each instruction has run so far, by PTX mnemonic.
    instructions: Counter[str]


@block
def simulate(target: str, seed: int = 0, *, multiprocessors: int = 4) -> Iterator[Simulation]:
    """Within the block, host arrays stand for device arrays and tile kernels run in the simulator.

    `target` is "sm_80", "sm_90a" or "sm_100a", and `seed` chooses how warps interleave. The block affects
    only the current thread or task.
    """
    for name, value, least in (("seed", seed, 0), ("multiprocessors", multiprocessors, 1)):
        if not isinstance(value, Integral) or value < least:
            raise ArgumentError(f"{name} must be an integer of at least {least}, not {value!r}")
    gpu = SimulatedGpu(target_named(target), int(seed), int(multiprocessors))
    with simulating(gpu), telling_jax("simulation", gpu):
        yield Simulation(target, gpu.instructions)
