"""The promotion that applies block scales: each run is one stretch of K that shares them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.kernels.block_scales import BlockScales
from gemmsmith.kernels.gemm.config import TABLE_RUNS, Tiling, table_pitch
from gemmsmith.kernels.gemm.promotion import Promotion, Run


class _Table:
    """One side's scales for `TABLE_RUNS` runs, in shared memory, with an entry for every `width` lines.

    Read from global memory at each run, they would cost as many instructions as adding the sums does, and
    arrive later than those.
    """

    def __init__(self, scales: BlockScales, number: int, teams: int, lines: int, span: int) -> None:
        self._read, self.width = functools.partial(scales.read, number), math.gcd(lines, span)
        # Neighbouring threads take neighbours in global memory.
        self._order, self._pitch = -1 if scales.forms[number].k_major else 1, table_pitch(lines, span)
        self._ahead = T.alloc_fragment((TABLE_RUNS, lines // self.width)[:: self._order], T.float32)
        # Flat, so that it is not swizzled.
        self._entries = T.alloc_shared(teams * TABLE_RUNS * self._pitch, T.float32)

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
        return (run.team * TABLE_RUNS + place) * self._pitch + entry


class _Fetched(NamedTuple):
    """The scales of one run."""

    # Where the tables hold them.
    place: T.Scalar
    rows: T.Buffer | None
    # One for each strip of columns that shares a scale. Empty if B has none, or one for each column.
    strips: list[T.Value]


class ScalingPromotion(Promotion):
    def __init__(self, scales: BlockScales, tiling: Tiling) -> None:
        super().__init__(SCALE_BLOCK // tiling.block_k)
        self._scales, self._tiling = scales, tiling

    def allocate(self, teams: int, rows: int, columns: int) -> None:
        self._shape, self._tables = (rows, columns), {}
        for number, form in enumerate(self._scales.forms):
            lines, span = (rows, 1) if form.side == "a" else (columns, form.span)
            self._tables[form.side] = _Table(self._scales, number, teams, lines, span)
        strips = self._tables.get("b")
        self._strip = strips.width if strips is not None and strips.width > 1 else columns

    @T.macro
    def fetch(self, run: Run) -> _Fetched:
        place = T.max(run.first_step - run.work.first_step, 0) // self.period % TABLE_RUNS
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
        k = run.first_step * self._tiling.block_k
        if run.first_step == run.work.first_step:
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
