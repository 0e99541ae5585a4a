"""`gs.Array`: enough of an array to use a GPU with no other library."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from gemmsmith.arrays.numpy import NUMPY
from gemmsmith.arrays.registry import adopt
from gemmsmith.arrays.storage import Storage, from_host, to_host
from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.autodiff.variable import Variable, active_tape, track
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import driver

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

    def __matmul__(self, other: Any) -> Any:
        from gemmsmith.api.calls.matmul import matmul

        return matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        from gemmsmith.api.calls.matmul import matmul

        return matmul(other, self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Copying the view would keep an address and lose the memory behind it.
        return array, (self.numpy(), None, self.device, self.requires_grad)

    def __repr__(self) -> str:
        return f"<gemmsmith.Array of {self.view.dtype}, shape {self.shape}, on {self.device}>"


def public(result: Any) -> Any:
    """Any result as a user gets it: bare storage becomes an `Array`."""
    return Array(result.view, result.stream) if type(result) is Storage else result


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
