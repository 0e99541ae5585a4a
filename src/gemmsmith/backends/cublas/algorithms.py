"""The family "cublas". Its GEMM fits a problem to what cuBLAS takes, with the fewest copies.

cuBLAS is column-major. A row-major `out = a @ b` is the column-major `out^T = b^T a^T` on the same memory, so
`out` is made row-major, and the call then names `b` first.
"""

from __future__ import annotations

import functools
import logging
import struct
from collections.abc import Sequence
from typing import Any

from gemmsmith.backends.cublas import costs, library
from gemmsmith.backends.cublas.calls import (
    INT_LIMIT,
    GemmCalls,
    Matrix,
    arithmetic,
    call_count,
    is_overridden,
    routine_name,
)
from gemmsmith.backends.quantized import expansion
from gemmsmith.backends.structured import table, vendor
from gemmsmith.backends.structured.expansion import Expanded, diagonals
from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import Side, factor_name
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.planner.algorithm import Algorithm, Family, Knobs, log
from gemmsmith.planner.builder import Builder, distinct_shape, scalar_ref, staged
from gemmsmith.planner.steps import Ref, Routine
from gemmsmith.runtime.gpu import Gpu

# Whether cuBLAS wraps or saturates is not documented, so int8 stays below where that could show.
_LONGEST_INT8_SUM = 2**17 - 1
# cuBLAS's enumerations, by the letters that BLAS has for them.
_CODES = {"side": "LR", "uplo": "LU", "trans": "NTC", "diag": "NU"}
# The share of gemm's speed that the structured routines reach in float64. In float32 it is lower.
_EFFICIENCY = 0.9


class CublasGemm(Algorithm[Problem]):
    family, name = "cublas", "gemm"

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if problem.ragged:
            return "cuBLAS needs the sizes of the groups on the host"
        # It raises if the library is missing.
        library.session_for(gpu)
        if problem.k == 0:
            return None
        if problem.batch_invariant:
            return "cuBLAS chooses its order of summation by the sizes, so it is not batch invariant"
        if problem.block_scales:
            return "its routines have no block scales"
        if max(problem.m, problem.n, problem.k) > INT_LIMIT - 16:
            return "cuBLAS takes sizes below 2^31"
        if problem.product.is_integer:
            if problem.product is not dtypes.int8:
                return "among integers cuBLAS multiplies only int8 by int8"
            if problem.k % 4 or problem.n % 4 or problem.k > _LONGEST_INT8_SUM:
                return "for int8 cuBLAS needs N and K to be multiples of 4, and K below 2^17"
        return None

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        if problem.k == 0:
            copy.finish(plan, problem, None, note="there is nothing to multiply, so one pass writes out")
            return
        if problem.out.is_by_columns and problem.product is not dtypes.int8:
            problem = problem.transposed()
        a, b = _factor(plan, problem, "a"), _factor(plan, problem, "b")
        direct = _direct_output(problem, a.operand.dtype)
        out = direct or _in_scratch(plan, "sums", problem.accumulator, problem.result_shape, by_columns=False)
        if direct and problem.c is not None and not problem.out_is_c:
            shape, copies = problem.result_shape, ["copies c to out"]
            copy.convert(plan, shape, problem.c, problem.out, problem.scalar_type, copies=copies)
        session, calls = library.session_for(plan.gpu), call_count(problem)
        # The workspace is part of the scratch, so no two streams or graphs ever share one.
        workspace = costs.workspace_bytes(problem, session.context.capability)
        scalars = (scalar_ref(problem, "alpha"), scalar_ref(problem, "beta")) if direct else (1, 0)
        plan.arithmetic = arithmetic(problem)
        prepare = functools.partial(GemmCalls, problem, a, b, out, session, workspace)
        plan.add(
            routine_name(problem),
            Routine(prepare, lambda: prepare().script()),
            [
                *(Ref(each.operand.name) for each in (a, b, out)),
                *scalars,
                plan.scratch("workspace", workspace),
            ],
            costs.microseconds(problem, (a, b, out), plan.gpu),
            f"{routine_name(problem)} {b.operation}{a.operation}" + f", {calls} calls" * (calls > 1),
        )
        if not direct:
            copy.finish(plan, problem, out.operand, copies=["finishes in a second pass"])


def _in_place(operand: Operand, rows: int, columns: int) -> Matrix | None:
    if any(step < 0 for step in operand.batch_strides):
        return None
    if operand.column_stride == 1 and columns <= operand.row_stride < INT_LIMIT and not operand.conjugated:
        return Matrix(operand, "N", operand.row_stride)
    if operand.row_stride == 1 and rows <= operand.column_stride < INT_LIMIT:
        return Matrix(operand, "C" if operand.conjugated else "T", operand.column_stride)
    return None


