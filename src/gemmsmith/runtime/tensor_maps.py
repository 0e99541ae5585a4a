"""Encodes the descriptors through which TMA reaches a tensor."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, Error
from gemmsmith.core.integers import round_up
from gemmsmith.core.view import Device
from gemmsmith.ir.evaluate import evaluate
from gemmsmith.ir.signature import TENSOR_MAP_BYTES, Signature, TensorMap
from gemmsmith.runtime import driver, memory, streams
from gemmsmith.runtime.binding import Values
from gemmsmith.runtime.protocols import Encoded

_ALIGNMENT = 128
_STRIDE_LIMIT = 1 << 40
_SMALL_TENSOR_BYTES = 128 << 10

# Copies only move bits, but an adding store needs the true type.
_DATA_TYPES = {
    dtypes.uint32: 2,
    dtypes.int32: 3,
    dtypes.uint64: 4,
    dtypes.int64: 4,
    dtypes.float16: 6,
    dtypes.float32: 7,
    dtypes.tfloat32: 7,
    dtypes.float64: 8,
    dtypes.bfloat16: 9,
}
_UNSIGNED_BY_SIZE = {1: 0, 2: 1, 8: 4}
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}
_NO_INTERLEAVE, _PROMOTE_256_BYTES, _FILL_WITH_ZEROS = 0, 3, 0


class Descriptor:
    """The bytes of a `CUtensorMap`, or of an array of them, aligned as the driver demands."""

    def __init__(self, content: bytes = bytes(TENSOR_MAP_BYTES)) -> None:
        storage = (ctypes.c_char * (len(content) + _ALIGNMENT))()
        offset = -ctypes.addressof(storage) % _ALIGNMENT
        self.words = (ctypes.c_uint64 * (len(content) // 8)).from_buffer(storage, offset)
        ctypes.memmove(self.words, content, len(content))


class MovingMap:
    """A tensor map over a late tensor, whose address is at `place` among a launch's values."""

    def __init__(self, descriptor: int, place: int, address: int) -> None:
        self.place = place
        self.address: int | None = address
        self._replace = driver.library().cuTensorMapReplaceAddress
        self._descriptor, self._argument = ctypes.c_void_p(descriptor), ctypes.c_void_p()

    def move(self, address: int, kernel: str) -> None:
        # After an interrupt in between, the map must not pass for its old self.
        self.address, self._argument.value = None, address
        if status := self._replace(self._descriptor, self._argument):
            raise move_failure(kernel, status)
        self.address = address


def move_failure(kernel: str, status: int) -> Error:
    return driver.failure(status, f"pointing a tensor map of {kernel} at a new address")


def encode(context: driver.Context, signature: Signature, tensor_map: TensorMap, values: Values) -> Encoded:
    address = int(values[tensor_map.address])
    extents = [int(evaluate(extent, values)) for extent in tensor_map.extents]
    empty = min(extents) <= 0
    if empty:
        written = any(tensor.written for tensor in signature.tensors if tensor.name == tensor_map.tensor)
        address, extents = _stand_in(context, written).address, [1] * len(extents)
    strides = _strides(tensor_map, extents, values)
    if address % 16 or max(extents) > 1 << 32 or any(s % 16 or not 0 <= s < _STRIDE_LIMIT for s in strides):
        raise ArgumentError(
            f"{signature.name}: TMA needs the address and strides of {tensor_map.tensor} to be non-negative "
            f"multiples of 16 bytes and its sizes to fit in 32 bits, but they are {address:#x}, "
            f"{strides[::-1]} and {extents[::-1]}"
        )
    with context:
        descriptor = _descriptor(tensor_map, address, extents, strides)
    last = sum((n - 1) * step for n, step in zip(extents, (tensor_map.dtype.itemsize, *strides), strict=True))
    if context.capability >= 100 and last < _SMALL_TENSOR_BYTES and driver.version() < (13, 2):
        # These drivers set a bit with which Blackwell can fault on a small tensor. CUTLASS clears it too.
        descriptor.words[1] &= ~(1 << 21)
    return Encoded(bytes(descriptor.words), not empty)


def _strides(tensor_map: TensorMap, extents: Sequence[int], values: Values) -> list[int]:
    """In bytes. An axis of one element may have any stride, so it gets one that the driver accepts."""
    strides, span = [], extents[0] * tensor_map.dtype.itemsize
    for extent, stride in zip(extents[1:], tensor_map.strides, strict=True):
        nested = min(round_up(span, 16), _STRIDE_LIMIT - 16)
        strides.append(nested if extent == 1 else int(evaluate(stride, values)))
        span = max(span, strides[-1] * extent)
    return strides


def _descriptor(tensor_map: TensorMap, address: int, extents: list[int], strides: list[int]) -> Descriptor:
    descriptor, dtype, rank = Descriptor(), tensor_map.dtype, len(extents)
    status = driver.library().cuTensorMapEncodeTiled(
        descriptor.words,
        _DATA_TYPES.get(dtype) or _UNSIGNED_BY_SIZE[dtype.itemsize],
        rank,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * rank)(*extents),
        (ctypes.c_uint64 * rank)(*strides),
        (ctypes.c_uint32 * rank)(*tensor_map.box),
        (ctypes.c_uint32 * rank)(*[1] * rank),
        _NO_INTERLEAVE,
        _SWIZZLES[tensor_map.swizzle],
        _PROMOTE_256_BYTES,
        _FILL_WITH_ZEROS,
    )
    if status:
        raise driver.failure(
            status, f"describing {tensor_map.tensor} to TMA, in boxes of {tensor_map.box[::-1]},"
        )
    return descriptor


@functools.cache
def _stand_in(context: driver.Context, written: bool) -> memory.Allocation:
    """One element for an empty tensor, which TMA cannot describe: zero for loads, and a sink for stores."""
    device = Device("cuda", context.ordinal)
    with context.outside_capture():
        stream = streams.Stream(device)
        # Every context of the card can reach the pool.
        element = memory.Allocation(device, 256, stream.handle, stream)
        memory.fill(device, element.address, 0, 256, stream.handle)
        stream.synchronize()
    return element
