"""What `LoadTriangle` needs to read a structured operand where it lies."""

from __future__ import annotations

from typing import NamedTuple

from gemmsmith.backends.tile.gemm.inputs import Input
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.operands import packed, view_of
from gemmsmith.core.problem import Operand
from gemmsmith.core.view import View
from gemmsmith.kernels.gemm.spec import TRANSPOSED_SQUARE
from gemmsmith.kernels.spec import DIAGONAL_BLOCK

NEEDS = (
    f"a stored half needs aligned rows and tiles that divide {DIAGONAL_BLOCK}, "
    f"and if symmetric to be wgmma's A in squares of {TRANSPOSED_SQUARE}"
)


class Band(NamedTuple):
    side: Input
    operand: Operand
    size: int


def _structured(recipe: Recipe) -> dict[str, Input]:
    if not (recipe.given.a.structure or recipe.given.b.structure):
        return {}
    return {name: side for name, side in (("a", recipe.a), ("b", recipe.b)) if side.given.structure}


def can_read(recipe: Recipe) -> bool:
    tiling = recipe.choice.tiling
    can_turn = recipe.main_loop == "wgmma" and tiling.consumer_rows == tiling.block_k == TRANSPOSED_SQUARE
    for name, side in _structured(recipe).items():
        if (
            side.needs_copy
            or DIAGONAL_BLOCK % tiling.block_k
            or DIAGONAL_BLOCK % (tiling.block_m if name == "a" else tiling.block_n)
        ):
            return False
        is_triangular = side.given.structure and side.given.structure.kind == "triangular"
        if not (is_triangular or (can_turn and name == "a" and side.k_major)):
            return False
    return True


def bands(recipe: Recipe) -> dict[str, Band]:
    return {
        name: Band(side, *packed(side.dtype, side.shape[:-2], side.shape[-2], DIAGONAL_BLOCK))
        for name, side in _structured(recipe).items()
    }


def band_arguments(recipe: Recipe) -> dict[str, View]:
    return {
        f"{name}_diagonal": view_of(
            band.operand, (*band.side.shape[:-1], DIAGONAL_BLOCK), recipe.given.device
        )
        for name, band in bands(recipe).items()
    }
