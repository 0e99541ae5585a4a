"""`Builder`, with which an algorithm writes its steps, and the layouts of matrices in scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.promotion import real_part, stored_as
from gemmsmith.core.view import CPU, Device, View, dense_strides
from gemmsmith.planner.steps import (
    SCRATCH_ALIGNMENT,
    Buffer,
    Kernel,
    Launch,
    Operation,
    Plan,
    Ref,
    Resident,
    Routine,
    Start,
    Step,
)
from gemmsmith.runtime.protocols import Arguments, Gpu

# Launches are prepared before any address is known. This one is as aligned as a kernel can ask.
_SOME_ADDRESS = 1 << 20
CACHE_LINE = 128


class Tensor(NamedTuple):
    """A kernel's view of a buffer. A complex one is seen as real, with a last axis of two."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @staticmethod
    def of(operand: Operand, shape: Sequence[int]) -> Tensor:
        return Tensor(operand.name, tuple(shape), operand.strides, operand.dtype)

    def transposed(self) -> Tensor:
        """With its last two axes exchanged."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return Tensor(self.name, shape, strides, self.dtype)

    def example(self, device: Device) -> View:
        if not self.dtype.is_complex:
            return View(_SOME_ADDRESS, self.shape, self.strides, stored_as(self.dtype), device)
        strides = (*(2 * step for step in self.strides), 1)
        return View(_SOME_ADDRESS, (*self.shape, 2), strides, real_part(self.dtype), device)


# By the names of a kernel's parameters. A `Ref` here is a number that comes with each run.
KernelArguments = Mapping[str, Tensor | Ref | Resident | int | float]


class Staged(NamedTuple):
    """Matrices in scratch."""

    operand: Operand
    # A broadcast batch axis has length one.
    shape: tuple[int, ...]
    size: int

    @property
    def tensor(self) -> Tensor:
        return Tensor.of(self.operand, self.shape)


def staged(
    name: str, dtype: DType, shape: Sequence[int], *, by_columns: bool = False, row_bytes: int | None = None
) -> Staged:
    """Lays out matrices whose rows, or columns, start on multiples of `row_bytes`.

    By default that is a cache line where the padding is a small share of a row, since a tile that straddles
    lines costs L2 twice the requests.
    """
    *batch, rows, columns = shape
    lines, length = (columns, rows) if by_columns else (rows, columns)
    if row_bytes is None:
        row_bytes = CACHE_LINE if length * dtype.itemsize >= 4 * CACHE_LINE else MAX_ALIGNMENT
    *outer, pitch, _ = dense_strides((*batch, lines, round_up(length, max(row_bytes // dtype.itemsize, 1))))
    steps = tuple(step * (size > 1) for step, size in zip(outer, batch, strict=True))
    operand = Operand(dtype, steps, *((1, pitch) if by_columns else (pitch, 1)), name=name)
    return Staged(operand, tuple(shape), math.prod(batch) * lines * pitch * dtype.itemsize)


def distinct_shape(operand: Operand, shape: Sequence[int]) -> tuple[int, ...]:
    """`shape` with a length of one on each batch axis along which the operand is broadcast."""
    pairs = zip(shape, operand.batch_strides, strict=False)
    return (*(size if step else 1 for size, step in pairs), *shape[-2:])


def scalar_ref(problem: Problem, name: str) -> Ref | int:
    """`alpha` or `beta`, which is a constant if the problem knows its value."""
    kind = problem.alpha if name == "alpha" else problem.beta
    return Ref(name) if kind in ("host", "device") else int(kind == "one")


def late_arguments(arguments: KernelArguments, device: Device) -> tuple[Arguments, tuple[Ref, ...], Any]:
    """Those that come with each run, as examples and as references, and then the constants."""
    late: dict[str, View | int] = {}
    refs, constants = [], {}
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            late[name] = value.example(device)
            refs.append(Ref(value.name))
        elif isinstance(value, Ref):
            late[name] = 1
            refs.append(value)
        else:
            constants[name] = value
    return late, tuple(refs), constants


class Builder:
    """Collects one plan's steps and scratch. `any_gpu` is None on the CPU."""

    def __init__(self, gpu: Gpu | None, knobs: Mapping[str, Any] | None = None) -> None:
        self.any_gpu, self.device = gpu, CPU if gpu is None else gpu.device
        # An algorithm amends them where it has to adapt them to the problem.
        self.knobs = dict(knobs or {})
        # What the inputs are split or rounded into, if they are not multiplied as they are.
        self.arithmetic = "native"
        self.steps: list[Step] = []
        self._scratch: dict[str, Buffer] = {}
        self._top = 0
        self._aliases: dict[str, Ref] = {}

    @property
    def gpu(self) -> Gpu:
        assert self.any_gpu is not None
        return self.any_gpu

    @property
    def reserved(self) -> int:
        """The bytes of scratch that are in use."""
        return self._top

    def finish(self) -> Plan:
        return Plan(tuple(self.steps), self._scratch)

    def scratch(self, name: str, size: int) -> Ref | int:
        """Reserves a buffer of that many bytes. An empty one has the address 0."""
        assert name not in self._scratch
        if not size:
            return 0
        self._scratch[name] = Buffer(self._top, round_up(size, SCRATCH_ALIGNMENT))
        self._top += self._scratch[name].size
        return Ref(name)

    def matrices(self, layout: Staged) -> Operand:
        """Reserves a buffer for them."""
        self.scratch(layout.operand.name, layout.size)
        return layout.operand

    def array(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """Reserves a buffer for a dense array."""
        self.scratch(name, math.prod(shape) * dtype.itemsize)
        return Tensor(name, shape, dense_strides(shape), dtype)

    def alias(self, name: str, place: Ref) -> None:
        """Lets later steps call a part of a buffer by a name of its own."""
        self._aliases[name] = place

    def _resolved(self, ref: Ref | int) -> Ref | int:
        if not isinstance(ref, Ref) or (place := self._aliases.get(ref.name)) is None:
            return ref
        return Ref(place.name, place.offset + ref.offset)

    @contextmanager
    def temporarily(self) -> Iterator[None]:
        """Later steps may reuse the scratch that is reserved within the block."""
        top = self._top
        yield
        self._top = top

    def add(
        self,
        name: str,
        operation: Operation,
        refs: Sequence[Ref | int],
        microseconds: float,
        note: str = "",
        copies: Sequence[str] = (),
    ) -> None:
        resolved = tuple(map(self._resolved, refs))
        self.steps.append(Step(name, microseconds, operation, resolved, note, tuple(copies)))

    def launch(self, name: str, kernel: Kernel, arguments: KernelArguments, *about: Any, **more: Any) -> None:
        """Adds a launch. The further arguments are those of `add`."""
        late, refs, constants = late_arguments(arguments, self.device)
        self.add(name, Launch(kernel, late, constants), refs, *about, **more)

    def call(
        self, name: str, prepare: Callable[[], Start], refs: Sequence[Ref | int], *about: Any, **more: Any
    ) -> None:
        """Adds a call of a routine. The further arguments are those of `add`."""
        self.add(name, Routine(prepare), refs, *about, **more)

    def include(self, plan: Plan, offsets: Mapping[str, int], suffix: str) -> None:
        """Adds another plan's steps, with its arguments moved by `offsets` and its scratch renamed."""

        def moved(ref: Ref | int) -> Ref | int:
            if not isinstance(ref, Ref):
                return ref
            if ref.name in plan.scratch:
                return ref._replace(name=ref.name + suffix)
            return self._resolved(ref._replace(offset=ref.offset + offsets.get(ref.name, 0)))

        for name, buffer in plan.scratch.items():
            self._scratch[name + suffix] = buffer._replace(offset=self._top + buffer.offset)
        self.steps += [replace(step, refs=tuple(map(moved, step.refs))) for step in plan.steps]
