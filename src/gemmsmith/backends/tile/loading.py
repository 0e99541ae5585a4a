"""Finds a library kernel in the cache, or traces and compiles it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from gemmsmith.core.targets import Target
from gemmsmith.runtime.gpu import Function, Gpu, nearest_target

if TYPE_CHECKING:
    from gemmsmith.ir import machine


def load(gpu: Gpu, module: str, *config: object) -> Function:
    """The kernel that `kernel(*config)` makes in `gemmsmith.kernels.<module>`.

    "MODULE:FUNCTION" names another function.

    `repr` must tell configs apart.
    """
    return gpu.load(f"{module}{config!r}", lambda: lowered(nearest_target(gpu), module, *config))


def lowered(target: Target, module: str, *config: object) -> machine.Kernel:
    # Imported here, so that a call whose kernels are cached loads neither the language nor the compiler.
    from gemmsmith.compiler.driver import lower
    from gemmsmith.compiler.options import Options

    name, _, function = module.partition(":")
    program = getattr(importlib.import_module(f"gemmsmith.kernels.{name}"), function or "kernel")(
        *config
    ).program
    # Library kernels spell out their roles and their use of TMA.
    # Each back end refuses the sizes that would crowd its kernel's integers.
    return lower(program, target, Options(warp_specialise=False, tma=False, strict_overflow=True))
