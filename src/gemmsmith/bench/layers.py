"""The products of language models' linear layers: a published list, and seeded draws of others.

Nothing that chooses a kernel is fitted to the published layers, and a draw never holds one of them.
"""

from __future__ import annotations

import random
from typing import NamedTuple

from gemmsmith.core.integers import round_up


class Product(NamedTuple):
    m: int
    n: int
    k: int
    layout: str


def forward(tokens: int, outputs: int, inputs: int) -> Product:
    """`x @ w.T`, for weights of shape (outputs, inputs)."""
    return Product(tokens, outputs, inputs, "nt")


def backward(tokens: int, outputs: int, inputs: int) -> tuple[Product, Product]:
    """The gradients of `x` and of `w`: `dy @ w` and `dy.T @ x`."""
    return Product(tokens, inputs, outputs, "nn"), Product(outputs, inputs, tokens, "tn")


# As (outputs, inputs).
PUBLISHED_WEIGHTS = (
    (6144, 4096),
    (4096, 4096),
    (28672, 4096),
    (4096, 14336),
    (4608, 3584),
    (3584, 18944),
    (3072, 2048),
    (2048, 8192),
    (3072, 768),
    (768, 3072),
)
_TOKENS, _TRAINING_TOKENS = (1, 8, 32, 100, 200, 400, 750, 1500, 3000, 12000), 6000
_FLOAT8_TOKENS = (200, 750, 1500, 4096)

PUBLISHED = [
    product
    for weights in PUBLISHED_WEIGHTS
    for product in (*(forward(m, *weights) for m in _TOKENS), *backward(_TRAINING_TOKENS, *weights))
]
PUBLISHED_FLOAT8 = [forward(m, *weights) for weights in PUBLISHED_WEIGHTS for m in _FLOAT8_TOKENS]

_SMALL_HIDDEN = (768, 896, 1024, 1152, 1280, 1536)
_LARGE_HIDDEN = (2048, 2304, 2560, 2880, 3072, 3584, 3840, 4096, 4608, 5120, 5376, 6144, 7168, 8192, 12288)
# The MLP's width over the hidden size. The first few are those of experts.
_MLP_RATIOS = (0.25, 0.375, 0.5, 1, 2, 8 / 3, 2.7, 3, 3.5, 4, 4, 5, 5.3, 6)
_VOCABULARIES = (32000, 32768, 49152, 50304, 65536, 100352, 128256, 151936, 152064, 201088, 256000, 262144)
_SHARDS = (1, 1, 1, 1, 2, 2, 4, 8)
_MOST_TOKENS, _FEWEST_TRAINING_TOKENS = 16384, 256
_BACKWARD_SHARE = 0.2
_MOST_FLOPS, _MOST_ELEMENTS = 1 << 42, 1 << 29


def draw(seed: int, count: int) -> list[Product]:
    """Distinct products of made-up models, with log-uniform numbers of tokens. A fifth are backward products.

    A longer draw begins with the shorter one.
    """
    return _draw(random.Random(seed), count, 1, _MOST_TOKENS, _BACKWARD_SHARE)


def draw_float8(seed: int, count: int) -> list[Product]:
    """Forward products, with the published float8 rows' range of tokens."""
    return _draw(random.Random(seed), count, min(_FLOAT8_TOKENS), max(_FLOAT8_TOKENS), 0)


def _draw(
    generator: random.Random, count: int, fewest: int, most: int, backward_share: float
) -> list[Product]:
    products: dict[Product, None] = {}
    while len(products) < count:
        is_backward = generator.random() < backward_share
        weights, low = _weights(generator), _FEWEST_TRAINING_TOKENS if is_backward else fewest
        tokens = round(low * (most / low) ** generator.random())
        product = generator.choice(backward(tokens, *weights)) if is_backward else forward(tokens, *weights)
        m, n, k, _ = product
        is_published = weights in PUBLISHED_WEIGHTS or weights[::-1] in PUBLISHED_WEIGHTS
        if not is_published and 2 * m * n * k <= _MOST_FLOPS and m * k + k * n + m * n <= _MOST_ELEMENTS:
            products[product] = None
    return list(products)


def _weights(generator: random.Random) -> tuple[int, int]:
    """The outputs and inputs of one layer, or of its tensor-parallel shard."""
    choice = generator.choice
    hidden = choice(_SMALL_HIDDEN + _LARGE_HIDDEN)
    shards = choice(_SHARDS) if hidden in _LARGE_HIDDEN else 1
    head = choice((64, 128, 128, 128, 256))
    heads = max(round(hidden * choice((1, 1, 1, 1.5, 2)) / head / shards), 1)
    queries, keys = head * heads, head * max(heads // choice((1, 4, 4, 8)), 1)
    mlp = round_up(round(hidden * choice(_MLP_RATIOS)), choice((128, 256, 256, 512))) // shards
    layers = {
        "q, k and v": ((queries + 2 * keys, hidden), 3),
        "k or v": ((keys, hidden), 1),
        "attention's output": ((hidden, queries), 3),
        "gate and up": ((2 * mlp, hidden), 2),
        "up": ((mlp, hidden), 2),
        "down": ((hidden, mlp), 4),
        "vocabulary": ((choice(_VOCABULARIES) // shards, hidden), 1),
    }
    shapes, frequencies = zip(*layers.values(), strict=True)
    drawn: tuple[int, int] = generator.choices(shapes, frequencies)[0]
    return drawn
