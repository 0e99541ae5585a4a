"""The algorithm of `precision="float8"` on a GPU: passes that quantise, and the tensor-core GEMM."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import replace

from gemmsmith.backends import roofline
from gemmsmith.backends.quantized import float8
from gemmsmith.backends.quantized.operands import with_inputs
from gemmsmith.backends.tile import copy, ragged
from gemmsmith.backends.tile import quantized as passes
from gemmsmith.backends.tile.gemm import KNOBS, Gemm, Operands, reject_sizes
from gemmsmith.backends.tile.scales import normalised
from gemmsmith.backends.tile.tensor_cores import (
    TensorCores,
    checked,
    cost,
    ranked,
    usual_gemms,
)
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem
from gemmsmith.planner.algorithm import Algorithm, Knob, Knobs, Rejected
from gemmsmith.planner.builder import Builder, Tensor, distinct_shape
from gemmsmith.runtime.gpu import Gpu

_GEMM = TensorCores("gemm")
_MOST_TILINGS = 24
# The GEMM's speed, and the share of its time that scales for blocks add.
_TERAFLOPS, _COST_OF_BLOCKS = 1300, 0.08


class Float8(Algorithm[Problem]):
    """Its knob `blocks` names a factor that has a scale for each 128 of K.

    That saves a factor whose K is very long, or not contiguous, from being read twice, and costs the GEMM a
    little.
    """

    family, name = "tile", "float8"
    knobs = {**KNOBS, "blocks": Knob(str, ("none", "a", "b"), "none")}  # noqa: RUF012

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        return _reject(problem, gpu) or _GEMM.reject(remainder(Builder(gpu), problem, "none"), gpu)

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        choices = _worth_blocks(problem, gpu)
        for blocks in choices if exhaustive else choices[:1]:
            left = remainder(Builder(gpu), problem, blocks)
            for knobs in itertools.islice(_tilings(left, gpu, exhaustive), _MOST_TILINGS):
                yield {**knobs, "blocks": blocks}

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        _GEMM.emit(plan, remainder(plan, problem, knobs["blocks"]), knobs)
        plan.arithmetic = "float8"


class Float8Outer(Algorithm[Problem]):
    """For a ragged K. Tensor cores take bytes only along K, so each group's codes start a new block."""

    family, name, knobs = "tile", "float8", KNOBS

    def reject(self, problem: Problem, gpu: Gpu) -> str | None:
        if not (float8.is_rounded(problem.a) and float8.is_rounded(problem.b)) or problem.block_scales:
            return "the groups of an operand's own codes or scales may start anywhere"
        return _reject(problem, gpu) or reject_sizes(_spaced(Builder(gpu), problem)[0])

    def configs(self, problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
        return _GEMM.configs(_spaced(Builder(gpu), problem)[0], gpu, exhaustive)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        left, tables = _spaced(plan, problem)
        gemm = checked(Operands(left, plan.gpu.target, knobs["swap"]).tiled(knobs))
        plan.knobs, plan.arithmetic = dict(gemm.knobs()), "float8"
        gemm.emit(plan, cost(gemm, plan.gpu), tables)


def _reject(problem: Problem, gpu: Gpu) -> str | None:
    if not gpu.target.has_float8:
        return f"the tensor cores of {gpu.target.name} do not multiply float8"
    return float8.reject(problem) or (ragged.reject(problem) if problem.ragged else None)


def _spaced(plan: Builder, problem: Problem) -> tuple[Problem, dict[str, Tensor]]:
    """Adds the passes, and gives the product of their codes, with the tables of the groups as they were."""
    tables, groups = ragged.emit_tables(plan, problem, problem.k), problem.batch_count
    length, factors, scales = (problem.k // SCALE_BLOCK + groups) * SCALE_BLOCK, {}, []
    for source, lines in ((problem.a.transposed(), problem.m), (problem.b, problem.n)):
        role, source = source.role, replace(source, batch_strides=())
        codes = plan.array(f"{role}_float8", (lines, length), float8.CODE_TYPE)
        own = plan.array(f"{role}_float8_scales", (groups, lines), float8.SCALE_TYPE)
        passes.quantize_groups(plan, source, (problem.k, lines), tables["bounds"], codes, own)
        factor = Operand(codes.dtype, (0,), length, 1, name=codes.name)
        scale = Operand(own.dtype, (lines,), int(lines > 1), 0, name=own.name, role="scale")
        factors[role] = factor if role == "a" else factor.transposed()
        scales.append(scale if role == "a" else scale.transposed())
    left = problem.replacing(**factors, k=length, product=float8.CODE_TYPE, precision="full")
    return with_inputs(left, scales), tables


def _has_blocks(problem: Problem) -> bool:
    factors = problem.a, problem.b
    return bool(problem.block_scales) or any(x.quantization and x.quantization.group for x in factors)


def _worth_blocks(problem: Problem, gpu: Gpu) -> list[str]:
    """The values of `blocks`, the best first."""
    gains = {"none": 0.0}
    for factor, lines in ((problem.a, problem.m), (problem.b.transposed(), problem.n)):
        if float8.is_rounded(factor) and passes.reads_twice(factor, problem.k) and not _has_blocks(problem):
            size = (
                math.prod(distinct_shape(factor, (*problem.batch, lines, problem.k))) * factor.dtype.itemsize
            )
            loss = _COST_OF_BLOCKS * roofline.arithmetic_microseconds(problem.flops, _TERAFLOPS, gpu)
            gains[factor.role] = copy.microseconds(size, gpu) - loss
    if problem.ragged:
        gains.pop("b", None)
    return sorted(gains, key=lambda role: -gains[role])


def _tilings(problem: Problem, gpu: Gpu, exhaustive: bool) -> Iterable[Knobs]:
    """A thread has two rows of the MMA's result and many columns, so scales for single lines go to its A."""
    sides = {each.role for each in problem.block_scales if each.span == 1}
    if len(sides) != 1 or problem.ragged:
        return _GEMM.configs(problem, gpu, exhaustive)
    operands = Operands(problem, gpu.target, sides == {"b_scales"})
    return map(Gemm.knobs, ranked(usual_gemms(operands, gpu, exhaustive), gpu))


def remainder(plan: Builder, problem: Problem, blocks: str) -> Problem:
    """Adds the passes, and gives the product of their codes."""
    if blocks != "none" and (_has_blocks(problem) or not float8.is_rounded(getattr(problem, blocks))):
        raise Rejected(f"{blocks} has its codes already, or a factor has its block scales")
    return normalised(plan, float8.rounded(plan, problem, [blocks]))
