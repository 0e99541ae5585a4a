"""Calls whose epilogue has several outputs, or a reduction: their form, and the shapes and types they give.

Such a call has `Outputs` as its function, a tuple as its `out_dtype`, and any `out` as its last terms.
`call.output_plans` plans it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.types import as_dtype
from gemmsmith.call.call import Call, Shape
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import INDICES, ROW_PADDING, Formula, Outputs
from gemmsmith.core.integers import round_up
from gemmsmith.core.promotion import Types, integer_range, real_part
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# The reductions that have a value where there is nothing to reduce.
OF_NOTHING = {"sum": 0.0, "logsumexp": -math.inf}
# The factors of a second product.
SECOND = ("a2", "b2")


def has_outputs(call: Call) -> bool:
    function: Any = call.function
    return type(function) is Outputs


def outputs_of(call: Call) -> Outputs:
    function: Any = call.function
    assert type(function) is Outputs
    return function


def with_outputs(call: Call, outputs: Outputs, out_dtypes: tuple[DType | None, ...]) -> Call:
    function: Any = outputs
    return call._replace(function=function, out_dtype=out_dtypes)


def separated(given: Call) -> tuple[Call, tuple[Any, ...] | None]:
    """A user's call with a type or None for each output, and without its `out`, which comes as a tuple."""
    outputs, out = outputs_of(given), given.terms.get("out")
    if out is not None:
        out = _one_each("out", out if outputs.is_tuple else (out,), outputs)
    return given.without("out")._replace(out_dtype=output_types(outputs, given.out_dtype, as_dtype)), out


def output_types(outputs: Outputs, given: Any, convert: Callable[[Any], DType]) -> tuple[DType | None, ...]:
    """A type or None for each output, from `out_dtype`. One type for a tuple is that of its matrices."""
    if not isinstance(given, (tuple, list)):
        given = [None if x.reduction and outputs.is_tuple else given for x in outputs.parts]
    return tuple([None if x is None else convert(x) for x in _one_each("out_dtype", given, outputs)])


def _one_each(name: str, given: Any, outputs: Outputs) -> tuple[Any, ...]:
    if not isinstance(given, (tuple, list)) or len(given) != len(outputs.parts):
        raise ArgumentError(f"{name} must be a tuple of {len(outputs.parts)}, as the epilogue returns")
    return tuple(given)


@functools.lru_cache(maxsize=256)
def merged(outputs: Outputs, more: int = 0) -> Formula:
    """One formula with every step of the outputs, and that many further inputs. It decides the types."""
    formulas, count = [as_function(x.function) for x in outputs.parts], outputs.inputs
    return trace(lambda *inputs: [each(*inputs[:count]) for each in formulas] and inputs[0], count - 1 + more)


def ordinary(call: Call) -> Call:
    """An ordinary call with the same shapes and types as one with several outputs."""
    function = merged(outputs_of(call))
    if second_of(call) is not None:
        call, function = call.without(*SECOND), without_last_input(function)
    elif outputs_of(call).has_halves:
        function = without_last_input(function)
    return call._replace(function=function, out_dtype=None)


@functools.lru_cache(maxsize=256)
def without_last_input(function: Formula) -> Formula:
    return trace(lambda *inputs: as_function(function)(*inputs, inputs[0]), function.inputs - 2)


def second_of(call: Call) -> Call | None:
    """Its second product, if it has one."""
    names = {name: f"{name}2" if f"{name}2" in call.terms else name for name in "ab"}
    if names == {"a": "a", "b": "b"}:
        return None
    marks = {name: call.marks[own] for name, own in names.items() if own in call.marks}
    terms = {name: call.terms[own] for name, own in names.items()}
    return Call(call.kind, terms, marks, call.options, stream=call.stream)


class Result(NamedTuple):
    """The shape and type of one output."""

    shape: Shape
    dtype: DType
    # The axes of the product that it reduces, counted from the end.
    axes: tuple[int, ...]


def results(call: Call, shape: Shape, vectors: int, types: Types) -> list[Result]:
    """Each output's shape and type, for a product of this shape that has `vectors` vector factors."""
    found = []
    for place, (output, dtype) in enumerate(zip(outputs_of(call).parts, call.out_dtype, strict=True)):
        kind, name = output.reduction, f"output {place}"
        axes = () if kind is None else (-2, -1)[vectors:] if output.axis is None else (output.axis,)
        if axes and axes[0] < vectors - 2:
            raise ArgumentError(f"{name} reduces axis {axes[0]}, which a product with a vector has dropped")
        is_complex = types.scalar.is_complex and not (kind == "absmax" or output.function.makes_real)
        usual = types.scalar if kind else types.result
        if kind not in (None, "sum") and is_complex:
            raise ArgumentTypeError(f"{name} is the {kind} of complex numbers, which have no order")
        length = math.prod(shape[axis] for axis in axes)
        if kind is not None and kind not in OF_NOTHING and length == 0:
            raise ArgumentError(f"{name} is the {kind} of no values, since the product's shape is {shape}")
        dtype = dtype or (dtypes.int64 if kind in INDICES else usual if is_complex else real_part(usual))
        if kind in INDICES:
            if dtype not in (dtypes.int32, dtypes.int64) or length - 1 > integer_range(dtype)[-1]:
                raise ArgumentTypeError(f"{name} is an index, so it needs int64, or int32 if that holds it")
        elif not (dtype.is_complex or not is_complex) or not _takes_floats(dtype):
            raise ArgumentTypeError(
                f"{name} is finished in {types.scalar}, so it cannot be stored as {dtype}"
            )
        kept = tuple(size for axis, size in enumerate(shape, -len(shape)) if axis not in axes)
        if outputs_of(call).is_softmax and not axes:
            kept = (*kept[:-1], round_up(kept[-1], ROW_PADDING))
        if outputs_of(call).has_halves:
            kept = (kept[0], kept[1] // 2)
        if outputs_of(call).beside and not place:
            kept = (kept[0], 2 * kept[1])
        found.append(Result(kept, dtype, axes))
    return found


def _takes_floats(dtype: DType) -> bool:
    refused = dtypes.bool_, dtypes.tfloat32, dtypes.float8_e8m0fnu
    return dtype not in refused and (dtype.itemsize == 1 or not dtype.is_integer)


def out_name(place: int) -> str:
    return f"out[{place}]"


def with_outs(call: Call, outs: Sequence[Any] | None) -> Call:
    return call.with_terms({out_name(place): x for place, x in enumerate(outs)}) if outs else call


def out_names(call: Call) -> list[str]:
    """The names of the terms that a call of any kind writes."""
    return [name for name in call.terms if name.partition("[")[0] == "out"]
