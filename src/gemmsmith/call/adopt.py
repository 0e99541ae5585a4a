"""Turns a call's arrays into views, and checks its options."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import registry
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import LISTS, NUMPY, address_of
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.arrays.types import as_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.call.call import SCALARS, Call, Options
from gemmsmith.call.overlap import overlaps_itself
from gemmsmith.call.scalars import Number, adopt_scalar
from gemmsmith.core.choices import check_impl
from gemmsmith.core.dtypes import uint8
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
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
    """Checked, and with the enclosing blocks' defaults."""
    precision, batch_invariant, impl, _ = options
    return Options(
        default_precision() if precision is None else check_mode(precision),
        default_batch_invariant() if batch_invariant is None else check_batch_invariant(batch_invariant),
        check_impl(impl),
    )


@computing_once()
def adopt(call: Call) -> Adopted:
    options = adopt_options(call.options)
    terms, exporters = registry.understood(dict(call.terms), call.function, call.ragged)
    ready_on = None if call.stream is None else stream_handle(call.stream)
    arrays = {"a": registry.adopt(terms["a"], "a", ready_on, is_factor=True)}
    device = arrays["a"].view.device
    if ready_on is None and device != CPU:
        ready_on = arrays["a"].library.current_stream(device)
    arrays["b"] = registry.adopt(terms["b"], "b", ready_on, is_factor=True)
    if "c" in terms:
        arrays["c"] = registry.adopt(terms["c"], "c", ready_on)
    libraries = [each.library for each in arrays.values() if each.library is not LISTS]
    if "out" in terms:
        arrays["out"] = adopt_out(terms["out"], ready_on)
    for name, each in arrays.items():
        _check_device(name, each.view, device)

    gpu, stand_ins, values = gpu_for(device), {}, {}
    for name in call.terms:
        stand_ins[name], values[name] = (
            arrays[name][1:] if name in arrays else adopt_term(terms[name], name, gpu, ready_on)
        )
        _check_device(name, values[name], device)
    if (
        gpu is None
        and not (options.batch_invariant or call.ragged)
        and _is_transpose(values["a"], values["b"])
    ):
        values["b"] = arrays["b"].view._replace(mirrors_a=True)
    adopted = call._replace(
        terms=values,
        options=options,
        out_dtype=None if call.out_dtype is None else as_dtype(call.out_dtype),
        stream=None if call.stream is None else resolve_stream(call.stream, device, gpu),
    )
    library = exporters.get("out") or [*libraries, NUMPY][0].placed(adopted.views.values())
    return Adopted(adopted, call._replace(terms=stand_ins), library, gpu)


def adopt_detached(call: Call) -> Adopted:
    """For a function that is only about the product, and so has no gradient to lose."""
    return adopt(call._replace(terms={name: registry.detached(x) for name, x in call.terms.items()}))


def _is_transpose(a: Any, b: Any) -> bool:
    """Whether two plain views are `x.T` and `x`."""
    if a.address != b.address or a.dtype is not b.dtype or len(a.shape) < 2:
        return False
    turned = ((*each[:-2], *each[:-3:-1]) for each in (a.shape, a.strides))
    return (b.shape, b.strides) == tuple(turned) and not any(x.structure or x.quantization for x in (a, b))


def adopt_term(value: Any, name: str, gpu: Gpu | None, stream: int | None) -> tuple[Any, Number | View]:
    """One that may be a number. It gives what can be probed, and the number or the view."""
    if name not in SCALARS and not isinstance(value, numbers.Complex | np.generic):
        _, value, view = registry.adopt(value, name, stream)
        if view.shape:
            return value, view
    return adopt_scalar(value, name, gpu is not None and gpu.simulated, stream)


def _check_device(name: str, value: object, home: Device) -> None:
    if isinstance(value, View) and value.device != home:
        raise ArgumentError(f"a is on {home} but {name} is on {value.device}: move them to one device")


def adopt_out(out: Any, stream: int | None) -> registry.Adopted:
    target = registry.adopt(out, "out", stream)
    if target.library is LISTS:
        raise ArgumentTypeError(
            f"out must be an array that can be written in place, not a {type(out).__name__}"
        )
    if target.library is NUMPY and target.array is not out:
        # The copy that stands in for it no longer shows how its bytes lie.
        octets = View(address_of(out), (*out.shape, out.itemsize), (*out.strides, 1), uint8, CPU)
        if overlaps_itself(octets):
            raise ArgumentError(f"out overlaps itself (shape {out.shape}, strides of {out.strides} bytes)")
    return target
