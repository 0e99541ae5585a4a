"""JAX arrays, through DLPack."""

from __future__ import annotations

from typing import Any

import jax

from gemmsmith.arrays.foreign import Foreign
from gemmsmith.arrays.library import Library, not_dense
from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.view import Device


class Jax(Foreign):
    name = "JAX"

    def is_watched(self, array: Any) -> bool:
        return isinstance(array, jax.core.Tracer)

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if self.is_watched(array):
            raise ArgumentTypeError("it is a JAX tracer, and this call cannot run under jit, grad or vmap")
        storage = super().adopt(array, stream)
        return Storage(storage.view._replace(read_only=True), storage.stream)

    def can_hold(self, dtype: DType) -> bool:
        return bool(jax.dtypes.canonicalize_dtype(numpy_dtype(dtype)) == numpy_dtype(dtype))

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        if not self.can_hold(dtype):
            raise ArgumentTypeError(f"JAX would narrow a {dtype} result: set jax_enable_x64, or out_dtype")
        return super().empty(shape, dtype, device, stream)

    def export(self, array: Storage) -> Any:
        return jax.dlpack.from_dlpack(array)


JAX = Jax()


def library_for(kind: type) -> Library | None:
    if kind.__module__.startswith("jax.experimental.sparse"):
        raise not_dense("sparse", kind)
    return JAX if hasattr(kind, "aval") else None
