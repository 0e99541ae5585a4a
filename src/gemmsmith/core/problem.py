"""What an algorithm is asked to compute, with no addresses and no values:

    out = function(alpha * scales * (a @ b) + beta * c + bias, *arguments)

`core.normalise` makes problems, and an algorithm may rely on what it guarantees:

- `m`, `n` and every batch extent are at least 1. Unless the problem is ragged, no batch extent is exactly 1,
  and no two batch axes could be merged.
- `k` may be 0, which is also how a host `alpha` of zero arrives. Then `a` and `b` must not be read, and
  there are no scales.
- A host `beta` of zero arrives as `c is None`.
- A broadcast is a stride of zero. Strides of inputs may also be negative or make elements overlap. Those of
  `out` may be negative, but its elements are distinct.
- Every address is a multiple of its element's size.
- `out` shares no memory with an input, except that with `out_is_c` the two are the same elements of the same
  type.
- Only complex inputs are ever `conjugated`, and `out` never is.
- Only algorithms that know an operand's encoding are asked about it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal

from gemmsmith.core import stored
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.precision import Mode, Scheme
from gemmsmith.core.quantization import Quantization
from gemmsmith.core.structure import Pattern, Structure
from gemmsmith.core.view import Device

# No instruction asks for more, so problems that differ only beyond it share a plan.
MAX_ALIGNMENT = 16
# The length of K that shares a block scale.
SCALE_BLOCK = 128

# "zero" and "one" are known when planning. A "host" number comes with each run and is never zero. A "device"
# scalar is the address of one value of `Problem.scalar_type`, which only the device may read. It may be zero,
# and then its term is dropped: NaN in the operands that it scales must not reach the result.
ScalarKind = Literal["zero", "one", "host", "device"]
RaggedAxis = Literal["m", "n", "k"]
Role = Literal["a", "b", "c", "a_scales", "b_scales", "scale", "bias", "argument", "ends", "out"]

# For each role, in the order of a problem's operands, the axes that its rows and its columns follow.
AXES: dict[Role, str] = {
    "a": "mk",
    "b": "kn",
    "c": "mn",
    # Block scales. Each `SCALE_BLOCK` of K is summed in the accumulator, and then scaled and added up in the
    # scalar type.
    "a_scales": "mk",
    "b_scales": "nk",
    # The epilogue's inputs, which are converted to the scalar type.
    "scale": "mn",
    "bias": "mn",
    "argument": "mn",
    # One integer for each group of a ragged problem.
    "ends": "",
    "out": "mn",
}
BLOCK_SCALE_ROLES = ("a_scales", "b_scales")
EPILOGUE_ROLES = ("scale", "bias", "argument")
RESULT_ROLES = ("c", *EPILOGUE_ROLES, "out")
# A problem has at most one operand in each of these.
_MAIN_ROLES: tuple[Role, ...] = ("a", "b", "out", "c")
_EXCHANGED: dict[Any, Any] = {
    "a": "b",
    "b": "a",
    "a_scales": "b_scales",
    "b_scales": "a_scales",
    "m": "n",
    "n": "m",
}


@dataclass(frozen=True, slots=True)
class Slices:
    """The encoding of a float32 or complex64 matrix as a sum of narrow ones. The operand is the first."""

    scheme: Scheme
    # The elements from one slice to the next.
    stride: int
    # What was split.
    source: Operand
    # Whether each block has a range, with which bfloat16 slices hold every float32.
    has_ranges: bool = False

    def transposed(self) -> Slices:
        return replace(self, source=self.source.transposed())

    def __str__(self) -> str:
        return f"{self.scheme.pieces} slices of"


@dataclass(frozen=True, slots=True)
class FusedSlices(Slices):
    """Slices that exist only inside the kernel that multiplies them. The operand has its source's strides."""


@dataclass(frozen=True, slots=True)
class Gathered:
    """The encoding of a factor whose lines along the ragged axis are picked from stored ones."""

    # The stored lines, which the operand's strides describe.
    lines: int
    # The buffer with a contiguous int32 for each index of the axis. One out of range picks zeros.
    indices: str

    def transposed(self) -> Gathered:
        return self

    def __str__(self) -> str:
        return "gathered"


@dataclass(frozen=True, slots=True)
class Folded:
    """The encoding of a tensor as a matrix whose rows and columns each count through several of its axes.

    Each axis has a length and a stride, outermost first. The operand has the innermost ones' strides.
    """

    rows: tuple[tuple[int, int], ...]
    columns: tuple[tuple[int, int], ...]

    def transposed(self) -> Folded:
        return Folded(self.columns, self.rows)

    def __str__(self) -> str:
        return "folded"


