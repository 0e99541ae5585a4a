"""The names of PyTorch that we use and that it does not promise to keep, and the versions that have them.

The exceptions are `nn.Module`'s own attributes and methods, such as `_parameters`, and three attributes that
`traced_as` in `autodiff/entry.py` sets without importing PyTorch.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._python_dispatch
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from gemmsmith.core.errors import UnavailableError

_OLDEST_SUPPORTED = (2, 8)
_TRACING_MODES = [getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL")]


def require(feature: str, first_working: tuple[int, int]) -> None:
    """Refuses what cannot work. The rest runs even on a PyTorch that is older than we support."""
    if torch.__version__ < first_working:
        major, minor = max(first_working, _OLDEST_SUPPORTED)
        raise UnavailableError(f"{feature} needs PyTorch {major}.{minor} or later, not {torch.__version__}")


TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
# How often a tensor's memory has been changed in place, and the tensor that it views or else None.
version_of, base_of = operator.attrgetter("_version"), operator.attrgetter("_base")
dispatch_mode_count = torch._C._len_torch_dispatch_stack
without_top_function_mode = torch.overrides._pop_mode_temporarily
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
# What stands for a plain tensor in `torch.export`.
TRACED_TENSORS = (FakeTensor, FunctionalTensor)
function_modes = torch.overrides._get_current_function_mode_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transform_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
outside_transforms = torch._C._DisableFuncTorch
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling
are_transforms_active = torch._C._are_functorch_transforms_active
outside_modes = torch._C._DisableTorchDispatch
is_profiling = torch._C._autograd._profiler_enabled
# Takes a name and the inputs. The public way calls two operators, and takes no inputs.
profiler_range = torch._C._profiler._RecordFunctionFast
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


def is_exporting() -> bool:
    """PyTorch 2.6 cannot say."""
    return bool(getattr(torch.compiler, "is_exporting", bool)())


def is_transforming() -> bool:
    return bool(are_transforms_active() or has_duals())


def is_last_backward() -> bool:
    """Whether the eager backward pass that is running frees what its steps saved."""
    is_running = torch._C._current_graph_task_id() != -1 and not is_each_operation_seen()
    return is_running and not torch._C._autograd._get_current_graph_task_keep_graph()


def is_each_operation_seen() -> bool:
    """Whether a compiler, a mode or a transformation has to see each operation."""
    is_on = _is_dynamo_compiling() or dispatch_mode_count() or are_transforms_active()
    return is_on or forward_ad_state[DUAL_LEVEL] >= 0  # type: ignore[no-any-return]


def bare_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, less its work for `torch.func`, which doubles the time."""
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def shortcut_operator(overload: Any, shortcut: Callable[..., Any], index: int | slice) -> None:
    """Lets calls from Python, as those of compiled code are, skip the dispatcher by trying a shortcut.

    That gives a list with the result at `index`, or None. The dispatcher takes longer than a small product.
    """
    usual, has_function_mode = overload._op, torch._C._is_torch_function_mode_enabled

    @functools.wraps(usual)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = None if keywords or has_function_mode() else shortcut(*arguments)
        return usual(*arguments, **keywords) if result is None else result[index]

    hide_from_compiler(call)
    overload._op = call


def update_flop_counters(formulas: dict[Any, Any]) -> None:
    """Each `FlopCounterMode` copies the formulas when it is made, which may be before our first product."""
    for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack():
        known = getattr(getattr(mode, "counter", None), "flop_registry", {})
        for packet, formula in formulas.items():
            known.setdefault(packet, formula)


def has_tracing_mode() -> bool:
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


def is_tracing_before_dispatch() -> bool:
    """As `make_fx(pre_dispatch=True)` does, whose modes are not on the usual stack."""
    return bool(torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch))


def is_zero_tensor(tensor: Any) -> bool:
    """Whether it stands for zeros, and has no memory."""
    return bool(tensor._is_zerotensor())


def size_hint(size: Any) -> int | None:
    """A traced size in this trace, read without tying the graph to it. None if data decides it."""
    return size if isinstance(size, int) else size.node.hint


