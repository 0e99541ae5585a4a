"""Loads operands that differ in layout from one product of a list to the next."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import gemmsmith.language as T
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.config import TURNED
from gemmsmith.kernels.gemm.loader import DenseLoader, Feed
from gemmsmith.kernels.gemm.schedule import Indices, Sizes
from gemmsmith.kernels.lists.config import ListConfig
from gemmsmith.kernels.tensors import declare


class ListLoader(DenseLoader):
    """Also declares `a_turned` or `b_turned`, for an operand that may run across the way its form says."""

    def __init__(self, sizes: Sizes, a: TensorForm, b: TensorForm, config: ListConfig) -> None:
        self._config = config
        super().__init__(sizes, a, b)

    def _feed(self, side: Literal["a", "b"], form: TensorForm, k_major: bool, shape: Indices) -> Feed:
        turned = T.parameter(f"{side}_turned", T.int32) != 0 if side in self._config.turning else False
        if side in self._config.strided:
            loose = TensorForm(form.dtype, None, form.dtype.itemsize)
            return _StridedFeed(side, declare(side, loose, shape), k_major, turned)
        if side in self._config.turning:
            own = (*shape[:-2], *T.dynamic(f"{side}_rows, {side}_columns"))
            return _TurningFeed(side, super()._feed(side, form, k_major, own).tensor, k_major, turned)
        return super()._feed(side, form, k_major, shape)


@dataclass(frozen=True)
class _TurningFeed(Feed):
    """The tensor is in the order of memory. Tiles come as squares, which one tensor map serves either way."""

    turned: T.Value | bool

    def loads(self, origin: Indices, tile: T.Buffer) -> Iterator[tuple[Feed, Indices, T.Buffer]]:
        *batch, row, column = origin
        for top, left in itertools.product(*(range(0, extent, TURNED) for extent in tile.shape)):
            y, x = row + top, column + left
            corner = T.if_then_else(self.turned, x, y), T.if_then_else(self.turned, y, x)
            yield self, (*batch, *corner), tile[top : top + TURNED, left : left + TURNED]

    @T.macro
    def turns(self, outer: T.Scalar, k: T.Scalar) -> Iterator[bool]:
        if self.turned:
            yield True
        else:
            yield False


@dataclass(frozen=True)
class _StridedFeed(Feed):
    """A tile waits in registers, so that the next one arrives while this one is multiplied.

    Each element has a register to itself, since packing two would wait for both.
    """

    turned: T.Value | bool

    @T.macro
    def load(self, origin: Indices, tile: T.Buffer) -> None:
        held = T.alloc_local(tile.shape[0] * tile.shape[1] // T.get_thread_extent(), T.uint32)
        if self.turned:
            self._carry(held, origin, tile, [place[::-1] for place in _places(*tile.shape[::-1])])
        else:
            self._carry(held, origin, tile, _places(*tile.shape))

    @T.macro
    def _carry(self, held: T.Buffer, origin: Indices, tile: T.Buffer, places: list[Indices]) -> None:
        *batch, top, left = origin
        outer, k = self.ordered(top, left)
        if k == 0:
            self._fetch(held, (*batch, top, left), places)
        for item, place in enumerate(places):
            tile[place] = T.reinterpret(T.uint16(held[item]), tile.dtype)
        self._fetch(held, (*batch, *self.ordered(outer, k + self.ordered(*tile.shape)[1])), places)

    def _fetch(self, held: T.Buffer, origin: Indices, places: list[Indices]) -> None:
        *batch, top, left = origin
        for item, (row, column) in enumerate(places):
            held[item] = T.uint32(T.reinterpret(self.tensor[*batch, top + row, left + column], T.uint16))


def _places(rows: int, columns: int) -> list[Indices]:
    """Where this thread's elements lie in a tile. Neighbouring threads take neighbouring columns."""
    row, column = divmod(T.get_thread_binding(), columns)
    return [(top + row, column) for top in range(0, rows, T.get_thread_extent() // columns)]
