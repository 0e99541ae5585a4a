"""Arrays that are read in a special way: transposed, conjugated, or as a structured or quantised matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from gemmsmith.arrays.library import Library
from gemmsmith.core.dtypes import DType, uint8
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.problem import MAX_ALIGNMENT
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.structure import Structure
from gemmsmith.core.view import Device, View

_Axis = TypeVar("_Axis")


def last_two_swapped(axes: Sequence[_Axis]) -> tuple[_Axis, ...]:
    """The sizes, strides or labels of the transposed matrices."""
    return (*axes[:-2], *axes[-2:][::-1])


class Marks(NamedTuple):
    """The structure or quantisation is that of the array as it is stored, and the others apply after it."""

    structure: Structure | None = None
    transposed: bool = False
    conjugated: bool = False
    mirrors_a: bool = False
    # The array's last axis then has the bytes of one matrix.
    quantization: Quantization | None = None

    def check(self, shape: tuple[int, ...]) -> None:
        if self.structure is None:
            return
        if self.structure.kind == "diagonal":
            if not shape:
                raise ArgumentError("a diagonal needs at least one axis")
        elif len(shape) < 2 or shape[-1] != shape[-2]:
            raise ArgumentError(f"a {self.structure.kind} matrix is square, but the shape is {shape}")

    def applied(self, view: View) -> View:
        if self.quantization is not None:
            return _as_quantized(view, self.quantization._replace(is_transposed=self.transposed))
        self.check(view.shape)
        shape, strides, structure = view.shape, view.strides, self.structure
        if structure is not None and structure.kind == "diagonal":
            shape, strides = (*shape, shape[-1]), (*strides, 0)
        if self.transposed:
            shape, strides = last_two_swapped(shape), last_two_swapped(strides)
            structure = structure and structure.transposed()
        if structure is not None and structure.unit and view.negated:
            raise ArgumentError("its negation is lazy, and would reach the unit diagonal: call resolve_neg")
        conjugated = view.conjugated != (self.conjugated and view.dtype.is_complex)
        return view._replace(
            shape=shape, strides=strides, conjugated=conjugated, structure=structure, mirrors_a=self.mirrors_a
        )


def _as_quantized(view: View, matrix: Quantization) -> View:
    if view.dtype is not uint8 or view.shape[-1:] != (matrix.nbytes,):
        raise ArgumentError(
            f"its buffer is {view.dtype} of shape {view.shape}, not uint8 with a last axis of {matrix.nbytes}"
        )
    steps = [step for size, step in zip(view.shape[:-1], view.strides, strict=False) if size > 1]
    if 0 not in view.shape and (view.strides[-1] != 1 or math.gcd(view.address, *steps) % MAX_ALIGNMENT):
        raise ArgumentError(f"its buffer must be contiguous, and aligned to {MAX_ALIGNMENT} bytes")
    sides = (matrix.rows, matrix.columns)[:: -1 if matrix.is_transposed else 1]
    return view._replace(
        shape=(*view.shape[:-1], *sides), strides=(*view.strides[:-1], 0, 0), quantization=matrix
    )


class Marked:
    """An operand of `gs.matmul` that shares its array's memory."""

    __slots__ = ("array", "marks")
    # Makes NumPy leave `ndarray @ operand` to us.
    __array_ufunc__ = None

    def __init__(self, array: Any, marks: Marks) -> None:
        self.array, self.marks = array, marks

    @property
    def T(self) -> Self:
        """With the last two axes exchanged."""
        structure, transposed, conjugated, mirrors_a, quantization = self.marks
        return type(self)(self.array, Marks(structure, not transposed, conjugated, mirrors_a, quantization))

    @property
    def H(self) -> Self:
        """The conjugate transpose."""
        return self.T.conj()

    def conj(self) -> Self:
        structure, transposed, conjugated, mirrors_a, quantization = self.marks
        return type(self)(self.array, Marks(structure, transposed, not conjugated, mirrors_a, quantization))


class MarkedLibrary(Library):
    """Leaves the memory to the library of the array inside, which also makes the results."""

    name = "gemmsmith"

    def __init__(self, library_for: Callable[[type], Library]) -> None:
        self._library_for = library_for

    def inner(self, operand: Marked) -> Library:
        return self._library_for(type(operand.array))

    def adopt(self, array: Marked, stream: int | None) -> Marked:
        adopted = self.inner(array).adopt(array.array, stream)
        return array if adopted is array.array else Marked(adopted, array.marks)

    def view(self, array: Marked) -> View:
        return array.marks.applied(self.inner(array).view(array.array))._replace(read_only=True)

    def probe(self, array: Marked) -> tuple[Hashable, int]:
        library = self.inner(array)
        key, address = library.probe(array.array)
        return (library, key, array.marks), address

    def is_watched(self, array: Marked) -> bool:
        return self.inner(array).is_watched(array.array)

    def detach(self, array: Marked) -> Marked:
        return Marked(self.inner(array).detach(array.array), array.marks)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        raise AssertionError("`registry.maker_of` gives the library of the array inside")
