"""The memory-bound steps around a structured product, which the CPU and the GPU each provide."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT, Plan
from gemmsmith.backends.tile.operands import packed
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import Operand, Problem

# Takes the stream, and the addresses of the source and the target.
Pass = Callable[[int, int, int], None]

# Whole cache lines, where the padding is a small share of a row.
_LONG_ROW_BYTES, _LINE_BYTES = 512, 128


class Passes(Protocol):
    def microseconds(self, size: float) -> float:
        """The time of a pass that moves this many bytes."""

    def expand(self, shape: tuple[int, ...], source: Operand, target: Operand | None) -> Pass:
        """Writes out all of a structured `source`, unconjugated. With no `target`, where it lies."""

    def copy(self, shape: tuple[int, ...], source: Operand, target: Operand, through: DType) -> Pass:
        """Converts and conjugates too."""

    def finish(self, problem: Problem, sums: Operand) -> Plan:
        """Makes the result from finished sums, whose address it takes as both `a` and `b`."""

    def scale(self, problem: Problem) -> Plan:
        """A product in which each operand is diagonal or has no structure, and one at least is diagonal."""


class Room(NamedTuple):
    """Matrices in scratch."""

    operand: Operand
    # A broadcast batch axis has length one.
    shape: tuple[int, ...]
    size: int


def room_for(like: Operand, shape: tuple[int, ...], dtype: DType, *, by_columns: bool) -> Room:
    """Aligned matrices, which are broadcast along the batch wherever `like` is."""
    batch = [size if step else 1 for size, step in zip(shape[:-2], like.batch_strides, strict=True)]
    rows, columns = shape[-2:][:: -1 if by_columns else 1]
    is_long = columns * dtype.itemsize >= _LONG_ROW_BYTES
    operand, size = packed(dtype, batch, rows, columns, _LINE_BYTES if is_long else 16)
    steps = tuple(step * (size > 1) for step, size in zip(operand.batch_strides, batch, strict=True))
    operand = Operand(dtype, steps, operand.row_stride, 1)
    return Room(
        operand.transposed() if by_columns else operand,
        (*batch, *shape[-2:]),
        round_up(size, SCRATCH_ALIGNMENT),
    )


def elementwise_factors(problem: Problem) -> tuple[Operand, Operand]:
    """For `Passes.scale`: `a` and `b` in the result's shape, where a diagonal repeats along one axis."""

    def spread(operand: Operand) -> Operand:
        step = operand.row_stride + operand.column_stride
        return dataclasses.replace(operand, row_stride=step, column_stride=0, structure=None)

    a, b = problem.a, problem.b
    return spread(a) if a.structure else a, spread(b).transposed() if b.structure else b


def result_bytes(problem: Problem, dtype: DType) -> int:
    return math.prod(problem.batch) * problem.m * problem.n * dtype.itemsize
