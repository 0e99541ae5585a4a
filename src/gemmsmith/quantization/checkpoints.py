"""How other programs store quantised weights. Each function gives matrices of shape (N, K)."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping

import numpy as np

from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.quantization import FLOATING, NF4_VALUES
from gemmsmith.quantization.codes import Encoded, Named, encoded
from gemmsmith.quantization.packing import Array, nibbles

# The nibble that holds each of a word's eight columns.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)
# The bytes of a block of 32, and its format.
_GGUF = {"Q4_0": (18, "int4"), "Q8_0": (34, "int8")}
_NF4_TYPES = {dtype.name: dtype for dtype in FLOATING}
_NF4_STATE = "weight.quant_state.bitsandbytes__nf4"


def _fields(words: Named, bits: int, axis: int = -1) -> Array:
    """The unsigned fields that 32-bit words hold along an axis, from the lowest bit up, as uint8."""
    along = np.ascontiguousarray(np.moveaxis(words.of_type("int32", "uint32"), axis, -1))
    octets = along.astype(along.dtype.newbyteorder("<"), copy=False).view(np.uint8)
    if bits in (4, 8):
        fields = octets if bits == 8 else nibbles(octets)
    else:
        stream = np.unpackbits(octets, -1, count=octets.shape[-1] * 8 // bits * bits, bitorder="little")
        fields = np.packbits(
            stream.reshape(*stream.shape[:-1], stream.shape[-1] // bits, bits), -1, bitorder="little"
        )[..., 0]
    return np.moveaxis(fields, -1, axis)


def _by_rows(scales: Named, batch: tuple[int, ...], outputs: int) -> Named:
    """From (groups, N)."""
    groups = scales.of_rank("(groups, N)").array.shape[-2]
    scales.of_shape((*batch, groups, outputs), f"it is (groups, N), and qweight has N = {outputs}")
    return scales._replace(array=scales.array.mT)


def gptq(
    qweight: Named,
    qzeros: Named,
    scales: Named,
    g_idx: Named | None,
    bits: int,
    version: int,
    group: int | None,
) -> Encoded:
    if not isinstance(bits, int | np.integer) or bits not in (2, 3, 4, 8):
        raise ArgumentError(f"bits must be 2, 3, 4 or 8, not {bits!r}")
    if version not in (1, 2):
        raise ArgumentError(f'version must be 1, or 2 for a checkpoint_format of "gptq_v2", not {version!r}')
    *batch, words, outputs = qweight.of_rank(f"(K * {bits} / 32, N)").array.shape
    codes, scales = _fields(qweight, bits, -2).mT, _by_rows(scales, tuple(batch), outputs)
    shape = (*batch, scales.array.shape[-1], ceildiv(outputs * bits, 32))
    zeros = _fields(qzeros.of_shape(shape, f"it is (groups, N * {bits} / 32)"), bits)[..., :outputs].mT
    if version == 1:
        zeros = zeros + 1 & (1 << bits) - 1
    if g_idx is not None and g_idx.array.ndim and ceildiv(g_idx.array.shape[-1] * bits, 32) == words:
        # Only it can say that the last word is not full.
        codes = codes[..., : g_idx.array.shape[-1]]
    format = "int8" if bits == 8 else "int4"
    return encoded(
        format, qweight._replace(array=codes), scales, qzeros._replace(array=zeros), g_idx=g_idx, group=group
    )


def awq(qweight: Named, qzeros: Named, scales: Named, group: int | None) -> Encoded:
    *batch, _, words = qweight.of_rank("(K, N / 8)").array.shape
    scales = _by_rows(scales, tuple(batch), 8 * words)
    qzeros.of_shape((*batch, scales.array.shape[-1], words), "it is (groups, N / 8)")
    columns = (8 * np.arange(words)[:, None] + _AWQ_NIBBLES).ravel()
    codes, zeros = (each._replace(array=_fields(each, 4).take(columns, -1).mT) for each in (qweight, qzeros))
    return encoded("int4", codes, scales, zeros, group=group)


def mxfp4(blocks: Named, scales: Named) -> Encoded:
    *lines, groups, _ = blocks.of_rank("(N, K / 32, 16)").array.shape
    octets = blocks.of_shape((*lines, groups, 16), "it is (N, K / 32, 16)").of_type("uint8")
    scales.of_shape((*lines, groups), f"it has one byte for each 16 of {blocks.name}")
    return encoded("mxfp4", blocks._replace(array=nibbles(octets.reshape(*lines, 16 * groups))), scales)


def nvfp4(weight: Named, scales: Named, global_scale: Named) -> Encoded:
    *lines, octets = weight.of_rank("(N, K / 2)").of_type("uint8").shape
    scales.of_shape((*lines, ceildiv(octets, 8)), "it is (N, K / 16), before any swizzling")
    return encoded("nvfp4", weight._replace(array=nibbles(weight.array)), scales, global_scale=global_scale)


def gguf(data: Named, kind: str) -> Encoded:
    if kind not in _GGUF:
        raise ArgumentError(f"kind must be {' or '.join(map(repr, _GGUF))}, not {kind!r}")
    (size, format), (*lines, length) = _GGUF[kind], data.of_rank("(N, bytes of a row)").of_type("uint8").shape
    if length % size:
        raise ArgumentError(f"{data.name} has {length} bytes in a row, but {kind} has blocks of {size}")
    blocks = data.array.reshape(*lines, length // size, size)
    scales, body = np.array(blocks[..., :2], order="C").view("<f2")[..., 0], blocks[..., 2:]
    codes = (
        body.view(np.int8) if kind == "Q8_0" else np.concatenate([body & 15, body >> 4], -1).view(np.int8) - 8
    )
    codes = codes.reshape(*lines, length // size * 32)
    matrix, parts = encoded(format, data._replace(array=codes), data._replace(array=scales), group=32)
    return Encoded(matrix._replace(group=32), parts)


def _required(tensors: Mapping[str, Array], name: str) -> Named:
    if name not in tensors:
        raise ArgumentError(f"the layer has no {name!r}; its tensors are {sorted(tensors)}")
    return Named(name, tensors[name])


def _whole_groups(shape: tuple[int, ...], scales: Named) -> int | None:
    """Their size, if the scales fit that. In compressed-tensors only blocks may be cut short."""
    *lines, count = scales.array.shape or (0,)
    is_whole = tuple(lines) == shape[:-1] and shape[-2] > 1 and count > 1 and shape[-1] % count == 0
    return shape[-1] // count if is_whole else None


def compressed_tensors(tensors: Mapping[str, Array], group: int | None) -> Encoded:
    """The tensors' names and types tell the format."""
    scales = _required(tensors, "weight_scale")
    zeros, g_idx = (
        Named(x, tensors[x]) if x in tensors else None for x in ("weight_zero_point", "weight_g_idx")
    )
    if g_idx is not None and (g_idx.array == -1).all():
        # That is how it starts out.
        g_idx = None
    is_microscaled = scales.array.dtype.name in ("uint8", "float8_e8m0fnu")
    if "weight_packed" not in tensors:
        weight = _required(tensors, "weight")
        format = weight.of_type("int8", "float8_e4m3fn", "float8_e5m2").dtype.name
        if format != "int8" and zeros is not None and not zeros.array.astype(np.float32).any():
            zeros = None
        if scales.array.dtype == np.uint8:
            format = "mxfp8"
        elif group is None and g_idx is None:
            group = _whole_groups(weight.of_rank("(N, K)").array.shape, scales)
        return encoded(format, weight, scales, zeros, g_idx=g_idx, group=group)
    packed = _required(tensors, "weight_packed").of_rank("(N, words or bytes of a row)")
    if packed.of_type("int32", "uint8").dtype == np.uint8:
        if is_microscaled:
            return encoded("mxfp4", packed._replace(array=nibbles(packed.array)), scales)
        divisor = _required(tensors, "weight_global_scale")
        with np.errstate(all="ignore"):
            return nvfp4(packed, scales, divisor._replace(array=np.asarray(1 / divisor.of_type("float32"))))
    shape = _required(tensors, "weight_shape")
    *lines, columns = (
        shape.of_shape((packed.array.ndim,), "it is the weight's shape").within(0, 2**31, "").tolist()
    )
    words = packed.array.shape[-1]
    bits = next((bits for bits in (4, 8) if ceildiv(columns * bits, 32) == words), 4)
    packed.of_shape(
        (*lines, ceildiv(columns * bits, 32)), f"weight_shape has {columns} columns, of 4 or 8 bits"
    )
    points = np.array(1 << bits - 1)
    if zeros is not None and zeros.array.dtype == np.int32:
        packed_shape = (*lines[:-1], ceildiv(lines[-1] * bits, 32), *scales.array.shape[-1:])
        points = _fields(zeros.of_shape(packed_shape, "it is packed along N"), bits, -2)[..., : lines[-1], :]
    elif zeros is not None:
        points = points + zeros.of_type("int8")
    codes = packed._replace(array=_fields(packed, bits)[..., :columns])
    if group is None and g_idx is None:
        group = _whole_groups(codes.array.shape, scales)
    return encoded(f"int{bits}", codes, scales, Named("weight_zero_point", points), g_idx=g_idx, group=group)


