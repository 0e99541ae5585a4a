"""The transform that splits float32 tiles into bfloat16 slices inside the main loop.

A's slices stay in registers. B's, unless an earlier pass has made them, go to shared memory of the consumer's
own, so that consumers never wait for one another and one splits while the other multiplies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loaders, SliceLoader
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec, LoadUnsplit, Split
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.slices import ranges
from gemmsmith.kernels.slices.spec import LIFT

# Lifted elements whose product is below this overflow in no sum, so the guard need not hear of them.
_HARMLESS = 2.0**120
# With a smaller partner, the element's own slices would overflow first.
_LEAST_PARTNER = 2.0**-6


class _Tile:
    """A float32 tile, read from shared memory into registers, and where its slices go."""

    def __init__(self, loader: SliceLoader, read: Callable[[T.Value, T.Value], Any], slices: Any) -> None:
        self._loader, self._read, self._slices, self._shape = loader, read, slices, tuple(slices[0].shape)
        self._values, self._has_special = T.alloc_fragment(self._shape, T.float32), T.alloc_local(1, "bool")
        for i, j in T.Parallel(*self._shape):
            self._values[i, j] = read(i, j)
        # The guess: lifted, and harmless.
        loader.range[0], self._has_special[0] = -ranges.LEAST, False

    def values(self) -> Iterator[T.Value]:
        return (self._values[index] for index in T.Parallel(*self._shape))

    def measure(self, shared: T.Buffer, threads: int) -> None:
        self._loader.range[0], self._has_special[0] = ranges.measure(self.values, shared, threads)

    @T.macro
    def split(self) -> None:
        if self._has_special[0]:
            self._split(has_special=True)
        else:
            self._split(has_special=False)

    def _split(self, has_special: bool) -> None:
        """Each step has a loop of its own, so that neighbours are rounded by one instruction."""
        rest, block_range = T.alloc_fragment(self._shape, T.float32), self._loader.range[0].named("range")
        for i, j in T.Parallel(*self._shape):
            rest[i, j] = ranges.lifted(self._values[i, j], block_range, has_special)
        for target in self._slices:
            is_last, is_held = target is self._slices[-1], self._loader.side == "a"
            narrow = target if is_held else T.alloc_fragment(self._shape, target.dtype)
            for i, j in T.Parallel(*self._shape):
                is_plain = not (is_last and has_special)
                narrow[i, j] = rest[i, j] if is_plain else ranges.last_slice(self._read(i, j), rest[i, j])
            if not is_held:
                T.copy(narrow, target)
            for i, j in () if is_last else T.Parallel(*self._shape):
                rest[i, j] -= T.float32(narrow[i, j])


@transform_for.register(Split)
class _SplitOperands(SharedOperands):
    """Lifts the tiles, unless a thread objects that it holds a large element. Then their ranges are measured.

    A is split while the threads vote, and again if need be.
    """

    def __init__(self, transform: Split, spec: GemmSpec, loaders: Loaders) -> None:
        super().__init__(transform, spec, loaders)
        a, b = loaders
        assert isinstance(a, SliceLoader) and isinstance(b, SliceLoader)
        self._a, self._b, self._splits_b = a, b, isinstance(spec.b, LoadUnsplit)
        self._consumers = spec.epilogue_tiles[0]
        self._threads = WARPGROUP * spec.tiling.num_consumers // self._consumers

    @T.macro
    def allocate(self, rows: int) -> None:
        tiling, scheme = self._spec.tiling, self._a.scheme
        pieces = list(range(scheme.pieces))
        self._a_slices = [T.alloc_fragment((rows, tiling.block_k), scheme.dtype) for _ in pieces]
        self._b_slices = [
            T.alloc_shared((self._consumers, *self._b.tile_shape(tiling)), scheme.dtype)
            for _ in pieces * self._splits_b
        ]
        self._extremes = T.alloc_shared((self._consumers, 2), T.uint32)
        self._objection = T.alloc_shared((self._consumers, 1), T.int32)
        self._withdraw(T.get_thread_binding() // self._threads)

    @T.macro
    def slices(
        self, a: Sequence[SharedTile], b: Sequence[SharedTile], work: Work, k: T.Scalar, rows: slice | None
    ) -> tuple[Sequence[SharedTile], Sequence[SharedTile]]:
        left = MmaOperand(a[0].tile, self._a.k_major)
        left, consumer = (
            (left, 0) if rows is None else (left.lines(rows), rows.start // self._a_slices[0].shape[0])
        )
        b_slices = [each[consumer] for each in self._b_slices]
        read_a = functools.partial(
            _Tile, self._a, lambda i, j: left.tile[self._a.ordered(i, j)], self._a_slices
        )
        guess, others = read_a(), [_Tile(self._b, lambda i, j: b[0].tile[i, j], b_slices)] if b_slices else []
        if not others:
            self._b.fetch_range(work, k)
        self._vote([guess, *others], consumer)
        guess.split()
        T.sync_threads()
        if self._objection[consumer, 0] != 0:
            again = read_a()
            for tile in (again, *others):
                tile.measure(self._extremes[consumer], self._threads)
            again.split()
            self._withdraw(consumer)
        for tile in others:
            tile.split()
        return [*map(SharedTile, self._a_slices)], [*map(SharedTile, b_slices)] or b

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        yield Mma(MmaOperand(a.tile, k_major=True), MmaOperand(b.tile, self._b.k_major))

    @T.macro
    def _vote(self, tiles: Sequence[_Tile], consumer: T.Scalar) -> None:
        """NaN needs no care, since it fills every slice."""
        largest = T.alloc_var(T.float32)
        for tile in tiles:
            for value in tile.values():
                largest = T.max(largest, T.abs(value))
        reach = largest * LIFT
        partner = reach if self._splits_b else T.max(T.abs(self._b.range[0]), _LEAST_PARTNER)
        if not reach * partner < _HARMLESS:
            T.atomic_max(self._objection[consumer, 0], 1)

    @T.macro
    def _withdraw(self, consumer: T.Scalar) -> None:
        if T.shuffle_elect(self._threads):
            self._objection[consumer, 0] = 0
        T.sync_threads()
