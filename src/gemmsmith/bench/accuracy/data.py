"""Seeded operands on which float32 arithmetic fails in different ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.core.errors import ArgumentError

Array = NDArray[Any]
_Maker = Callable[[np.random.Generator, int, int, int], tuple[Array, Array]]

# Exponents lie within this of zero.
_SPREAD = 24
_SAMPLED_ROWS = 64


def _normal(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    return rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)


def _same_sign(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    return rng.random((m, k), np.float32), rng.random((k, n), np.float32)


def _spread(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    a, b = (np.ldexp(x, rng.integers(-_SPREAD, _SPREAD, x.shape, np.int32)) for x in _normal(rng, m, n, k))
    return a, b


def _cancelling(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    """The second half of each sum takes back all but about a thousandth of the first."""
    (a, b), half = _normal(rng, m, n, k), k // 2
    a[:, half : 2 * half] = a[:, half : 2 * half] / 1024 - a[:, :half]
    b[half : 2 * half] = b[:half]
    return a, b


def _diagonal(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    """`b` is diagonal, so a native sum rounds only once."""
    a, b = _normal(rng, m, n, k)
    return a, np.where(np.eye(k, n, dtype=bool), b, 0)


def _outlier(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    """The last column of `a` is a million times larger, so a native sum rounds only once at that size."""
    a, b = _normal(rng, m, n, k)
    a[:, -1] *= 1e6
    return a, b


def _large_pair(rng: np.random.Generator, m: int, n: int, k: int) -> tuple[Array, Array]:
    """Each sum starts with 2^20 - 2^20, which costs a native sum nothing."""
    a, b = _normal(rng, m, n, k)
    a[:, :1], a[:, 1:2], b[:2] = 1024, -1024, 1024
    return a, b


# The errors of many terms add up, and "full" has less of them than a native sum.
DENSE_KINDS: dict[str, _Maker] = {
    "normal": _normal,
    "same-sign": _same_sign,
    "spread": _spread,
    "cancelling": _cancelling,
}
# One or two terms dominate. A tensor core cuts their neighbours short, where a native sum loses little.
DOMINATED_KINDS: dict[str, _Maker] = {"diagonal": _diagonal, "outlier": _outlier, "large-pair": _large_pair}
KINDS = DENSE_KINDS | DOMINATED_KINDS


def check_kind(kind: str) -> str:
    if kind not in KINDS:
        raise ArgumentError(f"unknown data {kind!r}: use one of {', '.join(KINDS)}")
    return kind


def operands(kind: str, m: int, n: int, k: int) -> tuple[Array, Array]:
    return KINDS[check_kind(kind)](np.random.default_rng(0), m, n, k)


def sampled_rows(m: int) -> Array:
    """The rows of a result on which its error is measured."""
    return np.unique(np.linspace(0, m - 1, _SAMPLED_ROWS, dtype=int))


def relative_error(result: Array, exact: Array) -> float:
    """The norm of the error over that of the exact result."""
    error = np.linalg.norm(result - exact)
    return float(error and error / np.linalg.norm(exact))
