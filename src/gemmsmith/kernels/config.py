"""What kernels know at compile time about their tensors.

Plain values, so that a cached kernel needs no tracing.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.problem import Role

S = TypeVar("S")


@dataclass(frozen=True)
class TensorForm:
    """A batch of matrices whose sizes and strides come with each launch."""

    dtype: DType
    # -1 if rows are contiguous, -2 if columns are, and None if neither is.
    unit_axis: Literal[-1, -2] | None
    # In bytes: it divides the address and every other stride.
    alignment: int
    # Those of the axes -2 and -1 along which nothing changes. The tensor has a length of one there.
    repeated: tuple[int, ...] = ()
    conjugated: bool = False

    def collapsed(self, values: Sequence[S], filler: int) -> tuple[S | int, ...]:
        """A shape or an index, with `filler` on the repeated axes."""
        return tuple(filler if axis in self.repeated else x for axis, x in enumerate(values, -len(values)))


@dataclass(frozen=True)
class ExtraForm:
    role: Role
    # None for a number that comes with each launch.
    form: TensorForm | None
    negated: bool = False


@dataclass(frozen=True)
class EpilogueConfig:
    """`out = function(alpha * scales * sum + beta * c + bias, *arguments)`, computed in `scalar_type`."""

    out: TensorForm
    scalar_type: DType
    c: TensorForm | None = None
    # None leaves the sum as it is, and "device" reads the scalar from an array of one element.
    alpha: Literal["host", "device"] | None = None
    beta: Literal["host", "device"] | None = None
    extras: tuple[ExtraForm, ...] = ()
    function: Formula | None = None


@dataclass(frozen=True)
class BlockScaleForm:
    """See `core.problem.BlockScale`."""

    side: Literal["a", "b"]
    span: int
    dtype: DType
    # Whether neighbours in memory lie along K.
    k_major: bool
    negated: bool = False


@dataclass(frozen=True)
class PlainConfig:
    a: TensorForm
    b: TensorForm
    accumulator: DType
    epilogue: EpilogueConfig
    batch_axes: int
    block_scales: tuple[BlockScaleForm, ...] = ()
    # Whether the first batch axis counts parts of K, of which each matrix sums only its own.
    is_cut: bool = False
    # For `a` and `b`, whether K has the smaller stride. Without this, each launch says so.
    along_k: tuple[bool, bool] | None = None
