"""`gemmsmith.testing`: TileLang's marks and checks for tests that run under pytest."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import operator
import random
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from gemmsmith.arrays.storage import to_host
from gemmsmith.core.errors import ArgumentError, UnavailableError
from gemmsmith.tile_jit.interface import present_gpu, view_of
from gemmsmith.tile_jit.profiler import MismatchError, compare

Mark = Callable[[Any], Any]


def main() -> NoReturn:
    """Runs the tests of the calling file, with the command line's options."""
    sys.exit(importlib.import_module("pytest").main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    """Seeds Python's generator, NumPy's, and PyTorch's if it is installed."""
    random.seed(seed)
    np.random.seed(seed)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").manual_seed(seed)


def _skip_unless(holds: bool, needs: str) -> Mark:
    mark: Mark = importlib.import_module("pytest").mark.skipif(not holds, reason=f"needs {needs}")
    return mark


def _version() -> tuple[int, int] | None:
    try:
        return divmod(present_gpu().target.capability, 10)
    except UnavailableError:
        return None


def requires_cuda(test: Any) -> Any:
    """Skips it unless there is a GPU, or a simulation, where it is defined."""
    return _skip_unless(_version() is not None, "a GPU")(test)


def requires_rocm(test: Any) -> Any:
    return _skip_unless(False, "another vendor's GPU")(test)


def requires_package(*packages: str) -> Mark:
    return _skip_unless(all(map(importlib.util.find_spec, packages)), ", ".join(packages))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Mark:
    if mode not in ("ge", "gt", "eq", "le", "lt"):
        raise ArgumentError(f'mode is {mode!r}: use "ge", "gt", "eq", "le" or "lt"')
    version = _version()
    holds = version is not None and getattr(operator, mode)(version, (major_version, minor_version))
    return _skip_unless(holds, f"a GPU whose compute version is {mode} {major_version}.{minor_version}")


requires_cuda_or_cdna, requires_cdna, requires_gfx950 = requires_cuda, requires_rocm, requires_rocm
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    base_name: str = "LHS",
    ref_name: str = "RHS",
) -> None:
    """Raises `AssertionError` if more than that share of the elements differ. Any library's will do."""
    a, b = view_of(tensor_a, base_name), view_of(tensor_b, ref_name)
    for field, is_checked in (("device", check_device), ("dtype", check_dtype), ("strides", check_stride)):
        if is_checked and getattr(a, field) != getattr(b, field):
            raise MismatchError(
                f"{base_name} has {field} {getattr(a, field)}, but {ref_name} has {getattr(b, field)}"
            )
    compare({base_name: to_host(a)}, [to_host(b)], atol, rtol, max_mismatched_ratio, equal_nan)
