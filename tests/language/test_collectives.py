"""Scans, reducers, exchanges within a warp, and the other things that threads do together."""

import itertools

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.tile_kernels import assert_equal, each_thread, integers, poisoned, run

pytestmark = pytest.mark.targets("sm_90a")


@pytest.mark.parametrize(
    ("shape", "dim", "reverse", "allocate", "dtype"),
    [
        ((100,), 0, False, T.alloc_shared, "int32"),
        ((5, 33), -1, True, T.alloc_fragment, "float16"),
        ((12, 8), 0, True, T.alloc_shared, "float32"),
        ((1, 64), 1, False, T.alloc_fragment, "int8"),
    ],
)
def test_scans(machine, shape, dim, reverse, allocate, dtype):
    @T.prim_func
    def kernel(A: T.Tensor(shape, dtype), B: T.Tensor((2, *shape), dtype)):
        with T.Kernel(1, threads=64):
            sums, most = allocate(shape, dtype), allocate(shape, dtype)
            T.copy(A, sums)
            T.cummax(sums, most, dim, reverse)
            T.cumsum(sums, dim=dim, reverse=reverse)
            T.copy(sums, B[0])
            T.copy(most, B[1])

    a = integers(shape, dtype)
    flip = (lambda x: np.flip(x, dim)) if reverse else (lambda x: x)
    assert_equal(run(machine, kernel, a), [flip(f.accumulate(flip(a), dim)) for f in (np.add, np.maximum)])


def test_each_team_scans_its_own_tile(machine):
    @T.prim_func
    def kernel(A: T.Tensor((3, 40), T.int32), B: T.Tensor((3, 40), T.int32)):
        with T.Kernel(1, threads=96), T.teams(32) as team:
            T.cumsum(A[team], B[team])

    a = integers((3, 40), "int32")
    assert_equal(run(machine, kernel, a), a.cumsum(1))


def test_reducers_fold_every_iteration_once(machine):
    @T.prim_func
    def kernel(A: T.Tensor((3, 16, 24), T.float32), B: T.Tensor((3, 24), T.float32)):
        with T.Kernel(1, threads=128):
            rows, top = (
                T.alloc_reducer(16, T.float32, replication="all"),
                T.alloc_reducer(24, T.float32, "max"),
            )
            total, result = T.alloc_reducer(1, T.float32), T.alloc_fragment(24, T.float32)
            T.clear(rows)
            T.reducer_init(top)
            T.reducer_init(total, 7)
            for k in T.serial(3):
                for i, j in T.Parallel(16, 24):
                    rows[i] += A[k, i, j] * 2
                    if i > 13:
                        T.reducer_update(top[j], A[k, i, j] - j)
                    total[0] -= A[k, i, j]
            T.finalize_reducer(rows)
            T.finalize_reducer(top, result)
            T.finalize_reducer(total)
            T.clear(B)
            T.copy(rows, B[0, :16])
            T.copy(result, B[1])
            T.copy(total, B[2, :1])

    a, expected = integers((3, 16, 24)), np.zeros((3, 24))
    expected[0, :16], expected[2, 0] = 2 * a.sum((0, 2)), 7 - a.sum()
    expected[1] = a[:, 14:].max((0, 1)) - np.arange(24)
    assert_equal(run(machine, kernel, a), expected)


@T.macro
def rectified(x):
    value = T.alloc_var(x.dtype, x)
    if value < 0:
        value = 0
    return value


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_a_reducer_may_be_read_before_its_update(machine, dtype):
    @T.prim_func
    def kernel(A: T.Tensor((4, 64), dtype), B: T.Tensor((4,), dtype)):
        with T.Kernel(1, threads=64):
            rows = T.alloc_reducer(4, dtype)
            T.reducer_init(rows, 3)
            for i, j in T.Parallel(4, 64):
                rows[i] += rectified(A[i, j])
                T.reducer_update(rows[i], rectified(-A[i, j]))
                total = rows[i] + j
                rows[i] = total
            T.copy(rows, B)

    a = integers((4, 64), dtype)
    assert_equal(run(machine, kernel, a), 3 + (abs(a) + np.arange(64)).sum(1))


