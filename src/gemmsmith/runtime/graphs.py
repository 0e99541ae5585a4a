"""CUDA graphs: work recorded once from a stream, and replayed with one call."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gemmsmith.core.blocks import block
from gemmsmith.core.errors import ArgumentError, Error
from gemmsmith.core.view import Device
from gemmsmith.runtime import driver, memory, streams

# Lets a graph be replayed although results that it allocated are still in use.
_AUTO_FREE_ON_LAUNCH = 1


class Graph:
    def __init__(self, device: Device, stream: int) -> None:
        self.device, self.stream = device, stream
        self._context = driver.serving(device.ordinal, stream)
        self._allocations: list[memory.Allocation] = []
        self._executable: Any = None

    def replay(self, stream: int | None = None) -> None:
        """Runs the recorded work on `stream`, or on the one that it was captured from."""
        if self._executable is None:
            raise ArgumentError("a graph can be replayed only after its capture has ended without an error")
        stream = self.stream if stream is None else stream
        driver.serving(self.device.ordinal, stream).call("cuGraphLaunch", self._executable, stream)

    def _instantiate(self, recording: Any) -> None:
        try:
            self._executable = self._context.call("cuGraphInstantiate", recording, _AUTO_FREE_ON_LAUNCH)
        finally:
            self._context.release("cuGraphDestroy", recording)
        weakref.finalize(self, self._context.release, "cuGraphExecDestroy", self._executable).atexit = False


@block
def capture(device: Device, stream: int) -> Iterator[Graph]:
    """Records the block's work on `stream` instead of running it."""
    if stream in (0, 1):
        raise ArgumentError("the default stream cannot be captured: use a stream of your own")
    graph = Graph(device, stream)
    context = graph._context
    relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    if streams.is_capturing(device, stream):
        raise ArgumentError("the stream is already being captured")
    try:
        context.call("cuStreamBeginCapture", stream, relaxed)
        with memory.kept_in(graph._allocations):
            yield graph
        recording = context.call("cuStreamEndCapture", stream)
    except BaseException:
        with suppress(Error):
            context.release("cuGraphDestroy", context.call("cuStreamEndCapture", stream))
        raise
    graph._instantiate(recording)
