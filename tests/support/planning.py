"""Plans calls without running them, on the one fake GPU that tests of planning share.

To run a chosen algorithm, pin it as a user would: `gs.plan(..., kernel=, knobs=)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gemmsmith.core import dtypes
from gemmsmith.core.normalise import normalise
from gemmsmith.core.problem import Problem
from gemmsmith.core.promotion import resolve_types
from gemmsmith.core.targets import TARGETS, Target
from gemmsmith.core.view import CPU, Device, View, dense_strides
from gemmsmith.dispatch import families
from gemmsmith.planner.algorithm import Algorithm
from gemmsmith.runtime.gpu import simulating
from gemmsmith.runtime.protocols import Entry

# The batch, M, N and K.
Sizes = tuple[tuple[int, ...], int, int, int]


@dataclass(frozen=True, eq=False)
class IdleGpu:
    """A GPU that plans like a real one, and neither compiles nor runs anything."""

    target: Target = TARGETS["sm_90a"]
    multiprocessors: int = 132
    name: str = "idle"
    device: Device = CPU
    simulated: bool = True
    # Of the kernels that were loaded.
    keys: set[str] = field(default_factory=set)

    def load(self, key, build):
        self.keys.add(key)
        return _IdleFunction(self.multiprocessors)


@dataclass(frozen=True)
class _IdleFunction:
    multiprocessors: int
    spill_bytes: int = 0

    def resident_blocks(self):
        return self.multiprocessors

    def prepare(self, arguments, late=()):
        return lambda stream, *values: None

    def prepare_entry(self, arguments):
        return Entry(())

    def prepare_list(self, entries, numbers, late):
        return lambda stream, values: None


@contextmanager
def idle_gpu(target: str = "sm_90a", **fields) -> Iterator[IdleGpu]:
    """Within the block, host arrays stand for arrays on an `IdleGpu`."""
    gpu = IdleGpu(TARGETS[target], **fields)
    with simulating(gpu):
        yield gpu


def problem_of(sizes: Sizes, dtype: str, order: str = "nn", **options) -> Problem:
    """Dense operands with no memory behind them. A "t" in `order` transposes that one."""
    (batch, m, n, k), element = sizes, dtypes.named(dtype)
    types = resolve_types(element, element, {}, None)

    def view(rows: int, columns: int, letter: str, kind: dtypes.DType) -> View:
        *outer, down, across = dense_strides((*batch, rows, columns))
        strides = (*outer, down, across) if letter == "n" else (*outer, 1, rows)
        return View(0, (*batch, rows, columns), strides, kind, CPU)

    a, b, out = view(m, k, order[0], element), view(k, n, order[1], element), view(m, n, "n", types.result)
    return normalise(a, b, None, out, types, alpha="one", beta="zero", **options)


def algorithm_for(problem, name: str, family: str = "tile") -> Algorithm:
    """For `offer`, `variants` and `pinned` of `gemmsmith.planner.algorithm`."""
    (named,) = (each for each in families.algorithms(family, problem) if each.name == name)
    return named
