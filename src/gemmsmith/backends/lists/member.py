"""One product of a list: whether it can share a launch, with which others, and how its operands load."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from functools import cached_property

from gemmsmith.backends.tile import plain
from gemmsmith.backends.tile.gemm.inputs import Input
from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.gemm.limits import type_refusal
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.operands import epilogue_config, loose_form
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import Tiling
from gemmsmith.kernels.spec import EpilogueSpec

SMALL_TILES = Tiling(64, 64, 64, 2, 1, store_buffers=1)
# So that sizes, and the tiles of a whole launch, can be counted in 32 bits.
_LONGEST, _MOST_TILES = 1 << 30, 1 << 20


def refusal(problem: Problem, target: Target) -> str | None:
    """Why a product cannot join others."""
    if len(problem.batch) > 1 or problem.is_structured or problem.block_scales:
        return "it has a structure, block scales, or batch axes that do not merge"
    if max(problem.m, problem.n, problem.k) > _LONGEST or tile_count(problem, (64, 64)) > _MOST_TILES:
        return "it is too large"
    if problem.batch_invariant and not _sums_alike(problem, target):
        return "batch_invariant fixes an order of summation that a shared launch does not have"
    return None


def _sums_alike(problem: Problem, target: Target) -> bool:
    """Whether any launch that it may join gives it the bits of an ordinary batch-invariant call."""
    if problem.k == 0 or problem.accumulator.is_integer:
        return True
    if type_refusal(problem) is not None:
        return plain.invariant_parts(problem) == 1
    # Beside unaligned products, float8 leaves the tensor cores, and 16-bit types go to mma.sync. That rounds
    # as wgmma does, which is not known of tcgen05.
    return problem.a.dtype.itemsize == 2 and target.tensor_core != "tcgen05"


def tile_count(problem: Problem, tile: tuple[int, int]) -> int:
    return problem.batch_count * ceildiv(problem.m, tile[0]) * ceildiv(problem.n, tile[1])


class Member:
    """It remembers what it works out, since one product is often part of many different lists."""

    def __init__(self, given: Problem, target: Target) -> None:
        self._target, self.flops, self.extra_names = target, given.flops, given.extra_names
        # With the bias last, the other extras have the same places in products that lack one.
        given = dataclasses.replace(given, extras=tuple(sorted(given.extras, key=lambda x: x.role == "bias")))
        # The sums of all its tiles, end to end.
        self.tile_depth = tile_count(given, SMALL_TILES.cluster_tile) * given.k
        # An empty sum fits any kernel for its types, as one whole step would.
        nonempty = dataclasses.replace(given, k=given.k or SMALL_TILES.block_k)
        self._suits_tensor_cores = type_refusal(nonempty) is None
        self.is_16_bit = self._suits_tensor_cores and given.a.dtype.itemsize == 2
        # Whether the kernel computes the transpose, so that it writes the results by rows.
        self.swapped = self.is_16_bit and abs(given.out.row_stride) < abs(given.out.column_stride)
        self.problem = given.transposed() if self.swapped else given
        # How it would run by itself on the generation's own main loop.
        self.dense = Recipe(nonempty, Choice(SMALL_TILES, self.swapped), target)

    @cached_property
    def loaded_by_threads(self) -> Recipe:
        """How it would run on the main loop of mma.sync, which needs no TMA."""
        return dataclasses.replace(self.dense, target=dataclasses.replace(self._target, tensor_core="mma"))

    def side(self, name: str) -> Input:
        return self.dense.a if name == "a" else self.dense.b

    @cached_property
    def is_aligned(self) -> bool:
        """Whether the generation's own main loop can take it as it lies."""
        if not self._suits_tensor_cores:
            return False
        if self.problem.k == 0:
            return self.dense.a.dtype is self.problem.a.dtype
        return not (self.dense.a.needs_copy or self.dense.b.needs_copy)

    @property
    def aligned_layout(self) -> Hashable:
        """Aligned products that agree in this keep their speed in one launch."""
        return () if self._target.tensor_core == "wgmma" else (self.dense.a.k_major, self.dense.b.k_major)

    @cached_property
    def loose_epilogue(self) -> EpilogueSpec:
        return epilogue_config(self.problem, loose=True)

    @cached_property
    def kind(self) -> str:
        """Products share a launch only if they agree in this, and in the `addends` that they have."""
        problem, epilogue = self.problem, self.loose_epilogue
        # Adding a stand-in would turn -0 into +0, so batch invariance allows none.
        if not problem.batch_invariant:
            extras = tuple(extra for extra in epilogue.inputs if extra.role != "bias")
            # A missing `c` is given a `beta` of zero from the host.
            beta = epilogue.beta if problem.beta == "device" else None
            epilogue = dataclasses.replace(epilogue, c=None, beta=beta, inputs=extras)
        return repr((loose_form(problem.a), loose_form(problem.b), problem.accumulator, epilogue))

    @cached_property
    def addends(self) -> dict[str, object]:
        """The types of its `c` and its bias. Zeros stand in for either where only other products have it."""
        bias = next((extra for extra in self.loose_epilogue.inputs if extra.role == "bias"), None)
        return {name: form for name, form in (("c", self.loose_epilogue.c), ("bias", bias)) if form}
