"""Turns a call's arrays into views, and checks its options."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import registry
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.arrays.types import as_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.call.call import FACTORS, SCALARS, Call, Options
from gemmsmith.call.outputs import (
    SECOND,
    has_outputs,
    ordinary,
    out_names,
    outputs_of,
    second_of,
    with_outputs,
)
from gemmsmith.call.overlap import mapped_twice, octets, overlaps_itself, refuse_overlap
from gemmsmith.call.scalars import Number, adopt_scalar
from gemmsmith.core.choices import check_impl
from gemmsmith.core.dtypes import int32, int64
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import INDICES
from gemmsmith.core.precision import check_mode
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.runtime.gpu import Gpu, default_batch_invariant, default_precision, gpu_for


class Adopted(NamedTuple):
    """A call whose arguments are all usable. Their shapes and types may still disagree."""

    # With views, Python's numbers, a precision, a `DType` and a raw stream.
    call: Call
    # The call as it was given, with each term replaced if need be by something that can be probed.
    stand_ins: Call
    # The result's.
    library: Library
    gpu: Gpu | None


def resolve_stream(stream: Any, device: Device, gpu: Gpu | None) -> int:
    handle = stream_handle(stream, device)
    if gpu is None:
        raise ArgumentError("a stream was given, but a and b are in host memory")
    return 0 if gpu.simulated else handle


def check_batch_invariant(value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"batch_invariant must be True or False, not {value!r}")
    return bool(value)


def adopt_options(options: Options) -> Options:
    """The options, checked and with the enclosing blocks' defaults filled in."""
    precision, batch_invariant, impl, _ = options
    return Options(
        default_precision() if precision is None else check_mode(precision),
        default_batch_invariant() if batch_invariant is None else check_batch_invariant(batch_invariant),
        check_impl(impl),
    )


@computing_once()
def adopt(call: Call) -> Adopted:
    if has_outputs(call):
        return _adopt_outputs(call)
    options = adopt_options(call.options)
    terms, exporters = registry.understood(dict(call.terms), call.function, call.ragged)
    arrays, ready_on = adopt_arrays(terms, FACTORS, call.stream)
    adopted = adopt_rest(call._replace(terms=terms, options=options), call, arrays, ready_on)
    a, b = arrays["a"].view, arrays["b"].view
    if adopted.gpu is None and not (options.batch_invariant or call.ragged) and _is_transpose(a, b):
        adopted = adopted._replace(call=adopted.call.with_terms({"b": b._replace(mirrors_a=True)}))
    return adopted._replace(library=exporters.get("out") or adopted.library)


def adopt_arrays(
    terms: Mapping[str, Any], factors: Sequence[str], stream: Any
) -> tuple[dict[str, registry.Adopted], int | None]:
    """The factors with any `c` and `out`, and the stream on which their values are ready."""
    ready_on, arrays = None if stream is None else stream_handle(stream), {}
    for name in (*factors, "c"):
        if name in terms:
            arrays[name] = found = registry.adopt(terms[name], name, ready_on, is_factor=name != "c")
            if name == factors[0] and ready_on is None and found.view.device != CPU:
                ready_on = found.library.current_stream(found.view.device)
    if "out" in terms:
        arrays["out"] = _adopt_out(terms["out"], ready_on)
    for name, each in arrays.items():
        _check_device(name, each.view, factors[0], arrays[factors[0]].view.device)
    return arrays, ready_on


def adopt_rest(
    checked: Call, given: Call, arrays: Mapping[str, registry.Adopted], ready_on: int | None
) -> Adopted:
    """Adopts what `adopt_arrays` left. `checked` is the given call with checked options and labels."""
    first = next(iter(arrays))
    device = arrays[first].view.device
    gpu, stand_ins, values = gpu_for(device), {}, {}
    for name in given.terms:
        stand_ins[name], values[name] = (
            arrays[name][1:] if name in arrays else _adopt_term(checked.terms[name], name, gpu, ready_on)
        )
        _check_device(name, values[name], first, device)
    call = checked._replace(
        terms=values,
        out_dtype=None if given.out_dtype is None else as_dtype(given.out_dtype),
        stream=None if given.stream is None else resolve_stream(given.stream, device, gpu),
    )
    libraries = (x.library for name, x in arrays.items() if x.library is not LISTS and name != "out")
    library = next(libraries, NUMPY).placed(call.views.values())
    return Adopted(call, given._replace(terms=stand_ins), library, gpu)


