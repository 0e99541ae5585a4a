"""`Deferred`: a tensor whose values are computed only if somebody reads them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch_internals import (
    hide_from_compiler,
    hollow_tensor,
    without_subclass_functions,
)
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
_WATCHERS = (torch.Tensor.register_hook, torch.Tensor.retain_grad)
_OF_GRADIENT = (torch.Tensor.grad.__get__, torch.Tensor.retains_grad.__get__)
_FREEZERS = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
_UNCHANGEABLE = "a quantised weight cannot be changed: change it before it is quantised"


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
        if function is torch.Tensor.float and self.dtype == torch.float32 and not keywords:
            return self
        # Accelerate widens every output under mixed precision, and DDP may clone it.
        if function in (torch.Tensor.float, torch.Tensor.clone) and not keywords:
            return _Copy.apply(self, torch.float32 if function is torch.Tensor.float else self.dtype)
        is_move = function is torch.Tensor.to and [type(x) for x in operands[1:]] in ([int], [torch.device])
        if is_move and torch.device(operands[1]) == self.device and keywords.keys() <= {"non_blocking"}:
            return self
        return NotImplemented

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()
        return cls._call(function, operands, keywords or {})

    @classmethod
    def _call(cls, function: Any, operands: Any, keywords: Any) -> Any:
        first: Any = operands[0] if operands else None
        is_unread = isinstance(first, Deferred) and first._value is None
        result = first._without_values(function, operands, keywords) if is_unread else NotImplemented
        return function(*_read(operands), **_read(keywords)) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        return function(*_read(operands), **_read(keywords or {}))


def _read(tree: Any, read: Callable[[Deferred], Any] = lambda x: x._ordinary()) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)(_read(x, read) for x in tree)
    if type(tree) is dict:
        return {name: _read(x, read) for name, x in tree.items()}
    return read(tree) if isinstance(tree, Deferred) else tree


class _Needs:
    """What the backward pass must do for some logits. Until they are used, it keeps no memory alive."""

    # Whether somebody asks for their gradient, of which the loss's is a part.
    is_watched = False
    kept: Any = None

    def __init__(self, compute: Any) -> None:
        self.compute = weakref.ref(compute)


class Logits(Deferred):
    """Those that a fused loss never stored."""

    # None in a copy, which the loss does not depend on.
    _needs: _Needs | None = None
    # That of the values when this tensor last took their history.
    _followed = 0

    @classmethod
    def _call(cls, function: Any, operands: Any, keywords: Any) -> Any:
        if function in (*_WATCHERS, *_OF_GRADIENT) and _is_original(operands[0]):
            if function in _WATCHERS and not any(map(_is_distributed, operands[1:])):
                _watched(operands[0])
            with without_subclass_functions():
                return function(*operands, **keywords)
        if function is torch.autograd.grad:
            outputs, inputs = _read(operands[0]), _read(operands[1], _watched)
            with without_subclass_functions():
                return function(outputs, inputs, **_read(keywords))
        if function is torch.autograd.backward and keywords.get("inputs"):
            named = _read(keywords | {"inputs": None}) | {"inputs": _read(keywords["inputs"], _watched)}
            outputs = _read(operands)
            with without_subclass_functions():
                return function(*outputs, **named)
        result = super()._call(function, operands, keywords)
        first: Any = operands[0] if operands else None
        is_read = isinstance(first, Logits) and first._value is not None
        if is_read and first._value._version != first._followed and torch.is_grad_enabled():
            first._followed = first._value._version
            _Follow.apply(first, first._value)
        # Such as `contiguous` give a tensor itself, and the loss's gradient comes only to this one.
        return first if _is_original(first) and result is first._value is not None else result


def _is_original(x: Any) -> bool:
    """Whether these are the logits that the loss is of, and nothing has written to them."""
    return isinstance(x, Logits) and x._needs is not None and (x._value is None or not x._value._version)


def _is_distributed(hook: Any) -> bool:
    """FSDP's hooks only ask when the backward pass begins."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.")


