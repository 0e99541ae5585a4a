"""Finds BLAS routines, with Fortran's calling convention: every argument is a pointer.

NumPy's own OpenBLAS comes first. SciPy bundles a second copy, whose threads would spin against NumPy's after
each call, and which takes 32-bit sizes. It serves where NumPy was built against another BLAS.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple


class Library(NamedTuple):
    name: str
    integer: type[ctypes.c_int32 | ctypes.c_int64]
    address_of: Callable[[str], int]

    @property
    def largest_size(self) -> int:
        return (1 << 8 * ctypes.sizeof(self.integer) - 1) - 1

    def routine(self, name: str, arguments: int) -> Callable[..., None]:
        """A call releases the GIL. Arguments beyond that many must be ctypes' pointers, which pass faster."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(self.address_of(name))


@functools.cache
def load() -> Library:
    return from_numpy() or from_scipy()


def from_numpy() -> Library | None:
    """The wheels' symbols carry a prefix and a suffix, which settle the width of their integers."""
    try:
        # Looking a symbol up in a library also searches those that it is linked to.
        linked = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        linked["scipy_dgemm_64_"]
    except (ImportError, OSError, AttributeError):
        return None

    def address_of(name: str) -> int:
        return ctypes.cast(linked[f"scipy_{name}_64_"], ctypes.c_void_p).value or 0

    return Library("NumPy's OpenBLAS", ctypes.c_int64, address_of)


def _capsule_name(capsule: object) -> bytes:
    name: bytes = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )(capsule)
    return name


def capsule_pointer(capsule: object) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, _capsule_name(capsule)))


def from_scipy() -> Library:
    capsules = importlib.import_module("scipy.linalg.cython_blas").__pyx_capi__
    # A capsule is named after its C signature.
    integer = ctypes.c_int32 if b" int *" in _capsule_name(capsules["dgemm"]) else ctypes.c_int64
    return Library("SciPy's BLAS", integer, lambda name: capsule_pointer(capsules[name]))
