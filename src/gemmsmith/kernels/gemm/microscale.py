"""MXFP8 operands on Blackwell, whose MMA applies a power of two to each 32 elements of a row.

A first pass gathers the scales into words, in the order that tensor memory takes. They then travel through
the pipeline with their codes.
"""

from __future__ import annotations

from collections.abc import Sequence

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.copy import ELEMENTS_PER_THREAD, each_element
from gemmsmith.kernels.gemm.load import Loader, Side, loader_for
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.gemm.spec import GemmSpec, Load, LoadMicroscaled, Microscale, Tiling, scale_words
from gemmsmith.kernels.gemm.transform import Mma, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import batch_sizes, broadcast, declare

_GROUP, _LANES, _ONE = 32, 32, 127


def words(lines: int, batch_axes: int) -> T.PrimFunc:
    """Gives `words` a row for each four groups of `scales`, with the words of each tile of `lines` together.

    Past either edge the scales are one, since NaN would spoil a product with the zeros there.
    """
    width = scale_words(lines)

    @T.prim_func
    def words() -> None:
        batch, (groups, scaled, steps, places) = batch_sizes("batch", batch_axes), T.dynamic("g, n, s, p")
        scales = declare("scales", TensorSpec(dtypes.uint8, -1, MAX_ALIGNMENT), (*batch, groups, scaled))
        out = declare("words", TensorSpec(dtypes.uint32, -1, MAX_ALIGNMENT), (*batch, steps, places))
        for *index, step, place in each_element(out.shape, ELEMENTS_PER_THREAD):
            # A lane reads four neighbouring words, which are those of lines 32 apart.
            line = place // width * lines + place % width // 128 * 128 + place % 4 * _LANES + place % 128 // 4
            own = (4 * step + number for number in range(4))
            parts = (scales[*index, at, line] if at < groups and line < scaled else _ONE for at in own)
            out[*index, step, place] = T.pack(*map(T.uint8, parts))

    return words


class _WordLoader(Loader):
    """Loads the scales of a tile, from `a_words` or `b_words`."""

    def __init__(self, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(Load(dtypes.uint32, k_major=False), side, spec, sizes)
        self._lines = spec.tiling.block_m if side == "a" else spec.tiling.block_n
        self._shape = (*self.batch, *T.dynamic(f"{side}_steps, {side}_places"))

    def declare_given(self) -> None:
        self.tensor = self._declare(f"{self.side}_words", self._shape)

    def tile_shape(self, tiling: Tiling) -> tuple[int, ...]:
        return 1, scale_words(self._lines)

    def allocate(self, tiling: Tiling, *stages: int) -> T.Buffer:
        self.stages = super().allocate(tiling, *stages)
        return self.stages

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        place = self.outer(work) // self._lines * scale_words(self._lines)
        return *broadcast(work.batch, self.batch), k // (4 * _GROUP), place


@loader_for.register(LoadMicroscaled)
def _codes_loader(load: LoadMicroscaled, side: Side, spec: GemmSpec, sizes: Sizes) -> Loader:
    loader = Loader(load, side, spec, sizes)
    loader.companions = (_WordLoader(side, spec, sizes),)
    return loader


@transform_for.register(Microscale)
class _ScaledOperands(SharedOperands):
    """One set of columns serves every step, since copies to them and MMAs run in order."""

    def allocate(self, rows: int) -> None:
        left, right = (scale_words(lines) // _LANES for lines in (rows, self._spec.tiling.block_n))
        columns = T.alloc_tmem((rows, left + right), T.uint32)
        self._held, self._is_paired = (
            (columns[:, :left], columns[:, left:]),
            self._spec.tiling.cluster_size == 2,
        )

    def slices(
        self, a: Sequence[SharedTile], b: Sequence[SharedTile], work: Work, k: T.Scalar, rows: slice | None
    ) -> tuple[Sequence[SharedTile], Sequence[SharedTile]]:
        for loader, held in zip(self._loaders, self._held, strict=True):
            (source,) = loader.companions
            assert isinstance(source, _WordLoader)
            T.tcgen05_cp_warpx4(SharedTile(source.stages, a[0].stage).tile, held, use_2cta=self._is_paired)
        return a, b

    def multiply(self, mma: Mma, acc: T.Buffer, clear: T.Value | bool = False) -> None:
        T.tcgen05_gemm_blockscaled(
            *(mma.a.tile, mma.b.tile, acc, *self._held),
            transpose_B=True,
            clear_accum=clear,
            k_start=0,
            sf_a_granularity_k=_GROUP,
            sf_b_granularity_k=_GROUP,
            use_2cta=self._is_paired,
        )
