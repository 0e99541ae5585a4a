"""A call of `einsum` on arrays that nothing watches: checked, planned, remembered and run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import registry
from gemmsmith.arrays.labels import checked_by_label
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.registry import library_for, library_of
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.call.adopt import Adopted, adopt_arrays, adopt_options, adopt_rest, resolve_stream
from gemmsmith.call.call import FACTORS, SCALES, Call, Options, check_options, is_number, parse_call
from gemmsmith.call.caller import probe_for, run_carefully
from gemmsmith.call.contraction import Ending, Planner, Tensor, joined
from gemmsmith.call.describe import Description, Frame, describe
from gemmsmith.call.prepared import Runner
from gemmsmith.call.shapes import broadcast, empty_factors
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.memo import Memo
from gemmsmith.core.problem import Problem
from gemmsmith.core.subscripts import (
    Contraction,
    Optimize,
    Subscripts,
    Typing,
    bind,
    check_optimize,
    distinct,
    operand_name,
    stages,
)
from gemmsmith.core.view import View, permuted
from gemmsmith.dispatch.ranking import Pin, preferred
from gemmsmith.planner import steps
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.steps import Plan
from gemmsmith.runtime.gpu import Gpu

_NO_OPTIONS = Call("einsum", {}, {}, Options(None, None))


class Einsum(NamedTuple):
    """A call of `einsum`. Its operands are the first of the terms, as "operand 0" and so on."""

    subscripts: Subscripts
    optimize: Optimize
    call: Call

    @property
    def names(self) -> list[str]:
        return [operand_name(place) for place in range(len(self.subscripts.inputs))]

    def with_call(self, call: Call) -> Einsum:
        return Einsum(self.subscripts, self.optimize, call)


def parse_einsum(
    function: str, subscripts: Subscripts, operands: Sequence[Any], optimize: Any, options: Mapping[str, Any]
) -> Einsum:
    if len(operands) != len(subscripts.inputs):
        # It raises.
        bind(subscripts, [()] * len(operands))
    return Einsum(subscripts, check_optimize(optimize), einsum_call(function, operands, options))


def einsum_call(function: str, operands: Sequence[Any], options: Mapping[str, Any]) -> Call:
    """The `Call` of a contraction's operands and options. `torch.compile` traces it."""
    check_options(function, options)
    _, given, _, how, formula, dtype, stream, _ = (
        parse_call("matmul", 0, 0, **options) if options else _NO_OPTIONS
    )
    terms = {operand_name(place): np.asarray(x) if is_number(x) else x for place, x in enumerate(operands)}
    for name, value in given.items():
        if name not in FACTORS and not (name == "alpha" and "alpha" not in options):
            terms[name] = value
    return Call("einsum", terms, {}, how, formula, dtype, stream)


def check_scales(terms: Mapping[str, Any]) -> None:
    for name in SCALES:
        if shape := tuple(getattr(terms.get(name), "shape", ())):
            raise ArgumentError(
                f"{name} has shape {shape}, but a contraction has no rows to scale: make it an operand"
            )


@computing_once()
def adopt_einsum(einsum: Einsum) -> Adopted:
    """`adopt`, for a contraction."""
    call, names = einsum.call, einsum.names
    options = adopt_options(call.options)
    arrays, ready_on = adopt_arrays(call.terms, names, call.stream)
    for name, (_, _, view) in arrays.items():
        if view.structure or view.quantization:
            kind = view.structure.kind if view.structure else "quantised"
            raise ArgumentTypeError(f"{name} is {kind}, which gs.matmul takes, but not a contraction")
    inputs, output, _ = bind(einsum.subscripts, [arrays[name].view.shape for name in names])
    terms = checked_by_label(dict(call.terms), dict(zip(names, inputs, strict=True)), output, call.function)
    arrays |= {x: registry.adopt(terms[x], x, ready_on) for x in arrays if terms[x] is not call.terms[x]}
    adopted = adopt_rest(call._replace(terms=terms, options=options), call, arrays, ready_on)
    check_scales(adopted.call.terms)
    return adopted


