"""The GPU's memory-bound passes around a product: copies, separate epilogues, and structured operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gemmsmith.backends import roofline
from gemmsmith.backends.tile.arguments import (
    by_rows,
    epilogue_arguments,
    epilogue_arrays,
    epilogue_spec,
    input_spec,
    loose_spec,
    tensor_spec,
)
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import round_up
from gemmsmith.core.normalise import Axis, merge_axes
from gemmsmith.core.problem import MAX_ALIGNMENT, RESULT_ROLES, Operand, Problem
from gemmsmith.kernels.spec import DIAGONAL_BLOCK, DiagonalSpec, ExpandSpec
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime.gpu import Gpu

# Ranks are padded to an even number, which halves the number of kernels at the price of one division.
_RANK_STEP = 2
# Single elements are moved, so narrow types stay well below the memory's speed.
_LEAST_BYTES_PER_ELEMENT = 8
_TILE_ELEMENTS = 4096
_SHORTEST_ROW, _FEWEST_FOR_TILES = 128, 1 << 17


def microseconds(size: float, gpu: Gpu) -> float:
    """The time of a pass that moves this many bytes."""
    return roofline.LAUNCH_MICROSECONDS + roofline.memory_microseconds(size, gpu)


def merged(
    problem: Problem, sources: Sequence[Operand], padded: Callable[[int], int]
) -> tuple[Problem, list[Operand]]:
    """A problem's result and epilogue with their axes merged, and likewise any `sources` of that shape.

    `padded` gives the rank that they get from the least that they could have.
    """
    # `out` comes last, so that it decides the order of the axes.
    given = [each.strides for each in (*sources, *epilogue_arrays(problem).values(), problem.out)]
    axes = merge_axes([Axis(*x) for x in zip(problem.result_shape, zip(*given, strict=True), strict=True)])
    axes = [Axis(1, (0,) * len(given))] * (padded(len(axes)) - len(axes)) + axes

    def along_axes(operand: Operand) -> Operand:
        if operand.is_number:
            return operand
        *batch, row, column = (axis.strides[given.index(operand.strides)] for axis in axes)
        return replace(operand, batch_strides=tuple(batch), row_stride=row, column_stride=column)

    *batch, m, n = (axis.size for axis in axes)
    flat = problem.map_operands(along_axes, RESULT_ROLES, batch=tuple(batch), m=m, n=n)
    return flat, [along_axes(each) for each in sources]


def finish(
    plan: Builder, problem: Problem, sums: Operand | None, time: float | None = None, **about: Any
) -> None:
    """Makes a problem's result from its finished sums, or with None from no product at all."""
    arrays = [*([sums] if sums else []), *epilogue_arrays(problem).values(), problem.out]
    flat, read = merged(problem, [sums] if sums else [], lambda rank: round_up(max(rank, 1), _RANK_STEP))
    shape = flat.result_shape
    kernel = Kernel("copy:relayout", (len(shape), sums and loose_spec(sums), epilogue_spec(flat, loose=True)))
    source = {"source": Tensor.of(read[0], shape)} if sums else {}
    if time is None:
        size = max(sum(each.dtype.itemsize for each in arrays), _LEAST_BYTES_PER_ELEMENT)
        time = microseconds(size * math.prod(shape), plan.gpu)
    plan.launch("relayout", kernel, {**source, **epilogue_arguments(flat, loose=True)}, time, **about)


