"""What a back end offers to dispatch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Gpu

Family = Literal["tile", "cublas", "blas"]
# Values that survive a round trip through JSON.
Knobs = Mapping[str, Any]
# An int, a float or a complex, as `Problem.scalar_type` is; for a "device" scalar, its address.
Scalar = Any
# What changes from run to run: `a, b, c, out, alpha, beta, scratch, stream, extras`. A plain tuple, since a
# named one would cost each call more than unpacking does.
#
# An operand is the address of its element (0, ..., 0), aligned as the problem says. An absent `c` or scratch
# is 0, and so is the CPU's stream. Scalars of the kinds "zero" and "one" are passed as those numbers.
# `extras` has an address or a number for each of `Problem.extra_names`.
RunValues = tuple[int, int, int, int, Scalar, Scalar, int, int, tuple[Scalar, ...]]

SCRATCH_ALIGNMENT = 256

# Plans tell it each routine that they call, behind `if log.isEnabledFor(logging.DEBUG)`.
log = logging.getLogger("gemmsmith")


class Plan(Protocol):
    """A problem made ready to run. Any number of threads may run one plan at the same time."""

    @property
    def scratch_bytes(self) -> int:
        """The memory that each run borrows. It is aligned to SCRATCH_ALIGNMENT, and may hold anything."""

    def run(self, values: RunValues) -> None:
        """The hot path: it checks nothing, and on a GPU it neither allocates nor synchronises."""


@dataclass(frozen=True, slots=True)
class Candidate:
    """One way to compute a problem."""

    family: Family
    name: str
    knobs: Knobs
    # The estimated time of a whole run. It depends only on the problem and the kind of device; the lowest
    # wins.
    microseconds: float
    # One line on how it works here, naming the routine and any copies.
    reason: str
    # Compiles or loads whatever the plan needs.
    build: Callable[[], Plan] = field(compare=False, repr=False)
    # "native" where the inputs are multiplied as they are, and otherwise what they are split or rounded into.
    arithmetic: str = "native"


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why an implementation cannot serve, in words that complete "it cannot serve this call: ..."."""

    family: Family
    name: str
    reason: str


Offer = Candidate | Refusal


class Backend(Protocol):
    """The module `backends/FAMILY/backend.py`, or an object that fits other problems to it.

    Nothing here compiles or times anything. `gpu` is None exactly when `blas` is asked. Under `gs.simulate`
    host arrays stand for device arrays: `problem.device` is the CPU and `gpu.simulated` is true, so `tile`
    serves them and `cublas` refuses.
    """

    def candidates(self, problem: Problem, gpu: Gpu | None) -> Sequence[Offer]:
        """Each implementation, in a fixed order, with the knobs that it would use untuned."""

    def restore(self, problem: Problem, gpu: Gpu | None, name: str, knobs: Knobs) -> Offer:
        """The candidate with that name and those knobs, which may come from a file."""

    def variants(self, problem: Problem, gpu: Gpu) -> Sequence[Offer]:
        """What a tuner races. Only `tile` is asked, since only its kernels have knobs."""
