"""Products whose operands hold huge values, a mask or NaN, or are graded: their operands and their check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from gemmsmith.accuracy.reference import widened
from gemmsmith.bench import check
from gemmsmith.bench.arena import Arena
from gemmsmith.bench.case import Case
from gemmsmith.bench.pool import pool_of
from gemmsmith.bench.rows.fused import spread, summing_error
from gemmsmith.bench.workbench import count_sets
from gemmsmith.core.dtypes import DType

Data = Literal["near 1e20", "half -Inf", "half -1e30", "NaN in every 128th row"]

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 64, 512


@dataclass(frozen=True)
class ExtremeCase(Case):
    data: Data = "near 1e20"

    def spoil(self, a: NDArray[Any], b: NDArray[Any]) -> None:
        """Changes normal values in place. A mask is causal: it covers what lies above the diagonal."""
        if self.data == "near 1e20":
            a *= 1e20
        elif self.data == "NaN in every 128th row":
            rows = np.arange(0, self.m, 128)
            a[rows, rows * 7 % self.k] = np.nan
        else:
            a[~np.tri(self.m, self.k, dtype=bool)] = -np.inf if self.data == "half -Inf" else -1e30

    def __str__(self) -> str:
        return f"{super().__str__()}, {self.data}"


@dataclass(frozen=True)
class GradedCase(ExtremeCase):
    """Along K, `a` shrinks as `b` grows, so that the guard of float64's residues rejects every element."""

    def spoil(self, a: NDArray[Any], b: NDArray[Any]) -> None:
        grades = np.logspace(-15, 15, self.k)
        a /= grades
        b *= grades[:, None]

    def __str__(self) -> str:
        return f"{Case.__str__(self)}, graded"


class ExtremeOperands:
    """Sets of `(a, b, out)` to rotate over, and the means to check a sample of the first set's result."""

    def __init__(
        self, case: ExtremeCase, allocate: Callable[[DType, int], Arena], rotated_bytes: int
    ) -> None:
        assert (case.layout, case.batch) == ("nn", 1)
        block = pool_of(case.dtype).block
        a, b = np.resize(block, (case.m, case.k)), np.resize(block[::-1], (case.k, case.n))
        case.spoil(a, b)
        self._out, self.sets, results = case.operands[2], [], []
        for _ in range(count_sets(case.nbytes, rotated_bytes)):
            arenas = [allocate(case.dtype, operand.size) for operand in case.operands]
            for arena, values in zip(arenas, (a, b), strict=False):
                arena.repeat(values.ravel())
            results.append(arenas[2])
            self.sets.append(tuple(x.array(0, y) for x, y in zip(arenas, case.operands, strict=True)))
        self._result = results[0]
        rows, columns = spread(case.m, _SAMPLED_ROWS), spread(case.n, _SAMPLED_COLUMNS)
        left, right = widened(a[rows]), widened(b[:, columns])
        with np.errstate(invalid="ignore"):
            bound = summing_error(case.dtype, case.k) * (np.abs(left) @ np.abs(right))
            self._sample = check.Sample(rows, columns, left @ right, bound)

    def poison(self) -> None:
        self._result.fill(check.POISON, self._out.size)

    def fault(self) -> str | None:
        result = self._result.read(self._out.size).reshape(self._out.shape)
        check.require_written(result)
        return self._sample.first_error(result)
