"""Algorithms that take set times and make set mistakes, and a clock that reads those times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from gemmsmith.arrays.numpy import host_array
from gemmsmith.arrays.storage import host_memory
from gemmsmith.backends.cpu.algorithms import DENSE
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import CPU, View
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning import search, store
from gemmsmith.dispatch.tuning.keys import device_key, problem_key
from gemmsmith.dispatch.tuning.records import Record
from gemmsmith.planner.algorithm import Algorithm, Candidate, offer
from gemmsmith.planner.builder import scalar_ref
from gemmsmith.planner.steps import Ref, bind
from gemmsmith.runtime import timing


@dataclass
class Entrant:
    estimate: float | Callable[[Problem], float]
    microseconds: float = 100
    # Called after the right result is written, with it, its values before, and the scratch's bytes.
    spoil: Callable[[np.ndarray, np.ndarray, np.ndarray], object] | None = None
    build_error: BaseException | None = None
    refusal: str | None = None


@dataclass
class Rig:
    """Stands in for the algorithms of one family."""

    entrants: dict[str, Entrant] = field(default_factory=dict)
    ran: list[str] = field(default_factory=list)
    now: float = 0
    # Runs a plan's work, given its stream.
    submit: Callable[[int, Callable[[], None]], None] = lambda stream, work: work()
    family: str = "blas"

    def install(self, patch: pytest.MonkeyPatch) -> Rig:
        others = families.algorithms

        def algorithms(family, problem):
            rigged = [_Rigged(self, name) for name in self.entrants]
            return rigged if family == self.family else others(family, problem)

        patch.setattr(families, "algorithms", algorithms)
        patch.setattr(timing, "ROTATED_BYTES", 30_000)
        return self

    def keep_time(self, patch: pytest.MonkeyPatch) -> Rig:
        patch.setattr(search, "clock_for", lambda problem, stream: self)
        return self

    def prepare(self, calls):
        def stopwatch(seconds):
            start = self.now
            calls[0]()
            count = max(int(seconds / (self.now - start)), 1)
            return timing.Turn(count, count * (self.now - start))

        return stopwatch


class _Rigged(Algorithm):
    def __init__(self, rig: Rig, name: str) -> None:
        self.rig, self.family, self.name, self.entrant = rig, rig.family, name, rig.entrants[name]

    def reject(self, problem, gpu):
        return self.entrant.refusal

    def emit(self, plan, problem, knobs):
        estimate = self.entrant.estimate
        values = {each.name: Ref(each.name) for each in (*problem.inputs, *problem.outputs)}
        values |= {name: scalar_ref(problem, name) for name in ("alpha", "beta")}
        plan.call(
            self.name,
            lambda: self._loaded(problem, list(values)),
            [plan.scratch("borrowed", 64), *values.values()],
            estimate(problem) if callable(estimate) else estimate,
            "rigged",
        )

    def _loaded(self, problem: Problem, names: list[str]):
        if self.entrant.build_error is not None:
            raise self.entrant.build_error
        offers = (offer(each, replace(problem, device=CPU), None) for each in DENSE)
        honest = next(each for each in offers if isinstance(each, Candidate)).plan
        run, (operand, shape) = bind(honest, None, names), problem.operands()["out"]

        def start(stream, scratch, *values):
            result = host_array(View(values[names.index("out")], shape, operand.strides, operand.dtype, CPU))
            borrowed = host_array(View(scratch, (8,), (1,), problem.accumulator, CPU))

            def work():
                before, (_owner, room) = result.copy(), host_memory(honest.scratch_bytes)
                run(0, [*values, room])
                self.rig.ran.append(self.name)
                self.rig.now += self.entrant.microseconds / 1e6
                if self.entrant.spoil is not None:
                    self.entrant.spoil(result, before, borrowed)
                borrowed[...] = 0

            self.rig.submit(stream, work)

        return start


def use_empty_cache(folder, patch: pytest.MonkeyPatch) -> None:
    patch.setenv("GEMMSMITH_CACHE_DIR", str(folder))
    store.announce_change()


def record_for(problem: Problem, name: str, gpu=None, /, **fields) -> Record:
    family = "blas" if gpu is None else "tile"
    return Record(device_key(gpu), problem_key(problem), None, family, name, {}, 12.5, "0.1.0")._replace(
        **fields
    )
