"""Fills the kernel cache from other processes, because lowering a kernel holds the interpreter's lock.

A worker is a fresh interpreter that imports only this module: the user's script needs no `__main__` guard,
and no worker opens the GPU. Whatever goes wrong here costs only time, since the caller then builds every
plan itself.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, NoReturn

from gemmsmith.backends.cpu import threads
from gemmsmith.core.targets import Target
from gemmsmith.dispatch.tuning.progress import Progress
from gemmsmith.planner.algorithm import Candidate, log
from gemmsmith.planner.steps import Kernel
from gemmsmith.runtime import binaries
from gemmsmith.runtime.card import Card
from gemmsmith.runtime.protocols import Gpu, nearest_target

_MOST_WORKERS = 16
# Starting a worker takes about as long as one build.
_FEWEST_JOBS_EACH = 2


class _Job(NamedTuple):
    kernel: Kernel
    target: Target
    architecture: str

    def is_cached(self) -> bool:
        def missing() -> NoReturn:
            raise LookupError

        with suppress(LookupError):
            return bool(binaries.obtain(self.kernel.key, missing, self.target.name, self.architecture))
        return False

    def build(self) -> None:
        try:
            binaries.obtain(
                self.kernel.key, lambda: self.kernel.lower(self.target), self.target.name, self.architecture
            )
        except Exception as error:
            log.debug("%s cannot be built ahead: %r", self.kernel.key, error)


def processors() -> int:
    """Limits on BLAS threads do not count: they are usually set to leave room for other processes."""
    return min(threads.cores(), _MOST_WORKERS)


def fill_cache(gpu: Gpu | None, candidates: Iterable[Candidate], progress: Progress) -> None:
    """`compile_kernels` for the plans of our own candidates."""
    ours = (each for each in candidates if each.family == "tile")
    compile_kernels(gpu, (kernel for each in ours for kernel in each.plan.kernels()), progress)


def compile_kernels(gpu: Gpu | None, wanted: Iterable[Kernel], progress: Progress) -> None:
    """Compiles those that are not on disk yet, if there are enough to be worth it."""
    if not isinstance(gpu, Card) or not sys.executable or getattr(sys, "frozen", False):
        return
    kernels = {x.key: x for x in wanted}
    jobs = []
    for done, kernel in enumerate(kernels.values()):
        progress("looking in the cache", done, len(kernels))
        job = _Job(kernel, nearest_target(gpu), gpu.architecture)
        jobs += [] if job.is_cached() else [job]
    count = min(processors(), len(jobs) // _FEWEST_JOBS_EACH)
    if count > 1:
        try:
            _run_workers([jobs[i::count] for i in range(count)], progress)
        except (OSError, pickle.PicklingError) as error:
            log.debug("kernels are built in this process, since workers failed: %s", error)


def _run_workers(shares: Sequence[list[_Job]], progress: Progress) -> None:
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
                pickle.dump(share, pipe)
        total = sum(map(len, shares))
        for done, _ in enumerate(iter(lambda: ticks.read(1), b""), 1):
            progress("compiling", min(done, total), total)


def serve() -> None:
    """A worker's whole life. It ends early if its parent has gone."""
    jobs = pickle.load(sys.stdin.buffer)
    with suppress(OSError):
        for job in jobs:
            job.build()
            os.write(sys.stdout.fileno(), b".")
