"""Declares a kernel's tensor parameters from their forms, and indexes their batch axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.core.promotion import stored_as
from gemmsmith.kernels.config import TensorForm


def declare(name: str, form: TensorForm, shape: Sequence[T.Scalar]) -> T.Buffer:
    strides = [1 if axis - len(shape) == form.unit_axis else None for axis in range(len(shape))]
    tensor: T.Buffer = T.parameter(
        name, T.StridedTensor(shape, strides, stored_as(form.dtype), form.alignment)
    )
    for stride, given in zip(tensor.strides, strides, strict=True):
        if given is None and form.alignment > form.dtype.itemsize:
            T.assume(stride % (form.alignment // form.dtype.itemsize) == 0)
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
