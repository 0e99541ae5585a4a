"""The forward and backward passes of a gated MLP."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.compounds import Compound
from gemmsmith.autodiff.float8_mlp import Float8Mlp
from gemmsmith.autodiff.linear import (
    as_matrix,
    check_types,
    linear,
    outer,
    with_outputs,
    with_second,
)
from gemmsmith.call.call import Call, argument_name
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import SUM, Formula, Output, Outputs
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

_BOTH = Outputs(2, (Output(Formula(2, (), 0)), Output(Formula(2, (), 1))), may_round=True)
_TOTAL = Outputs(2, (Output(SUM),))


@functools.lru_cache(maxsize=64)
def gating(activation: Formula, saves: bool) -> Outputs:
    def gated(gate: Any, up: Any) -> tuple[Any, ...]:
        return (as_function(activation)(gate) * up, gate, up)[: 3 if saves else 1]

    traced: Any = trace(gated, 1, takes_outputs=True)
    return traced._replace(may_round=True)  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=64)
def _back_through_gating(activation: Formula, gives_hidden: bool) -> Outputs:
    slope = as_function(derivatives.pullback(activation, 0, is_complex=False))

    def changes(change: Any, gate: Any, up: Any) -> tuple[Any, ...]:
        opened = as_function(activation)(gate)
        return (slope(gate, change * up), change * opened, opened * up)[: 2 + gives_hidden]

    traced: Any = trace(changes, 2, takes_outputs=True)
    return traced._replace(may_round=True)  # type: ignore[no-any-return]


class GatedMlp(Compound):
    """Two products forward and four backward. Only the pre-activations are saved."""

    factors = ("x", "gate", "up", "down")

    def check(self, ops: Algebra, call: Call) -> None:
        check_types(ops, call, self.factors)
        x, gate, up, down = shapes = [operand_shape(call, name) for name in self.factors]
        if not x or len(gate) != 2 or gate != up or x[-1] != gate[1] or len(down) != 2 or down[1] != gate[0]:
            raise ArgumentError(
                f"x must be (..., D), gate and up (I, D) and down (O, I), but their shapes are {shapes}"
            )

    def first_product(self, call: Call, saves: bool) -> Call:
        """It makes the hidden layer, and if it `saves` them the pre-activations."""
        assert call.function is not None
        gate, up = (linear(call, call.terms["x"], name) for name in ("gate", "up"))
        return with_outputs(with_second(gate, up, "b"), gating(call.function, saves))

    def last_product(self, outputs: Callable[[Call], Sequence[Any]], call: Call) -> Call:
        """Runs the first, for a call that needs no gradient."""
        (hidden,) = outputs(self.first_product(call, saves=False))
        return linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)

    def forward(self, ops: Algebra, call: Call, wanted: Collection[str]) -> Sequence[Any]:
        self.check(ops, call)
        if (call.out_dtype is None or call.out_dtype.itemsize > 1) and (layer := Float8Mlp.of(ops, call)):
            return layer.forward()[: 3 if wanted else 1]
        hidden, *saved = ops.outputs(self.first_product(call, any(name != "down" for name in wanted)))
        last = linear(call, hidden, "down")._replace(out_dtype=call.out_dtype)
        if wanted and call.out_dtype is not None and call.out_dtype.itemsize == 1:
            raise ArgumentTypeError(f"a gradient is needed, but a result of {call.out_dtype} has none here")
        return [ops.product(last), *(saved or ([hidden] if wanted else []))]

    def backward(
        self, ops: Algebra, call: Call, made: Sequence[Any], seeds: Sequence[Any], wanted: Collection[str]
    ) -> dict[str, Any]:
        assert call.function is not None
        if (layer := Float8Mlp.of(ops, call)) and layer.has_saved(made[1:]):
            return layer.backward(made[1:], seeds[0], wanted)
        x, seed, *saved = (as_matrix(ops, each) for each in (call.terms["x"], *seeds, *made[1:]))
        types, gradients = {name: ops.dtype(call.terms[name]) for name in wanted}, {}
        if len(saved) == 2:
            outputs = _back_through_gating(call.function, "down" in wanted)
            through = linear(call, seed, "down", back=True)
            through = through.with_terms({argument_name(place): each for place, each in enumerate(saved)})
            kinds = (None, None, ops.dtype(saved[1]))[: len(outputs.parts)]
            to_gate, to_up, *saved = ops.outputs(with_outputs(through, outputs, *kinds))
        if "down" in wanted:
            gradients["down"] = ops.product(outer(call, seed, saved.pop(), types["down"]))
        if all(name == "down" for name in wanted):
            return gradients
        changes = {"gate": to_gate, "up": to_up}
        outers = {name: outer(call, changes[name], x, types[name]) for name in changes if name in wanted}
        if len(outers) == 2:
            both = with_second(outers["gate"], outers["up"], "a")
            found = ops.outputs(with_outputs(both, _BOTH, types["gate"], types["up"]))
            gradients |= zip(outers, found, strict=True)
        else:
            gradients |= {name: ops.product(each) for name, each in outers.items()}
        if "x" in wanted:
            first, second = (linear(call, change, name, back=True) for name, change in changes.items())
            (total,) = ops.outputs(with_outputs(with_second(first, second, "a", "b"), _TOTAL, types["x"]))
            gradients["x"] = ops.reshape(total, operand_shape(call, "x"))
        return gradients
