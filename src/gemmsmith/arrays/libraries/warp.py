"""Warp's arrays, through DLPack."""

from __future__ import annotations

import sys
from typing import Any

import warp

from gemmsmith.arrays.foreign import Foreign
from gemmsmith.arrays.library import Library
from gemmsmith.arrays.storage import Storage, announce_write
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import Device

_MOST_AXES = 4


def warp_tape() -> Any:
    """The `wp.Tape` that is recording, or None. Warp has no public name for it."""
    context = sys.modules.get("warp._src.context") or sys.modules["warp.context"]
    return context.runtime and context.runtime.tape


class Warp(Foreign):
    name = "Warp"

    def adopt(self, array: Any, stream: int | None) -> Storage:
        if array.device is not None and array.device.is_cpu and array.device.is_capturing:
            raise ArgumentError(
                "Warp is capturing on the CPU, where a graph holds only Warp's own operations"
            )
        return self._borrowed(array, stream)

    def reusing_stream(self, array: Any, device: Device, stream: int) -> int | None:
        # There a product is as safe as Warp's own kernels. On another stream it should not hold them up.
        return stream if stream == self.current_stream(device) else None

    def is_watched(self, array: Any) -> bool:
        return bool(array.requires_grad) and warp_tape() is not None

    def mark_written(self, array: Any) -> None:
        announce_write(self.adopt(array, None).view)

    def can_hold(self, dtype: DType) -> bool:
        return hasattr(warp, dtype.name)

    def empty(
        self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int | None
    ) -> tuple[Storage, int]:
        return super().empty(self.shape_for(shape, dtype), dtype, device, stream)

    def shape_for(self, shape: tuple[int, ...], dtype: DType) -> tuple[int, ...]:
        """That of the array that holds such a result. Warp's have at least one axis."""
        if not self.can_hold(dtype) or len(shape) > _MOST_AXES:
            raise ArgumentTypeError(f"Warp has no array of {dtype} with shape {shape}")
        return shape or (1,)

    def export(self, array: Storage) -> Any:
        return warp.from_dlpack(array)

    def current_stream(self, device: Device) -> int:
        return int(warp.get_stream(str(device)).cuda_stream or 0)


WARP = Warp()


def library_for(kind: type) -> Library | None:
    return WARP if issubclass(kind, warp.array) else None
