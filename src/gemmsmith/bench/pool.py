"""Random normal operands of any size, at almost no cost.

One short block of random numbers repeats without end, and each operand is a window into that sequence. A
device fills gigabytes from it by copying, and the host knows every element without downloading any.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError

# 16 times a prime: copies stay aligned, and rows of any usual length do not repeat within a matrix.
PERIOD = 16 * 65521


class Pool:
    def __init__(self, dtype: DType) -> None:
        if dtype.name not in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128"):
            raise ArgumentTypeError(f"the benchmark takes floating types and 8-bit integers, not {dtype}")
        normal = np.random.default_rng(0).standard_normal(2 * PERIOD if dtype.is_complex else PERIOD)
        wide = normal.view(np.complex128) if dtype.is_complex else normal
        self.block: NDArray[Any] = wide.astype(numpy_dtype(dtype))
        # Twice over, so that any window up to a period long is a slice.
        self._exact = np.tile(self.block.astype(wide.dtype), 2)

    @functools.cached_property
    def magnitudes(self) -> Pool:
        """The sequence of absolute values, in float32, which is enough for a bound."""
        other = copy.copy(self)
        other._exact = np.abs(self._exact).astype(np.float32)
        return other

    def window(self, start: int, count: int) -> NDArray[Any]:
        """Elements of the endless sequence, in double precision."""
        values = self._exact[start % PERIOD :]
        return values[:count] if count <= PERIOD else np.resize(values[:PERIOD], count)

    def gather(self, positions: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(self._exact[positions % PERIOD])


pool_of = functools.cache(Pool)


@dataclass(frozen=True)
class PoolMatrix:
    """The packed matrix that starts at element `start` of a pool."""

    pool: Pool
    start: int
    rows: int
    columns: int
    transposed: bool
    # "triangular" or "symmetric" if only the lower triangle of the rows in memory counts.
    structure: str = ""

    @property
    def T(self) -> PoolMatrix:
        return replace(self, rows=self.columns, columns=self.rows, transposed=not self.transposed)

    def take_rows(self, rows: NDArray[Any]) -> NDArray[Any]:
        line, place = (rows[:, None], np.arange(self.columns))[:: -1 if self.transposed else 1]
        if self.structure == "symmetric":
            line, place = np.maximum(line, place), np.minimum(line, place)
        values = self.pool.gather(
            self.start + line * (self.rows if self.transposed else self.columns) + place
        )
        return values * (place <= line) if self.structure == "triangular" else values

    def blocks(self) -> Iterator[tuple[slice, slice, NDArray[Any]]]:
        """The rows, columns and values of each piece. Only a structured matrix is copied."""
        if self.transposed:
            yield from ((columns, rows, block.T) for rows, columns, block in self.T.blocks())
            return
        step = max(1, PERIOD // self.columns)
        for first in range(0, self.rows, step):
            count = min(step, self.rows - first)
            values = self.pool.window(self.start + first * self.columns, count * self.columns)
            if self.structure:
                values = self.take_rows(np.arange(first, first + count))
            yield slice(first, first + count), slice(None), values.reshape(count, self.columns)
