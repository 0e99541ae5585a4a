"""A kernel's parameters, and the assumptions that a launch must meet."""

from __future__ import annotations

import dataclasses
import linecache
import math
import numbers
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from gemmsmith.core import dtypes, forks
from gemmsmith.core.dtypes import DType
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import can_evaluate
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts
from gemmsmith.ir.linear import linear
from gemmsmith.ir.signature import Requirement
from gemmsmith.language.tracing.buffers import Buffer
from gemmsmith.language.tracing.builder import TraceBuilder, current
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.values import Dtype, Value, condition, integer, resolve, static

# A kernel's parameters: tensors, scalars and their sizes.

# Sizes that are declared alike are one size, wherever they are declared.
_sizes: weakref.WeakValueDictionary[tuple[str, DType, int], Var] = weakref.WeakValueDictionary()
_sizes_lock = forks.lock()


@dataclass(frozen=True)
class TensorType:
    shape: tuple[Expr, ...]
    # None for a row-major tensor. A string names a stride that a launch reads off the array.
    strides: tuple[Expr | str | None, ...] | None
    dtype: DType
    alignment: int


class _Contiguous:
    """The type of a row-major tensor. `alignment` is that of its address, in bytes."""

    def __call__(self, shape: Any, dtype: object = "float32", alignment: int | None = None) -> Any:
        return _tensor_type(shape, None, dtype, alignment)

    def __getitem__(self, arguments: Any) -> Any:
        return self(*arguments) if isinstance(arguments, tuple) else self(arguments)

    def __repr__(self) -> str:
        return "T.Tensor without its shape"


class _StridedTensor:
    """The type of a tensor with any strides, in elements. A stride that is None or a name is any int64."""

    def __call__(
        self, shape: Any, strides: Sequence[Any], dtype: object = "float32", alignment: int | None = None
    ) -> Any:
        return _tensor_type(shape, strides, dtype, alignment)

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        return self(*arguments)


Tensor, StridedTensor = _Contiguous(), _StridedTensor()


def as_shape(shape: object) -> list[Any]:
    return list(shape) if isinstance(shape, tuple | list) else [shape]


def _tensor_type(
    shape: object, strides: Sequence[Any] | None, dtype: object, alignment: int | None
) -> TensorType:
    element = resolve(dtype)
    sizes = tuple(
        integer(dynamic(size) if isinstance(size, str) else size, "a size") for size in as_shape(shape)
    )
    if any(facts(size).high < 0 for size in sizes):
        raise error(
            f"the shape {shape} has a negative size", "use T.dynamic for a size that the call decides"
        )
    boundary = element.itemsize if alignment is None else static(alignment, "alignment", element.itemsize)
    if boundary & (boundary - 1):
        raise error(f"the alignment is {boundary} bytes", "make it a power of two")
    if strides is None:
        return TensorType(sizes, None, element, boundary)
    strides = as_shape(strides)
    if len(strides) != len(sizes):
        raise error(
            f"a shape of {len(sizes)} axes has {len(strides)} strides", "give one stride for each axis"
        )
    steps = tuple(step if step is None or isinstance(step, str) else _fixed_stride(step) for step in strides)
    return TensorType(sizes, steps, element, boundary)


def _fixed_stride(step: object) -> Expr:
    expr = integer(step, "a stride")
    return expr if isinstance(expr, Var) else arith.cast(expr, dtypes.int64)


