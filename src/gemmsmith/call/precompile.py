"""Builds the kernels that a call would need at other numbers of rows."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.library import Library
from gemmsmith.call import routing
from gemmsmith.call.adopt import Adopted
from gemmsmith.call.call import SCALARS, Call
from gemmsmith.call.caller import prepared_for
from gemmsmith.call.describe import describe
from gemmsmith.call.output_plans import PlannedOutputs
from gemmsmith.call.outputs import has_outputs, out_names, outputs_of
from gemmsmith.call.prepared import Runner
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.view import View
from gemmsmith.dispatch.ranking import preferred
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.planner.steps import Kernel, Plan, Step
from gemmsmith.runtime.gpu import Gpu

# Each is planned, which takes milliseconds.
_MOST_SIZES = 1 << 17


def check_rows(rows: Any) -> list[int]:
    """The distinct numbers of rows, in order."""
    try:
        given = list(itertools.islice(rows, _MOST_SIZES + 1))
        numbers = sorted(set(map(operator.index, given)))
    except TypeError:
        raise ArgumentTypeError(f"rows must hold integers, as range(1, 513) does, but is {rows!r}") from None
    if len(given) > _MOST_SIZES:
        raise ArgumentError(f"rows has more than {_MOST_SIZES} numbers, and each of them has to be planned")
    if numbers and numbers[0] < 0:
        raise ArgumentError(f"a number of rows cannot be negative, as {numbers[0]} is")
    return numbers


class Part(NamedTuple):
    """A call, or one of a layer's."""

    # It compiles nothing.
    plan: Callable[[], Plan]
    prepare: Callable[[], Runner]

    @staticmethod
    def of(call: Call, library: Library, gpu: Gpu | None) -> Part:
        def plan() -> Plan:
            if has_outputs(call):
                return PlannedOutputs(call, gpu).plan
            result, problem, _ = describe(call, gpu)
            if problem is not None:
                return preferred(problem, gpu, call.options.impl, call.pin)[1]
            return Plan(()) if 0 in result.shape else routing.candidate(call, gpu).plan

        return Part(plan, lambda: prepared_for(call, library, gpu))


def product_at_rows(adopted: Adopted) -> Callable[[int], list[Part]]:
    call, _, library, gpu = adopted
    # It raises for whatever is wrong with the call itself.
    (PlannedOutputs if has_outputs(call) else describe)(call, gpu)
    resized = _Resized(call)
    return lambda rows: [Part.of(resized.to(rows), library, gpu)]


def build_for_rows(
    parts_at: Callable[[int], list[Part]], gpu: Gpu | None, rows: Sequence[int], progress: Progress
) -> int:
    """Compiles and loads what each number of rows needs, and gives the number of GPU kernels."""
    # The numbers of rows that run the same things. Code for the CPU is known only once a plan is bound.
    alike: dict[object, list[int]] = {}
    kernels: dict[Kernel, None] = {}
    for done, count in enumerate(rows):
        progress("planning", done, len(rows))
        if gpu is None:
            alike[count] = [count]
        elif steps := tuple(step for part in parts_at(count) for step in part.plan().steps):
            alike.setdefault(_work(steps), []).append(count)
            kernels.update(dict.fromkeys(Plan(steps).kernels()))
    # The tuner's package is slow to import.
    from gemmsmith.dispatch.tuning import workers

    workers.compile_kernels(gpu, kernels, progress)
    loaded: set[Kernel] = set()
    for done, (work, counts) in enumerate(alike.items()):
        progress("loading", done, len(alike))
        for count in counts:
            steps = tuple(step for part in parts_at(count) for step in part.prepare().steps)
            loaded.update(Plan(steps).kernels())
            # Otherwise the first choice could not be bound, and the others may fall back differently.
            if _work(steps) == work:
                break
    return len(loaded)


def _work(steps: Iterable[Step]) -> frozenset[object]:
    return frozenset((step.name, *step.operation.kernels()) for step in steps)


class _Resized:
    """An adopted call at other numbers of rows. Whatever has a row for each of `a`'s follows it."""

    def __init__(self, call: Call) -> None:
        self._call, a, b = call, call.terms["a"], call.terms["b"]
        if len(a.shape) < 2:
            raise ArgumentError(f"a needs an axis of rows to vary, but its shape is {a.shape}")
        if a.structure or b.mirrors_a:
            raise ArgumentError("the rows of a structured a cannot vary alone")
        self._rows = a.shape[-2]
        if not self._rows:
            raise ArgumentError("a has no rows, which leaves its layout open: give it a few")
        # By name, the axis that follows, and how many rows each of its entries stands for.
        self._axes = {"a": (-2, 1)}
        if call.ragged == "k":
            self._axes["b"] = (-2, 1)
            return
        rows_axis = -1 if len(b.shape) == 1 else -2
        if has_outputs(call):
            for name, output in zip(out_names(call), outputs_of(call).parts, strict=False):
                if output.reduction is None:
                    self._axes[name] = (rows_axis, 1)
                elif output.axis == -1 and rows_axis == -2:
                    self._axes[name] = (-1, 1)
            call = call.without(*out_names(call))
        for name, view in call.views.items():
            is_per_group = call.ragged and name == "bias"
            if name not in ("a", "b", "ends", "scale_b", *SCALARS) and not is_per_group:
                self._add(name, view, -2 if name == "scale_a" else rows_axis)

    def _add(self, name: str, view: View, axis: int) -> None:
        if len(view.shape) < -axis:
            return
        if self._rows == 1 and name != "out":
            raise ArgumentError(
                f"with one row in a, {name} of shape {view.shape} may have a row for each or one for all: "
                "give a at least two rows"
            )
        if view.shape[axis] == self._rows:
            self._axes[name] = (axis, 1)
        elif name == "scale_a" and view.shape[-1] > 1:
            self._axes[name] = (axis, SCALE_BLOCK)

    def to(self, rows: int) -> Call:
        terms = self._call.terms
        return self._call.with_terms(
            {
                name: stretched(terms[name], axis, ceildiv(rows, span))
                for name, (axis, span) in self._axes.items()
            }
        )


def stretched(view: View, axis: int, length: int) -> View:
    """With that length along one axis. Packed axes stay packed, and a slice of a buffer keeps its strides."""
    shape, strides = list(view.shape), list(view.strides)
    before, shape[axis] = shape[axis], length
    if (stored := view.quantization) is not None:
        matrix = stored._replace(columns=length) if stored.is_transposed else stored._replace(rows=length)
        steps = tuple(step // stored.nbytes * matrix.nbytes for step in strides)
        return view._replace(shape=tuple(shape), strides=steps, quantization=matrix)
    if before == 1:
        # Libraries give such an axis any stride.
        inner = abs(strides[-1]) * shape[-1] if axis == -2 and shape[-1] > 1 else 1
        strides[axis] = max(strides[axis], inner)
    step = abs(strides[axis])
    others = (x for x in range(-len(shape), 0) if x != axis and shape[x] > 1)
    outer = [x for x in others if abs(strides[x]) >= step * before > 0]
    pitch = min((abs(strides[x]) for x in outer), default=0)
    is_packed = pitch == step * before and all(strides[x] % before == 0 for x in outer)
    for x in outer:
        strides[x] = (
            strides[x] // before * length if is_packed else strides[x] * ceildiv(step * length, pitch)
        )
    return view._replace(shape=tuple(shape), strides=tuple(strides))
