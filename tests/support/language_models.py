"""Transformers' language models at a tiny size, with random weights."""

import torch
import transformers

TOKENS = torch.arange(14).reshape(2, 7) * 5 % 37
_SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 37}
_DECODER = {"intermediate_size": 64, "num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_OWN = {
    "Gemma2": {"final_logit_softcapping": 2.0},
    "Mixtral": {"num_local_experts": 3, "output_router_logits": True},
    "GptOss": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "Qwen3Moe": _EXPERTS,
    "Qwen2Moe": _EXPERTS | {"shared_expert_intermediate_size": 32},
}


def tiny(family, **changes):
    """A family of causal models such as "Llama", or a class's whole name."""
    is_family = hasattr(transformers, f"{family}ForCausalLM")
    kind = getattr(transformers, f"{family}ForCausalLM" if is_family else family)
    sizes = _SIZES | (_DECODER if is_family else {}) | _OWN.get(family, {}) | changes
    torch.manual_seed(0)
    return kind(kind.config_class(**sizes, bos_token_id=0, eos_token_id=0, pad_token_id=None)).eval()


def gradients(model):
    return {name: x.grad for name, x in model.named_parameters()}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
