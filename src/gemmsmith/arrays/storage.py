"""Arrays of our own, in host or device memory."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY, address_of, host_array
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.core import dtypes, forks
from gemmsmith.core.dtypes import DType
from gemmsmith.core.view import CPU, Device, View, dense_strides, permuted
from gemmsmith.runtime import memory, streams

if TYPE_CHECKING:
    from numpy.typing import NDArray
# What the driver gives. JAX takes host memory without a copy only if it is aligned as well.
ALIGNMENT = 256

capturing_stream: ContextVar[tuple[Device, int] | None] = ContextVar("gemmsmith.capture", default=None)


class Storage:
    """A view that can be passed as an array. `stream` is the one on which its values become ready."""

    __slots__ = ("__weakref__", "key", "stream", "view")

    def __init__(self, view: View, stream: int = 0) -> None:
        self.view, self.stream = view, stream
        self.key: Hashable = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def requires_grad(self) -> bool:
        return False

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.view.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a gs.Array is exported only where it is, without a copy")
        if self.view.device != CPU and stream != -1:
            streams.order(self.view.device, self.stream, 0 if stream in (None, 1) else stream)
        return dlpack.write(self.view, max_version)


class Watch(ABC):
    """For as long as it lives, it hears of each write by a product into an array that a tape can hold."""

    # A subclass may narrow these when it is made, and is then spared most writes to other addresses.
    _low, _high = 0, 1 << 64
    _cell: object = None

    def __init__(self) -> None:
        _watches.add(self)

    @abstractmethod
    def written(self, view: View, low: int, high: int) -> None:
        """The view's bytes lie between the two addresses."""


class _Watches:
    """The living watches, by address, so that a write takes no longer as a tape grows.

    Each is in the cell where its addresses start, on the finest grid whose cells are as long as they are.
    """

    def __init__(self) -> None:
        # They are filed at the next write, which on most tapes never comes.
        self._unfiled: set[weakref.ref[Watch]] = set()
        # By the logarithm of a cell's length. A cell lives as long as one of its watches.
        self._grids: defaultdict[int, weakref.WeakValueDictionary[int, set[weakref.ref[Watch]]]]
        self._grids = defaultdict(weakref.WeakValueDictionary)
        self._lock = forks.lock()

    def __bool__(self) -> bool:
        return bool(self._unfiled) or any(self._grids.copy().values())

    def add(self, watch: Watch) -> None:
        self._unfiled.add(weakref.ref(watch, self._unfiled.discard))

    def near(self, low: int, high: int) -> list[Watch]:
        """All that have an address between the two, and a few more."""
        with self._lock:
            for reference in self._unfiled.copy():
                if (watch := reference()) is not None:
                    self._file(watch)
                self._unfiled.discard(reference)
            references: list[weakref.ref[Watch]] = []
            for level, grid in self._grids.items():
                places = range((low >> level) - 1, (high >> level) + 1)
                for place in places if places.stop - places.start <= len(grid) else list(grid):
                    if place in places:
                        references += grid.get(place, ())
        return [watch for reference in references if (watch := reference()) is not None]

    def _file(self, watch: Watch) -> None:
        level = (watch._high - watch._low).bit_length()
        cell = self._grids[level].setdefault(watch._low >> level, set())
        watch._cell = cell
        cell.add(weakref.ref(watch, functools.partial(_leave, weakref.ref(cell))))


def _leave(cell: weakref.ref[set[weakref.ref[Watch]]], reference: weakref.ref[Watch]) -> None:
    if (members := cell()) is not None:
        members.discard(reference)


_watches = _Watches()


def announce_write(view: View) -> None:
    low, high = (view.address + offset for offset in view.span)
    for watch in _watches.near(low, high):
        watch.written(view, low, high)


def host_memory(size: int) -> tuple[object, int]:
    """The owner and the address of `size` aligned bytes."""
    owner, address = NUMPY.empty((size + ALIGNMENT,), dtypes.uint8, CPU, None)
    return owner, address + -address % ALIGNMENT


def to_host(view: View) -> NDArray[Any]:
    """The view's values. From a GPU they are copied, after all the work on it has ended."""
    if view.device == CPU:
        return host_array(view)
    low, high = view.span
    staged = np.empty(high - low, np.uint8)
    streams.synchronize(view.device)
    memory.download(view.device, view.address + low, staged)
    local = view._replace(address=address_of(staged) - low, device=CPU, read_only=False, owner=staged)
    return host_array(local)


def from_host(array: NDArray[Any], device: Device) -> Storage:
    """A row-major copy on a GPU."""
    dense = np.asarray(array, order="C")
    storage, address = OWN.empty(dense.shape, NUMPY.view(dense).dtype, device, None)
    memory.upload(device, address, dense, storage.stream)
    return storage


class Own(Library):
    name = "gemmsmith"

    def view(self, array: Storage) -> View:
        return array.view

    def probe(self, array: Storage) -> tuple[Hashable, int]:
        view = array.view
        if array.key is None:
            array.key = view._replace(address=view.address & 15, owner=array.requires_grad)
        return array.key, view.address

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        size, owner = math.prod(shape) * dtype.itemsize, None
        if device == CPU:
            owner, address = host_memory(size)
            stream = 0
        else:
            stream = self.current_stream(device) if stream is None else stream
            if self is OWN and (lender := _lender.get()) is not OWN:
                owner, address = lender.scratch(size, device, stream)
            else:
                owner = allocation = memory.Allocation(device, size, stream, stream_owner=stream)
                address = allocation.address
        return Storage(
            View(address, shape, dense_strides(shape), dtype, device, owner=owner), stream
        ), address

    def transposed(self, array: Storage, axes: Sequence[int]) -> Storage:
        return Storage(permuted(array.view, axes), array.stream)

    def current_stream(self, device: Device) -> int:
        """That of `gs.capture`, or else CuPy's, whose arrays ours often share."""
        if (captured := capturing_stream.get()) is not None and captured[0] == device:
            return captured[1]
        cupy = sys.modules.get("cupy")
        stream = cupy and cupy.cuda.get_current_stream(device.ordinal)
        return stream_handle(stream) if stream is not None and stream.ptr else 0

    def is_watched(self, array: Any) -> bool:
        return isinstance(array, Storage) and array.requires_grad

    def detach(self, array: Any) -> Any:
        return Storage(array.view, array.stream) if isinstance(array, Storage) else array

    def mark_written(self, array: Any) -> None:
        # Bare storage is the scratch of a backward pass, or stands for an array that is marked itself.
        if _watches and isinstance(array, Storage) and type(array) is not Storage:
            announce_write(array.view)


OWN = Own()
_lender: ContextVar[Library] = ContextVar("gemmsmith.lender", default=OWN)


@contextmanager
def borrowing_from(library: Library) -> Iterator[None]:
    """In the block our storage on a GPU comes from that library's pool, which may hold most of the card."""
    token = _lender.set(library)
    try:
        yield
    finally:
        _lender.reset(token)
