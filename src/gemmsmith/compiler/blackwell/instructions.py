"""The forms that `tcgen05.mma` has, and the 32-bit descriptor that names one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.compiler.analysis.transfers import largest_part
from gemmsmith.compiler.blackwell.tiles import ALIGNMENT, LANES
from gemmsmith.compiler.products import MAX_COLUMNS, Operand, operands
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.ir import tile

_SUM_CODES = {dtypes.float16: 0, dtypes.float32: 1, dtypes.int32: 2}


class Kind(NamedTuple):
    name: Literal["f16", "tf32", "f8f6f4", "i8"]
    # The descriptor's code for each operand type. They may mix.
    operands: dict[DType, int]
    sums: tuple[DType, ...]


KINDS = (
    Kind("f16", {dtypes.float16: 0}, (dtypes.float32, dtypes.float16)),
    Kind("f16", {dtypes.bfloat16: 1}, (dtypes.float32,)),
    Kind("tf32", {dtypes.tfloat32: 2}, (dtypes.float32,)),
    Kind("f8f6f4", {dtypes.float8_e4m3fn: 0, dtypes.float8_e5m2: 1}, (dtypes.float32, dtypes.float16)),
    Kind("i8", {dtypes.uint8: 0, dtypes.int8: 1}, (dtypes.int32,)),
)


@dataclass(frozen=True)
class Form:
    """A product into tensor memory, as one block of a pair sees it."""

    a: Operand
    b: Operand
    total: DType
    blocks: int

    @staticmethod
    def of(gemm: tile.Gemm) -> Form:
        return Form(*operands(gemm), gemm.c.buffer.dtype, 2 if gemm.pair else 1)

    @property
    def kind(self) -> Kind | None:
        types = {self.a.dtype, self.b.dtype}
        return next((kind for kind in KINDS if types <= set(kind.operands) and self.total in kind.sums), None)

    @property
    def rows(self) -> int:
        """This block's rows in one instruction."""
        return min(self.a.extent, LANES)

    @property
    def column_unit(self) -> int:
        """What this block's columns of B must be a multiple of."""
        is_coarse = (
            self.a.dtype.is_integer
            or (self.b.dtype.itemsize == 1 and not self.b.k_major)
            or (self.a.buffer.scope == "tmem" and self.rows == LANES)
        )
        return 16 if is_coarse else 8

    @property
    def columns(self) -> int:
        """This block's columns of B in one instruction, or 0 if none fits.

        A pair cannot cut its columns up.
        """
        whole = self.b.extent
        if whole * self.blocks <= MAX_COLUMNS:
            return whole
        return largest_part(whole, ALIGNMENT, MAX_COLUMNS) if self.blocks == 1 else 0

    @property
    def descriptor(self) -> int:
        assert self.kind is not None
        fields = {
            4: _SUM_CODES[self.total],
            7: self.kind.operands[self.a.dtype],
            10: self.kind.operands[self.b.dtype],
            15: not self.a.k_major,
            16: not self.b.k_major,
            17: self.columns * self.blocks >> 3,
            24: self.rows * self.blocks >> 4,
        }
        return sum(value << bit for bit, value in fields.items())
