"""The forward and backward passes of a mixture of gated experts, made of ragged products.

Each of a token's choices is a row, and the rows are sorted by expert. The products gather the rows of `x` and
of the cotangent as they load them. They store their rows in order, and each token then adds up its own.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any

from gemmsmith.autodiff.algebra import Algebra, operand_shape
from gemmsmith.autodiff.layers.compounds import Mlp
from gemmsmith.autodiff.layers.gated_mlp import Gating, gating
from gemmsmith.autodiff.layers.linear import check_types, linear, with_arguments, with_outputs
from gemmsmith.call.call import Call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.errors import ArgumentError, ArgumentTypeError
from gemmsmith.core.formula import Formula, Outputs
from gemmsmith.core.promotion import promote
from gemmsmith.core.routing import Routing
from gemmsmith.epilogue import ops as elementwise
from gemmsmith.epilogue.tracing import trace


class _Rows:
    """The rows of one call, and the calls that work on them. Without a `table` it sorts the ids."""

    def __init__(self, ops: Algebra, call: Call, table: Any = None) -> None:
        self._ops, self._call, ids, down = ops, call, call.terms["ids"], call.terms["down"]
        if table is None:
            table = ops.product(Call("route", {"a": ids, "b": down}, {}, call.options, None, dtypes.int32))
        self.table, self._routing = table, Routing(down.shape[0], *ids.shape)
        self._ends, self._tokens = self._section("ends"), self._section("tokens")

    def _section(self, name: str) -> Any:
        return self._ops.rows(self.table, *self._routing.sections[name])

    def through(self, x: Any, weights: str, *, gathered: bool = False, back: bool = False) -> Call:
        """Each row times the transpose of its expert's weights, or on the way `back` times those."""
        rows = {"a_rows": self._tokens} if gathered else {}
        call = linear(self._call, x, weights, back=back, ends=self._ends, **rows)
        return call._replace(kind="ragged_matmul")

    def gradient(self, weights: str, grad: Any, inputs: Any, *, gathered: str) -> Any:
        """That of some weights, from the gradient "a" of their outputs and their `inputs` "b"."""
        ops, call = self._ops, self._call
        terms = {"a": grad, "b": inputs, "alpha": 1, "ends": self._ends, f"{gathered}_rows": self._tokens}
        return ops.product(
            Call("ragged_outer", terms, {}, call.options, None, ops.dtype(call.terms[weights]))
        )

    def combined(self, rows: Any, dtype: DType, **weights: Any) -> Call:
        """Each token's sum of its rows."""
        places = self._ops.reshape(self._section("places"), tuple(self._call.terms["ids"].shape))
        return Call("combine", {"a": places, "b": rows, **weights}, {}, self._call.options, None, dtype)

    def picked(self, values: Any, section: str, dtype: DType) -> Any:
        """One value for each row from one for each choice by "order", or the reverse by "places"."""
        ops, column = self._ops, (self._routing.choices, 1)
        terms = {"a": ops.reshape(self._section(section), column), "b": ops.reshape(values, column)}
        return ops.product(Call("combine", terms, {}, self._call.options, None, dtype))