def result_of(einsum: Einsum, contraction: Contraction, gpu: Gpu | None) -> tuple[View, Typing]:
    """`out` or a dense result, and the types. It raises for whatever is wrong with an adopted call."""
    call, shape = einsum.call, contraction.shape
    operands, rest = [call.terms[name] for name in einsum.names], call.without(*einsum.names)
    for name, view in rest.views.items():
        if view.shape != shape if name == "out" else broadcast(view, shape) is None:
            fits = "is not" if name == "out" else "does not broadcast to"
            raise ArgumentError(
                f"{name} has shape {view.shape}, which {fits} the shape {shape} of '{einsum.subscripts}'"
            )
    typing = Typing.of(
        [x.dtype for x in operands], call.terms["out"].dtype if "out" in call.terms else call.out_dtype
    )
    is_copy = len(operands) == 1 and set(contraction.inputs[0]) <= {None, *contraction.output}
    if is_copy and not (rest.terms or rest.function or rest.out_dtype):
        rest = rest._replace(out_dtype=operands[0].dtype)
    factors = empty_factors(operands[0]._replace(shape=shape), *typing.factors)
    return describe(rest._replace(kind="matmul").with_terms(factors), gpu).result, typing


class PlannedEinsum:
    """An adopted call with its plan. It keeps no array alive."""

    def __init__(self, einsum: Einsum, has_strides: bool, gpu: Gpu | None) -> None:
        self.einsum = einsum = einsum.with_call(einsum.call.without_owners())
        self.gpu, call, names = gpu, einsum.call, einsum.names
        contraction = bind(einsum.subscripts, [call.terms[name].shape for name in names])
        self.result, typing = result_of(einsum, contraction, gpu)
        self.device, labels = self.result.device, distinct(contraction.output)
        self.stages = stages(contraction, einsum.optimize, call.options.batch_invariant)
        self.operands = [
            Tensor.of(x, call.terms[x], each) for x, each in zip(names, contraction.inputs, strict=True)
        ]

        rest = call.without(*names)._replace(kind="matmul", out_dtype=None, stream=None, pin=None)
        shaped = {name: x for name, x in rest.views.items() if x.shape or name in ("c", "out")}
        if not has_strides:
            shaped.setdefault("out", self.result)
        tensors = {
            name: Tensor.of(name, broadcast(x, contraction.shape) or x, contraction.output)
            for name, x in sorted(shaped.items(), key=lambda pair: pair[0] == "out")
        }
        ending = Ending("out", labels, self.result.dtype, rest.without(*tensors), tensors)
        typing = typing.over(contraction, self.stages, call.options.batch_invariant)
        planner = Planner(contraction.sizes, typing, call, self.device, gpu, self._choose)
        if 0 in contraction.shape:
            self.ways = []
        elif 0 in contraction.sizes.values() or call.terms.get("alpha") == 0:
            self.ways = [planner.without_product(ending)]
        else:
            self.ways = planner.lower(self.operands, self.stages, ending)
        self.plan = joined(self.ways, self.stages, gpu)
        # The result's axes, from the outermost in memory to the innermost.
        self._order = list(range(len(contraction.output)))
        if self.ways:
            places = [place for place, label in enumerate(contraction.output) if label is not None]
            for place, label in zip(places, self.ways[-1].result.in_order(labels), strict=True):
                self._order[place] = contraction.output.index(label)

    def _choose(self, problem: Problem, pin: Pin | None) -> tuple[Candidate, Plan]:
        return preferred(problem, self.gpu, self.einsum.call.options.impl, pin)


class PreparedEinsum(PlannedEinsum, Runner):
    """An adopted contraction, with its plan bound."""

    def __init__(self, einsum: Einsum, library: Library, gpu: Gpu | None) -> None:
        PlannedEinsum.__init__(self, einsum, library.has_strides, gpu)
        # The last product applies the scalars and the epilogue.
        last = self.ways[-1].last if self.ways else None
        described = last or Description(self.result, None, ())
        frame = Frame(self.einsum.call, described, gpu)
        self._axes = None if self._order == sorted(self._order) else tuple(map(int, np.argsort(self._order)))
        unread = ["c"] if described.problem and described.problem.out_is_c else []
        layout, run = permuted(self.result, self._order), steps.bind(self.plan, gpu, frame.names)
        Runner.__init__(self, frame, layout, self.plan, run, library, gpu, unread=unread)

    def _allocator(self) -> Callable[[], tuple[Any, int]]:
        if self._axes is None:
            return super()._allocator()
        return self.library.transposing_allocator(
            self._layouts[0].shape, self.result.dtype, self.device, self._axes
        )

    def _allocate_on(self, stream: int) -> tuple[Any, int]:
        array, address = super()._allocate_on(stream)
        return array if self._axes is None else self.library.transposed(array, self._axes), address

    def _redirected(self, outs: list[View]) -> PreparedEinsum:
        call = self.einsum.call.with_terms({"out": outs[0]})
        return PreparedEinsum(self.einsum.with_call(call), self.library, self.gpu)


