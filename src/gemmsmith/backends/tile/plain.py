"""The catch-all: plans `kernels.plain`, which serves whatever is left."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal, RunValues
from gemmsmith.backends.tile import operands
from gemmsmith.backends.tile.gemm.recipe import type_refusal
from gemmsmith.backends.tile.loading import load
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import View
from gemmsmith.kernels.config import PlainConfig
from gemmsmith.runtime.gpu import Gpu, Launch

NAME = "plain"

# The depth along K of each tile width. A width of 1 is the kernel with a thread for each element.
_DEPTHS = {1: 1, 64: 16, 128: 8}
# Guesses for float32, from the share of instructions that multiply. Wider types take time in proportion.
_TERAFLOPS = {1: 3.0, 64: 22.0, 128: 34.0}
# One step along K waits for global memory.
_STEP_MICROSECONDS = {1: 0.1, 64: 0.6, 128: 0.6}


def _widths(problem: Problem) -> list[int]:
    """The widest tile has 64 sums in each thread, which fit its registers only if they are 32 bits each."""
    if problem.k == 0:
        return [1]
    narrow = max(problem.accumulator.itemsize, problem.a.dtype.itemsize, problem.b.dtype.itemsize) <= 4
    return [1, 64, 128] if narrow and not problem.block_scales else [1, 64]


def microseconds(problem: Problem, gpu: Gpu, width: int) -> float:
    steps = ceildiv(problem.k, _DEPTHS[width])
    tiles = problem.batch_count * ceildiv(problem.m, width) * ceildiv(problem.n, width)
    if width > 1:
        tiles += -tiles % gpu.multiprocessors
    # Finding an element's place and storing it costs about as much as this many steps of its sum.
    length = steps * _DEPTHS[width] + 8
    accumulator = problem.accumulator
    weight = max(accumulator.itemsize / 4, 1) * (2 if accumulator.is_complex or accumulator.is_integer else 1)
    arithmetic = roofline.arithmetic_microseconds(
        2 * tiles * width**2 * length * weight, _TERAFLOPS[width], gpu
    )
    memory = roofline.memory_microseconds(problem.bytes_moved, gpu)
    return roofline.LAUNCH_MICROSECONDS + max(arithmetic, memory, steps * _STEP_MICROSECONDS[width])


def candidate(problem: Problem, gpu: Gpu) -> Offer:
    return restore(
        problem, gpu, {"width": min(_widths(problem), key=functools.partial(microseconds, problem, gpu))}
    )


def variants(problem: Problem, gpu: Gpu) -> list[Knobs]:
    return [{"width": width} for width in _widths(problem)]


def restore(problem: Problem, gpu: Gpu, knobs: Knobs) -> Offer:
    if problem.batch_invariant and not problem.accumulator.is_integer and type_refusal(problem) is None:
        return Refusal(
            "tile", NAME, "it rounds otherwise than tensor cores, and batch_invariant allows only one way"
        )
    widths = _widths(problem)
    if set(knobs) != {"width"} or type(knobs["width"]) is not int or knobs["width"] not in widths:
        return Refusal("tile", NAME, f"its only knob is width, one of {widths} here, not {dict(knobs)}")
    return _candidate(problem, gpu, knobs["width"])


def _candidate(problem: Problem, gpu: Gpu, width: int) -> Candidate:
    how = "a thread for each element" if width == 1 else f"{width}x{width} tiles in shared memory"
    reason = f"{how}, {problem.accumulator} multiply-adds in the order of K; no copies"
    build = functools.partial(_build, problem, gpu, width)
    return Candidate("tile", NAME, {"width": width}, microseconds(problem, gpu, width), reason, build)


@dataclass(frozen=True, slots=True)
class _Plan:
    launch: Launch
    exchanged: bool
    has_c: bool
    block_scales: int
    scratch_bytes: int = 0

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, _, stream, extras = values
        inputs = (*((b, a) if self.exchanged else (a, b)), *extras[: self.block_scales])
        self.launch(
            stream, *inputs, out, alpha, *((c, beta) if self.has_c else ()), *extras[self.block_scales :]
        )


def _build(problem: Problem, gpu: Gpu, width: int) -> Plan:
    # Neighbouring threads take neighbouring columns. Exchanging complex factors would reorder their terms.
    exchanged = abs(problem.out.row_stride) < abs(problem.out.column_stride)
    if exchanged := exchanged and not (problem.batch_invariant and problem.product.is_complex):
        problem = problem.transposed()
    launch = prepare(problem, gpu, width, ("plain",), {})
    return _Plan(launch, exchanged, problem.c is not None, len(problem.block_scales))


def prepare(
    problem: Problem, gpu: Gpu, width: int, kernel: tuple[str, ...], first: dict[str, View]
) -> Launch:
    """`kernel` names the module and its further options. The launch takes the addresses of `first` first."""
    a, b, scales = problem.a, problem.b, operands.block_scale_forms(problem)
    forms = operands.loose_form(a), operands.loose_form(b)
    epilogue = operands.epilogue_config(problem, loose=True)
    config = PlainConfig(*forms, problem.accumulator, epilogue, len(problem.batch), scales)
    constants = {}
    if width > 1:
        constants = {
            "a_along_k": int(abs(a.column_stride) <= abs(a.row_stride)),
            "b_along_k": int(abs(b.row_stride) < abs(b.column_stride)),
        }
    views = first | {name: operands.view_of(*problem.operands()[name], gpu.device) for name in "ab"}
    views |= operands.block_scale_arguments(problem)
    function = load(gpu, kernel[0], config, *kernel[1:], width, _DEPTHS[width])
    return operands.finishing(function, problem, views, loose=True, **constants)
