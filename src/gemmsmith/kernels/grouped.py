"""Grouped launches: one kernel for a list of products, each with its own value of every parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import gemmsmith.language as T
from gemmsmith.kernels.tensors import bisect
from gemmsmith.language import internal

Tile = TypeVar("Tile")


class GroupedTiles:
    """Numbers the tiles of all products in one sequence, and deals them out to the blocks.

    Declares `first_tile`, and `products` and `tile_count`, which are those of the whole list.
    """

    def __init__(self, capacity: int) -> None:
        internal.take_list(capacity)
        self._first = T.parameter("first_tile", T.int32)
        self._products = T.parameter("products", T.int32)
        self.count: T.Value = T.parameter("tile_count", T.int32)

    @T.macro
    def visit(
        self,
        block: T.Scalar,
        blocks: T.Scalar,
        tiles_from: Callable[[T.Scalar], Iterator[Tile]],
        from_zero: bool = False,
    ) -> Iterator[Tile]:
        """A run-time loop over a block's tiles, in which every parameter is that of the tile's product.

        `tiles_from` loops over every `blocks`th tile of one product, from a given one on. `from_zero` takes
        one more register, but for Blackwell ptxas spills a counter that several roles start from one value.
        """
        number = T.alloc_var("int32", init=0 if from_zero else block)
        origin = block if from_zero else 0
        while origin + number < self.count:
            for tile in tiles_from(self.enter(origin + number)):
                yield tile
                number += blocks

    def enter(self, number: T.Scalar) -> T.Scalar:
        """Gives every parameter its value in this tile's product, and returns the tile's number there."""

        def has_begun(product: T.Value) -> Any:
            internal.enter(product)
            return self._first <= number

        internal.enter(bisect(self._products, has_begun))
        place: T.Scalar = T.max(number - self._first, 0).named("place")
        return place
