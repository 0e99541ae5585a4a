"""`T.print` and `T.device_assert`."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import run

ODD = '100%s "quoted" \\n ??/ \x1b[0m é'


@T.prim_func
def printer(A: T.Tensor((2, 2), T.float16), B: T.Tensor(1, T.float64)):
    with T.Kernel(1, threads=64):
        thread, part = T.get_thread_binding(), T.alloc_fragment((2, 2), T.float16)
        own = T.alloc_local(1, T.uint64)
        T.copy(A, part)
        T.print(part)
        T.print(A[1], "row", warp_id=1)
        own[0] = 2**64 - 1
        if thread == 3:
            T.print(B[0], "third")
            T.print(own)
            T.print(thread < 9)
            T.print(msg=ODD)
        for i in T.Parallel(2):
            T.print(part[0, i] * -2)
        T.device_assert(B[0] > 0, ODD)


@pytest.mark.targets("sm_90a")
def test_what_is_printed(machine, capfd):
    run(machine, printer, np.array([[1, 2.5], [-0.1, np.inf]], np.float16), np.array([1 / 3]))
    ctypes.CDLL(None).fflush(None)
    lines = [line.removeprefix("block (0, 0, 0) thread ") for line in capfd.readouterr().out.splitlines()]
    said = {
        thread: [line.partition(": ")[2] for line in lines if line.startswith(f"{thread}:")]
        for thread in (0, 1, 3, 32)
    }
    assert said == {
        0: ["part[0, 0] = 1", "part[0, 1] = 2.5", "part[1, 0] = -0.0999755859", "part[1, 1] = inf", "-2"],
        1: ["-5"],
        3: [
            "third = 0.33333333333333331",
            "own[0] = 18446744073709551615",
            "1",
            ODD.replace("\x1b", "\\x1b"),
        ],
        32: ["row[0] = -0.0999755859", "row[1] = inf"],
    }
    assert len(lines) == sum(map(len, said.values()))


def test_printing_and_asserting_build():
    ptx = gs.compile(printer, target="sm_80").get_ptx()
    assert "vprintf" in ptx
    assert "__assertfail" in ptx


def test_a_failed_assertion_names_its_line_and_lanes():
    @T.prim_func
    def kernel(A: T.Tensor(64, T.int32)):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                T.device_assert(A[i] != 37, "bad entry")

    with gs.simulate("sm_80"):
        gs.compile(kernel)(np.zeros(64, np.int32))
        with pytest.raises(gs.SimulationError, match=r"(?s)failed in lane 5: bad entry \(in warp 1.*!= 37"):
            gs.compile(kernel)(np.arange(64, dtype=np.int32))


@pytest.mark.gpu
def test_a_failed_assertion_stops_a_gpu():
    """In a process of its own, since the context does not survive."""
    code = (
        "import numpy as np, gemmsmith as gs, runpy;"
        f"kernel = gs.compile(runpy.run_path({__file__!r})['printer']);"
        "a, b = gs.array(np.ones((2, 2), 'f2'), device='cuda'), gs.array(-np.ones(1), device='cuda');"
        "kernel(a, b); b.numpy()"
    )
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert ended.returncode
    assert "test_debugging.py" in ended.stderr
    assert '100%s "quoted"' in ended.stderr
