"""JAX arrays. Inputs are borrowed through DLPack for the length of a call, and results are JAX's own.

XLA reuses a GPU's memory in the order of its one compute stream. So that stream is made to wait for ours
whenever we let go of an input, of scratch or of a result.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import jax
import numpy as np

from gemmsmith.arrays import dlpack
from gemmsmith.arrays.foreign import Foreign
from gemmsmith.arrays.library import Library, not_dense, out_of_memory
from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.runtime import streams

_Result = TypeVar("_Result")
# More than any address space. XLA aborts on sizes that overflow.
_IMPOSSIBLE_BYTES = 1 << 56


class Jax(Foreign):
    """Makes its arrays on one of JAX's devices, or with None on the first that fits."""

    name = "JAX"
    has_strides = False

    def __init__(self, home: Any = None, committed: bool = False) -> None:
        self._home, self._committed = home, committed

    def is_watched(self, array: Any) -> bool:
        """A product of sharded arrays is a program for XLA."""
        return isinstance(array, jax.core.Tracer) or len(array.sharding.device_set) > 1

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if isinstance(array, jax.core.Tracer):
            raise ArgumentTypeError("it is a JAX tracer, and this call cannot run under jit, grad or vmap")
        if len(array.sharding.device_set) > 1:
            raise ArgumentTypeError(
                "it lies on several devices: call this under jax.shard_map, or move it to one"
            )
        storage = super().adopt(array, stream)
        return Storage(storage.view._replace(read_only=True), storage.stream)

    def reusing_stream(self, array: Any, device: Device, stream: int) -> int | None:
        return _compute_stream(*array.devices()) if _can_share_pool(device, stream) else None

    def placed(self, inputs: Iterable[View]) -> Library:
        """By JAX's rule: a committed array decides, and commits the result."""
        producers = [view.owner.producer for view in inputs if isinstance(view.owner, dlpack.Loan)]
        arrays = [array for array in producers if isinstance(array, jax.Array)]
        if not arrays:
            return self
        leader = max(arrays, key=lambda array: array.committed)
        return _library_on(*leader.devices(), leader.committed)

    def can_hold(self, dtype: DType) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)) == numpy_dtype(dtype))

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        if not self.can_hold(dtype):
            raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")
        if device == CPU:
            return super().empty(shape, dtype, device, stream)
        stream = self.current_stream(device) if stream is None else stream
        if not _can_share_pool(device, stream):
            return super().empty(shape, dtype, device, stream)
        view = _Block(shape, dtype, self._device_for(device), stream).view()
        return Storage(view, stream), view.address

    def scratch(self, size: int, device: Device, stream: int | None) -> tuple[object, int]:
        # XLA compiles for each size, so there are only eight to an octave.
        step = 1 << max(size.bit_length() - 4, 8)
        return super().scratch(size + -size % step, device, stream)

    def export(self, array: Storage) -> Any:
        view = array.view
        if isinstance(view.owner, _Block):
            return view.owner.finished(self._committed)
        if view.device != CPU:
            return jax.dlpack.from_dlpack(array)
        # JAX takes aligned host memory as it is. The call may come from a function that is being traced.
        home = self._device_for(CPU)
        with jax.core.eval_context(), jax.default_device(home):
            return jax.device_put(host_array(view), home if self._committed else None)

    def _device_for(self, device: Device) -> Any:
        if self._home is not None and (self._home.platform == "cpu") == (device == CPU):
            return self._home
        if device == CPU:
            return jax.local_devices(backend="cpu")[0]
        return next(x for x in jax.local_devices(backend="cuda") if x.local_hardware_id == device.ordinal)


class _Block:
    """An array from JAX's pool, which work on `stream` may write before JAX sees it."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, home: Any, stream: int) -> None:
        self._home, self._device = home, Device("cuda", home.local_hardware_id)
        self._result: Any = None
        if math.prod(shape) * dtype.itemsize >= _IMPOSSIBLE_BYTES:
            raise out_of_memory(shape, dtype, self._device)
        try:
            with _without_debugging():
                self._array = _allocator(shape, numpy_dtype(dtype), home)()
            # This makes `stream` wait for the memory's last user.
            self._view = dlpack.read(self._array, self._device, stream)._replace(read_only=False, owner=None)
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise out_of_memory(shape, dtype, self._device) from None
        self._release = weakref.finalize(
            self, _give_back, self._array, self._device, stream, _compute_stream(home)
        )
        self._release.atexit = False

    def view(self) -> View:
        return self._view._replace(owner=self)

    def finished(self, committed: bool) -> Any:
        """The same memory as an array that becomes ready with the work now on our stream."""
        if self._result is None:
            self._release()
            renew = _renewer(self._array.shape, self._array.dtype, self._home, committed)
            with _without_debugging():
                self._result = renew(self._array)
        return self._result


def _can_share_pool(device: Device, stream: int) -> bool:
    """JAX's pool knows nothing of graphs, and older versions lack the means to reach it."""
    return jax.__version_info__ >= (0, 8) and not streams.is_capturing(device, stream)


@contextmanager
def _without_debugging() -> Iterator[None]:
    """For our two programs, which cannot run without `jit`, and whose values are not yet the result's."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield


def _give_back(kept_alive: Any, device: Device, stream: int, compute_stream: int) -> None:
    streams.order(device, stream, compute_stream)


def _untraced(home: Any, build: Callable[[], _Result]) -> _Result:
    """Runs on a new thread, which is the only way out of the user's trace and mesh."""

    def run() -> _Result:
        with jax.default_device(home), jax.enable_x64(True), jax.disable_jit(False):
            return build()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


@functools.lru_cache(maxsize=1024)
def _allocator(shape: tuple[int, ...], dtype: np.dtype[Any], home: Any) -> Any:
    """A program with no kernel, whose result is not initialised."""
    return _untraced(home, lambda: jax.jit(lambda: jax.lax.empty(shape, dtype)).lower().compile())


@functools.lru_cache(maxsize=1024)
def _renewer(shape: tuple[int, ...], dtype: np.dtype[Any], home: Any, committed: bool) -> Any:
    """A program with no kernel, which takes an array over. Copies to the host wait for nothing else."""
    placement = {"out_shardings": jax.sharding.SingleDeviceSharding(home)} if committed else {}
    renew = jax.jit(jax.lax.optimization_barrier, donate_argnums=0, **placement)
    return _untraced(home, lambda: renew.lower(jax.ShapeDtypeStruct(shape, dtype)).compile())


@functools.cache
def _compute_stream(home: Any) -> int:
    """XLA tells it only to a callback."""
    from jax.experimental.buffer_callback import buffer_callback

    found: list[int] = []
    ask = buffer_callback(lambda context, out: found.append(context.stream), jax.ShapeDtypeStruct((1,), "u1"))
    _untraced(home, lambda: jax.jit(ask)().block_until_ready())
    return int(found[0])


_library_on = functools.cache(Jax)
JAX = Jax()


def library_for(kind: type) -> Library | None:
    if kind.__module__.startswith("jax.experimental.sparse"):
        raise not_dense("sparse", kind)
    return JAX if hasattr(kind, "aval") else None
