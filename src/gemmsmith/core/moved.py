"""Modules that pickles of earlier releases name, and that have since moved."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

# Each with the modules in which its names now are. A package needs an entry too.
MOVED: dict[str, tuple[str, ...]] = {
    "api.accelerate": ("torch.routing", "torch.models"),
    "api.calls": (),
    "api.calls.grouped": ("api.lists",),
    "api.calls.lists": ("api.stored",),
    "api.calls.matmul": ("api.products",),
    "api.calls.ragged": ("api.products",),
    "api.calls.structured": ("api.structured",),
    "api.plans.fixed": ("api.stored",),
    "api.plans.grouped": ("api.stored", "api.planning"),
    "api.plans.plan": ("api.stored",),
    "api.plans.verbs": ("api.planning",),
    "core.ragged": ("core.problem",),
    "language.vocabulary.assumptions": ("language",),
    "language.vocabulary.atomics": ("language",),
    "language.vocabulary.movement": ("language",),
    "language.vocabulary.reductions": ("language",),
    "language.vocabulary.roles": ("language",),
    "products": (),
    "products.caller": ("api.stored",),
    "products.diagnosis": ("accuracy.diagnosis",),
    "products.request": ("api.stored",),
}


class _Moved(ModuleType):
    """Imports nothing until one of its names is wanted."""

    def __getattr__(self, name: str) -> Any:
        for home in () if name.startswith("__") else MOVED[self.__name__.removeprefix("gemmsmith.")]:
            if hasattr(module := importlib.import_module(f"gemmsmith.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


sys.modules.update({f"gemmsmith.{name}": _Moved(f"gemmsmith.{name}") for name in MOVED})
