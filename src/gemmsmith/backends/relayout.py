"""Plans a strided copy that may convert, conjugate and apply an epilogue, around a vendor's routine."""

from __future__ import annotations

import dataclasses
import logging
import math
from dataclasses import dataclass

from gemmsmith.backends import roofline
from gemmsmith.backends.protocol import Plan, RunValues, log
from gemmsmith.backends.tile import operands
from gemmsmith.backends.tile.loading import load
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula
from gemmsmith.core.normalise import Axis, merge_axes
from gemmsmith.core.problem import Extra, Operand, Problem
from gemmsmith.runtime.gpu import Gpu, Launch

# Ranks are padded to an even number, which halves the number of kernels at the price of one division.
_RANK_STEP = 2
# It moves single elements, so narrow types stay well below the memory's speed.
_LEAST_BYTES_PER_ELEMENT = 8


@dataclass(frozen=True)
class Relayout:
    """Finishes `source` as a `Problem` finishes its sums, over arrays of one shape."""

    shape: tuple[int, ...]
    source: Operand | None
    c: Operand | None
    out: Operand
    scalar_type: DType
    device_alpha: bool = False
    device_beta: bool = False
    extras: tuple[Extra, ...] = ()
    function: Formula | None = None

    def _operands(self) -> list[Operand]:
        """`out` comes last, so that it decides the order of the axes."""
        found = (self.source, self.c, *(extra.operand for extra in self.extras), self.out)
        return [operand for operand in found if operand is not None]

    def microseconds(self, gpu: Gpu) -> float:
        size = max(sum(operand.dtype.itemsize for operand in self._operands()), _LEAST_BYTES_PER_ELEMENT)
        return roofline.LAUNCH_MICROSECONDS + roofline.memory_microseconds(size * math.prod(self.shape), gpu)

    def _as_problem(self, gpu: Gpu) -> Problem:
        """One with K = 0 and the fewest axes, whose `a` is the source."""
        given = self._operands()
        strides = zip(*(operand.strides for operand in given), strict=True)
        axes = merge_axes([Axis(*axis) for axis in zip(self.shape, strides, strict=True)])
        axes = [Axis(1, (0,) * len(given))] * (-len(axes) % _RANK_STEP if axes else _RANK_STEP) + axes

        def merged(operand: Operand) -> Operand:
            *batch, row, column = (axis.strides[given.index(operand)] for axis in axes)
            return dataclasses.replace(
                operand, batch_strides=tuple(batch), row_stride=row, column_stride=column
            )

        (*batch, m, n), source = (axis.size for axis in axes), merged(self.source or self.out)
        return Problem(
            *(gpu.device, tuple(batch), m, n, 0, source, source, self.c, self.out),
            product=self.scalar_type,
            accumulator=self.scalar_type,
            scalar_type=self.scalar_type,
            alpha="device" if self.device_alpha else "host",
            beta="device" if self.device_beta else "host",
            extras=self.extras,
            function=self.function,
        ).with_results(merged)

    def build(self, gpu: Gpu) -> Plan:
        """It takes the address of the source as `a`."""
        problem = self._as_problem(gpu)
        shape, source = (*problem.batch, problem.m, problem.n), self.source and operands.loose_form(problem.a)
        function = load(
            gpu, "copy:relayout", len(shape), source, operands.epilogue_config(problem, loose=True)
        )
        views = {"source": operands.view_of(problem.a, shape, gpu.device)} if source else {}
        launch = operands.finishing(function, problem, views, loose=True)
        return _Plan(self, launch)


@dataclass(frozen=True, slots=True)
class _Plan:
    relayout: Relayout
    launch: Launch
    scratch_bytes: int = 0

    def run(self, values: RunValues) -> None:
        source, _, c, out, alpha, beta, _, stream, extras = values
        relayout = self.relayout
        if log.isEnabledFor(logging.DEBUG):
            log.debug("relayout(%s, out=%#x, alpha=%s, beta=%s)", relayout, out, alpha, beta)
        first = (source, out) if relayout.source else (out,)
        self.launch(stream, *first, alpha, *((c, beta) if relayout.c else ()), *extras)


def whole_finish(problem: Problem, sums: Operand | None) -> Relayout:
    """The pass that makes a problem's result from its sums."""
    shape = (*problem.batch, problem.m, problem.n)
    on_device = (problem.alpha == "device", problem.beta == "device")
    return Relayout(
        shape, sums, problem.c, problem.out, problem.scalar_type, *on_device, problem.extras, problem.function
    )
