"""Structured operands, `gs.conj` and `gs.gram`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.api.products import matmul
from gemmsmith.arrays.marked import Marked, Marks
from gemmsmith.arrays.registry import library_of, to_view
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.arrays.wrappers import leaving_unread
from gemmsmith.autodiff.entry import traced_as
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.structure import Kind, Structure, Triangle
from gemmsmith.core.view import CPU, View


class Operand(Marked):
    """An array with a way to read it, for either side of `gs.matmul`. Nothing is copied.

    One matrix is also a linear operator for the solvers of `scipy.sparse.linalg`.
    """

    __slots__ = ()

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the matrices that it stands for."""
        return self._outline().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's, whichever library has the array."""
        return numpy_dtype(self._outline().dtype)

    def _outline(self) -> View:
        if library_of(self).is_watched(self):
            shape = tuple(self.array.shape)
            return self.marks.applied(View(0, shape, shape, as_dtype(self.array.dtype), CPU))
        with leaving_unread(scalars=True):
            return to_view(self, "the operand", is_factor=True)

    def matmat(self, x: Any) -> Any:
        """`self @ x`."""
        return matmul(self, x)

    def rmatmat(self, x: Any) -> Any:
        """`self.H @ x`."""
        return matmul(self.H, x)

    matvec, rmatvec = matmat, rmatmat

    def __matmul__(self, other: Any) -> Any:
        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return matmul(other, self)

    def __repr__(self) -> str:
        structure, transposed, conjugated = self.marks[:3]
        words = ["transposed" * transposed, "conjugated" * conjugated, str(structure or "")]
        return f"<gemmsmith operand: {' '.join(filter(None, words)) or 'plain'} {type(self.array).__name__}>"


def symmetric(a: Any, uplo: Triangle = "lower") -> Operand:
    """The symmetric matrices whose "lower" or "upper" triangles are those of `a`."""
    return _structured(a, "symmetric", uplo)


def hermitian(a: Any, uplo: Triangle = "lower") -> Operand:
    """The Hermitian matrices with those triangles. The diagonal's imaginary parts count as zero."""
    return _structured(a, "hermitian", uplo)


def triangular(a: Any, uplo: Triangle = "lower", unit: bool = False) -> Operand:
    """Those triangles of `a`, with zeros elsewhere. With `unit`, the diagonal counts as ones."""
    if not isinstance(unit, (bool, np.bool_)):
        raise ArgumentTypeError(f"unit must be True or False, not {unit!r}")
    return _structured(a, "triangular", uplo, bool(unit))


def diagonal(v: Any) -> Operand:
    """The diagonal matrices that hold the last axis of `v`. Their zeros are never multiplied."""
    return _structured(v, "diagonal")


def conj(a: Any) -> Operand:
    """The conjugate of an array or of another operand."""
    return Operand(*_unwrapped(a)).conj()


def gram(a: Any, c: Any = None, **options: Any) -> Any:
    """`matmul(a, a^H, c, **options)` in about half the work. `c` need not be symmetric."""
    return matmul(a, adjoint(a), c, **options)


def adjoint(a: Any) -> Marked:
    """The `b` of `gram(a)`."""
    array, (structure, transposed, conjugated, _, quantization) = _unwrapped(a)
    return Marked(array, Marks(structure, not transposed, not conjugated, True, quantization))


def _unwrapped(a: Any) -> tuple[Any, Marks]:
    if isinstance(a, Marked):
        return a.array, a.marks
    _check_array(a)
    return a, Marks()


@traced_as(lambda a: None)
def _check_array(a: Any) -> None:
    try:
        library_of(a)
    except ArgumentTypeError as error:
        raise ArgumentTypeError(f"the operand cannot be used: {error}") from None


def _structured(a: Any, kind: Kind, uplo: Triangle = "lower", unit: bool = False) -> Operand:
    if not (isinstance(uplo, str) and uplo in ("lower", "upper")):
        raise ArgumentError(f'uplo must be "lower" or "upper", not {uplo!r}')
    array, marks = _unwrapped(a)
    if marks.structure is not None:
        raise ArgumentError(f"a {marks.structure.kind} operand cannot also be {kind}")
    if marks.quantization is not None:
        raise ArgumentError(f"a quantised operand cannot also be {kind}")
    if marks.transposed and kind == "diagonal":
        raise ArgumentError("transpose the array itself before taking diagonals from it")
    structure = Structure(kind, uplo, unit)
    _, transposed, conjugated, mirrors_a, _ = marks
    marks = Marks(structure.transposed() if transposed else structure, transposed, conjugated, mirrors_a)
    try:
        # Each element of a Warp array may be a vector or a matrix.
        shape = (*array.shape, *getattr(getattr(array, "dtype", None), "_shape_", ()))
    except (AttributeError, RuntimeError):
        # A list or a nested tensor, which the product will check.
        return Operand(array, marks)
    marks.check(shape)
    return Operand(array, marks)
