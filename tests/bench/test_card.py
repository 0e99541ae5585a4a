"""The benchmark's way through the driver: on one that stands in for a card, and on a real card."""

import weakref
from functools import partial

import numpy as np
import pytest

from gemmsmith.arrays.storage import to_host
from gemmsmith.bench import isolation, machine, runner
from gemmsmith.bench.case import Case
from gemmsmith.bench.measure import measure
from gemmsmith.bench.problems import problem_of
from gemmsmith.bench.results import Goal
from gemmsmith.bench.rows.host_costs import PROBES
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.core import dtypes
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch import ranking
from gemmsmith.dispatch.tuning.progress import silent
from gemmsmith.runtime import memory
from gemmsmith.runtime.gpu import gpu_for
from gemmsmith.runtime.streams import Stream
from gemmsmith.runtime.timing import GraphClock
from support import working_driver

CARD = Device("cuda")
SMALL = Case(5, 6, 7, dtypes.float32, "tn", batch=2)
ILLEGAL_ADDRESS = 700


def contender(driver, stream, seconds, seen=None):
    def run(*arrays):
        a, b, out = (to_host(array.view._replace(device=CPU)) for array in arrays)
        np.matmul(a, b, out=out)
        driver.now += seconds
        if seen is not None:
            seen.append(arrays[0].view.address)

    return Contender(lambda *arrays: driver.submit(stream, partial(run, *arrays)))


@pytest.fixture
def driver():
    with working_driver.installed() as driver:
        yield driver


def test_times_are_the_cards_for_one_call_and_sets_rotate(driver):
    bench, seen = Workbench(CARD, rotated_bytes=3 * SMALL.nbytes), []
    field = {
        "fast": contender(driver, bench.stream, 5e-5, seen),
        "slow": contender(driver, bench.stream, 4e-3),
    }
    outcomes = bench.compare(SMALL, field, seconds=0.02)
    assert outcomes == {"fast": (pytest.approx(5e-5), None), "slow": (pytest.approx(4e-3), None)}
    replayed = seen[1:]
    assert len(set(replayed)) == 3
    assert replayed == replayed[:3] * (len(replayed) // 3)
    assert len(replayed) * 5e-5 >= 0.02
    # The fast contender's sets are repeated until its graph lasts a millisecond.
    assert [len(calls) for calls in driver.graphs.values()] == [3, 21, 3]


def test_large_operands_come_from_one_upload(driver):
    bench, case = Workbench(CARD, rotated_bytes=1), Case(2, 2500, 2000, dtypes.float32, "nt")
    assert bench.compare(case, {"x": contender(driver, bench.stream, 1)}, seconds=0)["x"].fault is None
    inputs = driver.blocks[0]
    on_card = range(inputs.ctypes.data, inputs.ctypes.data + inputs.size)
    copies = driver.called("cuMemcpyAsync")
    (uploaded,) = (size for to, source, size, _ in copies if to in on_card and source not in on_card)
    assert uploaded < inputs.size / 4


def test_scratch_is_allocated_once_outside_the_graph_and_freed_with_it(driver):
    stream, borrowed = Stream(CARD), []

    def call():
        pair = [memory.Allocation(CARD, 64, stream.handle) for _ in range(2)]
        borrowed.append({allocation.address for allocation in pair})

    stopwatch = GraphClock(stream).prepare([call] * 5)
    allocated = {block.ctypes.data for block in driver.blocks}
    assert len(allocated) == 2
    assert len(borrowed) > 5
    assert all(addresses == allocated for addresses in borrowed)
    assert driver.called("cuMemFreeAsync") == []
    del stopwatch
    assert {address for address, _ in driver.called("cuMemFreeAsync")} == allocated


def test_a_graph_keeps_alive_what_its_calls_work_on(driver):
    converted = np.zeros(1)
    reference = weakref.ref(converted)
    stopwatch = GraphClock(Stream(CARD)).prepare([partial(len, converted)])
    del converted
    assert reference() is not None
    del stopwatch
    assert reference() is None


def test_operands_are_ready_for_other_streams_and_from_them(driver):
    bench = Workbench(CARD, rotated_bytes=1)
    bench.allocate(dtypes.float32, 16).repeat(np.ones(4, np.float32))
    names = [name for name, *_ in driver.calls if name in ("cuMemcpyAsync", "cuStreamSynchronize")]
    assert names[-2:] == ["cuMemcpyAsync", "cuStreamSynchronize"] and names.count("cuMemcpyAsync") == 3
    waits = []
    watcher = Contender(lambda *_: waits.append(len(driver.called("cuCtxSynchronize"))), checked=False)
    bench.compare(SMALL, {"watcher": watcher}, seconds=0)
    assert waits[0] == 1


def test_work_on_another_stream_is_not_mistaken_for_speed(driver):
    bench = Workbench(CARD, rotated_bytes=1)
    outcomes = bench.compare(SMALL, {"astray": contender(driver, 0, 1e-4)}, seconds=0)
    assert outcomes == {"astray": (None, "60 of 60 elements were never written")}


def test_a_contender_that_raises_while_captured_spoils_no_other(driver):
    bench = Workbench(CARD, rotated_bytes=1)
    field = {
        "raises": Contender(lambda *_: 1 / (not driver.capturing)),
        "x": contender(driver, bench.stream, 1),
    }
    outcomes = bench.compare(SMALL, field, seconds=0)
    assert outcomes["raises"].fault.startswith("ZeroDivisionError")
    assert outcomes["x"] == (1, None)


def test_a_faulted_card_is_noticed(driver):
    assert isolation.damage_to(CARD) is None
    driver.failures["cuCtxSynchronize"] = ILLEGAL_ADDRESS
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in isolation.damage_to(CARD)


def test_compiling_ahead_passes_over_errors(driver, monkeypatch):
    asked = []
    monkeypatch.setattr(runner.workers, "fill_cache", lambda gpu, entries, progress: asked.extend(entries))
    rows = [Workload("test", SMALL, Goal(), impl) for impl in ("blas", "tile")]
    runner.compile_ahead(CARD, [*rows, Workload("host", "import", Goal())], gpu_for(CARD), silent)
    assert asked == [ranking.rank(problem_of(SMALL, CARD), gpu_for(CARD), "tile").ranked[0]]


def test_cards_are_described(driver):
    assert [row.name for row in machine.devices()] == ["cpu", "cuda:0", "cuda:1"]
    description = machine.describe(CARD)
    assert description["cuda:0"].startswith("Fake H100, 10 SMs, ")
    assert description["cuda:0"].endswith("sm_90a")
    assert description["driver"] == "CUDA 13.0"


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(256, 384, 512, layout="nt"), SMALL], ids=str)
def test_we_and_every_peer_pass_the_check_on_a_card(case):
    pytest.importorskip("torch")
    measured = measure(Workbench(CARD), Workload("test", case, Goal(), "tile", seconds=0))
    assert (measured.error, measured.notes, set(measured.peers)) == (None, [], {"cuBLAS", "PyTorch"})


@pytest.mark.gpu
@pytest.mark.parametrize(
    "probe", ["repeated call", "planned call", "repeated list call", "load from the disk cache"]
)
def test_host_costs_are_measured_on_a_card(probe):
    pytest.importorskip("torch")
    assert PROBES[probe](Workbench(CARD), Workload("host", probe, Goal(), seconds=0)).seconds > 0
