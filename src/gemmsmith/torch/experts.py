"""Expert layers, as the implementation "gemmsmith" of Transformers' `ExpertsInterface`."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

import torch
from transformers.integrations import moe as interface

from gemmsmith.api.layers import moe
from gemmsmith.api.products import ragged_matmul
from gemmsmith.torch import policy
from gemmsmith.torch.fusion import activation_of
from gemmsmith.torch.policy import Options
from gemmsmith.torch.products import cast, note_fused, served
from gemmsmith.torch.quantized import Weights
from gemmsmith.torch.routing import routed

NAME, KEY = "gemmsmith", "_gemmsmith_experts"
# The child of a quantised layer. It maps the names below, or "gate" and "up" for the first, to `Weights`.
QUANTIZED = "quantized"
STACKS = {"gate_up": "gate_up_proj", "down": "down_proj"}
# Any other is a kernel that the user chose.
_STOCK = (None, "auto", "eager", "grouped_mm", "batched_mm")


class Choice(NamedTuple):
    """Pickles name it, so loading one registers the implementation."""

    options: Options
    # The model's own. Its implementation serves what we decline.
    config: Any


def is_supported(module: Any) -> bool:
    is_special = getattr(module, "has_post_expert_norm", False) or not module.has_gate
    return not is_special and module.config._experts_implementation in (*_STOCK, NAME)


def take_over(module: Any, options: Options) -> None:
    """The layer gets a config of its own, since other models may share the one that it has."""
    shared = vars(module)[KEY].config if KEY in vars(module) else module.config
    setattr(module, KEY, Choice(options, shared))
    module.config = copy.copy(shared)
    module.config._experts_implementation_internal = NAME


def give_back(module: Any) -> None:
    if QUANTIZED in module._modules:
        take_over(module, policy.INNER)
    else:
        module.config = vars(module).pop(KEY).config


def stack_of(module: Any, name: str) -> Any:
    """A float stack, as (experts, out, in)."""
    stack = getattr(module, STACKS[name])
    return stack.mT if module.is_transposed else stack


def convert(module: Any, stacks: dict[str, Weights]) -> None:
    for name in STACKS.values():
        delattr(module, name)
    module.add_module(QUANTIZED, torch.nn.ModuleDict(stacks))


def forward(module: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    options, config = getattr(module, KEY) if hasattr(module, KEY) else (policy.INNER, module.config)
    previous = "grouped_mm" if config._experts_implementation == NAME else config._experts_implementation
    x, ids, weights = hidden_states, top_k_index, top_k_weights
    if QUANTIZED in module._modules:
        stacks = {name: each.matrix() for name, each in module._modules[QUANTIZED].items()}
    elif previous in _STOCK and _takes(module, x, options):
        stacks = {name: cast(stack_of(module, name)) for name in STACKS}
    elif previous in (None, "eager"):
        return routed(Options(*options[:2]), type(module).forward.__wrapped__, module, x, ids, weights)
    else:
        return interface.ALL_EXPERTS_FUNCTIONS[previous](module, x, ids, weights)
    width, inner = x.shape[-1], stacks["down"].shape[-1]
    note_fused("fused experts", 6 * ids.numel() * width * inner, x, options, [module])
    keywords, activation = policy.keywords_for(options), activation_of(module)
    is_usual = (
        module.is_concatenated and not module.has_bias and "gate_up" in stacks and _has_usual_gate(module)
    )
    if is_usual and activation is not None:
        result = served(
            moe, x, stacks["gate_up"], stacks["down"], ids, weights, activation=activation, **keywords
        )
    else:
        result = _by_ragged_products(module, x, ids, weights, stacks, keywords)
    return result.to(x.dtype)


def _has_usual_gate(module: Any) -> bool:
    return type(module)._apply_gate is interface._default_apply_gate and "_apply_gate" not in module.__dict__


def _takes(module: Any, x: Any, options: Options) -> bool:
    if not is_supported(module):
        return False
    stacks = [module.gate_up_proj, module.down_proj]
    if policy.is_demanded(options):
        return policy.are_alike(x, *stacks)
    is_faster = policy.is_forced(options) or (policy.has_our_kernels(x) and x.dtype != torch.float64)
    return is_faster and policy.may_fuse(x, stacks)


def _by_ragged_products(
    module: Any, x: Any, ids: Any, weights: Any, stacks: dict[str, Any], keywords: dict[str, Any]
) -> Any:
    """With the layer's own gate and biases. An id of the number of experts adds nothing."""
    experts, order = ids.flatten().sort(stable=True)
    places = torch.arange(stacks["down"].shape[0], device=ids.device, dtype=ids.dtype)
    ends = torch.searchsorted(experts, places, right=True)

    def project(rows: Any, name: str) -> Any:
        terms = {"bias": getattr(module, f"{STACKS[name]}_bias")} if module.has_bias else {}
        return served(ragged_matmul, rows, stacks[name].mT, ends, **terms, **keywords)

    rows = x[order // ids.shape[-1]]
    if "gate_up" in stacks:
        both = project(rows, "gate_up")
    else:
        both = torch.cat([project(rows, "gate"), project(rows, "up")], -1)
    made = project(module._apply_gate(both), "down")[order.argsort()]
    return (made.view(*ids.shape, x.shape[-1]) * weights[..., None]).sum(-2)


interface.ExpertsInterface.register(NAME, forward)
