"""Conversions between float32 and the narrower floats, which NumPy does one element at a time."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gemmsmith.backends.cpu.memory import Array
from gemmsmith.backends.cpu.native import compiler
from gemmsmith.backends.cpu.native.builder import FLOAT, HALF, INDEX, INT8, INT16, INT32, Builder, Value
from gemmsmith.backends.cpu.native.walk import Walk, merged_axes, walk


def _widen_float16(code: Builder, source: Value) -> Value:
    return code.cast("fpext", code.load(HALF, source), FLOAT)


def _round_float16(code: Builder, source: Value) -> Value:
    return code.cast("fptrunc", code.load(FLOAT, source), HALF)


def _widen_bfloat16(code: Builder, source: Value) -> Value:
    return code.apply("shl", code.cast("zext", code.load(INT16, source), INT32), 16)


def _round_bfloat16(code: Builder, source: Value) -> Value:
    """To nearest, ties to even. A NaN is kept apart, since the carry could turn it into Inf or zero."""
    bits = code.load(INT32, source)
    top = code.apply("lshr", bits, 16)
    carried = code.apply("add", bits, code.apply("add", code.apply("and", top, 1), 0x7FFF))
    is_nan = code.compare("icmp ugt", code.apply("and", bits, 0x7FFFFFFF), 0x7F800000)
    quiet = code.apply("or", code.apply("and", top, 0x8000), 0x7FC0)
    rounded = code.select(is_nan, quiet, code.apply("lshr", carried, 16))
    return code.cast("trunc", rounded, INT16)


def _from_half_bits(code: Builder, bits: Value) -> Value:
    return code.cast("fpext", code.cast("bitcast", bits, HALF), FLOAT)


def _widen_e5m2(code: Builder, source: Value) -> Value:
    """It is the top byte of a float16."""
    return _from_half_bits(code, code.apply("shl", code.cast("zext", code.load(INT8, source), INT16), 8))


def _widen_e4m3fn(code: Builder, source: Value) -> Value:
    """With a zero put above its exponent, it is a float16 that is 256 times too small."""
    bits = code.cast("sext", code.load(INT8, source), INT16)
    is_nan = code.compare("icmp eq", code.apply("and", bits, 0x7F), 0x7F)
    half = code.select(
        is_nan, Value(INT16, str(0x7E00)), code.apply("and", code.apply("shl", bits, 7), ~0x4000)
    )
    return code.apply("fmul", _from_half_bits(code, half), Value(FLOAT, "256.0"))


_CONVERSIONS: dict[tuple[str, str], Callable[[Builder, Value], Value]] = {
    ("float16", "float32"): _widen_float16,
    ("float32", "float16"): _round_float16,
    ("bfloat16", "float32"): _widen_bfloat16,
    ("float32", "bfloat16"): _round_bfloat16,
    ("float8_e5m2", "float32"): _widen_e5m2,
    ("float8_e4m3fn", "float32"): _widen_e4m3fn,
}


def try_convert(source: Array, target: Array) -> bool:
    """Converts `source`, which broadcasts to `target`, if there is a kernel for the two types."""
    names = (source.dtype.name, target.dtype.name)
    if names not in _CONVERSIONS or not compiler.available():
        return False
    if "bfloat16" not in names and not compiler.processor().converts_float16:
        return False
    axes = merged_axes((source, target), target.shape)
    length = axes.pop(0).size if axes and axes[0].strides == (source.itemsize, target.itemsize) else 1
    rows = Walk((source, target), axes)
    _kernel(names, source.itemsize, target.itemsize)(*rows.span(0, rows.count), *rows.addresses, length)
    return True


@functools.lru_cache(maxsize=len(_CONVERSIONS))
def _kernel(names: tuple[str, str], source_size: int, target_size: int) -> compiler.Kernel:
    code = Builder()
    with walk(code, 2) as (source, target), code.loop(code.parameter(INDEX)) as index:
        value = _CONVERSIONS[names](code, code.offset(source, index, source_size))
        code.store(value, code.offset(target, index, target_size))
    return compiler.compile_kernel(code, " to ".join(names), vectorise_loops=True)
