"""Block-scaled products, and a result tile that takes the place of dead stages."""

import ml_dtypes
import numpy as np
import pytest

import gemmsmith as gs
import gemmsmith.language as T
from support.cubins import assert_clean_build
from support.tile_kernels import assert_equal, integers, product, run

pytestmark = pytest.mark.targets("sm_100a")
E4M3, E5M2 = T.float8_e4m3fn, T.float8_e5m2


def scaled(m, n, granularity, blocks=1, slip=None):
    """K is 128, in two halves. Each block has `m` rows."""

    @T.prim_func
    def kernel(
        A: T.Tensor((blocks * m, 128), E4M3),
        B: T.Tensor((n, 128), E5M2),
        Scales: T.Tensor(blocks * m + 256, T.uint32),
        C: T.Tensor((blocks * m, n), T.float32),
    ):
        with T.ClusterKernel(blocks, cluster_dims=blocks) as block:
            a, b = T.alloc_shared((m, 128), E4M3), T.alloc_shared((n // blocks, 128), E5M2)
            words, done = T.alloc_shared(m + 256, T.uint32), T.alloc_barrier(1)
            sums, held = T.alloc_tmem((m, n), T.float32), T.alloc_tmem((128, 16), T.uint32)
            T.copy(A[block * m, 0], a)
            T.copy(B[block * n // blocks, 0], b)
            T.copy(Scales[block * m], words[:m])
            T.copy(Scales[blocks * m], words[m:])
            T.tcgen05_sf_warp_transpose(words)
            T.cluster_sync()
            T.tcgen05_cp_warpx4(words[:m], held, use_2cta=blocks == 2)
            if slip != "no copy":
                T.tcgen05_cp_warpx4(words[m:], held, 8, use_2cta=blocks == 2)
            if slip == "early write":
                T.clear(words)
            for half in T.serial(2):
                T.tcgen05_gemm_blockscaled(
                    *(a[:, half * 64 : half * 64 + 64], b[:, half * 64 : half * 64 + 64], sums),
                    *(held[:, :8], held[:, 8 : 12 if slip == "few columns" else 16], False, True, half == 0),
                    k_start=half * (8 if slip == "odd start" else 64),
                    sf_a_granularity_k=granularity[0],
                    sf_b_granularity_k=granularity[1],
                    use_2cta=blocks == 2,
                )
            T.tcgen05_mma_arrive(done, arrive_2cta=blocks == 2)
            T.mbarrier_wait_parity(done, 0)
            T.copy(sums, C[block * m, 0])

    return kernel


def operands(m, n):
    codes = np.random.default_rng(1).integers(125, 130, (m + 256, 4), np.uint8)
    return integers((m, 128), E4M3), integers((n, 128), E5M2, seed=2), codes


@pytest.mark.parametrize(
    ("m", "n", "granularity", "blocks"),
    [(128, 24, (32, 64), 1), (256, 160, (128, 32), 1), (128, 256, (32, 32), 2)],
)
def test_each_row_and_column_takes_its_own_scales(machine, m, n, granularity, blocks):
    a, b, codes = operands(blocks * m, n)
    factors = codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    left = a.astype(np.float64) * factors[: len(a), np.arange(128) // granularity[0]]
    right = b.astype(np.float64) * factors[len(a) : len(a) + n, np.arange(128) // granularity[1]]
    kernel = scaled(m, n, granularity, blocks)
    assert_equal(run(machine, kernel, a, b, codes.view(np.uint32).ravel()), left @ right.T)


@pytest.mark.parametrize(
    ("slip", "error", "message"),
    [
        ("no copy", gs.SimulationError, "uninitialised read.*`held`"),
        ("early write", gs.RaceError, "(?s)race on `words`.*T.tcgen05_mma_arrive"),
        ("few columns", gs.CompileError, "too few columns for 160 scales"),
        ("odd start", gs.CompileError, "`k_start` is not known to be a multiple of 32"),
    ],
)
def test_slips_are_reported(machine, slip, error, message):
    if not machine.simulated:
        pytest.skip("a GPU reports no hazard")
    a, b, codes = operands(128, 160)
    with pytest.raises(error, match=message):
        run(machine, scaled(128, 160, (32, 32), slip=slip), a, b, codes.view(np.uint32).ravel())


def four_stages(k, style):
    """The stages take 192 KB, and the result 64 KB."""

    @T.prim_func
    def kernel(
        A: T.Tensor((128, k), T.float16), B: T.Tensor((256, k), T.float16), C: T.Tensor((128, 256), T.float16)
    ):
        with T.Kernel(1, threads=256 if style == "role" else 128):
            leading = () if style == "pipelined" else (4,)
            a, b = (
                T.alloc_shared((*leading, 128, 64), T.float16),
                T.alloc_shared((*leading, 256, 64), T.float16),
            )
            sums, c = T.alloc_tmem((128, 256), T.float32), T.alloc_shared((128, 256), T.float16)
            full, empty, done = T.alloc_barrier([32] * 4), T.alloc_barrier([1] * 4), T.alloc_barrier(1)
            warp = T.get_warp_idx()

            @T.macro
            def store():
                if style in ("all", "role"):
                    T.mbarrier_wait_parity(done, 0)
                T.copy(sums, c)
                T.copy(c, C)

            if style == "pipelined":
                for step in T.Pipelined(k // 64, num_stages=4):
                    T.copy(A[0, step * 64], a)
                    T.copy(B[0, step * 64], b)
                    T.gemm(a, b, sums, transpose_B=True, clear_accum=step == 0)
            elif warp == 0:
                for step in T.serial(k // 64):
                    T.mbarrier_wait_parity(empty[step % 4], 1 - step // 4 % 2)
                    T.tma_copy(A[0, step * 64], a[step % 4], barrier=full[step % 4])
                    T.tma_copy(B[0, step * 64], b[step % 4], barrier=full[step % 4])
                    T.mbarrier_arrive(full[step % 4])
            elif warp == 1:
                for step in T.serial(k // 64):
                    T.mbarrier_wait_parity(full[step % 4], step // 4 % 2)
                    stage = step % 4
                    T.tcgen05_gemm(
                        a[stage], b[stage], sums, False, True, clear_accum=step == 0, mbar=empty[stage]
                    )
                T.tcgen05_mma_arrive(done)
            elif style == "role" and warp >= 4:
                store()
            if style != "role":
                store()

    return kernel


@pytest.mark.parametrize("style", ["pipelined", "all", "role"])
def test_a_result_takes_the_place_of_dead_stages(machine, style):
    a, b = integers((128, 320), "float16"), integers((256, 320), "float16", seed=1)
    assert_equal(run(machine, four_stages(320, style), a, b), product(a, b.T))


def test_stages_stay_alive_without_a_wait():
    with pytest.raises(gs.CompileError, match="bytes of shared memory"):
        gs.compile(four_stages(320, "no wait"), target="sm_100a")


def test_a_pairs_scaled_product_builds():
    assert_clean_build(gs.compile(scaled(128, 128, (32, 32), 2), target="sm_100a").lowered())
