"""The CPU's passes, in NumPy, and its structured routines, from BLAS."""

from __future__ import annotations

import ctypes
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.blas import costs, library
from gemmsmith.backends.blas.elementwise import combine, convert
from gemmsmith.backends.blas.engines import Engine, Multiply
from gemmsmith.backends.blas.memory import Array, Layout
from gemmsmith.backends.blas.panels import PanelPlan
from gemmsmith.backends.protocol import Family, Plan, RunValues, Scalar, log
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.passes import Pass, elementwise_factors, room_for
from gemmsmith.backends.structured.routines import Call
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Structure

_PASS_MICROSECONDS = 8
_BYTES_PER_MICROSECOND = 12_000
# A transposed block of this side stays in the first-level cache.
_BLOCK = 128
_BELOW_DIAGONAL = np.tri(_BLOCK, k=-1, dtype=bool)


class HostPasses:
    def microseconds(self, size: float) -> float:
        return _PASS_MICROSECONDS + size / _BYTES_PER_MICROSECOND

    def expand(self, shape: tuple[int, ...], source: Operand, target: Operand | None) -> Pass:
        structure, layouts = source.structure, (Layout.of(source, shape), Layout.of(target or source, shape))
        assert structure is not None

        def run(stream: int, source: int, target: int) -> None:
            stored, whole = layouts[0].at(source), layouts[1].at(target)
            if structure.uplo == "upper":
                stored, whole = stored.mT, whole.mT
            _expand_lower(None if source == target else stored, whole, structure)

        return run

    def copy(self, shape: tuple[int, ...], source: Operand, target: Operand, through: DType) -> Pass:
        layouts, conjugate = (Layout.of(source, shape), Layout.of(target, shape)), source.conjugated

        def run(stream: int, source: int, target: int) -> None:
            with np.errstate(all="ignore"):
                convert(layouts[0].at(source), layouts[1].at(target), conjugate=conjugate)

        return run

    def finish(self, problem: Problem, sums: Operand) -> Plan:
        return _elementwise(problem, sums, sums, lambda a, b, out, alpha, beta: combine(a, out, alpha, beta))

    def scale(self, problem: Problem) -> Plan:
        if problem.a.structure and problem.b.structure:
            return _DiagonalProduct(problem, self)
        return _elementwise(problem, *elementwise_factors(problem), _multiply)


def _expand_lower(stored: Array | None, whole: Array, structure: Structure) -> None:
    """Without `stored`, the lower triangle is in place already."""
    n, conjugates = whole.shape[-1], structure.kind == "hermitian" and whole.dtype.kind == "c"
    for start in range(0, n, _BLOCK):
        rows = slice(start, min(start + _BLOCK, n))
        if stored is not None:
            whole[..., rows, : rows.stop] = stored[..., rows, : rows.stop]
        for first in range(0, rows.stop, _BLOCK):
            columns = slice(first, first + _BLOCK)
            lower, upper = whole[..., rows, columns], whole[..., columns, rows].mT
            values = np.zeros((), whole.dtype) if structure.kind == "triangular" else lower
            where = _BELOW_DIAGONAL[: n - start, : n - start] if first == start else True
            np.copyto(upper, values.conj() if conjugates else values, where=where)
    if structure.unit:
        _diagonal_of(whole)[...] = 1
    elif conjugates:
        _diagonal_of(whole).imag = 0


def _diagonal_of(matrices: Array) -> Array:
    diagonal = matrices.diagonal(0, -2, -1)
    diagonal.flags.writeable = True
    return diagonal


def _multiply(a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    if alpha == 1 and beta == 0:
        np.multiply(a, b, out=out)
    else:
        combine(np.broadcast_to(a, out.shape) * b, out, alpha, beta)


def _elementwise(problem: Problem, a: Operand, b: Operand, multiply: Multiply) -> Plan:
    """Runs a batch of 1x1 products, one for each element of the result."""
    order = -1 if problem.out.is_by_columns else 1

    def spread(operand: Operand) -> Operand:
        steps = (*operand.batch_strides, *operand.strides[-2:][::order])
        return dataclasses.replace(operand, batch_strides=steps, row_stride=1, column_stride=1)

    batch = (*problem.batch, *(problem.m, problem.n)[::order])
    singles = dataclasses.replace(
        problem.with_results(spread), batch=batch, m=1, n=1, k=1, a=spread(a), b=spread(b)
    )
    return PanelPlan(singles, Engine("elementwise", multiply, problem.accumulator, ("any",) * 3))


class _DiagonalProduct:
    """Both operands are diagonal, so the sums are zero but for their own diagonal."""

    def __init__(self, problem: Problem, passes: HostPasses) -> None:
        shape = (*problem.batch, problem.m, problem.n)
        room = room_for(problem.out, shape, problem.accumulator, by_columns=problem.out.is_by_columns)
        self._problem, self._sums, self._size = problem, Layout.of(room.operand, shape), room.size
        self._finish = passes.finish(problem, room.operand)
        self.scratch_bytes = room.size + self._finish.scratch_bytes

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        sums = self._sums.at(scratch)
        sums.fill(0)
        with np.errstate(all="ignore"):
            np.multiply(
                self._entries(self._problem.a, a), self._entries(self._problem.b, b), out=_diagonal_of(sums)
            )
        self._finish.run((scratch, scratch, c, out, alpha, beta, scratch + self._size, stream, extras))

    def _entries(self, operand: Operand, address: int) -> Array:
        entries = Layout.of(operand, self._sums.shape).at(address).diagonal(0, -2, -1)
        entries = entries.astype(numpy_dtype(self._problem.accumulator))
        return entries.conj() if operand.conjugated else entries


class Blas:
    family: Family = "blas"
    routines: Sequence[table.Routine] = table.BLAS

    def obstacle(self, problem: Problem) -> str | None:
        return None

    def title(self, name: str) -> str:
        return f"{name} of {library.load().name}"

    def microseconds(self, problem: Problem, work: float) -> float:
        rate = costs.DIRECT_BATCH.flops_per_microsecond / work
        return costs.estimate(
            problem, costs.DIRECT_BATCH._replace(flops_per_microsecond=rate), problem.product, ()
        )

    def workspace_bytes(self, problem: Problem) -> int:
        return 0

    def call(self, problem: Problem, name: str, arguments: dict[str, str | int | None]) -> Call:
        blas = library.load()
        function = blas.routine(name, len(arguments))
        pair = (ctypes.c_float if name[0] in "sc" else ctypes.c_double) * 2
        fixed = {
            key: ctypes.byref(
                ctypes.c_char(value.encode()) if isinstance(value, str) else blas.integer(value)
            )
            for key, value in arguments.items()
            if value is not None
        }

        def call(late: dict[str, Any], workspace: int, stream: int) -> None:
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s(%s)", name, {key: late.get(key, value) for key, value in arguments.items()})
            values = fixed | late | {key: pair(late[key].real, late[key].imag) for key in ("alpha", "beta")}
            function(*[values[key] for key in arguments])

        return call
