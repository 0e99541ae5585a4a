"""Serves one product of a model, so that autocast and `report` treat it like PyTorch's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from gemmsmith.api.products import matmul
from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import autocast_type
from gemmsmith.autodiff.algebra import joint_shape
from gemmsmith.autodiff.torch import binding  # noqa: F401  Exported graphs need its operators.
from gemmsmith.core.blocks import block
from gemmsmith.torch import policy
from gemmsmith.torch.policy import Options, thread

# For each kind of device, a leaf whose cast autocast caches.
_sentinels: dict[Any, Any] = {}


@block
def watching(mode: Any) -> Iterator[None]:
    """Makes `mode`, or none, the one that routes products."""
    outer = thread.mode
    # Elsewhere in the stack it stays, and lets everything through.
    is_on_top = outer is not None and internals.function_modes()[-1:] == [outer]
    try:
        thread.mode = mode
        with internals.without_top_function_mode() if is_on_top else nullcontext(), mode or nullcontext():
            yield
    finally:
        thread.mode = outer


def served(function: Callable[..., Any], /, *operands: Any, **keywords: Any) -> Any:
    """Calls a public function of ours, which a watcher would only slow."""
    if is_dynamo_compiling() or thread.mode is None:
        return function(*operands, **keywords)
    with watching(None):
        return function(*operands, **keywords)


def product(a: Any, b: Any, options: Options, **terms: Any) -> Any:
    """`gs.matmul`. `b` may be quantised."""
    result = served(matmul, a, b, **terms, **policy.keywords_for(options))
    if not is_dynamo_compiling() and thread.tally is not None:
        thread.tally.served(2 * result.numel() * a.shape[-1], getattr(b, "format", None), a, options)
    return result


def note_fused(how: str, flops: int, x: Any, options: Options, modules: Sequence[Any]) -> None:
    """Tells `report` of a layer in which each of `modules` does so many FLOPs."""
    if not is_dynamo_compiling() and thread.tally is not None:
        for module in modules:
            thread.tally.served(flops, how, x, options, module)


def declined(reason: str) -> None:
    if not is_dynamo_compiling() and thread.tally is not None:
        thread.tally.reason = reason


def cast(weight: Any) -> Any:
    """As autocast gives it to a product: a trained weight is cast once in a region, however often it is used.

    PyTorch shows neither its cache nor when a region ends. But it keeps one cast of our sentinel for just as
    long, so our casts hang on that one's node.
    """
    dtype = autocast_type(weight) if internals.is_any_autocast_enabled() else None
    if dtype is None:
        return weight
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if not (is_trained and policy.is_eager() and weight.is_leaf and weight.dtype == torch.float32):
        return weight.to(dtype)
    with watching(None):
        if weight.device not in _sentinels:
            _sentinels[weight.device] = weight.new_zeros(0, 0).requires_grad_()
        sentinel = _sentinels[weight.device]
        casts = torch.mm(sentinel, sentinel).grad_fn.next_functions[0][0].metadata
    key = id(weight), internals.version_of(weight), dtype
    if key not in casts:
        casts[key] = weight.to(dtype)
    return casts[key]


def can_multiply(a: Any, b: Any, *addends: Any) -> bool:
    """Whether PyTorch would take these, and we can. It serves the rest, or raises its own error."""
    if not policy.are_alike(a, b, *addends) or not (a.ndim and b.ndim):
        return False
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        return False
    batch = joint_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return (
        _fits(a.shape[:-2], batch)
        and _fits(b.shape[:-2], batch)
        and all(_fits(x.shape, shape) for x in addends)
    )


def _fits(shape: Any, target: Any) -> bool:
    added = len(target) - len(shape)
    return added >= 0 and all(size == 1 or size == target[added + axis] for axis, size in enumerate(shape))


def linear(x: Any, weight: Any, bias: Any, options: Options) -> Any:
    """`F.linear`, or None if PyTorch should do it. `weight` is a tensor with two axes."""
    reason = policy.objection(x, weight, options, True)
    if reason is None:
        addends = () if bias is None else (bias,)
        is_sound = policy.are_alike(x, weight, *addends) and x.shape[-1:] == weight.shape[1:]
        if is_sound and all(_fits(each.shape, (*x.shape[:-1], weight.shape[0])) for each in addends):
            return product(x, cast(weight).t(), options, bias=bias)
        reason = "gemmsmith does not take such tensors"
    declined(reason)
    return None
