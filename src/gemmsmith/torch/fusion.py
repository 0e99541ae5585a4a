"""Fused layers for Transformers' language models: the gated MLP, the loss, and RMS normalisation.

Each call checks that nothing has a claim on what would be skipped, and otherwise runs the class's own code.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn import functional

from gemmsmith.api.layers import gated_mlp, linear_cross_entropy
from gemmsmith.arrays.libraries.torch import PLAIN
from gemmsmith.arrays.libraries.torch_internals import is_any_autocast_enabled, is_intercepted, uncompiled
from gemmsmith.runtime.gpu import defaulting_to
from gemmsmith.torch import policy
from gemmsmith.torch.bindings import Binding, is_outermost, resolve
from gemmsmith.torch.deferred import deferred_logits, loss_of
from gemmsmith.torch.inspection import has_code_of, is_gated_mlp, names_of
from gemmsmith.torch.policy import Options
from gemmsmith.torch.products import cast, linear, note_fused, served, watching
from gemmsmith.torch.quantized import Linear
from gemmsmith.torch.routing import Dense

_FAMILIES = tuple(
    f"transformers.models.{name}"
    for name in ("llama", "qwen", "mistral", "ministral", "mixtral", "gemma", "gpt2")
)
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "torch.nn.modules.activation.ReLU": "relu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}
_CAP = "final_logit_softcapping"


def activation_of(module: Any) -> str | None:
    """The epilogue that can stand for a module's `act_fn`."""
    function = module._modules.get("act_fn")
    if function is None or is_intercepted(function) or "forward" in function.__dict__:
        return None
    return _ACTIVATIONS.get(type(function).__module__ + "." + type(function).__name__)


def _bare_weight(layer: Any) -> Any:
    """Its weight, if calling the layer does nothing but multiply by that."""
    if layer is None or is_intercepted(layer):
        return None
    if type(layer) is Linear:
        is_bare = layer.bias is None and "forward" not in layer.__dict__
        return layer.quantized.matrix() if is_bare else None
    if type(layer) is not nn.Linear or layer.bias is not None or not is_outermost(layer):
        return None
    binding = layer.forward.__self__
    return layer.weight if type(binding) is Dense and binding.stands_for(layer) else None


class GatedMlp(Binding):
    @staticmethod
    def suits(module: Any) -> bool:
        return is_gated_mlp(type(module).forward)

    def run(self, /, *arguments: Any, **keywords: Any) -> Any:
        binding, module = resolve(self)
        if binding is not None and len(arguments) == 1 and not keywords and binding.stands_for(module):
            result = _fused_mlp(module, arguments[0], binding.options)
            if result is not None:
                return result
        return type(module).forward(module, *arguments, **keywords)


def _fused_mlp(module: Any, x: Any, options: Options) -> Any:
    parts = module._modules
    first = parts.get("gate_proj")
    if type(x) not in PLAIN or type(first) not in (nn.Linear, Linear):
        return None
    if type(first) is not Linear and not policy.is_worth_fusing(x, first.out_features, options):
        return None
    layers = [first, parts.get("up_proj"), parts.get("down_proj")]
    weights, activation = [_bare_weight(layer) for layer in layers], activation_of(module)
    if activation is None or any(each is None for each in weights):
        return None
    tensors = [each for each in weights if isinstance(each, torch.Tensor)]
    if not policy.may_fuse(x, tensors) or x.shape[-1] != first.in_features:
        return None
    gate, up, down = [cast(each) if isinstance(each, torch.Tensor) else each for each in weights]
    note_fused("fused MLP", 2 * x.numel() * first.out_features, x, options, layers)
    return served(gated_mlp, x, gate, up, down, activation=activation, **policy.keywords_for(options))


class RmsNorm(Binding):
    """Llama's, which many models copy. Eagerly it takes eight operations, where PyTorch has one."""

    @staticmethod
    def suits(module: Any) -> bool:
        if not type(module).__module__.startswith("transformers.") or "weight" not in module._parameters:
            return False
        if "rsqrt" not in names_of(type(module).forward):
            return False
        from transformers.models.llama.modeling_llama import LlamaRMSNorm

        return has_code_of(type(module).forward, LlamaRMSNorm.forward)

    def run(self, hidden_states: Any) -> Any:
        binding, module = resolve(self)
        x = hidden_states
        # The compiler fuses the class's code with its neighbours.
        if not is_dynamo_compiling() and binding is not None and binding.stands_for(module):
            weight = module._parameters.get("weight")
            if _has_fused_norm(x, weight):
                shape, epsilon = weight.shape, module.variance_epsilon
                if x.is_cuda and torch.is_grad_enabled() and not policy.is_demanded(binding.options):
                    return torch.rms_norm(x, shape, weight, epsilon)
                # The class rounds before the weight too. Only training gains much by leaving that out.
                return weight * torch.rms_norm(x, shape, None, epsilon)
        return type(module).forward(module, x)


def _has_fused_norm(x: Any, weight: Any) -> bool:
    if type(x) is not torch.Tensor or type(weight) not in PLAIN or x.is_nested:
        return False
    is_alike = x.dtype == weight.dtype != torch.float64 and x.shape[-1:] == weight.shape
    # Some versions' autocast widens its result.
    return bool(is_alike and (x.dtype == torch.float32 or not is_any_autocast_enabled()))


