"""Plans a call with several outputs: panels of the product, and what makes the outputs of each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmsmith.arrays.library import Library
from gemmsmith.backends import outputs as planning
from gemmsmith.backends import softmax
from gemmsmith.backends.quantized import float8
from gemmsmith.call import epilogue
from gemmsmith.call.call import Call, Shape, argument_name
from gemmsmith.call.describe import Description, Frame, describe, sums_integers, types_of
from gemmsmith.call.outputs import (
    OF_NOTHING,
    SECOND,
    merged,
    ordinary,
    out_name,
    out_names,
    outputs_of,
    results,
    second_of,
    with_outs,
    without_last_input,
)
from gemmsmith.call.overlap import check_distinct
from gemmsmith.call.prepared import Runner
from gemmsmith.call.shapes import empty_factors
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import ONE, SUM, Formula, Output, Outputs, Step
from gemmsmith.core.normalise import alignment_of
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.promotion import Types
from gemmsmith.core.view import View, dense_strides
from gemmsmith.dispatch.ranking import Pin, choose, preferred, rank
from gemmsmith.epilogue import derivatives, ops
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Plan, Ref, bind
from gemmsmith.runtime.gpu import Gpu


def _constant(number: float, inputs: int = 1) -> Formula:
    return Formula(inputs, (Step("constant", (), repr(number)),), inputs)


class PlannedOutputs:
    """An adopted call, checked and planned. Nothing is compiled."""

    def __init__(self, call: Call, gpu: Gpu | None) -> None:
        outputs, call, self.gpu = outputs_of(call), call.without_owners(), gpu
        # The ordinary products that leave its panels' sums, and those that its fused GEMMs would be like.
        self._summed: list[Problem] = []
        self._fused: list[Problem] = []
        given = self._given = [call.terms[name] for name in out_names(call)]
        self.call = call = call.without(*out_names(call))
        plain = ordinary(call)
        product, types = describe(plain, gpu).result, types_of(plain)
        for place, (view, dtype) in enumerate(zip(given, call.out_dtype, strict=False)):
            if dtype not in (None, view.dtype):
                raise ArgumentTypeError(f"out_dtype[{place}] is {dtype}, but out[{place}] holds {view.dtype}")
        if given:
            call = call._replace(out_dtype=tuple(view.dtype for view in given))
        vectors = sum(len(call.terms[name].shape) == 1 for name in "ab")
        self.device, self._results = product.device, results(call, product.shape, vectors, types)
        # The product's shape, with the outputs' types.
        self.result = product._replace(dtype=tuple(x.dtype for x in self._results))  # type: ignore[arg-type]
        self._outs = given or [
            View(0, x, dense_strides(x), dtype, self.device) for x, dtype, _ in self._results
        ]
        for place, view in enumerate(given):
            _check_out(out_name(place), view, self._results[place].shape)
        plan = Builder(gpu)
        if outputs.has_halves or outputs.beside:
            self._plan_halves(plan, plain)
        else:
            self._plan_as_arguments(plan, call, types, vectors)
        self.plan, self.products = plan.finish(), self._summed or self._fused

    def _lay_out(self, names: list[str], described: Description) -> None:
        """Settles the plan's names for the outputs, and the frame."""
        outs = dict(zip(names, self._given, strict=False))
        self._names, self._frame = names, Frame(self.call.with_terms(outs), described, self.gpu, names)

    def _plan_as_arguments(self, plan: Builder, call: Call, types: Types, vectors: int) -> None:
        """Describes the outputs as more arguments of the epilogue, so that their axes merge too."""
        outputs, shape, gpu = outputs_of(call), self.result.shape, self.gpu
        parts = [x._replace(axis=None) if vectors else x for x in outputs.parts]
        parts = [x._replace(function=_function_of(x, types)) for x in parts]
        spread = [_spread(view, x.axes, shape) for view, x in zip(self._outs, self._results, strict=True)]
        plain, self._second = call._replace(function=merged(outputs)), self._place_second(outputs)
        # The second product's sums are an argument too, but none that a run brings.
        inner = [] if self._second is None else [argument_name(outputs.inputs - 2)]
        plain = plain.with_terms({name: self._second.terms["out"] for name in inner if self._second})
        plain = plain.with_epilogue(merged(outputs, len(spread)), *spread)._replace(out_dtype=types.scalar)
        keeps_batch = vectors > 0 or any(shape[axis] == 1 for x in self._results for axis in x.axes)
        described = describe(plain, gpu, keeps_batch and any(x.reduction for x in parts))
        problem = described.problem
        if problem is not None and sums_integers(plain):
            # An index or a greatest value must tell every two sums apart.
            problem = replace(problem, scalar_type=dtypes.float64)
            parts = [x._replace(function=epilogue.with_exact_remainders(x.function)) for x in parts]
        self._lay_out(plain.argument_names[-len(spread) :], described._replace(problem=problem))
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

    def _plan_halves(self, plan: Builder, plain: Call) -> None:
        """Plans outputs that are not as wide as the product, and so cannot be described along with it."""
        described, outputs = describe(plain, self.gpu), outputs_of(self.call)
        assert described.problem is not None and described.problem.ragged == "m"
        self._lay_out(list(map(out_name, range(len(self._outs)))), described)
        outs = [
            Operand(x.dtype, (0,), x.strides[0], (*x.strides, 0)[1], alignment_of(x.address), name=name)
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

    def _operands_of_outputs(self, found: Mapping[str, Operand]) -> tuple[Operand, ...]:
        return tuple(
            replace(found[name], dtype=view.dtype, role="out", alignment=alignment_of(view.address))
            for name, view in zip(self._names, self._outs, strict=True)
        )

    def _emit_softmax(self, plan: Builder, problem: Problem) -> None:
        found, parts = {x.name: x for x in problem.inputs}, outputs_of(self.call).parts
        losses, matrix, totals = (*self._operands_of_outputs(found), None, None)[:3]
        assert losses is not None
        if matrix is not None:
            matrix = replace(matrix, row_stride=self._outs[1].strides[0], column_stride=1)
        logit, scaled = (without_last_input(x.function).pruned() for x in (parts[0], parts[:2][-1]))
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
        """Adds two products: in one launch, or else the second one first."""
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
        plan.include(self._plan_of_sums(second).renamed({**twins, "out": sums}), {}, "_second")
        rest = [place for place in range(len(parts)) if place != kept]
        if len(rest) > 1 or parts[rest[0]].reduction:
            problem = replace(problem, outputs=tuple(outs[place] for place in rest))
            planning.emit(plan, problem, [parts[place] for place in rest], self._chooser)
            return
        function, first = parts[rest[0]].function, self.call.without(*SECOND)
        first = first._replace(function=None, out_dtype=None).with_terms({"out": self._outs[rest[0]]})
        names, given = {"out": self._names[rest[0]]}, self._second.terms["out"]
        if function == SUM and "c" not in first.terms:
            # At the address of `out` it would mean an update in place.
            first = first.with_terms({"c": given._replace(address=given.address + (1 << 62))})
            names["c"] = sums
        elif function.steps or function.result:
            first = first._replace(function=function).with_terms({sums: given})
        last = describe(first, self.gpu).problem
        assert last is not None
        plan.include(self._plan_of_sums(last).renamed(names), {}, "_first")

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
        return preferred(problem, self.gpu, self.call.options.impl, pin)[1]

    def _emit_mask(self, plan: Builder, problem: Problem) -> Operand:
        """Adds a column with a one for each row that is in a group, and a zero for the others."""
        empty = View(0, (problem.m, 0), (0, 0), dtypes.float32, self.device)
        weights = empty._replace(shape=(*problem.batch, 0, 1), strides=(0, 0, 0))
        terms = {"a": empty, "b": weights, "ends": self.call.terms["ends"]}
        self._include(plan, Call("ragged_matmul", terms, {}, self.call.options, _constant(1.0)), "in_groups")
        return Operand(dtypes.float32, (0,), 1, 0, name="in_groups", role="argument")

    def _emit_empty(self, plan: Builder) -> None:
        for name, view, output in zip(self._names, self._outs, outputs_of(self.call).parts, strict=True):
            if 0 not in view.shape:
                terms = {**empty_factors(view, dtypes.float32, dtypes.float32), "out": view}
                value = _constant(OF_NOTHING[output.reduction or ""])
                self._include(plan, Call("matmul", terms, {}, self.call.options, value), name)

    def _include(self, plan: Builder, call: Call, name: str) -> None:
        """Adds an ordinary call, whose result goes to that buffer. Without an `out`, it is scratch."""
        result, problem, _ = describe(call, self.gpu)
        assert problem is not None
        if "out" not in call.terms:
            plan.scratch(name, result.span[1])
        plan.alias("out", Ref(name))
        plan.include(self._plan_of(problem), {}, f"_{name}")


class PreparedOutputs(PlannedOutputs, Runner):
    """An adopted call with several outputs, with its plan bound. A run gives a list."""

    def __init__(self, call: Call, library: Library, gpu: Gpu | None) -> None:
        PlannedOutputs.__init__(self, call, gpu)
        run = bind(self.plan, gpu, self._frame.names)
        Runner.__init__(self, self._frame, self._outs, self.plan, run, library, gpu)

    def _plan_of(self, problem: Problem, pin: Pin | None = None) -> Plan:
        """The plan of an inner product. It is bound too, which shows whether a library is missing."""
        names = list(dict.fromkeys([*self._frame.names, *(each.name for each in problem.inputs)]))
        return choose(problem, self.gpu, self.call.options.impl, pin, names).plan

    def _redirected(self, outs: list[View]) -> PreparedOutputs:
        return PreparedOutputs(with_outs(self.call, outs), self.library, self.gpu)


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


def _function_of(output: Output, types: Types) -> Formula:
    is_modulus = output.reduction == "absmax" and types.scalar.is_complex
    return (output.function.then("abs") if is_modulus else output.function).pruned()


def _masked(function: Formula) -> Formula:
    return trace(lambda *x: ops.where(ops.real(x[-1]), as_function(function)(*x[:-1]), 0), function.inputs)
