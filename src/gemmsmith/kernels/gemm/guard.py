"""Guards: the promotions that add up products of slices, and sum natively whatever slices cannot hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.gemm.accumulate import Promotion, Run, promotion_for
from gemmsmith.kernels.gemm.load import Loaders, RangeTable, SliceLoader
from gemmsmith.kernels.gemm.schedule import Sizes, Work
from gemmsmith.kernels.gemm.spec import GemmSpec, Guard, Split
from gemmsmith.kernels.slices.ranges import is_finite, lowering
from gemmsmith.kernels.slices.spec import BLOCK, LIFT, NATIVE_DEPTH, SECOND_LIFT
from gemmsmith.kernels.slices.split import Source, declare_scales
from gemmsmith.kernels.tensors import clamped

# The K tiles that the native sum of a whole tile takes between two additions to its total.
_NATIVE_K_TILES = 2
# Sums below the first do not overflow. Terms from the second up may, and then cancel inside a tensor core.
_SAFE_SUM, _SAFE_TERM = 2.0**126, 2.0**123
# Far below anything that an addition rounds away.
_LOWEST_REMAINDER = -(2.0**120)


@promotion_for.register(Guard)
def _guard(guard: Guard, spec: GemmSpec, sizes: Sizes, loaders: Loaders) -> Promotion:
    a, b = loaders
    assert isinstance(a, SliceLoader)
    assert isinstance(b, SliceLoader)
    if guard.scheme.is_scaled:
        return _BlockGuard(guard.scheme, spec, a.source, b.source)
    if a.has_ranges:
        return _RangeGuard(guard, spec, a, b)
    kind = _CompensatedGuard if guard.scheme.mode == "full" else _ElementGuard
    return kind(guard.scheme, spec, a.source, b.source)


class _NativeSum:
    """Part of a consumer's tile, summed from the operands themselves by float32 multiply-adds."""

    def __init__(self, a: Source, b: Source, block_k: int) -> None:
        self._a, self._b, self._block_k = a, b, block_k

    def allocate(self, consumers: int, rows: int, columns: int) -> None:
        self._left = T.alloc_shared((consumers, NATIVE_DEPTH, rows), T.float32)
        self._right = T.alloc_shared((consumers, NATIVE_DEPTH, columns), T.float32)

    @T.macro
    def add(self, acc: T.Buffer, run: Run) -> None:
        """Adds the run's terms to the fragment, in the order of K."""
        for k in self._steps(run):
            for source, first, tile in self._sides(run):
                _load(source, run.work, first, k, tile)
            self._multiply(acc, run)

    @T.macro
    def add_prefetching(self, acc: T.Buffer, run: Run) -> None:
        """The same, for a guard with registers to spare: each step's terms arrive during the step before."""
        sides = [(*side, T.alloc_fragment(side[2].shape, T.float32)) for side in self._sides(run)]
        for source, first, _, ahead in sides:
            _load(source, run.work, first, run.first_k_tile * self._block_k, ahead)
        for k in self._steps(run):
            for source, first, tile, ahead in sides:
                T.copy(ahead, tile)
                _load(source, run.work, first, k + NATIVE_DEPTH, ahead)
            self._multiply(acc, run)

    def _steps(self, run: Run) -> Any:
        first = run.first_k_tile * self._block_k
        return T.serial(first, first + run.k_tiles * self._block_k, NATIVE_DEPTH)

    def _sides(self, run: Run) -> list[tuple[Source, T.Scalar, T.Buffer]]:
        """Each operand, with the consumer's first line of it and its tile in shared memory."""
        return [
            (self._a, run.work.row + run.first_row, self._left[run.consumer]),
            (self._b, run.work.column, self._right[run.consumer]),
        ]

    def _multiply(self, acc: T.Buffer, run: Run) -> None:
        left, right = self._left[run.consumer], self._right[run.consumer]
        for depth in T.serial(NATIVE_DEPTH):
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] = T.fma(left[depth, i], right[depth, j], acc[i, j])


def _load(source: Source, work: Work, outer: T.Scalar, k: T.Scalar, tile: T.Buffer) -> None:
    row, column = source.ordered(outer, k)
    for i, j in T.Parallel(*source.ordered(tile.shape[1], NATIVE_DEPTH)):
        matrix, y = (work.batch, row + i) if work.window is None else ((0,), work.window.row(row + i))
        tile[source.ordered(i, j)[::-1]] = source.read(matrix, y, column + j)


