"""One kernel's launch: patches a prebuilt parameter block and makes one driver call.

`script` says that to the native launcher. `prepare` does it through ctypes, because cuda-bindings would
convert and check every argument again on each launch.
"""

from __future__ import annotations

import ctypes
import importlib
import struct
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.view import Device
from gemmsmith.ir.arith import before_narrowing, variables
from gemmsmith.ir.expr import STORAGE_TYPES, Var
from gemmsmith.ir.signature import Signature
from gemmsmith.runtime import binding, driver, tensor_maps
from gemmsmith.runtime.native.program import FRAME_ALIGNMENT, STREAM, Frame, Late, Script
from gemmsmith.runtime.protocols import Arguments, Encoded, Launch

C_TYPES: dict[dtypes.DType, Any] = {
    dtypes.bool_: ctypes.c_bool,
    dtypes.float32: ctypes.c_float,
    dtypes.float64: ctypes.c_double,
    **{d: getattr(ctypes, f"c_{d.name}") for d in dtypes.BY_NAME.values() if d.is_integer},
}
_COOPERATIVE, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 6


class _Attribute(ctypes.Structure):
    """`CUlaunchAttribute`, with its union as integers."""

    _fields_ = (("id", ctypes.c_int), ("padding", ctypes.c_int), ("value", ctypes.c_int64 * 8))


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint),
    )


_MAY_START_EARLY = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
_RUNS_AT_ONCE = _Attribute(_COOPERATIVE, 0, (1,))


@dataclass(frozen=True)
class Loaded:
    # The card's primary context.
    context: driver.Context
    # The `CUfunction` in any context of the card.
    handle_in: Callable[[driver.Context], int]
    signature: Signature

    @cached_property
    def rebound(self) -> set[str]:
        """The scalars whose new value must be converted or checked, or changes more than its own bytes."""
        signature = self.signature
        derived = [*signature.grid, *(requirement.condition for requirement in signature.requirements)]
        derived += [part for tensor in signature.tensors for part in (*tensor.shape, *tensor.strides)]
        derived += [part for each in signature.tensor_maps for part in (*each.extents, *each.strides)]
        used = {var for expr in derived for var in variables(expr)}
        return {
            name
            for name, var in binding.scalar_parameters(signature).items()
            if var in used
            or var.dtype in STORAGE_TYPES
            or (var.low, var.high, var.multiple) != (None, None, 1)
        } - {tensor.name for tensor in signature.tensors}


def prepare(function: Loaded, arguments: Arguments, late: Sequence[str]) -> Launch:
    signature = function.signature
    bound = binding.bind(signature, arguments, Device("cuda", function.context.ordinal))
    checked = binding.rebinding(
        binding.without_late_owners(signature, arguments, late),
        tuple(late),
        lambda everything, stream: prepare(function, everything, ())(stream),
    )
    if not function.rebound.isdisjoint(late):
        return checked
    if bound.is_empty:
        return lambda stream, *late_values: None
    maps = [
        tensor_maps.encode(function.context, signature, each, bound.values) for each in signature.tensor_maps
    ]
    parameters = binding.named_parameters(signature)
    blocks = _PerThread(lambda: _starter(function, bound, maps, [parameters[name] for name in late], checked))

    def launch(stream: int, /, *late_values: int | float) -> None:
        blocks.start(stream, late_values)

    return launch


def script(function: Loaded, arguments: Arguments, late: Sequence[str]) -> Script | None:
    """What `prepare`'s launch does in the primary context. None if a late value needs checking."""
    if not function.rebound.isdisjoint(late):
        return None
    signature, context, cuda, frame = function.signature, function.context, driver.library(), Frame()
    bound = binding.bind(signature, arguments, Device("cuda", context.ordinal))
    if bound.is_empty:
        return []
    parameters = binding.named_parameters(signature)
    places, cells = {parameters[name]: Late(place) for place, name in enumerate(late)}, []
    for each in signature.tensor_maps:
        encoded = tensor_maps.encode(context, signature, each, bound.values)
        cells.append(frame.data(encoded.content, FRAME_ALIGNMENT))
        if each.address in places and encoded.follows_address:
            moved = cells[-1], places[each.address]
            frame.call(
                cuda.cuTensorMapReplaceAddress, moved, partial(tensor_maps.move_failure, signature.name)
            )
    for var in signature.parameters:
        cells.append(frame.data(bytes(_cell(var, bound.values[var]))))
        if var in places:
            frame.store(cells[-1], 0, places[var], C_TYPES[var.dtype]._type_)
    config = frame.data(bytes(configuration(signature, bound.grid)))
    frame.store(config, _Config.stream.offset, STREAM)
    launched = config, function.handle_in(context), frame.words(*cells), 0
    frame.call(cuda.cuLaunchKernelEx, launched, partial(driver.failure, action=f"launching {signature.name}"))
    return [(frame, None)]


