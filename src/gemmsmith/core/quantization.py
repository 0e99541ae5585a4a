"""Quantised matrices: their formats, and where the parts of one lie in its buffer.

A matrix is one buffer of bytes, the same on every device, with these sections:

- "codes": (rows, columns) of 8-bit codes in their own type, or (rows / 16, columns / 64, 128) words of 4-bit.
- "scales": (groups, rows / group_rows), in their own type.
- "zeros": the zero points, like the scales. They are uint8 for int4, and int8 for int8.
- "global_scale": nvfp4's one float32.
- "order" and "places": the matrix's column that each stored one is, and the inverse of that, as int32.

An element is `(value - zero) * (scale * global_scale)`, computed in float32. The value of a 4-bit code is its
entry in `Format.values`. Rows of a section start on multiples of 16 bytes, and the padding of codes is zero.

4-bit codes lie in the order of the MMA's A fragment, so that a lane's share of 16 rows and 64 columns is one
16-byte load. Element (n, k) is nibble `n % 16 // 8 + 2 * (k % 16 // 8) + 4 * (k % 2)` of the word
`[n // 16, k // 64, 16 * (n % 8) + 4 * (k % 8 // 2) + k % 64 // 16]`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.integers import ceildiv, round_up

# The rows and columns of 4-bit codes that lie together, and their 32-bit words.
UNIT_ROWS, UNIT_COLUMNS, UNIT_WORDS = 16, 64, 128
# The `group` of a matrix with one scale for each row.
WHOLE_ROW = 0
# The least group that kernels decode in registers: one step of the MMA.
MMA_GROUP = 16
# The side of a square block that shares a scale.
BLOCK = 128
# The types that can be quantised. Scales may have the first three.
FLOATING = (dtypes.float16, dtypes.bfloat16, dtypes.float32, dtypes.float64)
# Kernels count rows and columns in int32.
_LONGEST_SIDE = 2**31 - 2**16
# nvfp4's two scales are kept above these, so that their product is a normal float32.
LEAST_NVFP4_SCALE, LEAST_GLOBAL_SCALE = 2.0**-9, 2.0**-117
_ROW_ALIGNMENT, _SECTION_ALIGNMENT = 16, 128

# A code is the two's complement of q - 8, so that zero bits mean zero where there are no zero points.
INT4_VALUES = tuple(float(code ^ 8) for code in range(16))
E2M1_VALUES = tuple(sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
# The quantiles of a normal distribution, from QLoRA (Dettmers and others, 2023). Each is a float32.
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
    *(0.7229568362236023, 1.0),
)


class Format(NamedTuple):
    """What a format fixes about its codes and scales."""

    # Of 8-bit codes. 4-bit ones have `values` instead.
    code_type: DType | None
    values: tuple[float, ...]
    # The size to which a group's largest element is scaled.
    largest: float
    # Those that `gs.quantize` offers, as (rows, columns), with the default first.
    groups: tuple[tuple[int, int], ...]
    # None if scales may be of any floating type.
    scale_type: DType | None = None
    # The zero point of a matrix that stores none.
    zero: int = 0

    @property
    def bits(self) -> int:
        return 8 if self.code_type else 4


_BYTE_GROUPS = ((1, WHOLE_ROW), (1, 32), (1, 64), (1, 128), (BLOCK, BLOCK))
FORMATS: Mapping[str, Format] = {
    "int8": Format(dtypes.int8, (), 127, _BYTE_GROUPS),
    "float8_e4m3fn": Format(dtypes.float8_e4m3fn, (), 448, _BYTE_GROUPS),
    "float8_e5m2": Format(dtypes.float8_e5m2, (), 57344, _BYTE_GROUPS),
    "int4": Format(None, INT4_VALUES, 7, ((1, 128), (1, 32), (1, 64)), zero=8),
    "nf4": Format(None, NF4_VALUES, 1, ((1, 64),)),
    "mxfp4": Format(None, E2M1_VALUES, 6, ((1, 32),), dtypes.float8_e8m0fnu),
    "mxfp8": Format(dtypes.float8_e4m3fn, (), 448, ((1, 32),), dtypes.float8_e8m0fnu),
    "nvfp4": Format(None, E2M1_VALUES, 6, ((1, 16),), dtypes.float8_e4m3fn),
}


def format_named(name: Any) -> Format:
    if not (isinstance(name, str) and name in FORMATS):
        raise ArgumentError(f"format must be one of {', '.join(map(repr, FORMATS))}, not {name!r}")
    return FORMATS[name]


class Section(NamedTuple):
    """One array within a matrix's buffer. The offset counts bytes, and the strides elements."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType

    @property
    def end(self) -> int:
        return self.offset + self.shape[0] * self.strides[0] * self.dtype.itemsize


