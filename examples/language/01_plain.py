"""The plain GEMM, C = A @ B.T: one block for each tile of C.

The compiler picks the tensor-core instruction, and makes the loads of the `T.Pipelined` loop run ahead:
through TMA and a producer warp on Hopper and later, through `cp.async` before.
"""

import harness

import gemmsmith as gs
import gemmsmith.language as T


@gs.jit
def matmul(A, B, C, block_m=128, block_n=256, block_k=32, stages=4, threads=256, panel=8):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.bfloat16)
    B: T.Tensor((N, K), T.bfloat16)
    C: T.Tensor((M, N), T.bfloat16)

    with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (column, row):
        a = T.alloc_shared((block_m, block_k), T.bfloat16)
        b = T.alloc_shared((block_n, block_k), T.bfloat16)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        T.use_swizzle(panel, enable=panel > 0)
        T.clear(total)
        for k in T.Pipelined(T.ceildiv(K, block_k), num_stages=stages):
            T.copy(A[row * block_m, k * block_k], a)
            T.copy(B[column * block_n, k * block_k], b)
            T.gemm(a, b, total, transpose_B=True)
        T.copy(total, C[row * block_m, column * block_n])


def demo(put):
    a, b = harness.normal(200, 328), harness.normal(264, 328)
    c = put(harness.unwritten(200, 264))
    matmul(put(a), put(b), c)
    return c, harness.exact(a) @ harness.exact(b).T


if __name__ == "__main__":
    harness.run(demo)
