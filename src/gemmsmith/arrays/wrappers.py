"""Containers that only offer `__array__`, such as those of pandas, xarray and Dask. None is imported."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

# By the identity of each lazy array: that array, which keeps the identity its own, and its values.
_computed: ContextVar[dict[int, tuple[Any, Any]] | None] = ContextVar("gemmsmith.computed", default=None)
_least_unread_rank: ContextVar[int | None] = ContextVar("gemmsmith.unread", default=None)


def _find_packages(kind: type) -> frozenset[str]:
    """Those that define the class and its bases."""
    return frozenset(base.__module__.partition(".")[0] for base in kind.__mro__)


packages_of: Callable[[type], frozenset[str]] = functools.lru_cache(maxsize=256)(_find_packages)


def contents(array: Any) -> Any:
    """What an array of xarray holds. Its `data` would load that from a file."""
    is_wrapper = "xarray" in packages_of(type(array)) and hasattr(type(array), "dtype")
    return getattr(getattr(array, "variable", array), "_data", array) if is_wrapper else array


def is_lazy(array: Any) -> bool:
    return hasattr(type(array), "__dask_graph__") and array.__dask_graph__() is not None


def is_dask_array(array: Any) -> bool:
    """Whether it is one of Dask's own, with chunks of known sizes."""
    is_array = "dask" in packages_of(type(array)) and hasattr(type(array), "numblocks")
    return is_array and all(size == size for size in array.shape)


def suits_dask(value: Any) -> bool:
    """Whether it is a number, a plain array of NumPy, or one of Dask whose chunks are plain."""
    if is_dask_array(value):
        return type(value._meta).__name__ == "ndarray" or isinstance(value._meta, np.generic)
    return isinstance(value, numbers.Number | np.generic) or type(value) in (np.ndarray, np.memmap)


def computed(array: Any) -> Any:
    """A lazy array's values, in the class of its chunks: `np.asarray` would drop their masks."""
    if not is_lazy(array):
        return array
    known = _computed.get()
    if known is None:
        return array.compute()
    if id(array) not in known:
        known[id(array)] = array, array.compute()
    return known[id(array)][1]


@contextmanager
def computing_once() -> Iterator[None]:
    """Within the block, a lazy array that is passed several times is computed once."""
    known = _computed.get()
    token = _computed.set({} if known is None else known)
    try:
        yield
    finally:
        _computed.reset(token)


@contextmanager
def leaving_unread(*, scalars: bool) -> Iterator[None]:
    """For a block that needs only shapes and types. Lazy arrays, and those in files, have no values in it."""
    token = _least_unread_rank.set(0 if scalars else 1)
    try:
        yield
    finally:
        _least_unread_rank.reset(token)


def unread_outline(array: Any) -> tuple[tuple[int, ...], np.dtype[Any]] | None:
    """The shape and type of an array that this block must not read, if it can tell them unread."""
    least, inner = _least_unread_rank.get(), contents(array)
    if least is None or isinstance(inner, np.ndarray | np.generic | list | tuple):
        return None
    shape, dtype = getattr(array, "shape", None), getattr(array, "dtype", None)
    # Dask gives NaN for a size that depends on the values.
    is_known = isinstance(shape, tuple) and all(isinstance(size, int | np.integer) for size in shape)
    if shape is None or not is_known or len(shape) < least or not isinstance(dtype, np.dtype):
        return None
    return tuple(map(int, shape)), dtype


def chunk_of(array: Any) -> Any:
    """The array inside any wrapper, or for a lazy one an empty array like its chunks."""
    inner = contents(array)
    return getattr(inner, "_meta", inner) if "dask" in packages_of(type(inner)) else inner
