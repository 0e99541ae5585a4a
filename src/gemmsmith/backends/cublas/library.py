"""cuBLAS through ctypes: the table of functions, and handles that we own."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from gemmsmith.core.errors import DeviceError, Error, OutOfMemoryError, UnavailableError
from gemmsmith.runtime import driver, libraries
from gemmsmith.runtime.gpu import Gpu
from gemmsmith.runtime.native.program import HANDLE, STREAM, Frame, Late, Pool

_MATRIX = (c_void_p, c_int, c_int)
_BATCH = (*_MATRIX, c_longlong)
# The handle, two operations, m, n and k.
_HEAD = (c_void_p, c_int, c_int, c_int, c_int, c_int)
PROTOTYPES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmEx": (*_HEAD, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int),
    "cublasGemmStridedBatchedEx": (
        *_HEAD,
        c_void_p,
        *_BATCH,
        *_BATCH,
        c_void_p,
        *_BATCH,
        c_int,
        c_int,
        c_int,
    ),
}
# The structured routines' arguments after the handle, where "i" is an int and "p" a pointer.
_STRUCTURED = {
    "symm_v2": ("SDCZ", "iiii p pi pi p pi"),
    "hemm_v2": ("CZ", "iiii p pi pi p pi"),
    "trmm_v2": ("SDCZ", "iiiiii p pi pi pi"),
    "syrk_v2": ("SD", "iiii p pi p pi"),
    "herk_v2": ("CZ", "iiii p pi p pi"),
    "dgmm": ("SDCZ", "iii pi pi pi"),
}
PROTOTYPES |= {
    f"cublas{letter}{name}": (
        c_void_p,
        *(c_int if code == "i" else c_void_p for code in codes if code != " "),
    )
    for name, (letters, codes) in _STRUCTURED.items()
    for letter in letters
}

# CUBLAS_DEFAULT_MATH, which has no TF32, with CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION.
_MATH_MODE = 16
_NOT_INITIALIZED, _ALLOC_FAILED = 1, 3
_STATUS_NAMES = {
    7: "INVALID_VALUE",
    8: "ARCH_MISMATCH",
    11: "MAPPING_ERROR",
    13: "EXECUTION_FAILED",
    14: "INTERNAL_ERROR",
    15: "NOT_SUPPORTED",
}


def failure(status: int, routine: str) -> Error:
    if status == _ALLOC_FAILED:
        return OutOfMemoryError(f"{routine} failed: cuBLAS could not allocate its own memory")
    if status == _NOT_INITIALIZED:
        return UnavailableError(
            f"{routine} failed: cuBLAS cannot start, so free some GPU memory or update the NVIDIA driver"
        )
    return DeviceError(f"{routine} failed with CUBLAS_STATUS_{_STATUS_NAMES.get(status, status)}")


def declare(library: ctypes.CDLL) -> dict[str, Callable[..., int]]:
    """The library's functions, with prototypes that no other user of it sees."""
    return {
        name: ctypes.CFUNCTYPE(c_int, *arguments)(ctypes.cast(getattr(library, name), c_void_p).value or 0)
        for name, arguments in PROTOTYPES.items()
    }


def find() -> libraries.Found:
    """The copy that the process has loaded already, or else any that suits the driver."""
    wheels, search = (
        libraries.from_wheels("cublas", _version_of),
        libraries.from_search("cublas", _version_of),
    )
    problem = "cuBLAS is not installed"
    # The search would load a cuBLAS 13 before a 12, whatever the driver.
    for each in itertools.chain(search, wheels) if driver.supports(13) else itertools.chain(wheels, search):
        if driver.supports(each.version[0]):
            return each
        problem = f"cuBLAS {each.version[0]} is too new for the NVIDIA driver"
    raise UnavailableError(f"{problem}: {driver.install('cublas')}")


def _version_of(library: ctypes.CDLL) -> tuple[int, ...]:
    parts = [c_int() for _ in range(3)]
    # The properties are numbered: major, minor, patch.
    for number, part in enumerate(parts):
        library.cublasGetProperty(number, ctypes.byref(part))
    return tuple(part.value for part in parts)


@functools.cache
def _load() -> dict[str, Callable[..., int]] | str:
    """The functions, or why there are none. The search is slow, so a failure is remembered too."""
    try:
        return declare(find().library)
    except UnavailableError as error:
        return str(error)


