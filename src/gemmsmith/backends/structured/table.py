"""The structured routines of BLAS and cuBLAS, and how a problem fits one.

The routines are column-major. A problem is tried as it is and as out^T = b^T a^T, which exchanges the sides.
A row-major operand is the transpose of a column-major one, whose other triangle is the stored one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.structure import Kind, opposite

# The letters and sizes that a routine takes, by the names in its signature.
Settings = dict[str, str | int]
Side = Literal["a", "b"]
# Takes the routine's "a", "b", "c", alpha and beta by those names, then a workspace and the stream.
Call = Callable[[dict[str, Any], int, int], None]

# Both libraries take this much, whichever integers they were built with.
_SIZE_LIMIT = 2**31 - 16


class Stored(NamedTuple):
    """An operand as a column-major array, and what must be done to that to give the operand."""

    leading: int
    transposed: bool
    conjugated: bool

    @property
    def operation(self) -> str | None:
        """BLAS can conjugate only what it also transposes."""
        return {(False, False): "N", (True, False): "T", (True, True): "C"}.get(self[1:])


def stored(operand: Operand, rows: int, columns: int) -> Iterator[Stored]:
    """Each way to see the operand where it lies."""
    for transposed, (row_stride, column_stride, height, width) in enumerate(
        [(*operand.strides[-2:], rows, columns), (*operand.strides[:-3:-1], columns, rows)]
    ):
        leading = column_stride if width > 1 else height
        if (row_stride == 1 or height == 1) and height <= leading and max(leading, width) < _SIZE_LIMIT:
            yield Stored(leading, bool(transposed), operand.conjugated)


def plain_leading(operand: Operand, rows: int, columns: int) -> int | None:
    """The leading dimension, if the operand is column-major as it is."""
    return next((way.leading for way in stored(operand, rows, columns) if way.operation == "N"), None)


def _uplo(operand: Operand, way: Stored) -> str:
    assert operand.structure is not None
    return (opposite(operand.structure.uplo) if way.transposed else operand.structure.uplo)[0].upper()


def _symmetric(operand: Operand, rows: int, columns: int) -> Iterator[Settings]:
    # A Hermitian matrix's transpose is its conjugate.
    is_hermitian = kind_of(operand) == "hermitian"
    for way in stored(operand, rows, columns):
        if way.conjugated == (way.transposed and is_hermitian):
            yield {"uplo": _uplo(operand, way), "lda": way.leading}


def _triangular(operand: Operand, rows: int, columns: int) -> Iterator[Settings]:
    diag = "U" if operand.structure and operand.structure.unit else "N"
    for way in stored(operand, rows, columns):
        if way.operation:
            yield {"uplo": _uplo(operand, way), "trans": way.operation, "diag": diag, "lda": way.leading}


def _gram(operand: Operand, rows: int, columns: int) -> Iterator[Settings]:
    for way in stored(operand, rows, columns):
        if way.operation in ("N", "C" if operand.dtype.is_complex else "T"):
            yield {"uplo": "L", "trans": way.operation or "", "lda": way.leading}


def _diagonal(operand: Operand, rows: int, columns: int) -> Iterator[Settings]:
    step = operand.row_stride + operand.column_stride
    if not operand.conjugated and 0 < step * rows < _SIZE_LIMIT:
        yield {"inca": step}


def kind_of(operand: Operand) -> Kind | None:
    kind = None if operand.structure is None else operand.structure.kind
    return "symmetric" if kind == "hermitian" and not operand.dtype.is_complex else kind


class Routine(NamedTuple):
    name: str
    # The structure of its operand "a". None stands for a product with that operand's own adjoint.
    kind: Kind | None
    # The letters of the types that it has.
    types: str
    # The settings that describe "a", in each way that the routine can take it.
    fit: Callable[[Operand, int, int], Iterator[Settings]]
    # Its arguments in order. "b" is the other operand, and "c" the result.
    signature: str
    # Its share of a dense product's arithmetic.
    work: float

    def takes(self, argument: str) -> bool:
        return argument in self.signature.split()


_SYMM, _SYRK = "side uplo m n alpha a lda b ldb beta c ldc", "uplo trans n k alpha a lda beta c ldc"
_SHARED = (
    Routine("symm", "symmetric", "sdcz", _symmetric, _SYMM, 1),
    Routine("hemm", "hermitian", "cz", _symmetric, _SYMM, 1),
    Routine("syrk", None, "sd", _gram, _SYRK, 0.5),
    Routine("herk", None, "cz", _gram, _SYRK, 0.5),
)
_SYMV = "uplo m alpha a lda b incb beta c incc"
# BLAS's trmm works in place, on a "c" that starts as the other operand.
BLAS = (
    Routine("symv", "symmetric", "sd", _symmetric, _SYMV, 0.5),
    Routine("hemv", "hermitian", "cz", _symmetric, _SYMV, 0.5),
    *_SHARED,
    Routine("trmm", "triangular", "sdcz", _triangular, "side uplo trans diag m n alpha a lda c ldc", 0.5),
)
CUBLAS = (
    *_SHARED,
    Routine(
        "trmm", "triangular", "sdcz", _triangular, "side uplo trans diag m n alpha a lda b ldb c ldc", 0.5
    ),
    Routine("dgmm", "diagonal", "sdcz", _diagonal, "side m n b ldb a inca c ldc", 0),
)


def sides(routine: Routine, problem: Problem) -> list[Side]:
    """The operands that could be the routine's "a"."""
    if routine.kind is None:
        return ["a"] * problem.pattern.gram
    if routine.takes("incb") and 1 not in (problem.m, problem.n):
        return []
    named: dict[Side, Operand] = {"a": problem.a, "b": problem.b}
    return [name for name, operand in named.items() if kind_of(operand) == routine.kind]
