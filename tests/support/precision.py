"""References for float32 arithmetic, and products that are sure to take the split path."""

from __future__ import annotations

from typing import Any

import numpy as np

from support.paths import Path
from support.pinning import Pin
from support.products import reference, widened

SCHEME_OF = {"full": "bf16x6", "tf32x3": "f16x3", "tf32": "f16", "bf16": "bf16"}
TILE_PATHS = ("sm_80", "sm_90a", "sm_100a", "card-tile", "card-sm_80-tile")
# For behaviour that no main loop changes.
ONE_TILE_PATH = ("sm_90a", "card-tile")


def side_for(path: Path) -> int:
    """An M and N of one tile in the simulator, and of several on a card."""
    return 64 if path.is_slow else 320


def splitting(precision: str = "full", kernel: str = "split") -> Pin:
    """By the mode's own scheme, though a stricter one would be permitted, and however small the product."""
    return Pin(kernel, {"scheme": SCHEME_OF[precision]})


def split(
    path: Path, a: np.ndarray, b: np.ndarray, *more: Any, precision: str = "full", **options: Any
) -> np.ndarray:
    return path.matmul(
        a, b, *more, call=splitting(precision).on(), precision=precision, impl="tile", **options
    )


def summed_in_order(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """One fused multiply-add after another, which is what native kernels do."""
    total = np.zeros((len(a), b.shape[1]), np.float32)
    with np.errstate(all="ignore"):
        for column, row in zip(widened(a).T, widened(b), strict=True):
            total = (total + np.outer(column, row)).astype(np.float32)
    return total


def error_norm(result: np.ndarray, a: np.ndarray, b: np.ndarray) -> float:
    exact = reference(a, b)
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def any_bits(
    rng: np.random.Generator, shape: tuple[int, ...], low: int = -149, high: int = 128
) -> np.ndarray:
    """Either sign, any last bits, and a magnitude from 2^low up to 2^high."""
    fractions = rng.integers(1 << 23, 1 << 24, shape) * rng.choice([-1, 1], shape)
    return np.ldexp(fractions, rng.integers(low, high, shape) - 23).astype(np.float32)


def rounded(values: np.ndarray, bits: int, truncate: bool = False) -> np.ndarray:
    """float32 values cut to their leading bits, with ties away from zero."""
    dropped = 24 - bits
    words = values.view(np.uint32) + np.uint32(0 if truncate else 1 << dropped - 1)
    return (words >> dropped << dropped).view(np.float32)
