"""Turns quantised codes into 16-bit floats, two to an instruction.

A code first becomes its exact value, by bits dropped into a float's fields. Its product with the scale is
then rounded once, as `dequantize` rounds it.

| Instructions for two weights | bfloat16 | float16 |
|---|---|---|
| int4 | 2.75 | 2.75 |
| e2m1 | 4.75 | 4.75 |
| int8 | 4 | 3 |
| float8_e4m3fn; float8_e5m2 | 6; 4 | 6; 1 |
| and for a scale that the type holds; for any other | 1; 5 | 1; 5 |
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import gemmsmith.language as T
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.quantization import E2M1_VALUES, INT4_VALUES
from gemmsmith.kernels.gemm.spec import GroupScales
from gemmsmith.kernels.tensors import decoded

# Tables of `lop3`.
_AND_OR, _AND_XOR = 0xF0 & 0xCC | 0xAA, 0xF0 & 0xCC ^ 0xAA
_BOTH_HALVES = 0x10001
_SIGNS = 0x8000 * _BOTH_HALVES


class _Half(NamedTuple):
    """A 16-bit floating type."""

    pair: DType
    fraction_bits: int
    bias: int

    @property
    def magic(self) -> int:
        """A pair of the number whose last place is one, as bits. Its fraction holds an integer as it is."""
        return (self.bias + self.fraction_bits << self.fraction_bits) * _BOTH_HALVES


_HALVES = {dtypes.float16: _Half(dtypes.float16x2, 10, 15), dtypes.bfloat16: _Half(dtypes.bfloat16x2, 7, 127)}


class Decoder:
    """Decodes one kind of code, which is an 8-bit type or the 16 values of a nibble, into `dtype`.

    Each method gives one weight, but computes a pair. The compiler shares that with the neighbour along K.
    """

    def __init__(
        self, code: DType | tuple[float, ...], dtype: DType, scales: GroupScales | None, scales_sums: bool
    ) -> None:
        """With `scales_sums` the weights stay unscaled, and the first factor is the caller's to apply."""
        self._code, self._dtype, self._half, self._scales_sums = code, dtype, _HALVES[dtype], scales_sums
        self._scale: DType | None = scales.dtype if scales else None
        self._zero: DType | None = scales.zeros if scales else None
        self._is_table = isinstance(code, tuple) and code not in (INT4_VALUES, E2M1_VALUES)
        self._scale_types = self._types_of_scale()
        self.factor_types = self._scale_types + (self._half.pair,) * (self._zero is not None)

    def _types_of_scale(self) -> tuple[DType, ...]:
        scale, is_bfloat16, pair = self._scale, self._dtype is dtypes.bfloat16, self._half.pair
        if scale is None:
            return ()
        if self._is_table or self._scales_sums:
            return (dtypes.float32,)
        if scale in (self._dtype, dtypes.float8_e4m3fn) or (is_bfloat16 and scale is dtypes.float8_e8m0fnu):
            return (pair,)
        # The scale's last three bits times a 4-bit code are exact, so a multiply-add rounds only once.
        is_split = is_bfloat16 and scale is dtypes.float16 and isinstance(self._code, tuple)
        return (pair, pair) if is_split else (dtypes.float32,)

    def allocate(self, copies: int, own: T.Scalar) -> None:
        """Values with no pattern in their bits are looked up. Each team of threads fills its `own` table."""
        if not self._is_table:
            return
        assert isinstance(self._code, tuple)
        self._table, self._first = T.alloc_shared(copies * 16, T.float32), own * 16
        for code in T.Parallel(16):
            value: Any = 0.0
            for number, entry in enumerate(self._code):
                value = T.if_then_else(code == number, entry, value)
            self._table[self._first + code] = value
        # Left to the compiler, the barrier would come before each tile's reads.
        T.sync_threads()

    def factors(self, scale: T.Value, zero: T.Value | None = None) -> list[T.Value]:
        """A group's scale and zero point, as the `factor_types` that its weights are decoded with."""
        assert self._scale is not None
        pair, factors = self._half.pair, []
        if self._scale_types == (dtypes.float32,):
            factors.append(T.float32(decoded(scale, self._scale)))
        elif self._scale is dtypes.float8_e8m0fnu:
            # The byte is bfloat16's exponent, but 0 stands for 2**-127, and 255 for NaN.
            power = T.max(self._as_pair(T.uint32(scale) * (0x80 * _BOTH_HALVES)), 2.0**-127)
            factors.append(T.fma(power, 0, power))
        else:
            factors.append(T.cast(scale, pair))
            if len(self._scale_types) == 2:
                factors.append(T.cast(T.float32(scale) - T.extract(factors[0], 0), pair))
        if zero is not None and self._code == INT4_VALUES:
            factors.append(self._as_pair(T.uint32(zero) * _BOTH_HALVES + self._half.magic))
        elif zero is not None:
            factors.append(T.cast(zero, pair))
        return factors

    def from_nibbles(self, word: T.Value, nibble: T.Value, slot: T.Value, factors: Sequence[T.Value]) -> Any:
        """The weight whose code is that nibble of the word's half `slot`."""
        half = self._half
        if self._is_table:
            code = T.int32(word >> 4 * nibble + 16 * slot & 15)
            value = self._table[self._first + code]
            return value if self._scales_sums else value * factors[0]
        if self._code == INT4_VALUES:
            biased = T.lop3(word >> 4 * nibble, 15 * _BOTH_HALVES, half.magic | 8 * _BOTH_HALVES, _AND_XOR)
            # Subtracting and scaling in one multiply-add would round the offset.
            offset = factors[-1] if self._zero else (1 << half.fraction_bits) + 8
            return self._scaled(self._as_pair(biased) - offset, slot, factors)
        # e2m1 takes the exponent's lowest bits and the fraction's highest, where its subnormals stay so.
        top, low = word << 12 - 4 * nibble, half.fraction_bits - 1
        bits = T.lop3(top, _SIGNS, top >> 12 - low & (7 << low) * _BOTH_HALVES, _AND_OR)
        return self._scaled(self._as_pair(bits) * 2.0 ** (half.bias - 1), slot, factors)

    def from_bytes(self, word: T.Value, byte: T.Value, factors: Sequence[T.Value]) -> Any:
        """The weight whose code is that byte of the word."""
        assert isinstance(self._code, DType)
        upper = T.uint32(byte // 2)
        if self._code.is_integer:
            exact = self._from_integers(word, upper)
        elif self._code is dtypes.float8_e4m3fn:
            exact = self._from_e4m3(word, upper)
        else:
            # e5m2 is the upper byte of a float16.
            wide = T.reinterpret(T.prmt(word, 0, 0x1404 + upper * 0x2020), T.float16x2)
            exact = T.cast(wide, self._half.pair)
        return self._scaled(exact - factors[-1] if self._zero else exact, byte % 2, factors)

    def _from_integers(self, word: T.Value, upper: T.Value) -> T.Value:
        magic, is_signed = self._half.magic, self._code is dtypes.int8
        spread = T.prmt(word, magic, 0x5150 + upper * 0x0202)
        if self._dtype is dtypes.float16:
            return self._as_pair(spread ^ 0x80 * is_signed * _BOTH_HALVES) - (1024 + 128 * is_signed)
        # bfloat16's fraction holds seven bits. The eighth makes a second number 128 or 256.
        low = self._as_pair(spread & ~(0x80 * _BOTH_HALVES) % (1 << 32))
        top = self._as_pair(spread & ~(0x7F * _BOTH_HALVES) % (1 << 32))
        return low - top if is_signed else low + (top - 256)

    def _from_e4m3(self, word: T.Value, upper: T.Value) -> T.Value:
        half, shift = self._half, self._half.fraction_bits - 3
        signed = T.prmt(word, 0, 0x9180 + upper * 0x2222)
        bits = signed << shift & (0x8000 | 0x7F << shift) * _BOTH_HALVES
        value = self._as_pair(bits) * 2.0 ** (half.bias - 7)
        # NaN has become 480. Only that overflows here, and infinity times zero makes it NaN again.
        result: T.Value = T.fma(value * (1.09375 * 2.0 ** (half.bias - 8)), 0, value)
        return result

    def _scaled(self, exact: T.Value, slot: T.Value, factors: Sequence[T.Value]) -> Any:
        if self._scales_sums or not self._scale_types:
            return T.extract(exact, slot)
        if self._scale_types == (dtypes.float32,):
            return T.extract(exact, slot) * factors[0]
        if len(self._scale_types) == 2:
            return T.extract(T.fma(exact, factors[0], exact * factors[1]), slot)
        return T.extract(exact * factors[0], slot)

    def _as_pair(self, bits: T.Value) -> T.Value:
        return T.reinterpret(bits, self._half.pair)
