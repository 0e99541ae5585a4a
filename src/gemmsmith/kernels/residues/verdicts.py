"""The guard's verdicts, as kernels see them, and their tally."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.kernels.residues.spec import PASSED, REJECTED, SQUARE, VERDICTS
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare, unravel

_THREADS = 128
# If fewer than one square in so many has passed, writing the residues would cost more than they save.
_LEAST_SHARE = 4


class Verdicts:
    """Declares `<name>_mask`, with each square's verdict, and `<name>_flags`, with those that may occur."""

    def __init__(self, name: str = "verdict", batch: Sequence[T.Scalar] = ()) -> None:
        shape = (*(batch or [T.dynamic(f"{name}_batch")]), *T.dynamic(f"{name}_rows, {name}_columns"))
        self.mask = declare(f"{name}_mask", TensorSpec(dtypes.int32, None, 4), shape)
        self._flags = declare(f"{name}_flags", TensorSpec(dtypes.int32, -1, 4), (len(VERDICTS),))

    def may_have(self, verdict: int) -> Any:
        """Only the tally flags a pass."""
        return self._flags[verdict] != 0

    def is_mixed(self, verdict: int) -> Any:
        """Whether only the mask can tell which squares have that verdict."""
        return self.may_have(REJECTED) if verdict == PASSED else True

    def at(self, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> Any:
        return self.mask[matrix, row // SQUARE, column // SQUARE]

    def give(self, verdict: T.Scalar, matrix: T.Scalar, row: T.Scalar, column: T.Scalar) -> None:
        """The worst one stays."""
        T.atomic_max(self.mask[matrix, row // SQUARE, column // SQUARE], verdict)
        self.flag(verdict)

    def flag(self, verdict: T.Scalar) -> None:
        T.atomic_max(self._flags[verdict], 1)

    @T.macro
    def meets(self, verdict: int, matrix: T.Scalar, matrices: T.Scalar, row: T.Scalar) -> Any:
        """Whether a row meets a square with that verdict.

        `matrices` is the length of the row's own batch. If that is broadcast, the answer may err towards yes.
        """
        is_found = T.alloc_var(T.int32, init=T.int32(self.may_have(verdict)))
        if is_found != 0 and self.is_mixed(verdict):
            is_found = T.int32(matrices < self.mask.shape[0])
            for column in T.serial(self.mask.shape[2]):
                is_found |= T.int32(self.mask[matrix, row // SQUARE, column] == verdict)
        return is_found != 0


def kernel() -> T.PrimFunc:
    """The tally: rejects all squares of a matrix in which few have passed, and otherwise flags the passes."""

    @T.prim_func
    def tally() -> None:
        verdicts = Verdicts()
        matrices, rows, columns = verdicts.mask.shape
        with T.Kernel(matrices, threads=_THREADS) as matrix:
            passed, total = T.alloc_fragment(_THREADS, T.int32), T.alloc_fragment(1, T.int32)
            T.clear(passed)
            T.pdl_sync()
            T.pdl_trigger()
            for first in T.serial(0, rows * columns, _THREADS):
                for i in T.Parallel(_THREADS):
                    y, x = unravel(first + i, (rows, columns))
                    passed[i] += T.int32(y < rows and verdicts.mask[matrix, y, x] == PASSED)
            T.reduce_sum(passed, total)
            if _LEAST_SHARE * total[0] < rows * columns:
                for place in T.serial(T.get_thread_binding(), rows * columns, _THREADS):
                    verdicts.mask[matrix, *unravel(place, (rows, columns))] = REJECTED
            elif T.get_thread_binding() == 0:
                verdicts.flag(PASSED)

    return tally
