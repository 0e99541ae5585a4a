"""Streams and events. A stream is passed around as its raw handle, where 0 is the default stream."""

from __future__ import annotations

import ctypes
import weakref

from gemmsmith.core.view import Device
from gemmsmith.runtime import driver

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_NOT_READY = 600
_CONTEXT_IS_GONE = (201, 400, 709)
# Asking about the default stream while a stream that it waits for is being captured.
_CAPTURE_IMPLICIT = 906


class Stream:
    """A stream of our own, which does not wait for the default stream."""

    def __init__(self, device: Device) -> None:
        context = driver.serving(device.ordinal)
        self.device = device
        self.handle = int(context.call("cuStreamCreate", _NON_BLOCKING))
        weakref.finalize(self, context.release, "cuStreamDestroy", self.handle).atexit = False

    def synchronize(self) -> None:
        synchronize(self.device, self.handle)


class Event:
    """A point in a stream's work."""

    def __init__(self, device: Device, *, timed: bool = True) -> None:
        self._ordinal, self._flags = device.ordinal, 0 if timed else _DISABLE_TIMING
        self._create(driver.serving(device.ordinal))

    def _create(self, context: driver.Context) -> None:
        self._context, self._event = context, context.call("cuEventCreate", self._flags)
        weakref.finalize(self, context.release, "cuEventDestroy", self._event).atexit = False

    def record(self, stream: int) -> None:
        # An event is recorded only in its own context, but any other can wait for it.
        if (context := driver.serving(self._ordinal, stream)) is not self._context:
            self._create(context)
        context.call("cuEventRecord", self._event, stream)

    def hold(self, stream: int) -> None:
        """Makes later work on `stream` wait for this event."""
        driver.serving(self._ordinal, stream).call("cuStreamWaitEvent", stream, self._event, 0)

    def done(self) -> bool:
        """Whether the work before this event has finished. It does not wait."""
        with driver.serving(self._ordinal).outside_capture():
            (status,) = driver.bindings().cuEventQuery(self._event)
        if int(status) in _CONTEXT_IS_GONE and not self._context.is_primary:
            return True
        if int(status) not in (0, _NOT_READY):
            raise driver.failure(int(status), "cuEventQuery")
        return int(status) == 0

    def synchronize(self) -> None:
        driver.serving(self._ordinal).call("cuEventSynchronize", self._event)

    def seconds_since(self, start: Event) -> float:
        """Waits for this event, and gives the device's time between the two."""
        self.synchronize()
        return (
            float(driver.serving(self._ordinal).call("cuEventElapsedTime", start._event, self._event)) / 1000
        )


def synchronize(device: Device, stream: int | None = None) -> None:
    """Waits for a stream, or for the whole device."""
    if stream is None:
        # The primary context also waits for the green ones.
        for context in {driver.context(device.ordinal), driver.serving(device.ordinal)}:
            context.call("cuCtxSynchronize")
    else:
        driver.serving(device.ordinal, stream).call("cuStreamSynchronize", stream)


def order(device: Device, first: int, then: int) -> None:
    """Makes later work on `then` wait for the work already on `first`, without blocking the host."""
    if first != then:
        event = Event(device, timed=False)
        event.record(first)
        event.hold(then)


def is_capturing(device: Device, stream: int) -> bool:
    """Whether work on this stream would be recorded into a graph, or would break one, instead of running."""
    with driver.serving(device.ordinal, stream):
        return capture_of(stream) is not None


def capture_of(stream: int) -> int | None:
    """A number for the capture that a stream of the current context is in, if it is in one."""
    capturing = ctypes.c_int()
    status = driver.library().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(capturing))
    if status not in (0, _CAPTURE_IMPLICIT):
        raise driver.failure(status, "cuStreamIsCapturing")
    if not (status or capturing.value):
        return None
    return -1 if status else int(driver.call("cuStreamGetCaptureInfo", stream)[1] or -1)
