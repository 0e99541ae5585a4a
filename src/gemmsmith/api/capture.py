"""`gs.capture`: CUDA graphs of products, with any of the array libraries."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from gemmsmith.api.array import parse_device
from gemmsmith.arrays.storage import OWN, capturing_stream
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.core.blocks import Assignment, block
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import graphs, memory, streams
from gemmsmith.runtime.gpu import simulation


class Graph:
    """The work that a `gs.capture` block recorded. It keeps its scratch alive, but not its inputs."""

    def __init__(self, device: Device) -> None:
        self._device, self._stream = device, streams.Stream(device)
        self._launch: Callable[[], None] | None = None
        self._uses_torch = _torch_with_cuda() is not None
        self._cupy_pool: Any = None
        self._allocations: list[memory.Allocation] = []

    @property
    def stream(self) -> int:
        """The raw handle of the stream that is recorded."""
        return self._stream.handle

    def replay(self, stream: Any = None) -> None:
        """Runs the work again, in the order of `stream` or else of the libraries' current ones."""
        if self._launch is None:
            raise ArgumentError("a graph can be replayed only after its capture has ended without an error")
        others = self._current_streams() if stream is None else {stream_handle(stream, self._device)}
        # It runs on its own stream, since that is where its results are freed.
        for other in others:
            streams.order(self._device, other, self.stream)
        self._launch()
        for other in others:
            streams.order(self._device, self.stream, other)

    def _current_streams(self) -> set[int]:
        handles = {OWN.current_stream(self._device)}
        if self._uses_torch:
            handles.add(sys.modules["torch"].cuda.current_stream(self._device.ordinal).cuda_stream)
        return handles

    @block
    def _recording(self) -> Iterator[None]:
        record = self._record_with_torch if self._uses_torch else self._record_alone
        with (
            record() as launch,
            memory.kept_in(self._allocations),
            Assignment(capturing_stream, (self._device, stream_handle(self._stream))),
            ExitStack() as stack,
        ):
            if (cupy := sys.modules.get("cupy")) is not None:
                from gemmsmith.arrays.libraries.cupy import wrap_stream

                # Memory that went back to the usual pool would be lent out between replays.
                self._cupy_pool = cupy.cuda.MemoryPool()
                if cupy.cuda.runtime.getDevice() != self._device.ordinal:
                    # Choosing a device, even the current one, would leave the caller's context.
                    stack.enter_context(cupy.cuda.Device(self._device.ordinal))
                stack.enter_context(cupy.cuda.using_allocator(self._cupy_pool.malloc))
                stack.enter_context(wrap_stream(self.stream, self._device))
            yield
        self._launch = launch

    @block
    def _record_alone(self) -> Iterator[Callable[[], None]]:
        with graphs.capture(self._device, self.stream) as recorded:
            yield recorded.replay

    @block
    def _record_with_torch(self) -> Iterator[Callable[[], None]]:
        """Only in a capture of its own does PyTorch set memory aside for the graph."""
        cuda = sys.modules["torch"].cuda
        recorded, stream = cuda.CUDAGraph(), cuda.ExternalStream(self.stream, self._device.ordinal)

        def launch() -> None:
            with cuda.stream(stream):
                recorded.replay()

        with (
            cuda.device(self._device.ordinal),
            cuda.graph(recorded, stream=stream, capture_error_mode="relaxed"),
        ):
            yield launch


def _torch_with_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


@block
def capture(device: Any = "cuda") -> Iterator[Graph]:
    """Records the block's GPU work, on `gs.Array`, PyTorch or CuPy, instead of running it."""
    place = parse_device(device)
    if place == CPU or simulation() is not None:
        raise ArgumentError("only work on a GPU can be captured, and not that on the CPU or in the simulator")
    if capturing_stream.get() is not None:
        raise ArgumentError("a capture is already under way, and captures do not nest")
    graph = Graph(place)
    with graph._recording():
        yield graph
