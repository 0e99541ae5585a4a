"""Shared-memory layouts: where each element of a shared buffer lives.

The last two axes form a tile. It is cut into panels `width` bytes wide, stored one after another, and the
16-byte pieces of each row are permuted by the row's number. That is the form that TMA writes and tensor cores
read, and eight rows of one column then fall in different banks. In a 64x128 float16 tile with a width of 128,
element (9, 72) is byte 144 of row 9: panel 1, piece 1, so it is at 64*128 + 9*128 + (1 ^ 9 % 8) * 16.

A buffer that only threads touch keeps its rows whole, and permutes their pieces to suit its accesses:

| Key | Row bits that pick the permutation | Spreads over the banks |
|---|---|---|
| "row" | 0, 1, 2 | 8 rows of 16 bytes, as `ldmatrix` reads |
| "reversed" | 2, 1, 0 | also 4 rows of 32 bytes and 2 of 64, as accumulators lie |
| "folded" | all, three at a time | rows that are 2, 4, 8 or 16 apart, as a transposing loop visits |
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.compiler.analysis.transfers import has_panels
from gemmsmith.core.errors import CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile
from gemmsmith.ir.expr import Expr

PIECE = 16


@dataclass(frozen=True)
class SharedLayout:
    """A map from each element of a shared buffer to its byte offset."""

    rows: int
    row_bytes: int
    # 32, 64 or 128; 16 for panels with no swizzle; 0 for plain row-major order.
    width: int
    in_panels: bool = True
    key: Literal["row", "reversed", "folded"] = "row"

    @property
    def alignment(self) -> int:
        return max(8 * self.width, 128) if self.in_panels else 128

    @property
    def swizzle(self) -> int:
        return self.width if self.width > PIECE else 0

    def offset(self, buffer: tile.Buffer, indices: Sequence[Expr], *, swizzled: bool = True) -> Expr:
        """In bytes.

        TMA and tensor cores apply the swizzle themselves, so they are given unswizzled offsets.
        """
        item = buffer.dtype.itemsize
        if not self.width:
            return arith.mul(flat_index(buffer.extents, indices), item)
        if _geometry(buffer) == (self.rows, self.row_bytes):
            tile_number = flat_index(buffer.extents[:-2], indices[:-2])
            row, byte = indices[-2], arith.mul(indices[-1], item)
        else:
            flat = arith.mul(flat_index(buffer.extents, indices), item)
            line, byte = arith.floordiv(flat, self.row_bytes), arith.mod(flat, self.row_bytes)
            tile_number, row = arith.floordiv(line, self.rows), arith.mod(line, self.rows)
        panel, inner = arith.const(0), byte
        if self.width < self.row_bytes:
            panel, inner = arith.floordiv(byte, self.width), arith.mod(byte, self.width)
        if swizzled and self.swizzle:
            piece = arith.xor(arith.floordiv(inner, PIECE), self._mask(row))
            inner = arith.add(arith.mul(piece, PIECE), arith.mod(inner, PIECE))
        return arith.add(
            arith.mul(tile_number, self.rows * self.row_bytes),
            arith.mul(panel, self.rows * self.width if self.in_panels else self.width),
            arith.mul(row, self.width if self.in_panels else self.row_bytes),
            inner,
        )

    def _mask(self, row: Expr) -> Expr:
        pieces = self.width // PIECE
        line, lines = arith.floordiv(row, 128 // self.width), self.rows * self.width // 128
        if self.key == "reversed":
            places = [place for place in (1, 2, 4) if place < pieces]
            bits = (arith.mod(arith.floordiv(line, place), 2) for place in places)
            return arith.add(*map(arith.mul, bits, reversed(places)))
        mask, place = arith.mod(line, pieces), pieces
        while self.key == "folded" and place < lines:
            mask, place = arith.xor(mask, arith.mod(arith.floordiv(line, place), pieces)), place * pieces
        return mask


class Demand(NamedTuple):
    """An instruction needs panels of `buffer`, with a width that divides `width`."""

    buffer: tile.Buffer
    width: int
    location: Location
    # It needs the elements in row-major order instead.
    is_plain: bool = False


def choose_shared_layouts(
    buffers: Iterable[tile.Buffer], demands: Iterable[Demand], transposed: Collection[tile.Buffer]
) -> dict[tile.Buffer, SharedLayout]:
    """The widest swizzle that suits every use, for each buffer that is not a view."""
    met: dict[tile.Buffer, Demand] = {}
    for demand in demands:
        earlier = met.setdefault(demand.buffer.storage, demand)
        if earlier.is_plain != demand.is_plain and has_panels(demand.buffer):
            raise CompileError(
                f"`{demand.buffer.name}` holds scales, which lie in row-major order, but also tiles, "
                "which do not",
                demand.location,
                notes=[("the other use is here", earlier.location)],
                remedy="give it an axis of length one before its last",
            )
        if _geometry(earlier.buffer) != _geometry(demand.buffer):
            raise CompileError(
                f"`{demand.buffer.name}` shares its memory with `{earlier.buffer.name}`, and TMA or a tensor "
                "core uses both, with different tiles",
                demand.location,
                notes=[("the other use is here", earlier.location)],
                remedy="give the view the same number of rows and of bytes in a row, or use two buffers",
            )
        met[demand.buffer.storage] = earlier._replace(width=math.gcd(earlier.width, demand.width))
    return {
        storage: _for_instructions(met[storage])
        if storage in met
        else _for_threads(storage, storage in transposed)
        for storage in (buffer.storage for buffer in buffers)
    }


def flat_index(extents: Sequence[int], indices: Sequence[Expr]) -> Expr:
    flat = arith.const(0)
    for extent, index in zip(extents, indices, strict=True):
        flat = arith.add(arith.mul(flat, extent), index)
    return flat


def _geometry(buffer: tile.Buffer) -> tuple[int, int]:
    rows, columns = (1, 1, *buffer.extents)[-2:]
    return rows, columns * buffer.dtype.itemsize


def _for_instructions(demand: Demand) -> SharedLayout:
    rows, row_bytes = _geometry(demand.buffer)
    in_panels = has_panels(demand.buffer) and not demand.is_plain
    return SharedLayout(rows, row_bytes, math.gcd(128, row_bytes, demand.width) if in_panels else 0)


def _for_threads(buffer: tile.Buffer, is_transposed: bool) -> SharedLayout:
    rows, row_bytes = _geometry(buffer)
    width = math.gcd(128, row_bytes)
    if width <= PIECE or rows == 1:
        return SharedLayout(rows, row_bytes, 0)
    if is_transposed:
        return SharedLayout(rows, row_bytes, width, in_panels=False, key="folded")
    return SharedLayout(rows, row_bytes, width, False, "reversed" if buffer.dtype.itemsize >= 4 else "row")
