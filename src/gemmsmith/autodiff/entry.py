"""Where a public product goes: to its plan, or to the tape or framework that watches one of its arrays."""

from __future__ import annotations

import functools
import importlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from gemmsmith.arrays.library import Library, WatchedError
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import library_for, library_of
from gemmsmith.arrays.types import as_dtype
from gemmsmith.arrays.wrappers import is_dask_array, suits_dask
from gemmsmith.call.adopt import Adopted, adopt
from gemmsmith.call.call import ARRAYS, FACTORS, Call, Options, parse_call
from gemmsmith.call.caller import Caller
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Outputs
from gemmsmith.core.precision import Mode, check_mode
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning import store
from gemmsmith.runtime.gpu import default_batch_invariant, default_precision, setting

_Product = TypeVar("_Product", bound=Callable[..., Any])

# The binding of each library, by its name. All but Dask's have `apply(call, out, stream)`, and for layers
# and several outputs `apply_compound(call, stream)`. That of a framework also has `ALGEBRA`, `adopted(call)`,
# `convert(conversion, array)` and `apply_contraction(einsum, out, stream)`. That of a tape has `is_recording`
# and `record`.
_BINDINGS = {
    "gemmsmith": "tape.tape",
    "PyTorch": "torch.binding",
    "JAX": "jax.binding",
    "Warp": "tape.warp",
    "Dask": "dask",
}

# The functions that `torch.compile` traces another in place of.
SUBSTITUTED: list[Callable[..., Any]] = []


def serve(call: Call) -> Any:
    """Runs a public product."""
    try:
        return CALLER.run(call, setting())
    except WatchedError:
        pass
    return watched(call)


def operator_product(a: Any, b: Any) -> Any:
    """`a @ b`, with no options."""
    try:
        return CALLER.matmul(a, b, None, None, ((None, None, None, None), None, setting()))
    except WatchedError:
        pass
    return watched(parse_call("matmul", a, b))


def watched(given: Call) -> Any:
    """Serves a call that raised `WatchedError`."""
    if is_lazy(given, FACTORS):
        return _module("Dask").matmul(given)
    out = given.terms.get("out")
    call, binding = with_binding(given, out)
    result = binding.apply(call, out, given.stream)
    may_repeat = out is None and given.stream is None and hasattr(binding, "repeater")
    if may_repeat and (repeat := binding.repeater(call, _plain_terms)):
        CALLER.divert(given, setting(), repeat)
    return result


def is_lazy(call: Call, factors: Iterable[str]) -> bool:
    """Whether a factor is Dask's, and blocks can serve the call. Otherwise such arrays are computed."""
    arrays = {name: x.array if isinstance(x, Marked) else x for name, x in call.terms.items()}
    if not any(is_dask_array(arrays[name]) for name in factors):
        return False
    if call.ragged or "out" in arrays or call.stream is not None or isinstance(call.function, Outputs):
        return False
    is_encoded = any(
        x.marks.structure or x.marks.quantization for x in call.terms.values() if isinstance(x, Marked)
    )
    # A scale that changes along K has blocks of its own.
    lengths = (
        *getattr(arrays.get("scale_a"), "shape", ())[-1:],
        *getattr(arrays.get("scale_b"), "shape", ())[-2:-1],
    )
    return not is_encoded and set(lengths) <= {1} and all(map(suits_dask, arrays.values()))


def offloaded(given: Call, device: Device) -> Any:
    """Serves `matmul(..., device=)`."""
    # Most programs never need it.
    from gemmsmith.call.offload import NO_OUTPUTS, run_offloaded

    if is_lazy(given, FACTORS):
        return _module("Dask").matmul(given, None if device == CPU else device)
    if any(library.is_watched(x) for x, library in _with_libraries(given.terms.values())):
        raise ArgumentError(
            "an array needs a gradient or is being traced, which a call with device does not record"
        )
    if isinstance(given.function, Outputs):
        raise ArgumentError(NO_OUTPUTS)
    adopted = adopt(given)
    if adopted.call.terms["a"].device == device:
        return CALLER.run(given, setting())
    return run_offloaded(adopted, given.terms.get("out"), device)


def with_binding(given: Call, other: Any) -> tuple[Call, Any]:
    """The settled call, and the binding for its arrays and any `other`, such as its `out`."""
    call = settled(given, default_precision(), default_batch_invariant())
    arrays = call.arrays.values()
    binding = (binding_for(arrays) or observer_of(call)) if other is None else binding_for([*arrays, other])
    if hasattr(binding, "defaults"):
        call = settled(given, *binding.defaults())
    return call, binding


