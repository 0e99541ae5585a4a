"""`Deferred`: a tensor whose values are computed only if somebody reads them."""

from __future__ import annotations

import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries.torch_internals import (
    base_of,
    before_data_is_taken,
    break_graph,
    hide_from_compiler,
    hollow_tensor,
    outside_modes,
    outside_transforms,
    version_of,
    without_subclass_functions,
)
from gemmsmith.core.errors import ArgumentError

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_leaf is_cuda is_cpu is_meta is_nested"
_METHODS = "size dim numel is_floating_point is_complex element_size __len__"
# What needs no values. FSDP and DDP ask these of every output.
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(torch.Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
}
_DATA = torch.Tensor.data.__get__
_ALIASES = (_DATA, torch.Tensor.detach)
_WRITES = ("__set__", "__setitem__")
_WATCHERS = (torch.Tensor.register_hook, torch.Tensor.retain_grad)
_OF_GRADIENT = (torch.Tensor.grad.__get__, torch.Tensor.retains_grad.__get__)
# These refuse a subclass, or would put its name in their result.
_EXPORTS = ("numpy", "tolist", "__array__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__")
_FREEZERS = (torch.Tensor.requires_grad_, torch.Tensor.requires_grad.__set__)
_UNCHANGEABLE = "a quantised weight cannot be changed: change it before it is quantised"


