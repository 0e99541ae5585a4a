"""What the plans of `kernels.streaming` share."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer
from gemmsmith.backends.tile.operands import epilogue_config, form_of
from gemmsmith.core.problem import Problem
from gemmsmith.kernels.spec import ProductSpec
from gemmsmith.runtime.gpu import Gpu

# What a kernel adds to a stream when it overlaps its start with the end of the one before.
_START_MICROSECONDS = 0.9
# From a load's issue to its use, while memory is busy.
LATENCY_MICROSECONDS = 1.0
# Several blocks of this size fit on a multiprocessor of any card.
SHARED_LIMIT = 48 << 10

_SIZE_LIMIT = 1 << 30
_BLOCKS_PER_MICROSECOND = 830
# An estimate of what Hopper issues, counting each thread, in a microsecond of a loop that waits for memory.
_INSTRUCTIONS_PER_MICROSECOND = 22e6


def common_refusal(problem: Problem) -> str | None:
    scalar, out = problem.scalar_type, problem.out.dtype
    if problem.k == 0:
        return "there is nothing to multiply"
    if problem.block_scales:
        return "it has no block scales"
    if problem.batch_invariant:
        return "its order of summation depends on the sizes, so a row's bits would depend on the batch"
    if scalar.is_complex or out.is_complex:
        return "its results are real"
    if problem.accumulator.itemsize < 4:
        return f"it does not sum in {problem.accumulator}"
    if any(min(operand.strides) < 0 for operand, _ in problem.operands().values()):
        return "an operand has a negative stride"
    if max(problem.batch_count * max(problem.m, problem.n), problem.k) > _SIZE_LIMIT:
        return "a size is too large for its 32-bit indices"
    return None


def knob_refusal(knobs: Knobs, choices: Mapping[str, Collection[int]]) -> str | None:
    if set(knobs) != set(choices):
        return f"its knobs are {', '.join(choices)}, not {', '.join(map(str, knobs)) or 'none'}"
    for name, value in knobs.items():
        if type(value) is not int or value not in choices[name]:
            return f"{value!r} is no value for its knob {name!r}"
    return None


def usable(options: Iterable[Knobs], restore: Callable[[Knobs], Offer]) -> list[Knobs]:
    """Those that fit the problem, each once."""
    distinct = {tuple(sorted(knobs.items())): knobs for knobs in options}
    return [knobs for knobs in distinct.values() if isinstance(restore(knobs), Candidate)]


def issue_microseconds(instructions: float, gpu: Gpu) -> float:
    return instructions / (_INSTRUCTIONS_PER_MICROSECOND * roofline.relative_size(gpu))


def overlapped(gpu: Gpu, blocks: int, *microseconds: float) -> float:
    """A kernel's time from each of its limits, of which the rate of starting blocks is one more."""
    starting = blocks / (_BLOCKS_PER_MICROSECOND * roofline.relative_size(gpu))
    return _START_MICROSECONDS + roofline.slowest(starting, *microseconds)


def product_of(problem: Problem) -> ProductSpec:
    forms = form_of(problem.a), form_of(problem.b)
    return ProductSpec(*forms, problem.accumulator, epilogue_config(problem), len(problem.batch))
