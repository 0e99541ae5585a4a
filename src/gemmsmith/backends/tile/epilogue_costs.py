"""What an epilogue costs beyond scaling and rounding: in time, and in registers."""

from __future__ import annotations

from typing import Any

from gemmsmith.backends.tile.arguments import epilogue_arrays, tensor_spec
from gemmsmith.backends.tile.gemm import Gemm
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


def registers(gemm: Gemm) -> int:
    """What each thread needs beside its accumulators in order not to spill, as found by compiling."""
    problem = gemm.problem
    operations = () if problem.function is None else problem.function.steps
    arrays = len(epilogue_arrays(problem))
    if reads_unaligned(gemm) and problem.pattern.gram:
        return 112
    if arrays > 3 or len(gemm.matrices) > 1 or any(step.operator in _CALLING for step in operations):
        return 80
    return 48 if reads_unaligned(gemm) else 16 * bool(problem.is_fused or gemm.matrices)


def reads_unaligned(gemm: Gemm) -> bool:
    """Whether it reads a matrix one element at a time, each with an address and a guard of its own."""
    matrices = gemm.matrices.values()
    return any(gemm.n_multiple == 1 or tensor_spec(x).alignment < MAX_ALIGNMENT for x in matrices)


def units(gemm: Gemm) -> int:
    """The work for each element."""
    spec = gemm.epilogue
    operations = () if spec.function is None else spec.function.steps
    loaded = len(gemm.matrices) - len(gemm.spec.store.prefetched) if gemm.matrices else 0
    return len(spec.inputs) + sum(_UNITS.get(step.operator, 1) for step in operations) + _LOAD_UNITS * loaded


def of_tile(work: int, elements: Any) -> Any:
    """The microseconds for a tile of that many elements, each with so many units of work."""
    return bool(work) * _START_MICROSECONDS + elements * work / _UNITS_PER_MICROSECOND


def microseconds(gemm: Gemm) -> float:
    """For one tile."""
    return float(of_tile(units(gemm), gemm.tiling.block_m * gemm.tiling.block_n))
