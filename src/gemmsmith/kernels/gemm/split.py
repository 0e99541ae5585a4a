"""The transform that splits float32 tiles into bfloat16 slices inside the main loop.

A's slices stay in registers. B's, unless an earlier pass has made them, go to shared memory of the consumer's
own, so that consumers never wait for one another and one splits while the other multiplies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loaders, RangeTable, SliceLoader
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec, LoadUnsplit, Split
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.slices import ranges
from gemmsmith.kernels.slices.spec import LIFT

# Elements whose product is below this overflow in no sum even if both are lifted, so the guard need not hear
# of them. Nor may either reach the second number, where its own slices would overflow.
_HARMLESS, _LIFTABLE = 2.0**120 / LIFT**2, 2.0**126 / LIFT


class _Tile:
    """A float32 tile in shared memory, and where its slices go."""

    def __init__(self, loader: SliceLoader, read: Callable[[T.Value, T.Value], Any], slices: Any) -> None:
        self._loader, self._read, self._slices, self._shape = loader, read, slices, tuple(slices[0].shape)

    @T.macro
    def split_lifted(self) -> Any:
        """Gives this thread's largest magnitude. NaN needs no care, since it fills every slice."""
        values, largest = self._loaded(), T.alloc_var(T.float32)
        for value in _all(values):
            largest = T.max(largest, T.abs(value))
        self._loader.range[0] = -ranges.LEAST
        self._split(values, has_special=False)
        return T.float32(largest)

    @T.macro
    def split_measured(self, shared: T.Buffer, threads: int) -> None:
        values = self._loaded()
        self._loader.range[0], has_special = ranges.measure(lambda: _all(values), shared, threads)
        if has_special:
            self._split(values, has_special=True)
        else:
            self._split(values, has_special=False)

    def _loaded(self) -> T.Buffer:
        values = T.alloc_fragment(self._shape, T.float32)
        for i, j in T.Parallel(*self._shape):
            values[i, j] = self._read(i, j)
        return values

    def _split(self, rest: T.Buffer, has_special: bool) -> None:
        """Each step has a loop of its own, so that neighbours are rounded by one instruction."""
        block_range = self._loader.range[0].named("range")
        for i, j in T.Parallel(*self._shape):
            rest[i, j] = ranges.lifted(rest[i, j], block_range, has_special)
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


def _all(fragment: T.Buffer) -> Iterator[T.Value]:
    return (fragment[index] for index in T.Parallel(*fragment.shape))


def _magnitude(block_range: T.Value) -> Any:
    """A block's largest, as it was before any lift."""
    return T.abs(block_range) * ranges.lowering(block_range)


@transform_for.register(Split)
class _SplitOperands(SharedOperands):
    """Splits on the guess that the tiles may be lifted, and again by their ranges if a thread objects.

    A thread objects if it holds more than its operand's share of a harmless product. The shares follow the
    last tiles that were measured, so one operand may be large throughout.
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
        self._table = None if self._splits_b else RangeTable([self._b], self._consumers, tiling.block_k)
        self._a_limit = T.alloc_local(1, T.float32)
        self._a_limit[0] = _HARMLESS**0.5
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
        tiles = [_Tile(self._a, lambda i, j: left.tile[self._a.ordered(i, j)], self._a_slices)]
        if self._table is None:
            tiles.insert(0, _Tile(self._b, lambda i, j: b[0].tile[i, j], b_slices))
        else:
            self._table.fetch(work, k, consumer)
        if not self._is_harmless(*(tile.split_lifted() for tile in tiles)):
            T.atomic_max(self._objection[consumer, 0], 1)
        self._meet()
        if self._objection[consumer, 0] != 0:
            for tile in tiles:
                tile.split_measured(self._extremes[consumer], self._threads)
            self._rebalance()
            self._withdraw(consumer)
        return [*map(SharedTile, self._a_slices)], [*map(SharedTile, b_slices)] or b

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        yield Mma(MmaOperand(a.tile, k_major=True), MmaOperand(b.tile, self._b.k_major))

    def _is_harmless(self, *largest: T.Value) -> Any:
        """From this thread's largest magnitudes: of B if it splits that, and of A."""
        if self._splits_b:
            return (largest[1] < self._a_limit[0]) & (largest[0] * self._a_limit[0] < _HARMLESS)
        return (largest[0] < _LIFTABLE) & (largest[0] * T.abs(self._b.range[0]) < _HARMLESS * LIFT)

    def _rebalance(self) -> None:
        if self._splits_b:
            a, b = (_magnitude(loader.range[0]) for loader in (self._a, self._b))
            limit = a * T.rsqrt(a) * T.rsqrt(b) * _HARMLESS**0.5
            self._a_limit[0] = T.clamp(limit, _HARMLESS / _LIFTABLE, _LIFTABLE)

    @T.macro
    def _withdraw(self, consumer: T.Scalar) -> None:
        if T.shuffle_elect(self._threads):
            self._objection[consumer, 0] = 0
        self._meet()

    def _meet(self) -> None:
        """With the fence, one barrier serves both the vote and the tensor cores' reads of B's slices."""
        if self._splits_b and self._spec.main_loop == "wgmma":
            T.fence_proxy_async()
        T.sync_threads()
