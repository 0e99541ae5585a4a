"""Finds the adapter for an array, and takes a user's argument through it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gemmsmith.arrays import libraries
from gemmsmith.arrays.foreign import FOREIGN
from gemmsmith.arrays.labels import UNIT_ATTRIBUTES, checked
from gemmsmith.arrays.library import Library, Spelling, WatchedError, not_dense, refused_kind
from gemmsmith.arrays.marked import Marked, MarkedLibrary
from gemmsmith.arrays.numpy import LISTS, NUMPY, QUANTITIES
from gemmsmith.arrays.storage import OWN, Storage
from gemmsmith.arrays.wrappers import packages_of
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula
from gemmsmith.core.problem import RaggedAxis
from gemmsmith.core.view import View


@functools.cache
def _optional_packages() -> list[str]:
    # A NumPy user never gets here, and need not pay for the import.
    import pkgutil

    return [module.name for module in pkgutil.iter_modules(libraries.__path__)]


def _adapters_for(modules: list[str]) -> Iterator[ModuleType]:
    """Those of the packages that these modules belong to. `jaxlib` counts as `jax`, and `cupyx` as `cupy`."""
    for package in _optional_packages():
        if package in sys.modules and any(module.startswith(package) for module in modules):
            yield importlib.import_module(f"{libraries.__name__}.{package}")


def _find_library(kind: type) -> Library:
    """The adapter for arrays of this class."""
    if adjective := refused_kind(kind):
        raise not_dense(adjective, kind)
    if issubclass(kind, np.ndarray):
        return NUMPY if packages_of(kind).isdisjoint(UNIT_ATTRIBUTES) else QUANTITIES
    if issubclass(kind, Storage):
        return OWN
    if issubclass(kind, Marked):
        return MARKED
    for adapter in _adapters_for([base.__module__ for base in kind.__mro__]):
        library: Library | None = adapter.library_for(kind)
        if library is not None:
            return library
    if hasattr(kind, "__dlpack__") and not issubclass(kind, np.generic):
        return FOREIGN
    if issubclass(kind, list | tuple) or hasattr(kind, "__array__"):
        return LISTS
    raise ArgumentTypeError(f"its type is {kind.__name__}, not an array")


library_for: Callable[[type], Library] = functools.lru_cache(maxsize=256)(_find_library)
MARKED = MarkedLibrary(library_for)


def library_of(array: object) -> Library:
    return library_for(type(array))


def maker_of(array: object) -> Library:
    """The library that allocates for this array and has its stream: for a marked one, that of the array
    inside.
    """
    library = MARKED.inner(array) if isinstance(array, Marked) else library_of(array)
    return NUMPY if library is QUANTITIES else library


def understood(
    terms: dict[str, Any], function: Formula | None = None, ragged: RaggedAxis | None = None
) -> Spelling:
    """Checks the labels and units of a product's terms, by `matmul`'s names, and spells out elements."""
    terms = checked(terms, function, ragged)
    try:
        library = maker_of(terms["a"]) if ragged is None else NUMPY
        other = maker_of(terms["b"]) if ragged is None else NUMPY
    except ArgumentTypeError:
        # `adopt` refuses it by name.
        return Spelling(terms, {})
    return library.spelled_out(terms) or other.spelled_out(terms) or Spelling(terms, {})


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
                "it needs a gradient, is being traced or is sharded, which only products follow: detach it, "
                "or call gs.matmul or its sibling in place of a plan; they too run what gs.tune chose"
            )
        adopted = library.adopt(array, stream)
        view = library.view(adopted)
        if view.structure is not None and not is_factor:
            raise ArgumentTypeError(f"it is {view.structure.kind}, which only a or b of a product may be")
        if view.quantization is not None and not is_factor:
            raise ArgumentTypeError("it is quantised, which only a or b of a product may be: dequantize it")
        if view.address % view.dtype.itemsize and 0 not in view.shape:
            raise ArgumentError(f"its address {view.address:#x} is not aligned to its {view.dtype} elements")
    except (ArgumentError, ArgumentTypeError) as error:
        raise type(error)(f"{name} cannot be used: {error}") from error.__cause__
    return Adopted(maker_of(array), adopted, view)


def to_view(array: object, name: str, stream: int | None = None, *, is_factor: bool = False) -> View:
    """The memory of a user's argument. Where that had to be copied, the view is read-only."""
    library, adopted, view = adopt(array, name, stream, is_factor=is_factor, by_hand=True)
    return view._replace(read_only=True) if library in (NUMPY, LISTS) and adopted is not array else view
