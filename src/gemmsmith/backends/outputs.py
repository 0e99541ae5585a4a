"""Plans for an epilogue with several outputs, on any family.

The result is made a panel at a time. The tensor-core GEMM makes a panel's outputs itself. After any other
algorithm, one pass makes them from the panel's sums. Partial reductions are as in `kernels/outputs.py`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.backends import gathered, passes_for
from gemmsmith.backends.quantized import float8
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Output, Reduction
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.rewrites import Panel, grid_of_panels
from gemmsmith.planner.steps import Plan, Ref
from gemmsmith.runtime.gpu import Gpu

# The elements of a panel. Its sums stay in the last cache, and a fused panel stores only partial reductions.
CPU_PANEL, GPU_PANEL, FUSED_PANEL = 1 << 20, 1 << 23, 1 << 28
PAIR = dtypes.complex128


class Chooser(NamedTuple):
    """How ordinary products are served under the call's options."""

    # The candidates, best first. There are none if what is forced cannot serve.
    ranked: Callable[[Problem], Sequence[Candidate]]
    plan: Callable[[Problem], Plan]
    # Whether the user has chosen knobs.
    is_pinned: bool = False
    # Whether the sums may be rounded first.
    may_round: bool = False


class Partials(NamedTuple):
    """Partial reductions, of shape (*batch, slots, lines)."""

    operand: Operand
    shape: tuple[int, ...]


class Fold(NamedTuple):
    """Joins the slots of each line, into a `target` of shape (*batch, 1, lines)."""

    reduction: Reduction
    source: Partials
    target: Operand
    # Whether the target is the output. Otherwise it holds partial results, and with `continues` takes part.
    is_final: bool
    continues: bool = False
    # Each index grows by `origin + line * pitch`.
    origin: int = 0
    pitch: int = 0


def partials(plan: Builder, problem: Problem, number: int, output: Output, slots: Sequence[int]) -> Partials:
    """Reserves those of an output, for so many slots along M and along N."""
    line = (slots[0], problem.n) if output.axis == -2 else (slots[1], problem.m)
    # The groups of a ragged M share them.
    batch = (1,) if problem.ragged == "m" else problem.batch
    layout = staged(f"partials{number}", PAIR, (*batch, *line), row_bytes=PAIR.itemsize)
    return Partials(plan.matrices(layout), (*problem.batch, *line))


def emit(plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser) -> None:
    """`problem` has no function, and an operand for each output, with strides of zero where it is reduced."""
    passes = passes_for("outputs", plan.any_gpu)
    problem = rounded_once(plan, problem, chooser)
    states = {n: _state(plan, problem, n, x) for n, x in enumerate(outputs) if x.reduction}
    carried = (
        _as_output(states[n].operand, problem, outputs[n]) if n in states else x
        for n, x in enumerate(problem.outputs)
    )
    panels, made = _panels(plan, replace(problem, outputs=tuple(carried)), outputs, chooser)
    suffixes, is_whole = {part: f"_{place}" for place, part in enumerate(made)}, len(panels) == 1
    for part, offsets, row, column in panels:
        plan.include(made[part].plan, offsets, suffixes[part])
        for number, (source, shape) in made[part].partials.items():
            (_, reduction, axis), source = outputs[number], replace(source, name=source.name + suffixes[part])
            assert reduction is not None
            is_final = is_whole and axis is not None
            target = _as_dense(problem if is_final else part).outputs[number]
            plan.alias("folded", Ref(target.name, offsets.get(target.name, 0)))
            target = replace(target if axis == -2 else target.transposed(), name="folded")
            start, pitch = row if axis == -2 else column, problem.n * (axis is None)
            origin = start + row * pitch
            passes.fold(
                plan, Fold(reduction, Partials(source, shape), target, is_final, start > 0, origin, pitch)
            )
    for number, (state, (*batch, _, lines)) in states.items():
        (_, reduction, axis), target = outputs[number], _as_dense(problem).outputs[number]
        assert reduction is not None
        if axis is None:
            passes.fold(plan, Fold(reduction, Partials(state.transposed(), (*batch, lines, 1)), target, True))
        elif not is_whole:
            target = target if axis == -2 else target.transposed()
            passes.fold(plan, Fold(reduction, states[number], target, True))


def _state(plan: Builder, problem: Problem, number: int, output: Output) -> Partials:
    """Reserves a reduction's state between panels: one partial result for each row, or for each column."""
    shape = (*_as_dense(problem).batch, 1, problem.n if output.axis == -2 else problem.m)
    layout = staged(f"state{number}", PAIR, shape, row_bytes=PAIR.itemsize)
    return Partials(replace(plan.matrices(layout), row_stride=0), shape)


def _as_output(state: Operand, problem: Problem, output: Output) -> Operand:
    """A state in its output's place, where cutting the problem into panels cuts it too."""
    state = replace(state, batch_strides=(0,)) if problem.ragged == "m" else state
    return state if output.axis == -2 else state.transposed()


