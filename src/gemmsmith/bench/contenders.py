"""Ourselves, and the peers that we are measured against."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import gemmsmith as gs
from gemmsmith.backends.cpu import threads
from gemmsmith.backends.cublas.library import session_for
from gemmsmith.bench.workbench import Contender, Workbench
from gemmsmith.core.errors import UnavailableError
from gemmsmith.core.view import CPU
from gemmsmith.planner.algorithm import Family
from gemmsmith.runtime.card import card


def ours(bench: Workbench, impl: Family | None = None) -> Contender:
    return Contender(lambda a, b, out: gs.matmul(a, b, out=out, impl=impl, stream=bench.stream))


def served_by(*arguments: Any, **options: Any) -> str:
    """The implementation that dispatch picks. It takes what `gs.explain` takes."""
    explanation = gs.explain(*arguments, **options)
    (chosen,) = (entry for entry in explanation.candidates if entry.status == "chosen")
    return " ".join(dict.fromkeys((chosen.family, chosen.name)))


def cublas(bench: Workbench) -> Contender:
    # Raises if cuBLAS is absent.
    session_for(card(bench.device.ordinal, None))
    return ours(bench, "cublas")


def pytorch(bench: Workbench) -> Contender:
    return in_pytorch(lambda torch, a, b, out: (torch.mm if a.ndim == 2 else torch.bmm)(a, b, out=out), bench)


def in_pytorch(call: Callable[..., Any], bench: Workbench) -> Contender:
    """`call` takes the module, and then the operands as tensors."""
    if bench.device == CPU:
        torch = torch_on_our_threads()
        return Contender(functools.partial(call, torch), convert=host_tensor)
    torch = torch_with_cuda()
    stream = torch.cuda.ExternalStream(bench.stream, device=str(bench.device))

    def multiply(*tensors: Any) -> None:
        with torch.cuda.stream(stream):
            call(torch, *tensors)

    return Contender(multiply, convert=torch.from_dlpack)


def host_tensor(array: Any) -> Any:
    """The same memory. PyTorch does not know NumPy's types from ml_dtypes."""
    torch = _torch()
    bits = array.view(f"i{array.itemsize}") if array.itemsize < 4 else array
    return torch.from_numpy(bits).view(getattr(torch, array.dtype.name))


def numpy(bench: Workbench) -> Contender:
    return Contender(np.matmul)


def numpy_float32(bench: Workbench) -> Contender:
    """The fair peer for 16-bit types, for which NumPy has no BLAS."""
    return Contender(np.matmul, convert=lambda array: array.astype(np.float32), checked=False)


def numpy_through_float32(bench: Workbench) -> Contender:
    """The fastest way to a narrow product in NumPy alone: widen, multiply, and round."""

    def multiply(a: Any, b: Any, out: Any) -> None:
        np.copyto(out, a.astype(np.float32) @ b.astype(np.float32), casting="unsafe")

    return Contender(multiply)


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UnavailableError("PyTorch is not installed") from None
    return torch


def torch_on_our_threads() -> Any:
    torch = _torch()
    torch.set_num_threads(threads.count())
    return torch


def torch_with_cuda() -> Any:
    torch = _torch()
    if not torch.cuda.is_available():
        raise UnavailableError("this build of PyTorch cannot use the GPU")
    return torch


# Each raises `UnavailableError` if its library is absent.
PEERS: dict[str, Callable[[Workbench], Contender]] = {
    "cuBLAS": cublas,
    "PyTorch": pytorch,
    "NumPy": numpy,
    "NumPy float32": numpy_float32,
    "NumPy through float32": numpy_through_float32,
}
