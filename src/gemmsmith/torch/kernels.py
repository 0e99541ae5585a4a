"""Users' tile kernels as operators, which `torch.compile` traces and autograd follows."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.arrays.libraries.torch import TORCH_DTYPES
from gemmsmith.arrays.storage import Storage
from gemmsmith.arrays.types import as_dtype
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.view import CPU, Device, View
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import evaluate
from gemmsmith.ir.expr import Expr, Var
from gemmsmith.runtime.binding import array_type
from gemmsmith.tile_jit.jit import DirectJit, Jit
from gemmsmith.tile_jit.kernel import Kernel, kernel_digest

Backward = Callable[..., Any]

# What `as_op` was given, by a number that traced code can hold, and the reverse.
_wrapped: list[tuple[Kernel | Jit, Backward | None]] = []
_numbers: dict[tuple[Kernel | Jit, Backward | None], int] = {}
# By the text that graphs hold.
_kernels: dict[str, _Chosen] = {}
_LIBRARY = torch.library.Library("gemmsmith", "FRAGMENT")


def as_op(kernel: Kernel | Jit, backward: Backward | None = None) -> Callable[..., Any]:
    """A kernel of `gs.jit` or `gs.compile` as a function that `torch.compile` and autograd can follow.

    It takes and returns what the kernel does. A function that makes kernels gives one that makes operators.

    Args:
        kernel: The kernel.
        backward: Called as `backward(gradient, *arguments)`, with the kernel's tensors and run-time scalars.
            `gradient` is that of the result. If there are several, or the kernel also writes to arguments, it
            is a tuple: of the results, and then of those. A parameter `result` gets their values in the same
            form. It returns a gradient or None for each argument, and may leave out Nones at the end.
    """
    if not isinstance(kernel, (Kernel, Jit)):
        raise ArgumentTypeError(
            f"as_op takes a @gs.jit function or a compiled kernel, not a {type(kernel).__name__}; "
            "for an autotuned function, pass the kernel that its `compile` gives"
        )
    if backward is not None and not callable(backward):
        raise ArgumentTypeError(f"backward must be a function, not a {type(backward).__name__}")
    number = _number_of(kernel, backward)
    if isinstance(kernel, (Kernel, DirectJit)):
        return _function(number)

    def make(*arguments: Any, **named: Any) -> Callable[..., Any]:
        fixed = [_guarded(x) for x in arguments], {name: _guarded(x) for name, x in named.items()}
        return _function(_number_of_made(number, *fixed[0], **fixed[1]))

    return make


def _number_of(kernel: Kernel | Jit, backward: Backward | None) -> int:
    if (kernel, backward) not in _numbers:
        _wrapped.append((kernel, backward))
        _numbers[kernel, backward] = _wrapped.index((kernel, backward))
    return _numbers[kernel, backward]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _number_of_made(number: int, /, *arguments: Any, **named: Any) -> int:
    factory, backward = _wrapped[number]
    return _number_of(factory(*arguments, **named), backward)


def _guarded(x: Any) -> Any:
    """The value of a number that may be symbolic, to which the graph is then tied."""
    return guard_scalar(x) if isinstance(x, (int, float, torch.SymInt, torch.SymFloat)) else x


def _function(number: int) -> Callable[..., Any]:
    def operation(*arguments: Any, **named: Any) -> Any:
        return _apply(_guarded(number), *arguments, **named)

    return operation


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _apply(number: int, /, *arguments: Any, **named: Any) -> Any:
    kernel, backward = _wrapped[number]
    tensors = [x for x in (*arguments, *named.values()) if isinstance(x, torch.Tensor)]
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if not (needs_gradient or internals.is_each_operation_seen()):
        return kernel(*arguments, **named)
    if "stream" in named and "stream" not in getattr(kernel, "run_time", ()):
        raise ArgumentError("PyTorch follows this call, so choose the stream with torch.cuda.stream")
    if isinstance(kernel, DirectJit):
        given = kernel.by_name(arguments, named)
        examples = {
            name: _example(x) if name in kernel.run_time else _guarded(x) for name, x in given.items()
        }
        inputs = kernel.inputs(compiled := kernel.compile(**examples), given)
    else:
        compiled = cast(Kernel, kernel)
        inputs = list(compiled.interface.ordered(arguments, named))
    chosen = _choose(compiled, inputs)
    if needs_gradient or internals.is_transforming():
        made = _Differentiable.apply(_Rule(chosen, backward), *inputs)
    else:
        made = chosen.call(inputs)
    interface = compiled.interface
    found = dict(zip([*interface.names, *chosen.results], [*inputs, *made], strict=False))
    returned = [found[name] for name in interface.returned]
    return returned[0] if interface.returns_one else tuple(returned) or None


def _example(x: Any) -> Any:
    """An argument as it is in this trace, with no memory. Reading it ties the graph to nothing."""
    if not isinstance(x, torch.Tensor):
        return _hint(x) if isinstance(x, (torch.SymInt, torch.SymFloat)) else x
    shape, strides = (tuple(map(_hint, sizes)) for sizes in (x.shape, x.stride()))
    device = Device("cuda", x.device.index) if x.is_cuda else CPU
    return Storage(View(1 << 48, shape, strides, as_dtype(x.dtype), device))


def _hint(size: Any) -> int:
    if (value := internals.size_hint(size)) is None:
        raise ArgumentError(f"a tile kernel needs an example of each size, but data decides {size}")
    return value


class _Chosen(NamedTuple):
    """A compiled kernel, as its operator sees it."""

    kernel: Kernel
    key: str
    # Places among its inputs: of the tensors that it writes, of the other tensors, and of the scalars.
    places: tuple[list[int], list[int], list[int]]
    # The names of the new tensors that it returns.
    results: list[str]

    def call(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Gives the new tensors."""
        operator = _operator(len(self.results), bool(self.places[0]))
        made = operator(*([inputs[place] for place in places] for places in self.places), self.key)
        return (made,) if len(self.results) == 1 else made or ()

    def inputs(self, *lists: Sequence[Any]) -> list[Any]:
        """From the operator's arguments."""
        found = {n: x for pair in zip(self.places, lists, strict=True) for n, x in zip(*pair, strict=True)}
        return [found[place] for place in range(len(found))]


