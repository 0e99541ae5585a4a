"""Each library's ways of multiplying. A library is imported only when its entrants are made."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import gemmsmith as gs
from gemmsmith.backends.cublas.library import session_for
from gemmsmith.bench.accuracy.data import Array
from gemmsmith.bench.contenders import torch_with_cuda
from gemmsmith.core.dtypes import DType, float32
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.precision import MODES
from gemmsmith.core.view import CPU, Device
from gemmsmith.runtime import streams
from gemmsmith.runtime.card import card


class Entrants(NamedTuple):
    """One library, with the operands on its device."""

    # Each starts the product, and gives its result.
    modes: dict[str, Callable[[], Any]]
    wait: Callable[[Any], object]
    to_host: Callable[[Any], Array]


def _distinct(modes: tuple[Any, ...], a: Array) -> tuple[Any, ...]:
    """Those that do not just round float32."""
    return modes if a.dtype == np.float32 else tuple(x for x in modes if x in ("full", "native", "highest"))


def _ours(a: Array, b: Array, device: Device, **options: Any) -> Entrants:
    left, right = gs.array(a, device=str(device)), gs.array(b, device=str(device))
    out = gs.matmul(left, right, **options)
    modes: dict[str, Callable[[], Any]] = {
        mode: functools.partial(gs.matmul, left, right, out=out, precision=mode, **options)
        for mode in _distinct(MODES, a)
    }
    return Entrants(modes, lambda _: None if device == CPU else streams.synchronize(device), gs.Array.numpy)


def _cublas(a: Array, b: Array, device: Device) -> Entrants:
    # Raises if cuBLAS is absent.
    session_for(card(device.ordinal, None))
    entrants = _ours(a, b, device, impl="cublas")
    modes = _distinct(("native", "tf32", "bf16"), a)
    return entrants._replace(modes={mode: entrants.modes[mode] for mode in modes})


def _numpy(a: Array, b: Array, device: Device) -> Entrants:
    out = np.empty((len(a), b.shape[1]), a.dtype)
    return Entrants({"native": lambda: np.matmul(a, b, out=out)}, lambda _: None, np.asarray)


def _on_tensors(
    multiply: Callable[..., Any], modes: tuple[str, ...], a: Array, b: Array, device: Device
) -> Entrants:
    torch = torch_with_cuda()
    torch.cuda.set_device(device.ordinal)
    left, right = (torch.as_tensor(x, device="cuda") for x in (a, b))
    out = left.new_empty((len(a), b.shape[1]))
    calls = {mode: functools.partial(multiply, left, right, out, mode) for mode in modes}
    return Entrants(dict(calls), lambda _: torch.cuda.synchronize(), lambda result: result.cpu().numpy())


def _pytorch(a: Array, b: Array, device: Device) -> Entrants:
    torch = torch_with_cuda()

    def multiply(left: Any, right: Any, out: Any, mode: str) -> Any:
        torch.set_float32_matmul_precision(mode)
        return torch.mm(left, right, out=out)

    return _on_tensors(multiply, _distinct(("highest", "high"), a), a, b, device)


def _triton(a: Array, b: Array, device: Device) -> Entrants:
    _imported("triton", "Triton")
    multiply = importlib.import_module("gemmsmith.bench.accuracy.triton_kernel").multiply
    return _on_tensors(multiply, ("bf16x6", "tf32x3", "tf32"), a, b, device)


def _jax(a: Array, b: Array, device: Device) -> Entrants:
    # It would take three quarters of the GPU from the other entrants.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = _imported("jax", "JAX")
    try:
        left, right = jax.device_put((a, b), jax.devices("cuda")[device.ordinal])
    except RuntimeError:
        raise UnavailableError("this build of JAX cannot use the GPU") from None
    presets = jax.lax.DotAlgorithmPreset
    precisions = {"BF16_X6": presets.BF16_BF16_F32_X6, "TF32_X3": presets.TF32_TF32_F32_X3, "default": None}
    modes = {
        mode: functools.partial(jax.jit(functools.partial(jax.lax.dot, precision=precision)), left, right)
        for mode, precision in precisions.items()
    }
    return Entrants(dict(modes), jax.block_until_ready, np.asarray)


def _imported(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UnavailableError(f"{name} is not installed") from None


OURS = "gemmsmith"
# Each raises `UnavailableError` if its library is absent.
LIBRARIES: dict[str, Callable[[Array, Array, Device], Entrants]] = {
    OURS: _ours,
    "NumPy": _numpy,
    "cuBLAS": _cublas,
    "PyTorch": _pytorch,
    "Triton": _triton,
    "JAX": _jax,
}


def libraries_for(device: Device, dtype: DType) -> list[str]:
    """Triton and JAX enter for their ways of splitting float32."""
    others = ["cuBLAS", "PyTorch", *["Triton", "JAX"] * (dtype is float32)]
    return [OURS, "NumPy"] if device == CPU else [OURS, *others]
