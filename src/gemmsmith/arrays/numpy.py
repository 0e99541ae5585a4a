"""NumPy arrays, nested lists, and NumPy as a window on any memory."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gemmsmith.arrays.labels import unit_of
from gemmsmith.arrays.library import Library, element_strides, out_of_memory, refused_kind
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.arrays.wrappers import chunk_of, computed, contents, unread_outline
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, Error
from gemmsmith.core.view import CPU, Device, View, dense_strides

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
# NumPy spells a type's name in Python, which takes longer than the rest of a view.
_dtype_of = functools.lru_cache(maxsize=64)(as_dtype)


class Numpy(Library):
    name = "NumPy"

    def adopt(self, array: Any, stream: int | None) -> NDArray[Any]:
        size = _dtype_of(array.dtype).itemsize
        steps = (step for length, step in zip(array.shape, array.strides, strict=True) if length > 1)
        if array.dtype.isnative and not any(offset % size for offset in (address_of(array), *steps)):
            return array  # type: ignore[no-any-return]
        distinct = np.asarray(array)[(*(slice(None if step else 1) for step in array.strides), ...)]
        copy = distinct.astype(array.dtype.newbyteorder("="))
        copy.flags.writeable = _writable(array)
        return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)

    def view(self, array: NDArray[Any]) -> View:
        dtype = _dtype_of(array.dtype)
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

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, device: Device
    ) -> Callable[[], tuple[Any, int]]:
        empty, kind = np.empty, numpy_dtype(dtype)

        def allocate() -> tuple[Any, int]:
            try:
                array = empty(shape, kind)
            except (MemoryError, ValueError):
                raise out_of_memory(shape, dtype, device) from None
            return array, address_of(array)

        return allocate


class Quantities(Numpy):
    """Subclasses of NumPy's array that have a unit. Their keys are unlike those of plain ones."""

    def probe(self, array: NDArray[Any]) -> tuple[Hashable, int]:
        key, address = super().probe(array)
        return (key, type(array).__module__, str(unit_of(array))), address


class _Unread(NamedTuple):
    """Stands for an array of which only the shape and type are wanted."""

    view: View


class Lists(Numpy):
    """Nested lists and tuples, NumPy's scalars, and objects that offer only `__array__`."""

    def adopt(self, array: Any, stream: int | None) -> Any:
        if (outline := unread_outline(array)) is not None:
            _check_plain(chunk_of(array))
            shape, dtype = outline
            if not shape:
                # A number on the host is always read. This one drops no term.
                return super().adopt(np.full((), 2, dtype), stream)
            return _Unread(View(256, shape, dense_strides(shape), as_dtype(dtype), CPU, read_only=True))
        try:
            converted = np.array(_stackable(array))
        except Error:
            raise
        except (ValueError, TypeError, RuntimeError) as error:
            raise ArgumentError(f"it is not a rectangular block of numbers ({error})") from None
        return super().adopt(converted, stream)

    def view(self, array: Any) -> View:
        return array.view if isinstance(array, _Unread) else super().view(array)

    def probe(self, array: Any) -> tuple[Hashable, int]:
        return object(), 0


def _stackable(data: Any) -> Any:
    """The same with each container read, once."""
    if isinstance(data, list | tuple):
        return data if set(map(type, data)) <= {int, float, complex} else list(map(_stackable, data))
    if (outline := unread_outline(data)) is not None:
        _check_plain(chunk_of(data))
        return np.zeros(*outline)
    inner = computed(contents(data))
    _check_plain(inner)
    # Only xarray knows how to load what it has left in a file.
    is_ready = isinstance(inner, np.ndarray) or inner is not contents(data)
    values = np.asanyarray(inner if is_ready else data)
    _check_plain(values)
    return values


def _check_plain(data: Any) -> None:
    """`np.array` would drop a mask or a gradient without a word."""
    if getattr(data, "requires_grad", False) is True:
        obstacle = "an array that needs a gradient"
    elif adjective := refused_kind(type(data)):
        obstacle = f"a {adjective} array"
    else:
        return
    raise ArgumentTypeError(f"it holds {obstacle}, and only plain numbers and arrays can be stacked")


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
QUANTITIES = Quantities()
LISTS = Lists()
