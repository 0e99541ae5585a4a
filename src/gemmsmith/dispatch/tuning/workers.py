"""Fills the kernel cache from other processes, because lowering a kernel holds the interpreter's lock.

A worker is a fresh interpreter that imports only this module: the user's script needs no `__main__` guard,
and no worker opens the card. Whatever goes wrong here costs only time, since the caller then builds every
plan itself.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from gemmsmith.backends.blas import threads
from gemmsmith.backends.protocol import Candidate, Knobs, log
from gemmsmith.core.problem import Problem
from gemmsmith.dispatch import families
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.runtime import binaries
from gemmsmith.runtime.card import Card
from gemmsmith.runtime.gpu import Function, Gpu
from gemmsmith.runtime.idle import IdleGpu

if TYPE_CHECKING:
    from gemmsmith.ir import machine

_MOST_WORKERS = 16
# Starting a worker takes about as long as one build.
_FEWEST_JOBS_EACH = 2


class _Job(NamedTuple):
    problem: Problem
    name: str
    knobs: Knobs


class _NotCachedError(Exception):
    pass


@dataclass(frozen=True, eq=False)
class _AbsentCard(IdleGpu):
    """Loading a kernel only puts it in the disk cache."""

    architecture: str
    # If given, it gains the keys of the kernels that are not on disk, and nothing is compiled.
    missing: set[str | None] | None = None

    def load(self, key: str | None, build: Callable[[], machine.Kernel]) -> Function:
        def build_or_note() -> machine.Kernel:
            if self.missing is None:
                return build()
            self.missing.add(key)
            raise _NotCachedError

        with suppress(_NotCachedError):
            binaries.obtain(key, build_or_note, self.target.name, self.architecture)
        return super().load(key, build)


def processors() -> int:
    """Limits on BLAS threads do not count: they are usually set to leave room for other processes."""
    return min(threads.cores(), _MOST_WORKERS)


def fill_cache(gpu: Gpu | None, entries: Iterable[tuple[Problem, Candidate]], progress: Progress) -> None:
    """Compiles the candidates' kernels that are not on disk yet, if there are enough to be worth it."""
    if not isinstance(gpu, Card) or not sys.executable or getattr(sys, "frozen", False):
        return
    jobs = [_Job(problem, each.name, dict(each.knobs)) for problem, each in entries if each.family == "tile"]
    if not jobs:
        return
    card = _AbsentCard.like(gpu, architecture=gpu.architecture)
    jobs = list(_with_new_kernels(jobs, card, progress))
    count = min(processors(), len(jobs) // _FEWEST_JOBS_EACH)
    if count > 1:
        try:
            _run_workers(card, [jobs[i::count] for i in range(count)], progress)
        except (OSError, pickle.PicklingError) as error:
            log.debug("kernels are built in this process, since workers failed: %s", error)


def _with_new_kernels(jobs: Sequence[_Job], card: _AbsentCard, progress: Progress) -> Iterator[_Job]:
    """The jobs that need a kernel which neither the disk nor an earlier job has."""
    missing: set[str | None] = set()
    for done, job in enumerate(jobs):
        progress("looking in the cache", done, len(jobs))
        known = len(missing)
        _build(job, replace(card, missing=missing))
        if len(missing) > known:
            yield job


def _build(job: _Job, card: _AbsentCard) -> None:
    try:
        offer = families.restore("tile", job.problem, card, job.name, job.knobs)
        if isinstance(offer, Candidate):
            offer.build()
    except Exception as error:
        log.debug("%s %s cannot be built ahead: %r", job.name, job.knobs, error)


def _run_workers(card: _AbsentCard, shares: list[list[_Job]], progress: Progress) -> None:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    # Every worker writes a byte to this one pipe for each job. It ends when the last of them has.
    read_end, write_end = os.pipe()
    with ExitStack() as stack, open(read_end, "rb", buffering=0) as ticks:
        inputs = []
        with open(write_end, "wb") as shared:
            for _ in shares:
                worker = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=shared, stderr=subprocess.DEVNULL, env=environment
                )
                inputs.append(stack.enter_context(worker).stdin)
                stack.callback(worker.kill)
        for pipe, share in zip(filter(None, inputs), shares, strict=True):
            with pipe:
                pickle.dump((card, share), pipe)
        total = sum(map(len, shares))
        for done, _ in enumerate(iter(lambda: ticks.read(1), b""), 1):
            progress("compiling", min(done, total), total)


def serve() -> None:
    """A worker's whole life. It ends early if its parent has gone."""
    card, jobs = pickle.load(sys.stdin.buffer)
    with suppress(OSError):
        for job in jobs:
            _build(job, card)
            os.write(sys.stdout.fileno(), b".")
