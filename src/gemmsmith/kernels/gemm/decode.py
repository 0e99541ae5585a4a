"""Quantised weights as the MMA's A operand: loaded as codes, and decoded in registers.

The arithmetic is in `codes.py`, and the order of 4-bit codes in `core/quantization.py`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.promotion import stored_as
from gemmsmith.core.quantization import UNIT_COLUMNS, UNIT_ROWS, UNIT_WORDS
from gemmsmith.kernels.gemm.codes import Decoder
from gemmsmith.kernels.gemm.load import Loader, Loaders, Side, loader_for
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, Decode, GemmSpec, GroupScales, Load, LoadCodes, Tiling
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.tensors import broadcast
from gemmsmith.language.vocabulary.products import warp_gemm

_WARP = 32


@loader_for.register(LoadCodes)
class _CodeLoader(Loader):
    """Loads 8-bit codes as any dense operand, and 4-bit ones as whole units."""

    companions: tuple[_ScaleLoader, ...]

    def __init__(self, load: LoadCodes, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._is_packed = bool(load.values)
        if self._is_packed:
            self._shape = (*self.batch, *T.dynamic("a_strips, a_units"), UNIT_WORDS)
        if load.scales is not None:
            self.companions = tuple(
                _ScaleLoader(name, dtype, load.scales, spec, sizes)
                for name, dtype in load.scales.arrays.items()
            )

    def tile_shape(self, tiling: Tiling) -> tuple[int, ...]:
        if not self._is_packed:
            return super().tile_shape(tiling)
        return tiling.block_m // UNIT_ROWS, tiling.block_k // UNIT_COLUMNS, UNIT_WORDS

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        if not self._is_packed:
            return super().origin(work, k, number)
        return *broadcast(work.batch, self.batch), work.row // UNIT_ROWS, k // UNIT_COLUMNS, 0


class _ScaleLoader(Loader):
    """Loads the scales or the zero points of a tile of codes, from `a_scales` or `a_zeros`."""

    def __init__(self, name: str, dtype: DType, scales: GroupScales, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(Load(stored_as(dtype), k_major=False), "a", spec, sizes)
        self._name, self._scales, self._shape = name, scales, (*self.batch, *T.dynamic("a_groups, a_lines"))

    def declare_given(self) -> None:
        self.tensor = self._declare(f"a_{self._name}", self._shape)

    def tile_shape(self, tiling: Tiling) -> tuple[int, ...]:
        return self._scales.tile_shape(self.dtype, tiling.block_m, tiling.block_k)

    def allocate(self, tiling: Tiling, *stages: int) -> T.Buffer:
        self._buffer = super().allocate(tiling, *stages)
        return self._buffer

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        group = k // self._scales.group if self._scales.group else 0
        return *broadcast(work.batch, self.batch), group, self._first_line(work)

    def entry(self, stage: T.Scalar | None, work: Work, group: int, row: T.Scalar) -> Any:
        """That of one group and row of a tile."""
        span = self._scales.group_rows
        line = row if span == 1 else (work.row + row) // span - self._first_line(work)
        return SharedTile(self._buffer, stage).tile[group, line]

    def _first_line(self, work: Work) -> T.Scalar:
        """Loads start on multiples of 16 bytes."""
        unit = MAX_ALIGNMENT // self.dtype.itemsize
        return work.row // (self._scales.group_rows * unit) * unit


@transform_for.register(Decode)
class _DecodedA(SharedOperands):
    """Decodes A's tile into fragments of B's type, which the MMA takes from registers.

    A wgmma reads its registers until it ends. So two fragments take turns, and each is filled while the other
    is in flight.
    """

    def __init__(self, transform: Decode, spec: GemmSpec, loaders: Loaders) -> None:
        assert isinstance(spec.a, LoadCodes)
        assert isinstance(loaders.a, _CodeLoader)
        super().__init__(transform, spec, loaders)
        self._load, self._codes, self._depth = spec.a, loaders.a, transform.depth(spec)
        self.is_wgmma, self._scales_sums = transform.is_wgmma(spec), transform.scales_sums(spec)

    def allocate(self, rows: int) -> None:
        spec, load = self._spec, self._load
        self._rows, count = rows, 1 + self.is_wgmma
        self._fragments = [T.alloc_fragment((rows, self._depth), spec.b.dtype) for _ in range(count)]
        consumers = spec.epilogue_tiles[0]
        self._warps = WARPGROUP * spec.tiling.num_consumers // consumers // _WARP
        self._decoder = Decoder(load.values or load.dtype, spec.b.dtype, load.scales, self._scales_sums)
        self._decoder.allocate(consumers, T.get_thread_binding() // (self._warps * _WARP))

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        first_row, depth, block_k = 0 if rows is None else rows.start, self._depth, self._spec.tiling.block_k
        group = min((self._load.scales and self._load.scales.group) or block_k, block_k)
        words = self._words(a.tile, first_row) if self._load.values else None
        factors = [self._factors(a, work, first_row, number) for number in range(block_k // group)]
        for number, start in enumerate(range(0, block_k, depth)):
            fragment = self._fragments[number % len(self._fragments)]
            if number and self.is_wgmma:
                # The main loop's own wait has freed the first fragment.
                T.wait_wgmma(1)
            for left in range(0, depth, group):
                for i, j in T.Parallel(self._rows, min(group, depth)):
                    column = start + left + j
                    own = [factor[i] for factor in factors[(start + left) // group]]
                    if words is None:
                        word = T.pack(*(a.tile[first_row + i, column // 4 * 4 + byte] for byte in range(4)))
                        fragment[i, left + j] = self._decoder.from_bytes(word, column % 4, own)
                    else:
                        word, nibble = self._code(words, i, column)
                        fragment[i, left + j] = self._decoder.from_nibbles(word, nibble, column % 2, own)
            for right in self._in_place(self._loaders.b, b, work, k):
                terms = right.terms(slice(start, start + depth))
                scales = factors[start // group][0] if self._scales_sums else None
                yield Mma(MmaOperand(fragment, k_major=True), terms, number == 0, scales)

    @T.macro
    def multiply(self, mma: Mma, acc: T.Buffer, clear: T.Value | bool = False) -> None:
        if self.is_wgmma:
            super().multiply(mma, acc, clear)
        elif mma.scales is None:
            warp_gemm(mma.a.tile, mma.b.tile, acc, transpose_B=mma.b.k_major, clear_accum=clear)
        else:
            sums = T.alloc_fragment(acc.shape, acc.dtype)
            warp_gemm(mma.a.tile, mma.b.tile, sums, transpose_B=mma.b.k_major, clear_accum=True)
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] = T.fma(sums[i, j], mma.scales[i], T.if_then_else(clear, 0, acc[i, j]))

    def _words(self, tile: T.Buffer, first_row: T.Scalar) -> T.Buffer:
        """This thread's 4-bit codes, by unit, strip, warp and word. Each unit is one 16-byte load."""
        strips = self._rows // UNIT_ROWS // self._warps
        words = T.alloc_fragment((tile.shape[1], strips, self._warps, UNIT_WORDS), dtypes.uint32)
        for unit, own, warp, word in T.Parallel(*words.shape):
            strip = own * self._warps + warp if self.is_wgmma else warp * strips + own
            words[unit, own, warp, word] = tile[first_row // UNIT_ROWS + strip, unit, word]
        return words

    def _code(self, words: T.Buffer, row: T.Value, column: T.Value) -> tuple[Any, T.Value]:
        """An element's word, and its nibble within that half of the word."""
        strip, strips = row // UNIT_ROWS, words.shape[1]
        own, warp = divmod(strip, self._warps) if self.is_wgmma else divmod(strip, strips)[::-1]
        place = 16 * (row % 8) + 4 * (column % 8 // 2) + column % UNIT_COLUMNS // 16
        return words[column // UNIT_COLUMNS, own, warp, place], row % 16 // 8 + 2 * (column % 16 // 8)

    def _factors(self, a: SharedTile, work: Work, first_row: T.Scalar, group: int) -> list[T.Buffer]:
        """What the decoder makes of each row's scale and zero point, for one group of the tile."""
        fragments = [T.alloc_fragment(self._rows, dtype) for dtype in self._decoder.factor_types]
        for i in T.Parallel(self._rows) if fragments else ():
            stored = [each.entry(a.stage, work, group, first_row + i) for each in self._codes.companions]
            for fragment, factor in zip(fragments, self._decoder.factors(*stored), strict=True):
                fragment[i] = factor
        return fragments
