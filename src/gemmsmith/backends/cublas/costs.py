"""cuBLAS's workspace, and its time by a roofline fitted to cuBLAS 13.1 on Hopper, with its cliffs.

For 16-bit types a network corrects it. Both follow the fastest of the timings rather than their mean, so that
our kernels take only the calls that they clearly win.
"""

from __future__ import annotations

import math

import numpy as np

from gemmsmith.backends import network, roofline
from gemmsmith.backends.cublas.calls import Matrix, arithmetic, call_count
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import SHORTEST_FULL_SPLIT
from gemmsmith.core.problem import MAX_ALIGNMENT, Problem
from gemmsmith.runtime.gpu import Gpu

# By the size of a factor's element.
_TERAFLOPS = {1: 890.0, 2: 680.0, 4: 52.0, 8: 54.0, 16: 54.0}
# 16-bit rows that are not aligned to 16 bytes fall back to older kernels. Only the figure for 2 was measured.
_UNALIGNED_TERAFLOPS = {2: 130.0, 4: 220.0, 8: 300.0}
# float32 rounded for the tensor cores, by whether it is real and its rows are aligned.
_ROUNDING_TERAFLOPS = {True: 370.0, False: 150.0}
# However small a matrix of a batch is, it takes a block.
_MATRIX_MICROSECONDS = {1: 0.003, 2: 0.003, 4: 0.0019, 8: 0.0033, 16: 0.0033}
# The host's time for one more call, which is longer than a small kernel's.
_CALL_MICROSECONDS = 8.0
_LAUNCH_MICROSECONDS = 2.0
_FIRST_BYTE_MICROSECONDS = 1.0
_WRITTEN_BYTES_PER_MICROSECOND = 3.3e6
_LARGEST_TILE = 256
# The side of the smallest float32 tile of a single product with a long K, and the rows that need none.
_FLOAT32_TILE, _FLOAT32_LONG_K, _FEW_VECTORS = 64, 256, 7
# Storing such a tile takes as long as this much of K, and its loads this much longer than memory needs.
_FLOAT32_STORE, _FLOAT32_MEMORY_COST = 26, 1.4
# The most that its first and last tiles add, while much of the GPU is idle.
_FLOAT32_RAMP_MICROSECONDS = 5.0
_UNALIGNED_MEMORY_COST = 1.8
_K_PER_MICROSECOND = {1: 1200, 2: 600, 4: 100}
_SPLIT_MICROSECONDS = 2.5
# What a learnt estimate is lowered to, since ours err too. It costs 1.5% on average, and leaves one product
# in 400 more than 3% slower than cuBLAS, in place of one in 70.
MARGIN = 0.96


def workspace_bytes(problem: Problem, capability: int) -> int:
    """What NVIDIA advises, except for products too small to gain as much as borrowing it costs."""
    if problem.k < 512 and problem.flops < 2**30:
        return 0
    return (32 if capability >= 90 else 4) << 20


def one_by_one(problem: Problem, share: float, gpu: Gpu) -> float:
    """A routine with no batched form, whose arithmetic takes this share of a dense product's time."""
    multiplying = roofline.arithmetic_microseconds(
        share * problem.flops, _TERAFLOPS[problem.product.itemsize], gpu
    )
    longest = max(multiplying, roofline.memory_microseconds(problem.bytes_moved, gpu))
    return longest + problem.batch_count * _CALL_MICROSECONDS


def microseconds(problem: Problem, matrices: tuple[Matrix, ...], gpu: Gpu) -> float:
    """The GEMM on `a`, `b` and `out` as they are handed to it."""
    size, _, out_size = (matrix.operand.dtype.itemsize for matrix in matrices)
    aligned_to = min(matrix.alignment for matrix in matrices)
    if (size, out_size, aligned_to) != (2, 2, MAX_ALIGNMENT) or not roofline.is_like_those_timed(
        problem, gpu
    ):
        return _by_roofline(problem, size, aligned_to, gpu, is_widening=(size, out_size) == (2, 4))
    rough, features = rough_estimate(problem, gpu)
    return MARGIN * float(network.corrected(__package__, np.array([rough]), features[None])[0])