def _adopt_outputs(given: Call) -> Adopted:
    """As the ordinary call that it resembles, and then any second product and each `out`."""
    outputs, outs = outputs_of(given), out_names(given)
    call, stand_ins, library, gpu = adopt(ordinary(given.without(*outs)))
    device, ready_on = call.terms["a"].device, call.stream
    values, probed = {**call.terms}, {**stand_ins.terms}
    if (second := second_of(given)) is not None:
        views, others, *_ = adopt(second)
        if views.terms["a"].device != device:
            raise ArgumentError("the two products' factors are on different devices: move them to one")
        for name in SECOND:
            values[name], probed[name] = views.terms[name[0]], others.terms[name[0]]
    if outs and ready_on is None and device != CPU:
        ready_on = library.current_stream(device)
    for name in outs:
        _, probed[name], values[name] = _adopt_out(given.terms[name], ready_on)
        _check_device(name, values[name], "a", device)
    types = given.out_dtype
    if types is not None and not library.can_hold(int64):
        pairs = zip(types, outputs.parts, strict=True)
        types = tuple(dtype or (int32 if x.reduction in INDICES else None) for dtype, x in pairs)
    call, stand_ins = (
        with_outputs(each._replace(terms={name: terms[name] for name in given.terms}), outputs, types)
        for each, terms in ((call, values), (stand_ins, probed))
    )
    return Adopted(call, stand_ins, library, gpu)


def adopt_detached(call: Call) -> Adopted:
    """`adopt`, for a function that only describes the product, and so has no gradient to lose."""
    return adopt(call._replace(terms={name: registry.detached(x) for name, x in call.terms.items()}))


def _is_transpose(a: Any, b: Any) -> bool:
    """Whether two plain views are `x.T` and `x`."""
    if a.address != b.address or a.dtype is not b.dtype or len(a.shape) < 2:
        return False
    turned = ((*each[:-2], *each[:-3:-1]) for each in (a.shape, a.strides))
    return (b.shape, b.strides) == tuple(turned) and not any(x.structure or x.quantization for x in (a, b))


def _adopt_term(value: Any, name: str, gpu: Gpu | None, stream: int | None) -> tuple[Any, Number | View]:
    """Adopts a term that may be a number. It gives what can be probed, and the number or the view."""
    if name not in SCALARS and not isinstance(value, numbers.Complex | np.generic):
        _, value, view = registry.adopt(value, name, stream)
        if view.shape:
            return value, view
    return adopt_scalar(value, name, gpu is not None and gpu.simulated, stream)


def _check_device(name: str, value: object, first: str, home: Device) -> None:
    if isinstance(value, View) and value.device != home:
        raise ArgumentError(f"{first} is on {home} but {name} is on {value.device}: move them to one device")


def _adopt_out(out: Any, stream: int | None) -> registry.Adopted:
    target = registry.adopt(out, "out", stream)
    if target.library is LISTS:
        raise ArgumentTypeError(
            f"out must be an array that can be written in place, not a {type(out).__name__}"
        )
    # The copy that stands in for it no longer shows how its bytes lie.
    if target.library is NUMPY and target.array is not out and overlaps_itself(octets(out)):
        raise ArgumentError(f"out overlaps itself (shape {out.shape}, strides of {out.strides} bytes)")
    return target


def safe_to_write(given: Sequence[Call], adopted: Sequence[Adopted]) -> list[Adopted]:
    """The calls that run together, with a copy standing in for each `out` whose file an input maps again.

    It also refuses overlapping results that such copies, or those of `adopt`, would hide.
    """
    calls, adopted = [x.call for x in adopted], list(adopted)
    outs = [(place, name) for place, call in enumerate(calls) for name in out_names(call)]
    views = [calls[place].terms[name] for place, name in outs]
    if any(isinstance(view.owner, np.memmap) for view in views):
        inputs = (view for call in calls for view in call.without(*out_names(call)).views.values())
        for place, name in (outs[n] for n in mapped_twice(views, inputs) if not views[n].read_only):
            call, stand_ins, library, gpu = adopted[place]
            copy = np.array(call.terms[name].owner)
            call, stand_ins = call.with_terms({name: NUMPY.view(copy)}), stand_ins.with_terms({name: copy})
            adopted[place] = Adopted(call, stand_ins, library, gpu)
    pairs = [(given[place].terms[name], adopted[place].stand_ins.terms[name]) for place, name in outs]
    arrays = {n: out for n, (out, _) in enumerate(pairs) if isinstance(out, np.ndarray) and out.size}
    if any(out is not pairs[n][1] for n, out in arrays.items()):
        refuse_overlap({n: octets(out) for n, out in arrays.items()})
    return adopted


def copy_back(given: Call, adopted: Adopted) -> None:
    """Fills each NumPy `out` for which a copy stood in."""
    for name in out_names(given):
        out, stand_in = given.terms[name], adopted.stand_ins.terms[name]
        if isinstance(out, np.ndarray) and stand_in is not out:
            out[...] = stand_in
