"""A large `gs.gated_mlp` under "float8", in which the wide matrices go straight to codes.

Left to each product, the hidden layer and both of its gradients would be written in 16 bits, and read again
for each orientation. Here one pass in each direction applies the gating and writes the codes, and the
products round only their other factors. The pre-activations are saved in bfloat16, whatever the layer's type.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gemmsmith.arrays.marked import Marks
from gemmsmith.autodiff.algebra import Algebra
from gemmsmith.call.call import Call
from gemmsmith.core import dtypes
from gemmsmith.core.dtypes import DType
from gemmsmith.core.formula import Formula, Output, Outputs
from gemmsmith.core.promotion import promote
from gemmsmith.epilogue import derivatives
from gemmsmith.epilogue.derivatives import as_function
from gemmsmith.epilogue.tracing import trace

# With a shorter side than this, some of the products are faster in 16 bits.
SHORTEST_SIDE = 1024
_FACTORS, _BRANCHES = ("x", "gate", "up", "down"), ("gate", "up")
_TRANSPOSED = Marks(transposed=True)


class _Rounded(NamedTuple):
    """Matrices of codes, one below the other, and a scale for each 128 of a row."""

    codes: Any
    scales: Any


class Float8Mlp:
    """One call's forward and backward passes."""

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

    def forward(self) -> list[Any]:
        """The result, and the two pre-activations."""
        ops, terms = self._ops, self._call.terms
        saved = [self._product(dtypes.bfloat16, {"b": _TRANSPOSED}, a=self._x, b=terms[x]) for x in _BRANCHES]
        (hidden,) = self._rounded(_hidden(self._activation), saved)
        # A result that is no view may be changed in place.
        codes, scales = (ops.reshape(x, (*self._leading, x.shape[-1])) for x in hidden)
        dtype = self._call.out_dtype or functools.reduce(promote, (ops.dtype(terms[x]) for x in _FACTORS))
        return [self._product(dtype, {"b": _TRANSPOSED}, a=codes, scale_a=scales, b=terms["down"]), *saved]

    def has_saved(self, saved: Sequence[Any]) -> bool:
        """Whether those are as `forward` leaves them. The ordinary one may have run in its place."""
        return [(len(x.shape), self._ops.dtype(x)) for x in saved] == [(2, dtypes.bfloat16)] * 2

    def backward(self, saved: Sequence[Any], seed: Any, wanted: Collection[str]) -> dict[str, Any]:
        ops, terms, (tokens, width) = self._ops, self._call.terms, saved[0].shape
        seed, gradients = ops.reshape(seed, (tokens, seed.shape[-1])), {}
        types = {name: ops.dtype(terms[name]) for name in wanted}
        weights = tuple(name for name in _FACTORS[1:] if name in wanted)
        if "x" in wanted or weights != ("down",):
            saved = [*saved, self._product(dtypes.bfloat16, {}, a=seed, b=terms["down"])]
        made = self._rounded(_changes(self._activation, "x" in wanted, weights), saved)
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
                types["down"], dict.fromkeys("ab", _TRANSPOSED), a=seed, b=codes, scale_b=ops.swap(scales)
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
def _hidden(activation: Formula) -> Outputs:
    return Outputs(2, (Output(trace(lambda gate, up: as_function(activation)(gate) * up, 1), None, -1),))


@functools.lru_cache(maxsize=64)
def _changes(activation: Formula, for_x: bool, weights: tuple[str, ...]) -> Outputs:
    """What those gradients multiply, from the pre-activations and, if need be, the hidden layer's change."""
    opened, slope = (
        as_function(activation),
        as_function(derivatives.pullback(activation, 0, is_complex=False)),
    )
    functions: dict[str, Any] = {
        "gate": lambda gate, up, change: slope(gate, change * up),
        "up": lambda gate, up, change: change * opened(gate),
        "down": lambda gate, up, *change: opened(gate) * up,
    }
    inputs = 3 if for_x or weights != ("down",) else 2
    named = [(name, -1) for name in _BRANCHES if for_x] + [(name, -2) for name in weights]
    return Outputs(inputs, tuple(Output(trace(functions[name], inputs - 1), None, x) for name, x in named))
