"""Products with an epilogue or 8-bit factors: their operands, their check and their peers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

import gemmsmith as gs
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.bench import check
from gemmsmith.bench.arena import Arena
from gemmsmith.bench.case import Case, Matrices, problem_in
from gemmsmith.bench.contenders import in_pytorch
from gemmsmith.bench.pool import PERIOD
from gemmsmith.bench.workbench import Contender, Workbench, count_sets
from gemmsmith.call.call import parse_call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import DOUBLE_TYPES
from gemmsmith.core.problem import SCALE_BLOCK, Problem
from gemmsmith.core.view import Device, View
from gemmsmith.planner.algorithm import Family

Array = NDArray[Any]

_SAMPLED_ROWS, _SAMPLED_COLUMNS = 32, 512
# More than Hopper's short sums lose on terms of random sign, as a share of the terms' magnitudes.
_FLOAT8_SUMMING = 2.0**-12
# No activation here is steeper.
_STEEPEST = 1.2
BFLOAT16_UNIT = 2.0**-8


def _gated(total: Any, gate: Any) -> Any:
    return gs.ops.silu(total) * gate


class Input(NamedTuple):
    dtype: DType
    matrices: Matrices
    is_scale: bool = False


@dataclass(frozen=True)
class FusedCase(Case):
    ending: Literal["", "bias, GELU", "SiLU gate", "row scales", "block scales"] = ""

    @property
    def arrays(self) -> list[Input]:
        """`a`, `b`, the result, and what the ending reads. Block scales lie as PyTorch needs them."""
        m, n, blocks = self.m, self.n, ceildiv(self.k, SCALE_BLOCK)
        scale = functools.partial(Input, dtypes.float32, is_scale=True)
        extras = {
            "bias, GELU": [Input(self.dtype, Matrices(1, 1, n))],
            "SiLU gate": [Input(self.dtype, Matrices(1, m, n))],
            "row scales": [scale(Matrices(1, m, 1)), scale(Matrices(1, 1, n))],
            "block scales": [
                scale(Matrices(1, *x, True)) for x in ((m, blocks), (blocks, ceildiv(n, SCALE_BLOCK)))
            ],
        }.get(self.ending, [])
        types = (self.dtype, self.dtype, dtypes.int32 if self.dtype.is_integer else dtypes.bfloat16)
        return [*map(Input, types, self.operands), *extras]

    def keywords(self, *extras: Any) -> dict[str, Any]:
        """Those of `gs.matmul`."""
        given = {"bias": None, "epilogue": None, "epilogue_args": (), "scale_a": None, "scale_b": None}
        if self.ending == "bias, GELU":
            return given | {"bias": extras[0], "epilogue": "gelu_tanh"}
        if self.ending == "SiLU gate":
            return given | {"epilogue": _gated, "epilogue_args": extras}
        return given | dict(zip(("scale_a", "scale_b"), extras, strict=False))

    def problem(self, device: Device) -> Problem:
        a, b, out, *views = (
            View(0, x.matrices.shape, x.matrices.strides, x.dtype, device) for x in self.arrays
        )
        return problem_in(parse_call("matmul", a, b, out=out, **self.keywords(*views)))

    def __str__(self) -> str:
        return f"{super().__str__()} {self.ending}".strip()


@functools.cache
def _block(dtype: DType, is_scale: bool, seed: int) -> Array:
    """What an array's memory repeats."""
    random = np.random.default_rng(seed)
    if dtype.is_integer:
        return random.integers(-128, 128, PERIOD).astype(numpy_dtype(dtype))
    return (random.uniform(0.5, 1.5, PERIOD) if is_scale else random.standard_normal(PERIOD)).astype(
        numpy_dtype(dtype)
    )


