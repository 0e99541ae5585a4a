"""Plans a product around one call of a vendor's structured routine for each matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from gemmsmith.backends.blas.routines import PREFIXES, batch_offsets
from gemmsmith.backends.protocol import Candidate, Family, Offer, Refusal, RunValues
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.expansion import Expansion, mirroring
from gemmsmith.backends.structured.passes import Passes, Room, result_bytes, room_for
from gemmsmith.backends.structured.table import Routine, Settings, Side
from gemmsmith.core.problem import Operand, Problem

# Takes the routine's "a", "b", "c", alpha and beta by those names, then a workspace and the stream.
Call = Callable[[dict[str, Any], int, int], None]


class Vendor(Protocol):
    family: Family
    routines: Sequence[Routine]

    def obstacle(self, problem: Problem) -> str | None: ...

    def title(self, name: str) -> str:
        """The routine's full name, from one such as "dsymm"."""

    def microseconds(self, problem: Problem, work: float) -> float:
        """The calls' time, where they do this share of the dense product's arithmetic."""

    def workspace_bytes(self, problem: Problem) -> int: ...

    def call(self, problem: Problem, name: str, arguments: dict[str, str | int | None]) -> Call:
        """The arguments are in order, with None for those that come with each call."""


@dataclass(frozen=True)
class Fit:
    """`problem` is transposed if `swap`, and its operand `side` is the routine's "a"."""

    routine: Routine
    problem: Problem
    swap: bool
    side: Side
    settings: Settings

    @property
    def name(self) -> str:
        return PREFIXES[self.problem.product.name] + self.routine.name

    @property
    def factors(self) -> tuple[Operand, Operand]:
        """The routine's "a" and "b"."""
        a, b = self.problem.a, self.problem.b
        return (a, b) if self.side == "a" else (b, a)

    @cached_property
    def other_leading(self) -> int | None:
        """That of "b", if the routine takes it where it lies."""
        other, problem = self.factors[1], self.problem
        is_taken = self.routine.takes("b") and other.dtype is problem.product
        return table.plain_leading(other, problem.m, problem.n) if is_taken else None

    @property
    def adds_c(self) -> bool:
        """A routine that writes one triangle would add only half of `c`."""
        return self.routine.takes("beta") and self.routine.kind is not None

    @cached_property
    def sums(self) -> Room | None:
        """Where the routine writes, unless that can be `out`."""
        problem, routine = self.problem, self.routine
        scales = routine.takes("alpha") and routine.name != "herk"
        is_direct = (
            problem.out.dtype is problem.product
            and table.plain_leading(problem.out, problem.m, problem.n)
            and not (problem.has_device_scalar or problem.is_fused)
            and (problem.alpha == "one" or scales)
            and (problem.c is None or self.adds_c)
        )
        shape = (*problem.batch, problem.m, problem.n)
        return None if is_direct else room_for(problem.out, shape, problem.product, by_columns=True)

    @property
    def target(self) -> Operand:
        return self.problem.out if self.sums is None else self.sums.operand

    @property
    def preloaded(self) -> str | None:
        """What is copied to the target beforehand."""
        if self.routine.kind == "triangular" and self.other_leading is None:
            return "b" if self.side == "a" else "a"
        return "c" if self.sums is None and self.problem.c and not self.problem.out_is_c else None

    @property
    def copies(self) -> list[str]:
        given = {"a": "b", "b": "a"}.get(self.preloaded or "", "c") if self.swap else self.preloaded
        steps = [f"copies {given} to the result first"] * (self.preloaded is not None)
        steps += ["mirrors the half that it writes"] * (self.routine.kind is None)
        return steps + ["finishes in a second pass"] * (self.sums is not None)

    @property
    def arguments(self) -> dict[str, str | int | None]:
        problem = self.problem
        leading = table.plain_leading(self.target, problem.m, problem.n)
        known: dict[str, str | int | None] = {
            "side": "L" if self.side == "a" else "R",
            "m": problem.m,
            "n": problem.n,
            "k": problem.k,
        }
        known |= {"ldb": self.other_leading or leading, "ldc": leading, **self.settings}
        return {name: known.get(name) for name in self.routine.signature.split()}


def offers(problem: Problem, vendor: Vendor, passes: Passes) -> list[Offer]:
    """One for each routine that is meant for the problem's structure and type."""
    letter = PREFIXES.get(problem.product.name)
    return [
        _offer(routine, problem, vendor, passes)
        for routine in vendor.routines
        if table.sides(routine, problem) and (letter or "s") in routine.types
    ]


