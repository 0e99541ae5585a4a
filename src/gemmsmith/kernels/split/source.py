"""Reads an input of any layout, real or complex, as the real matrix that is split."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.split.config import SourceForm
from gemmsmith.kernels.tensors import broadcast, declare


class Source:
    """Declares `name`, and for a complex input `<name>_sign`, which -1 conjugates."""

    def __init__(self, name: str, form: SourceForm, batch: Sequence[T.Scalar]) -> None:
        self.form, self.batch = form, list(batch)
        rows = T.dynamic(f"{name}_rows", multiple_of=form.multiple if form.is_turned else 1)
        columns = T.dynamic(f"{name}_columns", multiple_of=1 if form.is_turned else form.multiple)
        parts = (2,) if form.complex_as else ()
        self._tensor = declare(name, form.tensor, (*batch, rows, columns, *parts))
        self._sign: Any = form.complex_as and T.parameter(f"{name}_sign", T.float32)

    def ordered(self, outer: T.Scalar, k: T.Scalar) -> tuple[T.Scalar, T.Scalar]:
        """Puts a pair, along M or N and along K, in the order of memory, or takes it back."""
        return (outer, k) if self.form.k_major else (k, outer)

    def read(self, matrix: Sequence[T.Scalar], row: T.Value, column: T.Value) -> T.Value:
        """Zero outside the matrix. A batch axis of length one is broadcast."""
        matrix = broadcast(matrix, self.batch)
        if self.form.complex_as is None:
            return T.float32(self._tensor[(*matrix, row, column)])
        outer, k = self.ordered(row, column)
        part, sign = k % 2, self._sign
        if self.form.complex_as == "square":
            outer, part, sign = outer // 2, (outer + k) % 2, T.if_then_else(k % 2 == 0, sign, -sign)
        value = self._tensor[(*matrix, *self.ordered(outer, k // 2), part)]
        return T.float32(value * T.if_then_else(part == 0, T.float32(1), sign))
