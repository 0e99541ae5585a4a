"""Which of a model's products we take, and why PyTorch keeps the others.

`torch.compile` traces all of it. An eager model asks for every layer, so the usual refusals come first.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from gemmsmith.arrays.libraries.torch import PLAIN, autocast_type
from gemmsmith.arrays.libraries.torch_internals import (
    TRACED_TENSORS,
    dispatch_mode_count,
    is_any_autocast_enabled,
    is_transforming,
)
from gemmsmith.autodiff.torch import ambient
from gemmsmith.runtime.gpu import setting
from gemmsmith.runtime.native import compiler

HALVES = (torch.bfloat16, torch.float16)
TYPES = (*HALVES, torch.float32, torch.float64, torch.complex64, torch.complex128)

# The 16-bit elements in 16 bytes.
_ALIGNED = 8
# From these sizes on, a product on the CPU saves more than routing it costs.
_LEAST_MULTIPLY_ADDS, _LEAST_WEIGHTS, _MOST_ROWS = 2**21, 2**22, 32
# The multiply-adds of one product from which a GPU, not the host, sets the pace of a fused layer.
_LEAST_FUSED = 2**35


class Options(NamedTuple):
    """What `accelerate` was given, for one module. None stands for the enclosing block's. Pickles hold it."""

    precision: Any = None
    batch_invariant: bool | None = None
    # Only inner layers may be rounded to float8: not heads, routers, adapters or attention's own products.
    is_inner: bool = False


DEFAULTS, INNER = Options(), Options(is_inner=True)


class _Thread(threading.local):
    # Added to the number of dispatch modes, so that a recomputation decides as its first run did.
    extra_observers = 0
    # What `report` is filling in.
    tally: Any = None
    # The mode of the innermost watched `forward`, or None while our own code runs.
    mode: Any = None


thread = _Thread()


def observers() -> int:
    """The dispatch modes that expect PyTorch's products: FLOP counters, selective checkpoints, tracers."""
    return 0 if is_dynamo_compiling() else int(dispatch_mode_count() + thread.extra_observers)


def keywords_for(options: Options) -> dict[str, Any]:
    """Those of `gs.matmul`."""
    precision = options.precision
    if not options.is_inner and (precision or ambient.precision) == "float8":
        precision = "full"
    return {"precision": precision, "batch_invariant": options.batch_invariant}


def is_demanded(options: Options) -> bool:
    """Whether the user asked for arithmetic that PyTorch lacks, so that speed does not decide."""
    if options.batch_invariant or ambient.batch_invariant:
        return True
    return options.is_inner and (options.precision or ambient.precision) == "float8"


def is_forced(options: Options) -> bool:
    if not (options.precision or options.batch_invariant or is_dynamo_compiling() or setting()):
        return False
    return is_demanded(options) or ambient.is_simulating


def working_type(x: Any) -> Any:
    return (is_any_autocast_enabled() and autocast_type(x)) or x.dtype


def is_plain(x: Any) -> bool:
    is_known = type(x) in PLAIN or type(x) in TRACED_TENSORS
    return is_known and x.layout == torch.strided and not x.is_nested


def is_eager() -> bool:
    """Whether nothing records or transforms the running code."""
    return not (torch.compiler.is_compiling() or observers() or is_transforming() or torch.jit.is_tracing())


def is_routine(x: Any, weight: Any, options: Options, outputs_axis: int = 0) -> bool:
    """True for most eager calls of a linear layer that have an `objection`, in a fraction of its time."""
    if options.batch_invariant or options.precision == "float8" or setting() or thread.tally:
        return False
    if type(x) is not torch.Tensor or type(weight) not in PLAIN or len(shape := weight.shape) != 2:
        return False
    if weight.is_cuda:
        return weight.dtype in HALVES and not (shape[0] | shape[1]) % _ALIGNED
    return bool(
        x.numel() * shape[outputs_axis] < _LEAST_MULTIPLY_ADDS and shape[0] * shape[1] < _LEAST_WEIGHTS
    )


