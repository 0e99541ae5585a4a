"""What TileLang's programs take for granted: several kernels, layouts, hints, and small things."""

import inspect

import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.layout import make_swizzled_layout
from support.tile_kernels import assert_equal, integers, poisoned, product, run

pytestmark = pytest.mark.targets("sm_90a")


def column_sums():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n, 8, 32), T.float32), B: T.Tensor(32, T.float32)):
        partial = T.alloc_global((n, 32), T.float32)
        with T.Kernel(n, threads=64) as block:
            rows, total = T.alloc_fragment((8, 32), T.float32), T.alloc_fragment(32, T.float32)
            T.copy(A[block], rows)
            T.reduce_sum(rows, total, dim=0)
            T.copy(total, partial[block])
        with T.Kernel(1, threads=32) as block:
            total = T.alloc_var(T.float32)
            for row in range(n):
                total += partial[row, T.get_thread_binding()]
            B[T.get_thread_binding() + block] = total

    return kernel


def test_several_kernels_run_in_turn_and_share_a_workspace(machine):
    kernel = gs.compile(column_sums(), out_idx=-1)
    for seed, count in enumerate((3, 3, 5)):
        a = integers((count, 8, 32), seed=seed)
        assert_equal(machine.get(kernel(machine.put(a))), a.sum((0, 1)))
    kernel.get_profiler(n=2).assert_allclose(lambda a: a.sum((0, 1)))
    assert [launch.threads for launch in kernel.report().launches] == [64, 32]
    assert kernel.get_kernel_source().count("__global__") == 2


def test_the_direct_style_returns_its_results_and_not_its_workspace(machine):
    @gs.jit
    def reverse(x):
        n = T.const("n")
        x: T.Tensor(n * 4 + 1, T.int32)
        held = T.alloc_buffer(x.shape, T.int32)
        y = T.empty(x.shape, T.int32)
        for source, destination, step in ((x, held, -1), (held, y, 1)):
            with T.Kernel(1, threads=32):
                for i in T.parallel(4 * n + 1):
                    destination[i] = source[i if step > 0 else 4 * n - i]
        return y

    assert_equal(machine.get(reverse(machine.put(np.arange(9, dtype=np.int32)))), np.arange(9)[::-1])
    with pytest.raises(gs.ArgumentError, match=r"must be 4 \* n \+ 1, but is 10"):
        reverse(machine.put(np.arange(10, dtype=np.int32)))


def test_a_tile_does_not_outlive_its_kernel():
    def kernel(A: T.Tensor(32, T.float32)):
        with T.Kernel(1):
            tile = T.alloc_shared(32, T.float32)
            T.copy(A, tile)
        with T.Kernel(1):
            T.copy(tile, A)

    with pytest.raises(gs.CompileError, match="uses `tile`, which ends with the kernel before"):
        T.prim_func(kernel)


def test_a_dynamic_size_may_be_a_multiple(machine):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Buffer(n * 4, T.float32), B: T.Buffer((n,), T.float32)):
        with T.Kernel(1, threads=32):
            for i in T.thread_binding(32, thread="threadIdx.x"):
                B[i] = T.Tensor((n, 4), T.float32, A.data)[i, 2]

    doubled, a = gs.compile(kernel, out_idx=1), np.arange(20, dtype=np.float32)
    assert_equal(machine.get(doubled(machine.put(a))), a[2::4])
    with pytest.raises(gs.ArgumentError, match="must be 16, but is 19"):
        doubled(machine.put(a[:19]))


def last_of(row):
    return row[-1]


