"""Products that one thread makes in its own registers."""

from __future__ import annotations

from collections.abc import Callable

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.elements import working_type


def fetch(
    form: TensorForm, rows: int, columns: int, element: Callable[[T.Value, T.Value], T.Scalar]
) -> T.Buffer:
    """A tile of a factor. The inner loop follows memory, so that it becomes vector loads."""
    tile, order = T.alloc_local((rows, columns), form.dtype), -1 if form.unit_axis == -2 else 1
    lines, length = (rows, columns)[::order]
    for line in T.unroll(lines):
        for place in T.vectorized(length):
            i, j = (line, place)[::order]
            tile[i, j] = element(i, j)
    return tile


def zeros(accumulator: DType, rows: int, columns: int) -> T.Buffer:
    sums = T.alloc_local((rows, columns), working_type(accumulator))
    T.clear(sums)
    return sums


def add_product(a: T.Buffer, b: T.Buffer, sums: T.Buffer) -> None:
    for k in T.unroll(a.shape[1]):
        for i in T.unroll(a.shape[0]):
            for j in T.unroll(b.shape[1]):
                sums[i, j] = T.fma(T.cast(a[i, k], sums.dtype), T.cast(b[k, j], sums.dtype), sums[i, j])
