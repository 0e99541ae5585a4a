"""One block of memory on either kind of device, and arrays that are views of it."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gemmsmith.api.array import Array
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.bench.case import Case, Matrices
from gemmsmith.core.dtypes import DType
from gemmsmith.core.view import Device, View
from gemmsmith.runtime import memory, streams
from gemmsmith.runtime.streams import Stream

_PLACEHOLDER_ADDRESS = 1 << 20


def placeholders(case: Case, device: Device) -> tuple[Array, Array]:
    """`a` and `b` with no memory behind them, for explaining and planning, which read no element."""
    a, b, _ = (
        Array(View(_PLACEHOLDER_ADDRESS, x.shape, x.strides, case.dtype, device)) for x in case.operands
    )
    return a, b


class Arena(Protocol):
    """Positions and counts are in elements."""

    def repeat(self, block: NDArray[Any]) -> None:
        """Fills the arena with copies of `block`."""

    def fill(self, byte: int, count: int) -> None:
        """Sets every byte of the first `count` elements."""

    def array(self, start: int, operand: Matrices) -> Any:
        """A view that `gs.matmul` takes."""

    def read(self, count: int) -> NDArray[Any]:
        """The first `count` elements on the host, valid until the arena is next used."""


class HostArena:
    def __init__(self, dtype: DType, size: int) -> None:
        self._elements = np.empty(size, numpy_dtype(dtype))

    def repeat(self, block: NDArray[Any]) -> None:
        for start in range(0, self._elements.size, block.size):
            piece = self._elements[start : start + block.size]
            piece[:] = block[: piece.size]

    def fill(self, byte: int, count: int) -> None:
        self._elements[:count].view(np.uint8).fill(byte)

    def array(self, start: int, operand: Matrices) -> Any:
        elements = self._elements[start : start + operand.size]
        if operand.transposed:
            return elements.reshape(*operand.shape[:-2], operand.columns, operand.rows).mT
        return elements.reshape(operand.shape)

    def read(self, count: int) -> NDArray[Any]:
        return self._elements[:count]


class CardArena:
    def __init__(self, dtype: DType, size: int, stream: Stream) -> None:
        self._dtype, self._size = dtype, size
        self._device, self._stream = stream.device, stream.handle
        self._allocation = memory.Allocation(stream.device, size * dtype.itemsize, stream.handle, stream)
        self._downloaded = np.empty(0, numpy_dtype(dtype))

    def repeat(self, block: NDArray[Any]) -> None:
        filled = min(block.size, self._size)
        memory.upload(self._device, self._address(0), block[:filled], self._stream)
        while count := min(filled, self._size - filled):
            size = count * self._dtype.itemsize
            memory.copy(self._device, self._address(filled), self._address(0), size, self._stream)
            filled += count
        # Work on other streams, such as quantising a weight, may read it next.
        streams.synchronize(self._device, self._stream)

    def fill(self, byte: int, count: int) -> None:
        memory.fill(self._device, self._address(0), byte, count * self._dtype.itemsize, self._stream)

    def array(self, start: int, operand: Matrices) -> Any:
        layout = (operand.shape, operand.strides, self._dtype, self._device)
        return Array(View(self._address(start), *layout, owner=self._allocation), self._stream)

    def read(self, count: int) -> NDArray[Any]:
        # Reused, because touching fresh pages takes longer than the copy.
        if self._downloaded.size != count:
            self._downloaded = np.empty(count, self._downloaded.dtype)
        memory.download(self._device, self._address(0), self._downloaded, self._stream)
        return self._downloaded

    def _address(self, position: int) -> int:
        return self._allocation.address + position * self._dtype.itemsize
