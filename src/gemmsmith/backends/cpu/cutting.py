"""Cuts an index space into even pieces."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from gemmsmith.core.integers import ceildiv


def halve(extents: list[int], axis: int) -> None:
    extents[axis] = ceildiv(extents[axis], 2)


def pieces(shape: Sequence[int], extents: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """The index of every piece, the last axis varying fastest."""
    cuts = (
        [slice(start, start + extent) for start in range(0, size, extent)]
        for size, extent in zip(shape, extents, strict=True)
    )
    return itertools.product(*cuts)
