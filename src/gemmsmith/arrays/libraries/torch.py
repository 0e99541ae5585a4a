"""PyTorch tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch

from gemmsmith.arrays.libraries import torch_checkpoints  # noqa: F401
from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch_internals import (
    DUAL_LEVEL,
    dispatch_mode_count,
    forward_ad_state,
    increment_versions,
    raw_stream,
)
from gemmsmith.arrays.library import Library, Run, needs_gradient, not_dense, out_of_memory
from gemmsmith.arrays.types import as_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.memo import Memo
from gemmsmith.core.view import CPU, Device, View, dense_strides, permuted

TORCH_DTYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items() if hasattr(torch, name)}
PLAIN = (torch.Tensor, torch.nn.Parameter)
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")

_is_grad_enabled = torch.is_grad_enabled


def _needs_gradient(tensor: Any) -> bool:
    return (tensor.requires_grad and torch.is_grad_enabled()) or internals.has_tangent(tensor)


def _is_tracing() -> bool:
    """Whether a tracer is on, which must see every operation: `make_fx`, a fake mode or `torch.jit.trace`."""
    has_mode = dispatch_mode_count() and internals.has_tracing_mode()
    return bool(has_mode or internals.is_tracing_before_dispatch() or torch.jit.is_tracing())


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


def _check_kind(tensor: Any) -> None:
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.").lstrip("_")
        raise ArgumentTypeError(f"it is a {kind} tensor, and only dense ones are supported")
    if tensor.is_quantized:
        raise ArgumentTypeError(
            f"it is a quantized tensor ({tensor.dtype}): pass its int_repr(), with scale_a or scale_b"
        )
    if tensor.device.type not in ("cpu", "cuda") or (tensor.is_cuda and torch.version.hip):
        raise ArgumentError(f"it is on {tensor.device}, which is neither the CPU nor an NVIDIA GPU")
    if _is_tracing():
        raise ArgumentError("PyTorch is tracing, and cannot record this call")


def reach(tensor: Any) -> int:
    """The bytes from its first element to the end of its last."""
    # An empty tensor counts as contiguous.
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def _checked_address(tensor: Any) -> int:
    try:
        storage, address = tensor.untyped_storage(), int(tensor.data_ptr())
    except RuntimeError:
        storage, address = None, 0
    if not tensor.numel():
        return address
    start = tensor.storage_offset() * tensor.itemsize
    needed = start + reach(tensor)
    if storage is not None and storage.nbytes() < needed and not internals.is_zero_tensor(tensor):
        held = f"{storage.nbytes():,} of the {needed:,} bytes that it needs"
        raise ArgumentError(f"its storage has been freed or shrunk, and holds {held}")
    if address <= start:
        raise ArgumentTypeError("it has no memory of its own, as inside vmap or torch.compile")
    return address


class _GuardedKey:
    """The key of a probed tensor, and a guard for those that share it in the same state of the thread.

    Asking a tensor for its strides, type, device and flags one by one would take most of a small call's host
    time. `matches` compares them all at once, with the guard that Dynamo has for that.
    """

    __slots__ = ("itemsize", "key", "matches", "may_be_cast", "reach", "requires_grad")

    def __init__(self, tensor: Any) -> None:
        _check_kind(tensor)
        shape, strides = list(tensor.shape), list(tensor.stride())
        # Text keeps its hash.
        self.key = str((shape, strides, tensor.dtype, tensor.device, tensor.is_conj(), tensor.is_neg()))
        if type(tensor) not in PLAIN:
            self.key += type(tensor).__qualname__
        self.reach, self.itemsize, self.requires_grad = reach(tensor), tensor.itemsize, tensor.requires_grad
        # The guard knows whether autocast is on, but not to which type. It ignores dispatch modes.
        self.may_be_cast = internals.is_any_autocast_enabled()
        self.matches = internals.look_alike_test(tensor)
        if hasattr(tensor, "has_names") and tensor.has_names():
            # The guard tells such a tensor from a plain one, but not one name from another.
            self.key, self.matches = self.key + str(tensor.names), lambda tensor: False


# By shape, the latest first.
_known_keys: Memo[Hashable, list[_GuardedKey]] = Memo(4096)
_keys_for, _KEYS_FOR_A_SHAPE = _known_keys.get, 16


def _new_key(tensor: Any) -> _GuardedKey:
    made = _GuardedKey(tensor)
    others = _known_keys.keep(tensor.shape, [])
    others[:] = [made, *others[: _KEYS_FOR_A_SHAPE - 1]]
    return made


class Torch(Library):
    name = "PyTorch"

    def __init__(self) -> None:
        self._devices, self.is_profiling = {CPU: _CPU}, internals.is_profiling

    def view(self, array: Any) -> View:
        _check_kind(array)
        address = _checked_address(array)
        if _needs_gradient(array):
            raise needs_gradient()
        device = Device("cuda", array.device.index) if array.is_cuda else CPU
        dtype, flags = as_dtype(array.dtype), (array.is_conj(), array.is_neg(), False)
        return View(address, tuple(array.shape), array.stride(), dtype, device, *flags, array)

    def probe(self, array: Any) -> tuple[Hashable, int]:
        for seen in _keys_for(array.shape, ()):
            if seen.matches(array):
                break
        else:
            seen = _new_key(array)
        # A storage can be resized under its tensors, as FSDP does, and nothing else about them shows it.
        address, room = array.data_ptr(), array.untyped_storage().nbytes()
        if start := array.storage_offset():
            start *= seen.itemsize
            room = room - start if address > start else 0
        if room < seen.reach or not address:
            _checked_address(array)
        if seen.may_be_cast or dispatch_mode_count() or forward_ad_state[DUAL_LEVEL] >= 0:
            state = self.is_cast(array), self.is_watched(array), self.is_observed(), internals.has_duals()
            return (seen.key, address & 15, state), address
        if seen.requires_grad and _is_grad_enabled():
            return (seen.key, address & 15, "needs a gradient"), address
        return (seen.key, address & 15) if address & 15 else seen.key, address

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Any, int]:
        place = self._devices.get(device) or self._devices.setdefault(device, torch.device(str(device)))
        if stream is not None and place is not _CPU and stream != raw_stream(device.ordinal):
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
            with internals.outside_transforms():
                tensor = torch.empty(shape, dtype=tensor.dtype, device=place)
            return tensor, tensor.data_ptr()

    def allocator(
        self, shape: tuple[int, ...], dtype: DType, device: Device
    ) -> Callable[[], tuple[Any, int]]:
        layout = View(0, shape, dense_strides(shape), dtype, device)
        return self._direct_allocator(layout, super().allocator(shape, dtype, device))

    def transposing_allocator(
        self, shape: tuple[int, ...], dtype: DType, device: Device, axes: Sequence[int]
    ) -> Callable[[], tuple[Any, int]]:
        layout = permuted(View(0, shape, dense_strides(shape), dtype, device), axes)
        return self._direct_allocator(layout, super().transposing_allocator(shape, dtype, device, axes))

    def _direct_allocator(
        self, layout: View, usual: Callable[[], tuple[Any, int]]
    ) -> Callable[[], tuple[Any, int]]:
        """Allocates as Inductor's code does, without the dispatcher, which takes less than half the time."""
        _, shape, strides, dtype, device = layout[:5]
        direct = internals.direct_allocator(device.kind)
        if direct is None or 0 in shape:
            return usual
        kind, ordinal = TORCH_DTYPES[dtype], device.ordinal
        current_ordinal = None if device == CPU else internals.current_ordinal

        def allocate() -> tuple[Any, int]:
            if current_ordinal is not None and current_ordinal() != ordinal:
                return usual()
            try:
                tensor = direct(shape, strides, kind)
            except (RuntimeError, ValueError):
                # The usual way says how much was needed.
                return usual()
            return tensor, tensor.data_ptr()

        return allocate

    def transposed(self, array: Any, axes: Sequence[int]) -> Any:
        return array.permute(*axes)

    def current_stream(self, device: Device) -> int:
        return raw_stream(device.ordinal)  # type: ignore[no-any-return]

    def stream_getter(self, device: Device) -> Callable[[], int]:
        return functools.partial(raw_stream, device.ordinal)

    def lender(self, size: int, device: Device) -> Callable[[], tuple[object, int]]:
        return self.allocator((size,), dtypes.uint8, device)

    def profiled(self, run: Run, name: str, inputs: Mapping[str, View]) -> Run:
        @functools.cache
        def outlines() -> list[Any]:
            with internals.outside_modes():
                return [
                    torch.empty(x.shape, dtype=TORCH_DTYPES.get(x.dtype), device="meta")
                    for x in inputs.values()
                ]

        def profiled(stream: int, values: Sequence[Any]) -> None:
            if not self.is_profiling():
                return run(stream, values)
            with internals.profiler_range(f"gemmsmith::{name}", outlines()):
                return run(stream, values)

        return profiled

    def is_observed(self) -> bool:
        return bool(dispatch_mode_count())

    def is_watched(self, array: Any) -> bool:
        return _needs_gradient(array) or internals.is_transform_wrapper(array) or _is_tracing()

    def detach(self, array: Any) -> Any:
        return array.detach()

    def is_cast(self, array: Any) -> bool:
        return autocast_type(array) is not None

    def mark_written(self, array: Any) -> None:
        increment_versions((array,))


class Intercepting(Torch):
    """Subclasses that take over their own operations, such as DTensor and the fake tensors of a trace."""

    def probe(self, array: Any) -> tuple[Hashable, int]:
        return object(), 0

    def is_watched(self, array: Any) -> bool:
        return not array.is_nested


TORCH, INTERCEPTING = Torch(), Intercepting()


def library_for(kind: type) -> Library | None:
    if not issubclass(kind, torch.Tensor):
        return None
    if issubclass(kind, torch.masked.MaskedTensor):
        raise not_dense("masked", kind)
    if issubclass(kind, torch.nn.parameter.UninitializedTensorMixin):
        raise ArgumentTypeError(f"it is an {kind.__name__}, which has no shape until its module first runs")
    tensor_class: Any = kind
    return TORCH if tensor_class.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else INTERCEPTING
