"""The guard's verdicts, as kernels see them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.residues.spec import SQUARE
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare


class Verdicts:
    """Declares `<name>_mask`, which is 1 for each rejected square, and `<name>_flag`, which is if any is."""

    def __init__(self, name: str = "fallback", batch: Sequence[T.Scalar] = ()) -> None:
        shape = (*(batch or [T.dynamic(f"{name}_batch")]), *T.dynamic(f"{name}_rows, {name}_columns"))
        self._mask = declare(f"{name}_mask", TensorSpec(dtypes.int32, None, 4), shape)
        self._flag = declare(f"{name}_flag", TensorSpec(dtypes.int32, -1, 4), (1,))

    @property
    def rejects_any(self) -> Any:
        return self._flag[0] != 0

    def rejects(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> Any:
        return self._mask[matrix, row // SQUARE, column // SQUARE] != 0

    def reject(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> None:
        T.atomic_max(self._mask[matrix, row // SQUARE, column // SQUARE], 1)
        T.atomic_max(self._flag[0], 1)

    @T.macro
    def meets(self, matrix: T.Scalar, matrices: T.Scalar, row: T.Scalar, rejected: bool) -> Any:
        """Whether a row meets a square with that verdict.

        `matrices` is the length of the row's own batch. If that is broadcast, the answer may err towards yes.
        """
        is_found = T.alloc_var(T.int32, init=int(not rejected))
        if self.rejects_any:
            is_found = T.int32(matrices < self._mask.shape[0])
            for column in T.serial(self._mask.shape[2]):
                is_found |= T.int32(self._mask[matrix, row // SQUARE, column] == int(rejected))
        return is_found != 0
