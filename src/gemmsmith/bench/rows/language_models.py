"""Transformers' Llama and Qwen models with random bfloat16 weights, with `accelerate` and without."""

from __future__ import annotations

import copy
import functools
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

from gemmsmith.bench import workloads
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.bench.results import Measurement
from gemmsmith.bench.rows.models import compare_steps
from gemmsmith.bench.workbench import Workbench
from gemmsmith.bench.workloads import Workload
from gemmsmith.core.errors import UnavailableError

Sizes = Mapping[str, Any]
Steps = dict[str, Callable[[], Any]]

_LLAMA: Sizes = {
    "model_type": "llama",
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
LLAMA_1B: Sizes = {
    **_LLAMA,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA_8B: Sizes = {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
QWEN_30B: Sizes = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "experts_implementation": "grouped_mm",
}
FOUR_LAYERS: Sizes = {"num_hidden_layers": 4, "vocab_size": 256}
# At this width the default would double the error that float8 leaves in the gradients.
_CALM: Sizes = {"initializer_range": 0.01}
_SAMPLES = 4096
# Random layers amplify each other's roundings, and more so if those are float8's or can change a router's
# choice. A missing or misplaced term errs by about 1.
_GRADIENTS, _COARSE_GRADIENTS = 0.15, 0.35
BATCH, NEW_TOKENS, CONTEXT = (4, 2048), 16, 256


def build(sizes: Sizes) -> Any:
    """On PyTorch's default device."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**sizes, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _pair(sizes: Sizes, **options: Any) -> dict[str, Any]:
    from gemmsmith.torch import accelerate

    model = build(sizes)
    return {"ours": accelerate(copy.deepcopy(model), **options), "PyTorch": model}


def training(
    sizes: Sizes, shape: tuple[int, int] = BATCH, is_compiled: bool = False, **options: Any
) -> Steps:
    import torch

    models, tokens = _pair(sizes, **options), torch.randint(sizes["vocab_size"], shape)
    for model in models.values() if is_compiled else ():
        model.loss_function = torch.compile(model.loss_function)
        for layer in model.model.layers:
            layer.compile()

    return {name: training_step(model, tokens) for name, model in models.items()}


def training_step(model: Any, tokens: Any) -> Callable[[], Any]:
    """Each call gives a sample of the first layer's weight gradients, which depend on every product.

    AdamW runs with a rate of zero. Otherwise random weights would soon diverge, and take with them the
    routers' balance and the data on which the card's clock depends.
    """
    import torch

    optimiser = torch.optim.AdamW(model.train().parameters(), lr=0, fused=True)
    weights = [x for x in model.model.layers[0].parameters() if x.ndim > 1]

    def step() -> Any:
        optimiser.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        return torch.cat([x.grad.flatten()[:: 1 + x.numel() // _SAMPLES] for x in weights])

    return step


def generation(sizes: Sizes) -> Steps:
    """Each call gives the first new token's logits, which do not depend on which tokens were chosen."""
    import torch

    prompt = torch.randint(sizes["vocab_size"], (1, 16))
    how = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True}

    def step(model: Any) -> Any:
        return model.generate(prompt, **how, return_dict_in_generate=True).logits[0]

    return {name: functools.partial(step, model.eval()) for name, model in _pair(sizes).items()}


class _Cache:
    """One layer's keys and values. Every call writes the last place, so a graph can be replayed for ever."""

    def __init__(self, keys: Any, values: Any) -> None:
        self.keys, self.values = keys, values

    def update(self, keys: Any, values: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values
        return self.keys, self.values


def decoding(sizes: Sizes, is_compiled: bool = True) -> Steps:
    """One token. The peer's weights are ours, dequantised, so that the two results can be compared."""
    import inspect

    import torch

    models = _pair(sizes, quantize="int4")
    ours, plain = models.values()
    for name, weight in plain.named_parameters():
        weight.data.copy_(ours.get_submodule(name.removesuffix(".weight")).weight)
    config, token, place = plain.config, torch.zeros(1, 1, dtype=torch.long), torch.full((1, 1), CONTEXT - 1)
    shape = (config.num_hidden_layers, 2, 1, config.num_key_value_heads, CONTEXT, config.head_dim)
    caches = [_Cache(*(x.clone() for x in pair)) for pair in torch.randn(shape).bfloat16()]
    mask = torch.ones(1, 1, 1, CONTEXT, dtype=torch.bool)
    keyword = "cache" if "cache" in inspect.signature(plain.forward).parameters else "past_key_values"

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def step(model: Any) -> Any:
        x = model.model.embed_tokens(token)
        angles = model.model.rotary_emb(x, place)
        for layer, cache in zip(model.model.layers, caches, strict=True):
            x = layer(x, attention_mask=mask, position_embeddings=angles, **{keyword: cache})
        return model.lm_head(model.model.norm(x))

    for model in models.values():
        for layer in model.eval().model.layers:
            # Each has a cache of its own, and so all can share one graph.
            layer.self_attn.layer_idx = 0
            if is_compiled:
                layer.compile()
    return {name: functools.partial(step, model) for name, model in models.items()}


def captured(step: Callable[[], Any]) -> Callable[[], Any]:
    import torch

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step()
    # The graph reads tensors that only `step` keeps alive.
    return lambda step=step: graph.replay() or result  # type: ignore[misc]


def _row(
    make: Callable[[], Steps], tolerance: float, calls: int, bench: Workbench, workload: Workload
) -> Measurement:
    torch = torch_with_cuda()
    if importlib.util.find_spec("transformers") is None:
        raise UnavailableError("Transformers is not installed")
    try:
        with torch.device(str(bench.device)):
            steps = make()
        if workload.subject == workloads.LLAMA_INT4:
            steps = {name: captured(step) for name, step in steps.items()}
        return compare_steps(steps, tolerance, workload.seconds, calls)
    finally:
        steps = {}
        torch.compiler.reset()
        torch.cuda.empty_cache()


PROBES: dict[str, Callable[[Workbench, Workload], Measurement]] = {
    name: functools.partial(_row, *how)
    for name, how in {
        workloads.LLAMA_EAGER: (lambda: training(LLAMA_1B), _GRADIENTS, 1),
        workloads.LLAMA_COMPILED: (lambda: training(LLAMA_1B, is_compiled=True), _GRADIENTS, 1),
        workloads.LLAMA_FLOAT8: (
            lambda: training({**LLAMA_8B, **FOUR_LAYERS, **_CALM}, is_compiled=True, precision="float8"),
            _COARSE_GRADIENTS,
            1,
        ),
        workloads.LLAMA_GENERATE: (lambda: generation(LLAMA_1B), 5e-2, NEW_TOKENS),
        workloads.LLAMA_INT4: (lambda: decoding(LLAMA_8B), 1e-1, 1),
        workloads.QWEN_EXPERTS: (lambda: training({**QWEN_30B, **FOUR_LAYERS}), _COARSE_GRADIENTS, 1),
    }.items()
}
