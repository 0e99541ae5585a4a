"""Warp's arrays, through DLPack."""

from __future__ import annotations

import numbers
import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import warp

from gemmsmith.arrays.foreign import Foreign
from gemmsmith.arrays.library import Library, Spelling
from gemmsmith.arrays.marked import Marked
from gemmsmith.arrays.registry import to_view
from gemmsmith.arrays.storage import Storage, announce_write
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import Device

_MOST_AXES = 4


def warp_tape() -> Any:
    """The `wp.Tape` that is recording, or None. Warp has no public name for it."""
    context = sys.modules.get("warp._src.context") or sys.modules["warp.context"]
    return context.runtime and context.runtime.tape


def is_verifying() -> bool:
    """Whether Warp warns of writes to arrays that its tape has read."""
    return bool(warp.config.verify_autograd_array_access) and warp_tape() is not None


def _call_site() -> dict[str, Any]:
    """The user's line, for Warp's warning."""
    frames = traceback.walk_stack(None)
    frame, line = next(
        each for each in frames if not each[0].f_globals.get("__name__", "").startswith("gemmsmith.")
    )
    return {"filename": frame.f_code.co_filename, "lineno": line}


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
        if is_verifying():
            array.mark_write(operation="gemmsmith", **_call_site())

    def spelled_out(self, terms: Mapping[str, Any]) -> Spelling | None:
        """Two arrays of vectors or matrices are multiplied element by element, as in Warp's kernels.

        Beside an array of numbers, an element's components are just further axes.
        """
        left, right = (_element_rank(terms[name]) for name in "ab")
        if not (left and right):
            _check_unambiguous(terms["a"], terms["b"], left, right)
            return None
        factors = [_unmarked(terms[name]) for name in "ab"]
        kinds = tuple(factor.dtype for factor in factors)
        for name, kind in zip("ab", kinds, strict=True):
            if getattr(kind, "_wp_generic_type_str_", "vec_t") not in ("vec_t", "mat_t"):
                raise ArgumentTypeError(
                    f"{name} holds {kind.__name__}, whose product is not that of matrices"
                )
        # A vector is a row on the left and a column on the right.
        rows, columns = (-2,) * (left == 1), (-1,) * (right == 1)
        rank = left + right - 2
        spelled, exporters = dict(terms), {"out": Elements(rows + columns, rank, kinds)}
        for name, x in terms.items():
            if x is None or name in ("alpha", "beta", "scale_a", "scale_b"):
                continue
            own = len(_element_shape(_unmarked(x)))
            if name not in ("a", "b") and own not in (0, rank) and _unmarked(x).size > 1:
                raise ArgumentTypeError(
                    f"{name} holds {_unmarked(x).dtype.__name__}, but the result's elements are "
                    f"{('numbers', 'vectors', 'matrices')[rank]}"
                )
            added = {"a": rows, "b": columns}.get(name, rows + columns)
            spelled[name] = _with_axes(x, name, added)
            if name != "out":
                exporters[name] = Elements(added, own, kinds)
        return Spelling(spelled, dict(exporters))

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


@dataclass(frozen=True)
class Elements(Warp):
    """Exports arrays of numbers without the axes that were `added`, and with elements of `rank` axes."""

    added: tuple[int, ...]
    rank: int
    # Warp makes a new class for each call of `types.vector`, so the user's own are preferred.
    kinds: tuple[Any, ...]

    def export(self, array: Storage) -> Any:
        return self.restored(super().export(array))

    def restored(self, array: Any) -> Any:
        """A view, which shares the gradient too."""
        sizes = enumerate(array.shape, -array.ndim)
        shape = tuple(size for axis, size in sizes if axis not in self.added) or (1,)
        array = array if shape == array.shape else array.reshape(shape)
        if not self.rank:
            return array
        element, scalar = shape[-self.rank :], array.dtype
        known = (kind for kind in self.kinds if (kind._shape_, kind._wp_scalar_type_) == (element, scalar))
        new = warp.types.vector(*element, scalar) if self.rank == 1 else warp.types.matrix(element, scalar)
        return array.view(next(known, new))


def _unmarked(x: Any) -> Any:
    return x.array if isinstance(x, Marked) else x


def _element_shape(x: Any) -> tuple[int, ...]:
    return tuple(getattr(x.dtype, "_shape_", ())) if isinstance(x, warp.array) else ()


def _element_rank(x: Any) -> int:
    """As a factor. Vectors that are transposed or read as a triangle are the rows of one matrix."""
    rank = len(_element_shape(_unmarked(x)))
    if rank == 1 and isinstance(x, Marked) and (x.marks.transposed or x.marks.structure):
        return 2 if x.marks.structure and x.marks.structure.kind == "diagonal" else 0
    return rank


def _check_unambiguous(a: Any, b: Any, left: int, right: int) -> None:
    """Three matrices of numbers times three `vec3` fit both readings."""
    if left + right != 1:
        return
    vectors, other, summed = (_unmarked(a), b, -2) if left else (_unmarked(b), a, -1)
    shape = tuple(getattr(other, "shape", ()))
    if vectors.size > 1 and shape[:-2] == vectors.shape and (shape[summed],) == _element_shape(vectors):
        raise ArgumentTypeError(
            f"one factor holds {vectors.dtype.__name__} and the other as many matrices of numbers: view "
            "those as Warp's matrices to multiply each pair, or the vectors as numbers to make one matrix"
        )


def _with_axes(x: Any, name: str, added: tuple[int, ...]) -> Any:
    """A view with axes of length one at those places from the end."""
    if isinstance(x, Marked):
        if added and x.marks.transposed:
            raise ArgumentError(
                f"{name} cannot be transposed beside a factor of vectors: transpose its array"
            )
        return Marked(_with_axes(x.array, name, added), x.marks)
    if not added or isinstance(x, numbers.Number | np.generic):
        return x
    if not isinstance(x, warp.array):
        view = to_view(x, name)
        shape, strides = _expanded(view.shape, view.strides, added, 1)
        return Storage(view._replace(shape=shape, strides=strides)) if view.shape else x
    scalars = x.view(x.dtype._wp_scalar_type_) if _element_shape(x) else x
    shape, strides = _expanded(
        scalars.shape, scalars.strides, added, warp.types.type_size_in_bytes(scalars.dtype)
    )
    if len(shape) > _MOST_AXES:
        raise ArgumentTypeError(f"{name} would need the shape {shape}, which no array of Warp has")
    gradient = None if x.grad is None else _with_axes(x.grad, name, added)
    expanded = warp.array(
        ptr=x.ptr,
        dtype=scalars.dtype,
        shape=shape,
        strides=strides,
        device=x.device,
        pinned=x.pinned,
        grad=gradient,
    )
    # As in Warp's own views. It keeps the memory alive, and leads Warp's checks to the original.
    expanded._ref, expanded._is_read = x, x._is_read
    return expanded


def _expanded(
    shape: tuple[int, ...], strides: tuple[int, ...], added: tuple[int, ...], step: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    axes = list(zip(shape, strides, strict=True))
    for place in sorted(added, reverse=True):
        axes.insert(max(len(axes) + 1 + place, 0), (1, step))
    return tuple(size for size, _ in axes), tuple(stride for _, stride in axes)


def library_for(kind: type) -> Library | None:
    return WARP if issubclass(kind, warp.array) else None
