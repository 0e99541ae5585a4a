"""The family "blas": every algorithm for the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends import gathered
from gemmsmith.backends.cpu import (
    costs,
    decoding,
    engines,
    fixed_order,
    generated,
    library,
    matvec,
    panels,
    routines,
)
from gemmsmith.backends.cpu import structured as passes
from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.engines import Engine
from gemmsmith.backends.cpu.memory import Layout
from gemmsmith.backends.cpu.native import tiny
from gemmsmith.backends.quantized import float8
from gemmsmith.backends.structured import vendor
from gemmsmith.backends.structured.expansion import Diagonal, Expanded, diagonals
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import CPU, View
from gemmsmith.planner.algorithm import Algorithm, Candidate, Knobs, Rejected, offer
from gemmsmith.planner.builder import Builder, scalar_ref
from gemmsmith.planner.steps import Ref, Run, bind
from gemmsmith.runtime.native import compiler

_MOST_GROUP_PLANS = 512
_MICROSECONDS_PER_PANEL = 20


class Direct(Algorithm[Problem]):
    """One BLAS call for each matrix, on the caller's memory."""

    family, name = "blas", "direct"

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        call = fixed_order.UNORDERED if fixed_order.is_needed(problem) else _direct_call(problem)
        if isinstance(call, str):
            raise Rejected(call)
        copied = ["out"] if problem.c and not problem.out_is_c else []
        plan.call(
            self.name,
            lambda: _DirectProduct(problem, call).run,
            panels.blas_refs(problem),
            costs.estimate(
                problem, costs.DIRECT_BATCH if problem.batch else costs.DIRECT, problem.scalar_type, copied
            ),
            f"{call} of {library.load().name}"
            + f" on each of {problem.batch_count} matrices" * bool(problem.batch),
            ["copies c into out first"] * len(copied),
        )


def _direct_call(problem: Problem) -> routines.Call | str:
    """The call, or why there is none."""
    dtype = problem.scalar_type
    if any(operand.dtype is not dtype for operand in (problem.a, problem.b, problem.out)):
        return "BLAS needs a, b and out all of the type that it sums in"
    if dtype.name not in routines.PREFIXES:
        return f"BLAS has no {dtype} product"
    if problem.is_fused:
        return "BLAS has no scales, bias or epilogue"
    if problem.has_device_scalar:
        return "it takes alpha and beta as numbers"
    operands = problem.operands()
    matrices = (routines.Matrix.of(*operands[name]) for name in ("a", "b", "out"))
    return routines.match(dtype.name, *matrices) or (
        "BLAS needs row- or column-major matrices within its index range, "
        "and conjugates only those of the other order than out"
    )


class _DirectProduct:
    def __init__(self, problem: Problem, call: routines.Call) -> None:
        self._call, self._batch = call, problem.batch
        self._layouts = {name: Layout.of(*described) for name, described in problem.operands().items()}
        self._strides = [self._layouts[name].strides or () for name in ("a", "b", "out")]
        self._c_to_copy = None if problem.out_is_c else problem.c

    def run(self, stream: int, a: int, b: int, c: int, out: int, alpha: Any, beta: Any) -> None:
        if self._c_to_copy is not None:
            self._copy(c, out, conjugate=self._c_to_copy.conjugated)
        if not self._batch:
            self._call(a, b, out, alpha, beta)
            return
        for at_a, at_b, at_out in routines.batch_offsets(self._batch, self._strides):
            self._call(a + at_a, b + at_b, out + at_out, alpha, beta)

    def _copy(self, c: int, out: int, *, conjugate: bool) -> None:
        with np.errstate(all="ignore"):
            convert(self._layouts["c"].at(c), self._layouts["out"].at(out), conjugate=conjugate)


class _Way(NamedTuple):
    engine: Engine
    cost: costs.Cost
    # Whether it scales the product in a temporary array.
    temporary: bool = False


