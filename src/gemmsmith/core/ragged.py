"""A product whose batch is a list of groups, each with its own stretch of one axis."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.normalise import matrix_strides
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.core.view import View

RaggedAxis = Literal["m", "n", "k"]
ENDS = "ends"

_TRANSPOSED: dict[RaggedAxis, RaggedAxis] = {"m": "n", "n": "m", "k": "k"}


def dense_fields(problem: Problem) -> dict[str, Any]:
    return {field.name: getattr(problem, field.name) for field in fields(Problem)}


@dataclass(frozen=True, kw_only=True)
class RaggedProblem(Problem):
    """`batch` is the number of groups, which may be 1. Group g has `ends[g - 1]:ends[g]` of `axis`.

    Operands that have that axis share it among the groups, so their batch stride is zero. That includes
    `out`, which is zero past the last end. On a GPU each end is first clamped between the one before it and
    the length of the axis; on the CPU the caller has checked them.
    """

    axis: RaggedAxis
    ends_dtype: DType = dtypes.int32
    ends_stride: int = 1
    # Where `axis` starts, as the ends count it. Only a panel of a GPU product has another start than 0.
    first: int = 0

    @property
    def groups(self) -> int:
        return self.batch[0]

    @property
    def length(self) -> int:
        return {"m": self.m, "n": self.n, "k": self.k}[self.axis]

    @property
    def flops(self) -> int:
        return super().flops // self.groups

    @property
    def extra_names(self) -> tuple[str, ...]:
        return (*super().extra_names, ENDS)

    def operands(self) -> dict[str, tuple[Operand, tuple[int, ...]]]:
        ends = Operand(self.ends_dtype, (self.ends_stride,), 0, 0, self.ends_dtype.itemsize)
        return super().operands() | {ENDS: (ends, (self.groups, 1, 1))}

    def ends_at(self, address: int) -> View:
        return View(address, self.batch, (self.ends_stride,), self.ends_dtype, self.device)

    def transposed(self) -> RaggedProblem:
        problem = super().transposed()
        assert isinstance(problem, RaggedProblem)
        return replace(problem, axis=_TRANSPOSED[self.axis])

    def steps(self, name: str) -> tuple[int, int]:
        """The bytes that an operand moves from one group to the next, and along the ragged axis."""
        operand, _ = self.operands()[name]
        scales = {scale.name: {"a": "m ", "b": "n "}[scale.side] for scale in self.block_scales}
        axes = {"a": "mk", "b": "kn", **scales}.get(name, "mn")
        along = operand.strides[1 + axes.index(self.axis)] if self.axis in axes else 0
        return operand.batch_strides[0] * operand.dtype.itemsize, along * operand.dtype.itemsize

    def group(self, size: int) -> Problem:
        """The ordinary problem of a group of that size, wherever it starts. Only K may be empty."""
        m, n, k = (size if axis == self.axis else getattr(self, axis) for axis in "mnk")

        def alone(name: str, *shape: int) -> Operand:
            operand, _ = self.operands()[name]
            down, across = (0, 0) if 0 in shape else operand.strides[1:]
            if shape:
                down, across = matrix_strides(shape[0], shape[1], down, across, operand.dtype)
            alignment = math.gcd(operand.alignment, *self.steps(name))
            return Operand(operand.dtype, (), down, across, alignment, operand.conjugated)

        extras = (x for x in self.extras if k or x.role != "scale")
        return replace(
            Problem(**dense_fields(self)),
            batch=(),
            m=m,
            n=n,
            k=k,
            a=alone("a", m, k),
            b=alone("b", k, n),
            c=self.c and alone("c", m, n),
            out=alone("out", m, n),
            alpha=self.alpha if k else "one",
            block_scales=tuple(replace(x, operand=alone(x.name)) for x in self.block_scales),
            extras=tuple(replace(x, operand=x.operand and alone(x.name)) for x in extras),
        )

    def __str__(self) -> str:
        sizes = f"(M={self.m}, N={self.n}, K={self.k}) with {self.axis.upper()} in {self.groups} groups"
        return f"{self.a.dtype} @ {self.b.dtype} -> {self.out.dtype}, {sizes} on {self.device}"
