"""What kind of module something is, and what its code does, read from its bytecode."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

_PRODUCTS = frozenset(("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm"))
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def has_experts_interface(module: Any) -> bool:
    """Whether it is an expert layer of Transformers whose implementation can be chosen."""
    return all(name in vars(module) for name in ("has_gate", "is_transposed", "config"))


def is_conv1d(module: Any) -> bool:
    """Whether it is Transformers' linear layer with a transposed weight."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it names, with "__matmul__" for `@`."""
    operators = (x.argrepr for each in _codes(code) for x in dis.get_instructions(each))
    names = {name for each in _codes(code) for name in each.co_names}
    return frozenset(names | {"__matmul__" for text in operators if text in ("@", "@=")})


def names_of(function: Any) -> frozenset[str]:
    """Inside any decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return frozenset() if code is None else names_in(code)


def mentions_product(module: Any, skipped: tuple[str, ...] = ()) -> bool:
    """Whether its class's `forward`, or a method or function that this leads to by name, spells a product."""
    kind: Any = type(module)
    return _mentions_product(kind, skipped)


@functools.lru_cache(maxsize=4096)
def _mentions_product(kind: Any, skipped: tuple[str, ...]) -> bool:
    pending, seen = [kind.forward], set()
    while pending:
        function = inspect.unwrap(getattr(found := pending.pop(), "__func__", found))
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        names = names_in(function.__code__).difference(skipped)
        if (function.__module__ or "").startswith(("torch.", "transformers.utils.")):
            continue
        if names & _PRODUCTS:
            return True
        named = [function.__globals__.get(name) for name in names]
        scopes = [*kind.__mro__, *(x for x in named if isinstance(x, ModuleType))]
        named += [vars(scope).get(name) for scope in scopes for name in names]
        pending += [x for x in named if isinstance(x, (FunctionType, staticmethod, classmethod))]
    return False


class _Term(tuple[Any, ...]):
    def __mul__(self, other: Any) -> _Term:
        return _Term(("*", frozenset((self, other))))


@functools.lru_cache(maxsize=4096)
def is_gated_mlp(forward: Any) -> bool:
    """Whether it computes `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and can do nothing else."""
    names = {*PROJECTIONS, "act_fn"}
    if not isinstance(forward, FunctionType) or forward.__closure__ or names_in(forward.__code__) != names:
        return False
    if len(inspect.signature(forward).parameters) != 2:
        return False
    parts = SimpleNamespace(**{name: lambda x, name=name: _Term((name, x)) for name in names})
    x = _Term("x")
    try:
        return bool(forward(parts, x) == parts.down_proj(parts.act_fn(parts.gate_proj(x)) * parts.up_proj(x)))
    except (TypeError, NameError):
        # It does other arithmetic.
        return False


def has_code_of(function: Any, model: Any) -> bool:
    """Whether two functions differ only in their names and those of their variables."""
    # A decorator's wrapper has the same code around any function.
    if getattr(function, "__closure__", None):
        return False
    codes = [getattr(each, "__code__", None) for each in (function, model)]
    return len({code and (code.co_code, code.co_names, code.co_consts) for code in codes}) == 1
