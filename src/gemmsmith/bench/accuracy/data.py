"""Seeded operands on which floating-point arithmetic fails in different ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.accuracy.reference import in_two_parts, widened
from gemmsmith.core.errors import ArgumentError

Array = NDArray[Any]

# Exponents lie within this of zero.
_SPREAD = 24
_SAMPLED_ROWS = 64
# The share of a sparse operand's elements that are not zero, and the exponents that a graded one spans.
_DENSITY, _GRADE = 0.05, 60


class _Draw:
    """Random matrices of one type."""

    def __init__(self, dtype: str) -> None:
        self.rng, self._dtype = np.random.default_rng(0), np.dtype(dtype)

    def __call__(self, distribution: str, rows: int, columns: int) -> Array:
        part = np.finfo(self._dtype).dtype
        shape = rows, columns * self._dtype.itemsize // part.itemsize
        return np.asarray(getattr(self.rng, distribution)(shape, part).view(self._dtype))

    def powers_of_two(self, exponents: Array) -> Array:
        return np.asarray(np.exp2(exponents, dtype=np.float64).astype(self._dtype))


_Maker = Callable[[_Draw, int, int, int], tuple[Array, Array]]


def _normal(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    return draw("standard_normal", m, k), draw("standard_normal", k, n)


def _same_sign(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    return draw("random", m, k), draw("random", k, n)


def _spread(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    a, b = (
        x * draw.powers_of_two(draw.rng.integers(-_SPREAD, _SPREAD, x.shape, np.int32))
        for x in _normal(draw, m, n, k)
    )
    return a, b


def _cancelling(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    """The second half of each sum takes back all but about a thousandth of the first."""
    (a, b), half = _normal(draw, m, n, k), k // 2
    a[:, half : 2 * half] = a[:, half : 2 * half] / 1024 - a[:, :half]
    b[half : 2 * half] = b[:half]
    return a, b


def _sparse(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    a, b = (np.where(draw.rng.random(x.shape) < _DENSITY, x, 0) for x in _normal(draw, m, n, k))
    return a, b


def _graded(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    """Along K, `a` shrinks as `b` grows, so the smallest elements of either count as much as the largest."""
    (a, b), grades = _normal(draw, m, n, k), draw.powers_of_two(np.arange(k) * _GRADE // k - _GRADE // 2)
    return a / grades, b * grades[:, None]


def _diagonal(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    """`b` is diagonal, so a native sum rounds only once."""
    a, b = _normal(draw, m, n, k)
    return a, np.where(np.eye(k, n, dtype=bool), b, 0)


def _outlier(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    """The last column of `a` is a million times larger, so a native sum rounds only once at that size."""
    a, b = _normal(draw, m, n, k)
    a[:, -1] *= 1e6
    return a, b


def _large_pair(draw: _Draw, m: int, n: int, k: int) -> tuple[Array, Array]:
    """Each sum starts with 2^20 - 2^20, which costs a native sum nothing."""
    a, b = _normal(draw, m, n, k)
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
# These matter only where a whole row shares one scale, as float64's residues do.
ALL_KINDS = KINDS | {"sparse": _sparse, "graded": _graded}


def check_kind(kind: str) -> str:
    if kind not in ALL_KINDS:
        raise ArgumentError(f"unknown data {kind!r}: use one of {', '.join(ALL_KINDS)}")
    return kind


def operands(kind: str, m: int, n: int, k: int, dtype: str = "float32") -> tuple[Array, Array]:
    return ALL_KINDS[check_kind(kind)](_Draw(dtype), m, n, k)


def sampled_rows(m: int) -> Array:
    """The rows of a result on which its error is measured."""
    return np.unique(np.linspace(0, m - 1, _SAMPLED_ROWS, dtype=int))


class Exact:
    """A product with far more bits than its operands have."""

    def __init__(self, a: Array, b: Array) -> None:
        is_double, wide = np.finfo(a.dtype).bits == 64, (widened(a), widened(b))
        parts: tuple[Array, Array] = in_two_parts(*wide) if is_double else (np.matmul(*wide), np.zeros(()))
        self._leading, self._trailing = parts

    def errors(self, result: Array) -> Array:
        return np.asarray(np.abs(result - self._leading - self._trailing))

    def relative_error(self, result: Array) -> float:
        """The norm of the error over that of the exact result."""
        error = np.linalg.norm(self.errors(result))
        return float(error and error / np.linalg.norm(self._leading + self._trailing))
