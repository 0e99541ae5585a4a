"""Statements take effect one after another, however their accesses are spread over the threads."""

import numpy as np
import pytest

import gemmsmith.language as T
from support.tile_kernels import assert_equal, integers, product, run

pytestmark = pytest.mark.targets("sm_80")
THREADS = np.arange(128, dtype=np.int32)


def test_a_prefix_sum_waits_for_its_neighbours(machine):
    @T.prim_func
    def kernel(out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            sums, thread = T.alloc_shared((256,), "int32"), T.get_thread_binding()
            sums[thread] = 0
            sums[128 + thread] = 1
            for distance in (1, 2, 4, 8, 16, 32, 64):
                earlier = sums[128 + thread - distance]
                sums[128 + thread] += earlier
            out[thread] = sums[128 + thread]

    assert_equal(run(machine, kernel), THREADS + 1)


@pytest.mark.parametrize("team", [32, 128])
def test_a_neighbour_that_data_picks_is_waited_for(machine, team):
    @T.prim_func
    def kernel(places: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            shared = T.alloc_shared((129,), "int32")
            with T.teams(team):
                place = places[T.get_thread_binding()]
                shared[place] = place
                out[place] = shared[place + 1] if (place + 1) % team else 0

    assert_equal(run(machine, kernel, THREADS ^ 31), (THREADS + 1) * ((THREADS + 1) % team != 0))


def test_threads_that_have_parted_may_fill_places_of_their_own(machine):
    @T.prim_func
    def kernel(starts: T.Tensor(128, "int32"), out: T.Tensor(256, "int32")):
        with T.Kernel(1):
            shared, start = T.alloc_shared((256,), "int32"), starts[T.get_thread_binding()]
            T.clear(shared)
            if start >= 64:
                shared[start] = 1
                shared[start + 1] = 2
            T.copy(shared, out)

    assert_equal(run(machine, kernel, 2 * THREADS), [0] * 64 + [1, 2] * 96)


def test_a_variable_in_an_index_may_change_between_iterations(machine):
    @T.prim_func
    def kernel(trips: T.int32, out: T.Tensor(256, "int32")):
        with T.Kernel(1):
            shared, shift = T.alloc_shared((256,), "int32"), T.alloc_var("int32")
            T.clear(shared)
            for _ in range(trips):
                shared[shift + T.get_thread_binding()] = shift + 1
                shift += 40
            T.copy(shared, out)

    assert_equal(run(machine, kernel, 2), [1] * 40 + [41] * 128 + [0] * 88)


def test_a_later_tile_overwrites_an_earlier_one_in_global_memory(machine):
    @T.prim_func
    def kernel(x: T.Tensor((3, 32, 32), "float32"), trips: T.int32, out: T.Tensor((40, 32), "float32")):
        with T.Kernel(1):
            for step in range(trips):
                T.copy(x[step, :, :], out[4 * step, 0])

    x = integers((3, 32, 32))
    assert_equal(run(machine, kernel, x, 3), np.concatenate([x[0, :4], x[1, :4], x[2]]))


def test_an_atomic_that_returns_a_value_sees_the_tile_before_it(machine):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            sums = T.alloc_shared((128,), "int32")
            T.clear(sums)
            T.atomic_add(sums, x)
            for i in T.Parallel(128):
                out[i] = T.atomic_add(sums[127 - i], 1, return_prev=True)

    assert_equal(run(machine, kernel, THREADS), THREADS[::-1])


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_copy_may_overlap_itself(machine, allocate):
    @T.prim_func
    def kernel(x: T.Tensor((8, 128), "float32"), out: T.Tensor((8, 128), "float32")):
        with T.Kernel(1, threads=64):
            tile = allocate((8, 128), "float32")
            T.copy(x, tile)
            T.copy(tile[0:7, :], tile[1:8, :])
            T.copy(tile, out)

    x = integers((8, 128))
    assert_equal(run(machine, kernel, x), x[[0, *range(7)]])


def test_a_copy_may_overwrite_its_own_origin(machine):
    @T.prim_func
    def kernel(x: T.Tensor(1024, "float32"), out: T.Tensor(512, "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((512,), "int32")
            T.fill(tile, 4)
            T.copy(x[tile[0]], tile)
            T.copy(tile, out)

    x = integers((1024,))
    assert_equal(run(machine, kernel, x), x[4:516])


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize(("dtype", "m", "n", "threads"), [("float16", 64, 32, 128), ("float32", 4, 4, 1)])
def test_a_product_may_sum_into_its_own_operand(machine, dtype, m, n, threads):
    @T.prim_func
    def kernel(A: T.Tensor((m, n), dtype), B: T.Tensor((n, n), dtype), out: T.Tensor((m, n), "float32")):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_fragment((m, n), dtype), T.alloc_shared((n, n), dtype)
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, a)
            T.copy(a, out)

    a, b = integers((m, n), dtype), integers((n, n), dtype, seed=1)
    assert_equal(run(machine, kernel, a, b), product(a, b) + a)
