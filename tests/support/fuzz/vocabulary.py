"""Small kernels that between them use the whole vocabulary.

Each sets `Y`, which starts as zeros, to `X @ X.T`.
"""

import gemmsmith as gs
import gemmsmith.language as T

ROWS, DEPTH = 128, 32
Operand, Result = T.Tensor((ROWS, DEPTH), T.float16, alignment=16), T.Tensor((ROWS, ROWS), T.float32)


@gs.jit(target="sm_80")
def by_async_copies(X: Operand, Y: Result):
    with T.Kernel(2, 1, threads=(32, 4), min_blocks=2):
        a, b = T.alloc_shared((64, DEPTH), T.float16), T.alloc_shared((ROWS, DEPTH), T.float16)
        c, landed = T.alloc_fragment((64, ROWS), T.float32), T.alloc_barrier(128)
        T.use_swizzle(2, order="column")
        top = T.get_block_binding(0) * (ROWS // T.get_block_extent(0))
        T.async_copy(X[top, 0], a, commit=False)
        T.ptx_commit_group()
        T.async_copy(X, b)
        T.cp_async_barrier_noinc(landed)
        T.ptx_wait_group(0)
        T.mbarrier_wait_parity(landed, 0)
        T.sync_threads(0, T.get_thread_extent(0) * 4)
        T.fill(c, 0.0)
        T.gemm(a, b, c, transpose_B=True, policy=T.GemmWarpPolicy.FullCol)
        T.atomic_add(Y[top, 0], c)


@gs.jit(target="sm_90a")
def by_roles(X: Operand, Y: Result):
    with T.ClusterKernel(2, cluster_dims=2, threads=256):
        x, y = T.alloc_shared((ROWS, DEPTH), T.float16), T.alloc_shared((64, ROWS), T.float32)
        c, full = T.alloc_fragment((64, ROWS), T.float32), T.alloc_cluster_barrier([2])
        top = T.block_rank_in_cluster() * 64
        T.pdl_sync()
        with T.ws(1):
            T.dec_max_nreg(40)
            if T.shuffle_elect(128):
                T.mbarrier_expect_tx(full[0], 64 * DEPTH * 2)
                T.mbarrier_arrive(full[0])
                T.mbarrier_arrive_expect_tx(full[0], 64 * DEPTH * 2)
                T.tma_copy(X[top, 0], x[top : top + 64, :], barrier=full, cluster_mask=3, announce=False)
        with T.ws(0):
            T.set_max_nreg(248, True)
            T.inc_max_nreg(256)
            T.mbarrier_wait_parity(full, 0)
            T.wgmma_gemm(x[top : top + 64, :], x, c, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(c, y)
            T.fence_proxy_async()
            T.sync_threads()
            T.tma_copy(y, Y[top, 0], eviction="first", add=True)
            T.tma_store_wait(0)
        T.pdl_trigger()
        T.cluster_sync()


@gs.jit(target="sm_100a")
def by_tensor_memory(X: Operand, Y: Result):
    with T.Kernel(1):
        x, done = T.alloc_shared((ROWS, DEPTH), T.float16), T.alloc_barrier([1, 1])
        c, held = T.alloc_tmem((ROWS, ROWS), T.float32), T.alloc_fragment((ROWS, ROWS), T.float32)
        T.copy(X, x)
        T.clear(c)
        T.tcgen05_before_thread_sync()
        T.sync_threads()
        T.tcgen05_after_thread_sync()
        T.tcgen05_gemm(x[:, :16], x[:, :16], c, transpose_B=True, mbar=done[0])
        T.mbarrier_wait_parity(done[0], 0)
        T.tcgen05_gemm(x[:, 16:], x[:, 16:], c, transpose_B=True, mbar=None)
        T.tcgen05_mma_arrive(done[1])
        T.mbarrier_wait_parity(done[1], 0)
        T.copy(c, held)
        T.copy(held, Y)


@gs.jit(target="sm_90a")
def by_teams(X, Y):
    K, M = T.const("K"), T.dynamic("M", multiple_of=64)
    X: T.StridedTensor((M, K), (None, 1), X.dtype)
    Y: T.Tensor((M, M), T.float32)
    extremes = T.empty((2, 4, 32), T.dtype("float32"))
    T.assume(M <= ROWS)
    with T.Kernel(2, threads=64) as block, T.teams(32) as team:
        x, c = T.alloc_shared((2, 2, 32, 16), T.float16), T.alloc_fragment((32, 32), T.float32)
        row, a, b = T.alloc_fragment(32, T.float32), x[team, 0], x[team, 1]
        for i, j in T.Persistent([T.ceildiv(M, 32), T.floordiv(M, 32)], 4, 2 * block + team, group_size=2):
            for k in T.Pipelined(K // 16, num_stages=2):
                T.copy(X[i * 32, k * 16], a)
                T.copy(X[j * 32, k * 16], b)
                T.gemm(a, b, c, transpose_B=True, clear_accum=k == 0)
            T.copy(c, Y[i * 32, j * 32])
            T.reduce_sum(c, row, dim=0)
            T.reduce_min(c, row, dim=0, clear=False)
            T.atomic_min(extremes[0, i, :], row)
            T.reduce_max(c, row, dim=0)
            T.reduce_absmax(c, row, dim=0, clear=False)
            T.atomic_max(extremes[1, i, :], row, memory_order="acq_rel")


@gs.jit(target="sm_90a")
def by_each_thread(X: Operand, Y: Result):
    @T.macro
    def accumulate(total: T.Ref, a, b):
        total += T.fma(T.cast(a, T.float32), T.Cast(T.float32, b), 0)

    flag = T.empty(ROWS, T.int32)
    with T.Kernel(1, threads=ROWS):
        x, mine = T.alloc_shared((ROWS, DEPTH), T.float16), T.alloc_local(DEPTH, T.float16)
        c, (thread, _, _) = T.alloc_fragment((ROWS, ROWS), T.float32), T.get_thread_bindings()
        T.copy(T.reshape(T.view(X, dtype=T.int16), (ROWS, DEPTH)), T.view(x, dtype=T.int16))
        for k in T.vectorized(DEPTH):
            mine[k] = X[T.get_thread_binding(), k]
        T.gemm(x, x, c, transpose_B=True, clear_accum=True)
        T.copy(c, Y)
        T.sync_threads()
        # Each thread works out the last two of its row again.
        T.atomic_store(flag[thread], ROWS - 2, "release")
        T.threadfence()
        column = T.alloc_var(T.int32, init=T.atomic_load(flag[thread], "acquire"))
        while column < ROWS:
            total = T.alloc_var(T.float32)
            for outer, middle in T.grid(2, 2):
                for inner in T.unroll(DEPTH // 4):
                    k = (2 * outer + middle) * (DEPTH // 4) + inner
                    accumulate(total, mine[k], x[column, k])
            Y[thread, column] = total if total != 0 and not thread < 0 else 0
            column += 1


@gs.jit(target="sm_90a")
def through_functions(X: Operand, Y: Result):
    with T.Kernel(1):
        x, c = T.alloc_shared((ROWS, DEPTH), T.float16), T.alloc_fragment((ROWS, ROWS), T.float32)
        ones = T.alloc_fragment(ROWS, T.float32)
        T.copy(X, x)
        T.gemm(x, x, c, transpose_B=True, clear_accum=True)
        for i in T.Parallel(ROWS):
            v = T.clamp(T.abs(x[i, 0].astype(T.float32)), 1, 2)
            zero = T.log(T.exp(v)) - T.log2(T.exp2(v)) + T.sqrt(v) * T.rsqrt(v) - T.fast_exp2(v - v)
            one = T.pow(T.sin(v), 2) + T.cos(v) ** 2 + T.tanh(zero) + T.erf(zero) + T.sigmoid(zero) - 0.5
            bits = T.reinterpret(T.floor(one * v * T.fast_reciprocal(v) + 0.5), T.uint32)
            word = T.prmt(T.pack(x[i, 0], x[i, 1]), T.shift_left(bits, 1), 0x7654)
            bits = T.lop3(T.shift_right(word, 1), bits, 0, 0xF0 & 0xCC)
            v *= T.extract(T.float16x2(1, v) * 1, 0)
            small = T.min(T.ceil(v), T.max_value(T.int8), T.infinity(T.float32))
            ones[i] = T.if_then_else(T.max(small, T.min_value(T.float16)) > 0, T.floormod(bits >> 23, 2), 0)
        for i, j in T.Parallel(ROWS, ROWS):
            for _ in T.serial(0, 4, 2):
                c[i, j] *= ones[i]
        T.copy(c, Y)


@gs.jit(target="sm_100a")
def with_block_scales(X: Operand, Y: Result):
    with T.Kernel(1):
        x, words = T.alloc_shared((ROWS, DEPTH), T.float8_e4m3fn), T.alloc_shared(ROWS, T.uint32)
        c, scales = T.alloc_tmem((ROWS, ROWS), T.float32), T.alloc_tmem((ROWS, 4), T.uint32)
        done = T.alloc_barrier(1)
        T.copy(X, x)
        T.fill(words, 0x807E)
        T.tcgen05_sf_warp_transpose(words)
        T.tcgen05_cp_warpx4(words, scales)
        T.tcgen05_gemm_blockscaled(
            *(x, x, c, scales, scales, False, True, True, 0, done),
            k_start=32,
            sf_a_granularity_k=32,
            sf_b_granularity_k=64,
        )
        T.mbarrier_wait_parity(done, 0)
        T.copy(c, Y)


@gs.jit(target="sm_80")
def in_two_kernels(X: Operand, Y: Result):
    held = T.alloc_global((1, ROWS, 1, DEPTH), T.float16)
    with T.Kernel(2) as block:
        T.no_set_max_nreg()
        T.annotate_consumer_reg_alloc()
        x = T.alloc_buffer((64, DEPTH), T.float16, "shared")
        T.annotate_layout({x: T.Layout(x.shape, lambda i, j: (j, i))})
        T.im2col(T.reshape(X, held.shape), x, block, 0, 1, 1, 1, 0)
        T.sync_grid()
        T.copy(x, held[0, block * 64 : (block + 1) * 64, 0, :])
    with T.Kernel(2) as block:
        a, b = T.alloc_shared((64, DEPTH), T.float16), T.alloc_shared((64, DEPTH), T.float16)
        c, tiles = T.alloc_fragment((64, 64), T.float32), T.PersistentTileScheduler(2, 2, swizzle_size=2)
        tiles.init(block)
        while tiles.valid():
            top, left = tiles.m_idx * 64, tiles.n_idx * 64
            T.copy(held[0, top : top + 64, 0, :], a)
            T.copy(X[left, 0], b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, Y[top, left])
            tiles.next_tile()


@gs.jit(target="sm_90a")
def through_collectives(X: Operand, Y: Result):
    with T.Kernel(1):
        x, c = T.alloc_shared((ROWS, DEPTH), T.float16), T.alloc_fragment((ROWS, ROWS), T.float32)
        counts, total = T.alloc_shared(4, T.int32), T.alloc_reducer(1, T.int32)
        T.copy(X, x)
        T.gemm(x, x, c, transpose_B=True, clear_accum=True)
        T.copy(c, Y)
        T.fill(counts, 1)
        T.cumsum(counts)
        T.cummax(counts, reverse=True)
        T.reducer_init(total, -16)
        for i in T.parallel(4):
            T.reducer_update(total[0], counts[i])
        T.finalize_reducer(total, counts[:1])
        lane, thread = T.get_lane_idx(), T.thread_binding(128, thread="threadIdx.x")
        near = T.shfl_down(T.shfl_up(T.shfl_xor(lane, 1), 1), 1)
        ends = T.warp_reduce_max(lane) + T.warp_reduce_min(near) + T.warp_reduce_sum(1)
        votes = T.any_sync(lane == 3) + T.all_sync(lane > 0) + T.ballot_sync(lane < 2)
        ones, sums = T.alloc_local(4, T.int8), T.alloc_local(4, T.int32)
        T.fill(ones, T.tvm_warp_shuffle(-1, lane, 1, 32, 32))
        T.fill(sums, 0)
        T.dp4a(ones, ones, sums[0])
        T.sync_warp()
        # Each term is zero.
        sums[0] += counts[0] + T.shfl_sync(ends, 0) - 63 - T.int32(votes)
        sums[1] = T.index_to_coordinates(thread, (4, 32))[0] - T.get_warp_idx() + T.get_warp_group_idx()
        T.device_assert(sums[1] == 0, "a warp has 32 threads")
        if sums[0]:
            T.print(sums)
        T.atomic_addx4(Y[thread, 0], sums)
        T.atomic_addx2(Y[thread, 4], sums[2])
