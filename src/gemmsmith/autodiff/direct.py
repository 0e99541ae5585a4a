"""Sums, conversions, layers, several outputs and backward passes, as users call them on any arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gemmsmith.arrays.foreign import hold_until_read
from gemmsmith.arrays.labels import checked
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.arrays.registry import detached, library_of
from gemmsmith.arrays.storage import Storage, to_host
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.autodiff import rules
from gemmsmith.autodiff.algebra import Algebra, operand_shape, result_shape
from gemmsmith.autodiff.entry import binding_for, observer_of, repeating_binding, with_binding
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.layers.compounds import Mlp
from gemmsmith.autodiff.rules import summed
from gemmsmith.autodiff.running import check_call, run_outputs, understood
from gemmsmith.autodiff.strided import Strided, algebra_for, bare, unwatched
from gemmsmith.autodiff.tape.steps import SumStep
from gemmsmith.call.call import Call, is_number
from gemmsmith.call.conversion import Conversion, convert, remembered
from gemmsmith.call.outputs import separated
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.promotion import integer_range
from gemmsmith.core.view import CPU, View, dense_strides
from gemmsmith.epilogue.tracing import trace
from gemmsmith.runtime.gpu import gpu_for

_NO_OUT = "an array needs a gradient or is being traced, so this call takes no out"


@computing_once()
def total(x: Any, fn: Any) -> Any:
    """`gs.sum`."""
    if isinstance(x, Marked):
        raise ArgumentTypeError("gs.sum takes a plain array, not a structured or conjugated operand")
    function, binding = None if fn is None else trace(fn, 0), binding_for([x])
    checked({"a": x}, function, None)
    if hasattr(binding, "ALGEBRA"):
        return summed(binding.ALGEBRA, x, function)
    if binding is not None and binding.is_recording():
        return binding.record(SumStep(library_of(x), x, function), None)
    source = bare(x, "x")
    library = library_of(x)
    ops = algebra_for(library, source.view)
    result = summed(ops, source, function)
    if result.view.dtype.is_integer and not library.can_hold(result.view.dtype):
        narrow = dtypes.uint32 if source.view.dtype is dtypes.uint32 else dtypes.int32
        if (value := int(to_host(result.view))) not in integer_range(narrow):
            raise ArgumentError(
                f"the sum, {value}, does not fit {narrow}: enable {library.name}'s 64-bit types"
            )
        result = ops.copy(result, narrow)
    return _handed_over({"sum": result}, [source], library, None)["sum"]


def converted(conversion: Conversion, array: Any) -> Any:
    """Quantises or dequantises. No gradient passes, but a framework that traces has to see it."""
    if (run := remembered(conversion, array) or remembered(conversion, array := detached(array))) is not None:
        return run()
    if hasattr(binding := binding_for([array]), "convert") and library_of(array).is_watched(array):
        return binding.convert(conversion, array)
    return convert(conversion, array)


@computing_once()
def backward(call: Call, binding: Any, cotangent: Any, stream: Any) -> dict[str, Any]:
    """The gradients of `a`, `b` and `c`."""
    if cotangent is None or is_number(cotangent):
        raise ArgumentTypeError(f"grad_d must be an array of the result's shape, not {cotangent}")
    call, spelling = understood(call, grad_d=cotangent)
    cotangent = spelling.terms["grad_d"]
    if hasattr(binding, "ALGEBRA"):
        if stream is not None:
            raise ArgumentError("a framework watches these arrays, so choose the stream in its own way")
        call = binding.adopted(call.with_terms({"grad_d": cotangent}))
        return _checked_pullback(binding.ALGEBRA, call.without("grad_d"), call.terms["grad_d"])
    if binding is not None and binding.is_recording():
        raise ArgumentError("a tape cannot record matmul_backward: call it outside the tape's block")
    handle = None if stream is None else stream_handle(stream)
    home, library = bare(call.terms["a"], "a", handle).view, library_of(call.terms["a"])
    call, cotangent = unwatched(call, handle), bare(cotangent, "grad_d", handle)
    # A number may stay on the host.
    _check_one_device(
        {name: x for name, x in {**call.arrays, "grad_d": cotangent}.items() if x.shape or name == "a"}, "a"
    )
    gradients = _checked_pullback(algebra_for(library, home, handle), call, cotangent)
    return _handed_over(gradients, [*call.arrays.values(), cotangent], library, handle, spelling.exporters)


@computing_once()
def several_outputs(given: Call) -> tuple[Any, ...]:
    """Runs a public product whose epilogue returns a tuple or a reduction."""
    call, out = separated(given)
    if binding_for([*call.arrays.values(), *(out or ())]) or (out is None and observer_of(call)):
        if out is None:
            call, binding = with_binding(call, None)
            return tuple(binding.apply_compound(call, given.stream))
        if any(library_of(x).is_watched(x) for x in (*call.arrays.values(), *out)):
            raise ArgumentError(_NO_OUT)
    return run_outputs(call, out, given.stream)


def layer(given: Call) -> Any:
    """Runs a public layer."""
    may_repeat = given.stream is None and "out" not in given.terms
    repeating: Any = repeating_binding(type(given.terms["x"])) if may_repeat else None
    if repeating is not None and (repeat := repeating.known_layer(given)):
        return repeat()[0]
    call, binding = with_binding(given, given.terms.get("out"))
    # Unwatched, the loss runs our own elementwise passes in place of the framework's.
    is_replayed = repeating is not None and (binding is not None or isinstance(rule_for(call), Mlp))
    if is_replayed and (repeat := repeating.new_layer(given, call, binding is not None)):
        return repeat()[0]
    return _checked_layer(given, call, binding)


@computing_once()
def _checked_layer(given: Call, call: Call, binding: Any) -> Any:
    out, rule = given.terms.get("out"), rule_for(given)
    for name, x in call.terms.items():
        if x is None or (is_number(x) and name != "ignore_index"):
            raise ArgumentTypeError(f"{name} must be an array, not {type(x).__name__}")
    if "labels" in call.terms:
        _check_labels(call)
    if binding is not None:
        if out is not None:
            raise ArgumentError(_NO_OUT)
        return binding.apply_compound(call, given.stream)[0]
    handle = None if given.stream is None else stream_handle(given.stream)
    stored, library = unwatched(call, handle), library_of(call.terms["x"])
    ops = algebra_for(library, stored.terms["x"].view, handle)
    if isinstance(rule, Mlp):
        return _mlp(ops, rule, stored, library, out, handle)
    result = rule.forward(ops, stored, ())[0]
    return _handed_over({"x": result}, list(stored.arrays.values()), library, handle)["x"]


def _mlp(ops: Strided, rule: Mlp, call: Call, library: Library, out: Any, stream: int | None) -> Any:
    """The last step writes into the user's array, or into a new one of their library."""
    arrays, target = call.arrays, None if out is None else bare(out, "out", stream)
    views, device = [x.view for x in arrays.values()], arrays["x"].view.device
    library = (NUMPY if library is LISTS else library).placed(views)
    _check_one_device(arrays if target is None else arrays | {"out": target}, "x")
    if target is not None:
        if call.out_dtype not in (None, target.view.dtype):
            raise ArgumentTypeError(f"out_dtype is {call.out_dtype}, but out holds {target.view.dtype}")
        call = call._replace(out_dtype=target.view.dtype)
    last = rule.all_but_last(ops, call, ())[0]
    shape, dtype = result_shape(last), last.out_dtype or ops.types(last).result
    if target is None:
        array, address = library.empty(shape, dtype, device, stream)
        target = Storage(View(address, shape, dense_strides(shape), dtype, device))
    elif target.shape != shape:
        raise ArgumentError(f"out has shape {target.shape}, not the result's {shape}")
    ops.product(last, target)
    hold_until_read(views, library, stream)
    if out is None:
        return library.export(array)
    library_of(out).mark_written(out)
    return out


