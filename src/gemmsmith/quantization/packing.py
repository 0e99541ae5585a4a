"""Moves codes and scales into and out of the buffers of `core.quantization`, and gives their values."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.quantization import FORMATS, UNIT_COLUMNS, UNIT_ROWS, Quantization

Array = NDArray[Any]

_HALF = UNIT_ROWS // 2
# Each byte of a unit holds one column of the rows n and n + 8. These are the columns of 64 such bytes.
COLUMN_OF_BYTE = np.arange(UNIT_COLUMNS).reshape(4, 2, 4, 2).transpose(2, 0, 3, 1).ravel()
_BYTE_OF_COLUMN = np.argsort(COLUMN_OF_BYTE)


class Parts(NamedTuple):
    """A batch of quantised matrices as plain arrays, with the columns in their stored order."""

    # uint8, (..., rows, columns): the bits of each code.
    codes: Array
    # (..., rows / group_rows, groups), as the zero points are.
    scales: Array
    zeros: Array | None = None
    # float32, with only the batch's axes.
    global_scale: Array | None = None
    # (..., columns): the column of the matrix that each stored one is.
    order: Array | None = None


def section(matrix: Quantization, buffers: Array, name: str) -> Array:
    """A view of that section in each buffer of a batch."""
    found = matrix.sections[name]
    flat = buffers[..., found.offset : found.end].view(numpy_dtype(found.dtype))
    if len(found.shape) == 1:
        return flat
    rows = flat.reshape(*flat.shape[:-1], *found.shape[:-1], found.strides[-2])
    return rows[..., : found.shape[-1]]


def packed(matrix: Quantization, parts: Parts) -> Array:
    """New buffers."""
    buffers = np.zeros((*parts.codes.shape[:-2], matrix.nbytes), np.uint8)
    write(matrix, buffers, parts)
    return buffers


def write(matrix: Quantization, buffers: Array, parts: Parts, first_row: int = 0) -> None:
    """Stores rows in buffers of zeros. They start at a whole unit and block."""
    codes, (*batch, count, columns) = section(matrix, buffers, "codes").view(np.uint8), parts.codes.shape
    if matrix.kind.code_type:
        codes[..., first_row : first_row + count, :] = parts.codes
    else:
        strips, units = ceildiv(count, UNIT_ROWS), codes.shape[-2]
        padding = [(0, 0)] * len(batch) + [(0, -count % UNIT_ROWS), (0, -columns % UNIT_COLUMNS)]
        halves = np.pad(parts.codes, padding).reshape(*batch, strips, 2, _HALF, units, UNIT_COLUMNS)
        pairs = (halves[..., 0, :, :, :] | halves[..., 1, :, :, :] << 4).swapaxes(-3, -2)
        target = codes[..., first_row // UNIT_ROWS :, :, :][..., :strips, :, :]
        target[...] = pairs.take(COLUMN_OF_BYTE, -1).reshape(target.shape)
    if not parts.codes.size:
        return
    first = first_row // matrix.group_rows
    for name, values in (("scales", parts.scales), ("zeros", parts.zeros)):
        if values is not None:
            section(matrix, buffers, name)[..., first : first + values.shape[-2]] = values.mT
    if parts.global_scale is not None:
        section(matrix, buffers, "global_scale")[..., 0] = parts.global_scale
    if parts.order is not None:
        section(matrix, buffers, "order")[...] = parts.order
        section(matrix, buffers, "places")[...] = np.argsort(parts.order)


def unpacked(matrix: Quantization, buffers: Array) -> Parts:
    """The inverse of `packed`. Some of the parts are views."""
    found = {name: section(matrix, buffers, name) for name in matrix.sections}
    return Parts(
        _codes(matrix, buffers, range(matrix.rows), range(matrix.columns)),
        found["scales"].mT,
        found["zeros"].mT if matrix.has_zeros else None,
        found["global_scale"][..., 0] if "global_scale" in found else None,
        found.get("order"),
    )


def _codes(matrix: Quantization, buffers: Array, rows: range, columns: range) -> Array:
    """Both ranges start at a whole unit."""
    codes = section(matrix, buffers, "codes").view(np.uint8)
    if matrix.kind.code_type:
        return codes[..., rows.start : rows.stop, columns.start : columns.stop]
    chosen = codes[..., _covering(rows, UNIT_ROWS), _covering(columns, UNIT_COLUMNS), :]
    *batch, strips, units, _ = chosen.shape
    pairs = chosen.reshape(*batch, strips, units, _HALF, UNIT_COLUMNS).swapaxes(-3, -2)
    pairs = pairs.take(_BYTE_OF_COLUMN, -1)
    whole = np.stack([pairs & 15, pairs >> 4], -4).reshape(*batch, strips * UNIT_ROWS, units * UNIT_COLUMNS)
    return whole[..., : len(rows), : len(columns)]


def _gathered(matrix: Quantization, buffers: Array, rows: range, places: Array) -> Array:
    """The codes in those rows, which start at a whole unit, and in each matrix's stored columns `places`."""
    codes, places = section(matrix, buffers, "codes").view(np.uint8), places[..., None, :]
    if matrix.kind.code_type:
        return np.take_along_axis(codes[..., rows.start : rows.stop, :], places, -1)
    chosen = codes[..., _covering(rows, UNIT_ROWS), :, :]
    *batch, strips, _, size = chosen.shape
    first = places // UNIT_COLUMNS * size + _BYTE_OF_COLUMN[places % UNIT_COLUMNS]
    octets = (first + UNIT_COLUMNS * np.arange(_HALF)[:, None]).reshape(*batch, 1, -1)
    pairs = np.take_along_axis(chosen.reshape(*batch, strips, -1), octets, -1)
    return np.stack([pairs & 15, pairs >> 4], -2).reshape(*batch, strips * UNIT_ROWS, -1)[..., : len(rows), :]


