"""Refuses a gradient that its float8 array cannot hold.

Every framework gives a gradient its array's type. Scales bring the values into float8's range, and by the
same factor take their gradients out of it.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from gemmsmith.arrays.registry import detached, library_of, to_view
from gemmsmith.arrays.storage import Storage, borrowing_from, to_host
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.call.call import Call, Lines, Options, argument_name
from gemmsmith.call.caller import Caller
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, View
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.tracing import trace
from gemmsmith.runtime import streams
from gemmsmith.runtime.gpu import setting

_REMEDY = "keep the array x in a wider type, and multiply x + (dequantised - x).detach()"
# The host reads so many sooner than it starts a reduction.
_FEW_ELEMENTS = 1 << 12
_reductions = Caller(capacity=256)


def check_holds_gradient(dtype: DType) -> None:
    if dtype is dtypes.float8_e8m0fnu:
        raise ArgumentTypeError(f"{dtype} cannot hold a gradient: convert that scale to float32 first")


def converted(algebra: Algebra, x: Any, dtype: DType, checked: Lines | None = None) -> Any:
    """`x` in another real type. This is a product with K = 0, so a graph keeps the check of its range."""
    for each in (dtype, algebra.dtype(x)):
        check_holds_gradient(each)
    call = algebra.zero(tuple(x.shape), dtypes.float32, x).with_terms({"c": x})
    return algebra.product(call._replace(options=Options("native", checked=checked), out_dtype=dtype))


def check_range(gradient: Any, dtype: DType, lines: Lines, stream: int | None) -> None:
    """No element may lose more than the largest of its line would in a float8 of unlimited range.

    That holds wherever the largest is a normal number. The host reads only those, unless one is not, and
    waits for the GPU to do so.
    """
    import ml_dtypes

    view = to_view(detached(gradient), "the gradient", stream)
    if view.device != CPU:
        stream = library_of(gradient).current_stream(view.device) if stream is None else stream
        if streams.is_capturing(view.device, stream):
            raise ArgumentError(
                f"a gradient of {dtype} is checked on the host, which cannot be captured: {_REMEDY}"
            )
    limits = ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]
    axis = {"all": None, "rows": -1, "columns": -2}[lines]
    if len(view.shape) > 1 and math.prod(view.shape) > _FEW_ELEMENTS:
        with borrowing_from(library_of(gradient)):
            (found,) = _reductions.run_outputs(_largest(view, axis)._replace(stream=stream), None, setting())
        tops = to_host(found.view)
        if ((tops == 0) | ((tops >= float(limits.smallest_normal)) & (tops <= float(limits.max)))).all():
            return
    values = np.atleast_2d(to_host(view)).astype(np.float32)
    sizes = np.where(np.isfinite(values), abs(values), 0)
    held = np.minimum(sizes, float(limits.max)).astype(limits.dtype).astype(np.float32)
    largest = sizes.max(axis, initial=0, keepdims=True)
    is_lost = abs(held - sizes) > largest * (float(limits.eps) / 2)
    if is_lost.any():
        raise ArgumentError(
            f"a gradient of {sizes[is_lost].max():.2g} would be lost in its array's type, {dtype}, whose "
            f"range is {float(limits.smallest_normal):.2g} to {float(limits.max):g}: scale the loss, or "
            f"{_REMEDY}"
        )


def _largest(view: View, axis: int | None) -> Call:
    """A product with K = 0, which gives the largest finite size in each line."""
    a, b = (
        Storage(View(0, shape, (0,) * len(shape), dtypes.float32, view.device))
        for shape in ((*view.shape[:-1], 0), (0, view.shape[-1]))
    )
    terms = {"a": a, "b": b, argument_name(0): Storage(view)}
    return Call("matmul", terms, {}, Options("native"), _largest_finite(axis), (None,))


@functools.cache
def _largest_finite(axis: int | None) -> Any:
    def function(zero: Any, x: Any) -> Any:
        return ops.reduce_max(ops.where(abs(x) < math.inf, abs(x), 0), axis)

    return trace(function, 1, takes_outputs=True)
