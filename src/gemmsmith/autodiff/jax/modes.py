"""Makes `gs.precision`, `gs.batch_invariant` and `gs.simulate` part of the key of `jax.jit`'s caches."""

from __future__ import annotations

import functools
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from gemmsmith.core.precision import Mode
from gemmsmith.runtime.gpu import Setting, simulation


@functools.cache
def _jit_context(option: str) -> Any:
    return sys.modules["jax"].make_user_context(default_value=getattr(Setting(), option))


def _has_jit_context() -> bool:
    return hasattr(sys.modules.get("jax"), "make_user_context")


def telling_jax(option: str, value: object) -> AbstractContextManager[Any]:
    return _jit_context(option)(value) if _has_jit_context() else nullcontext()


def traced_simulation() -> Any:
    """The present simulated GPU, if JAX files the trace under it.

    JAX's own record may be another task's, or be left over from a block that was interrupted.
    """
    is_filed = _has_jit_context() and _jit_context("simulation").value is simulation()
    return simulation() if is_filed else None


def safe_to_trace(mode: Mode, is_invariant: bool) -> tuple[Mode, bool]:
    """The defaults, if JAX will file the trace under them. Otherwise those that keep every promise.

    They differ where JAX was imported inside the block, and between tasks that share a thread.
    """
    if not _has_jit_context():
        return "native", is_invariant
    is_filed = _jit_context("precision").value == mode
    return mode if is_filed else "native", is_invariant or _jit_context("batch_invariant").value
