"""Ragged products: their operands, their check and their peer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.bench.arena import Arena
from gemmsmith.bench.case import Matrices, problem_in
from gemmsmith.bench.check import Sample
from gemmsmith.bench.contenders import in_pytorch
from gemmsmith.bench.rows import fused
from gemmsmith.bench.rows.fused import Array, Input
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.call.call import parse_call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import Device, View
from gemmsmith.dispatch.tuning.reference import uneven_ends
from gemmsmith.planner.algorithm import Family

_SAMPLED_GROUPS, _SAMPLED_ROWS, _SAMPLED_COLUMNS = 8, 4, 128
# The groups of an outer product are multiples of this, so that the peer's sums start on 16 bytes.
_OUTER_ROWS = 8

# A row of the result, and the vector and the sampled columns whose product it is.
_Line = tuple[int, Array, Array]


class Vector(Matrices):
    """A single row, with one axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.columns,)

    @property
    def strides(self) -> tuple[int, ...]:
        return (1,)


@dataclass(frozen=True)
class RaggedCase(fused.FusedCase):
    """`m` is the total over uneven groups, each of which has its own `b`.

    With `is_outer` it is that product's weight gradient: (m, k) and (m, n) give (groups, k, n).
    """

    groups: int = 2
    is_outer: bool = False

    @property
    def product(self) -> Callable[..., Any]:
        return gs.ragged_outer if self.is_outer else gs.ragged_matmul

    @property
    def ends(self) -> Array:
        unit = _OUTER_ROWS if self.is_outer else 1
        return (unit * uneven_ends(self.m // unit, self.groups)).astype(np.int32)

    @property
    def arrays(self) -> list[Input]:
        x, w, y = self.operands
        w = w._replace(batch=self.groups)
        matrices = (x, y, w) if self.is_outer else (x, w, y)
        return [
            *(Input(self.dtype, each) for each in matrices),
            Input(dtypes.int32, Vector(1, 1, self.groups)),
        ]

    def problem(self, device: Device) -> Problem:
        a, b, out, ends = (
            View(0, x.matrices.shape, x.matrices.strides, x.dtype, device) for x in self.arrays
        )
        kind = "ragged_outer" if self.is_outer else "ragged_matmul"
        return problem_in(parse_call(kind, a, b, ends=ends, out=out))

    def __str__(self) -> str:
        layout = "outer" if self.is_outer else self.layout
        return f"{self.dtype} {layout} {self.m},{self.n},{self.k} in {self.groups} groups"


class RaggedOperands(fused.FusedOperands):
    def __init__(self, case: RaggedCase, allocate: Callable[[DType, int], Arena], rotated_bytes: int) -> None:
        super().__init__(case, allocate, rotated_bytes)
        self._ends, self._is_outer = case.ends, case.is_outer
        for arenas in self._arenas:
            arenas[-1].repeat(self._ends)

    @functools.cached_property
    def _sample(self) -> Sample:
        groups = fused.spread(len(self._ends), _SAMPLED_GROUPS)
        columns = fused.spread(self._case.n, _SAMPLED_COLUMNS)
        lines = (self._rows_within if self._is_outer else self._rows_around_ends)(groups, columns)
        rows, exact, bound = [], [], []
        for row, a, b in lines:
            rows.append(row)
            exact.append(a @ b)
            bound.append(fused.summing_error(self._case.dtype, len(a)) * (np.abs(a) @ np.abs(b)))
        values = np.array(exact)
        return Sample(np.array(rows), columns, values, fused.with_rounding(values, np.array(bound)))

    def _rows_around_ends(self, groups: Array, columns: Array) -> Iterator[_Line]:
        terms, edges = np.arange(self._case.k), self._ends[groups]
        for row in np.unique(np.clip([0, *edges - 1, *edges], 0, self._case.m - 1)):
            group = int(self._ends.searchsorted(row, "right"))
            yield row, self._values(0, row[None], terms)[0], self._values(1, terms, columns, group)

    def _rows_within(self, groups: Array, columns: Array) -> Iterator[_Line]:
        bounds, rows = [0, *self._ends], fused.spread(self._case.k, _SAMPLED_ROWS)
        for group in groups:
            terms = np.arange(bounds[group], bounds[group + 1])
            y = self._values(1, terms, columns)
            for row, x in zip(rows, self._values(0, terms, rows).T, strict=True):
                yield group * self._case.k + row, x, y


def ours(bench: Workbench, case: RaggedCase, impl: Family | None = None) -> Contender:
    def multiply(x: Any, other: Any, out: Any, ends: Any) -> None:
        case.product(x, other, ends, out=out, impl=impl, stream=bench.stream)

    return Contender(multiply)


def _grouped_mm(torch: Any, x: Any, other: Any, out: Any, ends: Any) -> None:
    torch._grouped_mm(x.T if other.ndim == 2 else x, other, offs=ends)


PEERS: dict[str, Callable[[Workbench], Contender]] = {
    # It has no `out`, so its result cannot be checked.
    "torch._grouped_mm": lambda bench: replace(in_pytorch(_grouped_mm, bench), checked=False)
}
