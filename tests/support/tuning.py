"""A back end whose candidates take set times and make set mistakes, and a clock that reads those times."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest

from gemmsmith.arrays.numpy import host_array
from gemmsmith.backends.cpu import backend as blas
from gemmsmith.core.problem import Problem
from gemmsmith.core.view import CPU, View
from gemmsmith.dispatch.tuning import search, store
from gemmsmith.dispatch.tuning.keys import device_key, problem_key
from gemmsmith.dispatch.tuning.records import Record
from gemmsmith.planner.algorithm import Candidate, Refusal
from gemmsmith.runtime import timing

_honest_candidates = blas.candidates


@dataclass
class Entrant:
    estimate: float | Callable[[Problem], float]
    microseconds: float = 100
    # Called after the right result is written, with it, its values before, and the scratch's bytes.
    spoil: Callable[[np.ndarray, np.ndarray, np.ndarray], object] | None = None
    build_error: Exception | None = None


@dataclass
class Rig:
    entrants: dict[str, Entrant] = field(default_factory=dict)
    ran: list[str] = field(default_factory=list)
    now: float = 0
    # Runs a plan's work, given its stream.
    submit: Callable[[int, Callable[[], None]], None] = lambda stream, work: work()
    family: str = "blas"

    def install(self, backend: Any, patch: pytest.MonkeyPatch) -> Rig:
        patch.setattr(backend, "candidates", self.candidates)
        patch.setattr(backend, "restore", self.restore)
        patch.setattr(backend, "variants", self.candidates, raising=False)
        patch.setattr(timing, "ROTATED_BYTES", 30_000)
        return self

    def keep_time(self, patch: pytest.MonkeyPatch) -> Rig:
        patch.setattr(search, "clock_for", lambda problem, stream: self)
        return self

    def candidates(self, problem, gpu):
        return [self.restore(problem, gpu, name, {}) for name in self.entrants]

    def restore(self, problem, gpu, name, knobs):
        if name not in self.entrants or knobs:
            return Refusal(self.family, name, "it is gone")
        estimate = self.entrants[name].estimate
        estimate = estimate(problem) if callable(estimate) else estimate
        return Candidate(self.family, name, {}, estimate, "rigged", lambda: _Plan(self, name, problem))

    def prepare(self, calls):
        def stopwatch(seconds):
            start = self.now
            calls[0]()
            count = max(int(seconds / (self.now - start)), 1)
            return timing.Turn(count, count * (self.now - start))

        return stopwatch


class _Plan:
    scratch_bytes = 64

    def __init__(self, rig: Rig, name: str, problem: Problem) -> None:
        self.rig, self.name, self.problem, self.entrant = rig, name, problem, rig.entrants[name]
        if self.entrant.build_error is not None:
            raise self.entrant.build_error
        offers = _honest_candidates(replace(problem, device=CPU))
        self.honest = next(offer for offer in offers if isinstance(offer, Candidate)).build()

    def run(self, values):
        a, b, c, out, alpha, beta, scratch, stream, _ = values
        operand, shape = self.problem.operands()["out"]
        result = host_array(View(out, shape, operand.strides, operand.dtype, CPU))
        borrowed = host_array(View(scratch, (8,), (1,), self.problem.accumulator, CPU))

        def work():
            before, room = result.copy(), np.empty(self.honest.scratch_bytes + 256, np.uint8)
            self.honest.run((a, b, c, out, alpha, beta, room.ctypes.data + -room.ctypes.data % 256, 0, ()))
            self.rig.ran.append(self.name)
            self.rig.now += self.entrant.microseconds / 1e6
            if self.entrant.spoil is not None:
                self.entrant.spoil(result, before, borrowed)
            borrowed[...] = 0

        self.rig.submit(stream, work)


def use_empty_cache(folder, patch: pytest.MonkeyPatch) -> None:
    patch.setenv("GEMMSMITH_CACHE_DIR", str(folder))
    store.announce_change()


def record_for(problem: Problem, name: str, gpu=None, /, **fields) -> Record:
    family = "blas" if gpu is None else "tile"
    return Record(device_key(gpu), problem_key(problem), None, family, name, {}, 12.5, "0.1.0")._replace(
        **fields
    )
