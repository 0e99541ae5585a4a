"""The CPU's passes around structured operands, in NumPy, and BLAS's routines for them."""

from __future__ import annotations

import ctypes
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu import costs, elementwise, library, panels
from gemmsmith.backends.cpu.elementwise import combine
from gemmsmith.backends.cpu.engines import Engine, Multiply
from gemmsmith.backends.cpu.memory import Array, Layout
from gemmsmith.backends.structured import table
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import RESULT_ROLES, Operand, Problem
from gemmsmith.core.structure import Structure
from gemmsmith.planner.algorithm import Family, log
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.steps import Ref

_PASS_MICROSECONDS = 8
_BYTES_PER_MICROSECOND = 12_000
# A transposed block of this side stays in the first-level cache.
_BLOCK = 128
_BELOW_DIAGONAL = np.tri(_BLOCK, k=-1, dtype=bool)


def microseconds(size: float, gpu: None) -> float:
    return _PASS_MICROSECONDS + size / _BYTES_PER_MICROSECOND


def expand(
    plan: Builder, shape: Sequence[int], source: Operand, target: Operand | None, time: float, **about: Any
) -> None:
    structure, layouts = (
        source.structure,
        [Layout.of(each, tuple(shape)) for each in (source, target or source)],
    )
    assert structure is not None

    def run(stream: int, source: int, target: int) -> None:
        stored, whole = layouts[0].at(source), layouts[1].at(target)
        if structure.uplo == "upper":
            stored, whole = stored.mT, whole.mT
        _expand_lower(None if source == target else stored, whole, structure)

    plan.call("expand", lambda: run, [Ref(source.name), Ref((target or source).name)], time, **about)


def convert(
    plan: Builder,
    shape: Sequence[int],
    source: Operand,
    target: Operand,
    through: DType,
    *,
    time: float,
    **about: Any,
) -> None:
    layouts, conjugate = [Layout.of(each, tuple(shape)) for each in (source, target)], source.conjugated

    def run(stream: int, source: int, target: int) -> None:
        with np.errstate(all="ignore"):
            elementwise.convert(layouts[0].at(source), layouts[1].at(target), conjugate=conjugate)

    plan.call("convert", lambda: run, [Ref(source.name), Ref(target.name)], time, **about)


def finish(plan: Builder, problem: Problem, sums: Operand, time: float, **about: Any) -> None:
    _elementwise(plan, problem, sums, sums, lambda a, b, *result: combine(a, *result), time, **about)


def scale(plan: Builder, problem: Problem, time: float, **about: Any) -> None:
    a, b, shape = problem.a, problem.b, problem.result_shape
    if not (a.structure and b.structure):
        _elementwise(plan, problem, a.diagonal_spread(), b.diagonal_spread(), _multiply, time, **about)
        return
    # Both operands are diagonal, so the sums are zero but for their own diagonal.
    sums = plan.matrices(staged("sums", problem.accumulator, shape, by_columns=problem.out.is_by_columns))

    def entries(operand: Operand, address: int) -> Array:
        found = (
            Layout.of(operand, shape).at(address).diagonal(0, -2, -1).astype(numpy_dtype(problem.accumulator))
        )
        return found.conj() if operand.conjugated else found

    def run(stream: int, left: int, right: int, target: int) -> None:
        products = Layout.of(sums, shape).at(target)
        products.fill(0)
        with np.errstate(all="ignore"):
            np.multiply(entries(a, left), entries(b, right), out=_diagonal_of(products))

    plan.call("diagonal", lambda: run, [Ref(each.name) for each in (a, b, sums)], time / 2, **about)
    finish(plan, problem, sums, time / 2)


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


def _multiply(a: Array, b: Array, out: Array, alpha: Any, beta: Any) -> None:
    if alpha == 1 and beta == 0:
        np.multiply(a, b, out=out)
    else:
        combine(np.broadcast_to(a, out.shape) * b, out, alpha, beta)


def _elementwise(
    plan: Builder, problem: Problem, a: Operand, b: Operand, multiply: Multiply, time: float, **about: Any
) -> None:
    """Runs a batch of 1x1 products, one for each element of the result."""
    order = -1 if problem.out.is_by_columns else 1

    def spread(operand: Operand) -> Operand:
        steps = (*operand.batch_strides, *operand.strides[-2:][::order])
        return replace(operand, batch_strides=steps, row_stride=1, column_stride=1)

    batch = (*problem.batch, *(problem.m, problem.n)[::order])
    singles = problem.map_operands(spread, RESULT_ROLES).replacing(
        a=spread(a), b=spread(b), batch=batch, m=1, n=1, k=1
    )
    panels.emit(
        plan,
        "elementwise",
        singles,
        Engine("elementwise", multiply, problem.accumulator, ("any",) * 3),
        time,
        **about,
    )


class Blas:
    family: Family = "blas"
    routines: tuple[table.Routine, ...] = table.BLAS

    def reject(self, gpu: None) -> str | None:
        return None

    def title(self, name: str) -> str:
        return f"{name} of {library.load().name}"

    def microseconds(self, problem: Problem, work: float, gpu: None) -> float:
        rate = costs.DIRECT_BATCH.flops_per_microsecond / work
        # `symm` packs the whole matrix, however few the vectors.
        packed = [each.role for each in (problem.a, problem.b) if each.structure and work == 1]
        return costs.estimate(
            problem, costs.DIRECT_BATCH._replace(flops_per_microsecond=rate), problem.product, packed
        )

    def workspace_bytes(self, problem: Problem, gpu: None) -> int:
        return 0

    def call(
        self, problem: Problem, name: str, arguments: dict[str, str | int | None], gpu: None
    ) -> table.Call:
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
