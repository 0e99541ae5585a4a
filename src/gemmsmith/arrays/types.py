"""Element types as users and array libraries name them."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError

_FROM_ML_DTYPES = (dtypes.bfloat16, dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float8_e8m0fnu)


def as_dtype(name: Any) -> DType:
    """The type that a string, or an object of NumPy, PyTorch, CuPy, JAX or Warp, stands for."""
    if isinstance(name, DType):
        return name
    if isinstance(name, type) and name.__module__.startswith("warp"):
        text = name.__name__
    else:
        text = str(name).removeprefix("torch.")
    if text not in dtypes.BY_NAME and name is not None:
        try:
            text = np.dtype(name).name
        except (TypeError, ValueError, SyntaxError):
            raise ArgumentTypeError(f"{name!r} is not a supported element type") from None
    if text not in dtypes.BY_NAME:
        raise ArgumentTypeError(f"{text} is not a supported element type")
    return dtypes.named(text)


@functools.cache
def numpy_dtype(dtype: DType) -> np.dtype[Any]:
    if dtype in _FROM_ML_DTYPES:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, dtype.name))  # type: ignore[no-any-return]
    return np.dtype("float32" if dtype is dtypes.tfloat32 else dtype.name)
