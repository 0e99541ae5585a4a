"""Maps one strided product onto `gemm` or `gemv`, with its sizes and flags built once."""

from __future__ import annotations

import ctypes
import itertools
import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gemmsmith.backends.cpu import library
from gemmsmith.backends.cpu.memory import Scalar
from gemmsmith.core.problem import Operand
from gemmsmith.planner.algorithm import log

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}

# A routine's arguments in their order, with None for those that come with each call.
Settings = dict[str, str | int | None]


class Matrix(NamedTuple):
    """Strides count elements."""

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    conjugated: bool = False

    @classmethod
    def of(cls, operand: Operand, shape: Sequence[int]) -> Matrix:
        return cls(shape[-2], shape[-1], operand.row_stride, operand.column_stride, operand.conjugated)

    def transposed(self) -> Matrix:
        return Matrix(self.columns, self.rows, self.column_stride, self.row_stride, self.conjugated)

    def leading_dimension(self) -> int | None:
        """As a column-major matrix, if it is one."""
        leading = self.column_stride if self.columns > 1 else self.rows
        contiguous = self.row_stride == 1 or self.rows == 1
        fits = max(leading, self.columns) <= library.load().largest_size
        return leading if contiguous and leading >= self.rows and fits else None

    def as_argument(self) -> tuple[str, int] | None:
        """BLAS's `trans` flag and leading dimension. It can conjugate only what it also transposes."""
        if not self.conjugated and (leading := self.leading_dimension()):
            return "N", leading
        leading = self.transposed().leading_dimension()
        return ("C" if self.conjugated else "T", leading) if leading else None


_at = ctypes.c_void_p


class Call:
    """`out = alpha * a @ b + beta * out` for a column-major `out`; `swapped` exchanges `a` and `b`."""

    def __init__(self, name: str, settings: Settings, *, swapped: bool) -> None:
        blas = library.load()
        self.name = name
        self._settings = settings
        self._swapped = swapped
        self._function = blas.routine(name, 0)
        self._pair = (ctypes.c_float if name[0] in "sc" else ctypes.c_double) * 2
        self._zero, self._one = ctypes.byref(self._pair(0, 0)), ctypes.byref(self._pair(1, 0))
        self._values = [
            ctypes.c_char(value.encode()) if isinstance(value, str) else blas.integer(value)
            for value in settings.values()
            if value is not None
        ]
        *leading, self._lda, self._ldb, self._ldc = map(ctypes.byref, self._values)
        self._leading = tuple(leading)

    def __call__(self, a: int, b: int, out: int, alpha: Scalar, beta: Scalar) -> None:
        if self._swapped:
            a, b = b, a
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s", self._text(alpha, hex(a), hex(b), beta, hex(out)))
        first = self._one if alpha == 1 else self._pair(alpha.real, alpha.imag)
        second = self._zero if beta == 0 else self._pair(beta.real, beta.imag)
        self._function(
            *self._leading, first, _at(a), self._lda, _at(b), self._ldb, second, _at(out), self._ldc
        )

    def __str__(self) -> str:
        first, second = ("b", "a") if self._swapped else ("a", "b")
        return self._text("alpha", first, second, "beta", "out")

    def _text(self, *late: object) -> str:
        values = iter(late)
        pairs = (
            f"{name}={next(values) if value is None else value}" for name, value in self._settings.items()
        )
        return f"{self.name}({', '.join(pairs)})"


def match(dtype: str, a: Matrix, b: Matrix, out: Matrix) -> Call | None:
    """The routine that takes the matrices where they lie, as `out = a @ b` or as `out.T = b.T @ a.T`."""
    forms = {False: (a, b, out), True: (b.transposed(), a.transposed(), out.transposed())}
    for name, settings_for in (("gemv", _gemv), ("gemm", _gemm)):
        for swapped, matrices in forms.items():
            if settings := settings_for(*matrices):
                return Call(PREFIXES[dtype] + name, settings, swapped=swapped)
    return None


def _gemm(a: Matrix, b: Matrix, out: Matrix) -> Settings | None:
    left, right, ldc = a.as_argument(), b.as_argument(), out.leading_dimension()
    if not (left and right and ldc):
        return None
    sizes: Settings = {"transa": left[0], "transb": right[0], "m": a.rows, "n": b.columns, "k": a.columns}
    inputs: Settings = {"alpha": None, "a": None, "lda": left[1], "b": None, "ldb": right[1]}
    return {**sizes, **inputs, "beta": None, "c": None, "ldc": ldc}


def _gemv(a: Matrix, x: Matrix, y: Matrix) -> Settings | None:
    if x.columns > 1 or x.conjugated:
        return None
    # A vector's increment is its leading dimension as a row.
    matrix, incx, incy = (
        a.as_argument(),
        x.transposed().leading_dimension(),
        y.transposed().leading_dimension(),
    )
    if not (matrix and incx and incy):
        return None
    stored = a if matrix[0] == "N" else a.transposed()
    sizes: Settings = {"trans": matrix[0], "m": stored.rows, "n": stored.columns}
    inputs: Settings = {"alpha": None, "a": None, "lda": matrix[1], "x": None, "incx": incx}
    return {**sizes, **inputs, "beta": None, "y": None, "incy": incy}


def batch_offsets(batch: Sequence[int], strides: Sequence[Sequence[int]]) -> Iterable[list[int]]:
    """For each matrix of the batch, its offset in each array. `strides` has a sequence for each array."""
    for index in itertools.product(*map(range, batch)):
        yield [sum(map(int.__mul__, index, steps)) for steps in strides]