def _offer(routine: Routine, problem: Problem, vendor: Vendor, passes: Passes) -> Offer:
    if (reason := _obstacle(routine, problem) or vendor.obstacle(problem)) is not None:
        return Refusal(vendor.family, routine.name, reason)
    candidates = []
    for side in table.sides(routine, problem):
        expansion = Expansion(problem, kept=[side] if routine.kind else [])
        for fit in fits(routine, expansion.problem, side):
            offer = expansion.around(_candidate(fit, vendor, passes), passes)
            candidates += [offer] if isinstance(offer, Candidate) else []
    refusal = Refusal(
        vendor.family, routine.name, "it cannot take the operands' types, strides or conjugation"
    )
    return min(candidates, key=lambda candidate: candidate.microseconds) if candidates else refusal


def _obstacle(routine: Routine, problem: Problem) -> str | None:
    if problem.product.name not in PREFIXES:
        return f"there is no {routine.name} for {problem.product}"
    if problem.batch_invariant:
        return "its order of summation is not fixed, as batch_invariant=True asks"
    if problem.block_scales:
        return "it has no scales for blocks of K"
    diagonals = [table.kind_of(operand) for operand in (problem.a, problem.b)].count("diagonal")
    if diagonals > (routine.kind == "diagonal"):
        return "it would multiply the zeros of a diagonal operand"
    return None


def fits(routine: Routine, problem: Problem, side: Side) -> Iterator[Fit]:
    for swap in (False, True):
        seen = problem.transposed() if swap else problem
        own: Side = "a" if routine.kind is None or (side == "a") != swap else "b"
        operand, shape = seen.operands()[own]
        for settings in itertools.islice(
            routine.fit(operand, *shape[-2:]), int(operand.dtype is seen.product)
        ):
            fit = Fit(routine, seen, swap, own, settings)
            if fit.other_leading or routine.kind in (None, "triangular"):
                yield fit


def _candidate(fit: Fit, vendor: Vendor, passes: Passes) -> Candidate:
    problem, routine = fit.problem, fit.routine
    letters = " ".join(f"{key}={value}" for key, value in fit.arguments.items() if isinstance(value, str))
    repeats = f" on each of {problem.batch_count} matrices" if problem.batch else ""
    reason = f"{vendor.title(fit.name)} ({letters}){repeats}; {', '.join(fit.copies) or 'no copies'}"
    time = vendor.microseconds(problem, routine.work)
    time += len(fit.copies) * passes.microseconds(1.5 * result_bytes(problem, problem.product))
    return Candidate(vendor.family, routine.name, {}, time, reason, lambda: _Plan(fit, vendor, passes))


class _Plan:
    """The scratch holds any sums, then the vendor's workspace, then what finishing needs."""

    def __init__(self, fit: Fit, vendor: Vendor, passes: Passes) -> None:
        problem, target, preloaded = fit.problem, fit.target, fit.preloaded
        self._fit, self._call = fit, vendor.call(problem, fit.name, fit.arguments)
        self._sums_bytes = fit.sums.size if fit.sums else 0
        self.scratch_bytes = self._sums_bytes + vendor.workspace_bytes(problem)
        self._preloaded, self._in_place = preloaded, preloaded in ("a", "b")
        if preloaded is not None:
            source, shape = problem.operands()[preloaded]
            self._preload = passes.copy(shape, source, target, problem.product)
        self._mirror = mirroring(problem, target, passes) if fit.routine.kind is None else None
        self._finish = passes.finish(problem, target) if fit.sums else None
        self._finish_offset = self.scratch_bytes
        if self._finish is not None:
            self.scratch_bytes += self._finish.scratch_bytes
        own, other = fit.factors
        self._strides = [
            [step * operand.dtype.itemsize for step in operand.batch_strides]
            for operand in (own, target if self._in_place else other, target)
        ]

    def run(self, values: RunValues) -> None:
        a, b, c, out, alpha, beta, scratch, stream, extras = values
        fit, finish = self._fit, self._finish
        if fit.swap:
            a, b = b, a
        target = out if finish is None else scratch
        if self._preloaded is not None:
            self._preload(stream, {"a": a, "b": b, "c": c}[self._preloaded], target)
        own, other = (a, b) if fit.side == "a" else (b, a)
        other = target if self._in_place else other
        scalars = {"alpha": alpha, "beta": beta} if finish is None else {"alpha": 1, "beta": 0}
        for x, y, z in batch_offsets(fit.problem.batch, self._strides):
            self._call(
                {"a": own + x, "b": other + y, "c": target + z, **scalars}, scratch + self._sums_bytes, stream
            )
        if self._mirror is not None:
            self._mirror(stream, target, target)
        if finish is not None:
            finish.run((target, target, c, out, alpha, beta, scratch + self._finish_offset, stream, extras))
