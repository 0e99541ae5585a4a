"""`gs.precision`, `gs.batch_invariant`, `gs.error_bound` and `gs.diagnose`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from gemmsmith.accuracy import bounds, diagnosis
from gemmsmith.accuracy.diagnosis import Diagnosis
from gemmsmith.accuracy.reference import Array
from gemmsmith.api.array import uploaded
from gemmsmith.arrays.registry import detached, to_view, understood
from gemmsmith.arrays.wrappers import computing_once
from gemmsmith.autodiff.jax.modes import telling_jax
from gemmsmith.call.adopt import Adopted, adopt_detached, check_batch_invariant
from gemmsmith.call.call import check_options, parse_call
from gemmsmith.call.describe import describe
from gemmsmith.call.shapes import factors
from gemmsmith.core import dtypes
from gemmsmith.core.blocks import block
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.precision import Mode, check_mode
from gemmsmith.core.promotion import resolve_types
from gemmsmith.core.quantization import factor_types
from gemmsmith.runtime.gpu import defaulting_to


def precision(mode: Mode) -> AbstractContextManager[None]:
    """Within the block, products that name no `precision` use this one, in the current thread or task."""
    return _defaulting_to("precision", check_mode(mode))


def batch_invariant(enabled: bool = True) -> AbstractContextManager[None]:
    """Within the block, products that name no `batch_invariant` use this, in the current thread or task."""
    return _defaulting_to("batch_invariant", check_batch_invariant(enabled))


@block
def _defaulting_to(option: str, value: object) -> Iterator[None]:
    if "torch" in sys.modules:
        # A checkpoint that encloses this block must not take its default.
        import gemmsmith.arrays.libraries.torch_checkpoints  # noqa: F401
    with defaulting_to(**{option: value}), telling_jax(option, value):
        yield


def error_bound(a: Any, b: Any, c: Any = None, *more: Any, **options: Any) -> Any:
    """Bounds `abs(matmul(a, b, c, ...) - exact)` for each element, whichever path serves the call.

    The bound is float64 (float32 in JAX without `jax_enable_x64`), of `a`'s library and on its device. It is
    infinite where the result may be infinite or NaN. It is computed on the host, so it waits for the GPU. An
    epilogue is left out.
    """
    if more or inspect.isfunction(a):
        raise ArgumentTypeError(
            "gs.error_bound takes the a, b and c of one gs.matmul: bound each product of a layer, a list or "
            "a contraction by itself"
        )
    check_options("error_bound", options)
    adopted = adopt_detached(parse_call("matmul", a, b, c, **options))
    description = describe(adopted.call, adopted.gpu)
    if description.problem is None:
        return _as_result(np.zeros(description.result.shape), adopted)
    with np.errstate(all="ignore"):
        bound = bounds.of_call(adopted.call, description.problem)
    return _as_result(bound, adopted)


@computing_once()
def diagnose(a: Any, b: Any, d: Any) -> Diagnosis:
    """Judges `d`, which any library may have computed, as the product of `a` and `b`.

    It forms the whole product on the host, with more bits than `d` has. The three may be on any devices.
    """
    a, b, d = understood({"a": a, "b": b, "d": d}).terms.values()
    left, right = (to_view(detached(x), name, is_factor=True) for name, x in (("a", a), ("b", b)))
    result = to_view(detached(d), "d")
    is_complex = left.dtype.is_complex or right.dtype.is_complex
    if result.dtype in (dtypes.bool_, dtypes.float8_e8m0fnu) or (is_complex and not result.dtype.is_complex):
        raise ArgumentTypeError(f"d is {result.dtype}, which cannot hold {left.dtype} times {right.dtype}")
    pair = factors(left, right)
    if result.shape != pair.result_shape:
        raise ArgumentError(f"d has shape {result.shape}, not {pair.result_shape}")
    kinds = factor_types(left.quantization or left.dtype, right.quantization or right.dtype)
    accumulator = resolve_types(*kinds, {}, None).accumulator
    with np.errstate(all="ignore"):
        return diagnosis.diagnose(pair, pair.as_matrices(result), accumulator)


def _rounded_up(values: Array) -> Array:
    with np.errstate(all="ignore"):
        nearest = values.astype(np.float32)
        return np.where(nearest < values, np.nextafter(nearest, np.float32(np.inf)), nearest)


def _as_result(values: Array, adopted: Adopted) -> Any:
    library, device = adopted.library, adopted.call.terms["a"].device
    held = values if library.can_hold(dtypes.float64) else _rounded_up(values)
    return uploaded(held, library, device, adopted.call.stream)
