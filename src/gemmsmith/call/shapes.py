"""`numpy.matmul`'s rules for shapes, applied to views. A broadcast is a stride of zero."""

from __future__ import annotations

from itertools import zip_longest
from typing import NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.view import View

Shape = tuple[int, ...]


def broadcast(view: View, shape: Shape) -> View | None:
    """The view stretched to `shape`, if it can be."""
    added = len(shape) - len(view.shape)
    if added < 0 or any(
        size not in (1, wanted) for size, wanted in zip(view.shape, shape[added:], strict=True)
    ):
        return None
    strides = tuple(0 if size == 1 else step for size, step in zip(view.shape, view.strides, strict=True))
    return view._replace(shape=shape, strides=(0,) * added + strides)


def empty_factors(result: View, a_type: DType, b_type: DType) -> dict[str, View]:
    """An `a` and a `b` with K = 0, whose product has the shape and the device of `result`."""
    a, b = (*result.shape[:-1], 0), (0, *result.shape[-1:])
    return {
        "a": View(0, a, (0,) * len(a), a_type, result.device),
        "b": View(0, b, (0,) * len(b), b_type, result.device),
    }


def _with_axis(view: View, after: int) -> View:
    """The view with a new axis of length one, which has `after` axes after it."""
    at = len(view.shape) - after
    return view._replace(
        shape=(*view.shape[:at], 1, *view.shape[at:]), strides=(*view.strides[:at], 0, *view.strides[at:])
    )


class Factors(NamedTuple):
    """`a` and `b` as matrices with the same batch axes."""

    a: View
    b: View
    a_is_vector: bool
    b_is_vector: bool

    @property
    def result_shape(self) -> Shape:
        rows = () if self.a_is_vector else self.a.shape[-2:-1]
        columns = () if self.b_is_vector else self.b.shape[-1:]
        return self.a.shape[:-2] + rows + columns

    def as_matrices(self, view: View) -> View:
        """A view of the result's shape, with the axes that vectors dropped put back."""
        if self.b_is_vector:
            view = _with_axis(view, after=0)
        return _with_axis(view, after=1) if self.a_is_vector else view


def factors(a: View, b: View) -> Factors:
    def mismatch(cause: str) -> ArgumentError:
        return ArgumentError(f"cannot multiply a of shape {a.shape} by b of shape {b.shape}: {cause}")

    if not (a.shape and b.shape):
        raise mismatch("each needs at least one axis; to scale, use alpha")
    left = _with_axis(a, after=1) if len(a.shape) == 1 else a
    right = _with_axis(b, after=0) if len(b.shape) == 1 else b
    if left.shape[-1] != right.shape[-2]:
        raise mismatch(f"a has {left.shape[-1]} columns but b has {right.shape[-2]} rows")
    pairs = zip_longest(left.shape[-3::-1], right.shape[-3::-1], fillvalue=1)
    batch = tuple(y if x == 1 else x for x, y in pairs)[::-1]
    wide_left, wide_right = (broadcast(view, batch + view.shape[-2:]) for view in (left, right))
    if wide_left is None or wide_right is None:
        raise mismatch(f"their batch axes {left.shape[:-2]} and {right.shape[:-2]} do not broadcast")
    return Factors(wide_left, wide_right, len(a.shape) == 1, len(b.shape) == 1)
