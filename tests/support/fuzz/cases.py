"""One call of a setup: its products in an arena, and what their results must be."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

import gemmsmith as gs
from support.fuzz.arena import Arena
from support.fuzz.products import Gram, Member, Piece, Product, Ragged, RaggedOuter
from support.fuzz.setups import Setup
from support.fuzz.values import Values
from support.products import widened
from support.scales import scaled_reference

# Each as gemmsmith takes it, and for NumPy.
EPILOGUES = {
    None: (None, lambda x: x),
    "relu": ("relu", lambda x: np.maximum(x, 0)),
    "silu": ("silu", lambda x: x * special.expit(x)),
    "gelu": ("gelu", lambda x: x * special.ndtr(x)),
    "gelu_tanh": ("gelu_tanh", lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))),
    "gate": (lambda x, gate: x * gate - 1,) * 2,
}
_KINDS = {"gram": Gram, "grouped_matmul": Member, "ragged_matmul": Ragged, "ragged_outer": RaggedOuter}
_ON_THE_HOST = SimpleNamespace(put=lambda array: array)


class Wrong(Exception):
    """The call returned, but broke a promise."""


class Case:
    def __init__(self, setup: Setup, rng: np.random.Generator) -> None:
        self.setup, self.values, arena = setup, Values(setup, rng), Arena(rng)
        self.is_list = setup.product == "grouped_matmul"
        count = rng.integers(1, 40 if setup.size_class == "tiny" else 6) if self.is_list else 1
        kind = _KINDS.get(setup.product, Product)
        self.products = [kind(setup, rng, arena, self.values) for _ in range(count)]
        self.memory = arena.filled()

    def __str__(self) -> str:
        return f"{self.values.kind} values, {'; '.join(map(str, self.products))[:300]}: {self.setup}"

    @property
    def fixed(self) -> dict[str, Any]:
        """The keywords that a plan keeps."""
        return {**self.setup.options, "epilogue": EPILOGUES[self.setup.epilogue][0]}

    def call(self, place: Any) -> tuple[Callable[..., Any], list[Any], dict[str, Any]]:
        """The public function, and those of its arguments that a plan takes anew."""
        operands, given = (each := [product.arguments(place) for product in self.products])[0]
        if self.is_list:
            operands = [[factors[side] for factors, _ in each] for side in (0, 1)]
            given = {name: [terms[name] for _, terms in each] for name in given}
            operands.append(given.pop("c", None))
        if "gate" in given:
            given["epilogue_args"] = (given.pop("gate"),)
        function = getattr(gs, self.setup.product if self.setup.product in _KINDS else "matmul")
        return function, operands[:1] if function is gs.gram else operands, given

    def expected(self, product: Product) -> np.ndarray:
        """In double precision."""
        return self._assembled(product, self._value)

    def bound(self, product: Product) -> np.ndarray:
        # Where the product is in double precision too, the reference errs as much as it does.
        slack = 2 if self.setup.result_type in ("float64", "complex128") else 1
        return slack * self._assembled(product, lambda piece: self._bound(product, piece)).real

    def _assembled(self, product: Product, function: Callable[[Piece], Any]) -> np.ndarray:
        whole = np.zeros(product.shape, complex if "complex" in self.setup.result_type else float)
        for piece in product.pieces(self.memory):
            whole[piece.index] = function(piece)
        return whole

    def _value(self, piece: Piece) -> np.ndarray:
        terms = {name: widened(term) for name, term in piece.terms.items()}
        a, b, total = piece.a.dense, piece.b.dense, np.zeros(())
        if a.shape[-1] and terms.get("alpha", 1) != 0:
            total = (
                scaled_reference(a, b, terms["scale_a"], terms["scale_b"]) if "scale_a" in terms else a @ b
            )
            total = _times(terms.get("alpha", 1), total)
        if "c" in terms and terms["beta"] != 0:
            total = total + _times(terms["beta"], terms["c"])
        gates = [terms["gate"]] if "gate" in terms else []
        return np.asarray(EPILOGUES[self.setup.epilogue][1](total + terms.get("bias", 0), *gates))

    def _bound(self, product: Product, piece: Piece) -> Any:
        options = {**self.setup.options, "impl": None, "out_dtype": self.setup.result_type}
        options.pop("device", None)
        if any(self.setup.quantized):
            (a, b), _ = product.arguments(SimpleNamespace(put=lambda slot: slot.within(self.memory)))
            return gs.error_bound(a, a.T if self.setup.product == "gram" else b, **piece.terms, **options)
        return gs.error_bound(piece.a.on(_ON_THE_HOST), piece.b.on(_ON_THE_HOST), **piece.terms, **options)


def _times(scalar: Any, values: np.ndarray) -> np.ndarray:
    return values if scalar == 1 else scalar * values
