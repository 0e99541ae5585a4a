"""Buffers of the types that no register computes in: 4-bit numbers, and float8_e8m0fnu.

The compiler sees only their bytes. In memory two 4-bit elements share one, the first in its low half. In
registers each has its own.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from gemmsmith.core import dtypes
from gemmsmith.core.quantization import E2M1_VALUES, thresholds
from gemmsmith.ir import arith
from gemmsmith.language.tracing.buffers import Buffer, Element, SlicedAxis
from gemmsmith.language.tracing.source import error
from gemmsmith.language.tracing.tensors import in_bytes
from gemmsmith.language.tracing.values import Dtype, Scalar, Value, operand, selected


def decoded(bits: Value, dtype: Dtype) -> Value:
    """The number that a uint32 of one code stands for: an int8, a uint8 or a float32."""
    if dtype == "uint4":
        return bits.astype("uint8")
    if dtype == "int4":
        return ((bits ^ 8) - 8).astype("int8")
    if dtype == "float4_e2m1fn":
        # As the lowest bits of float16's exponent and the highest of its fraction.
        half = ((bits & 8) << 12 | (bits & 7) << 9).astype("uint16")
        return Value(arith.bitcast(half.expr, dtypes.float16)).astype("float32") * 2.0**14
    # The byte is float32's exponent, but 0 stands for the subnormal 2**-127, and 255 for NaN.
    single = bits << 23 | ((bits == 0) | (bits == 255)).astype("uint32") << 22
    return Value(arith.bitcast(single.expr, dtypes.float32))


def encoded(number: Scalar, dtype: Dtype) -> Value:
    """The 4-bit code of a value, as a uint8. It converts as to a wider type of its kind."""
    if dtype.bits != 4:
        raise error(f"nothing is rounded to {dtype}", "write its exponents through a T.view of uint8")
    given = operand(number)
    value = Value(arith.const(given, dtypes.float64) if isinstance(given, float) else arith.as_expr(given))
    if dtype != "float4_e2m1fn":
        whole, low = value.astype("int32"), -8 * (dtype == "int4")
        if value.expr.dtype.is_float:
            whole = Value(arith.minimum(arith.maximum(whole.expr, low), low + 15))
        return (whole & 15).astype("uint8")
    wide = value.astype("float64" if value.dtype == "float64" else "float32")
    # Counted from the top, so that NaN saturates too.
    below = (abs(wide) < edge if is_up else abs(wide) <= edge for edge, is_up in thresholds(E2M1_VALUES[:8]))
    sign = Value(arith.bitcast(value.astype("float32").expr, dtypes.uint32)) >> 28 & 8
    return (selected((wide == wide).expr, sign, 0) | 7 - sum(below)).astype("uint8")


class Codes:
    """A buffer of such a type, or a box inside one. Tile operations other than copies refuse it."""

    def __init__(self, octets: Buffer, dtype: Dtype, elements: Buffer | None = None) -> None:
        """`octets` is the whole buffer of bytes."""
        self.octets, self.dtype = octets, dtype
        self.is_packed = dtype.bits == 4 and octets.node.scope in ("global", "shared")
        self._each = 1 + self.is_packed
        if elements is None:
            *leading, last = octets.node.shape
            elements = Buffer(dataclasses.replace(octets.node, shape=(*leading, arith.mul(last, self._each))))
        # It only keeps track of indices, and reaches no statement.
        self.elements = elements

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.elements.shape

    def __repr__(self) -> str:
        return f"the {self.dtype} codes of `{self.octets.name}`, which T.copy can widen"

    def __iter__(self) -> Iterator[Any]:
        return iter(self.elements)

    def __getitem__(self, key: Any) -> Any:
        part = self.elements[key]
        return Code(self, part) if isinstance(part, Element) else Codes(self.octets, self.dtype, part)

    def __setitem__(self, key: Any, value: Scalar) -> None:
        if self.is_packed:
            raise error(
                f"one element of `{self.octets.name}` is assigned to, but it shares its byte with another",
                f"fill a fragment of {self.dtype} and T.copy that, or write bytes through a T.view",
            )
        self.box_of(self.elements)[key] = encoded(value, self.dtype)

    def read(self, element: Element) -> Value:
        """The value of one of `elements`."""
        *leading, last = element.indices
        bits = Element(self.octets.node, [*leading, last // self._each]).astype("uint32")
        return decoded(bits >> last % self._each * self.dtype.bits & (1 << self.dtype.bits) - 1, self.dtype)

    def box_of(self, box: Buffer) -> Buffer:
        """The bytes of a box of `elements`."""
        if not self.is_packed:
            return Buffer(self.octets.node, box.axes)
        *leading, last = box.axes
        last = SlicedAxis(in_bytes(last.origin, self.dtype), in_bytes(last.extent, self.dtype), last.kept)
        return Buffer(self.octets.node, [*leading, last])


class Code(Value):
    """One element: its value, and also the place that the origin of a tile needs."""

    def __init__(self, codes: Codes, element: Element) -> None:
        self.codes, self.element = codes, element
        super().__init__(codes.read(element).expr)


def taken_apart(side: Any) -> tuple[Codes | None, Any]:
    """One side of a copy: any codes, and the tile or origin that tells its indices."""
    if isinstance(side, Codes):
        return side, side.elements
    return (side.codes, side.element) if isinstance(side, Code) else (None, side)
