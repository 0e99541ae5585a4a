"""Pure, typed scalar expressions, shared by Tile IR and Machine IR.

Build operations with `gemmsmith.ir.arith`, which folds and simplifies. `==` compares structure.

| Operator | Operands | Meaning |
|---|---|---|
| `add sub mul neg abs min max` | one number type | floating `min` and `max` skip a NaN, and put -0 below 0 |
| `div` | floats | correctly rounded |
| `floordiv mod ceildiv` | integers | as in Python, but `ceildiv` rounds up; zero if the divisor is |
| `and or xor not` | bools or integers | logical or bitwise; see below for loads |
| `shl shr` | one integer type | `shr` keeps a sign; a negative or long distance shifts everything out |
| `lt le eq ne` | one type | gives bool |
| `select` | bool, then two of one type | |
| `cast` | any | see below |
| `bitcast` | a type of the same size | |
| `pack` | two 16-bit or four 8-bit values | a uint32, first operand in the low bits |
| `extract` | uint32, position | the inverse of `pack` |
| `lop3` | three uint32, constant table | PTX's `lop3.b32` |
| `prmt` | three uint32 | PTX's `prmt.b32`, in its default mode |
| `dp4a` | three uint32 | the products of the first two's signed bytes, summed with the third; it wraps |
| `fma`, and `MATH_OPERATORS` | float32 or float64 | |
| `FAST_OPERATORS` | float32 | within 2 units in the last place; subnormals count as zero |

In Tile IR, a load under `select`, or on the right of a logical `and` or `or`, is made only where its value
matters.

A cast to a float rounds to nearest even, except that tfloat32 takes ties away from zero, and float8
saturates. From a float to an integer it rounds toward zero and saturates, and NaN gives 0. Between integers
it wraps.

Integer instructions wrap, but the simplifier assumes that no sum, product or quotient of int32 or int64
overflows in the program. A constant inside one of its sums may lie outside the type.

`STORAGE_TYPES` take part only in `select`, `cast`, `bitcast`, `pack` and `extract`: `arith` does their
arithmetic in float32. A pair of 16-bit floats takes part in `select`, `bitcast` and `PAIR_OPERATORS`, which
act on each half, round once and keep subnormals.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType

MATH_OPERATORS = frozenset(
    {"exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos", "floor", "ceil"}
    | {"pow", "fmod"}
)
FAST_OPERATORS = frozenset({"fast_exp2", "fast_reciprocal"})
PAIR_OPERATORS = frozenset({"add", "sub", "mul", "fma", "neg", "abs", "min", "max"})
DIVISIONS = frozenset({"floordiv", "ceildiv", "mod"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
STORAGE_TYPES = frozenset(
    {dtypes.float8_e4m3fn, dtypes.float8_e5m2, dtypes.float16, dtypes.bfloat16, dtypes.tfloat32}
)


def working_type(dtype: DType) -> DType:
    """The type of at least 32 bits in which such values are summed and compared."""
    return dtypes.float32 if dtype in STORAGE_TYPES else dtypes.int32 if dtype.itemsize < 4 else dtype


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: DType = field(kw_only=True)
    # Results of analyses, which never change because nodes do not.
    memo: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return ()

    @property
    def depth(self) -> int:
        """The number of nodes on the longest way down from this one."""
        result: int | None = self.memo.get("depth")
        if result is None:
            result = self.memo["depth"] = 1 + max((operand.depth for operand in self.operands), default=0)
        return result

    def walk(self) -> Iterator[Expr]:
        """This node and each distinct node below it."""
        seen, stack = {id(self)}, [self]
        while stack:
            node = stack.pop()
            yield node
            for operand in node.operands:
                if id(operand) not in seen:
                    seen.add(id(operand))
                    stack.append(operand)


@dataclass(frozen=True)
class Const(Expr):
    """A literal. A float is never one of `STORAGE_TYPES`: those are casts of a literal."""

    value: int | float | bool


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A value that is bound once. Two variables are equal only if they are the same object.

    An integer may carry facts, which the compiler relies on: `low <= value <= high`, and that it is a
    multiple of `multiple`. A launch checks the facts of a kernel's parameters.
    """

    name: str
    low: int | None = None
    high: int | None = None
    multiple: int = 1


@dataclass(frozen=True)
class Op(Expr):
    operator: str
    arguments: tuple[Expr, ...]

    @property
    def operands(self) -> tuple[Expr, ...]:
        return self.arguments

    def __hash__(self) -> int:
        # Remembered, since hashing a shared subtree once for each use is exponential.
        result: int | None = self.memo.get("hash")
        if result is None:
            result = self.memo["hash"] = hash((self.operator, self.arguments, self.dtype))
        return result
