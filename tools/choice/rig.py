"""Times many candidates on many products, in a few milliseconds each. It needs a GPU and PyTorch.

Other processes compile the kernels while the first products are timed. Every result is checked first.
"""

from __future__ import annotations

import itertools
import math
import multiprocessing
import os
import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from gemmsmith.bench.case import Case
from gemmsmith.bench.problems import problem_of
from gemmsmith.core.integers import round_up
from gemmsmith.core.targets import TARGETS
from gemmsmith.dispatch import families
from gemmsmith.planner.algorithm import Candidate, Family, Knobs, offer
from gemmsmith.planner.steps import Kernel, bind
from gemmsmith.runtime import binaries, graphs, streams, timing
from gemmsmith.runtime.card import card

_ARENA_BYTES = 3 << 30
_NAMES = ("a", "b", "out", "alpha", "scale_a", "scale_b")
_GRAPH_MICROSECONDS, _MOST_LAUNCHES, _ROUNDS = 250, 64, 3
# Long enough for the power limit to set the clock.
_SUSTAINED_SECONDS = 0.01
_THROTTLING_FLOPS_PER_MICROSECOND = 450e6


class Entry(NamedTuple):
    family: Family
    name: str
    # None stands for the untuned ones.
    knobs: Knobs | None = None


class Timing(NamedTuple):
    entry: Entry
    # In microseconds: among the others in short turns, and if it was a finalist, in long turns of its own.
    burst: float
    sustained: float | None


def _build(kernel: Kernel) -> tuple[str, str | None]:
    target = TARGETS["sm_90a"]
    try:
        binaries.obtain(kernel.key, lambda: kernel.lower(target), target.name, target.name)
    except Exception as error:
        return kernel.key, repr(error)
    return kernel.key, None


class Rig:
    def __init__(self) -> None:
        # Forked before CUDA starts.
        self._pool = multiprocessing.get_context("fork").Pool(max(len(os.sched_getaffinity(0)) - 1, 1))
        self.gpu = card(0, None)
        self._stream = streams.Stream(self.gpu.device)
        halves = torch.randn(_ARENA_BYTES // 2, device="cuda", dtype=torch.bfloat16)
        self._inputs = {2: halves, 1: halves.to(torch.float8_e4m3fn)}
        self._results, self._scales = torch.empty_like(halves), torch.ones(1 << 20, device="cuda")
        self._scratch = torch.empty(1 << 30, device="cuda", dtype=torch.uint8)
        torch.cuda.synchronize()

    def run(
        self, jobs: Iterable[tuple[Case, Sequence[Entry]]], finalists: int
    ) -> Iterator[tuple[Case, list[Timing]]]:
        """Entries that cannot serve are left out. A wrong result or a kernel that does not build raises."""
        planned, builds = [], {}
        for case, entries in jobs:
            problem = problem_of(case, self.gpu.device)
            offers = [
                offer(algorithm, problem, self.gpu, entry.knobs)
                for entry in entries
                for algorithm in families.algorithms(entry.family, problem)
                if algorithm.name == entry.name
            ]
            able = [each for each in offers if isinstance(each, Candidate)]
            for kernel in (kernel for each in able for kernel in each.plan.kernels()):
                if kernel.key not in builds:
                    builds[kernel.key] = self._pool.apply_async(_build, (kernel,))
            planned.append((case, able))
        print(f"{sum(len(able) for _, able in planned)} timings of {len(builds)} kernels", flush=True)
        for case, able in planned:
            for kernel in (kernel for each in able for kernel in each.plan.kernels()):
                if failure := builds[kernel.key].get()[1]:
                    raise RuntimeError(f"{kernel.key}: {failure}")
            with torch.cuda.stream(torch.cuda.ExternalStream(self._stream.handle)):
                yield case, self._race(case, able, finalists)

    def _race(self, case: Case, able: Sequence[Candidate], finalists: int) -> list[Timing]:
        inputs, size = self._inputs[case.dtype.itemsize], case.dtype.itemsize
        a, b, out = (round_up(x.size, 512) for x in case.operands[:3])
        sets = min(
            math.ceil(timing.ROTATED_BYTES / ((a + b) * size + 2 * out)), len(inputs) // max(a + b, out)
        )
        start, scales, scratch = inputs.data_ptr(), self._scales.data_ptr(), self._scratch.data_ptr()
        values = [
            (first, first + a * size, self._results.data_ptr() + 2 * n * out, 1.0, scales, scales, scratch)
            for n in range(sets)
            for first in [start + n * (a + b) * size]
        ]
        left, right = (
            inputs.as_strided(x.shape, x.strides, offset).to(torch.bfloat16)
            for x, offset in zip(case.operands, (0, a), strict=False)
        )
        expected = left @ right
        result = self._results[: expected.numel()].view(expected.shape)
        least = min(each.microseconds for each in able)
        launches = min(round_up(math.ceil(_GRAPH_MICROSECONDS / least), sets), max(_MOST_LAUNCHES, sets))
        recorded, errors = [], []
        for each in able:
            run = bind(each.plan, self.gpu, _NAMES)
            result.fill_(math.nan)
            run(self._stream.handle, values[0])
            errors.append(torch.linalg.vector_norm(result.sub_(expected), math.inf))
            with graphs.capture(self.gpu.device, self._stream.handle) as graph:
                for frame in itertools.islice(itertools.cycle(values), launches):
                    run(self._stream.handle, frame)
            recorded.append(graph)
        for each, error in zip(able, torch.stack(errors).tolist(), strict=True):
            # Two roundings of a sum of up to eight standard deviations.
            if not error <= math.sqrt(case.k) / 16:
                raise RuntimeError(f"{case}: {each.name} {each.knobs} is off by {error}")
        bursts = [x / launches for x in self._times(recorded, 1, _ROUNDS)]
        order = sorted(range(len(able)), key=lambda n: (able[n].family == "tile", bursts[n]))[:finalists]
        if 2 * case.m * case.n * case.k / min(bursts) < _THROTTLING_FLOPS_PER_MICROSECOND:
            order = []
        replays = math.ceil(_SUSTAINED_SECONDS * 1e6 / min(bursts) / launches)
        long = dict(zip(order, self._times([recorded[n] for n in order], replays, _ROUNDS), strict=True))
        return [
            Timing(Entry(x.family, x.name, x.knobs), burst, long[n] / launches if n in long else None)
            for n, (x, burst) in enumerate(zip(able, bursts, strict=True))
        ]

    def _times(self, recorded: Sequence[graphs.Graph], replays: int, rounds: int) -> list[float]:
        """Each graph's median microseconds, in shuffled turns that follow each other with no pause."""
        count = len(recorded)
        turns = [n for seed in range(rounds) for n in random.Random(seed).sample(range(count), count)]
        events = [streams.Event(self.gpu.device) for _ in range(len(turns) + 1)]
        for graph in recorded[:1]:
            graph.replay()
        events[0].record(self._stream.handle)
        for number, event in zip(turns, events[1:], strict=True):
            for _ in range(replays):
                recorded[number].replay()
            event.record(self._stream.handle)
        seconds = [end.seconds_since(start) for start, end in itertools.pairwise(events)]
        own = [[x for n, x in zip(turns, seconds, strict=True) if n == number] for number in range(count)]
        return [1e6 * statistics.median(x) / replays for x in own]
