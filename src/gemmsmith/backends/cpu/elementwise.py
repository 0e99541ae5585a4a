"""Converting and scaling whole arrays. An element's bits never depend on its place or its neighbours."""

from __future__ import annotations

import numpy as np

from gemmsmith.backends.cpu.memory import Array, Scalar
from gemmsmith.backends.cpu.native import narrow

# Below this many elements, NumPy is done before generated code has been called.
_WORTH_GENERATED_CODE = 2**14
_FLOAT8_LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0}


def convert(source: Array, target: Array, *, conjugate: bool = False) -> None:
    """Rounds once, to nearest even. An 8-bit target saturates, and a wider integer wraps."""
    if source.dtype != target.dtype:
        # An epilogue has left the imaginary parts zero.
        source = source.real if source.dtype.kind == "c" != target.dtype.kind else source
        if target.size >= _WORTH_GENERATED_CODE and narrow.try_convert(source, target):
            return
        if target.itemsize <= 2:
            source = _ready_to_cast(source, target)
    np.copyto(target, source, casting="unsafe")
    if conjugate:
        np.conjugate(target, out=target)


def _ready_to_cast(source: Array, target: Array) -> Array:
    if target.dtype.kind in "iu":
        return _saturated(source, target) if target.itemsize == 1 else source
    if target.dtype == np.float16:
        return source
    single = source if source.dtype == np.float32 else _rounded_to_odd(source.astype(np.float64, copy=False))
    if target.itemsize == 2:
        return single
    largest = _FLOAT8_LARGEST[target.dtype.name]
    return np.clip(single, -largest, largest)


def _saturated(source: Array, target: Array) -> Array:
    limits = np.iinfo(target.dtype)
    if source.dtype.kind in "iu":
        own = np.iinfo(source.dtype)
        return np.clip(source, max(limits.min, own.min), min(limits.max, own.max))
    rounded: Array = np.rint(source)
    rounded[np.isnan(rounded)] = 0
    return np.clip(rounded, limits.min, limits.max, out=rounded)


def _rounded_to_odd(wide: Array) -> Array:
    """To float32, such that rounding that to a narrower type equals rounding `wide` to it.

    ml_dtypes passes through float32, where 1 + 2**-8 + 2**-40 would become a tie and then round down.
    """
    single = wide.astype(np.float32)
    inexact, too_large = single != wide, np.abs(single) > np.abs(wide)
    bits = single.view(np.uint32)
    bits -= too_large
    bits |= inexact
    return single


def scale(array: Array, factor: Scalar) -> None:
    """In place. A factor of zero never reads the array."""
    if factor == 1:
        return
    if factor == 0:
        array.fill(0)
    elif array.dtype.kind in "iu":
        array *= np.array(int(factor) % 2**64, np.uint64).astype(array.dtype)
    elif array.dtype.kind == "f":
        array *= factor
    else:
        _scale_complex(array.real, array.imag, complex(factor))


def _scale_complex(real: Array, imaginary: Array, factor: complex) -> None:
    """By parts: NumPy's complex product is fused in some of its loops and not in others."""
    crossed = (imaginary * factor.imag, real * factor.imag) if factor.imag else None
    real *= factor.real
    imaginary *= factor.real
    if crossed:
        real -= crossed[0]
        imaginary += crossed[1]


def combine(product: Array, out: Array, alpha: Scalar, beta: Scalar) -> None:
    """`out = alpha * product + beta * out` in the type of `out`. It may overwrite `product`."""
    if beta == 0:
        np.copyto(out, product, casting="unsafe")
        scale(out, alpha)
        return
    product = product.astype(out.dtype, copy=False)
    scale(product, alpha)
    scale(out, beta)
    out += product