def look_alike_test(*tensors: Any) -> Callable[..., bool]:
    """Dynamo's guard on tensors' shapes, strides, types, devices and flags, and on the thread's state."""
    guard = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    if guard is None:
        return lambda *tensors: False
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    return guard(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def direct_allocator(kind: str) -> Callable[..., Any] | None:
    """What Inductor's code allocates with on "cpu" or "cuda". It takes a shape, strides and a type."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{kind}", None)


def hide_from_compiler(function: Callable[..., Any]) -> None:
    """Dynamo leaves its frames alone, and all beneath them. Unlike `disable`, this adds no call."""
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def teach_compiler_operators(kind: type) -> None:
    """Makes Dynamo call this class's methods for the operators that it applies only to tensors and numbers.

    Other classes are not affected, and neither are versions later than those that this was tried on.
    """
    from torch._dynamo.variables import BuiltinVariable, UserDefinedObjectVariable

    usual = BuiltinVariable.call_function

    def call_function(builtin: Any, tracer: Any, operands: Any, keywords: Any) -> Any:
        for place, (method, x) in enumerate(zip(_METHODS.get(builtin.fn, ()), operands, strict=False)):
            if type(x) is UserDefinedObjectVariable and type(x.value) is kind:
                return x.call_method(tracer, f"__{method}__", [*operands[:place], *operands[place + 1 :]], {})
        return usual(builtin, tracer, operands, keywords)

    if torch.__version__ < (2, 14):
        BuiltinVariable.call_function = call_function


# Of the left operand and of the right one.
_METHODS: dict[Any, tuple[str, ...]] = {
    operator.neg: ("neg",),
    operator.invert: ("invert",),
    divmod: ("divmod",),
    **{getattr(operator, f"__{name}__"): (name, f"r{name}") for name in ("and", "or", "xor")},
    **{getattr(operator, f"__i{name}__"): (f"i{name}", f"r{name}") for name in ("and", "or", "xor")},
}


def key_sharding_by_every_argument(overload: Any) -> None:
    """DTensor remembers its choices. Unless told, it leaves all but tensors out of their key."""
    from torch.distributed.tensor import DTensor

    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[overload].static_argnum = 0


def may_be_checkpointing() -> bool:
    """True inside a checkpoint that is not reentrant, and under other hooks on saved tensors."""
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return hooks is None or hooks(True) is not None


def checkpoint_slots() -> list[tuple[type, str]]:
    """For each kind of checkpoint, the class and the attribute that hold the function to run again."""
    module = torch.utils.checkpoint
    return [
        (module.CheckpointFunction._backward_cls, "run_function"),
        (module._CheckpointFrame, "recompute_fn"),
    ]


def is_intercepted(module: Any) -> bool:
    """Whether calling a module runs more than its `forward`: hooks, or compiled code."""
    everyone = torch.nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or everyone._global_forward_hooks
        or everyone._global_forward_pre_hooks
        or everyone._global_backward_hooks
        or everyone._global_backward_pre_hooks
    )


def is_compiled(module: Any) -> bool:
    """By `module.compile()` or `torch.compile(module)`."""
    return module._compiled_call_impl is not None or is_compiler_wrapper(module)


def is_compiler_wrapper(module: Any) -> bool:
    """Whether it is what `torch.compile(module)` returned."""
    return "_orig_mod" in module._modules


def uncompiled(function: Any) -> Any:
    """The function that `torch.compile` was given, or else this one."""
    return inspect.unwrap(function) if hasattr(function, "_torchdynamo_orig_callable") else function


def break_graph() -> None:
    torch._dynamo.graph_break()


def hollow_tensor(kind: Any, shape: Any, dtype: Any, device: Any) -> Any:
    """An instance of a subclass, with no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


@functools.cache
def before_data_is_taken(notify: Callable[[Any], None]) -> Any:
    """Makes `t.data = x` call `notify(x)` if `x` is of a subclass, which PyTorch does not tell.

    It does ask an operator whether the two are compatible. Plain tensors lack the key of this kernel.
    """
    check = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(taker: Any, source: Any) -> Any:
        notify(source)
        with torch._C.DisableTorchFunction():
            return check.decompose(taker, source)

    # The kernel lasts as long as this does.
    library = torch.library.Library("aten", "IMPL")
    library.impl(check, kernel, "PythonTLSSnapshot")
    return library


def allow_function_modes(mode: Any) -> None:
    """In traced code. Dynamo takes a graph's first mode for a side effect, which a checkpoint refuses."""

    def enter_and_leave() -> None:
        with mode:
            pass

    torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(enter_and_leave)
