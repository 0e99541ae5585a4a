"""Makes a fork safe while other threads are inside gemmsmith.

Those threads are not in the child, so a lock that one of them held would never be released there. The child
frees our own locks. What cannot be left half done, the fork waits for: imports, and what `waits_for` names.
"""

from __future__ import annotations

import _imp
import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

# An import that takes longer is probably waiting for the thread that forks.
_PATIENCE_SECONDS = 30

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_guards: list[Callable[[], AbstractContextManager[Any]]] = []
_forking = threading.local()


def lock() -> threading.Lock:
    """A `threading.Lock`. What it guards must be usable however far its holder had got."""
    made = threading.Lock()
    _locks.add(made)
    return made


def waits_for(guard: Callable[[], AbstractContextManager[Any]]) -> None:
    """Every fork happens inside `with guard()`."""
    _guards.append(guard)


def _hold() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            guards = _guards.copy()
            for guard in guards:
                held.enter_context(guard())
            # No import begins while this is held.
            _imp.acquire_lock()
            held.callback(_imp.release_lock)
            frames = sys._current_frames()
            del frames[threading.get_ident()]
            is_quiet = guards == _guards and not any(map(_imports_for_us, frames.values()))
            if is_quiet or time.monotonic() > deadline:
                _forking.held = held.pop_all()
                return
        time.sleep(0.002)


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether a thread is in an import that our code began. Most of our modules load on first use."""
    is_importing = False
    while frame is not None:
        if is_importing and _is_ours(frame.f_globals.get("__name__")):
            return True
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return False


def _is_ours(module_name: object) -> bool:
    return str(module_name).partition(".")[0] == "gemmsmith"


def _release() -> None:
    # There is nothing to release if `_hold` was interrupted.
    vars(_forking).pop("held", ExitStack()).close()


def _start_child() -> None:
    _release()
    for each in _locks:
        each._at_fork_reinit()
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 gives each `cached_property` one lock for all the instances of its class."""
    modules = [module for name, module in sys.modules.items() if _is_ours(name) and module]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property) and _is_ours(kind.__module__):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    # These have hooks of their own. Imported while a fork waits, they would release what they never took.
    for _name in ("logging", "concurrent.futures.thread"):
        importlib.import_module(_name)
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_start_child)
