"""Speeds of an H100 that estimates share. Other cards are scaled by their multiprocessors and their model."""

from __future__ import annotations

from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import H100, model_named
from gemmsmith.runtime.gpu import Gpu

# What a kernel that does nothing adds to a stream, with its ramp up and down.
LAUNCH_MICROSECONDS = 2.7
# What can be read again without a trip to memory: one half of L2, since each half keeps its own copy.
CACHED_BYTES = 25 << 20

_MULTIPROCESSORS = 132
# The data sheet's, for dense 16-bit products.
_TENSOR_TERAFLOPS = 989.0


def relative_size(gpu: Gpu) -> float:
    return gpu.multiprocessors / _MULTIPROCESSORS


def arithmetic_microseconds(flops: float, teraflops: float, gpu: Gpu) -> float:
    return flops / (teraflops * 1e6 * relative_size(gpu))


def tensor_delay(flops: float, itemsize: int, gpu: Gpu) -> float:
    """The microseconds that a model's slower tensor cores add to an H100's, for elements of that size."""
    share = (model_named(gpu.name) or H100).tensor_share
    return arithmetic_microseconds(flops, _TENSOR_TERAFLOPS * 2 / itemsize, gpu) * (1 / share - 1)


def memory_microseconds(size: float, gpu: Gpu) -> float:
    return size / ((model_named(gpu.name) or H100).bytes_per_microsecond * relative_size(gpu))


def is_like_those_timed(problem: Problem, gpu: Gpu) -> bool:
    """Whether the sizes and the GPU lie within the timings that the learnt estimates were fitted to."""
    is_like_h100 = 110 <= gpu.multiprocessors <= 144 and (model_named(gpu.name) or H100).tensor_share == 1
    is_in_range = 256 <= max(problem.m, problem.n) <= 1 << 18 and 256 <= problem.k <= 1 << 18
    return is_like_h100 and is_in_range and problem.batch_count == 1


def slowest(*times: float) -> float:
    """The longest of times that overlap, and a little more where others come close to it."""
    return float(sum(time**6 for time in times) ** (1 / 6))
