"""The catch-all for ragged products on a GPU."""

from __future__ import annotations

import dataclasses

from gemmsmith.backends.grouped import tensor_cores
from gemmsmith.backends.grouped.layout import PASS_MICROSECONDS, Tables
from gemmsmith.backends.grouped.plan import Multiply, RaggedPlan
from gemmsmith.backends.protocol import Candidate, Knobs, Offer, Plan, Refusal
from gemmsmith.backends.tile import plain as dense
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.ragged import RaggedProblem
from gemmsmith.kernels.spec import RaggedSpec
from gemmsmith.runtime.gpu import Gpu, Launch

NAME = "ragged plain"


def candidate(problem: RaggedProblem, gpu: Gpu) -> Offer:
    if not variants(problem, gpu):
        return Refusal("tile", NAME, "batch_invariant=True keeps these types on tensor cores at every size")
    offers = (_candidate(problem, gpu, knobs["width"]) for knobs in variants(problem, gpu))
    return min(offers, key=lambda offer: offer.microseconds)


def variants(problem: RaggedProblem, gpu: Gpu) -> list[Knobs]:
    if problem.batch_invariant and tensor_cores.refusal(problem) is None:
        return []
    return [{"width": width} for width in dense.widths(problem) if width > 1] or [{"width": 64}]


def restore(problem: RaggedProblem, gpu: Gpu, knobs: Knobs) -> Offer:
    known = variants(problem, gpu)
    if knobs not in known:
        return Refusal("tile", NAME, f"its knobs are one of {known} here, not {dict(knobs)}")
    return _candidate(problem, gpu, int(knobs["width"]))


def microseconds(problem: RaggedProblem, gpu: Gpu, width: int) -> float:
    average = ceildiv(problem.length, problem.groups)
    if problem.axis == "k":
        return dense.microseconds(dataclasses.replace(problem, k=average), gpu, width)
    # Uneven groups leave about half of their last tiles empty.
    rows = average + min(average, width // 2)
    return dense.microseconds(dataclasses.replace(problem, m=rows), gpu, width)


def _candidate(problem: RaggedProblem, gpu: Gpu, width: int) -> Candidate:
    def build() -> Plan:
        tables = Tables(problem, width)
        return RaggedPlan(tables, gpu, [Multiply(prepare(problem, tables, gpu, width))])

    reason = f"{width}x{width} tiles in shared memory, {problem.accumulator} multiply-adds; no copies"
    estimate = PASS_MICROSECONDS + microseconds(problem, gpu, width)
    return Candidate("tile", NAME, {"width": width}, estimate, reason, build)


def prepare(problem: RaggedProblem, tables: Tables, gpu: Gpu, width: int, below: int | None = None) -> Launch:
    """With `below`, a ragged K takes only the groups that are shorter than that."""
    return dense.prepare(problem, gpu, width, RaggedSpec(problem.axis, below=below), tables.views())
