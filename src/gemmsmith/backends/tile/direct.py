"""The plan of a kernel that reads its operands where they lie."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from gemmsmith.backends.protocol import Knobs, RunValues, Scalar, log
from gemmsmith.core.problem import Problem
from gemmsmith.runtime.gpu import Launch


@dataclass(frozen=True, slots=True)
class DirectPlan:
    """One launch, or with `gather` two, which pass partial sums through the scratch."""

    name: str
    problem: Problem
    knobs: Knobs
    # Whether the kernel computes the transposed product.
    swap: bool
    multiply: Launch
    gather: Launch | None = None
    scratch_bytes: int = 0

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        if log.isEnabledFor(logging.DEBUG):
            text = "%s(%s, a=%#x, b=%#x, c=%#x, out=%#x, alpha=%s, beta=%s, %s)"
            log.debug(text, self.name, self.problem, a, b, c, out, alpha, beta, self.knobs)
        inputs: tuple[int, ...] = (b, a) if self.swap else (a, b)
        result: tuple[Scalar, ...] = (out, alpha) if self.problem.c is None else (out, alpha, c, beta)
        if extras:
            scales = len(self.problem.block_scales)
            inputs, result = inputs + extras[:scales], result + extras[scales:]
        if self.gather is None:
            self.multiply(stream, *inputs, *result)
        else:
            self.multiply(stream, *inputs, scratch)
            self.gather(stream, scratch, *result)
