"""NumPy arrays over memory that the caller owns, and the pieces that they are cut into."""

from __future__ import annotations

import ctypes
import itertools
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand
from gemmsmith.planner.algorithm import log

Array = NDArray[Any]
# An int, a float or a complex, as `Problem.scalar_type` is.
Scalar = Any

CACHE_LINE = 64

# One buffer over every address makes an array in a third of the time that `__array_interface__` takes. It
# starts at 1 because NumPy takes a null buffer for none.
_ADDRESS_SPACE = memoryview((ctypes.c_char * sys.maxsize).from_address(1))


class Layout(NamedTuple):
    """An array less its address. Strides count bytes, and None is row-major."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None = None

    @classmethod
    def of(cls, operand: Operand, shape: tuple[int, ...]) -> Layout:
        size = operand.dtype.itemsize
        return cls(shape, numpy_dtype(operand.dtype), tuple(size * stride for stride in operand.strides))

    def at(self, address: int) -> Array:
        return np.ndarray(self.shape, self.dtype, _ADDRESS_SPACE, address - 1, self.strides)


def halve(extents: list[int], axis: int) -> None:
    extents[axis] = ceildiv(extents[axis], 2)


def pieces(shape: Sequence[int], extents: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """The index of every piece with those extents, the last axis varying fastest."""
    cuts = (
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)


def log_call(routine: str, a: Array, b: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    if log.isEnabledFor(logging.DEBUG):
        arrays = (f"{x.dtype}{list(x.shape)} at {x.ctypes.data:#x} strides {x.strides}" for x in (a, b, out))
        log.debug("%s(a=%s, b=%s, out=%s, alpha=%s, beta=%s)", routine, *arrays, alpha, beta)
