"""Describes a problem's operands and epilogue to a kernel: as forms to compile, as views to launch."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand, Problem
from gemmsmith.core.promotion import real_part, stored_as
from gemmsmith.core.view import Device, View
from gemmsmith.kernels.spec import BlockScaleSpec, EpilogueSpec, InputSpec, TensorSpec
from gemmsmith.runtime.gpu import Function, Launch

# Plans are prepared before any address is known. This one is as aligned as a kernel can ask.
_SOME_ADDRESS = 1 << 20


def form_of(operand: Operand) -> TensorSpec:
    """Alignment is all or nothing, so that few kernels serve every call."""
    item, others = operand.dtype.itemsize, list(operand.strides)
    unit_axis: Literal[-1, -2] | None = -1 if others[-1] == 1 else -2 if others[-2] == 1 else None
    if unit_axis is None or operand.dtype.is_complex:
        return loose_form(operand)
    del others[unit_axis]
    is_aligned = math.gcd(operand.alignment, *(stride * item for stride in others)) == MAX_ALIGNMENT
    return TensorSpec(operand.dtype, unit_axis, MAX_ALIGNMENT if is_aligned else item)


def view_of(operand: Operand, shape: Sequence[int], device: Device) -> View:
    return _in_parts(View(_SOME_ADDRESS, tuple(shape), operand.strides, stored_as(operand.dtype), device))


def factor_views(problem: Problem) -> dict[str, View]:
    return {name: view_of(*problem.operands()[name], problem.device) for name in "ab"}


def _in_parts(view: View) -> View:
    """Kernels see a complex tensor as a real one with a last axis of two."""
    if not view.dtype.is_complex:
        return view
    strides = (*(2 * step for step in view.strides), 1)
    return view._replace(shape=(*view.shape, 2), strides=strides, dtype=real_part(view.dtype))


def packed(
    dtype: DType, batch: Sequence[int], rows: int, columns: int, row_bytes: int = 16
) -> tuple[Operand, int]:
    """A row-major operand in scratch, with rows a multiple of `row_bytes` apart, and its size in bytes."""
    unit = max(row_bytes // dtype.itemsize, 1)
    strides = [round_up(columns, unit)]
    for extent in (rows, *reversed(batch)):
        strides.insert(0, strides[0] * extent)
    return Operand(dtype, tuple(strides[1:-1]), strides[-1], 1), strides[0] * dtype.itemsize


def loose_form(operand: Operand) -> TensorSpec:
    """For kernels that move single elements, so that one of them serves any strides."""
    return TensorSpec(operand.dtype, None, operand.dtype.itemsize, conjugated=operand.conjugated)


def input_form(operand: Operand) -> TensorSpec:
    """A row or column that is repeated is loaded once."""
    repeated = tuple(axis for axis in (-2, -1) if operand.strides[axis] == 0)
    form = loose_form(operand) if len(repeated) == 2 else form_of(operand)
    return dataclasses.replace(form, repeated=repeated)


def epilogue_config(problem: Problem, *, loose: bool = False) -> EpilogueSpec:
    """A scalar of one is passed like any other number, which halves the number of kernels."""
    output, read = (loose_form, loose_form) if loose else (form_of, input_form)
    return EpilogueSpec(
        output(problem.out),
        problem.scalar_type,
        None if problem.c is None else read(problem.c),
        "device" if problem.alpha == "device" else "host",
        None if problem.c is None else "device" if problem.beta == "device" else "host",
        tuple(
            InputSpec(x.role, None if x.operand is None else read(x.operand), x.negated)
            for x in problem.extras
        ),
        problem.function,
    )


def epilogue_arguments(problem: Problem, *, loose: bool = False) -> dict[str, View | int | float]:
    """All are late: `out` and `alpha`, then `c` and `beta` if there is a `c`, and then the extras.

    A complex number from the host takes two places, which `finishing` fills.
    """
    shape, device, scalar = (*problem.batch, problem.m, problem.n), problem.device, problem.scalar_type

    def described(name: str, operand: Operand | None, kind: str = "host") -> dict[str, View | int]:
        if operand is not None:
            return {
                name: view_of(operand, shape if loose else input_form(operand).collapsed(shape, 1), device)
            }
        if kind == "device":
            return {name: _in_parts(View(_SOME_ADDRESS, (1,), (1,), scalar, device))}
        return dict.fromkeys((name, f"{name}_imaginary")[: 1 + scalar.is_complex], 1)

    arguments: dict[str, View | int | float] = {"out": view_of(problem.out, shape, device)}
    arguments |= described("alpha", None, problem.alpha)
    if problem.c is not None:
        arguments |= described("c", problem.c) | described("beta", None, problem.beta)
    for number, extra in enumerate(problem.extras):
        arguments |= described(f"input{number}", extra.operand)
    return arguments


def finishing(
    function: Function, problem: Problem, inputs: Mapping[str, View], *, loose: bool = False, **fixed: int
) -> Launch:
    """A launch that takes the addresses of `inputs`, then a value for each of the epilogue's arguments."""
    late = {**inputs, **epilogue_arguments(problem, loose=loose)}
    launch = function.prepare({**late, **fixed}, list(late))
    is_pair = [f"{name}_imaginary" in late for name in late if not name.endswith("_imaginary")]

    def split(stream: int, /, *values: Any) -> None:
        parts = ((x.real, x.imag) if pair else (x,) for x, pair in zip(values, is_pair, strict=True))
        launch(stream, *itertools.chain.from_iterable(parts))

    return split if any(is_pair) else launch


def block_scale_forms(problem: Problem) -> tuple[BlockScaleSpec, ...]:
    return tuple(
        BlockScaleSpec(x.side, x.span, x.operand.dtype, abs(x.operand.column_stride) == 1, x.negated)
        for x in problem.block_scales
    )


def block_scale_arguments(problem: Problem) -> dict[str, View]:
    operands = problem.operands()
    views = (view_of(*operands[scale.name], problem.device) for scale in problem.block_scales)
    return {f"block_scale{number}": view for number, view in enumerate(views)}
