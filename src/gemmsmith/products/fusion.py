"""Scales, a bias and an epilogue: what a call may add to `alpha * a @ b + beta * c`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from gemmsmith.arrays.registry import adopt, library_for, to_view
from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import COMPLEX_OPERATORS, INTEGER_OPERATORS, Formula
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.normalise import ExtraView
from gemmsmith.core.problem import SCALE_BLOCK, Role
from gemmsmith.core.promotion import real_part
from gemmsmith.core.ragged import ENDS, RaggedAxis
from gemmsmith.core.view import View
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.tracing import trace
from gemmsmith.epilogue.values import apply
from gemmsmith.products.scalars import Number, adopt_scalar, converter, promoting_type
from gemmsmith.products.shapes import Factors, broadcast

Extras = Mapping[str, Number | View]

_FLOAT32_INTEGERS = 1 << 24


class Fusion(NamedTuple):
    function: Formula | None
    # The caller's numbers and arrays, by name.
    extras: Mapping[str, Any]
    # The axis that the extra named `ENDS` cuts into groups.
    ragged: RaggedAxis | None = None


def argument_name(place: int) -> str:
    return f"epilogue_args[{place}]"


def fusion_of(bias: Any, epilogue: Any, epilogue_args: Any, scale_a: Any, scale_b: Any) -> Fusion | None:
    if not isinstance(epilogue_args, (tuple, list)):
        raise ArgumentTypeError(f"epilogue_args must be a tuple, not {type(epilogue_args).__name__}")
    # Scales are applied in this order, so it decides the last bit.
    named = (("scale_a", scale_a), ("scale_b", scale_b), ("bias", bias))
    extras = {name: value for name, value in named if value is not None}
    for place, value in enumerate(epilogue_args):
        extras[argument_name(place)] = value
    if epilogue is not None:
        values = (
            list(map(_with_dtype, epilogue_args, range(len(epilogue_args)))) if callable(epilogue) else ()
        )
        return Fusion(trace(epilogue, len(epilogue_args), values), extras)
    if epilogue_args:
        raise ArgumentError("there are epilogue_args, but no epilogue to take them")
    return Fusion(None, extras) if extras else None


def _with_dtype(value: Any, place: int) -> Any:
    """A number, or something that says what the elements of an epilogue's argument are."""
    is_plain = hasattr(value, "dtype") or isinstance(value, (float, int, numbers.Complex))
    return value if is_plain else to_view(value, argument_name(place))


def in_groups(fusion: Fusion | None, ends: Any, axis: RaggedAxis) -> Fusion:
    if ends is None:
        raise ArgumentTypeError("ends must be an array of integers, not None")
    function, extras, _ = fusion or Fusion(None, {})
    return Fusion(function, {**extras, ENDS: ends}, axis)


def probe_fusion(fusion: Fusion) -> tuple[object, list[Any]]:
    """A key that decides the plan, and each extra's number or address."""
    key: list[object] = [fusion.function, fusion.ragged, *fusion.extras]
    values = []
    for value in fusion.extras.values():
        if isinstance(value, np.number):
            value = value.item()
        kind, value = (
            (type(value), value)
            if type(value) in (int, float, complex)
            else library_for(type(value)).probe(value)
        )
        key.append(kind)
        values.append(value)
    return tuple(key), values


def adopt_extras(fusion: Fusion, host_is_device: bool, stream: int | None) -> tuple[Fusion, Extras]:
    """The same with extras that can be probed, and their numbers and views."""
    stand_ins = {}
    extras: dict[str, Number | View] = {}
    for name, value in fusion.extras.items():
        if not isinstance(value, numbers.Complex | np.generic):
            _, value, view = adopt(value, name, stream)
            if view.shape:
                stand_ins[name], extras[name] = value, view
                continue
        stand_ins[name], extras[name] = adopt_scalar(value, name, host_is_device, stream)
    return fusion._replace(extras=stand_ins), extras


def _role(name: str) -> Role:
    return "bias" if name == "bias" else "scale" if name.startswith("scale") else "argument"


def promoting_types(extras: Extras, function: Formula | None) -> Iterator[tuple[str, DType | None]]:
    """As `resolve_types` takes them. Only a bias leaves an integer sum an integer."""
    for name, value in extras.items():
        if name == "bias":
            yield name, value.dtype if isinstance(value, View) else promoting_type(value)
        else:
            yield name, promoting_type(value) or dtypes.float64
    if function is not None:
        is_complex = any(step.constant and isinstance(step.number, complex) for step in function.steps)
        yield "the epilogue", dtypes.complex128 if is_complex else dtypes.float64


