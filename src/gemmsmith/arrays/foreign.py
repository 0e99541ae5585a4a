"""Libraries that we reach through DLPack. Their results are computed in our storage and then handed over."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.library import Library, needs_gradient
from gemmsmith.arrays.storage import Own, Storage, announce_write
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.runtime import streams


class Foreign(Own):
    name = "DLPack"

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if getattr(array, "requires_grad", False):
            raise needs_gradient()
        return self._borrowed(array, stream)

    def _borrowed(self, array: Any, stream: int | None) -> Storage:
        try:
            device = dlpack.device_of(array)
            if stream is None:
                stream = 0 if device == CPU else self.current_stream(device)
            return Storage(dlpack.read(array, device, stream), stream)
        except Error:
            raise
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"it cannot be exported through DLPack ({error})") from error

    def probe(self, array: Any) -> tuple[Hashable, int]:
        return self, 0


class Jax(Foreign):
    name = "JAX"

    def is_watched(self, array: Any) -> bool:
        return isinstance(array, sys.modules["jax"].core.Tracer)

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if self.is_watched(array):
            raise ArgumentTypeError("it is a JAX tracer, and this call cannot run under jit, grad or vmap")
        storage = super().adopt(array, stream)
        return Storage(storage.view._replace(read_only=True), storage.stream)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        if sys.modules["jax"].dtypes.canonicalize_dtype(numpy_dtype(dtype)) != numpy_dtype(dtype):
            raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")
        return super().empty(shape, dtype, device, stream)

    def export(self, array: Storage) -> Any:
        return sys.modules["jax"].dlpack.from_dlpack(array)


def warp_tape() -> Any:
    """The `wp.Tape` that is recording, or None. Warp has no public name for it."""
    context = sys.modules.get("warp._src.context") or sys.modules["warp.context"]
    return context.runtime and context.runtime.tape


class Warp(Foreign):
    name = "Warp"

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if array.device is not None and array.device.is_cpu and array.device.is_capturing:
            raise ArgumentError(
                "Warp is capturing on the CPU, where a graph holds only Warp's own operations"
            )
        return self._borrowed(array, stream)

    def is_watched(self, array: Any) -> bool:
        return bool(array.requires_grad) and warp_tape() is not None

    def mark_written(self, array: Any) -> None:
        announce_write(self.adopt(array, None).view)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        return super().empty(self.shape_for(shape, dtype), dtype, device, stream)

    def shape_for(self, shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
        """That of the array that holds such a result. Warp's have from one to four axes."""
        if not hasattr(sys.modules["warp"], dtype.name) or len(shape) > 4:
            raise ArgumentTypeError(f"Warp has no array of {dtype} with shape {shape}")
        return shape or (1,)

    def export(self, array: Storage) -> Any:
        return sys.modules["warp"].from_dlpack(array)

    def current_stream(self, device: Device) -> int:
        return int(sys.modules["warp"].get_stream(str(device)).cuda_stream or 0)


FOREIGN, JAX, WARP = Foreign(), Jax(), Warp()

_held: deque[tuple[streams.Event, list[object]]] = deque()
_held_lock = threading.Lock()


def hold_until_read(views: Sequence[View], library: Library, stream: int | None) -> None:
    """Keeps borrowed device memory until the work now on `stream` has ended.

    Its producer reuses memory in the order of a stream of its own, which does not wait for ours. Loans are
    returned at later calls.
    """
    loans: list[object] = [view.owner for view in views if isinstance(view.owner, dlpack.Loan)]
    device = views[0].device
    if device == CPU or not loans:
        return
    stream = library.current_stream(device) if stream is None else stream
    if streams.is_capturing(device, stream):
        return
    event = streams.Event(device, timed=False)
    event.record(stream)
    with _held_lock:
        while _held and _held[0][0].done():
            _held.popleft()
        _held.append((event, loans))
