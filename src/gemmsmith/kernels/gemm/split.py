"""The transform that splits float32 tiles into bfloat16 slices inside the main loop.

A's slices stay in registers. B's, unless an earlier pass has made them, go to shared memory of the consumer's
own, so that consumers never wait for one another and one splits while the other multiplies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.gemm.load import Loaders, SliceLoader
from gemmsmith.kernels.gemm.schedule import Work
from gemmsmith.kernels.gemm.spec import WARPGROUP, GemmSpec, LoadUnsplit, Split
from gemmsmith.kernels.gemm.transform import Mma, MmaOperand, SharedOperands, SharedTile, transform_for
from gemmsmith.kernels.slices import ranges
from gemmsmith.kernels.slices.spec import LIFT

# Products of lifted elements below this overflow in no sum, so the guard need not hear of them.
_HARMLESS = 2.0**120
# With a smaller partner, the element's own slices would overflow first.
_LEAST_PARTNER = 2.0**-6


class _Operand:
    """A float32 tile in shared memory, and where its slices go."""

    def __init__(self, loader: SliceLoader, read: Callable[[T.Value, T.Value], Any], slices: Any) -> None:
        self.loader, self._read, self._slices = loader, read, slices
        self._shape = tuple(slices[0].shape)

    def split_quickly(self, largest: T.Buffer) -> None:
        """Lifts it, which is right unless it is large, and notes this thread's largest magnitude."""
        rest = self._fragment(lambda value: value * LIFT)
        for i, j in T.Parallel(*self._shape):
            largest[0] = T.max(largest[0], T.abs(rest[i, j]))
        self._split(rest, keeps_special=False)

    def split_by_range(self, shared: T.Buffer, threads: int) -> None:
        finite = self._fragment(ranges.finite_part)
        found = ranges.extremes((finite[index] for index in T.Parallel(*self._shape)), shared, threads)
        self.loader.range[0] = found.range
        self._split(self._fragment(lambda value: ranges.lifted(value, found.lift)), keeps_special=True)

    def _fragment(self, function: Callable[[T.Value], Any]) -> T.Buffer:
        fragment = T.alloc_fragment(self._shape, T.float32)
        for i, j in T.Parallel(*self._shape):
            fragment[i, j] = function(self._read(i, j))
        return fragment

    def _split(self, rest: T.Buffer, keeps_special: bool) -> None:
        """Each step has a loop of its own, so that neighbours are rounded by one instruction."""
        for target in self._slices:
            is_last, is_held = target is self._slices[-1], self.loader.side == "a"
            narrow = target if is_held else T.alloc_fragment(self._shape, target.dtype)
            for i, j in T.Parallel(*self._shape):
                value = rest[i, j]
                if is_last and keeps_special:
                    value = T.if_then_else(ranges.is_finite(given := self._read(i, j)), value, given)
                narrow[i, j] = value
            if not is_held:
                T.copy(narrow, target)
            for i, j in () if is_last else T.Parallel(*self._shape):
                rest[i, j] -= T.float32(narrow[i, j])


@transform_for.register(Split)
class _SplitOperands(SharedOperands):
    """Splits on the guess that no element is large, and again by the tiles' ranges if a thread objects."""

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
        self._extremes = T.alloc_shared((self._consumers, 2), T.int32)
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
        operands = [_Operand(self._a, lambda i, j: left.tile[self._a.ordered(i, j)], self._a_slices)]
        if self._splits_b:
            operands.insert(0, _Operand(self._b, lambda i, j: b[0].tile[i, j], b_slices))
        else:
            self._b.fetch_range(work, k)
        largest = T.alloc_local(1, T.float32)
        largest[0] = 0
        for operand in operands:
            operand.split_quickly(largest)
            operand.loader.range[0] = -ranges.LEAST
        partner = largest[0] if self._splits_b else T.max(T.abs(self._b.range[0]), _LEAST_PARTNER)
        if not largest[0] * partner < _HARMLESS:
            T.atomic_max(self._objection[consumer, 0], 1)
        self._meet()
        if self._objection[consumer, 0] != 0:
            for operand in operands:
                operand.split_by_range(self._extremes[consumer], self._threads)
            self._withdraw(consumer)
        return [*map(SharedTile, self._a_slices)], [*map(SharedTile, b_slices)] or b

    def mmas(
        self, a: SharedTile, b: SharedTile, work: Work, k: T.Scalar, rows: slice | None = None
    ) -> Iterator[Mma]:
        yield Mma(MmaOperand(a.tile, k_major=True), MmaOperand(b.tile, self._b.k_major))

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
