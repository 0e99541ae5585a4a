"""The calls that layers are made of. A layer is a `Call` with names of its own, and weights are (out, in)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.call.call import Call, argument_name
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentTypeError
from gemmsmith.core.formula import Formula, Outputs

_TRANSPOSED = Marks(transposed=True)


def linear(call: Call, x: Any, weights: str, *, back: bool = False, **terms: Any) -> Call:
    """`x @ weights.T`, or on the way `back`, `x @ weights`."""
    marks = call.marks.get(weights, Marks())
    marks = marks._replace(transposed=marks.transposed == back)
    return Call("matmul", {"a": x, "b": call.terms[weights], "alpha": 1, **terms}, {"b": marks}, call.options)


def with_outputs(call: Call, outputs: Outputs, *types: DType | None) -> Call:
    """With several outputs, of these types or else of the usual ones."""
    function: Any = outputs
    return call._replace(function=function, out_dtype=types or (None,) * len(outputs.parts))


def with_arguments(call: Call, *arguments: Any) -> Call:
    """With these as its epilogue's arguments."""
    return call.with_terms({argument_name(place): x for place, x in enumerate(arguments)})


def with_second(call: Call, second: Call, *names: str) -> Call:
    """With those factors of a second product. See `core.formula.Outputs`."""
    marks = {f"{name}2": second.marks[name] for name in names if name in second.marks}
    call = call.with_terms({f"{name}2": second.terms[name] for name in names})
    return call._replace(marks={**call.marks, **marks})


def outer(call: Call, grad: Any, inputs: Any, dtype: DType, **terms: Any) -> Call:
    """The gradient of some weights, from that of their outputs and from their inputs."""
    return Call("matmul", {"a": grad, "b": inputs, **terms}, {"a": _TRANSPOSED}, call.options, None, dtype)


def as_matrix(ops: Algebra, x: Any) -> Any:
    *leading, width = x.shape
    return x if len(leading) == 1 else ops.reshape(x, (math.prod(leading), width))


def in_one_pass(ops: Algebra, function: Formula, dtype: DType, x: Any, *more: Any) -> Any:
    """A function of a zero, the matrix `x` and further arrays, as the epilogue of a product with K = 0."""
    call = ops.zero(tuple(x.shape), ops.dtype(more[0]), x)._replace(out_dtype=dtype)
    return ops.product(call.with_epilogue(function, x, *more))


def check_types(ops: Algebra, call: Call, names: Sequence[str]) -> None:
    for name in names:
        dtype = ops.dtype(call.terms[name])
        is_codes = name != "x" and call.quantization(name)
        if not is_codes and (not dtype.is_float or dtype.itemsize == 1 or call.structure(name)):
            also = "" if name == "x" else ", or be quantised"
            raise ArgumentTypeError(f"{name} must be a plain array of real floats of 16 bits or more{also}")
    if "x" in call.marks:
        raise ArgumentTypeError("x must be a plain array")
