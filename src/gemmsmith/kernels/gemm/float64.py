"""The parts of the native float64 and complex128 product, which runs on the mma.sync main loop.

A complex tile is loaded as it lies. In registers each element of A becomes the pair (re, im) along K, and
each of B the square [[re, im], [-im, re]], so one real product gives the result's parts side by side.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.kernels.epilogue import Epilogue
from gemmsmith.kernels.gemm.load import Loader, Loaders, Side, loader_for
from gemmsmith.kernels.gemm.schedule import Indices, Sizes, Work
from gemmsmith.kernels.gemm.spec import Complex, GemmSpec, LoadFloat64, StoreComplex, Tiling
from gemmsmith.kernels.gemm.store import Accumulators, Writer, special_writer
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare

# The real K of one pair of fragments.
_DEPTH = 8


@loader_for.register(LoadFloat64)
class _Float64Loader(Loader):
    """cp.async moves single elements of this size, so no layout needs a copy."""

    def __init__(self, load: LoadFloat64, side: Side, spec: GemmSpec, sizes: Sizes) -> None:
        super().__init__(load, side, spec, sizes)
        self._spec, self._parts, self.dtype = load.tensor, 1 + load.dtype.is_complex, dtypes.float64

    def declare_given(self) -> None:
        spec = self._spec if self._parts == 1 else TensorSpec(dtypes.float64, -1, MAX_ALIGNMENT)
        self.tensor = declare(self.side, spec, self._widened(self._shape))

    def tile_shape(self, tiling: Tiling) -> tuple[int, ...]:
        return self._widened(super().tile_shape(tiling))

    def origin(self, work: Work, k: T.Scalar, number: int) -> Indices:
        return self._widened(super().origin(work, k, number))

    def _widened(self, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return *axes[:-1], axes[-1] * self._parts


@transform_for.register(Complex)
class _ComplexOperands(SharedOperands):
    def __init__(self, transform: Complex, spec: GemmSpec, loaders: Loaders) -> None:
        super().__init__(transform, spec, loaders)
        assert isinstance(spec.a, LoadFloat64) and isinstance(spec.b, LoadFloat64)
        self._conjugated = int(spec.a.tensor.conjugated), int(spec.b.tensor.conjugated)

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        tiling, (left, right) = self._spec.tiling, self._loaders
        for first in range(0, tiling.block_k, _DEPTH // 2):
            pairs = T.alloc_fragment((tiling.block_m, _DEPTH), T.float64)
            squares = T.alloc_fragment((2 * tiling.block_n, _DEPTH), T.float64)
            for i, term in T.Parallel(*pairs.shape):
                pairs[i, term] = _part(left, a, i, first + term // 2, term % 2)
            for j, term in T.Parallel(*squares.shape):
                a_part, b_part = term % 2, (j + term) % 2
                flips = a_part * b_part + a_part * self._conjugated[0] + b_part * self._conjugated[1]
                bits = T.reinterpret(_part(right, b, j // 2, first + term // 2, b_part), T.uint64)
                # A negation would take the float64 units, which the tensor cores need.
                squares[j, term] = T.reinterpret(bits ^ T.uint64(flips % 2) << 63, T.float64)
            yield Mma(MmaOperand(pairs, True), MmaOperand(squares, True))


def _part(loader: Loader, tile: SharedTile, outer: T.Scalar, k: T.Scalar, part: T.Scalar) -> Any:
    row, column = loader.ordered(outer, k)
    return tile.tile[row, 2 * column + part]


@special_writer.register(StoreComplex)
class _ComplexWriter(Writer):
    """Pairs the parts up in shared memory, a chunk at a time."""

    def __init__(self, store: StoreComplex, spec: GemmSpec, sizes: Sizes) -> None:
        self._spec, self.epilogue = spec, Epilogue(spec.epilogue, (*sizes.batch, sizes.m, sizes.n))

    def allocate(self, consumers: int, rows: int, buffers: int) -> None:
        self._chunks = self._spec.store.chunks(self._spec)
        self._parts = T.alloc_shared((rows, 2 * self._chunks[0][1]), T.float64)

    @T.macro
    def write(self, acc: Accumulators, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> None:
        parts, tiling = self._parts, self._spec.tiling
        for start, width in self._chunks:
            T.copy(acc(2 * start, 2 * width), parts)
            # In a loop, so that a long epilogue is not unrolled for every element of a thread.
            for place in T.serial(T.get_thread_binding(), tiling.block_m * width, T.get_thread_extent()):
                i, j = divmod(place, width)
                real, imaginary = parts[i, 2 * j], parts[i, 2 * j + 1]
                row, column = work.row + i, work.column + start + j
                self.epilogue.store((real, imaginary), (*work.destination, row, column))
                if self._spec.schedule.pattern.gram and column // tiling.square < row // tiling.square:
                    self.epilogue.store((real, -imaginary), (*work.destination, column, row))
