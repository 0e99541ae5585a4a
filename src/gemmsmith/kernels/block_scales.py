"""Reads the scales that change along K, and so cannot wait for the epilogue."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.config import BlockScaleForm, TensorForm
from gemmsmith.kernels.elements import decoded
from gemmsmith.kernels.tensors import declare


class BlockScales:
    """Declares `blocks0` and so on, which are read as `dtype`. Outside the product they are finite."""

    def __init__(self, forms: Sequence[BlockScaleForm], batch: Sequence[T.Scalar], dtype: DType) -> None:
        self.forms, self.dtype, self._tensors = forms, dtype, []
        for number, form in enumerate(forms):
            name = f"blocks{number}"
            shape = (*batch, *T.dynamic(f"{name}_lines, {name}_length"))
            self._tensors.append(declare(name, TensorForm(form.dtype, None, form.dtype.itemsize), shape))

    def read(self, number: int, batch: Sequence[T.Scalar], line: T.Scalar, k: T.Scalar) -> T.Scalar:
        """One tensor's scale at `k` in that row of A, or that column of B."""
        form = self.forms[number]
        stored = self._tensors[number][*batch, line // form.span, k // SCALE_BLOCK]
        scale = T.cast(decoded(stored, form.dtype), self.dtype)
        return -scale if form.negated else scale

    def product(self, index: Sequence[T.Scalar], k: T.Scalar) -> T.Scalar:
        """That of all the scales of the term `k` in one element's sum."""
        *batch, row, column = index
        lines = (row if form.side == "a" else column for form in self.forms)
        return functools.reduce(operator.mul, (self.read(n, batch, line, k) for n, line in enumerate(lines)))