def _panels(
    plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser
) -> tuple[list[Panel], dict[Problem, _Made]]:
    """The panels, and the steps of each distinct one. The GEMM makes the outputs of all or of none."""
    panels = list(grid_of_panels(problem, FUSED_PANEL)) if plan.any_gpu else []
    parts = dict.fromkeys(panel.problem for panel in panels)
    fused = {part: made for part in parts if (made := _fused(plan.gpu, part, outputs, chooser))}
    if parts and len(fused) == len(parts):
        return panels, fused
    panels = list(grid_of_panels(gathered.copied(plan, problem), GPU_PANEL if plan.any_gpu else CPU_PANEL))
    parts = dict.fromkeys(panel.problem for panel in panels)
    return panels, {part: _in_two_steps(plan.any_gpu, part, outputs, chooser) for part in parts}


def rounded_once(plan: Builder, problem: Problem, chooser: Chooser) -> Problem:
    """Under "float8", a GPU quantises the factors once for all panels. Its GEMM may then make the outputs."""
    if plan.any_gpu is None or problem.precision != "float8" or problem.ragged == "k" or chooser.is_pinned:
        return problem
    return float8.rounded(plan, gathered.copied(plan, problem))


def paired(
    plan: Builder, problem: Problem, second: Problem, outputs: Sequence[Output], chooser: Chooser
) -> bool:
    """Adds one launch that makes the outputs of two products, if there is one."""
    passes = passes_for("outputs", plan.any_gpu)
    return plan.any_gpu is not None and passes.paired(plan, problem, second, outputs, chooser)


def fused_ragged(
    plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser, twin: Operand | None = None
) -> bool:
    """Adds the steps in which the GEMM of a ragged M makes the outputs, if it can."""
    passes = passes_for("outputs", plan.any_gpu)
    return plan.any_gpu is not None and passes.fused_ragged(plan, problem, outputs, chooser, twin)


def emit_halves(plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser) -> None:
    """For a ragged product whose `b` has two halves along N. The epilogue gets a sum from each.

    `problem` has all of `b`, and matrices half as wide as outputs. Zero sums must give zeros.
    """
    half = replace(problem, n=problem.n // 2)
    twin = None if problem.is_quantized else columns_from(plan, half.b, half.n)
    if twin and fused_ragged(plan, half, outputs, chooser, twin):
        return
    # On a GPU the pass would otherwise move twice the bytes.
    dtype = problem.out.dtype if plan.any_gpu and chooser.may_round else problem.scalar_type
    sums = _emit_sums(plan, problem.summed_into(problem.out), dtype, chooser)
    inputs = (*problem.inputs[:2], replace(columns_from(plan, sums, half.n), role="argument"))
    rest = _as_dense(replace(half, inputs=inputs))
    passes_for("outputs", plan.any_gpu).from_sums(plan, rest, outputs, sums)


def columns_from(plan: Builder, whole: Operand, first: int) -> Operand:
    """A matrix from that column on."""
    name, offset = f"{whole.name} right", first * whole.column_stride * whole.dtype.itemsize
    plan.alias(name, Ref(whole.name, offset))
    return replace(whole, name=name, alignment=math.gcd(whole.alignment, offset))


class _Made(NamedTuple):
    """One panel's steps, and the partial reductions that they leave, by the outputs' numbers."""

    plan: Plan
    partials: dict[int, Partials]


def _fused(gpu: Gpu, part: Problem, outputs: Sequence[Output], chooser: Chooser) -> _Made | None:
    plan = Builder(gpu)
    left = passes_for("outputs", gpu).fused(plan, part, outputs, chooser)
    return None if left is None else _Made(plan.finish(), left)


def _in_two_steps(gpu: Gpu | None, part: Problem, outputs: Sequence[Output], chooser: Chooser) -> _Made:
    plan, dense = Builder(gpu), _as_dense(part)
    product = replace(part, inputs=tuple(x for x in part.inputs if x.role != "argument"))
    sums = _emit_sums(plan, product, part.scalar_type, chooser)
    arguments = tuple(x for x in dense.inputs if x.role == "argument")
    rest = replace(dense, inputs=(*dense.inputs[:2], *arguments), alpha="one", beta="zero")
    left = passes_for("outputs", gpu).from_sums(plan, rest, outputs, sums)
    return _Made(plan.finish(), left)


def _emit_sums(plan: Builder, problem: Problem, dtype: DType, chooser: Chooser) -> Operand:
    """Adds the ordinary product, with a result of that type in scratch, and gives that."""
    sums = plan.matrices(staged("sums", dtype, _as_dense(problem).result_shape))
    out = replace(sums, name="out", batch_strides=(0,) if problem.ragged == "m" else sums.batch_strides)
    plan.alias("out", Ref("sums"))
    plan.include(chooser.plan(replace(problem, outputs=(out,))), {}, "_product")
    return sums


def _as_dense(problem: Problem) -> Problem:
    """A dense problem with the same result. The groups of a ragged M share one matrix."""
    if problem.ragged != "m":
        return problem
    return problem.map_operands(lambda each: replace(each, batch_strides=()), batch=(), ragged=None)
