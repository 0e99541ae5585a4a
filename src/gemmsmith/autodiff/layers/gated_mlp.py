"""The forward and backward passes of a gated MLP, in 16 bits or more and in float8."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.layers.compounds import Mlp
from gemmsmith.autodiff.layers.linear import (
    as_matrix,
    check_types,
    linear,
    outer,
    with_arguments,
    with_outputs,
    with_second,
)
from gemmsmith.call.call import Call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import SUM, Formula, Output, Outputs
from gemmsmith.core.promotion import promote
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# With a shorter side than this, some of the products are faster in 16 bits than in float8.
SHORTEST_SIDE = 1024
_FACTORS, _BRANCHES = ("x", "gate", "up", "down"), ("gate", "up")
_TRANSPOSED = Marks(transposed=True)
_BOTH = Outputs(2, (Output(Formula(2, (), 0)), Output(Formula(2, (), 1))), may_round=True)
_TOTAL = Outputs(2, (Output(SUM),))


class Gating:
    """`hidden = activation(gate) * up` on traced values, with the gradients of both from that of `hidden`."""

    def __init__(self, activation: Formula, gate: Any, up: Any) -> None:
        self._activation, self._gate, self._up = activation, gate, up
        self._opened = as_function(activation)(gate)

    def hidden(self) -> Any:
        return self._opened * self._up

    def gate_gradient(self, grad: Any) -> Any:
        return _gate_gradient(self._activation, self._gate, self._up, grad)

    def up_gradient(self, grad: Any) -> Any:
        return grad * self._opened


def _gate_gradient(activation: Formula, gate: Any, up: Any, grad: Any) -> Any:
    return as_function(derivatives.pullback(activation, 0, is_complex=False))(gate, grad * up)


def _rounding_outputs(function: Callable[..., Any], arguments: int) -> Outputs:
    traced: Any = trace(function, arguments, takes_outputs=True)
    return traced._replace(may_round=True)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def gating(activation: Formula, saves: bool) -> Outputs:
    """The hidden layer, and if it `saves` them the pre-activations."""
    return _rounding_outputs(
        lambda gate, up: (Gating(activation, gate, up).hidden(), gate, up)[: 3 if saves else 1], 1
    )


@functools.lru_cache(maxsize=64)
def _back_through_gating(activation: Formula, gives_hidden: bool) -> Outputs:
    """The gradients of both pre-activations, and perhaps the hidden layer again."""

    def outputs(grad: Any, gate: Any, up: Any) -> tuple[Any, ...]:
        rule = Gating(activation, gate, up)
        return (rule.gate_gradient(grad), rule.up_gradient(grad), rule.hidden())[: 2 + gives_hidden]

    return _rounding_outputs(outputs, 2)


class GatedMlp(Mlp):
    """Two products forward and four backward. Only the pre-activations are saved."""

    factors = _FACTORS

    def check(self, ops: Algebra, call: Call) -> None:
        check_types(ops, call, self.factors)
        x, gate, up, down = shapes = [operand_shape(call, name) for name in self.factors]
        if not x or len(gate) != 2 or gate != up or x[-1] != gate[1] or len(down) != 2 or down[1] != gate[0]:
            raise ArgumentError(
                f"x must be (..., D), gate and up (I, D) and down (O, I), but their shapes are {shapes}"
            )

    def all_but_last(self, ops: Algebra, call: Call, wanted: Collection[str]) -> tuple[Call, Sequence[Any]]:
        self.check(ops, call)
        assert call.function is not None
        is_narrow = call.out_dtype is not None and call.out_dtype.itemsize == 1
        if wanted and is_narrow:
            raise ArgumentTypeError(f"a gradient is needed, but a result of {call.out_dtype} has none here")
        if not is_narrow and (layer := Float8Mlp.of(ops, call)):
            last, saved = layer.all_but_last()
        else:
            gate, up = (linear(call, call.terms["x"], name) for name in _BRANCHES)
            outputs = gating(call.function, any(name != "down" for name in wanted))
            hidden, *saved = ops.outputs(with_outputs(with_second(gate, up, "b"), outputs))
            last, saved = linear(call, hidden, "down")._replace(out_dtype=call.out_dtype), saved or [hidden]
        return last, saved if wanted else []

    def backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        assert call.function is not None
        if (layer := Float8Mlp.of(ops, call)) and layer.has_saved(made[1:]):
            return layer.backward(made[1:], cotangents[0], wanted)
        x, cotangent, *saved = (as_matrix(ops, each) for each in (call.terms["x"], *cotangents, *made[1:]))
        types, gradients = {name: ops.dtype(call.terms[name]) for name in wanted}, {}
        if len(saved) == 2:
            outputs = _back_through_gating(call.function, "down" in wanted)
            through = with_arguments(linear(call, cotangent, "down", back=True), *saved)
            kinds = (None, None, ops.dtype(saved[1]))[: len(outputs.parts)]
            d_gate, d_up, *saved = ops.outputs(with_outputs(through, outputs, *kinds))
        if "down" in wanted:
            gradients["down"] = ops.product(outer(call, cotangent, saved.pop(), types["down"]))
        if all(name == "down" for name in wanted):
            return gradients
        branches = {"gate": d_gate, "up": d_up}
        outers = {name: outer(call, branches[name], x, types[name]) for name in branches if name in wanted}
        if len(outers) == 2:
            both = with_second(outers["gate"], outers["up"], "a")
            found = ops.outputs(with_outputs(both, _BOTH, types["gate"], types["up"]))
            gradients |= zip(outers, found, strict=True)
        else:
            gradients |= {name: ops.product(each) for name, each in outers.items()}
        if "x" in wanted:
            first, second = (linear(call, grad, name, back=True) for name, grad in branches.items())
            (total,) = ops.outputs(with_outputs(with_second(first, second, "a", "b"), _TOTAL, types["x"]))
            gradients["x"] = ops.reshape(total, operand_shape(call, "x"))
        return gradients


class _Rounded(NamedTuple):
    """Matrices of codes, one below the other, and a scale for each 128 of a row."""

    codes: Any
    scales: Any


class Float8Mlp:
    """The passes of one large call under "float8", in which the wide matrices go straight to codes.

    Left to each product, the hidden layer and both of its gradients would be written in 16 bits, and read
    again for each orientation. Here one pass in each direction applies the gating and writes the codes, and
    the products round only their other factors. The pre-activations are always saved in bfloat16.
    """

    def __init__(
        self, ops: Algebra, call: Call, rounder: Callable[[Outputs, Sequence[Any]], Sequence[Any]]
    ) -> None:
        assert call.function is not None
        self._ops, self._call, self._rounder, self._activation = ops, call, rounder, call.function
        *self._leading, width = call.terms["x"].shape
        self._x = ops.reshape(call.terms["x"], (math.prod(self._leading), width))

    @classmethod
    def of(cls, ops: Algebra, call: Call) -> Float8Mlp | None:
        """None where the ordinary products are to serve. A symbolic size counts as large."""
        mode, is_invariant, impl, _ = call.options
        if mode != "float8" or is_invariant or impl not in (None, "tile") or call.marks:
            return None
        *leading, width = call.terms["x"].shape
        sizes = math.prod(leading), width, *call.terms["down"].shape
        is_small = any(isinstance(size, int) and size < SHORTEST_SIDE for size in sizes)
        if is_small or any(ops.dtype(call.terms[name]) is dtypes.float64 for name in _FACTORS):
            return None
        rounder = ops.rounder(call.terms["x"])
        return None if rounder is None else cls(ops, call, rounder)

    def all_but_last(self) -> tuple[Call, list[Any]]:
        """The last product, and the two pre-activations."""
        ops, terms = self._ops, self._call.terms
        saved = [self._product(dtypes.bfloat16, {"b": _TRANSPOSED}, a=self._x, b=terms[x]) for x in _BRANCHES]
        (hidden,) = self._rounded(_float8_hidden(self._activation), saved)
        # A result that is no view may be changed in place.
        codes, scales = (ops.reshape(x, (*self._leading, x.shape[-1])) for x in hidden)
        dtype = self._call.out_dtype or functools.reduce(promote, (ops.dtype(terms[x]) for x in _FACTORS))
        last = {"a": codes, "scale_a": scales, "b": terms["down"]}
        return Call("matmul", last, {"b": _TRANSPOSED}, self._call.options, None, dtype), saved

    def has_saved(self, saved: Sequence[Any]) -> bool:
        """Whether those are as `all_but_last` leaves them. The ordinary pass may have run in its place."""
        return [(len(x.shape), self._ops.dtype(x)) for x in saved] == [(2, dtypes.bfloat16)] * 2

    def backward(self, saved: Sequence[Any], cotangent: Any, wanted: Collection[str]) -> dict[str, Any]:
        ops, terms, (tokens, width) = self._ops, self._call.terms, saved[0].shape
        cotangent, gradients = ops.reshape(cotangent, (tokens, cotangent.shape[-1])), {}
        types = {name: ops.dtype(terms[name]) for name in wanted}
        weights = tuple(name for name in _FACTORS[1:] if name in wanted)
        if "x" in wanted or weights != ("down",):
            saved = [*saved, self._product(dtypes.bfloat16, {}, a=cotangent, b=terms["down"])]
        made = self._rounded(_float8_gradients(self._activation, "x" in wanted, weights), saved)
        del saved
        if "x" in wanted:
            both, added = made.pop(0), dict[str, Any]()
            for place, name in enumerate(_BRANCHES):
                codes, scales = (ops.rows(x, place * tokens, (place + 1) * tokens) for x in both)
                added = {"c": self._product(types["x"], {}, a=codes, scale_a=scales, b=terms[name], **added)}
            gradients["x"] = ops.reshape(added["c"], tuple(terms["x"].shape))

        def transposed(first: int, count: int = 1) -> _Rounded:
            return _Rounded(*(ops.rows(x, first * width, (first + count) * width) for x in made[0]))

        if "down" in wanted:
            codes, scales = transposed(len(weights) - 1)
            gradients["down"] = self._product(
                types["down"],
                dict.fromkeys("ab", _TRANSPOSED),
                a=cotangent,
                b=codes,
                scale_b=ops.swap(scales),
            )
        branches = [name for name in weights if name != "down"]
        # One product for both rounds `x` once.
        for names in [branches] if len({types[x] for x in branches}) == 1 else [[x] for x in branches]:
            codes, scales = transposed(weights.index(names[0]), len(names))
            both = self._product(types[names[0]], {}, a=codes, scale_a=scales, b=self._x)
            gradients |= {name: ops.rows(both, n * width, (n + 1) * width) for n, name in enumerate(names)}
        return gradients

    def _product(self, dtype: DType, marks: dict[str, Marks], **terms: Any) -> Any:
        return self._ops.product(Call("matmul", terms, marks, self._call.options, None, dtype))

    def _rounded(self, outputs: Outputs, sources: Sequence[Any]) -> list[_Rounded]:
        """The outputs along rows, if there are any, and then the transposes of those along columns."""
        ops, made = self._ops, self._rounder(outputs, sources)
        lengths = [sources[0].shape[axis] for axis in (-1, -2) if any(x.axis == axis for x in outputs.parts)]
        return [
            _Rounded(ops.corner(codes, codes.shape[0], length), ops.swap(scales))
            for codes, scales, length in zip(made[::2], made[1::2], lengths, strict=True)
        ]


@functools.lru_cache(maxsize=64)
def _float8_hidden(activation: Formula) -> Outputs:
    return Outputs(2, (Output(trace(lambda gate, up: Gating(activation, gate, up).hidden(), 1), None, -1),))


@functools.lru_cache(maxsize=64)
def _float8_gradients(activation: Formula, for_x: bool, weights: tuple[str, ...]) -> Outputs:
    """What those gradients multiply, from the pre-activations and perhaps the hidden layer's gradient."""
    functions: dict[str, Any] = {
        "gate": lambda gate, up, grad: _gate_gradient(activation, gate, up, grad),
        "up": lambda gate, up, grad: Gating(activation, gate, up).up_gradient(grad),
        "down": lambda gate, up, *grad: Gating(activation, gate, up).hidden(),
    }
    inputs = 3 if for_x or weights != ("down",) else 2
    named = [(name, -1) for name in _BRANCHES if for_x] + [(name, -2) for name in weights]
    return Outputs(inputs, tuple(Output(trace(functions[name], inputs - 1), None, x) for name, x in named))
