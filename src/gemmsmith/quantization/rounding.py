"""Chooses scales and rounds to codes, in float32. `kernels/quantized/` gives the same bits on a GPU."""

from __future__ import annotations

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.quantization import (
    E2M1_VALUES,
    LEAST_GLOBAL_SCALE,
    LEAST_NVFP4_SCALE,
    NF4_VALUES,
    Quantization,
    ceiling,
    greatest_exponent,
    scale_range,
    thresholds,
)
from gemmsmith.quantization.packing import Array, Parts

_SINGLE = np.float32


def largest_finite(elements: Array) -> Array:
    """The largest finite size in each matrix."""
    with np.errstate(all="ignore"):
        sizes = np.abs(elements.astype(_SINGLE))
    return np.asarray(sizes.max((-2, -1), initial=0, where=np.isfinite(sizes)))


def rounded(matrix: Quantization, elements: Array, largest: Array | None = None) -> Parts:
    """Some whole rows, or blocks, of the matrices. nvfp4 needs the `largest_finite` of all their rows."""
    *batch, rows, columns = elements.shape
    height, width = matrix.group_rows, matrix.group or max(columns, 1)
    padded = np.zeros((*batch, rows + -rows % height, matrix.groups * width), _SINGLE)
    with np.errstate(all="ignore"):
        padded[..., :rows, :columns] = elements
        groups = padded.reshape(*batch, padded.shape[-2] // height, height, matrix.groups, width)
        high, low = (pick(groups, (-3, -1), keepdims=True, initial=0) for pick in (np.max, np.min))
        is_finite = np.isfinite(high) & np.isfinite(low)
        if not is_finite.all():
            groups, high, low = (np.where(is_finite, x, _SINGLE(0)) for x in (groups, high, low))
        factor = None
        if largest is not None:
            factor = np.maximum(largest / _SINGLE(6 * 448), _SINGLE(LEAST_GLOBAL_SCALE))
        spread = _SINGLE(1) if factor is None else np.asarray(factor)[..., None, None, None, None]
        scales = _scales(matrix, high, low, spread)
        steps = scales.astype(_SINGLE) * spread
        zeros = np.rint(-low / steps).clip(0, 15) if matrix.has_zeros else None
        # Adding zero makes a negative zero positive.
        levels = groups / steps + _SINGLE(0)
        if matrix.has_zeros:
            most = np.floor(_SINGLE(ceiling(matrix)) / steps)
            levels = levels.clip(-most, most)
        codes = _codes(matrix, levels, zeros)
        scales[~is_finite] = np.nan
    return Parts(
        codes.reshape(padded.shape)[..., :rows, :columns],
        scales[..., 0, :, 0],
        None if zeros is None else zeros[..., 0, :, 0].astype(np.uint8),
        factor,
    )


def _scales(matrix: Quantization, high: Array, low: Array, factor: Array | np.float32) -> Array:
    stored, size = numpy_dtype(matrix.scale_type), np.maximum(high, -low)
    if matrix.scale_type is dtypes.float8_e8m0fnu:
        # mxfp4 follows the OCP Microscaling specification, which clips sizes from 6 to 8. mxfp8 rounds up.
        bits = np.abs(size).view(np.int32)
        exponents = (bits >> 23) - 2 if matrix.format == "mxfp4" else (bits + 0x1FFFFF >> 23) - 8
        return np.asarray(exponents.clip(0, greatest_exponent(matrix)).astype(np.uint8).view(stored))
    wanted = (
        high / _SINGLE(15) - low / _SINGLE(15) if matrix.has_zeros else size / _SINGLE(matrix.kind.largest)
    )
    if matrix.format == "nvfp4":
        return np.asarray((wanted / factor).clip(LEAST_NVFP4_SCALE, 448).astype(stored))
    if matrix.scale_type is dtypes.float16:
        # A subnormal scale is rounded up, or its largest element would be clipped.
        wanted = np.where(wanted < 2.0**-14, wanted + _SINGLE(2.0**-25), wanted)
    return np.asarray(wanted.clip(*scale_range(matrix)).astype(stored))


def _codes(matrix: Quantization, levels: Array, zeros: Array | None) -> Array:
    kind = matrix.kind
    if matrix.format == "int4":
        stored = (np.rint(levels) + (kind.zero if zeros is None else zeros)).clip(0, 15)
        return np.asarray(stored.astype(np.uint8) ^ 8)
    if kind.code_type is not None:
        within = (np.rint(levels) if kind.code_type.is_integer else levels).clip(-kind.largest, kind.largest)
        return np.asarray(within.astype(numpy_dtype(kind.code_type)).view(np.uint8))
    is_nf4 = matrix.format == "nf4"
    codes = np.zeros(levels.shape, np.uint8) if is_nf4 else (levels < 0).view(np.uint8) << 3
    sizes = levels if is_nf4 else np.abs(levels)
    for threshold, is_included in thresholds(NF4_VALUES if is_nf4 else E2M1_VALUES[:8]):
        codes += sizes >= _SINGLE(threshold) if is_included else sizes > _SINGLE(threshold)
    return codes
