"""`ambient.precision` and `ambient.batch_invariant` are the current defaults, and `ambient.is_simulating`
says whether host arrays stand for a GPU's.

`torch.compile` cannot read a context variable, but it guards on a module's attribute. So it reads these at
every call, and code that was traced under one default never runs under another.
"""

from collections.abc import Callable
from typing import Any

from gemmsmith.runtime.gpu import default_batch_invariant, default_precision, setting

_DEFAULTS: dict[str, Callable[[], Any]] = {
    "precision": default_precision,
    "batch_invariant": default_batch_invariant,
    "is_simulating": lambda: bool((current := setting()) and current.simulation),
}


def __getattr__(name: str) -> Any:
    if name not in _DEFAULTS:
        raise AttributeError(name)
    return _DEFAULTS[name]()
