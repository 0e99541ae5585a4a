"""The GPU's passes around an expert layer. `core/routing.py` says what they compute."""

from __future__ import annotations

from typing import Any

from gemmsmith.backends.tile import copy
from gemmsmith.backends.tile.arguments import loose_spec, tensor_spec
from gemmsmith.core import dtypes
from gemmsmith.core.integers import ceildiv, round_up
from gemmsmith.core.problem import MAX_ALIGNMENT, Operand
from gemmsmith.core.routing import Combination, Routing
from gemmsmith.kernels.spec import ROUTING_THREADS, CombineSpec
from gemmsmith.planner.builder import Builder, Tensor
from gemmsmith.planner.steps import Kernel, Ref

# Every chunk adds up the counts of all.
_MOST_CHUNKS = 256
_MOST_AT_ONCE = 8
_MICROSECONDS_PER_ID = 0.01


def route(plan: Builder, routing: Routing, ids: Operand, table: str) -> None:
    experts, choices = routing.experts, routing.choices
    chunk = round_up(max(ceildiv(choices, _MOST_CHUNKS), 1), ROUTING_THREADS)
    arguments: dict[str, Any] = {"ids": Tensor.of(ids, routing[1:]), "experts": experts, "chunk": chunk}
    time = copy.microseconds(0, plan.gpu) + _MICROSECONDS_PER_ID * min(chunk, choices)
    if choices > chunk:
        arguments["counts"] = plan.array("counts", (ceildiv(choices, chunk), experts + 1), dtypes.int32)
        plan.launch("route_count", Kernel("routing:count", (ids.dtype,)), arguments, time)
    for name, (start, stop) in routing.sections.items():
        plan.alias(f"{table}.{name}", Ref(table, start * dtypes.int32.itemsize))
        arguments[name] = Tensor(f"{table}.{name}", (stop - start,), (1,), dtypes.int32)
    kernel, note = Kernel("routing:place", (ids.dtype, choices > chunk)), "the ids are sorted on the device"
    plan.launch("route", kernel, arguments, time, note)


def combine(plan: Builder, job: Combination, **about: Any) -> None:
    rows, out, run = tensor_spec(job.rows), tensor_spec(job.out), MAX_ALIGNMENT // job.rows.dtype.itemsize
    if job.width % run or any((x.unit_axis, x.alignment) != (-1, MAX_ALIGNMENT) for x in (rows, out)):
        rows, out, run = loose_spec(job.rows), loose_spec(job.out), 1
    lanes = next((lanes for lanes in (1, 8) if job.width <= lanes * run), 32)
    at_once = min(1 << (max(job.terms, 1) - 1).bit_length(), _MOST_AT_ONCE)
    weights = None if job.weights is None else loose_spec(job.weights)
    spec = CombineSpec(rows, weights, out, job.accumulator, job.negated, lanes, run, at_once)
    terms = {"places": job.places} | ({} if job.weights is None else {"weights": job.weights})
    arguments = {name: Tensor.of(each, (job.height, job.terms)) for name, each in terms.items()}
    arguments["rows"] = Tensor.of(job.rows, (job.length, job.width))
    arguments["out"] = Tensor.of(job.out, (job.height, job.width))
    time = copy.microseconds(job.bytes_moved, plan.gpu)
    plan.launch("combine", Kernel("routing:combine", (spec,)), arguments, time, **about)
