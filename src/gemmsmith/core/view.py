"""Strided memory, described the same way whichever library owns it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.structure import Structure


class Device(NamedTuple):
    kind: Literal["cpu", "cuda"]
    ordinal: int = 0

    def __str__(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.ordinal}"


CPU = Device("cpu")


class View(NamedTuple):
    """An array's memory. `address` is that of element (0, ..., 0); strides count elements."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: Device
    conjugated: bool = False
    negated: bool = False
    read_only: bool = False
    # Keeps the memory alive for as long as the view is.
    owner: object = None
    structure: Structure | None = None
    # Whether it is the `b` of a product, and known to be the transpose of `a`, as `Pattern.gram` says.
    mirrors_a: bool = False
    quantization: Quantization | None = None

    @property
    def stored(self) -> View:
        """The memory as a plain array. Of quantised matrices, that is the bytes of each."""
        if self.quantization is None:
            return self
        shape, strides = (*self.shape[:-2], self.quantization.nbytes), (*self.strides[:-2], 1)
        return self._replace(shape=shape, strides=strides, quantization=None)

    @property
    def span(self) -> tuple[int, int]:
        """The offsets from `address` of the first byte in use and of the one after the last."""
        if self.quantization is not None:
            return self.stored.span
        if 0 in self.shape:
            return 0, 0
        reaches = [(size - 1) * step for size, step in zip(self.shape, self.strides, strict=True)]
        low, high = sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
        return low * self.dtype.itemsize, (high + 1) * self.dtype.itemsize


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a row-major array with no gaps."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def permuted(view: View, axes: Sequence[int]) -> View:
    """The same memory, with its axes in this order."""
    shape, strides = (tuple(values[axis] for axis in axes) for values in (view.shape, view.strides))
    return view._replace(shape=shape, strides=strides)
