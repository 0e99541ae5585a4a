"""Checks codes and scales that come from outside, and works out their encoding from their shapes."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gemmsmith.arrays.types import as_dtype, numpy_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.quantization import BLOCK, FLOATING, MMA_GROUP, WHOLE_ROW, Quantization, format_named
from gemmsmith.quantization.packing import Array, Parts

_log = logging.getLogger("gemmsmith")
# Where shapes fit more than one size of group, these are meant.
_USUAL_GROUPS = (128, 64, 32, 16)


class Named(NamedTuple):
    """An array, and what its user calls it."""

    name: str
    array: Array

    def of_type(self, *names: str) -> Array:
        if self.array.dtype.name not in names:
            raise ArgumentTypeError(f"{self.name} must be {' or '.join(names)}, not {self.array.dtype}")
        return self.array

    def of_shape(self, shape: Sequence[int], reason: str) -> Named:
        if self.array.shape != tuple(shape):
            raise ArgumentError(f"{self.name} has shape {self.array.shape}, not {tuple(shape)}: {reason}")
        return self

    def of_rank(self, axes: str) -> Named:
        """`axes` names the last ones, as in "(N, K)"."""
        if self.array.ndim <= axes.count(","):
            raise ArgumentError(f"{self.name} must be {axes} after any batch axes, not {self.array.shape}")
        return self

    def within(self, low: int, high: int, reason: str) -> Array:
        if self.array.dtype.name in ("int4", "uint4"):
            return Named(self.name, self.array.astype(np.int8)).within(low, high, reason)
        if self.array.dtype.kind not in "iu":
            raise ArgumentTypeError(f"{self.name} must hold integers, not {self.array.dtype}")
        if self.array.size and not low <= self.array.min() <= self.array.max() <= high:
            least, most = self.array.min(), self.array.max()
            raise ArgumentError(
                f"{self.name} runs from {least} to {most}, not within {low} to {high}: {reason}"
            )
        return self.array


class Encoded(NamedTuple):
    matrix: Quantization
    parts: Parts


def encoded(
    format: str,
    codes: Named,
    scales: Named,
    zeros: Named | None = None,
    global_scale: Named | None = None,
    g_idx: Named | None = None,
    group: int | None = None,
) -> Encoded:
    """`codes` are (..., N, K), `scales` and `zeros` (..., N or its blocks, groups), and `g_idx` (..., K)."""
    kind, (*batch, rows, columns) = format_named(format), codes.of_rank("(N, K)").array.shape
    if not (group is None or type(group) is int or isinstance(group, np.integer)):
        raise ArgumentTypeError(f"group must be an integer or None, not {group!r}")
    # That is how checkpoints' settings name a whole row.
    group = max(columns, 1) if group == -1 else group and int(group)
    if zeros is not None and format not in ("int4", "int8"):
        raise ArgumentError(f"{format} has no zero points, but there is {zeros.name}")
    if global_scale is not None and format != "nvfp4":
        raise ArgumentError(f"only nvfp4 has {global_scale.name}, and this is {format}")
    if scales.array.shape == (*batch, rows):
        scales = scales._replace(array=scales.array[..., None])
        if zeros is not None and zeros.array.shape == (*batch, rows):
            zeros = zeros._replace(array=zeros.array[..., None])
    values, dtype = _scale_values(format, scales)
    if values.size == 1 and rows:
        values = np.broadcast_to(values.reshape(()), (*batch, 1, 1))
    if (
        values.shape[:-2] != tuple(batch)
        or values.ndim < 2
        or values.shape[-2] not in (rows, ceildiv(rows, BLOCK), 1)
    ):
        raise ArgumentError(
            f"{scales.name} has shape {scales.array.shape}, but codes of shape {codes.array.shape} take "
            f"{(*batch, rows)} or, for blocks of {BLOCK} rows, {(*batch, ceildiv(rows, BLOCK))}, "
            "and then an axis of groups"
        )
    bits, points = _bits(format, codes, zeros)
    if zeros is not None and points is not None:
        if points.size != 1:
            zeros.of_shape(scales.array.shape, f"there is one for each of {scales.name}")
        points = np.broadcast_to(points.reshape(()) if points.size == 1 else points, values.shape)

    order = None
    if g_idx is not None:
        size, order = _sorted_by_group(g_idx, batch, columns, values.shape[-1])
        if group is not None and min(group, columns) != size:
            raise ArgumentError(f"{g_idx.name} has groups of {size}, not {group}")
        group = size
        bits = bits if order is None else np.take_along_axis(bits, order[..., None, :], -1)
    lines = values.shape[-2]
    is_blocks = kind.bits == 8 and not kind.scale_type and lines == ceildiv(rows, BLOCK) != rows
    is_blocks = is_blocks and values.shape[-1] == ceildiv(columns, BLOCK) and group in (None, BLOCK)
    group = BLOCK if is_blocks else _group(format, scales, columns, values.shape[-1], group)
    # Any other group is stored as the finer ones that the kernels have.
    finer = math.gcd(group, BLOCK) if group % BLOCK else group

    def stored(each: Array) -> Array:
        if lines != rows and not is_blocks:
            each = each.repeat(rows if lines == 1 else BLOCK, -2)[..., :rows, :]
        return each if finer == group else each.repeat(group // finer, -1)[..., : ceildiv(columns, finer)]

    values = stored(values.astype(np.float32) if is_blocks else values)
    matrix = Quantization(
        *(format, rows, columns, finer, BLOCK if is_blocks else 1, as_dtype(values.dtype), dtype),
        has_zeros=points is not None,
        has_order=order is not None,
    )
    factor = _global_scale(global_scale, batch) if format == "nvfp4" else None
    return Encoded(matrix, Parts(bits, values, None if points is None else stored(points), factor, order))


def _scale_values(format: str, scales: Named) -> tuple[Array, DType]:
    """As they are stored, with the type that the matrix then counts as."""
    if (fixed := format_named(format).scale_type) is not None:
        return scales.of_type(fixed.name, "uint8").view(numpy_dtype(fixed)), dtypes.bfloat16
    given = scales.of_type(*(each.name for each in (*FLOATING, dtypes.float8_e8m0fnu)))
    dtype = as_dtype(given.dtype)
    with np.errstate(all="ignore"):
        values = given if dtype.itemsize in (2, 4) else given.astype(np.float32)
    if dtype is dtypes.float64:
        sizes, limits = np.abs(given[np.isfinite(given) & (values != given)]), np.finfo(np.float32)
        if ((sizes < limits.tiny) | (sizes > limits.max)).any():
            raise ArgumentError(
                f"{scales.name} has values beyond the range of float32, in which scales are kept"
            )
    return values, dtype if dtype in FLOATING else dtypes.bfloat16


def _bits(format: str, codes: Named, zeros: Named | None) -> tuple[Array, Array | None]:
    """Those of the codes, and the zero points unless they are all the usual one."""
    kind = format_named(format)
    if format not in ("int4", "int8"):
        if kind.code_type is not None:
            return codes.of_type(kind.code_type.name, "uint8").view(np.uint8), None
        if codes.array.dtype.name == "float4_e2m1fn" and format != "nf4":
            return codes.array.view(np.uint8), None
        return codes.within(0, 15, f"a code of {format} is its four bits").astype(np.uint8), None
    half = 1 << kind.bits - 1
    if zeros is None:
        signed = codes.within(-half, half - 1, f"for codes from 0 to {2 * half - 1}, give zero points")
        return signed.astype(np.uint8) & 2 * half - 1, None
    given = (codes, zeros)
    is_signed = any(each.array.dtype.name.startswith("int") and (each.array < 0).any() for each in given)
    low = -half * is_signed
    reason = "codes and zero points are both signed or both unsigned"
    # Both move to the unsigned range, from which the top bit tells two's complement.
    unsigned, points = (
        x.within(low, low + 2 * half - 1, reason).astype(np.uint8) + np.uint8(-low) for x in given
    )
    if (points == half).all():
        return unsigned ^ half, None
    return unsigned ^ half, points if kind.bits == 4 else (points ^ half).view(np.int8)


def _group(format: str, scales: Named, columns: int, count: int, given: int | None) -> int:
    """The size of which `count` groups cover a row."""
    kind = format_named(format)
    usual = kind.groups[0][1]
    if kind.scale_type is not None or given is not None:
        sizes = [usual if kind.scale_type else given or 0]
        if given not in (None, *sizes) or sizes[0] < 1:
            wanted = usual if kind.scale_type else "positive, or -1 for a whole row"
            raise ArgumentError(f"a group of {format} is {wanted}, not {given}")
        if ceildiv(columns, sizes[0]) != count:
            raise ArgumentError(
                f"{scales.name} has {count} groups for each row, but {columns} columns in groups of "
                f"{sizes[0]} need {ceildiv(columns, sizes[0])}"
            )
        if count > 1 or kind.scale_type:
            return sizes[0]
    if count == 1 or count == columns == 0:
        return usual if columns <= usual or not count else WHOLE_ROW
    even = columns // count if count and not columns % count else None
    for size in _USUAL_GROUPS:
        if ceildiv(columns, size) == count:
            if even not in (None, size):
                _log.warning(
                    "%s has %d groups for each row of %d. They are read as groups of %d, the last short. "
                    "If they are all %d long, the values are wrong: pass group= to say which it is",
                    *(scales.name, count, columns, size, even),
                )
            return size
    others = {1 << power for power in range(8, 32)} | {even or 1}
    fitting = sorted(size for size in others if size % MMA_GROUP == 0 and ceildiv(columns, size) == count)
    if len(fitting) != 1:
        sizes_named = (
            f"either {fitting[0]} or {fitting[1]}" if fitting else f"no usual multiple of {MMA_GROUP}"
        )
        raise ArgumentError(
            f"{scales.name} has {count} groups for each row of {columns}, which makes a group "
            f"{sizes_named} long: check its shape, or give the group"
        )
    return fitting[0]


def _sorted_by_group(
    g_idx: Named, batch: Sequence[int], columns: int, count: int
) -> tuple[int, Array | None]:
    """The size of a group, and the order of columns that puts each together if that is not their own."""
    if g_idx.array.shape != (columns,):
        g_idx.of_shape((*batch, columns), "it names the group of each input")
    groups = np.broadcast_to(g_idx.within(0, count - 1, f"there are {count} groups"), (*batch, columns))
    order = np.argsort(groups, kind="stable").astype(np.int32)
    size = max(int(np.count_nonzero(groups.reshape(-1)[:columns] == 0)), 1)
    if not (np.take_along_axis(groups, order, -1) == np.arange(columns) // size).all():
        raise ArgumentError(f"{g_idx.name} must give every group but the last the same number of inputs")
    return size, None if (order == np.arange(columns)).all() else order


def _global_scale(given: Named | None, batch: Sequence[int]) -> Array:
    if given is None:
        return np.ones(batch, np.float32)
    values = given.of_type(*(each.name for each in FLOATING)).astype(np.float32)
    if values.size == 1:
        return np.broadcast_to(values.reshape(()), batch)
    if values.shape != (*batch, 1):
        given.of_shape(batch, "there is one for each matrix")
    return values.reshape(batch)
