"""A GEMM with 4-bit weights, which become bfloat16 only in the registers that the tensor cores read.

A weight is `(code - 8) * scale`, with a scale for each 128 of a row. Only the first operand of a product can
come from registers, so the kernel computes W @ X.T and transposes the result. That also suits a few rows of
X.
"""

import harness
import numpy as np

import gemmsmith as gs
import gemmsmith.language as T

GROUP = 128
# The bit at which each of a word's eight codes starts. Neighbours are 16 apart, so one mask takes out a pair.
PLACES = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.uint32)


def decode_pair(word, pair):
    # A code in the last bits of 128.0, which is 0x4300, makes 128 + code. No conversion is needed.
    both = T.lop3(word >> 4 * pair, 0x000F000F, 0x43004300, 0xF0 & 0xCC | 0xAA)
    return T.reinterpret(both, T.bfloat16x2) - 136


@gs.jit
def matmul(X, Codes, Scales, Y, block_m=16, block_n=64, stages=4):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.bfloat16)
    Codes: T.Tensor((N, K // 8), T.uint32)
    Scales: T.Tensor((K // GROUP, N), T.bfloat16)
    Y: T.Tensor((M, N), T.bfloat16)
    assert K % GROUP == 0

    with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m)) as (column, row):
        x = T.alloc_shared((block_m, GROUP), T.bfloat16)
        codes = T.alloc_shared((block_n, GROUP // 8), T.uint32)
        scales = T.alloc_shared(block_n, T.bfloat16)
        weights = T.alloc_fragment((block_n, GROUP), T.bfloat16)
        part, total = (T.alloc_fragment((block_n, block_m), T.float32) for _ in range(2))
        T.clear(total)
        for k in T.Pipelined(K // GROUP, num_stages=stages):
            T.copy(X[row * block_m, k * GROUP], x)
            T.copy(Codes[column * block_n, k * GROUP // 8], codes)
            T.copy(Scales[k, column * block_n], scales)
            for i, j in T.Parallel(block_n, GROUP):
                weights[i, j] = T.extract(decode_pair(codes[i, j // 8], j % 8 // 2), j)
            T.gemm(weights, x, part, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
            # Scaling the sums takes fewer multiplications than scaling the weights, and rounds no weight.
            for i, j in T.Parallel(block_n, block_m):
                total[i, j] += part[i, j] * scales[i]
        for i, j in T.Parallel(block_n, block_m):
            Y[row * block_m + j, column * block_n + i] = total[i, j]


def demo(put):
    x, scales = harness.normal(20, 384), harness.normal(3, 136)
    codes = harness.random.integers(0, 16, (136, 384), np.uint32)
    words = np.bitwise_or.reduce(codes.reshape(136, -1, 8) << PLACES, axis=-1)
    y = put(harness.unwritten(20, 136))
    matmul(put(x), put(words), put(scales), y)
    weights = (harness.exact(codes) - 8) * harness.exact(scales).T.repeat(GROUP, axis=1)
    return y, harness.exact(x) @ weights.T


if __name__ == "__main__":
    harness.run(demo)
