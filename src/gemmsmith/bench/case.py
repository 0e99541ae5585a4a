"""A product described by its sizes, type and layout."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gemmsmith.arrays.types import as_dtype
from gemmsmith.call.call import Call
from gemmsmith.call.describe import describe
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.precision import Mode, check_mode
from gemmsmith.core.problem import Problem

Kind = Literal["", "triangular", "symmetric", "gram"]
LAYOUTS = ("nn", "nt", "tn", "tt")

# No "i8" or "f8": NumPy's codes count bytes, so those are int64 and float64.
_SHORT_NAMES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **dict.fromkeys(("bf16", "bfp16"), "bfloat16"),
    **dict.fromkeys(("fp8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2"),
    "s8": "int8",
    "i32": "int32",
    "c64": "complex64",
    "c128": "complex128",
    "tf32": "float32",
}


class Matrices(NamedTuple):
    """One packed operand: `batch` matrices, each stored by rows or, if `transposed`, by columns."""

    batch: int
    rows: int
    columns: int
    transposed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._without_single_batch(self.batch, self.rows, self.columns)

    @property
    def strides(self) -> tuple[int, ...]:
        within = (1, self.rows) if self.transposed else (self.columns, 1)
        return self._without_single_batch(self.rows * self.columns, *within)

    def _without_single_batch(self, *values: int) -> tuple[int, ...]:
        return values[1:] if self.batch == 1 else values


@dataclass(frozen=True)
class Case:
    """`batch` products of (m, k) by (k, n). In `layout` "t" means transposed: `x @ w.T` is "nt"."""

    m: int
    n: int
    k: int
    dtype: DType = dtypes.bfloat16
    layout: str = "nn"
    batch: int = 1
    # A triangular or symmetric `a` is its lower triangle in memory. With "gram", `b` is `a` transposed.
    structure: Kind = ""
    precision: Mode = "full"

    def __post_init__(self) -> None:
        if min(self.m, self.n, self.k, self.batch) < 1:
            raise ArgumentError(f"sizes and the batch must be at least 1, not {self}")
        if self.layout not in LAYOUTS:
            raise ArgumentError(f"unknown layout {self.layout!r}: use one of {', '.join(LAYOUTS)}")

    @classmethod
    def parse(
        cls, sizes: str, dtype: str = "bfloat16", layout: str = "nn", batch: int = 1, precision: str = "full"
    ) -> Case:
        """`sizes` is "M,N,K", "MxNxK" or one number for all three. Names are taken in either case."""
        # One kind of separator only, or "1,024x512" would pass for three sizes.
        parts = sizes.split(",") if "," in sizes else re.split("[xX*\N{MULTIPLICATION SIGN}]", sizes)
        # NumPy's codes of one letter differ by case.
        dtype, precision = dtype.strip().lower() if len(dtype) > 2 else dtype, precision.strip().lower()
        if dtype == "tf32" and precision == "full":
            precision = "tf32"
        try:
            m, n, k = map(int, parts * 3 if len(parts) == 1 else parts)
        except ValueError:
            raise ArgumentError(
                f"give sizes as M,N,K, as MxNxK or as one number for all three, not {sizes!r}"
            ) from None
        try:
            element = as_dtype(_SHORT_NAMES.get(dtype, dtype))
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"{error}: name one in full, as bfloat16, float32 or int8") from None
        return cls(m, n, k, element, layout.strip().lower(), batch, precision=check_mode(precision))

    @property
    def operands(self) -> tuple[Matrices, Matrices, Matrices]:
        """`a`, `b` and the result."""
        return (
            Matrices(self.batch, self.m, self.k, self.layout[0] == "t"),
            Matrices(self.batch, self.k, self.n, self.layout[1] == "t"),
            Matrices(self.batch, self.m, self.n),
        )

    @property
    def flops(self) -> int:
        dense = (8 if self.dtype.is_complex else 2) * self.batch * self.m * self.n * self.k
        return dense // 2 if self.structure in ("triangular", "gram") else dense

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(operand.size for operand in self.operands)

    def __str__(self) -> str:
        batch = f"{self.batch} x " if self.batch != 1 else ""
        mode = f" {self.precision}" * (self.precision != "full")
        return f"{self.dtype}{mode} {self.structure or self.layout} {batch}{self.m},{self.n},{self.k}"


def problem_in(call: Call) -> Problem:
    """That of a call on a case's views."""
    problem = describe(call, None).problem
    assert problem is not None, "a case is never empty"
    return problem
