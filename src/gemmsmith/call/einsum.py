"""A call of `einsum` on arrays that nothing watches: checked, planned, remembered and run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import registry
from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.labels import checked_by_label
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.arrays.registry import library_for, library_of
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.arrays.types import as_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.call.adopt import Adopted, adopt_options, adopt_out, adopt_term, resolve_stream
from gemmsmith.call.call import FACTORS, SCALARS, SCALES, Call, Options, check_options, is_number, parse_call
from gemmsmith.call.contraction import Ending, Planner, Tensor, joined
from gemmsmith.call.describe import Frame, describe
from gemmsmith.call.overlap import distances_in_reach, overlap
from gemmsmith.call.prepared import assign, assignment, borrow
from gemmsmith.call.shapes import broadcast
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
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.dispatch.ranking import Pin, preferences, rank
from gemmsmith.planner import steps
from gemmsmith.planner.algorithm import Candidate
from gemmsmith.planner.steps import Plan
from gemmsmith.runtime.gpu import Gpu, gpu_for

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
    """`torch.compile` traces it."""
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
    """`adopt`, for such a call."""
    call, names = einsum.call, einsum.names
    options, ready_on = (
        adopt_options(call.options),
        None if call.stream is None else stream_handle(call.stream),
    )
    arrays: dict[str, registry.Adopted] = {}
    for name in (*names, *(x for x in ("c", "out") if x in call.terms)):
        given = call.terms[name]
        found = (
            adopt_out(given, ready_on)
            if name == "out"
            else registry.adopt(given, name, ready_on, is_factor=name != "c")
        )
        if found.view.structure or found.view.quantization:
            kind = found.view.structure.kind if found.view.structure else "quantised"
            raise ArgumentTypeError(f"{name} is {kind}, which gs.matmul takes, but not a contraction")
        arrays[name], device = found, arrays.get(names[0], found).view.device
        if ready_on is None and device != CPU:
            ready_on = found.library.current_stream(device)
    inputs, output, _ = bind(einsum.subscripts, [arrays[name].view.shape for name in names])
    terms = checked_by_label(dict(call.terms), dict(zip(names, inputs, strict=True)), output, call.function)

    gpu, stand_ins, values = gpu_for(device), {}, {}
    for name, given in terms.items():
        if name in arrays and given is not call.terms[name]:
            arrays[name] = registry.adopt(given, name, ready_on)
        stand_ins[name], value = (
            arrays[name][1:] if name in arrays else adopt_term(given, name, gpu, ready_on)
        )
        if isinstance(value, View) and value.device != device:
            raise ArgumentError(
                f"{names[0]} is on {device} but {name} is on {value.device}: move them to one device"
            )
        values[name] = value
    check_scales(values)
    adopted = call._replace(
        terms=values,
        options=options,
        out_dtype=None if call.out_dtype is None else as_dtype(call.out_dtype),
        stream=None if call.stream is None else resolve_stream(call.stream, device, gpu),
    )
    libraries = [x.library for name, x in arrays.items() if x.library is not LISTS and name != "out"]
    library = [*libraries, NUMPY][0].placed(adopted.views.values())
    return Adopted(adopted, call._replace(terms=stand_ins), library, gpu)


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
    a, b = (
        View(0, each, (0,) * len(each), dtype, operands[0].device)
        for each, dtype in zip(((*shape[:-1], 0), (0, *shape[-1:])), typing.factors, strict=True)
    )
    return describe(rest._replace(kind="matmul").with_terms({"a": a, "b": b}), gpu).result, typing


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
        return next(
            preferences(rank(problem, self.gpu, self.einsum.call.options.impl, pin), problem, self.gpu)
        )


class PreparedEinsum(PlannedEinsum):
    """With its plan bound, like `Prepared`."""

    def __init__(self, einsum: Einsum, library: Library, gpu: Gpu | None) -> None:
        super().__init__(einsum, library.has_strides, gpu)
        call, self.library = self.einsum.call, library
        self.steps, self.scratch_bytes = self.plan.steps, self.plan.scratch_bytes
        self._layout = tuple(self.result.shape[axis] for axis in self._order), self.result.dtype, self.device
        self._allocate = None if "out" in call.terms else library.allocator(*self._layout)
        self._axes = None if self._order == sorted(self._order) else tuple(map(int, np.argsort(self._order)))

        # A run's values are those of the call's terms, and then of any `out` and scalars that it leaves out.
        given = list(dict.fromkeys([*call.terms, "out"]))
        self._out, self._frame, self._conversions, names = given.index("out"), None, [], given
        if self.ways and (last := self.ways[-1].last) is not None:
            # The factors of the last product have other names in the plan, so their values are not needed.
            stand_in = call._replace(terms={name: call.terms.get(name) for name in given})
            self._frame = Frame(stand_in, last[1], gpu)
            names, problem = self._frame.names, last[1].problem
            assert problem is not None
            scalar = View(0, (), (), problem.scalar_type, self.device)
            self._conversions = [
                (place, assignment(x, scalar, library, gpu, call.options.impl))
                for place, x in self._frame.unconverted.items()
            ]
        self._run = library.profiled(steps.bind(self.plan, gpu, names), call.kind, call.views)
        self._lend = library.lender(self.scratch_bytes, self.device) if self.scratch_bytes else None
        self._current_stream = library.stream_getter(self.device) if self.device.kind == "cuda" else int
        self._hazards = [
            (given.index(name), *distances_in_reach(view, self.result), view)
            for name, view in call.views.items()
            if self._allocate is None and name != "out" and not (name == "c" and self._updates_c())
        ]

    def _updates_c(self) -> bool:
        last = self.ways[-1].last if self.ways else None
        return last is not None and last[1].problem is not None and last[1].problem.out_is_c

    def run(self, values: Sequence[Any], stream: int | None) -> Any:
        """Gives the new result, or None if there is an `out`. `values` are those of the call's terms."""
        library, device, result = self.library, self.device, None
        values = [*values]
        if self._allocate is not None:
            result, address = self._allocate() if stream is None else library.empty(*self._layout, stream)
            values.append(address)
        out = values[self._out]
        for place, low, high, view in self._hazards:
            near = low < out - values[place] < high
            if near and overlap(view._replace(address=values[place]), self.result._replace(address=out)):
                return self._run_apart(values, stream)
        frame, owners = values if self._frame is None else self._frame.filled(values), []
        for place, conversion in self._conversions:
            owner, converted = borrow(library, conversion.result.dtype.itemsize, device, stream)
            assign(conversion, frame[place], converted, stream)
            frame[place] = converted
            owners.append(owner)
        scratch = 0
        if self._lend is not None:
            _owner, scratch = (
                self._lend() if stream is None else borrow(library, self.scratch_bytes, device, stream)
            )
        frame.append(scratch)
        self._run(self._current_stream() if stream is None else stream, frame)
        return result if self._axes is None or result is None else library.transposed(result, self._axes)

    @cached_property
    def _apart(self) -> tuple[PreparedEinsum, Any, int]:
        """The contraction into a temporary array, the copy from there to `out`, and that array's bytes."""
        shape, call = self.result.shape, self.einsum.call
        temporary = View(0, shape, dense_strides(shape), self.result.dtype, self.device)
        apart = PreparedEinsum(
            self.einsum.with_call(call.with_terms({"out": temporary})), self.library, self.gpu
        )
        return (
            apart,
            assignment(temporary, self.result, self.library, self.gpu, call.options.impl),
            temporary.span[1],
        )

    def _run_apart(self, values: list[Any], stream: int | None) -> None:
        (apart, copy, size), out = self._apart, self._out
        _owner, temporary = borrow(self.library, size, self.device, stream)
        apart.run([*values[:out], temporary, *values[out + 1 :]], stream)
        assign(copy, temporary, values[out], stream)


