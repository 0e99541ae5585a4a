"""The calls of GemmEx and GemmStridedBatchedEx that make one product."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import os
import struct
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from gemmsmith.backends.cublas.library import Handle, Lender, Session, failure
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import real_part
from gemmsmith.planner.algorithm import log
from gemmsmith.planner.steps import MOST_UNROLLED
from gemmsmith.runtime.native.program import HANDLE, Late, Script

INT_LIMIT = 2**31

_OPERATIONS = {"N": 0, "T": 1, "C": 2}
_DATA_TYPES = {
    dtypes.float32: 0,
    dtypes.float64: 1,
    dtypes.float16: 2,
    dtypes.int8: 3,
    dtypes.complex64: 4,
    dtypes.complex128: 5,
    dtypes.int32: 10,
    dtypes.bfloat16: 14,
}
# For each accumulator, its compute type and the `struct` code of a scalar's part.
_ARITHMETIC = {dtypes.float32: (68, "f"), dtypes.float64: (70, "d"), dtypes.int32: (72, "i")}
_PEDANTIC = 1
# CUBLAS_COMPUTE_32F_FAST_TF32 and _FAST_16BF. A small product would lose bits to them and gain no time.
_ROUNDING = {"tf32": 77, "bf16": 75}
_FEWEST_ROUNDED_FLOPS = 1 << 24
# CUBLAS_GEMM_DEFAULT. Its _TENSOR_OP twin would permit TF32.
_ALGORITHM = -1
# Each of these can make cuBLAS narrow or emulate inputs whatever the math mode says.
_OVERRIDES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_EMULATE_SINGLE_PRECISION", "CUBLAS_EMULATE_DOUBLE_PRECISION")
# Within a grid axis's 65535, and a multiple of 16 so that each piece is aligned as the first is.
LONGEST_BATCH = 65520


class Matrix(NamedTuple):
    """An operand as cuBLAS sees it."""

    operand: Operand
    operation: Literal["N", "T", "C"]
    leading: int

    @property
    def alignment(self) -> int:
        """In bytes, of every row of every matrix in the batch."""
        steps = (self.leading, *self.operand.batch_strides)
        return math.gcd(self.operand.alignment, *(step * self.operand.dtype.itemsize for step in steps))


def routine_name(problem: Problem) -> str:
    return "cublasGemmStridedBatchedEx" if problem.batch else "cublasGemmEx"


def call_count(problem: Problem) -> int:
    """One call covers the longest batch axis, and the host loops over the others."""
    longest = max(problem.batch, default=1)
    return problem.batch_count // longest * ceildiv(longest, LONGEST_BATCH)


def is_overridden() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in _OVERRIDES)


def arithmetic(problem: Problem) -> str:
    """What cuBLAS may round float32 inputs to, or "native"."""
    mode = "bf16" if (problem.precision, problem.product) == ("float8", dtypes.float32) else problem.precision
    return mode if mode in _ROUNDING and problem.flops >= _FEWEST_ROUNDED_FLOPS else "native"


def _compute_type(problem: Problem, factor: DType) -> int:
    if (rounding := _ROUNDING.get(arithmetic(problem))) is not None:
        return rounding
    accumulator = problem.accumulator
    code = _ARITHMETIC[real_part(accumulator)][0]
    return code + _PEDANTIC if is_overridden() and factor is accumulator else code


class GemmCalls:
    def __init__(
        self, problem: Problem, a: Matrix, b: Matrix, out: Matrix, session: Session, workspace_bytes: int
    ) -> None:
        matrices = b, a, out
        self._session, self._lender, self._workspace_bytes = session, Lender(session), workspace_bytes
        self._count = call_count(problem)
        self._name = routine_name(problem)
        self._function = session.functions[self._name]
        self._head = (
            _OPERATIONS[b.operation],
            _OPERATIONS[a.operation],
            problem.n,
            problem.m,
            problem.k,
        )
        self._tail = (_compute_type(problem, a.operand.dtype), _ALGORITHM)
        self._batch = problem.batch
        self._axis = problem.batch.index(max(problem.batch)) if problem.batch else 0
        self._formats = [
            (_DATA_TYPES[operand.dtype], leading, *operand.batch_strides[self._axis : self._axis + 1])
            for operand, _, leading in matrices
        ]
        self._byte_strides = [
            [step * matrix.operand.dtype.itemsize for step in matrix.operand.batch_strides]
            for matrix in matrices
        ]
        self._only_piece = list(self._pieces()) if self._count == 1 else None
        self._is_complex = problem.accumulator.is_complex
        self._code = _ARITHMETIC[real_part(problem.accumulator)][1]
        scalar = self._code * (1 + self._is_complex)
        self._pack = struct.Struct(f"={scalar}{16 - problem.accumulator.itemsize}x{scalar}").pack_into

    def __call__(self, stream: int, a: int, b: int, out: int, alpha: Any, beta: Any, workspace: int) -> None:
        self._lender.run(self._issue, a, b, out, alpha, beta, workspace, stream)

    def script(self) -> Script | None:
        """`__call__`, for the native launcher."""
        if self._count > MOST_UNROLLED:
            return None
        a, b, out, alpha, beta, workspace = map(Late, range(6))
        script: Script = []
        for offsets, count in self._pieces():
            frame = self._session.frame(workspace, self._workspace_bytes)
            # cuBLAS reads them with aligned vector loads.
            scalars = [frame.data(bytes(16), 16) for _ in range(2)]
            for address, late in zip(scalars, (alpha, beta), strict=True):
                for place, part in enumerate(("real", "imag") if self._is_complex else ("",)):
                    offset = place * struct.calcsize(self._code)
                    frame.store(address, offset, late._replace(part=part), self._code)
            matrices = [x._replace(offset=by) for x, by in zip((b, a, out), offsets, strict=True)]
            arguments = self._arguments(HANDLE, *scalars, *matrices, count)
            frame.call(
                self._function, arguments, functools.partial(failure, routine=f"{self._name}{self._head}")
            )
            script.append((frame, None))
        return script

    def _arguments(self, *values: Any) -> tuple[Any, ...]:
        (handle, alpha, beta, b, a, out, count), (first, second, third) = values, self._formats
        return (handle, *self._head, alpha, b, *first, a, *second, beta, out, *third, *count, *self._tail)

    def _pieces(self) -> Iterator[tuple[list[int], tuple[int, ...]]]:
        """For each call, the matrices' offsets in bytes, and a batch count if the routine takes one."""
        steps = [LONGEST_BATCH if axis == self._axis else 1 for axis in range(len(self._batch))]
        for index in itertools.product(*map(range, itertools.repeat(0), self._batch, steps)):
            offsets = [
                sum(map(math.prod, zip(index, strides, strict=True))) for strides in self._byte_strides
            ]
            yield offsets, (min(self._batch[self._axis] - index[self._axis], LONGEST_BATCH),) if index else ()

    def _issue(
        self,
        handle: Handle,
        a: int,
        b: int,
        out: int,
        alpha: Any,
        beta: Any,
        workspace: int,
        stream: int,
    ) -> None:
        handle.bind(stream, workspace, self._workspace_bytes)
        parts = (alpha.real, alpha.imag, beta.real, beta.imag) if self._is_complex else (alpha, beta)
        self._pack(handle.scalars, handle.offset, *parts)
        for (to_b, to_a, to_out), count in self._only_piece or self._pieces():
            matrices = b + to_b, a + to_a, out + to_out
            arguments = self._arguments(handle.pointer, handle.alpha, handle.beta, *matrices, count)
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s%s with alpha=%s, beta=%s", self._name, arguments[1:], alpha, beta)
            if status := self._function(*arguments):
                raise failure(status, f"{self._name}{arguments[1:]}")
