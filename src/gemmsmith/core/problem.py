"""What a back end is asked to compute, with no addresses and no values:

    out = function(alpha * scales * (a @ b) + beta * c + bias, *arguments)

`core.normalise` makes problems, and a back end may rely on what it guarantees:

- `m`, `n` and every batch extent are at least 1; no batch extent is exactly 1, and no two batch axes could be
  merged.
- `k` may be 0, which is also how a host `alpha` of zero arrives. Then `a` and `b` must not be read, and
  there are no scales.
- A host `beta` of zero arrives as `c is None`.
- A broadcast is a stride of zero. Strides of inputs may also be negative or make elements overlap. Those of
  `out` may be negative, but its elements are distinct.
- Every address is a multiple of its element's size.
- `out` shares no memory with an input, except that with `out_is_c` the two are the same elements of the same
  type.
- Only complex inputs are ever `conjugated`, and `out` never is.
- Only `backends.structured` is asked about a problem whose `a` or `b` has a `structure`. It passes
  some on to the tensor-core product.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.precision import Mode
from gemmsmith.core.structure import Pattern, Structure
from gemmsmith.core.view import Device

# No instruction asks for more, so problems that differ only beyond it share a plan.
MAX_ALIGNMENT = 16

# "zero" and "one" are known when planning. A "host" number comes with each run and is never zero. A "device"
# scalar is the address of one value of `Problem.scalar_type`, which only the device may read. It may be zero,
# and then its term is dropped: NaN in the operands that it scales must not reach the result.
ScalarKind = Literal["zero", "one", "host", "device"]
Role = Literal["scale", "bias", "argument"]
# The stretch of K that shares a block scale.
SCALE_BLOCK = 128


@dataclass(frozen=True, slots=True)
class Operand:
    """A batch of matrices. Strides count elements, with one batch stride for each axis of `Problem.batch`.

    The stride of an axis of length one addresses nothing, so it takes the value that suits hardware best: 1
    if the other axis is strided, and otherwise that axis's length rounded up to 16 bytes. A vector with a
    positive stride is therefore always a valid row-major or column-major matrix.
    """

    dtype: DType
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    # The largest power of two, up to MAX_ALIGNMENT, that divides the address of element (0, ..., 0).
    alignment: int = MAX_ALIGNMENT
    conjugated: bool = False
    structure: Structure | None = None

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.column_stride)

    @property
    def is_by_columns(self) -> bool:
        """Whether the elements of a column lie closer together than those of a row."""
        return abs(self.row_stride) < abs(self.column_stride)

    def transposed(self) -> Operand:
        structure = self.structure and self.structure.transposed()
        return replace(
            self, row_stride=self.column_stride, column_stride=self.row_stride, structure=structure
        )

    def __str__(self) -> str:
        conjugated = ", conjugated" if self.conjugated else ""
        kind = f"{self.structure} {self.dtype}" if self.structure else self.dtype
        return f"{kind}, strides {self.strides}, aligned to {self.alignment} bytes{conjugated}"


@dataclass(frozen=True, slots=True)
class Extra:
    """One more input of the epilogue, with the shape of the result. It is converted to the scalar type."""

    # What the caller knows it as.
    name: str
    role: Role
    # None for a number that comes with each run. Unlike other operands, it keeps a stride of zero on an axis
    # of length one.
    operand: Operand | None
    negated: bool = False


@dataclass(frozen=True, slots=True)
class BlockScale:
    """A real scale for each `span` rows of `a`, or columns of `b`, and each `SCALE_BLOCK` of K.

    Each such stretch of K is summed in the accumulator, and then scaled and added up in the scalar type.
    """

    name: str
    side: Literal["a", "b"]
    span: int
    # Its rows follow M or N, and its columns K.
    operand: Operand
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Problem:
    """`a` is (*batch, m, k) and `b` is (*batch, k, n); `c` and `out` are (*batch, m, n).

    The sum over k is made in `accumulator`, wrapping if that is an integer type. The sum and `c` are
    converted to `scalar_type`, scaled and added in it, and converted once to `out.dtype`. That last step
    rounds to nearest even. To an 8-bit type it saturates (NaN gives 0 in an integer, and Inf the largest
    float8); to a wider integer, which only an integer reaches, it wraps. A real product may have a complex
    `out`, and a complex product a real `c`.
    """

    device: Device
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    c: Operand | None
    out: Operand
    # The type that `a` and `b` promote to. int8 with uint8 gives int16, and the two float8 types give
    # float16.
    product: DType
    accumulator: DType
    # The accumulator's type, except where an integer sum continues in a floating or a wider type.
    scalar_type: DType
    # Never "zero".
    alpha: ScalarKind = "one"
    # "zero" exactly when there is no `c`.
    beta: ScalarKind = "zero"
    out_is_c: bool = False
    batch_invariant: bool = False
    # A run takes a value for each of the block scales, and then for each of the extras.
    block_scales: tuple[BlockScale, ...] = ()
    extras: tuple[Extra, ...] = ()
    function: Formula | None = None
    # How far the arithmetic may depart from the hardware's own. Only float32 and complex64 products have
    # another mode than "full".
    precision: Mode = "full"
    pattern: Pattern = Pattern()  # noqa: RUF009

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def is_fused(self) -> bool:
        """Whether there is more to it than `alpha * a @ b + beta * c`."""
        return bool(self.block_scales or self.extras or self.function)

    @property
    def extra_names(self) -> tuple[str, ...]:
        """In the order in which a run takes their values."""
        return (*(scale.name for scale in self.block_scales), *(extra.name for extra in self.extras))

    @property
    def has_device_scalar(self) -> bool:
        return "device" in (self.alpha, self.beta)

    @property
    def is_structured(self) -> bool:
        return bool(self.a.structure or self.b.structure or self.pattern.gram)

    @property
    def flops(self) -> int:
        """Real multiplications and additions."""
        return (8 if self.product.is_complex else 2) * self.batch_count * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least traffic to and from memory: each distinct element once."""
        return sum(
            operand.dtype.itemsize
            * math.prod(size for size, step in zip(shape, operand.strides, strict=True) if step or not size)
            for operand, shape in self.operands().values()
        )

    def operands(self) -> dict[str, tuple[Operand, tuple[int, ...]]]:
        """Each operand that is present, by name, with its shape."""
        result = {
            "a": (self.a, (*self.batch, self.m, self.k)),
            "b": (self.b, (*self.batch, self.k, self.n)),
            "out": (self.out, (*self.batch, self.m, self.n)),
        }
        if self.c is not None:
            result["c"] = (self.c, (*self.batch, self.m, self.n))
        for scale in self.block_scales:
            lines = ceildiv(self.m if scale.side == "a" else self.n, scale.span)
            result[scale.name] = (scale.operand, (*self.batch, lines, ceildiv(self.k, SCALE_BLOCK)))
        return result | {x.name: (x.operand, result["out"][1]) for x in self.extras if x.operand is not None}

    def with_results(self, change: Callable[[Operand], Operand]) -> Problem:
        """With a change to every operand that has the shape of the result."""
        extras = tuple(replace(x, operand=x.operand and change(x.operand)) for x in self.extras)
        return replace(self, c=self.c and change(self.c), out=change(self.out), extras=extras)

    def with_operands(self, change: Callable[[Operand], Operand]) -> Problem:
        """With a change to every operand."""
        scales = tuple(replace(x, operand=change(x.operand)) for x in self.block_scales)
        return replace(self.with_results(change), a=change(self.a), b=change(self.b), block_scales=scales)

    def transposed(self) -> Problem:
        """The same product as out^T = b^T a^T. Whoever runs it exchanges the addresses of `a` and `b`."""
        return replace(
            self.with_results(Operand.transposed),
            m=self.n,
            n=self.m,
            a=self.b.transposed(),
            b=self.a.transposed(),
            block_scales=tuple(replace(x, side="a" if x.side == "b" else "b") for x in self.block_scales),
            pattern=self.pattern.transposed(),
        )

    def __str__(self) -> str:
        batch = "".join(f"{size} x " for size in self.batch)
        sizes = f"{batch}(M={self.m}, N={self.n}, K={self.k})"
        return f"{self.a.dtype} @ {self.b.dtype} -> {self.out.dtype}, {sizes} on {self.device}"
