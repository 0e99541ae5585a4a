"""What the passes are compiled for. Reading it does not load the language."""

from __future__ import annotations

from dataclasses import dataclass

from gemmsmith.core.dtypes import DType
from gemmsmith.core.structure import Structure
from gemmsmith.kernels.config import EpilogueConfig, TensorForm

# The side of the squares on the diagonal that are copied for a kernel which reads the rest in place.
BAND = 256


@dataclass(frozen=True)
class ExpandConfig:
    structure: Structure
    # None if the target holds the stored triangle already.
    source: TensorForm | None
    target: TensorForm
    batch_axes: int
    # What the matrix's side is known to be a multiple of.
    multiple: int
    # That of a block's tile.
    side: int
    # Whether the target is only the squares of `BAND` on the diagonal, stacked in one column.
    band: bool = False


@dataclass(frozen=True)
class DiagonalConfig:
    """`a` and `b` have the shape of the result, so a diagonal repeats along one axis."""

    a: TensorForm
    b: TensorForm
    accumulator: DType
    epilogue: EpilogueConfig
    batch_axes: int
    # What N is known to be a multiple of.
    n_multiple: int
    tile: tuple[int, int]
    # Whether both operands are diagonal, and so the product is.
    is_diagonal: bool
