"""Routes the products of an unchanged PyTorch model through `gs.matmul`."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from gemmsmith.api.products import matmul
from gemmsmith.arrays.libraries import torch_checkpoints
from gemmsmith.arrays.libraries.torch import autocast_type
from gemmsmith.arrays.libraries.torch_internals import function_modes, may_be_checkpointing
from gemmsmith.autodiff.algebra import joint_shape
from gemmsmith.autodiff.torch import ambient
from gemmsmith.core.blocks import block
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.runtime.native import compiler

_Module = TypeVar("_Module")

_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128)
# The 16-bit elements in 16 bytes.
_ALIGNED = 8
# From these sizes on, a product on the CPU saves more than routing it costs.
_LEAST_MULTIPLY_ADDS, _LEAST_WEIGHTS, _MOST_ROWS = 2**21, 2**22, 32


def _is_plain(x: Any) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested


def _is_as_fast_without_us(a: Any, b: Any) -> bool:
    """cuBLAS matches our kernels in double precision and on aligned 16-bit rows, for far less host time.

    Batch invariance is not a matter of speed.
    """
    dtype = autocast_type(a) or a.dtype
    if not a.is_cuda:
        return not (ambient.batch_invariant or ambient.is_simulating or _wins_on_cpu(a, b, dtype))
    if dtype in (torch.float16, torch.bfloat16):
        return bool(a.shape[-1] % _ALIGNED == 0 and b.shape[-1] % _ALIGNED == 0)
    return dtype in (torch.float64, torch.complex128)


def _wins_on_cpu(a: Any, b: Any, dtype: Any) -> bool:
    """Whether generated code is faster than PyTorch by more than routing the call costs."""
    peer = _cpu_peer(dtype)
    if peer == "unbeaten" or not a.shape[-1]:
        return False
    rows, columns = a.numel() // a.shape[-1], b.shape[-1] if b.ndim > 1 else 1
    if peer == "slow" and min(rows, columns) > 1:
        return bool(rows * columns * a.shape[-1] >= _LEAST_MULTIPLY_ADDS)
    # What is left is a weight that we stream once, while PyTorch packs it first.
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if needs_gradient or b.ndim != 2 or b.stride(0) != 1 or b.dtype != dtype:
        return False
    if peer == "slow":
        return bool(b.numel() >= 2 * _LEAST_WEIGHTS)
    return bool(1 < rows <= _MOST_ROWS and b.numel() >= _LEAST_WEIGHTS)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _cpu_peer(dtype: Any) -> str:
    """PyTorch in a type is "slow" without oneDNN, "level" on the instructions that we use, or "unbeaten"."""
    if (
        dtype.is_complex
        or not compiler.available()
        or "avx2" not in (features := compiler.processor().features)
    ):
        return "unbeaten"
    if dtype == torch.bfloat16:
        return (
            "unbeaten"
            if "amx-bf16" in features
            else "level"
            if features & {"avx512bw", "avxneconvert"}
            else "slow"
        )
    if dtype == torch.float16:
        return "unbeaten" if features & {"avx512fp16", "avxneconvert"} else "slow"
    return "level"


def _can_multiply(a: Any, b: Any, *addends: Any) -> bool:
    """Whether PyTorch would take these, and we can. It serves the rest, or raises its own error."""
    if not all(map(_is_plain, (a, b, *addends))) or not (a.ndim and b.ndim) or _is_as_fast_without_us(a, b):
        return False
    for x in (a, b, *addends):
        if x.dtype not in _TYPES or x.device != a.device or x.device.type not in ("cpu", "cuda"):
            return False
        if (autocast_type(x) or x.dtype) != (autocast_type(a) or a.dtype):
            return False
    if a.shape[-1] != b.shape[-min(b.ndim, 2)] or (a.is_cuda and torch.version.hip):
        return False
    batch = joint_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return (
        _fits(a.shape[:-2], batch)
        and _fits(b.shape[:-2], batch)
        and all(_fits(x.shape, shape) for x in addends)
    )


def _fits(shape: Any, target: Any) -> bool:
    added = len(target) - len(shape)
    return added >= 0 and all(size == 1 or size == target[added + axis] for axis, size in enumerate(shape))


def _are_stacks(rank: int, a: Any, b: Any) -> bool:
    return bool(a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2])


def _product(a: Any, b: Any) -> Any:
    return matmul(a, b) if _can_multiply(a, b) else None


def _linear(x: Any, weight: Any, bias: Any = None) -> Any:
    if not (isinstance(weight, torch.Tensor) and weight.layout == torch.strided and weight.ndim == 2):
        return None
    weight = weight.t()
    return (
        matmul(x, weight, bias=bias) if _can_multiply(x, weight, *(() if bias is None else (bias,))) else None
    )


def _fixed_rank(rank: int) -> Callable[..., Any]:
    return lambda a, b: matmul(a, b) if _can_multiply(a, b) and _are_stacks(rank, a, b) else None


def _with_addend(rank: int) -> Callable[..., Any]:
    def serve(c: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if not (_can_multiply(a, b, c) and _are_stacks(rank, a, b)):
            return None
        if c.ndim == 1 and beta == 1:
            return matmul(a, b, alpha=alpha, bias=c)
        return matmul(a, b, c, alpha=alpha, beta=beta)

    return serve


# For each function: what gives its result or else None, its numbers of operands, and its keywords.
_ROUTES: dict[Any, tuple[Callable[..., Any], tuple[int, ...], tuple[str, ...]]] = {
    torch.nn.functional.linear: (_linear, (2, 3), ("bias",)),
    torch.Tensor.__matmul__: (_product, (2,), ()),
    **{
        getattr(owner, name): route
        for owner in (torch, torch.Tensor)
        for name, route in {
            "matmul": (_product, (2,), ()),
            "mm": (_fixed_rank(2), (2,), ()),
            "bmm": (_fixed_rank(3), (2,), ()),
            "addmm": (_with_addend(2), (3,), ("alpha", "beta")),
            "baddbmm": (_with_addend(3), (3,), ("alpha", "beta")),
        }.items()
    },
}


class _Routing(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _ROUTES and _thread.is_routing:
            if not torch.compiler.is_compiling():
                _thread.products += 1
            serve, counts, names = _ROUTES[function]
            if len(operands) in counts and all(name in names for name in keywords):
                result = serve(*operands, **keywords)
                if result is not None:
                    return result
        return function(*operands, **keywords)


class _Thread(threading.local):
    is_routing = False
    # Those that the running `forward` has made itself, and not through its parts.
    products = 0


_thread = _Thread()


def _save_routing() -> torch_checkpoints.Restorer:
    """A recomputation must be routed as its first run was, since PyTorch's products save other tensors."""
    return functools.partial(_routing_as, _thread.is_routing and _has_mode())


