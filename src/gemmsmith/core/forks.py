"""Locks that a forked child finds free. The thread that held one is not in the child, and never lets go."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any

_PREFIX = "gemmsmith."
_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def lock() -> threading.Lock:
    """A `threading.Lock`. What it guards must be usable however far its holder had got."""
    made = threading.Lock()
    _locks.add(made)
    return made


def _free_locks() -> None:
    for each in _locks:
        each._at_fork_reinit()
    # Back ends are imported on first use. One that another thread had begun must be begun again.
    importing = sys.modules["_frozen_importlib"]._module_locks
    for name in [name for name in importing if name.startswith(_PREFIX)]:
        del importing[name]
        if name in sys.modules and getattr(sys.modules[name].__spec__, "_initializing", False):
            del sys.modules[name]
    if sys.version_info < (3, 12):
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 gives each `cached_property` one lock for all the instances of its class."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_PREFIX) and module]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, functools.cached_property):
                vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks)
