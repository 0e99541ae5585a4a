"""Finds the record that applies to a problem."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.normalise import alignment_of
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import store
from gemmsmith.dispatch.tuning.keys import Key, device_key, problem_key
from gemmsmith.dispatch.tuning.records import Record
from gemmsmith.dispatch.tuning.respelling import respelt
from gemmsmith.planner.algorithm import Candidate, Family, Offer, Refusal, log
from gemmsmith.runtime.gpu import Gpu

# The largest ratio between a neighbour's sizes and a record's, and between their estimated times.
NEAR = 1.1


class Tuned(NamedTuple):
    """What the records say about a problem."""

    candidate: Candidate | None = None
    # Which record named the candidate.
    source: str = ""
    # Why records that would have gone first were not used.
    stale: tuple[str, ...] = ()


class _Match(NamedTuple):
    record: Record
    # The problem that it was measured on.
    problem: Problem

    def __str__(self) -> str:
        return (
            f"your tuning record for {','.join(map(str, self.record.sizes))} on {self.record.device['name']}"
        )


def find(problem: Problem, gpu: Gpu | None, impl: Family | None, untuned: Family) -> Tuned:
    """`untuned` is the family that would serve without records. A race within it counts, after open ones."""
    stale = []
    for match in _matches(problem, gpu, impl, untuned):
        offer, exact = _restored(match.record, problem, gpu), match.problem == problem
        if isinstance(offer, Refusal):
            if exact:
                stale.append(f"{match} is not used: {offer.reason}")
                log.debug("%s: %s", problem, stale[-1])
        elif exact or _tiles_alike(offer, _restored(match.record, match.problem, gpu)):
            time = match.record.microseconds
            measured = "" if time is None else f", measured at {time:,.1f} us"
            return Tuned(offer, f"{'' if exact else 'near '}{match}{measured}", tuple(stale))
    return Tuned(stale=tuple(stale))


def _matches(problem: Problem, gpu: Gpu | None, impl: Family | None, untuned: Family) -> Iterator[_Match]:
    """Best first: exact before near, open races first, then nearest, then newest."""
    if not (records := store.own()):
        return
    sizes = (*problem.batch, problem.m, problem.n, problem.k)
    (least_m, most_m), (least_k, most_k) = ((x / NEAR - 1, x * NEAR) for x in (problem.m, problem.k))
    try:
        device = device_key(gpu)
    except UnavailableError:
        # A GPU too old for our kernels has nothing to choose between.
        return
    found = []
    for age, record in enumerate(reversed(records)):
        # A file may hold thousands, and this rules out most of them in a tenth of the time.
        if not (least_m <= record.problem["m"] <= most_m and least_k <= record.problem["k"] <= most_k):
            continue
        relevant = record.family == impl if impl else record.impl in (None, untuned)
        if relevant and record.device == device and (distance := _distance(sizes, record.sizes)) is not None:
            measured = _measured_problem(record, problem)
            if measured is not None:
                order = (measured != problem, not impl and bool(record.impl), distance, age)
                found.append((order, _Match(record, measured)))
    # A record that a later one replaced stays out, even where the later one is stale.
    asked = set()
    for _, match in sorted(found, key=lambda pair: pair[0]):
        if (question := (match.problem, match.record.impl)) not in asked:
            asked.add(question)
            yield match


def _distance(sizes: Sequence[int], others: Sequence[int]) -> float | None:
    if len(sizes) != len(others) or not all(map(_close, sizes, others)):
        return None
    return sum(abs(math.log(x / y)) for x, y in zip(sizes, others, strict=True) if x != y)


def _close(x: float, y: float) -> bool:
    return x <= y * NEAR and y <= x * NEAR


def _measured_problem(record: Record, problem: Problem) -> Problem | None:
    """The record's problem, if it differs from this one only in sizes and in strides of the same kinds."""
    key = record.problem
    if len(key["batch"]) != len(problem.batch):
        return None
    further = {
        str(each.get("name")): each["operand"]
        for each in (*key.get("block_scales", ()), *key.get("extras", ()))
    }
    recorded = further | {name: key.get(name) for name in ("a", "b", "c", "out")}
    sizes = {size: key[size] for size in "mnk"}
    measured = problem.map_operands(
        lambda x: _restrided(x, recorded.get(x.name)), batch=tuple(key["batch"]), **sizes
    )
    return measured if respelt(problem_key(measured), key) == key else None


def _restrided(operand: Operand, given: Key | None) -> Operand:
    """With the recorded strides if they are of the same kinds. Otherwise it stays unlike the record."""
    if given is None:
        return operand
    strides = {name: given[name] for name in ("row_stride", "column_stride")}
    moved = replace(operand, batch_strides=tuple(given["batch_strides"]), **strides)
    return moved if _stride_kinds(moved) == _stride_kinds(operand) else operand


def _stride_kinds(operand: Operand) -> list[object]:
    size = operand.dtype.itemsize
    return [step if abs(step) <= 1 else (step < 0, alignment_of(step * size)) for step in operand.strides]


def _restored(record: Record, problem: Problem, gpu: Gpu | None) -> Offer:
    try:
        return families.restore(record.family, problem, gpu, record.name, record.knobs)
    except Exception as error:
        # The knobs come from a file, and no file may break a product.
        return Refusal(record.family, record.name, f"its knobs are malformed ({error!r})")


def _tiles_alike(here: Candidate, there: Offer) -> bool:
    """An estimate counts whole waves of tiles, so it jumps where a slightly larger problem needs one more."""
    return isinstance(there, Candidate) and _close(here.microseconds, there.microseconds)
