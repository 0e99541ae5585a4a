"""Loads a recipe's kernels and prepares their launches."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import NamedTuple

from gemmsmith.backends.protocol import SCRATCH_ALIGNMENT, Plan, RunValues, Scalar, log
from gemmsmith.backends.tile.gemm import halves
from gemmsmith.backends.tile.gemm.inputs import Input
from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.loading import load
from gemmsmith.backends.tile.operands import (
    block_scale_arguments,
    epilogue_arguments,
    epilogue_config,
    form_of,
    view_of,
)
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.runtime.gpu import Gpu, Launch


class _Pass(NamedTuple):
    """A launch that writes or reads the scratch at `offset`."""

    launch: Launch
    offset: int


@dataclass(frozen=True, slots=True)
class _Plan:
    recipe: Recipe
    swap: bool
    has_c: bool
    # The first extras are inputs of the main loop: bands and block scales.
    loop_extras: int
    repack_a: _Pass | None
    repack_b: _Pass | None
    multiply: Launch
    combine: _Pass | None
    scratch_bytes: int

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        if log.isEnabledFor(logging.DEBUG):
            text = "gemm(%s, a=%#x, b=%#x, c=%#x, out=%#x, alpha=%s, beta=%s, %s)"
            log.debug(text, self.recipe.given, a, b, c, out, alpha, beta, self.recipe.choice.knobs())
        if self.swap:
            a, b = b, a
        if self.repack_a is not None:
            source, a = a, scratch + self.repack_a.offset
            self.repack_a.launch(stream, source, a)
        if self.repack_b is not None:
            source, b = b, scratch + self.repack_b.offset
            self.repack_b.launch(stream, source, b)
        result: tuple[Scalar, ...] = (out, alpha, c, beta) if self.has_c else (out, alpha)
        inputs: tuple[int, ...] = (a, b)
        if extras:
            inputs, result = inputs + extras[: self.loop_extras], result + extras[self.loop_extras :]
        if self.combine is None:
            self.multiply(stream, *inputs, *result)
        else:
            self.multiply(stream, *inputs, scratch + self.combine.offset)
            self.combine.launch(stream, scratch + self.combine.offset, *result)


def build(recipe: Recipe, gpu: Gpu) -> Plan:
    a_bytes, b_bytes, partial_bytes = (
        round_up(size, SCRATCH_ALIGNMENT)
        for size in (recipe.a.scratch_bytes, recipe.b.scratch_bytes, recipe.partial[2])
    )
    return _Plan(
        recipe,
        recipe.choice.swap,
        recipe.problem.c is not None,
        len(halves.bands(recipe)) + len(recipe.problem.block_scales),
        _Pass(prepare_repack(recipe.a, gpu), 0) if a_bytes else None,
        _Pass(prepare_repack(recipe.b, gpu), a_bytes) if b_bytes else None,
        _multiply(recipe, gpu),
        _Pass(prepare_combine(recipe, gpu), a_bytes + b_bytes) if partial_bytes else None,
        a_bytes + b_bytes + partial_bytes,
    )


def prepare_repack(side: Input, gpu: Gpu) -> Launch:
    width = next((width for width in (32, 256) if side.shape[-1] <= 8 * width), 1024)
    form = form_of(side.given)
    function = load(
        gpu, "copy:repack", form, len(side.shape) - 2, 128 if form.unit_axis == -2 else width, side.dtype
    )
    views = {"source": side.given, "packed": side.loaded}
    return function.prepare(
        {name: view_of(x, side.shape, gpu.device) for name, x in views.items()}, list(views)
    )


def _multiply(recipe: Recipe, gpu: Gpu) -> Launch:
    function = load(gpu, "gemm.kernel", recipe.config)
    late = {
        name: view_of(side.loaded, side.shape, gpu.device)
        for name, side in (("a", recipe.a), ("b", recipe.b))
    }
    late |= halves.band_arguments(recipe) | block_scale_arguments(recipe.problem)
    resident = max(function.resident_blocks() // recipe.choice.tiling.cluster_size, 1)
    fixed = {"clusters": min(recipe.cluster_tiles, resident), "group_m": recipe.choice.band}
    if recipe.parts > 1:
        fixed["split_tiles"] = recipe.part_steps
        result = {"out": view_of(*recipe.partial[:2], gpu.device)}
        return function.prepare({**late, **result, **fixed}, [*late, *result])
    finish = epilogue_arguments(recipe.problem)
    return function.prepare({**late, **finish, **fixed}, [*late, *finish])


def prepare_combine(recipe: Recipe, gpu: Gpu, adder: DType | None = None) -> Launch:
    problem = recipe.problem
    function = load(
        gpu, "reduce:splitk_reduce", epilogue_config(problem), recipe.sum_type, len(problem.batch), adder
    )
    arguments = {"partial": view_of(*recipe.partial[:2], gpu.device), **epilogue_arguments(problem)}
    return function.prepare(arguments, list(arguments))
