"""A persistent GEMM for Blackwell, in which a pair of blocks shares each product.

Each block loads its own rows of A, and half of the tile of B. One warp loads, one warp of the first block
multiplies for both, and four warps store. Tensor memory holds two tiles of sums, so that one is stored while
the next is summed.
"""

import harness

import gemmsmith as gs
import gemmsmith.language as T

BLOCK_M, BLOCK_N, BLOCK_K = 128, 256, 64
STAGES = 4


@gs.jit
def matmul(A, B, C, pairs):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.bfloat16)
    B: T.Tensor((N, K), T.bfloat16)
    C: T.Tensor((M, N), T.bfloat16)
    tiles, steps = [T.ceildiv(M, 2 * BLOCK_M), T.ceildiv(N, BLOCK_N)], T.ceildiv(K, BLOCK_K)

    with T.ClusterKernel(2 * pairs, cluster_dims=2, threads=192) as block:
        a = T.alloc_shared((STAGES, BLOCK_M, BLOCK_K), T.bfloat16)
        b = T.alloc_shared((STAGES, BLOCK_N // 2, BLOCK_K), T.bfloat16)
        c = T.alloc_shared((BLOCK_M, BLOCK_N), T.bfloat16)
        sums = T.alloc_tmem((2, BLOCK_M, BLOCK_N), T.float32)
        # Both blocks arrive at the first block's `full` and `drained`. Products signal the others in both.
        full, empty = T.alloc_cluster_barrier([2] * STAGES), T.alloc_cluster_barrier([1] * STAGES)
        summed, drained = T.alloc_cluster_barrier([1, 1]), T.alloc_cluster_barrier([256, 256])
        used, turn = T.alloc_var(T.int32), T.alloc_var(T.int32)
        thread, rank = T.get_thread_binding(), T.block_rank_in_cluster()

        if thread == 128:
            for row, column in T.Persistent(tiles, pairs, block // 2):
                top, left = (2 * row + rank) * BLOCK_M, (2 * column + rank) * BLOCK_N // 2
                for k in T.serial(steps):
                    stage = used % STAGES
                    T.mbarrier_wait_parity(empty[stage], 1 - used // STAGES % 2)
                    T.tma_copy(A[top, k * BLOCK_K], a[stage], barrier=full[stage], use_2cta=True)
                    T.tma_copy(B[left, k * BLOCK_K], b[stage], barrier=full[stage], use_2cta=True)
                    T.mbarrier_arrive(full[stage], cta_id=0)
                    used += 1

        elif thread >= 160 and rank == 0:
            for _ in T.Persistent(tiles, pairs, block // 2):
                T.mbarrier_wait_parity(drained[turn % 2], 1 - turn // 2 % 2)
                for k in T.serial(steps):
                    stage = used % STAGES
                    T.mbarrier_wait_parity(full[stage], used // STAGES % 2)
                    operands = a[stage], b[stage], sums[turn % 2]
                    T.tcgen05_gemm(
                        *operands, transpose_B=True, clear_accum=k == 0, mbar=empty[stage], use_2cta=True
                    )
                    used += 1
                T.tcgen05_mma_arrive(summed[turn % 2], arrive_2cta=True)
                turn += 1

        with T.ws(0):
            for row, column in T.Persistent(tiles, pairs, block // 2):
                T.mbarrier_wait_parity(summed[turn % 2], turn // 2 % 2)
                T.copy(sums[turn % 2], c)
                T.mbarrier_arrive(drained[turn % 2], cta_id=0)
                T.copy(c, C[(2 * row + rank) * BLOCK_M, column * BLOCK_N])
                turn += 1

        # Neither block may leave while the other can still arrive at its barriers.
        T.cluster_sync()


def demo(put):
    a, b = harness.normal(200, 136), harness.normal(520, 136)
    c = put(harness.unwritten(200, 520))
    matmul(put(a), put(b), c, pairs=1)
    return c, harness.exact(a) @ harness.exact(b).T


if __name__ == "__main__":
    harness.run(demo, "sm_100a")
