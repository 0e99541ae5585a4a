"""Finds a model's products: those of `nn.Linear` directly, and those of other code by watching it run."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gemmsmith.arrays.libraries import torch_checkpoints
from gemmsmith.arrays.libraries import torch_internals as internals
from gemmsmith.core.blocks import block
from gemmsmith.torch import policy
from gemmsmith.torch.bindings import Binding, bind, binding_of, is_outermost, resolve, unbind
from gemmsmith.torch.inspection import mentions_product
from gemmsmith.torch.policy import Options, thread
from gemmsmith.torch.products import can_multiply, cast, declined, linear, product, watching

# The classes whose watchers are in compiled code, which removing one would invalidate.
_traced: set[type] = set()


def _takes(a: Any, b: Any, options: Options, *addends: Any) -> bool:
    reason: str | None = "gemmsmith does not take such tensors"
    if policy.is_plain(a) and policy.is_plain(b) and a.ndim and b.ndim:
        # Rotary embeddings make their angles so, which no precision mode may round.
        objection = "it has no sum" if a.shape[-1] == 1 else policy.objection(a, b, options)
        if objection is None and can_multiply(a, b, *addends):
            return True
        reason = objection or reason
    declined(reason)  # type: ignore[arg-type]
    return False


def _are_stacks(rank: int, a: Any, b: Any) -> bool:
    return bool(a.ndim == b.ndim == rank and a.shape[:-2] == b.shape[:-2])


def _matmul(options: Options, a: Any, b: Any) -> Any:
    return product(cast(a), cast(b), options) if _takes(a, b, options) else None


def _linear(options: Options, x: Any, weight: Any, bias: Any = None) -> Any:
    is_matrix = isinstance(weight, torch.Tensor) and weight.ndim == 2 and not weight.is_nested
    return linear(x, weight, bias, options) if is_matrix else None


def _fixed_rank(rank: int) -> Callable[..., Any]:
    def serve(options: Options, a: Any, b: Any) -> Any:
        return (
            product(cast(a), cast(b), options) if _takes(a, b, options) and _are_stacks(rank, a, b) else None
        )

    return serve


def _with_addend(rank: int) -> Callable[..., Any]:
    def serve(options: Options, c: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
        if not (_takes(a, b, options, c) and _are_stacks(rank, a, b)):
            return None
        if c.ndim == 1 and beta == 1:
            return product(cast(a), cast(b), options, alpha=alpha, bias=c)
        return product(cast(a), cast(b), options, c=c, alpha=alpha, beta=beta)

    return serve


# For each function: what gives its result or else None, its numbers of operands, and its keywords.
_ROUTES: dict[Any, tuple[Callable[..., Any], tuple[int, ...], tuple[str, ...]]] = {
    functional.linear: (_linear, (2, 3), ("bias",)),
    torch.Tensor.__matmul__: (_matmul, (2,), ()),
    **{
        getattr(owner, name): route
        for owner in (torch, torch.Tensor)
        for name, route in {
            "matmul": (_matmul, (2,), ()),
            "mm": (_fixed_rank(2), (2,), ()),
            "bmm": (_fixed_rank(3), (2,), ()),
            "addmm": (_with_addend(2), (3,), ("alpha", "beta")),
            "baddbmm": (_with_addend(3), (3,), ("alpha", "beta")),
        }.items()
    },
}


class Routing(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, options: Options) -> None:
        super().__init__()
        self.options, self.has_seen_products = options, False

    def __torch_function__(self, function: Any, types: Any, operands: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function in _ROUTES and (is_dynamo_compiling() or thread.mode is self):
            serve, counts, names = _ROUTES[function]
            if not is_dynamo_compiling():
                self.has_seen_products = True
            if len(operands) in counts and all(name in names for name in keywords):
                result = serve(self.options, *operands, **keywords)
                if result is not None:
                    return result
        return function(*operands, **keywords)


def routed(options: Options, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if is_dynamo_compiling():
        internals.allow_function_modes(Routing(options))
    with Routing(options) if is_dynamo_compiling() else watching(Routing(options)):
        return function(*arguments, **keywords)


def _save() -> torch_checkpoints.Restorer:
    """A recomputation must be routed as its first run was, since PyTorch's products save other tensors."""
    return functools.partial(_as_before, thread.mode and thread.mode.options, policy.observers())


@block
def _as_before(options: Options | None, observers: int) -> Iterator[None]:
    outer = thread.extra_observers
    try:
        thread.extra_observers = observers - internals.dispatch_mode_count()
        with watching(None if options is None else Routing(options)):
            yield
    finally:
        thread.extra_observers = outer


torch_checkpoints.preserve(_save)


