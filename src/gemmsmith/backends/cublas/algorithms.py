"""The cuBLAS family's algorithms for each kind of problem."""

from __future__ import annotations

from collections.abc import Sequence

from gemmsmith.backends import structured
from gemmsmith.backends.cublas.gemm import CublasGemm
from gemmsmith.backends.cublas.routines import Cublas
from gemmsmith.backends.tile import copy
from gemmsmith.core.problem import Problem
from gemmsmith.planner.algorithm import Algorithm

DENSE = (CublasGemm(),)


def algorithms(problem: Problem) -> Sequence[Algorithm[Problem]]:
    if not problem.is_structured:
        return DENSE
    expanded = [] if structured.diagonals(problem) else [structured.Expanded(each, copy) for each in DENSE]
    return [*structured.routines(problem, Cublas(), copy), *expanded]