def test_only_an_index_that_is_written_as_negative_counts_from_the_end(machine):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((4, n), T.float32), B: T.Tensor((7, 4), T.float32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((2, 4), T.float32)
            T.copy(A[-1, -4], tile[-1])
            for i in T.Parallel(4):
                B[0, i], B[1, i], B[2, i] = A[i, -1], A[-2, i - 1], last_of(A[i])
                for j in (0,):
                    B[3, i] = A[i, j - 1]
                B[-3, i] = tile[-1, -2]
                B[-2, i] = 1
                B[-2, i] += A[
                    -4,
                    i,
                ]
                B[-1, i] = A[i, -6]

    a = np.arange(1, 21, dtype=np.float32).reshape(4, 5)
    expected = [a[:, -1], [0, *a[2, :3]], a[:, -1], [0] * 4, [a[3, 3]] * 4, a[0, :4] + 1, [0] * 4]
    assert_equal(run(machine, kernel, a), expected)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_one_element_can_be_filled(machine, allocate):
    @T.prim_func
    def kernel(B: T.Tensor(64, T.int32)):
        with T.Kernel(1, threads=64):
            tile = allocate(64, T.int32)
            T.fill(tile, 3)
            T.fill(tile[0], 0)
            T.copy(tile, B)

    assert_equal(run(machine, kernel), [0] + [3] * 63)


@pytest.mark.parametrize("loop", [T.serial, T.Parallel, T.unroll])
@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local, T.alloc_shared])
def test_a_loop_that_runs_off_a_tile_is_refused(loop, allocate):
    def kernel(guarded):
        @T.prim_func
        def kernel(A: T.Tensor(64, T.float32)):
            with T.Kernel(1):
                part = allocate(4, T.float32)
                T.clear(part)
                for i in loop(64):
                    j = i
                    if not guarded or i < 4:
                        A[i] = part[j]

        return kernel

    gs.compile(kernel(True), target="sm_80")
    with pytest.raises(gs.CompileError, match=r"outside `part`, whose shape is \(4,\).* from 0 to 63"):
        gs.compile(kernel(False), target="sm_80")


@pytest.mark.parametrize("rows", [16, T.dynamic("rows", multiple_of=8)])
def test_a_tensor_lies_as_its_layout_says(machine, rows):
    def blocked(tensor):
        return T.Layout(tensor.shape, lambda i, j: [i // 8, j // 8, j % 2, 4 * (i % 8) + j % 8 // 2])

    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 16), T.float32),
        B: T.Tensor((rows, 16), T.float32),
        C: T.Tensor((rows, 16), T.float32),
    ):
        with T.Kernel(1):
            tile = T.alloc_shared((24, 16), T.float32)
            T.annotate_layout({B: blocked(B), tile: make_swizzled_layout(tile), A: lambda i, j: (i, j)})
            T.copy(A[0, 0], tile)
            T.atomic_add(B[0, 0], tile)
        with T.Kernel(1):
            T.annotate_layout({B: blocked(B), C: lambda i, j: (j, i)})
            T.copy(B[0:24, :], C[0:24, :])

    a = np.arange(256, dtype=np.float32).reshape(16, 16)
    b, c = machine.put(np.zeros_like(a)), machine.put(poisoned(a.shape, "float32"))
    gs.compile(kernel)(machine.put(a), b, c)
    assert_equal(machine.get(b), a.reshape(2, 8, 2, 4, 2).transpose(0, 2, 4, 1, 3).reshape(16, 16))
    assert_equal(machine.get(c), a.T)


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda A, S: (T.clear(A), T.annotate_layout({A: lambda i, j: (j, i)})), "after its first use"),
        (lambda A, S: (T.annotate_layout({A: lambda i, j: (j, i)}), T.tma_copy(S, A)), "has a layout"),
        (lambda A, S: T.annotate_layout({A: lambda i, j: (i, j + 1)}), "as many bytes"),
        (lambda A, S: T.annotate_layout({A: T.Layout((4, 4), lambda i, j: (j, i))}), "is not one of"),
        (lambda A, S: T.copy(A, S, annotations={"cluster_mask": 3}), "more than a hint"),
        (lambda A, S: T.thread_binding(0, 64, "threadIdx.x"), "threadIdx.x has 128"),
        (lambda A, S: T.alloc_global(4, T.int32), "inside T.Kernel"),
        *[
            (lambda A, S, name=name: getattr(T, name), f"T.{name} is left out")
            for name in ("call_extern", "import_source", "access_ptr", "gemm_sp", "attr")
        ],
    ],
)
def test_what_cannot_be_honoured_is_refused(slip, message):
    def kernel(A: T.Tensor((8, 8), T.float32)):
        with T.Kernel(1):
            slip(A, T.alloc_shared((8, 8), T.float32))

    with pytest.raises(gs.CompileError, match=message):
        T.prim_func(kernel)


