"""`Binding`: our `forward` on one module, whose class, parameters and hooks stay as they are.

A module's attribute cannot see who calls it, so a binding refers to its module, and weakly, or the two would
keep each other's weights alive. Copies and pickles of the module get a binding of their own.
"""

from __future__ import annotations

import functools
import weakref
from abc import abstractmethod
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from gemmsmith.core.errors import ArgumentError
from gemmsmith.torch.policy import Options

KEY = "_gemmsmith"
# Hugging Face's offloading hooks call the second.
_SLOTS = ("forward", "_old_forward")
_COPIERS = ("__reduce_ex__", "_replicate_for_data_parallel")


class Binding:
    """What stands in for one module's `forward`. Pickles name its subclasses.

    It is no `ABC`, whose slower `isinstance` every call of a layer would pay for.
    """

    def __init__(self, module: Any, options: Options, inner: Callable[..., Any] | None = None) -> None:
        self.module, self.options = weakref.ref(module), options
        # The `forward` that somebody else had put on the module.
        self.inner = inner
        # That of the class, which a fused layer stands for only while nobody replaces it.
        self.original = type(module).forward
        # Set where a wrapper holds on to a binding that has been removed.
        self.is_off = False

    @abstractmethod
    def run(self, *arguments: Any, **keywords: Any) -> Any:
        """The module's `forward`. It starts with `binding, module = resolve(self)`.

        Wrappers such as Accelerate's autocast rebind a method's function to the module, so `self` may be
        either.
        """

    @property
    def forward(self) -> Any:
        return MethodType(_function_for(type(self).run, self.original), self)

    def stands_for(self, module: Any) -> bool:
        return type(module).forward is self.original and not self.is_off

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (resolve(self)[1], self.options), {"inner": self.inner, "is_off": self.is_off}

    def reduce_module(self, protocol: int) -> Any:
        """`copy.copy` would otherwise give the copy this very binding."""
        module = resolve(self)[1]
        if self.inner is not None or not is_outermost(module):
            return type(module).__reduce_ex__(module, protocol)  # type: ignore[call-arg]
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        _strip(twin, self)
        make, arguments, *rest = twin.__reduce_ex__(protocol)
        return remade, (make, arguments, type(self), self.options), *rest

    def replicate_module(self) -> Any:
        """For `nn.DataParallel`."""
        module = resolve(self)[1]
        replica = type(module)._replicate_for_data_parallel(module)
        _strip(replica, self)
        return bind(replica, type(self), self.options)


def resolve(owner: Any) -> tuple[Any, Any]:
    """The binding and its module, from either. The binding is None once `restore` has removed it."""
    if not isinstance(owner, Binding):
        return binding_of(owner), owner
    module = owner.module()
    if module is None:
        raise ArgumentError("this forward's module has been freed: keep the module, and not only its method")
    return owner, module


@functools.lru_cache(maxsize=4096)
def _function_for(run: Any, original: Any) -> Any:
    """`run` with the signature of `original`.

    `torch.compile` guards on the function, so like modules must share it. It limits the graphs of each code
    object, so unlike modules must not.
    """
    code = run.__code__.replace(co_name="forward", co_qualname=getattr(original, "__qualname__", "forward"))
    function = FunctionType(code, run.__globals__, "forward", run.__defaults__)
    return functools.update_wrapper(function, original, ("__doc__",), ())


def binding_of(module: Any) -> Any:
    return getattr(module, KEY, None) if KEY in module.__dict__ else None


def is_outermost(module: Any) -> bool:
    """Whether the module's `forward` is its binding's, with nothing around it."""
    forward = module.forward
    return isinstance(forward, MethodType) and isinstance(forward.__self__, Binding)


def foreign_forward(module: Any) -> Any:
    """What somebody has put in the place of the class's `forward` on a module that has no binding."""
    found = vars(module).get(_slot_of(module))
    is_own = isinstance(found, MethodType) and found.__self__ is module
    return None if is_own and found.__func__ is type(module).forward else found


def _slot_of(module: Any) -> str:
    return _SLOTS["_hf_hook" in vars(module) and _SLOTS[1] in vars(module)]


def bind(module: Any, kind: type[Binding], options: Options) -> Any:
    binding = kind(module, options, foreign_forward(module))
    copiers = zip(_COPIERS, (binding.reduce_module, binding.replicate_module), strict=True)
    vars(module).update({KEY: binding, _slot_of(module): binding.forward}, **dict(copiers))
    return module


def unbind(module: Any) -> None:
    if (binding := binding_of(module)) is not None:
        binding.is_off = True
        _strip(module, binding)


def _strip(module: Any, binding: Binding) -> None:
    attributes = vars(module)
    for name in (KEY, *_COPIERS):
        attributes.pop(name, None)
    for slot in _SLOTS:
        if getattr(attributes.get(slot), "__self__", None) is binding:
            del attributes[slot]
            if binding.inner is not None or slot != "forward":
                attributes[slot] = binding.inner or MethodType(type(module).forward, module)


def remade(make: Callable[..., Any], arguments: Any, kind: type[Binding], options: Options) -> Any:
    """Pickles name it."""
    return bind(make(*arguments), kind, options)