class Deferred(torch.Tensor):  # type: ignore[misc]
    """A tensor that starts with no memory, and a function that computes its values."""

    _compute: Callable[[], Any]

    def __new__(cls, compute: Callable[[], Any], shape: Sequence[int], dtype: Any, device: Any) -> Any:
        before_data_is_taken(_give_memory)
        tensor = hollow_tensor(cls, tuple(shape), dtype, device)
        tensor._compute = compute
        return tensor

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    @abstractmethod
    def _ordinary(self) -> Any:
        """A plain tensor with its values."""

    @abstractmethod
    def _filled(self) -> Deferred:
        """Itself, with its values in memory of its own."""

    @classmethod
    @abstractmethod
    def _call(cls, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        """`__torch_function__`, outside compiled code."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            break_graph()
        if function in _METADATA:
            return _directly(function, operands, keywords or {})
        return cls._call(function, types, operands, keywords or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        return function(*_read(operands), **_read(keywords or {}))


def _give_memory(tensor: Any) -> None:
    if isinstance(tensor, Deferred):
        tensor._filled()


def _directly(function: Any, operands: Any, keywords: Any) -> Any:
    with without_subclass_functions():
        return function(*operands, **keywords)


def _read(tree: Any, read: Callable[[Any], Any] = lambda x: x._ordinary()) -> Any:
    """The arguments, with `read` applied to each deferred tensor among them."""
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
    """The logits that a fused loss never stored. They get their memory when they are first read.

    Autograd records every operation on this tensor itself, so its views, its version and its history
    are those of an ordinary one. A second tensor for the values would have a history of its own, which
    autograd functions would miss, since they take their inputs without `__torch_function__`.
    """

    is_read = False
    # None in a copy, which the loss does not depend on.
    _needs: _Needs | None = None

    def _filled(self) -> Logits:
        if not self.is_read:
            # Its first reader may be in inference mode or a transform, and a later one may want a gradient.
            is_inference = _directly(torch.is_inference, [self], {})
            with outside_transforms(), torch.inference_mode(is_inference), torch.no_grad():
                values = self._compute()
                with without_subclass_functions(), outside_modes():
                    self.data = values
            self.is_read = True
        return self

    def _ordinary(self) -> Any:
        self._filled()
        with without_subclass_functions(), outside_modes():
            return torch.ops.aten.alias.default(self)

    def _watched(self) -> Logits:
        """Sends the loss's gradient through them."""
        if self._needs is not None:
            self._needs.is_watched, self._needs.kept = True, self._needs.compute()
        return self

    def _still_deferred(self, function: Any, operands: Any, keywords: Any) -> Logits | None:
        """The result of a copy or a move that needs no values."""
        if function is torch.Tensor.float and self.dtype == torch.float32 and not keywords:
            return self
        # Accelerate widens every output under mixed precision, and DDP may clone it.
        if function in (torch.Tensor.float, torch.Tensor.clone) and not keywords:
            dtype = torch.float32 if function is torch.Tensor.float else self.dtype
            return _Copy.apply(self, dtype)  # type: ignore[no-any-return]
        is_move = function is torch.Tensor.to and [type(x) for x in operands[1:]] in ([int], [torch.device])
        if is_move and torch.device(operands[1]) == self.device and keywords.keys() <= {"non_blocking"}:
            return self
        return None

    @classmethod
    def _call(cls, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        first: Any = operands[0] if operands else None
        if function in _WATCHERS and not any(map(_is_distributed, operands[1:])):
            first._watched()
        if function in (*_WATCHERS, *_OF_GRADIENT):
            return _directly(function, operands, keywords)
        if function in (torch.autograd.grad, torch.autograd.backward):
            _read(operands[1] if function is torch.autograd.grad else keywords.get("inputs"), cls._watched)
            _read(first, cls._filled)
            return _directly(function, operands, keywords)
        is_unread = isinstance(first, Logits) and not first.is_read
        if is_unread and (result := first._still_deferred(function, operands, keywords)) is not None:
            return result
        if getattr(function, "__name__", "") in _EXPORTS or not set(types) <= {cls, torch.Tensor}:
            return function(*_read(operands), **_read(keywords))
        return _directly(function, _read(operands, cls._filled), _read(keywords, cls._filled))

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        # A change of shape or strides, made to an alias, would be lost.
        if torch.Tag.inplace_view in function.tags:
            operands = _read(operands, cls._filled)
            with outside_modes():
                return _directly(function, operands, keywords or {})
        return super().__torch_dispatch__(function, types, operands, keywords)


def _is_distributed(hook: Any) -> bool:
    """FSDP's hooks only ask when the backward pass begins."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.")


class Dequantized(Deferred):
    """A quantised layer's weight, or a view of it. Writing to it would change nothing, so that is refused."""

    # Transformers then never initialises it.
    _is_hf_initialized = True

    @classmethod
    def _call(cls, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        first, name = operands[0] if operands else None, getattr(function, "__name__", "")
        if isinstance(first, Dequantized):
            if function == _DATA:
                with outside_transforms(), torch.inference_mode(False):
                    return cls(first._compute, first.shape, first.dtype, first.device)._filled()
            if function in _ALIASES or (
                function in _FREEZERS and False in (*operands[1:], *keywords.values())
            ):
                return first
            if function is torch.Tensor.register_hook:
                return _directly(function, operands, keywords)
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise ArgumentError(_UNCHANGEABLE)
        versions = []

        def read(x: Deferred) -> Any:
            value = x._ordinary()
            if isinstance(x, Dequantized):
                versions.append((value, version_of(value)))
            return value

        def guarded(x: Any) -> Any:
            if type(x) in (tuple, list):
                return type(x)(map(guarded, x))
            bases = (value if base_of(value) is None else base_of(value) for value, _ in versions)
            is_view = type(x) is torch.Tensor and any(base_of(x) is base for base in bases)
            return cls(lambda: x, x.shape, x.dtype, x.device) if is_view else x

        result = function(*_read(operands, read), **_read(keywords, read))
        if any(version_of(value) != version for value, version in versions):
            raise ArgumentError(_UNCHANGEABLE)
        return guarded(result)

    def _ordinary(self) -> Any:
        # An inference tensor would not count its changes.
        with torch.inference_mode(False):
            return self._compute()

    def _filled(self) -> Dequantized:
        """It never reads that memory itself, so whoever takes it may write to it."""
        if not self.is_meta:
            is_inference = _directly(torch.is_inference, [self], {})
            with outside_transforms(), torch.inference_mode(is_inference):
                values = self._compute()
                with without_subclass_functions(), outside_modes():
                    self.data = values
        return self


class _Copy(torch.autograd.Function):  # type: ignore[misc]
    """A deferred copy of unread logits, in this type."""

    @staticmethod
    def forward(context: Any, logits: Logits, dtype: Any) -> Any:
        compute = logits._compute
        context.set_materialize_grads(False)
        return Logits(lambda: compute().to(dtype), logits.shape, dtype, logits.device)

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        return cotangent, None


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
    def backward(context: Any, cotangent: Any) -> Any:
        if cotangent is None:
            return (None,) * len(context.needs_input_grad)
        if (recipe := context.needs.compute()) is None:
            raise ArgumentError("logits that were never read got a gradient: accelerate with fuse=False")
        inputs, wanted, is_recorded = recipe.args, context.needs_input_grad[2:], torch.is_grad_enabled()
        with torch.enable_grad():
            result = recipe()
        chosen = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
        gradients = iter(torch.autograd.grad(result, chosen, cotangent, create_graph=is_recorded))
        return None, None, *(next(gradients) if is_wanted else None for is_wanted in wanted)


class _Detour(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, loss: Any, logits: Logits, unfused: Callable[[Any], Any]) -> Any:
        context.logits, context.needs, context.unfused = weakref.ref(logits), logits._needs, unfused
        return loss.clone()

    @staticmethod
    def backward(context: Any, cotangent: Any) -> Any:
        # In older versions, `backward(inputs=...)` asks for their gradient without telling them.
        if (logits := context.logits()) is not None and logits.retains_grad:
            logits._watched()
        if not (context.needs.is_watched and context.needs_input_grad[1]):
            return cotangent, None, None
        is_recorded = torch.is_grad_enabled()
        with torch.enable_grad():
            loss = context.unfused(logits := context.needs.kept())
        return None, *torch.autograd.grad(loss, logits, cotangent, create_graph=is_recorded), None


def deferred_logits(function: Callable[..., Any], shape: Sequence[int], *inputs: Any) -> Any:
    """`function(*inputs)`, of the first input's type. Nothing may change the inputs afterwards."""
    return _Defer.apply(function, shape, *inputs)


def loss_of(logits: Logits, fused: Any, unfused: Callable[[Any], Any]) -> Any:
    """`fused`, which equals `unfused(logits)`. Its gradient passes through logits that are watched."""
    return _Detour.apply(fused, logits, unfused)


# Compiled code that is given such a tensor reads it first.
hide_from_compiler(vars(Deferred)["__torch_function__"].__func__)
