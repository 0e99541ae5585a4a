"""What a choice of knobs means for one problem: the copies before, the kernel, and the sum after."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from gemmsmith.backends.tile.gemm import patterns
from gemmsmith.backends.tile.gemm.inputs import Input, suits_tma
from gemmsmith.backends.tile.gemm.knobs import Choice
from gemmsmith.backends.tile.operands import block_scale_forms, epilogue_config, form_of, packed
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.structure import Pattern
from gemmsmith.core.targets import Target
from gemmsmith.kernels.gemm.spec import (
    TABLE_RUNS,
    Accumulate,
    GemmSpec,
    Load,
    LoadRepeatingRows,
    LoadTriangle,
    MainLoop,
    Promote,
    Route,
    Schedule,
    Store,
    chunks,
    table_pitch,
)
from gemmsmith.kernels.spec import EpilogueSpec

_TILE_ALIGNMENT = 1024
_ALIGNMENT_AND_BARRIERS = _TILE_ALIGNMENT + 640


@dataclass(frozen=True)
class Recipe:
    given: Problem
    choice: Choice
    target: Target

    def with_tiling(self, **changes: Any) -> Self:
        return self.with_choice(tiling=dataclasses.replace(self.choice.tiling, **changes))

    def with_choice(self, **changes: Any) -> Self:
        """Planning a shape tries dozens of recipes, so they share all that only `swap` changes."""
        recipe = dataclasses.replace(self, choice=dataclasses.replace(self.choice, **changes))
        if recipe.choice.swap == self.choice.swap:
            for name in ("problem", "a", "b", "bytes_moved", "item", "is_promoted", "_whole_epilogue"):
                vars(recipe)[name] = getattr(self, name)
        return recipe

    @cached_property
    def bytes_moved(self) -> int:
        return self.given.bytes_moved

    @cached_property
    def problem(self) -> Problem:
        """As the kernel sees it: perhaps transposed, and with at least one batch axis."""
        problem = self.given.transposed() if self.choice.swap else self.given
        return with_batch_axis(problem)

    @cached_property
    def a(self) -> Input:
        return Input.of(
            self.problem.a,
            self.problem.batch,
            self.problem.m,
            self.problem.k,
            self._loaded_type(self.problem.a),
        )

    @cached_property
    def b(self) -> Input:
        return Input.of(
            self.problem.b.transposed(),
            self.problem.batch,
            self.problem.n,
            self.problem.k,
            self._loaded_type(self.problem.b),
        )

    def _loaded_type(self, operand: Operand) -> DType:
        """float16 holds both float8 types, for cards that cannot multiply them."""
        is_float8 = operand.dtype.is_float and operand.dtype.itemsize == 1
        return dtypes.float16 if is_float8 and not self.target.has_float8 else operand.dtype

    @cached_property
    def item(self) -> int:
        """The bytes of an element in shared memory."""
        return self._loaded_type(self.given.a).itemsize

    @cached_property
    def is_promoted(self) -> bool:
        """Before tcgen05, tensor cores sum float8 products with only about 14 bits."""
        is_short = self.item == 1 and self.given.accumulator.is_float and self.main_loop != "tcgen05"
        return is_short or bool(self.given.block_scales)

    @property
    def sum_type(self) -> DType:
        return dtypes.float32 if self.is_promoted else self.given.accumulator

    @property
    def promotion_words(self) -> int:
        """The registers of a block's row that promotion takes beside the total."""
        tiling = self.choice.tiling
        by_columns = any(scale.side == "b" and scale.span == 1 for scale in self.problem.block_scales)
        return (
            self.is_promoted * tiling.block_n
            + by_columns * TABLE_RUNS * tiling.block_n // tiling.consumer_rows
        )

    @property
    def steps(self) -> int:
        return ceildiv(self.problem.k, self.choice.tiling.block_k)

    @property
    def part_steps(self) -> int:
        return ceildiv(self.steps, self.choice.parts)

    @cached_property
    def parts(self) -> int:
        """Fewer than asked for if the last ones would be empty."""
        return ceildiv(self.steps, self.part_steps)

    @property
    def cluster_tiles(self) -> int:
        problem, tiling = self.problem, self.choice.tiling
        down = ceildiv(problem.m, tiling.block_m * tiling.cluster_m)
        return self.parts * problem.batch_count * down * ceildiv(problem.n, tiling.block_n * tiling.cluster_n)

    @property
    def pattern(self) -> Pattern:
        return patterns.usable(self.problem, self.choice.tiling, self.parts)

    def time_share(self, resident_blocks: int) -> float:
        """What the pattern leaves of the main loop's time."""
        tiling = self.choice.tiling
        if not self.problem.pattern or not self.pattern:
            return 1
        return patterns.time_share(
            self.problem, tiling, self.pattern, max(resident_blocks // tiling.cluster_size, 1)
        )

    @cached_property
    def partial(self) -> tuple[Operand, tuple[int, ...], int]:
        """The partial sums, their shape and their bytes. Their rows are filled up to 16 bytes, with zeros."""
        problem = self.problem
        batch = (self.parts, *problem.batch)
        operand, size = packed(self.sum_type, batch, problem.m, problem.n)
        return operand, (*batch, problem.m, operand.row_stride), size if self.parts > 1 else 0

    @cached_property
    def epilogue(self) -> EpilogueSpec:
        """That of the product's own kernel."""
        if self.parts > 1:
            return EpilogueSpec(form_of(self.partial[0]), self.sum_type)
        return self._whole_epilogue

    @cached_property
    def _whole_epilogue(self) -> EpilogueSpec:
        return epilogue_config(self.problem)

    @cached_property
    def n_multiple(self) -> int:
        unit = MAX_ALIGNMENT // self.epilogue.out.dtype.itemsize
        return unit if self.parts == 1 and self.problem.n % unit == 0 else 1

    @property
    def multiples(self) -> tuple[int, int, int]:
        """Of M, N and K. Unlike TMA, cp.async is cheaper where no row ends inside a piece of 16 bytes."""
        problem, unit = self.problem, MAX_ALIGNMENT // self.problem.a.dtype.itemsize

        def known(size: int, runs_along_rows: bool) -> int:
            return unit if self.main_loop == "mma" and runs_along_rows and size % unit == 0 else 1

        n = max(self.n_multiple, known(problem.n, not self.b.k_major))
        return known(problem.m, not self.a.k_major), n, known(problem.k, self.a.k_major or self.b.k_major)

    @cached_property
    def route(self) -> Route:
        out, tiling = self.epilogue.out, self.choice.tiling
        is_wide = out.dtype.itemsize >= 4 and out.alignment == MAX_ALIGNMENT
        if out.unit_axis != -1 or tiling.block_n * out.dtype.itemsize % 32:
            return "direct"
        # TMA writes whole pieces of 16 bytes, so a row must end with one.
        is_whole = self.parts > 1 or (self.n_multiple > 1 and suits_tma(self.problem.out))
        if self.main_loop != "mma" and out.alignment == MAX_ALIGNMENT and is_whole:
            return "tma"
        # Four lanes then hold a whole 32-byte sector, so shared memory would gain nothing. From tensor
        # memory, though, each lane gets a row of its own.
        return "direct" if is_wide and self.main_loop != "tcgen05" else "staged"

    @cached_property
    def matrices(self) -> dict[str, Operand]:
        """The inputs of the kernel's epilogue that change along both axes, by the names of its parameters."""
        problem = self.problem
        inputs = {"c": problem.c} | {f"input{n}": extra.operand for n, extra in enumerate(problem.extras)}
        return {name: x for name, x in inputs.items() if x and self.parts == 1 and all(x.strides[-2:])}

    @cached_property
    def exchanged(self) -> str | None:
        """The first of them that is laid out like the results, if it can come through their buffers."""
        if not self.choice.tiling.ping_pong or self.route != "tma" or self.pattern.gram:
            return None
        batch, out = self.problem.batch, self.epilogue.out
        for name, operand in self.matrices.items():
            is_whole = all(step or size == 1 for size, step in zip(batch, operand.batch_strides, strict=True))
            has_rows = operand.row_stride >= self.problem.n and suits_tma(operand)
            if form_of(operand) == out and out.dtype.itemsize <= 2 and is_whole and has_rows:
                return name
        return None

    @property
    def repeats_rows(self) -> bool:
        """Beside several teams the producer has too few registers for it."""
        tiling = self.choice.tiling
        can_repeat = self.main_loop == "wgmma" and tiling.num_consumers == 1 and tiling.cluster_n <= 2
        return can_repeat and self.a.k_major and self.a.given.structure is None

    @property
    def main_loop(self) -> MainLoop:
        return self.target.tensor_core

    @property
    def stage_bytes(self) -> int:
        tiling = self.choice.tiling
        # Each block of a pair holds half of B's tile.
        columns = tiling.block_n // tiling.cluster_m if self.main_loop == "tcgen05" else tiling.block_n
        return (tiling.block_m + columns) * tiling.block_k * self.item

    @property
    def most_stages(self) -> int:
        return self.stages_within(self.target.shared_limit, self.choice.tiling.store_buffers)

    def stages_within(self, shared_bytes: int, store_buffers: int) -> int:
        """As many as fit in that much shared memory, beside that many buffers for the results."""
        tiling, room = self.choice.tiling, shared_bytes - _ALIGNMENT_AND_BARRIERS
        teams, rows = (
            (tiling.num_consumers, tiling.consumer_rows) if self.main_loop == "wgmma" else (1, tiling.block_m)
        )
        for scale in self.problem.block_scales:
            entries = table_pitch(rows, 1) if scale.side == "a" else table_pitch(tiling.block_n, scale.span)
            room -= round_up(teams * TABLE_RUNS * entries * 4, _TILE_ALIGNMENT)
        if self.route != "direct":
            room -= teams * staging_bytes(rows, tiling.block_n, store_buffers, self.epilogue.out.dtype)
        return room // self.stage_bytes

    @property
    def config(self) -> GemmSpec:
        def load(side: Input, repeats: bool) -> Load:
            if side.given.structure is not None:
                return LoadTriangle(side.dtype, side.k_major, side.given.structure)
            return (LoadRepeatingRows if repeats else Load)(side.dtype, side.k_major)

        return GemmSpec(
            self.main_loop,
            self.choice.tiling,
            load(self.a, self.repeats_rows),
            load(self.b, False),
            self.problem.accumulator,
            self.epilogue,
            Store(self.route, self.exchanged),
            len(self.problem.batch),
            self.multiples,
            schedule=Schedule(self.parts > 1, self.pattern),
            accumulate=Promote(block_scale_forms(self.problem)) if self.is_promoted else Accumulate(),
        )


def staging_bytes(rows: int, columns: int, buffers: int, dtype: DType) -> int:
    widths = [width for _, width in chunks(columns, dtype)]
    whole = min(widths.count(widths[0]), buffers) * widths[0]
    return rows * dtype.itemsize * (whole + columns % widths[0])


def with_batch_axis(problem: Problem) -> Problem:
    if problem.batch:
        return problem

    def lifted(operand: Operand) -> Operand:
        return dataclasses.replace(operand, batch_strides=(0,))

    scales = tuple(dataclasses.replace(x, operand=lifted(x.operand)) for x in problem.block_scales)
    a, b = lifted(problem.a), lifted(problem.b)
    return dataclasses.replace(problem.with_results(lifted), batch=(1,), a=a, b=b, block_scales=scales)