def _in_scratch(
    plan: Builder, name: str, dtype: DType, shape: tuple[int, ...], *, by_columns: bool
) -> Matrix:
    operand = plan.matrices(staged(name, dtype, shape, by_columns=by_columns, row_bytes=MAX_ALIGNMENT))
    if by_columns:
        return Matrix(operand, "T", operand.column_stride)
    return Matrix(operand, "N", operand.row_stride)


def _factor(plan: Builder, problem: Problem, side: Side) -> Matrix:
    """As it lies, or else a copy."""
    operand = problem.a if side == "a" else problem.b
    shape, is_int8 = problem.shape_of(operand), problem.product is dtypes.int8
    # Tensor cores take int8 only with K contiguous on both sides.
    by_columns = operand.role == "b" if is_int8 else operand.is_by_columns
    # float16 holds both float8 types.
    dtype = dtypes.float16 if problem.product.is_float and problem.product.itemsize == 1 else problem.product
    matrix = _in_place(operand, *shape[-2:]) if operand.dtype is dtype else None
    if matrix and (
        not is_int8 or (matrix.alignment == MAX_ALIGNMENT and (matrix.operation != "N") == by_columns)
    ):
        return matrix
    shape = distinct_shape(operand, shape)
    matrix = _in_scratch(plan, f"{factor_name(problem, side)}_aligned", dtype, shape, by_columns=by_columns)
    copy.convert(
        plan, shape, operand, matrix.operand, problem.accumulator, copies=[f"repacks {operand.name}"]
    )
    return matrix


def _direct_output(problem: Problem, factor_type: DType) -> Matrix | None:
    """The caller's `out`, if cuBLAS can round into it once, with the scalars and `c` applied."""
    out, c = problem.out, problem.c
    matrix = _in_place(out, problem.m, problem.n)
    if matrix is None or matrix.operation != "N" or problem.has_device_scalar or problem.is_fused:
        return None
    if factor_type is dtypes.int8:
        plain = out.dtype is problem.scalar_type is dtypes.int32 and problem.alpha == "one" and c is None
        return matrix if plain and matrix.alignment == MAX_ALIGNMENT else None
    if out.dtype not in (factor_type, problem.accumulator):
        return None
    # Some of its kernels round the product to a narrow `out` first, and again after adding `c`.
    return None if c is not None and out.dtype is not problem.scalar_type else matrix


class Cublas:
    """cuBLAS as the vendor of structured routines."""

    family: Family = "cublas"
    routines: tuple[table.Routine, ...] = table.CUBLAS

    def reject(self, gpu: Gpu) -> str | None:
        # It raises if the library is missing.
        library.session_for(gpu)
        return "an environment variable could make it round its inputs" if is_overridden() else None

    def title(self, name: str) -> str:
        return f"cublas{name.capitalize()}"

    def microseconds(self, problem: Problem, work: float, gpu: Gpu) -> float:
        return costs.one_by_one(problem, work / _EFFICIENCY, gpu)

    def workspace_bytes(self, problem: Problem, gpu: Gpu) -> int:
        return costs.workspace_bytes(problem, library.session_for(gpu).context.capability)

    def call(
        self, problem: Problem, name: str, arguments: dict[str, str | int | None], gpu: Gpu
    ) -> table.Call:
        title, session, size = self.title(name), library.session_for(gpu), self.workspace_bytes(problem, gpu)
        function = session.functions[title if name.endswith("dgmm") else f"{title}_v2"]
        fixed = {key: _CODES[key].index(x) if isinstance(x, str) else x for key, x in arguments.items()}
        pack = struct.Struct("=ff8xff" if name[0] in "sc" else "=dddd").pack_into
        lender = library.Lender(session)

        def issue(handle: library.Handle, late: dict[str, Any], workspace: int, stream: int) -> None:
            handle.bind(stream, workspace if size else 0, size)
            alpha, beta = late["alpha"], late["beta"]
            pack(handle.scalars, handle.offset, alpha.real, alpha.imag, beta.real, beta.imag)
            values = fixed | late | {"alpha": handle.alpha, "beta": handle.beta}
            if log.isEnabledFor(logging.DEBUG):
                log.debug("%s(%s)", title, {key: late.get(key, value) for key, value in arguments.items()})
            if status := function(handle.pointer, *[values[key] for key in arguments]):
                raise library.failure(status, f"{title}({arguments})")

        return lambda *given: lender.run(issue, *given)


DENSE = (CublasGemm(),)


def algorithms(problem: Problem) -> Sequence[Algorithm[Problem]]:
    if problem.is_quantized and not problem.is_gathered:
        return expansion.general(problem, algorithms)
    if not problem.is_structured:
        return DENSE
    expanded = [] if diagonals(problem) else Expanded.around(DENSE, copy)
    return [*vendor.routines(problem, Cublas(), copy), *expanded]
