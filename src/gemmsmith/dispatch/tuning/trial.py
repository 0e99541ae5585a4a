"""Private operands for one problem, on which any number of plans are checked and then timed."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.numpy import address_of, window
from gemmsmith.arrays.storage import ALIGNMENT, host_memory
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Gathered, Operand, Problem, ScalarKind
from gemmsmith.core.view import CPU, View
from gemmsmith.dispatch.tuning.reference import reference_for
from gemmsmith.planner.steps import Plan, Run, bind
from gemmsmith.runtime import memory
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.streams import Stream

Bytes = NDArray[np.uint8]

# Bytes of all ones are a NaN in every floating type.
_POISON = np.array([0xFF], np.uint8)
_GUARD_BYTES = 4 * ALIGNMENT
_FIRST_COPY_BYTES = 1 << 16
_MOST_SETS = 128


class _Block:
    """Memory on the GPU that `stream` belongs to, or without one on the host."""

    def __init__(self, size: int, stream: Stream | None) -> None:
        self.size, self._stream = size, stream
        if stream is None:
            self._owner, self.address = host_memory(size)
        else:
            self._owner = allocation = memory.Allocation(stream.device, size, stream.handle, stream)
            self.address = allocation.address

    def repeat(self, pattern: NDArray[Any], size: int) -> None:
        """Fills the first `size` bytes with copies of a pattern."""
        first = np.tile(pattern, math.ceil(_FIRST_COPY_BYTES / pattern.nbytes)).view(np.uint8)[:size]
        self._copy(self.address, address_of(first), filled := first.size)
        while count := min(filled, size - filled):
            self._copy(self.address + filled, self.address, count)
            filled += count
        self._wait()

    def read(self, into: Bytes) -> None:
        self._copy(address_of(into), self.address, into.size)
        self._wait()

    def _copy(self, destination: int, source: int, size: int) -> None:
        if self._stream is None:
            ctypes.memmove(destination, source, size)
        else:
            memory.copy(self._stream.device, destination, source, size, self._stream.handle)

    def _wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()


class _Slot:
    """Room for one operand between guards, at exactly the alignment that its problem states."""

    def __init__(self, operand: Operand, shape: tuple[int, ...]) -> None:
        self._view = View(0, shape, operand.strides, operand.dtype, CPU, quantization=operand.quantization)
        low, high = self._view.span
        self.origin = round_up(_GUARD_BYTES - low, ALIGNMENT) + operand.alignment % MAX_ALIGNMENT
        self.size = round_up(self.origin + high + _GUARD_BYTES, ALIGNMENT)
        if operand.quantization:
            # Every set then starts with a whole buffer.
            self.size += -self.size % ((1 + any(operand.batch_strides)) * operand.quantization.nbytes)

    def pattern(self, sequence: NDArray[Any]) -> NDArray[Any]:
        """What to repeat from the slot's start, for the sequence to begin at the origin."""
        return np.roll(sequence, self.origin // sequence.itemsize)

    def elements(self, content: Bytes) -> NDArray[Any]:
        """The operand's bits within a host copy of the slot."""
        return window(self._view._replace(address=address_of(content) + self.origin, owner=content))


class Entrant(NamedTuple):
    """A plan that is bound to the values of a trial."""

    run: Run
    scratch_bytes: int

    @staticmethod
    def of(plan: Plan, problem: Problem, gpu: Gpu | None) -> Entrant:
        return Entrant(bind(plan, gpu, value_names(problem)), plan.scratch_bytes)


def value_names(problem: Problem) -> list[str]:
    return [*(each.name for each in (*problem.inputs, *problem.outputs)), *_indices(problem), "alpha", "beta"]


def in_order(problem: Problem) -> Problem:
    """As a trial runs it: any gathered factor has as many rows as are picked, and each is picked in turn."""

    def whole(x: Operand) -> Operand:
        if not isinstance(x.encoding, Gathered):
            return x
        return replace(x, encoding=replace(x.encoding, lines=problem.ragged_length))

    return problem.map_operands(whole) if problem.is_gathered else problem


def _indices(problem: Problem) -> list[str]:
    return [x.encoding.indices for x in (problem.a, problem.b) if isinstance(x.encoding, Gathered)]


class Trial:
    """Its sets of operands together hold `rotated_bytes`.

    Work goes to `stream`, which is None on the host.
    """

    def __init__(self, problem: Problem, stream: Stream | None, rotated_bytes: int = 0) -> None:
        self._problem, self._stream = problem, stream
        self._reference = reference_for(problem)
        self._slots = {name: _Slot(*described) for name, described in problem.operands().items()}
        self._patterns = {"out": _POISON} | {
            name: self._slots[name].pattern(sequence) for name, sequence in self._reference.sequences.items()
        }
        if problem.out_is_c:
            del self._slots["c"]
            self._patterns["out"] = self._patterns.pop("c")
        set_bytes = sum(slot.size for slot in self._slots.values())
        self._sets = min(max(math.ceil(rotated_bytes / set_bytes), 1), _MOST_SETS)
        self._blocks = {name: _Block(self._sets * slot.size, stream) for name, slot in self._slots.items()}
        for name, block in self._blocks.items():
            block.repeat(self._patterns[name], block.size)
        for name in _indices(problem):
            self._blocks[name] = block = _Block(4 * problem.ragged_length, stream)
            block.repeat(np.arange(problem.ragged_length, dtype=np.int32), block.size)
        self._alpha = self._scalar("alpha", problem.alpha, self._reference.alpha)
        self._beta = self._scalar("beta", problem.beta, self._reference.beta)
        # A graph may still use an outgrown one.
        self._scratches: list[_Block] = []
        self._found = np.empty(self._slots["out"].size, np.uint8)
        self._accepted: Bytes | None = None

    def calls(self, plan: Entrant) -> list[Callable[[], None]]:
        """One run of the plan on each set."""
        scratch = self._scratch(plan).address if plan.scratch_bytes else 0
        stream = 0 if self._stream is None else self._stream.handle
        return [
            functools.partial(plan.run, stream, [*self._values(index), scratch])
            for index in range(self._sets)
        ]

    def fault_of(self, plan: Entrant, *, same_bits: bool = False) -> str | None:
        """Runs the plan from a poisoned start, and says what it got wrong.

        With `same_bits`, its result must also be exactly that of the plans that passed before it.
        """
        out = self._blocks["out"]
        out.repeat(self._patterns["out"], self._found.size)
        if plan.scratch_bytes:
            self._scratch(plan).repeat(_POISON, plan.scratch_bytes)
        self.calls(plan)[0]()
        out.read(self._found)
        if self._accepted is not None and _equal(self._found, self._accepted):
            return None
        if fault := self._judge():
            return fault
        if same_bits and self._accepted is not None:
            return "it changes bits of the result, which batch_invariant=True forbids"
        self._accepted, self._found = self._found, np.empty_like(self._found)
        return None

    def _judge(self) -> str | None:
        slot, pattern = self._slots["out"], self._patterns["out"]
        elements = slot.elements(self._found)
        if error := self._reference.first_error(elements.view(numpy_dtype(self._problem.out.dtype))):
            return error
        expected = np.tile(pattern, math.ceil(slot.size / pattern.nbytes)).view(np.uint8)[: slot.size]
        slot.elements(expected)[...] = elements
        return None if _equal(self._found, expected) else "it writes outside the result"

    def _places(self, index: int) -> dict[str, int]:
        return {
            name: self._blocks[name].address + index * s.size + s.origin for name, s in self._slots.items()
        }

    def _values(self, index: int) -> list[Any]:
        problem, at = self._problem, self._places(index) | {"alpha": self._alpha, "beta": self._beta}
        if problem.ragged:
            # Only the first set starts where its sequence does.
            at[problem.ends.name] = self._places(0)[problem.ends.name]
        if problem.out_is_c:
            at["c"] = at["out"]
        at |= {name: self._blocks[name].address for name in _indices(problem)}
        # Within a larger plan, these have other names than their roles.
        at |= {each.name: at[each.role] for each in (problem.a, problem.b, problem.out)}
        return [at.get(name, self._reference.number) for name in value_names(problem)]

    def _scratch(self, plan: Entrant) -> _Block:
        if not self._scratches or self._scratches[-1].size < plan.scratch_bytes:
            self._scratches.append(_Block(plan.scratch_bytes, self._stream))
        return self._scratches[-1]

    def _scalar(self, name: str, kind: ScalarKind, number: Any) -> Any:
        value = np.array([number], numpy_dtype(self._problem.scalar_type))
        if kind != "device":
            return value.item()
        block = self._blocks[name] = _Block(value.nbytes, self._stream)
        block.repeat(value, value.nbytes)
        return block.address


def _equal(x: Bytes, y: Bytes) -> bool:
    return np.array_equal(x.view(np.uint64), y.view(np.uint64))
