"""Launches, loops, copies, views, reductions and atomics, checked by their results."""

import itertools

import numpy as np
import pytest

import gemmsmith.language as T
from support.tile_kernels import assert_equal, integers, poisoned, run

one_target = pytest.mark.targets("sm_90a")


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


@one_target
def test_indices_of_blocks_and_threads(machine):
    @T.prim_func
    def kernel(out: T.Tensor((2, 3, 2, 4, 8), "int32")):
        with T.Kernel(3, 2, threads=(8, 4, 2)) as (bx, by):
            x, y, z = T.get_thread_bindings()
            block = T.get_block_binding(1) * T.get_block_extent(0) + T.get_block_binding()
            out[by, bx, z, y, x] = ((block * 2 + z) * T.get_thread_extent(1) + y) * 8 + x

    assert_equal(run(machine, kernel), counting(2, 3, 2, 4, 8))


@one_target
@pytest.mark.parametrize("order", ["row", "column"])
def test_swizzled_blocks_cover_the_grid_once(machine, order):
    @T.prim_func
    def kernel(visits: T.Tensor((5, 3), "int32")):
        with T.Kernel(3, 5, threads=32) as (bx, by):
            T.use_swizzle(2, order)
            if T.shuffle_elect(0):
                T.atomic_add(visits[by, bx], 1)

    assert_equal(run(machine, kernel, np.zeros((5, 3), np.int32)), np.ones((5, 3)))


@one_target
@pytest.mark.parametrize(("domain", "group"), [((7,), 8), ((3, 8), 4), ((5, 7), 3), ((2, 3, 5), 2)])
def test_persistent_tiles_cover_the_domain_once(machine, domain, group):
    first = T.dynamic("first")

    @T.prim_func
    def kernel(visits: T.Tensor((first, *domain[1:]), "int32")):
        with T.Kernel(4, threads=32) as (block,):
            for tile in T.Persistent(visits.shape, 4, block, group):
                if T.shuffle_elect(32):
                    T.atomic_add(visits[tile], 1)

    assert_equal(run(machine, kernel, np.zeros(domain, np.int32)), np.ones(domain))


@one_target
def test_an_empty_persistent_domain_has_no_tiles(machine):
    @T.prim_func
    def kernel(out: T.Tensor(1, "int32")):
        with T.Kernel(1) as block:
            for row, _, _ in T.Persistent([2, 0, 4], 1, block):
                out[row] = 1

    assert_equal(run(machine, kernel, np.zeros(1, np.int32)), [0])


@one_target
def test_a_panel_may_be_far_wider_than_the_grid(machine):
    @T.prim_func
    def kernel(out: T.Tensor((2, 4), "int32")):
        with T.Kernel(4, 2, threads=1) as (bx, by):
            T.use_swizzle(1 << 30)
            out[by, bx] = 4 * by + bx

    assert_equal(run(machine, kernel), counting(2, 4))


@one_target
@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_a_role_may_be_picked_by_arithmetic_that_wraps(machine, dtype):
    @T.prim_func
    def kernel(out: T.Tensor(200, "int32")):
        with T.Kernel(1, threads=128):
            if T.get_thread_binding().astype(dtype) - 32 < 64:
                for i in T.Parallel(200):
                    out[i] = i

    assert_equal(run(machine, kernel), counting(200))


@one_target
def test_a_copy_within_a_local_buffer_reads_before_it_writes(machine):
    @T.prim_func
    def kernel(x: T.Tensor(4), out: T.Tensor(4)):
        with T.Kernel(1, threads=1):
            mine = T.alloc_local(4, "float32")
            T.copy(x, mine)
            T.copy(mine[0:3], mine[1:4])
            T.copy(mine, out)

    assert_equal(run(machine, kernel, counting(4)), [0, 0, 1, 2])


