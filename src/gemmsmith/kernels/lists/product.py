"""A list of products: on a generation's main loop, or on the ordinary multiply-add units."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import gemmsmith.language as T
from gemmsmith.kernels import plain
from gemmsmith.kernels.config import EpilogueConfig, PlainConfig, TensorForm
from gemmsmith.kernels.elements import Index, Tensor
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.dense import MAIN_LOOPS, declare_sizes, promotion_for
from gemmsmith.kernels.gemm.schedule import GridSchedule, Work
from gemmsmith.kernels.gemm.writer import TileWriter
from gemmsmith.kernels.lists.config import PLAIN_WIDTH, ListConfig
from gemmsmith.kernels.lists.loader import ListLoader
from gemmsmith.kernels.lists.tiles import ListedTiles


def kernel(config: ListConfig) -> T.PrimFunc:
    product = config.product
    if isinstance(product, PlainConfig):
        # The widest sums leave fewer registers for the elements on their way.
        depth = 8 if product.accumulator.itemsize > 8 else 16
        return plain.tiled(functools.partial(_PlainOperands, product, config), PLAIN_WIDTH, depth)

    @T.prim_func
    def grouped() -> None:
        sizes = declare_sizes(product)
        if config.turning:
            # No axis of a turning operand is sure to be K.
            sizes = sizes._replace(k=T.parameter("K", T.int32))
            T.assume((sizes.k >= 0) & (sizes.k % product.multiples[2] == 0))
        epilogue = _Epilogue(config.optional, product.epilogue, (*sizes.batch, sizes.m, sizes.n))
        MAIN_LOOPS[product.main_loop](
            product.tiling,
            product.accumulator,
            ListLoader(sizes, product.a, product.b, config),
            _Schedule(ListedTiles(config.capacity), GridSchedule(sizes, product.tiling)),
            TileWriter(epilogue, product.route),
            promotion_for(product, sizes),
        )

    return grouped


class _Epilogue(Epilogue):
    def __init__(self, optional: tuple[str, ...], config: EpilogueConfig, shape: Index) -> None:
        self._optional = optional
        super().__init__(config, shape)

    def _tensor(self, name: str, form: TensorForm, shape: Index) -> Tensor:
        if name in self._optional:
            shape = (*shape[:-2], T.dynamic(f"{name}_rows"), shape[-1])
        return super()._tensor(name, form, shape)


class _Schedule:
    def __init__(self, listed: ListedTiles, grid: GridSchedule) -> None:
        self._listed, self._grid = listed, grid

    @T.macro
    def tiles(self, cluster: T.Scalar, clusters: T.Scalar, rank: T.Scalar) -> Iterator[Work]:
        tiles_from = functools.partial(self._grid.tiles, clusters=clusters, rank=rank)
        for work in self._listed.visit(cluster, clusters, tiles_from):
            # K may be 0, and the one step then loads zeros.
            yield work._replace(steps=T.max(work.steps, 1))


class _PlainOperands(plain.Operands):
    def __init__(self, product: PlainConfig, config: ListConfig) -> None:
        super().__init__(product.accumulator)
        self._one = one = plain.DenseOperands(product, functools.partial(_Epilogue, config.optional))
        self.a, self.b, self.k, self.scales, self.epilogue = one.a, one.b, one.k, one.scales, one.epilogue
        self.row_stop, self._listed = one.row_stop, ListedTiles(config.capacity)

    def tile_count(self, width: int) -> T.Scalar:
        return self._listed.count

    def tiles(self, block: T.Scalar, blocks: T.Scalar, width: int) -> Iterator[plain.Corner]:
        tiles_from = functools.partial(self._one.tiles, blocks=blocks, width=width)
        return self._listed.visit(block, blocks, tiles_from)
