"""`Algebra`, the array operations that the rules need from a framework, and the shapes of a call."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks, last_two_swapped
from gemmsmith.call import routing
from gemmsmith.call.call import FACTORS, MULTIPLIERS, ROWS, Call, Options, Shape, is_number
from gemmsmith.call.scalars import promoting_type
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula, Outputs, integer_table
from gemmsmith.core.promotion import Types, promote, resolve_types
from gemmsmith.core.quantization import factor_types
from gemmsmith.epilogue.tracing import trace


class Algebra(ABC):
    """Operations on one framework's arrays, which have a `shape`. The framework can differentiate each."""

    @abstractmethod
    def dtype(self, x: Any) -> DType: ...

    @abstractmethod
    def product(self, call: Call) -> Any: ...

    @abstractmethod
    def outputs(self, call: Call) -> Sequence[Any]:
        """Those of a product with several. Unlike the other operations, it cannot be differentiated."""

    @abstractmethod
    def arange(self, size: int, like: Any) -> Any:
        """The integers below `size`, on the device of `like`."""

    @abstractmethod
    def concatenate(self, pieces: Sequence[Any]) -> Any:
        """Along the first axis."""

    @abstractmethod
    def permute(self, x: Any, axes: Sequence[int]) -> Any: ...

    @abstractmethod
    def reshape(self, x: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def broadcast(self, x: Any, shape: Shape) -> Any: ...

    @abstractmethod
    def conj(self, x: Any) -> Any: ...

    @abstractmethod
    def real(self, x: Any) -> Any: ...

    @abstractmethod
    def ones(self, shape: Shape, dtype: DType, like: Any) -> Any:
        """On the device of `like`."""

    @abstractmethod
    def sum(self, x: Any, axes: Sequence[int], dtype: DType) -> Any:
        """As accurate as a pairwise sum in float32 or wider. It keeps the axes; with none it converts."""

    @abstractmethod
    def evaluate(self, formula: Formula, inputs: Sequence[Any], working: DType, dtype: DType) -> Any:
        """Computes in `working`. The result has the shape that all the inputs broadcast to."""

    def zero(self, shape: Shape, dtype: DType, like: Any) -> Call:
        """A product with K = 0. With further terms or an epilogue, it is an elementwise pass."""
        a, b = (self.ones(each, dtype, like) for each in ((*shape[:-1], 0), (0, *shape[-1:])))
        return Call("matmul", {"a": a, "b": b}, {}, Options("native"), None, dtype)

    def update(self, call: Call) -> Any:
        """A product whose `c` is like its result and of no further use, so that it may take its place."""
        return self.product(call)

    def nearest(self, dtype: DType) -> DType:
        """The type that stands for `dtype` in the framework's arrays."""
        return dtype

    def rounder(self, x: Any) -> Callable[[Outputs, Sequence[Any]], Sequence[Any]] | None:
        """`call.rounding.rounded` for arrays like `x`, if the framework and their device have it."""
        return None

    def is_column_major(self, x: Any) -> bool:
        return False

    def strides(self, x: Any) -> Sequence[int] | None:
        return None

    def diagonal(self, x: Any, first: int, second: int) -> Any:
        """Without those two axes, and with their diagonal as its last."""
        return x.diagonal(0, first, second)

    def swap(self, x: Any) -> Any:
        rank = len(x.shape)
        return x if rank < 2 else self.permute(x, [*range(rank - 2), rank - 1, rank - 2])

    def corner(self, x: Any, rows: int, columns: int) -> Any:
        """The first rows and columns of each matrix."""
        return x[..., :rows, :columns]

    def rows(self, x: Any, start: int, stop: int) -> Any:
        """A range of the first axis."""
        return x[start:stop]

    def with_rank(self, x: Any, rank: int) -> Any:
        added = rank - len(x.shape)
        return self.reshape(x, (1,) * added + tuple(x.shape)) if added else x

    def elementwise(self, function: Formula | Callable[..., Any], *inputs: Any, dtype: DType) -> Any:
        """`function` is like an epilogue. Some of the inputs may be numbers."""
        working = dtypes.complex64 if any(isinstance(x, complex) for x in inputs) else dtypes.float32
        for each in (dtype, *(self.dtype(x) for x in inputs if not is_number(x))):
            working = working if each.is_integer else promote(working, each)
        return self.evaluate(trace(function, len(inputs) - 1), inputs, working, dtype)

    def sum_to(self, x: Any, shape: Shape, dtype: DType) -> Any:
        """The adjoint of broadcasting from `shape` and converting from `dtype`."""
        if self.dtype(x).is_complex and not dtype.is_complex:
            x = self.real(x)
        padded = (1,) * (len(x.shape) - len(shape)) + tuple(shape)
        axes = [axis for axis, size in enumerate(padded) if size == 1 and x.shape[axis] != 1]
        if axes or self.dtype(x) is not dtype:
            x = self.sum(x, axes, dtype)
        return x if len(x.shape) == len(shape) else self.reshape(x, shape)

    def types(self, call: Call) -> Types:
        if call.kind in routing.KINDS:
            return Types(*[call.out_dtype] * 4)
        terms = {} if call.function is None else {"the epilogue": dtypes.float64}
        for name, value in call.without("a", "b", "ends", *ROWS.values()).terms.items():
            dtype = promoting_type(value) if is_number(value) else self.dtype(value)
            if name not in ("c", "bias", "alpha", "beta") and not (dtype and dtype.is_complex):
                dtype = dtypes.float64
            if dtype is not None and not (name in ("alpha", "beta") and dtype.is_integer):
                terms[name] = dtype
        factors = factor_types(*(call.quantization(name) or self.dtype(call.terms[name]) for name in FACTORS))
        return resolve_types(*factors, terms, call.out_dtype, call.function)


def operator_table(arrays: Any, special: Any, **others: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    """A formula's operators, from a module that is like NumPy and one that has `erf` and `rsqrt`."""
    same = ("abs", "conj", "floor", "ceil", "sqrt", "sin", "cos", "tanh", "exp", "exp2", "log", "log2")
    table = {
        **{name: getattr(arrays, name) for name in (*same, "maximum", "minimum")},
        **{name: getattr(arrays, f"logical_{name}") for name in ("and", "or", "not")},
        **{name: getattr(special, name) for name in ("erf", "rsqrt")},
        **{
            name: getattr(operator, name)
            for name in ("add", "sub", "mul", "neg", "pow", "lt", "le", "eq", "ne")
        },
        "real": arrays.real,
        "div": operator.truediv,
        "floordiv": arrays.floor_divide,
        "mod": arrays.remainder,
        "where": lambda condition, x, y: arrays.where(condition != 0, x, y),
        **others,
    }
    return table | integer_table(table)


def sum_type(dtype: DType) -> DType:
    """The widest type of the same kind."""
    if dtype.is_integer:
        return dtypes.uint64 if dtype is dtypes.uint64 else dtypes.int64
    return dtypes.complex128 if dtype.is_complex else dtypes.float64


def with_arrays(call: Call, arrays: Sequence[Any]) -> Call:
    """With these in the place of its own, in their order."""
    return call.with_terms(dict(zip(call.arrays, arrays, strict=True)))


def joint_shape(*shapes: Sequence[int]) -> Shape:
    """What the shapes broadcast to, if they do. Sizes may be symbolic."""
    joint: list[int] = [1] * max([0, *[len(shape) for shape in shapes]])
    for shape in shapes:
        for axis, size in enumerate(shape, len(joint) - len(shape)):
            if joint[axis] == 1:
                joint[axis] = size
    return tuple(joint)


def operand_shape(call: Call, name: str) -> Shape:
    """The shape of a term as the product reads it, with its marks applied."""
    shape, structure = tuple(call.terms[name].shape), call.structure(name)
    if ROWS.get(name) in call.terms:
        return (*call.terms[ROWS[name]].shape, *shape[1:])
    if (matrix := call.quantization(name)) is not None:
        shape = (*shape[:-1], matrix.rows, matrix.columns)
    if structure is not None and structure.kind == "diagonal":
        return (*shape, *shape[-1:])
    return last_two_swapped(shape) if name in call.marks and call.marks[name].transposed else shape


def result_shape(call: Call) -> Shape:
    if call.kind in routing.KINDS:
        return routing.result_shape(call)
    a, b = operand_shape(call, "a"), operand_shape(call, "b")
    if call.kind == "ragged_matmul":
        return (*a[:1], *b[-1:])
    if call.kind == "ragged_outer":
        return (*call.terms["ends"].shape, *a[-1:], *b[-1:])
    return (*joint_shape(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def viewed(ops: Algebra, x: Any, marks: Marks | None) -> Any:
    """Transposed and conjugated as the marks say. This is its own adjoint."""
    if marks is None or marks.quantization is not None:
        return x
    if marks.transposed and not (marks.structure and marks.structure.kind == "diagonal"):
        x = ops.swap(x)
    return ops.conj(x) if marks.conjugated else x


def matrix_shape(call: Call, shape: Shape) -> Shape:
    """The shape of something that broadcasts to the result, with the axes that vectors dropped put back."""
    shape = tuple(shape)
    if len(operand_shape(call, "b")) == 1:
        shape = (*shape, 1)
    if len(operand_shape(call, "a")) == 1:
        shape = (*shape[:-1], 1, *shape[-1:])
    return shape


def term_shape(call: Call, name: str, shape: Shape) -> Shape:
    """The shape that a term of this shape has once vectors have become matrices.

    The scales of experts become (G, N) or (G, 1), like their biases.
    """
    if call.kind == "ragged_matmul" and name == "scale_b":
        if tuple(shape) == tuple(call.terms["ends"].shape):
            return (*shape, 1)
        return (shape[0], shape[2]) if len(shape) == 3 and shape[1] == 1 else tuple(shape)
    if name in FACTORS and len(operand_shape(call, name)) == 1:
        return (1, *shape) if name == "a" else (*shape, 1)
    return (
        matrix_shape(call, shape) if shape and name not in (*FACTORS, *MULTIPLIERS, "ends") else tuple(shape)
    )


def canonical(ops: Algebra, call: Call) -> Call:
    """The same call on matrices, with no marks but their structure or quantisation."""
    terms = {}
    for name, x in call.arrays.items():
        x = viewed(ops, x, call.marks.get(name))
        shape = term_shape(call, name, x.shape)
        terms[name] = x if len(shape) == len(x.shape) else ops.reshape(x, shape)
    structures = {
        name: Marks(marks.structure.transposed() if marks.transposed else marks.structure)
        for name, marks in call.marks.items()
        if marks.structure is not None
    }
    quantized = {name: marks for name, marks in call.marks.items() if marks.quantization is not None}
    return call.with_terms(terms)._replace(marks=structures | quantized)
