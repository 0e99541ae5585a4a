"""Aliases for the modules that older pickles of tile kernels name. Only unpickling imports this."""

import importlib
import sys

# Each old module, and the one of `gemmsmith.tile_jit` that has its names.
_MODULES = {
    "autotune": "autotune",
    "interface": "interface",
    "jit": "jit",
    "kernel": "kernel",
    "keys": "keys",
    "pass_configs": "kernel",
    "profiler": "profiler",
    "samples": "profiler",
    "variants": "kernel",
}
for _old, _new in _MODULES.items():
    sys.modules[f"{__name__}.{_old}"] = importlib.import_module(f"gemmsmith.tile_jit.{_new}")
