"""The CPU's passes for an epilogue with several outputs. See `backends/outputs.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.fusion import Fusion, further_inputs
from gemmsmith.backends.cpu.memory import Array, Layout
from gemmsmith.backends.outputs import Fold, Partials, partials
from gemmsmith.core.formula import INDICES, Output, Reduction
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Ref

_MICROSECONDS_PER_ELEMENT = 0.002


def from_sums(
    plan: Builder, problem: Problem, outputs: Sequence[Output], sums: Operand
) -> dict[int, Partials]:
    shape, names = problem.result_shape, further_inputs(problem)
    left = {n: partials(plan, problem, n, x, (1, 1)) for n, x in enumerate(outputs) if x.reduction}
    targets = [left.get(n, (operand, shape)) for n, operand in enumerate(problem.outputs)]
    layouts = {x.name: Layout.of(x, shape) for x in problem.epilogue_inputs if not x.is_number}
    source, places = Layout.of(sums, shape), [Layout.of(*target) for target in targets]
    problems = [replace(problem, function=output.function) for output in outputs]

    def start(stream: int, address: int, *given: Any) -> None:
        for output, own, place, target in zip(outputs, problems, places, given, strict=False):
            values, function = source.at(address), output.function
            if function.steps or function.result:
                values = values.copy()
                Fusion(own, layouts, given[len(outputs) :]).finish(values, (slice(None),) * len(shape))
            if output.reduction is not None:
                _reduce(
                    values.mT if output.axis == -2 else values, output.reduction, place.at(target)[..., 0, :]
                )
            else:
                convert(values, place.at(target))

    refs = [Ref(name) for name in (sums.name, *(operand.name for operand, _ in targets), *names)]
    time = _MICROSECONDS_PER_ELEMENT * problem.batch_count * problem.m * problem.n * len(outputs)
    plan.call("outputs", lambda: np.errstate(all="ignore")(start), refs, time, "one pass makes the outputs")
    return left


def _reduce(values: Array, kind: Reduction, pairs: Array) -> None:
    """Along the last axis."""
    if kind == "sum":
        pairs[...] = values.astype(np.result_type(values, np.float64), copy=False).sum(-1)
        return
    values = values.real
    if kind == "logsumexp":
        top = values.max(-1, keepdims=True)
        terms = np.exp(values - np.where(np.isfinite(top), top, 0))
        pairs.real, pairs.imag = top[..., 0], terms.astype(np.float64, copy=False).sum(-1)
        return
    values = -values if kind in ("min", "argmin") else np.abs(values) if kind == "absmax" else values
    first = values.argmax(-1, keepdims=True)
    pairs.real, pairs.imag = np.take_along_axis(values, first, -1)[..., 0], first[..., 0]


def fold(plan: Builder, fold: Fold) -> None:
    kind, (operand, shape) = fold.reduction, fold.source
    source, target = Layout.of(operand, shape), Layout.of(fold.target, (*shape[:-2], 1, shape[-1]))

    def start(stream: int, partial: int, address: int) -> None:
        pairs, out = source.at(partial).copy(), target.at(address)
        if kind in INDICES:
            pairs.imag += fold.origin + np.arange(shape[-1]) * fold.pitch
        joined = _joined(np.concatenate([out, pairs], -2) if fold.continues else pairs, kind)
        if not fold.is_final:
            out[...] = joined
        elif kind == "sum":
            convert(joined, out)
        elif kind == "logsumexp":
            convert(joined.real + np.log(joined.imag), out)
        else:
            convert(joined.imag if kind in INDICES else -joined.real if kind == "min" else joined.real, out)

    refs = [Ref(operand.name), Ref(fold.target.name)]
    plan.call("fold", lambda: np.errstate(all="ignore")(start), refs, _MICROSECONDS_PER_ELEMENT * shape[-1])


def _joined(pairs: Array, kind: Reduction) -> Array:
    """Along the axis -2, on which indices rise."""
    if kind not in ("sum", "logsumexp"):
        return np.take_along_axis(pairs, pairs.real.argmax(-2, keepdims=True), -2)
    joined: Array = pairs.sum(-2, keepdims=True)
    if kind == "logsumexp":
        joined.real = top = pairs.real.max(-2, keepdims=True)
        weights = np.where(pairs.real == top, 1, np.exp(pairs.real - top))
        joined.imag = (pairs.imag * weights).sum(-2, keepdims=True)
    return joined