@one_target
def test_loops_of_one_thread_over_local_buffers(machine):
    @T.prim_func
    def kernel(x: T.Tensor((32, 2, 4), "float32"), out: T.Tensor((32, 2, 4), "float16")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            mine, result = T.alloc_local((2, 4), "float32"), T.alloc_local((2, 4), "float32")
            T.copy(x[t, :, :], mine)
            T.fill(result, 1)
            for i, j in T.grid(2, 4):
                result[i, j] += mine[1 - i, j]
            for i in T.unroll(2):
                for j in T.vectorized(1, 3):
                    result[i, j] *= 2
            T.copy(result, out[t, 0, 0])

    x = counting(32, 2, 4)
    assert_equal(run(machine, kernel, x), (x[:, ::-1] + 1) * [1, 2, 2, 1])


@one_target
def test_parallel_loops_nest_and_take_run_time_extents(machine):
    @T.prim_func
    def kernel(rows: T.int32, out: T.Tensor((12, 20), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(rows):
                first = 20 * i
                for j in T.Parallel(20):
                    out[i, j] = first + j

    expected = poisoned((12, 20), "int32")
    expected[:9] = counting(9, 20)
    assert_equal(run(machine, kernel, 9), expected)


def test_copies_convert_pad_with_zeros_and_drop_what_is_outside(machine):
    @T.prim_func
    def kernel(x: T.Tensor((20, 24), "float16"), out: T.Tensor((40, 40), "float32")):
        with T.Kernel(1):
            staged, held = T.alloc_shared((32, 32), "float16"), T.alloc_fragment((32, 32), "float32")
            T.copy(x[-2, 0], staged)
            T.copy(staged, held)
            T.copy(held, out[16:48, 0:32])
            if T.shuffle_elect(0):
                T.copy(x[20, 3], out[0, 0])
                out[0, 40] = 1

    x, expected = counting(20, 24, dtype=np.float16), poisoned((40, 40), "float32")
    expected[0, 0] = expected[16:, :32] = 0
    expected[18:38, :24] = x
    assert_equal(run(machine, kernel, x), expected)


def test_slices_have_run_time_origins_and_skip_axes(machine):
    @T.prim_func
    def kernel(x: T.Tensor((2, 32, 3, 16), "float16"), out: T.Tensor((2, 32, 16), "float16")):
        with T.Kernel(2, threads=64) as batch:
            stages = T.alloc_shared((2, 16, 16), "float16")
            for step in T.serial(2):
                start, stop = step * 16, (step + 1) * 16
                T.copy(x[batch, start:stop, 1, :], stages[1 - step])
            for step in T.serial(2):
                T.copy(stages[step, ...][:, 8:], out[batch, step * 16, 0])
                T.fill(out[batch][step * 16 : step * 16 + 16, 8:], step + 7)

    x = counting(2, 32, 3, 16, dtype=np.float16) % 1024
    left = np.roll(x[:, :, 1, 8:], 16, axis=1)
    right = np.broadcast_to(np.repeat([7, 8], 16)[:, None], left.shape)
    assert_equal(run(machine, kernel, x), np.concatenate([left, right], axis=2))


@one_target
def test_views_share_their_bytes(machine):
    @T.prim_func
    def kernel(x: T.Tensor((8, 32), "int16"), out: T.Tensor((32, 4), "int32")):
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared((16, 16), "int16")
            T.copy(T.reshape(x, (16, 16)), staged)
            T.copy(T.view(staged, dtype="int32"), T.view(out, (16, 8)))

    x = counting(8, 32, dtype=np.int16)
    assert_equal(run(machine, kernel, x), x.view(np.int32).reshape(32, 4))


REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "absmax": np.maximum}


@one_target
@pytest.mark.parametrize(
    ("name", "dim", "clear"), list(itertools.product(REDUCTIONS, (0, -1), (True, False)))
)
def test_reductions(machine, name, dim, clear):
    length = (32, 64)[dim + 1]

    @T.prim_func
    def kernel(x: T.Tensor((32, 64), "float32"), out: T.Tensor(length, "float32")):
        with T.Kernel(1):
            held, result = T.alloc_fragment((32, 64), "float32"), T.alloc_fragment(length, "float32")
            T.copy(x, held)
            T.copy(out, result)
            getattr(T, f"reduce_{name}")(held, result, dim=dim, clear=clear)
            T.copy(result, out)

    random = np.random.default_rng(0)
    x, before = (
        random.integers(-99, 99, (32, 64)).astype(np.float32),
        np.resize(np.float32([-200, 200]), length),
    )
    expected = REDUCTIONS[name].reduce(abs(x) if name == "absmax" else x, axis=dim)
    before = abs(before) if name == "absmax" else before
    assert_equal(run(machine, kernel, x, before), expected if clear else REDUCTIONS[name](expected, before))


@one_target
@pytest.mark.parametrize("name", ["add", "max", "min"])
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_atomics_on_tiles(machine, name, dtype):
    @T.prim_func
    def kernel(x: T.Tensor((3, 16, 16), dtype), out: T.Tensor((12, 16), dtype)):
        with T.Kernel(3, threads=64) as block:
            held = T.alloc_fragment((16, 16), dtype)
            T.copy(x[block], held)
            getattr(T, f"atomic_{name}")(out[0, 0], held)
            getattr(T, f"atomic_{name}")(out[2], 1)

    x, combine = integers((3, 16, 16), dtype), REDUCTIONS.get(name, np.add)
    expected = combine.reduce(x[:, :12], initial=0)
    expected[2] = combine(expected[2], 3 if name == "add" else 1)
    assert_equal(run(machine, kernel, x, np.zeros((12, 16), dtype)), expected)


@one_target
def test_atomics_give_each_thread_a_different_ticket(machine):
    @T.prim_func
    def kernel(counter: T.Tensor(1, "int32"), out: T.Tensor(128, "int32")):
        with T.Kernel(2, threads=64):
            ticket = T.atomic_add(counter, 1, return_prev=True)
            out[ticket] = ticket

    assert_equal(run(machine, kernel, np.zeros(1, np.int32)), np.arange(128))


@one_target
@pytest.mark.parametrize("orders", [("release", "acquire"), ("seq_cst", "seq_cst")])
def test_a_flag_hands_data_to_another_block(machine, orders):
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32"), scratch: T.Tensor(32, "int32"), out: T.Tensor(32, "int32")):
        with T.Kernel(2, threads=32) as block:
            t = T.get_thread_binding()
            if block == 0:
                scratch[t] = 3 * t
                T.threadfence()
                T.sync_threads()
                if t == 0:
                    T.atomic_store(flag[0], 1, memory_order=orders[0])
            else:
                while T.atomic_load(flag[0], memory_order=orders[1]) == 0:
                    pass
                out[t] = scratch[31 - t]

    assert_equal(run(machine, kernel, np.zeros(1, np.int32), np.zeros(32, np.int32)), 3 * np.arange(32)[::-1])


@one_target
def test_teams_each_work_on_their_own_tile(machine):
    @T.prim_func
    def kernel(x: T.Tensor((4, 8, 16), "float32"), out: T.Tensor((4, 8), "float32")):
        with T.Kernel(1, threads=256), T.ws(1), T.teams(32) as team:
            held, sums = T.alloc_fragment((8, 16), "float32"), T.alloc_fragment(8, "float32")
            T.copy(x[team], held)
            T.reduce_sum(held, sums)
            T.copy(sums, out[team])

    x = counting(4, 8, 16)
    assert_equal(run(machine, kernel, x), x.sum(-1))