class Quantization(NamedTuple):
    """The encoding of a matrix as codes and scales. Its groups lie along the stored rows.

    An array or operand in this encoding is of uint8, with batch strides that count bytes and matrix strides
    of zero. Exported graphs store the fields in this order.
    """

    format: str
    rows: int
    columns: int
    # The columns that share a scale: a power of two, a multiple of 128, or WHOLE_ROW. The last may be short.
    group: int
    # The rows that share it: 1 or BLOCK.
    group_rows: int
    scale_type: DType
    # The type that was quantised.
    dtype: DType
    has_zeros: bool = False
    # Whether the columns are stored in another order, which puts each group together.
    has_order: bool = False
    # Whether the operand is the transpose of what is stored, as the weight of `x @ q.T` is.
    is_transposed: bool = False

    def transposed(self) -> Quantization:
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @property
    def groups(self) -> int:
        """In each row."""
        return ceildiv(self.columns, self.group) if self.group else 1

    @property
    def has_fine_groups(self) -> bool:
        return 0 < self.group < MMA_GROUP

    @property
    def sections(self) -> Mapping[str, Section]:
        # While PyTorch traces, the rows may be symbolic, and have no hash.
        return (_sections if type(self.rows) is int else _sections.__wrapped__)(self)

    @property
    def nbytes(self) -> int:
        return round_up([*self.sections.values()][-1].end, _SECTION_ALIGNMENT)

    def __str__(self) -> str:
        groups = (
            f"blocks of {self.group_rows}x{self.group}"
            if self.group_rows > 1
            else f"groups of {self.group}"
            if self.group
            else "rows"
        )
        notes = " with zero points" * self.has_zeros + ", reordered" * self.has_order
        return f"{self.format} in {groups}{notes}"