def settled(given: Call, default_precision: Mode, is_invariant: bool) -> Call:
    """A user's call as the rules take it: with no `out` or stream, plain numbers, and marks set apart.

    The defaults are settled here, so that a backward pass has those of its forward call.
    """
    precision, batch_invariant, impl, _ = given.options
    mode = default_precision if precision is None else check_mode(precision)
    batch_invariant = is_invariant if batch_invariant is None else batch_invariant
    terms = {name: x for name, x in given.terms.items() if name != "out"}
    has_outputs = isinstance(given.function, Outputs)
    return Call(
        given.kind,
        _plain_terms(terms),
        {name: x.marks for name, x in terms.items() if isinstance(x, Marked)},
        Options(
            mode, bool(batch_invariant) if isinstance(batch_invariant, np.bool_) else batch_invariant, impl
        ),
        given.function,
        given.out_dtype if given.out_dtype is None or has_outputs else as_dtype(given.out_dtype),
    )


def _plain_terms(terms: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x.array if isinstance(x, Marked) else _plain(name, x) for name, x in terms.items()}


def _plain(name: str, value: Any) -> Any:
    """Any library's number on the host as Python's."""
    if name in ARRAYS or name.startswith(("labels", "operand")) or type(value) in (int, float, complex):
        return value
    if isinstance(value, (np.generic, np.ndarray)) and not value.shape:
        return value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def binding_for(arrays: Iterable[Any]) -> Any:
    """The module for the first array that is watched or has to be cast, if there is one."""
    for array, library in _with_libraries(arrays):
        if library.is_watched(array) or library.is_cast(array):
            return _module(library.name)
    return None


def observer_of(call: Call) -> Any:
    """The module for a tool, such as a counter of operations, that sees all of a settled call's arrays."""
    arrays = [x for name, x in call.arrays.items() if not call.quantization(name)] or call.arrays.values()
    libraries = [library for _, library in _with_libraries(arrays)]
    is_observed = 0 < len(libraries) == len(arrays) and all(library.is_observed() for library in libraries)
    return _module(libraries[0].name) if is_observed else None


def _repeating_binding(kind: type) -> Any:
    """The module that has `known_layer` and `new_layer` for arrays of this class, if there is one."""
    with suppress(ArgumentTypeError):
        return _module("PyTorch") if library_for(kind).name == "PyTorch" else None


repeating_binding: Callable[[type], Any] = functools.lru_cache(maxsize=256)(_repeating_binding)


@functools.cache
def _module(library: str) -> Any:
    return importlib.import_module(f"gemmsmith.autodiff.{_BINDINGS[library]}")


def divert_casts(call: Call) -> None:
    """Raises `WatchedError` where autocast or an observer applies, which is never with `out`."""
    factors = [] if "out" in call.terms else list(_with_libraries((call.terms["a"], call.terms["b"])))
    if any(library.is_cast(array) for array, library in factors):
        raise WatchedError("autocast applies to it")
    if any(library.is_observed() for _, library in factors) and with_binding(call, None)[1] is not None:
        raise WatchedError("a tool observes it")


def adopt_unless_cast(call: Call) -> Adopted:
    """For the public products. Plans and tile kernels keep their types."""
    divert_casts(call)
    if is_lazy(call, FACTORS):
        raise WatchedError("its result is lazy")
    return adopt(call)


CALLER = Caller(capacity=4096, adopt=adopt_unless_cast)
store.watch(CALLER.forget)


def _with_libraries(arrays: Iterable[Any]) -> Iterator[tuple[Any, Library]]:
    """Whatever is not an array is left for the product to refuse."""
    for array in arrays:
        inner = array.array if isinstance(array, Marked) else array
        with suppress(ArgumentTypeError):
            yield inner, library_of(inner)


def traced_as(substitute: Callable[..., Any]) -> Callable[[_Product], _Product]:
    """Makes `torch.compile` trace another function. An eager call pays nothing for it."""

    def mark(product: _Product) -> _Product:
        SUBSTITUTED.append(product)
        # The first applies where compiled code calls the product, and the others to `torch.compile(product)`.
        vars(product).update(
            _torchdynamo_inline=substitute,
            _torchdynamo_orig_callable=substitute,
            _torchdynamo_wrapper_id=id(product),
        )
        return product

    return mark
