"""The instructions that multiply and add.

Each takes two vectors of words and adds the products within each word to that lane's sum. A word is as wide
as a sum, and holds one, two or four consecutive elements of K.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gemmsmith.backends.cpu.native import narrow
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.runtime.native.builder import FLOAT, INT8, INT16, INT32, Builder, Type, Value
from gemmsmith.runtime.native.compiler import Processor

# The smallest exponent field among no values, or among zeros alone.
NO_EXPONENT = 256
# From this sum of two exponent fields on, a product of bfloat16s is a multiple of 2**-126.
_SAFE_EXPONENTS = 2 * (127 + 7) - 126


@dataclass(frozen=True)
class Arithmetic:
    instruction: Literal["fma", "bf16", "vnni", "pairs"]
    accumulator: DType
    # For VNNI, which multiplies unsigned bytes by signed ones. `a` is read with the sign that `b` lacks.
    b_is_signed: bool = False
    # If that is not its own, its top bit is flipped, which adds 128 or -128. The sums then start from the
    # negated product of that with `b`.
    flips_a: bool = False

    @property
    def word(self) -> Type:
        return narrow.stored(self.accumulator)

    @property
    def element(self) -> Type:
        return {"fma": self.word, "vnni": INT8}.get(self.instruction, INT16)

    @property
    def depth(self) -> int:
        """The elements in a word."""
        return self.word.bits // self.element.bits

    @property
    def flushes(self) -> bool:
        """Whether it takes subnormal factors and sums for zero."""
        return self.instruction == "bf16"

    def __str__(self) -> str:
        names = {"bf16": "AVX-512 BF16", "vnni": "VNNI", "pairs": "int16 pairs"}
        return names.get(self.instruction, f"{self.accumulator} multiply-adds")

    def lanes(self, processor: Processor) -> int:
        return processor.vector_bytes // self.word.size

    def elements(self, value: Value, dtype: DType, *, is_a: bool) -> Value:
        """A stored vector as the instruction takes it."""
        if self.instruction in ("fma", "pairs"):
            return narrow.widened(value, dtype, self.element)
        return value ^ 0x80 if is_a and self.flips_a else value

    def flipped_zeros(self, code: Builder, lanes: int) -> Value:
        return code.constant(INT8.vector(4 * lanes), 0x80).viewed(self.word)

    def add_products(self, total: Value, a: Value, b: Value) -> Value:
        code, bits = total.code, 8 * total.type.size
        if self.instruction == "fma":
            return code.multiply_add(a, b, total)
        if self.instruction == "bf16":
            name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
            return code.intrinsic(name, total.type, total, b.viewed(INT32), a.viewed(INT32))
        if self.instruction == "vnni":
            factors = (a, b) if self.b_is_signed else (b, a)
            return code.intrinsic(f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, *factors)
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        products = code.intrinsic(f"llvm.x86.{name}", total.type, a.viewed(INT16), b.viewed(INT16))
        # LLVM would regroup the sums, and spill.
        return (total + products).pinned()


def add_widened_products(total: Value, a: Value, b: Value) -> Value:
    """The "bf16" instruction in float32 multiply-adds, which keep subnormals."""
    a, b = a.viewed(INT32), b.viewed(INT32)
    for x, y in ((a & -0x10000, b & -0x10000), (a << 16, b << 16)):
        total = total.code.multiply_add(x.viewed(FLOAT), y.viewed(FLOAT), total)
    return total


class ExponentWatch:
    """Finds the smallest exponent field among bfloat16s that are not zero."""

    def __init__(self, code: Builder, lanes: int) -> None:
        self._largest = code.variable(code.constant(INT16.vector(2 * lanes), 0))

    def see(self, value: Value) -> None:
        # Times -2, a small magnitude is a large unsigned number, and a zero stays zero.
        self._largest.set(value.code.overloaded("umax", self._largest.get(), value.viewed(INT16) * -2))

    def smallest(self) -> Value:
        seen = self._largest.get()
        code = seen.code
        largest = code.intrinsic(f"llvm.vector.reduce.umax.v{seen.type.lanes}i16", INT16, seen)
        return (code.index(NO_EXPONENT << 8) - largest.cast("zext", code.result.type)) >> 8


def may_underflow(a_exponent: Value, b_exponent: Value) -> Value:
    """Whether a factor or a partial sum could be subnormal, given each side's smallest exponent field."""
    return a_exponent.equals(0) | b_exponent.equals(0) | (a_exponent + b_exponent < _SAFE_EXPONENTS)


def fastest(a: DType, b: DType, accumulator: DType, processor: Processor) -> Arithmetic:
    features = processor.features
    if a is b is dtypes.bfloat16 and "avx512bf16" in features:
        return Arithmetic("bf16", accumulator)
    if accumulator.is_integer and features & {"avx512vnni", "avxvnni"}:
        return Arithmetic("vnni", accumulator, b.kind == "int", a is b)
    return plainest(accumulator, processor)


def plainest(accumulator: DType, processor: Processor) -> Arithmetic:
    """The fastest one that takes any values as they are."""
    has_pairs = {16: "sse2", 32: "avx2", 64: "avx512bw"}[processor.vector_bytes] in processor.features
    return Arithmetic("pairs" if accumulator.is_integer and has_pairs else "fma", accumulator)
