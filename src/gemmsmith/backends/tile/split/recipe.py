"""What a tiling means for the product of a splitting's pieces."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from gemmsmith.backends.protocol import Knobs
from gemmsmith.backends.tile.gemm import patterns
from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.split.splitting import Splitting
from gemmsmith.core.integers import round_up
from gemmsmith.core.structure import Pattern
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import GemmSpec, Guard, LoadSlices, Tiling
from gemmsmith.kernels.slices.spec import BLOCK

_FALLBACK_STAGES = 4


@dataclass(frozen=True, kw_only=True)
class PieceRecipe(Recipe):
    """`given` is `splitting.real`."""

    splitting: Splitting
    # The runs between two compensated additions, in the scheme that makes them.
    fold: int
    is_fallback: bool = False

    @classmethod
    def of(cls, splitting: Splitting, choice: Choice, target: Target, fold: int) -> Self:
        choice = dataclasses.replace(choice, swap=False)
        return cls(splitting.real, choice, target, splitting=splitting, fold=fold)

    def fitted(self, most_stages: int) -> Self:
        """With as many stages as there is room for."""
        return self.with_tiling(num_stages=min(most_stages, self.most_stages))

    @cached_property
    def fallback(self) -> PieceRecipe | None:
        """On the same tiles and parts of K."""
        if (splitting := self.splitting.fallback) is None:
            return None
        recipe = dataclasses.replace(self, given=splitting.real, splitting=splitting, is_fallback=True)
        return recipe.with_tiling(block_k=splitting.scheme.run).fitted(_FALLBACK_STAGES)

    def knobs(self) -> Knobs:
        own = {"swap": self.splitting.swap, "scheme": self.splitting.scheme.name, "fold": self.fold}
        return {**self.choice.knobs(), **own}

    @property
    def guard_arguments(self) -> dict[str, int]:
        return {"fold": self.fold} if self.splitting.scheme.mode == "full" else {}

    @property
    def scratch_bytes(self) -> int:
        return self.splitting.offsets.end + self.partial[2]

    @property
    def part_steps(self) -> int:
        """A part starts where a block of scales does."""
        unit = max(BLOCK // self.choice.tiling.block_k, 1)
        return min(round_up(super().part_steps, unit), self.steps)

    @property
    def pattern(self) -> Pattern:
        return patterns.usable(self.splitting.problem, self._input_tiling, self.parts)

    def time_share(self, resident_blocks: int) -> float:
        if not self.pattern:
            return 1
        clusters = max(resident_blocks // self.choice.tiling.cluster_size, 1)
        return patterns.time_share(self.splitting.problem, self._input_tiling, self.pattern, clusters)

    @property
    def _input_tiling(self) -> Tiling:
        """In elements of the inputs, which is what their pattern speaks of."""
        return self.choice.tiling.in_complex_numbers() if self.splitting.a.complex_as else self.choice.tiling

    @property
    def stage_bytes(self) -> int:
        return self.splitting.scheme.pieces * super().stage_bytes

    @property
    def most_stages(self) -> int:
        tiling = self.choice.tiling
        spec = self.split_config
        return self.stages_within(
            self.target.shared_limit - spec.accumulate.shared_bytes(spec), tiling.store_buffers
        )

    @property
    def split_config(self) -> GemmSpec:
        scheme, config = self.splitting.scheme, self.config
        a, b = (
            LoadSlices(scheme.dtype, x.k_major, scheme, x.form) for x in (self.splitting.a, self.splitting.b)
        )
        guard = Guard(scheme, self.is_fallback)
        return dataclasses.replace(config, a=a, b=b, accumulate=guard)
