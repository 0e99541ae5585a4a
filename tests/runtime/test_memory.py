"""Our memory pool, and plain allocation where the driver has no pools."""

import gc

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.core.view import Device
from gemmsmith.runtime import driver, graphs, memory, streams
from support import fake_driver

CUDA = Device("cuda", 0)
GIB = 1 << 30


def test_the_pool_keeps_an_eighth_of_the_card_beyond_what_is_in_use(fake):
    def thresholds():
        return [int(value) for *_, value in fake.called("cuMemPoolSetAttribute")]

    for _ in range(20):
        memory.Allocation(CUDA, 32 << 20)
    assert thresholds() == [GIB]
    memory.Allocation(CUDA, 3 * GIB).free()
    assert thresholds() == [GIB, 4 * GIB, GIB]
    assert len(fake.called("cuMemPoolCreate")) == 1


def test_without_pools_memory_is_freed_once_its_stream_is_idle():
    with fake_driver.installed(pools=0) as fake:
        address = memory.Allocation(CUDA, 100, stream=5).address
        calls = [call for call in fake.calls if call[0].startswith(("cuMem", "cuStreamSync"))]
        assert calls == [("cuMemAlloc", 100), ("cuStreamSynchronize", 5), ("cuMemFree", address)]
        fake.failures["cuMemAlloc"] = fake_driver.OUT_OF_MEMORY
        with pytest.raises(gs.OutOfMemoryError, match="100 bytes"):
            memory.Allocation(CUDA, 100)


def test_without_pools_scratch_lives_as_long_as_its_graph():
    with fake_driver.installed(pools=0) as fake:
        with graphs.capture(CUDA, 5) as graph:
            address = memory.Allocation(CUDA, 8, stream=5).address
        graph.replay()
        assert not fake.called("cuMemFree")
        del graph
        assert fake.called("cuMemFree") == [(address,)]
        fake.capturing[6] = 1
        with pytest.raises(gs.UnavailableError, match=r"no memory pools.*gs\.capture"):
            memory.Allocation(CUDA, 8, stream=6)


def reserved():
    attribute = driver.bindings().CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT
    return int(driver.context(0).call("cuMemPoolGetAttribute", memory._pool(0).handle, attribute))


@pytest.mark.gpu
def test_a_synchronisation_takes_only_the_excess_from_the_pool():
    gc.collect()
    limit = int(driver.context(0).total_memory * memory.IDLE_SHARE)
    memory.Allocation(CUDA, 64 << 20).free()
    before = reserved()
    streams.synchronize(CUDA)
    assert reserved() >= 64 << 20
    memory.Allocation(CUDA, 2 * limit).free()
    streams.synchronize(CUDA)
    assert reserved() < before + 1.2 * limit


@pytest.mark.gpu
def test_products_and_graphs_work_on_plain_memory(monkeypatch):
    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(memory, "_pool", lambda ordinal: None)
        a = gs.array(np.ones((1024, 1024), np.float32), device="cuda")
        eager = gs.matmul(a, a).numpy()
        with gs.capture() as graph:
            result = gs.matmul(a, a)
        graph.replay()
        replayed = result.numpy()
        del a, graph, result
        gc.collect()
    assert (eager == 1024).all() and (replayed == 1024).all()
