"""`gs.Array`: enough of an array to use a GPU with no other library."""

from __future__ import annotations

import ctypes
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.arrays.registry import adopt
from gemmsmith.arrays.storage import OWN, Storage, from_host, to_host
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff.entry import operator_product
from gemmsmith.autodiff.tape.variable import Variable, active_tape, track
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, dense_strides
from gemmsmith.runtime import driver, memory, streams

if TYPE_CHECKING:
    from numpy.typing import NDArray


class Array(Variable):
    """A strided array on the CPU or a GPU, from `gs.array`. Other libraries take it through DLPack."""

    # Makes NumPy leave `ndarray @ Array` to us.
    __array_ufunc__ = None

    @property
    def ndim(self) -> int:
        return len(self.view.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self.view.dtype)

    @property
    def device(self) -> str:
        return str(self.view.device)

    @property
    def T(self) -> Array:
        """A view with all axes reversed."""
        return self._permuted(range(self.ndim)[::-1])

    @property
    def mT(self) -> Array:
        """A view with the last two axes exchanged."""
        if self.ndim < 2:
            raise ArgumentError(f"mT needs two axes, but the shape is {self.shape}")
        return self._permuted([*range(self.ndim - 2), -1, -2])

    def numpy(self) -> NDArray[Any]:
        """On the CPU, the same memory. On a GPU, a copy, made once all the work there has ended."""
        return to_host(self.view)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if self.view.device != CPU:
            raise ArgumentTypeError(f"an array on {self.device} moves to the host only through .numpy()")
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Shares the memory if it can and `copy` allows, and otherwise copies unless `copy` is False."""
        view = self.view
        place = view.device if dl_device is None else dlpack.device_named(dl_device)
        obstacles = {
            f"it is on {view.device} and wanted on {place}": place != view.device,
            "it is lazily conjugated or negated": view.conjugated or view.negated,
            "it is read-only, which only DLPack 1.0 can say": view.read_only and (max_version or (0,))[0] < 1,
        }
        reason = next((words for words, applies in obstacles.items() if applies), None)
        if not (copy or reason):
            return super().__dlpack__(stream=stream, max_version=max_version)
        if copy is False:
            raise BufferError(f"this gs.Array cannot be exported without a copy: {reason}")
        return dlpack.as_copy(_copied(self, place).__dlpack__(stream=stream, max_version=max_version))

    def __matmul__(self, other: Any) -> Any:
        return public(operator_product(self, other))

    def __rmatmul__(self, other: Any) -> Any:
        return public(operator_product(other, self))

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the view would keep an address and lose the memory behind it.
        return array, (self.numpy(), None, self.device, self.requires_grad)

    def __repr__(self) -> str:
        return f"<gemmsmith.Array of {self.view.dtype}, shape {self.shape}, on {self.device}>"


def _copied(source: Storage, place: Device) -> Storage:
    """The same bits, in writable memory with no gaps."""
    view = source.view
    axes = sorted(zip(view.strides, view.shape, strict=True), reverse=True)
    steps = zip(axes, dense_strides(tuple(size for _, size in axes)), strict=True)
    is_one_block = all(size == 1 or step == dense for (step, size), dense in steps)
    if place == view.device != CPU and is_one_block and not (view.conjugated or view.negated):
        copy, address = OWN.empty(view.shape, view.dtype, place, None)
        streams.order(place, source.stream, copy.stream)
        memory.copy(place, address, view.address, view.span[1], copy.stream)
        # The source may be written or freed next.
        streams.order(place, copy.stream, source.stream)
        return Storage(copy.view._replace(strides=view.strides), copy.stream)
    if place != CPU:
        return from_host(to_host(view), place)
    copy, _ = OWN.empty(view.shape, view.dtype, CPU, None)
    to_host(copy.view)[...] = to_host(view)
    return copy


def public(result: Any) -> Any:
    """Any result as a user gets it: bare storage becomes an `Array`."""
    return Array(result.view, result.stream) if type(result) is Storage else result


def uploaded(values: NDArray[Any], library: Library, device: Device, stream: int | None = None) -> Any:
    """Values on the host, which nothing else holds, as an array of that library."""
    if library is NUMPY:
        return values
    values = np.asarray(values, order="C")
    result, address = library.empty(values.shape, as_dtype(values.dtype), device, stream)
    if values.size and device == CPU:
        ctypes.memmove(address, values.ctypes.data, values.nbytes)
    elif values.size:
        memory.upload(device, address, values, library.current_stream(device) if stream is None else stream)
    return public(library.export(result))


def parse_device(name: Any) -> Device:
    """Without a number, "cuda" is the current card."""
    match = re.fullmatch(r"cpu|cuda(?::(\d+))?", str(name))
    if match is None:
        raise ArgumentError(f'device must be "cpu", "cuda" or "cuda:N", not {name!r}')
    if match[0] == "cpu":
        return CPU
    return Device("cuda", driver.current_ordinal() if match[1] is None else int(match[1]))


def array(data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False) -> Array:
    """An `Array` of any library's array, of nested lists, or of one number.

    It shares an array's memory if the type and the device stay the same. Otherwise the values pass through
    the host, and are converted as by NumPy's `astype`. With `requires_grad` it has a `.grad`, which a
    `gs.Tape` fills.
    """
    if not isinstance(requires_grad, bool | np.bool_):
        raise ArgumentTypeError(f"requires_grad must be True or False, not {requires_grad!r}")
    result = _converted(data, dtype, device)
    if requires_grad:
        track(result)
        # Made now, the gradient belongs to no graph, so replays add to it as calls would.
        _ = result.grad
    return result


def _converted(data: Any, dtype: Any, device: Any) -> Array:
    data = np.array(data) if isinstance(data, int | float | complex) else data
    # On a tape the new array would cut the gradient off.
    library, _, view = adopt(data, "data", by_hand=isinstance(data, Array) and active_tape.get() is None)
    wanted = view.dtype if dtype is None else as_dtype(dtype)
    place = view.device if device is None else parse_device(device)
    if (wanted, place) == (view.dtype, view.device):
        if isinstance(data, Storage):
            return Array(view, data.stream)
        return Array(view, 0 if place == CPU else library.current_stream(place))
    if view.dtype.is_complex and not wanted.is_complex:
        raise ArgumentTypeError(f"data is {view.dtype}, and {wanted} would drop its imaginary part")
    values = to_host(view).astype(numpy_dtype(wanted), copy=False)
    moved = Storage(NUMPY.view(values)) if place == CPU else from_host(values, place)
    return Array(moved.view, moved.stream)