def _watched(x: Any) -> Any:
    if not _is_original(x):
        return x._ordinary()
    x._needs.is_watched, x._needs.kept = True, x._needs.compute()
    return x


class Dequantized(Deferred):
    """A quantised layer's weight, or a view of it. Writing to it would change nothing, so that is refused."""

    # Transformers then never initialises it.
    _is_hf_initialized = True

    @classmethod
    def _call(cls, function: Any, operands: Any, keywords: Any) -> Any:
        first, name = operands[0] if operands else None, getattr(function, "__name__", "")
        if isinstance(first, Dequantized):
            if function in _ALIASES or (
                function in _FREEZERS and False in (*operands[1:], *keywords.values())
            ):
                return first
            if function in _METADATA:
                return first._without_values(function, operands, keywords)
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise ArgumentError(_UNCHANGEABLE)
        versions = []

        def read(x: Deferred) -> Any:
            value = x._ordinary()
            if isinstance(x, Dequantized):
                versions.append((value, value._version))
            return value

        def guarded(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(guarded, x))
            bases = (value if value._base is None else value._base for value, _ in versions)
            is_view = type(x) is torch.Tensor and any(x._base is base for base in bases)
            return cls(lambda: x, x.shape, x.dtype, x.device) if is_view else x

        result = function(*_read(operands, read), **_read(keywords, read))
        if any(value._version != version for value, version in versions):
            raise ArgumentError(_UNCHANGEABLE)
        return guarded(result)

    def _ordinary(self) -> Any:
        # An inference tensor would not count its changes.
        with torch.inference_mode(False):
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


class _Follow(torch.autograd.Function):  # type: ignore[misc]
    """Gives logits the history of their changed values, since an autograd function takes them unread."""

    @staticmethod
    def forward(context: Any, logits: Logits, value: Any) -> Any:
        context.mark_dirty(logits)
        return logits

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        return None, seed


class _Defer(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, function: Callable[..., Any], shape: Sequence[int], *inputs: Any) -> Any:
        # Not `save_for_backward`, whose hooks would offload or recompute what is seldom needed.
        recipe = functools.partial(function, *inputs)
        context.needs = needs = _Needs(recipe)

        def compute() -> Any:
            needs.kept = recipe
            return recipe()

        context.set_materialize_grads(False)
        logits = Logits(compute, shape, inputs[0].dtype, inputs[0].device)
        logits._needs = needs
        return logits

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        if seed is None:
            return (None,) * len(context.needs_input_grad)
        if (recipe := context.needs.compute()) is None:
            raise ArgumentError("logits that were never read got a gradient: accelerate with fuse=False")
        inputs, wanted, is_recorded = recipe.args, context.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            result = recipe()
        chosen = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(result, chosen, seed, create_graph=is_recorded))
        return None, None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


class _Detour(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, loss: Any, logits: Logits, unfused: Callable[[Any], Any]) -> Any:
        context.logits, context.needs, context.unfused = weakref.ref(logits), logits._needs, unfused
        return loss.clone()

    @staticmethod
    def backward(context: Any, seed: Any) -> Any:
        # In older versions, `backward(inputs=...)` asks for their gradient without telling them.
        if _is_original(logits := context.logits()) and logits.retains_grad:
            _watched(logits)
        if not (context.needs.is_watched and context.needs_input_grad[1]):
            return seed, None, None
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            loss = context.unfused(logits := context.needs.kept())
        return None, *torch.autograd.grad(loss, logits, seed, create_graph=is_recorded), None


def deferred_logits(function: Callable[..., Any], shape: Sequence[int], *inputs: Any) -> Any:
    """`function(*inputs)`, of the first input's type. Nothing may change the inputs afterwards."""
    return _Defer.apply(function, shape, *inputs)


def loss_of(logits: Logits, fused: Any, unfused: Callable[[Any], Any]) -> Any:
    """`fused`, which equals `unfused(logits)`. Its gradient passes through logits that are watched."""
    return _Detour.apply(fused, logits, unfused)


# Compiled code that is given such a tensor reads it first.
hide_from_compiler(vars(Deferred)["__torch_function__"].__func__)