# How an operand's values lie in its elements, unless it is dense.
Encoding = Structure | Slices | Quantization | Gathered | Folded


@dataclass(frozen=True, slots=True)
class Operand:
    """A batch of matrices. Strides count elements, with one batch stride for each axis of `Problem.batch`.

    In `a`, `b`, `c` and `out`, the stride of an axis of length one takes the value that suits hardware best:
    see `matrix_strides`. In the other roles it is zero.
    """

    dtype: DType
    batch_strides: tuple[int, ...]
    row_stride: int
    column_stride: int
    # The largest power of two, up to MAX_ALIGNMENT, that divides the address of element (0, ..., 0).
    alignment: int = MAX_ALIGNMENT
    conjugated: bool = False
    encoding: Encoding | None = None
    # The buffer that holds it: an argument of the call, or a plan's scratch. Unlike the role, it stays when
    # a problem is transposed.
    name: str = ""
    role: Role = "out"
    # Only scales and the epilogue's inputs are ever negated. The other signs are folded into the scalars.
    negated: bool = False
    # The rows of `a`, or columns of `b`, that share a block scale.
    span: int = 1
    # Whether it is one number that comes with each run, in place of an address.
    is_number: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        return (*self.batch_strides, self.row_stride, self.column_stride)

    @property
    def is_by_columns(self) -> bool:
        """Whether the elements of a column lie closer together than those of a row."""
        return abs(self.row_stride) < abs(self.column_stride)

    @property
    def structure(self) -> Structure | None:
        return self.encoding if isinstance(self.encoding, Structure) else None

    @property
    def quantization(self) -> Quantization | None:
        return self.encoding if isinstance(self.encoding, Quantization) else None

    @property
    def type_name(self) -> str:
        return self.quantization.format if self.quantization else self.dtype.name

    def transposed(self) -> Operand:
        encoding = self.encoding and self.encoding.transposed()
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride, encoding=encoding)

    def diagonal_spread(self) -> Operand:
        """A diagonal `a` as a matrix whose rows repeat its entries, or `b` with such columns. Others stay."""
        if self.structure is None:
            return self
        step = self.row_stride + self.column_stride
        down, across = (step, 0) if self.role == "a" else (0, step)
        return replace(self, row_stride=down, column_stride=across, encoding=None)

    def bytes_along(self, axis: str, count: int = 1) -> int:
        """How far it moves for `count` indices along "m", "n" or "k". That is whole blocks of any scales."""
        axes = AXES[self.role]
        if axis not in axes:
            return 0
        if self.role in BLOCK_SCALE_ROLES:
            count //= SCALE_BLOCK if axis == "k" else self.span
        return count * (self.row_stride if axis == axes[0] else self.column_stride) * self.dtype.itemsize

    def __str__(self) -> str:
        if self.quantization:
            return f"{self.quantization}, {self.quantization.nbytes:,} bytes for each matrix"
        conjugated = ", conjugated" if self.conjugated else ""
        kind = f"{self.encoding} {self.dtype}" if self.encoding else self.dtype
        return f"{kind}, strides {self.strides}, aligned to {self.alignment} bytes{conjugated}"


