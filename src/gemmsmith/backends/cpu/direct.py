"""One BLAS call for each matrix, on the caller's memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.backends.cpu import routines
from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.memory import Layout
from gemmsmith.core.problem import Problem


def match(problem: Problem) -> routines.Call | str:
    """The call, or why there is none."""
    dtype = problem.scalar_type
    if any(operand.dtype is not dtype for operand in (problem.a, problem.b, problem.out)):
        return "BLAS needs a, b and out all of the type that it sums in"
    if dtype.name not in routines.PREFIXES:
        return f"BLAS has no {dtype} product"
    if problem.is_fused:
        return "BLAS has no scales, bias or epilogue"
    if problem.has_device_scalar:
        return "it takes alpha and beta as numbers"
    operands = problem.operands()
    matrices = (routines.Matrix.of(*operands[name]) for name in ("a", "b", "out"))
    return routines.match(dtype.name, *matrices) or (
        "BLAS needs row- or column-major matrices within its index range, "
        "and conjugates only those of the other order than out"
    )


class DirectProduct:
    def __init__(self, problem: Problem, call: routines.Call) -> None:
        self._call, self._batch = call, problem.batch
        self._layouts = {name: Layout.of(*described) for name, described in problem.operands().items()}
        self._strides = [self._layouts[name].strides or () for name in ("a", "b", "out")]
        self._c_to_copy = None if problem.out_is_c else problem.c

    def run(self, stream: int, a: int, b: int, c: int, out: int, alpha: Any, beta: Any) -> None:
        if self._c_to_copy is not None:
            self._copy(c, out, conjugate=self._c_to_copy.conjugated)
        if not self._batch:
            self._call(a, b, out, alpha, beta)
            return
        for at_a, at_b, at_out in routines.batch_offsets(self._batch, self._strides):
            self._call(a + at_a, b + at_b, out + at_out, alpha, beta)

    def _copy(self, c: int, out: int, *, conjugate: bool) -> None:
        with np.errstate(all="ignore"):
            convert(self._layouts["c"].at(c), self._layouts["out"].at(out), conjugate=conjugate)
