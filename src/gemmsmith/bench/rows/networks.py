"""GPT-2 small and BERT-base with random weights: Hugging Face's if it is installed, and otherwise our own."""

from __future__ import annotations

import importlib.util
from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional


class Sizes(NamedTuple):
    vocabulary: int
    width: int = 768
    layers: int = 12
    heads: int = 12
    positions: int = 1024


GPT2, BERT = Sizes(50257), Sizes(30522, positions=512)


class _Layer(nn.Module):  # type: ignore[misc]
    """GPT-2's if it is causal, which normalises before each half. Otherwise BERT's, which does so after."""

    def __init__(self, sizes: Sizes, is_causal: bool) -> None:
        super().__init__()
        width, self.heads, self.is_causal = sizes.width, sizes.heads, is_causal
        self.split, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        activation = nn.GELU("tanh" if is_causal else "none")
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def attend(self, x: Any) -> Any:
        parts = self.split(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(*parts, is_causal=self.is_causal)
        return self.merge(mixed.transpose(1, 2).flatten(2))

    def forward(self, x: Any) -> Any:
        for half, norm in zip((self.attend, self.feed), self.norms, strict=True):
            x = x + half(norm(x)) if self.is_causal else norm(x + half(x))
        return x


class Transformer(nn.Module):  # type: ignore[misc]
    """A causal one gives the loss of predicting each next token, and the other its last layer's states."""

    def __init__(self, sizes: Sizes, *, is_causal: bool) -> None:
        super().__init__()
        self.is_causal, self.norm = is_causal, nn.LayerNorm(sizes.width)
        self.words, self.places = (nn.Embedding(n, sizes.width) for n in (sizes.vocabulary, sizes.positions))
        self.layers = nn.Sequential(*(_Layer(sizes, is_causal) for _ in range(sizes.layers)))
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: Any) -> Any:
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        if not self.is_causal:
            return self.layers(self.norm(x))
        logits = functional.linear(self.norm(self.layers(x)), self.words.weight)
        return functional.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class _HuggingFace(nn.Module):  # type: ignore[misc]
    """With the calling convention of `Transformer`, and like it without dropout."""

    def __init__(self, sizes: Sizes, *, is_causal: bool) -> None:
        import transformers

        super().__init__()
        kind = transformers.GPT2LMHeadModel if is_causal else transformers.BertModel
        names = (
            "vocab_size",
            "hidden_size",
            "num_hidden_layers",
            "num_attention_heads",
            "max_position_embeddings",
        )
        config = kind.config_class(**dict(zip(names, sizes, strict=True)), use_cache=False)
        self.is_causal, self.model = is_causal, kind(config).eval()

    def forward(self, tokens: Any) -> Any:
        return (
            self.model(tokens, labels=tokens).loss if self.is_causal else self.model(tokens).last_hidden_state
        )


def build(sizes: Sizes, *, is_causal: bool) -> tuple[Any, str]:
    """The model, on PyTorch's default device, and whose definition it is."""
    if importlib.util.find_spec("transformers") is None:
        return Transformer(sizes, is_causal=is_causal), "a plain PyTorch definition"
    return _HuggingFace(sizes, is_causal=is_causal), "Hugging Face's definition"
