"""Attention, backward: the gradients of Q, K and V, from the weights computed again a tile at a time.

`LogMass` is the logarithm of each row's sum of exp(score), which the forward pass keeps. A block owns some
keys and walks over the queries, so the gradients of K and V stay in its registers. Every block has a share in
that of Q, and adds it to a float32 workspace. A kernel before prepares the workspace, and one after rounds
it.
"""

import math

import harness
import numpy as np

import gemmsmith as gs
import gemmsmith.language as T


@gs.jit
def gradients(Q, K, V, Out, LogMass, dOut, dQKV, block=64):
    H, L, D = T.const("H, L, D")
    Q: T.Tensor((H, L, D), T.float16)
    K: T.Tensor((H, L, D), T.float16)
    V: T.Tensor((H, L, D), T.float16)
    Out: T.Tensor((H, L, D), T.float32)
    LogMass: T.Tensor((H, L), T.float32)
    dOut: T.Tensor((H, L, D), T.float16)
    dQKV: T.Tensor((3, H, L, D), T.float16)
    Mean, dQ = T.alloc_global((H, L), T.float32), T.alloc_global((H, L, D), T.float32)
    tiles, scale, by_rows = T.ceildiv(L, block), 1 / math.sqrt(D), T.GemmWarpPolicy.FullRow

    # The softmax's gradient needs each row's weighted mean of the weights' gradients, which is Out . dOut.
    with T.Kernel(tiles, H) as (tile, head):
        mean = T.alloc_reducer(block, T.float32)
        T.reducer_init(mean)
        for i, j in T.Parallel(block, D):
            mean[i] += Out[head, tile * block + i, j] * dOut[head, tile * block + i, j]
            dQ[head, tile * block + i, j] = 0
        T.finalize_reducer(mean)
        T.copy(mean, Mean[head, tile * block])

    with T.Kernel(tiles, H) as (tile, head):
        q, k, v, d_out = (T.alloc_shared((block, D), T.float16) for _ in range(4))
        log_mass, means = (T.alloc_shared(block, T.float32) for _ in range(2))
        # These have a row for each key, and a column for each query.
        weights, d_weights = (T.alloc_fragment((block, block), T.float32) for _ in range(2))
        rounded = T.alloc_fragment((block, block), T.float16)
        d_scores = T.alloc_shared((block, block), T.float16)
        dq, dk, dv = (T.alloc_fragment((block, D), T.float32) for _ in range(3))

        T.copy(K[head, tile * block, 0], k)
        T.copy(V[head, tile * block, 0], v)
        T.clear(dk)
        T.clear(dv)
        for step in T.Pipelined(tiles, num_stages=2):
            T.copy(Q[head, step * block, 0], q)
            T.copy(dOut[head, step * block, 0], d_out)
            T.copy(LogMass[head, step * block], log_mass)
            T.copy(Mean[head, step * block], means)
            T.gemm(k, q, weights, transpose_B=True, clear_accum=True, policy=by_rows)
            T.gemm(v, d_out, d_weights, transpose_B=True, clear_accum=True, policy=by_rows)
            for i, j in T.Parallel(block, block):
                weight = T.exp(weights[i, j] * scale - log_mass[j]) if tile * block + i < L else 0
                rounded[i, j] = weight
                d_scores[i, j] = weight * (d_weights[i, j] - means[j]) * scale
            T.gemm(rounded, d_out, dv, policy=by_rows)
            T.gemm(d_scores, q, dk, policy=by_rows)
            T.gemm(d_scores, k, dq, transpose_A=True, clear_accum=True)
            T.atomic_add(dQ[head, step * block, 0], dq)
        T.copy(dk, dQKV[1, head, tile * block, 0])
        T.copy(dv, dQKV[2, head, tile * block, 0])

    with T.Kernel(tiles, H) as (tile, head):
        T.copy(dQ[head, tile * block : (tile + 1) * block, :], dQKV[0, head, tile * block, 0])


def demo(put):
    inputs = [harness.normal(2, 104, 64).astype(np.float16) for _ in range(4)]
    q, k, v, d_out = map(harness.exact, inputs)
    scores = q @ k.mT / 8
    log_mass = np.log(np.exp(scores).sum(axis=-1))
    weights = np.exp(scores - log_mass[..., None])
    kept = [array.astype(np.float32) for array in (weights @ v, log_mass)]
    result = put(harness.unwritten(3, 2, 104, 64).astype(np.float16))
    gradients(*map(put, [*inputs[:3], *kept, inputs[3]]), result)

    d_weights = d_out @ v.mT
    d_scores = weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True)) / 8
    return result, np.stack([d_scores @ k, d_scores.mT @ q, weights.mT @ d_out])


if __name__ == "__main__":
    harness.run(demo)