def nibbles(octets: Array) -> Array:
    """Two for each byte along the last axis, the low one first."""
    pairs = octets.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)


def _covering(span: range, size: int) -> slice:
    return slice(span.start // size, ceildiv(span.stop, size))


@functools.cache
def code_values(format: str) -> Array:
    """The float32 value of each code."""
    kind = FORMATS[format]
    if kind.code_type is None:
        return np.array(kind.values, np.float32)
    with np.errstate(invalid="ignore"):
        return np.arange(256, dtype=np.uint8).view(numpy_dtype(kind.code_type)).astype(np.float32)


def values(
    matrix: Quantization,
    buffers: Array,
    rows: range | None = None,
    columns: range | None = None,
    table: Array | None = None,
) -> Array:
    """The float32 elements of those rows and columns, which start at a whole unit.

    A `table` replaces `code_values`.
    """
    rows = range(matrix.rows) if rows is None else rows
    columns = range(matrix.columns) if columns is None else columns
    table, lines = code_values(matrix.format) if table is None else table, np.arange(rows.start, rows.stop)
    lines //= matrix.group_rows
    if not (rows and columns and buffers.size):
        return np.empty((*buffers.shape[:-1], len(rows), len(columns)), table.dtype)
    if matrix.has_order:
        places = section(matrix, buffers, "places")[..., columns.start : columns.stop]
        result, length = table.take(_gathered(matrix, buffers, rows, places)), 1
    else:
        # Stretches of this length each lie in one group.
        length = math.gcd(matrix.group, columns.start) if matrix.group else len(columns)
        result = table.take(_codes(matrix, buffers, rows, columns))
        places = np.arange(columns.start, columns.stop, length)
    groups = (places // (matrix.group or matrix.columns))[..., None]
    matrices: tuple[Array, ...] = np.indices((*buffers.shape[:-1], 1, 1), sparse=True)[:-2]

    def of_stretches(name: str) -> Array:
        return np.asarray(section(matrix, buffers, name)[*matrices, groups, lines].mT, np.float32)

    def of_elements(each: Array) -> Array:
        return each if length == 1 or length >= len(columns) else each.repeat(length, -1)[..., : len(columns)]

    with np.errstate(all="ignore"):
        scales = of_stretches("scales")
        if "global_scale" in matrix.sections:
            scales = scales * section(matrix, buffers, "global_scale")[..., None]
        if matrix.has_zeros or matrix.kind.zero:
            result -= of_elements(of_stretches("zeros")) if matrix.has_zeros else matrix.kind.zero
        result *= of_elements(scales)
    return result
