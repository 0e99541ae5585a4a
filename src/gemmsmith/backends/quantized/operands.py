"""The sections of a quantised operand as operands of their own, and problems rewritten in terms of them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

from gemmsmith.backends import passes_for
from gemmsmith.core.problem import SCALE_BLOCK, Operand, Problem, matrix_strides
from gemmsmith.core.quantization import MMA_GROUP, WHOLE_ROW, Quantization
from gemmsmith.planner.builder import Builder, Tensor, distinct_shape, staged
from gemmsmith.planner.rewrites import Rewritten
from gemmsmith.planner.steps import Ref


class Passes(Protocol):
    """The memory-bound steps around a quantised product: `tile.quantized` on a GPU, or `cpu.quantized`."""

    def panel_bytes(self, problem: Problem) -> int:
        """The scratch that expanded operands should keep to."""

    def expand(
        self,
        plan: Builder,
        batch: Sequence[int],
        source: Operand,
        target: Operand,
        rows: range,
        columns: range,
    ) -> None:
        """Writes those stored rows and columns into a row-major `target`, in the matrix's own order."""

    def quantize(self, plan: Builder, batch: Sequence[int], source: Operand, target: Operand) -> None:
        """Rounds each matrix of `source` to the encoding of `target`."""

    def reorder(
        self, plan: Builder, shape: Sequence[int], source: Operand, target: Operand, order: Tensor
    ) -> None:
        """Column j of each matrix of `target` becomes column `order[..., j]` of `source`."""


def passes_of(plan: Builder) -> Passes:
    return cast(Passes, passes_for("quantized", plan.any_gpu))


def matrix_of(operand: Operand) -> Quantization:
    assert operand.quantization is not None
    return operand.quantization


def is_grouped_along_k(operand: Operand) -> bool:
    """Whether the sum runs along a quantised factor's stored rows, as in `x @ q.T`."""
    return matrix_of(operand).is_transposed == (operand.role == "b")


def section_of(plan: Builder, batch: Sequence[int], operand: Operand, name: str) -> Tensor:
    """A section, such as the codes or the scales, of each of an operand's matrices."""
    found = matrix_of(operand).sections[name]
    alias = f"{operand.name}.{name}" if found.offset else operand.name
    if found.offset:
        plan.alias(alias, Ref(operand.name, found.offset))
    steps = tuple(step // found.dtype.itemsize for step in operand.batch_strides)
    return Tensor(alias, (*batch, *found.shape), (*steps, *found.strides), found.dtype)


def section(plan: Builder, problem: Problem, operand: Operand, name: str) -> Tensor:
    """`section_of` for a factor of the problem. A broadcast batch axis has length one."""
    return section_of(plan, distinct_shape(operand, problem.shape_of(operand))[:-2], operand, name)


def with_inputs(problem: Problem, added: Sequence[Operand]) -> Problem:
    """With further scales among its inputs. Block scales come before the epilogue's inputs."""
    main = 2 + (problem.c is not None) + len(problem.block_scales)
    ordered = sorted(added, key=lambda each: each.role == "scale")
    return replace(problem, inputs=(*problem.inputs[:main], *ordered, *problem.inputs[main:]))


def has_plain_scales(operand: Operand) -> bool:
    """Whether it is an 8-bit matrix with scales that `scale_a` or `scale_b` could be."""
    matrix = matrix_of(operand)
    is_plain = matrix.kind.bits == 8 and not (matrix.has_zeros or matrix.has_order)
    return is_plain and matrix.group in (WHOLE_ROW, SCALE_BLOCK) and is_grouped_along_k(operand)


def as_bytes(plan: Builder, problem: Problem, roles: Collection[str]) -> Problem:
    """With those factors, which have plain scales, as dense ones and their scales. The types stay."""
    factors, scales = {}, []
    for operand in (each for each in (problem.a, problem.b) if each.role in roles):
        matrix, is_a = matrix_of(operand), operand.role == "a"
        codes, own = (section(plan, problem, operand, name) for name in ("codes", "scales"))
        steps = matrix_strides(matrix.rows, matrix.columns, codes.strides[-2], 1, codes.dtype)
        dense = Operand(codes.dtype, operand.batch_strides, *steps, name=operand.name)
        factors[operand.role] = dense if is_a else dense.transposed()
        down, across = int(own.shape[-1] > 1), own.strides[-2] * (own.shape[-2] > 1)
        scale = Operand(own.dtype, own.strides[:-2], down, across, name=own.name, role="scale")
        if matrix.group:
            scales.append(replace(scale, role="a_scales" if is_a else "b_scales", span=matrix.group_rows))
        else:
            scales.append(scale if is_a else scale.transposed())
    return with_inputs(problem.replacing(**factors), scales)


def in_stored_order(plan: Builder, problem: Problem) -> Problem:
    """With K in the order in which a reordered weight is stored, if a copy of the other factor gives that."""
    for weight, other in ((problem.a, problem.b), (problem.b, problem.a)):
        matrix = weight.quantization
        # Matrices in a batch each have an order of their own.
        is_one = not any(weight.batch_strides)
        if matrix and matrix.has_order and is_grouped_along_k(weight) and is_one:
            if other.encoding or problem.block_scales or problem.ragged or other.dtype.is_complex:
                continue
            source, lines = (other, problem.m) if other.role == "a" else (other.transposed(), problem.n)
            shape = distinct_shape(source, (*problem.batch, lines, problem.k))
            target = plan.matrices(staged(f"{other.role}_reordered", other.dtype, shape))
            passes_of(plan).reorder(plan, shape, source, target, section(plan, problem, weight, "order"))
            changes = {
                weight.role: replace(weight, encoding=matrix._replace(has_order=False)),
                other.role: target if other.role == "a" else target.transposed(),
            }
            return problem.replacing(**changes)
    return problem


class Simplified(Rewritten):
    """Fits a problem to an algorithm that knows only codes, scales and zero points.

    nvfp4's float32 becomes a scale of the sums, and the other factor follows a reordered weight's order.
    """

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        simple = self.remaining(problem, gpu)
        if any(each.quantization and each.quantization.has_order for each in (simple.a, simple.b)):
            return "it takes reordered columns only in one weight that meets plain activations"
        if any(each.quantization and each.quantization.has_fine_groups for each in (simple.a, simple.b)):
            return f"it takes groups of {MMA_GROUP} or more"
        return self.inner.reject(simple, gpu)

    def remainder(self, plan: Builder, problem: Problem) -> Problem:
        scales = []
        for operand in (problem.a, problem.b):
            if operand.quantization and "global_scale" in operand.quantization.sections:
                own = section(plan, problem, operand, "global_scale")
                scales.append(Operand(own.dtype, own.strides[:-1], 0, 0, name=own.name, role="scale"))
        return with_inputs(in_stored_order(plan, problem), scales)