@dataclass(frozen=True, slots=True)
class Problem:
    """`a` is (*batch, m, k) and `b` is (*batch, k, n); `c` and `out` are (*batch, m, n).

    The sum over k is made in `accumulator`, wrapping if that is an integer type. The sum and `c` are
    converted to `scalar_type`, scaled and added in it, and converted once to `out.dtype`. That last step
    rounds to nearest even. To an 8-bit type it saturates (NaN gives 0 in an integer, and Inf the largest
    float8); to a wider integer, which only an integer reaches, it wraps. A real product may have a complex
    `out`, and a complex product a real `c`.

    In a ragged problem `batch` is the number of groups, and group g has `ends[g - 1]:ends[g]` of the ragged
    axis. Operands that have that axis share it among the groups, so their batch stride is zero. That includes
    `out`, which is zero past the last end. On a GPU each end is first clamped between the one before it and
    the length of the axis; on the CPU the caller has checked them.
    """

    device: Device
    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    # `a`, `b` and any `c` come first. Scales apply in their order here.
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    # The type that `a` and `b` promote to. int8 with uint8 gives int16, and the two float8 types give
    # float16. The elements of a quantised operand may be rounded once to its real part.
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
    function: Formula | None = None
    # How far the arithmetic may depart from the hardware's own. It is "float8" only where operands may be
    # rounded to that. Otherwise only float32 and complex64 have every mode, float64 and complex128 have
    # "native" too, and the other types only "full".
    precision: Mode = "full"
    pattern: Pattern = Pattern()  # noqa: RUF009
    ragged: RaggedAxis | None = None
    # Where the ragged axis starts, as the ends count it. Only a panel has another origin than 0.
    origin: int = 0

    @staticmethod
    def bare(
        device: Device, sizes: tuple[int, ...], a: Operand, b: Operand, out: Operand, *types: DType
    ) -> Problem:
        """`out = a @ b`. `sizes` are (*batch, m, n, k); `types` are product, accumulator and scalar."""
        (*batch, m, n, k), (product, accumulator, scalar) = sizes, types
        inputs, outputs = (_as("a", a), _as("b", b)), (_as("out", out),)
        return Problem(device, tuple(batch), m, n, k, inputs, outputs, product, accumulator, scalar)

    @property
    def a(self) -> Operand:
        return self.inputs[0]

    @property
    def b(self) -> Operand:
        return self.inputs[1]

    @property
    def c(self) -> Operand | None:
        return None if self.beta == "zero" else self.inputs[2]

    @property
    def out(self) -> Operand:
        return self.outputs[0]

    @property
    def block_scales(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.inputs[2:] if each.role in BLOCK_SCALE_ROLES)

    @property
    def epilogue_inputs(self) -> tuple[Operand, ...]:
        return tuple(each for each in self.inputs[2:] if each.role in EPILOGUE_ROLES)

    @property
    def batch_count(self) -> int:
        return math.prod(self.batch)

    @property
    def result_shape(self) -> tuple[int, ...]:
        return (*self.batch, self.m, self.n)

    @property
    def is_fused(self) -> bool:
        """Whether there is more to it than `alpha * a @ b + beta * c`."""
        return self.function is not None or any(each.role not in ("c", "ends") for each in self.inputs[2:])

    @property
    def has_device_scalar(self) -> bool:
        return "device" in (self.alpha, self.beta)

    @property
    def is_structured(self) -> bool:
        return bool(self.a.structure or self.b.structure or self.pattern.gram)

    @property
    def is_quantized(self) -> bool:
        return bool(self.a.quantization or self.b.quantization)

    @property
    def is_gathered(self) -> bool:
        return isinstance(self.a.encoding, Gathered) or isinstance(self.b.encoding, Gathered)

    @property
    def flops(self) -> int:
        """Real multiplications and additions."""
        matrices = 1 if self.ragged else self.batch_count
        return (8 if self.product.is_complex else 2) * matrices * self.m * self.n * self.k

    @property
    def bytes_moved(self) -> int:
        """The least traffic to and from memory: each distinct element once."""
        return sum(
            (operand.quantization.nbytes if operand.quantization else operand.dtype.itemsize)
            * math.prod(size for size, step in zip(shape, operand.strides, strict=True) if step or not size)
            for operand, shape in self.operands().values()
        )

    def shape_of(self, operand: Operand) -> tuple[int, ...]:
        rows, columns = [getattr(self, axis) for axis in AXES[operand.role]] or (1, 1)
        if operand.role in BLOCK_SCALE_ROLES:
            rows, columns = ceildiv(rows, operand.span), ceildiv(columns, SCALE_BLOCK)
        return (*self.batch, rows, columns)

    def operands(self) -> dict[str, tuple[Operand, tuple[int, ...]]]:
        """Each array with its shape: `a`, `b`, `out` and `c` under their roles, and others by name."""
        return {
            each.role if each.role in _MAIN_ROLES else each.name: (each, self.shape_of(each))
            for each in (*self.inputs[:2], *self.outputs, *self.inputs[2:])
            if not each.is_number
        }

    def map_operands(
        self, change: Callable[[Operand], Operand], roles: Collection[str] = AXES, **fields: Any
    ) -> Problem:
        """With a change to each operand in those roles, and with new values of other fields."""
        inputs, outputs = (
            tuple(change(each) if each.role in roles else each for each in operands)
            for operands in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs, **fields)

    def replacing(self, **changes: Any) -> Problem:
        """With other operands in the roles "a", "b" and "out", and with new values of other fields."""
        new = {role: _as(role, changes.pop(role)) for role in _MAIN_ROLES if role in changes}
        return self.map_operands(lambda each: new[each.role], new, **changes)

    def summed_into(self, out: Operand) -> Problem:
        """Only the sums, with any block scales: no `alpha`, no `c` and no epilogue."""
        inputs = tuple(each for each in self.inputs if each.role not in RESULT_ROLES)
        bare: dict[str, Any] = {"alpha": "one", "beta": "zero", "out_is_c": False, "function": None}
        return replace(self, inputs=inputs, outputs=(_as("out", out),), **bare)

    def transposed(self) -> Problem:
        """The same product as out^T = b^T a^T."""

        def exchanged(operand: Operand) -> Operand:
            role = _EXCHANGED.get(operand.role, operand.role)
            return _as(role, operand if role in (*BLOCK_SCALE_ROLES, "ends") else operand.transposed())

        a, b, *rest = map(exchanged, self.inputs)
        return replace(
            self,
            m=self.n,
            n=self.m,
            inputs=(b, a, *rest),
            outputs=tuple(map(exchanged, self.outputs)),
            pattern=self.pattern.transposed(),
            ragged=_EXCHANGED.get(self.ragged, self.ragged),
        )

    def with_batch_axis(self) -> Problem:
        """With at least one, as the tensor-core kernels need."""
        if self.batch:
            return self
        return self.map_operands(lambda each: replace(each, batch_strides=(0,)), batch=(1,))

    @property
    def ends(self) -> Operand:
        """Those of a ragged problem."""
        return self.inputs[-1]

    @property
    def ragged_length(self) -> int:
        return {"m": self.m, "n": self.n, "k": self.k}[self.ragged or ""]

    def group(self, size: int) -> Problem:
        """The ordinary problem of a ragged one's group of that size, wherever it starts. Only K may be 0."""
        assert self.ragged is not None
        axis, sizes = self.ragged, {"m": self.m, "n": self.n, "k": self.k, self.ragged: size}

        def alone(operand: Operand) -> Operand:
            down, across = operand.row_stride, operand.column_stride
            if operand.role in _MAIN_ROLES and not operand.quantization:
                rows, columns = (sizes[each] for each in AXES[operand.role])
                down, across = (down, across) if rows * columns else (0, 0)
                down, across = matrix_strides(rows, columns, down, across, operand.dtype)
            steps = operand.batch_strides[0] * operand.dtype.itemsize, operand.bytes_along(axis)
            alignment = math.gcd(operand.alignment, *steps)
            return replace(
                operand, batch_strides=(), row_stride=down, column_stride=across, alignment=alignment
            )

        return replace(
            self,
            batch=(),
            m=sizes["m"],
            n=sizes["n"],
            k=sizes["k"],
            inputs=tuple(alone(each) for each in self.inputs[:-1] if sizes["k"] or each.role != "scale"),
            outputs=tuple(map(alone, self.outputs)),
            alpha=self.alpha if sizes["k"] else "one",
            ragged=None,
            origin=0,
        )

    def __str__(self) -> str:
        sizes = f"(M={self.m}, N={self.n}, K={self.k})"
        if self.ragged:
            sizes += f" with {self.ragged.upper()} in {self.batch_count} groups"
        else:
            sizes = "".join(f"{size} x " for size in self.batch) + sizes
        return f"{self.a.type_name} @ {self.b.type_name} -> {self.out.dtype}, {sizes} on {self.device}"


