"""A kernel that passes a stated limit is refused, where it could otherwise run for hours."""

import runpy

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T


@gs.jit
def count(x, rounds: T.int64, blocks=1, leaves=False, per_lane=False):
    x: T.Tensor(32, T.int32)
    with T.Kernel(blocks, threads=32):
        lane = T.get_thread_binding()
        for i in T.serial(rounds + lane * per_lane):
            x[lane] += 1
            if leaves and i == 4:
                break


def test_the_simulator_refuses_a_huge_launch_or_loop_before_it_begins():
    x = np.zeros(32, np.int32)
    with gs.simulate("sm_90a"):
        with pytest.raises(gs.SimulationError, match="threads, and the simulator's limit is 16777216"):
            count(x, 1, blocks=1 << 20)
        with pytest.raises(gs.SimulationError, match="more than 200000 iterations"):
            count(x, 1 << 40)
        assert not x.any()
        count(x, 1 << 40, leaves=True)
    assert (x == 5).all()


@pytest.mark.parametrize("per_lane", [False, True])
def test_a_simulated_loop_may_reach_the_limit_but_not_pass_it(monkeypatch, per_lane):
    monkeypatch.setattr("gemmsmith.simulator.instructions.control.ITERATION_LIMIT", 50)
    x, most = np.zeros(32, np.int32), 50 - 31 * per_lane
    with gs.simulate("sm_90a"):
        count(x, most, per_lane=per_lane)
        assert x.max() == 50
        with pytest.raises(gs.SimulationError, match="more than 50 iterations"):
            count(x, most + 1, per_lane=per_lane)


def test_a_loop_that_python_unrolls_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("gemmsmith.language.tracing.builder.MOST_STATEMENTS", 100)
    with pytest.raises(gs.CompileError, match=r"(?s)more than 100 statements.*x\[0\] = number"):

        @T.prim_func
        def endless(x: T.Tensor(1, T.int32)):
            with T.Kernel(1):
                for number in iter(int, 1):
                    x[0] = number


def test_an_error_names_its_own_file_although_another_has_the_same_text(tmp_path):
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text("@T.prim_func\ndef f():\n    T.alloc_shared(4, 'float32')\n")
        with pytest.raises(gs.CompileError, match=f"{name}:3"):
            runpy.run_path(str(tmp_path / name), {"T": T})
