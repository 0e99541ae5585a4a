"""Plans for an epilogue with several outputs, on any family.

The result is made a panel at a time. The tensor-core GEMM makes a panel's outputs itself. After any other
algorithm, one pass makes them from the panel's sums. Partial reductions are as in `kernels/outputs.py`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gemmsmith.backends import gathered
from gemmsmith.backends.quantized import float8
from gemmsmith.core import dtypes
from gemmsmith.core.formula import Output, Reduction
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.rewrites import grid_of_panels
from gemmsmith.planner.steps import Plan, Ref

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
    passes = importlib.import_module(f"gemmsmith.backends.{'tile' if plan.any_gpu else 'cpu'}.outputs")
    problem = rounded_once(plan, problem, chooser)
    # A reduction's state between panels: one partial result for each row, or for each column.
    batch, states = as_dense(problem).batch, {}
    for number, output in enumerate(outputs):
        if output.reduction:
            lines = problem.n if output.axis == -2 else problem.m
            layout = staged(f"state{number}", PAIR, (*batch, 1, lines), row_bytes=PAIR.itemsize)
            states[number] = Partials(replace(plan.matrices(layout), row_stride=0), layout.shape)

    def carried(number: int) -> Operand:
        if number not in states:
            return problem.outputs[number]
        state = replace(states[number].operand, batch_strides=states[number].operand.batch_strides or (0,))
        state = replace(state, batch_strides=state.batch_strides[: len(problem.batch)])
        return state if outputs[number].axis == -2 else state.transposed()

    whole = replace(problem, outputs=tuple(map(carried, range(len(outputs)))))
    panels = list(grid_of_panels(whole, FUSED_PANEL)) if plan.any_gpu else []
    made: dict[Problem, _Made | None] = dict.fromkeys(panel.problem for panel in panels)
    made = {part: _fused(plan, part, outputs, passes, chooser) for part in made}
    if not (made and all(made.values())):
        panels = list(grid_of_panels(gathered.copied(plan, whole), GPU_PANEL if plan.any_gpu else CPU_PANEL))
        made = dict.fromkeys(panel.problem for panel in panels)
        made = {part: _in_two_steps(plan, part, outputs, passes, chooser) for part in made}
    suffixes = {part: f"_{place}" for place, part in enumerate(made)}
    is_whole = len(panels) == 1
    for part, offsets, row, column in panels:
        own = made[part]
        assert own is not None
        plan.include(own.plan, offsets, suffixes[part])
        for number, (source, shape) in own.partials.items():
            (_, reduction, axis), source = outputs[number], replace(source, name=source.name + suffixes[part])
            assert reduction is not None
            is_final = is_whole and axis is not None
            target = (as_dense(problem) if is_final else as_dense(part)).outputs[number]
            plan.alias("folded", Ref(target.name, offsets.get(target.name, 0)))
            target = replace(target if axis == -2 else target.transposed(), name="folded")
            start, pitch = row if axis == -2 else column, problem.n * (axis is None)
            origin = start + row * pitch
            passes.fold(
                plan, Fold(reduction, Partials(source, shape), target, is_final, start > 0, origin, pitch)
            )
    for number, (state, (*_, lines)) in states.items():
        (_, reduction, axis), target = outputs[number], as_dense(problem).outputs[number]
        assert reduction is not None
        if axis is None:
            passes.fold(plan, Fold(reduction, Partials(state.transposed(), (*batch, lines, 1)), target, True))
        elif not is_whole:
            target = target if axis == -2 else target.transposed()
            passes.fold(plan, Fold(reduction, states[number], target, True))


def rounded_once(plan: Builder, problem: Problem, chooser: Chooser) -> Problem:
    """Under "float8", a GPU quantises the factors once for all panels. Its GEMM may then make the outputs."""
    if plan.any_gpu is None or problem.precision != "float8" or problem.ragged == "k" or chooser.is_pinned:
        return problem
    passes = importlib.import_module("gemmsmith.backends.tile.quantized")
    return float8.rounded(plan, gathered.copied(plan, problem), passes)


def paired(
    plan: Builder, problem: Problem, second: Problem, outputs: Sequence[Output], chooser: Chooser
) -> bool:
    """Adds one launch that makes the outputs of two products, if there is one."""
    if plan.any_gpu is None:
        return False
    passes = importlib.import_module("gemmsmith.backends.tile.outputs")
    return bool(passes.paired(plan, problem, second, outputs, chooser))


def fused_ragged(
    plan: Builder, problem: Problem, outputs: Sequence[Output], chooser: Chooser, twin: Operand | None = None
) -> bool:
    """Adds the steps in which the GEMM of a ragged M makes the outputs, if it can."""
    if plan.any_gpu is None:
        return False
    passes = importlib.import_module("gemmsmith.backends.tile.ragged_outputs")
    return bool(passes.fused(plan, problem, outputs, chooser, twin))


class _Made(NamedTuple):
    """One panel's steps, and the partial reductions that they leave, by the outputs' numbers."""

    plan: Plan
    partials: dict[int, Partials]


def _fused(
    whole: Builder, part: Problem, outputs: Sequence[Output], passes: Any, chooser: Chooser
) -> _Made | None:
    plan = Builder(whole.any_gpu)
    left = passes.fused(plan, part, outputs, chooser)
    return None if left is None else _Made(plan.finish(), left)


def _in_two_steps(
    whole: Builder, part: Problem, outputs: Sequence[Output], passes: Any, chooser: Chooser
) -> _Made:
    plan, dense = Builder(whole.any_gpu), as_dense(part)
    sums = plan.matrices(staged("sums", part.scalar_type, dense.result_shape))
    out = replace(sums, name="out", batch_strides=(0,) if part.ragged == "m" else sums.batch_strides)
    product = replace(part, inputs=tuple(x for x in part.inputs if x.role != "argument"), outputs=(out,))
    plan.alias("out", Ref("sums"))
    plan.include(chooser.plan(product), {}, "_product")
    arguments = tuple(x for x in dense.inputs if x.role == "argument")
    rest = replace(dense, inputs=(*dense.inputs[:2], *arguments), alpha="one", beta="zero")
    left = passes.from_sums(plan, rest, outputs, sums)
    return _Made(plan.finish(), left)


def as_dense(problem: Problem) -> Problem:
    """As far as the result goes. The groups of a ragged M share one matrix."""
    if problem.ragged != "m":
        return problem
    return problem.map_operands(lambda each: replace(each, batch_strides=()), batch=(), ragged=None)
