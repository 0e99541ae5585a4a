"""What the memory-bound algorithms, GEMV and the batched ones, share: their limits and their cost model."""

from __future__ import annotations

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.arguments import epilogue_spec, tensor_spec
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.spec import ProductSpec
from gemmsmith.runtime.gpu import Gpu

# What a kernel adds to a stream when it overlaps its start with the end of the one before.
_START_MICROSECONDS = 0.9
# From a load's issue to its use, while memory is busy.
LATENCY_MICROSECONDS = 1.0
# Several blocks of this size fit on an SM of any GPU.
SHARED_LIMIT = 48 << 10

_SIZE_LIMIT = 1 << 30
_BLOCKS_PER_MICROSECOND = 830
# An estimate of what Hopper issues, counting each thread, in a microsecond of a loop that waits for memory.
_INSTRUCTIONS_PER_MICROSECOND = 22e6


def reject(problem: Problem) -> str | None:
    if problem.k == 0:
        return "there is nothing to multiply"
    if problem.block_scales:
        return "it has no block scales"
    if problem.batch_invariant:
        return "its order of summation depends on the sizes, so a row's bits would depend on the batch"
    if problem.accumulator.itemsize < 4:
        return f"it does not sum in {problem.accumulator}"
    if any(min(operand.strides) < 0 for operand, _ in problem.operands().values()):
        return "an operand has a negative stride"
    if max(problem.batch_count * max(problem.m, problem.n), problem.k) > _SIZE_LIMIT:
        return "a size is too large for its 32-bit indices"
    return None


def reject_complex(problem: Problem) -> str | None:
    if problem.out.dtype.is_complex:
        return "its results are real"
    return "its operands are real" if problem.product.is_complex else None


def issue_microseconds(instructions: float, gpu: Gpu) -> float:
    return instructions / (_INSTRUCTIONS_PER_MICROSECOND * roofline.relative_size(gpu))


def overlapped(gpu: Gpu, blocks: int, *microseconds: float) -> float:
    """A kernel's time from each of its limits, of which the rate of starting blocks is one more."""
    starting = blocks / (_BLOCKS_PER_MICROSECOND * roofline.relative_size(gpu))
    return _START_MICROSECONDS + roofline.slowest(starting, *microseconds)


def product_spec(problem: Problem) -> ProductSpec:
    tensors = tensor_spec(problem.a), tensor_spec(problem.b)
    return ProductSpec(*tensors, problem.accumulator, epilogue_spec(problem), len(problem.batch))