def _has_mode() -> bool:
    return any(isinstance(mode, _Routing) for mode in function_modes())


@block
def _routing_as(is_routing: bool) -> Iterator[None]:
    outer = _thread.is_routing
    try:
        _thread.is_routing = is_routing
        with _Routing() if is_routing and not _has_mode() else nullcontext():
            yield
    finally:
        _thread.is_routing = outer


torch_checkpoints.preserve(_save_routing)


def _may_recompute_uncounted() -> bool:
    """Products in compiled code are not counted, but a checkpoint needs them routed again."""
    return "gemmsmith.autodiff.torch.compiling" in sys.modules and may_be_checkpointing()


class _Routed:
    """Stands for a module's `forward`. Unlike a closure, it is copied and pickled with the module.

    Looking at every PyTorch call can double a model's host time. So a module whose own code made no product
    in its first call is left alone from then on.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        # Under this name `inspect.signature` finds it.
        self.__wrapped__ = forward
        self._multiplies: bool | None = None

    @property
    def __code__(self) -> Any:
        """`torch.export` reads it."""
        return self.__wrapped__.__code__

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._routed(arguments, keywords)
        if self._multiplies is False or torch.jit.is_tracing():
            return self.__wrapped__(*arguments, **keywords)
        outer = _thread.products
        try:
            _thread.products = 0
            result = self._routed(arguments, keywords)
            self._multiplies = self._multiplies or _thread.products > 0 or _may_recompute_uncounted()
            return result
        finally:
            _thread.products = outer

    def _routed(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if _thread.is_routing:
            return self.__wrapped__(*arguments, **keywords)
        try:
            _thread.is_routing = True
            with _Routing():
                return self.__wrapped__(*arguments, **keywords)
        finally:
            _thread.is_routing = False


def accelerate(model: _Module) -> _Module:
    """Makes `linear`, `matmul`, `@`, `mm`, `bmm`, `addmm` and `baddbmm` run on gemmsmith inside this model.

    Its classes, parameters and `state_dict` stay as they are. Returns the same model.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"accelerate takes a torch.nn.Module, not {type(model).__name__}")
    # Every part, since users call parts alone.
    for module in model.modules():
        if not isinstance(module.forward, _Routed):
            module.forward = _Routed(module.forward)
    for tensor in (*model.parameters(), *model.buffers()):
        # Weights that are mapped from a safetensors file can start at any byte, which BLAS does not allow.
        if _is_plain(tensor) and tensor.is_cpu and tensor.data_ptr() % tensor.element_size():
            tensor.data = tensor.data.clone()
    return model
