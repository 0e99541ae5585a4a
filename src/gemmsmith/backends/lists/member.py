"""One product of a list: whether it can share a launch, with which others, and how its operands load."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from functools import cached_property

from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.gemm.recipe import Input, Recipe, type_refusal
from gemmsmith.backends.tile.operands import epilogue_config, loose_form
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.config import Tiling

SMALL_TILES = Tiling(64, 64, 64, 2, 1, store_buffers=1)
# So that sizes, and the tiles of a whole launch, can be counted in 32 bits.
_LONGEST, _MOST_TILES = 1 << 30, 1 << 20


def refusal(problem: Problem) -> str | None:
    """Why a product cannot join others."""
    if len(problem.batch) > 1 or problem.is_structured or problem.block_scales:
        return "it has a structure, block scales, or batch axes that do not merge"
    if max(problem.m, problem.n, problem.k) > _LONGEST or tile_count(problem, (64, 64)) > _MOST_TILES:
        return "it is too large"
    return None


def tile_count(problem: Problem, tile: tuple[int, int]) -> int:
    return problem.batch_count * ceildiv(problem.m, tile[0]) * ceildiv(problem.n, tile[1])


class Member:
    def __init__(self, given: Problem, target: Target) -> None:
        self._given, self._target = given, target
        # An empty sum fits any kernel for its types, as one whole step would.
        nonempty = dataclasses.replace(given, k=given.k or SMALL_TILES.block_k)
        self._suits_tensor_cores = type_refusal(nonempty) is None
        self.is_16_bit = self._suits_tensor_cores and given.a.dtype.itemsize == 2
        # Whether the kernel computes the transpose, so that it writes the results by rows.
        self.swapped = self.is_16_bit and abs(given.out.row_stride) < abs(given.out.column_stride)
        self.problem = given.transposed() if self.swapped else given
        # How it would run as a dense product on tensor cores.
        self.dense = Recipe(nonempty, Choice(SMALL_TILES, self.swapped), target)

    def side(self, name: str) -> Input:
        return self.dense.a if name == "a" else self.dense.b

    @cached_property
    def is_aligned(self) -> bool:
        """Whether the generation's own main loop can take it as it lies."""
        # Only these round as the loop for other layouts does, on which a row's bits must then not depend.
        rounds_alike = self.is_16_bit and self._target.tensor_core != "tcgen05"
        if not self._suits_tensor_cores or (self.problem.batch_invariant and not rounds_alike):
            return False
        sides = (self.dense.a, self.dense.b)
        return not any(
            side.needs_copy if self.problem.k else side.dtype is not side.given.dtype for side in sides
        )

    @property
    def aligned_layout(self) -> Hashable:
        """Aligned products that agree in this keep their speed in one launch."""
        return () if self._target.tensor_core == "wgmma" else (self.dense.a.k_major, self.dense.b.k_major)

    @property
    def kind(self) -> Hashable:
        """Products share a launch only if they agree in this, and in the `addends` that they have."""
        problem, epilogue = self._given, epilogue_config(self._given, loose=True)
        extras = tuple(extra for extra in epilogue.extras if extra.role != "bias")
        # A missing `c` is given a `beta` of zero from the host.
        beta = epilogue.beta if problem.beta == "device" else None
        rest = dataclasses.replace(epilogue, c=None, beta=beta, extras=extras)
        return loose_form(problem.a), loose_form(problem.b), problem.accumulator, rest

    @property
    def addends(self) -> dict[str, Hashable]:
        """The types of its `c` and its bias. Zeros stand in for either where only other products have it."""
        epilogue = epilogue_config(self._given, loose=True)
        found: dict[str, Hashable] = {"bias": extra for extra in epilogue.extras if extra.role == "bias"}  # noqa: B035
        return found | ({} if epilogue.c is None else {"c": epilogue.c})
