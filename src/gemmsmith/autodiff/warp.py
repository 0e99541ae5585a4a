"""Records products on the active `wp.Tape`, between the user's own kernels."""

from __future__ import annotations

from typing import Any

import warp

from gemmsmith.arrays.libraries.warp import WARP, warp_tape
from gemmsmith.arrays.storage import Storage
from gemmsmith.autodiff.call import Call
from gemmsmith.autodiff.steps import ProductStep, Step
from gemmsmith.core.errors import ArgumentError


def is_recording() -> bool:
    return warp_tape() is not None


def apply(call: Call, out: Any, stream: Any) -> Any:
    if out is not None and not getattr(out, "requires_grad", False):
        raise ArgumentError("a gradient is needed, but out has none: make it with requires_grad=True")
    return record(ProductStep(WARP, call, out, stream), out)


def record(step: Step, out: Any) -> Any:
    if out is None:
        view = step.result.view
        view = view._replace(shape=WARP.shape_for(view.shape, view.dtype), strides=view.strides or (1,))
        out = warp.from_dlpack(Storage(view, step.result.stream))
        out.requires_grad = True
    # As Warp's own kernels do.
    consume = not getattr(out, "retain_grad", False)
    # The tape takes an empty gradient for a missing one.
    arrays = [array for array in (*step.tracked.values(), out) if array.size]
    warp_tape().record_func(lambda: step.backward(out.grad, consume=consume), arrays)
    return out
