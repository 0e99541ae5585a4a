"""What the splitting pass and the product of its pieces agree on."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from gemmsmith.core.precision import Scheme
from gemmsmith.kernels.config import TensorForm
from gemmsmith.kernels.gemm.config import GemmConfig, MainLoop, Tiling

# bfloat16 pieces are those of the input times this, which makes the last bit of a subnormal a normal number.
LIFT = 2.0**23
# No product of two inputs below this overflows float32. Larger ones are left to the native sum.
TOO_LARGE = 2.0**60

# float16 pieces have a scale for each square block of this side, which takes its largest element to this
# binade.
BLOCK = 128
TOP_EXPONENT = 14
# The rows of `a`, or columns of `b`, that are left to bfloat16 pieces together. No cluster of tiles and no
# panel of a result is cut inside one.
BAND = 256
# The second float16 piece is stored times this, so that it is no nearer to underflow than the first.
SECOND_LIFT = 2.0**11

# The neighbouring elements that one thread splits together.
RUN = 4
# The native sum passes this much of K through shared memory at a time.
NATIVE_DEPTH = 8

ComplexAs = Literal["pair", "square"] | None


@dataclass(frozen=True)
class SourceForm:
    """An input as a real matrix, turned so that its last axis is the contiguous one of its pieces.

    Each number of a complex `a` is a "pair" along K. Each of `b` is the "square" [[re, im], [-im, re]], whose
    rows lie along K. The real product of the two is the complex one, with its parts in neighbouring columns.
    """

    # Of a complex input's real parts.
    tensor: TensorForm
    k_major: bool
    complex_as: ComplexAs = None
    # What the length of the input's contiguous axis is known to be a multiple of.
    multiple: int = 1

    @property
    def is_turned(self) -> bool:
        """Whether the input is contiguous along the other axis than its pieces."""
        return self.tensor.unit_axis == -2


@dataclass(frozen=True)
class SplitConfig:
    gemm: GemmConfig
    scheme: Scheme
    a: SourceForm
    b: SourceForm
    # Whether it takes only the tiles that a product of float16 pieces has left.
    is_fallback: bool = False


def in_complex_numbers(tiling: Tiling) -> Tiling:
    """What a tile of the real product covers of the complex one that it stands for."""
    return replace(tiling, block_n=tiling.block_n // 2, block_k=tiling.block_k // 2)


def native_bytes(rows: int, columns: int) -> int:
    """The shared memory that one team keeps for the native sum."""
    return 4 * NATIVE_DEPTH * (rows + columns)


def check_bytes(threads: int, main_loop: MainLoop) -> int:
    """The shared memory through which the warps add up a tile, to see whether all of it is finite."""
    # With mma.sync several warps hold parts of one row, and a thread has up to eight rows.
    return 4 * threads * (1 + 8 * (main_loop == "mma"))