class _Guard(Promotion):
    def __init__(self, scheme: Scheme, spec: GemmSpec, chains: Sequence[int], a: Source, b: Source) -> None:
        self._block_k = spec.tiling.block_k
        super().__init__(scheme.run // self._block_k, chains)
        self._native = _NativeSum(a, b, self._block_k)

    def allocate(self, consumers: int, rows: int, columns: int) -> None:
        self._native.allocate(consumers, rows, columns)


class _ElementGuard(_Guard):
    """The guard of bfloat16 slices. Any trouble leaves a total that is not finite, then summed natively."""

    def __init__(self, scheme: Scheme, spec: GemmSpec, a: Source, b: Source) -> None:
        super().__init__(scheme, spec, [0] * len(scheme.products), a, b)

    @T.macro
    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        for i, j in T.Parallel(*total.shape):
            total[i, j] *= LIFT**-2
        if not is_finite(_sum_of(total)):
            again = T.alloc_fragment(total.shape, T.float32)
            T.clear(again)
            self._sum_natively(again, partials[0], run)
            for i, j in T.Parallel(*total.shape):
                total[i, j] = T.if_then_else(is_finite(total[i, j]), total[i, j], again[i, j])

    def _sum_natively(self, acc: T.Buffer, spare: T.Buffer, run: Run) -> None:
        self._native.add(acc, run)


class _Compensation:
    """Keeps the error from growing with K, as it must to beat a native sum that is split many ways.

    Runs gather in `recent`. When that is folded into the total, it keeps what the addition rounded away, as
    in Kahan's compensated summation (1965). Declares `fold`, the runs between two folds: a power of two.
    """

    def __init__(self) -> None:
        self._fold = T.parameter("fold", T.int32)

    def start(self, total: T.Buffer) -> None:
        self.recent = T.alloc_fragment(total.shape, T.float32)
        T.clear(self.recent)

    @T.macro
    def fold(self, total: T.Buffer, run: Run, keeps_infinity: bool = False) -> None:
        """The remainder of an infinite total is NaN, which a maximum skips."""
        if (run.first_k_tile + 1) & (self._fold - 1) == 0:
            for i, j in T.Parallel(*total.shape):
                folded = total[i, j] + self.recent[i, j]
                remainder = self.recent[i, j] - (folded - total[i, j])
                self.recent[i, j] = T.max(remainder, _LOWEST_REMAINDER) if keeps_infinity else remainder
                total[i, j] = folded


class _CompensatedGuard(_ElementGuard):
    def __init__(self, scheme: Scheme, spec: GemmSpec, a: Source, b: Source) -> None:
        super().__init__(scheme, spec, a, b)
        self._compensation = _Compensation()

    def start(self, total: T.Buffer) -> None:
        super().start(total)
        self._compensation.start(total)

    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: Any) -> None:
        _add(self._compensation.recent, partials[0])
        self._compensation.fold(total, run)

    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        _add(total, self._compensation.recent)
        super().finish(total, partials, run)

    @T.macro
    def _sum_natively(self, acc: T.Buffer, spare: T.Buffer, run: Run) -> None:
        for done in T.serial(0, run.k_tiles, _NATIVE_K_TILES):
            T.clear(spare)
            self._native.add(
                spare,
                run._replace(
                    first_k_tile=run.first_k_tile + done, k_tiles=T.min(_NATIVE_K_TILES, run.k_tiles - done)
                ),
            )
            _add(acc, spare)


class _RangeGuard(_Guard):
    """The guard of slices with ranges, which hold every input. Only what may overflow is summed natively."""

    def __init__(self, guard: Guard, spec: GemmSpec, a: SliceLoader, b: SliceLoader) -> None:
        super().__init__(guard.scheme, spec, [0] * len(guard.scheme.products), a.source, b.source)
        self._compensation = None if guard.is_short else _Compensation()
        # A transform that splits tiles finds their ranges itself.
        self._loaders, self._fetches = (a, b), not isinstance(spec.transform, Split)

    def allocate(self, consumers: int, rows: int, columns: int) -> None:
        super().allocate(consumers, rows, columns)
        self._table = RangeTable(self._loaders, consumers, self._block_k) if self._fetches else None

    def start(self, total: T.Buffer) -> None:
        super().start(total)
        if self._compensation is not None:
            self._compensation.start(total)
        # No term of the tile is larger than this, unless it is harmless.
        self._peak = T.alloc_local(1, T.float32)
        self._peak[0] = 0
        for loader in self._loaders:
            loader.range = T.alloc_local(1, T.float32)

    def fetch(self, run: Run) -> None:
        if self._table is not None:
            self._table.fetch(run.work, run.first_k_tile * self._block_k, run.consumer)

    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: None) -> None:
        a, b = (loader.range[0] for loader in self._loaders)
        self._peak[0] = T.max(self._peak[0], T.abs(a * b))
        scale = (lowering(a) * lowering(b)).named("scale")
        acc = total if self._compensation is None else self._compensation.recent
        for i, j in T.Parallel(*total.shape):
            acc[i, j] = T.fma(partials[0][i, j], scale, acc[i, j])
        if self._compensation is not None:
            self._compensation.fold(total, run, keeps_infinity=True)

    @T.macro
    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        if self._compensation is not None:
            _add(total, self._compensation.recent)
        peak, again = self._peak[0], partials[0]
        if peak * T.float32(run.k_tiles * self._block_k) >= _SAFE_SUM:
            # Zeros, or NaN where the total is not finite.
            for i, j in T.Parallel(*total.shape):
                again[i, j] = total[i, j] * 0
            zero = _sum_of(again)
            if peak >= _SAFE_TERM or not is_finite(zero):
                T.clear(again)
                self._native.add_prefetching(again, run)
                for i, j in T.Parallel(*total.shape):
                    is_sound = is_finite(total[i, j]) & is_finite(again[i, j])
                    total[i, j] = T.if_then_else(is_sound, total[i, j], again[i, j])


