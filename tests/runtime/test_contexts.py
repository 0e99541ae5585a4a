"""Work stays in the context, and on the device, that the caller made current."""

import gc
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import gemmsmith as gs
from gemmsmith.api.array import parse_device
from gemmsmith.backends.cublas import library
from gemmsmith.core import dtypes
from gemmsmith.core.view import Device, View
from gemmsmith.runtime import driver, graphs, memory, streams
from gemmsmith.tile_jit.interface import present_gpu
from support import fake_cublas
from support.fake_driver import context_of

CUDA = Device("cuda", 0)


def matrix(address=1 << 20):
    return gs.Array(View(address, (3, 3), (3, 1), dtypes.float32, CUDA))


def contexts_of(fake, *names):
    return {context for name, context in fake.current_at if name in names}


def test_a_plan_follows_the_caller_from_context_to_context(fake):
    plan = gs.plan(a := matrix(), a, impl="tile")
    expected = []
    for _ in range(2):
        # The second context has the handle of the first, which was destroyed with its modules.
        with fake.own_context() as own:
            plan(a, a), plan(a, a)
            assert fake.thread.contexts == [0, own]
        plan(a, a)
        with fake.own_context(ordinal=1):
            plan(a, a)
        expected += [own, own, context_of(0), context_of(0)]
    assert [launch.context for launch in fake.launches] == expected
    assert len(fake.cubins) == 3


def test_a_stream_of_another_context_takes_the_work_there(fake):
    stream, plan = streams.Stream(CUDA), gs.plan(a := matrix(), a, impl="tile")
    with fake.own_context():
        plan(a, a, stream=stream.handle)
        streams.order(CUDA, stream.handle, 0)
        streams.order(CUDA, 0, stream.handle)
    assert fake.launches[0].context == context_of(0)


def test_memory_streams_events_and_graphs_stay_in_the_callers_context(fake):
    with fake.own_context() as own:
        allocation, stream = memory.Allocation(CUDA, 8), streams.Stream(CUDA)
        memory.fill(CUDA, allocation.address, 0, 8)
        memory.copy(CUDA, allocation.address, 256, 8)
        streams.order(CUDA, 0, stream.handle)
        streams.synchronize(CUDA, 0)
        with graphs.capture(CUDA, stream.handle) as graph:
            pass
        graph.replay(0)
        del allocation, stream, graph
        used = {
            name
            for name, _ in fake.current_at
            if name.startswith(("cuMem", "cuStream", "cuEvent", "cuGraph"))
        }
        assert {"cuMemFreeAsync", "cuStreamDestroy", "cuEventDestroy", "cuGraphExecDestroy"} < used
        assert contexts_of(fake, *used) == {own}
        streams.synchronize(CUDA)
        assert contexts_of(fake, "cuCtxSynchronize") == {own, context_of(0)}


def test_what_outlives_its_context_never_touches_it(fake):
    with fake.own_context():
        kept = [memory.Allocation(CUDA, 8), streams.Stream(CUDA), streams.Event(CUDA)]
    kept.clear()
    gc.collect()
    assert not fake.called("use of a destroyed context")
    assert (len(fake.called("cuMemFreeAsync")), len(fake.called("cuStreamDestroy"))) == (1, 0)


def test_memory_that_another_thread_drops_is_freed_behind_its_work(fake):
    with fake.own_context() as own:
        thread = threading.Thread(target=[memory.Allocation(CUDA, 8)].clear)
        thread.start()
        thread.join()
        assert not fake.called("cuMemFreeAsync")
        later = memory.Allocation(CUDA, 8)
        assert contexts_of(fake, "cuMemFreeAsync") == {own}
        later.free()


def test_each_context_has_its_own_cublas_handles(fake):
    cublas, seen = fake_cublas.FakeCublas(), []
    lender = library.Lender(
        library.Session(library.declare(cublas), driver.context(0), fake.library.cuCtxGetCurrent)
    )

    def issue(handle, stream):
        seen.append((handle, fake.thread.contexts[-1]))

    for _ in range(2):
        with driver.context(0):
            lender.run(issue, 0)
            with fake.own_context() as own:
                lender.run(issue, 0), lender.run(issue, 0)
    assert [context for _, context in seen] == [context_of(0), own, own] * 2
    assert len(set(seen)) == len(cublas.handles) == 3


def test_cuda_means_the_current_device(fake, monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert parse_device("cuda") == CUDA
    with driver.context(1):
        assert [parse_device(name).ordinal for name in ("cuda", "cuda:0")] == [1, 0]
        assert gs.array([1.0], device="cuda").device == "cuda:1"
        assert present_gpu().device.ordinal == 1
        with gs.capture() as graph:
            pass
        assert fake.homes[graph.stream] == context_of(1)
    cuda = SimpleNamespace(is_initialized=lambda: True, current_device=lambda: 1)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    assert parse_device("cuda").ordinal == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["green", "plain"])
def test_products_wait_for_the_callers_work_on_a_card(kind):
    """In a process of its own, since a fault in a context would spoil every later test."""
    script = Path(__file__).with_name("in_a_context.py")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, script, kind], env=environment, check=True, timeout=200)
