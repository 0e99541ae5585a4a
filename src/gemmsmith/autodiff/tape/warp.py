"""Records products on the active `wp.Tape`, between the user's own kernels."""

from __future__ import annotations

import weakref
from typing import Any

import warp

from gemmsmith.arrays.libraries.warp import WARP, Elements, is_verifying, warp_tape
from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import Storage
from gemmsmith.autodiff.running import understood
from gemmsmith.autodiff.strided import bare
from gemmsmith.autodiff.tape.steps import ProductStep, Step
from gemmsmith.call.call import Call
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU


def is_recording() -> bool:
    return warp_tape() is not None


def apply(call: Call, out: Any, stream: Any) -> Any:
    if out is not None and not getattr(out, "requires_grad", False):
        raise ArgumentError("a gradient is needed, but out has none: make it with requires_grad=True")
    inputs = [x for x in call.arrays.values() if x is not out]
    call, (terms, exporters) = understood(call, out=out)
    step = ProductStep(WARP, call, terms["out"], stream)
    result = _recorded(step, terms["out"], inputs, retain=getattr(out, "retain_grad", False))
    if out is not None:
        return out
    exporter = exporters.get("out")
    return exporter.restored(result) if isinstance(exporter, Elements) else result


def apply_compound(call: Call, stream: Any) -> Any:
    raise ArgumentError("Warp's tape records products with one output, and neither reductions nor layers")


def record(step: Step, out: Any) -> Any:
    return _recorded(step, out, list(step.tracked.values()), retain=getattr(out, "retain_grad", False))


def _recorded(step: Step, out: Any, inputs: list[Any], *, retain: bool) -> Any:
    if out is None:
        (result,) = step.results
        view = result.view
        view = view._replace(shape=WARP.shape_for(view.shape, view.dtype), strides=view.strides or (1,))
        out = warp.from_dlpack(Storage(view, result.stream))
        out.requires_grad = True
    read = inputs if is_verifying() else []

    def backward() -> None:
        gradient = bare(out.grad, "the result's gradient")
        # Warp runs every step. On the host, where it costs no wait, one that only zeros reached is left out.
        if gradient.view.device != CPU or host_array(gradient.view).any():
            targets = {name: bare(x.grad, f"the gradient of {name}") for name, x in step.tracked.items()}
            # Warp's own kernels clear the result's gradient too.
            step.backward([gradient], targets, consume=not retain)
        _unmark(read)

    # The tape takes an empty gradient for a missing one.
    warp_tape().record_func(backward, [array for array in (*step.tracked.values(), out) if array.size])
    for array in read:
        array.mark_read()
    if read:
        # The tape clears the marks of arrays with gradients only. `reset` drops the function.
        weakref.finalize(backward, _unmark, read).atexit = False
    return out


def _unmark(arrays: list[Any]) -> None:
    """Also those that they are views of. It is done once, since a later tape may mark them again."""
    while arrays:
        array = arrays.pop()
        while isinstance(array, warp.array):
            array.mark_init()
            array = array._ref
