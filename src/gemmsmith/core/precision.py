"""The precision modes, and the ways of splitting float32 that serve them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError

Mode = Literal["full", "native", "tf32x3", "tf32", "bf16", "float8"]
ALL_MODES: tuple[Mode, ...] = get_args(Mode)
# Those that apply to float32 and complex64 alone.
MODES = tuple(mode for mode in ALL_MODES if mode != "float8")
TYPES_WITH_MODES = (dtypes.float32, dtypes.complex64)
# These know only "native", and take every other mode for "full".
DOUBLE_TYPES = (dtypes.float64, dtypes.complex128)

# The leading bits of each input that a mode promises to use.
INPUT_BITS: dict[Mode, int] = {"full": 24, "native": 24, "tf32x3": 21, "tf32": 11, "bf16": 8, "float8": 4}
# The bound on a shorter native sum is tighter than that on six truncating products.
SHORTEST_FULL_SPLIT = 64


def check_mode(mode: object) -> Mode:
    if not (isinstance(mode, str) and mode in ALL_MODES):
        raise ArgumentError(f"precision must be one of {', '.join(map(repr, ALL_MODES))}, not {mode!r}")
    return mode


def permits(mode: Mode, arithmetic: Mode) -> bool:
    """Whether arithmetic that keeps the promise of one mode may serve a call in `mode`."""
    return arithmetic == "native" or (mode != "native" and INPUT_BITS[arithmetic] >= INPUT_BITS[mode])


@dataclass(frozen=True)
class Scheme:
    """Writes each float32 as a sum of `pieces` narrow floats, and multiplies those on tensor cores."""

    name: str
    # The strictest mode whose promise it keeps.
    mode: Mode
    dtype: DType
    pieces: int
    # How much of K the tensor cores sum, truncating, before it moves to a rounded total.
    run: int

    @property
    def products(self) -> tuple[tuple[int, int], ...]:
        """The pairs of pieces that matter, smallest first, so that few additions truncate a large sum."""
        return tuple((i, order - i) for order in reversed(range(self.pieces)) for i in range(order + 1))

    @property
    def shortest(self) -> int:
        """The least K at which it keeps its promise."""
        return SHORTEST_FULL_SPLIT if self.mode == "full" else 0

    @property
    def is_scaled(self) -> bool:
        """Whether the pieces lack float32's range, so that each block of an input needs its own scale."""
        return self.dtype is dtypes.float16


FULL_SCHEME = Scheme("bf16x6", "full", dtypes.bfloat16, 3, 32)
SCHEMES = {
    scheme.name: scheme
    for scheme in (
        FULL_SCHEME,
        Scheme("f16x3", "tf32x3", dtypes.float16, 2, 128),
        Scheme("f16", "tf32", dtypes.float16, 1, 128),
        Scheme("bf16", "bf16", dtypes.bfloat16, 1, 512),
    )
}
