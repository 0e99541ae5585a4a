"""`Deferred`: a tensor whose values are computed only if somebody reads them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch_internals import hollow_tensor, without_subclass_functions
from gemmsmith.core.errors import ArgumentError

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested"
_METHODS = "size dim numel is_floating_point is_complex element_size register_hook __len__"
# What needs no values. FSDP and DDP ask these of every output.
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
_ALIASES = (torch.Tensor.data.__get__, torch.Tensor.detach)
_WRITES = ("__set__", "__setitem__")


class Deferred(torch.Tensor):  # type: ignore[misc]
    """Any function of it gets the ordinary tensor that it stands for, with the same gradient."""

    _compute: Callable[[], Any]
    _value: Any = None

    def __new__(cls, compute: Callable[[], Any], shape: Sequence[int], dtype: Any, device: Any) -> Any:
        tensor = hollow_tensor(cls, tuple(shape), dtype, device)
        tensor._compute = compute
        return tensor

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    def _ordinary(self) -> Any:
        if self._value is None:
            # Its first reader may want no gradient, and a later one may.
            with torch.inference_mode(False), torch.enable_grad():
                self._value = _Copy.apply(self, None)
        return self._value

    def _without_values(self, function: Any, operands: Any, keywords: Any) -> Any:
        """The function's result, or NotImplemented if it needs them."""
        if function in _METADATA:
            with without_subclass_functions():
                return function(*operands, **keywords)
        # Accelerate widens every output under mixed precision, and DDP may clone it.
        if function in (torch.Tensor.float, torch.Tensor.clone) and not keywords:
            return _Copy.apply(self, torch.float32 if function is torch.Tensor.float else self.dtype)
        is_move = function is torch.Tensor.to and [type(x) for x in operands[1:]] in ([int], [torch.device])
        if is_move and torch.device(operands[1]) == self.device and keywords.keys() <= {"non_blocking"}:
            return self
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        first: Any = operands[0] if operands else None
        keywords = keywords or {}
        is_unread = isinstance(first, Deferred) and first._value is None
        result = first._without_values(function, operands, keywords) if is_unread else NotImplemented
        return function(*_read(operands), **_read(keywords)) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        return function(*_read(operands), **_read(keywords or {}))


def _read(tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(map(_read, tree))
    if type(tree) is dict:
        return {name: _read(x) for name, x in tree.items()}
    return tree._ordinary() if isinstance(tree, Deferred) else tree


class Logits(Deferred):
    """Those that a fused loss never stored."""

    def _without_values(self, function: Any, operands: Any, keywords: Any) -> Any:
        if function is torch.Tensor.retain_grad:
            raise ArgumentError(
                "the fused loss sends no gradient through the logits: accelerate with fuse=False"
            )
        return super()._without_values(function, operands, keywords)


class Dequantized(Deferred):
    """A quantised layer's weight. Writing to it would change nothing, so that is refused."""

    # Transformers then never initialises it.
    _is_hf_initialized = True

    def _without_values(self, function: Any, operands: Any, keywords: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
            raise ArgumentError("a quantised weight cannot be changed: change it before it is quantised")
        if function in _ALIASES:
            return self
        return (
            super()._without_values(function, operands, keywords) if function in _METADATA else NotImplemented
        )

    def _ordinary(self) -> Any:
        return self._compute()


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    """Another deferred tensor of this type, or without one, the values."""

    @staticmethod
    def forward(context: Any, tensor: Deferred, dtype: Any) -> Any:
        compute = tensor._compute
        context.set_materialize_grads(False)
        if dtype is None:
            # A view could not be changed in place.
            return compute().detach()
        return type(tensor)(lambda: compute().to(dtype), tensor.shape, dtype, tensor.device)

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        return seed, None


class _Defer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, function: Callable[..., Any], shape: Sequence[int], *inputs: Any) -> Any:
        # Not `save_for_backward`, whose hooks would offload or recompute what is seldom needed.
        context.function, context.inputs = function, inputs
        context.set_materialize_grads(False)
        return Logits(functools.partial(function, *inputs), shape, inputs[0].dtype, inputs[0].device)

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        if seed is None:
            return (None,) * len(context.needs_input_grad)
        inputs, wanted, is_recorded = context.inputs, context.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            result = context.function(*inputs)
        chosen = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(result, chosen, seed, create_graph=is_recorded))
        return None, None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


def deferred_logits(function: Callable[..., Any], shape: Sequence[int], *inputs: Any) -> Any:
    """`function(*inputs)`, of the first input's type. Nothing may change the inputs afterwards."""
    return _Defer.apply(function, shape, *inputs)
