"""What the slicing pass and the product of its slices agree on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gemmsmith.kernels.spec import TensorSpec

# Lifting an operand by this makes even a subnormal's last bit normal in bfloat16.
LIFT = 2.0**23
# No product of two inputs below this overflows float32. Slices without ranges are always lifted, and leave
# larger inputs to the native sum.
TOO_LARGE = 2.0**60
# The K of a block that has one range. It has `BLOCK` rows of `a`, or columns of `b`.
RANGE_DEPTH = 64

# float16 slices have a scale for each square block of this side, which takes its largest element to this
# binade.
BLOCK = 128
TOP_EXPONENT = 14
# The rows of `a`, or columns of `b`, that are left to bfloat16 slices together. No cluster of tiles and no
# panel of a result is cut inside one.
STRIP = 256
# The second float16 slice is stored times this, so that it is no nearer to underflow than the first.
SECOND_LIFT = 2.0**11

# The neighbouring elements that one thread splits together.
RUN = 4
# The native sum passes this much of K through shared memory at a time.
NATIVE_DEPTH = 8

ComplexAs = Literal["pair", "square"] | None


@dataclass(frozen=True)
class SourceSpec:
    """An operand as a real matrix, transposed so that its last axis is the contiguous one of its slices.

    Each number of a complex `a` is a "pair" along K. Each of `b` is the "square" [[re, im], [-im, re]], whose
    rows lie along K. The real product of the two is the complex one, with its parts in neighbouring columns.
    """

    # Of a complex operand's real parts.
    tensor: TensorSpec
    k_major: bool
    complex_as: ComplexAs = None
    # What the length of the operand's contiguous axis is known to be a multiple of.
    multiple: int = 1
    # The axes that its rows and its columns count through, if it is a folded tensor.
    folds: tuple[int, int] | None = None

    @property
    def is_transposed(self) -> bool:
        """Whether the operand is contiguous along the other axis than its slices."""
        return self.tensor.unit_axis == -2