_Start = Callable[[int, tuple[Any, ...]], None]


class _PerThread(threading.local):
    """The driver reads a parameter block without the interpreter's lock, so each thread makes its own."""

    def __init__(self, make: Callable[[], _Start]) -> None:
        self.start = make()


class _Block:
    """A kernel's parameters in memory. The late ones come first, so that one call writes them all."""

    def __init__(
        self, signature: Signature, values: binding.Values, maps: list[Encoded], late: list[Var]
    ) -> None:
        codes = "".join(C_TYPES[var.dtype]._type_ for var in late)
        self.layout = struct.Struct(codes)
        self.late = (ctypes.c_uint64 * len(late))()
        # With no elements, "0q" adds only the padding that an element would need.
        offsets = {var: struct.calcsize(f"{codes[:i]}0{codes[i]}") for i, var in enumerate(late)}
        descriptors = [tensor_maps.Descriptor(each.content).words for each in maps]
        self.cells = descriptors + [
            C_TYPES[var.dtype].from_buffer(self.late, offsets[var])
            if var in offsets
            else _cell(var, values[var])
            for var in signature.parameters
        ]
        self.pointers = (ctypes.c_void_p * len(self.cells))(*map(ctypes.addressof, self.cells))
        self.moving = [
            tensor_maps.MovingMap(
                ctypes.addressof(descriptor), late.index(each.address), int(values[each.address])
            )
            for each, encoded, descriptor in zip(signature.tensor_maps, maps, descriptors, strict=True)
            if each.address in offsets and encoded.follows_address
        ]


def _cell(var: Var, value: int | float) -> Any:
    if var.dtype in C_TYPES:
        return C_TYPES[var.dtype](value)
    value = before_narrowing(value)
    if var.dtype is dtypes.tfloat32:
        bits = ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value
        return ctypes.c_uint32((bits + 0x1000) & 0xFFFFE000)
    library = np if var.dtype is dtypes.float16 else importlib.import_module("ml_dtypes")
    narrow = getattr(library, var.dtype.name)
    if var.dtype.itemsize == 1:
        value = np.clip(value, float(library.finfo(narrow).min), float(library.finfo(narrow).max))
    with np.errstate(over="ignore"):
        return ctypes.create_string_buffer(np.array(value).astype(narrow).tobytes())


def configuration(signature: Signature, grid: tuple[int, ...]) -> _Config:
    """The cluster's shape is not in it, since the kernel declares that itself."""
    config = _Config(grid, (signature.threads, 1, 1), signature.launch_shared_bytes)
    if signature.cooperative:
        # Starting early is only a permission, which such a launch does without.
        config.attributes, config.attribute_count = ctypes.pointer(_RUNS_AT_ONCE), 1
    elif signature.dependent_launch:
        config.attributes, config.attribute_count = ctypes.pointer(_MAY_START_EARLY), 1
    return config


def _starter(
    function: Loaded,
    bound: binding.Binding,
    maps: list[Encoded],
    late: list[Var],
    checked: Launch,
) -> _Start:
    """Every name that `start` uses is looked up here, once."""
    cuda, name = driver.library(), function.signature.name
    get_current, launch_kernel, context = cuda.cuCtxGetCurrent, cuda.cuLaunchKernelEx, function.context
    block = _Block(function.signature, bound.values, maps, late)
    config = configuration(function.signature, bound.grid)
    pack_into, moving, pointers = block.layout.pack_into, block.moving, ctypes.byref(block.pointers)
    primary, current = context.handle, ctypes.c_void_p()
    primary_handle = ctypes.c_void_p(function.handle_in(context))
    config_pointer, current_pointer = ctypes.byref(config), ctypes.byref(current)

    def start(stream: int, late_values: tuple[Any, ...]) -> None:
        try:
            pack_into(block.late, 0, *late_values)
        except (struct.error, OverflowError):
            return checked(stream, *late_values)
        get_current(current_pointer)
        if current.value == primary:
            entered, handle = None, primary_handle
        elif current.value is None:
            entered, handle = context, primary_handle
            entered.__enter__()
        else:
            entered = context.serving(stream)
            handle = ctypes.c_void_p(function.handle_in(entered))
            entered.__enter__()
        try:
            for each in moving:
                if late_values[each.place] != each.address:
                    each.move(int(late_values[each.place]), name)
            config.stream = stream
            if status := launch_kernel(config_pointer, handle, pointers, None):
                raise driver.failure(status, f"launching {name}")
        finally:
            if entered is not None:
                entered.__exit__()
        return None

    return start
