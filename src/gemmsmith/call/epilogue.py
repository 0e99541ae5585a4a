"""The types and shapes of what a call may add to `alpha * a @ b + beta * c`: scales, a bias, a function."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gemmsmith.arrays.types import numpy_dtype
from gemmsmith.call.call import epilogue_role
from gemmsmith.call.scalars import Number, converter, promoting_type
from gemmsmith.call.shapes import Factors, broadcast
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import COMPLEX_OPERATORS, INTEGER_OPERATORS, REAL_MAKERS, Formula
from gemmsmith.core.integers import ceildiv
from gemmsmith.core.normalise import Input
from gemmsmith.core.problem import SCALE_BLOCK
from gemmsmith.core.promotion import real_part
from gemmsmith.core.view import View
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.tracing import trace
from gemmsmith.epilogue.values import apply

_Terms = Mapping[str, Number | View]

_FLOAT32_INTEGERS = 1 << 24


def promoting_types(terms: _Terms, function: Formula | None) -> Iterator[tuple[str, DType | None]]:
    """As `resolve_types` takes them. Only a bias leaves an integer sum an integer."""
    for name, value in terms.items():
        if name == "bias":
            yield name, value.dtype if isinstance(value, View) else promoting_type(value)
        else:
            yield name, promoting_type(value) or dtypes.float64
    if function is not None:
        is_complex = any(step.constant and isinstance(step.number, complex) for step in function.steps)
        yield "the epilogue", dtypes.complex128 if is_complex else dtypes.float64


def check_function(function: Formula | None, scalar: DType) -> None:
    if function is None or not scalar.is_complex:
        return
    are_real = function.are_real
    for step in function.steps:
        tested = step.operands[:1] if step.operator == "where" else step.operands
        if step.operator not in COMPLEX_OPERATORS | REAL_MAKERS and not all(are_real[x] for x in tested):
            raise ArgumentTypeError(
                f"the product is complex, but the epilogue uses {step.operator!r}, which takes real numbers; "
                "complex ones have arithmetic, whole powers, exp, conj, real, imag and abs"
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


def number_converter(name: str, function: Formula | None, scalar: DType) -> Callable[[Any], Number]:
    """As `converter`, but it refuses to round an integer for an epilogue that computes with integers."""
    convert, held = converter(name, scalar), numpy_dtype(real_part(scalar)).type
    steps = function.steps if function and epilogue_role(name) == "argument" else ()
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


def inputs_of(terms: _Terms, pair: Factors, scalar: DType) -> Iterator[Input]:
    """Each as a batch of matrices. Raises for a shape that does not fit."""
    for name, value in terms.items():
        if not isinstance(value, View):
            yield Input(name, epilogue_role(name), None)
        elif epilogue_role(name) == "scale":
            yield _scale(name, value, pair, scalar)
        elif (view := broadcast(value, pair.result_shape)) is not None:
            yield Input(name, epilogue_role(name), pair.as_matrices(view))
        else:
            raise ArgumentError(
                f"{name} of shape {value.shape} does not broadcast to the result's shape {pair.result_shape}"
            )


def _scale(name: str, view: View, pair: Factors, scalar: DType) -> Input:
    (*batch, m, k), n = pair.a.shape, pair.b.shape[-1]
    side = "a" if name == "scale_a" else "b"
    lines, order = (m, 1) if side == "a" else (n, -1)
    if (stretched := broadcast(view, (*batch, *(lines, 1)[::order]))) is not None:
        return Input(name, "scale", stretched._replace(shape=(*batch, m, n)))
    shapes = {span: (ceildiv(lines, span), ceildiv(k, SCALE_BLOCK))[::order] for span in (1, SCALE_BLOCK)}
    for span, shape in shapes.items():
        if view.shape[-2:] == shape and (blocks := broadcast(view, (*batch, *shape))) is not None:
            if scalar.is_complex:
                raise ArgumentTypeError(f"{name} has a scale for each block, but the product is complex")
            strides = (*blocks.strides[:-2], *blocks.strides[-2:][::order])
            by_lines = blocks._replace(shape=(*batch, *shape[::order]), strides=strides)
            return Input(name, "a_scales" if side == "a" else "b_scales", by_lines, span)
    line = "row" if side == "a" else "column"
    raise ArgumentError(
        f"{name} has shape {view.shape}, but {side} of shape {getattr(pair, side).shape} takes one number, "
        f"{(lines, 1)[::order]} for each {line}, {shapes[1]} for each {SCALE_BLOCK} of a {line}, or "
        f"{shapes[SCALE_BLOCK]} for each {SCALE_BLOCK}x{SCALE_BLOCK} block, after any batch axes that "
        "broadcast"
    )
