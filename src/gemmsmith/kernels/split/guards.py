"""Adds up the products of pieces, and leaves to the native sum whatever the pieces cannot hold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gemmsmith.language as T
from gemmsmith.kernels.gemm.promotion import Promotion, Run
from gemmsmith.kernels.split.config import BLOCK, LIFT, SECOND_LIFT, SplitConfig
from gemmsmith.kernels.split.native import NativeSum
from gemmsmith.kernels.split.pieces import declare_scales
from gemmsmith.kernels.split.source import Source
from gemmsmith.kernels.split.verdicts import clamped

# The steps that the native sum of a whole tile takes between two additions to its total.
_NATIVE_STEPS = 2


class _Guard(Promotion):
    def __init__(self, config: SplitConfig, chains: Sequence[int], a: Source, b: Source) -> None:
        self._block_k = config.gemm.tiling.block_k
        super().__init__(config.scheme.run // self._block_k, chains)
        self._native = NativeSum(a, b, self._block_k)

    def allocate(self, teams: int, rows: int, columns: int) -> None:
        self._native.allocate(teams, rows, columns)


class ElementGuard(_Guard):
    """For bfloat16 pieces: any trouble leaves a total that is not finite, which is then summed natively."""

    def __init__(self, config: SplitConfig, a: Source, b: Source) -> None:
        super().__init__(config, [0] * len(config.scheme.products), a, b)

    @T.macro
    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        by_row, overall = T.alloc_fragment(total.shape[0], T.float32), T.alloc_fragment(1, T.float32)
        for i, j in T.Parallel(*total.shape):
            total[i, j] *= LIFT**-2
        T.reduce_sum(total, by_row)
        T.reduce_sum(by_row, overall)
        if not _is_finite(overall[0]):
            again = T.alloc_fragment(total.shape, T.float32)
            T.clear(again)
            self._sum_natively(again, partials[0], run)
            for i, j in T.Parallel(*total.shape):
                total[i, j] = T.if_then_else(_is_finite(total[i, j]), total[i, j], again[i, j])

    def _sum_natively(self, sums: T.Buffer, spare: T.Buffer, run: Run) -> None:
        self._native.add(sums, run)


class CompensatedGuard(ElementGuard):
    """Keeps the error from growing with K, as it must to beat a native sum that is cut into many parts.

    Runs gather in a second sum. When that is folded into the total, it keeps what the addition rounded away.
    Declares `fold`, the power of two of runs after which that happens.
    """

    def __init__(self, config: SplitConfig, a: Source, b: Source) -> None:
        super().__init__(config, a, b)
        self._fold = T.parameter("fold", T.int32)

    def start(self, total: T.Buffer) -> None:
        super().start(total)
        self._recent = T.alloc_fragment(total.shape, T.float32)
        T.clear(self._recent)

    @T.macro
    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: Any) -> None:
        recent = self._recent
        _add(recent, partials[0])
        if (run.first_step + 1) & (self._fold - 1) == 0:
            for i, j in T.Parallel(*total.shape):
                folded = total[i, j] + recent[i, j]
                recent[i, j] -= folded - total[i, j]
                total[i, j] = folded

    def finish(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run) -> None:
        _add(total, self._recent)
        super().finish(total, partials, run)

    @T.macro
    def _sum_natively(self, sums: T.Buffer, spare: T.Buffer, run: Run) -> None:
        for done in T.serial(0, run.steps, _NATIVE_STEPS):
            T.clear(spare)
            self._native.add(
                spare,
                run._replace(first_step=run.first_step + done, steps=T.min(_NATIVE_STEPS, run.steps - done)),
            )
            _add(sums, spare)


class BlockGuard(_Guard):
    """For float16 pieces. A run whose two blocks have no usable scale is summed natively instead.

    Declares `a_scales` and `b_scales`.
    """

    def __init__(self, config: SplitConfig, a: Source, b: Source) -> None:
        super().__init__(config, [i + j for i, j in config.scheme.products], a, b)
        self._sides = [
            (side, declare_scales(f"{name}_scales", side.batch)) for name, side in (("a", a), ("b", b))
        ]

    def fetch(self, run: Run) -> list[T.Value]:
        scales = []
        for (side, tensor), outer in zip(self._sides, (run.work.row, run.work.column), strict=True):
            place = side.ordered(outer // BLOCK, run.first_step * self._block_k // BLOCK)
            scales.append(T.float32(clamped(tensor, (*run.work.batch, *place))).named("scale"))
        return scales

    @T.macro
    def add(self, total: T.Buffer, partials: Sequence[T.Buffer], run: Run, fetched: Any) -> None:
        scale = fetched[0] * fetched[1]
        if _is_finite(scale):
            for i, j in T.Parallel(*total.shape):
                part = partials[0][i, j]
                whole = T.fma(partials[1][i, j], 1 / SECOND_LIFT, part) if len(partials) > 1 else part
                total[i, j] = T.fma(whole, scale, total[i, j])
        else:
            self._native.add(total, run)


def guard_for(config: SplitConfig, a: Source, b: Source) -> Promotion:
    if config.scheme.is_scaled:
        return BlockGuard(config, a, b)
    return (CompensatedGuard if config.scheme.mode == "full" else ElementGuard)(config, a, b)


def _add(sums: T.Buffer, addend: T.Buffer) -> None:
    for i, j in T.Parallel(*sums.shape):
        sums[i, j] += addend[i, j]


def _is_finite(value: T.Scalar) -> Any:
    return T.abs(value) < T.infinity(T.float32)