class Experts(Mlp):
    """Only the routing table and the pre-activations are saved. The call's function is the activation."""

    factors = ("x", "gate_up", "down")

    def check(self, ops: Algebra, call: Call) -> None:
        check_types(ops, call, self.factors)
        x, gate_up, down = shapes = [operand_shape(call, name) for name in self.factors]
        if len(x) != 2 or len(down) != 3 or gate_up != (down[0], 2 * down[2], x[1]):
            raise ArgumentError(
                f"x must be (T, D), gate_up (E, 2I, D) and down (E, D, I), but their shapes are {shapes}"
            )
        ids, weights = (operand_shape(call, name) for name in ("ids", "weights"))
        if len(ids) != 2 or ids[0] != x[0] or weights != ids:
            raise ArgumentError(f"ids and weights must both be ({x[0]}, k), not {ids} and {weights}")
        if "ids" in call.marks or not ops.dtype(call.terms["ids"]).is_integer:
            raise ArgumentTypeError(
                f"ids must be a plain array of integers, not {ops.dtype(call.terms['ids'])}"
            )
        dtype = ops.dtype(call.terms["weights"])
        if "weights" in call.marks or not _is_wide_float(dtype):
            raise ArgumentTypeError(
                f"weights must be a plain array of floats of 16 bits or more, not {dtype}"
            )
        if call.out_dtype is not None and not _is_wide_float(call.out_dtype):
            raise ArgumentTypeError(f"the result must be of floats of 16 bits or more, not {call.out_dtype}")

    def all_but_last(self, ops: Algebra, call: Call, wanted: Collection[str]) -> tuple[Call, Sequence[Any]]:
        self.check(ops, call)
        assert call.function is not None
        rows, x = _Rows(ops, call), call.terms["x"]
        first = rows.through(x, "gate_up", gathered=True)
        if _is_empty(call):
            shape = x.shape[0], operand_shape(call, "down")[1]
            second = rows.through(ops.ones((0, 0), ops.types(first).result, x), "down")
            return ops.zero(shape, call.out_dtype or ops.types(second).result, x), []
        halves = gating(call.function, bool(wanted))._replace(has_halves=True)
        hidden, *saved = ops.outputs(with_outputs(first, halves))
        second = rows.through(hidden, "down")
        usual = ops.types(second).result
        dtype = call.out_dtype or usual
        outputs = ops.product(second._replace(out_dtype=promote(usual, dtype)))
        return rows.combined(outputs, dtype, weights=call.terms["weights"]), [
            rows.table,
            *saved,
        ] if wanted else []

    def backward(
        self,
        ops: Algebra,
        call: Call,
        made: Sequence[Any],
        cotangents: Sequence[Any],
        wanted: Collection[str],
    ) -> dict[str, Any]:
        assert call.function is not None
        (cotangent,), x, weights = cotangents, call.terms["x"], call.terms["weights"]
        if _is_empty(call):
            arrays = {name: call.terms[name] for name in wanted}
            return {
                name: ops.product(ops.zero(tuple(each.shape), ops.dtype(each), x))
                for name, each in arrays.items()
            }
        rows, (gate, up) = _Rows(ops, call, made[1]), made[2:]
        each = rows.picked(weights, "order", promote(ops.dtype(weights), dtypes.float32))
        through = rows.through(cotangent, "down", gathered=True, back=True)
        through = with_arguments(through, gate, up, each)
        outputs = _back_through_gating(call.function, "down" in wanted, "weights" in wanted)
        types = None, *[ops.dtype(up)] * ("down" in wanted), *[None] * ("weights" in wanted)
        grad, *others = ops.outputs(with_outputs(through, outputs, *types))
        gradients = {}
        if "weights" in wanted:
            found = rows.picked(others.pop(), "places", ops.dtype(weights))
            gradients["weights"] = ops.reshape(found, tuple(weights.shape))
        if "down" in wanted:
            gradients["down"] = rows.gradient("down", cotangent, others.pop(), gathered="a")
        if "x" in wanted:
            # Not kept in a variable, the rows are freed before the largest gradient is made.
            gradients["x"] = ops.product(
                rows.combined(ops.product(rows.through(grad, "gate_up", back=True)), ops.dtype(x))
            )
        if "gate_up" in wanted:
            gradients["gate_up"] = rows.gradient("gate_up", grad, x, gathered="b")
        return gradients


@functools.lru_cache(maxsize=64)
def _back_through_gating(activation: Formula, gives_hidden: bool, gives_weights: bool) -> Outputs:
    """The pre-activations' gradients side by side, the weighted hidden layer, and each weight's gradient."""

    def outputs(grad: Any, gate: Any, up: Any, weight: Any) -> tuple[Any, ...]:
        rule = Gating(activation, gate, up)
        weighted, hidden = grad * weight, rule.hidden()
        more = [hidden * weight] * gives_hidden + [elementwise.reduce_sum(grad * hidden, -1)] * gives_weights
        return rule.up_gradient(weighted), rule.gate_gradient(weighted), *more

    traced: Any = trace(outputs, 3, takes_outputs=True)
    return Outputs(traced.inputs, traced.parts[1:], may_round=True, beside=traced.parts[0].function)


def _is_empty(call: Call) -> bool:
    return any(size == 0 for name in ("ids", "gate_up", "down") for size in operand_shape(call, name))


def _is_wide_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.itemsize > 1
