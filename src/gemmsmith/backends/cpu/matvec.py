"""The algorithm for a symmetric, Hermitian or triangular matrix and a few vectors."""

from __future__ import annotations

import ctypes
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.arrays.numpy import address_of
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu import costs, elementwise, fixed_order, generated, structured, threads
from gemmsmith.backends.cpu.memory import CACHE_LINE, Layout
from gemmsmith.backends.cpu.native import narrow
from gemmsmith.backends.cpu.native.triangle import GRAIN, Triangle
from gemmsmith.backends.cpu.routines import batch_offsets
from gemmsmith.backends.structured.table import kind_of
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import real_part
from gemmsmith.planner.algorithm import Algorithm, Knobs
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.steps import Ref, Start
from gemmsmith.runtime.native import compiler

_MOST_VECTORS = 16
_COST = costs.Cost(2, 10, 60_000, per_row=0)


class Matvec(Algorithm[Problem]):
    family, name = "blas", "matvec"

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        seen = _matrix_first(problem)
        a, b = seen.a, seen.b
        if b.structure or seen.n > _MOST_VECTORS:
            return f"it takes one structured matrix and at most {_MOST_VECTORS} vectors"
        if problem.batch_invariant:
            return fixed_order.UNORDERED
        if (
            problem.accumulator.is_integer
            or problem.block_scales
            or a.dtype.is_complex != problem.product.is_complex
        ):
            return "it sums all of K in a floating type of the matrix's kind"
        if 1 not in (a.row_stride, a.column_stride):
            return "the matrix must be row- or column-major"
        if not compiler.available():
            return self.avoid(problem, gpu) or generated.FASTER_WITH_EXTRA
        can_widen = narrow.can_widen(real_part(a.dtype), compiler.processor())
        return None if can_widen else "this processor lacks F16C"

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        return generated.too_small(problem)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        seen = _matrix_first(problem)
        is_bare = problem.alpha == "one" and problem.c is None and not problem.is_fused
        target = (
            seen.out if is_bare else plan.matrices(staged("sums", problem.accumulator, seen.result_shape))
        )
        share = 0.5 if kind_of(seen.a) == "triangular" else 1
        cost = _COST._replace(flops_per_microsecond=_COST.flops_per_microsecond / share)
        time = costs.estimate(problem, cost, problem.accumulator, ()) - costs.memory(problem) / 2
        refs = [Ref(each.name) for each in (seen.a, seen.b, target)]
        note = f"generated code that reads the stored half of {seen.a.name} once"
        plan.call(self.name, lambda: _prepare(seen, target, time), refs, time, note)
        if not is_bare:
            structured.finish(plan, seen, target, costs.GEMM.per_run, copies=["finishes in a second pass"])


def _matrix_first(problem: Problem) -> Problem:
    return problem if problem.a.structure else problem.transposed()


def _prepare(problem: Problem, target: Operand, microseconds: float) -> Start:
    a, n, count, kind = problem.a, problem.m, problem.n, kind_of(problem.a)
    by_rows = a.column_stride == 1
    lines = a if by_rows else a.transposed()
    assert lines.structure is not None
    is_lower, is_unit, is_whole = lines.structure.uplo == "lower", lines.structure.unit, kind != "triangular"
    flags = is_lower, is_whole or by_rows, is_whole or not by_rows, kind == "hermitian", is_unit
    kernel = compiler.load(Triangle(a.dtype, problem.accumulator, *flags))
    # A Hermitian matrix's transpose is its conjugate, and conj(A) x is conj(A conj(x)).
    conjugates = a.conjugated != (kind == "hermitian" and not by_rows)
    conjugates_x = problem.b.conjugated != conjugates
    given, wanted = (
        Layout.of(replace(x, batch_strides=()).transposed(), (count, n)) for x in (problem.b, target)
    )
    dtype, padded, pitch = (
        numpy_dtype(problem.accumulator),
        round_up(n, GRAIN),
        lines.row_stride * a.dtype.itemsize,
    )
    steps = [[step * x.dtype.itemsize for step in x.batch_strides] for x in (a, problem.b, target)]
    each_matrix = microseconds / problem.batch_count

    size = count * padded * dtype.itemsize
    # Of `x` and then each task's own `y`, so that no bit depends on which thread takes a task.
    vectors = functools.cache(
        lambda tasks: Layout((1 + tasks, count, n), dtype, (size, size // count, dtype.itemsize))
    )

    is_dense = all(each.dtype is problem.accumulator and each.row_stride == 1 for each in (problem.b, target))
    only_copies = is_dense and count == 1 and not (conjugates or conjugates_x or is_unit)

    def multiply(stream: int, a: int, b: int, out: int) -> None:
        tasks = threads.worth(each_matrix)
        owner = np.zeros((1 + tasks) * size + CACHE_LINE, np.uint8)
        x = round_up(address_of(owner), CACHE_LINE)
        # NumPy's calls below take as long as a matrix of side 500 does.
        if only_copies and tasks == 1:
            ctypes.memmove(x, b, n * dtype.itemsize)
            kernel.call(a, pitch, n, 0, n, x, x + size, 0, 1)
            ctypes.memmove(out, x + size, n * dtype.itemsize)
            return
        arrays = vectors(tasks).at(x)
        with np.errstate(all="ignore"):
            elementwise.convert(given.at(b), arrays[0], conjugate=conjugates_x)
            threads.for_each(
                lambda task: kernel.call(a, pitch, n, *task[1:], x, x + task[0] * size, size // count, count),
                _even_ranges(n, tasks, is_lower),
            )
            # A unit diagonal adds `x` itself.
            total = arrays[not is_unit :].sum(0) if is_unit or tasks > 1 else arrays[1]
            elementwise.convert(total, wanted.at(out), conjugate=conjugates)

    def multiply_each(stream: int, a: int, b: int, out: int) -> None:
        for x, y, z in batch_offsets(problem.batch, steps):
            multiply(stream, a + x, b + y, out + z)

    return multiply_each if problem.batch else multiply


@functools.lru_cache(maxsize=256)
def _even_ranges(n: int, count: int, is_lower: bool) -> list[tuple[int, int, int]]:
    """Ranges of a triangle's lines with about as many elements each, after their numbers from 1."""
    shares = (math.sqrt(i / count) if is_lower else 1 - math.sqrt(1 - i / count) for i in range(1, count))
    cuts = [0, *(int(n * share) // GRAIN * GRAIN for share in shares), n]
    return [(i + 1, cuts[i], cuts[i + 1]) for i in range(count)]
