"""Ozaki scheme II (Ozaki, Uchino and Imamura, 2025): its moduli, and what its kernels are compiled for.

Each row of `a` and column of `b`, a *line*, is rounded to integers times its own power of two, its *quantum*.
The integers' product is below half of the moduli's, so its residues determine it. Each residue takes one int8
product, of two *planes*.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from gemmsmith.core.dtypes import DType
from gemmsmith.kernels.gemm.spec import GemmSpec, Store
from gemmsmith.kernels.spec import TensorSpec

# The side of the squares of the result that the guard passes or rejects whole.
SQUARE = 256
# A square's verdict. One that is in doubt goes to the guard's next round.
PASSED, IN_DOUBT, REJECTED = VERDICTS = range(3)
# The longest K of one product of residues, whose sums then stay below 2**30.
LONGEST_PRODUCT = 1 << 16
# The longest K over which int32 holds a sum of products of magnitudes.
LONGEST_GUARD = 1 << 17
# The bytes of a plane that a thread moves at a time.
WORD = 4
# The bits in each part of a weight. Sums of their products with residues are exact in float64.
LIMB_BITS = 40


@dataclass(frozen=True)
class Moduli:
    """Pairwise coprime numbers up to 256.

    Those for complex numbers each have a square root s of -1. Then re + s im and re - s im each multiply as
    the complex numbers do, so a modulus takes two planes, not three products.
    """

    values: tuple[int, ...]
    parts: int = 1

    @property
    def planes(self) -> int:
        return self.parts * len(self.values)

    @cached_property
    def product(self) -> int:
        return math.prod(self.values)

    @property
    def largest_norm(self) -> float:
        """That of a line's integers. The margin covers their rounding, and that of the norm."""
        return math.sqrt(self.product / 2) * (1 - 2.0**-10)

    def units(self, modulus: int) -> tuple[int, ...]:
        """What 1, and any i, are modulo it."""
        roots = (x for x in range(modulus) if (x * x + 1) % modulus == 0)
        return (1,) if self.parts == 1 else (1, next(roots))

    def weights(self, part: int) -> list[int]:
        """Those of the Chinese remainder theorem. Complex parts come from two planes' sum and difference."""
        others = ((p, self.product // p) for p in self.values)
        return [
            centred(q * pow(q * self.parts * self.units(p)[part], -1, p), self.product) for p, q in others
        ]

    @cached_property
    def weight_limbs(self) -> dict[str, float]:
        """By part, modulus and place, under the names of the parameters that take them."""
        weights = (weight for part in range(self.parts) for weight in self.weights(part))
        return {
            f"weight{n}_{place}": x for n, each in enumerate(weights) for place, x in enumerate(limbs(each))
        }


# Each product has about 118 bits, which leaves an integer 58 beside its line's norm.
REAL = Moduli((256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197))
COMPLEX = Moduli((241, 233, 229, 221, 205, 197, 193, 181, 173, 157, 149, 137, 113, 109, 101, 97), 2)


def moduli_for(dtype: DType) -> Moduli:
    return COMPLEX if dtype.is_complex else REAL


def centred(number: int, modulus: int) -> int:
    """The residue that is nearest to zero."""
    return (number + modulus // 2) % modulus - modulus // 2


def limbs(number: int) -> tuple[float, float, float]:
    """Three numbers of `LIMB_BITS` bits that add up to it, the largest first."""
    low = centred(number, 1 << LIMB_BITS)
    middle = centred(number - low, 1 << 2 * LIMB_BITS)
    return float(number - middle - low), float(middle), float(low)


@dataclass(frozen=True)
class LinesSpec:
    """An operand as (batch, lines, K)."""

    tensor: TensorSpec
    k_major: bool
    # What the size of the contiguous axis is known to be a multiple of.
    multiple: int = 1


@dataclass(frozen=True)
class StoreResidues(Store):
    """Reduces each sum by the modulus of its plane, which is the last batch axis. It mirrors nothing."""

    moduli: Moduli = REAL


@dataclass(frozen=True)
class StoreVerdicts(Store):
    """Stores no sums. It marks each square in which one is too small to certify its element."""

    def chunks(self, gemm: GemmSpec) -> list[tuple[int, int]]:
        width = min(gemm.tiling.block_n, 64)
        return [(start, width) for start in range(0, gemm.tiling.block_n, width)]

    def shared_bytes(self, gemm: GemmSpec) -> int:
        """Two float32 for each column of each consumer."""
        return 8 * gemm.epilogue_tiles[0] * gemm.tiling.block_n