def test_hints_change_nothing():
    def kernel(hinted):
        hints = {"annotations": {"anything": 1}} if hinted else {}

        @T.prim_func
        def kernel(A: T.Tensor((64, 64), T.float16), B: T.Tensor((64, 64), T.float32)):
            with T.Kernel(1):
                a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
                for hint in (
                    (T.disable_warp_group_reg_alloc, T.annotate_producer_reg_dealloc) if hinted else ()
                ):
                    hint()
                T.clear(c, **hints)
                for _ in T.Pipelined(2, num_stages=2, **hints):
                    T.copy(A, a, **hints)
                    T.gemm(a, a, c, **hints)
                for i, j in T.Parallel(64, 64, **hints):
                    B[i, j] = c[i, j]

        return kernel

    keys = {
        key: True
        for key in gs.PassConfigKey
        if key.name.split("_", 2)[2] not in ("WARP_SPECIALIZED", "TMA_LOWER", "WGMMA")
    }
    hinted = gs.compile(kernel(True), None, "sm_90", keys, execution_backend="cython", compile_flags=["-O3"])
    assert hinted.get_kernel_source() == gs.compile(kernel(False), target="sm_90a").get_kernel_source()
    with pytest.raises(gs.ArgumentError, match="NVIDIA's GPUs only"):
        gs.compile(kernel(False), target="hip -mcpu=gfx950")


def test_an_author_may_take_over_the_barriers_between_single_threads():
    def kernel(synchronised):
        @T.prim_func
        def kernel(A: T.Tensor(64, T.float32)):
            with T.Kernel(1, threads=64):
                thread, tile = T.get_thread_binding(), T.alloc_shared(64, T.float32)
                tile[thread] = A[thread]
                if synchronised:
                    T.sync_threads()
                A[thread] = tile[63 - thread]

        return gs.compile(kernel, pass_configs={gs.PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: True})

    with gs.simulate("sm_80") as simulation:
        kernel(True)(a := np.arange(64, dtype=np.float32))
        assert (a[0], simulation.instructions["bar.sync"]) == (63, 2)
        with pytest.raises(gs.SimulationError, match="`tile`"):
            kernel(False)(a)


def test_a_counted_barrier_may_follow_a_test_of_the_block(machine):
    @T.prim_func
    def kernel(B: T.Tensor((2, 256), T.int32)):
        with T.Kernel(2, threads=256) as block:
            thread = T.get_thread_binding()
            B[block, thread] = 0
            if thread < 32 and block == 0:
                B[block, thread] = 1
            elif thread >= 128:
                T.sync_threads(3, 128)
                B[block, thread] = 2

    assert_equal(run(machine, kernel), [[1] * 32 + [0] * 96 + [2] * 128, [0] * 128 + [2] * 128])


@pytest.mark.parametrize("by_cp_async", [False, True])
def test_a_tile_that_another_role_fills_is_fenced_for_tensor_cores(machine, by_cp_async):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), T.float16), C: T.Tensor((64, 64), T.float32)):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), T.float16), T.alloc_fragment((64, 64), T.float32)
            full = T.alloc_barrier(128)
            with T.ws(1):
                (T.async_copy if by_cp_async else T.copy)(A, a)
                (T.cp_async_barrier_noinc if by_cp_async else T.mbarrier_arrive)(full)
            with T.ws(0):
                T.mbarrier_wait_parity(full, 0)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, C)

    a = integers((64, 64), "float16")
    assert_equal(run(machine, kernel, a), product(a, a))


