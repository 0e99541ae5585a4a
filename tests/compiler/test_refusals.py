"""A kernel that cannot be compiled gets its own line, the cause and a remedy."""

import functools

import pytest

import gemmsmith as gs
import gemmsmith.language as T
from gemmsmith.compiler import driver


def refusal(body, target="sm_90a", threads=128):
    @T.prim_func
    def kernel(x: T.Tensor((64, 64), "float32", alignment=16)):
        with T.Kernel(1, threads=threads):
            body(x)

    with pytest.raises(gs.CompileError) as caught:
        gs.compile(kernel, target=target).get_kernel_source()
    assert caught.value.remedy and f"--> {__file__}:" in str(caught.value)
    return caught.value.message


def tiles(dtype="float16", total="float32", m=64):
    return T.alloc_shared((m, 64), dtype), T.alloc_shared((64, 64), dtype), T.alloc_fragment((m, 64), total)


@T.macro
def sums_in_parallel(x):
    total = T.alloc_fragment((64,), "float32")
    for i, j in T.Parallel(64, 64):
        total[i] += x[i, j]


@T.macro
def multiplies_where_data_says(x):
    if x[0, T.get_thread_binding() % 64] > 0:
        T.gemm(*tiles())


@T.macro
def copies_in_odd_threads(x):
    if T.get_thread_binding() % 2 == 1:
        T.copy(x, T.alloc_shared((64, 64), "float32"))


@T.macro
def meets_in_part_of_a_warp(x):
    if T.get_thread_binding() < 48:
        T.sync_threads()


@T.macro
def moves_one_warps_registers(x):
    if T.get_thread_binding() < 32:
        T.set_max_nreg(40, False)


@T.macro
def transposes_sums_in_flight(x):
    a, b, total = tiles()
    T.wgmma_gemm(a, b, total)
    T.wait_wgmma(0)
    for i, j in T.Parallel(64, 64):
        x[i, j] = total[i, j] + total[j, i]


@T.macro
def runs_off_a_fragment(x):
    held = T.alloc_fragment((64,), "float32")
    T.clear(held)
    for i in T.Parallel(64):
        x[0, i] = held[i + 1]


@T.macro
def unrolls_without_end(x):
    held = T.alloc_fragment((200, 200, 2), "float32")
    for i in T.serial(200):
        for j in T.serial(200):
            for k in T.serial(2):
                T.fill(held[i, j, k : k + 1], 1)


@T.macro
def unrolls_a_million_steps(x):
    for i in T.unroll(1 << 20):
        x[0, 0] += i


def multiplies_rows_that_the_thread_picks(x):
    a, b, total = tiles(m=128)
    first = T.get_thread_binding() // 64 * 64
    T.gemm(a[first : first + 64, :], b, total[0:64, :])


@T.macro
def loops_as_far_as_the_thread_says(x):
    for i in T.Parallel(T.get_thread_binding()):
        x[0, i] = 1


@T.macro
def reads_a_view_where_threads_have_parted(x):
    shared, thread = T.alloc_shared((128,), "float32"), T.get_thread_binding()
    if x[0, thread % 64] > 0:
        shared[thread] = 1
        x[1, 0] = T.reshape(shared, (2, 64))[0, 0]


def nests_deeply(x):
    T.fill(x, functools.reduce(lambda total, n: total * x[0, 0] + n, range(300), 1.0))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (sums_in_parallel, "updates the same element of `total`"),
        (multiplies_where_data_says, "may differ between threads 0 to 127"),
        (copies_in_odd_threads, "64 scattered threads"),
        (meets_in_part_of_a_warp, "not whole warps"),
        (moves_one_warps_registers, "whole warpgroups"),
        (transposes_sums_in_flight, "that other threads hold"),
        (runs_off_a_fragment, "reaches outside `held`"),
        (unrolls_without_end, "unroll"),
        (unrolls_a_million_steps, "unroll"),
        (multiplies_rows_that_the_thread_picks, "differs between them"),
        (loops_as_far_as_the_thread_says, "differs between them"),
        (lambda x: T.gemm(x[:4, :4], x[:4, :4], T.alloc_local((4, 4), "float32")), "local buffer"),
        (reads_a_view_where_threads_have_parted, "cannot meet at a barrier"),
        (nests_deeply, "too deep"),
        (lambda x: T.gemm(*tiles("int8")), "cannot be summed"),
        (lambda x: T.gemm(*tiles("float64")), "cannot be summed"),
        (lambda x: T.wgmma_gemm(*tiles(m=32)), "not a multiple of 64x8"),
        (lambda x: T.wgmma_gemm(*tiles("float32")), "K must be the last axis"),
        (lambda x: T.atomic_add(T.alloc_shared((4,), "int8")[0], 1), "no atomic operations on int8"),
        (lambda x: T.atomic_max(T.alloc_shared((4,), "float8_e5m2")[0], 1), "no atomic operations on float8"),
        (lambda x: T.clear(T.alloc_fragment((4096, 4096), "float32")), "registers"),
        (lambda x: T.clear(T.alloc_local((1 << 20,), "float32")), "registers"),
        (lambda x: T.clear(T.alloc_shared((4096, 4096), "float32")), "bytes of shared memory"),
        (lambda x: T.tma_copy(T.alloc_shared((8, 3), "float32"), x[0, 0]), "16-byte"),
    ],
)
def test_mistakes(body, words):
    assert words in refusal(body)


def test_a_chain_too_deep_to_specialise_for_its_arrays():
    @T.prim_func
    def kernel(x: T.Tensor(4, "float32")):
        with T.Kernel(1, threads=1):
            x[1] = functools.reduce(lambda total, n: total * x[2] + n, range(450), x[0])

    with pytest.raises(gs.CompileError, match="too deep"):
        gs.compile(kernel, target="sm_90a").get_kernel_source()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: T.wgmma_gemm(*tiles()), "needs sm_90a"),
        (lambda x: T.wait_wgmma(0), "needs sm_90a"),
        (lambda x: T.tma_copy(T.alloc_shared((64, 64), "float32"), x), "has no TMA"),
        (lambda x: T.mbarrier_expect_tx(T.alloc_barrier(1), 16), "cannot count bytes"),
        (lambda x: T.clear(T.alloc_tmem((128, 32), "float32")), "need sm_100a"),
        (lambda x: T.tcgen05_before_thread_sync(), "need sm_100a"),
    ],
)
def test_what_ampere_lacks(body, words):
    assert words in refusal(body, "sm_80")


def test_a_fault_in_a_pass_is_reported_as_ours(monkeypatch):
    monkeypatch.setattr(driver, "desugar", lambda program: {}[program.name])
    assert refusal(T.clear).startswith(driver.INTERNAL_ERROR)
