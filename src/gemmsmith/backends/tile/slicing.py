"""What a scheme makes of a float32 or complex64 problem: its slices, and their real product."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

from gemmsmith.backends.tile.arguments import Side, factor_name, lines_of
from gemmsmith.backends.tile.gemm import Operands, reject_sizes
from gemmsmith.backends.tile.stage import FusedFactor, SlicedFactor, real_factors, required_major, stage
from gemmsmith.core import dtypes
from gemmsmith.core.integers import round_up
from gemmsmith.core.precision import FULL_SCHEME, TYPES_WITH_MODES, Scheme, permits
from gemmsmith.core.problem import MAX_ALIGNMENT, FusedSlices, Operand, Problem, Slices
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import Guard
from gemmsmith.planner.builder import CACHE_LINE, Staged, distinct_shape, staged
from gemmsmith.planner.rewrites import scratch_allowance
from gemmsmith.planner.steps import SCRATCH_ALIGNMENT

# Their tensor cores are too slow, beside their float32 units, for six products to beat one.
_CONSUMER_TARGETS = ("sm_86", "sm_89", "sm_120")
# The bytes that rows of slices start on, from each length on. TMA is slow where a step's 64 bytes straddle
# sectors, and padding takes memory.
_ROW_ALIGNMENTS = ((512, CACHE_LINE), (64, 64), (0, MAX_ALIGNMENT))
# Shorter rows are padded too much, and load slowly.
_SHORT_ROW = 32

# For a product with few results and few terms cuBLAS splits K finely, which leaves it little error. Staying
# below that takes frequent compensation, which costs up to 15% more time.
FOLD_OFTEN, FOLD_SELDOM = 2, 16
_FEW_RESULTS, _FEW_TERMS, _FEW_ROWS, _VENDOR_TILE = 1 << 21, 1 << 31, 16, 64

# The factors that the product's own kernel splits, in place of an earlier pass.
Fused = Literal["none", "a", "both"]


class Slicing:
    """What a scheme makes of a problem, whatever the tiling: the slices, and their real product.

    `k_major` forces the layout of each operand's slices. Only a dense product of `bf16x6` can have ranges.
    `fold` counts the runs between two compensated additions.
    """

    def __init__(
        self,
        given: Problem,
        scheme: Scheme,
        target: Target,
        swap: bool = False,
        *,
        k_major: tuple[bool, bool] | None = None,
        is_fallback: bool = False,
        fused: Fused = "none",
        has_ranges: bool = True,
        fold: int | None = None,
    ) -> None:
        self.given, self.scheme, self.swap, self.is_fallback = given, scheme, swap, is_fallback
        self.fused, self.fold, self.bytes_moved = fused, fold or usual_fold(given), given.bytes_moved
        self.has_ranges = has_ranges and scheme.mode == "full" and not given.ragged
        self.problem = problem = (given.transposed() if swap else given).with_batch_axis()
        majors = k_major or (self._is_k_major("a"), self._is_k_major("b"))
        a, b = self._sliced("a", majors[0]), self._sliced("b", majors[1])
        if (
            problem.pattern.gram
            and not problem.product.is_complex
            and a.strides == b.strides
            and fused == "none"
        ):
            # `b` is `a` transposed, so one set of slices serves both.
            b = replace(b, name=a.name)
        real = self._real(a, b.transposed())
        is_short = self.has_ranges and real.k <= self.fold * scheme.run
        self.operands = Operands(real, target, is_fallback=is_fallback, is_short_sum=is_short)

    @property
    def guard_arguments(self) -> dict[str, int]:
        guard = self.operands.accumulate
        assert isinstance(guard, Guard)
        return {"fold": self.fold} if self.scheme.mode == "full" and not guard.is_short else {}

    def _is_k_major(self, side: Side) -> bool:
        problem = self.problem
        operand, extent = lines_of(problem, side)
        if (required := required_major(problem, side)) is not None:
            return required
        return problem.k >= extent if min(extent, problem.k) < _SHORT_ROW else not operand.is_by_columns

    def _sliced(self, side: Side, k_major: bool) -> Operand:
        """The first slice, as M or N by K."""
        problem = self.problem
        source, extent = lines_of(problem, side)
        if self.fused in (side, "both"):
            return replace(source, dtype=self.scheme.dtype, encoding=FusedSlices(self.scheme, 0, source))
        outer_factor, k_factor = real_factors(side, source)
        shape = distinct_shape(source, (*problem.batch, outer_factor * extent, k_factor * problem.k))
        row_bytes = next(size for least, size in _ROW_ALIGNMENTS if shape[-1 if k_major else -2] >= least)
        name, dtype = (
            f"{factor_name(problem, side)}_{'fallback_' * self.is_fallback}slices",
            self.scheme.dtype,
        )
        one = staged(name, dtype, shape, by_columns=not k_major, row_bytes=row_bytes)
        return replace(
            one.operand, encoding=Slices(self.scheme, one.size // dtype.itemsize, source, self.has_ranges)
        )

    @cached_property
    def sums(self) -> Staged | None:
        """Complex sums in scratch, unless they can go straight to `out`."""
        problem, out = self.problem, self.problem.out
        is_bare = problem.alpha == "one" and problem.c is None and not problem.is_fused
        if not problem.product.is_complex or (
            is_bare and out.dtype is dtypes.complex64 and out.column_stride == 1
        ):
            return None
        return staged("sums", dtypes.complex64, problem.result_shape, row_bytes=MAX_ALIGNMENT)

    def _real(self, a: Operand, b: Operand) -> Problem:
        problem = self.problem
        if problem.product.is_complex:
            out = problem.out if self.sums is None else self.sums.operand
            *batch, row_stride = (2 * step for step in out.strides[:-1])
            pairs = Operand(dtypes.float32, tuple(batch), row_stride, 1, out.alignment, name=out.name)
            real: dict[str, Any] = dict.fromkeys(("accumulator", "scalar_type"), dtypes.float32)
            problem = replace(problem.summed_into(pairs), n=2 * problem.n, k=2 * problem.k, **real)
        return problem.replacing(a=a, b=b, product=self.scheme.dtype)

    @cached_property
    def factors(self) -> dict[Side, SlicedFactor]:
        a, b = self.operands.a, self.operands.b
        assert isinstance(a, SlicedFactor) and isinstance(b, SlicedFactor)
        return {"a": a, "b": b}

    @cached_property
    def distinct(self) -> list[SlicedFactor]:
        """Those that have slices of their own in scratch."""
        own = [factor for factor in self.factors.values() if not isinstance(factor, FusedFactor)]
        return own[: len({factor.given.name for factor in own})]

    @cached_property
    def fallback(self) -> Slicing | None:
        """What takes the strips that float16 slices cannot hold."""
        if not self.scheme.is_scaled:
            return None
        return Slicing(
            self.given, FULL_SCHEME, self.operands.target, self.swap, is_fallback=True, fold=self.fold
        )

    @cached_property
    def scratch_bytes(self) -> int:
        """All but partial sums and tables. A fallback runs last, so its slices replace the first ones."""

        def total(sizes: Iterable[int]) -> int:
            return sum(round_up(size, SCRATCH_ALIGNMENT) for size in sizes)

        slices = max(
            total(size for factor in each.distinct for size in factor.scratch_sizes)
            for each in (self, self.fallback or self)
        )
        masks = [4, *(4 * math.prod(factor.mask_shape) for factor in self.distinct)] if self.fallback else []
        return slices + total([*masks, self.sums.size if self.sums else 0])

    @property
    def skips_short_groups(self) -> bool:
        return bool(self.operands.ragged and self.operands.ragged.shortest)

    def reject(self) -> str | None:
        problem, scheme, target = self.given, self.scheme, self.operands.target
        if not permits(problem.precision, scheme.mode):
            return f"{scheme.name} keeps too few bits for precision={problem.precision!r}"
        if scheme.mode == "full" and target.name in _CONSUMER_TARGETS:
            return f"six products are no faster than native float32 on {target.name}"
        if problem.k < scheme.shortest:
            return f"below K = {scheme.shortest} the native sum has the tighter bound"
        if self.fused != "none" and (reason := self._reject_fusing()):
            return reason
        if self.scratch_bytes > scratch_allowance(self.bytes_moved):
            return "the slices would take more than twice the memory of the operands and the result"
        return reject_sizes(self.operands.problem)

    def _reject_fusing(self) -> str | None:
        if not self.has_ranges or self.operands.main_loop == "tcgen05":
            return f"it splits in the kernel only dense products, for {FULL_SCHEME.name} and mma or wgmma"
        for side, factor in self.factors.items():
            source = factor.encoding.source
            if isinstance(factor, FusedFactor) and (
                source.encoding or stage(self.problem, side, dtypes.float32).copy is not None
            ):
                return (
                    f"to be split in the kernel, {source.name} must be float32 with aligned rows or columns"
                )
        return None


def usual_fold(problem: Problem) -> int:
    """cuBLAS never splits the K of a batch."""
    results = max(problem.m, _VENDOR_TILE) * max(problem.n, _VENDOR_TILE)
    is_few = results < _FEW_RESULTS and (
        results * problem.k < _FEW_TERMS or min(problem.m, problem.n) <= _FEW_ROWS
    )
    return FOLD_OFTEN if is_few and (problem.ragged or problem.batch_count == 1) else FOLD_SELDOM


def reject_problem(problem: Problem) -> str | None:
    """Why no scheme could serve."""
    if problem.product not in TYPES_WITH_MODES:
        return f"it splits float32 and complex64, not {problem.product}"
    if problem.precision == "native":
        return 'precision="native" rules out tensor cores'
    if problem.batch_invariant:
        return "whether splitting pays depends on M, so batch_invariant=True stays native"
    if len({operand.dtype.is_complex for operand in (problem.a, problem.b, problem.out)}) > 1:
        return "a, b and the result are not all real or all complex"
    if problem.ragged and problem.product.is_complex:
        return "it takes real products"
    if problem.block_scales:
        return "it takes no block scales"
    if problem.k == 0:
        return "there is nothing to multiply"
    if 0 in (*problem.a.strides[-2:], *problem.b.strides[-2:]):
        return "an operand repeats a row or column, which its slices would have to expand"
    return None