def bitsandbytes(tensors: Mapping[str, Array]) -> Encoded:
    """Its blocks run through the flattened weight, and their scales may be quantised in turn."""
    text = _required(tensors, _NF4_STATE).of_type("uint8").tobytes()
    try:
        state = json.loads(text)
        (*lines, columns), block = map(int, state["shape"]), int(state["blocksize"])
        nested = (
            (int(state["nested_blocksize"]), float(state["nested_offset"]))
            if "nested_offset" in state
            else None
        )
    except (KeyError, OverflowError, TypeError, ValueError) as error:
        raise ArgumentError(f"{_NF4_STATE} must be JSON with a shape and a blocksize ({error!r})") from None
    if not np.array_equal(_required(tensors, "weight.quant_map").array, np.array(NF4_VALUES, np.float32)):
        raise ArgumentError("weight.quant_map is not the table of NF4")
    count, group = math.prod(lines) * columns, math.gcd(columns, block)
    if block < 1 or min(*lines, columns, 0) < 0:
        raise ArgumentError(f"{_NF4_STATE} has the shape {(*lines, columns)} and the blocksize {block}")
    # It may be stored as any type.
    octets = np.ascontiguousarray(_required(tensors, "weight").array).reshape(-1).view(np.uint8)
    Named("weight, as bytes,", octets).of_shape(
        (ceildiv(count, 2),), f"the layer's shape is {(*lines, columns)}"
    )
    absmax = _required(tensors, "weight.absmax").of_shape(
        (ceildiv(count, block),), f"blocks have {block} values"
    )
    scales = absmax.of_type("uint8" if nested else "float32")
    if nested is not None:
        table = _required(tensors, "weight.nested_quant_map").of_shape((256,), "it has a value for each byte")
        outer = _required(tensors, "weight.nested_absmax")
        outer.of_shape(
            (ceildiv(len(scales), max(nested[0], 1)),), f"it has one for each {nested[0]} of absmax"
        )
        factors = outer.of_type("float32")[np.arange(len(scales)) // max(nested[0], 1)]
        scales = table.of_type("float32")[scales] * factors + np.float32(nested[1])
    scales = scales[np.arange(0, count, group) // block].reshape(*lines, columns // group)
    codes = nibbles(octets << 4 | octets >> 4)[:count].reshape(*lines, columns)
    matrix, parts = encoded("nf4", Named("weight", codes), absmax._replace(array=scales), group=group)
    return Encoded(matrix._replace(dtype=_NF4_TYPES.get(str(state.get("dtype")), matrix.dtype)), parts)
