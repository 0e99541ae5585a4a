"""Finds the adapter for an array. A framework is looked at only if the user has imported it.

A caller that runs something on arrays does this:

    library = library_of(first)
    view = to_view(first, "a", stream)                   # stream: a handle from `stream_handle`, or None
    stream = library.current_stream(view.device)         # if None, and the device is not the CPU
    array, address = library.empty(shape, dtype, view.device, stream)
    ...
    library_of(written).mark_written(written)
    return library.export(array)
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays.foreign import FOREIGN, JAX, WARP
from gemmsmith.arrays.library import Library, WatchedError
from gemmsmith.arrays.marked import Marked, MarkedLibrary
from gemmsmith.arrays.numpy import LISTS, NUMPY
from gemmsmith.arrays.storage import OWN, Storage
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import View

_REFUSED = {
    "numpy.ma": "masked",
    "scipy.sparse": "sparse",
    "cupyx.scipy.sparse": "sparse",
    "sparse": "sparse",
}
_ADAPTERS = {"torch.Tensor": "gemmsmith.arrays.torch", "cupy.ndarray": "gemmsmith.arrays.cupy"}


def _derives(kind: type, dotted: str) -> bool:
    module, _, name = dotted.rpartition(".")
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def _find_library(kind: type) -> Library:
    """The adapter for arrays of this class."""
    modules = [f"{base.__module__}." for base in kind.__mro__]
    for package, adjective in _REFUSED.items():
        if any(module.startswith(f"{package}.") for module in modules):
            raise ArgumentTypeError(
                f"it is a {adjective} array ({kind.__name__}), and only plain dense ones work"
            )
    if issubclass(kind, np.ndarray):
        return NUMPY
    if issubclass(kind, Storage):
        return OWN
    if issubclass(kind, Marked):
        return MARKED
    for dotted, adapter in _ADAPTERS.items():
        if _derives(kind, dotted):
            library: Library = importlib.import_module(adapter).LIBRARY
            return library
    if _derives(kind, "warp.array"):
        return WARP
    if modules[0].startswith(("jax.", "jaxlib.")) and hasattr(kind, "aval"):
        return JAX
    if hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic):
        return FOREIGN
    if issubclass(kind, list | tuple) or hasattr(kind, "__array__"):
        return LISTS
    raise ArgumentTypeError(f"its type is {kind.__name__}, not an array")


library_for: Callable[[type], Library] = functools.lru_cache(maxsize=256)(_find_library)
MARKED = MarkedLibrary(library_for)


def library_of(array: object) -> Library:
    return library_for(type(array))


def detached(value: Any) -> Any:
    """An array without its gradient. Anything else is left for `adopt` to take or refuse."""
    try:
        library = library_of(value)
    except ArgumentTypeError:
        return value
    return library.detach(value) if library.is_watched(value) else value


class Adopted(NamedTuple):
    # The library of the user's object, or of the array inside a marked one.
    library: Library
    # That object, or a stand-in that its own library can probe.
    array: Any
    view: View


def adopt(
    array: object, name: str, stream: int | None = None, *, is_factor: bool = False, by_hand: bool = False
) -> Adopted:
    """Takes an argument, or refuses it by `name`. With no `stream`, its library's current one is meant.

    An array on a tape is taken only `by_hand`: where the caller, or the user, records the step.
    """
    try:
        library = library_of(array)
        if not by_hand and library.is_watched(array):
            raise WatchedError(
                "it needs a gradient or is being traced, which only products follow: detach it, or call "
                "gs.matmul or its sibling in place of a plan; they too run the kernel that gs.tune chose"
            )
        adopted = library.adopt(array, stream)
        view = library.view(adopted)
        if view.structure is not None and not is_factor:
            raise ArgumentTypeError(f"it is {view.structure.kind}, which only a or b of a product may be")
        if view.address % view.dtype.itemsize and 0 not in view.shape:
            raise ArgumentError(f"its address {view.address:#x} is not aligned to its {view.dtype} elements")
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{name} cannot be used: {error}") from error.__cause__
    return Adopted(MARKED.inner(array) if isinstance(array, Marked) else library, adopted, view)


def to_view(array: object, name: str, stream: int | None = None) -> View:
    """The memory of a user's argument. Where that had to be copied, the view is read-only."""
    library, adopted, view = adopt(array, name, stream, by_hand=True)
    return view._replace(read_only=True) if library in (NUMPY, LISTS) and adopted is not array else view
