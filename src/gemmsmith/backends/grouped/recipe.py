"""What a choice of tensor-core knobs means for a ragged problem, and its plan."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from gemmsmith.backends.grouped.layout import Tables
from gemmsmith.backends.grouped.plan import Copy, Multiply, RaggedPlan
from gemmsmith.backends.protocol import Plan
from gemmsmith.backends.tile.gemm.inputs import Input
from gemmsmith.backends.tile.gemm.plan import prepare_repack
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import block_scale_arguments, finishing, view_of
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.core.view import View
from gemmsmith.kernels.gemm.spec import GemmSpec, Load, Route, Schedule
from gemmsmith.kernels.spec import RaggedSpec
from gemmsmith.runtime.gpu import Function, Gpu


def as_ragged(problem: Problem) -> RaggedProblem:
    """For what a dense recipe has derived from a ragged problem."""
    assert isinstance(problem, RaggedProblem)
    return problem


@dataclass(frozen=True)
class RaggedRecipe(Recipe):
    """The counts of tiles and steps are those expected of uneven groups."""

    @property
    def ragged(self) -> RaggedProblem:
        return as_ragged(self.problem)

    @cached_property
    def a(self) -> Input:
        return self._input(self.problem.a, self.problem.m, "m")

    @cached_property
    def b(self) -> Input:
        return self._input(self.problem.b.transposed(), self.problem.n, "n")

    def _input(self, operand: Operand, extent: int, axis: str) -> Input:
        """A group may start anywhere, so the ragged axis must not be the one that is loaded along."""
        problem, dtype = self.ragged, self._loaded_type(operand)
        if problem.axis == "k":
            return Input(operand.transposed(), (1, problem.k, extent), False, dtype)
        if problem.axis == axis:
            return Input(operand, (1, extent, problem.k), True, dtype)
        return Input.of(operand, problem.batch, extent, problem.k, dtype)

    @property
    def tables(self) -> Tables:
        problem, (height, width) = self.ragged, self.choice.tiling.cluster_tile
        return Tables(problem, {"m": height, "n": width, "k": problem.k}[problem.axis])

    def _expected_pieces(self, size: int) -> int:
        """On average a group leaves half of its last piece empty."""
        groups, length = min(self.ragged.groups, self.ragged.length), self.ragged.length
        return max(ceildiv(length, size) + groups // 2, groups)

    @property
    def steps(self) -> int:
        if self.ragged.axis != "k":
            return super().steps
        return ceildiv(self._expected_pieces(self.choice.tiling.block_k), self.ragged.groups)

    @property
    def cluster_tiles(self) -> int:
        return self._cluster_tiles(self._expected_pieces(self.tables.height))

    def grid(self, function: Function) -> dict[str, int]:
        """The schedule's arguments, which must serve whatever the ends are."""
        resident = max(function.resident_blocks() // self.choice.tiling.cluster_size, 1)
        return {
            "clusters": min(self._cluster_tiles(self.tables.most_tiles), resident),
            "group_m": self.choice.band,
        }

    def windows(self, rows: View) -> View:
        """For a ragged K: a view whose batch of one matrix has become a window that starts at each row."""
        *leading, _, length, extent = rows.shape
        *steps, _, down, across = rows.strides
        shape = (*leading, length, self.choice.tiling.block_k, extent)
        return rows._replace(shape=shape, strides=(*steps, down, down, across))

    def _cluster_tiles(self, lines: int) -> int:
        problem, (height, width) = self.ragged, self.choice.tiling.cluster_tile
        down, across = ceildiv(problem.m, height), ceildiv(problem.n, width)
        return {"m": lines * across, "n": lines * down, "k": problem.groups * down * across}[problem.axis]

    @property
    def shortest(self) -> int:
        return 0

    @property
    def config(self) -> GemmSpec:
        schedule = Schedule(ragged=RaggedSpec(self.ragged.axis, self.shortest))
        return replace(super().config, a=Load(self.a.dtype, self.a.k_major), schedule=schedule)

    @cached_property
    def exchanged(self) -> None:
        """Whole tiles of an input would reach into other groups."""

    @cached_property
    def route(self) -> Route:
        return "direct" if self.ragged.axis == "n" else super().route


def build(recipe: RaggedRecipe, gpu: Gpu) -> Plan:
    views, inputs = recipe.tables.views(), []
    copies: list[Copy] = []
    for name, side, factor in zip(
        "ab", (recipe.a, recipe.b), (1, 0) if recipe.choice.swap else (0, 1), strict=True
    ):
        view = view_of(side.loaded, side.shape, gpu.device)
        views[name] = recipe.windows(view) if recipe.ragged.axis == "k" else view
        inputs.append(2 + len(copies) if side.needs_copy else factor)
        if side.needs_copy:
            copies.append(Copy(prepare_repack(side, gpu), factor, side.scratch_bytes))
    function = load(gpu, "gemm.kernel", recipe.config)
    launch = finishing(
        function,
        recipe.problem,
        views | block_scale_arguments(recipe.problem),
        loose=False,
        **recipe.grid(function),
    )
    return RaggedPlan(recipe.tables, gpu, [Multiply(launch, tuple(inputs))], copies)
