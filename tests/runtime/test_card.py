"""Choosing a card's target and loading kernels on it, against a driver that only records."""

import dataclasses
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gemmsmith.core.errors import ArgumentError, CompileError, UnavailableError
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import graphs, nvrtc
from gemmsmith.runtime.gpu import gpu_for, lowered_to, setting
from support import fake_driver
from support.handwritten import Skeleton, axpy, cluster_exchange
from support.handwritten_gemm import hopper_gemm

CUDA = Device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "shared_limit", "target", "architecture"),
    [
        (80, 166912, "sm_80", "sm_80"),
        (86, 101376, "sm_86", "sm_86"),
        (87, 166912, "sm_80", "sm_87"),
        (89, 101376, "sm_89", "sm_89"),
        (90, 232448, "sm_90a", "sm_90a"),
        (100, 232448, "sm_100a", "sm_100a"),
        (103, 232448, "sm_120", "sm_103"),
        (110, 232448, "sm_120", "sm_110"),
        (121, 101376, "sm_120", "sm_121"),
    ],
)
def test_each_card_gets_the_best_target_it_can_run(capability, shared_limit, target, architecture):
    with fake_driver.installed(capability=capability, shared_limit=shared_limit) as fake:
        gpu = gpu_for(CUDA)
        gpu.load("axpy", lambda: axpy(target))
        assert (gpu.name, gpu.target.name) == ("Fake H100", target)
        assert f"-arch {architecture} ".encode() in fake.cubins[0]


def test_an_old_card_has_no_target_but_loads_the_kernels_whose_instructions_it_has():
    with fake_driver.installed(capability=75) as fake:
        gpu = gpu_for(CUDA)
        with pytest.raises(UnavailableError, match=r"8\.0 or newer, and this one has 7\.5"):
            _ = gpu.target
        gpu.load("axpy", lambda: axpy("sm_80"))
        assert b"-arch sm_75 " in fake.cubins[0]


def test_a_driver_older_than_nvrtc_is_explained():
    older = 1000 * (nvrtc.version()[0] - 1)
    with fake_driver.installed(version=older), pytest.raises(UnavailableError, match=r"gemmsmith\[cuda12\]"):
        gpu_for(CUDA).load("axpy", axpy)


def test_lowering_changes_the_target_but_not_the_architecture(fake):
    with lowered_to("sm_80"):
        lowered = gpu_for(CUDA)
        assert setting() is not None
        assert gpu_for(CPU) is None
    assert (lowered.target.name, gpu_for(CUDA).target.name, setting()) == ("sm_80", "sm_90a", None)
    lowered.load("axpy", axpy)
    assert b"-arch sm_90a " in fake.cubins[0]
    with lowered_to("sm_100a"), pytest.raises(ArgumentError, match="lacks the instructions of sm_100a"):
        gpu_for(CUDA)


def test_kernels_that_cannot_run_are_refused_before_loading(fake):
    gpu, gemm = gpu_for(CUDA), hopper_gemm()
    greedy = dataclasses.replace(gemm.signature, claimed_registers=128 * (40 + 2 * 240))
    with pytest.raises(ArgumentError, match=r"compiled for sm_100a.*compile it for sm_90a"):
        gpu.load(None, lambda: axpy("sm_100a"))
    with pytest.raises(CompileError, match="needs 233024 bytes of shared memory"):
        gpu.load(None, lambda: Skeleton().kernel([], shared_bytes=232000))
    with pytest.raises(CompileError, match=r"claim 66560 registers.*168 each"):
        gpu.load(None, lambda: dataclasses.replace(gemm, signature=greedy))
    assert not fake.cubins


def test_occupancy_and_the_opt_in_for_shared_memory(fake):
    gpu = gpu_for(CUDA)
    assert gpu.load(None, cluster_exchange).resident_blocks() == 4 * 2
    assert gpu.load("axpy", axpy).resident_blocks() == 3 * 10
    ((_, config),) = fake.called("cuOccupancyMaxActiveClusters")
    assert (config.gridDimX, config.blockDimX, config.sharedMemBytes) == (2, 32, 101_152)
    assert [int(part) for part in fake.called("cuFuncSetAttribute")[0][1:]] == [8, 101_152]


def test_a_first_load_is_legal_during_a_capture(fake, empty_cache):
    with graphs.capture(CUDA, 77):
        gpu_for(CUDA).load("axpy", axpy)
    assert (len(fake.cubins), fake.thread.capture_mode) == (1, 0)


def test_threads_that_want_one_kernel_share_its_build(fake, empty_cache):
    gpu, builds, together = gpu_for(CUDA), [], threading.Barrier(8)

    def load(_):
        together.wait()
        return gpu.load("axpy", lambda: builds.append(1) or axpy())

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(load, range(8)))) == 1
    assert len(builds) == 1


AFTER_A_FORK = """
import os, numpy as np, pytest, gemmsmith as gs

host = np.ones((64, 64), np.float16)
a, out = (gs.array(host, device="cuda") for _ in range(2))
calls = [{"impl": impl, "out": given} for impl in ("tile", "cublas") for given in (None, out)]
for options in calls * 3:
    gs.matmul(a, a, **options)
if os.fork() == 0:
    for options in calls:
        with pytest.raises(gs.UnavailableError, match="forked"):
            gs.matmul(a, a, **options)
    assert (gs.matmul(host, host) == 64).all()
    raise SystemExit
assert os.wait()[1] == 0
assert (gs.matmul(a, a).numpy() == 64).all()
"""


@pytest.mark.gpu
def test_a_forked_child_is_refused_the_card_and_does_not_harm_its_parent():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", AFTER_A_FORK], env=environment, check=True, timeout=120)