class InPanels(Algorithm[Problem]):
    """An engine on panels of bounded size. `way` chooses it, or raises `Rejected`."""

    family = "blas"

    def __init__(self, name: str, way: Callable[[Problem], _Way]) -> None:
        self.name, self._way = name, way

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        engine, cost, temporary = self._way(problem)
        engine = engines.exact(engine, problem)
        copied, copies = panels.copies(problem, engine)
        copied += ["out"] * (temporary + 2 * engines.multiplies_bytes(problem))
        copies += ["scales the product in a temporary"] * temporary
        time = costs.estimate(problem, cost, engine.dtype, copied)
        panels.emit(plan, self.name, problem, engine, time, engine.description, copies)


class GramInPanels(Algorithm[Problem]):
    """BLAS on the panels of a `gram` up to its diagonal, with no temporary of the result's size."""

    family, name = "blas", "gram_panels"

    def avoid(self, problem: Problem, gpu: Any) -> str | None:
        if problem.m > panels.mirrored_side(problem) or _is_complex_symmetric(problem):
            return None
        return "the result is one panel, so it saves nothing"

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        engine, cost, _ = _numpy(problem)
        engine = engines.exact(engine, problem)
        side, (copied, copies) = panels.mirrored_side(problem), panels.copies(problem, engine)
        count = ceildiv(problem.m, side)
        half = costs.Cost(
            _MICROSECONDS_PER_PANEL * count**2,
            cost.per_matrix,
            cost.flops_per_microsecond * 2 * count / (count + 1),
        )
        time = costs.estimate(problem, half, engine.dtype, [*copied, "out"])
        note = f"{engine.description}, on the panels of side {side} up to the diagonal"
        panels.emit(plan, self.name, problem, engine, time, note, copies, mirrors=True)


def _is_complex_symmetric(problem: Problem) -> bool:
    return problem.product.is_complex and problem.a.conjugated == problem.b.conjugated


def _scale(problem: Problem) -> _Way:
    return _Way(
        replace(engines.numpy(problem.scalar_type), description="no product: beta * c, elementwise"),
        costs.NUMPY,
    )


def _gemm(problem: Problem) -> _Way:
    dtype = _working_type(problem)
    if dtype.name not in routines.PREFIXES:
        raise Rejected(f"BLAS has no {dtype} product")
    return _Way(engines.gemm(dtype), costs.GEMM)


def _numpy(problem: Problem) -> _Way:
    dtype = _working_type(problem)
    cost = costs.NUMPY_INTEGERS if dtype.is_integer else costs.NUMPY
    scales = problem.alpha != "one" or problem.c is not None
    return _Way(engines.numpy(dtype), cost, temporary=scales)


def _tiny(problem: Problem) -> _Way:
    dtype = _working_type(problem)
    if dtype.is_integer:
        raise Rejected(f"it has no {dtype} product")
    if not tiny.fits(problem.m, problem.n, problem.k):
        raise Rejected(f"K, and one of M and N, must be at most {tiny.MOST_IN_REGISTERS}")
    if not compiler.available():
        raise Rejected(compiler.MISSING)
    return _Way(engines.tiny(dtype), costs.TINY)


def _pairwise(problem: Problem) -> _Way:
    # Offering both would let M, or a tuning record, choose between two orders.
    if not fixed_order.is_needed(problem) or compiler.available():
        raise Rejected("it stands in for `blocked` only where llvmlite is missing")
    return _Way(fixed_order.pairwise(problem.accumulator), costs.PAIRWISE)


def _working_type(problem: Problem) -> DType:
    """The type that a library's engine multiplies in. None of them has a fixed order of summation."""
    if fixed_order.is_needed(problem):
        raise Rejected(fixed_order.UNORDERED)
    return engines.exact_type(problem) if engines.multiplies_bytes(problem) else problem.accumulator


class Ragged(Algorithm[Problem]):
    """One ordinary product for each group, since the CPU can read the ends."""

    family, name = "blas", "ragged"

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        typical = _best(problem.group(ceildiv(problem.ragged_length, problem.batch_count)))
        step, plan.arithmetic = typical.plan.steps[-1], typical.arithmetic
        refs = {each.name: Ref(each.name) for each in (*problem.inputs, *problem.outputs)}
        values = {**refs, "alpha": scalar_ref(problem, "alpha"), "beta": scalar_ref(problem, "beta")}
        note = f"one product for each group; for an average one, {step.note}"
        time = problem.batch_count * typical.microseconds
        plan.call(
            self.name,
            lambda: _Groups(problem, list(values)).run,
            list(values.values()),
            time,
            note,
            step.copies,
        )


