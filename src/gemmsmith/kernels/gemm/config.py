"""Everything that a tensor-core kernel is compiled for. Sizes and strides are not among it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.structure import Pattern, Structure
from gemmsmith.kernels.config import BlockScaleForm, EpilogueConfig, TensorForm

MainLoop = Literal["mma", "wgmma", "tcgen05"]
# How results leave the registers: through shared memory and TMA, through shared memory and the threads, or
# straight to global memory.
Route = Literal["tma", "staged", "direct"]
# The bytes of a row that are written at a time.
CHUNK_BYTES = 128
# The stretches of K whose block scales a team keeps in shared memory.
TABLE_RUNS = 16
# The side of the squares in which a tile may arrive transposed. wgmma reads each either way round.
TURNED = 64


@dataclass(frozen=True)
class Tiling:
    """One block computes `block_m` x `block_n` results, from a ring of `stages` steps of `block_k`."""

    block_m: int
    block_n: int
    block_k: int
    stages: int
    # The warpgroups that multiply. They share a tile's rows, or with `ping_pong` take whole tiles in turn.
    # Under tcgen05 they only write the results.
    teams: int
    ping_pong: bool = False
    # Blocks along M share their loads of B, and blocks along N those of A. Under tcgen05, two blocks along M
    # are a pair, which shares each product.
    cluster_m: int = 1
    cluster_n: int = 1
    # The chunks of results that a team may have on their way out.
    store_buffers: int = 2
    # Whether a tile's results leave while the next tile is multiplied.
    defer: bool = False

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n

    @property
    def partners(self) -> int:
        """The blocks in one block's row or column of the cluster, itself included."""
        return self.cluster_m + self.cluster_n - 1

    @property
    def cluster_tile(self) -> tuple[int, int]:
        return self.block_m * self.cluster_m, self.block_n * self.cluster_n

    @property
    def square(self) -> int:
        """The side of the smallest square that clusters' tiles fill."""
        return math.lcm(*self.cluster_tile)

    def lower_tiles(self, squares: Any) -> Any:
        """The clusters' tiles in the squares on and below the diagonal, with this many squares a side."""
        return squares * (squares + 1) // 2 * (self.square**2 // math.prod(self.cluster_tile))

    @property
    def team_rows(self) -> int:
        return self.block_m if self.ping_pong else self.block_m // self.teams


@dataclass(frozen=True)
class GemmConfig:
    main_loop: MainLoop
    tiling: Tiling
    a: TensorForm
    b: TensorForm
    accumulator: DType
    epilogue: EpilogueConfig
    route: Route
    batch_axes: int
    # What M, N and K are known to be multiples of.
    multiples: tuple[int, int, int] = (1, 1, 1)
    # Whether K is cut into parts. The result then has a leading axis, with one sum for each part.
    split: bool = False
    pattern: Pattern = Pattern()  # noqa: RUF009
    # Whether the sums move to a float32 total after each `SCALE_BLOCK` of K, as block scales also need.
    promoted: bool = False
    block_scales: tuple[BlockScaleForm, ...] = ()
    # The input of the epilogue that comes by TMA, in ping-pong.
    exchanged: str | None = None
    # For A and B, the structure of a tensor of which only the stored half may be read.
    halves: tuple[Structure | None, Structure | None] = (None, None)
    # Whether A's tiles are filled up with rows that exist, in place of zeros.
    repeats_rows: bool = False


def table_pitch(lines: int, span: int) -> int:
    """The words that one stretch's block scales take in shared memory.

    The padding spreads them over the banks.
    """
    return lines // math.gcd(lines, span) + 2


def chunks(columns: int, dtype: DType) -> list[tuple[int, int]]:
    """The first column and the width of each piece that a tile's results are written in."""
    width = min(CHUNK_BYTES // dtype.itemsize, columns)
    return [(start, min(width, columns - start)) for start in range(0, columns, width)]


def staging_bytes(rows: int, columns: int, buffers: int, dtype: DType) -> int:
    """The shared memory that one team's results pass through. A narrower last chunk has its own."""
    widths = [width for _, width in chunks(columns, dtype)]
    whole = min(widths.count(widths[0]), buffers) * widths[0]
    return rows * dtype.itemsize * (whole + columns % widths[0])
