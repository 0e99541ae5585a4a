"""Calls whose epilogue has several outputs, or a reduction: their checks, their plan, and their hot path.

Such a call has `Outputs` as its function, a tuple as its `out_dtype`, and any `out` as its last terms.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_of
from gemmsmith.arrays.types import as_dtype
from gemmsmith.backends import outputs as planning
from gemmsmith.backends import softmax
from gemmsmith.backends.quantized import float8
from gemmsmith.call import epilogue
from gemmsmith.call.adopt import Adopted, adopt, adopt_out, resolve_stream
from gemmsmith.call.call import Call, Shape, argument_name
from gemmsmith.call.caller import probe
from gemmsmith.call.describe import Frame, describe, sums_integers, types_of
from gemmsmith.call.overlap import check_distinct, distances_in_reach, overlap
from gemmsmith.call.prepared import assign, assignment, borrow, lender
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import INDICES, ONE, ROW_PADDING, SUM, Formula, Output, Outputs, Step
from gemmsmith.core.integers import round_up
from gemmsmith.core.memo import Memo
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import Types, integer_range, real_part
from gemmsmith.core.view import View, dense_strides
from gemmsmith.dispatch.ranking import Pin, choose, preferences, rank
from gemmsmith.epilogue import derivatives, ops
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Plan, Ref, bind, program
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.native.program import Program

_OF_NOTHING = {"sum": 0.0, "logsumexp": -math.inf}
# The factors of a second product.
SECOND = ("a2", "b2")


def has_outputs(call: Call) -> bool:
    function: Any = call.function
    return type(function) is Outputs


def outputs_of(call: Call) -> Outputs:
    function: Any = call.function
    assert type(function) is Outputs
    return function


def with_outputs(call: Call, outputs: Outputs, out_dtypes: tuple[DType | None, ...]) -> Call:
    function: Any = outputs
    return call._replace(function=function, out_dtype=out_dtypes)


def separated(given: Call) -> tuple[Call, tuple[Any, ...] | None]:
    """A user's call with a type or None for each output, and without its `out`, which comes as a tuple."""
    outputs, out = outputs_of(given), given.terms.get("out")
    if out is not None:
        out = _one_each("out", out if outputs.is_tuple else (out,), outputs)
    return given.without("out")._replace(out_dtype=output_types(outputs, given.out_dtype, as_dtype)), out


def output_types(outputs: Outputs, given: Any, convert: Callable[[Any], DType]) -> tuple[DType | None, ...]:
    """From `out_dtype`. One type for a tuple is that of its matrices."""
    if not isinstance(given, (tuple, list)):
        given = [None if x.reduction and outputs.is_tuple else given for x in outputs.parts]
    return tuple([None if x is None else convert(x) for x in _one_each("out_dtype", given, outputs)])


def _one_each(name: str, given: Any, outputs: Outputs) -> tuple[Any, ...]:
    if not isinstance(given, (tuple, list)) or len(given) != len(outputs.parts):
        raise ArgumentError(f"{name} must be a tuple of {len(outputs.parts)}, as the epilogue returns")
    return tuple(given)


@functools.lru_cache(maxsize=256)
def merged(outputs: Outputs, more: int = 0) -> Formula:
    """One formula with every step of the outputs, and that many further inputs. It decides the types."""
    formulas, count = [as_function(x.function) for x in outputs.parts], outputs.inputs
    return trace(lambda *inputs: [each(*inputs[:count]) for each in formulas] and inputs[0], count - 1 + more)


def ordinary(call: Call) -> Call:
    """An ordinary call with the same shapes and types as one with several outputs."""
    function = merged(outputs_of(call))
    if second_of(call) is not None:
        call, function = call.without(*SECOND), _without_last_input(function)
    elif outputs_of(call).has_halves:
        function = _without_last_input(function)
    return call._replace(function=function, out_dtype=None)


@functools.lru_cache(maxsize=256)
def _without_last_input(function: Formula) -> Formula:
    return trace(lambda *inputs: as_function(function)(*inputs, inputs[0]), function.inputs - 2)


