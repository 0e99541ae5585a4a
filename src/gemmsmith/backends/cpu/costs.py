"""Rough times in microseconds for one x86 core. They only rank candidates, so they ignore the machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Problem

_BYTES_PER_MICROSECOND = 20_000
_CONVERSIONS_PER_MICROSECOND = 2_000
_MICROSECONDS_PER_PASS = 8


class Cost(NamedTuple):
    per_run: float
    per_matrix: float
    # In a 4-byte type. Wider types are slower in proportion.
    flops_per_microsecond: float
    # For each step along the longer axis of the result. It shows only in thin products.
    per_row: float = 0.002


DIRECT = Cost(2, 0, 100_000)
DIRECT_BATCH = Cost(2, 3, 100_000)
GEMM = Cost(20, 3, 100_000)
# NumPy loops over a batch in C, but needs a temporary to scale.
NUMPY = Cost(10, 0.05, 99_000)
NUMPY_INTEGERS = Cost(10, 0.01, 2_000)
# Its time per run includes a share of compiling, so that a short batch compiles nothing.
TINY = Cost(150, 0.002, 100_000, per_row=0)
PAIRWISE = Cost(50, 0.1, 2_000)


def memory(problem: Problem) -> float:
    return problem.bytes_moved / _BYTES_PER_MICROSECOND


def passes(problem: Problem, copied: Sequence[str]) -> float:
    """`copied` names each operand once for every extra pass over it."""
    operands = problem.operands()
    elements = sum(
        math.prod(size for size, step in zip(shape, operand.strides, strict=True) if step)
        for operand, shape in (operands[name] for name in copied)
    )
    return _MICROSECONDS_PER_PASS * len(copied) + elements / _CONVERSIONS_PER_MICROSECOND


def estimate(problem: Problem, cost: Cost, dtype: DType, copied: Sequence[str]) -> float:
    part_size = dtype.itemsize // (2 if dtype.is_complex else 1)
    arithmetic = problem.flops * part_size / 4 / cost.flops_per_microsecond
    shorter, longer = sorted((problem.m, problem.n))
    streams = shorter == 1 and problem.k > 8  # gemv then keeps up with memory.
    overhead = cost.per_matrix + (0 if streams else cost.per_row * longer)
    return (
        cost.per_run + overhead * problem.batch_count + arithmetic + memory(problem) + passes(problem, copied)
    )
