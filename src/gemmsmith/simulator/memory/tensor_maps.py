"""Tensor maps: the driver's rules for them, and the addresses that a box covers."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gemmsmith.core.errors import SimulationError
from gemmsmith.ir.signature import TensorMap
from gemmsmith.simulator.lanes import Array
from gemmsmith.simulator.layouts import swizzle

CHUNK = 16


class Box(NamedTuple):
    """A box as rows of 16-byte chunks. Only part of it may lie inside the tensor."""

    # Rows, and chunks in a row.
    shape: tuple[int, int]
    # The rows that are inside, and the address at which each enters the tensor.
    rows: Array
    starts: Array
    # How many chunks of such a row come before the tensor, and how many bytes are inside it.
    skipped: int
    length: int

    @property
    def columns(self) -> slice:
        return slice(self.skipped, self.skipped - -self.length // CHUNK)


class EncodedMap:
    def __init__(self, source: TensorMap, address: int, extents: list[int], strides: list[int]) -> None:
        self.source, self.address, self.extents, self.strides = source, address, extents, strides
        self.row_bytes = source.box[0] * source.dtype.itemsize
        self.bytes = math.prod(source.box) * source.dtype.itemsize
        rank, width = len(extents), source.swizzle
        # The runtime gives an empty tensor a stand-in, and an axis of one element any valid stride.
        empty = 0 in extents
        used = [
            stride for stride, extent in zip(strides, extents[1:], strict=False) if extent > 1 and not empty
        ]
        rules = {
            "1 to 5 axes": 1 <= rank <= 5 and len(source.box) == rank == len(strides) + 1,
            "an address that is a multiple of 16": empty or address % 16 == 0,
            "extents of at most 2^32": all(0 <= extent <= 1 << 32 for extent in extents),
            "strides that are multiples of 16 bytes below 2^40": all(
                0 <= stride < 1 << 40 and stride % 16 == 0 for stride in used
            ),
            "box sides from 1 to 256": all(1 <= side <= 256 for side in source.box),
            "box rows that are a multiple of 16 bytes": self.row_bytes % 16 == 0,
            "a swizzle of 0, 32, 64 or 128 bytes": width in (0, 32, 64, 128),
            "box rows as wide as the swizzle": width in (0, self.row_bytes),
        }
        for rule, holds in rules.items():
            if not holds:
                raise SimulationError(
                    f"invalid tensor map: that of `{source.tensor}` needs {rule}, but has "
                    f"address {address:#x}, extents {extents}, strides {strides}, "
                    f"box {source.box} and swizzle {width}"
                )

    def box(self, coordinates: list[int]) -> Box:
        source, itemsize = self.source, self.source.dtype.itemsize
        if len(coordinates) != len(self.extents):
            raise SimulationError(
                f"{len(coordinates)} coordinates for a tensor map of {len(self.extents)} axes"
            )
        if coordinates[0] * itemsize % CHUNK:
            raise SimulationError(
                f"misaligned access: a TMA box of `{source.tensor}` starts at element {coordinates[0]} "
                "of a row, which is not a multiple of 16 bytes"
            )
        first = max(coordinates[0], 0)
        length = max(min(coordinates[0] + source.box[0], self.extents[0]) - first, 0) * itemsize
        rows, starts, count = np.zeros(1, np.int64), np.array([self.address + first * itemsize]), 1
        outer = zip(coordinates[1:], source.box[1:], self.extents[1:], self.strides, strict=True)
        for origin, side, extent, stride in outer:
            inside = np.arange(max(origin, 0), min(origin + side, extent))[:, None]
            rows, starts = ((inside - origin) * count + rows).ravel(), (inside * stride + starts).ravel()
            count *= side
        skipped = (first - coordinates[0]) * itemsize // CHUNK
        return Box((count, self.row_bytes // CHUNK), rows, starts, skipped, length if len(rows) else 0)

    def shared_chunks(self, offset: int) -> Array:
        """The shared address of each chunk of a box, row by row."""
        alignment = max(128, 8 * self.source.swizzle)
        if offset % alignment:
            raise SimulationError(
                f"misaligned access: a TMA box of `{self.source.tensor}` is at shared address {offset:#x}, "
                f"which is not a multiple of {alignment}"
            )
        return _swizzled_chunks(offset, self.bytes, self.source.swizzle)


@lru_cache(maxsize=256)
def _swizzled_chunks(offset: int, size: int, width: int) -> Array:
    return swizzle(np.arange(offset, offset + size, CHUNK), width or CHUNK)