class Dense(Binding):
    """`nn.Linear`. It reads the parameters faster than the class does, which pays for the decision."""

    def run(self, input: Any) -> Any:
        binding, module = resolve(self)
        if binding is None or type(module).forward is not binding.original or binding.is_off:
            return type(module).forward(module, input)
        parameters = module._parameters
        weight = parameters["weight"] if "weight" in parameters else module.weight  # noqa: SIM401
        bias = parameters["bias"] if "bias" in parameters else module.bias  # noqa: SIM401
        if not is_dynamo_compiling():
            if thread.mode is not None:
                # The product is not the watched module's own.
                with watching(None):
                    return _dense(input, weight, bias, binding.options)
            if policy.is_routine(input, weight, binding.options):
                return functional.linear(input, weight, bias)
        return _dense(input, weight, bias, binding.options)


def _dense(x: Any, weight: Any, bias: Any, options: Options) -> Any:
    result = _linear(options, x, weight, bias)
    return functional.linear(x, weight, bias) if result is None else result


class Conv1d(Binding):
    """Transformers' linear layer with a transposed weight. It is watched only when that may matter."""

    def run(self, x: Any) -> Any:
        binding, module = resolve(self)
        forward = type(module).forward
        if binding is None or binding.is_off:
            return forward(module, x)
        is_alone = not is_dynamo_compiling() and thread.mode is None
        if is_alone and policy.is_routine(x, module._parameters.get("weight"), binding.options, 1):
            return forward(module, x)
        return routed(binding.options, forward, module, x)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, unused-ignore]
def _note_traced(kind: type) -> bool:
    _traced.add(kind)
    return True


class Watched(Binding):
    """A module whose own code may multiply.

    Looking at every PyTorch call can double a model's host time, so a module that made no product is left
    alone. If its code spells none, that is for good.
    """

    # The values of `training` with which it made none.
    idle: tuple[bool, ...] = ()
    multiplies = False

    def run(self, /, *arguments: Any, **keywords: Any) -> Any:
        binding, module = resolve(self)
        if binding is None:
            return type(module).forward(module, *arguments, **keywords)
        forward = binding.inner
        if forward is None:
            forward, arguments = type(module).forward, (module, *arguments)
        if binding.is_off:
            return forward(*arguments, **keywords)
        if is_dynamo_compiling():
            _note_traced(type(module))
            internals.allow_function_modes(Routing(binding.options))
            with Routing(binding.options):
                return forward(*arguments, **keywords)
        if binding.can_skip(arguments, keywords) or (not binding.multiplies and binding.is_idle(module)):
            return forward(*arguments, **keywords)
        mode = Routing(binding.options)
        with watching(mode):
            result = forward(*arguments, **keywords)
        if not binding.multiplies:
            binding.learn(module, mode.has_seen_products)
        return result

    def can_skip(self, arguments: Any, keywords: Any) -> bool:
        """Whether this call is known to have no product that is worth taking."""
        return False

    def is_idle(self, module: Any) -> bool:
        if module.training in self.idle:
            return not (policy.is_demanded(self.options) and _spells_products(module))
        # Code that is compiled under a mode is compiled again without it.
        has_compiled_parts = any(map(internals.is_compiled, module.modules()))
        return has_compiled_parts and not _spells_products(module)

    def learn(self, module: Any, has_multiplied: bool) -> None:
        # Products in compiled code are not seen, but a checkpoint needs them routed again.
        is_unsure = "gemmsmith.autodiff.torch.compiling" in sys.modules and internals.may_be_checkpointing()
        if has_multiplied or is_unsure:
            self.multiplies = True
        elif module.training not in self.idle and not torch.compiler.is_compiling():
            self.idle += (module.training,)
            if not (_spells_products(module) or type(module) in _traced) and is_outermost(module):
                unbind(module)


class EagerAttention(Watched):
    """Transformers'. For one token its products are tiny, and have new sizes at every step."""

    def can_skip(self, arguments: Any, keywords: Any) -> bool:
        x = keywords.get("hidden_states", arguments[1] if len(arguments) > 1 else None)
        is_one_token = type(x) is torch.Tensor and x.ndim == 3 and x.shape[1] == 1
        return is_one_token and not policy.is_forced(self.options)


def _spells_products(module: Any) -> bool:
    return binding_of(module).inner is not None or mentions_product(module)


class _Routed:
    """What the first release pickled in the place of `forward`. Its first call makes a binding."""

    __wrapped__: Any

    def __new__(cls) -> Self:
        # Its pickles ask a container such as `ModuleList` for its `forward` by that function's own name.
        torch.nn.Module._forward_unimplemented = torch.nn.Module.forward
        return super().__new__(cls)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        module = getattr(self.__wrapped__, "__self__", None)
        if is_dynamo_compiling() or not isinstance(module, torch.nn.Module) or module.forward is not self:
            return routed(policy.DEFAULTS, self.__wrapped__, *arguments, **keywords)
        module.forward = self.__wrapped__
        return bind(module, Watched, policy.DEFAULTS).forward(*arguments, **keywords)