class FusedOperands:
    """Sets of a case's arrays to rotate over, and the means to check a sample of the first set's result."""

    def __init__(self, case: FusedCase, allocate: Callable[[DType, int], Arena], rotated_bytes: int) -> None:
        self._case, self._out = case, case.arrays[2].matrices
        set_bytes = sum(each.dtype.itemsize * each.matrices.size for each in case.arrays)
        self._arenas, self.sets = [], []
        for _ in range(count_sets(set_bytes, rotated_bytes)):
            arenas = [allocate(each.dtype, each.matrices.size) for each in case.arrays]
            for seed, (arena, each) in enumerate(zip(arenas, case.arrays, strict=True)):
                arena.repeat(_block(each.dtype, each.is_scale, seed))
            self._arenas.append(arenas)
            self.sets.append(tuple(x.array(0, y.matrices) for x, y in zip(arenas, case.arrays, strict=True)))

    def poison(self) -> None:
        self._arenas[0][2].fill(check.POISON, self._out.size)

    def fault(self) -> str | None:
        """The matrices of a batch count as rows of one."""
        result = self._arenas[0][2].read(self._out.size).reshape(-1, self._out.columns)
        # Among integers the poison is -1, which is also a result.
        if not self._case.dtype.is_integer:
            check.require_written(result)
        return self._sample.first_error(result)

    def _values(self, number: int, rows: Array, columns: Array, matrix: int = 0) -> Array:
        each = self._case.arrays[number]
        down, across = each.matrices.strides[-2:]
        places = rows[:, None] % each.matrices.rows * down + columns % each.matrices.columns * across
        places += matrix * each.matrices.rows * each.matrices.columns
        return np.asarray(_block(each.dtype, each.is_scale, number)[places % PERIOD], np.float64)

    @functools.cached_property
    def _sample(self) -> check.Sample:
        case, terms = self._case, np.arange(self._case.k)
        rows, columns = spread(case.m, _SAMPLED_ROWS), spread(case.n, _SAMPLED_COLUMNS)
        a, b = self._values(0, rows, terms), self._values(1, terms, columns)
        if case.ending.endswith("scales"):
            stretches, lines = terms // SCALE_BLOCK, columns // (SCALE_BLOCK if "block" in case.ending else 1)
            a, b = a * self._values(3, rows, stretches), b * self._values(4, stretches, lines)
        exact = a @ b
        if case.dtype.is_integer:
            return check.Sample(rows, columns, exact, np.zeros(exact.shape))
        bound = summing_error(case.dtype, case.k) * (np.abs(a) @ np.abs(b))
        if case.ending == "bias, GELU":
            exact, bound = gs.ops.gelu_tanh(exact + self._values(3, rows, columns)), _STEEPEST * bound
        elif case.ending == "SiLU gate":
            gate = self._values(3, rows, columns)
            exact, bound = _gated(exact, gate), _STEEPEST * bound * np.abs(gate)
        return check.Sample(rows, columns, exact, with_rounding(exact, bound))


def spread(size: int, count: int) -> Array:
    """Evenly spaced indices, with the first and the last."""
    return np.unique(np.linspace(0, size - 1, count).astype(int))


def summing_error(dtype: DType, terms: int) -> float:
    """As a share of the terms' magnitudes."""
    epsilon = 2.0**-51 if dtype in DOUBLE_TYPES else 2.0**-23
    return (math.sqrt(terms) + 4) * epsilon + _FLOAT8_SUMMING * (dtype.itemsize == 1)


def with_rounding(exact: Array, bound: Array) -> Array:
    return np.asarray(bound + BFLOAT16_UNIT * (np.abs(exact) + bound))


def ours(bench: Workbench, case: FusedCase, impl: Family | None = None) -> Contender:
    def multiply(a: Any, b: Any, out: Any, *extras: Any) -> None:
        gs.matmul(a, b, out=out, impl=impl, stream=bench.stream, **case.keywords(*extras))

    return Contender(multiply)


_PYTORCH: Mapping[str, Callable[..., Any]] = {
    "cuBLASLt": lambda torch, a, b, out, bias: torch._addmm_activation(bias[0], a, b, use_gelu=True, out=out),
    "eager PyTorch": lambda torch, a, b, out, gate: torch.mul(torch.nn.functional.silu(a @ b), gate, out=out),
    "torch._int_mm": lambda torch, a, b, out: torch._int_mm(a, b, out=out),
    "torch._scaled_mm": lambda torch, a, b, out, *scales: torch._scaled_mm(
        a, b, *scales, out_dtype=out.dtype, out=out
    ),
}
# Each raises `UnavailableError` if its library is absent.
PEERS: dict[str, Callable[[Workbench], Contender]] = {
    **{name: functools.partial(in_pytorch, call) for name, call in _PYTORCH.items()},
    "NumPy int32": lambda bench: Contender(functools.partial(np.matmul, dtype=np.int32)),
}