@pytest.mark.parametrize(
    ("cluster", "mask", "source", "loads"),
    [
        (2, lambda rank: 0b11, lambda block: block // 2, 2),
        (4, lambda rank: 0b11 << rank // 2 * 2, lambda block: block // 2, 2),
        (4, lambda rank: 0b0110, lambda block: (block + 1) // 2, 3),
    ],
)
def test_a_multicast_that_all_its_blocks_run_is_issued_once(machine, cluster, mask, source, loads):
    @T.prim_func
    def kernel(A: T.Tensor((3, 8, 32), T.float32), B: T.Tensor((4, 8, 32), T.float32)):
        with T.ClusterKernel(4, cluster_dims=cluster, threads=32) as block:
            tile, full = T.alloc_shared((8, 32), T.float32), T.alloc_barrier(32)
            row = T.alloc_var(T.int32, source(block))
            T.tma_copy(A[row], tile, barrier=full, cluster_mask=mask(T.block_rank_in_cluster()))
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, B[block])

    a = integers((3, 8, 32))
    assert_equal(run(machine, kernel, a), a[source(np.arange(4))])
    assert not machine.simulated or machine.instructions["cp.async.bulk.tensor"] == loads


@pytest.mark.parametrize(("sender", "mask"), [(1, 0b11), (0, 0b110)])
def test_a_multicast_that_one_block_runs_is_its_own(machine, sender, mask):
    @T.prim_func
    def kernel(A: T.Tensor((8, 32), T.float32), B: T.Tensor((4, 8, 32), T.float32)):
        with T.ClusterKernel(4, cluster_dims=4, threads=32) as block:
            tile, full = T.alloc_shared((8, 32), T.float32), T.alloc_barrier(32)
            T.clear(B[block])
            if block == sender:
                T.tma_copy(A, tile, barrier=full, cluster_mask=mask, announce=False)
            if mask >> block & 1:
                T.mbarrier_arrive_expect_tx(full, 32)
                T.mbarrier_wait_parity(full, 0)
                T.copy(tile, B[block])

    a = integers((8, 32))
    assert_equal(run(machine, kernel, a), [a * (mask >> rank & 1) for rank in range(4)])


def test_a_store_can_be_awaited_to_its_end(machine):
    @T.prim_func
    def kernel(A: T.Tensor((8, 32), T.float32), B: T.Tensor((2, 8, 32), T.float32)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((8, 32), T.float32)
            T.copy(A, tile)
            T.tma_copy(tile, B[0])
            T.tma_store_wait(0, read=False)
            T.sync_threads()
            T.copy(B[0], B[1])

    a = integers((8, 32))
    assert_equal(run(machine, kernel, a), [a, a])


def test_a_tma_load_may_start_where_a_tensor_says(machine):
    @T.prim_func
    def kernel(A: T.Tensor(96, T.float32), Start: T.Tensor(1, T.int32), B: T.Tensor(32, T.float32)):
        with T.Kernel(1):
            a, full = T.alloc_shared(32, T.float32), T.alloc_barrier(128)
            first = Start[0]
            start = 2 * first
            T.tma_copy(A[start], a, barrier=full)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(a, B)

    a = integers(96, "float32")
    assert_equal(run(machine, kernel, a, np.int32([6])), a[12:44])
    if machine.simulated:
        with pytest.raises(gs.SimulationError, match="starts at element 14"):
            run(machine, kernel, a, np.int32([7]))


def test_a_guarded_loop_takes_part_of_a_fragment_from_its_registers(machine):
    @T.prim_func
    def kernel(A: T.Tensor((32, 16), T.float16), C: T.Tensor((2, 16, 32), T.float32)):
        with T.Kernel(1):
            a, c = T.alloc_shared((32, 16), T.float16), T.alloc_fragment((32, 32), T.float32)
            T.copy(A, a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullCol)
            for half in range(2):
                for i, j in T.Parallel(32, 32):
                    if i < 16:
                        C[half, i, j] = c[half * 16 + i, j]

    a = integers((32, 16), "float16")
    assert_equal(run(machine, kernel, a), product(a, a.T).reshape(2, 16, 32))
    compiled = gs.compile(kernel, target=machine.target)
    assert compiled.report().buffers["c"].home == "registers"
    assert compiled.get_profiler().func is compiled


def test_every_word_refuses_an_annotation_that_is_an_argument():
    words = [word for word in map(vars(T).get, T.__all__) if inspect.isfunction(word)]
    annotated = [word for word in words if "annotations" in inspect.signature(word).parameters]
    assert {T.cummax, T.async_copy, T.Parallel} < set(annotated)
    for word in annotated:
        parameters = inspect.signature(word).parameters.values()
        needed = {p.name: None for p in parameters if p.default is p.empty and p.kind != p.VAR_POSITIONAL}
        with pytest.raises(gs.CompileError, match="'nan_propagate' is more than a hint"):
            word(**needed, annotations={"nan_propagate": True})
