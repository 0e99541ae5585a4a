"""One step of decoding: a few queries attend to a long cache of keys and values, which many blocks share out.

The `G` heads that use one cache make the rows of a product. The first kernel leaves, for each part of the
cache, a greatest score and two sums that are relative to it. The second brings the parts to one scale and
divides.
"""

import math

import harness
import numpy as np

import gemmsmith as gs
import gemmsmith.language as T

# Unlike minus infinity, this can be subtracted from itself, as happens in a part that has no keys.
LOWEST = -1e30


@gs.jit
def decode(Q, K, V, Lengths, Out, parts=8, block=64):
    H, G, L, D = T.const("H, G, L, D")
    Q: T.Tensor((H, G, D), T.bfloat16)
    K: T.Tensor((H, L, D), T.bfloat16)
    V: T.Tensor((H, L, D), T.bfloat16)
    Lengths: T.Tensor(H, T.int32)
    Out: T.Tensor((H, G, D), T.bfloat16)
    Peaks, Masses = (T.alloc_global((H, parts, G), T.float32) for _ in range(2))
    Totals = T.alloc_global((H, parts, G, D), T.float32)
    rows, scale = T.ceildiv(G, 16) * 16, math.log2(math.e) / math.sqrt(D)

    with T.Kernel(parts, H) as (part, head):
        q, weights = T.alloc_shared((rows, D), T.bfloat16), T.alloc_shared((rows, block), T.bfloat16)
        k, v = (T.alloc_shared((block, D), T.bfloat16) for _ in range(2))
        scores, total = T.alloc_fragment((rows, block), T.float32), T.alloc_fragment((rows, D), T.float32)
        peak, before, mass = (T.alloc_fragment(rows, T.float32) for _ in range(3))
        shrink = T.alloc_shared(rows, T.float32)
        length = Lengths[head]
        tiles = T.ceildiv(length, block)

        T.copy(Q[head, 0, 0], q)
        T.fill(peak, LOWEST)
        T.clear(mass)
        T.clear(total)
        for tile in T.Pipelined(tiles * part // parts, tiles * (part + 1) // parts, num_stages=2):
            T.copy(K[head, tile * block, 0], k)
            T.copy(V[head, tile * block, 0], v)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(rows, block):
                scores[i, j] = scores[i, j] * scale if tile * block + j < length else LOWEST
            T.copy(peak, before)
            T.reduce_max(scores, peak, clear=False)
            for i in T.Parallel(rows):
                factor = T.exp2(before[i] - peak[i])
                shrink[i] = factor
                mass[i] *= factor
            for i, j in T.Parallel(rows, block):
                scores[i, j] = T.exp2(scores[i, j] - peak[i])
            T.reduce_sum(scores, mass, clear=False)
            T.copy(scores, weights)
            for i, j in T.Parallel(rows, D):
                total[i, j] *= shrink[i]
            T.gemm(weights, v, total)
        T.copy(peak, Peaks[head, part, 0])
        T.copy(mass, Masses[head, part, 0])
        T.copy(total, Totals[head, part, 0, 0])

    assert parts <= 32
    with T.Kernel(G, H, threads=D) as (row, head):
        # In every warp, lane p looks after part p.
        lane, summed = T.get_lane_idx(), T.alloc_var(T.float32)
        own_peak = Peaks[head, lane, row] if lane < parts else LOWEST
        share = T.exp2(own_peak - T.warp_reduce_max(own_peak))
        share /= T.warp_reduce_sum(share * Masses[head, lane, row])
        for part in T.unroll(parts):
            summed += T.shfl_sync(share, part) * Totals[head, part, row, T.get_thread_binding()]
        Out[head, row, T.get_thread_binding()] = summed


def demo(put):
    q, k, v = harness.normal(2, 4, 64), harness.normal(2, 400, 64), harness.normal(2, 400, 64)
    lengths = np.array([400, 70], np.int32)
    out = put(harness.unwritten(2, 4, 64))
    decode(put(q), put(k), put(v), put(lengths), out, parts=3)
    weights = np.exp(harness.exact(q) @ harness.exact(k).mT / 8) * (np.arange(400) < lengths[:, None, None])
    return out, weights / weights.sum(axis=-1, keepdims=True) @ harness.exact(v)


if __name__ == "__main__":
    harness.run(demo)
