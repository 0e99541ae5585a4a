"""The modules around TileLang's language, such as `profiler` and `testing`, under `gemmsmith.`.

They let a whole file port by its imports. Nothing else in the package uses them.
"""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PLUMBING, _TESTING, _TUNER = "compat.plumbing", "compat.testing", "compat.autotuner"
_VERSION_TESTS = " ".join(
    f"requires_cuda_compute_version{mode}" for mode in ("", "_ge", "_gt", "_eq", "_le", "_lt")
)
# Each module, with the names that it takes from each of ours. The first is the package itself.
MODULES: dict[str, dict[str, str]] = {
    "": {
        _PLUMBING: "cdiv next_power_of_2 disable_cache enable_cache set_log_level",
        "language": "DataType Layout",
        _TUNER: "JITKernel",
    },
    "autotuner": {_TUNER: "AutoTuner set_autotune_inputs", "tile_jit.autotune": "autotune"},
    "carver": {},
    "carver.arch": {},
    "carver.arch.driver": {_PLUMBING: "get_num_sms"},
    "contrib": {},
    "contrib.nvcc": {_PLUMBING: "get_target_compute_version parse_compute_version"},
    "language.fp8": {_PLUMBING: "determine_fp8_type determine_torch_fp8_type"},
    "layout": {"language.vocabulary.hints": "Layout make_swizzled_layout"},
    "math": {_PLUMBING: "cdiv next_power_of_2"},
    "profiler": {_PLUMBING: "do_bench", "tile_jit.profiler": "Profiler"},
    "testing": {
        _TESTING: "main set_random_seed torch_assert_close requires_cuda requires_cuda_or_cdna "
        f"requires_package requires_rocm requires_cdna requires_gfx950 {_VERSION_TESTS}"
    },
    "tileop": {},
    "tileop.base": {"language": "GemmWarpPolicy"},
    "transform": {"tile_jit.kernel": "PassConfigKey"},
    "utils": {},
    "utils.tensor": {
        _TESTING: "torch_assert_close",
        _PLUMBING: "get_tensor_supply",
        "tile_jit.profiler": "TensorSupplyType",
    },
}


def lookup(module: str, name: str) -> Any:
    """A name or a submodule of one of `MODULES`, or None."""
    if (inner := f"{module}.{name}".lstrip(".")) in MODULES:
        return sys.modules[f"gemmsmith.{inner}"]
    home = next((home for home, names in MODULES[module].items() if name in names.split()), None)
    return home and getattr(importlib.import_module(f"gemmsmith.{home}"), name)


class _Module(ModuleType):
    """Imports nothing until one of its names is wanted."""

    def __init__(self, short: str) -> None:
        super().__init__(f"gemmsmith.{short}")
        self.__all__ = " ".join(MODULES[short].values()).split()
        self.__path__: list[str] = []
        self.__spec__ = ModuleSpec(self.__name__, None, is_package=True)

    def __getattr__(self, name: str) -> Any:
        if (found := lookup(self.__name__.removeprefix("gemmsmith."), name)) is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return found


sys.modules.update({f"gemmsmith.{name}": _Module(name) for name in MODULES if name})
