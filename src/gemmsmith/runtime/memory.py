"""Device memory, allocated and freed in stream order."""

from __future__ import annotations

import functools
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from gemmsmith.core.blocks import Assignment
from gemmsmith.core.errors import ArgumentError, Error, OutOfMemoryError, UnavailableError
from gemmsmith.core.view import Device
from gemmsmith.runtime import driver, streams

if TYPE_CHECKING:
    from numpy.typing import NDArray


# The share of a card's memory that the pool holds on to while no array uses it.
IDLE_SHARE = 1 / 8


class _Pool:
    """A card's memory pool of our own.

    The default pool gives all its idle memory back at every synchronisation, and mapping it again takes
    longer than many products do. Other libraries share that pool, so its settings are not ours to change.
    """

    def __init__(self, card: driver.Context) -> None:
        cuda = driver.bindings()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = card.ordinal
        self.handle = driver.call("cuMemPoolCreate", properties)
        self._idle_limit = int(card.total_memory * IDLE_SHARE)
        self._used = 0
        self._set_threshold()

    def count(self, change: int) -> None:
        """The driver's threshold includes the memory in use, so it follows that in coarse steps."""
        self._used += change
        if abs(self._used - self._used_at_threshold) > self._idle_limit // 8:
            self._set_threshold()

    def _set_threshold(self) -> None:
        cuda, self._used_at_threshold = driver.bindings(), max(self._used, 0)
        attribute = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        threshold = cuda.cuuint64_t(self._used_at_threshold + self._idle_limit)
        driver.call("cuMemPoolSetAttribute", self.handle, attribute, threshold)


@functools.cache
def _pool(ordinal: int) -> _Pool | None:
    """None where the driver has no pools, as under Windows's TCC mode and on some virtual GPUs."""
    card = driver.context(ordinal)
    return _Pool(card) if card.attribute("MEMORY_POOLS_SUPPORTED") else None


class _Block(NamedTuple):
    device: Device
    address: int
    size: int
    stream: int
    stream_owner: object
    # The capture that the allocation is a node of.
    capture: int | None
    context: driver.Context
    thread: threading.Thread


# Blocks that could not be freed where they were dropped. Each allocation tries them again.
_postponed: deque[_Block] = deque()


class Allocation:
    """`size` bytes, aligned to 256, for work on `stream`. They are freed on that stream when this is dropped.

    During a capture the allocation becomes part of the graph, so scratch lives as long as the graph needs it.
    The stream must outlive the allocation: pass the object that owns it as `stream_owner`.
    """

    def __init__(self, device: Device, size: int, stream: int = 0, stream_owner: object = None) -> None:
        self.device, self.size, self.stream = device, size, stream
        for _ in range(len(_postponed)):
            with suppress(IndexError):
                _free(_postponed.popleft())
        reserve = _reserve.get()
        idle = None if reserve is None else reserve.idle[device, size, stream]
        block = idle.pop() if idle else self._new_block(stream_owner)
        self.address = block.address
        release = _free if idle is None or block.capture is not None else idle.append
        self._finalizer = weakref.finalize(self, release, block)
        self._finalizer.atexit = False

    def free(self) -> None:
        self._finalizer()

    def _new_block(self, stream_owner: object) -> _Block:
        device, size, stream = self.device, self.size, self.stream
        with driver.context(device.ordinal).serving_outside_capture(stream) as context:
            capture, pool = streams.capture_of(stream), _pool(device.ordinal)
            if pool is None and capture is not None:
                self._outlive_graph()
            address = _allocate(device, size, stream, pool)
        return _Block(
            device, address, size, stream, stream_owner, capture, context, threading.current_thread()
        )

    def _outlive_graph(self) -> None:
        """Without pools a graph cannot own memory, so the object that stands for the graph does."""
        kept = _kept.get()
        if kept is None:
            raise UnavailableError(
                f"the driver has no memory pools on {self.device}, so this capture cannot own memory: "
                "record it with gs.capture"
            )
        kept.append(self)


def kept_in(allocations: list[Allocation]) -> AbstractContextManager[None]:
    """For a capture: collects the allocations that must live as long as its graph."""
    return Assignment(_kept, allocations)


