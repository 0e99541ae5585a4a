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
from gemmsmith.kernels.gemm.spec import Fragments, GemmSpec, LoadFloat64, StoreComplex, Tiling
from gemmsmith.kernels.gemm.store import Accumulators, Writer, special_writer
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.spec import TensorSpec
from gemmsmith.kernels.tensors import declare

# The real K of one pair of fragments.
_DEPTH = 4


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


@transform_for.register(Fragments)
class _Fragments(SharedOperands):
    """Reads each step's operands into registers while the step before it is multiplied.

    A K tile's last step is thus multiplied in the next one, where it covers the wait at the barrier.
    """

    def __init__(self, transform: Fragments, spec: GemmSpec, loaders: Loaders) -> None:
        super().__init__(transform, spec, loaders)
        assert isinstance(spec.a, LoadFloat64) and isinstance(spec.b, LoadFloat64)
        self._conjugated = int(spec.a.tensor.conjugated), int(spec.b.tensor.conjugated)
        self._parts = 1 + spec.a.dtype.is_complex

    def allocate(self, rows: int) -> None:
        sides = list(zip(self._loaders, (rows, self._parts * self._spec.tiling.block_n), strict=True))

        def fragment(loader: Loader, extent: int) -> MmaOperand:
            return MmaOperand(T.alloc_fragment(loader.ordered(extent, _DEPTH), T.float64), loader.k_major)

        self._steps = [Mma(fragment(*sides[0]), fragment(*sides[1])) for _ in range(2)]
        self._empty()

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        """Their number is even."""
        left, right = self._loaders
        for number, first in enumerate(range(0, self._spec.tiling.block_k, _DEPTH // self._parts)):
            step = self._steps[number % 2]
            for y, x in T.Parallel(*step.a.tile.shape):
                i, term = left.ordered(y, x)
                step.a.tile[y, x] = self._part(left, a, i, first, term, term)
            for y, x in T.Parallel(*step.b.tile.shape):
                j, term = right.ordered(y, x)
                value = self._part(right, b, j // self._parts, first, term, j + term)
                step.b.tile[y, x] = value if self._parts == 1 else self._signed(value, term, j + term)
            yield self._steps[1 - number % 2]

    def held_back(self) -> Iterator[Mma]:
        yield self._steps[1]
        self._empty()

    def _empty(self) -> None:
        T.clear(self._steps[1].a.tile)
        T.clear(self._steps[1].b.tile)

    def _part(
        self, loader: Loader, tile: SharedTile, outer: T.Scalar, first: int, term: T.Scalar, part: T.Scalar
    ) -> Any:
        row, column = loader.ordered(outer, first + term // self._parts)
        return tile.tile[row, self._parts * column + part % self._parts]

    def _signed(self, value: T.Value, a_part: T.Scalar, b_part: T.Scalar) -> T.Value:
        """A negation would take the float64 units, which the tensor cores need."""
        flips = a_part * b_part + a_part * self._conjugated[0] + b_part * self._conjugated[1]
        return T.reinterpret(T.reinterpret(value, T.uint64) ^ T.uint64(flips % 2) << 63, T.float64)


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