def _choose(kernel: Kernel, inputs: Sequence[Any]) -> _Chosen:
    """It checks the arguments, and compiles the kernel to learn what that writes."""
    interface, places = kernel.interface, cast(Any, ([], [], []))
    for parameter, x in zip(interface.inputs, inputs, strict=True):
        if isinstance(parameter, tile.Buffer) and not isinstance(x, torch.Tensor):
            raise ArgumentTypeError(
                f"{interface.name}: {parameter.name} must be a tensor, not {type(x).__name__}"
            )
    if not any(isinstance(x, torch.Tensor) for x in inputs):
        raise ArgumentError(f"{interface.name} takes no tensor, so nothing tells PyTorch where it runs")
    written = kernel.written([_example(x) for x in inputs])
    for place, parameter in enumerate(interface.inputs):
        places[2 if isinstance(parameter, Var) else parameter.name not in written].append(place)
    results = [name for name in dict.fromkeys(interface.returned) if name not in interface.names]
    key = f"{interface.name}({', '.join(results)}) {kernel_digest(kernel)}"
    return _kernels.setdefault(key, _Chosen(kernel, key, places, results))


@functools.cache
def _operator(count: int, writes: bool) -> Any:
    """PyTorch compiles an operator that writes to its arguments only if it has a fixed number of results."""
    name, results = f"kernel{count}" + "_" * writes, ", ".join(["Tensor"] * count)
    _LIBRARY.define(
        f"{name}(Tensor{'(a!)' * writes}[] written, Tensor[] read, Scalar[] numbers, str key) -> ({results})",
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order),
    )
    _LIBRARY.impl(name, functools.partial(_served, _run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gemmsmith::{name}", functools.partial(_served, _describe), lib=_LIBRARY)
    return getattr(torch.ops.gemmsmith, name).default


def _served(serve: Callable[[_Chosen, list[Any]], Mapping[str, Any]], *arguments: Any) -> Any:
    *lists, key = arguments
    if (chosen := _kernels.get(key)) is None:
        raise ArgumentError(f"this graph holds the kernel {key}: call it through as_op first, while tracing")
    made = serve(chosen, chosen.inputs(*lists))
    results = tuple(made[name] for name in chosen.results)
    return results[0] if len(results) == 1 else results or None


def _run(chosen: _Chosen, inputs: list[Any]) -> Mapping[str, Any]:
    interface, made = chosen.kernel.interface, chosen.kernel(*inputs)
    return dict(zip(interface.returned, (made,) if interface.returns_one else made or (), strict=True))


def _describe(chosen: _Chosen, inputs: list[Any]) -> Mapping[str, Any]:
    """A size that the kernel takes at run time stays symbolic, and the graph is tied to all the others."""
    interface, symbols = chosen.kernel.interface, cast(dict[Var, Any], {})
    examples = [_example(x) for x in inputs]
    like = next(x for x in inputs if isinstance(x, torch.Tensor))
    views = {name: getattr(x, "view", x) for name, x in zip(interface.names, examples, strict=True)}
    values = interface.with_outputs(views, _example(like).view.device)[1]
    for parameter, x in zip(interface.inputs, inputs, strict=True):
        pairs = [(parameter, x)] if isinstance(parameter, Var) else zip(parameter.shape, x.shape, strict=True)
        for declared, size in pairs:
            if not isinstance(declared, Var):
                _guarded(size)
            elif declared not in symbols:
                symbols[declared] = size

    def size_of(declared: Expr) -> Any:
        if isinstance(declared, Var) and declared in symbols:
            return symbols[declared]
        for var in arith.variables(declared):
            _guarded(symbols.get(var))
        return int(evaluate(declared, values))

    return {
        x.name: like.new_empty([size_of(size) for size in x.shape], dtype=TORCH_DTYPES[array_type(x.dtype)])
        for x in interface.outputs
    }


class _Rule:
    """Not being a tuple, it passes through `torch.func` whole."""

    def __init__(self, chosen: _Chosen, backward: Backward | None) -> None:
        self.chosen, self.backward, self.name = chosen, backward, chosen.kernel.interface.name
        self.takes_result = backward is not None and "result" in inspect.signature(backward).parameters


class _Differentiable(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(rule: _Rule, *inputs: Any) -> tuple[Any, ...]:
        return *rule.chosen.call(inputs), *(inputs[place] for place in rule.chosen.places[0])

    @staticmethod
    def setup_context(context: Any, given: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        context.rule, *inputs = given
        written, read, scalars = (
            [inputs[place] for place in places] for places in context.rule.chosen.places
        )
        context.mark_dirty(*written)
        context.scalars = scalars
        if context.rule.backward is not None:
            context.save_for_backward(*written, *read, *output * context.rule.takes_result)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        rule, saved = context.rule, context.saved_tensors
        if rule.backward is None:
            raise ArgumentError(f"{rule.name} has no gradient: give as_op a backward, or detach its inputs")
        written, count = len(rule.chosen.places[0]), sum(map(len, rule.chosen.places[:2]))
        inputs = rule.chosen.inputs(saved[:written], saved[written:count], context.scalars)
        # A kernel takes dense rows unless it says otherwise, and the gradient of a sum is broadcast.
        gradient, result = (
            x[0] if len(x) == 1 else x for x in (tuple(x.contiguous() for x in cotangents), saved[count:])
        )
        found = rule.backward(gradient, *inputs, **({"result": result} if rule.takes_result else {}))
        gradients = list(found) if isinstance(found, (tuple, list)) else [found]
        if len(gradients) > len(inputs):
            raise ArgumentError(
                f"{rule.name} has {len(inputs)} arguments, but its backward gave {len(gradients)} gradients"
            )
        return None, *gradients, *[None] * (len(inputs) - len(gradients))
