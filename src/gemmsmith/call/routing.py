"""The two kinds of call around an expert layer's products. Only layers make them, so they check little.

| Kind | `a` | `b` | Result |
|---|---|---|---|
| "route" | The ids, as (tokens, k) | Any array whose first axis counts the experts | A `Routing`'s table |
| "combine" | The places | The rows | A `Combination`, with any term "weights" |
"""

from __future__ import annotations

import functools
import math

from gemmsmith.call.call import Call, Shape
from gemmsmith.call.overlap import check_distinct
from gemmsmith.core import dtypes
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.normalise import alignment_of
from gemmsmith.core.problem import Operand
from gemmsmith.core.promotion import promote
from gemmsmith.core.routing import Combination, Routing
from gemmsmith.core.view import View, dense_strides
from gemmsmith.planner.algorithm import Algorithm, Candidate, Knobs, offer
from gemmsmith.planner.builder import Builder
from gemmsmith.runtime.gpu import Gpu

KINDS = ("route", "combine")
_MOST_CHOICES = 1 << 29


def result_shape(call: Call) -> Shape:
    """The shape of the result, for any library's arrays. Their sizes may be symbolic."""
    a, b = call.terms["a"].shape, call.terms["b"].shape
    return (Routing(b[0], *a).length,) if call.kind == "route" else (a[0], b[1])


def result(call: Call) -> View:
    """`out`, or the layout of a new result."""
    a, shape = call.terms["a"], result_shape(call)
    if math.prod(a.shape) > _MOST_CHOICES:
        raise ArgumentError(f"there are more than {_MOST_CHOICES:,} ids")
    if a.negated:
        raise ArgumentTypeError("ids must hold integers that are not lazily negated")
    out: View = call.terms.get("out") or View(0, shape, dense_strides(shape), call.out_dtype, a.device)
    assert (out.shape, out.dtype) == (shape, call.out_dtype)
    if out.read_only:
        raise ArgumentError("out is read-only")
    check_distinct(out)
    return out


def candidate(call: Call, gpu: Gpu | None) -> Candidate:
    found = offer(_Pass(call.kind, gpu), call, gpu)
    assert isinstance(found, Candidate)
    return found


class _Pass(Algorithm[Call]):
    def __init__(self, kind: str, gpu: Gpu | None) -> None:
        self.family, self.name = "blas" if gpu is None else "tile", kind

    def emit(self, plan: Builder, problem: Call, knobs: Knobs) -> None:
        from gemmsmith.backends import passes_for

        views = {**problem.views, "out": result(problem)}
        a, b = views["a"], views["b"]
        if problem.kind == "route":
            passes_for("routing", plan.any_gpu).route(
                plan, Routing(b.shape[0], *a.shape), _matrix("a", a), "out"
            )
            return
        found = {name: _matrix(name, view) for name, view in views.items()}
        values = [view for name, view in views.items() if name != "a"]
        job = Combination(
            *(a.shape[0], a.shape[1], b.shape[0], b.shape[1]),
            *(found["out"], found["b"], found["a"], found.get("weights")),
            accumulator=functools.reduce(promote, (x.dtype for x in values), dtypes.float32),
            negated=sum(x.negated for x in values) % 2 == 1,
        )
        passes_for("routing", plan.any_gpu).combine(plan, job, note="each token adds up its own rows")


def _matrix(name: str, view: View) -> Operand:
    return Operand(view.dtype, (), view.strides[0], view.strides[1], alignment_of(view.address), name=name)
