"""Element types: how each is held in C++, named in PTX, and written as a literal."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir.facts import wrapped


class Scalar(NamedTuple):
    # PTX's name for the type, which the printed source uses too.
    name: str
    # The C++ type behind that name. Narrow floats are held as their bits.
    held_as: str
    # The inline-assembly constraint. There are no 8-bit registers.
    constraint: str


SCALARS = {
    dtypes.bool_: Scalar("bool", "bool", "h"),
    dtypes.int8: Scalar("s8", "signed char", "h"),
    dtypes.int16: Scalar("s16", "short", "h"),
    dtypes.int32: Scalar("s32", "int", "r"),
    dtypes.int64: Scalar("s64", "long long", "l"),
    dtypes.uint8: Scalar("u8", "unsigned char", "h"),
    dtypes.uint16: Scalar("u16", "unsigned short", "h"),
    dtypes.uint32: Scalar("u32", "unsigned", "r"),
    dtypes.uint64: Scalar("u64", "unsigned long long", "l"),
    dtypes.float8_e4m3fn: Scalar("e4m3", "unsigned char", "h"),
    dtypes.float8_e5m2: Scalar("e5m2", "unsigned char", "h"),
    dtypes.float16: Scalar("f16", "unsigned short", "h"),
    dtypes.bfloat16: Scalar("bf16", "unsigned short", "h"),
    dtypes.float16x2: Scalar("f16x2", "unsigned", "r"),
    dtypes.bfloat16x2: Scalar("bf16x2", "unsigned", "r"),
    dtypes.tfloat32: Scalar("tf32", "float", "f"),
    dtypes.float32: Scalar("f32", "float", "f"),
    dtypes.float64: Scalar("f64", "double", "d"),
}

UNSIGNED = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}

ALIASES = [f"using {name} = {held_as};" for name, held_as, _ in SCALARS.values() if name != held_as]


def type_name(dtype: DType) -> str:
    if dtype not in SCALARS:
        raise CompileError(f"a kernel cannot hold {dtype} values", remedy="use real and imaginary parts")
    return SCALARS[dtype].name


def literal(value: int | float, dtype: DType) -> str:
    if dtype is dtypes.bool_:
        return "true" if value else "false"
    return (
        _float_literal(float(value), dtype)
        if dtype.is_float
        else _integer_literal(wrapped(int(value), dtype), dtype)
    )


def _float_literal(value: float, dtype: DType) -> str:
    single = dtype.itemsize == 4
    if math.isfinite(value):
        return f"{np.float32(value)!s}f" if single else repr(value)
    special = (
        f"{'-' if value < 0 else ''}__uint_as_float({'0x7fffffff' if math.isnan(value) else '0x7f800000'})"
    )
    return special if single else f"f64({special})"


def _integer_literal(value: int, dtype: DType) -> str:
    if dtype.itemsize < 4:
        return f"{type_name(dtype)}({value})"
    suffix = ("u" if dtype.kind == "uint" else "") + ("ll" if dtype.itemsize == 8 else "")
    if value == -(1 << dtype.bits - 1):
        # C++ has no negative literals, and this one's magnitude does not fit.
        return f"({value + 1}{suffix} - 1)"
    return f"{value:#x}{suffix}" if abs(value) >= 1 << 20 else f"{value}{suffix}"
