"""PyTorch tensors. This module is imported only once the user has passed one."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch as modes

from gemmsmith.arrays.library import Library, needs_gradient, out_of_memory
from gemmsmith.arrays.types import as_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)}
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_is_autocasting = torch._C._is_any_autocast_enabled
_CPU = torch.device("cpu")
_increment_version = torch.autograd.graph.increment_version
# The public way builds a Stream object, which costs as much as a launch.
_raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)


def _needs_gradient(tensor: Any) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    has_duals = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    return has_duals and forward_ad.unpack_dual(tensor).tangent is not None


def _is_making_a_graph() -> bool:
    """`make_fx` runs on real tensors, and its graph holds only what passes PyTorch's dispatcher."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def autocast_type(tensor: Any) -> Any:
    """The other type that autocast gives a factor of a product, or None."""
    kind = tensor.device.type
    if (
        tensor.dtype not in _AUTOCAST_TYPES
        or kind not in ("cpu", "cuda")
        or not torch.is_autocast_enabled(kind)
    ):
        return None
    wanted = torch.get_autocast_dtype(kind)
    return None if wanted == tensor.dtype else wanted


def on_stream(stream: int, device: Any) -> Any:
    """A block in which the stream with this handle is PyTorch's current one."""
    is_default = stream in (0, 1)
    return torch.cuda.stream(
        torch.cuda.default_stream(device) if is_default else torch.cuda.ExternalStream(stream, device)
    )


def _address(tensor: Any) -> int:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise ArgumentTypeError(f"it is a {kind} tensor, and only dense ones are supported")
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        raise ArgumentError(f"it is on {tensor.device}, which is neither the CPU nor an NVIDIA GPU")
    try:
        address = int(tensor.data_ptr())
    except RuntimeError:
        address = 0
    if tensor.numel() and not address:
        raise ArgumentTypeError("it has no memory of its own, as inside vmap or torch.compile")
    return address


class Torch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self._devices = {CPU: _CPU}

    def view(self, array: Any) -> View:
        address = _address(array)
        if _needs_gradient(array):
            raise needs_gradient()
        device = Device("cuda", array.device.index) if array.is_cuda else CPU
        dtype, flags = as_dtype(array.dtype), (array.is_conj(), array.is_neg(), False)
        return View(address, tuple(array.shape), array.stride(), dtype, device, *flags, array)

    def probe(self, array: Any) -> tuple[Hashable, int]:
        address, dtype = array.data_ptr(), array.dtype
        key = (
            array.shape,
            array.stride(),
            dtype,
            array.device,
            address & 15 if address else None,
            # Only complex tensors are ever conjugated, and only real ones cast, so one question is enough.
            array.is_conj() if dtype.is_complex else _is_autocasting(),
            array.is_neg(),
            (array.requires_grad or forward_ad._current_level >= 0 or modes._is_in_torch_dispatch_mode)
            and (_needs_gradient(array) or _is_making_a_graph()),
        )
        return key, address

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        place = self._devices.get(device) or self._devices.setdefault(device, torch.device(str(device)))
        if stream is not None and place is not _CPU and stream != _raw_stream(device.ordinal):
            # The allocator reuses a block in the order of the stream that was current when it was taken.
            with on_stream(stream, place):
                return self.empty(shape, dtype, device, None)
        try:
            # Sizes are parsed much faster one by one than as a tuple.
            tensor = torch.empty(*(shape or [()]), dtype=TORCH_DTYPES[dtype], device=place)
        except RuntimeError as error:
            if place is _CPU or isinstance(error, torch.cuda.OutOfMemoryError):
                raise out_of_memory(shape, dtype, device) from None
            raise
        try:
            return tensor, tensor.data_ptr()
        except RuntimeError:
            # Inside `torch.func.grad` every new tensor comes wrapped, even that of a product of constants.
            with torch._C._DisableFuncTorch():
                tensor = torch.empty(shape, dtype=tensor.dtype, device=place)
            return tensor, tensor.data_ptr()

    def current_stream(self, device: Device) -> int:
        return _raw_stream(device.ordinal)  # type: ignore[no-any-return]

    def is_watched(self, array: Any) -> bool:
        if _needs_gradient(array) or torch._C._functorch.is_functorch_wrapped_tensor(array):
            return True
        if torch.jit.is_tracing() or _is_making_a_graph():
            return True
        # Such as DTensor, and the fake tensors of a trace.
        return type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ and not array.is_nested

    def detach(self, array: Any) -> Any:
        return array.detach()

    def is_cast(self, array: Any) -> bool:
        return autocast_type(array) is not None

    def mark_written(self, array: Any) -> None:
        _increment_version(array)


LIBRARY = Torch()
