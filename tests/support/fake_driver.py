"""A CUDA driver that runs nothing. It records calls, and enforces the rules on contexts and captures.

Launches and tensor maps arrive through the C calling convention and are decoded from raw bytes.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

from gemmsmith.runtime import card, driver, memory, tensor_maps

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, CAPTURE_UNSUPPORTED = 1, 2, 201, 900
ILLEGAL_STATE = 401
INVALID_HANDLE = 400
RELAXED = 2
# The address, then the type, swizzle and rank, then five extents, four strides and five box sizes.
_MAP = struct.Struct("=Q3I5Q4Q5I")


def context_of(ordinal: int) -> int:
    return 0x7F00_0000_1000 + ordinal


class Map(NamedTuple):
    address: int
    data_type: int
    swizzle: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]

    @classmethod
    def decode(cls, content: bytes) -> Map:
        address, data_type, swizzle, rank, *rest = _MAP.unpack_from(content)
        return cls(
            address, data_type, swizzle, (*rest[:rank],), (*rest[5 : 4 + rank],), (*rest[9 : 9 + rank],)
        )


class Launched(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    attributes: list[tuple[int, int]]
    parameters: list[bytes]
    context: int


class _Thread(threading.local):
    def __init__(self) -> None:
        self.contexts = [0]
        self.capture_mode = 0


def _read(layout: str, address: int) -> tuple[int, ...]:
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def _parameter_sizes(cubin: bytes) -> list[int]:
    """From the cubin's own records: attribute 0x17 holds a parameter's place and size."""
    marker = b"\x04\x17\x0c\x00\x00\x00\x00\x00"
    records = [struct.unpack_from("<HHI", part) for part in cubin.split(marker)[1:]]
    return [flags >> 18 for _, _, flags in sorted(records)]


class FakeDriver:
    def __init__(
        self,
        capability: int = 90,
        shared_limit: int = 232448,
        version: int = 13000,
        pools: int = 1,
        name: str = "Fake H100",
    ) -> None:
        self._real = pytest.importorskip("cuda.bindings.driver")
        self.version, self.name, self.thread = version, name, _Thread()
        self.device_attributes = {
            "COMPUTE_CAPABILITY_MAJOR": capability // 10,
            "COMPUTE_CAPABILITY_MINOR": capability % 10,
            "MULTIPROCESSOR_COUNT": 10,
            "MEMORY_POOLS_SUPPORTED": pools,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": shared_limit,
        }
        self.calls: list[tuple[Any, ...]] = []
        self.current_at: list[tuple[str, int]] = []
        self.launches: list[Launched] = []
        self.cubins: list[bytes] = []
        # The ordinal and id of each context, and the context of each module, stream and event.
        self.contexts = {context_of(ordinal): (ordinal, ordinal) for ordinal in range(2)}
        self.homes: dict[int, int] = {}
        self.capturing: dict[int, int] = {}
        # The status that a function gives instead of succeeding.
        self.failures: dict[str, int] = {}
        self._handles = itertools.count(0x7E00_0000_0000, 0x1000)
        self._loaded_in: list[tuple[int, int]] = []
        self._callbacks: list[object] = []
        self.library = SimpleNamespace(
            cuCtxGetCurrent=self._export(self._get_current, "p"),
            cuCtxGetDevice=self._export(self._get_device, "p"),
            cuCtxPushCurrent_v2=self._export(self._push, "p"),
            cuCtxPopCurrent_v2=self._export(self._pop, "p"),
            cuThreadExchangeStreamCaptureMode=self._export(self._exchange_mode, "p"),
            cuStreamIsCapturing=self._export(self._is_capturing, "pp"),
            cuTensorMapEncodeTiled=self._export(self._encode, "piipppppiiii"),
            cuTensorMapReplaceAddress=self._export(self._replace, "pp"),
            cuLaunchKernelEx=self._export(self._launch, "pppp"),
        )

    def called(self, name: str) -> list[tuple[Any, ...]]:
        return [call[1:] for call in self.calls if call[0] == name]

    @contextmanager
    def own_context(self, ordinal: int = 0, handle: int = 0x7F00_0000_2000) -> Iterator[int]:
        """A context that the caller makes current. Entering the same handle again makes a new context."""
        self.contexts[handle] = ordinal, next(self._handles)
        self.thread.contexts.append(handle)
        try:
            yield handle
        finally:
            self.thread.contexts.pop()
            del self.contexts[handle]

    def __getattr__(self, name: str) -> Any:
        """Stands for `cuda.bindings.driver`, whose types it lends."""
        if not name.startswith("cu") or name == "cuuint64_t":
            return getattr(self._real, name)
        assert hasattr(self._real, name), name

        def function(*arguments: Any) -> tuple[Any, ...]:
            self.calls.append((name, *arguments))
            self.current_at.append((name, self.thread.contexts[-1]))
            status = self._refusal(name)
            return (status, None) if status else (0, *self._answer(name, *arguments))

        return function

    def _refusal(self, name: str) -> int:
        contextless = name.startswith(("cuDevice", "cuDriver", "cuGetError"))
        if not (contextless or self.thread.contexts[-1]):
            return INVALID_CONTEXT
        unsafe = name.startswith(("cuModuleLoad", "cuMemAlloc", "cuMemFree", "cuEventQuery"))
        if unsafe and self.capturing and self.thread.capture_mode != RELAXED:
            return CAPTURE_UNSUPPORTED
        if name == "cuStreamEndCapture" and not self.capturing:
            return ILLEGAL_STATE
        return self.failures.get(name, 0)

    def _answer(self, name: str, *arguments: Any) -> tuple[Any, ...]:
        match name, *arguments:
            case "cuDeviceGetAttribute", attribute, _:
                return (self.device_attributes[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")],)
            case "cuDeviceGet", ordinal:
                return (ordinal,)
            case "cuDevicePrimaryCtxRetain", ordinal:
                return (context_of(ordinal),)
            case ("cuCtxGetDevice",):
                return (self.contexts[self.thread.contexts[-1]][0],)
            case "cuCtxGetId", context:
                return (self.contexts[context][1],)
            case "cuStreamGetCtx", stream:
                return (self.homes.get(stream, self.thread.contexts[-1]),)
            case (("cuStreamCreate" | "cuEventCreate"), _):
                self.homes[handle := next(self._handles)] = self.thread.contexts[-1]
                return (handle,)
            case "cuEventRecord", event, stream:
                assert self.homes[event] == self.homes.get(stream, self.thread.contexts[-1])
            case (("cuMemAllocFromPoolAsync" | "cuMemAlloc"), size, *_):
                # Blocks must not overlap, or a product would take its result for one of its inputs.
                address = next(self._handles)
                self._handles = itertools.count(address + (size // 0x1000 + 1) * 0x1000, 0x1000)
                return (address,)
            case "cuModuleLoadData", cubin:
                self.cubins.append(cubin)
                self._loaded_in.append(self.contexts[self.thread.contexts[-1]])
                return (len(self.cubins),)
            case "cuModuleGetFunction", module, symbol:
                assert b".text." + symbol + b"\0" in self.cubins[module - 1]
                return (module,)
            case "cuStreamBeginCapture", stream, _:
                self.capturing[stream] = next(self._handles)
            case "cuStreamEndCapture", stream:
                return (self.capturing.pop(stream),)
            case "cuStreamGetCaptureInfo", stream:
                return 1, self.capturing[stream], None
        return {
            "cuDriverGetVersion": (self.version,),
            "cuDeviceGetCount": (2,),
            "cuDeviceTotalMem": (8 << 30,),
            "cuDeviceGetName": (self.name.encode() + b"\0   ",),
            "cuGetErrorString": (b"as the driver puts it",),
            "cuMemGetInfo": (3 << 20, 8 << 20),
            "cuOccupancyMaxActiveClusters": (4,),
            "cuOccupancyMaxActiveBlocksPerMultiprocessor": (3,),
        }.get(name, (next(self._handles),))

    def _export(self, function: Any, kinds: str) -> Any:
        """Like a function of a `CDLL`: it declares no argument types."""
        types = [ctypes.c_void_p if kind == "p" else ctypes.c_int for kind in kinds]
        self._callbacks.append(ctypes.CFUNCTYPE(ctypes.c_int, *types)(function))
        return ctypes.cast(self._callbacks[-1], ctypes.CFUNCTYPE(ctypes.c_int))

    def _get_current(self, result: int) -> int:
        ctypes.c_void_p.from_address(result).value = self.thread.contexts[-1]
        return 0

    def _get_device(self, result: int) -> int:
        ctypes.c_int.from_address(result).value = self.contexts[self.thread.contexts[-1]][0]
        return 0

    def _push(self, context: int) -> int:
        if context not in self.contexts:
            self.calls.append(("use of a destroyed context",))
            return INVALID_CONTEXT
        self.thread.contexts.append(context)
        return 0

    def _pop(self, result: int) -> int:
        ctypes.c_void_p.from_address(result).value = self.thread.contexts.pop()
        return 0

    def _exchange_mode(self, address: int) -> int:
        mode = ctypes.c_int.from_address(address)
        mode.value, self.thread.capture_mode = self.thread.capture_mode, mode.value
        return 0

    def _is_capturing(self, stream: int, result: int) -> int:
        ctypes.c_int.from_address(result).value = stream in self.capturing
        return self._refusal("cuStreamIsCapturing")

    def _encode(
        self, result, data_type, rank, address, extents, strides, box, steps, _, swizzle, *rest
    ) -> int:
        def padded(code: str, count: int, at: int, length: int) -> tuple[int, ...]:
            return (*_read(f"{count}{code}", at), *[0] * (length - count))

        shape = (
            *padded("Q", rank, extents, 5),
            *padded("Q", rank - 1, strides, 4),
            *padded("I", rank, box, 5),
        )
        misaligned = result % 64 or not address or any(value % 16 for value in (address, *shape[5:9]))
        if misaligned or 0 in shape[:rank] or set(_read(f"{rank}I", steps)) != {1}:
            return INVALID_VALUE
        ctypes.memmove(result, _MAP.pack(address, data_type, swizzle, rank, *shape), _MAP.size)
        return self._refusal("cuTensorMapEncodeTiled")

    def _replace(self, descriptor: int, address: int) -> int:
        self.calls.append(("cuTensorMapReplaceAddress", address))
        if descriptor % 64 or address % 16:
            return INVALID_VALUE
        ctypes.c_uint64.from_address(descriptor).value = address
        return self._refusal("cuTensorMapReplaceAddress")

    def _launch(self, config: int, function: int, pointers: int, extra: None) -> int:
        *shape, shared_bytes, stream, attributes, count = _read("7IPPI", config)
        sizes = _parameter_sizes(self.cubins[function - 1])
        parameters = [*map(ctypes.string_at, _read(f"{len(sizes)}P", pointers), sizes)]
        given = [_read("=i4xi", attributes + 72 * i) for i in range(count)]
        grid, block, context = tuple(shape[:3]), tuple(shape[3:]), self.thread.contexts[-1]
        self.launches.append(Launched(grid, block, shared_bytes, stream, given, parameters, context))
        if self._loaded_in[function - 1] != self.contexts.get(context):
            return INVALID_HANDLE
        return self._refusal("cuLaunchKernelEx")


def _forget_cards() -> None:
    tensor_maps._stand_in.cache_clear()
    gc.collect()
    memory._postponed.clear()
    for remembered in (driver.context, card.card, memory._pool):
        remembered.cache_clear()


@contextmanager
def installed(**properties: int | str) -> Iterator[FakeDriver]:
    fake, process = FakeDriver(**properties), os.getpid()
    _forget_cards()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "_start", lambda: (fake, process))
        patch.setattr(driver, "library", lambda: fake.library)
        try:
            yield fake
        finally:
            _forget_cards()
