"""Each operator of `ir.expr` as a function of values across lanes."""

from __future__ import annotations

import math
import operator as python
from collections.abc import Callable
from functools import cache

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import SimulationError
from gemmsmith.ir.expr import COMPARISONS, STORAGE_TYPES
from gemmsmith.simulator import formats
from gemmsmith.simulator.lanes import Array, Value

Function = Callable[..., Value]


def _either(on_scalars: Function, on_arrays: Function) -> Function:
    return lambda a, b: (
        on_arrays(a, b) if isinstance(a, np.ndarray) or isinstance(b, np.ndarray) else on_scalars(a, b)
    )


def _in_float64(function: Function) -> Function:
    return lambda *values: function(*(value.astype(np.float64) for value in values)).astype(values[0].dtype)


def _flushing(function: Function) -> Function:
    return lambda value: formats.flushed(function(formats.flushed(value)))


def _extreme(pick: Function, join_bits: Function) -> Function:
    """Zero is greater than minus zero on a GPU, where NumPy may give either."""

    def extreme(a: Array, b: Array) -> Value:
        bits = f"u{a.itemsize}"
        return np.where(a == b, join_bits(a.view(bits), b.view(bits)).view(a.dtype), pick(a, b))

    return extreme


_COMMON: dict[str, Function] = {name: getattr(python, name) for name in ("add", "sub", "mul", "neg", "abs")}
_COMMON |= {name: getattr(python, name) for name in COMPARISONS}
_INTEGER: dict[str, Function] = _COMMON | {
    "and": python.and_,
    "or": python.or_,
    "xor": python.xor,
    "not": python.invert,
    "floordiv": _either(lambda a, b: a // b if b else 0, python.floordiv),
    "ceildiv": _either(lambda a, b: -(-a // b) if b else 0, lambda a, b: a // b + (a % b != 0)),
    "mod": _either(lambda a, b: a % (b or 1), python.mod),
    # NumPy too shifts everything out if the distance is negative or too long.
    "shl": _either(lambda a, b: a << (b if 0 <= b < 64 else 64), python.lshift),
    "shr": _either(lambda a, b: a >> (b if 0 <= b < 64 else 64), python.rshift),
    "min": _either(min, np.minimum),
    "max": _either(max, np.maximum),
}
_FLOAT: dict[str, Function] = _COMMON | {
    "div": python.truediv,
    "min": _extreme(np.fmin, np.bitwise_or),
    "max": _extreme(np.fmax, np.bitwise_and),
    "fma": formats.fma,
    "sqrt": np.sqrt,
    "fmod": np.fmod,
    "floor": np.floor,
    "ceil": np.ceil,
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x)),
    "erf": _in_float64(np.vectorize(math.erf)),
    "fast_exp2": _flushing(_in_float64(np.exp2)),
    "fast_reciprocal": _flushing(np.reciprocal),
    "pow": _in_float64(np.power),
    **{name: _in_float64(getattr(np, name)) for name in ("exp", "exp2", "log", "log2", "tanh", "sin", "cos")},
}


def constant(value: int | float, dtype: DType) -> Value:
    """A number from the host as a value that every lane holds."""
    if dtype in STORAGE_TYPES:
        return formats.cast(np.array([value], np.float64), dtypes.float64, dtype)
    if dtype.is_float:
        return np.array([value], formats.storage(dtype))
    return bool(value) if dtype is dtypes.bool_ else _wrapping(int, dtype)(value)


@cache
def function(operator: str, result: DType, source: DType) -> Function:
    """The function for `operator`, whose first operand has type `source`."""
    held = formats.storage(result)
    match operator:
        case "select":
            return lambda test, a, b: (
                np.where(test, np.asarray(a, held), np.asarray(b, held))
                if isinstance(test, np.ndarray)
                else (a if test else b)
            )
        case "cast" if source.is_integer and result.is_integer:
            return _wrapping(lambda a: a.astype(held) if isinstance(a, np.ndarray) else a, result)
        case "cast":
            return _on_arrays(lambda a: formats.cast(a, source, result), result, source)
        case "bitcast" if source.itemsize == result.itemsize:
            return _on_arrays(lambda a: a.view(held), result, source)
        case "pack":
            return _on_arrays(_pack, result, source)
        case "extract":
            return _on_arrays(
                lambda word, place: (word >> place * result.bits).astype(f"u{held.itemsize}").view(held),
                result,
                source,
            )
        case "not" if source is dtypes.bool_:
            return lambda a: a ^ True
    table = _FLOAT if source.is_float else _INTEGER
    if operator not in table or source in STORAGE_TYPES:
        raise SimulationError(f"there is no operator `{operator}` from {source} to {result}")
    if source.is_float:
        return _on_arrays(table[operator], result, source) if operator in COMPARISONS else table[operator]
    return _wrapping(table[operator], result) if result.is_integer else table[operator]


def _wrapping(exact: Function, dtype: DType) -> Function:
    """Makes Python's integers overflow as NumPy's and the hardware's do."""
    span = 1 << dtype.bits
    low = -span // 2 if dtype.kind == "int" else 0

    def wrapped(*values: Value) -> Value:
        result = exact(*values)
        return (result - low) % span + low if type(result) is int else result

    return wrapped


def _on_arrays(compute: Function, result: DType, source: DType) -> Function:
    """Lets a function of arrays take and give scalars."""
    held, stays_array = formats.storage(source), result.is_float

    def lifted(*values: Value) -> Value:
        array = compute(*[v if isinstance(v, np.ndarray) else np.array([v], held) for v in values])
        return array if stays_array or array.shape != (1,) else array.item()

    return lifted


def _pack(*parts: Array) -> Array:
    bits = 32 // len(parts)
    unsigned = np.uint16 if bits == 16 else np.uint8
    word = parts[0].view(unsigned).astype(np.uint32)
    for place in range(1, len(parts)):
        word = word | parts[place].view(unsigned).astype(np.uint32) << place * bits
    return word
