"""A kernel's parameters and workspaces, views of buffers, and the assumptions that a launch must meet."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import math
import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.location import Location
from gemmsmith.ir import arith, tile
from gemmsmith.ir.evaluate import can_evaluate
from gemmsmith.ir.expr import Const, Expr, Op, Var
from gemmsmith.ir.facts import INDEX_TYPES, facts
from gemmsmith.ir.linear import linear
from gemmsmith.ir.signature import Requirement
from gemmsmith.language.tracing.buffers import Buffer, Data, box
from gemmsmith.language.tracing.builder import TraceBuilder, current
from gemmsmith.language.tracing.codes import Codes
from gemmsmith.language.tracing.source import error, here
from gemmsmith.language.tracing.tensors import (
    TensorType,
    as_shape,
    dynamic,
    split_names,
    storage_of,
    tensor_type,
)
from gemmsmith.language.tracing.values import Dtype, Value, code_type, condition, integer, resolve, static

# A kernel's parameters: tensors, scalars and their sizes.


class _Contiguous:
    """The type of a row-major tensor. `alignment` is that of its address, in bytes.

    Given a buffer's `data` in its place, the result is a view of that buffer.
    """

    def __call__(
        self,
        shape: Any,
        dtype: object = "float32",
        alignment: int | Data | None = None,
        *,
        data: Data | None = None,
    ) -> Any:
        if isinstance(alignment, Data):
            return view(alignment.buffer, shape, dtype)
        if data is not None:
            return view(data.buffer, shape, dtype)
        return tensor_type(shape, None, dtype, alignment)

    def __getitem__(self, arguments: Any) -> Any:
        return self(*arguments) if isinstance(arguments, tuple) else self(arguments)

    def __repr__(self) -> str:
        return "T.Tensor without its shape"


class _Strided:
    """The type of a tensor with any strides, in elements. A stride that is None or a name is any int64."""

    def __call__(
        self, shape: Any, strides: Sequence[Any], dtype: object = "float32", alignment: int | None = None
    ) -> Any:
        return tensor_type(shape, strides, dtype, alignment)

    def __getitem__(self, arguments: tuple[Any, ...]) -> Any:
        return self(*arguments)


Tensor, StridedTensor = _Contiguous(), _Strided()


def row_major(shape: Sequence[Expr]) -> tuple[Expr, ...]:
    strides = [arith.const(1, dtypes.int64)]
    for size in reversed(shape[1:]):
        strides.insert(0, arith.mul(strides[0], size))
    return tuple(strides[: len(shape)])


def const(names: str) -> Any:
    """Sizes or strides that `gs.jit` reads off the arrays and compiles in. Several names give a tuple."""
    sizes = [_constant(current(), name) for name in split_names(names)]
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
    return Codes(Buffer(node), annotation.codes) if annotation.codes else Buffer(node)


def _place(builder: TraceBuilder) -> Location:
    """The line of a declaration. Those in a signature are made before the function runs."""
    return here() if builder.is_running else builder.top.location


def _stride(builder: TraceBuilder, name: str) -> Var:
    return builder.strides.setdefault(name, Var(name, dtype=dtypes.int64))


def _node_of(tensor: Buffer | Codes) -> tile.Buffer:
    return (tensor.octets if isinstance(tensor, Codes) else tensor).node


def empty(*shape: Any, dtype: object = "float32") -> Buffer:
    """A new tensor that each call allocates, for a `gs.jit` function to return."""
    if shape and not isinstance(shape[-1], Value | numbers.Real | tuple | list):
        shape, dtype = shape[:-1], shape[-1]
    builder = current()
    if builder.in_kernel:
        raise error("T.empty is inside T.Kernel", "make results before the kernel, and tiles with T.alloc_*")
    result: Buffer = parameter(builder.label("result"), Tensor(shape[0] if len(shape) == 1 else shape, dtype))
    builder.results.append(_node_of(result))
    return result


def alloc_global(shape: Any, dtype: object, scope: str = "global") -> Buffer:
    """A workspace in global memory that each call allocates, for all blocks of all its kernels."""
    builder = current()
    if scope != "global":
        raise error(f"T.alloc_global has scope {scope!r}", "leave the scope out")
    if builder.in_kernel:
        raise error("T.alloc_global is inside T.Kernel", "allocate it before the kernels that share it")
    workspace: Buffer = parameter(builder.label("workspace"), Tensor(shape, dtype))
    builder.workspaces.append(_node_of(workspace))
    return workspace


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


# The same bytes in other shapes and types.


def view(src: Buffer | Codes, shape: Any = None, dtype: object = None) -> Any:
    """The same bytes, in row-major order, as another shape or type."""
    if isinstance(src, Codes) or code_type(dtype):
        box(
            src.octets if isinstance(src, Codes) else src,
            "the source of a view of codes",
            ["global", "shared"],
        )
    if isinstance(src, Codes):
        octets = src.octets if src.elements.is_whole else src.box_of(src.elements)
        return view(octets, shape, src.dtype if dtype is None else dtype)
    if codes := code_type(dtype):
        size, byte = storage_of(2 if shape is None else shape, codes)
        return Codes(view(src, None if shape is None else size, byte), codes)
    node = box(src, "the source of a view").node
    if not src.is_whole or (node.scope == "global" and not _is_row_major(node)):
        raise error(
            f"a view needs all of a row-major buffer, which this part of `{node.name}` is not",
            "view the whole buffer, and slice the view",
        )
    element = node.dtype if dtype is None else resolve(dtype)
    sizes: tuple[Expr, ...]
    if shape is None:
        last = [
            arith.floordiv(arith.mul(size, node.dtype.itemsize), element.itemsize) for size in node.shape[-1:]
        ]
        sizes = (*node.shape[:-1], *last)
    elif node.scope == "global":
        sizes = tuple(current().expand(integer(size, "a size of a view")) for size in as_shape(shape))
    else:
        sizes = tuple(arith.const(static(size, "a size of a view")) for size in as_shape(shape))
    _check_bytes(node, sizes, element)
    strides = row_major(sizes) if node.scope == "global" else ()
    name = current().label(f"{node.name}_view")
    return Buffer(
        tile.Buffer(name, node.scope, element, sizes, here(), node.address, strides, base=node.storage)
    )


def reshape(src: Buffer | Codes, shape: Any) -> Any:
    """The same elements, in row-major order, as another shape."""
    return view(src, shape)


def _is_row_major(node: tile.Buffer) -> bool:
    return all(
        arith.eq(*pair) == arith.TRUE for pair in zip(node.strides, row_major(node.shape), strict=True)
    )


def _check_bytes(node: tile.Buffer, sizes: Sequence[Expr], element: DType) -> None:
    def count(shape: Sequence[Expr], dtype: DType) -> Expr:
        return functools.reduce(arith.mul, shape, arith.const(dtype.itemsize, dtypes.int64))

    builder, equal = current(), arith.eq(count(sizes, element), count(node.shape, node.dtype))
    if node.address is not None:
        equal = arith.all_of([equal, arith.eq(arith.mod(node.address, element.itemsize), 0)])
    if equal == arith.FALSE or (equal != arith.TRUE and not require(builder, equal)):
        raise error(
            f"this view does not have as many bytes as `{node.name}`",
            "make the product of its sizes and its item size the same",
            (f"`{node.name}` comes from here:", node.location),
        )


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
