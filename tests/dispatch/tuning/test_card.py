"""The tuner's way through the driver: on one that stands in for a card, and on a real card."""

import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import gemmsmith as gs
from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core import dtypes
from gemmsmith.core.view import Device, View
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import store, workers
from gemmsmith.dispatch.tuning.progress import silent
from gemmsmith.planner.algorithm import Algorithm, offer
from gemmsmith.planner.steps import Kernel, Launch, Plan
from gemmsmith.runtime import cache, graphs, nvrtc
from gemmsmith.runtime.gpu import gpu_for
from gemmsmith.runtime.streams import Stream
from support import fake_driver, working_driver
from support.tuning import Entrant, Rig

CARD = Device("cuda")
ILLEGAL_ADDRESS = 700


def ones(*shape, dtype="float32"):
    return gs.array(np.ones(shape), dtype, "cuda")


@pytest.fixture
def driver():
    with working_driver.installed() as driver:
        yield driver


@pytest.fixture
def kernels(driver, monkeypatch):
    def on_card(family, entrants):
        rig = Rig(entrants, family=family).install(monkeypatch)

        def submit(stream, work):
            def timed():
                rig.now = 0
                work()
                driver.now += rig.now

            driver.submit(stream, timed)

        rig.submit = submit
        return rig

    on_card("cublas", {"vendor": Entrant(2, 3000)})
    return on_card("tile", {"model": Entrant(1, 4000), "fast": Entrant(3, 2000)})


def test_times_are_the_cards(kernels):
    scale = gs.array(np.float32(2), device="cuda")
    gs.tune(ones(5, 7), ones(7, 6), alpha=scale)
    (record,) = store.own()
    assert (record.name, record.microseconds) == ("fast", 2000)
    assert record.device == {"name": "Fake H100", "target": "sm_90a", "multiprocessors": 10}


def test_a_candidate_that_breaks_the_card_is_named(kernels, driver):
    kernels.entrants["fast"].spoil = lambda *_: driver.failures.update(cuStreamSynchronize=ILLEGAL_ADDRESS)
    with pytest.raises(gs.DeviceError, match="tile fast left the GPU unusable"):
        gs.tune(ones(5, 7), ones(7, 6))


def test_tuning_inside_a_capture_is_refused(kernels):
    a, stream = ones(4, 4), Stream(CARD)
    with graphs.capture(CARD, stream.handle), pytest.raises(gs.ArgumentError, match="tune before it"):
        gs.tune(a, a, stream=stream)


def test_workers_fill_the_cache_once_and_need_no_card(monkeypatch):
    monkeypatch.setattr(workers, "processors", lambda: 2)
    monkeypatch.setattr(workers, "_FEWEST_JOBS_EACH", 1)
    monkeypatch.setattr(nvrtc, "build", lambda *_: pytest.fail("the parent compiled a kernel"))
    with fake_driver.installed():
        gpu, ticks = gpu_for(CARD), []
        problems = [problem_of(Case(40, 50, 60, dtype), CARD) for dtype in (dtypes.int32, dtypes.int64)]
        entries = [families.restore("tile", problem, gpu, "plain", {"width": 1}) for problem in problems]
        (step,) = entries[0].plan.steps
        unbuildable = replace(step, operation=Launch(Kernel("simt", ()), {}, {}))
        broken = replace(entries[0], plan=Plan((unbuildable,)))
        workers.fill_cache(gpu, [*entries, *entries, broken], lambda *tick: ticks.append(tick))
        assert (len(cache.entries()), ticks[-1]) == (2, ("compiling", 3, 3))
        monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("nothing was missing"))
        workers.fill_cache(gpu, entries, silent)
        for candidate in entries:
            for kernel in candidate.plan.kernels():
                kernel.load(gpu)


def test_an_interrupt_ends_every_worker(monkeypatch):
    started, popen = [], subprocess.Popen

    def start(*arguments, **options):
        started.append(popen(*arguments, **options))
        return started[-1]

    monkeypatch.setattr(workers, "processors", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", start)
    monkeypatch.setattr(workers.pickle, "dump", mock.Mock(side_effect=KeyboardInterrupt))
    with fake_driver.installed(), pytest.raises(KeyboardInterrupt):
        gs.tune(*[gs.Array(View(1 << 20, (256, 256), (256, 1), dtypes.float16, CARD))] * 2, impl="tile")
    assert [worker.wait(5) for worker in started] == [-9, -9]


def test_candidates_that_share_their_first_kernel_are_all_compiled_ahead(monkeypatch):
    shares = []
    monkeypatch.setattr(workers, "processors", lambda: 2)
    monkeypatch.setattr(workers, "_run_workers", lambda given, progress: shares.extend(given))
    with fake_driver.installed():
        # Rows of odd length are copied first, by the same kernel whatever the tiles.
        gpu, problem = gpu_for(CARD), problem_of(Case(1023, 1025, 1021, layout="nt"), CARD)
        variants = families.variants("tile", problem, gpu)
        workers.fill_cache(gpu, variants, silent)
    assert sum(map(len, shares)) > len(variants) / 2


@pytest.mark.targets("sm_90a")
def test_a_kernel_that_skips_tiles_is_rejected(machine, monkeypatch, caplog):
    usual, side = families.algorithms, 16 if machine.simulated else 1024

    class Half(Algorithm):
        family, name = "tile", "half"

        def emit(self, plan, problem, knobs):
            half = replace(problem, m=problem.m // 2)
            plan.include(offer(usual("tile", half)[0], half, plan.gpu).plan, {}, "")

    def algorithms(family, problem):
        return [*usual(family, problem), *[Half()] * (family == "tile")]

    monkeypatch.setattr(families, "algorithms", algorithms)
    monkeypatch.setattr(families, "variants", lambda *_: [])
    a, c = (machine.put(np.ones((side, side), np.float16)) for _ in "ac")
    gs.tune(a, a, c, out=c)
    assert f"rejected tile half: element ({side // 2}, " in caplog.text
    assert caplog.text.count("rejected") == 1
    assert (machine.get(c) == 1).all()


@pytest.mark.gpu
def test_a_script_with_no_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy as np, gemmsmith as gs\nprint('started')\n"
        "a = gs.array(np.ones((512, 512)), 'bfloat16', 'cuda')\n"
        "print(gs.tune(a, a)(a, a).numpy().min())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert (done.stdout.split(), done.stderr) == (["started", "512"], "")