@pytest.mark.parametrize(
    "update",
    [
        lambda r, x: r * x,
        lambda r, x: x - r,
        lambda r, x: r + r * x,
        T.max,
        lambda r, x: r * rectified(x),
        lambda r, x: rectified(r) + x,
    ],
)
def test_a_reducer_takes_only_its_own_operator(update):
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), T.float32)):
        with T.Kernel(1):
            rows = T.alloc_reducer(8, T.float32)
            T.clear(rows)
            for i, j in T.Parallel(8, 8):
                rows[i] = update(rows[i], A[i, j])
            T.copy(rows, A[0])

    with pytest.raises(gs.CompileError, match="cannot update the reducer `rows`"):
        gs.compile(kernel, target="sm_80")


@pytest.mark.parametrize("place", [lambda i, j: i + j, lambda i, j: (8 * i + j) // 5, lambda i, j: i ^ j])
def test_a_reducer_is_not_updated_at_a_computed_index(place):
    @T.prim_func
    def kernel(A: T.Tensor((8, 16), T.float32)):
        with T.Kernel(1):
            sums = T.alloc_reducer(16, T.float32)
            T.clear(sums)
            for i, j in T.Parallel(8, 8):
                sums[place(i, j)] += A[i, j]
            T.copy(sums, A[0])

    with pytest.raises(gs.CompileError, match="cannot update the reducer `sums`"):
        gs.compile(kernel, target="sm_80")


@pytest.mark.parametrize(("kind", "dim"), [("sum", 0), ("max", 1), ("min", -1), ("absmax", 0)])
def test_each_thread_reduces_its_local_buffer(machine, kind, dim):
    @T.prim_func
    def kernel(A: T.Tensor((32, 3, 3), T.int32), B: T.Tensor((32, 3), T.int32)):
        with T.Kernel(1, threads=32):
            own, folded = T.alloc_local((3, 3), T.int32), T.alloc_local(3, T.int32)
            T.copy(A[T.get_thread_binding()], own)
            T.fill(folded, 1)
            getattr(T, f"reduce_{kind}")(own, folded, dim=dim, clear=False)
            T.copy(folded, B[T.get_thread_binding()])

    a = integers((32, 3, 3), "int32")
    fold = {"sum": np.add, "min": np.minimum}.get(kind, np.maximum)
    expected = fold.reduce(abs(a) if kind == "absmax" else a, 1 + dim % 2, initial=1)
    assert_equal(run(machine, kernel, a), expected)


LANE = np.arange(64)
SOURCES = {
    "sync": (lambda x: T.shfl_sync(x, 11, width=8), LANE // 8 * 8 + 3),
    "xor": (lambda x: T.shfl_xor(x, 5), LANE ^ 5),
    "xor across runs": (lambda x: T.shfl_xor(x, 8, width=8), np.minimum(LANE ^ 8, LANE)),
    "up": (lambda x: T.shfl_up(x, 3, width=16), np.where(LANE % 16 >= 3, LANE - 3, LANE)),
    "down": (lambda x: T.shfl_down(x, 3), np.where(LANE % 32 < 29, LANE + 3, LANE)),
    "older": (
        lambda x: T.tvm_warp_shuffle(0xFFFFFFFF, x, T.get_lane_idx() + 1, 32, 32),
        LANE // 32 * 32 + (LANE + 1) % 32,
    ),
}


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(SOURCES, itertools.cycle(["float64", "int8", "float16", "int32"])))
)
def test_shuffles(machine, name, dtype):
    shuffle, sources = SOURCES[name]
    values = ((LANE - 20) * (1 + 2.0**-40)).astype(dtype)
    assert_equal(each_thread(machine, shuffle, dtype, values), values[sources])


def test_votes_and_reductions_within_a_warp(machine):
    @T.prim_func
    def kernel(A: T.Tensor(64, T.int32), B: T.Tensor((8, 64), T.int64)):
        with T.Kernel(1, threads=64):
            thread, tile = T.get_thread_binding(), T.alloc_shared((2, 32), T.int32)
            x = A[thread]
            B[0, thread], B[1, thread], B[2, thread] = (
                T.any_sync(x > 60),
                T.all_sync(x < 40),
                T.ballot(x % 3 == 0),
            )
            B[3, thread], B[4, thread], B[5, thread] = (
                T.warp_reduce_sum(x),
                T.warp_reduce_max(x),
                T.warp_reduce_min(x),
            )
            B[6, thread] = 0
            if T.get_lane_idx() < 8:
                B[6, thread] = T.shfl_xor(x, 1, mask=0xFF) + T.ballot_sync(True, 0xFF)
            tile[T.get_warp_idx(), T.get_lane_idx()] = x
            T.sync_warp()
            B[7, thread] = tile[T.get_warp_idx(), 31 - T.get_lane_idx()]

    x = LANE.reshape(2, 32)
    by_warp = [
        (x > 60).any(1),
        (x < 40).all(1),
        ((x % 3 == 0) << np.arange(32)).sum(1),
        x.sum(1),
        x.max(1),
        x.min(1),
    ]
    expected = [*np.repeat(by_warp, 32, 1), np.where(LANE % 32 < 8, (LANE ^ 1) + 255, 0), LANE ^ 31]
    assert_equal(run(machine, kernel, LANE.astype(np.int32)), expected)


def test_a_vote_may_decide_whether_a_warp_runs_a_tile_operation(machine):
    @T.prim_func
    def kernel(A: T.Tensor(64, T.int32), B: T.Tensor((2, 48), T.int32)):
        with T.Kernel(1, threads=64), T.teams(32) as warp:
            T.clear(B[warp])
            if T.any_sync(A[T.get_thread_binding()] == 40):
                T.fill(B[warp], T.shfl_sync(A[T.get_thread_binding()], 2))

    assert_equal(run(machine, kernel, LANE.astype(np.int32)), [[0] * 48, [34] * 48])


def test_a_shuffle_needs_the_lanes_of_its_mask():
    @T.prim_func
    def kernel(A: T.Tensor(32, T.int32)):
        with T.Kernel(1, threads=32):
            if (lane := T.get_lane_idx()) < 16:
                A[lane] = T.shfl_xor(A[lane], 1)

    with pytest.raises(gs.CompileError, match="every lane of the mask 0xffffffff"):
        gs.compile(kernel, target="sm_80")


def test_dp4a(machine):
    @T.prim_func
    def kernel(A: T.Tensor((32, 8), T.int8), B: T.Tensor(32, T.int32)):
        with T.Kernel(1, threads=32):
            own, total = T.alloc_local(8, T.int8), T.alloc_local(1, T.int32)
            T.copy(A[T.get_thread_binding()], own)
            total[0] = -5
            T.dp4a(own[0], own[4], total[0])
            T.dp4a(own, A[0, 2], total)
            B[T.get_thread_binding()] = total[0]

    a = np.random.default_rng(0).integers(-128, 128, (32, 8))
    assert_equal(run(machine, kernel, a.astype(np.int8)), (a[:, :4] * (a[:, 4:] + a[0, 2:6])).sum(1) - 5)
    assert "dp4a.s32.s32" in gs.compile(kernel, target="sm_80").get_ptx()


@pytest.mark.targets("sm_80", "sm_90a")
@pytest.mark.parametrize(
    ("dtype", "instruction"), [("float32", "v4.f32"), ("float16", "v2.f16x2"), ("bfloat16", "v2.bf16x2")]
)
def test_atomic_sums_go_as_vectors(machine, dtype, instruction):
    @T.prim_func
    def kernel(A: T.Tensor((32, 8), dtype), B: T.Tensor((5, 8), dtype)):
        with T.Kernel(2, threads=32):
            thread = T.get_thread_binding()
            T.atomic_addx4(B[thread % 6, 4], A[thread, 0])
            T.atomic_addx2(B[0, 1], A[thread, 2:4])
            T.atomic_add(B[0, 0], A)

    a, expected = integers((32, 8), dtype), np.zeros((6, 8))
    np.add.at(expected[:, 4:], np.arange(32) % 6, a[:, :4].astype(float))
    expected[0, 1:3] += a[:, 2:4].astype(float).sum(0)
    assert_equal(run(machine, kernel, a, np.zeros_like(a[:5])), 2 * (expected[:5] + a[:5].astype(float)))
    assert instruction in gs.compile(kernel, target="sm_90a").get_kernel_source()


@pytest.mark.parametrize(
    ("taps", "stride", "dilation", "pad", "channels"), [(3, 1, 1, 1, 8), (2, 2, 3, 2, 5)]
)
def test_im2col(machine, taps, stride, dilation, pad, channels):
    image = integers((2, 7, 6, channels), "float16") + 3
    padded = np.pad(image, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (dilation * (taps - 1) + 1,) * 2, (1, 2))
    matrix = np.moveaxis(windows[:, ::stride, ::stride, :, ::dilation, ::dilation], 3, -1).reshape(
        -1, taps * taps * channels
    )
    expected = np.pad(matrix, [(0, -size % 32) for size in matrix.shape])

    @T.prim_func
    def kernel(A: T.Tensor(image.shape, T.float16), B: T.Tensor(expected.shape, T.float16)):
        with T.Kernel(*(size // 32 for size in expected.shape), threads=64) as (row, column):
            patches = T.alloc_shared((32, 32), T.float16)
            T.im2col(A, patches, row, column, taps, stride, dilation, pad)
            T.copy(patches, B[row * 32, column * 32])

    assert_equal(run(machine, kernel, image), expected)


@pytest.mark.parametrize(("column_major", "swizzle", "cluster"), [(True, 1, 1), (True, 2, 2), (False, 3, 1)])
def test_a_scheduler_deals_every_tile_once_and_in_order(machine, column_major, swizzle, cluster):
    rows, columns, workers = -(-5 // cluster), 7, 4 // cluster

    @T.prim_func
    def kernel(B: T.Tensor((rows, columns, 2), T.int32)):
        with T.Kernel(4, threads=32) as block:
            tiles = T.PersistentTileScheduler(5, columns, None, swizzle, column_major, cluster)
            tiles.init(block // cluster)
            while tiles.valid():
                if block % cluster == 0:
                    B[tiles.m_idx, tiles.n_idx, 0] = tiles.linear_idx
                    B[tiles.m_idx, tiles.n_idx, 1] = tiles.current_iter
                tiles.next_tile()

    def key(tile):
        fast, slow = tile if column_major else tile[::-1]
        return slow // swizzle, fast, slow

    expected = np.zeros((rows, columns, 2))
    for number, tile in enumerate(sorted(np.ndindex(rows, columns), key=key)):
        expected[tile] = number, number // workers
    assert_equal(run(machine, kernel), expected)


def rotate(blocks, synchronised=True):
    @T.prim_func
    def kernel(A: T.Tensor((blocks, 64), T.float32), B: T.Tensor((blocks, 64), T.float32)):
        with T.Kernel(blocks // 2, 2, threads=64) as (x, y):
            block = 2 * x + y
            for _ in T.serial(2):
                T.copy(A[(block + 1) % blocks], B[block])
                if synchronised:
                    T.sync_grid()
                T.copy(B[(block + 1) % blocks], A[block])
                T.sync_grid()

    return kernel


def test_sync_grid_orders_the_blocks(machine):
    a = np.arange(256, dtype=np.float32).reshape(4, 64)
    assert_equal(run(machine, rotate(4), a), np.roll(a, -3, 0))


def test_sync_grid_needs_all_blocks_at_once_and_is_missed():
    with gs.simulate("sm_80"):
        with pytest.raises(gs.SimulationError, match="all of its 6 blocks, but only 4"):
            gs.compile(rotate(6))(integers((6, 64)), poisoned((6, 64), "float32"))
        with pytest.raises(gs.RaceError):
            gs.compile(rotate(4, False))(integers((4, 64)), poisoned((4, 64), "float32"))