def suits_tiles(problem: Problem) -> bool:
    """Whether it is an elementwise pass with rows that are long, aligned, and worth a kernel of their own."""
    out, size = tensor_spec(problem.out), math.prod(problem.result_shape)
    has_rows = out.unit_axis == -1 and out.alignment == MAX_ALIGNMENT and problem.n >= _SHORTEST_ROW
    is_sized = size >= _FEWEST_FOR_TILES and max(problem.m, problem.n, size // _SHORTEST_ROW) < 1 << 30
    return problem.k == 0 and has_rows and is_sized and not problem.scalar_type.is_complex


def in_tiles(plan: Builder, problem: Problem) -> None:
    """Makes the result of a product with K = 0."""
    narrowest = min(
        (x.dtype for x in (problem.out, *epilogue_arrays(problem).values())), key=lambda x: x.itemsize
    )
    specs = epilogue_spec(problem), len(problem.batch), _multiple(problem.n, narrowest)
    kernel = Kernel(
        "copy:elementwise", (*specs, 512 if problem.n % 512 == 0 or problem.n > 4096 else _SHORTEST_ROW)
    )
    time = microseconds(problem.bytes_moved, plan.gpu)
    plan.launch("elementwise", kernel, epilogue_arguments(problem), time, "one pass applies the epilogue")


def convert(
    plan: Builder, shape: Sequence[int], source: Operand, target: Operand, through: DType, **about: Any
) -> None:
    """A strided copy that converts and conjugates."""
    copying = Problem.bare(plan.device, (*shape, 0), source, source, target, through, through, through)
    finish(plan, copying, source, **about)


def repack(plan: Builder, shape: Sequence[int], source: Operand, target: Operand, time: float) -> None:
    """A fast copy of real matrices into aligned rows, which may widen them."""
    spec, width = tensor_spec(source), next((width for width in (32, 256) if shape[-1] <= 8 * width), 1024)
    kernel = Kernel(
        "copy:repack", (spec, len(shape) - 2, 128 if spec.unit_axis == -2 else width, target.dtype)
    )
    tensors = {"source": Tensor.of(source, shape), "packed": Tensor.of(target, shape)}
    plan.launch("repack", kernel, tensors, time, copies=[f"copies {source.name} into aligned rows"])


def expand(
    plan: Builder,
    shape: Sequence[int],
    source: Operand,
    target: Operand | None,
    time: float,
    *,
    diagonal_blocks: bool = False,
    **about: Any,
) -> None:
    """Writes out all of a structured `source`, unconjugated. With no `target`, where it lies.

    With `diagonal_blocks`, `target` gets only those, stacked in one column.
    """
    named = {"target": source} if target is None else {"target": target, "source": source}
    if named["target"].is_by_columns:
        source, named = source.transposed(), {name: each.transposed() for name, each in named.items()}
    assert source.structure is not None
    specs = {name: tensor_spec(replace(each, conjugated=False)) for name, each in named.items()}
    n, dtype = shape[-1], source.dtype
    side = 16 if n <= 32 else 64 if dtype.itemsize <= 4 else 32
    spec = ExpandSpec(
        source.structure,
        specs.get("source"),
        specs["target"],
        len(shape) - 2,
        _multiple(n, dtype),
        side,
        diagonal_blocks,
    )
    tensors = {name: Tensor.of(each, shape) for name, each in named.items()}
    if diagonal_blocks:
        tensors["target"] = Tensor.of(named["target"], (*shape[:-1], DIAGONAL_BLOCK))
    plan.launch("expand", Kernel("structured:expand", (spec,)), tensors, time, **about)


def scale(plan: Builder, problem: Problem, time: float, **about: Any) -> None:
    """A product in which each operand is diagonal or dense, and one at least is diagonal."""
    problem = by_rows(problem)
    factors = {"a": problem.a.diagonal_spread(), "b": problem.b.diagonal_spread()}
    specs = {name: input_spec(factor) for name, factor in factors.items()}
    width = 1024 if problem.m <= 8 else 16 if problem.n <= 16 else 64
    narrowest = min(problem.a.dtype, problem.b.dtype, problem.out.dtype, key=lambda dtype: dtype.itemsize)
    spec = DiagonalSpec(
        *(specs["a"], specs["b"], problem.accumulator, epilogue_spec(problem), len(problem.batch)),
        n_multiple=_multiple(problem.n, narrowest),
        tile=(_TILE_ELEMENTS // width, width),
        is_diagonal=bool(problem.a.structure and problem.b.structure),
    )
    tensors = {
        name: Tensor.of(x, specs[name].collapsed(problem.result_shape, 1)) for name, x in factors.items()
    }
    kernel = Kernel("structured:diagonal", (spec,))
    plan.launch("diagonal", kernel, {**tensors, **epilogue_arguments(problem)}, time, **about)


def _multiple(size: int, dtype: DType) -> int:
    unit = MAX_ALIGNMENT // dtype.itemsize
    return 1 if size % unit or dtype.is_complex else unit
