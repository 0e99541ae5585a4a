"""Layers, and products with several outputs: calls with a forward and a backward pass of their own."""

from __future__ import annotations

from gemmsmith.autodiff.layers.compounds import Compound, SeveralOutputs
from gemmsmith.autodiff.layers.cross_entropy import CrossEntropy
from gemmsmith.autodiff.layers.experts import Experts
from gemmsmith.autodiff.layers.gated_mlp import GatedMlp
from gemmsmith.call.call import Call

_LAYERS: dict[str, Compound] = {
    "gated_mlp": GatedMlp(),
    "moe": Experts(),
    **{f"cross_entropy_{name}": CrossEntropy(name) for name in ("mean", "sum", "none")},
}


def rule_for(call: Call) -> Compound:
    """That of a layer, or else of a product with several outputs."""
    return _LAYERS.get(call.kind, SeveralOutputs())
