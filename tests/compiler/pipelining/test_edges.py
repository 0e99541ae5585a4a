"""A pipelined loop gives what the serial one does, also where TMA or a running product cannot serve it."""

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, integers, poisoned, product, run

pytestmark = pytest.mark.targets("sm_80", "sm_90a")


def test_a_variable_may_change_between_two_copies(machine):
    @T.prim_func
    def kernel(x: T.Tensor((64, 32), "float32"), out: T.Tensor((8, 32), "float32")):
        with T.Kernel(1):
            a, b = T.alloc_shared((8, 32), "float32"), T.alloc_shared((8, 32), "float32")
            total, row = T.alloc_fragment((8, 32), "float32"), T.alloc_var("int32")
            T.clear(total)
            for _ in T.Pipelined(4, num_stages=2):
                T.copy(x[row, 0], a)
                row += 8
                T.copy(x[row, 0], b)
                row += 8
                for i, j in T.Parallel(8, 32):
                    total[i, j] += 3 * a[i, j] + b[i, j]
            T.copy(total, out)

    x = integers((64, 32))
    even, odd = x.reshape(4, 2, 8, 32).sum(axis=0)
    assert_equal(run(machine, kernel, x), 3 * even + odd)


@pytest.mark.parametrize(("length", "stages"), [(1, 2), (260, 1)])
def test_a_tile_of_one_element_or_of_one_long_row(machine, length, stages):
    @T.prim_func
    def kernel(x: T.Tensor(3 * length, "float32"), out: T.Tensor(length, "float32")):
        with T.Kernel(1):
            tile, total = T.alloc_shared((length,), "float32"), T.alloc_fragment((length,), "float32")
            T.clear(total)
            for step in T.Pipelined(3, num_stages=stages):
                T.copy(x[step * length], tile)
                for i in T.Parallel(length):
                    total[i] += tile[i]
            T.copy(total, out)

    x = integers((3 * length,))
    assert_equal(run(machine, kernel, x), x.reshape(3, length).sum(axis=0))


@T.prim_func
def eight_rows(
    x: T.StridedTensor((32, 32), (None, 1), "float32"), first: T.int64, out: T.Tensor((8, 32), "float32")
):
    with T.Kernel(1):
        tile = T.alloc_shared((8, 32), "float32")
        for step in T.Pipelined(1, num_stages=2):
            T.copy(x[first + step, 0], tile)
            T.copy(tile, out)


def test_rows_may_run_backwards(machine):
    x, out = integers((32, 32))[::-1], machine.put(poisoned((8, 32), "float32"))
    gs.compile(eight_rows)(machine.put(x), 8, out)
    assert_equal(machine.get(out), x[8:16])


def test_an_origin_beyond_int32_reads_zeros(machine):
    x = integers((32, 32))
    for first in (1 << 32, -(1 << 32)):
        assert_equal(run(machine, eight_rows, x, first), np.zeros((8, 32)))
    assert_equal(run(machine, eight_rows, x, 5), x[5:13])


@pytest.mark.targets("sm_90a")
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_an_accumulator_that_cannot_stay_in_registers(machine, allocate):
    @T.prim_func
    def kernel(
        A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((64, 16), "float16"), T.alloc_shared((16, 64), "float16")
            c = allocate((64, 64), "float32")
            T.clear(c)
            for step in T.Pipelined(4, num_stages=3):
                T.copy(A[0, step * 16], a)
                T.copy(B[step * 16, 0], b)
                T.gemm(a, b, c)
            for i, j in T.Parallel(64, 64):
                C[i, j] = c[i, j] + c[j, i]

    a, b = integers((64, 64), "float16"), integers((64, 64), "float16", seed=1)
    assert_equal(run(machine, kernel, a, b), product(a, b) + product(a, b).T)
