"""A CUDA driver that does the work it is given, on the host."""

import ctypes
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from support import fake_driver


class WorkingDriver(fake_driver.FakeDriver):
    """Its memory is the host's, its graphs replay, and its clock advances only as kernels say."""

    def __init__(self):
        super().__init__()
        self.now, self.events, self.graphs, self.blocks = 0.0, {}, defaultdict(list), []

    def submit(self, stream, work):
        if stream in self.capturing:
            self.graphs[self.capturing[stream]].append(work)
        else:
            work()

    def _answer(self, name, *arguments):
        match name, *arguments:
            case (("cuMemAllocFromPoolAsync" | "cuMemHostAlloc"), size, *_):
                self.blocks.append(np.zeros(size, np.uint8))
                return (self.blocks[-1].ctypes.data,)
            case "cuMemsetD8Async", address, byte, size, stream:
                self.submit(stream, partial(ctypes.memset, address, byte, size))
            case "cuMemcpyAsync", destination, source, size, stream:
                self.submit(stream, partial(ctypes.memmove, destination, source, size))
            case "cuGraphInstantiate", recording, _:
                return (recording,)
            case "cuGraphLaunch", graph, _:
                for work in self.graphs[graph]:
                    work()
            case "cuEventRecord", event, _:
                self.events[event] = self.now
            case "cuEventElapsedTime", start, end:
                return (1000 * (self.events[end] - self.events[start]),)
        return super()._answer(name, *arguments)


@contextmanager
def installed():
    with mock.patch.object(fake_driver, "FakeDriver", WorkingDriver), fake_driver.installed() as driver:
        yield driver
