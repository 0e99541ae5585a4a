"""Describes a problem's operands and epilogue to a kernel: as specs to compile and arguments to launch."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Literal

from gemmsmith.core import dtypes
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.kernels.spec import BlockScaleSpec, EpilogueSpec, InputSpec, TensorSpec
from gemmsmith.planner.builder import Tensor, scalar_ref
from gemmsmith.planner.steps import Ref

Side = Literal["a", "b"]
REDUCE_NOTE = "the partial sums are added in a fixed order"


def by_rows(problem: Problem) -> Problem:
    """It or its transpose, whichever has the rows of its result contiguous."""
    return problem.transposed() if problem.out.is_by_columns else problem


def lines_of(problem: Problem, side: Side) -> tuple[Operand, int]:
    """A factor as a matrix of M or N lines along K, with their number."""
    return (problem.a, problem.m) if side == "a" else (problem.b.transposed(), problem.n)


def factor_name(problem: Problem, side: Side) -> str:
    """What a factor's scratch is named after: its buffer, whose name stays when a problem is transposed."""
    return side if problem.a.name == problem.b.name else (problem.a if side == "a" else problem.b).name


def tensor_spec(operand: Operand) -> TensorSpec:
    """Alignment is all or nothing, so that few kernels serve every call."""
    item, others = operand.dtype.itemsize, list(operand.strides)
    unit_axis: Literal[-1, -2] | None = -1 if others[-1] == 1 else -2 if others[-2] == 1 else None
    if unit_axis is None or operand.dtype.is_complex:
        return loose_spec(operand)
    del others[unit_axis]
    is_aligned = math.gcd(operand.alignment, *(stride * item for stride in others)) == MAX_ALIGNMENT
    return TensorSpec(operand.dtype, unit_axis, MAX_ALIGNMENT if is_aligned else item)


def loose_spec(operand: Operand) -> TensorSpec:
    """For kernels that move single elements, so that one of them serves any strides."""
    return TensorSpec(operand.dtype, None, operand.dtype.itemsize, conjugated=operand.conjugated)


def input_spec(operand: Operand) -> TensorSpec:
    """For an input of the epilogue. A row or column that is repeated is loaded once."""
    repeated = tuple(axis for axis in (-2, -1) if operand.strides[axis] == 0)
    return replace(loose_spec(operand) if len(repeated) == 2 else tensor_spec(operand), repeated=repeated)


def _scales_bytes(problem: Problem) -> bool:
    """How that shortcut rounds a subnormal result depends on the tiling, which batch invariance forbids."""
    if any(x.dtype.itemsize > 1 or x.quantization for x in (problem.a, problem.b)) or problem.batch_invariant:
        return False
    # With two scales beside them, one side's block scales have been normalised.
    has_two = sum(each.role == "scale" for each in problem.inputs) == 2 and len(problem.block_scales) < 2
    return has_two and problem.scalar_type is dtypes.float32


def _has_alpha(problem: Problem, loose: bool) -> bool:
    """A one is passed like any number, which halves the number of kernels. But split scales need its time."""
    return loose or problem.alpha != "one" or not _scales_bytes(problem)


def epilogue_spec(problem: Problem, *, loose: bool = False) -> EpilogueSpec:
    output, read = (loose_spec, loose_spec) if loose else (tensor_spec, input_spec)
    return EpilogueSpec(
        output(problem.out),
        problem.scalar_type,
        None if problem.c is None else read(problem.c),
        None if not _has_alpha(problem, loose) else "device" if problem.alpha == "device" else "host",
        None if problem.c is None else "device" if problem.beta == "device" else "host",
        tuple(
            InputSpec(x.role, None if x.is_number else read(x), x.negated) for x in problem.epilogue_inputs
        ),
        problem.function,
        scales_bytes=_scales_bytes(problem),
    )


def epilogue_arrays(problem: Problem) -> dict[str, Operand]:
    """The arrays that the epilogue reads, by the names of its parameters."""
    inputs = {"c": problem.c} | {f"input{n}": each for n, each in enumerate(problem.epilogue_inputs)}
    return {name: each for name, each in inputs.items() if each and not each.is_number}


def epilogue_arguments(problem: Problem, *, loose: bool = False) -> dict[str, Tensor | Ref | int]:
    shape, scalar = problem.result_shape, problem.scalar_type
    arguments: dict[str, Tensor | Ref | int] = {"out": Tensor.of(problem.out, shape)}
    for name, operand in epilogue_arrays(problem).items():
        arguments[name] = Tensor.of(operand, shape if loose else input_spec(operand).collapsed(shape, 1))
    numbers = {f"input{n}": Ref(x.name) for n, x in enumerate(problem.epilogue_inputs) if x.is_number}
    scalars = {"alpha": problem.alpha} if _has_alpha(problem, loose) else {}
    scalars |= {} if problem.c is None else {"beta": problem.beta}
    for name, value in {**{name: scalar_ref(problem, name) for name in scalars}, **numbers}.items():
        if scalars.get(name) == "device":
            arguments[name] = Tensor(name, (1,), (1,), scalar)
        elif scalar.is_complex:
            parts = (
                [value._replace(part=x) for x in ("real", "imag")] if isinstance(value, Ref) else [value, 0]
            )
            arguments |= zip((name, f"{name}_imaginary"), parts, strict=True)
        else:
            arguments[name] = value
    return arguments


def factor_arguments(problem: Problem) -> dict[str, Tensor]:
    """`a` and `b` as they lie."""
    return {each.role: Tensor.of(each, problem.shape_of(each)) for each in (problem.a, problem.b)}


def block_scale_specs(problem: Problem) -> tuple[BlockScaleSpec, ...]:
    return tuple(
        BlockScaleSpec(
            "a" if x.role == "a_scales" else "b", x.span, x.dtype, abs(x.column_stride) == 1, x.negated
        )
        for x in problem.block_scales
    )


def block_scale_arguments(problem: Problem) -> dict[str, Tensor]:
    return {f"block_scale{n}": Tensor.of(x, problem.shape_of(x)) for n, x in enumerate(problem.block_scales)}
