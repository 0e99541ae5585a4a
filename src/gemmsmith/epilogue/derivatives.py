"""The derivatives of formulas, as formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gemmsmith.core.formula import INTEGER_OPERATORS, Formula, Step
from gemmsmith.epilogue import ops
from gemmsmith.epilogue.tracing import trace
from gemmsmith.epilogue.values import apply

_LN2 = math.log(2)

# For each operand, what a change `t` in it does to the result `r`. Each map is its own transpose, so one
# table serves both directions. None stands for a slope of zero.
_MAPS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda t, r, x, y: t, lambda t, r, x, y: t),
    "sub": (lambda t, r, x, y: t, lambda t, r, x, y: -t),
    "mul": (lambda t, r, x, y: t * y, lambda t, r, x, y: t * x),
    "div": (lambda t, r, x, y: t / y, lambda t, r, x, y: -t * (r / y)),
    "mod": (lambda t, r, x, y: t, lambda t, r, x, y: -t * (x // y)),
    "pow": (
        lambda t, r, x, y: t * ops.where(y == 0, 0, y * x ** (y - 1)),
        lambda t, r, x, y: t * (r * ops.log(ops.where(x == 0, 1, x))),
    ),
    "neg": (lambda t, r, x: -t,),
    "conj": (lambda t, r, x: ops.conj(t),),
    "real": (lambda t, r, x: t,),
    "imag": (None,),
    "abs": (lambda t, r, x: t * ((x > 0) - (x < 0)),),
    "exp": (lambda t, r, x: t * r,),
    "exp2": (lambda t, r, x: t * (r * _LN2),),
    "log": (lambda t, r, x: t / x,),
    "log2": (lambda t, r, x: t / (x * _LN2),),
    "sqrt": (lambda t, r, x: t / (2 * r),),
    "rsqrt": (lambda t, r, x: t * (-0.5 * r / x),),
    "sigmoid": (lambda t, r, x: t * (r * (1 - r)),),
    "tanh": (lambda t, r, x: t * (1 - r * r),),
    "erf": (lambda t, r, x: t * (2 / math.sqrt(math.pi) * ops.exp(-x * x)),),
    "normal_cdf": (lambda t, r, x: t * (ops.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),),
    "sin": (lambda t, r, x: t * ops.cos(x),),
    "cos": (lambda t, r, x: t * -ops.sin(x),),
    # A tie goes to the second operand, which makes the slope of `relu` zero at zero.
    "maximum": (lambda t, r, x, y: ops.where(x <= y, 0, t), lambda t, r, x, y: ops.where(x <= y, t, 0)),
    "minimum": (lambda t, r, x, y: ops.where(x >= y, 0, t), lambda t, r, x, y: ops.where(x >= y, t, 0)),
    **dict.fromkeys(("floor", "ceil", "not"), (None,)),
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "floordiv", *INTEGER_OPERATORS), (None, None)),
    "int_where": (None, None, None),
    "constant": (),
    "where": (None, lambda t, r, c, x, y: ops.where(c, t, 0), lambda t, r, c, x, y: ops.where(c, 0, t)),
}
# On complex numbers these three are not their own transposes. Going back, a change is conjugated.
_FORWARD_MAPS = _MAPS | {
    "real": (lambda t, r, x: ops.real(t),),
    "imag": (lambda t, r, x: ops.imag(t),),
    "abs": (lambda t, r, x: ops.real(t * _direction(r, x)),),
}
_BACKWARD_MAPS = _FORWARD_MAPS | {
    "imag": (lambda t, r, x: ops.real(t) * -1j,),
    "abs": (lambda t, r, x: ops.real(t) * _direction(r, x),),
}


def _direction(size: Any, x: Any) -> Any:
    return ops.conj(x) / ops.where(size == 0, 1, size)


def as_function(formula: Formula) -> Callable[..., Any]:
    """The formula as a function of numbers, NumPy arrays or stand-ins."""
    return lambda *inputs: formula.run(inputs, lambda number: number, apply)


@functools.lru_cache(maxsize=256)
def pullback(formula: Formula, index: int, *, is_complex: bool) -> Formula:
    """From the inputs and then the result's gradient, to the gradient of input `index`."""
    conj = ops.conj if is_complex else lambda value: value

    def gradient(*inputs: Any) -> Any:
        values = formula.values(inputs[:-1], lambda number: number, apply)
        changes = {formula.result: conj(inputs[-1])}
        for number, operand, linear in _edges(formula, values, _BACKWARD_MAPS if is_complex else _MAPS)[::-1]:
            if number in changes:
                _add(changes, operand, linear(changes[number]))
        return conj(changes[index]) if index in changes else 0

    return trace(gradient, formula.inputs).pruned()


@functools.lru_cache(maxsize=256)
def pushforward(formula: Formula, indices: tuple[int, ...], *, is_complex: bool = False) -> Formula:
    """From the inputs and then the tangents of those at `indices`, to the result's tangent."""

    def tangent(*inputs: Any) -> Any:
        values = formula.values(inputs[: formula.inputs], lambda number: number, apply)
        changes = dict(zip(indices, inputs[formula.inputs :], strict=True))
        for number, operand, linear in _edges(formula, values, _FORWARD_MAPS if is_complex else _MAPS):
            if operand in changes:
                _add(changes, number, linear(changes[operand]))
        return changes.get(formula.result, 0)

    return trace(tangent, formula.inputs + len(indices) - 1).pruned()


def _edges(
    formula: Formula, values: Sequence[Any], maps: Mapping[str, Any]
) -> list[tuple[int, int, Callable[[Any], Any]]]:
    """Each step's number, that of one of its operands, and the map between their changes."""

    def bound(linear: Callable[..., Any], number: int, step: Step) -> Callable[[Any], Any]:
        return lambda change: linear(change, values[number], *(values[n] for n in step.operands))

    return [
        (number, operand, bound(linear, number, step))
        for number, step in enumerate(formula.steps, formula.inputs)
        for operand, linear in zip(step.operands, maps[step.operator], strict=True)
        if linear is not None
        and (operand < formula.inputs or formula.steps[operand - formula.inputs].operands)
    ]


def _add(changes: dict[int, Any], number: int, change: Any) -> None:
    changes[number] = changes[number] + change if number in changes else change