def _check_one_device(arrays: Mapping[str, Storage], first: str) -> None:
    home = arrays[first].view.device
    for name, x in arrays.items():
        if x.view.device != home:
            raise ArgumentError(
                f"{first} is on {home} but {name} is on {x.view.device}: move them to one device"
            )


def _check_labels(call: Call) -> None:
    """Those on the host, where reading them costs no wait."""
    labels, w = call.terms["labels"], call.terms["w"]
    if library_of(labels).is_watched(labels) or len(getattr(w, "shape", ())) == 0:
        return
    view, words = bare(labels, "labels").view, operand_shape(call, "w")[0]
    if view.device == CPU and gpu_for(CPU) is None and view.dtype.is_integer:
        values = to_host(view)
        wrong = values[(values != call.terms["ignore_index"]) & ((values < 0) | (values >= words))]
        if wrong.size:
            raise ArgumentError(
                f"labels has {wrong[0]}, which is neither ignore_index nor from 0 to {words - 1}"
            )


def _checked_pullback(ops: Algebra, call: Call, cotangent: Any) -> dict[str, Any]:
    check_call(ops, call)
    rules.check_differentiable(ops, call, ("a", "b", "c"))
    if tuple(cotangent.shape) != result_shape(call):
        raise ArgumentError(
            f"grad_d has shape {tuple(cotangent.shape)}, not the result's {result_shape(call)}"
        )
    wanted = [name for name in "abc" if name in call.terms and not ops.dtype(call.terms[name]).is_integer]
    return rules.pullback(ops, call, cotangent, wanted)


def _handed_over(
    results: dict[str, Storage],
    inputs: list[Storage],
    library: Library,
    stream: int | None,
    exporters: dict[str, Library] | None = None,
) -> dict[str, Any]:
    """Copies in the library's own arrays, since a result may be a view of an input or of scratch."""
    library, device = NUMPY if library is LISTS else library, inputs[0].view.device
    library = library.placed(x.view for x in inputs)
    ops, arrays = algebra_for(library, inputs[0].view, stream), {}
    for name, x in results.items():
        array, address = library.empty(x.shape, x.view.dtype, device, stream)
        ops.copy(x, out=Storage(View(address, x.shape, dense_strides(x.shape), x.view.dtype, device)))
        arrays[name] = (exporters or {}).get(name, library).export(array)
    hold_until_read([x.view for x in inputs], library, stream)
    return arrays