def check_function(function: Formula | None, scalar: DType) -> None:
    for step in function.steps if function and scalar.is_complex else ():
        if step.operands and step.operator not in COMPLEX_OPERATORS:
            raise ArgumentTypeError(
                f"the product is complex, but the epilogue uses {step.operator!r}, which takes real numbers; "
                "complex ones have arithmetic, whole powers, exp and conj"
            )


def tells_integers_apart(function: Formula) -> bool:
    """Whether rounding an integer sum beyond 2**24 could change the result by more than a rounding."""
    constants = {n: abs(x.number) for n, x in enumerate(function.steps, function.inputs) if x.constant}
    return any(_FLOAT32_INTEGERS <= size < math.inf for size in constants.values()) or any(
        step.operator in ("floordiv", "mod")
        or (step.operator in ("lt", "le", "eq", "ne") and constants.keys().isdisjoint(step.operands))
        for step in function.steps
    )


def with_exact_remainders(function: Formula) -> Formula:
    """For an integer sum in float64. The remainder of a value that may have been rounded is NaN."""

    def checked(operator: str, *operands: Any) -> Any:
        result = apply(operator, *operands)
        return ops.where(abs(operands[0]) < 2.0**53, result, math.nan) if operator == "mod" else result

    return trace(lambda *inputs: function.run(inputs, lambda number: number, checked), function.inputs - 1)


def extra_number_converter(name: str, function: Formula | None, scalar: DType) -> Callable[[Any], Number]:
    """As `converter`, but it refuses to round an integer for an epilogue that computes with integers."""
    convert, held = converter(name, scalar), numpy_dtype(real_part(scalar)).type
    steps = function.steps if function and _role(name) == "argument" else ()
    if not any(step.operator in INTEGER_OPERATORS for step in steps):
        return convert

    def exactly(number: Any) -> Number:
        converted = convert(number)
        if isinstance(number, int) and int(held(number)) != number:
            raise ArgumentError(
                f"the epilogue computes with integers, but {name}={number} would be rounded to "
                f"{real_part(scalar)}: pass it as an array of one element"
            )
        return converted

    return exactly


def final_function(function: Formula | None, out: View) -> Formula | None:
    """With the last steps that a lazily conjugated or negated `out` needs."""
    for operator, needed in (("conj", out.conjugated and out.dtype.is_complex), ("neg", out.negated)):
        if needed:
            function = (function or Formula()).then(operator)
    return function


def extra_views(extras: Extras, pair: Factors, scalar: DType) -> Iterator[ExtraView]:
    """Each as a batch of matrices. Raises for a shape that does not fit."""
    for name, value in extras.items():
        if not isinstance(value, View):
            yield ExtraView(name, _role(name), None)
        elif _role(name) == "scale":
            yield _scale(name, value, pair, scalar)
        elif (view := broadcast(value, pair.result_shape)) is not None:
            yield ExtraView(name, _role(name), pair.as_matrices(view))
        else:
            raise ArgumentError(
                f"{name} of shape {value.shape} does not broadcast to the result's shape {pair.result_shape}"
            )


def _scale(name: str, view: View, pair: Factors, scalar: DType) -> ExtraView:
    (*batch, m, k), n = pair.a.shape, pair.b.shape[-1]
    side: Literal["a", "b"] = "a" if name == "scale_a" else "b"
    lines, order = (m, 1) if side == "a" else (n, -1)
    if (stretched := broadcast(view, (*batch, *(lines, 1)[::order]))) is not None:
        return ExtraView(name, "scale", stretched._replace(shape=(*batch, m, n)))
    shapes = {span: (ceildiv(lines, span), ceildiv(k, SCALE_BLOCK))[::order] for span in (1, SCALE_BLOCK)}
    for span, shape in shapes.items():
        if view.shape[-2:] == shape and (blocks := broadcast(view, (*batch, *shape))) is not None:
            if scalar.is_complex:
                raise ArgumentTypeError(f"{name} has a scale for each block, but the product is complex")
            strides = (*blocks.strides[:-2], *blocks.strides[-2:][::order])
            return ExtraView(
                name, "scale", blocks._replace(shape=(*batch, *shape[::order]), strides=strides), side, span
            )
    line = "row" if side == "a" else "column"
    raise ArgumentError(
        f"{name} has shape {view.shape}, but {side} of shape {getattr(pair, side).shape} takes one number, "
        f"{(lines, 1)[::order]} for each {line}, {shapes[1]} for each {SCALE_BLOCK} of a {line}, or "
        f"{shapes[SCALE_BLOCK]} for each {SCALE_BLOCK}x{SCALE_BLOCK} block, after any batch axes that "
        "broadcast"
    )
