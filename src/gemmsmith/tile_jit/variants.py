"""One program, lowered for each target and for what a call's arrays offer.

Wide accesses and TMA need addresses and rows on 16-byte boundaries. A kernel that assumed so would be wrong
on a sliced array, so each call finds out what holds, and gets the variant that relies on just that.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gemmsmith.compiler.driver import lower, reporting_failures, specialise
from gemmsmith.compiler.options import Options
from gemmsmith.core.memo import Memo
from gemmsmith.core.targets import VECTOR_BYTES, Target
from gemmsmith.ir import arith, machine, tile
from gemmsmith.ir.expr import Var
from gemmsmith.ir.facts import facts
from gemmsmith.ir.walk import restated
from gemmsmith.runtime import binaries
from gemmsmith.runtime.protocols import Function, Gpu
from gemmsmith.runtime.simulated import SimulatedFunction


class Variant(NamedTuple):
    multiples: frozenset[tuple[Var, int]]
    # The symbolic strides that are one.
    units: frozenset[Var]


class Variants:
    # The fragments that the author has been warned of.
    _moved: frozenset[str] = frozenset()
    # What the latest call in the simulator ran, with any programs that follow this one.
    simulated: tuple[SimulatedFunction, ...] = ()

    def __init__(self, program: tile.Program, options: Options) -> None:
        self._program, self._options = program, options
        self._factors: dict[Var, set[int]] = defaultdict(set)
        self._strides: set[Var] = set()
        innermost: set[Var] = set()
        for tensor in (item for item in program.parameters if isinstance(item, tile.Buffer)):
            assert tensor.address is not None
            self._factors[tensor.address].add(VECTOR_BYTES)
            strides = [
                step for step in tensor.strides if isinstance(step, Var) and _may_be_one(step, program)
            ]
            self._strides.update(strides)
            innermost.update(step for step in strides if step is tensor.strides[-1])
            for var in _run_lengths(tensor):
                self._factors[var].add(VECTOR_BYTES // tensor.dtype.itemsize)
        best = {var: 1 if var in innermost else VECTOR_BYTES for var in self._factors}
        # The variant for row-major arrays with every alignment.
        self.aligned = self.offered_by(best)
        self._lowered: Memo[tuple[Target, Variant], machine.Kernel] = Memo(64)
        self._loaded: Memo[tuple[Gpu, Target, Variant], Function] = Memo(64)
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "simulated": ()}

    def offered_by(self, values: Mapping[Var, int | float]) -> Variant:
        """The best variant for these addresses, sizes and strides."""
        units = frozenset(var for var in self._strides if values[var] == 1)
        multiples = {
            var: max((factor for factor in factors if _offers(values[var], factor)), default=1)
            for var, factors in self._factors.items()
        }
        return Variant(frozenset((var, n) for var, n in multiples.items() if var.multiple % n), units)

    def lowered(self, target: Target, variant: Variant) -> machine.Kernel:
        kernel = self._lowered.get((target, variant))
        if kernel is None:
            kernel = lower(_specialised(self._program, variant), target, self._options)
            self._warn_of_moves(kernel)
            kernel = self._lowered.keep((target, variant), kernel)
        return kernel

    def loaded(self, gpu: Gpu, target: Target, variant: Variant) -> Function:
        function = self._loaded.get((gpu, target, variant))
        if function is None:
            function = gpu.load(None, lambda: self.lowered(target, variant))
            self._warn_of_spills(function.spill_bytes)
            self._loaded.keep((gpu, target, variant), function)
        return function

    def cubin(self, target: Target) -> bytes:
        binary = binaries.obtain(None, lambda: self.lowered(target, self.aligned), target.name, target.name)
        self._warn_of_spills(binary.spill_bytes)
        return binary.cubin

    def _warn_of_moves(self, kernel: machine.Kernel) -> None:
        for buffer in (placement.buffer for placement in kernel.placements):
            if buffer.moved is not None and buffer.name not in self._moved:
                self._moved |= {buffer.name}
                at, reason = buffer.moved
                warnings.warn_explicit(
                    f"the fragment `{buffer.name}` of {self._program.name} is kept in shared memory, "
                    f"which is slower, because this line {reason}. To choose that yourself, use "
                    "T.alloc_shared",
                    RuntimeWarning,
                    at.file,
                    at.line,
                )

    def _warn_of_spills(self, spill_bytes: int) -> None:
        if spill_bytes and not self._has_warned:
            self._has_warned, location = True, self._program.location
            warnings.warn_explicit(
                f"{self._program.name} spills {spill_bytes} bytes of registers in each thread, which slows "
                "it: use smaller fragments or more threads",
                RuntimeWarning,
                location.file,
                location.line,
            )


def _specialised(program: tile.Program, variant: Variant) -> tile.Program:
    with reporting_failures(program):
        if variant.units:
            program = restated(program, {var: arith.const(1, var.dtype) for var in variant.units})
        return specialise(program, dict(variant.multiples))


def _offers(value: int | float, factor: int) -> bool:
    """A negative stride counts as unaligned, since TMA cannot take one."""
    return value >= 0 and value % factor == 0


def _may_be_one(stride: Var, program: tile.Program) -> bool:
    low, high, multiple = facts(stride)
    return multiple == 1 and low <= 1 <= high and stride not in program.parameters


def _run_lengths(tensor: tile.Buffer) -> list[Var]:
    """The variables that decide where rows start and end."""
    steps = [step for step in tensor.strides if isinstance(step, Var)]
    axes = list(zip(tensor.shape, tensor.strides, strict=True))
    # Where no stride is declared to be one, any of them may be.
    rows = [size for size, step in axes if arith.constant(step) == 1] or tensor.shape
    return [*steps, *(var for size in rows for var in arith.variables(size))]