@functools.lru_cache(maxsize=1024)
def _sections(matrix: Quantization) -> dict[str, Section]:
    code_type, lines = matrix.kind.code_type, ceildiv(matrix.rows, matrix.group_rows)
    units = ceildiv(matrix.rows, UNIT_ROWS), ceildiv(matrix.columns, UNIT_COLUMNS), UNIT_WORDS
    arrays: dict[str, tuple[tuple[int, ...], DType]] = {
        "codes": ((matrix.rows, matrix.columns), code_type) if code_type else (units, dtypes.uint32),
        "scales": ((matrix.groups, lines), matrix.scale_type),
    }
    if matrix.has_zeros:
        arrays["zeros"] = (matrix.groups, lines), code_type or dtypes.uint8
    if matrix.format == "nvfp4":
        arrays["global_scale"] = (1,), dtypes.float32
    if matrix.has_order:
        arrays["order"] = arrays["places"] = (matrix.columns,), dtypes.int32
    sections, offset = {}, 0
    for name, (shape, dtype) in arrays.items():
        padded = (*shape[:-1], round_up(shape[-1], _ROW_ALIGNMENT // dtype.itemsize))
        strides = tuple(math.prod(padded[axis + 1 :]) for axis in range(len(shape)))
        sections[name] = Section(offset, shape, strides, dtype)
        offset = round_up(sections[name].end, _SECTION_ALIGNMENT)
    return sections


def chosen_encoding(
    shape: Sequence[int], dtype: DType, format: Any, group: Any, zero_point: Any
) -> Quantization:
    """What `gs.quantize` makes of such an array. `torch.compile` traces it."""
    kind = format_named(format)
    if dtype.name not in [each.name for each in FLOATING]:
        raise ArgumentTypeError(f"w must be float16, bfloat16, float32 or float64, not {dtype}")
    if len(shape) < 2 or shape[-2] > _LONGEST_SIDE or shape[-1] > _LONGEST_SIDE:
        raise ArgumentError(
            f"w must be (N, K) after any batch axes, with sides below 2^31, not {tuple(shape)}"
        )
    if zero_point not in (False, True):
        raise ArgumentTypeError(f"zero_point must be True or False, not {zero_point!r}")
    if zero_point and format != "int4":
        raise ArgumentError(f"only int4 has zero points, not {format}")
    sides = (
        kind.groups[0] if group is None else tuple(group) if isinstance(group, (tuple, list)) else (1, group)
    )
    if sides not in kind.groups or (group is not None and not sides[1]):
        names = [str((rows, columns) if rows > 1 else columns or None) for rows, columns in kind.groups]
        raise ArgumentError(f"group must be {' or '.join(names)} for {format}, not {group!r}")
    # Kernels decode integers fastest under scales of the activations' own type.
    is_narrow = format in ("int4", "int8") and sides[0] == 1 and sides[1] != WHOLE_ROW and dtype.itemsize == 2
    scale_type = kind.scale_type if kind.scale_type is not None else dtype if is_narrow else dtypes.float32
    sizes = shape[-2], shape[-1], int(sides[1]), int(sides[0])
    return Quantization(format, *sizes, scale_type, dtype, bool(zero_point), False, False)


def thresholds(values: Sequence[float]) -> list[tuple[float, bool]]:
    """The midpoints of ascending values, and whether each rounds up. A tie goes to the even code."""
    return [((low + high) / 2, code % 2 == 1) for code, (low, high) in enumerate(itertools.pairwise(values))]


def ceiling(matrix: Quantization) -> float:
    """The size that no rounded element may pass, lest it overflow the type that it had."""
    return 65504.0 if matrix.dtype is dtypes.float16 else 2.0**128 - 2.0**120


def greatest_exponent(matrix: Quantization) -> int:
    """The greatest e8m0 scale to choose, as its byte."""
    # The codes of precision="float8" are never multiplied out, so they need not clip to stay in range.
    is_scratch = matrix.format == "float8_e4m3fn"
    return 127 + math.floor(math.log2(ceiling(matrix) / matrix.kind.largest)) + is_scratch


def scale_range(matrix: Quantization) -> tuple[float, float]:
    """The least and the greatest scale to choose."""
    least = 2.0**-24 if matrix.scale_type is dtypes.float16 else 2.0**-126
    fraction, exponent = math.frexp(ceiling(matrix) / matrix.kind.largest)
    bits = {dtypes.float16: 11, dtypes.bfloat16: 8}.get(matrix.scale_type, 24)
    return least, math.ldexp(math.floor(fraction * 2**bits), exponent - bits)


def factor_types(a: DType | Quantization, b: DType | Quantization) -> tuple[DType, DType]:
    """The types that two factors count as. A quantised one takes the other's, if that is wide enough."""
    if isinstance(a, Quantization):
        return (a.dtype, a.dtype) if isinstance(b, Quantization) else (_beside(b, a), b)
    return a, _beside(a, b) if isinstance(b, Quantization) else b


def _beside(other: DType, matrix: Quantization) -> DType:
    return matrix.dtype if other.itemsize == 1 else other if other.is_float else dtypes.float32
