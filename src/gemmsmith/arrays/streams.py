"""Any library's stream as a raw handle."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import Device


class Handle(int):
    """A handle that keeps its stream alive, for memory that will be freed on it later."""

    owner: object


def stream_handle(stream: Any, device: Device | None = None) -> int:
    """Takes a raw handle, or a stream of PyTorch, CuPy, Warp, cuda-python or our runtime."""
    if type(stream) is Handle:
        return stream
    if isinstance(stream, Integral) and not isinstance(stream, bool):
        if not 0 <= int(stream) < 2**64:
            raise ArgumentError(f"stream={stream} is not a stream's handle")
        return int(stream)
    ordinal = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    if device is not None and device.kind == "cuda" and ordinal not in (-1, device.ordinal):
        raise ArgumentError(f"the stream belongs to cuda:{ordinal}, but the arrays are on {device}")
    handle = Handle(_raw(stream) or 0)
    handle.owner = stream
    return handle


def _raw(stream: Any) -> Any:
    if "stream" in type(stream).__name__.lower():
        for attribute in ("cuda_stream", "ptr", "handle", "native_handle"):
            if hasattr(stream, attribute):
                return getattr(stream, attribute)
        if hasattr(stream, "__int__"):
            return stream
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1]
    raise ArgumentTypeError(f"stream must be a CUDA stream or its raw handle, not {type(stream).__name__}")
