"""Tensor parameters: their declaration from specs, their batch axes, and their elements of any type.

The language has no complex type, so a number is a tuple of one or two parts, and a complex tensor has a last
axis of two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part, stored_as
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.language.tracing import codes

Number = tuple[T.Value, ...]
Index = Sequence[T.Scalar]

# More work than this many blocks hold is shared out in a loop.
MOST_BLOCKS = 1 << 24
# Those of float32.
INFINITY_BITS = 0x7F800000


def declare(name: str, spec: TensorSpec, shape: Sequence[T.Scalar]) -> T.Buffer:
    strides = [1 if axis - len(shape) == spec.unit_axis else None for axis in range(len(shape))]
    tensor: T.Buffer = T.parameter(
        name, T.StridedTensor(shape, strides, stored_as(spec.dtype), spec.alignment)
    )
    for stride, given in zip(tensor.strides, strides, strict=True):
        if given is None and spec.alignment > spec.dtype.itemsize:
            T.assume(stride % (spec.alignment // spec.dtype.itemsize) == 0)
    return tensor


def batch_sizes(name: str, axes: int) -> list[Any]:
    return [T.dynamic(f"{name}{axis}") for axis in range(axes)]


def unravel(number: Any, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """The indices of the entry with this row-major number."""
    indices = []
    for size in reversed(sizes[1:]):
        # Nothing is launched if a size is zero, and saying so spares the code for negative remainders.
        number, index = divmod(number, T.max(size, 1))
        indices.append(index)
    return (number, *reversed(indices))[: len(sizes)]


def broadcast(index: Sequence[Any], sizes: Sequence[Any]) -> tuple[Any, ...]:
    """`index` for axes of these sizes. An axis of length one repeats its entry."""
    return tuple(T.min(place, size - 1) for place, size in zip(index, sizes, strict=True))


def clamped(tensor: T.Buffer, index: Index) -> Any:
    """An axis of length one is broadcast, and an index beyond the edge takes the last entry."""
    return tensor[broadcast(index, tensor.shape)]


def looked_up(table: Sequence[T.Value], number: T.Scalar) -> T.Value:
    """An entry of a short table that is in no memory, by a chain of selects."""
    entry = table[0]
    for place, value in enumerate(table[1:], 1):
        entry = T.if_then_else(number == place, value, entry)
    return entry


@T.macro
def bisect(count: T.Scalar, holds: Callable[[T.Value], T.Scalar]) -> T.Scalar:
    """The last number below `count` for which a test holds, as it does for all before it and for 0."""
    low: T.Scalar = T.alloc_var("int32")
    high = T.alloc_var("int32", init=count)
    while high - low > 1:
        middle = (low + high) >> 1
        if holds(middle):
            low = middle
        else:
            high = middle
    return low


def part_count(dtype: DType) -> int:
    return 2 if dtype.is_complex else 1


def working_type(dtype: DType) -> DType:
    """What a part is computed in. Integers are unsigned, since only that arithmetic is sure to wrap."""
    if dtype.is_integer:
        return dtypes.uint64 if dtype.itemsize == 8 else dtypes.uint32
    return real_part(dtype)


def converted(number: Sequence[T.Scalar], dtype: DType) -> Number:
    return tuple(T.cast(part, dtype) for part in number)


def decoded(stored: T.Value, dtype: DType) -> T.Value:
    """An element of `dtype`, which kernels declare as bytes if it is float8_e8m0fnu."""
    if dtype is not dtypes.float8_e8m0fnu:
        return stored
    return codes.decoded(T.uint32(stored).named("exponent"), T.float8_e8m0fnu)


def sizes(prefix: str, count: int) -> tuple[T.Value, ...]:
    return tuple(T.dynamic(f"{prefix}{axis}", "int64") for axis in range(count))


class Tensor:
    """Declares a parameter, whose elements are read and written as numbers."""

    def __init__(self, name: str, spec: TensorSpec, shape: Index) -> None:
        self.dtype, self._spec = spec.dtype, spec
        shape = spec.collapsed(shape, 1)
        if spec.dtype.is_complex:
            part = real_part(spec.dtype)
            spec, shape = TensorSpec(part, -1, part.itemsize * (1 + spec.paired)), (*shape, 2)
        self.buffer = declare(name, spec, shape)

    def read(self, index: Index) -> Number:
        index = self._spec.collapsed(index, 0)
        if not self.dtype.is_complex:
            return (decoded(self.buffer[index], self.dtype),)
        real, imaginary = self.buffer[*index, 0], self.buffer[*index, 1]
        return real, -imaginary if self._spec.conjugated else imaginary

    def write(self, index: Index, number: Number) -> None:
        if self._spec.paired:
            real, imaginary = number[0], number[1] if len(number) > 1 else 0
            for part in T.vectorized(2):
                self.buffer[*index, part] = T.if_then_else(part == 0, real, imaginary)
        elif self.dtype.is_complex:
            self.buffer[*index, 0], self.buffer[*index, 1] = (*number, 0)[:2]
        else:
            self.buffer[tuple(index)] = number[0]


def multiply_add(x: Number, y: Number, total: Number = ()) -> Number:
    """`x * y + total`, where real and complex numbers may meet."""
    result = dict(enumerate(total))
    for i, left in enumerate(x):
        for j, right in enumerate(y):
            factor = -left if i & j else left
            result[i ^ j] = T.fma(factor, right, result[i ^ j]) if i ^ j in result else factor * right
    return tuple(result.values())


def add(x: Number, y: Number) -> Number:
    return (*(left + right for left, right in zip(x, y, strict=False)), *x[len(y) :], *y[len(x) :])


def negated(number: Number) -> Number:
    return tuple(-part for part in number)