def row_major(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides = [arith.const(1, dtypes.int64)]
    for size in reversed(shape[1:]):
        strides.insert(0, arith.mul(strides[0], size))
    return tuple(strides[: len(shape)])


def _split(names: str) -> list[str]:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts or not all(part.isidentifier() for part in parts):
        raise error(f"{names!r} is not a list of names", 'write it as in "M, N, K"')
    return parts


def _size(name: str, dtype: DType, multiple: int) -> Var:
    with _sizes_lock:
        return _sizes.setdefault((name, dtype, multiple), Var(name, 0, None, multiple, dtype=dtype))


def dynamic(names: str, dtype: object = "int32", multiple_of: int = 1) -> Any:
    """Sizes or strides that each launch reads off its arrays. Several names give a tuple."""
    element = resolve(dtype)
    if element not in INDEX_TYPES:
        raise error(f"a size cannot be {element}", "use int32 or int64")
    sizes = [Value(_size(name, element, static(multiple_of, "multiple_of"))) for name in _split(names)]
    return tuple(sizes) if len(sizes) > 1 else sizes[0]


def const(names: str) -> Any:
    """Sizes or strides that `gs.jit` reads off the arrays and compiles in. Several names give a tuple."""
    sizes = [_constant(current(), name) for name in _split(names)]
    return tuple(sizes) if len(sizes) > 1 else sizes[0]


def _constant(builder: TraceBuilder, name: str) -> Any:
    if name in builder.constants:
        builder.constants_read.add(name)
        return builder.constants[name]
    if builder.sought is None:
        raise error(
            f"the T.const size `{name}` has no value",
            "name it before the tensors' annotations in a @gs.jit function, or use T.dynamic",
        )
    builder.sought.append(name)
    return dynamic(name)


def parameter(name: str, annotation: object) -> Any:
    """Adds a tensor or scalar parameter after those that the kernel already has."""
    builder = current()
    if not name.isidentifier() or name in builder.parameters:
        raise error(f"{name!r} cannot name a parameter", "use an identifier that no other parameter has")
    if (dtype := annotation.dtype if isinstance(annotation, TensorType) else resolve(annotation)).is_pair:
        raise error(
            f"the parameter `{name}` is of {dtype}, which no array or number is",
            f"declare a tensor of {dtypes.HALVES[dtype]}, and take `T.view({name}, dtype=T.{dtype})`",
        )
    if not isinstance(annotation, TensorType):
        scalar = builder.parameters[name] = Var(name, dtype=resolve(annotation))
        return Value(scalar)
    strides = row_major(annotation.shape)
    if annotation.strides is not None:
        strides = tuple(
            step if isinstance(step, Expr) else _stride(builder, step or f"{name}_stride{axis}")
            for axis, step in enumerate(annotation.strides)
        )
    address = Var(name, 0, None, annotation.alignment, dtype=dtypes.int64)
    node = tile.Buffer(name, "global", annotation.dtype, annotation.shape, _place(builder), address, strides)
    builder.parameters[name] = node
    return Buffer(node)


def _place(builder: TraceBuilder) -> Location:
    """The line of a declaration. Those in a signature are made before the function runs."""
    return here() if builder.is_running else builder.top.location


def _stride(builder: TraceBuilder, name: str) -> Var:
    return builder.strides.setdefault(name, Var(name, dtype=dtypes.int64))


def empty(*shape: Any, dtype: object = "float32") -> Buffer:
    """A new tensor that each call allocates, for a `gs.jit` function to return."""
    if shape and not isinstance(shape[-1], Value | numbers.Real | tuple | list):
        shape, dtype = shape[:-1], shape[-1]
    builder = current()
    if builder.in_kernel:
        raise error("T.empty is inside T.Kernel", "make results before the kernel, and tiles with T.alloc_*")
    result: Buffer = parameter(builder.label("result"), Tensor(shape[0] if len(shape) == 1 else shape, dtype))
    builder.results.append(result.node)
    return result


class AllDeclared(BaseException):
    """Ends the trace that only finds out which arrays give the `T.const` sizes."""


class Undeclared:
    """A parameter of a direct-style function, until its annotation is reached."""

    def __init__(self, name: str, dtype: DType | None) -> None:
        self.name, self._dtype = name, dtype
        self.type_was_read = False
        current().undeclared.add(name)

    @property
    def dtype(self) -> Dtype:
        """The argument's own type, for an annotation that accepts any."""
        if self._dtype is None:
            raise error(f"the type of `{self.name}` is not known", "pass an array for it, or name its type")
        self.type_was_read = True
        return Dtype(self._dtype)

    @property
    def shape(self) -> NoReturn:
        raise error(
            f"the shape of `{self.name}` is read before its annotation",
            f'name its sizes first, as in `M = T.const("M")`, then write `{self.name}: T.Tensor(M, dtype)`',
        )

    def declare(self, annotation: object) -> Any:
        builder = current()
        result = parameter(self.name, annotation)
        builder.undeclared.discard(self.name)
        if builder.sought and not builder.undeclared:
            raise AllDeclared
        return result

    def __getitem__(self, key: object) -> NoReturn:
        raise error(f"{self!r} is indexed", f"write `{self.name}: T.Tensor(shape, dtype)` before the kernel")

    def __repr__(self) -> str:
        return f"the parameter `{self.name}`, which has no annotation yet,"


# What a launch must ensure of its arguments, and what the compiler may learn from that.


def assume(test: object) -> None:
    """A promise. One about sizes and integer parameters is checked at each launch, and compiled in."""
    known = condition(test)
    if known == arith.FALSE:
        raise error("this assumption is false", "change the sizes, or remove it")
    if not isinstance(known, Const):
        require(current(), known)


def require(builder: TraceBuilder, test: Expr) -> bool:
    """Has each launch check `test`. Says whether it can."""
    test = builder.expand(test)
    parameters = {var for var in arith.variables(test) if var not in builder.homes}
    if any(frame.kind != "block" for frame in builder.top.outwards()) or not can_evaluate(test, parameters):
        return False
    location = here()
    line = linecache.getline(location.file, location.line).strip()
    builder.requirements.append(Requirement(test, f"`{line}` ({location})"))
    _learn(builder, test)
    return True


def _learn(builder: TraceBuilder, test: Expr) -> None:
    """Records `v % c == 0`, and comparisons of one variable with a constant, as facts of the variable."""
    if not isinstance(test, Op):
        return
    if test.operator == "and":
        for part in test.arguments:
            _learn(builder, part)
    if test.operator not in ("lt", "le", "eq") or test.arguments[0].dtype not in INDEX_TYPES:
        return
    terms, offset = linear(arith.sub(test.arguments[1], test.arguments[0]))
    atom, weight = next(iter(terms.items()), (None, 0))
    if len(terms) != 1 or abs(weight) != 1:
        return
    if isinstance(atom, Var) and test.operator != "eq":
        bound = -weight * (offset - (test.operator == "lt"))
        known = facts(builder.refined.get(atom, atom))
        _refine(
            builder,
            atom,
            **({"low": max(known.low, bound)} if weight > 0 else {"high": min(known.high, bound)}),
        )
    if isinstance(atom, Op) and atom.operator == "mod" and test.operator == "eq" and not offset:
        var, factor = atom.arguments[0], arith.constant(atom.arguments[1])
        if isinstance(var, Var) and factor:
            _refine(builder, var, multiple=math.lcm(builder.refined.get(var, var).multiple, factor))


def _refine(builder: TraceBuilder, var: Var, **known: Any) -> None:
    builder.refined[var] = dataclasses.replace(builder.refined.get(var, var), **known)
