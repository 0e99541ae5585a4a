"""The CUDA driver: loading it, calling it, and the contexts in which work runs."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import sys
from collections import deque
from contextlib import AbstractContextManager, suppress
from typing import Any

from gemmsmith.core.errors import ArgumentError, DeviceError, Error, OutOfMemoryError, UnavailableError

# The first version with tensor maps and `cuLaunchKernelEx`'s attributes, as the driver counts versions.
OLDEST_VERSION = 12000

# These handles stand for a default stream of whichever context is current.
DEFAULT_STREAMS = (0, 1, 2)

_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"
_NO_DRIVER = "there is no NVIDIA driver: install one, or run tile kernels under gs.simulate"
_OLD_DRIVER = "the NVIDIA driver is too old: install one that supports CUDA 12.0 or newer"
_FORKED = (
    "CUDA cannot be used in a process forked after CUDA started: "
    'use multiprocessing\'s "spawn" or "forkserver" start method'
)
CAPTURE_MODE_RELAXED = 2
_OUT_OF_MEMORY = 2
_UNAVAILABLE = {
    3: _FORKED,
    34: _NO_DRIVER,
    35: _OLD_DRIVER,
    100: "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES",
    803: "the NVIDIA driver's library and kernel module differ in version: restart the machine",
}


def bindings() -> Any:
    """The module `cuda.bindings.driver`, with the driver started."""
    module, process = _start()
    if process != os.getpid():
        raise UnavailableError(_FORKED)
    return module


@functools.cache
def _start() -> tuple[Any, int]:
    try:
        module = importlib.import_module("cuda.bindings.driver")
    except ImportError:
        raise UnavailableError(f"using a GPU needs cuda-bindings: {install('cuda')}") from None
    try:
        (status,) = module.cuInit(0)
    except (RuntimeError, OSError):
        # The bindings fail in the same way on a driver that lacks their entry point.
        raise UnavailableError(_OLD_DRIVER if _is_installed() else _NO_DRIVER) from None
    if int(status):
        other = f"the NVIDIA driver cannot start (error {int(status)}): check nvidia-smi"
        raise UnavailableError(_UNAVAILABLE.get(int(status), other))
    if module.cuDriverGetVersion()[1] < OLDEST_VERSION:
        raise UnavailableError(_OLD_DRIVER)
    return module, os.getpid()


@functools.cache
def installed_version() -> tuple[int, int] | None:
    """Like `version`, but it needs no bindings and does not start CUDA. None if there is no driver."""
    number = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL(_LIBRARY).cuDriverGetVersion(ctypes.byref(number))
    return (number.value // 1000, number.value % 1000 // 10) if number.value else None


def supports(major: int) -> bool:
    """Whether libraries of that major version of CUDA work here. With no driver, any will do."""
    installed = installed_version()
    return installed is None or major <= installed[0]


def install(extra: str) -> str:
    """The command that installs the extra "cuda" or "cublas", in the form that suits the driver."""
    return f"pip install 'gemmsmith[{extra}{'' if supports(13) else '12'}]'"


def _is_installed() -> bool:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:
        return False
    return True


@functools.cache
def library() -> ctypes.CDLL:
    """The same driver as a C library, which costs less for calls that are made all the time."""
    bindings()
    return ctypes.CDLL(_LIBRARY)


def failure(status: int, action: str) -> Error:
    """The error for a driver status other than success."""
    if status in _UNAVAILABLE:
        return UnavailableError(_UNAVAILABLE[status])
    if status == _OUT_OF_MEMORY:
        return OutOfMemoryError(f"{action} failed: the GPU is out of memory")
    cuda = bindings()
    try:
        code = cuda.CUresult(status)
    except ValueError:
        return DeviceError(f"{action} failed with CUDA error {status}")
    return DeviceError(
        f"{action} failed with {code.name}: {(cuda.cuGetErrorString(code)[1] or b'').decode()}"
    )


def call(function: str, *arguments: object) -> Any:
    """Calls the driver in whatever context is current, and gives its one result or a list of them."""
    entry = getattr(bindings(), function)
    try:
        status, *results = entry(*arguments)
    except RuntimeError as error:
        other = "" if supports(13) else f", or {install('cuda')}"
        raise UnavailableError(
            f"the NVIDIA driver is older than cuda-bindings ({error}): update it{other}"
        ) from None
    if int(status):
        raise failure(int(status), function)
    return results[0] if len(results) == 1 else results


def version() -> tuple[int, int]:
    """The newest CUDA version that the driver supports."""
    number = int(call("cuDriverGetVersion"))
    return number // 1000, number % 1000 // 10


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


def why_unavailable() -> str | None:
    """One sentence on why no GPU can be used and what to do about it, or None if one can."""
    try:
        return None if device_count() else _UNAVAILABLE[100]
    except UnavailableError as error:
        return str(error)


def current_handle() -> int | None:
    """The `CUcontext` that is current on this thread."""
    current = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(current))
    return current.value


def current_ordinal() -> int:
    """The card that "cuda" means: the one that this thread has chosen in any library, or else the first."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        # PyTorch may put off telling the driver.
        return int(torch.cuda.current_device())
    if why_unavailable() or current_handle() is None:
        return 0
    return int(call("cuCtxGetDevice"))


