"""Kernel functions: `@T.prim_func`, `@T.macro` and the direct style, each traced into a `Program`."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import math
import re
import sys
import typing
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, FunctionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError, CompileError
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile, walk
from gemmsmith.ir.evaluate import can_launch
from gemmsmith.ir.expr import Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES
from gemmsmith.ir.linear import linear
from gemmsmith.ir.walk import restated
from gemmsmith.language.python.rewrite import is_rewritten, own_nodes, rewritten
from gemmsmith.language.tracing import source
from gemmsmith.language.tracing.builder import TraceBuilder, active, building
from gemmsmith.language.tracing.codes import Codes
from gemmsmith.language.tracing.tensors import TensorType
from gemmsmith.language.tracing.values import TYPES, Dtype
from gemmsmith.language.vocabulary.parameters import AllDeclared, Undeclared, parameter

# Makes a finished trace into a `Program`.


def assemble(builder: TraceBuilder, name: str, order: Sequence[str]) -> list[tile.Program]:
    """One program for each `T.Kernel`. `order` names the parameters that come first; workspaces come last."""
    location = builder.top.location
    if not builder.launches:
        raise CompileError(
            f"`{name}` launches no kernel", location, remedy="put its work inside `with T.Kernel(...)`"
        )
    first = [key for key in order if key in builder.parameters]
    parameters = [builder.parameters[key] for key in dict.fromkeys((*first, *builder.parameters))]
    parameters.sort(key=lambda item: item in builder.workspaces)
    programs = []
    for number, launch in enumerate(builder.launches):
        program = tile.Program(
            f"{name}_{number}" if number else name,
            tuple(parameters),
            tuple(builder.requirements),
            launch.grid,
            math.prod(launch.threads),
            launch.cluster,
            launch.thread,
            launch.block,
            launch.cluster_rank,
            launch.frame.body(),
            launch.frame.location if number else location,
            launch.block_order,
            launch.min_blocks,
            builder.capacity,
            builder.drains,
        )
        _check_sizes(program, builder, launch.frame.location)
        programs.append(program)
    if len(programs) > 1:
        _check_apart(programs)
    return [restated(program, builder.refined) if builder.refined else program for program in programs]


def _check_apart(programs: Sequence[tile.Program]) -> None:
    owners: dict[tile.Buffer, tile.Program] = {}
    for program in programs:
        for buffer in walk.buffers(program.body):
            if buffer.scope != "global" and owners.setdefault(buffer.storage, program) is not program:
                raise CompileError(
                    f"this kernel uses `{buffer.name}`, which ends with the kernel before",
                    program.location,
                    notes=[("it is allocated here:", buffer.location)],
                    remedy="allocate another, and pass data on through a tensor from T.alloc_global",
                )


def _linear_in(size: Expr) -> tuple[Var, int, int] | None:
    """The variable, factor and offset of a size such as `4 * n + 1`, from which a launch can find `n`."""
    terms, offset = linear(size)
    if len(terms) != 1:
        return None
    ((atom, factor),) = terms.items()
    if isinstance(atom, Op) and atom.operator == "cast" and atom.arguments[0].dtype in INDEX_TYPES:
        atom = atom.arguments[0]
    return (atom, factor, offset) if isinstance(atom, Var) else None


def _check_sizes(program: tile.Program, builder: TraceBuilder, launch: Location) -> None:
    """A launch must be able to compute the sizes and the grid, and whatever the kernel does not bind."""
    tensors = [item for item in program.parameters if isinstance(item, tile.Buffer)]
    known = {item for item in program.parameters if isinstance(item, Var)}
    for tensor in tensors:
        if tensor not in (*builder.results, *builder.workspaces):
            known |= {form[0] for size in (*tensor.shape, *tensor.strides) if (form := _linear_in(size))}
    uses = [(size, tensor.location) for tensor in tensors for size in (*tensor.shape, *tensor.strides)]
    uses += [(size, launch) for size in program.grid]
    for size, location in uses:
        if not can_launch(size):
            raise CompileError(
                "a launch must compute this size, and does only basic arithmetic",
                location,
                remedy="use `//` and T.ceildiv, or pass the size as an integer parameter",
            )
    uses += [(item.condition, program.location) for item in program.requirements]
    uses += [
        (expr, item.location) for item in walk.statements(program.body) for expr in walk.expressions(item)
    ]
    bound = {*known, *builder.homes, *(tensor.address for tensor in tensors)}
    for expr, location in uses:
        for var in arith.variables(expr):
            if var not in bound:
                raise CompileError(
                    f"no argument gives `{var.name}` a value",
                    location,
                    remedy="use it, or a multiple of it, as a size or stride of an input, or make it a "
                    "scalar parameter",
                )
    for name, count in Counter([*(item.name for item in tensors), *(var.name for var in known)]).items():
        if count > 1:
            raise CompileError(
                f"`{name}` names more than one parameter or size",
                program.location,
                remedy="rename one, or declare the size once and use that value everywhere",
            )


# `@T.prim_func` and `@T.macro`.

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
    # The programs of its further `T.Kernel` blocks, which have the same parameters.
    following: tuple[tile.Program, ...] = ()
    # How many of the last parameters are workspaces, which each call allocates too.
    workspaces: int = 0


def prim_func(function: Callable[..., Any]) -> PrimFunc:
    """Traces a kernel. Each parameter has a `T.Tensor` or a scalar type as its annotation or its default."""
    function = plain_function(function, "T.prim_func")
    builder = TraceBuilder(source.start_of(function))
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


def finish(builder: TraceBuilder, name: str, order: Sequence[str], result: object) -> PrimFunc:
    """The kernel that has been traced. `result` is what its function returned."""
    program, *following = assemble(builder, name, order)
    finished = functools.partial(PrimFunc, following=tuple(following), workspaces=len(builder.workspaces))
    places = {item.name: place for place, item in enumerate(program.parameters)}
    allocated = tuple(places[node.name] for node in builder.results)
    if result is None:
        return finished(program, allocated)
    items = result if isinstance(result, tuple | list) else [result]
    tensors = (item.octets if isinstance(item, Codes) and item.elements.is_whole else item for item in items)
    nodes = [getattr(tensor, "node", None) for tensor in tensors]
    if not all(node in builder.parameters.values() for node in nodes):
        raise CompileError(
            f"`{name}` returns something other than its tensors",
            program.location,
            remedy="return nothing, or whole tensors that are parameters or come from T.empty",
        )
    returned = tuple(places[node.name] for node in nodes if node is not None)
    return finished(program, allocated, returned if isinstance(result, tuple | list) else returned[0])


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


# The direct style: one function of tensors and compile-time values, traced anew for each set of the latter.
#
# Its `T.const` sizes are named before the annotations that say which arrays give them. So a first trace, with
# those sizes symbolic, runs only as far as the annotations, and a second one has their values.


class SizeSource(NamedTuple):
    """Where a call finds the value of a `T.const` size."""

    parameter: str
    field: Literal["shape", "strides"]
    axis: int
    rank: int
    # That size or stride is `factor` times the value, plus `offset`.
    factor: int = 1
    offset: int = 0


class TraceKey(NamedTuple):
    """What a trace depends on, besides the `T.const` sizes."""

    # The compile-time arguments. A tensor that is left out by passing None is one of them.
    values: Mapping[str, Any]
    # The element types of the arrays that were passed.
    types: Mapping[str, DType]


class Template:
    """A direct-style function, and its traces."""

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
        # Whether any trace so far has depended on `TraceKey.types`.
        self.reads_types = False

    def sources(self, case: TraceKey, constants: Mapping[str, int]) -> dict[str, SizeSource | None]:
        """For each `T.const` size that is not among `constants`, an axis that gives it, if there is one."""
        builder = TraceBuilder(self.location)
        builder.constants, builder.sought = dict(constants), []
        try:
            with contextlib.suppress(AllDeclared):
                self._run(builder, case)
        except CompileError:
            # The line may only have needed a size's value. If not, the next trace fails there too.
            if not set(builder.sought) <= set(_axes(builder)):
                raise
        return {name: _axes(builder).get(name) for name in builder.sought}

    def trace(self, case: TraceKey, constants: Mapping[str, int]) -> PrimFunc:
        builder = TraceBuilder(self.location)
        builder.constants = dict(constants)
        result = self._run(builder, case)
        for name in set(constants) - builder.constants_read:
            raise CompileError(
                f"`{name}` is neither a parameter nor a T.const size of `{self._function.__name__}`",
                self.location,
                remedy="leave that keyword out",
            )
        return finish(builder, self._function.__name__, self.run_time, result)

    def _run(self, builder: TraceBuilder, case: TraceKey) -> object:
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
                return traceable(self._function, self._lines)(*arguments.args, **arguments.kwargs)
            finally:
                pending = (item for item in arguments.arguments.values() if isinstance(item, Undeclared))
                self.reads_types |= any(item.type_was_read for item in pending)

    def _signature_types(self) -> dict[str, object]:
        annotations = annotations_of(self._function, enclosing_names(self._function))
        with source.blaming(self.location):
            types = {
                name: item.default if isinstance(item.default, TensorType) else annotations[name]()
                for name, item in self.signature.parameters.items()
            }
        return {name: kind for name, kind in types.items() if is_parameter_type(kind)}


def _axes(builder: TraceBuilder) -> dict[str, SizeSource]:
    found: dict[str, SizeSource] = {}
    multiples: dict[str, SizeSource] = {}
    tensors = [item for item in builder.parameters.values() if isinstance(item, tile.Buffer)]
    for field in ("shape", "strides"):
        for tensor in (tensor for tensor in tensors if tensor not in (*builder.results, *builder.workspaces)):
            for axis, size in enumerate(getattr(tensor, field)):
                if (form := _linear_in(size)) is not None:
                    where = SizeSource(tensor.name, field, axis, len(tensor.shape), *form[1:])
                    if isinstance(size, Var):
                        found.setdefault(size.name, where)
                    elif field == "shape":
                        multiples.setdefault(form[0].name, where)
    return multiples | found
