"""A convolution as a GEMM, whose matrix of patches is never stored.

That matrix has a row for each output pixel, and a column for each tap and channel. `T.im2col` gathers a tile
of it from the images, with zeros for the padding. The filters and the result are matrices already.
"""

import harness
import numpy as np

import gemmsmith as gs
import gemmsmith.language as T


@gs.jit
def convolve(Images, Filters, Out, stride=1, pad=1, block_m=128, block_n=128, block_k=64, stages=3):
    N, H, W, C, R, F = T.const("N, H, W, C, R, F")
    height, width = ((size + 2 * pad - R) // stride + 1 for size in (H, W))
    pixels, depth = N * height * width, R * R * C
    Images: T.Tensor((N, H, W, C), T.bfloat16)
    Filters: T.Tensor((R, R, C, F), T.bfloat16)
    Out: T.Tensor((N, height, width, F), T.bfloat16)

    with T.Kernel(T.ceildiv(pixels, block_m), T.ceildiv(F, block_n)) as (row, column):
        patches = T.alloc_shared((block_m, block_k), T.bfloat16)
        filters = T.alloc_shared((block_k, block_n), T.bfloat16)
        total = T.alloc_fragment((block_m, block_n), T.float32)
        T.clear(total)
        for k in T.Pipelined(T.ceildiv(depth, block_k), num_stages=stages):
            T.im2col(Images, patches, row, k, R, stride, 1, pad)
            T.copy(T.reshape(Filters, (depth, F))[k * block_k, column * block_n], filters)
            T.gemm(patches, filters, total)
        T.copy(total, T.reshape(Out, (pixels, F))[row * block_m, column * block_n])


def demo(put):
    images, filters = harness.normal(2, 17, 15, 24), harness.normal(3, 3, 24, 72)
    out = put(harness.unwritten(2, 9, 8, 72))
    convolve(put(images), put(filters), out, stride=2)
    padded = np.pad(harness.exact(images), [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))[:, ::2, ::2]
    return out, np.einsum("nhwcrs,rscf->nhwf", windows, harness.exact(filters))


if __name__ == "__main__":
    harness.run(demo)
