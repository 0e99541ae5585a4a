"""A user's arguments, turned into a request."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import LISTS, NUMPY, address_of
from gemmsmith.arrays.registry import Adopted, adopt, understood
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.arrays.types import as_dtype
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.core.dtypes import uint8
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.precision import check_mode
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.dispatch.ranking import check_impl
from gemmsmith.products.fusion import Fusion, adopt_extras
from gemmsmith.products.overlap import overlaps_itself
from gemmsmith.products.request import Request, check_devices
from gemmsmith.products.scalars import adopt_scalar
from gemmsmith.runtime.gpu import Gpu, default_precision, gpu_for

# `out_dtype`, `batch_invariant`, `impl` and `precision`, as the user gave them.
Options = tuple[Any, Any, Any, Any]


class Arguments(NamedTuple):
    request: Request
    # The result's.
    library: Library
    gpu: Gpu | None
    # `a`, `b`, `c`, `alpha`, `beta` and `out`, each replaced if need be by something that can be probed.
    stand_ins: tuple[Any, Any, Any, Any, Any, Any]
    stream: int | None
    # With stand-ins too.
    fusion: Fusion | None = None


def resolve_stream(stream: Any, device: Device, gpu: Gpu | None) -> int:
    handle = stream_handle(stream, device)
    if gpu is None:
        raise ArgumentError("a stream was given, but a and b are in host memory")
    return 0 if gpu.simulated else handle


@computing_once()
def gather(
    a: Any,
    b: Any,
    c: Any,
    alpha: Any,
    beta: Any,
    out: Any,
    stream: Any,
    options: Options,
    fusion: Fusion | None = None,
) -> Arguments:
    out_dtype, batch_invariant, impl, precision = options
    if not isinstance(batch_invariant, bool | np.bool_):
        raise ArgumentTypeError(f"batch_invariant must be True or False, not {batch_invariant!r}")
    function, given, ragged = fusion or Fusion(None, {})
    terms = {"a": a, "b": b, "c": c, "alpha": alpha, "beta": beta, "out": out, **given}
    terms, exporters = understood(terms, function, ragged)
    a, b, c, out = (terms[name] for name in ("a", "b", "c", "out"))
    fusion = fusion and fusion._replace(extras={name: terms[name] for name in given})
    ready_on = None if stream is None else stream_handle(stream)
    left = adopt(a, "a", ready_on, is_factor=True)
    device = left.view.device
    if ready_on is None and device != CPU:
        ready_on = left.library.current_stream(device)
    right = adopt(b, "b", ready_on, is_factor=True)
    addend = None if c is None else adopt(c, "c", ready_on)
    target = None if out is None else _adopt_out(out, ready_on)
    request = Request(left.view, right.view, addend and addend.view, target and target.view)
    check_devices(request)

    gpu = gpu_for(device)
    simulated = gpu is not None and gpu.simulated
    alpha, alpha_value = adopt_scalar(alpha, "alpha", simulated, ready_on)
    beta, beta_value = (None, None) if beta is None else adopt_scalar(beta, "beta", simulated, ready_on)
    request = request._replace(
        alpha=alpha_value,
        beta=beta_value,
        out_dtype=None if out_dtype is None else as_dtype(out_dtype),
        batch_invariant=bool(batch_invariant),
        impl=check_impl(impl),
        precision=default_precision() if precision is None else check_mode(precision),
    )
    if fusion is not None:
        fusion, extras = adopt_extras(fusion, simulated, ready_on)
        request = request._replace(extras=extras, function=fusion.function, ragged=fusion.ragged)
    check_devices(request)
    return Arguments(
        request,
        exporters.get("out") or _first_library(left, right, addend).placed(request.views().values()),
        gpu,
        (left.array, right.array, addend and addend.array, alpha, beta, target and target.array),
        None if stream is None else resolve_stream(stream, device, gpu),
        fusion,
    )


def _adopt_out(out: Any, stream: int | None) -> Adopted:
    target = adopt(out, "out", stream)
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


def _first_library(*operands: Adopted | None) -> Library:
    """That of the first operand that is an array rather than a list."""
    return next((each.library for each in operands if each and each.library is not LISTS), NUMPY)
