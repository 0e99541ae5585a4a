"""The driver's bad days, and memory, streams and graphs against a driver that only records."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from gemmsmith.core.errors import ArgumentError, OutOfMemoryError, UnavailableError
from gemmsmith.core.view import Device
from gemmsmith.runtime import driver, graphs, memory, streams
from gemmsmith.runtime.gpu import gpu_for
from support.fake_driver import OUT_OF_MEMORY

CUDA = Device("cuda", 0)


def no_library(flags):
    raise RuntimeError("libcuda.so.1 was not found")


@pytest.mark.parametrize(
    ("module", "sentence"),
    [
        (None, r"pip install 'gemmsmith\[cuda\]'"),
        (SimpleNamespace(cuInit=no_library), "no NVIDIA driver: install one"),
        (SimpleNamespace(cuInit=lambda flags: (100,)), "finds no GPU: check"),
        (SimpleNamespace(cuInit=lambda flags: (3,)), 'forked.*"spawn"'),
        (SimpleNamespace(cuInit=lambda flags: (999,)), r"cannot start \(error 999\)"),
        (
            SimpleNamespace(cuInit=lambda flags: (0,), cuDriverGetVersion=lambda: (0, 11080)),
            "too old: install",
        ),
    ],
)
def test_each_way_to_lack_a_gpu_has_its_remedy(monkeypatch, module, sentence):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", module)
    monkeypatch.setattr(driver, "_start", driver._start.__wrapped__)
    monkeypatch.setattr(driver, "_LIBRARY", "libabsent.so")
    with pytest.raises(UnavailableError, match=sentence) as raised:
        driver.device_count()
    assert driver.why_unavailable() == str(raised.value)


def test_a_driver_that_the_bindings_cannot_start_is_not_called_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", SimpleNamespace(cuInit=no_library))
    monkeypatch.setattr(driver, "_start", driver._start.__wrapped__)
    monkeypatch.setattr(driver, "_LIBRARY", np._core._multiarray_umath.__file__)
    assert "too old" in driver.why_unavailable()


def test_a_function_that_an_older_driver_lacks_asks_for_a_newer_one(fake):
    fake.cuStreamCreate = mock.Mock(side_effect=RuntimeError("function cuStreamCreate is not found"))
    with pytest.raises(UnavailableError, match=r"cuStreamCreate is not found.*update it"):
        streams.Stream(CUDA)


def test_a_forked_child_is_told_to_spawn(fake, monkeypatch):
    stream = streams.Stream(CUDA)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(UnavailableError, match="forked"):
        stream.synchronize()
    del stream
    assert not fake.called("cuStreamDestroy")


def test_a_device_that_does_not_exist(fake):
    with pytest.raises(ArgumentError, match="no device cuda:2: the driver finds 2"):
        gpu_for(Device("cuda", 2))


def test_importing_and_simulating_leave_cuda_alone():
    code = "import sys, gemmsmith, gemmsmith.api.simulate; sys.exit('cuda.bindings' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], env={"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


def test_memory_is_freed_once_on_its_own_stream(fake):
    allocation = memory.Allocation(CUDA, 100, stream=5)
    address = allocation.address
    allocation.free()
    del allocation
    assert fake.called("cuMemAllocFromPoolAsync") == [(100, mock.ANY, 5)]
    assert fake.called("cuMemFreeAsync") == [(address, 5)]


def test_running_out_of_memory_says_how_much_was_needed(fake):
    fake.failures["cuMemAllocFromPoolAsync"] = OUT_OF_MEMORY
    with pytest.raises(OutOfMemoryError, match=r"5,242,880 bytes \(5\.0 MiB\).*3\.0 MiB free"):
        memory.Allocation(CUDA, 5 << 20)


def test_a_capture_frees_only_what_it_allocated(fake):
    older = memory.Allocation(CUDA, 8, stream=5)
    with graphs.capture(CUDA, 5):
        scratch = memory.Allocation(CUDA, 8, stream=5)
        older.free()
        scratch.free()
        assert fake.called("cuMemFreeAsync") == [(scratch.address, 5)]
    later = memory.Allocation(CUDA, 8)
    assert fake.called("cuMemFreeAsync")[1:] == [(older.address, 5)]
    later.free()


def test_a_failed_capture_ends_and_cannot_be_replayed(fake):
    with pytest.raises(ArgumentError, match="cannot be captured"), graphs.capture(CUDA, 5) as graph:
        memory.upload(CUDA, 256, np.zeros(3), stream=5)
    assert not streams.is_capturing(CUDA, 5)
    with pytest.raises(ArgumentError, match="ended without an error"):
        graph.replay()


def test_streams_and_graphs_are_destroyed_when_dropped(fake):
    stream = streams.Stream(CUDA)
    with graphs.capture(CUDA, stream.handle) as graph:
        assert streams.is_capturing(CUDA, stream.handle)
    graph.replay()
    del stream, graph
    ((executable, handle),) = fake.called("cuGraphLaunch")
    assert (fake.called("cuGraphExecDestroy"), fake.called("cuStreamDestroy")) == (
        [(executable,)],
        [(handle,)],
    )
