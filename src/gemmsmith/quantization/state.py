"""The stored form of quantised matrices: arrays of NumPy's own types, which any container can hold.

Version 1 has these entries. Matrices are (N, K), whether or not the operand is their transpose.

- "version" and "transposed": one integer each.
- "format", "dtype" and "scale_type": names, as bytes of ASCII.
- "shape": (*batch, N, K).
- "group": its rows and its columns, of which 0 stands for a whole row.
- "codes": uint8 (*batch, N, K), or for 4 bits (*batch, N, K / 2) with the first code in the low nibble.
- "scales": uint8 (*batch, N / a group's rows, groups, a scale's bytes), little-endian.
- "zeros", "global_scale" and "order", where there are any: as in `packing.Parts`.
- "optional": whether there are "zeros", and an "order". Without it a lost entry would go unnoticed.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.quantization import BLOCK, FLOATING, Quantization, format_named
from gemmsmith.quantization.codes import Encoded, Named
from gemmsmith.quantization.packing import Array, Parts, nibbles

VERSION = 1
_OPTIONAL = ("zeros", "global_scale", "order")


def stored(matrix: Quantization, parts: Parts) -> dict[str, Array]:
    codes, scales = parts.codes, np.array(parts.scales, order="C")
    if matrix.kind.bits == 4:
        even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, matrix.columns % 2)])
        codes = even[..., ::2] | even[..., 1::2] << 4
    names = {"format": matrix.format, "dtype": matrix.dtype.name, "scale_type": matrix.scale_type.name}
    numbers = {
        "version": VERSION,
        "transposed": matrix.is_transposed,
        "shape": parts.codes.shape,
        "group": (matrix.group_rows, matrix.group),
        "optional": (matrix.has_zeros, matrix.has_order),
    }
    return {
        **{key: np.array(value, np.int64) for key, value in numbers.items()},
        **{key: np.array(list(name.encode()), np.uint8) for key, name in names.items()},
        "codes": np.array(codes, order="C"),
        "scales": scales[..., None].view(np.uint8),
        **{key: np.array(x, order="C") for key in _OPTIONAL if (x := getattr(parts, key)) is not None},
    }


def restored(state: Mapping[str, Array]) -> Encoded:
    """It checks every entry, since kernels trust an encoding."""

    def entry(key: str, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        if key not in state:
            raise ArgumentError(f"the state has no {key!r}, so it is not that of a gs.Quantized")
        named = Named(f"the state's {key!r}", state[key])
        return (named if shape is None else named.of_shape(shape, "the state is damaged")).of_type(dtype)

    def numbers(key: str, least: int, most: int, below: int = 2**31) -> list[int]:
        # JAX narrows integers.
        found = entry(key, "int32" if key in state and state[key].dtype == np.int32 else "int64").ravel()
        if not least <= found.size <= most or found.min() < 0 or int(found.max()) >= below:
            raise ArgumentError(f"the state's {key!r} is {found.tolist()}: the state is damaged")
        return list(found.tolist())

    def text(key: str) -> str:
        return entry(key, "uint8").tobytes().decode(errors="replace")

    def one_of(key: str, types: tuple[DType, ...]) -> DType:
        if (found := next((each for each in types if each.name == text(key)), None)) is None:
            raise ArgumentError(f"the state's {key!r} is {text(key)!r}, not one of {types}")
        return found

    if (version := numbers("version", 1, 1)[0]) != VERSION:
        raise ArgumentError(f"the state has version {version}, and this gemmsmith reads only {VERSION}")
    format, (*batch, rows, columns), (height, width) = (
        text("format"),
        numbers("shape", 2, 64),
        numbers("group", 2, 2),
    )
    kind = format_named(format)
    is_free = height == 1 and not kind.scale_type and (width % BLOCK == 0 or BLOCK % width == 0)
    if not (is_free or (height, width) in kind.groups):
        raise ArgumentError(f"the state's 'group' is {(height, width)}, which {format} does not have")
    has_zeros, has_order = map(bool, numbers("optional", 2, 2, below=2))
    for key, is_listed in (("zeros", has_zeros and format in ("int4", "int8")), ("order", has_order)):
        if (key in state) != is_listed:
            raise ArgumentError(
                f"the state's {key!r} is {'missing' if is_listed else 'stray'}: the state is damaged"
            )
    matrix = Quantization(
        *(format, rows, columns, width, height),
        one_of("scale_type", (kind.scale_type,) if kind.scale_type else FLOATING[:3]),
        one_of("dtype", FLOATING),
        has_zeros="zeros" in state,
        has_order="order" in state,
        is_transposed=bool(numbers("transposed", 1, 1, below=2)[0]),
    )
    codes = entry("codes", "uint8", (*batch, rows, ceildiv(columns * kind.bits, 8)))
    scaled = (*batch, ceildiv(rows, height), matrix.groups)
    scales = np.array(entry("scales", "uint8", (*scaled, matrix.scale_type.itemsize)), order="C")
    parts = Parts(
        codes if kind.code_type else nibbles(codes)[..., :columns],
        scales.view(numpy_dtype(matrix.scale_type))[..., 0],
        entry("zeros", matrix.sections["zeros"].dtype.name, scaled) if matrix.has_zeros else None,
        entry("global_scale", "float32", tuple(batch)) if format == "nvfp4" else None,
        entry("order", "int32", (*batch, columns)) if matrix.has_order else None,
    )
    if parts.order is not None and not (np.sort(parts.order) == np.arange(columns)).all():
        raise ArgumentError("the state's 'order' is not a permutation of the columns: the state is damaged")
    if parts.zeros is not None and format == "int4":
        Named("the state's 'zeros'", parts.zeros).within(0, 15, "the state is damaged")
    return Encoded(matrix, parts)
