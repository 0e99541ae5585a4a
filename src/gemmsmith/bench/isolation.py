"""Runs work in a separate process, and replaces it when something breaks it.

After a kernel faults, every later CUDA call in its process fails, and a kernel that hangs never returns.
Neither may cost the work that follows.
"""

from __future__ import annotations

import logging
import multiprocessing
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple, TypeVar

from gemmsmith.api.simulate import simulate
from gemmsmith.core.errors import Error
from gemmsmith.core.view import CPU, Device
from gemmsmith.dispatch.tuning.progress import Progress, silent
from gemmsmith.runtime import streams
from gemmsmith.runtime.gpu import Gpu, gpu_for, lowered_to

_Result = TypeVar("_Result")
# A new process imports everything and opens the card before its work can begin.
_START_SECONDS = 120
# `poll` counts milliseconds in 32 bits.
_LONGEST_WAIT = 2_000_000


class BrokenError(Error):
    """The work hung, crashed its process, or left the card unusable."""


class Place(NamedTuple):
    """A device. With a `target`, the CPU simulates that generation, and a card keeps to its instructions."""

    device: Device
    target: str | None = None

    @contextmanager
    def entered(self) -> Iterator[Gpu | None]:
        with ExitStack() as stack:
            if self.target is not None:
                stack.enter_context(simulate(self.target) if self.device == CPU else lowered_to(self.target))
            yield gpu_for(self.device)


class Worker:
    """A process that starts when it is first needed. `time_limit` is the longest silence, in seconds."""

    def __init__(self, place: Place, time_limit: float | None) -> None:
        self._place = place
        self._time_limit = None if time_limit is None or time_limit > _LONGEST_WAIT else time_limit
        self._running: tuple[BaseProcess, Connection] | None = None

    def call(self, work: Callable[[Gpu | None, Progress], _Result], progress: Progress = silent) -> _Result:
        """`work` must pickle. Its `Error` is raised here, unless a `BrokenError` says more."""
        try:
            connection = self._connection()
            connection.send(work)
            while (message := self._receive(connection, self._time_limit))[0] == "progress":
                progress(*message[1:])
        except BaseException:
            self.close()
            raise
        kind, value, damage = message
        if damage is not None:
            self.close()
            raise BrokenError(damage)
        if kind == "raised":
            raise value
        result: _Result = value
        return result

    def close(self) -> None:
        if self._running is not None:
            (process, connection), self._running = self._running, None
            process.kill()
            process.join()
            connection.close()

    def _connection(self) -> Connection:
        if self._running is None:
            # A forked process cannot use CUDA.
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._place), daemon=True)
            process.start()
            theirs.close()
            self._running = process, ours
            self._receive(ours, _START_SECONDS)
        return self._running[1]

    def _receive(self, connection: Connection, seconds: float | None) -> Any:
        try:
            if not connection.poll(seconds):
                raise BrokenError(f"it did not finish in {seconds:g} s")
            return connection.recv()
        except (EOFError, ConnectionError):
            assert self._running is not None
            process = self._running[0]
            process.join()
            raise BrokenError(f"its process ended with status {process.exitcode}") from None


def _serve(connection: Connection, place: Place) -> None:
    # Ctrl-C is for the parent, which then ends this process. The parent also does the reporting.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("gemmsmith").addHandler(logging.NullHandler())

    def progress(stage: str, done: int, total: int) -> None:
        connection.send(("progress", stage, done, total))

    with place.entered() as gpu, suppress(EOFError, ConnectionError):
        connection.send(("ready",))
        while True:
            work = connection.recv()
            try:
                outcome = "returned", work(gpu, progress)
            except Error as error:
                outcome = "raised", error
            connection.send((*outcome, damage_to(place.device)))


def damage_to(device: Device) -> str | None:
    """The error that a kernel left on a card, if there is one."""
    try:
        if device.kind == "cuda":
            streams.synchronize(device)
    except Error as error:
        return str(error)
    return None
