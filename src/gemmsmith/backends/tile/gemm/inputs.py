"""How the tensor-core product reads an operand: where it lies, or from an aligned copy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from gemmsmith.backends.tile.operands import form_of, packed
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand

# Whole cache lines, since a tile that straddles them costs L2 twice the requests.
_PACKED_ROW_BYTES = 128
_TMA_STRIDE_LIMIT = 1 << 40


@dataclass(frozen=True)
class Input:
    """A or B, turned so that its last axis is the one that the kernel loads along."""

    given: Operand
    # A broadcast batch axis has length one.
    shape: tuple[int, ...]
    k_major: bool
    # What the kernel loads it as.
    dtype: DType

    @staticmethod
    def of(
        operand: Operand, batch: tuple[int, ...], extent: int, k: int, dtype: DType | None = None
    ) -> Input:
        """`operand` is `extent` by K."""
        batch = tuple(size if step else 1 for size, step in zip(batch, operand.batch_strides, strict=True))
        dtype = dtype or operand.dtype
        # Only tcgen05 could transpose bytes, and one way for all generations costs it little.
        if dtype.itemsize == 1 or abs(operand.column_stride) <= abs(operand.row_stride):
            return Input(operand, (*batch, extent, k), True, dtype)
        return Input(operand.transposed(), (*batch, k, extent), False, dtype)

    @cached_property
    def needs_copy(self) -> bool:
        given, form = self.given, form_of(self.given)
        if self.dtype is not given.dtype:
            return True
        rows_overlap = given.row_stride < self.shape[-1]
        return form.unit_axis != -1 or form.alignment < MAX_ALIGNMENT or not suits_tma(given) or rows_overlap

    @cached_property
    def _copy(self) -> tuple[Operand, int]:
        *batch, rows, columns = self.shape
        is_short = columns * self.dtype.itemsize < 4 * _PACKED_ROW_BYTES
        return packed(self.dtype, batch, rows, columns, MAX_ALIGNMENT if is_short else _PACKED_ROW_BYTES)

    @property
    def loaded(self) -> Operand:
        return self._copy[0] if self.needs_copy else self.given

    @property
    def scratch_bytes(self) -> int:
        return self._copy[1] if self.needs_copy else 0


def suits_tma(operand: Operand) -> bool:
    return all(0 <= step * operand.dtype.itemsize < _TMA_STRIDE_LIMIT for step in operand.strides)