def objection(a: Any, b: Any, options: Options, is_transposed: bool = False) -> str | None:
    """Why PyTorch should compute `a @ b`, or `a @ b.T`. `b` has at least one axis, and is not nested."""
    if type(a) not in PLAIN or type(b) not in PLAIN:
        is_traced = is_plain(a) and is_plain(b)
        return None if is_traced and is_demanded(options) else "an operand is not a plain tensor"
    if not is_forced(options):
        reason = _slower_on_gpu(b) if b.is_cuda else _slower_on_cpu(a, b, is_transposed)
        if reason is not None:
            return reason
    if torch.jit.is_tracing() or (observers() and not is_demanded(options)):
        return "one of PyTorch's tools is watching"
    return None


def _slower_on_gpu(b: Any) -> str | None:
    dtype, shape = working_type(b), b.shape
    if dtype in HALVES and shape[-1] % _ALIGNED == 0 and (len(shape) < 2 or shape[-2] % _ALIGNED == 0):
        return "cuBLAS is as fast on aligned 16-bit matrices"
    return "cuBLAS is as fast in double precision" if dtype in (torch.float64, torch.complex128) else None


def _slower_on_cpu(a: Any, b: Any, is_transposed: bool) -> str | None:
    columns = b.shape[0] if is_transposed else b.shape[-1] if b.ndim > 1 else 1
    if a.numel() * columns < _LEAST_MULTIPLY_ADDS and b.numel() < _LEAST_WEIGHTS:
        return "it is too small to repay the call"
    can_win = b.is_cpu and is_plain(a) and is_plain(b) and a.ndim and a.shape[-1]
    if can_win and _wins(a, b.t() if is_transposed else b, columns):
        return None
    return "PyTorch is as fast on this processor"


def _wins(a: Any, b: Any, columns: int) -> bool:
    """Whether generated code is faster than PyTorch by more than routing the call costs."""
    dtype, rows = working_type(a), a.numel() // a.shape[-1]
    peer = _cpu_peer(dtype)
    if peer == "unbeaten":
        return False
    if peer == "slow" and min(rows, columns) > 1:
        return bool(a.numel() * columns >= _LEAST_MULTIPLY_ADDS)
    # What is left is a weight that we stream once, while PyTorch packs it first.
    needs_gradient = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    if needs_gradient or b.ndim != 2 or b.dtype != dtype or b.stride(0) != 1:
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
        if "amx-bf16" in features:
            return "unbeaten"
        return "level" if features & {"avx512bw", "avxneconvert"} else "slow"
    if dtype == torch.float16:
        return "unbeaten" if features & {"avx512fp16", "avxneconvert"} else "slow"
    return "level"


def are_alike(first: Any, *others: Any) -> bool:
    """Whether we can take these tensors, and PyTorch would take them together."""
    if not all(map(is_plain, (first, *others))) or not (first.is_cpu or first.is_cuda):
        return False
    if first.is_cuda and torch.version.hip:
        return False
    dtype = working_type(first)
    return dtype in TYPES and all(x.device == first.device and working_type(x) == dtype for x in others)


def is_worth_fusing(x: Any, columns: int, options: Options, types: tuple[Any, ...] = HALVES) -> bool:
    """For a layer that begins by multiplying the plain tensor `x`, and is fast in these types."""
    if is_forced(options):
        return True
    if x.numel() * columns < (_LEAST_FUSED if x.is_cuda else _LEAST_MULTIPLY_ADDS):
        return False
    if (dtype := working_type(x)) not in types:
        return False
    return has_our_kernels(x) if x.is_cuda else x.numel() > x.shape[-1] and _cpu_peer(dtype) == "slow"


def has_our_kernels(x: Any) -> bool:
    """Whether it is on a GPU whose tensor cores we can use."""
    return bool(x.is_cuda and _is_ampere_or_later(x.device))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _is_ampere_or_later(device: Any) -> bool:
    return bool(torch.cuda.get_device_capability(device) >= (8, 0))


def may_fuse(x: Any, weights: list[Any]) -> bool:
    """Fused layers are real, have only reverse mode, and show a watcher no products that it knows."""
    if observers() or is_transforming() or torch.jit.is_tracing():
        return False
    return are_alike(x, *weights) and x.is_floating_point() and bool(x.ndim and x.numel())
