"""Every name of PyTorch that we use and that it does not promise to keep, and the versions that have them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.autograd import forward_ad

from gemmsmith.core.errors import UnavailableError

OLDEST = (2, 8)

_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def require_supported_version(feature: str) -> None:
    """Plain products of tensors do not ask, since they need far less of PyTorch."""
    if torch.__version__ < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise UnavailableError(
            f"{feature} needs PyTorch {oldest} or later, not {torch.__version__}: upgrade it"
        )


dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_modes = torch.overrides._get_current_function_mode_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
outside_transforms = torch._C._DisableFuncTorch
current_ordinal = getattr(torch._C, "_cuda_getDevice", None)
# The public way builds a Stream object, which costs as much as a launch.
raw_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)
# It takes a tuple of tensors.
increment_versions = (
    torch._C._increment_version
    if torch.__version__ >= (2, 5)
    else lambda tensors: torch._C._increment_version(*tensors)
)
# `forward_ad_state[DUAL_LEVEL]` is negative outside forward mode. A repeated product cannot afford a call.
forward_ad_state, DUAL_LEVEL = vars(forward_ad), "_current_level"


def has_duals() -> bool:
    return bool(forward_ad._current_level >= 0)


def has_tangent(tensor: Any) -> bool:
    is_on = has_duals() and torch._C._is_fwd_grad_enabled()
    return is_on and forward_ad.unpack_dual(tensor).tangent is not None


def is_transforming() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or has_duals())


def has_tracing_mode() -> bool:
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it stands for zeros, and has no memory."""
    return bool(tensor._is_zerotensor())


def size_hint(size: Any) -> int | None:
    """A traced size in this trace, read without tying the graph to it. None if data decides it."""
    return size if isinstance(size, int) else size.node.hint


def look_alike_test(tensor: Any) -> Callable[[Any], bool]:
    """Dynamo's guard on a tensor's shape, strides, type, device and flags, and on the thread's state."""
    guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guard is None:
        return lambda tensor: False
    sizes, strides = [list(tensor.shape)], [list(tensor.stride())]
    return guard(tensor, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def direct_allocator(kind: str) -> Callable[..., Any] | None:
    """What Inductor's code allocates with on "cpu" or "cuda". It takes a shape, strides and a type."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Dynamo leaves the function's frames alone, and all beneath them. Unlike `disable`, this adds no call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def key_sharding_by_every_argument(operator: Any) -> None:
    """DTensor remembers its choices. Unless told, it leaves all but tensors out of their key."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator].static_argnum = 0


def checkpoint_slots() -> list[tuple[type, str]]:
    """For each kind of checkpoint, the class and the attribute that hold the function to run again."""
    module = torch.utils.checkpoint
    return [
        (module.CheckpointFunction._backward_cls, "run_function"),
        (module._CheckpointFrame, "recompute_fn"),
    ]
