"""Arrays for trial runs: made-up inputs, private copies of the user's, and poisoned outputs."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmsmith.api.array import public
from gemmsmith.api.tile.interface import Interface, stored_type
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.numpy import NUMPY, address_of, host_array
from gemmsmith.arrays.storage import ALIGNMENT, OWN, Storage
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import CPU, Device, View, dense_strides
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import can_evaluate, evaluate
from gemmsmith.ir.expr import Var
from gemmsmith.runtime import memory, streams


class TensorSupplyType(enum.Enum):
    """The values of made-up inputs. `Auto` is `Uniform`, in [-1, 1), for floats and `Integer` otherwise."""

    Auto = enum.auto()
    Integer = enum.auto()
    Uniform = enum.auto()
    Normal = enum.auto()
    Randn = Normal
    Zero = enum.auto()
    One = enum.auto()


def made_up(
    interface: Interface, supply: TensorSupplyType, values: Mapping[str, Any], device: Device
) -> list[Any]:
    """An argument for each input. `values` holds the scalars and the dynamic sizes."""
    tensors = [item for item in interface.inputs if isinstance(item, tile.Buffer)]
    needed = [item for item in interface.inputs if isinstance(item, Var)]
    needed += [var for tensor in tensors for size in tensor.shape for var in arith.variables(size)]
    missing = sorted({var.name for var in needed} - set(values))
    if missing:
        raise ArgumentError(
            f"inputs for {interface.name} cannot be made up without {', '.join(missing)}: pass arrays, or "
            f"call get_profiler({missing[0]}=...)"
        )
    sizes, random = {var: values[var.name] for var in needed}, np.random.default_rng(0)
    return [
        sizes[item] if isinstance(item, Var) else _made_up_tensor(item, sizes, supply, random, device)
        for item in interface.inputs
    ]


def _made_up_tensor(
    tensor: tile.Buffer,
    sizes: Mapping[Var, Any],
    supply: TensorSupplyType,
    random: np.random.Generator,
    device: Device,
) -> Storage:
    shape = tuple(int(evaluate(size, sizes)) for size in tensor.shape)
    column_major = len(shape) > 1 and arith.constant(tensor.strides[0]) == 1
    dense = dense_strides(shape[::-1])[::-1] if column_major else dense_strides(shape)
    strides = tuple(
        int(evaluate(step, sizes)) if can_evaluate(step, sizes) else default
        for step, default in zip(tensor.strides, dense, strict=True)
    )
    view = _like(View(0, shape, strides, stored_type(tensor), CPU), CPU)
    host_array(view)[...] = _draw(shape, view.dtype, supply, random).astype(numpy_dtype(view.dtype))
    return private(view, device)


def _draw(
    shape: Sequence[int], dtype: DType, supply: TensorSupplyType, random: np.random.Generator
) -> NDArray[Any]:
    if supply in (TensorSupplyType.Zero, TensorSupplyType.One):
        return np.full(shape, supply is TensorSupplyType.One, np.float32)
    if supply is TensorSupplyType.Integer or not dtype.is_float:
        low, high = (0, 2) if dtype is dtypes.bool_ else (0, 3) if dtype.kind == "uint" else (-2, 3)
        return np.asarray(random.integers(low, high, shape, np.int8))
    if supply is TensorSupplyType.Normal:
        return np.asarray(random.standard_normal(shape, np.float32))
    return np.asarray(2 * random.random(shape, np.float32) - 1)


def _like(view: View, device: Device) -> View:
    """New memory with the strides and the alignment of `view`."""
    low, high = view.span
    owner, start = OWN.empty((high - low + ALIGNMENT,), dtypes.uint8, device, None)
    address = start + (view.address + low) % ALIGNMENT - low
    return view._replace(address=address, device=device, read_only=False, owner=owner)


def _copy(destination: int, source: int, size: int, devices: Sequence[Device]) -> None:
    card = next((device for device in devices if device != CPU), None)
    if card is None:
        ctypes.memmove(destination, source, size)
        return
    # The user's work may be on any stream.
    streams.synchronize(card)
    memory.copy(card, destination, source, size)
    streams.synchronize(card)


def private(view: View, device: Device) -> Storage:
    """A copy that takes the same path through a kernel as `view` does."""
    copy, (low, high) = _like(view, device), view.span
    _copy(copy.address + low, view.address + low, high - low, (view.device, device))
    return Storage(copy)


def poison_byte(dtype: DType) -> int:
    """NaN in every floating type, and an unlikely integer."""
    return 0xFF if dtype.is_float else 0x5B


def poisoned(view: View) -> Storage:
    copy = _like(view, CPU)
    ctypes.memset(copy.address, poison_byte(view.dtype), view.span[1])
    return private(copy, view.device)


def in_library(values: NDArray[Any], library: Library, device: Device) -> Any:
    """A row-major array of `library` with these values. NumPy's is on the host."""
    dense, device = np.asarray(values, order="C"), CPU if library is NUMPY else device
    array, address = library.empty(dense.shape, NUMPY.view(dense).dtype, device, None)
    _copy(address, address_of(dense), dense.nbytes, (device,))
    return public(library.export(array))
