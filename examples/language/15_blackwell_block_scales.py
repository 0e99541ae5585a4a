"""A GEMM of MXFP8 operands for Blackwell, whose tensor cores apply the scales themselves.

Each 32 elements of a row share a power of two, stored as a biased exponent in a byte. So a step of 128 needs
one word of four scales for each row. The words go through shared memory to tensor memory. Three roles form a
chain: one loads a stage, one puts its words in the order that tensor memory takes, and one multiplies.
"""

import harness
import ml_dtypes
import numpy as np

import gemmsmith as gs
import gemmsmith.language as T

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 128
STAGES = 4


@gs.jit
def matmul(A, A_scales, B, B_scales, C):
    M, N, K = T.const("M, N, K")
    steps = T.ceildiv(K, BLOCK_K)
    A: T.Tensor((M, K), T.float8_e4m3fn)
    A_scales: T.Tensor((steps, M), T.uint32)
    B: T.Tensor((N, K), T.float8_e4m3fn)
    B_scales: T.Tensor((steps, N), T.uint32)
    C: T.Tensor((M, N), T.bfloat16)

    with T.Kernel(T.ceildiv(N, BLOCK_N), T.ceildiv(M, BLOCK_M)) as (column, row):
        a = T.alloc_shared((STAGES, BLOCK_M, BLOCK_K), T.float8_e4m3fn)
        b = T.alloc_shared((STAGES, BLOCK_N, BLOCK_K), T.float8_e4m3fn)
        words = T.alloc_shared((STAGES, BLOCK_M + BLOCK_N), T.uint32)
        c = T.alloc_shared((BLOCK_M, BLOCK_N), T.bfloat16)
        sums = T.alloc_tmem((BLOCK_M, BLOCK_N), T.float32)
        # A column takes the words of 32 rows.
        scales, split = T.alloc_tmem((128, (BLOCK_M + BLOCK_N) // 32), T.uint32), BLOCK_M // 32
        full, ordered, empty = (T.alloc_barrier([count] * STAGES) for count in (32, 32, 1))
        summed = T.alloc_barrier(1)
        warp, top, left = T.get_warp_idx(), row * BLOCK_M, column * BLOCK_N

        if warp == 0:
            for k in T.serial(steps):
                stage = k % STAGES
                T.mbarrier_wait_parity(empty[stage], 1 - k // STAGES % 2)
                T.tma_copy(A[top, k * BLOCK_K], a[stage], barrier=full[stage])
                T.tma_copy(B[left, k * BLOCK_K], b[stage], barrier=full[stage])
                T.tma_copy(A_scales[k, top], words[stage, :BLOCK_M], barrier=full[stage])
                T.tma_copy(B_scales[k, left], words[stage, BLOCK_M:], barrier=full[stage])
                T.mbarrier_arrive(full[stage])
        elif warp == 1:
            for k in T.serial(steps):
                T.mbarrier_wait_parity(full[k % STAGES], k // STAGES % 2)
                T.tcgen05_sf_warp_transpose(words[k % STAGES])
                T.fence_proxy_async()
                T.mbarrier_arrive(ordered[k % STAGES])
        elif warp == 2:
            for k in T.serial(steps):
                stage = k % STAGES
                T.mbarrier_wait_parity(ordered[stage], k // STAGES % 2)
                T.tcgen05_cp_warpx4(words[stage], scales)
                T.tcgen05_gemm_blockscaled(
                    *(a[stage], b[stage], sums, scales[:, :split], scales[:, split:]),
                    transpose_B=True,
                    clear_accum=k == 0,
                    mbar=empty[stage],
                    k_start=0,
                    sf_a_granularity_k=32,
                    sf_b_granularity_k=32,
                )
            T.tcgen05_mma_arrive(summed)

        # After this wait the stages are dead, and `c` takes their place.
        T.mbarrier_wait_parity(summed, 0)
        T.copy(sums, c)
        T.copy(c, C[top, left])


def operand(rows, depth):
    """Elements and scales as the kernel takes them, and the values that they stand for."""
    elements = harness.normal(rows, depth).astype(ml_dtypes.float8_e4m3fn)
    exponents = harness.random.integers(-3, 4, (rows, depth // 32))
    words = (exponents + 127).astype(np.uint8).view(np.uint32).T.copy()
    return elements, words, harness.exact(elements) * 2.0 ** exponents.repeat(32, axis=1)


def demo(put):
    (*a, a_values), (*b, b_values) = operand(136, 640), operand(200, 640)
    c = put(harness.unwritten(136, 200))
    matmul(*map(put, a + b), c)
    return c, a_values @ b_values.T


if __name__ == "__main__":
    harness.run(demo, "sm_100a")
