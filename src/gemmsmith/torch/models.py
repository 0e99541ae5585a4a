"""`accelerate` and `restore`: what each module of a model gets."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from gemmsmith.api.quantized import quantize as quantize_matrix
from gemmsmith.arrays.libraries.torch import PLAIN
from gemmsmith.arrays.libraries.torch_internals import is_compiler_wrapper
from gemmsmith.call.adopt import check_batch_invariant
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, UnavailableError
from gemmsmith.core.precision import check_mode
from gemmsmith.core.quantization import format_named
from gemmsmith.torch import policy
from gemmsmith.torch.bindings import Binding, bind, foreign_forward, unbind
from gemmsmith.torch.fusion import CausalLm, GatedMlp, RmsNorm
from gemmsmith.torch.inspection import has_experts_interface, is_conv1d, mentions_product, names_of
from gemmsmith.torch.policy import Options
from gemmsmith.torch.quantized import Linear, Weights
from gemmsmith.torch.routing import Conv1d, Dense, EagerAttention, Watched, _Routed

_Module = TypeVar("_Module")

_HEADS = ("lm_head",)
_ROUTERS = ("gate", "router", "shared_expert_gate")


def accelerate(
    model: _Module,
    quantize: str | None = None,
    precision: str | None = None,
    batch_invariant: bool = False,
    fuse: bool = True,
) -> _Module:
    """Makes this model's products run on gemmsmith wherever that is faster. Returns the same model.

    Unless it is quantised, its classes, parameters, hooks and `state_dict` stay as they are. A second call
    replaces the options of the first.

    Args:
        model: A `torch.nn.Module`.
        quantize: A format of `gs.quantize`, for linear layers and experts. Embeddings, the head, routers and
            adapters stay, and so do layers that are quantised already.
        precision: As for `gs.matmul`. "float8" applies to the layers that `quantize` would.
        batch_invariant: Routes every product, and makes a row's bits independent of the other rows.
        fuse: Whether to fuse the gated MLPs, experts, loss and norms of Transformers' language models.
    """
    check_module("accelerate", model)
    if not isinstance(fuse, bool):
        raise ArgumentTypeError(f"fuse must be True or False, not {fuse!r}")
    mode = None if precision is None else check_mode(precision)
    invariant = check_batch_invariant(batch_invariant) or None
    root: Any = model
    outer = set(_outer_layers(root))
    if quantize is not None:
        format_named(quantize)
        _check_quantizable(root, outer)
    restore(root)
    _align(root)
    if quantize is not None:
        _quantize(root, quantize, outer)
    # Every part, since users call parts alone.
    for module in root.modules():
        kind = _binding_for(module, fuse, batch_invariant)
        is_inner = module not in outer and (kind is GatedMlp or _is_linear(module))
        if isinstance(module, Linear):
            module.options = Options(mode, invariant, is_inner)
        elif kind is not None:
            bind(module, kind, Options(mode, invariant, is_inner))
    for module in _expert_layers(root):
        if fuse or invariant or "quantized" in module._modules:
            _experts().take_over(module, Options(mode, invariant, True))
    return model


def restore(model: _Module) -> _Module:
    """Undoes `accelerate`. Quantised layers stay quantised. Returns the same model."""
    root = check_module("restore", model)
    for module in root.modules():
        if isinstance(old := vars(module).get("forward"), _Routed):
            module.forward = old.__wrapped__
            if foreign_forward(module) is None:
                del module.forward
        unbind(module)
        if isinstance(module, Linear):
            module.options = policy.DEFAULTS
        if "_gemmsmith_experts" in vars(module):
            _experts().give_back(module)
    return model


def from_pretrained(name_or_folder: Any, **keywords: Any) -> Any:
    """An accelerated Transformers model, whose quantised layers are read one at a time and stay quantised.

    It reads GPTQ, AWQ, compressed-tensors, bitsandbytes' NF4, MXFP4 and block-float8 checkpoints, those that
    `save_pretrained` wrote of our own layers, and unquantised ones.

    Args:
        name_or_folder: A name on the Hugging Face hub, or a folder.
        **keywords: Those of `accelerate`, and of Transformers' `from_pretrained`, such as `device_map`.
    """
    own = {x: keywords.pop(x) for x in ("quantize", "precision", "batch_invariant", "fuse") if x in keywords}
    # Bad options are refused before anything is read.
    accelerate(nn.Identity(), **own)
    try:
        checkpoints = importlib.import_module("gemmsmith.torch.checkpoints")
    except ImportError as error:
        raise UnavailableError(
            f"from_pretrained needs a recent Transformers ({error}): pip install 'gemmsmith[models]'"
        ) from error
    loaded = checkpoints.load(name_or_folder, keywords)
    accelerate(loaded[0] if keywords.get("output_loading_info") else loaded, **own)
    return loaded


def check_module(function: str, model: Any) -> Any:
    if not isinstance(model, nn.Module):
        raise ArgumentTypeError(f"{function} takes a torch.nn.Module, not {type(model).__name__}")
    return model


def _experts() -> Any:
    """It imports Transformers."""
    return importlib.import_module("gemmsmith.torch.experts")


def _expert_layers(model: Any) -> list[Any]:
    return [x for x in model.modules() if has_experts_interface(x) and _experts().is_supported(x)]


def _is_linear(module: Any) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _binding_for(module: Any, fuse: bool, is_thorough: bool) -> type[Binding] | None:
    """None for a module whose own code is known to make no product."""
    if isinstance(module, torch.jit.ScriptModule) or is_compiler_wrapper(module):
        return None
    if foreign_forward(module) is not None:
        return Watched
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return Dense
    if is_conv1d(module):
        return Conv1d
    for kind in (GatedMlp, CausalLm, RmsNorm) if fuse else ():
        if kind.suits(module):
            return kind
    home = getattr(forward, "__module__", None) or ""
    if home.startswith("torch.nn.modules.") or has_experts_interface(module):
        return None
    if home.startswith("transformers."):
        if "eager_attention_forward" not in names_of(forward):
            return Watched if mentions_product(module) else None
        attention = getattr(vars(module).get("config"), "_attn_implementation", None)
        if attention in (None, "eager") or is_thorough:
            return EagerAttention
        return Watched if mentions_product(module, ("eager_attention_forward",)) else None
    return Watched


def _outer_layers(model: Any) -> Iterator[Any]:
    """Those that neither quantisation nor float8 may touch: heads, routers and adapters."""
    embeddings = {id(x.weight) for x in model.modules() if isinstance(x, (nn.Embedding, nn.EmbeddingBag))}
    for module in model.modules():
        if id(module._parameters.get("weight")) in embeddings:
            yield module
        names = [*_HEADS, *(_ROUTERS if "experts" in module._modules else ())]
        # peft's layers list their adapters, and Transformers' models name their body.
        names += getattr(type(module), "adapter_layer_names", ())
        if module._modules.get(body := getattr(type(module), "base_model_prefix", None)) is not None:
            names += [name for name in module._modules if name != body]
        for name in names:
            if module._modules.get(name) is not None:
                yield from module._modules[name].modules()


def _float_weights(model: Any, outer: set[Any]) -> Iterator[tuple[str, Any, list[Any]]]:
    """Each module that can be quantised, with its name and its weights."""
    experts = set(_expert_layers(model))
    for name, module in list(model.named_modules()):
        if module in experts and "quantized" not in module._modules:
            yield name, module, [module.gate_up_proj, module.down_proj]
        is_layer = type(module) is nn.Linear or is_conv1d(module)
        if is_layer and module not in outer and "weight" in module._parameters:
            yield name, module, [module.weight]


def _check_quantizable(model: Any, outer: set[Any]) -> None:
    for name, _, weights in _float_weights(model, outer):
        for weight in weights:
            if not (policy.are_alike(weight) and weight.is_floating_point()):
                raise ArgumentError(
                    f"{name or 'the layer'} cannot be quantised: its weight is a {type(weight).__name__} of "
                    f"{weight.dtype} on {weight.device}. Quantise before offloading or sharding"
                )


def _quantize(model: Any, format: str, outer: set[Any]) -> None:
    """One layer at a time, so that each float weight is freed before the next is read."""
    # Tied layers stay tied. Every key was alive at the start, so no id repeats.
    made: dict[int, Weights] = {}

    def weights_of(matrix: Any) -> Weights:
        return Weights.of(quantize_matrix(matrix.detach().contiguous(), format), matrix.dtype)

    for _, module, (weight, *_) in _float_weights(model, outer):
        if has_experts_interface(module):
            experts = _experts()
            experts.convert(module, {x: weights_of(experts.stack_of(module, x)) for x in experts.STACKS})
            continue
        if id(weight) not in made:
            made[id(weight)] = weights_of(weight.T if is_conv1d(module) else weight)
        is_stale = "_old_forward" in vars(module) and foreign_forward(module) is None
        Linear.convert(module, made[id(weight)])
        if is_stale:
            module._old_forward = Linear.forward.__get__(module)


def _align(model: Any) -> None:
    """Weights that are mapped from a safetensors file can start at any byte, which BLAS does not allow."""
    for tensor in (*model.parameters(), *model.buffers()):
        is_plain = type(tensor) in PLAIN and policy.is_plain(tensor)
        if is_plain and tensor.is_cpu and tensor.data_ptr() % tensor.element_size():
            tensor.data = tensor.data.clone()
