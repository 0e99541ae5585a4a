"""The CPU's passes around an expert layer. `core/routing.py` says what they compute."""

from __future__ import annotations

from typing import Any

import numpy as np

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cpu.elementwise import convert
from gemmsmith.backends.cpu.memory import Layout
from gemmsmith.core.errors import ArgumentError
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.problem import Operand
from gemmsmith.core.routing import Combination, Routing
from gemmsmith.planner.builder import Builder
from gemmsmith.planner.steps import Ref

# NumPy's temporaries for so many elements stay in the second-level cache.
_PIECE_ELEMENTS = 1 << 16
_PASS_MICROSECONDS, _IDS_PER_MICROSECOND, _BYTES_PER_MICROSECOND = 20, 20, 4000


def route(plan: Builder, routing: Routing, ids: Operand, table: str) -> None:
    """It refuses an id that is out of range, but for -1 and the number of experts."""
    experts, choices, source = routing.experts, routing.choices, Layout.of(ids, routing[1:])
    target = Layout((routing.length,), np.dtype(np.int32))

    def run(stream: int, given: int, out: int) -> None:
        values = source.at(given).ravel() if choices else np.empty(0, np.int32)
        if (wrong := values[(values < -1) | (values > experts)]).size:
            raise ArgumentError(
                f"ids has {wrong[0]}, but there are {experts} experts; -1 or {experts} is none"
            )
        ends, tokens, order, places = (target.at(out)[slice(*x)] for x in routing.sections.values())
        keys = values.astype(np.int64) % (experts + 1)
        ends[:] = np.bincount(keys, minlength=experts)[:experts].cumsum()
        chosen = keys.argsort(kind="stable")[: np.count_nonzero(keys < experts)]
        target.at(out)[experts:] = -1
        order[: len(chosen)], tokens[: len(chosen)] = chosen, chosen // max(routing.per_token, 1)
        places[chosen] = np.arange(len(chosen))

    time = _PASS_MICROSECONDS + choices / _IDS_PER_MICROSECOND
    plan.call("route", lambda: run, [Ref(ids.name), Ref(table)], time, "a stable sort of the ids")


def combine(plan: Builder, job: Combination, **about: Any) -> None:
    operands = [job.out, job.rows, job.places, *([] if job.weights is None else [job.weights])]
    shapes = (job.height, job.width), (job.length, job.width), *[(job.height, job.terms)] * 2
    layouts, wide = list(map(Layout.of, operands, shapes)), numpy_dtype(job.accumulator)
    step = ceildiv(_PIECE_ELEMENTS, job.width)

    def run(stream: int, *addresses: int) -> None:
        if not (job.terms and job.length):
            layouts[0].at(addresses[0])[...] = 0
            return
        out, rows, places, *weights = map(Layout.at, layouts, addresses)

        @np.errstate(all="ignore")
        def fill(first: int) -> None:
            own = slice(first, first + step)
            total, term = np.zeros((2, *out[own].shape), wide)
            for j, picked in enumerate(places[own].T):
                is_inside = (picked >= 0) & (picked < job.length)
                convert(rows[picked * is_inside], term)
                for each in weights:
                    term *= each[own, j, None].astype(wide)
                term[~is_inside] = 0
                total += term
            convert(-total if job.negated else total, out[own])

        threads.for_each(fill, range(0, job.height, step))

    time = _PASS_MICROSECONDS + job.bytes_moved / _BYTES_PER_MICROSECOND
    plan.call("combine", lambda: run, [Ref(each.name) for each in operands], time, **about)