def _prepared(einsum: Einsum, library: Library, gpu: Gpu | None) -> PreparedEinsum:
    """Plans and binds it. Where our kernels cannot be built, cuBLAS serves what needs none of them."""
    call = einsum.call
    try:
        return PreparedEinsum(einsum, library, gpu)
    except UnavailableError as missing:
        if gpu is None or call.options.impl or call.pin:
            raise
        try:
            vendors = call._replace(options=call.options._replace(impl="cublas"))
            return PreparedEinsum(einsum.with_call(vendors), library, gpu)
        except ArgumentError:
            raise missing from None


def _probe(einsum: Einsum, library: Library | None = None) -> tuple[object, list[Any]]:
    """A key and the values of the terms, as `caller.probe` gives them for a product."""
    subscripts, optimize, (_, terms, _, options, function, out_dtype, _, pin) = einsum
    key: list[Any] = [subscripts, optimize, options, function, out_dtype, pin, *terms]
    values = []
    for term in terms.values():
        found, value = probe_for(type(term))(term)
        key.append(found)
        values.append(value)
    if "c" in terms and "out" in terms:
        key.append(values[list(terms).index("c")] == values[list(terms).index("out")])
    return (library or registry.maker_of(terms["operand 0"]), *key), values


class EinsumCaller:
    """Runs contractions and remembers them, as `Caller` does products."""

    def __init__(self, capacity: int, adopt: Callable[[Einsum], Adopted] = adopt_einsum) -> None:
        self._adopt = adopt
        self._known: Memo[object, PreparedEinsum] = Memo(capacity)
        # The calls with no terms but their operands, under shorter keys.
        self._bare: Memo[object, PreparedEinsum] = Memo(capacity)

    def forget(self) -> None:
        self._known.clear()
        self._bare.clear()

    def bare(
        self,
        parse: Callable[[Any, Sequence[Any]], Einsum],
        form: Any,
        operands: Sequence[Any],
        context: object,
    ) -> Any:
        """`run` of `parse(form, operands)`, which has no other terms. A known call needs no `Einsum`."""
        try:
            parts, values = [form, context, type(operands[0])], []
            for operand in operands:
                found, address = library_for(type(operand)).probe(operand)
                parts.append(found)
                values.append(address)
            key: object = (*parts,)
            prepared = self._bare.get(key)
        except Exception:
            key = prepared = None
        if prepared is not None:
            return prepared.repeat(values)
        einsum = parse(form, operands)
        result = self.run(einsum, context)
        if key is not None and (prepared := self._find(einsum, context)[0]) is not None:
            self._bare.keep(key, prepared)
        return result

    def _find(self, einsum: Einsum, context: object) -> tuple[PreparedEinsum | None, list[Any]]:
        try:
            key, values = _probe(einsum)
            return self._known.get((key, context)), values
        except Exception:
            # The careful way says what is wrong.
            return None, []

    def run(self, einsum: Einsum, context: object) -> Any:
        prepared, values = self._find(einsum, context)
        out, stream = einsum.call.terms.get("out"), einsum.call.stream
        if prepared is None or type(out) is np.memmap:
            return run_carefully(einsum.call, self._adopt(einsum), lambda x: self.prepare(einsum, x, context))
        if stream is None:
            result = prepared.repeat(values)
        else:
            result = prepared.run(values, resolve_stream(stream, prepared.device, prepared.gpu))
        if out is None:
            return result
        library_of(out).mark_written(out)
        return out

    def prepare(self, einsum: Einsum, adopted: Adopted, context: object) -> tuple[PreparedEinsum, list[Any]]:
        """The runner of an adopted call, and the values to run it on."""
        call, stand_ins, library, gpu = adopted
        key, values = _probe(einsum.with_call(stand_ins), library)
        if (known := self._known.get((key, context))) is None:
            known = self._known.keep((key, context), _prepared(einsum.with_call(call), library, gpu))
        return known, values
