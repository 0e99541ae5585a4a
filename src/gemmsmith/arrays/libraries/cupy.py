"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import cupy

from gemmsmith.arrays.library import Library, element_strides, not_dense, out_of_memory
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.view import Device, View
from gemmsmith.runtime import memory, streams


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def wrap_stream(stream: int, device: Device) -> Any:
    if stream in (0, 1):
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_RawStream(stream))
    return cupy.cuda.ExternalStream(stream, device.ordinal)


class Cupy(Library):
    name = "CuPy"

    def view(self, array: Any) -> View:
        dtype = as_dtype(array.dtype)
        if not array.dtype.isnative:
            raise ArgumentTypeError("it is big-endian, which GPUs cannot read")
        strides = element_strides(array.shape, array.strides, dtype)
        return View(array.data.ptr, array.shape, strides, dtype, Device("cuda", array.device.id), owner=array)

    def probe(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        address = memory.ptr
        return (array.shape, array.strides, array.dtype, address & 15, memory.device_id, "cupy"), address

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        if cupy.cuda.runtime.getDevice() != device.ordinal:
            with cupy.cuda.Device(device.ordinal):
                return self.empty(shape, dtype, device, stream)
        if stream is not None and stream != self.current_stream(device):
            # The pool reuses a block in the order of the stream that was current when it was taken.
            with wrap_stream(stream, device):
                return self.empty(shape, dtype, device, None)
        try:
            array = cupy.empty(shape, numpy_dtype(dtype))
        except MemoryError:
            raise out_of_memory(shape, dtype, device) from None
        except ValueError:
            raise ArgumentTypeError(f"this version of CuPy cannot make an array of {dtype}") from None
        return array, array.data.ptr

    def scratch(self, size: int, device: Device, stream: int | None) -> tuple[object, int]:
        handle = self.current_stream(device) if stream is None else stream
        if not streams.is_capturing(device, handle):
            return super().scratch(size, device, stream)
        # The pool knows nothing of graphs, and would lend these bytes to another array between replays.
        allocation = memory.Allocation(device, size, handle)
        return allocation, allocation.address

    def current_stream(self, device: Device) -> int:
        return int(cupy.cuda.get_current_stream(device.ordinal).ptr)


CUPY = Cupy()


def library_for(kind: type) -> Library | None:
    if any(base.__module__.startswith("cupyx.scipy.sparse") for base in kind.__mro__):
        raise not_dense("sparse", kind)
    return CUPY if issubclass(kind, cupy.ndarray) else None
