"""The pass that turns a ragged product's ends into the tables that its kernels read."""

from __future__ import annotations

from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem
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


def emit_tables(plan: Builder, problem: Problem, height: int) -> dict[str, Tensor]:
    """Clamps the ends, lists the tiles of that length, and clears the result past the last end."""
    tables = {
        "bounds": plan.array("group_bounds", (problem.batch_count + 1,), dtypes.int32),
        "tiles": plan.array("group_tiles", (most_tiles(problem, height) + 1, 2), dtypes.int32),
    }
    ends, rest = problem.ends, _result_as_integers(problem)
    arguments = {
        "ends": Tensor(ends.name, problem.batch, ends.batch_strides, ends.dtype),
        "rest": rest,
        **tables,
    }
    blocks = min(problem.ragged_length, plan.gpu.multiprocessors) if rest.shape[1] else 1
    plan.launch(
        "ragged_layout",
        Kernel("ragged", (ends.dtype, rest.dtype)),
        {**arguments, "height": height, "blocks": blocks, "origin": problem.origin},
        PASS_MICROSECONDS,
        "the ends are read on the device",
    )
    return tables


def _result_as_integers(problem: Problem) -> Tensor:
    """(ragged axis, other axis, pieces of an element). It is empty if the result has no ragged axis."""
    problem = problem.transposed() if problem.ragged == "n" else problem
    out, width = problem.out, problem.n * (problem.ragged == "m")
    unit = dtypes.named(f"uint{8 * min(out.dtype.itemsize, out.alignment, _WIDEST_UNIT)}")
    pieces = out.dtype.itemsize // unit.itemsize
    strides = (out.row_stride * pieces, out.column_stride * pieces, 1)
    return Tensor(out.name, (problem.ragged_length, width, pieces), strides, unit)
