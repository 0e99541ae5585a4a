"""Matrix multiplication for Python, and the tile language its kernels are written in.

The names in `__all__` and those of `gemmsmith.language` are public, as are TileLang's in `compat`. Each
is imported on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from gemmsmith import compat as _compat
from gemmsmith.core import forks as _forks  # noqa: F401  It must watch the first import on use.
from gemmsmith.core import moved as _moved  # noqa: F401  Old pickles look for its modules.
from gemmsmith.core.errors import (
    ArgumentError,
    ArgumentTypeError,
    CompileError,
    DeadlockError,
    DeviceError,
    Error,
    OutOfMemoryError,
    RaceError,
    SimulationError,
    UnavailableError,
)
from gemmsmith.core.version import __version__ as __version__

# Each lazy name, and the module that defines it. A leading dot stands for `gemmsmith.api`.
_EXPORTS = {
    "Array": ".array",
    "PassConfigKey": "gemmsmith.tile_jit.kernel",
    "Quantized": ".quantized",
    "Tape": ".gradients",
    "TensorSupplyType": "gemmsmith.tile_jit.profiler",
    "array": ".array",
    "autotune": "gemmsmith.tile_jit.autotune",
    "batch_invariant": ".precision",
    "capture": ".capture",
    "compile": "gemmsmith.tile_jit.kernel",
    "conj": ".structured",
    "diagnose": ".precision",
    "diagonal": ".structured",
    "einsum": ".contractions",
    "error_bound": ".precision",
    "explain": ".planning",
    "gated_mlp": ".layers",
    "gram": ".structured",
    "grouped_matmul": ".lists",
    "hermitian": ".structured",
    "jit": "gemmsmith.tile_jit.jit",
    "linear_cross_entropy": ".layers",
    "matmul": ".products",
    "matmul_backward": ".gradients",
    "moe": ".layers",
    "ops": ".ops",
    "plan": ".planning",
    "precision": ".precision",
    "precompile": ".planning",
    "quantize": ".quantized",
    "ragged_matmul": ".products",
    "ragged_outer": ".products",
    "simulate": ".simulate",
    "sum": ".gradients",
    "symmetric": ".structured",
    "tensordot": ".contractions",
    "transpose": ".contractions",
    "triangular": ".structured",
    "tune": ".planning",
}

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "Array",
    "CompileError",
    "DeadlockError",
    "DeviceError",
    "Error",
    "OutOfMemoryError",
    "PassConfigKey",
    "Quantized",
    "RaceError",
    "SimulationError",
    "Tape",
    "TensorSupplyType",
    "UnavailableError",
    "array",
    "autotune",
    "batch_invariant",
    "capture",
    "compile",
    "conj",
    "diagnose",
    "diagonal",
    "einsum",
    "error_bound",
    "explain",
    "gated_mlp",
    "gram",
    "grouped_matmul",
    "hermitian",
    "jit",
    "linear_cross_entropy",
    "matmul",
    "matmul_backward",
    "moe",
    "ops",
    "plan",
    "precision",
    "precompile",
    "quantize",
    "ragged_matmul",
    "ragged_outer",
    "simulate",
    "sum",
    "symmetric",
    "tensordot",
    "transpose",
    "triangular",
    "tune",
]

if TYPE_CHECKING:
    from gemmsmith.api.array import Array, array
    from gemmsmith.api.capture import capture
    from gemmsmith.api.contractions import einsum, tensordot, transpose
    from gemmsmith.api.gradients import Tape, matmul_backward, sum
    from gemmsmith.api.layers import gated_mlp, linear_cross_entropy, moe
    from gemmsmith.api.lists import grouped_matmul
    from gemmsmith.api.ops import ops
    from gemmsmith.api.planning import explain, plan, precompile, tune
    from gemmsmith.api.precision import batch_invariant, diagnose, error_bound, precision
    from gemmsmith.api.products import matmul, ragged_matmul, ragged_outer
    from gemmsmith.api.quantized import Quantized, quantize
    from gemmsmith.api.simulate import simulate
    from gemmsmith.api.structured import conj, diagonal, gram, hermitian, symmetric, triangular
    from gemmsmith.tile_jit.autotune import autotune
    from gemmsmith.tile_jit.jit import jit
    from gemmsmith.tile_jit.kernel import PassConfigKey, compile
    from gemmsmith.tile_jit.profiler import TensorSupplyType
else:

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            if (ported := _compat.lookup("", name)) is not None:
                return ported
            raise AttributeError(f"module 'gemmsmith' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_EXPORTS[name], "gemmsmith.api"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
