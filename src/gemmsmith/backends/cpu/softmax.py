"""The CPU's passes for a softmax. A panel is what a tile is in `kernels/softmax.py`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.memory import Array, Layout
from gemmsmith.backends.softmax import Softmax, moved
from gemmsmith.core.formula import ONE, Formula
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.epilogue.evaluation import evaluate
from gemmsmith.planner.builder import Builder, staged
from gemmsmith.planner.steps import Ref

_MICROSECONDS_PER_ELEMENT = 0.003
# No panel but the last is narrower, and each starts on a multiple.
_SLOT = 256
# The elements that are rescaled at a time.
_PIECE = 1 << 16


def _shift(softmax: Softmax, top: Array) -> Array:
    return np.where(abs(top) <= softmax.unshifted, 0, top)


def _of(function: Formula, sums: Array) -> Array:
    return np.broadcast_to(evaluate(function, [sums], sums.dtype), sums.shape)


class Rows:
    """Adds the steps. Each row has the sum at its label, and a greatest logit and a sum for each panel."""

    def __init__(self, plan: Builder, problem: Problem, softmax: Softmax) -> None:
        self._plan, self._problem, self._softmax = plan, problem, softmax
        self._picked = plan.matrices(staged("picked", problem.scalar_type, (problem.m, 1)))
        shape = problem.m, 2 * ceildiv(problem.n, _SLOT)
        self._partials = plan.matrices(staged("partials", problem.scalar_type, shape))
        # The width and the number of the panels that start at each column.
        self._panels: dict[int, tuple[int, int]] = {}

    def exponentiate(self, sums: Operand, height: int, width: int, row: int, column: int) -> None:
        plan, softmax = self._plan, self._softmax
        _, slot = self._panels.setdefault(column, (width, len(self._panels)))

        def run(sums: Array, labels: Array, picked: Array, pair: Array, matrix: Array | None = None) -> None:
            logits, own = _of(softmax.logit, sums), labels[:, 0].astype(np.int64) - column
            (lines,) = np.nonzero((own >= 0) & (own < width))
            top = logits.max(-1, keepdims=True)
            terms = logits - np.where(top == -np.inf, 0, _shift(softmax, top))
            np.exp(terms, out=terms)
            terms[lines, own[lines]], picked[lines, 0] = 0, sums[lines, own[lines]]
            pair[:, 0], pair[:, 1] = top[:, 0], terms.sum(-1)
            if matrix is not None:
                convert(terms if softmax.slope == ONE else terms * _of(softmax.slope, sums), matrix)

        arrays = [(sums, (height, width))]
        arrays += [(moved(plan, x, row), (height, 1)) for x in (softmax.labels, self._picked)]
        arrays += [(moved(plan, self._partials, row, 2 * slot), (height, 2))]
        arrays += [(moved(plan, softmax.matrix, row, column), (height, width))] if softmax.matrix else []
        self._add("softmax", run, arrays, height * width, "one pass makes the softmax's terms")

    def finish(self) -> None:
        softmax, (rows, columns), panels = self._softmax, self._problem.result_shape, dict(self._panels)

        def run(labels: Array, picked: Array, partials: Array, losses: Array, *rest: Array) -> None:
            tops, own = partials[:, 0::2], labels[:, 0].astype(np.int64)
            shift, has_label = _shift(softmax, tops.max(-1, keepdims=True)), (own >= 0) & (own < columns)
            factors = np.exp(_shift(softmax, tops) - shift)
            others = (partials[:, 1::2] * factors).sum(-1)
            below = np.where(has_label, _of(softmax.logit, picked[:, 0]) - shift[:, 0], -np.inf)
            total = others + (term := np.exp(below))
            losses[:, 0] = np.where(term >= others, np.log1p(others / term), np.log(total) - below)
            if not rest:
                return
            matrix, scale = rest[0], np.ones_like(total) if softmax.totals else 1 / total
            if softmax.totals:
                rest[1][:, 0] = total
            for (start, (width, _)), factor in zip(panels.items(), factors.T * scale, strict=True):
                for top in range(0, rows, step := max(_PIECE // width, 1)):
                    if ((own_factor := factor[top : top + step, None]) != 1).any():
                        piece = matrix[top : top + step, start : start + width]
                        convert(piece.astype(factor.dtype, copy=False) * own_factor, piece)
            (lines,) = np.nonzero(has_label)
            matrix[lines, own[lines]] = (-others * scale * _of(softmax.slope, picked[:, 0]))[lines]

        arrays = [(softmax.labels, (rows, 1)), (self._picked, (rows, 1))]
        arrays += [(self._partials, (rows, 2 * len(panels))), (softmax.losses, (rows, 1))]
        arrays += [(x, (rows, width)) for x, width in ((softmax.matrix, columns), (softmax.totals, 1)) if x]
        self._add("softmax_finish", run, arrays, rows * len(panels), "")

    def _add(
        self,
        name: str,
        run: Callable[..., None],
        arrays: Sequence[tuple[Operand, tuple[int, int]]],
        elements: int,
        note: str,
    ) -> None:
        layouts = [Layout.of(*each) for each in arrays]

        @np.errstate(all="ignore")
        def start(stream: int, *addresses: int) -> None:
            run(*(layout.at(address) for layout, address in zip(layouts, addresses, strict=True)))

        refs = [Ref(operand.name) for operand, _ in arrays]
        self._plan.call(name, lambda: start, refs, _MICROSECONDS_PER_ELEMENT * elements, note)
