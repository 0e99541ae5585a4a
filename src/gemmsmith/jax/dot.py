"""`dot_general`, with the arguments and the result of `jax.lax.dot_general`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from gemmsmith.api.products import matmul
from gemmsmith.arrays.types import as_dtype
from gemmsmith.autodiff.jax import sharding
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.precision import MODES
from gemmsmith.core.promotion import promote, resolve_types

_Axes = tuple[int, ...]

# JAX's default rounds float32 to TF32 on a GPU. Ours is that of `gs.precision`.
_PRECISIONS = {lax.Precision.DEFAULT: None, lax.Precision.HIGH: "tf32", lax.Precision.HIGHEST: "full"}
# Each gets a mode that is at least as accurate.
_ALGORITHMS = {
    "DEFAULT": None,
    "F32_F32_F32": "full",
    "BF16_BF16_F32_X9": "full",
    "BF16_BF16_F32_X6": "full",
    "TF32_TF32_F32_X3": "tf32x3",
    "BF16_BF16_F32_X3": "tf32x3",
    "TF32_TF32_F32": "tf32",
    "F16_F16_F32": "tf32",
    "BF16_BF16_F32": "bf16",
}


def dot_general(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    precision: Any = None,
    preferred_element_type: Any = None,
    *,
    out_sharding: Any = None,
    batch_invariant: bool | None = None,
    impl: str | None = None,
) -> Any:
    """`jax.lax.dot_general` as one `gs.matmul`. Flax's layers take it as their `dot_general`.

    `precision` is one of our modes or one of JAX's. With None, that of `gs.precision` applies.
    """
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    options = {"precision": _mode(precision), "batch_invariant": batch_invariant, "impl": impl}
    (summed, batch), theirs = dimension_numbers, {"preferred_element_type": preferred_element_type}
    axes = tuple(tuple(map(int, each)) for each in (*summed, *batch))
    theirs |= {} if out_sharding is None else {"out_sharding": out_sharding}
    # JAX checks the arguments, and says what the result is.
    reference = functools.partial(lax.dot_general, dimension_numbers=(axes[:2], axes[2:]), **theirs)
    (result,) = jax.make_jaxpr(reference)(lhs, rhs).out_avals
    if sharding.explicit_mesh([lhs, rhs]) is None and not any(result.sharding.spec):
        return _contracted(lhs, rhs, axes, result.dtype, options)
    return _sharded(lhs, rhs, axes, result.dtype, tuple(options.items()), result.sharding)


def _mode(precision: Any) -> Any:
    if precision is None or precision in MODES:
        return precision
    if isinstance(precision, tuple | list) and len(precision) == 2:
        modes = [_mode(each) for each in precision]
        return min(modes, key=lambda mode: MODES.index(mode) if mode else 0.5)
    name = precision.name if isinstance(precision, lax.DotAlgorithmPreset) else precision
    if isinstance(name, str) and name in _ALGORITHMS:
        return _ALGORITHMS[name]
    try:
        return _PRECISIONS[lax.Precision(precision)]
    except (ValueError, TypeError):
        raise ArgumentError(
            f"precision must be a jax.lax.Precision, one of {', '.join(map(repr, MODES))}, or an algorithm "
            f"among {', '.join(_ALGORITHMS)}, not {precision!r}"
        ) from None


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _sharded(lhs: Any, rhs: Any, axes: Sequence[_Axes], dtype: Any, options: Any, wanted: Any) -> Any:
    return sharding.left_to_xla(
        lambda a, b: _contracted(a, b, axes, dtype, dict(options)), [lhs, rhs], wanted
    )


def _contracted(lhs: Any, rhs: Any, axes: Sequence[_Axes], dtype: Any, options: dict[str, Any]) -> Any:
    # Summing in the order of the left one's memory spares it a copy.
    pairs, (left_batch, right_batch) = sorted(zip(*axes[:2], strict=True)), axes[2:]
    left_sum, right_sum = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    rows = [axis for axis in range(lhs.ndim) if axis not in (*left_batch, *left_sum)]
    columns = [axis for axis in range(rhs.ndim) if axis not in (*right_batch, *right_sum)]
    shape = [lhs.shape[axis] for axis in (*left_batch, *rows)] + [rhs.shape[axis] for axis in columns]
    # The product merges such axes itself, and does it within each device's part of them.
    outer = rows[:-1] if not left_batch and lhs.ndim - 1 in left_sum else []
    a = _matrices(lhs, [*left_batch, *outer], rows[len(outer) :], left_sum)
    b = _matrices(rhs, right_batch, right_sum, columns)

    wanted = as_dtype(dtype)
    sums = resolve_types(as_dtype(a.dtype), as_dtype(b.dtype), {}, None).accumulator
    if sums.is_integer != wanted.is_integer and not (sums.is_integer and a.itemsize == b.itemsize == 1):
        is_widened = not wanted.is_integer
    else:
        is_widened = sums.is_integer == wanted.is_integer and promote(sums, wanted) is not sums
    if is_widened:
        a, b = (x.astype(dtype if wanted.itemsize >= 4 else jnp.float32) for x in (a, b))
    # An integer result wraps, and one of float8 overflows, as JAX's conversions have it.
    is_direct = not wanted.is_integer and wanted.itemsize > 1
    out_dtype = dtype if is_direct else None if sums.is_integer or sums.itemsize > 4 else jnp.float32
    return matmul(a, b, out_dtype=out_dtype, **options).astype(dtype).reshape(shape)


def _matrices(x: Any, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int]) -> Any:
    """With each group of axes merged. The last axis stays last in memory, so mostly nothing moves."""
    is_transposed = x.ndim - 1 in rows
    groups = (columns, rows) if is_transposed else (rows, columns)
    shape = [x.shape[axis] for axis in batch] + [math.prod(x.shape[axis] for axis in each) for each in groups]
    merged = jnp.transpose(x, [*batch, *groups[0], *groups[1]]).reshape(shape)
    return merged.mT if is_transposed else merged