def doubt(problem: Problem, estimate: float, gpu: Gpu) -> float:
    """What an estimate may lack, for a caller that could pose the product otherwise.

    Estimates follow the fastest timings. Small matrices fill cuBLAS's tiles badly, it has fewer kernels for a
    batch, and in 16 bits a batch that shares a factor is far slower than one large product.
    """
    short, long = sorted((problem.m, problem.n))
    padding = round_up(short, _FLOAT32_TILE // 2) * round_up(long, _FLOAT32_TILE) / (short * long)
    teraflops = _TERAFLOPS[max(problem.product.itemsize, 2)]
    padded = roofline.arithmetic_microseconds(problem.flops * (padding if short > 1 else 1), teraflops, gpu)
    if short > 1 and not (problem.batch or workspace_bytes(problem, 0)):
        # K cannot be split, so one block walks all of it.
        rate = _K_PER_MICROSECOND[min(max(problem.product.itemsize, 2), 4)]
        padded = max(padded, problem.k / rate * (4 if problem.product.is_complex else 1))
    shares_factor = 0 in (*problem.a.batch_strides, *problem.b.batch_strides)
    factor = 2.5 if shares_factor and problem.product.itemsize == 2 else 1.5 if problem.batch else 1.2
    return max(estimate, _LAUNCH_MICROSECONDS + padded) * factor - estimate


def rough_estimate(problem: Problem, gpu: Gpu) -> tuple[float, network.Array]:
    """For one aligned 16-bit product, with the features by which the network corrects it."""
    rough = _by_roofline(problem, 2, MAX_ALIGNMENT, gpu)
    terms = (
        roofline.arithmetic_microseconds(problem.flops, _TERAFLOPS[2], gpu),
        roofline.memory_microseconds(problem.bytes_moved, gpu),
        _LAUNCH_MICROSECONDS,
    )
    pitches = [max(x.strides[-2:]) for x in (problem.a, problem.b)]
    features = [
        *(term / rough for term in terms),
        *map(math.log2, (problem.m, problem.n, problem.k)),
        *(x.is_by_columns for x in (problem.a, problem.b)),
        any(pitch % 64 for pitch in pitches),
        any(pitch % 16 for pitch in pitches),
    ]
    return rough, np.array(features, np.float64)


def _by_roofline(problem: Problem, size: int, aligned_to: int, gpu: Gpu, is_widening: bool = False) -> float:
    teraflops = _TERAFLOPS[size]
    falls_back = size == 2 and aligned_to < MAX_ALIGNMENT
    if arithmetic(problem) != "native":
        teraflops = _ROUNDING_TERAFLOPS[aligned_to == MAX_ALIGNMENT and not problem.product.is_complex]
    elif falls_back:
        teraflops = _UNALIGNED_TERAFLOPS[aligned_to]
    is_vector = min(problem.m, problem.n) == 1
    blocks = problem.batch_count * ceildiv(problem.m, _LARGEST_TILE) * ceildiv(problem.n, _LARGEST_TILE)
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
    if size == 2 and not is_vector:
        memory = memory * _UNALIGNED_MEMORY_COST if falls_back else _streaming(problem, memory, gpu)
    uses_tensor_cores = size <= 2 or arithmetic(problem) != "native"
    is_tiled = not uses_tensor_cores and _has_float32_tiles(problem, aligned_to)
    # Its tensor cores wait while it stores the extra bytes of float32 results.
    extra_bytes = 2 * math.prod(problem.result_shape) * is_widening
    longest = max(
        roofline.arithmetic_microseconds(problem.flops, teraflops, gpu)
        + roofline.memory_microseconds(extra_bytes, gpu)
        + uses_tensor_cores * roofline.tensor_delay(problem.flops, min(size, 4), gpu),
        memory,
        _in_float32_tiles(problem, gpu) if is_tiled else 0,
        blocks * _MATRIX_MICROSECONDS[size] / roofline.relative_size(gpu),
        0 if is_vector else _walk_along_k(problem, size, falls_back),
    )
    launches = _LAUNCH_MICROSECONDS + (call_count(problem) - 1) * _CALL_MICROSECONDS
    return launches + longest


def _has_float32_tiles(problem: Problem, aligned_to: int) -> bool:
    """Only where we could split. Elsewhere the rival is our SIMT kernel, whose estimate is as hopeful."""
    may_split = problem.precision != "native" and not problem.batch_invariant and aligned_to == MAX_ALIGNMENT
    is_long = problem.k >= SHORTEST_FULL_SPLIT and min(problem.m, problem.n) > _FEW_VECTORS
    return problem.product is dtypes.float32 and may_split and is_long


def _in_float32_tiles(problem: Problem, gpu: Gpu) -> float:
    """Native float32, whose tiles have a least size. Most of 150 drawn shapes took somewhat longer."""
    is_long = problem.k >= _FLOAT32_LONG_K
    side = _FLOAT32_TILE if is_long and not problem.batch else _FLOAT32_TILE // 2
    m, n = round_up(problem.m, side), round_up(problem.n, side)
    flops = 2 * problem.batch_count * m * n * (problem.k + _FLOAT32_STORE)
    time = roofline.slowest(
        roofline.arithmetic_microseconds(flops, _TERAFLOPS[4], gpu),
        roofline.memory_microseconds(problem.bytes_moved, gpu)
        * (_FLOAT32_MEMORY_COST if is_long or problem.batch else 1),
    )
    return time + min(time / 2, _FLOAT32_RAMP_MICROSECONDS)


def _streaming(problem: Problem, memory: float, gpu: Gpu) -> float:
    """Operands too large for L2 first wait for DRAM, and an H200 writes no faster than an H100."""
    written = problem.batch_count * problem.m * problem.n * problem.out.dtype.itemsize
    writing = written / (_WRITTEN_BYTES_PER_MICROSECOND * roofline.relative_size(gpu))
    return roofline.slowest(memory + min(memory / 10, _FIRST_BYTE_MICROSECONDS), writing)


def _walk_along_k(problem: Problem, size: int, falls_back: bool) -> float:
    """One block's time, however few blocks there are. Only a single product uses split-K."""
    microseconds = problem.k / (_K_PER_MICROSECOND[min(size, 4)] / (3 if falls_back else 1))
    return microseconds if problem.batch else min(microseconds, _SPLIT_MICROSECONDS)
