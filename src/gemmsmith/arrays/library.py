"""What gemmsmith needs from an array library. Errors here leave naming the argument to the caller."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.core.dtypes import DType, uint8
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError
from gemmsmith.core.view import Device, View

_REFUSED = {
    "numpy.ma": "masked",
    "astropy.utils.masked": "masked",
    "scipy.sparse": "sparse",
    "sparse": "sparse",
}

# A bound plan, which takes a stream and its values.
Run = Callable[[int, Sequence[Any]], None]


class WatchedError(ArgumentError):
    """A framework has to see this call.

    Products catch it and go through `autodiff`; anything else refuses.
    """


class Spelling(NamedTuple):
    """A call's arrays of vectors and matrices, as arrays of numbers on which the product means the same."""

    terms: dict[str, Any]
    # For "a", "b", "c" and "out": the library whose `export` turns an array like the new term into the old.
    exporters: dict[str, Library]


class Library(ABC):
    """A caller finds one through `registry`, and runs something on its arrays like this:

    library, _, view = adopt(first, "a", stream)
    array, address = library.empty(shape, dtype, view.device, stream)
    ...  # on `stream`, or if that is None, on `library.current_stream(view.device)`
    library_of(written).mark_written(written)
    return library.export(array)
    """

    name: str
    # Whether `profiled` has anything to do just now.
    is_profiling: Callable[[], bool] = bool
    # Whether its arrays may have their axes in any order in memory.
    has_strides = True

    def adopt(self, array: Any, stream: int | None) -> Any:
        """The array itself, or a stand-in if `view` cannot take it. Its values are ready on `stream`."""
        return array

    @abstractmethod
    def view(self, array: Any) -> View:
        """The memory of an adopted array."""

    @abstractmethod
    def probe(self, array: Any) -> tuple[Hashable, int]:
        """A key and the address, as fast as possible.

        Arrays with equal keys have the same view, but for the address above its low four bits. For an array
        that `view` refuses or `adopt` replaces it may raise anything, or give a key that no adopted array
        has.
        """

    @abstractmethod
    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        """A new row-major array and its address, for work on `stream`, or with None on the current one."""

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, device: Device
    ) -> Callable[[], tuple[Any, int]]:
        """`empty` on the current stream, for a caller that needs many such arrays."""
        return functools.partial(self.empty, shape, dtype, device, None)

    def transposed(self, array: Any, axes: Sequence[int]) -> Any:
        """A view of an array from `empty`, with its axes in this order."""
        return array.transpose(axes)

    def transposing_allocator(
        self, shape: tuple[int, ...], dtype: DType, device: Device, axes: Sequence[int]
    ) -> Callable[[], tuple[Any, int]]:
        """`allocator`, for arrays that are then `transposed`."""
        allocate, transposed = self.allocator(shape, dtype, device), self.transposed

        def allocate_transposed() -> tuple[Any, int]:
            array, address = allocate()
            return transposed(array, axes), address

        return allocate_transposed

    def placed(self, inputs: Iterable[View]) -> Library:
        """The one that allocates for a call with these inputs, if a `Device` does not say all of where."""
        return self

    def spelled_out(self, terms: Mapping[str, Any]) -> Spelling | None:
        """For a dense product with a factor of this library, if its elements are not numbers."""
        return None

    def can_hold(self, dtype: DType) -> bool:
        return True

    def scratch(self, size: int, device: Device, stream: int | None) -> tuple[object, int]:
        """The owner and the address of bytes on a GPU, which a captured graph can go on using."""
        return self.empty((size,), uint8, device, stream)

    def lender(self, size: int, device: Device) -> Callable[[], tuple[object, int]]:
        """`scratch` on the current stream, for a caller that needs it often."""
        return functools.partial(self.scratch, size, device, None)

    def export(self, array: Any) -> Any:
        """What the user gets for an array from `empty`, once the work that fills it has been launched."""
        return array

    def current_stream(self, device: Device) -> int:
        """The raw handle of the stream that this library would use on a CUDA device."""
        return 0

    def stream_getter(self, device: Device) -> Callable[[], int]:
        """`current_stream`, for a caller that asks often."""
        return functools.partial(self.current_stream, device)

    def profiled(self, run: Run, name: str, inputs: Mapping[str, View]) -> Run:
        """A plan's run, which the library's profiler shows under that name."""
        return run

    def is_watched(self, array: Any) -> bool:
        """Whether a gradient or a transformation depends on the array. Its key must then be unlike others."""
        return False

    def detach(self, array: Any) -> Any:
        """For a watched array, the same memory with no gradient, if the library can give that."""
        return array

    def is_cast(self, array: Any) -> bool:
        """Whether autocast would change the array's type. Its key must then be unlike others."""
        return False

    def is_observed(self) -> bool:
        """Whether a tool sees the library's operations, and should see ours. Keys are then unlike others."""
        return False

    def mark_written(self, array: Any) -> None:  # noqa: B027
        """Tells the library that an array changed in place."""


def element_strides(shape: Sequence[int], byte_strides: Sequence[int], dtype: DType) -> tuple[int, ...]:
    if any(step % dtype.itemsize for size, step in zip(shape, byte_strides, strict=True) if size > 1):
        raise ArgumentError(f"its strides {tuple(byte_strides)} are not whole numbers of {dtype} elements")
    return tuple(step // dtype.itemsize for step in byte_strides)


def refused_kind(kind: type) -> str | None:
    """What makes the arrays of a class more than their values."""
    modules = [f"{base.__module__}." for base in kind.__mro__]
    found = (word for package, word in _REFUSED.items() if any(x.startswith(f"{package}.") for x in modules))
    return next(found, None)


def not_dense(adjective: str, kind: type) -> ArgumentTypeError:
    return ArgumentTypeError(f"it is a {adjective} array ({kind.__name__}), and only plain dense ones work")


def needs_gradient() -> ArgumentError:
    return ArgumentError("it needs a gradient, which this call does not record; detach it first")


def out_of_memory(shape: tuple[int, ...], dtype: DType, device: Device) -> OutOfMemoryError:
    size = math.prod(shape) * dtype.itemsize
    return OutOfMemoryError(
        f"{size:,} bytes ({size / 2**20:,.1f} MiB) were needed on {device} for {dtype} of shape {shape}"
    )
