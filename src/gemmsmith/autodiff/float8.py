"""Refuses a gradient that its float8 array cannot hold.

Every framework gives a gradient its array's type. Scales bring the values into float8's range, and by the
same factor take their gradients out of it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.arrays.registry import detached, library_of, to_view
from gemmsmith.arrays.storage import to_host
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.call.call import Lines
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU
from gemmsmith.runtime import streams

_REMEDY = "keep the array x in a wider type, and multiply x + (dequantised - x).detach()"


def check_holds_gradient(dtype: DType) -> None:
    if dtype is dtypes.float8_e8m0fnu:
        raise ArgumentTypeError(f"{dtype} cannot hold a gradient: convert that scale to float32 first")


def check_range(gradient: Any, dtype: DType, lines: Lines, stream: int | None) -> None:
    """No element may lose more than the largest of its line would in a float8 of unlimited range.

    It reads the values on the host, so it waits for the GPU.
    """
    import ml_dtypes

    view = to_view(detached(gradient), "the gradient", stream)
    if view.device != CPU:
        stream = library_of(gradient).current_stream(view.device) if stream is None else stream
        if streams.is_capturing(view.device, stream):
            raise ArgumentError(
                f"a gradient of {dtype} is checked on the host, which cannot be captured: {_REMEDY}"
            )
    values = np.atleast_2d(to_host(view)).astype(np.float32)
    sizes = np.where(np.isfinite(values), abs(values), 0)
    limits = ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]
    held = np.minimum(sizes, float(limits.max)).astype(limits.dtype).astype(np.float32)
    axis = {"all": None, "rows": -1, "columns": -2}[lines]
    largest = sizes.max(axis, initial=0, keepdims=True)
    is_lost = abs(held - sizes) > largest * (float(limits.eps) / 2)
    if is_lost.any():
        raise ArgumentError(
            f"a gradient of {sizes[is_lost].max():.2g} would be lost in its array's type, {dtype}, whose "
            f"range is {float(limits.smallest_normal):.2g} to {float(limits.max):g}: scale the loss, or "
            f"{_REMEDY}"
        )
