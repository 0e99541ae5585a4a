"""Shares tasks that release the GIL among this process's cores."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

_Item = TypeVar("_Item")

_LIMITS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS")
# Waking a thread takes about as long as this much work.
_MICROSECONDS_PER_THREAD = 120
# The caller submits them one by one, so beyond some number, another thread only delays the end.
_MICROSECONDS_TO_SUBMIT = 15


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count() -> int:
    """The cores, within BLAS's present limit and the first one that the environment sets."""
    # The largest, since some packages bundle a BLAS that has no threads.
    most = min(cores(), max((each.num_threads or 1 for each in _blas_libraries()), default=cores()))
    for name in _LIMITS:
        limit = os.environ.get(name, "").partition(",")[0].strip()  # OpenMP allows one count per level.
        if limit.isdecimal() and int(limit) > 0:
            return min(most, int(limit))
    return most


def worth(microseconds: float) -> int:
    """The threads to share work that takes one thread so long."""
    most = int(
        min(microseconds / _MICROSECONDS_PER_THREAD, math.sqrt(microseconds / _MICROSECONDS_TO_SUBMIT))
    )
    return min(count(), most) if most > 1 else 1


@functools.cache
def _blas_libraries() -> list[Any]:
    """`threadpoolctl` limits a library by setting its count, so reading that follows every such limit."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def for_each(task: Callable[[_Item], object], items: Sequence[_Item]) -> None:
    """Runs `task` on every item. The caller works too, so a busy pool delays nothing."""
    if len(items) == 1:
        task(items[0])
        return
    waiting = list(reversed(items))
    errors: list[Exception] = []

    def work() -> None:
        while True:
            try:
                item = waiting.pop()
            except IndexError:
                return
            task(item)

    def assist(busy: threading.Lock) -> None:
        with busy:
            try:
                work()
            except Exception as error:
                errors.append(error)

    # Not futures: `submit` can queue its work and then raise, and that work would be waited for by nobody.
    helpers = [threading.Lock() for _ in range(min(count(), len(items)) - 1)]
    try:
        # No thread starts once the interpreter is exiting, or at the system's limit.
        with contextlib.suppress(RuntimeError):
            for busy in helpers:
                _pool().submit(assist, busy)
        work()
    finally:
        # Even on an interrupt, no helper may still be writing when the caller frees the arrays.
        waiting.clear()
        for busy in helpers:
            with busy:
                pass
    if errors:
        raise errors[0]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gemmsmith")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of its parent's threads.