class _Groups:
    """Its scratch depends on the ends, so each run finds its own."""

    def __init__(self, problem: Problem, names: list[str]) -> None:
        self._problem, self._names, axis = problem, names, problem.ragged or ""
        # For each array's value, its place, and its bytes from one group to the next and along the axis.
        self._steps = [
            (names.index(each.name), each.batch_strides[0] * each.dtype.itemsize, each.bytes_along(axis))
            for each, _ in problem.operands().values()
        ]
        self._bound = functools.lru_cache(_MOST_GROUP_PLANS)(functools.partial(_bound_group, problem, names))

    def run(self, stream: int, *values: Any) -> None:
        problem, given = self._problem, dict(zip(self._names, values, strict=True))
        stored = View(
            given[problem.ends.name], problem.batch, problem.ends.batch_strides, problem.ends.dtype, CPU
        )
        ends = [
            min(max(end - problem.origin, 0), problem.ragged_length) for end in host_array(stored).tolist()
        ]
        groups = [
            (group, start, *self._bound(end - start))
            for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False))
            if end > start or problem.ragged == "k"
        ]
        _owner, scratch = host_memory(max((size for *_, size in groups), default=0))
        for group, start, run, _ in groups:
            moved = [*values, scratch]
            for place, by_group, by_index in self._steps:
                moved[place] += group * by_group + start * by_index
            run(stream, moved)
        if problem.ragged == "m" and ends[-1] < problem.m:
            out = problem.out
            result = View(given[out.name], (problem.m, problem.n), out.strides[1:], out.dtype, CPU)
            host_array(result)[ends[-1] :] = 0


def _bound_group(problem: Problem, names: list[str], size: int) -> tuple[Run, int]:
    plan = _best(problem.group(size)).plan
    return bind(plan, None, names), plan.scratch_bytes


def _best(problem: Problem) -> Candidate:
    offers = (offer(each, problem, None) for each in algorithms(problem))
    return min((each for each in offers if isinstance(each, Candidate)), key=lambda each: each.microseconds)


DENSE: Sequence[Algorithm[Problem]] = (
    Direct(),
    InPanels("gemm", _gemm),
    InPanels("numpy", _numpy),
    InPanels("tiny", _tiny),
    generated.Blocked(),
    generated.Streamed(),
    InPanels("pairwise", _pairwise),
)
GRAM, GRAM_IN_PANELS, MATVEC = generated.Gram(), GramInPanels(), matvec.Matvec()
EMPTY_SUM, RAGGED = (InPanels("scale", _scale),), (Ragged(),)


def algorithms(problem: Problem) -> Sequence[Algorithm[Problem]]:
    if problem.is_gathered:
        return gathered.general(problem, algorithms)
    # A group's own product expands only its own weights, and only if it has rows.
    if problem.ragged == "m" and not problem.a.quantization:
        return RAGGED
    if problem.precision == "float8" and not problem.ragged and float8.reject(problem) is None:
        # It gains no time here, but shows what the mode does to a model.
        return float8.general(problem, algorithms)
    if problem.is_quantized:
        return decoding.algorithms(problem, algorithms)
    if problem.ragged:
        return RAGGED
    if not problem.is_structured:
        return DENSE if problem.k else EMPTY_SUM
    own = vendor.routines(problem, passes.Blas(), passes)
    if diagonals(problem):
        return [*own, Diagonal("blas", passes)]
    if problem.a.structure or problem.b.structure:
        own.append(MATVEC)
    elif _is_complex_symmetric(problem):
        return [GRAM_IN_PANELS]
    else:
        own += [GRAM, GRAM_IN_PANELS]
    return [*own, *(Expanded(each, passes, _sums_alike(each, problem)) for each in DENSE)]


def _sums_alike(algorithm: Algorithm[Problem], problem: Problem) -> bool:
    """Whether it gives (i, j) and (j, i) of a `gram` the same bits."""
    is_ordered = problem.batch_invariant or algorithm.name == "tiny"
    return problem.accumulator.is_integer or (is_ordered and not problem.product.is_complex)