class _Scales(NamedTuple):
    """The scales of one run. Along a ragged axis a tile starts anywhere, so it may meet a second block."""

    a: T.Value
    b: T.Value
    # The ragged operand's scale at the tile's last line within the group.
    last: T.Value | None = None


class _BlockGuard(_Guard):
    """The guard of float16 slices. A run in which a block has no usable scale is summed natively instead.

    Declares `a_scales` and `b_scales`.
    """

    def __init__(self, scheme: Scheme, spec: GemmSpec, a: Source, b: Source) -> None:
        super().__init__(scheme, spec, [i + j for i, j in scheme.products], a, b)
        self._sides = [
            (side, declare_scales(f"{name}_scales", side.batch)) for name, side in (("a", a), ("b", b))
        ]
        self._ragged = {"m": 0, "n": 1}.get(spec.schedule.ragged_axis or "")
        self._shape = spec.epilogue_tiles[1], spec.tiling.block_n

    def fetch(self, run: Run) -> _Scales:
        corner, axis = self._corner(run), self._ragged
        scales = _Scales(self._scale(run, 0, corner[0]), self._scale(run, 1, corner[1]))
        if axis is None:
            return scales
        last = T.max(T.min(corner[axis] + self._shape[axis], run.work.stop) - 1, corner[axis])
        return scales._replace(last=self._scale(run, axis, last))

    @T.macro
    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: _Scales) -> None:
        scale = fetched.a * fetched.b
        later = scale if fetched.last is None else fetched.last * (fetched.a if self._ragged else fetched.b)
        if is_finite(scale) and (fetched.last is None or is_finite(later)):
            for i, j in T.Parallel(*total.shape):
                part = partials[0][i, j]
                whole = T.fma(partials[1][i, j], 1 / SECOND_LIFT, part) if len(partials) > 1 else part
                total[i, j] = T.fma(whole, self._chosen(run, (i, j), scale, later), total[i, j])
        else:
            self._native.add(total, run)

    def _corner(self, run: Run) -> tuple[T.Scalar, T.Scalar]:
        """A dense tile lies within one block, so all its consumers ask for the same."""
        return run.work.row + (run.first_row if self._ragged == 0 else 0), run.work.column

    def _scale(self, run: Run, axis: int, line: T.Scalar) -> T.Value:
        side, tensor = self._sides[axis]
        place = side.ordered(line // BLOCK, run.first_k_tile * self._block_k // BLOCK)
        return T.float32(clamped(tensor, (*run.work.batch, *place))).named("scale")

    def _chosen(self, run: Run, index: tuple[T.Value, T.Value], scale: T.Value, later: T.Value) -> Any:
        if self._ragged is None:
            return scale
        in_first_block = BLOCK - self._corner(run)[self._ragged] % BLOCK
        return T.if_then_else(index[self._ragged] < in_first_block, scale, later)


def _add(acc: T.Buffer, addend: T.Buffer) -> None:
    for i, j in T.Parallel(*acc.shape):
        acc[i, j] += addend[i, j]


def _sum_of(fragment: T.Buffer) -> Any:
    by_row, overall = T.alloc_fragment(fragment.shape[0], T.float32), T.alloc_fragment(1, T.float32)
    T.reduce_sum(fragment, by_row)
    T.reduce_sum(by_row, overall)
    return overall[0]
