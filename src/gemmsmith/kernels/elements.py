"""Single elements of any type, for the kernels that must serve every type and stride.

The language has no complex type, so a number is a tuple of one or two parts, and a complex tensor has a last
axis of two.
"""

from __future__ import annotations

from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.promotion import real_part
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.tensors import declare

Number = tuple[T.Value, ...]
Index = Sequence[T.Scalar]

# More work than this many blocks hold is shared out in a loop.
MOST_BLOCKS = 1 << 24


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
    """An element of `dtype` as a value of the language, which has no float8_e8m0fnu."""
    if dtype is not dtypes.float8_e8m0fnu:
        return stored
    # The byte is float32's exponent, but 0 stands for the subnormal 2**-127, and 255 for NaN.
    code = T.uint32(stored).named("exponent")
    return T.reinterpret(code << 23 | T.uint32((code == 0) | (code == 255)) << 22, T.float32)


def sizes(prefix: str, count: int) -> tuple[T.Value, ...]:
    return tuple(T.dynamic(f"{prefix}{axis}", "int64") for axis in range(count))


class Tensor:
    """Declares a parameter, whose elements are read and written as numbers."""

    def __init__(self, name: str, form: TensorForm, shape: Index) -> None:
        self.dtype, self._form = form.dtype, form
        shape = form.collapsed(shape, 1)
        if form.dtype.is_complex:
            part = real_part(form.dtype)
            form, shape = TensorForm(part, -1, part.itemsize), (*shape, 2)
        self.buffer = declare(name, form, shape)

    def read(self, index: Index) -> Number:
        index = self._form.collapsed(index, 0)
        if not self.dtype.is_complex:
            return (decoded(self.buffer[index], self.dtype),)
        real, imaginary = self.buffer[*index, 0], self.buffer[*index, 1]
        return real, -imaginary if self._form.conjugated else imaginary

    def write(self, index: Index, number: Number) -> None:
        if self.dtype.is_complex:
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
