"""Whether views share memory. NumPy answers from addresses and strides, without touching the memory."""

from __future__ import annotations

import numpy as np

from gemmsmith.arrays.numpy import window
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import View

# The exact question is NP-hard. After this many tries the answer is "yes", which is the safe one.
_EFFORT = 10_000


def overlap(x: View, y: View) -> bool:
    return bool(np.may_share_memory(window(x), window(y), _EFFORT))  # type: ignore[arg-type]


def distances_in_reach(source: View, out: View) -> tuple[int, int]:
    """The open interval of `out.address - source.address` outside which the two cannot overlap."""
    (source_low, source_high), (out_low, out_high) = source.span, out.span
    return (source_low - out_high, source_high - out_low) if source_high and out_high else (0, 0)


def check_distinct(out: View) -> None:
    if overlaps_itself(out):
        raise ArgumentError(f"out overlaps itself (shape {out.shape}, strides {out.strides})")


def overlaps_itself(view: View) -> bool:
    if 0 in view.shape:
        return False
    axes = sorted((abs(step), size) for size, step in zip(view.shape, view.strides, strict=True) if size > 1)
    reach = 0
    for count, (step, size) in enumerate(axes):
        if step <= reach:
            # This axis interleaves with the finer ones, so compare its first slice with the others.
            strides, shape = zip(*axes[:count], (step, size - 1), strict=True)
            others = view._replace(
                address=view.address + step * view.dtype.itemsize, shape=shape, strides=strides
            )
            if overlap(view._replace(shape=shape[:-1], strides=strides[:-1]), others):
                return True
        reach += step * (size - 1)
    return False
