"""Quantised operands whose values are known without the library: random codes, by each format's formula."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from support.products import dtype_of

E2M1 = np.arange(16, dtype=np.uint8).view(dtype_of("float4_e2m1fn")).astype(np.float32)
NF4 = np.float32(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941),
        *(0.7229568362236023, 1.0),
    ]
)


class Kind(NamedTuple):
    """A format with its options for `gs.quantize`."""

    format: str
    group: Any
    zero_point: bool = False

    def __str__(self) -> str:
        return f"{self.format}-{str(self.group).replace(' ', '')}" + "-zeros" * self.zero_point

    def of(self, w: Any) -> gs.Quantized:
        return gs.quantize(w, self.format, group=self.group, zero_point=self.zero_point)

    def spread(self, scales: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """One for each element."""
        height, width = self.group if isinstance(self.group, tuple) else (1, self.group or shape[-1])
        return scales.repeat(height, -2).repeat(width, -1)[..., : shape[-2], : shape[-1]]

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        height, width = self.group if isinstance(self.group, tuple) else (1, self.group or shape[-1] or 1)
        return (*shape[:-2], -(-shape[-2] // height), -(-shape[-1] // width))


# One of each way to decode.
DISTINCT = (
    Kind("int8", None),
    Kind("float8_e4m3fn", (128, 128)),
    Kind("float8_e5m2", 32),
    Kind("int4", 128),
    Kind("int4", 32, True),
    Kind("nf4", 64),
    Kind("mxfp4", 32),
    Kind("mxfp8", 32),
    Kind("nvfp4", 16),
)
EVERY = (
    *DISTINCT,
    *(Kind("int8", group) for group in (32, 64, 128, (128, 128))),
    *(Kind("float8_e4m3fn", group) for group in (None, 128)),
    Kind("float8_e5m2", None),
    Kind("int4", 64),
)


def exact(
    rng: np.random.Generator,
    shape: tuple[int, ...],
    kind: Kind,
    scale_type: str = "bfloat16",
    *,
    nf4_codes: Any = 16,
    counts_as: str | None = None,
):
    """An operand and its float32 values. But for nf4's, they are small multiples of 1/8."""
    format, scaled, options = kind.format, kind.scales_shape(shape), {}
    scales = np.exp2(rng.integers(-2, 1, scaled)).astype(np.float32)
    stored = {"mxfp4": "float8_e8m0fnu", "mxfp8": "float8_e8m0fnu", "nvfp4": "float8_e4m3fn"}.get(
        format, scale_type
    )
    if format in ("nf4", "mxfp4", "nvfp4"):
        codes = rng.choice(nf4_codes if format == "nf4" else 16, shape).astype(np.uint8)
        levels = (NF4 if format == "nf4" else E2M1)[codes]
    else:
        levels = rng.integers(-8, 8, shape)
        codes = levels.astype(dtype_of({"int4": "int8", "mxfp8": "float8_e4m3fn"}.get(format, format)))
    if kind.zero_point:
        options["zeros"] = rng.integers(-8, 8, scaled, np.int8)
        levels = levels - kind.spread(options["zeros"], shape)
    factor = np.ones((*shape[:-2], 1, 1), np.float32)
    if format == "nvfp4":
        factor = np.exp2(rng.integers(2, size=factor.shape)).astype(np.float32)
        options["global_scale"] = factor[..., 0, 0]
    if isinstance(kind.group, int):
        options["group"] = kind.group
    operand = gs.Quantized.from_codes(codes, scales.astype(dtype_of(stored)), format, **options)
    if counts_as is not None:
        operand = gs.Quantized.from_state_dict(
            operand.state_dict() | {"dtype": np.frombuffer(counts_as.encode(), np.uint8)}
        )
    return operand, levels.astype(np.float32) * kind.spread(scales, shape) * factor


def packed_words(fields: np.ndarray, bits: int) -> np.ndarray:
    """Each row's fields as a stream of bits in int32 words, the lowest first."""
    count = -(-fields.shape[-1] * bits // 32)
    streams = [sum(int(x) << bits * place for place, x in enumerate(row)) for row in fields]
    return np.array([np.frombuffer(x.to_bytes(4 * count, "little"), "<i4") for x in streams])


def reordered(rng: np.random.Generator, shape: tuple[int, int], group: int = 32):
    """A GPTQ weight whose inputs were sorted by activation, and its values."""
    groups = -(-shape[1] // group)
    codes, zeros = rng.integers(16, size=shape), rng.integers(16, size=(groups, shape[0]))
    scales = np.exp2(rng.integers(-2, 1, zeros.shape)).astype(np.float16)
    g_idx = rng.permutation(np.arange(shape[1], dtype=np.int32) // group)
    operand = gs.Quantized.from_gptq(
        packed_words(codes, 4).T, packed_words(zeros, 4), scales, g_idx, version=2
    )
    return operand, ((codes - zeros[g_idx].T) * scales[g_idx].T).astype(np.float32)
