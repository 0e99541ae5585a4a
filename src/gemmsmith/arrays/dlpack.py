"""DLPack capsules, read and written through ctypes."""

from __future__ import annotations

import ctypes
from typing import Any, NamedTuple

from gemmsmith.arrays.numpy import window
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View, dense_strides

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2
_KIND_CODES = {"int": 0, "uint": 1, "float": 2, "complex": 5, "bool": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12, dtypes.float8_e8m0fnu: 14}
_CODES = {
    dtype: _OWN_CODES.get(dtype, _KIND_CODES[dtype.kind])
    for dtype in dtypes.BY_NAME.values()
    if dtype is not dtypes.tfloat32
}
_DTYPES = {(code, dtype.bits, 1): dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own, since the attributes of `ctypes.pythonapi` are shared with every other library.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Loan(NamedTuple):
    """Keeps a producer's memory alive."""

    capsule: object
    producer: object
    # The stream in whose order the producer reuses the memory, if that is known.
    stream: int | None = None


def _open(capsule: object) -> tuple[_Tensor, int]:
    """The tensor in a capsule, and its flags."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(pointer), 0
    if name == b"dltensor_versioned" and (managed := _Versioned.from_address(pointer)).major == 1:
        return managed.tensor, managed.flags
    raise ArgumentTypeError("its DLPack capsule is used up, or of an unknown version")


def address_in(capsule: object) -> int:
    tensor, _ = _open(capsule)
    return int(tensor.data + tensor.byte_offset)


def device_of(producer: Any) -> Device:
    kind, ordinal = producer.__dlpack_device__()
    if kind in (_CPU, _CUDA_HOST):
        return CPU
    if kind in (_CUDA, _CUDA_MANAGED):
        return Device("cuda", int(ordinal))
    raise ArgumentError(
        f"it is on DLPack device type {int(kind)}, which is neither the CPU nor an NVIDIA GPU"
    )


def device_code(device: Device) -> tuple[int, int]:
    return (_CPU, 0) if device.kind == "cpu" else (_CUDA, device.ordinal)


def device_named(code: tuple[int, int]) -> Device:
    """The device that a consumer asks for."""
    kind, ordinal = map(int, code)
    if kind not in (_CPU, _CUDA):
        raise BufferError(f"DLPack device type {kind} is neither the CPU nor an NVIDIA GPU")
    return CPU if kind == _CPU else Device("cuda", ordinal)


def as_copy(capsule: object) -> object:
    """Tells the consumer that the memory is its alone, if the capsule has flags."""
    if (name := _capsule_name(capsule)) == b"dltensor_versioned":
        _Versioned.from_address(_capsule_pointer(capsule, name)).flags |= _IS_COPIED
    return capsule


def read(producer: Any, device: Device, stream: int, reusing_stream: int | None = None) -> View:
    """The producer's memory, ready on `stream`. The capsule is never consumed, so dropping it lets go."""
    # DLPack calls the default stream 1.
    options = {} if device.kind == "cpu" else {"stream": stream or 1}
    try:
        capsule = producer.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        capsule = producer.__dlpack__(**options)
    tensor, flags = _open(capsule)
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise ArgumentTypeError(f"its DLPack type (code {tensor.code}, {tensor.bits} bits) is not supported")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = dense_strides(shape)
    if tensor.strides:
        # CuPy divides a negative byte stride as if it were unsigned. Multiplying back recovers the sign.
        size = dtype.itemsize
        strides = tuple(ctypes.c_int64(step * size).value // size for step in tensor.strides[: tensor.ndim])
    read_only = bool(flags & (_READ_ONLY | _IS_COPIED))
    address = tensor.data + tensor.byte_offset
    loan = Loan(capsule, producer, reusing_stream)
    return View(address, shape, strides, dtype, device, read_only=read_only, owner=loan)


def write(view: View, max_version: tuple[int, int] | None) -> object:
    """A capsule for the view.

    NumPy makes it, without touching the memory, and we correct the type and the device. That way its deleter
    is C code, which is safe on any thread and while the interpreter exits.
    """
    if view.conjugated or view.negated:
        raise BufferError("DLPack cannot express a lazily conjugated or negated array")
    capsule = window(view).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.code = _CODES[view.dtype]
    tensor.device_type, tensor.device_id = device_code(view.device)
    return capsule
