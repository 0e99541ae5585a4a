"""Checks a result against float64 before anything is timed."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.bench.case import Case, Matrices
from gemmsmith.bench.pool import PoolMatrix, pool_of
from gemmsmith.core.errors import Error
from gemmsmith.core.precision import INPUT_BITS, TYPES_WITH_MODES

# Fills a result beforehand. Bytes of all ones are a NaN in every floating type.
POISON = 0xFF

_SAMPLED_LINES = 16
_SAMPLED_MATRICES = range(3, 65)
_SAMPLED_ELEMENTS = 1 << 22


class Sample(NamedTuple):
    """Where some rows and columns of a matrix cross: the results in float64, and the error allowed."""

    rows: NDArray[Any]
    columns: NDArray[Any]
    exact: NDArray[Any]
    bound: NDArray[Any]

    def first_error(self, matrix: NDArray[Any], entry: tuple[int, ...] = ()) -> str | None:
        """`entry` is the matrix's place in a batch."""
        rows, columns, exact, bound = self
        found = matrix[np.ix_(rows, columns)].astype(exact.dtype)
        with np.errstate(invalid="ignore"):
            is_same = (found == exact) | np.isnan(found) & np.isnan(exact)
            wrong = np.argwhere(~np.where(np.isfinite(exact), np.abs(found - exact) <= bound, is_same))
        if not len(wrong):
            return None
        i, j = wrong[0]
        index = (*entry, int(rows[i]), int(columns[j]))
        return f"element {index} is {found[i, j]:.7g}, not within {bound[i, j]:.2g} of {exact[i, j]:.7g}"


def count_unwritten(result: NDArray[Any]) -> int:
    """How many elements of a packed result still hold the poison."""
    word = np.dtype(f"u{min(result.itemsize, 8)}")
    words, poison = result.reshape(-1).view(word), np.iinfo(word).max
    if words.max() < poison:
        return 0
    return int(np.count_nonzero((words == poison).reshape(result.size, -1).any(axis=1)))


def require_written(result: NDArray[Any]) -> None:
    if unwritten := count_unwritten(result):
        raise Error(f"{unwritten:,} of {result.size:,} elements were never written")


class Reference:
    """Seeded samples of the product of the operands that start at these elements of the pool.

    They include the first and last matrix, and the first and last row and column of each.
    """

    def __init__(self, case: Case, a_start: int, b_start: int) -> None:
        self._case = case
        self._random = np.random.default_rng(0)
        a, b, _ = case.operands
        affordable = _SAMPLED_ELEMENTS * case.batch // (a.size + b.size)
        count = min(max(affordable, _SAMPLED_MATRICES[0]), _SAMPLED_MATRICES[-1])
        self._samples: list[tuple[int, Sample]] = []
        for entry in self._choose(case.batch, count).tolist():
            factors = self._factors(self._matrix(a, a_start, entry), self._matrix(b, b_start, entry))
            self._samples += [(entry, sample) for sample in self._sample(*factors)]

    def first_error(self, result: NDArray[Any]) -> str | None:
        """Describes a sampled element that is outside its bound, if there is one."""
        for entry, sample in self._samples:
            place = (entry,) if result.ndim == 3 else ()
            if error := sample.first_error(result[place], place):
                return error
        return None

    def _choose(self, extent: int, count: int) -> NDArray[Any]:
        if extent <= count:
            return np.arange(extent)
        return np.unique([0, extent - 1, *self._random.integers(extent, size=count - 2)])

    def _matrix(self, operand: Matrices, start: int, entry: int) -> PoolMatrix:
        start += entry * operand.rows * operand.columns
        return PoolMatrix(pool_of(self._case.dtype), start, operand.rows, operand.columns, operand.transposed)

    def _factors(self, a: PoolMatrix, b: PoolMatrix) -> tuple[PoolMatrix, PoolMatrix]:
        structure = self._case.structure
        return (a, a.T) if structure == "gram" else (dataclasses.replace(a, structure=structure), b)

    def _sample(self, a: PoolMatrix, b: PoolMatrix) -> Iterator[Sample]:
        rows = self._choose(a.rows, _SAMPLED_LINES)
        yield Sample(rows, np.arange(b.columns), *self._product(a.take_rows(rows), b))
        if len(rows) < a.rows:
            columns = self._choose(b.columns, _SAMPLED_LINES)
            exact, bound = self._product(b.T.take_rows(columns), a.T)
            yield Sample(np.arange(a.rows), columns, exact.T, bound.T)

    def _product(self, left: NDArray[Any], right: PoolMatrix) -> tuple[NDArray[Any], NDArray[Any]]:
        """`left @ right`, and how far from it each element of a right result may lie."""
        exact = np.zeros((len(left), right.columns), left.dtype)
        magnitude = np.zeros(exact.shape)
        for rows, columns, block in right.blocks():
            exact[:, columns] += left[:, rows] @ block
        sizes = np.abs(left).astype(np.float32)
        for rows, columns, block in dataclasses.replace(right, pool=right.pool.magnitudes).blocks():
            magnitude[:, columns] += sizes[:, rows] @ block
        return exact, self._bound(np.abs(exact), magnitude)

    def _bound(self, size: NDArray[Any], magnitude: NDArray[Any]) -> NDArray[Any]:
        """One rounding to the result's type, after a sum in float32 or wider.

        The worst case for the sum grows with K, and at a large K would pass almost anything. With terms of
        random sign the error grows no faster than sqrt(K), even in a tensor core that truncates.
        """
        case = self._case
        limits = ml_dtypes.finfo(numpy_dtype(case.dtype))  # type: ignore[no-untyped-call, unused-ignore]
        epsilon = min(float(limits.eps), float(np.finfo(np.float32).eps))
        if case.dtype.is_complex:
            epsilon *= 2
        summing = (math.sqrt(case.k) + 4) * epsilon * magnitude
        has_mode = case.dtype in TYPES_WITH_MODES or (case.precision, case.dtype.itemsize) == ("float8", 2)
        if has_mode and INPUT_BITS[case.precision] < INPUT_BITS["full"]:
            summing += 2.0 ** (2 - INPUT_BITS[case.precision]) * min(1, 4 / math.sqrt(case.k)) * magnitude
        rounding = float(limits.eps) / 2 * (size + summing) + float(limits.smallest_subnormal)
        return np.asarray(summing + rounding)
