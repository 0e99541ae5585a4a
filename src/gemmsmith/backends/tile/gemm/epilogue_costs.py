"""What an epilogue costs beyond scaling and rounding: in time, and in registers."""

from __future__ import annotations

from gemmsmith.backends.tile.gemm.recipe import Recipe
from gemmsmith.backends.tile.operands import form_of
from gemmsmith.core.problem import MAX_ALIGNMENT

_REMAINDERS = ("floordiv", "mod", "int_floordiv", "int_mod")
# For each element, in units of one ordinary instruction. Operators that are not listed take one.
_UNITS = {
    "constant": 0,
    **dict.fromkeys(("maximum", "minimum", "where"), 2),
    **dict.fromkeys(("exp", "exp2", "log2", "rsqrt", "sigmoid", "div", "sqrt"), 10),
    **dict.fromkeys(("normal_cdf", "tanh", "log"), 16),
    **dict.fromkeys(("erf", "sin", "cos", "pow", *_REMAINDERS), 36),
}
# Threads that load a matrix themselves wait for it, eight cache lines at a time.
_LOAD_UNITS = 10
# Fitted to GELU and SiLU on an H200.
_UNITS_PER_MICROSECOND = 190e3
# Each tile first waits for its inputs.
_START_MICROSECONDS = 0.9
# These have a slow path that is a call, around which registers are saved.
_CALLING = frozenset({"div", "sqrt", "sin", "cos", "pow", *_REMAINDERS})


def registers(recipe: Recipe) -> int:
    """What each thread needs beside its sums in order not to spill, as found by compiling."""
    problem = recipe.problem
    steps = () if problem.function is None else problem.function.steps
    arrays = sum(extra.operand is not None for extra in problem.extras) + (problem.c is not None)
    if reads_unaligned(recipe) and problem.pattern.gram:
        return 112
    if arrays > 3 or len(recipe.matrices) > 1 or any(step.operator in _CALLING for step in steps):
        return 80
    return 48 if reads_unaligned(recipe) else 16 * bool(problem.is_fused or recipe.matrices)


def reads_unaligned(recipe: Recipe) -> bool:
    """Whether it reads a matrix one element at a time, each with an address and a guard of its own."""
    matrices = recipe.matrices.values()
    return any(recipe.n_multiple == 1 or form_of(x).alignment < MAX_ALIGNMENT for x in matrices)


def microseconds(recipe: Recipe) -> float:
    """For one tile."""
    config, tiling = recipe.epilogue, recipe.choice.tiling
    steps = () if config.function is None else config.function.steps
    units = len(config.inputs) + sum(_UNITS.get(step.operator, 1) for step in steps)
    units += _LOAD_UNITS * (len(recipe.matrices) - (recipe.exchanged is not None))
    return (
        bool(units) * _START_MICROSECONDS + tiling.block_m * tiling.block_n * units / _UNITS_PER_MICROSECOND
    )