_kept: ContextVar[list[Allocation] | None] = ContextVar("gemmsmith.kept", default=None)


class Reserve:
    """Keeps the scratch that calls drop and lends it out again, as a framework's caching allocator does.

    A call that has run once under `lending` is then captured with no allocation nodes. The reserve must
    outlive that graph, and everything allocated under `lending`.
    """

    def __init__(self) -> None:
        self.idle: defaultdict[tuple[Device, int, int], list[_Block]] = defaultdict(list)
        weakref.finalize(self, _free_all, self.idle.values()).atexit = False

    def lending(self) -> AbstractContextManager[None]:
        return Assignment(_reserve, self)


_reserve: ContextVar[Reserve | None] = ContextVar("gemmsmith.reserve", default=None)


def _allocate(device: Device, size: int, stream: int, pool: _Pool | None) -> int:
    try:
        if pool is None:
            # Plain memory ends with its context, and only the primary one is sure to last.
            return int(driver.context(device.ordinal).call("cuMemAlloc", max(size, 1)))
        address = int(driver.call("cuMemAllocFromPoolAsync", max(size, 1), pool.handle, stream))
    except (OutOfMemoryError, OverflowError):
        raise OutOfMemoryError(
            f"{size:,} bytes ({size / 2**20:,.1f} MiB) were needed on {device}, "
            f"which has {free_bytes(device) / 2**20:,.1f} MiB free"
        ) from None
    pool.count(size)
    return address


def _free(block: _Block) -> None:
    ordinal = block.device.ordinal
    with suppress(Error), driver.context(ordinal).serving_outside_capture(block.stream) as context:
        pool, capture = _pool(ordinal), streams.capture_of(block.stream)
        # A graph may free only what it allocated, and freeing plain memory would break a capture.
        if pool is None:
            capture_forbids = capture is not None or _kept.get() is not None
        else:
            capture_forbids = capture not in (None, block.capture)
        if capture_forbids or _is_astray(block, context):
            _postponed.append(block)
        elif pool is None:
            driver.call("cuStreamSynchronize", block.stream)
            driver.context(ordinal).call("cuMemFree", block.address)
        else:
            driver.call("cuMemFreeAsync", block.address, block.stream)
            pool.count(-block.size)


def _is_astray(block: _Block, context: driver.Context) -> bool:
    """Whether the block was dropped by another thread, whose default stream is not that of its work."""
    return (
        context is not block.context
        and block.stream in driver.DEFAULT_STREAMS
        and block.thread is not threading.current_thread()
        and block.thread.is_alive()
    )


def _free_all(groups: Iterable[list[_Block]]) -> None:
    for blocks in groups:
        while blocks:
            _free(blocks.pop())


def free_bytes(device: Device) -> int:
    return int(driver.context(device.ordinal).call("cuMemGetInfo")[0])


def fill(device: Device, address: int, byte: int, size: int, stream: int = 0) -> None:
    if size:
        driver.serving(device.ordinal, stream).call("cuMemsetD8Async", address, byte, size, stream)


def copy(device: Device, destination: int, source: int, size: int, stream: int = 0) -> None:
    """Copies between any two addresses, in stream order."""
    if size:
        driver.serving(device.ordinal, stream).call("cuMemcpyAsync", destination, source, size, stream)


def upload(device: Device, address: int, array: NDArray[Any], stream: int = 0) -> None:
    """Copies a contiguous host array to the device, and waits for the stream."""
    _check_host_copy(device, array, stream)
    copy(device, address, array.ctypes.data, array.nbytes, stream)
    streams.synchronize(device, stream)


def download(device: Device, address: int, array: NDArray[Any], stream: int = 0) -> None:
    """Fills a contiguous host array from the device, and waits for the stream."""
    _check_host_copy(device, array, stream)
    copy(device, array.ctypes.data, address, array.nbytes, stream)
    streams.synchronize(device, stream)


def _check_host_copy(device: Device, array: NDArray[Any], stream: int) -> None:
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ArgumentError("a host array must be contiguous to be copied to or from a GPU")
    if streams.is_capturing(device, stream):
        raise ArgumentError(
            "a copy between host and GPU cannot be captured: make it before or after the capture"
        )