def second_of(call: Call) -> Call | None:
    """Its second product, if it has one."""
    names = {name: f"{name}2" if f"{name}2" in call.terms else name for name in "ab"}
    if names == {"a": "a", "b": "b"}:
        return None
    marks = {name: call.marks[own] for name, own in names.items() if own in call.marks}
    terms = {name: call.terms[own] for name, own in names.items()}
    return Call(call.kind, terms, marks, call.options, stream=call.stream)


class Result(NamedTuple):
    shape: Shape
    dtype: DType
    # The axes of the product that it reduces, counted from the end.
    axes: tuple[int, ...]


def results(call: Call, shape: Shape, vectors: int, types: Types) -> list[Result]:
    """Those of a product of this shape, of whose factors so many are vectors."""
    found = []
    for place, (output, dtype) in enumerate(zip(outputs_of(call).parts, call.out_dtype, strict=True)):
        kind, name = output.reduction, f"output {place}"
        axes = () if kind is None else (-2, -1)[vectors:] if output.axis is None else (output.axis,)
        if axes and axes[0] < vectors - 2:
            raise ArgumentError(f"{name} reduces axis {axes[0]}, which a product with a vector has dropped")
        is_complex = types.scalar.is_complex and not (kind == "absmax" or output.function.makes_real)
        usual = types.scalar if kind else types.result
        if kind not in (None, "sum") and is_complex:
            raise ArgumentTypeError(f"{name} is the {kind} of complex numbers, which have no order")
        length = math.prod(shape[axis] for axis in axes)
        if kind is not None and kind not in _OF_NOTHING and length == 0:
            raise ArgumentError(f"{name} is the {kind} of no values, since the product's shape is {shape}")
        dtype = dtype or (dtypes.int64 if kind in INDICES else usual if is_complex else real_part(usual))
        if kind in INDICES:
            if dtype not in (dtypes.int32, dtypes.int64) or length - 1 > integer_range(dtype)[-1]:
                raise ArgumentTypeError(f"{name} is an index, so it needs int64, or int32 if that holds it")
        elif not (dtype.is_complex or not is_complex) or not _takes_floats(dtype):
            raise ArgumentTypeError(
                f"{name} is finished in {types.scalar}, so it cannot be stored as {dtype}"
            )
        kept = tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in axes)
        if outputs_of(call).is_softmax and not axes:
            kept = (*kept[:-1], round_up(kept[-1], ROW_PADDING))
        if outputs_of(call).has_halves:
            kept = (kept[0], kept[1] // 2)
        if outputs_of(call).beside and not place:
            kept = (kept[0], 2 * kept[1])
        found.append(Result(kept, dtype, axes))
    return found


def _takes_floats(dtype: DType) -> bool:
    refused = dtypes.bool_, dtypes.tfloat32, dtypes.float8_e8m0fnu
    return dtype not in refused and (dtype.itemsize == 1 or not dtype.is_integer)


def _out_name(place: int) -> str:
    return f"out[{place}]"


def _constant(number: float, inputs: int = 1) -> Formula:
    return Formula(inputs, (Step("constant", (), repr(number)),), inputs)


class PlannedOutputs:
    """An adopted call, checked and planned. Nothing is compiled."""

    def __init__(self, call: Call, gpu: Gpu | None) -> None:
        outputs, call, self.gpu = outputs_of(call), call.without_owners(), gpu
        # The ordinary products that leave its panels' sums, and those that its fused GEMMs would be like.
        self._summed: list[Problem] = []
        self._fused: list[Problem] = []
        given = [call.terms[name] for name in map(_out_name, range(len(outputs.parts))) if name in call.terms]
        self.call = call = call.without(*map(_out_name, range(len(given))))
        plain = ordinary(call)
        product, types = describe(plain, gpu).result, types_of(plain)
        for place, (view, dtype) in enumerate(zip(given, call.out_dtype, strict=False)):
            if dtype not in (None, view.dtype):
                raise ArgumentTypeError(f"out_dtype[{place}] is {dtype}, but out[{place}] holds {view.dtype}")
        if given:
            call = call._replace(out_dtype=tuple(view.dtype for view in given))
        vectors = sum(len(call.terms[name].shape) == 1 for name in "ab")
        self.device, self._results = product.device, results(call, product.shape, vectors, types)
        self._is_allocating = not given
        # The product's shape, with the outputs' types.
        self.result = product._replace(dtype=tuple(x.dtype for x in self._results))  # type: ignore[arg-type]
        self._outs = given or [
            View(0, x, dense_strides(x), dtype, self.device) for x, dtype, _ in self._results
        ]
        for place, view in enumerate(given):
            _check_out(_out_name(place), view, self._results[place].shape)
        # Each pair of an array and a later `out`, by their places among the values, and when they may meet.
        views = [*call.terms.values(), *given]
        self._hazards = [
            (first, second, *distances_in_reach(views[first], views[second]), views[first], views[second])
            for second in range(len(call.terms), len(views))
            for first in range(second)
            if isinstance(views[first], View)
        ]
        if outputs.has_halves or outputs.beside:
            self._plan_halves(plain)
            return

        parts = [x._replace(axis=None) if vectors else x for x in outputs.parts]
        parts = [x._replace(function=_prepared(x, types)) for x in parts]
        # As arguments, the outputs' axes are merged along with all the others.
        spread = [
            _spread(view, x.axes, product.shape) for view, x in zip(self._outs, self._results, strict=True)
        ]
        plain, self._second = call._replace(function=merged(outputs)), self._place_second(outputs)
        # The second product's sums are an argument too, but none that a run brings.
        inner = [] if self._second is None else [argument_name(outputs.inputs - 2)]
        plain = plain.with_terms({name: self._second.terms["out"] for name in inner if self._second})
        plain = plain.with_epilogue(merged(outputs, len(spread)), *spread)._replace(out_dtype=types.scalar)
        keeps_batch = vectors > 0 or any(product.shape[axis] == 1 for x in self._results for axis in x.axes)
        described = describe(plain, gpu, keeps_batch and any(x.reduction for x in parts))
        problem = described.problem
        if problem is not None and sums_integers(plain):
            # An index or a greatest value must tell every two sums apart.
            problem = replace(problem, scalar_type=dtypes.float64)
            parts = [x._replace(function=epilogue.with_exact_remainders(x.function)) for x in parts]
        self._frame = Frame(plain.without(*inner), described._replace(problem=problem), gpu)
        plan, self._names = Builder(gpu), plain.argument_names[-len(spread) :]
        if gpu is not None and problem is not None and problem.precision == "float8":
            problem = float8.for_outputs(problem, 1 + len(inner), gpu, self._ranked)
            if problem.precision != "float8":
                self._fused.clear()
        if problem is None:
            self._emit_empty(plan)
        elif outputs.is_softmax:
            self._emit_softmax(plan, problem)
        elif inner:
            self._emit_pair(plan, problem, parts, *inner)
        else:
            self._emit(plan, problem, parts)
        self._scalar_type = types.scalar if problem is None else problem.scalar_type
        self.plan, self.products = plan.finish(), self._summed or self._fused

    def _emit(self, plan: Builder, problem: Problem, parts: list[Output]) -> None:
        if self.call.ragged == "m" and not problem.ragged:
            # There are no groups, so every row is zero, and the problem has lost its arguments.
            parts = [x._replace(function=_constant(0.0)) for x in parts]
            views = [
                _spread(v, x.axes, (problem.m, problem.n))
                for v, x in zip(self._outs, self._results, strict=True)
            ]
            found = {
                name: Operand(x.dtype, (), x.strides[0], x.strides[1], name=name)
                for name, x in zip(self._names, views, strict=True)
            }
        else:
            found = {each.name: each for each in problem.inputs}
        outs = self._operands_of_outputs(found)
        inputs = [each for each in problem.inputs if each.name not in self._names]
        self._emit_outputs(plan, replace(problem, inputs=tuple(inputs), outputs=outs, function=None), parts)

    def _emit_outputs(self, plan: Builder, problem: Problem, parts: list[Output]) -> None:
        if problem.ragged == "m":
            if planning.fused_ragged(plan, problem, parts, self._chooser):
                return
            problem = replace(
                problem, inputs=(*problem.inputs[:-1], self._emit_mask(plan, problem), problem.ends)
            )
            parts = [x._replace(function=_masked(x.function)) for x in parts]
        planning.emit(plan, problem, parts, self._chooser)

    def _plan_halves(self, plain: Call) -> None:
        """The outputs are not as wide as the product, so they cannot be described along with it."""
        described, outputs, plan = describe(plain, self.gpu), outputs_of(self.call), Builder(self.gpu)
        assert described.problem is not None and described.problem.ragged == "m"
        self._names = list(map(_out_name, range(len(self._outs))))
        self._frame = Frame(
            plain.with_terms(dict(zip(self._names, self._outs, strict=True))), described, self.gpu
        )
        outs = [
            Operand(x.dtype, (0,), x.strides[0], (*x.strides, 0)[1], math.gcd(x.address, 16), name=name)
            for name, x in zip(self._names, self._outs, strict=True)
        ]
        parts = [x._replace(function=x.function.pruned()) for x in outputs.parts]
        if outputs.beside is not None:
            outs.insert(1, planning.columns_from(plan, outs[0], described.problem.n))
            parts.insert(1, Output(outputs.beside.pruned()))
        problem = replace(described.problem, outputs=tuple(outs), function=None)
        if outputs.has_halves:
            planning.emit_halves(plan, problem, parts, self._chooser)
        else:
            self._emit_outputs(plan, problem, parts)
        self._scalar_type, self.plan, self.products = (
            problem.scalar_type,
            plan.finish(),
            self._summed or self._fused,
        )

    def _operands_of_outputs(self, found: Mapping[str, Operand]) -> tuple[Operand, ...]:
        return tuple(
            replace(found[name], dtype=view.dtype, role="out", alignment=math.gcd(view.address, 16))
            for name, view in zip(self._names, self._outs, strict=True)
        )

    def _emit_softmax(self, plan: Builder, problem: Problem) -> None:
        found, parts = {x.name: x for x in problem.inputs}, outputs_of(self.call).parts
        losses, matrix, totals = (*self._operands_of_outputs(found), None, None)[:3]
        assert losses is not None
        if matrix is not None:
            matrix = replace(matrix, row_stride=self._outs[1].strides[0], column_stride=1)
        logit, scaled = (_without_last_input(x.function).pruned() for x in (parts[0], parts[:2][-1]))
        change = as_function(derivatives.pullback(scaled, 0, is_complex=False))
        slope = trace(lambda total: change(total, 1), 0).pruned() if scaled.steps else ONE
        asked = softmax.Softmax(logit, slope, found[argument_name(0)], losses, totals, matrix)
        inputs = tuple(x for x in problem.inputs if x.role != "argument")
        softmax.emit(plan, replace(problem, inputs=inputs, function=None), asked, self._chooser)

    def _place_second(self, outputs: Outputs) -> Call | None:
        """Any second product. Its `out` is an output that is just its sum, or else stands for scratch."""
        if (second := second_of(self.call)) is None:
            return None
        sums, last = describe(second, self.gpu).result, outputs.inputs - 1
        if sums.shape != self.result.shape:
            raise ArgumentError(f"the second product has shape {sums.shape}, not {self.result.shape}")
        places = [n for n, x in enumerate(outputs.parts) if x.function.result == last and not x.reduction]
        self._kept = places[0] if places and len(outputs.parts) > 1 else None
        return second.with_terms({"out": sums if self._kept is None else self._outs[self._kept]})

    def _emit_pair(self, plan: Builder, problem: Problem, parts: list[Output], sums: str) -> None:
        """In one launch, or else the second product first."""
        assert self._second is not None
        second, kept = describe(self._second, self.gpu).problem, self._kept
        assert second is not None
        twins = {name[0]: name for name in SECOND if name in self.call.terms}
        outs = self._operands_of_outputs({each.name: each for each in problem.inputs})
        inputs = tuple(each for each in problem.inputs if each.name not in self._names)
        problem = replace(problem, inputs=inputs, outputs=outs, function=None)
        named = second.map_operands(lambda x: replace(x, name=twins.get(x.name, x.name)))
        if planning.paired(plan, problem, named, parts, self._chooser):
            return
        if kept is None:
            plan.scratch(sums, self._second.terms["out"].span[1])
        else:
            plan.alias(sums, Ref(self._names[kept]))
        plan.include(_renamed(self._plan_of_sums(second), {**twins, "out": sums}), {}, "_second")
        rest = [place for place in range(len(parts)) if place != kept]
        if len(rest) > 1 or parts[rest[0]].reduction:
            problem = replace(problem, outputs=tuple(outs[place] for place in rest))
            planning.emit(plan, problem, [parts[place] for place in rest], self._chooser)
            return
        function, first = parts[rest[0]].function, self.call.without(*SECOND)
        first = first._replace(function=None, out_dtype=None).with_terms({"out": self._outs[rest[0]]})
        names, given = {"out": self._names[rest[0]]}, self._second.terms["out"]
        if function == SUM and "c" not in first.terms:
            first, names["c"] = (
                first.with_terms({"c": given._replace(address=given.address + (1 << 62))}),
                sums,
            )
        elif function.steps or function.result:
            first = first._replace(function=function).with_terms({sums: given})
        last = describe(first, self.gpu).problem
        assert last is not None
        plan.include(_renamed(self._plan_of_sums(last), names), {}, "_first")

    @property
    def _chooser(self) -> planning.Chooser:
        is_pinned, may_round = self.call.pin is not None, outputs_of(self.call).may_round
        return planning.Chooser(self._ranked, self._plan_of_sums, is_pinned, may_round)

    def _ranked(self, problem: Problem) -> Sequence[Candidate]:
        self._fused.append(problem)
        try:
            return rank(problem, self.gpu, self.call.options.impl, self.call.pin).ranked
        except ArgumentError:
            # What is forced may still serve the sums, or else is refused for them.
            return ()

    def _plan_of_sums(self, problem: Problem) -> Plan:
        self._summed.append(problem)
        return self._plan_of(problem, self.call.pin)

    def _plan_of(self, problem: Problem, pin: Pin | None = None) -> Plan:
        return next(preferences(rank(problem, self.gpu, self.call.options.impl, pin), problem, self.gpu))[1]

    def _emit_mask(self, plan: Builder, problem: Problem) -> Operand:
        """One for each row that is in a group, and zero for the others."""
        empty = View(0, (problem.m, 0), (0, 0), dtypes.float32, self.device)
        weights = empty._replace(shape=(*problem.batch, 0, 1), strides=(0, 0, 0))
        terms = {"a": empty, "b": weights, "ends": self.call.terms["ends"]}
        self._include(plan, Call("ragged_matmul", terms, {}, self.call.options, _constant(1.0)), "in_groups")
        return Operand(dtypes.float32, (0,), 1, 0, name="in_groups", role="argument")

    def _emit_empty(self, plan: Builder) -> None:
        for name, view, output in zip(self._names, self._outs, outputs_of(self.call).parts, strict=True):
            if 0 not in view.shape:
                a = View(
                    0, (*view.shape[:-1], 0), (0,) * max(len(view.shape), 1), dtypes.float32, self.device
                )
                b = a._replace(shape=(0, *view.shape[-1:]), strides=(0,) * min(len(view.shape) + 1, 2))
                value = _constant(_OF_NOTHING[output.reduction or ""])
                self._include(
                    plan, Call("matmul", {"a": a, "b": b, "out": view}, {}, self.call.options, value), name
                )

    def _include(self, plan: Builder, call: Call, name: str) -> None:
        """Adds an ordinary call, whose result goes to that buffer. Without an `out`, it is scratch."""
        result, problem, _ = describe(call, self.gpu)
        assert problem is not None
        if "out" not in call.terms:
            plan.scratch(name, result.span[1])
        plan.alias("out", Ref(name))
        plan.include(self._plan_of(problem), {}, f"_{name}")


class PreparedOutputs(PlannedOutputs):
    """With its plan bound, like `Prepared`."""

    def __init__(self, call: Call, library: Library, gpu: Gpu | None) -> None:
        super().__init__(call, gpu)
        self.library, self.steps, self.scratch_bytes = library, self.plan.steps, self.plan.scratch_bytes
        scalar = View(0, (), (), self._scalar_type, self.device)
        self._conversions = [
            (place, assignment(x, scalar, library, gpu, call.options.impl))
            for place, x in self._frame.unconverted.items()
        ]
        self._run = library.profiled(bind(self.plan, gpu, self._frame.names), call.kind, self.call.views)
        self._lend = lender(library, self.scratch_bytes, self.device)
        self._allocators = [library.allocator(x.shape, x.dtype, self.device) for x in self._results]

    def _plan_of(self, problem: Problem, pin: Pin | None = None) -> Plan:
        """Binding it shows whether a library is missing."""
        names = list(dict.fromkeys([*self._frame.names, *(each.name for each in problem.inputs)]))
        return choose(problem, self.gpu, self.call.options.impl, pin, names).plan

    def run(self, values: list[Any], stream: int | None) -> list[Any]:
        """Gives the new results, or none if there is an `out`. `values` are those of the call's terms."""
        library, device, arrays, owners = self.library, self.device, [], []
        for first, second, low, high, one, other in self._hazards:
            near = low < values[second] - values[first] < high
            if near and overlap(one._replace(address=values[first]), other._replace(address=values[second])):
                return self._run_apart(values, stream)
        if self._is_allocating:
            made = [
                allocate() if stream is None else library.empty(x.shape, x.dtype, device, stream)
                for allocate, x in zip(self._allocators, self._results, strict=True)
            ]
            arrays, values = [array for array, _ in made], [*values, *(address for _, address in made)]
        frame = self._frame.filled(values)
        for place, conversion in self._conversions:
            owner, converted = borrow(library, conversion.result.dtype.itemsize, device, stream)
            assign(conversion, frame[place], converted, stream)
            frame[place] = converted
            owners.append(owner)
        scratch = 0
        if size := self.scratch_bytes:
            _owner, scratch = self._lend() if stream is None else borrow(library, size, device, stream)
        if stream is None:
            stream = library.current_stream(device) if device.kind == "cuda" else 0
        self._run(stream, [*frame, scratch])
        return arrays

    def repeat(self, values: list[Any]) -> list[Any]:
        return self.run(values, None)

    def program(self, values: list[Any]) -> Program | None:
        """See `Prepared.program`."""
        if self._conversions:
            return None
        call = self.call.with_terms(dict(zip(self._names, self._outs, strict=True)))
        numbers = self._frame.numbers(call, [*values[: len(self.call.terms)], *[0] * len(self._outs)])
        return program(self.plan, self.gpu, self._frame.names, {**numbers, "out": 0})

    @cached_property
    def _apart(self) -> PreparedOutputs:
        call = self.call._replace(out_dtype=self.result.dtype)
        return PreparedOutputs(call, self.library, self.gpu)

    def _run_apart(self, values: list[Any], stream: int | None) -> list[Any]:
        """Into new arrays, which are then copied."""
        count = len(self.call.terms)
        outs = [view._replace(address=x) for view, x in zip(self._outs, values[count:], strict=True)]
        for second, view in enumerate(outs):
            for first in range(second):
                if overlap(outs[first], view):
                    raise ArgumentError(f"out[{first}] overlaps out[{second}]")
        for array, source, out in zip(
            self._apart.run(values[:count], stream), self._apart._outs, outs, strict=True
        ):
            copy = assignment(source, out, self.library, self.gpu, self.call.options.impl)
            assign(copy, library_of(array).probe(array)[1], out.address, stream)
        return []


def _renamed(plan: Plan, names: Mapping[str, str]) -> Plan:
    """With other names for some of its arguments."""

    def renamed(ref: Ref | int) -> Ref | int:
        return ref._replace(name=names.get(ref.name, ref.name)) if isinstance(ref, Ref) else ref

    return replace(plan, steps=tuple(replace(x, refs=tuple(map(renamed, x.refs))) for x in plan.steps))


def _check_out(name: str, view: View, shape: Shape) -> None:
    if view.shape != shape:
        raise ArgumentError(f"{name} has shape {view.shape}, not that output's {shape}")
    if view.read_only:
        raise ArgumentError(f"{name} is read-only")
    if view.conjugated or view.negated:
        raise ArgumentError(f"{name} is lazily conjugated or negated: resolve that first")
    check_distinct(view)


def _spread(view: View, axes: Sequence[int], shape: Shape) -> View:
    """An output over the product's shape, in a type that promotes nothing."""
    steps = iter(view.strides)
    strides = tuple(0 if axis in axes else next(steps) for axis in range(-len(shape), 0))
    return view._replace(shape=shape, strides=strides, dtype=dtypes.int8)


def _prepared(output: Output, types: Types) -> Formula:
    is_modulus = output.reduction == "absmax" and types.scalar.is_complex
    return (output.function.then("abs") if is_modulus else output.function).pruned()


def _masked(function: Formula) -> Formula:
    return trace(lambda *x: ops.where(ops.real(x[-1]), as_function(function)(*x[:-1]), 0), function.inputs)


def adopt_outputs(given: Call) -> Adopted:
    """`adopt`, for such a call without its `out`."""
    outputs = outputs_of(given)
    call, stand_ins, library, gpu = adopt(ordinary(given))
    if (second := second_of(given)) is not None:
        views, others, *_ = adopt(second)
        if views.terms["a"].device != call.terms["a"].device:
            raise ArgumentError("the two products' factors are on different devices: move them to one")
        call, stand_ins = (
            x._replace(terms={n: y.terms[n[0]] if n in SECOND else x.terms[n] for n in given.terms})
            for x, y in ((call, views), (stand_ins, others))
        )
    types = given.out_dtype
    if types is not None and not library.can_hold(dtypes.int64):
        pairs = zip(types, outputs.parts, strict=True)
        types = tuple(dtype or (dtypes.int32 if x.reduction in INDICES else None) for dtype, x in pairs)
    call, stand_ins = (with_outputs(each, outputs, types) for each in (call, stand_ins))
    return Adopted(call, stand_ins, library, gpu)


def with_outs(adopted: Adopted, out: Sequence[Any] | None) -> Adopted:
    call, stand_ins, library, gpu = adopted
    device, ready_on = call.terms["a"].device, call.stream
    if ready_on is None and device.kind == "cuda":
        ready_on = library.current_stream(device)
    for name, array in _named(out).items():
        _, stand_in, view = adopt_out(array, ready_on)
        if view.device != device:
            raise ArgumentError(f"a is on {device} but {name} is on {view.device}: move them to one device")
        call, stand_ins = call.with_terms({name: view}), stand_ins.with_terms({name: stand_in})
    return Adopted(call, stand_ins, library, gpu)


def _named(out: Sequence[Any] | None) -> dict[str, Any]:
    return {_out_name(place): array for place, array in enumerate(out or ())}


class OutputsCaller:
    """A `Caller` for such calls."""

    def __init__(self, capacity: int, adopt: Callable[[Call], Adopted] = adopt_outputs) -> None:
        self._adopt = adopt
        self._known: Memo[object, PreparedOutputs] = Memo(capacity)
        self.forget = self._known.clear

    def run(self, call: Call, out: Sequence[Any] | None, context: object) -> tuple[Any, ...]:
        """Gives `out`, or new arrays."""
        try:
            key, values = probe(call.with_terms(_named(out)))
            prepared = self._known.get((key, context))
        except Exception:
            # The careful way says what is wrong.
            prepared = None
        if prepared is None:
            arrays = self._run_carefully(with_outs(self._adopt(call), out), out, context)
        else:
            stream = (
                None if call.stream is None else resolve_stream(call.stream, prepared.device, prepared.gpu)
            )
            arrays = prepared.run(values, stream)
        for array in out or ():
            library_of(array).mark_written(array)
        return tuple(arrays if out is None else out)

    def find(self, call: Call, context: object) -> tuple[PreparedOutputs | None, list[Any]]:
        """See `Caller.find`."""
        key, values = probe(call)
        return self._known.get((key, context)), values

    def prepare(self, adopted: Adopted, context: object) -> tuple[PreparedOutputs, list[Any]]:
        """With the values to run it on."""
        call, stand_ins, library, gpu = adopted
        key, values = probe(stand_ins, library)
        key = key, context
        return self._known.get(key) or self._known.keep(key, PreparedOutputs(call, library, gpu)), values

    def _run_carefully(self, adopted: Adopted, out: Sequence[Any] | None, context: object) -> list[Any]:
        (call, stand_ins, library, _), (prepared, values) = adopted, self.prepare(adopted, context)
        arrays = prepared.run(values, call.stream)
        hold_until_read(list(call.views.values()), library, call.stream)
        for name, array in _named(out).items():
            if isinstance(array, np.ndarray) and stand_ins.terms[name] is not array:
                array[...] = stand_ins.terms[name]
        return [library.export(array) for array in arrays]
