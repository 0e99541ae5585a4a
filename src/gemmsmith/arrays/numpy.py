"""NumPy arrays, nested lists, and NumPy as a window on any memory."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.arrays.library import Library, element_strides, out_of_memory
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View

if TYPE_CHECKING:
    from numpy.typing import NDArray


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """Reads the data pointer where NumPy's C interface puts it, which is five times faster than asking."""
    pointer_at, offset = ctypes.c_size_t.from_address, object.__basicsize__

    def read(array: NDArray[Any]) -> int:
        return pointer_at(id(array) + offset).value

    sample = np.empty(1)
    return read if read(sample) == sample.ctypes.data else lambda array: array.ctypes.data


address_of = _address_reader()


class Numpy(Library):
    name = "NumPy"

    def adopt(self, array: Any, stream: int | None) -> NDArray[Any]:
        size = as_dtype(array.dtype).itemsize
        steps = (step for length, step in zip(array.shape, array.strides, strict=True) if length > 1)
        if array.dtype.isnative and not any(offset % size for offset in (address_of(array), *steps)):
            return array  # type: ignore[no-any-return]
        distinct = np.asarray(array)[(*(slice(None if step else 1) for step in array.strides), ...)]
        copy = distinct.astype(array.dtype.newbyteorder("="))
        copy.flags.writeable = _writable(array)
        return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)

    def view(self, array: NDArray[Any]) -> View:
        dtype = as_dtype(array.dtype)
        strides = element_strides(array.shape, array.strides, dtype)
        return View(
            address_of(array), array.shape, strides, dtype, CPU, False, False, not _writable(array), array
        )

    def probe(self, array: NDArray[Any]) -> tuple[Hashable, int]:
        address = address_of(array)
        return (array.shape, array.strides, array.dtype, address & 15, array.flags.num & _WRITEABLE), address

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        try:
            array = np.empty(shape, numpy_dtype(dtype))
        except (MemoryError, ValueError):
            raise out_of_memory(shape, dtype, device) from None
        return array, address_of(array)


class Lists(Numpy):
    """Nested lists and tuples, NumPy's scalars, and objects that offer only `__array__`."""

    def adopt(self, array: Any, stream: int | None) -> NDArray[Any]:
        try:
            obstacle = _unstackable(array)
            converted = None if obstacle else np.array(array)
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"it is not a rectangular block of numbers ({error})") from None
        if converted is None:
            raise ArgumentTypeError(f"it holds {obstacle}, and only plain numbers and arrays can be stacked")
        return super().adopt(converted, stream)

    def probe(self, array: Any) -> tuple[Hashable, int]:
        return object(), 0


def _unstackable(data: Any) -> str | None:
    """`np.array` would drop a mask or a gradient without a word."""
    if isinstance(data, list | tuple):
        is_numbers = set(map(type, data)) <= {int, float, complex}
        return None if is_numbers else next(filter(None, map(_unstackable, data)), None)
    if getattr(data, "requires_grad", False):
        return "an array that needs a gradient"
    if "numpy.ma" in sys.modules and isinstance(np.asanyarray(data), np.ma.MaskedArray):
        return "a masked array"
    return None


# Asking `flags.writeable` warns about the arrays that `np.broadcast_arrays` returns.
_WRITEABLE = 0x400


def _writable(array: NDArray[Any]) -> bool:
    return bool(array.flags.num & _WRITEABLE)


class _Window:
    def __init__(self, view: View, typestr: str) -> None:
        self.owner = view.owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": typestr,
            # NumPy refuses a null pointer, which other libraries give to empty arrays.
            "data": (view.address or 256, view.read_only),
            "shape": view.shape,
            "strides": tuple(step * view.dtype.itemsize for step in view.strides),
        }


def window(view: View) -> NDArray[Any]:
    """The view's bytes as a NumPy array that keeps them alive. Its type is only of the right size."""
    size = view.dtype.itemsize
    return np.asarray(_Window(view, np.dtype("c16" if size == 16 else f"u{size}").str))


def host_array(view: View) -> NDArray[Any]:
    """The values of a view of host memory. It is a copy only if they are lazily conjugated or negated."""
    array = window(view).view(numpy_dtype(view.dtype))
    if view.conjugated:
        array = np.asarray(array.conj())
    return np.asarray(-array) if view.negated else array


NUMPY = Numpy()
LISTS = Lists()
