"""Where `entry` sends a call on tensors. It applies autocast, `out` and `stream`, and finds replays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gemmsmith.arrays.libraries.torch import autocast_type, on_stream
from gemmsmith.arrays.libraries.torch_internals import are_transforms_active
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.streams import stream_handle
from gemmsmith.autodiff import recipes
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.autodiff.layers import rule_for
from gemmsmith.autodiff.torch import operators, products  # noqa: F401  The first defines them.
from gemmsmith.autodiff.torch.compounds import compound, compound_like
from gemmsmith.autodiff.torch.contractions import contraction
from gemmsmith.autodiff.torch.guards import GuardedCache, key_of, shapes_of
from gemmsmith.autodiff.torch.products import TENSORS, autocast, product
from gemmsmith.autodiff.torch.replay import Replay, Replayer
from gemmsmith.call.call import FACTORS, Call, arrays_of
from gemmsmith.call.conversion import Conversion
from gemmsmith.call.einsum import Einsum
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.dispatch.tuning import store

ALGEBRA = TENSORS

Terms = Mapping[str, Any]

_layers: GuardedCache[Replay] = GuardedCache(1024)
store.watch(_layers.clear)


def apply(call: Call, out: Any, stream: Any) -> Any:
    return _applied(lambda call: served(product, call, out), adopted(call, out), stream)


def repeater(call: Call, plain: Callable[[Terms], Terms]) -> Callable[[Terms], Any] | None:
    """`apply` for the terms of any call that looks like one it has just served, if its tensors are plain.

    `plain` makes a user's terms those of a settled call.
    """
    if key_of([*call.arrays.values()]) is None:
        return None
    template, tensors_of = call.with_terms(dict.fromkeys(call.arrays)), operator.itemgetter(*call.arrays)
    # Only this number is the same in all calls that look alike.
    has_numbers = any(type(x) is not int or x != 1 for x in call.without(*call.arrays).terms.values())
    known = None if has_numbers else products.repeater(call)

    def repeat(terms: Terms) -> Any:
        if known is None or are_transforms_active():
            return served(product, template.with_terms(plain(terms)), None)
        return known(*tensors_of(plain(terms) if template.marks else terms))

    return repeat


def known_layer(given: Call) -> Callable[[], Sequence[Any]] | None:
    """What gives the results of a user's layer with no `out` or stream, if `new_layer` has seen its like."""
    form, tensors = _layer_form(given)
    repeat = None if form is None else _layers.get(form, tensors)
    return repeat and functools.partial(repeat, tensors)


def new_layer(given: Call, call: Call, is_watched: bool) -> Callable[[], Sequence[Any]] | None:
    """The same for plain tensors, and otherwise None. `call` is the settled one."""
    form, tensors = _layer_form(given)
    if form is None or (key := key_of(tensors)) is None:
        return None
    skeleton, layer = products.Skeleton(call), rule_for(call)

    def rule(ops: Algebra, tensors: Sequence[Any]) -> Sequence[Any]:
        return layer.forward(ops, skeleton.filled(tensors), ())

    replayer = Replayer(TENSORS, rule)

    def unwatched(tensors: Sequence[Any]) -> Sequence[Any]:
        return replayer.run(tensors)

    def cast(tensors: Sequence[Any]) -> Sequence[Any]:
        return compound(skeleton.filled(tensors))

    # The key does not say to which type autocast casts.
    is_cast = any(map(autocast_type, tensors))
    repeat = cast if is_cast else compound_like(call) if is_watched else unwatched
    return functools.partial(_layers.keep(form, key, repeat), tensors)


def _layer_form(given: Call) -> tuple[Hashable, list[Any]]:
    kind, terms, _, options, function, out_dtype, _, _ = given
    tensors, marks = [], []
    for x in terms.values():
        marks.append(x.marks if isinstance(x, Marked) else None)
        tensors.append(x.array if isinstance(x, Marked) else x)
    try:
        hash((options, out_dtype))
    except TypeError:
        # Such an option will be refused.
        return None, tensors
    shapes = shapes_of(tensors)
    return None if shapes is None else (kind, *marks, options, function, out_dtype, shapes), tensors


def apply_compound(call: Call, stream: Any) -> Any:
    return _applied(compound, adopted(call), stream)


def apply_contraction(einsum: Einsum, out: Any, stream: Any) -> Any:
    def run(call: Call) -> Any:
        return contraction(einsum.with_call(call))

    return _applied(lambda call: served(run, call, out, einsum.names), adopted(einsum.call, out), stream)


def _applied(run: Callable[[Call], Any], call: Call, stream: Any) -> Any:
    if torch.jit.is_tracing():
        raise ArgumentError("torch.jit.trace cannot record a product: use torch.compile or torch.export")
    if stream is None:
        return run(call)
    device = next(iter(call.terms.values())).device
    if device.type != "cuda":
        raise ArgumentError("a stream was given, but a and b are in host memory")
    with on_stream(stream_handle(stream), device):
        return run(call)


def adopted(call: Call, out: Any = None) -> Call:
    for name, marks in call.marks.items():
        if marks.quantization is not None and not isinstance(call.terms[name], torch.Tensor):
            call = call.with_terms({name: _shared(call.terms[name])})
    factors = {name: call.terms[name] for name in FACTORS if name in call.terms}
    for name, x in {**factors, **arrays_of(call), **({} if out is None else {"out": out})}.items():
        if not isinstance(x, torch.Tensor):
            raise ArgumentTypeError(
                f"{name} is a {type(x).__name__} but PyTorch watches another array, and a gradient cannot "
                "pass between libraries: make it a tensor"
            )
    return call


def _shared(buffers: Any) -> Any:
    """A quantised operand has no gradient to pass, so it may be any library's."""
    return torch.as_tensor(buffers) if isinstance(buffers, np.ndarray) else torch.from_dlpack(buffers)


def convert(conversion: Conversion, array: Any) -> Any:
    return torch.ops.gemmsmith.convert.default(array.detach(), recipes.encode_conversion(conversion))


def served(run: Callable[[Call], Any], call: Call, out: Any, factors: Sequence[str] = FACTORS) -> Any:
    """Applies autocast, or else writes `out`, around `run`."""
    if out is None:
        return run(autocast(call, factors))
    if torch.is_grad_enabled() and any(x.requires_grad for x in (*arrays_of(call).values(), out)):
        raise ArgumentError(
            "an array needs a gradient, and PyTorch's autograd does not record a call with out"
        )
    dtype = TENSORS.dtype(out)
    if call.out_dtype is not None and call.out_dtype.name != dtype.name:
        raise ArgumentTypeError(f"out_dtype is {call.out_dtype}, but out holds {dtype}")
    result = run(Call(call.kind, call.terms, call.marks, call.options, call.function, dtype))
    if result.shape != out.shape:
        raise ArgumentError(f"out has shape {tuple(out.shape)}, not the result's {tuple(result.shape)}")
    return out.copy_(result)
