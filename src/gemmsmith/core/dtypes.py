"""Element types, independent of any array library."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["bool", "int", "uint", "float", "complex", "pair"]


@dataclass(frozen=True, eq=False, slots=True)
class DType:
    """An element type. There is one instance of each, so compare with `is`."""

    name: str
    kind: Kind
    itemsize: int

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def is_pair(self) -> bool:
        return self.kind == "pair"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return named, (self.name,)


bool_ = DType("bool", "bool", 1)
int8 = DType("int8", "int", 1)
int16 = DType("int16", "int", 2)
int32 = DType("int32", "int", 4)
int64 = DType("int64", "int", 8)
uint8 = DType("uint8", "uint", 1)
uint16 = DType("uint16", "uint", 2)
uint32 = DType("uint32", "uint", 4)
uint64 = DType("uint64", "uint", 8)
float8_e4m3fn = DType("float8_e4m3fn", "float", 1)
float8_e5m2 = DType("float8_e5m2", "float", 1)
# A power of two from 2**-127 to 2**127, or NaN. Only scales use it, and kernels read it as bytes.
float8_e8m0fnu = DType("float8_e8m0fnu", "float", 1)
float16 = DType("float16", "float", 2)
bfloat16 = DType("bfloat16", "float", 2)
# Stored as float32. Only tile kernels use it: tensor cores read its top 19 bits.
tfloat32 = DType("tfloat32", "float", 4)
float32 = DType("float32", "float", 4)
float64 = DType("float64", "float", 8)
complex64 = DType("complex64", "complex", 8)
complex128 = DType("complex128", "complex", 16)

BY_NAME = {value.name: value for value in list(globals().values()) if isinstance(value, DType)}

# Two 16-bit floats in one word, the first in its low half. Only kernels hold them, and no array does.
float16x2 = DType("float16x2", "pair", 4)
bfloat16x2 = DType("bfloat16x2", "pair", 4)
HALVES = {float16x2: float16, bfloat16x2: bfloat16}
PAIRS_BY_NAME = {pair.name: pair for pair in HALVES}


def named(name: str) -> DType:
    """The type with this canonical name."""
    return PAIRS_BY_NAME.get(name) or BY_NAME[name]
