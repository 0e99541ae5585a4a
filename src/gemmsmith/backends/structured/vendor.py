"""A vendor's structured routine as an algorithm: one call for each matrix, and the passes around it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from gemmsmith.backends.cpu.routines import PREFIXES, batch_offsets
from gemmsmith.backends.structured import table
from gemmsmith.backends.structured.expansion import Expansion, Passes, emit_mirror, result_bytes
from gemmsmith.backends.structured.table import Routine, Settings, Side
from gemmsmith.core.problem import Operand, Problem
from gemmsmith.planner.algorithm import Algorithm, Family, Knobs, Rejected
from gemmsmith.planner.builder import Builder, Staged, scalar_ref, staged
from gemmsmith.planner.steps import Ref, Start

# The CPU has other ways to a larger `gram`.
_MOST_HOST_SUMS_BYTES = 1 << 19


class Vendor(Protocol):
    """BLAS, whose `gpu` is None, or cuBLAS."""

    family: Family
    routines: tuple[Routine, ...]

    def reject(self, gpu: Any) -> str | None: ...

    def title(self, name: str) -> str:
        """The routine's full name, from one such as "dsymm"."""

    def microseconds(self, problem: Problem, work: float, gpu: Any) -> float:
        """The calls' time, where they do this share of the dense product's arithmetic."""

    def workspace_bytes(self, problem: Problem, gpu: Any) -> int: ...

    def call(
        self, problem: Problem, name: str, arguments: dict[str, str | int | None], gpu: Any
    ) -> table.Call:
        """The arguments are in order, with None for those that come with each call."""


@dataclass(frozen=True)
class Fit:
    """A problem, perhaps transposed, whose operand `side` is the routine's "a"."""

    routine: Routine
    problem: Problem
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
    def sums(self) -> Staged | None:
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
        return None if is_direct else staged("sums", problem.product, problem.result_shape, by_columns=True)

    @property
    def target(self) -> Operand:
        return self.problem.out if self.sums is None else self.sums.operand

    @property
    def in_place(self) -> bool:
        """Whether "b" is copied to the target beforehand, and multiplied there."""
        return self.routine.kind == "triangular" and self.other_leading is None

    @property
    def preloaded(self) -> Operand | None:
        """What is copied to the target beforehand."""
        if self.in_place:
            return self.factors[1]
        return self.problem.c if self.sums is None and not self.problem.out_is_c else None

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
        known |= {"ldb": self.other_leading or leading, "ldc": leading, "incb": 1, "incc": 1, **self.settings}
        return {name: known.get(name) for name in self.routine.signature.split()}


def fits(routine: Routine, problem: Problem, side: Side) -> Iterator[Fit]:
    for swap in (False, True):
        seen = problem.transposed() if swap else problem
        own: Side = "a" if routine.kind is None or (side == "a") != swap else "b"
        operand, shape = seen.operands()[own]
        for settings in itertools.islice(
            routine.fit(operand, *shape[-2:]), int(operand.dtype is seen.product)
        ):
            fit = Fit(routine, seen, own, settings)
            if routine.takes("incb") and (own, seen.n) != ("a", 1):
                continue
            if fit.other_leading or routine.kind in (None, "triangular"):
                yield fit


def routines(problem: Problem, vendor: Vendor, passes: Passes) -> list[Algorithm[Problem]]:
    """One for each routine that is meant for the problem's structure and type."""
    letter = PREFIXES.get(problem.product.name, "s")
    meant = (each for each in vendor.routines if table.sides(each, problem) and letter in each.types)
    return [VendorRoutine(routine, vendor, passes) for routine in meant]


class VendorRoutine(Algorithm[Problem]):
    def __init__(self, routine: Routine, vendor: Vendor, passes: Passes) -> None:
        self.family, self.name = vendor.family, routine.name
        self._routine, self._vendor, self._passes = routine, vendor, passes

    def reject(self, problem: Problem, gpu: Any) -> str | None:
        routine = self._routine
        if problem.product.name not in PREFIXES:
            return f"there is no {routine.name} for {problem.product}"
        if problem.batch_invariant:
            return "its order of summation is not fixed, as batch_invariant=True asks"
        if problem.block_scales:
            return "it has no scales for blocks of K"
        diagonals = [table.kind_of(operand) for operand in (problem.a, problem.b)].count("diagonal")
        if diagonals > (routine.kind == "diagonal"):
            return "it would multiply the zeros of a diagonal operand"
        return self._vendor.reject(gpu)

    def emit(self, plan: Builder, problem: Problem, knobs: Knobs) -> None:
        routine = self._routine
        expansions = {
            x: Expansion(problem, kept=[x] if routine.kind else []) for x in table.sides(routine, problem)
        }
        ways = [(each, fit) for side, each in expansions.items() for fit in fits(routine, each.problem, side)]
        if not ways:
            raise Rejected("it cannot take the operands' types, strides or conjugation")

        def microseconds(way: tuple[Expansion, Fit]) -> float:
            self._emit(trial := Builder(plan.any_gpu), *way)
            return trial.finish().microseconds

        expansion, fit = min(ways, key=microseconds) if len(ways) > 1 else ways[0]
        is_plain_gram = routine.kind is None and not problem.a.structure and plan.any_gpu is None
        if is_plain_gram and fit.sums and fit.sums.size > _MOST_HOST_SUMS_BYTES:
            raise Rejected("it would need a temporary as large as the result")
        self._emit(plan, expansion, fit)

    def _emit(self, plan: Builder, expansion: Expansion, fit: Fit) -> None:
        problem, target, gpu = fit.problem, fit.target, plan.any_gpu
        passes, vendor = self._passes, self._vendor
        time = passes.microseconds(1.5 * result_bytes(problem, problem.product), gpu)
        expansion.emit(plan, passes)
        if fit.sums:
            plan.matrices(fit.sums)
        if source := fit.preloaded:
            copies = [f"copies {source.name} to the result first"]
            passes.convert(
                plan, problem.result_shape, source, target, problem.product, time=time, copies=copies
            )
        operands = (fit.factors[0], target if fit.in_place else fit.factors[1], target)
        scalars = (1, 0) if fit.sums else (scalar_ref(problem, "alpha"), scalar_ref(problem, "beta"))
        letters = " ".join(f"{key}={value}" for key, value in fit.arguments.items() if isinstance(value, str))
        plan.call(
            fit.name,
            functools.partial(_calls, fit, operands, vendor, gpu),
            [
                *(Ref(x.name) for x in operands),
                *scalars,
                plan.scratch("workspace", vendor.workspace_bytes(problem, gpu)),
            ],
            vendor.microseconds(problem, fit.routine.work, gpu),
            f"{vendor.title(fit.name)} ({letters})"
            + f" on each of {problem.batch_count} matrices" * bool(problem.batch),
        )
        if fit.routine.kind is None:
            emit_mirror(plan, problem, target, passes, time, "mirrors the half that it writes")
        if fit.sums:
            passes.finish(plan, problem, target, time, copies=["finishes in a second pass"])


def _calls(fit: Fit, operands: tuple[Operand, ...], vendor: Vendor, gpu: Any) -> Start:
    call = vendor.call(fit.problem, fit.name, fit.arguments, gpu)
    strides = [[step * operand.dtype.itemsize for step in operand.batch_strides] for operand in operands]

    def start(stream: int, a: int, b: int, c: int, alpha: Any, beta: Any, workspace: int) -> None:
        for x, y, z in batch_offsets(fit.problem.batch, strides):
            call({"a": a + x, "b": b + y, "c": c + z, "alpha": alpha, "beta": beta}, workspace, stream)

    return start