class Context:
    """A card's primary context, which PyTorch, CuPy and JAX also use, or one that the caller has made.

    `with context:` makes it current on this thread, and restores the one before. The caller may destroy a
    context of its own at any time, so one is used only while `serving` has just given it.
    """

    def __init__(self, ordinal: int, handle: int | None = None) -> None:
        if not 0 <= ordinal < device_count():
            raise ArgumentError(f"there is no device cuda:{ordinal}: the driver finds {device_count()}")
        self.ordinal, self.is_primary = ordinal, handle is None
        self._device = call("cuDeviceGet", ordinal)
        self.name: str = call("cuDeviceGetName", 256, self._device).split(b"\0")[0].decode()
        self.total_memory = int(call("cuDeviceTotalMem", self._device))
        major, minor = (self.attribute(f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.capability = 10 * major + minor
        self.handle = handle or int(call("cuDevicePrimaryCtxRetain", self._device))
        self._pointer, self._popped = ctypes.c_void_p(self.handle), ctypes.byref(ctypes.c_void_p())
        # By handle and id, since a new context may get the handle of a destroyed one.
        self._others: dict[tuple[int, int], Context] = {}
        self._unreleased: deque[tuple[str, tuple[object, ...]]] = deque()

    def serving(self, stream: int = 0) -> Context:
        """The context for work on `stream`, asked of the primary one.

        A default stream belongs to the current context, so work that left the caller's context would not
        wait for the caller's own.
        """
        handle = current_handle()
        if handle in (None, self.handle) or int(call("cuCtxGetDevice")) != self.ordinal:
            return self
        if stream not in DEFAULT_STREAMS:
            handle = int(call("cuStreamGetCtx", stream))
        if handle is None or handle == self.handle:
            return self
        key = handle, int(call("cuCtxGetId", handle))
        found = self._others.get(key) or self._others.setdefault(key, Context(self.ordinal, handle))
        while found._unreleased:
            with suppress(IndexError):
                found._release(*found._unreleased.popleft())
        return found

    def __enter__(self) -> None:
        if status := library().cuCtxPushCurrent_v2(self._pointer):
            raise failure(status, f"using cuda:{self.ordinal}")

    def __exit__(self, *exception: object) -> None:
        library().cuCtxPopCurrent_v2(self._popped)

    def attribute(self, name: str) -> int:
        """A `CU_DEVICE_ATTRIBUTE_`, such as "L2_CACHE_SIZE"."""
        attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self._device))

    def call(self, function: str, *arguments: object) -> Any:
        with self:
            return call(function, *arguments)

    def release(self, function: str, *arguments: object) -> None:
        """Frees a resource from a finaliser, which may run during a capture and has no caller to tell."""
        with suppress(Error):
            if self.is_primary or (current_handle() == self.handle and serving(self.ordinal) is self):
                self._release(function, arguments)
            else:
                # If the context never comes back, its end frees the resource.
                self._unreleased.append((function, arguments))

    def _release(self, function: str, arguments: tuple[object, ...]) -> None:
        with suppress(Error), self.outside_capture():
            call(function, *arguments)

    def outside_capture(self) -> AbstractContextManager[Context]:
        """Makes the context current, and permits calls that a stream capture in progress would forbid."""
        return _Relaxed(self)

    def serving_outside_capture(self, stream: int) -> AbstractContextManager[Context]:
        """`serving(stream).outside_capture()` in the fewest calls, since every allocation needs it."""
        handle = current_handle()
        return (
            _Relaxed(self, handle is not None)
            if handle in (None, self.handle)
            else _Relaxed(self.serving(stream))
        )


class _Relaxed:
    def __init__(self, context: Context, is_current: bool = False) -> None:
        self._context, self._is_current = context, is_current
        # Each exchange leaves the thread's previous mode here.
        self._mode = ctypes.byref(ctypes.c_int(CAPTURE_MODE_RELAXED))

    def __enter__(self) -> Context:
        if not self._is_current:
            self._context.__enter__()
        library().cuThreadExchangeStreamCaptureMode(self._mode)
        return self._context

    def __exit__(self, *exception: object) -> None:
        library().cuThreadExchangeStreamCaptureMode(self._mode)
        if not self._is_current:
            self._context.__exit__()


@functools.cache
def context(ordinal: int) -> Context:
    """A card's primary context."""
    return Context(ordinal)


def serving(ordinal: int, stream: int = 0) -> Context:
    """The context in which a card runs the work on `stream`: the caller's, if one is current there."""
    return context(ordinal).serving(stream)
