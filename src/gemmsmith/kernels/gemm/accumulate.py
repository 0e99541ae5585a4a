"""Promotions: move the tensor cores' sums, which truncate, into a float32 total that rounds to nearest.

Each kind of `Accumulate` has one promotion, which registers itself with `promotion_for`. The interval of 128
and the block scales are those of the DeepSeek-V3 report (2024), section 3.3.2.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.gemm.load import Loaders
from gemmsmith.kernels.gemm.schedule import Sizes, Work
from gemmsmith.kernels.gemm.spec import TABLE_RUNS, Accumulate, GemmSpec, Promote, Tiling, table_pitch
from gemmsmith.kernels.scales import BlockScales


class Run(NamedTuple):
    """Consecutive K tiles of a tile, as seen by the consumer whose rows start `first_row` into it."""

    work: Work
    consumer: T.Scalar
    first_row: T.Scalar
    # Counted from the start of K, as `Work.first_k_tile` is.
    first_k_tile: T.Scalar
    k_tiles: T.Scalar


class Promotion:
    """Adds the tensor cores' sums to the total every `period` K tiles, after which they start from zero.

    Product `i` of the spec goes to partial sum `chains[i]`. A subclass may scale, fetch and check. All but
    `allocate` are run by one consumer at a time, and `total` and the partial sums are fragments of one shape.
    The total is float32, whatever the main loop's accumulator is.
    """

    def __init__(self, period: int, chains: Sequence[int] = (0,)) -> None:
        self.period, self.chains = period, tuple(chains)

    @property
    def partial_count(self) -> int:
        return max(self.chains) + 1

    @T.macro
    def runs(self, work: Work, consumer: T.Scalar, first_row: T.Scalar) -> Iterator[Run]:
        """A run-time loop. Only the last run may be short."""
        for done in T.serial(0, work.k_tiles, self.period):
            k_tiles = 1 if self.period == 1 else T.min(self.period, work.k_tiles - done)
            yield Run(work, consumer, first_row, work.first_k_tile + done, k_tiles)

    def allocate(self, consumers: int, rows: int, columns: int) -> None:
        """Called once inside the kernel, with the size of each consumer's tile."""

    def start(self, total: T.Buffer) -> None:
        """Called before a tile's first run."""
        T.clear(total)

    def fetch(self, run: Run) -> Any:
        """Reads what `add` needs, such as scales, while the run is still being multiplied."""

    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: Any) -> None:
        """The partial sums may be overwritten."""
        for i, j in T.Parallel(*total.shape):
            total[i, j] += sum((partial[i, j] for partial in partials[1:]), partials[0][i, j])

    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        """Called before the total is written, with all of the K tiles as one run."""


@functools.singledispatch
def promotion_for(accumulate: Accumulate, spec: GemmSpec, sizes: Sizes, loaders: Loaders) -> Promotion | None:
    """None leaves the whole sum to the tensor cores."""
    return None


