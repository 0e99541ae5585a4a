"""Conversions of vectors between stored types and those of arithmetic. NumPy does them one at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from gemmsmith.arrays.types import as_dtype
from gemmsmith.backends.cpu.memory import Array
from gemmsmith.backends.cpu.native.walk import SPAN, Walk, merged_axes, walk
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.runtime.native import compiler
from gemmsmith.runtime.native.builder import (
    FLOAT,
    HALF,
    INDEX,
    INT16,
    INT32,
    POINTER,
    REAL_OF_SIZE,
    Builder,
    Type,
    Value,
)
from gemmsmith.runtime.native.compiler import Processor

_THROUGH_FLOAT16 = (dtypes.float16, dtypes.float8_e4m3fn, dtypes.float8_e5m2)


def stored(dtype: DType) -> Type:
    """The element as it is loaded. A float below 32 bits is an integer."""
    return REAL_OF_SIZE[dtype.itemsize] if dtype.is_float and dtype.bits >= 32 else Type("i", dtype.bits)


def can_widen(dtype: DType, processor: Processor) -> bool:
    if dtype in _THROUGH_FLOAT16:
        return processor.converts_float16
    return not dtype.is_complex and dtype is not dtypes.bool_


def can_round(source: DType, target: DType, processor: Processor) -> bool:
    if source is dtypes.float32 and target in (dtypes.float16, dtypes.bfloat16):
        return can_widen(target, processor)
    return source is target


def widened(value: Value, dtype: DType, element: Type) -> Value:
    """A stored vector's values in a type that holds them, or else rounded to nearest even."""
    if dtype.is_integer:
        signed = dtype.kind == "int"
        if element.kind == "f":
            return value.cast("sitofp" if signed else "uitofp", element)
        return value.cast("trunc" if element.bits < dtype.bits else "sext" if signed else "zext", element)
    if dtype is dtypes.bfloat16:
        value = (value.cast("zext", INT32) << 16).viewed(FLOAT)
    elif dtype is dtypes.float16:
        value = _from_float16(value)
    elif dtype is dtypes.float8_e8m0fnu:
        # The least is a subnormal, and the greatest a NaN.
        bits = value.cast("zext", INT32) << 23
        value = value.code.select((value + 1 & 0xFE).equals(0), bits | 1 << 22, bits).viewed(FLOAT)
    elif dtype is dtypes.float8_e5m2:
        # It is the top byte of a float16.
        value = _from_float16(value.cast("zext", INT16) << 8)
    elif dtype is dtypes.float8_e4m3fn:
        # With a zero put above its exponent, it is a float16 that is 256 times too small. Only in a NaN does
        # adding to the last bit carry into that place.
        bits = value.cast("sext", INT16) << 7 & 0xBFFF
        value = _from_float16(bits | (bits + 0x80) & 0x4000) * 256.0
    return value.cast("fpext" if element.bits > value.type.bits else "fptrunc", element)


def _from_float16(bits: Value) -> Value:
    return bits.viewed(HALF).cast("fpext", FLOAT)


def rounded(value: Value, dtype: DType) -> Value:
    """To nearest, ties to even, as `can_round` allows."""
    if dtype is dtypes.float16:
        return value.cast("fptrunc", HALF)
    if dtype is not dtypes.bfloat16:
        return value
    # A NaN is kept apart, since the carry could turn it into Inf or zero.
    bits = value.viewed(INT32)
    carried = bits + (bits >> 16 & 1) + 0x7FFF
    return (value.code.select(value.equals(value), carried, bits & 1 << 31 | 0x7FC00000) >> 16).cast(
        "trunc", INT16
    )


def try_convert(source: Array, target: Array) -> bool:
    """Converts `source`, which broadcasts to `target`, if one is float32 and the other a narrower float."""
    if not compiler.available():
        return False
    before, after = as_dtype(source.dtype), as_dtype(target.dtype)
    if after is dtypes.float32 and before.is_float and before.bits < 32:
        is_able = can_widen(before, compiler.processor())
    else:
        is_able = (
            before is dtypes.float32 and after.bits == 16 and can_round(before, after, compiler.processor())
        )
    if is_able:
        axes = merged_axes((source, target), target.shape)
        length = axes.pop(0).size if axes and axes[0].strides == (source.itemsize, target.itemsize) else 1
        rows = Walk((source, target), axes)
        kernel = compiler.load(Convert(before, after))
        kernel.call(*rows.span(0, rows.count), *rows.addresses, length)
    return is_able


@dataclass(frozen=True)
class Convert:
    """Converts contiguous rows of one length."""

    source: DType
    target: DType

    SIGNATURE: ClassVar[tuple[Type, ...]] = (*SPAN, POINTER, POINTER, INDEX)

    def write(self, code: Builder, processor: Processor) -> None:
        length, lanes = code.parameters[-1], processor.vector_bytes // FLOAT.size
        whole = length & -lanes
        with walk(code, 2) as (source, target):
            for start, stop, step in ((code.index(0), whole, lanes), (whole, length, 1)):
                with code.loop(stop, step, start) as index:
                    value = code.load(stored(self.source).vector(step), source + index * self.source.itemsize)
                    value = rounded(widened(value, self.source, FLOAT), self.target)
                    code.store(value, target + index * self.target.itemsize)
