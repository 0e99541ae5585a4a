"""`@T.prim_func` and `@T.macro`."""

from __future__ import annotations

import functools
import inspect
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Annotated, Any, TypeVar, cast

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError, CompileError
from gemmsmith.ir import tile
from gemmsmith.language.python.assemble import assemble
from gemmsmith.language.python.rewrite import is_rewritten, rewritten
from gemmsmith.language.tracing import source
from gemmsmith.language.tracing.builder import Builder, active, building
from gemmsmith.language.tracing.promotion import TYPES
from gemmsmith.language.tracing.values import Dtype
from gemmsmith.language.vocabulary.parameters import TensorType, parameter

F = TypeVar("F", bound=Callable[..., Any])

# Annotates a macro's parameter to which the macro assigns: the caller's variable or element changes.
Ref = Any


@dataclass(frozen=True, eq=False)
class PrimFunc:
    """A traced kernel, for `gs.compile`."""

    program: tile.Program
    # The positions of the parameters that each call allocates, and of those that it returns.
    allocated: tuple[int, ...] = ()
    returned: int | tuple[int, ...] | None = None


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Traces a kernel. Each parameter has a `T.Tensor` or a scalar type as its annotation or its default."""
    function = plain_function(function, "T.prim_func")
    builder = Builder(source.start_of(function))
    signature = inspect.signature(function)
    with building(builder), source.blaming(builder.top.location):
        types = annotations_of(function, enclosing_names(function))
        arguments = signature.bind_partial()
        for name, item in signature.parameters.items():
            kind = item.default if is_parameter_type(item.default) else types[name]()
            if not is_parameter_type(kind):
                raise CompileError(
                    f"the parameter `{name}` has no tensor or scalar type",
                    builder.top.location,
                    remedy=f"annotate it, as in `{name}: T.Tensor((M, N), T.float16)` or `{name}: T.int32`",
                )
            arguments.arguments[name] = parameter(name, kind)
        builder.is_running = True
        result = traceable(function, source.lines_of(function))(*arguments.args, **arguments.kwargs)
        return finish(builder, function.__name__, (), result)


def macro(function: F) -> F:
    """Lets a helper function, method or generator use `if`, `while` and assignment as a kernel does."""
    original = plain_function(function, "T.macro")
    lines = source.lines_of(original)
    traced = functools.cache(lambda: traceable(original, lines))

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return (original if active() is None else traced())(*arguments, **options)

    return cast(F, call)


def plain_function(function: object, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
        raise ArgumentTypeError(f"{decorator} takes a function made with `def`, not {function!r}")
    return function


def traceable(function: FunctionType, lines: Sequence[str]) -> FunctionType:
    if is_rewritten(function):
        return function
    syntax = source.syntax_of(function.__code__, lines)
    if syntax is None:
        raise CompileError(
            f"the source of `{function.__name__}` cannot be found",
            source.start_of(function),
            remedy="define it in a file or a notebook cell, not in `exec`, `python -c` or standard input; "
            "if its file has changed since it was imported, reload it",
        )
    return rewritten(function, syntax)


def finish(builder: Builder, name: str, order: Sequence[str], result: object) -> PrimFunc:
    """The kernel that has been traced. `result` is what its function returned."""
    program = assemble(builder, name, order)
    places = {item.name: place for place, item in enumerate(program.parameters)}
    allocated = tuple(places[node.name] for node in builder.results)
    if result is None:
        return PrimFunc(program, allocated)
    nodes = [
        getattr(item, "node", None) for item in (result if isinstance(result, tuple | list) else [result])
    ]
    if not all(node in builder.parameters.values() for node in nodes):
        raise CompileError(
            f"`{name}` returns something other than its tensors",
            program.location,
            remedy="return nothing, or whole tensors that are parameters or come from T.empty",
        )
    returned = tuple(places[node.name] for node in nodes if node is not None)
    return PrimFunc(program, allocated, returned if isinstance(result, tuple | list) else returned[0])


def is_parameter_type(value: object) -> bool:
    return isinstance(value, TensorType | Dtype | DType)


def enclosing_names(function: FunctionType) -> dict[str, Any]:
    """The locals of the running functions that define `function`, which postponed annotations may name."""
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if function.__code__.co_qualname.startswith(frame.f_code.co_qualname + ".") and (
            frame.f_globals is function.__globals__
        ):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names


def annotations_of(function: FunctionType, names: Mapping[str, Any]) -> dict[str, Callable[[], object]]:
    """For each parameter, a function that evaluates its annotation, or gives None."""

    def evaluate(name: str) -> object:
        annotation = function.__annotations__.get(name)
        if type(annotation) is str and annotation not in TYPES:
            try:
                annotation = eval(annotation, {**function.__globals__, **names})
            except NameError as missing:
                # A compile-time parameter's annotation may name what only a type checker imports.
                if not re.search(r"Tensor[(\[]", annotation):
                    return None
                raise CompileError(
                    f"the annotation of `{name}` uses `{missing.name}`, which is not in reach",
                    source.start_of(function),
                    remedy=f"postponed annotations keep no closure: write `{name}=T.Tensor(...)` instead",
                ) from None
        if typing.get_origin(annotation) is Annotated:
            annotation = typing.get_args(annotation)[1]
        return Dtype(annotation) if type(annotation) is str and annotation in TYPES else annotation

    return {name: functools.partial(evaluate, name) for name in inspect.signature(function).parameters}
