"""The gradient that a `gs.Array` holds. It loads the rules only on first use."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from gemmsmith.arrays.registry import to_view
from gemmsmith.arrays.storage import OWN, Storage
from gemmsmith.call.call import is_number
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View, permuted

if TYPE_CHECKING:
    from gemmsmith.autodiff.strided import Strided

# The `gs.Tape` that is recording, if any.
active_tape: ContextVar[object | None] = ContextVar("gemmsmith.tape", default=None)


class Variable(Storage):
    """Storage that can hold a gradient. A transposed view shares that of its base."""

    # Defaults on the class cost a plain result nothing.
    _base: Variable | None = None
    _axes: Sequence[int] = ()
    _views: weakref.WeakSet[Variable] | None = None
    _is_tracked = False
    _gradient: Storage | None = None
    # Whether a recorded call wrote it.
    _is_result = False
    # Whether something has reached the gradient since it was cleared.
    _is_reached = False
    # Whether the user has had the gradient's memory, and so may write there at any time.
    _is_lent = False

    @property
    def requires_grad(self) -> bool:
        return (self._base or self)._is_tracked

    @property
    def grad(self) -> Self | None:
        """The gradient, which starts at zero, or None without `requires_grad`. Assigning copies into it."""
        base = self._base or self
        if not base._is_tracked:
            return None
        base._is_lent = True
        gradient = self._gradient_storage()
        return type(self)(gradient.view, gradient.stream)

    @grad.setter
    def grad(self, value: Any) -> None:
        if not self.requires_grad:
            raise ArgumentError("the array has no gradient: make it with requires_grad=True")
        source = self._as_gradient(value)
        ops, holder = _algebra(self.view), self._gradient_storage()
        (self._base or self)._is_reached = isinstance(source, Storage) or source != 0
        if isinstance(source, Storage):
            ops.copy(source, out=holder)
        else:
            ops.full(self.shape, self.view.dtype, source, holder)

    def _gradient_storage(self) -> Storage:
        base = self._base or self
        if base._gradient is None:
            base._gradient = _algebra(base.view).full(base.shape, base.view.dtype, 0)
        view = base._gradient.view
        return Storage(view if base is self else permuted(view, self._axes), base._gradient.stream)

    def _as_gradient(self, value: Any) -> Storage | complex:
        if value is None or is_number(value):
            return value or 0
        source = Storage(to_view(value, "the gradient"))
        if (source.shape, source.view.device) != (self.shape, self.view.device):
            raise ArgumentError(
                f"the gradient has shape {source.shape} on {source.view.device}, but its array has shape "
                f"{self.shape} on {self.view.device}"
            )
        return source

    def detach(self) -> Self:
        """The same memory, with no gradient."""
        return type(self)(self.view, self.stream)

    def _permuted(self, axes: Sequence[int]) -> Self:
        base, view = self._base or self, type(self)(permuted(self.view, axes), self.stream)
        view._base, view._axes = base, axes if base is self else [self._axes[axis] for axis in axes]
        if base._views is None:
            base._views = weakref.WeakSet()
        base._views.add(view)
        return view


def track(array: Variable) -> None:
    """From now on the array, its base and their views need a gradient."""
    if array.view.dtype.is_integer or array.view.dtype.kind == "bool":
        raise ArgumentTypeError(f"an array of {array.view.dtype} cannot have a gradient")
    from gemmsmith.autodiff.float8 import check_holds_gradient

    check_holds_gradient(array.view.dtype)
    base = array._base or array
    base._is_tracked = True
    for member in (base, *(base._views or ())):
        member.key = None


def _algebra(view: View) -> Strided:
    from gemmsmith.autodiff.strided import algebra_for

    return algebra_for(OWN, view)
