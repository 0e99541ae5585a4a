"""The direct style: one function of tensors and compile-time values, traced anew for each set of the latter.

Its `T.const` sizes are named before the annotations that say which arrays give them. So a first trace, with
those sizes symbolic, runs only as far as the annotations, and a second one has their values.
"""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any, Literal, NamedTuple

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import CompileError
from gemmsmith.ir import tile
from gemmsmith.ir.expr import Var
from gemmsmith.language.python import functions
from gemmsmith.language.python.functions import PrimFunc
from gemmsmith.language.python.rewrite import own_nodes
from gemmsmith.language.tracing import source
from gemmsmith.language.tracing.builder import Builder, building
from gemmsmith.language.vocabulary.parameters import AllDeclared, TensorType, Undeclared, parameter


class Source(NamedTuple):
    """Where a call finds the value of a `T.const` size."""

    parameter: str
    field: Literal["shape", "strides"]
    axis: int
    rank: int


class Case(NamedTuple):
    """What a trace depends on, besides the `T.const` sizes."""

    # The compile-time arguments. A tensor that is left out by passing None is one of them.
    values: Mapping[str, Any]
    # The element types of the arrays that were passed.
    types: Mapping[str, DType]


class Template:
    def __init__(self, function: FunctionType) -> None:
        self._function, self._lines = function, source.lines_of(function)
        self.signature = inspect.signature(function)
        self.location = source.start_of(function)
        self._types = self._signature_types()
        syntax = source.syntax_of(function.__code__, self._lines)
        nodes = [] if syntax is None else list(own_nodes(syntax))
        bare = {ast.unparse(n.target) for n in nodes if isinstance(n, ast.AnnAssign) and n.value is None}
        # The parameters that are tensors or run-time scalars, in order.
        self.run_time = tuple(name for name in self.signature.parameters if name in bare | set(self._types))
        # Otherwise the function is plain Python, and returns a `PrimFunc`.
        self.is_direct = (
            bool(bare & set(self.run_time))
            or any(isinstance(kind, TensorType) for kind in self._types.values())
            or any(isinstance(n, ast.withitem) and "Kernel(" in ast.unparse(n.context_expr) for n in nodes)
        )
        # Whether any trace so far has depended on `Case.types`.
        self.reads_types = False

    def sources(self, case: Case, constants: Mapping[str, int]) -> dict[str, Source | None]:
        """For each `T.const` size that is not among `constants`, an axis that gives it, if there is one."""
        builder = Builder(self.location)
        builder.constants, builder.sought = dict(constants), []
        try:
            with contextlib.suppress(AllDeclared):
                self._run(builder, case)
        except CompileError:
            # The line may only have needed a size's value. If not, the next trace fails there too.
            if not set(builder.sought) <= set(_axes(builder)):
                raise
        return {name: _axes(builder).get(name) for name in builder.sought}

    def trace(self, case: Case, constants: Mapping[str, int]) -> PrimFunc:
        builder = Builder(self.location)
        builder.constants = dict(constants)
        result = self._run(builder, case)
        for name in set(constants) - builder.constants_read:
            raise CompileError(
                f"`{name}` is neither a parameter nor a T.const size of `{self._function.__name__}`",
                self.location,
                remedy="leave that keyword out",
            )
        return functions.finish(builder, self._function.__name__, self.run_time, result)

    def _run(self, builder: Builder, case: Case) -> object:
        arguments = self.signature.bind_partial()
        with building(builder), source.blaming(self.location):
            for name in self.signature.parameters:
                if name in case.values:
                    arguments.arguments[name] = case.values[name]
                elif name in self._types:
                    arguments.arguments[name] = parameter(name, self._types[name])
                elif name in self.run_time:
                    arguments.arguments[name] = Undeclared(name, case.types.get(name))
            builder.is_running = True
            try:
                return functions.traceable(self._function, self._lines)(*arguments.args, **arguments.kwargs)
            finally:
                pending = (item for item in arguments.arguments.values() if isinstance(item, Undeclared))
                self.reads_types |= any(item.type_was_read for item in pending)

    def _signature_types(self) -> dict[str, object]:
        annotations = functions.annotations_of(self._function, functions.enclosing_names(self._function))
        with source.blaming(self.location):
            types = {
                name: item.default if isinstance(item.default, TensorType) else annotations[name]()
                for name, item in self.signature.parameters.items()
            }
        return {name: kind for name, kind in types.items() if functions.is_parameter_type(kind)}


def _axes(builder: Builder) -> dict[str, Source]:
    found: dict[str, Source] = {}
    tensors = [item for item in builder.parameters.values() if isinstance(item, tile.Buffer)]
    for field in ("shape", "strides"):
        for tensor in (tensor for tensor in tensors if tensor not in builder.results):
            for axis, size in enumerate(getattr(tensor, field)):
                if isinstance(size, Var):
                    found.setdefault(size.name, Source(tensor.name, field, axis, len(tensor.shape)))
    return found