class Handle:
    """A cuBLAS handle, used by one call at a time, with room for that call's two scalars."""

    def __init__(self, functions: dict[str, Callable[..., int]]) -> None:
        self._functions = functions
        pointer = c_void_p()
        self._call("cublasCreate_v2", ctypes.byref(pointer))
        self.pointer = pointer.value
        self._call("cublasSetMathMode", pointer, _MATH_MODE)
        # Two double-precision complex numbers, which cuBLAS reads with aligned vector loads.
        self.scalars = ctypes.create_string_buffer(48)
        self.offset = -ctypes.addressof(self.scalars) % 16
        self.alpha = ctypes.addressof(self.scalars) + self.offset
        self.beta = self.alpha + 16
        self._stream: int | None = None
        self._workspace: tuple[int, int] | None = None

    def bind(self, stream: int, workspace: int, size: int) -> None:
        """Each setting is forgotten before it changes, so that an interrupt leaves no false memory."""
        if stream != self._stream:
            # Setting a stream drops the workspace.
            self._stream = self._workspace = None
            self._call("cublasSetStream_v2", self.pointer, stream)
            self._stream = int(stream)
        if (workspace, size) != self._workspace:
            self._workspace = None
            self._call("cublasSetWorkspace_v2", self.pointer, workspace, size)
            self._workspace = workspace, size

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            raise failure(status, name)


class Session:
    """cuBLAS on one GPU. Idle handles wait here: destroying one would synchronise the device.

    A handle works only in the context that it was made in, and chooses kernels for that context's size.
    """

    def __init__(
        self,
        functions: dict[str, Callable[..., int]],
        context: driver.Context,
        get_current: Callable[..., int],
    ) -> None:
        self.functions, self.context = functions, context
        # Those of the primary context, and those of every context.
        self.idle: deque[Handle] = deque()
        self.idle_in: defaultdict[driver.Context, deque[Handle]] = defaultdict(deque, {context: self.idle})
        self._get_current = get_current

    @functools.cached_property
    def _pool(self) -> Pool:
        return Pool(self.functions["cublasCreate_v2"], functools.partial(failure, routine="cublasCreate_v2"))

    def frame(self, workspace: Late, size: int) -> Frame:
        """One for the native launcher that has begun by making its `HANDLE` ready."""
        frame = Frame(self._pool)
        # In this order, since setting a stream drops the workspace.
        settings: dict[str, Any] = {
            "MathMode": (_MATH_MODE,),
            "Stream_v2": (STREAM,),
            "Workspace_v2": (workspace, size),
        }
        for setting, values in settings.items():
            name = f"cublasSet{setting}"
            frame.call(self.functions[name], (HANDLE, *values), functools.partial(failure, routine=name))
        return frame

    def take_ready(self) -> Handle | None:
        """An idle handle, if there is one and the GPU's primary context is current."""
        current = c_void_p()
        self._get_current(ctypes.byref(current))
        return _take(self.idle) if current.value == self.context.handle else None


def _take(idle: deque[Handle]) -> Handle | None:
    try:
        return idle.pop()
    except IndexError:
        return None


class Lender:
    """Lends a handle to each run of one plan."""

    def __init__(self, session: Session) -> None:
        self._session, self._has_run = session, False

    def run(self, issue: Callable[..., None], *arguments: Any) -> None:
        """Calls `issue(handle, *arguments)`. The last argument is the stream."""
        session = self._session
        idle, handle = session.idle, session.take_ready() if self._has_run else None
        try:
            if handle is not None:
                return issue(handle, *arguments)
            context = session.context.serving(arguments[-1])
            idle = session.idle_in[context]
            # A new handle allocates and a new kernel is loaded, which a graph capture would otherwise forbid.
            with context.outside_capture():
                handle = _take(idle) or Handle(session.functions)
                issue(handle, *arguments)
            self._has_run |= context is session.context
            return None
        finally:
            if handle is not None:
                idle.append(handle)


def session_for(gpu: Gpu) -> Session:
    if gpu.simulated:
        raise UnavailableError("cuBLAS cannot run in the simulator")
    return _session(gpu.device.ordinal)


@functools.cache
def _session(ordinal: int) -> Session:
    functions = _load()
    if isinstance(functions, str):
        raise UnavailableError(functions)
    return Session(functions, driver.context(ordinal), driver.library().cuCtxGetCurrent)