def _prepared(einsum: Einsum, library: Library, gpu: Gpu | None) -> PreparedEinsum:
    """Where our kernels cannot be built, cuBLAS serves what needs none of them."""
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
    """As `caller.probe`."""
    subscripts, optimize, (_, terms, _, options, function, out_dtype, _, pin) = einsum
    key: list[Any] = [subscripts, optimize, options, function, out_dtype, pin, *terms]
    values = []
    for name, value in terms.items():
        if type(value) in (int, float, complex):
            key.append((type(value), value == 0, value == 1) if name in SCALARS else type(value))
        else:
            found, value = library_for(type(value)).probe(value)
            key.append(found)
        values.append(value)
    if "c" in terms and "out" in terms:
        key.append(values[list(terms).index("c")] == values[list(terms).index("out")])
    return (library or registry.maker_of(terms["operand 0"]), *key), values


class EinsumCaller:
    """A `Caller` for such calls."""

    def __init__(self, capacity: int, adopt: Callable[[Einsum], Adopted] = adopt_einsum) -> None:
        self._adopt = adopt
        self._known: Memo[object, PreparedEinsum] = Memo(capacity)
        # The calls with no options, under shorter keys.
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
            keys, values = zip(*[library_for(type(x)).probe(x) for x in operands], strict=True)
            key: object = form, type(operands[0]), keys, context
            prepared = self._bare.get(key)
        except Exception:
            key = prepared = None
        if prepared is not None:
            return prepared.run(values, None)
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
        if prepared is None:
            result = self._run_carefully(einsum, self._adopt(einsum), context)
        else:
            stream = None if stream is None else resolve_stream(stream, prepared.device, prepared.gpu)
            result = prepared.run(values, stream)
        if out is None:
            return result
        library_of(out).mark_written(out)
        return out

    def prepare(self, einsum: Einsum, adopted: Adopted, context: object) -> tuple[PreparedEinsum, list[Any]]:
        """With the values to run it on."""
        call, stand_ins, library, gpu = adopted
        key, values = _probe(einsum.with_call(stand_ins), library)
        if (known := self._known.get((key, context))) is None:
            known = self._known.keep((key, context), _prepared(einsum.with_call(call), library, gpu))
        return known, values

    def _run_carefully(self, einsum: Einsum, adopted: Adopted, context: object) -> Any:
        (call, stand_ins, library, _), (prepared, values) = adopted, self.prepare(einsum, adopted, context)
        result, out = prepared.run(values, call.stream), einsum.call.terms.get("out")
        hold_until_read(list(call.views.values()), library, call.stream)
        if isinstance(out, np.ndarray) and stand_ins.terms["out"] is not out:
            out[...] = stand_ins.terms["out"]
        return None if out is not None else library.export(result)
