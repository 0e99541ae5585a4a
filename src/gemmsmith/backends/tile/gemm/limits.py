"""The problems that the tensor-core product cannot serve with any knobs."""

from __future__ import annotations

from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Problem

# TMA has five axes, and a product whose K is cut spends one on the parts.
MOST_BATCH_AXES = 2
_SIZE_LIMIT = 1 << 30
# The types that one instruction multiplies with each other.
_KINS = (
    {dtypes.float16},
    {dtypes.bfloat16},
    {dtypes.int8, dtypes.uint8},
    {dtypes.float8_e4m3fn, dtypes.float8_e5m2},
)


def type_refusal(problem: Problem) -> str | None:
    """The reasons that do not depend on M or on the batch."""
    if not any({problem.a.dtype, problem.b.dtype} <= kin for kin in _KINS):
        kinds = "float16, bfloat16, 8-bit integers or float8"
        return f"it multiplies {kinds}, not {problem.a.dtype} by {problem.b.dtype}"
    if problem.out.dtype.is_complex:
        return f"its results are real, not {problem.out.dtype}"
    if problem.k == 0:
        return "there is nothing to multiply"
    return None


def problem_refusal(problem: Problem) -> str | None:
    if (reason := type_refusal(problem)) is not None:
        return reason
    # Under batch invariance K is never cut.
    most_axes = MOST_BATCH_AXES + problem.batch_invariant
    if len(problem.batch) > most_axes:
        return f"the batch has more than {most_axes} axes that cannot be merged"
    tiles = problem.batch_count * ceildiv(problem.m, 64) * ceildiv(problem.n, 64)
    if max(problem.m, problem.n, problem.k, 8 * tiles) > _SIZE_LIMIT:
        return "a size is too large for its 32-bit indices"
    if 0 in (*problem.a.strides[-2:], *problem.b.strides[-2:]) and not problem.batch_invariant:
        return "an operand repeats a row or column, which a copy would have to expand"
    return None