class _Overlay:
    """An object with some attributes replaced, for one call, so that no other caller sees them."""

    def __init__(self, target: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _target=target)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._target.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)


class CausalLm(Binding):
    """Runs the class's `forward` with a head that defers its logits, and a loss that needs none."""

    @staticmethod
    def suits(module: Any) -> bool:
        forward = type(module).forward
        if not (getattr(forward, "__module__", None) or "").startswith(_FAMILIES):
            return False
        names = names_of(forward)
        # Some keep their cap elsewhere than in their own config, where it cannot be replaced for one call.
        is_cap_hidden = _CAP in names and (names & {"text_config", "get_text_config"} or _CAP in vars(module))
        return {"lm_head", "loss_function"} <= names and not (names & {"super", "weight"} or is_cap_hidden)

    def run(self, /, *arguments: Any, **keywords: Any) -> Any:
        binding, module = resolve(self)
        # A compiled model returns its logits, and the compiler fuses their loss.
        is_training = (
            not is_dynamo_compiling() and keywords.get("labels") is not None and torch.is_grad_enabled()
        )
        if is_training and binding is not None and binding.stands_for(module) and _has_stock_end(module):
            return binding.original(_Head(module, binding.options).overlay(), *arguments, **keywords)
        return type(module).forward(module, *arguments, **keywords)


def _has_stock_end(model: Any) -> bool:
    """Whether its head is a linear layer, and its loss Transformers' own, perhaps compiled."""
    stock = sys.modules["transformers.loss.loss_utils"].ForCausalLMLoss
    is_stock = uncompiled(model.loss_function) is stock
    return is_stock and type(model.lm_head) is nn.Linear and policy.is_eager()


def _logits(x: Any, weight: Any, *, cap: float | None, options: Options) -> Any:
    with torch.autocast(x.device.type, enabled=False), watching(None):
        found = linear(x, weight, None, options)
        return _capped(functional.linear(x, weight) if found is None else found, cap)


def _capped(logits: Any, cap: float | None) -> Any:
    return logits if cap is None else torch.tanh(logits / cap) * cap


class _Head:
    """The output layer and the loss of one call."""

    def __init__(self, model: Any, options: Options) -> None:
        self._model, self._options = model, options
        self._cap = getattr(model.config, _CAP) if _CAP in names_of(type(model).forward) else None
        self._deferred = self._operands = None

    def overlay(self) -> _Overlay:
        config = self._model.config
        if self._cap is not None:
            config = _Overlay(config, **{_CAP: None})
        return _Overlay(self._model, lm_head=self.logits, loss_function=self.loss, config=config)

    def logits(self, x: Any) -> Any:
        head = self._model.lm_head
        weight = _bare_weight(head)
        can_fuse = weight is not None and policy.may_fuse(x, [weight]) and x.shape[-1] == weight.shape[1]
        # In float16 the logits' gradient would be float32.
        if not (can_fuse and policy.is_worth_fusing(x, len(weight), self._options, (torch.bfloat16,))):
            return _capped(head(x), self._cap)
        self._operands = x, weight = cast(x), cast(weight)  # type: ignore[assignment]
        settled = self._settled()
        function = functools.partial(_logits, cap=self._cap, options=Options(**settled))
        # The logits may be read after an optimiser's step, or after FSDP has freed the weight.
        kept = weight.clone() if weight is head.weight else weight
        self._deferred = deferred_logits(function, (*x.shape[:-1], len(weight)), x.clone(), kept)
        return self._deferred

    def _settled(self) -> dict[str, Any]:
        keywords = policy.keywords_for(self._options)
        return {name: value for name, value in keywords.items() if value is not None}

    def loss(self, logits: Any, labels: Any, vocab_size: int, **keywords: Any) -> Any:
        """Transformers' `ForCausalLMLoss`."""
        ignored, targets = keywords.get("ignore_index", -100), keywords.get("shift_labels")
        if self._operands is None or logits is not self._deferred or logits.is_read:
            return self._model.loss_function(logits, labels, vocab_size, **keywords)
        x, weight = self._operands
        if targets is None:
            targets = functional.pad(labels, (0, 1), value=ignored)[..., 1:]
        if vocab_size != len(weight) or targets.numel() * x.shape[-1] != x.numel():
            return self._model.loss_function(logits, labels, vocab_size, **keywords)
        targets, count = targets.to(x.device).reshape(x.shape[:-1]), keywords.get("num_items_in_batch")
        how = {"ignore_index": ignored, "softcap": self._cap, "reduction": "mean" if count is None else "sum"}
        note_fused("fused loss", 2 * x.numel() * len(weight), x, self._options, [self._model.lm_head])
        with defaulting_to(**self._settled()):
            loss = served(linear_cross_entropy, x, weight, targets, **how).float()
        if count is not None:
            loss = loss / (count.to(loss.device) if torch.is_tensor(count) else count)
        stock = self._model.loss_function

        def unfused(logits: Any) -> Any:
            # It runs in the backward pass, by which time the user's labels may have been overwritten.
            return stock(logits, None, vocab_size, **keywords | {"shift_labels": targets.contiguous()})

        return loss_of(logits, loss, unfused)
