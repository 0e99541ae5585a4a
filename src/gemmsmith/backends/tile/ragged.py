"""The pass that turns a ragged product's ends into the tables that its kernels read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.steps import Kernel

PASS_MICROSECONDS = 2.0
_LONGEST = 1 << 30
_WIDEST_UNIT = 8


def reject(problem: Problem) -> str | None:
    is_too_long = max(problem.ragged_length, problem.batch_count) > _LONGEST
    return f"there are more than {_LONGEST:,} rows or groups" if is_too_long else None


def average_length(problem: Problem) -> int:
    return ceildiv(problem.ragged_length, problem.batch_count)


def most_tiles(problem: Problem, height: int) -> int:
    """The tiles of that length along the ragged axis, whatever the ends are."""
    return min(problem.ragged_length // height + problem.batch_count, problem.ragged_length)


def expected_tiles(problem: Problem, height: int) -> int:
    """On average a group leaves half of its last tile empty."""
    groups = min(problem.batch_count, problem.ragged_length)
    return max(ceildiv(problem.ragged_length, height) + groups // 2, groups)


def bytes_moved(problem: Problem) -> int:
    """With fewer rows than groups, most weights are never read."""
    if problem.ragged in ("m", "n") and problem.ragged_length < problem.batch_count:
        return replace(problem, batch=(problem.ragged_length,)).bytes_moved
    return problem.bytes_moved


def emit_tables(plan: Builder, problem: Problem, height: int) -> dict[str, Tensor]:
    """Clamps the ends, lists the tiles of that length, and clears the result past the last end."""
    tables = reserve_tables(plan, problem, height)
    by_rows = problem.transposed() if problem.ragged == "n" else problem
    fill_tables(plan, problem, height, tables, [(by_rows.out, by_rows.n)] * (problem.ragged != "k"))
    return tables


def reserve_tables(plan: Builder, problem: Problem, height: int) -> dict[str, Tensor]:
    return {
        "bounds": plan.array("group_bounds", (problem.batch_count + 1,), dtypes.int32),
        "tiles": plan.array("group_tiles", (most_tiles(problem, height) + 1, 2), dtypes.int32),
    }


def fill_tables(
    plan: Builder,
    problem: Problem,
    height: int,
    tables: Mapping[str, Tensor],
    cleared: Sequence[tuple[Operand, int]],
) -> None:
    """`cleared` has the matrices whose rows follow the ragged axis, each with its columns."""
    ends, rests = problem.ends, [_as_integers(x, problem.ragged_length, width) for x, width in cleared]
    arguments = {
        "ends": Tensor(ends.name, problem.batch, ends.batch_strides, ends.dtype),
        **{f"rest{number}": rest for number, rest in enumerate(rests)},
        **tables,
    }
    blocks = min(problem.ragged_length, plan.gpu.multiprocessors) if rests else 1
    plan.launch(
        "ragged_layout",
        Kernel("ragged", (ends.dtype, *(rest.dtype for rest in rests))),
        {
            **arguments,
            "length": problem.ragged_length,
            "height": height,
            "blocks": blocks,
            "origin": problem.origin,
        },
        PASS_MICROSECONDS,
        "the ends are read on the device",
    )


def _as_integers(matrix: Operand, rows: int, columns: int) -> Tensor:
    """(rows, runs, pieces of a run). A run is an element, or where that allows wider pieces, a piece."""
    size = matrix.dtype.itemsize
    down, across, run = matrix.row_stride * size, matrix.column_stride * size, size
    if across == size and math.gcd(matrix.alignment, down, columns * size) >= _WIDEST_UNIT:
        across = run = _WIDEST_UNIT
    unit = min(run, matrix.alignment, _WIDEST_UNIT)
    shape, strides = (rows, columns * size // run, run // unit), (down // unit, across // unit, 1)
    return Tensor(matrix.name, shape, strides, dtypes.named(f"uint{8 * unit}"))