@promotion_for.register(Promote)
def _promote(promote: Promote, spec: GemmSpec, sizes: Sizes, loaders: Loaders) -> Promotion:
    if promote.scales:
        return _ScalingPromotion(BlockScales(promote.scales, sizes.batch, dtypes.float32), spec.tiling)
    return Promotion(SCALE_BLOCK // spec.tiling.block_k)


class _Table:
    """One side's scales for `TABLE_RUNS` runs, in shared memory, with an entry for every `width` lines.

    Read from global memory at each run, they would cost as many instructions as adding the sums does, and
    arrive later than those.
    """

    def __init__(self, scales: BlockScales, number: int, consumers: int, lines: int, span: int) -> None:
        self._read, self.width = functools.partial(scales.read, number), math.gcd(lines, span)
        # Neighbouring threads take neighbours in global memory.
        self._order, self._pitch = -1 if scales.specs[number].k_major else 1, table_pitch(lines, span)
        self._ahead = T.alloc_fragment((TABLE_RUNS, lines // self.width)[:: self._order], T.float32)
        # Flat, so that it is not swizzled.
        self._entries = T.alloc_shared(consumers * TABLE_RUNS * self._pitch, T.float32)

    def load(self, run: Run, first: T.Scalar, k: T.Scalar) -> None:
        for i, j in T.Parallel(*self._ahead.shape):
            place, entry = (i, j)[:: self._order]
            self._ahead[i, j] = self._read(
                run.work.batch, first + entry * self.width, k + place * SCALE_BLOCK
            )

    def publish(self, run: Run) -> None:
        for i, j in T.Parallel(*self._ahead.shape):
            self._entries[self._index(run, *(i, j)[:: self._order])] = self._ahead[i, j]

    def entry(self, run: Run, place: T.Scalar, line: T.Scalar) -> Any:
        return self._entries[self._index(run, place, line // self.width)]

    def _index(self, run: Run, place: T.Scalar, entry: T.Scalar) -> T.Scalar:
        return (run.consumer * TABLE_RUNS + place) * self._pitch + entry


class _Fetched(NamedTuple):
    """The scales of one run."""

    # Where the tables hold them.
    place: T.Scalar
    rows: T.Buffer | None
    # One for each strip of columns that shares a scale. Empty if B has none, or one for each column.
    strips: list[T.Value]


class _ScalingPromotion(Promotion):
    """Applies block scales: each run is one block of K that shares them."""

    def __init__(self, scales: BlockScales, tiling: Tiling) -> None:
        super().__init__(SCALE_BLOCK // tiling.block_k)
        self._scales, self._tiling = scales, tiling

    def allocate(self, consumers: int, rows: int, columns: int) -> None:
        self._shape, self._tables = (rows, columns), {}
        for number, spec in enumerate(self._scales.specs):
            lines, span = (rows, 1) if spec.side == "a" else (columns, spec.span)
            self._tables[spec.side] = _Table(self._scales, number, consumers, lines, span)
        strips = self._tables.get("b")
        self._strip = strips.width if strips is not None and strips.width > 1 else columns

    @T.macro
    def fetch(self, run: Run) -> _Fetched:
        place = T.max(run.first_k_tile - run.work.first_k_tile, 0) // self.period % TABLE_RUNS
        if place == 0:
            self._refill(run)
        return _Fetched(place, self._row_scales(run, place), self._strip_scales(run, place))

    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: _Fetched) -> None:
        place, rows, strips = fetched
        for number, start in enumerate(range(0, self._shape[1], self._strip)):
            for i, j in T.Parallel(self._shape[0], self._strip):
                factors = [*([] if rows is None else [rows[i]]), *strips[number : number + 1]]
                if "b" in self._tables and not strips:
                    factors.append(self._tables["b"].entry(run, place, j))
                scale = functools.reduce(operator.mul, factors)
                total[i, start + j] = T.fma(T.float32(partials[0][i, start + j]), scale, total[i, start + j])

    @T.macro
    def _refill(self, run: Run) -> None:
        k = run.first_k_tile * self._tiling.block_k
        if run.first_k_tile == run.work.first_k_tile:
            self._load(run, k)
        for table in self._tables.values():
            table.publish(run)
        # Left to the compiler, the barrier would come before the reads, and so in every run.
        T.sync_threads()
        self._load(run, k + TABLE_RUNS * SCALE_BLOCK)

    def _load(self, run: Run, k: T.Scalar) -> None:
        for side, table in self._tables.items():
            table.load(run, run.work.row + run.first_row if side == "a" else run.work.column, k)

    def _row_scales(self, run: Run, place: T.Scalar) -> T.Buffer | None:
        if "a" not in self._tables:
            return None
        rows = T.alloc_fragment(self._shape[:1], T.float32)
        for i in T.Parallel(*rows.shape):
            rows[i] = self._tables["a"].entry(run, place, i)
        return rows

    def _strip_scales(self, run: Run, place: T.Scalar) -> list[T.Value]:
        table = self._tables.get("b")
        if table is None or table.width == 1:
            return []
        starts = range(0, self._shape[1], table.width)
        return [table.entry(run, place, start).named("scale") for start in starts]
