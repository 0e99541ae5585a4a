"""`Kernel.report`, the PTX, and the warning for a fragment that has left its registers."""

import re

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import integers, plain_gemm


@pytest.fixture(scope="module")
def gemm():
    kernel = gs.compile(plain_gemm(64, 64, 64), out_idx=-1, target="sm_90a")
    return kernel, kernel.report()


def test_resources(gemm):
    kernel, report = gemm
    assert (report.threads, report.spill_bytes, report.instructions) == (160, 0, {})
    assert 32 < report.registers < 128
    assert 2 * 2 * 64 * 32 * 2 < report.shared_bytes < 20000
    assert report.resident_blocks == min(4 * (512 // (-(-report.registers // 8) * 8)) // 5, 12)
    assert report.occupancy == report.resident_blocks * 160 / 2048
    homes = {name: report.buffers[name].home for name in ("A", "a", "c")}
    assert homes == {"A": "global", "a": "shared", "c": "registers"}
    assert re.search(r"a +shared +float16 +\(2, 64, 32\) +bytes \d+ to \d+; 64-byte swizzle", str(report))
    assert "wgmma.mma_async.sync.aligned.m64n64k16" in kernel.get_ptx()


@pytest.mark.gpu
def test_the_driver_agrees_on_occupancy():
    kernel = gs.compile(plain_gemm(64, 64, 64), out_idx=-1)
    function = kernel.load([gs.array(integers((64, 64), "float16"), device="cuda")] * 2)
    assert function.resident_blocks() == kernel.report().resident_blocks * gs.carver.arch.driver.get_num_sms()


def test_layouts_are_those_of_the_ptx_manual(gemm, tmp_path):
    accumulator, stages = (gemm[1].buffers[name].layout for name in "ca")
    row, column = np.indices((64, 64))
    np.testing.assert_array_equal(accumulator.holders, row // 16 * 32 + row % 8 * 4 + column % 8 // 2)
    np.testing.assert_array_equal(accumulator.places, column // 8 * 4 + row % 16 // 8 * 2 + column % 2)
    assert str(accumulator[8:10, :3]).splitlines()[1:] == ["0:2 0:3 1:2", "4:2 4:3 5:2"]
    plain = (row * 64 + column * 2)[:, :32]
    np.testing.assert_array_equal(stages.places[1], 4096 + (plain ^ (plain >> 7 & 3) << 4))
    accumulator[:4, :8].draw(tmp_path / "c.svg")
    assert "12:0" in (tmp_path / "c.svg").read_text()


def test_a_simulated_run_is_counted_by_line():
    @T.prim_func
    def kernel(A: T.Tensor(32, T.float32)):
        with T.Kernel(3, threads=32) as block:
            tile, lane = T.alloc_shared(1024, T.float32), T.get_thread_binding()
            tile[lane * 32] = A[lane]
            T.device_assert(tile[0] + block >= 0)

    compiled = gs.compile(kernel)
    with gs.simulate("sm_80"):
        for _ in range(2):
            compiled(np.ones(32, np.float32))
    report = compiled.report()
    ((line, conflicts),) = report.bank_conflicts.items()
    assert (conflicts, report.instructions[line]) == (3 * 31, {"ld.global": 3, "st.shared": 3})
    assert re.search(rf"test_report.py:{line.line} +tile\[lane \* 32\] = A\[lane\] +93 ", str(report))


def test_a_fragment_that_moves_to_shared_memory_is_announced():
    @T.prim_func
    def kernel(A: T.Tensor(256, T.int32)):
        with T.Kernel(1):
            part = T.alloc_fragment(256, T.int32)
            T.copy(A, part)
            for i in T.Parallel(256):
                A[i] = part[A[i]]

    with pytest.warns(
        RuntimeWarning, match="`part` .* shared memory.* picks its elements at run time"
    ) as caught:
        compiled = gs.compile(kernel, target="sm_80")
    assert [(each.filename, each.lineno) for each in caught] == [(__file__, kernel.program.location.line + 4)]
    assert compiled.report().buffers["part"].home == "shared"