def _unpickle(self: Any, state: list[Any]) -> None:
    """The last fields, which an older pickle lacks, get their defaults."""
    is_old = type(self) is Problem and isinstance(state[5], Operand)
    self.__init__(*(stored.problem_state(state, Operand) if is_old else state))


# Before Python 3.11.4, `dataclass` would replace the method.
Operand.__setstate__ = Problem.__setstate__ = _unpickle  # type: ignore[attr-defined]
# Older pickles look for these here.
RaggedProblem, Extra, BlockScale = Problem, stored.Fields, stored.Fields


def _as(role: Role, operand: Operand) -> Operand:
    return operand if operand.role == role else replace(operand, role=role)


def padded_length(length: int, dtype: DType) -> int:
    """The shortest leading dimension for rows of this length that keeps each of them aligned."""
    return round_up(max(length, 1), MAX_ALIGNMENT // dtype.itemsize)


def matrix_strides(rows: int, columns: int, down: int, across: int, dtype: DType) -> tuple[int, int]:
    """Replaces the stride of an axis of length one, which addresses nothing.

    It becomes 1 if the other axis is strided, and otherwise that axis's padded length. A vector with a
    positive stride is therefore always a valid row-major or column-major matrix.
    """
    if rows * columns <= 1 or (rows == 1 and across == 1):
        return padded_length(columns, dtype), 1
    if rows == 1:
        return 1, across
    if columns == 1:
        return (1, padded_length(rows, dtype)) if down == 1 else (down, 1)
    return down, across
