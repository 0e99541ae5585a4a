"""Fits a problem to what cuBLAS takes, with the fewest copies.

cuBLAS is column-major. A row-major `out = a @ b` is the column-major `out^T = b^T a^T` on the same memory, so
a recipe makes `out` row-major, and the call then names `b` first.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT
from gemmsmith.backends.relayout import Relayout, whole_finish
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.core.normalise import padded_length
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem

INT_LIMIT = 2**31
# Whether cuBLAS wraps or saturates is not documented, so int8 stays below where that could show.
_LONGEST_INT8_SUM = 2**17 - 1


class Matrix(NamedTuple):
    """An operand as cuBLAS sees it."""

    operand: Operand
    operation: Literal["N", "T", "C"]
    leading: int
    # Where it lies in the scratch, if it is a copy.
    offset: int = 0


@dataclass(frozen=True)
class Recipe:
    # Transposed, if `exchanged`.
    problem: Problem
    exchanged: bool
    a: Matrix
    b: Matrix
    out: Matrix
    # The copies that fill `a` and `b` if they are in the scratch.
    pack_a: Relayout | None
    pack_b: Relayout | None
    # Copies `c` into the caller's `out` beforehand.
    preload: Relayout | None
    # Makes the caller's `out` from the sums in the scratch.
    finish: Relayout | None
    scratch_bytes: int

    @property
    def copies(self) -> dict[str, Relayout]:
        first, second = "ba" if self.exchanged else "ab"
        steps = {
            f"repacks {first}": self.pack_a,
            f"repacks {second}": self.pack_b,
            "copies c to out": self.preload,
            "finishes in a second pass": self.finish,
        }
        return {name: step for name, step in steps.items() if step is not None}


def obstacle(problem: Problem) -> str | None:
    """Why no recipe exists."""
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


def _in_place(operand: Operand, rows: int, columns: int) -> Matrix | None:
    if any(step < 0 for step in operand.batch_strides):
        return None
    if operand.column_stride == 1 and columns <= operand.row_stride < INT_LIMIT and not operand.conjugated:
        return Matrix(operand, "N", operand.row_stride)
    if operand.row_stride == 1 and rows <= operand.column_stride < INT_LIMIT:
        return Matrix(operand, "C" if operand.conjugated else "T", operand.column_stride)
    return None


def alignment(matrix: Matrix) -> int:
    """In bytes, of every row of every matrix in the batch."""
    operand = matrix.operand
    steps = (matrix.leading, *operand.batch_strides)
    return math.gcd(operand.alignment, *(step * operand.dtype.itemsize for step in steps))


class _Scratch:
    def __init__(self, batch: tuple[int, ...]) -> None:
        self.batch, self.size = batch, 0

    def matrix(self, like: Operand, dtype: DType, rows: int, columns: int, *, row_major: bool) -> Matrix:
        """Room for aligned matrices, broadcast along the batch wherever `like` is."""
        leading = padded_length(columns if row_major else rows, dtype)
        count, batch_strides = leading * (rows if row_major else columns), []
        for size, step in zip(self.batch[::-1], like.batch_strides[::-1], strict=True):
            batch_strides.append(count if step else 0)
            count *= size if step else 1
        operand = Operand(dtype, tuple(batch_strides[::-1]), *((leading, 1) if row_major else (1, leading)))
        offset = self.size
        self.size += round_up(count * dtype.itemsize, SCRATCH_ALIGNMENT)
        return Matrix(operand, "N" if row_major else "T", leading, offset)


def _factor(
    problem: Problem, operand: Operand, rows: int, columns: int, int8_row_major: bool, scratch: _Scratch
) -> tuple[Matrix, Relayout | None]:
    is_int8 = problem.product is dtypes.int8
    # float16 holds both float8 types.
    dtype = dtypes.float16 if problem.product.is_float and problem.product.itemsize == 1 else problem.product
    matrix = _in_place(operand, rows, columns) if operand.dtype is dtype else None
    if matrix and (
        not is_int8 or (alignment(matrix) == MAX_ALIGNMENT and (matrix.operation == "N") == int8_row_major)
    ):
        return matrix, None
    row_major = int8_row_major if is_int8 else abs(operand.column_stride) <= abs(operand.row_stride)
    matrix = scratch.matrix(operand, dtype, rows, columns, row_major=row_major)
    batch = (size if step else 1 for size, step in zip(problem.batch, operand.batch_strides, strict=True))
    return matrix, Relayout((*batch, rows, columns), operand, None, matrix.operand, problem.accumulator)


def _direct_output(problem: Problem, factor_type: DType) -> Matrix | None:
    """The caller's `out`, if cuBLAS can round into it once, with the scalars and `c` applied."""
    out, c = problem.out, problem.c
    matrix = _in_place(out, problem.m, problem.n)
    if matrix is None or matrix.operation != "N" or problem.has_device_scalar or problem.is_fused:
        return None
    if factor_type is dtypes.int8:
        plain = out.dtype is problem.scalar_type is dtypes.int32 and problem.alpha == "one" and c is None
        return matrix if plain and alignment(matrix) == MAX_ALIGNMENT else None
    if out.dtype not in (factor_type, problem.accumulator):
        return None
    # Some of its kernels round the product to a narrow `out` first, and again after adding `c`.
    return None if c is not None and out.dtype is not problem.scalar_type else matrix


def make_recipe(problem: Problem) -> Recipe:
    """For a problem with no `obstacle` and K > 0."""
    out = problem.out
    exchanged = abs(out.row_stride) < abs(out.column_stride) and problem.product is not dtypes.int8
    if exchanged:
        problem = problem.transposed()
    m, n, k, c = problem.m, problem.n, problem.k, problem.c
    scratch = _Scratch(problem.batch)
    # Tensor cores take int8 only with K contiguous on both sides.
    a, pack_a = _factor(problem, problem.a, m, k, True, scratch)
    b, pack_b = _factor(problem, problem.b, k, n, False, scratch)
    target, preload, finish = _direct_output(problem, a.operand.dtype), None, None
    if target is None:
        target = scratch.matrix(problem.out, problem.accumulator, m, n, row_major=True)
        finish = whole_finish(problem, target.operand)
    elif c is not None and not problem.out_is_c:
        preload = Relayout((*problem.batch, m, n), c, None, problem.out, problem.scalar_type)
    return Recipe(problem, exchanged, a, b, target, pack_a, pack_b, preload, finish, scratch.size)
